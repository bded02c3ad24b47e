//! Keeps the live blocks of each process, and turns their changes into deltas for each epoch.

pub(crate) mod gpu;
mod heap;
mod mappings;
mod sample_blocks;
pub(crate) mod tables;
#[cfg(test)]
mod tests;
mod windows;

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use tracer_model::{Amount, Delta, Hint, Pid, Pool, StackId, Timing, merge};

pub use tables::address_map::{AddressMap, Zone, ZoneKind};
pub use tables::blocks::{BlockOrigin, SampleBlock, SiteSample};
use tables::blocks::{HeapBlock, RecentFrees};
use tables::changes::{Changes, Entry};
pub use tables::counted::CountedBlock;
use tables::counted::CountedBlocks;
use tables::driver::DriverBlocks;
pub use tables::driver::{DeviceBlock, DriverKey, GpuContext};
pub use tables::kept::BlockCheck;
use tables::kept::KeptTable;
use tables::peak::PeakTracker;
use tables::ranges::{Mapping, MappingTable};
pub use tables::tensors::CacheTotals;
use tables::tensors::Tensors;

/// The most frees that can wait to be undone if their call fails. Each [`PendingCall`] has at most one.
const MAX_TENTATIVE: usize = 256;
/// Chunks below this size are a noticeable fraction larger than their blocks.
const SMALL_CHUNK: usize = 4096;
/// The most stacks whose timing an epoch reports.
const MAX_TIMINGS: usize = 16;

/// Which blocks are tracked, and how many.
#[derive(Clone, Copy, Debug, Default)]
pub struct LedgerLimits {
    /// The salt that the kernel programs sample with.
    pub salt: u64,
    /// Blocks of `2^block_sample_log2` bytes or more are all tracked. It rises whenever `blocks` is reached.
    pub block_sample_log2: u32,
    /// The most blocks, over all processes.
    pub blocks: usize,
    /// The most mappings in each process.
    pub mappings: usize,
}

/// Identifies a call that has released memory and may still fail.
///
/// One thread can have a library call and a system call open at once, since `realloc` calls `mremap`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PendingCall {
    pub thread: u64,
    /// Whether the call is `munmap` or `mremap`.
    pub is_syscall: bool,
}

/// The ledger's part of a [`tracer_model::Epoch`], which explains the fields. The deltas include hints.
pub struct EpochChanges {
    pub deltas: Vec<Delta>,
    pub piled_bytes: u64,
    pub device_piled_bytes: u64,
    pub timings: Vec<Timing>,
}

/// What to put back if the call that released it fails.
enum Undo {
    Block(HeapBlock),
    Preexisting(Entry),
    Ranges(Vec<(Range<u64>, Mapping)>, Option<(Range<u64>, ZoneKind)>),
}

#[derive(Default)]
struct ProcessLedger {
    blocks: FxHashMap<u64, HeapBlock>,
    driver: DriverBlocks,
    tensors: Tensors,
    ranges: MappingTable,
    address_map: Arc<AddressMap>,
    /// The sampled page faults, by page number.
    faults: BTreeMap<u64, tables::blocks::PageFault>,
    holes: Vec<Entry>,
    changes: Changes,
    /// Takes the place of `blocks` once the process's heap probes are off.
    kept_table: Option<KeptTable>,
    counted: CountedBlocks,
    /// With the probes off, the live bytes as measured from outside, and the offset that was added to them so
    /// that they continue from the ledger's last figure.
    measured: Option<(i64, i64)>,
    /// The process's part of the live bytes in [`Ledger::host`] and in [`Ledger::device`].
    observed: i64,
    observed_on_device: i64,
}

/// The memory that a job has outstanding.
#[derive(Default)]
pub struct Ledger {
    limits: LedgerLimits,
    processes: FxHashMap<Pid, ProcessLedger>,
    /// Deltas of this epoch that undo what ended processes had.
    exit_deltas: Vec<Delta>,
    tentative: VecDeque<(PendingCall, u64, Undo)>,
    /// The last requested size for each small chunk size, indexed by size / 16. A preexisting block in such a
    /// chunk is assumed to have that size.
    request_sizes: Vec<u16>,
    freed: RecentFrees,
    block_count: usize,
    /// Milliseconds since the trace began. They stop advancing after 49 days, and so do the ages of blocks.
    now_ms: u32,
    epoch_ms: u32,
    /// The lowest live bytes in RAM since [`Self::take_floor`].
    floor: i64,
    host: PeakTracker,
    device: PeakTracker,
    /// The process whose growth made the epoch's peak, if it is only measured from outside.
    rising_pid: Option<Pid>,
    /// Blocks that did not fit in a window.
    pub dropped_blocks: u64,
    /// Times that the sample was made sparser.
    pub downsamples: u64,
    /// The sampler's blocks whose address was used again without a free being seen.
    pub missed_frees: u64,
    /// Mappings and GPU blocks that did not fit.
    pub untracked_mappings: u64,
}

impl Ledger {
    pub fn new(limits: LedgerLimits) -> Self {
        Self { limits, request_sizes: vec![0; SMALL_CHUNK / 16], ..Self::default() }
    }

    /// Returns the current value of [`LedgerLimits::block_sample_log2`].
    pub fn block_sample_log2(&self) -> u32 {
        self.limits.block_sample_log2
    }

    /// Sets the time of the events that are entered next.
    pub fn advance(&mut self, elapsed_ns: u64) {
        self.now_ms = self.now_ms.max((elapsed_ns / 1_000_000).min(u32::MAX.into()) as u32);
    }

    /// Updates the job's live bytes, with their floor and peak, after those of `pid` have changed.
    pub fn observe(&mut self, pid: Pid) {
        let Some(process) = self.processes.get_mut(&pid) else { return };
        let live = process.measured.map_or(process.changes.live, |(live, _)| live);
        let is_peak = self.host.add(self.now_ms, live - std::mem::replace(&mut process.observed, live));
        process.changes.epoch_ms = self.epoch_ms;
        self.floor = self.floor.min(self.host.live);
        if is_peak {
            self.rising_pid = process.measured.map(|_| pid);
            let (rise, since, now) = (self.host.rise, self.epoch_ms, self.now_ms);
            self.host.gains = merge(self.processes.iter().flat_map(|(&pid, process)| {
                let kept = process.kept_table.iter().flat_map(move |table| table.gains(pid, since, now));
                process.changes.gains(pid, rise / 256, Pool::is_in_ram).chain(kept)
            }));
            // Without probes the stacks of a peak are mostly unknown, but its height still tells what a step takes.
            let unnamed = Amount::new((rise - self.named_gain()).max(0), 0);
            let hint = |pid| Delta::new(pid, StackId::UNKNOWN, Pool::Hint(Hint::AtPeak), unnamed);
            self.host.gains.extend(self.rising_pid.map(hint));
        }
    }

    /// Returns what known stacks had gained at the epoch's peak.
    fn named_gain(&self) -> i64 {
        let named = self.host.gains.iter().filter(|delta| delta.stack != StackId::UNKNOWN);
        named.map(|delta| delta.amount.bytes).sum()
    }

    /// Returns the job's lowest live bytes since the last call.
    pub fn take_floor(&mut self) -> i64 {
        std::mem::replace(&mut self.floor, self.host.live)
    }

    fn push_undo(&mut self, by: Option<PendingCall>, address: u64, undo: Option<Undo>) {
        let Some(caller) = by else { return };
        self.tentative.retain(|&(other, ..)| other != caller);
        if let Some(undo) = undo {
            if self.tentative.len() == MAX_TENTATIVE {
                self.tentative.pop_front();
            }
            self.tentative.push_back((caller, address, undo));
        }
    }

    fn take_undo(&mut self, caller: PendingCall) -> Option<(u64, Undo)> {
        let index = self.tentative.iter().position(|&(other, ..)| other == caller)?;
        self.tentative.remove(index).map(|(_, address, undo)| (address, undo))
    }

    /// Undoes the release of `address` by a call that then failed.
    pub fn restore(&mut self, pid: Pid, caller: PendingCall, address: u64) {
        match self.take_undo(caller).filter(|&(released, _)| released == address) {
            Some((_, Undo::Block(block))) => self.insert(pid, address, block),
            Some((_, Undo::Preexisting(entry))) => self.processes.entry(pid).or_default().changes.add(entry),
            Some((_, Undo::Ranges(pieces, zone))) => {
                let process = self.processes.entry(pid).or_default();
                for (range, owner) in pieces {
                    process.ranges.insert(range, owner, &mut process.changes);
                }
                if let Some((range, kind)) = zone {
                    Arc::make_mut(&mut process.address_map).insert(range, kind, self.now_ms);
                }
            }
            None => {}
        }
    }

    /// Drops all that a process has, because it has ended or replaced its program.
    pub fn remove_process(&mut self, pid: Pid) {
        if let Some(process) = self.processes.remove(&pid) {
            self.block_count -= process.blocks.len();
            self.host.live -= process.observed;
            self.device.live -= process.observed_on_device;
            let undone = process.changes.undo_deltas(pid).chain(process.tensors.undo_deltas(pid));
            self.exit_deltas = merge(self.exit_deltas.drain(..).chain(undone));
        }
    }

    /// Returns the changes since the epoch began.
    pub fn open_deltas(&mut self) -> Vec<Delta> {
        let kept = self.window_deltas(false);
        let open = self.processes.iter_mut().flat_map(|(&pid, process)| process.changes.deltas(pid));
        merge(open.chain(self.exit_deltas.iter().copied()).chain(kept))
    }

    /// Ends the epoch, and returns its changes.
    pub fn end_epoch(&mut self) -> EpochChanges {
        let (timings, now_ms) = (self.timings(), self.now_ms);
        (self.epoch_ms, self.rising_pid) = (now_ms, None);
        let (piled_bytes, mut hints) = self.host.end_epoch(now_ms);
        let (device_piled_bytes, device_gains) = self.device.end_epoch(now_ms);
        hints.extend(device_gains.into_iter().filter(|_| device_piled_bytes > 0));
        hints.extend(self.window_deltas(true));
        let mut changes = Vec::new();
        for (&pid, process) in &mut self.processes {
            // Removals leave tombstones, which in the end would make the table double without need.
            process.blocks.shrink_to(process.blocks.len() / 4 * 5);
            changes.extend(process.changes.end_epoch(pid, now_ms));
        }
        let deltas = merge(changes.into_iter().chain(self.exit_deltas.drain(..)).chain(hints));
        EpochChanges { deltas, piled_bytes, device_piled_bytes, timings }
    }

    fn timings(&self) -> Vec<Timing> {
        let mut sums = BTreeMap::<StackId, [f64; 3]>::new();
        for (stack, moments) in self.processes.values().flat_map(|process| process.changes.moments()) {
            let sum = sums.entry(stack).or_default();
            *sum = std::array::from_fn(|power| sum[power] + moments[power]);
        }
        let timing = |(stack, [bytes, ages, squares]): (_, [f64; 3])| {
            let mean = (ages / bytes).max(0.0);
            let spread = (squares / bytes - mean * mean).max(0.0).sqrt();
            Timing { stack, bytes: bytes as u64, mean_seconds: mean / 1e3, spread_seconds: spread / 1e3 }
        };
        let mut timings: Vec<_> = sums.into_iter().filter(|(_, sum)| sum[0] >= 1024.0).map(timing).collect();
        timings.sort_by_key(|timing| std::cmp::Reverse(timing.bytes));
        timings.truncate(MAX_TIMINGS);
        timings
    }

    /// Returns the stacks that the ledger still refers to.
    pub fn stacks_in_use(&mut self) -> FxHashSet<StackId> {
        let hints = self.exit_deltas.iter().chain(&self.host.gains).chain(&self.device.gains);
        let mut stacks: FxHashSet<_> = hints.map(|delta| delta.stack).collect();
        for process in self.processes.values_mut() {
            stacks.extend(process.blocks.values().map(|block| block.stack));
            stacks.extend(process.driver.stacks().chain(process.tensors.stacks()));
            stacks.extend(process.ranges.stacks().chain(process.changes.stacks()));
            stacks.extend(process.kept_table.iter().flat_map(KeptTable::stacks));
            stacks.extend(process.faults.values().map(|fault| fault.stack));
        }
        stacks
    }
}
