//! Finds how much of the calling thread's stack can be copied, for the daemon to unwind.

use core::ffi::c_ulong;
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::Relaxed;

use tracer_common::config::MAX_STACK_PAGES;

use super::arch;
use super::system::{self, PAGE};
use super::thread::ThreadLocal;

const AT_PAGESZ: c_ulong = 6;
/// An entry of the auxiliary vector that points just above the main thread's frames.
const AT_RANDOM: c_ulong = 25;
/// Further from a known top than this, the stack is a coroutine's or a signal handler's.
const MAX_DEPTH: usize = 8 << 20;

static MAIN_TOP: AtomicUsize = AtomicUsize::new(0);

unsafe extern "C" {
    safe fn getauxval(kind: c_ulong) -> c_ulong;
}

pub(super) fn prepare() {
    system::prepare(getauxval(AT_PAGESZ) as usize);
    MAIN_TOP.store(getauxval(AT_RANDOM) as usize, Relaxed);
}

#[inline(always)]
pub(super) fn mix(hash: u64, word: u64) -> u64 {
    (hash.rotate_left(29) ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

/// Returns the distance from `sp` to the top of its stack, if known. libc puts the thread pointer there.
pub(super) fn depth(sp: usize) -> Option<usize> {
    let depth = arch::thread_pointer().wrapping_sub(sp).min(MAIN_TOP.load(Relaxed).wrapping_sub(sp));
    (depth < MAX_DEPTH).then_some(depth)
}

/// Returns how many pages can be copied, starting with the page that holds `sp`.
///
/// A coroutine's stack can lie just below a thread's, with memory between them that may be unmapped at any
/// time. So `sp` counts as on the thread's own stack only if no guard page separates it from the top. The
/// kernel maps nothing so near the main stack, so that needs no system call, which seccomp might forbid.
pub(super) fn pages(sp: usize) -> usize {
    let (thread, top) = (ThreadLocal::current(), (sp + depth(sp).unwrap_or(0)) / PAGE);
    let below = top - sp / PAGE;
    if MAIN_TOP.load(Relaxed).wrapping_sub(sp) < MAX_DEPTH {
        return (below + 1).min(MAX_STACK_PAGES);
    }
    while (thread.readable_pages.get() as usize) < below && !thread.has_hit_guard.get() {
        match system::is_readable((top - thread.readable_pages.get() as usize - 1) * PAGE) {
            true => thread.readable_pages.update(|pages| pages + 1),
            false => thread.has_hit_guard.set(true),
        }
    }
    if below <= thread.readable_pages.get() as usize { (below + 1).min(MAX_STACK_PAGES) } else { 1 }
}
