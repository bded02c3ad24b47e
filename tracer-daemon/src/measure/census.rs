//! Takes a census of each heap whose probes are off, as often as the CPU budget allows.
//!
//! Counting by size class tells a leak from a full cache beside it, which the noisy total cannot.

use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use tracer_collect::ledger::AddressMap;
use tracer_host::process::RssCounters;
use tracer_model::{Census, ClassCount, Pid, SizeClass, SizeHistogram};

use super::chunks::{self, ChunkCounter};
use super::glibc;
use super::messages::{MeasureEvent, MeasureRequest, MeasureTarget};
use super::meter::MemoryMeter;
use crate::limits::cpu_budget::CpuBudget;
use crate::process::files;
use crate::process::memory::ProcessMemory;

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

struct HeapState {
    exec_id: u64,
    memory: ProcessMemory,
    /// Where the main heap starts.
    start: Option<u64>,
    bins: Option<u64>,
    counter: ChunkCounter,
    failures: u32,
    tried: Instant,
    holes: i64,
}

impl HeapState {
    fn new(target: &MeasureTarget) -> Self {
        Self {
            exec_id: target.started_ns,
            memory: ProcessMemory::open_resident(target.pid),
            start: files::heap_start(target.pid),
            bins: None,
            counter: ChunkCounter::default(),
            failures: 0,
            tried: Instant::now(),
            holes: 0,
        }
    }

    /// A process that has swapped is not counted, since reading its heap would bring the pages back.
    fn can_be_counted(&self, target: &MeasureTarget) -> bool {
        target.glibc_data.is_some()
            && (self.failures < MAX_FAILURES || self.tried.elapsed() > RETRY)
            && RssCounters::of(target.pid).is_some_and(|resident| resident.swapped == 0)
    }

    fn count(&mut self, target: &MeasureTarget, send: &impl Fn(MeasureEvent)) -> Option<SizeHistogram> {
        let (memory, refusals) = (&self.memory, self.memory.refusals());
        self.bins =
            self.bins.or_else(|| memory.unless_swapped(|| glibc::main_bins(memory, target.glibc_data?)));
        let arenas = glibc::arenas(memory, self.bins?)?;
        let (free, heaps) =
            (glibc::free_chunks(memory, &arenas)?, glibc::heaps(memory, &arenas, self.start?));
        let mut histogram = self.counter.count(memory, &heaps, &free, Instant::now() + COUNT_TIMEOUT)?;
        let chunks = target.address_map.chunks().filter(|&(class, _)| !is_huge(class));
        chunks.for_each(|(class, count)| *histogram.entry(class).or_default() += count);
        let gone = target.claims.iter().filter(|check| chunks::is_freed(memory, &free, check));
        // A page that has gone to swap meanwhile reads as nothing, which would look like a freed block.
        let gone = Some(gone.copied().collect()).filter(|_| memory.refusals() == refusals)?;
        self.holes = free.iter().map(|hole| (hole.end - hole.start).min(1 << 40) as i64).sum();
        send(MeasureEvent::Freed(target.pid, gone));
        Some(histogram)
    }
}

pub(super) struct HeapCounter {
    heaps: FxHashMap<Pid, HeapState>,
    budget: CpuBudget,
    counted: Instant,
}

impl HeapCounter {
    pub(super) fn new() -> Self {
        Self { heaps: FxHashMap::default(), budget: CpuBudget::new(), counted: Instant::now() }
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
            let mut histogram = None;
            if is_due && heap.can_be_counted(target) {
                histogram = heap.count(target, send);
                heap.tried = Instant::now();
                heap.failures = if histogram.is_some() { 0 } else { heap.failures + 1 };
            }
            Census { pid: target.pid, exec_id: target.started_ns, histogram }
        };
        self.budget.spend(|| targets.iter().filter(|target| target.is_estimated).map(census).collect())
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

    /// Estimates the live bytes of a process whose heap probes are off: its resident bytes, less its holes.
    pub(super) fn live(&self, pid: Pid, resident: u64) -> Option<i64> {
        self.heaps.get(&pid).map(|heap| resident as i64 - heap.holes)
    }
}
