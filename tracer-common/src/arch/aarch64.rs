//! Defines the registers and system call numbers of AArch64.

use core::mem::offset_of;

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// The width of a process's addresses. The bits above may hold a return address's signature.
pub const ADDRESS_BITS: u32 = 48;
/// The bytes that a call instruction pushes on the stack.
pub const PUSHED_BY_CALL: u64 = 0;
/// The offset, in musl's thread descriptor, of the pointer to the values of pthread keys.
pub const MUSL_THREAD_VALUES: u16 = 0x70;
/// The size of that descriptor, which ends at the thread pointer.
pub const MUSL_THREAD_BYTES: u64 = 0xc8;
/// The size of glibc's `pthread_mutex_t`.
pub const MUTEX_BYTES: u64 = 48;
/// The offset of `st_rdev` in `struct stat`.
pub const STAT_RDEV: usize = 32;
pub(super) const GLIBC_THREAD_HEADER: u16 = 0xc0;

/// The start of the kernel's `struct pt_regs`.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
#[allow(missing_docs, reason = "each field is the register of that name")]
pub struct Registers {
    pub x: [u64; 29],
    pub fp: u64,
    pub lr: u64,
    pub sp: u64,
    pub ip: u64,
    pub pstate: u64,
    pub orig_x0: u64,
    pub syscallno: u64,
}

impl Registers {
    /// The offsets of a function's arguments.
    pub const ARGUMENTS: [usize; 6] = [0, 8, 16, 24, 32, 40];
    /// The offset of a function's result.
    pub const RESULT: usize = 0;
    /// The offset of the second word of a result that has two.
    pub const SECOND_RESULT: usize = 8;
    /// The offsets of a system call's arguments, which are still there when it returns.
    pub const SYSCALL_ARGUMENTS: [usize; 5] = [offset_of!(Self, orig_x0), 8, 16, 24, 32];
    /// The offset of a system call's number, which is 32 bits wide.
    pub const SYSCALL_NUMBER: usize = offset_of!(Self, syscallno);
    /// A register's offset, a mask, and the masked value that means a 64-bit program in user mode.
    pub const USER_MODE: (usize, u64, u64) = (offset_of!(Self, pstate), 0x1f, 0);
}

/// The numbers of system calls.
#[allow(missing_docs, reason = "each is the call of that name")]
pub mod syscall {
    pub const BRK: u64 = 214;
    pub const CLOSE: u64 = 57;
    pub const FSTAT: u64 = 80;
    pub const FSTATFS: u64 = 44;
    pub const GETPID: u64 = 172;
    pub const GETTID: u64 = 178;
    pub const MADVISE: u64 = 233;
    pub const MMAP: u64 = 222;
    pub const MPROTECT: u64 = 226;
    pub const MREMAP: u64 = 216;
    pub const MUNMAP: u64 = 215;
    pub const OPENAT: u64 = 56;
    /// `ppoll`, on which libc builds `poll` here.
    pub const POLL: u64 = 73;
    pub const PRCTL: u64 = 167;
    pub const PWRITE: u64 = 68;
    pub const READ: u64 = 63;
    pub const READLINKAT: u64 = 78;
    pub const SCHED_YIELD: u64 = 124;
    pub const SECCOMP: u64 = 277;
    pub const SIGPROCMASK: u64 = 135;
    pub const WRITE: u64 = 64;
    pub const WRITEV: u64 = 66;
}
