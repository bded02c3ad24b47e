//! Takes a census of each heap whose probes are off, as often as the CPU budget allows.
//!
//! Counting by size class tells a leak from a full cache beside it, which the noisy total cannot.

use std::ops::Range;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use tracer_collect::ledger::{AddressMap, CountedBlock, ZoneKind};
use tracer_host::process::RssCounters;
use tracer_model::{Census, ClassCount, Pid, Pool, SizeClass};

use super::chunks::{self, ChunkCounter};
use super::glibc;
use super::messages::{MeasureEvent, MeasureRequest, MeasureTarget};
use super::meter::{FreeChunks, MemoryMeter};
use super::preexisting::{PreexistingMap, arena_bytes};
use crate::limits::cpu_budget::CpuBudget;
use crate::process::memory::ProcessMemory;
use crate::process::pagemap::Pagemap;
use crate::process::{files, mappings};

const COUNT_TIMEOUT: Duration = Duration::from_secs(10);
/// The least time before a census that no epoch or tick has asked for.
const PAUSE: Duration = Duration::from_millis(250);
/// After this many failures in a row, only a heap's total size is measured until [`RETRY`] has passed.
const MAX_FAILURES: u32 = 4;
const RETRY: Duration = Duration::from_secs(60);

/// Whether the ledger tracks the mapped blocks of this class, so that a census leaves them out.
fn is_huge(class: SizeClass) -> bool {
    class >= SizeClass::of(AddressMap::HUGE)
}

/// What a census counts outside the heaps: the blocks that have mappings of their own, and perhaps CPython's arenas.
struct Mapped {
    counts: Vec<(SizeClass, ClassCount)>,
    chunks: Vec<Range<u64>>,
    arenas: Option<Vec<CountedBlock>>,
}

impl Mapped {
    /// Where no probe sees the mappings being made, they are recognised by their contents.
    fn of(target: &MeasureTarget, memory: &ProcessMemory, contents: &mut PreexistingMap) -> Option<Self> {
        if target.map_is_complete {
            let counts = target.address_map.chunks().filter(|&(class, _)| !is_huge(class)).collect();
            let chunks = target.address_map.chunk_zones().map(|(range, _)| range).collect();
            return Some(Self { counts, chunks, arenas: None });
        }
        let maps = Some(mappings::mappings(target.pid)).filter(|maps| !maps.is_empty())?;
        *contents = PreexistingMap::read(&maps, &Pagemap::open(target.pid)?, memory, contents);
        let arena = |pools: Range<u64>| CountedBlock {
            address: pools.start,
            size: arena_bytes(&pools),
            pool: Pool::Arena,
            sample_log2: 0,
        };
        let chunks = Vec::from_iter(contents.chunks());
        Some(Self {
            counts: chunks.iter().map(|chunk| ClassCount::mapped(chunk.end - chunk.start, 1)).collect(),
            chunks,
            arenas: Some(contents.ranges(ZoneKind::Objects).map(arena).collect()),
        })
    }
}

struct HeapState {
    exec_id: u64,
    memory: ProcessMemory,
    /// Where the main heap starts.
    start: Option<u64>,
    bins: Option<u64>,
    /// The arenas that the last census found.
    arenas: Vec<u64>,
    counter: ChunkCounter,
    /// What the last census recognised in the mappings, if it had to.
    contents: PreexistingMap,
    failures: u32,
    tried: Instant,
    /// The free chunks that the last census found, until a walk takes them.
    free: Option<Vec<Range<u64>>>,
    /// The bytes in large holes, once they have been read.
    holes: Option<u64>,
}

impl HeapState {
    fn new(target: &MeasureTarget) -> Self {
        Self {
            exec_id: target.started_ns,
            memory: ProcessMemory::open_resident(target.pid),
            start: files::heap_start(target.pid),
            bins: None,
            arenas: Vec::new(),
            counter: ChunkCounter::default(),
            contents: PreexistingMap::default(),
            failures: 0,
            tried: Instant::now(),
            free: None,
            holes: None,
        }
    }

    /// A process that has swapped is not counted, since reading its heap would bring the pages back.
    fn can_be_counted(&self, target: &MeasureTarget) -> bool {
        target.glibc_data.is_some()
            && (self.failures < MAX_FAILURES || self.tried.elapsed() > RETRY)
            && RssCounters::of(target.pid).is_some_and(|resident| resident.swapped == 0)
    }

    fn count(&mut self, target: &MeasureTarget, send: &impl Fn(MeasureEvent)) -> Option<Census> {
        let (memory, refusals) = (&self.memory, self.memory.refusals());
        self.bins =
            self.bins.or_else(|| memory.unless_swapped(|| glibc::main_bins(memory, target.glibc_data?)));
        let arenas = glibc::arenas(memory, self.bins?)?;
        let (free, heaps) =
            (glibc::free_chunks(memory, &arenas)?, glibc::heaps(memory, &arenas, self.start?));
        let (mut histogram, mut sampled) =
            self.counter.count(memory, &heaps, &free, Instant::now() + COUNT_TIMEOUT)?;
        let mapped = Mapped::of(target, memory, &mut self.contents)?;
        mapped.counts.iter().for_each(|&(class, count)| *histogram.entry(class).or_default() += count);
        let sample = &mut self.counter.sample;
        let chunks = mapped.chunks.iter().map(|chunk| (chunk.start, chunk.end - chunk.start));
        sampled.extend(chunks.filter(|&chunk| sample.choose(chunk)));
        let blocks = sampled.into_iter().filter_map(|chunk| sample.block(chunk));
        let mut blocks = Vec::from_iter(blocks.chain(mapped.arenas.iter().flatten().copied()));
        blocks.sort_unstable_by_key(|block| block.address);
        let checked = target.claims.iter().map(|&check| (check, chunks::is_freed(memory, &free, &check)));
        // A page that has gone to swap meanwhile reads as nothing, which would look like a freed block.
        let checked = Some(checked.collect()).filter(|_| memory.refusals() == refusals)?;
        (self.arenas, self.free) = (arenas, Some(free));
        send(MeasureEvent::Checked(target.pid, checked));
        send(MeasureEvent::Sampled(target.pid, blocks));
        let arenas = mapped.arenas.map(|arenas| ClassCount {
            bytes: arenas.iter().map(|arena| arena.size as i64).sum(),
            blocks: arenas.len() as i64,
            ..ClassCount::default()
        });
        Some(Census { pid: target.pid, exec_id: target.started_ns, histogram: Some(histogram), arenas })
    }
}

pub(super) struct HeapCounter {
    heaps: FxHashMap<Pid, HeapState>,
    budget: CpuBudget,
    holes_budget: CpuBudget,
    counted: Instant,
}

impl HeapCounter {
    pub(super) fn new() -> Self {
        Self {
            heaps: FxHashMap::default(),
            budget: CpuBudget::new(),
            holes_budget: CpuBudget::with(0.01, 0.2),
            counted: Instant::now(),
        }
    }

    /// Returns a census for each target whose heap probes are off. The histograms are missing if there is no
    /// `request`, or if the budget, which favours the end of an epoch, does not allow a count.
    pub(super) fn take(
        &mut self,
        targets: &[MeasureTarget],
        request: Option<&MeasureRequest>,
        send: &impl Fn(MeasureEvent),
    ) -> Vec<Census> {
        let is_due = match request {
            Some(&MeasureRequest::Footprint { ends_epoch, .. }) => self.budget.allows(ends_epoch),
            Some(MeasureRequest::Copies) => self.counted.elapsed() >= PAUSE && self.budget.allows(false),
            None => false,
        };
        self.counted = if is_due { Instant::now() } else { self.counted };
        let (mut before, heaps) = (std::mem::take(&mut self.heaps), &mut self.heaps);
        let census = |target: &MeasureTarget| {
            let known = before.remove(&target.pid).filter(|heap| heap.exec_id == target.started_ns);
            let heap = heaps.entry(target.pid).or_insert(known.unwrap_or_else(|| HeapState::new(target)));
            let mut census = None;
            if is_due && heap.can_be_counted(target) {
                let began = Instant::now();
                census = heap.count(target, send);
                tracing::debug!(target.pid, "census in {:.1?}", began.elapsed());
                heap.tried = Instant::now();
                heap.failures = if census.is_some() { 0 } else { heap.failures + 1 };
            }
            census.unwrap_or(Census { pid: target.pid, exec_id: target.started_ns, ..Census::default() })
        };
        self.budget.spend(|| targets.iter().filter(|target| target.is_estimated).map(census).collect())
    }

    /// Takes the free chunks that the latest censuses found. Reading them is half of the cost of a walk.
    pub(super) fn take_free_chunks(&mut self) -> FreeChunks {
        self.heaps.iter_mut().filter_map(|(&pid, heap)| Some((pid, heap.free.take()?))).collect()
    }

    /// Gives each heap that cannot be counted the total size that the `meter`'s last walk found.
    pub(super) fn fill_from_walk(
        &self,
        censuses: &mut [Census],
        meter: &MemoryMeter,
        send: &impl Fn(MeasureEvent),
    ) {
        let estimated = meter.targets.iter().filter(|target| target.is_estimated);
        for (census, target) in censuses.iter_mut().zip(estimated) {
            if let Some((heap, &bytes)) = self.heaps.get(&census.pid).zip(meter.heaps.get(&census.pid))
                && census.histogram.is_none()
                && !heap.can_be_counted(target)
            {
                let mut bytes = bytes as i64;
                if target.glibc_data.is_some() {
                    send(MeasureEvent::Uncountable);
                    let huge = target.address_map.chunks().filter(|&(class, _)| is_huge(class));
                    bytes -= huge.map(|(_, count)| count.bytes).sum::<i64>();
                }
                census.histogram =
                    Some([(SizeClass::ANY, ClassCount { bytes, ..ClassCount::default() })].into());
                send(MeasureEvent::Counted(vec![census.clone()]));
            }
        }
    }

    /// Reads the heaps' holes again if the budget allows. A pile that fills them does not show in the job's size.
    pub(super) fn poll_holes(&mut self) {
        let is_due = self.holes_budget.allows(true);
        let counted = self.heaps.values_mut().filter(|heap| is_due && !heap.arenas.is_empty());
        self.holes_budget.spend(|| {
            for HeapState { memory, arenas, holes, .. } in counted {
                *holes = memory.unless_swapped(|| glibc::large_free_bytes(memory, arenas)).or(*holes);
            }
        });
    }

    /// Estimates the live bytes of a process whose heap probes are off: its resident bytes, less its holes.
    pub(super) fn live(&self, pid: Pid, resident: u64) -> Option<i64> {
        self.heaps.get(&pid).map(|heap| resident as i64 - heap.holes.unwrap_or(0) as i64)
    }
}
