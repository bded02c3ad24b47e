//! Counts the chunks of glibc's heaps by size, from outside, while the job keeps running.
//!
//! Each chunk's header leads to the next. An impossible header shows that the heap has changed, and the
//! reader steps back. A heap is read in runs of chunks, and a run whose holes are unchanged is not reread.

use std::collections::BTreeMap;
use std::hash::BuildHasher;
use std::ops::Range;
use std::time::Instant;

use rustc_hash::FxBuildHasher;
use tracer_collect::ledger::BlockCheck;
use tracer_common::capture::ReadMemory;
use tracer_common::event::PAGE;
use tracer_common::sampling::ChunkHeader;
use tracer_model::{ClassCount, SizeClass, SizeHistogram};

use super::chunk_sample::{Chunk, ChunkSample};
use super::glibc::HeapSpan;
use crate::process::memory::{ProcessMemory, ReadBytes};

/// A run takes at most this many reads. After a quarter of them, it ends where a cached run starts.
const RUN_READS: usize = 64;
/// Blocks can change without leaving a hole, so each cached run is reread once in this many censuses.
const REREAD_EVERY: usize = 64;
const MAX_CACHED: usize = 1 << 16;
const MAX_FAILURES: usize = 12;
const MIN_CHUNK: u64 = 32;
/// A full heap ends in up to this many bytes of dummy chunks, which only mark its end.
const FENCEPOST: u64 = 48;
const PREVIOUS_IN_USE: u64 = 1;

struct ChunkRun {
    end: u64,
    holes_hash: u64,
    counts: Vec<(SizeClass, ClassCount)>,
    sampled: Vec<Chunk>,
}

/// Runs by their start address.
type Runs = BTreeMap<u64, ChunkRun>;

/// Reads headers through a buffer. It reads ahead only among small chunks, whose pages are all in use.
struct HeaderReader<'a> {
    memory: &'a ProcessMemory,
    start: u64,
    words: Vec<u64>,
    reads: usize,
}

impl HeaderReader<'_> {
    fn header(&mut self, chunk: u64, is_dense: bool) -> Option<[u64; 2]> {
        let held = |reader: &Self| {
            reader.words.get((chunk.checked_sub(reader.start)? / 8) as usize..)?.first_chunk().copied()
        };
        held(self).or_else(|| {
            let bytes = if is_dense { PAGE as u64 - chunk % PAGE as u64 } else { 16 };
            (self.start, self.words) = (chunk, self.memory.words(chunk, bytes as usize / 8));
            self.reads += 1;
            held(self)
        })
    }
}

fn read_run(
    memory: &ProcessMemory,
    start: u64,
    heap_end: u64,
    known: &Runs,
    sample: &mut ChunkSample,
) -> Option<ChunkRun> {
    let mut reader = HeaderReader { memory, start: 0, words: Vec::new(), reads: 0 };
    let (mut at, mut head) = (start, reader.header(start, true)?[1]);
    let (mut counts, mut holes, mut sampled) = ([ClassCount::default(); 256], Vec::new(), Vec::new());
    let mut starts = known.range(start..).map(|(&start, _)| start).peekable();
    while reader.reads < RUN_READS {
        while starts.next_if(|&start| start < at).is_some() {}
        if reader.reads >= RUN_READS / 4 && starts.peek() == Some(&at) {
            break;
        }
        let size = ChunkHeader(head).size();
        if heap_end.checked_sub(at)? <= FENCEPOST || size == heap_end - at {
            at = heap_end;
            break;
        }
        let is_valid_size = (MIN_CHUNK..=heap_end - at).contains(&size) && size.is_multiple_of(16);
        if !is_valid_size || ChunkHeader(head).is_mapped() {
            return None;
        }
        let [size_before, next] = reader.header(at + size, size < PAGE as u64 / 2)?;
        let bytes = size as i64;
        if next & PREVIOUS_IN_USE != 0 {
            let unaligned = if (at + 16) % 64 == 0 { 0 } else { bytes };
            counts[usize::from(SizeClass::of(size).0)] +=
                ClassCount { bytes, blocks: 1, mapped: 0, unaligned };
            sampled.extend(sample.choose((at, size)).then_some((at, size)));
        } else if size_before == size {
            counts[usize::from(SizeClass::HOLES.0)] += ClassCount { bytes, ..ClassCount::default() };
            holes.push(at..at + size);
        } else {
            return None;
        }
        (at, head) = (at + size, next);
    }
    let counts = (0..=255).map(SizeClass).zip(counts).filter(|(_, count)| count.bytes != 0).collect();
    Some(ChunkRun { end: at, holes_hash: FxBuildHasher.hash_one(&holes[..]), counts, sampled })
}

#[derive(Default)]
pub(super) struct ChunkCounter {
    known: Runs,
    counts: usize,
    pub(super) sample: ChunkSample,
}

impl ChunkCounter {
    /// Returns the counts and the chunks that were sampled. Returns `None` if a heap kept changing, is not glibc's,
    /// or was not finished by the `deadline`.
    pub(super) fn count(
        &mut self,
        memory: &ProcessMemory,
        heaps: &[HeapSpan],
        free: &[Range<u64>],
        deadline: Instant,
    ) -> Option<(SizeHistogram, Vec<Chunk>)> {
        self.counts += 1;
        self.sample.start_census();
        let mut read = Vec::new();
        let is_whole =
            heaps.iter().try_for_each(|heap| self.read_heap(memory, heap, free, deadline, &mut read));
        let mut counts = SizeHistogram::from([(SizeClass::HOLES, ClassCount::default())]);
        for &(class, count) in read.iter().flat_map(|(_, run)| &run.counts) {
            *counts.entry(class).or_default() += count;
        }
        let sampled = read.iter().flat_map(|(_, run)| &run.sampled).copied().collect();
        let unread = std::mem::take(&mut self.known).into_iter().filter(|_| is_whole.is_none());
        self.known = unread.chain(read).take(MAX_CACHED).collect();
        is_whole.map(|()| (counts, sampled))
    }

    fn read_heap(
        &mut self,
        memory: &ProcessMemory,
        heap: &HeapSpan,
        free: &[Range<u64>],
        deadline: Instant,
        read: &mut Vec<(u64, ChunkRun)>,
    ) -> Option<()> {
        let (first, mut at, mut end, mut failures) = (read.len(), heap.start, heap.end(memory), 0);
        let mut furthest = 0;
        while at != end {
            let is_unchanged = |known: &ChunkRun| {
                let holes = &free[free.partition_point(|hole| hole.end <= at)..];
                let holes = &holes[..holes.partition_point(|hole| hole.start < known.end)];
                known.end < end && known.holes_hash == FxBuildHasher.hash_one(holes)
            };
            let known =
                self.known.remove(&at).filter(|_| !(read.len() + self.counts).is_multiple_of(REREAD_EVERY));
            let mut known = known.filter(is_unchanged);
            known.iter_mut().for_each(|run| run.sampled.retain(|&chunk| self.sample.choose(chunk)));
            if let Some(run) = known.or_else(|| read_run(memory, at, end, &self.known, &mut self.sample)) {
                read.push((std::mem::replace(&mut at, run.end), run));
            } else {
                // This run's own start may no longer be a chunk, so repeated failures step further back.
                (failures, furthest) = if at > furthest { (1, at) } else { (failures + 1, furthest) };
                let back = read.len().saturating_sub(failures / 2).max(first);
                at = read.drain(back..).next().map_or(at, |(start, _)| start);
                end = heap.end(memory);
            }
            (failures <= MAX_FAILURES && Instant::now() < deadline).then_some(())?;
        }
        Some(())
    }
}

/// Whether a block is seen to be freed. A block of the same size at the same address looks still live.
pub(super) fn is_freed(memory: &ProcessMemory, free: &[Range<u64>], check: &BlockCheck) -> bool {
    let chunk = check.address.wrapping_sub(16);
    let hole = free.get(free.partition_point(|hole| hole.end <= chunk));
    hole.is_some_and(|hole| hole.contains(&chunk)) || {
        let header = ChunkHeader(memory.field(chunk, 8));
        let max_overhead = if header.is_mapped() { 2 * crate::system::page_bytes() } else { 64 };
        header.size().checked_sub(check.size).is_none_or(|overhead| overhead > max_overhead)
    }
}
