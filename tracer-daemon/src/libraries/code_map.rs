//! Keeps a job's executable files open, and records where each process has mapped them.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, OnceLock};

use procfs::process::{MMPermissions, MMapPath, MemoryMap};
use rustc_hash::FxHashMap;
use tracer_model::Pid;
use tracer_model::frame_rank::{SAMPLER_PREFIX, file_name};

use super::allocators::{self, HeapKind};
use super::gpu_functions::GpuFunctions;
use super::probes::Probe;
use super::torch_cuda::TorchCuda;
use crate::cpython::Interpreter;
use crate::cpython::objects::runtime::Runtime;
use crate::elf::Module;
use crate::ipc::requests::ProcFile;
use crate::process::memory::ReadBytes;
use crate::process::view::FsView;
use crate::process::{files, mappings};

/// At most this many files are held open for a trace. Code in further files shows as unknown.
const MAX_LIBRARIES: usize = 8192;

/// An ELF module, with what the tracer has recognised in it.
pub(crate) struct Library {
    pub(crate) id: u32,
    pub(crate) module: Module,
    pub(crate) heap: Option<HeapKind>,
    /// The functions that a window for aligned blocks probes instead of `free`.
    pub(crate) aligned_frees: Vec<Probe>,
    /// See [`allocators::has_private_heap`].
    pub(crate) has_private_heap: bool,
    /// Whether this is the sampler, whose frames are left out of stacks.
    pub(crate) is_sampler: bool,
    /// In glibc, an address at or shortly before the main arena.
    pub(crate) arena: Option<u64>,
    pub(crate) interpreter: Option<Interpreter>,
    pub(crate) gpu: GpuFunctions,
    torch_cuda: OnceLock<TorchCuda>,
}

impl Library {
    pub(crate) fn torch_cuda(&self) -> &TorchCuda {
        self.torch_cuda.get_or_init(|| TorchCuda::of(&self.module))
    }
}

/// A library's code in one process.
#[derive(Clone)]
pub(crate) struct Region {
    pub(crate) range: Range<u64>,
    /// Adding this to an address in the file gives the address in the process.
    pub(crate) bias: u64,
    pub(crate) library: Arc<Library>,
}

/// A process's regions, in order of address.
#[derive(Clone, Default)]
pub(crate) struct CodeMap(pub(crate) Vec<Region>);

impl CodeMap {
    pub(crate) fn find(&self, address: u64) -> Option<&Region> {
        let index = self.0.partition_point(|region| region.range.end <= address);
        self.0.get(index).filter(|region| region.range.contains(&address))
    }

    /// Finds the main interpreter of the process that has this memory.
    pub(crate) fn python_runtime(&self, memory: &impl ReadBytes) -> Option<Runtime> {
        self.0.iter().find_map(|region| {
            let interpreter = region.library.interpreter.as_ref()?;
            let layout = *interpreter.layout.as_ref().ok()?;
            Runtime::find(memory, layout, interpreter.runtime.wrapping_add(region.bias))
        })
    }
}

/// Every file that the job has run code from, by device and inode.
#[derive(Default)]
pub(crate) struct Libraries {
    known: FxHashMap<((i32, i32), u64), Arc<Library>>,
    pub(crate) skipped: u64,
}

impl Libraries {
    /// Reads a process's code map, which is empty if the process has ended.
    pub(crate) fn scan(&mut self, pid: Pid, view: &Arc<FsView>) -> CodeMap {
        let code =
            mappings::mappings(pid).into_iter().filter(|map| map.perms.contains(MMPermissions::EXECUTE));
        let region = |map: MemoryMap| {
            let (library, range) = (self.library(pid, &map, view)?, map.address.0..map.address.1);
            Some(Region { bias: library.module.bias(&range, map.offset)?, range, library })
        };
        CodeMap(code.filter_map(region).collect())
    }

    fn library(&mut self, pid: Pid, map: &MemoryMap, view: &Arc<FsView>) -> Option<Arc<Library>> {
        let MMapPath::Path(path) = &map.pathname else { return None };
        if let Some(library) = self.known.get(&(map.dev, map.inode)) {
            return Some(library.clone());
        }
        if self.known.len() >= MAX_LIBRARIES {
            self.skipped += 1;
            return None;
        }
        let path = path.to_string_lossy().trim_end_matches(" (deleted)").to_owned();
        let file = match files::open(pid, ProcFile::Mapped(map.address.0, map.address.1)) {
            // `map_files` needs privileges. Without them, use the path if it still leads to the same file.
            Err(error) if error.kind() == std::io::ErrorKind::PermissionDenied => view
                .open(path.as_ref())
                .ok()
                .filter(|file| file.metadata().is_ok_and(|file| file.ino() == map.inode))?,
            file => file.ok()?,
        };
        let identity = |file: &File| file.metadata().ok().map(|file| (file.dev(), file.ino()));
        let is_program = identity(&file)? == identity(&files::open(pid, ProcFile::ProgramPath).ok()?)?;
        let is_sampler = file_name(&path).starts_with(SAMPLER_PREFIX);
        let module = Module::new(file, path, is_program, view.clone())?;
        let heap = allocators::heap(&module);
        let arena = || module.symbol("main_arena").map(|arena| arena.start).or(module.section(".data"));
        let library = Library {
            id: self.known.len() as u32,
            heap,
            aligned_frees: allocators::aligned_free_probes(&module),
            has_private_heap: allocators::has_private_heap(&module),
            is_sampler,
            arena: (heap == Some(HeapKind::Glibc)).then(arena).flatten(),
            interpreter: Interpreter::find(&module),
            gpu: GpuFunctions::of(&module),
            torch_cuda: OnceLock::new(),
            module,
        };
        Some(self.known.entry((map.dev, map.inode)).or_insert(Arc::new(library)).clone())
    }
}
