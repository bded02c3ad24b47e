//! Holds the ring, and what the sampler remembers about the process that it is in.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicPtr, AtomicU8, AtomicU32, AtomicU64, AtomicUsize};

use tracer_common::ring::{self, Ring, RingHeader, option};
use tracer_common::sampling::{CLASSES, NEVER};

/// The state that a child does not inherit. It starts as all zeros.
#[repr(C)]
pub(super) struct ProcessLocal {
    /// 0 until the process has sent its hello to the daemon.
    pub(super) pid: AtomicU32,
    /// How many threads are reading their Python frames.
    pub(super) readers: AtomicU32,
    /// The keys of the stacks that the process has published.
    pub(super) keys: [AtomicU64; ring::KEYS],
}

static IDLE: [AtomicU8; CLASSES] = [const { AtomicU8::new(NEVER) }; CLASSES];

static SAMPLE_LOG2S: AtomicPtr<[AtomicU8; CLASSES]> = AtomicPtr::new((&raw const IDLE).cast_mut());

static RING: AtomicUsize = AtomicUsize::new(0);

pub(super) static PROCESS: AtomicUsize = AtomicUsize::new(0);

#[inline(always)]
pub(super) fn sample_log2s() -> &'static [AtomicU8; CLASSES] {
    // SAFETY: it points to a static or into the ring, which is never unmapped.
    unsafe { &*SAMPLE_LOG2S.load(Relaxed) }
}

/// # Safety
/// `start` must be a mapping of the whole ring that is never unmapped.
pub(super) unsafe fn ring_at(start: usize) -> Ring<'static> {
    let words = (ring::BYTES - ring::HEADER_BYTES) / 8;
    // SAFETY: the caller vouches for the mapping, and any bytes are valid atomics.
    unsafe {
        let words = core::slice::from_raw_parts((start + ring::HEADER_BYTES) as *const AtomicU64, words);
        Ring { header: &*(start as *const RingHeader), words }
    }
}

/// Returns the ring and this process's state, while a daemon wants events.
pub(super) fn state() -> Option<(Ring<'static>, &'static ProcessLocal)> {
    let start = Some(RING.load(Acquire)).filter(|&start| start != 0)?;
    // SAFETY: `connect` stored both mappings, and zeros are a valid `ProcessLocal`.
    let (ring, process) = unsafe { (ring_at(start), &*(PROCESS.load(Relaxed) as *const ProcessLocal)) };
    (ring.header.magic.load(Relaxed) == ring::MAGIC).then_some((ring, process))
}

/// Starts to sample. `start` is the address of the ring, or 0 for none.
pub(super) fn connect_to(start: usize) {
    RING.store(start, Release);
    let in_ring = (start + core::mem::offset_of!(RingHeader, sample_log2s)) as *mut _;
    SAMPLE_LOG2S.store(if start == 0 { (&raw const IDLE).cast_mut() } else { in_ring }, Relaxed);
}

/// Stops the sampler, in this process and in its later forks. Returns the address of the ring.
pub(super) fn disconnect() -> usize {
    let start = RING.load(Relaxed);
    connect_to(0);
    start
}

fn has_option(bit: u64) -> bool {
    state().is_some_and(|(ring, _)| ring.header.options.load(Relaxed) & bit != 0)
}

pub(super) fn observes_loaders() -> bool {
    has_option(option::OBSERVE_LOADERS)
}

pub(super) fn has_no_probes() -> bool {
    has_option(option::NO_PROBES)
}
