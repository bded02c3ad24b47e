//! Defines the records that the kernel programs and the sampler publish.
//!
//! Each record starts with an [`Event`], whose [`EventKind`] says what the fields mean and what follows.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, TryFromBytes};

use crate::arch::Registers;

/// The unit in which stacks are copied and pages are counted. The kernel's own pages may be a multiple of it;
/// the daemon's reader of `pagemap` splits those, so that little else depends on their size.
pub const PAGE: usize = 4096;

/// What an event reports.
#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(u8)]
pub enum EventKind {
    /// `size` bytes were allocated at `address`. A [`NativeStack`] and its pages may follow.
    Alloc = 1,
    /// The block at `address` is being freed. `size` is glibc's chunk header, a tensor's size, the
    /// caller's address for a GPU's block, or 0.
    Free,
    /// The `size` bytes at `address` are being unmapped.
    Unmap,
    /// The call that released `address` failed, so the memory is still there.
    Restore,
    /// `size` [`PythonFrame`]s of the thread state `address` follow, for this thread's next event.
    PythonStack,
    /// `size` bytes follow that were written to the descriptor `address`.
    Output,
    /// The function that starts an epoch was called.
    EpochCall,
    /// The process forked the process `address`.
    Fork,
    /// The process replaced its program. `size` is 1 if it gained privileges, and is no longer traced.
    Exec,
    /// The process's last thread ended. `size` is 1 if the kernel killed it for memory.
    Exit,
    /// The main thread has ended, and the others go on. The kernel may then drop the process's uprobes.
    LeaderExit,
    /// The process mapped executable code.
    CodeMapped,
    /// A sampled page fault at `address`. `size` is 1 if the page was there, but read-only. A
    /// [`NativeStack`] may follow.
    Fault,
    /// Only causes an [`EventKind::PythonStack`], and is not published itself.
    StackOnly,
    /// The sampler has started in this process. `address` is the process from which it was forked, or 0.
    /// `size` is 1 if C++'s `new` and `delete` are seen.
    Hello,
    /// A caching allocator was called. For PyTorch's, `address` is its live bytes and `size` its reserved
    /// bytes. For TensorFlow's, `address` is the allocator. The tensor's own event follows.
    Totals,
    /// The driver, or the allocator at `address`, had no memory for `size` bytes. A [`NativeStack`] may
    /// follow.
    DeviceOom,
    /// The call has tied `address` to `size`: a context to a device, or an address to a handle. Or it has
    /// made `address` the thread's context or device.
    Bind,
    /// The sampler has stopped in this process, which is about to confine itself with seccomp.
    Goodbye,
}

/// The call that was probed. Uprobes carry it as their cookie.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, TryFromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(u8)]
#[allow(missing_docs, reason = "most variants are the function of that name")]
pub enum Call {
    None = 0,
    Malloc,
    Calloc,
    Realloc,
    PosixMemalign,
    Memalign,
    Valloc,
    /// `free` of an allocator whose block sizes cannot be read.
    Free,
    /// glibc's `free`.
    FreeChunk,
    /// glibc's `realloc`.
    ReallocChunk,
    Mmap,
    Mremap,
    Brk,
    /// The function named by `--epoch-call`.
    Epoch,
    /// The function with which a DataLoader draws its seed.
    Seed,
    /// No call, but a page fault.
    Fault,
    /// Each variant from here on stands for all GPU functions with one signature. This one is `(out, size)`.
    DeviceAlloc,
    /// `(out, size)`, from a stream's pool.
    StreamAlloc,
    /// `(out, pitch_out, width, height)`.
    PitchAlloc,
    /// `(out, size)`, for pinned memory.
    PinnedAlloc,
    /// `(handle_out, size, properties)`.
    HandleCreate,
    /// `(address, size, offset, handle)`.
    HandleMap,
    /// `(context_out, device)`.
    ContextRetain,
    /// `(context_out, flags, device)`.
    ContextCreate,
    /// `(context_out, parameters, flags, device)`.
    ContextCreateWithParams,
    /// `(context_out, parameters, count, flags, device)`.
    ContextCreateWithAffinity,
    /// No variant from here on has its return probed. This one and the next two are `(block)`.
    DeviceFree,
    PinnedFree,
    HandleRelease,
    /// `(address, size)`.
    HandleUnmap,
    /// `(context)`.
    ContextDestroy,
    /// `(device)`. It destroys that GPU's primary context.
    DeviceReset,
    /// A return instruction of the function that takes a block from PyTorch's cache of pinned RAM. The result is
    /// `(address, block)`.
    PinnedTensorAlloc,
    /// `(this, block)`.
    PinnedTensorFree,
    /// `(size, live, reserved, device)`.
    TorchOom,
    /// `(this, size)`.
    BfcOom,
    /// The variants from here on are [frequent](Self::is_frequent). This one is `(address, size, live,
    /// reserved, device)`.
    TorchTensor,
    /// `(this, label, address, requested, size)`.
    BfcTensor,
    /// `(device)`.
    DeviceSet,
    /// `(context)`, like the next.
    ContextSet,
    ContextPush,
    ContextPop,
}

impl Call {
    /// Returns the call that a cookie stands for.
    #[inline(always)]
    pub fn from_cookie(cookie: u64) -> Self {
        Self::try_read_from_bytes(&[cookie as u8]).unwrap_or(Self::None)
    }

    /// Whether the call is one of the malloc family.
    #[inline(always)]
    pub fn is_heap(self) -> bool {
        (Self::Malloc as u8..=Self::ReallocChunk as u8).contains(&(self as u8))
    }

    /// Whether the call is to a GPU's driver or runtime, or to a caching allocator.
    #[inline(always)]
    pub fn is_device(self) -> bool {
        self as u8 >= Self::DeviceAlloc as u8
    }

    /// Whether the call returns a GPU's context.
    #[inline(always)]
    pub fn returns_context(self) -> bool {
        (Self::ContextRetain as u8..=Self::ContextCreateWithAffinity as u8).contains(&(self as u8))
    }

    /// Whether this is a GPU call that can happen at every tensor operation.
    #[inline(always)]
    pub fn is_frequent(self) -> bool {
        self as u8 >= Self::TorchTensor as u8
    }

    /// Whether the call's return is probed. That is only safe for functions that cannot throw: an exception
    /// that meets a replaced return address aborts the process.
    #[inline(always)]
    pub fn needs_return(self) -> bool {
        !matches!(self, Self::Free | Self::FreeChunk | Self::Epoch | Self::Seed)
            && (self as u8) < Self::DeviceFree as u8
    }
}

/// Pinned tensors below this size are not followed, since every `.item()` makes one.
pub const MIN_PINNED_TENSOR: u64 = 4096;

/// The parts of a uprobe's cookie, above its [`Call`].
pub mod cookie {
    /// Set if each hit is a [`super::Cost::SteppedTrap`].
    pub const STEPPED: u64 = 1 << 8;
    /// The position of [`super::Event::row`].
    pub const ROW_SHIFT: u32 = 16;
}

/// Bits of [`Event::flags`].
pub mod flag {
    /// The release may be undone by a [`super::EventKind::Restore`], or continued by an `mremap`.
    pub const TENTATIVE: u16 = 1;
    /// The mapping is not the job's memory: the heap's own, a file's, or only reserved.
    pub const UNCOUNTED: u16 = 2;
    /// The mapping is shared memory.
    pub const SHARED: u16 = 4;
    /// A [`super::EventKind::PythonStack`] for this event came before it.
    pub const PYTHON: u16 = 8;
    /// The Python stack has more frames than were copied, or the output is incomplete.
    pub const TRUNCATED: u16 = 16;
    /// The block's stack was not sampled; other blocks' weights stand for it.
    pub const STACK_SKIPPED: u16 = 32;
    /// More output of the same system call follows.
    pub const CONTINUED: u16 = 64;
    /// The mapping is malloc's own, or is unmapped from malloc's library.
    pub const IN_MALLOC: u16 = 128;
    /// The mapping is meant for a thread's stack.
    pub const THREAD_STACK: u16 = 256;
    /// The sampler has published these stacks before, under the same key.
    pub const KNOWN_STACK: u16 = 512;
    /// The handle's memory is pinned RAM.
    pub const ON_HOST: u16 = 1024;
}

/// The head of every record.
#[derive(Clone, Copy, Debug, TryFromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Event {
    pub kind: EventKind,
    pub call: Call,
    /// See [`flag`].
    pub flags: u16,
    /// The stack was copied with probability `2^-stack_sample_log2`.
    pub stack_sample_log2: u16,
    /// For a GPU function, its index in the daemon's table of them.
    pub row: u8,
    /// One more than the process's own number for a GPU, where the call says; otherwise 0.
    pub device: u8,
    /// The process, as the daemon's PID namespace numbers it.
    pub pid: u32,
    /// The thread, as the kernel numbers it.
    pub tid: u32,
    /// `CLOCK_MONOTONIC`.
    pub time_ns: u64,
    /// [`EventKind`] says what this and `size` mean.
    pub address: u64,
    pub size: u64,
}

/// A thread's registers. Its stack follows, from the start of the page that holds `sp`.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct NativeStack {
    /// The registers at the return of the probed call, or at its entry if that is all that is probed.
    pub registers: Registers,
    /// The stack pointer of the caller of a function whose return address a pending probe has replaced, or 0.
    pub hijacked_frame: u64,
    /// The return address that the probe replaced.
    pub hijacked_return: u64,
    /// How many pages were copied.
    pub pages: u64,
}

/// One frame of CPython.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct PythonFrame {
    /// The code object.
    pub code: u64,
    /// `f_lasti` or, from 3.11, the instruction pointer.
    pub instruction: u64,
    /// Tells code objects apart that reuse one address: see [`crate::capture::fingerprint`].
    pub fingerprint: u32,
    /// `is_entry` in 3.11; `owner` from 3.12.
    pub marker: u8,
    pub padding: u8,
    /// Which copy of the bytecode the thread runs, in free-threaded builds.
    pub bytecode_index: u16,
}

/// What the kernel programs could not deliver; indices of the `LOSSES` map.
#[derive(Clone, Copy, Debug)]
#[repr(u32)]
pub enum Loss {
    /// The ring was full, or a call could not be followed to its return.
    Event,
    /// Output did not reach the epoch matcher.
    Output,
    /// A child did not fit in the table of processes.
    Process,
    /// Pages of a file were cached that did not fit in the table of files.
    File,
}

impl Loss {
    pub const COUNT: u32 = 4;
}

/// What takes the job's time; indices of the `COSTS` map. The map's second half has the part of each cost
/// that is due to [frequent](Call::is_frequent) calls. Costs are counted and then priced, because the job's
/// system time is only sampled, and page faults swamp it.
#[derive(Clone, Copy, Debug)]
#[repr(u32)]
pub enum Cost {
    /// A hit of a uprobe on an instruction that the kernel emulates.
    Trap,
    /// A hit of a uprobe on an instruction that the kernel single-steps.
    SteppedTrap,
    /// A hit of a return probe.
    Return,
    /// A nanosecond of copying stacks.
    StackNanosecond,
}

impl Cost {
    pub const COUNT: u32 = 4;

    /// Returns the kind of cost that a hit of the probe with this cookie has.
    #[inline(always)]
    pub fn of_trap(cookie: u64) -> Self {
        if cookie & cookie::STEPPED == 0 { Self::Trap } else { Self::SteppedTrap }
    }
}

const _: () = assert!(size_of::<Event>() == 40);
