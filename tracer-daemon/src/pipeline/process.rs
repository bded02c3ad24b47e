//! One process of a job: what it runs, and what is known of it.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use tracer_model::{Pid, StackId};

use super::collector::PythonCache;
use super::gpus::Gpus;
use super::prober::{Tier, Wanted};
use crate::allocators::Heap;
use crate::clock::buffer::{Buffer, Stdout};
use crate::code::{CodeMap, Library};
use crate::cpython::{Layout, stdout};
use crate::holder::Subject;
use crate::remote::Remote;
use crate::rights::View;

/// One program in one process.
pub(super) struct Process {
    pub(super) code: CodeMap,
    pub(super) memory: Rc<Remote>,
    pub(super) view: Option<Arc<View>>,
    pub(super) python: Option<Layout>,
    /// Shared with forks, which have the same code objects at the same addresses.
    pub(super) python_cache: Rc<RefCell<PythonCache>>,
    /// The state of any of its Python threads.
    pub(super) thread_state: u64,
    /// The last of them to print, and its state.
    pub(super) printer: Option<(u64, u64)>,
    /// Code has been mapped since `code` was read.
    pub(super) stale: bool,
    /// What was sent to the prober, by library; `None` until the process gets probes.
    pub(super) probed: Option<FxHashSet<(u32, Tier)>>,
    pub(super) gpus: Gpus,
    pub(super) started_ns: u64,
    /// The process whose pages it started with.
    pub(super) forked_from: Option<Pid>,
    /// Whether a process has ever started with its pages.
    pub(super) has_forked: bool,
    pub(super) has_role: bool,
    /// Whether the sampler counts its heap, and whether that sees C++'s `new` itself.
    pub(super) is_sampled: bool,
    pub(super) has_operators: bool,
    /// Whether its heap is counted from outside, and probed only in windows.
    pub(super) is_estimated: bool,
    /// The sizes that a window in it wants stacks for.
    pub(super) window_sizes: u64,
    /// The sampler's keys, by their place in its own table, each with its stack and when it came.
    pub(super) keys: FxHashMap<usize, (u64, StackId, u64)>,
    /// Without kernel probes: the size of its code, and when that was read.
    pub(super) code_size: (u64, u64),
    pub(super) reviewed: bool,
    pub(super) leader_exit_ns: Option<u64>,
    pub(super) offered_c_stdout: bool,
    pub(super) offered_python_stdout: bool,
}

impl Process {
    pub(super) fn new(pid: Pid, now_ns: u64) -> Self {
        Self {
            code: CodeMap::default(),
            memory: Rc::new(Remote::open(pid)),
            view: View::of(pid).map(Arc::new),
            python: None,
            python_cache: Rc::default(),
            thread_state: 0,
            printer: None,
            stale: true,
            probed: None,
            gpus: Gpus::default(),
            started_ns: now_ns,
            forked_from: None,
            has_forked: false,
            has_role: false,
            is_sampled: false,
            has_operators: false,
            is_estimated: false,
            window_sizes: 0,
            keys: FxHashMap::default(),
            code_size: (0, 0),
            reviewed: false,
            leader_exit_ns: None,
            offered_c_stdout: false,
            offered_python_stdout: false,
        }
    }

    /// Where glibc's arena is to be sought, if its malloc is the only one.
    pub(super) fn glibc_data(&self) -> Option<u64> {
        let mut heaps = self.code.0.iter().filter(|region| region.library.heap.is_some());
        let glibc = heaps.next().filter(|region| region.library.heap == Some(Heap::Glibc))?;
        let start =
            glibc.library.arena.filter(|_| heaps.all(|region| region.library.heap == Some(Heap::Glibc)));
        Some(start?.wrapping_add(glibc.bias))
    }

    pub(super) fn to_search(&self, pid: Pid) -> Subject {
        Subject::new(pid, self.code.clone(), self.glibc_data().is_some())
    }

    /// The code whose mappings are malloc's. Another allocator takes the place of libc's, and a program
    /// that contains one is not all allocator.
    pub(super) fn allocator(&self) -> Option<[u64; 2]> {
        let heaps = self.code.0.iter().filter(|region| region.library.heap.is_some());
        let chosen = heaps.max_by_key(|region| {
            (region.library.module.is_program, region.library.heap != Some(Heap::Glibc))
        });
        chosen
            .filter(|region| !region.library.module.is_program)
            .map(|region| [region.range.start, region.range.end])
    }

    /// Some of its libraries, each once, for the prober.
    pub(super) fn libraries(&self, tier: Tier, is_wanted: impl Fn(&Library) -> bool) -> Wanted {
        let mut seen = FxHashSet::default();
        let libraries = self.code.0.iter().map(|region| &region.library);
        libraries
            .filter(|library| is_wanted(library) && seen.insert(library.id))
            .map(|library| (library.clone(), tier))
            .collect()
    }

    /// Whether it has loaded a GPU's driver.
    pub(super) fn has_driver(&self) -> bool {
        self.code.0.iter().any(|region| region.library.gpu.is_driver)
    }

    /// Output buffers that have not been handed out before.
    pub(super) fn new_buffers(&mut self) -> impl Iterator<Item = Buffer> {
        let mut found = Vec::new();
        let glibc = self.code.0.iter().find(|region| region.library.heap == Some(Heap::Glibc));
        if let Some(glibc) = glibc.filter(|_| !std::mem::replace(&mut self.offered_c_stdout, true)) {
            found.extend(
                glibc
                    .library
                    .module
                    .symbol("_IO_2_1_stdout_")
                    .map(|file| Stdout::C(file.start.wrapping_add(glibc.bias))),
            );
        }
        // An interpreter that is still starting has no `sys.stdout`, so the last look is a later one.
        if let Some(layout) = self.python.filter(|_| self.thread_state != 0 && !self.offered_python_stdout) {
            let wrapper = stdout::find(&*self.memory, &layout, self.thread_state);
            self.offered_python_stdout = wrapper.is_some() || self.reviewed;
            found.extend(wrapper.map(|wrapper| Stdout::Python(wrapper, layout)));
        }
        found.into_iter().map(|stdout| Buffer::new(self.memory.clone(), stdout))
    }
}
