//! Reads glibc's arenas and free lists to measure slack. Taking slack as a remainder would hide other causes.
//!
//! The job goes on allocating meanwhile, so every link is checked against its reverse, and a list that
//! changed is read again. Chunks in the per-thread caches and fast bins count as live, as they do for glibc.

use std::ops::Range;

use tracer_common::capture::ReadMemory;

use crate::process::mappings::ARENA_ALIGNMENT;
use crate::process::memory::{ProcessMemory, ReadBytes};

const BINS: u64 = 127;
/// The bin in which chunks of any size wait to be sorted.
const UNSORTED_BIN: u64 = 0;
/// A bin from which on all chunks have at least this size.
const LARGE_BIN: (u64, u64) = (113, 16 << 10);
/// The offset from an arena's bins to its pointer to the next arena.
const NEXT: u64 = BINS * 16 + 16;
/// An arena's fields before its bins take at most this many words. They differ between releases.
const MAX_HEAD_WORDS: usize = 16;
/// The offset from an arena's bins to its end.
const END: u64 = NEXT + 40;
/// How many words of libc's data are searched for the main arena.
const DATA_WORDS: usize = 4096;
const MAX_HEAPS: usize = 1 << 16;
const MAX_ARENAS: usize = 4096;
const MAX_CHUNKS: usize = 500_000;
const ATTEMPTS: usize = 3;

/// The address of the bins among `words` words at `start`. No symbol names them, but the last bin is
/// never used, and an empty bin points twice at 16 bytes before itself.
fn find_bins(memory: &ProcessMemory, start: u64, words: usize) -> Option<u64> {
    let words = memory.words(start, words);
    let address = |index: usize| start + 8 * index as u64;
    let is_empty_bin = |&index: &usize| words[index..index + 2] == [address(index).wrapping_sub(16); 2];
    address((0..words.len().saturating_sub(1)).rfind(is_empty_bin)?).checked_sub((BINS - 1) * 16)
}

/// The bins of the main arena, given where libc's data starts.
pub(super) fn main_bins(memory: &ProcessMemory, data: u64) -> Option<u64> {
    find_bins(memory, data, DATA_WORDS)
}

/// The address of each arena's bins, the main arena's first; `None` if the arenas do not form a ring.
pub(super) fn arenas(memory: &ProcessMemory, main_bins: u64) -> Option<Vec<u64>> {
    let mut arenas = vec![main_bins];
    while arenas.len() < MAX_ARENAS {
        let next = memory.word(arenas.last()?.wrapping_add(NEXT));
        match find_bins(memory, next, MAX_HEAD_WORDS + 2 * BINS as usize)? {
            bins if bins == main_bins => return Some(arenas),
            bins => arenas.push(bins),
        }
    }
    None
}

/// The free chunk at the end of an arena's latest heap.
fn top(memory: &ProcessMemory, bins: u64) -> Range<u64> {
    let top = memory.word(bins.wrapping_sub(16));
    extent(top, memory.field(top, 8))
}

/// One heap: a contiguous sequence of chunks.
pub(super) struct HeapSpan {
    pub(super) start: u64,
    /// The main arena's bins, if this is its heap. Any other heap has its size in its own header.
    main_bins: Option<u64>,
}

impl HeapSpan {
    pub(super) fn end(&self, memory: &ProcessMemory) -> u64 {
        let heap = self.start & !(ARENA_ALIGNMENT - 1);
        self.main_bins.map_or_else(
            || heap + memory.field(heap, 16).min(ARENA_ALIGNMENT - 1).next_multiple_of(16),
            |bins| top(memory, bins).end,
        )
    }
}

/// The heaps of all arenas. The main heap starts at `first_break`, the program's initial `brk`.
pub(super) fn heaps(memory: &ProcessMemory, arenas: &[u64], first_break: u64) -> Vec<HeapSpan> {
    // Until the main arena is first used, its top chunk is a placeholder inside the arena itself.
    let main = arenas.first().filter(|&&bins| top(memory, bins).start != bins.wrapping_sub(16));
    let main = main.map(|&bins| HeapSpan { start: first_break.next_multiple_of(16), main_bins: Some(bins) });
    let others = arenas.iter().skip(1).flat_map(|&bins| {
        let latest = top(memory, bins).start & !(ARENA_ALIGNMENT - 1);
        let earlier = |&heap: &u64| Some(memory.field(heap, 8)).filter(|heap| (1..1 << 56).contains(heap));
        std::iter::successors(Some(latest).filter(|&heap| heap < 1 << 56), earlier).map(move |heap| {
            // In an arena's first heap, the arena itself lies between the heap's header and the chunks.
            let is_first = heap == bins & !(ARENA_ALIGNMENT - 1);
            let start = if is_first { bins + END } else { heap + memory.word(heap) % ARENA_ALIGNMENT };
            HeapSpan { start: start.next_multiple_of(16), main_bins: None }
        })
    });
    main.into_iter().chain(others).take(MAX_HEAPS).collect()
}

/// Every free chunk, in order of address; `None` if there are too many.
pub(super) fn free_chunks(memory: &ProcessMemory, arenas: &[u64]) -> Option<Vec<Range<u64>>> {
    chunks_in_bins(memory, arenas, |_| true)
}

/// The bytes in large free chunks. There are few of those, so this can be asked often.
pub(super) fn large_free_bytes(memory: &ProcessMemory, arenas: &[u64]) -> Option<u64> {
    let chunks = chunks_in_bins(memory, arenas, |index| index == UNSORTED_BIN || index >= LARGE_BIN.0)?;
    let sizes = chunks.iter().map(|chunk| (chunk.end - chunk.start).min(1 << 40));
    Some(sizes.filter(|&size| size >= LARGE_BIN.1).sum())
}

fn chunks_in_bins(
    memory: &ProcessMemory,
    arenas: &[u64],
    is_wanted: fn(u64) -> bool,
) -> Option<Vec<Range<u64>>> {
    let mut chunks = Vec::new();
    for &bins in arenas {
        chunks.push(top(memory, bins));
        let heads = memory.words(bins, 2 * BINS as usize);
        for (index, links) in (0..).zip(heads.chunks(2)).filter(|&(index, _)| is_wanted(index)) {
            let bin = bins.wrapping_add(16 * index).wrapping_sub(16);
            if links[0] != bin {
                read_bin(memory, bin, &mut chunks)?;
            }
        }
    }
    chunks.sort_unstable_by_key(|chunk| chunk.start);
    // A chunk that was split or merged during the reading may have been seen twice.
    chunks.dedup_by(|later, earlier| later.start < earlier.end);
    Some(chunks)
}

fn extent(chunk: u64, size: u64) -> Range<u64> {
    chunk..chunk.saturating_add(size & !15)
}

/// Adds a bin's chunks. If the list changes during every attempt, adds those read before the last change.
fn read_bin(memory: &ProcessMemory, bin: u64, chunks: &mut Vec<Range<u64>>) -> Option<()> {
    let before = chunks.len();
    for _ in 0..ATTEMPTS {
        chunks.truncate(before);
        let (mut previous, mut chunk) = (bin, memory.field(bin, 16));
        while chunk != bin
            && let [size, forward, back] = memory.words(chunk.wrapping_add(8), 3)[..]
            && back == previous
        {
            if chunks.len() >= MAX_CHUNKS {
                return None;
            }
            chunks.push(extent(chunk, size));
            (previous, chunk) = (chunk, forward);
        }
        if chunk == bin {
            break;
        }
    }
    Some(())
}
