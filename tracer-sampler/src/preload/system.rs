//! Makes raw system calls, which leave `errno` alone and bypass other libraries' hooks.

use core::ffi::CStr;
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::Relaxed;

use tracer_common::arch::STAT_RDEV;
use tracer_common::arch::syscall::*;
use tracer_common::ring::GUARD_BYTES;

use super::{arch, weak};

pub(super) const PAGE: usize = tracer_common::event::PAGE;

const AT_FDCWD: usize = -100isize as usize;
const O_RDONLY_CLOEXEC: usize = 0o2_000_000;
const O_RDWR_CLOEXEC: usize = 0o2_000_002;
const PROT_RW: usize = 3;
const MAP_SHARED: usize = 1;
const MAP_ANON_NORESERVE: usize = 0x4022;
const MADV_NOHUGEPAGE: usize = 15;
const MADV_WIPEONFORK: usize = 18;
const MADV_POPULATE_READ: usize = 22;
const PR_SET_PTRACER: usize = 0x5961_6d61;
const TMPFS_MAGIC: usize = 0x0102_1994;
/// The device 1:5, as `stat` encodes it.
const DEV_ZERO: usize = 1 << 8 | 5;
const EFAULT: usize = -14isize as usize;

/// The size of a page, or 0 if the kernel lacks [`MADV_POPULATE_READ`].
static POPULATED_BYTES: AtomicUsize = AtomicUsize::new(0);

/// # Safety
/// The arguments must suit the call.
unsafe fn raw<const N: usize>(number: u64, given: [usize; N]) -> usize {
    // SAFETY: the caller vouches for the arguments.
    unsafe {
        arch::syscall(number as usize, core::array::from_fn(|index| given.get(index).copied().unwrap_or(0)))
    }
}

/// # Safety
/// As for [`raw`].
unsafe fn call<const N: usize>(number: u64, given: [usize; N]) -> Option<usize> {
    // SAFETY: the caller vouches for the arguments.
    Some(unsafe { raw(number, given) }).filter(|&result| result < -4095isize as usize)
}

pub(super) fn process_id() -> u32 {
    // SAFETY: the call takes no arguments.
    unsafe { raw(GETPID, []) as u32 }
}

/// Takes the id from libc where it can, since a seccomp filter that the sampler has not seen may forbid `gettid`.
pub(super) fn thread_id() -> u32 {
    let mut clock = 0;
    // SAFETY: the thread is the calling one, and `gettid` takes no arguments.
    unsafe {
        match weak::THREAD_CLOCK.map(|get| get(arch::thread(), &mut clock)) {
            // The id of a thread's clock holds the complement of the thread's own, above three bits.
            Some(0) => !(clock >> 3) as u32,
            _ => raw(GETTID, []) as u32,
        }
    }
}

pub(super) fn yield_cpu() {
    // SAFETY: the call takes no arguments.
    unsafe { raw(SCHED_YIELD, []) };
}

/// Finds out whether [`is_readable`] can use `madvise`, as it can since Linux 5.14.
pub(super) fn prepare(page_bytes: usize) {
    // SAFETY: advice for no bytes changes nothing.
    let is_known = unsafe { call(MADVISE, [0, 0, MADV_POPULATE_READ]) }.is_some();
    POPULATED_BYTES.store(if is_known { page_bytes } else { 0 }, Relaxed);
}

/// Whether reading at `address` is safe. It prefers `madvise`, which a seccomp filter must allow for malloc's sake.
/// Otherwise it uses `sigprocmask`, which reads its mask before it rejects a bad `how`.
pub(super) fn is_readable(address: usize) -> bool {
    // SAFETY: the advice does what a read would, and with an invalid `how` the other call changes nothing.
    unsafe {
        match POPULATED_BYTES.load(Relaxed) {
            0 => address != 0 && raw(SIGPROCMASK, [usize::MAX, address, 0, 8]) != EFAULT,
            page => call(MADVISE, [address & !(page - 1), page, MADV_POPULATE_READ]).is_some(),
        }
    }
}

/// Lets a process that is no ancestor read this one's memory, where Yama would forbid it.
pub(super) fn allow_reader(pid: u64) {
    // SAFETY: the call takes integers.
    unsafe { raw(PRCTL, [PR_SET_PTRACER, pid as usize]) };
}

/// Whether a descriptor's file is shared memory, rather than page cache. Devices are in a tmpfs too, but of those
/// only `/dev/zero` maps shared memory.
pub(super) fn is_shmem(file: usize) -> bool {
    let word_of = |call, offset: usize| {
        let mut words = [0usize; 18];
        // SAFETY: the array has room for a `struct statfs` or a `struct stat`.
        unsafe { raw(call, [file, words.as_mut_ptr() as usize]) };
        words.get(offset / 8).copied()
    };
    word_of(FSTATFS, 0) == Some(TMPFS_MAGIC) && matches!(word_of(FSTAT, STAT_RDEV), Some(0 | DEV_ZERO))
}

/// Calls `mmap` on the job's behalf, with the job's arguments.
pub(super) fn map(
    wanted: usize,
    bytes: usize,
    protection: usize,
    how: usize,
    file: usize,
    offset: usize,
) -> Option<usize> {
    // SAFETY: the job vouches for the arguments.
    unsafe { call(MMAP, [wanted, bytes, protection, how, file, offset]) }
}

/// Maps zeroed memory that takes RAM only as it is written. It is mapped without access at first, so that the
/// kernel probes do not count it as the job's.
pub(super) fn reserve(bytes: usize) -> Option<usize> {
    // SAFETY: the kernel chooses the address, and the advice is for that mapping alone.
    unsafe {
        let start = call(MMAP, [0, bytes, 0, MAP_ANON_NORESERVE, usize::MAX])?;
        raw(MADVISE, [start, bytes, MADV_NOHUGEPAGE]);
        call(MPROTECT, [start, bytes, PROT_RW]).map(|_| start)
    }
}

/// Like [`reserve`], but the memory is zeroed again in every child, however it is forked.
pub(super) fn reserve_wiped(bytes: usize) -> Option<usize> {
    // SAFETY: the advice is for the new mapping alone.
    reserve(bytes).filter(|&start| unsafe { call(MADVISE, [start, bytes, MADV_WIPEONFORK]) }.is_some())
}

/// Like [`reserve`], but between two guards that keep the kernel from merging it with its neighbours.
pub(super) fn reserve_guarded(bytes: usize) -> Option<usize> {
    let start = reserve(bytes + 2 * GUARD_BYTES)? + GUARD_BYTES;
    for guard in [start - GUARD_BYTES, start + bytes] {
        // SAFETY: both ends of the new mapping are unused.
        unsafe { raw(MPROTECT, [guard, GUARD_BYTES, 0]) };
    }
    Some(start)
}

/// # Safety
/// The memory must come from [`reserve_guarded`], and nothing may use it.
pub(super) unsafe fn release_guarded(start: usize, bytes: usize) {
    // SAFETY: the caller vouches for the range.
    unsafe { raw(MUNMAP, [start - GUARD_BYTES, bytes + 2 * GUARD_BYTES]) };
}

fn with_file<T>(path: &CStr, flags: usize, work: impl FnOnce(usize) -> Option<T>) -> Option<T> {
    // SAFETY: the path is a string.
    let file = unsafe { call(OPENAT, [AT_FDCWD, path.as_ptr() as usize, flags]) }?;
    let result = work(file);
    // SAFETY: the descriptor is this function's own.
    unsafe { raw(CLOSE, [file]) };
    result
}

/// Gives `take` each byte of a file in `/proc`, which fills the buffer unless it ends.
pub(super) fn read_bytes(path: &CStr, mut take: impl FnMut(u8)) -> Option<()> {
    with_file(path, O_RDONLY_CLOEXEC, |file| {
        let mut bytes = [0u8; 2048];
        loop {
            // SAFETY: the buffer has the length that is passed.
            let count = unsafe { call(READ, [file, bytes.as_mut_ptr() as usize, bytes.len()]) }?;
            bytes.iter().take(count).for_each(|&byte| take(byte));
            if count < bytes.len() {
                return Some(());
            }
        }
    })
}

/// Maps the memory file that a link in `/proc` leads to, if the file has this name. The check is needed
/// because the link can be another process's once the daemon has ended.
pub(super) fn map_memory_file(link: &CStr, name: &str, bytes: usize) -> Option<usize> {
    let mut target = [0u8; 64];
    let arguments = [AT_FDCWD, link.as_ptr() as usize, target.as_mut_ptr() as usize, target.len()];
    // SAFETY: the buffer has the length that is passed.
    unsafe { call(READLINKAT, arguments) }?;
    target.strip_prefix(b"/memfd:").filter(|rest| rest.starts_with(name.as_bytes()))?;
    // SAFETY: the kernel chooses the address. As in `reserve`, access is given afterwards.
    with_file(link, O_RDWR_CLOEXEC, |file| unsafe {
        let start = call(MMAP, [0, bytes, 0, MAP_SHARED, file])?;
        call(MPROTECT, [start, bytes, PROT_RW]).map(|_| start)
    })
}

/// Writes a word, even to a page that is read-only.
///
/// # Safety
/// Whatever reads the word must be able to use the new value.
pub(super) unsafe fn overwrite(address: usize, word: usize) {
    // SAFETY: the source has 8 bytes, and the caller vouches for the destination.
    with_file(c"/proc/self/mem", O_RDWR_CLOEXEC, |file| unsafe {
        call(PWRITE, [file, &raw const word as usize, 8, address])
    });
}
