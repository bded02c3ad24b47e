//! Finds the variable that keeps memory alive, by reading a process from outside while it keeps running.
//!
//! `queue` decides when to search, and `search_run` drives one search. `search` walks the object graph from
//! the `roots`, `candidate` picks the variables that reach a site's blocks, `ref_path` reads one on its own, and
//! `naming` describes it. It is then `tracked` until its `growth` shows whether it is the holder, while `stores`
//! finds the line that fills it. Where no variable reaches the blocks, `owners` and `release` say what is known.

mod candidate;
mod growth;
mod image;
pub(crate) mod inventory;
mod limits;
mod naming;
mod native;
mod owners;
mod pace;
mod pipeline_link;
mod queue;
mod ranking;
mod ref_path;
mod release;
mod roots;
mod search;
mod search_run;
mod stores;
mod tracked;
mod unreached;
pub(crate) mod worker;

use std::cell::OnceCell;
use std::sync::Arc;

use tracer_host::process::thread_ids;
use tracer_model::Pid;

use crate::job::process::Process;
use crate::libraries::code_map::CodeMap;
use crate::process::view::FsView;
use image::MemoryImage;
use native::NativeReader;
use roots::PythonRoots;
use search::Readers;

/// A process to search. It is valid until the process ends or calls `exec`.
pub(crate) struct SearchTarget {
    pid: Pid,
    code: CodeMap,
    view: Option<Arc<FsView>>,
    uses_glibc: bool,
    roots: OnceCell<PythonRoots>,
}

impl SearchTarget {
    pub(crate) fn of(pid: Pid, process: &Process) -> Self {
        let uses_glibc = process.glibc_data().is_some();
        Self {
            pid,
            code: process.code.clone(),
            view: process.view.clone(),
            uses_glibc,
            roots: OnceCell::new(),
        }
    }

    /// Whether the process has a CPython interpreter, even of a version that cannot be read.
    fn has_python(&self) -> bool {
        self.code.0.iter().any(|region| region.library.interpreter.is_some())
    }

    /// Counts those of some earlier threads that still run.
    fn lasting_threads(&self, earlier: &[Pid]) -> usize {
        thread_ids(self.pid).iter().filter(|id| earlier.contains(id)).count()
    }

    /// Runs `work` on a fresh image of the process's memory. Returns `None` once the process has ended.
    fn read<T>(&self, work: impl FnOnce(&Readers<'_>, Option<&PythonRoots>) -> T) -> Option<T> {
        let image = MemoryImage::open(self.pid, self.code.clone())?;
        let runtime =
            self.roots.get().map(|roots| roots.runtime).or_else(|| self.code.python_runtime(&image));
        let objects = runtime.map(|runtime| runtime.objects(&image));
        let roots = runtime
            .zip(objects.as_ref())
            .map(|(runtime, objects)| self.roots.get_or_init(|| PythonRoots::read(runtime, objects)));
        let native = NativeReader::new(&image, self.uses_glibc);
        Some(work(&Readers { image: &image, objects, native }, roots))
    }
}
