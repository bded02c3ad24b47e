//! Measures a job: cheaply and often from the kernel's counters, and by a page walk where that is affordable.

use std::ops::Range;
use std::rc::Rc;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use tracer_host::limits::{MemoryLimits, shm_headroom};
use tracer_host::process::RssCounters;
use tracer_model::{Buffers, Causes, Footprint, MAX_SPAN_PROCESSES, Pid};

use super::buffers::BlockHistory;
use super::glibc;
use super::messages::{MeasureEvent, MeasureTarget};
use super::preexisting::PreexistingMap;
use super::walk::{AddressSpace, CodeCache, PageWalk};
use crate::ipc::requests::ProcFile;
use crate::process::memory::ProcessMemory;
use crate::process::pagemap::Pagemap;
use crate::process::{files, mappings};

/// Libraries' code is walked only this often, since it hardly changes and takes longest to walk.
const CODE_TTL: Duration = Duration::from_secs(30);
const MIN_HOLE: u64 = 1024;
/// Pages in mappings that the ledger does not know count only once this many walks in a row have met them.
const UNKNOWN_WALKS: usize = 4;

/// The free chunks of some processes' heaps.
pub(super) type FreeChunks = FxHashMap<Pid, Vec<Range<u64>>>;

/// What is remembered of a process until it ends or calls `exec`.
#[derive(Default)]
struct ProcessState {
    started_ns: u64,
    /// The bytes by which its counters overstate its part of the job, because it shares pages.
    overlap: i64,
    high_water: u64,
    bins: Option<u64>,
    preexisting: Option<Rc<PreexistingMap>>,
    blocks: BlockHistory,
}

#[derive(Default)]
pub(super) struct MemoryMeter {
    pub(super) targets: Vec<MeasureTarget>,
    states: FxHashMap<Pid, ProcessState>,
    code: CodeCache,
    code_cleared: Option<Instant>,
    /// Each process's resident bytes at the last poll.
    pub(super) resident: Vec<(Pid, u64)>,
    /// The largest processes in the last footprint, with the bytes of each.
    pub(super) largest: Vec<(Pid, u64)>,
    /// The size of each process's heap at the last walk, less the holes that are known.
    pub(super) heaps: FxHashMap<Pid, u64>,
    unknown: [u64; UNKNOWN_WALKS],
    last: Footprint,
    peak_bytes: u64,
    peak_copied_bytes: u64,
}

impl MemoryMeter {
    /// Sets the processes to measure, parents first.
    pub(super) fn set_targets(&mut self, targets: Vec<MeasureTarget>) {
        let mut before = std::mem::take(&mut self.states);
        for target in &targets {
            let fresh = || {
                let resident = RssCounters::of(target.pid).unwrap_or_default();
                // Until a walk shows otherwise, assume that a fork shares every page with its parent.
                let overlap = if target.forked_from.is_some() { resident.bytes as i64 } else { 0 };
                ProcessState {
                    started_ns: target.started_ns,
                    overlap,
                    high_water: resident.high_water,
                    ..ProcessState::default()
                }
            };
            let known = before.remove(&target.pid).filter(|state| state.started_ns == target.started_ns);
            self.states.insert(target.pid, known.unwrap_or_else(fresh));
        }
        self.targets = targets;
    }

    /// Returns the job's memory by the kernel's counters, or `None` once it has ended. Updates the peak.
    pub(super) fn poll(&mut self) -> Option<u64> {
        let (mut sum, mut spike) = (None, 0);
        self.resident.clear();
        for (&pid, state) in &mut self.states {
            let Some(resident) = RssCounters::of(pid) else { continue };
            self.resident.push((pid, resident.bytes));
            *sum.get_or_insert(0) += resident.bytes.saturating_add_signed(-state.overlap);
            // A new high-water mark reveals a spike that came and went between two polls.
            if std::mem::replace(&mut state.high_water, resident.high_water) < resident.high_water {
                spike = spike.max(resident.below_high_water);
            }
        }
        self.peak_bytes = self.peak_bytes.max(sum? + spike);
        sum
    }

    /// Combines the counters with a walk's `causes`, if any. A job that has ended keeps its last figures.
    pub(super) fn footprint(&mut self, causes: Option<Causes>, limits: &MemoryLimits) -> Footprint {
        let polled = self.poll();
        let is_alive = self.targets.first().is_some_and(|root| RssCounters::of(root.pid).is_some());
        self.last.causes = causes.filter(|_| is_alive);
        self.last.buffers = Buffers::default();
        self.states.values().for_each(|state| state.blocks.add_to(&mut self.last.buffers));
        let host_bytes = causes.map(|causes| causes.host_bytes()).or(polled);
        if is_alive && let Some(host_bytes) = host_bytes {
            let part =
                |&(pid, bytes): &(Pid, u64)| (pid, bytes.saturating_add_signed(-self.states[&pid].overlap));
            self.largest = self.resident.iter().map(part).collect();
            self.largest.sort_by_key(|&(pid, bytes)| (std::cmp::Reverse(bytes), pid));
            self.largest.truncate(MAX_SPAN_PROCESSES);
            self.last.host_bytes = host_bytes;
            self.last.headroom = limits.headroom().map(|mut room| {
                // The headroom is read after the walk, so undo any change in the job's memory since then.
                room.free_bytes = (room.free_bytes + polled.unwrap_or(host_bytes)).saturating_sub(host_bytes);
                room
            });
            self.last.shared_headroom = self
                .targets
                .first()
                .and_then(|root| shm_headroom(files::open(root.pid, ProcFile::Root).ok()?));
            self.last.refault_bytes = limits.refault_bytes();
            self.last.stalled_seconds = limits.stalled_seconds();
        }
        self.last.peak_bytes = std::mem::take(&mut self.peak_bytes).max(self.last.host_bytes);
        self.last.peak_copied_bytes = std::mem::take(&mut self.peak_copied_bytes);
        self.last
    }

    pub(super) fn by_process(&mut self) -> Vec<(Pid, Causes)> {
        let mut walk = PageWalk::new(CodeCache::default());
        let own = |target: &MeasureTarget| {
            let is_whole = add_process(&mut walk, target, &mut self.states, None, &drop).is_some();
            Some((target.pid, std::mem::take(&mut walk.causes))).filter(|_| is_whole)
        };
        self.targets.iter().filter_map(own).collect()
    }

    /// `free` has the chunks that a census has only just read.
    pub(super) fn walk(&mut self, mut free: FreeChunks, send: &impl Fn(MeasureEvent)) -> Option<Causes> {
        if self.code_cleared.is_none_or(|cleared| cleared.elapsed() > CODE_TTL) {
            (self.code, self.code_cleared) = (CodeCache::default(), Some(Instant::now()));
        }
        self.heaps.clear();
        let began = Instant::now();
        let mut walk = PageWalk::new(std::mem::take(&mut self.code));
        let heap = |walk: &PageWalk| walk.causes.live_heap + walk.causes.opaque_heap;
        for target in &self.targets {
            let before = heap(&walk);
            if add_process(&mut walk, target, &mut self.states, free.remove(&target.pid), send).is_some() {
                self.heaps.insert(target.pid, heap(&walk) - before);
            }
        }
        self.code = std::mem::take(&mut walk.code);
        tracing::debug!("walk in {:.1?}", began.elapsed());
        if walk.is_overdue() {
            return None;
        }
        self.last.heap_block_bytes = walk.heap_block_bytes;
        self.unknown.rotate_right(1);
        self.unknown[0] = walk.unknown;
        let causes = Causes { unclassified: self.unknown.iter().copied().min().unwrap_or(0), ..walk.causes };
        self.peak_bytes = self.peak_bytes.max(causes.host_bytes());
        self.peak_copied_bytes = self.peak_copied_bytes.max(causes.copy_on_write);
        Some(causes)
    }
}

fn add_process(
    walk: &mut PageWalk,
    target: &MeasureTarget,
    states: &mut FxHashMap<Pid, ProcessState>,
    free: Option<Vec<Range<u64>>>,
    send: &impl Fn(MeasureEvent),
) -> Option<()> {
    let pid = target.pid;
    let (pagemap, memory, maps) =
        (Pagemap::open(pid)?, ProcessMemory::open_resident(pid), mappings::mappings(pid));
    let inherited = target.forked_from.and_then(|parent| states.get(&parent)?.preexisting.clone());
    let state = states.get_mut(&pid)?;
    let earlier = state.preexisting.take_if(|_| !target.map_is_complete).unwrap_or_default();
    let inherited = inherited.filter(|_| target.map_is_complete);
    let read =
        || inherited.unwrap_or_else(|| Rc::new(PreexistingMap::read(&maps, &pagemap, &memory, &earlier)));
    let contents = state.preexisting.get_or_insert_with(read);
    state.bins =
        state.bins.or_else(|| memory.unless_swapped(|| glibc::main_bins(&memory, target.glibc_data?)));
    let free = free.or_else(|| {
        memory.unless_swapped(|| glibc::free_chunks(&memory, &glibc::arenas(&memory, state.bins?)?))
    });
    let parent = target.forked_from.and_then(Pagemap::open);
    let share = walk.add(&AddressSpace {
        target,
        maps: &maps,
        pagemap: &pagemap,
        parent,
        preexisting: contents,
        free: free.as_deref(),
    })?;
    state.overlap = (share.duplicates + RssCounters::of(pid)?.shared) as i64 - share.shared as i64;
    state.blocks.update(share.blocks);
    // A block starts 16 bytes into its chunk.
    let holes = free.iter().flatten().map(|chunk| (chunk.end - chunk.start, chunk.end.wrapping_add(16)));
    send(MeasureEvent::Holes(pid, holes.filter(|&(size, _)| size >= MIN_HOLE).collect()));
    Some(())
}
