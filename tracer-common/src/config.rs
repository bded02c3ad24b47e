//! Defines what the daemon tells the kernel programs, and the limits of their maps.

use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The most processes in one trace.
pub const MAX_PROCESSES: u32 = 4096;
/// The most probed calls that can be under way at once.
pub const MAX_OPEN_CALLS: u32 = 8192;
/// The most files whose cached pages are counted.
pub const MAX_CACHED_FILES: u32 = 1 << 20;
/// The most Python frames that are copied per stack, innermost first.
pub const MAX_PYTHON_FRAMES: usize = 192;
/// The most pages of native stack that are copied per event.
pub const MAX_STACK_PAGES: usize = 32;

/// The only value of the `SETTINGS` map.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct ProbeSettings {
    /// Makes each trace sample different addresses.
    pub salt: u64,
    pub ring_bytes: u64,
    /// If non-zero, events about processes and their code do not wake the daemon.
    pub batch_events: u32,
    /// Blocks of `2^block_sample_log2` bytes or more are always tracked; 0 tracks all.
    pub block_sample_log2: u32,
    /// If non-zero, what the job writes to stdout and stderr is published.
    pub watch_output: u32,
    /// If non-zero, each write publishes the Python stack, so that calls of a function can be seen.
    pub observe_calls: u32,
    /// If non-zero, each [`crate::event::Call::Seed`] and `poll` publishes the Python stack, to show a DataLoader's
    /// restarts.
    pub observe_loaders: u32,
    /// See [`crate::sampling::is_fault_sampled`].
    pub fault_sample_log2: u32,
    /// Like `block_sample_log2`, for the stacks of mappings.
    pub mapping_sample_log2: u32,
    /// The inode of the daemon's PID namespace; 0 for the initial one.
    pub pid_namespace: u32,
    /// Where this kernel keeps the fields that the programs read.
    pub kernel: KernelLayout,
}

/// Byte offsets in kernel structs, from BTF.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
#[allow(missing_docs, reason = "each field is named struct_member")]
pub struct KernelLayout {
    pub task_thread_pointer: u32,
    pub task_robust_list: u32,
    pub task_mm: u32,
    pub task_tgid: u32,
    pub task_signal: u32,
    pub task_files: u32,
    pub task_group_leader: u32,
    pub task_thread_pid: u32,
    pub signal_live: u32,
    pub signal_flags: u32,
    pub mm_start_stack: u32,
    pub mm_brk: u32,
    pub pid_level: u32,
    pub pid_numbers: u32,
    pub namespace_inode: u32,
    pub files_fdt: u32,
    pub fdtable_fd: u32,
    pub file_inode: u32,
    pub inode_sb: u32,
    pub inode_rdev: u32,
    pub sb_magic: u32,
    pub signal_oom_mm: u32,
    pub page_mapping: u32,
    /// The byte that holds the order of a large folio.
    pub folio_order: u32,
    /// Not an offset: the bit of a page's flags that marks a large folio.
    pub head_bit: u32,
    /// An offset in bits: that of the flag which marks an `exec` that gains privileges.
    pub binprm_secureexec: u32,
}

/// A traced process; a value of the `PROCESSES` map, whose key is the PID.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct ProcessConfig {
    /// The start and the end of the code whose mappings are malloc's. Set only if heap probes may be off.
    pub allocator: [u64; 2],
    /// The sizes that need stacks if heap probes come in windows, or else 0. See
    /// [`crate::sampling::is_wanted`].
    pub wanted_sizes: u64,
    /// Non-zero once the heap probes are in place. A child hits its parent's probes, but must not report.
    pub heap_probed: u32,
    /// Like `heap_probed`, for the GPU probes.
    pub device_probed: u32,
    /// One more than the pthread key that holds the thread state; 0 until a probe has found it.
    pub python_key: u32,
    /// All zero unless the process runs a known CPython.
    pub python: PythonLayout,
    /// If non-zero, caching allocators report only their totals, and not their tensors.
    pub only_totals: u32,
}

/// Byte offsets in one CPython version's structs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct PythonLayout {
    /// The thread's id in its state; 0 where there is no Python.
    pub thread_id: u16,
    /// The current frame, or the `_PyCFrame`, in the thread state.
    pub thread_frame: u16,
    /// One more than the frame's offset in the `_PyCFrame`; 0 where there is none.
    pub cframe_frame: u16,
    /// The calling frame.
    pub frame_previous: u16,
    /// The frame's code object.
    pub frame_code: u16,
    /// This and the next two locate the fields of [`crate::event::PythonFrame`] with the same names.
    pub frame_instruction: u16,
    pub frame_marker: u16,
    pub frame_bytecode_index: u16,
    /// `co_filename`, which `co_name` and, from 3.11, `co_qualname` follow.
    pub code_file: u16,
    /// The line table.
    pub code_lines: u16,
    /// Non-zero on musl, which keeps thread-specific data elsewhere.
    pub musl: u16,
    /// Keeps the size a multiple of 4.
    pub padding: u16,
}
