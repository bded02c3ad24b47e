//! Defines the registers and system call numbers of x86-64.

use core::mem::offset_of;

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// The width of a process's addresses.
pub const ADDRESS_BITS: u32 = 47;
/// The bytes that a call instruction pushes on the stack.
pub const PUSHED_BY_CALL: u64 = 8;
/// The offset, in musl's thread descriptor, of the pointer to the values of pthread keys.
pub const MUSL_THREAD_VALUES: u16 = 0x80;
/// The size of glibc's `pthread_mutex_t`.
pub const MUTEX_BYTES: u64 = 40;
/// The offset of `st_rdev` in `struct stat`.
pub const STAT_RDEV: usize = 40;
pub(super) const GLIBC_THREAD_HEADER: u16 = 0x2c0;

/// The kernel's `struct pt_regs`.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
#[allow(missing_docs, reason = "each field is the register of that name")]
pub struct Registers {
    pub r15: u64,
    pub r14: u64,
    pub r13: u64,
    pub r12: u64,
    pub bp: u64,
    pub bx: u64,
    pub r11: u64,
    pub r10: u64,
    pub r9: u64,
    pub r8: u64,
    pub ax: u64,
    pub cx: u64,
    pub dx: u64,
    pub si: u64,
    pub di: u64,
    pub orig_ax: u64,
    pub ip: u64,
    pub cs: u64,
    pub flags: u64,
    pub sp: u64,
    pub ss: u64,
}

impl Registers {
    /// The offsets of a function's arguments.
    pub const ARGUMENTS: [usize; 6] = [
        offset_of!(Self, di),
        offset_of!(Self, si),
        offset_of!(Self, dx),
        offset_of!(Self, cx),
        offset_of!(Self, r8),
        offset_of!(Self, r9),
    ];
    /// The offset of a function's result.
    pub const RESULT: usize = offset_of!(Self, ax);
    /// The offset of the second word of a result that has two.
    pub const SECOND_RESULT: usize = offset_of!(Self, dx);
    /// The offsets of a system call's arguments, which are still there when it returns.
    pub const SYSCALL_ARGUMENTS: [usize; 5] = [
        offset_of!(Self, di),
        offset_of!(Self, si),
        offset_of!(Self, dx),
        offset_of!(Self, r10),
        offset_of!(Self, r8),
    ];
    /// The offset of a system call's number, which is 32 bits wide.
    pub const SYSCALL_NUMBER: usize = offset_of!(Self, orig_ax);
    /// A register's offset, a mask, and the masked value that means a 64-bit program in user mode.
    pub const USER_MODE: (usize, u64, u64) = (offset_of!(Self, cs), 0xffff, 0x33);
}

/// The numbers of system calls.
#[allow(missing_docs, reason = "each is the call of that name")]
pub mod syscall {
    pub const BRK: u64 = 12;
    pub const CLOSE: u64 = 3;
    pub const FSTAT: u64 = 5;
    pub const FSTATFS: u64 = 138;
    pub const GETPID: u64 = 39;
    pub const GETTID: u64 = 186;
    pub const MADVISE: u64 = 28;
    pub const MMAP: u64 = 9;
    pub const MPROTECT: u64 = 10;
    pub const MREMAP: u64 = 25;
    pub const MUNMAP: u64 = 11;
    pub const OPENAT: u64 = 257;
    pub const POLL: u64 = 7;
    pub const PRCTL: u64 = 157;
    pub const PWRITE: u64 = 18;
    pub const READ: u64 = 0;
    pub const READLINKAT: u64 = 267;
    pub const SCHED_YIELD: u64 = 24;
    pub const SECCOMP: u64 = 317;
    pub const SIGPROCMASK: u64 = 14;
    pub const WRITE: u64 = 1;
    pub const WRITEV: u64 = 20;
}
