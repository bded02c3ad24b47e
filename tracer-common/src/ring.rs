//! Implements the ring in shared memory through which the sampler publishes events.
//!
//! Any thread of any process may write, and none ever waits. The reader trusts nothing in the ring.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicU8, AtomicU16, AtomicU64};

use crate::config::PythonLayout;
use crate::sampling::CLASSES;

/// The variable that gives a job the ring's path.
pub const ENV_VAR: &core::ffi::CStr = c"LEAKLINE_RING";
/// The variable that gives the number of seccomp filters with which the job began, if it had any.
pub const FILTERS_ENV_VAR: &core::ffi::CStr = c"LEAKLINE_SECCOMP_FILTERS";
/// The ring's name as a memory file.
pub const NAME: &str = "leakline-ring";
/// The value of [`RingHeader::magic`] while a daemon reads the ring. Change it with any layout here.
pub const MAGIC: u64 = u64::from_le_bytes(*b"leakl\0\0\x02");
/// The size of the whole file.
pub const BYTES: usize = HEADER_BYTES + CELLS as usize * CELL_WORDS * 8;
/// The offset at which the ring's cells start.
pub const HEADER_BYTES: usize = 4096;
/// The size of each mapping in which the sampler marks blocks. It lies between two guards, and no thread's
/// stack has this size, so the daemon can tell it from the job's own memory.
pub const BITMAP_MAPPING_BYTES: usize = (8 << 20) + 3 * GUARD_BYTES;
/// The size of those guards, which is a whole number of pages on every processor.
pub const GUARD_BYTES: usize = 64 << 10;
/// The number of slots in which a process remembers the keys of the stacks that it has published.
pub const KEYS: usize = 8192;
/// Keys change every `2^KEY_LIFE_SHIFT` ns, so that stacks which the daemon could not keep are sent again.
pub const KEY_LIFE_SHIFT: u32 = 35;
/// The number of layouts: one per minor version of CPython, then one per free-threaded version.
pub const PYTHON_LAYOUTS: usize = 64;

const CELLS: u64 = 1 << 18;
const CELL_WORDS: usize = 8;
/// A record starts with a word that commits it, then its key.
const PREFIX_WORDS: usize = 2;
const LENGTH_BITS: u32 = 16;

/// Bits of [`RingHeader::options`].
pub mod option {
    /// No kernel probes run, so mappings and output are the sampler's to publish.
    pub const NO_PROBES: u64 = 1;
    /// See [`crate::config::ProbeSettings::observe_loaders`].
    pub const OBSERVE_LOADERS: u64 = 2;
}

/// Keeps what writers change away from what they only read.
#[repr(C, align(64))]
pub struct CacheLine(pub AtomicU64);

/// The start of the file. All zeros is valid.
#[repr(C)]
pub struct RingHeader {
    pub magic: AtomicU64,
    pub options: AtomicU64,
    /// The sampler must allow this process to read the job's memory.
    pub daemon_pid: AtomicU64,
    /// Keeps the bytes of old records from looking like a commit.
    pub salt: AtomicU64,
    /// A block is tracked with probability `2^-n`, where `n` is the entry for its [`crate::sampling::class`].
    pub sample_log2s: [AtomicU8; CLASSES],
    /// Each entry holds a [`PythonLayout`].
    pub python_layouts: [[AtomicU16; size_of::<PythonLayout>() / 2]; PYTHON_LAYOUTS],
    /// Counts the events for which there was no room.
    pub lost: CacheLine,
    head: CacheLine,
    tail: CacheLine,
}

const _: () = assert!(size_of::<RingHeader>() <= HEADER_BYTES);

/// One mapping of the file.
#[derive(Clone, Copy)]
pub struct Ring<'a> {
    pub header: &'a RingHeader,
    pub words: &'a [AtomicU64],
}

/// Room for one record. The reader waits for it until it is committed.
pub struct Reserved<'a> {
    commit: u64,
    record: &'a [AtomicU64],
}

impl<'a> Reserved<'a> {
    /// Returns the words in which the record's content goes.
    pub fn content(&self) -> &'a [AtomicU64] {
        self.record.get(PREFIX_WORDS..).unwrap_or_default()
    }

    /// Publishes the record.
    pub fn commit(self, key: u64) {
        if let [first, second, ..] = self.record {
            second.store(key, Relaxed);
            first.store(self.commit, Release);
        }
    }
}

impl<'a> Ring<'a> {
    fn tag(&self, position: u64) -> u64 {
        (position ^ self.header.salt.load(Relaxed) | 1 << 47) << LENGTH_BITS
    }

    fn cells(&self, position: u64, count: u64) -> Option<&'a [AtomicU64]> {
        self.words.get((position % CELLS) as usize * CELL_WORDS..)?.get(..count as usize * CELL_WORDS)
    }

    /// Returns how many eighths of the ring are in use.
    pub fn eighths_used(&self) -> u64 {
        let tail = self.header.tail.0.load(Acquire);
        self.header.head.0.load(Relaxed).wrapping_sub(tail) / (CELLS / 8)
    }

    /// Reserves room for `bytes` of content, which must be under 256 KiB. Returns `None` if the ring is full.
    pub fn reserve(&self, bytes: usize) -> Option<Reserved<'a>> {
        let count = (PREFIX_WORDS + bytes.div_ceil(8)).div_ceil(CELL_WORDS) as u64;
        // A record never wraps around. Instead, an empty record fills the end of the ring.
        let filler = |head: u64| Some(CELLS - head % CELLS).filter(|&left| left < count).unwrap_or(0);
        let tail = self.header.tail.0.load(Acquire);
        let advance = |head: u64| {
            Some(head.wrapping_add(filler(head) + count)).filter(|end| end.wrapping_sub(tail) <= CELLS)
        };
        let head = self.header.head.0.fetch_update(Relaxed, Relaxed, advance).ok()?;
        let at = |position, count| {
            Some(Reserved { commit: self.tag(position) | count, record: self.cells(position, count)? })
        };
        if filler(head) > 0 {
            let empty = at(head, filler(head))?;
            empty.content().first()?.store(0, Relaxed);
            empty.commit(0);
        }
        at(head.wrapping_add(filler(head)), count)
    }

    /// Returns the key and content of the record at `position`, and the next position, if the record is
    /// committed. A filler's content starts with 0.
    pub fn read(&self, position: u64) -> Option<(u64, &'a [AtomicU64], u64)> {
        let count = self.cells(position, 1)?.first()?.load(Acquire) ^ self.tag(position);
        let record =
            self.cells(position, Some(count).filter(|count| (1..1 << LENGTH_BITS).contains(count))?)?;
        Some((record.get(1)?.load(Relaxed), record.get(PREFIX_WORDS..)?, position.wrapping_add(count)))
    }

    /// Lets writers reuse all that lies before `position`.
    pub fn release(&self, position: u64) {
        self.header.tail.0.store(position, Release);
    }

    /// Finds the first committed record after `position`, in case the writer there died before committing.
    pub fn next_committed(&self, position: u64) -> Option<u64> {
        let reserved = self.header.head.0.load(Relaxed).wrapping_sub(position).min(CELLS);
        (1..reserved).map(|step| position.wrapping_add(step)).find(|&later| self.read(later).is_some())
    }
}
