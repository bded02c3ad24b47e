//! Stops the sampler in a process that confines itself with seccomp, where any system call could be fatal.

use core::ffi::{CStr, c_int};

use tracer_common::arch::syscall::{PRCTL, SECCOMP};
use tracer_common::event::{Call, EventKind};

use super::next::{self, NextFn};
use super::publish::EventWriter;
use super::thread::ThreadLocal;
use super::{arch, state, system};

const FILTERS_FIELD: &[u8] = b"\nSeccomp_filters:\t";
const PR_SET_SECCOMP: u32 = 22;
const SET_MODE_STRICT: u32 = 0;
const SET_MODE_FILTER: u32 = 1;
const PRCTL_MODE_STRICT: usize = 1;

unsafe extern "C" {
    safe fn __errno_location() -> *mut c_int;
}

/// Whether this program has inherited a filter that the job has installed. A filter that was there when the job
/// began, as in a container, allows all that leakline itself needs.
/// `at_start` is the number of those. This makes only calls that the loader has just made.
pub(super) fn has_new_filter(at_start: Option<&CStr>) -> bool {
    let (mut matched, mut count) = (0, 0);
    // The file's list of groups has no limit, so it is searched as it is read.
    system::read_bytes(c"/proc/self/status", |byte| {
        match FILTERS_FIELD.get(matched) {
            Some(&wanted) => matched = if byte == wanted { matched + 1 } else { usize::from(byte == b'\n') },
            None if byte.is_ascii_digit() => count = add_digit(count, &byte),
            None => return false,
        }
        true
    });
    count > at_start.map_or(0, |text| text.to_bytes().iter().fold(0, add_digit))
}

fn add_digit(number: u32, digit: &u8) -> u32 {
    number.wrapping_mul(10).wrapping_add(u32::from(digit & 15))
}

/// Whether a call turns seccomp on. Libraries also make invalid calls, to learn what the kernel supports.
fn confines(number: usize, [first, second, third, ..]: [usize; 6]) -> bool {
    match (number as u64, first as u32) {
        (PRCTL, PR_SET_SECCOMP) => second == PRCTL_MODE_STRICT || third != 0,
        (SECCOMP, SET_MODE_STRICT) => second as u32 == 0,
        (SECCOMP, SET_MODE_FILTER) => third != 0,
        _ => false,
    }
}

#[cold]
fn stop() {
    if let Some(writer) = EventWriter::even_if_busy() {
        writer.no_stacks(&writer.event(EventKind::Goodbye, Call::None, 0, 0), 0);
    }
    // A thread without a seed would read the processor's clock, which strict mode forbids.
    ThreadLocal::current().random.update(|random| random | 1);
    state::disconnect();
}

/// Calls the successor with `words`. An allocator may call this as it starts, when a search for the successor could
/// deadlock, so until that is known the system call is made here.
#[inline(always)]
fn pass_on(next: &NextFn, words: [usize; 7], number: usize, arguments: [usize; 6]) -> usize {
    if confines(number, arguments) {
        stop();
    }
    let [a, b, c, d, e, f, g] = words;
    // SAFETY: the successor takes these words as its variable arguments, and the job vouches for them.
    unsafe {
        if let Some(address) = next.known() {
            return core::mem::transmute::<usize, extern "C" fn(usize, ...) -> usize>(address)(
                a, b, c, d, e, f, g,
            );
        }
        match arch::syscall(number, arguments) as isize {
            error @ -4095..0 => (__errno_location().write(-error as c_int), usize::MAX).1,
            result => result as usize,
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn prctl(a: usize, b: usize, c: usize, d: usize, e: usize) -> usize {
    pass_on(&next::PRCTL, [a, b, c, d, e, 0, 0], PRCTL as usize, [a, b, c, d, e, 0])
}

/// libc has no function for the `seccomp` call, so libseccomp and others make it through this one.
#[unsafe(no_mangle)]
extern "C" fn syscall(number: usize, a: usize, b: usize, c: usize, d: usize, e: usize, f: usize) -> usize {
    pass_on(&next::SYSCALL, [number, a, b, c, d, e, f], number, [a, b, c, d, e, f])
}
