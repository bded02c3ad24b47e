//! Holds what is known about one process of a job.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use tracer_model::{Notice, NoticeCode, Pid, StackId};

use super::gpus::Gpus;
use super::prober::ProbeList;
use crate::cpython::{Layout, stdout};
use crate::epochs::buffer::{Stdout, StdoutBuffer};
use crate::epochs::variable::EpochVariable;
use crate::ipc::requests::ProbeGroup;
use crate::libraries::allocators::HeapKind;
use crate::libraries::code_map::{CodeMap, Library};
use crate::process::memory::ProcessMemory;
use crate::process::view::FsView;

/// One program in one process. An `exec` replaces it.
#[derive(Default)]
pub(crate) struct Process {
    pub(crate) code: CodeMap,
    pub(crate) memory: Rc<ProcessMemory>,
    pub(crate) view: Option<Arc<FsView>>,
    pub(crate) python: Option<Layout>,
    /// Forks share this, because they have the same code objects at the same addresses.
    pub(crate) python_cache: Rc<RefCell<PythonCache>>,
    /// The Python thread that printed last, and the address of its state.
    pub(crate) last_writer: Option<(u64, u64)>,
    /// Whether the process has mapped more code since `code` was read.
    pub(crate) stale: bool,
    /// The probes that have been requested, by library id. This is `None` until the process is due for probes.
    pub(super) probed: Option<FxHashSet<(u32, ProbeGroup)>>,
    pub(crate) gpus: Gpus,
    pub(crate) started_ns: u64,
    /// The parent whose pages it started with.
    pub(crate) forked_from: Option<Pid>,
    pub(crate) has_forked: bool,
    pub(super) has_role: bool,
    /// Whether the sampler counts its heap, and whether the sampler sees C++'s `new` directly.
    pub(crate) is_sampled: bool,
    pub(super) hooks_new: bool,
    /// Whether its heap is followed by censuses, and probed only in windows.
    pub(crate) is_estimated: bool,
    /// The mask of the sizes for which the open window takes stacks.
    pub(super) window_sizes: u64,
    /// A copy of the sampler's table of known stacks. Each slot has a key, its stack and the time at which it came.
    pub(crate) keys: FxHashMap<usize, (u64, StackId, u64)>,
    /// The size of its code and the time at which that was read, for traces without kernel probes.
    pub(super) code_size: (u64, u64),
    /// Whether it has been checked for blind spots.
    pub(super) is_checked: bool,
    /// Whether its main thread has ended before its others.
    pub(super) has_lost_leader: bool,
    pub(super) watches_c_stdout: bool,
    pub(super) watches_py_stdout: bool,
    pub(super) watches_variables: bool,
}

/// Maps each position in each code object to its id among the stack resolver's locations.
pub(crate) type PythonCache = FxHashMap<(u64, u32, u64), u32>;

impl Process {
    pub(super) fn new(pid: Pid, started_ns: u64) -> Self {
        let (memory, view) = (Rc::new(ProcessMemory::open(pid)), FsView::of(pid).map(Arc::new));
        Self { memory, view, stale: true, started_ns, ..Self::default() }
    }

    /// The library of each region of code, so a library can come more than once.
    pub(crate) fn loaded(&self) -> impl Iterator<Item = &Arc<Library>> {
        self.code.0.iter().map(|region| &region.library)
    }

    /// Looks for CPython among the libraries. Returns a notice if its version is not supported.
    pub(super) fn find_python(&mut self) -> Option<Notice> {
        match self.code.0.iter().find_map(|region| region.library.interpreter.as_ref())?.layout {
            Ok(mut layout) => {
                layout.probe.musl = self.loaded().any(|it| it.heap == Some(HeapKind::Other("musl"))).into();
                self.python.get_or_insert(layout);
                None
            }
            Err(ref version) => Some(NoticeCode::UnsupportedPython.with(format!(
                "The job runs CPython {version}, so its stacks have native frames only. Use 3.8 to 3.14."
            ))),
        }
    }

    /// The address from which to search for glibc's main arena, if glibc's malloc is the only one.
    pub(crate) fn glibc_data(&self) -> Option<u64> {
        let mut heaps = self.code.0.iter().filter(|region| region.library.heap.is_some());
        let glibc = heaps.next().filter(|region| region.library.heap == Some(HeapKind::Glibc))?;
        let start =
            glibc.library.arena.filter(|_| heaps.all(|region| region.library.heap == Some(HeapKind::Glibc)));
        Some(start?.wrapping_add(glibc.bias))
    }

    /// The range of code whose mappings belong to malloc. Another allocator takes precedence over libc's. A program
    /// that contains its own malloc has no such range, because its other code maps memory too.
    pub(super) fn allocator(&self) -> Option<[u64; 2]> {
        let heaps = self.code.0.iter().filter(|region| region.library.heap.is_some());
        let region = heaps
            .max_by_key(|it| (it.library.module.is_program, it.library.heap != Some(HeapKind::Glibc)))?;
        (!region.library.module.is_program).then_some([region.range.start, region.range.end])
    }

    /// Lists the wanted libraries for the prober, each once.
    pub(super) fn libraries(&self, group: ProbeGroup, is_wanted: impl Fn(&Library) -> bool) -> ProbeList {
        let mut seen = FxHashSet::default();
        self.loaded().filter(|it| is_wanted(it) && seen.insert(it.id)).map(|it| (it.clone(), group)).collect()
    }

    /// Whether it has loaded a GPU's driver.
    pub(crate) fn has_driver(&self) -> bool {
        self.loaded().any(|library| library.gpu.is_driver)
    }

    /// Returns a watch on its variables, once. A fork is left out, since it has only a copy of its parent's loop.
    pub(crate) fn new_epoch_variable(&mut self) -> Option<EpochVariable> {
        (!self.watches_variables && self.forked_from.is_none() && self.python.is_some()).then_some(())?;
        let runtime = self.code.python_runtime(&*self.memory);
        self.watches_variables = runtime.is_some() || self.is_checked;
        Some(EpochVariable::new(self.memory.clone(), runtime?))
    }

    /// Returns the output buffers that have been found since the last call.
    pub(super) fn new_buffers(&mut self) -> impl Iterator<Item = StdoutBuffer> {
        let mut found = Vec::new();
        let glibc = self.code.0.iter().find(|region| region.library.heap == Some(HeapKind::Glibc));
        if let Some(glibc) = glibc.filter(|_| !std::mem::replace(&mut self.watches_c_stdout, true)) {
            let file = glibc.library.module.symbol("_IO_2_1_stdout_");
            found.extend(file.map(|file| Stdout::C(file.start.wrapping_add(glibc.bias))));
        }
        // An interpreter that is still starting has no `sys.stdout`, so the search is repeated until it has settled.
        if let Some(layout) = self.python.filter(|_| !self.watches_py_stdout) {
            let runtime = self.code.python_runtime(&*self.memory);
            let thread = runtime.and_then(|runtime| runtime.thread_states(&*self.memory).pop());
            let wrapper = thread.and_then(|(state, _)| stdout::find(&*self.memory, &layout, state));
            self.watches_py_stdout = wrapper.is_some() || self.is_checked;
            found.extend(wrapper.map(|wrapper| Stdout::Python(wrapper, layout)));
        }
        found.into_iter().map(|stdout| StdoutBuffer::new(self.memory.clone(), stdout))
    }
}
