//! Stops the sampler in a process that confines itself with seccomp, where any system call could be fatal.

use core::ffi::{CStr, c_int};

use tracer_common::arch::syscall::{PRCTL, SECCOMP};
use tracer_common::event::{Call, EventKind};

use super::next::{self, NextFn};
use super::publish::EventWriter;
use super::thread::ThreadLocal;
use super::{arch, state, system};

/// Two lines start like this: that of the mode, and then that of the number of filters.
const FIELDS_START: &[u8] = b"\nSeccomp";
const PR_SET_SECCOMP: u32 = 22;
const SET_MODE_STRICT: u32 = 0;
const SET_MODE_FILTER: u32 = 1;
const PRCTL_MODE_STRICT: usize = 1;

unsafe extern "C" {
    safe fn __errno_location() -> *mut c_int;
}

/// Whether this program may have inherited a filter that the job has installed. A filter that was there when the job
/// began, as in a container, allows all that leakline itself needs, and `at_start` is the number of those.
///
/// This makes only calls that the loader has just made.
pub(super) fn has_new_filter(at_start: Option<&CStr>) -> bool {
    let (mut matched, mut mode_and_count, mut line) = (0, [0; 2], 0);
    // The file's list of groups has no limit, so it is searched as it is read.
    let is_read = system::read_bytes(c"/proc/self/status", |byte| match (FIELDS_START.get(matched), byte) {
        (None, b'\n') => (matched, line) = (1, line + 1),
        (None, b'0'..=b'9') => {
            mode_and_count.get_mut(line).into_iter().for_each(|it| *it = add_digit(*it, &byte))
        }
        (None, _) => {}
        (Some(&wanted), _) => matched = if byte == wanted { matched + 1 } else { usize::from(byte == b'\n') },
    });
    // Before Linux 5.9 the file gives only the mode.
    let count = mode_and_count[1].max(mode_and_count[0].min(1));
    is_read.is_none() || count > at_start.map_or(0, |text| text.to_bytes().iter().fold(0, add_digit))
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

/// Stops the sampler around `call`, and for good if that succeeds.
#[cold]
fn stop_for(call: impl FnOnce() -> usize) -> usize {
    let writer = EventWriter::even_if_busy();
    let goodbye = writer.as_ref().map(|writer| writer.event(EventKind::Goodbye, Call::None, 0, 0));
    // A child of `vfork` shares the sampler with its parent, which is not being confined.
    let Some((writer, goodbye)) = writer.zip(goodbye).filter(|(_, it)| it.pid == system::process_id()) else {
        return call();
    };
    // A thread without a seed would read the processor's clock, which strict mode forbids.
    ThreadLocal::current().random.update(|random| random | 1);
    let ring = state::disconnect();
    let result = call();
    match result as c_int {
        -1 => state::connect_to(ring),
        _ => drop(writer.no_stacks(&goodbye, 0)),
    }
    result
}

/// Calls the successor with `words`. An allocator may call this as it starts, when a search for the successor could
/// deadlock, so until that is known the system call is made here.
#[inline(always)]
fn pass_on(next: &NextFn, [a, b, c, d, e, f, g]: [usize; 7], number: usize, arguments: [usize; 6]) -> usize {
    // SAFETY: the successor takes these words as its variable arguments, and the job vouches for them.
    let call = move || unsafe {
        if let Some(address) = next.known() {
            return core::mem::transmute::<usize, extern "C" fn(usize, ...) -> usize>(address)(
                a, b, c, d, e, f, g,
            );
        }
        match arch::syscall(number, arguments) as isize {
            error @ -4095..0 => (__errno_location().write(-error as c_int), usize::MAX).1,
            result => result as usize,
        }
    };
    if confines(number, arguments) { stop_for(call) } else { call() }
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
