//! Outstanding bytes and blocks per stack, cut into per-epoch deltas.

mod atlas;
mod changes;
mod device_pile;
mod driver;
mod heap;
mod intervals;
mod kept;
mod mappings;
mod older;
mod profile;
mod ranges;
mod specimens;
mod tensors;
#[cfg(test)]
mod tests;
mod turnover;
mod windows;

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use tracer_model::{Delta, Pid, Pool, StackId, Timing, merge};

pub use atlas::{Atlas, Purpose, Zone};
use changes::{Changes, Entry};
use device_pile::DevicePile;
use driver::Driver;
pub use driver::{Grant, Name};
pub use heap::Origin;
use heap::{Block, Freed};
pub use kept::Claim;
use kept::Keepers;
use profile::Profile;
use ranges::{Owner, Ranges};
pub use specimens::Specimen;
use tensors::Tensors;
pub use tensors::Totals;

/// Releases that a failing call may still undo. A caller has at most one.
const MAX_TENTATIVE: usize = 256;
/// Chunks below this size are a noticeable fraction larger than their blocks.
const SMALL_CHUNK: usize = 4096;
/// Stacks per epoch whose timing is given.
const MAX_TIMINGS: usize = 16;
/// A peak's holders are noted again each time it has risen by a sixteenth, and by this much.
const PEAK_STEP: i64 = 4 << 20;

fn is_new_peak(rise: i64, noted: i64) -> bool {
    rise > noted + noted / 16 + PEAK_STEP
}

/// Which blocks are tracked, and how many.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// The salt that the kernel programs sample with.
    pub salt: u64,
    /// See [`tracer_common::sampling::rarity`]. It rises whenever `blocks` is reached.
    pub shift: u32,
    /// Blocks, over all processes.
    pub blocks: usize,
    /// Mappings, in each process.
    pub mappings: usize,
}

/// A call that has released memory and may still fail: its thread, and whether it is a system call.
///
/// One thread can have both kinds open, since `realloc` calls `mremap`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Caller {
    /// The thread.
    pub thread: u64,
    /// Whether the call is `munmap` or `mremap`.
    pub system: bool,
}

/// What an epoch came to.
pub struct Cut {
    /// Its changes, clues included.
    pub deltas: Vec<Delta>,
    /// See [`tracer_model::Epoch`].
    pub piled_bytes: u64,
    /// The same.
    pub device_piled_bytes: u64,
    /// The same.
    pub timings: Vec<Timing>,
}

enum Undo {
    Block(Block),
    Older(Entry),
    Ranges(Vec<(Range<u64>, Owner)>, Option<(Range<u64>, Purpose)>),
}

#[derive(Default)]
struct Account {
    blocks: FxHashMap<u64, Block>,
    driver: Driver,
    tensors: Tensors,
    ranges: Ranges,
    atlas: Arc<Atlas>,
    /// By page.
    touched: BTreeMap<u64, mappings::Touch>,
    pins: Vec<Entry>,
    changes: Changes,
    /// In place of `blocks`, once its heap probes are off.
    keepers: Option<Keepers>,
    /// From then on: its live bytes as measured from outside, and what was added to make them go on from before.
    sensed: Option<(i64, i64)>,
    /// Its part in the ledger's `live`, and in that on GPUs.
    observed: i64,
    observed_on_device: i64,
}

/// What a job has outstanding.
pub struct Ledger {
    limits: Limits,
    accounts: FxHashMap<Pid, Account>,
    /// Deltas of this epoch that undo what ended processes had.
    settled: Vec<Delta>,
    tentative: VecDeque<(Caller, u64, Undo)>,
    /// The last request that each small chunk size served, by size / 16.
    requests: Vec<u16>,
    freed: Freed,
    block_count: usize,
    /// Milliseconds of the trace. They stop after 49 days, and ages with them.
    now_ms: u32,
    epoch_ms: u32,
    live: i64,
    /// The least that `live` has been since [`Self::take_floor`].
    floor: i64,
    profile: Profile,
    device_pile: DevicePile,
    /// The epoch's largest rise so far, and the stacks that had gained then.
    peak: (i64, Vec<Delta>),
    /// A process that is sensed, and was rising at that peak.
    riser: Option<Pid>,
    /// Blocks that did not fit in a window.
    pub unkept: u64,
    /// Times that the sample was made sparser.
    pub thinnings: u64,
    /// Blocks of the sampler's whose address came into use again without a free.
    pub missed_frees: u64,
    /// Mappings and GPU blocks that did not fit.
    pub untracked_mappings: u64,
}

impl Ledger {
    /// An empty ledger.
    pub fn new(limits: Limits) -> Self {
        Self {
            limits,
            accounts: FxHashMap::default(),
            settled: Vec::new(),
            tentative: VecDeque::new(),
            requests: vec![0; SMALL_CHUNK / 16],
            freed: Freed::new(),
            block_count: 0,
            now_ms: 0,
            epoch_ms: 0,
            live: 0,
            floor: 0,
            profile: Profile::new(0, 0),
            device_pile: DevicePile::new(0, 0),
            peak: (0, Vec::new()),
            riser: None,
            unkept: 0,
            thinnings: 0,
            missed_frees: 0,
            untracked_mappings: 0,
        }
    }

    /// The sampling shift now in force.
    pub fn shift(&self) -> u32 {
        self.limits.shift
    }

    /// Sets the time of what is entered next.
    pub fn advance(&mut self, elapsed_ns: u64) {
        self.now_ms = self.now_ms.max((elapsed_ns / 1_000_000).min(u32::MAX.into()) as u32);
    }

    /// Takes note of the job's live bytes, after those of `pid` have changed.
    pub fn observe(&mut self, pid: Pid) {
        let Some(account) = self.accounts.get_mut(&pid) else { return };
        let (live, is_sensed) =
            account.sensed.map_or((account.changes.live, false), |(live, _)| (live, true));
        self.live += live - std::mem::replace(&mut account.observed, live);
        account.changes.epoch_ms = self.epoch_ms;
        self.floor = self.floor.min(self.live);
        self.profile.record(self.now_ms, self.live);
        let (rise, since, now) = (self.profile.rise(), self.epoch_ms, self.now_ms);
        if is_new_peak(rise, self.peak.0) {
            let gains = self.accounts.iter().flat_map(|(&pid, account)| {
                let kept = account.keepers.iter().flat_map(move |keepers| keepers.gains(pid, since, now));
                account.changes.gains(pid, rise / 256, Pool::is_in_ram).chain(kept)
            });
            (self.peak, self.riser) = ((rise, merge(gains)), is_sensed.then_some(pid));
        }
    }

    /// The least that the job has had live since the last call.
    pub fn take_floor(&mut self) -> i64 {
        std::mem::replace(&mut self.floor, self.live)
    }

    fn remember(&mut self, by: Option<Caller>, address: u64, undo: Option<Undo>) {
        let Some(caller) = by else { return };
        self.tentative.retain(|&(other, ..)| other != caller);
        if let Some(undo) = undo {
            if self.tentative.len() == MAX_TENTATIVE {
                self.tentative.pop_front();
            }
            self.tentative.push_back((caller, address, undo));
        }
    }

    fn recall(&mut self, caller: Caller) -> Option<(u64, Undo)> {
        let index = self.tentative.iter().position(|&(other, ..)| other == caller)?;
        self.tentative.remove(index).map(|(_, address, undo)| (address, undo))
    }

    /// Undoes the release of `address` by a call that then failed.
    pub fn restore(&mut self, pid: Pid, caller: Caller, address: u64) {
        match self.recall(caller).filter(|&(released, _)| released == address) {
            Some((_, Undo::Block(block))) => self.insert(pid, address, block),
            Some((_, Undo::Older(entry))) => self.accounts.entry(pid).or_default().changes.add(entry),
            Some((_, Undo::Ranges(pieces, zone))) => {
                let account = self.accounts.entry(pid).or_default();
                for (range, owner) in pieces {
                    account.ranges.insert(range, owner, &mut account.changes);
                }
                if let Some((range, purpose)) = zone {
                    Arc::make_mut(&mut account.atlas).insert(range, purpose, self.now_ms);
                }
            }
            None => {}
        }
    }

    /// Drops all that a process has, because it has ended or replaced its program.
    pub fn forget(&mut self, pid: Pid) {
        if let Some(account) = self.accounts.remove(&pid) {
            self.block_count -= account.blocks.len();
            self.live -= account.observed;
            self.device_pile.live -= account.observed_on_device;
            let reversal = account.changes.reversal(pid).chain(account.tensors.reversal(pid));
            self.settled = merge(self.settled.drain(..).chain(reversal));
        }
    }

    /// The changes since the epoch began.
    pub fn so_far(&mut self) -> Vec<Delta> {
        let kept = self.kept(false);
        let open = self.accounts.iter_mut().flat_map(|(&pid, account)| account.changes.deltas(pid));
        merge(open.chain(self.settled.iter().copied()).chain(kept))
    }

    /// Ends the epoch.
    pub fn cut(&mut self) -> Cut {
        let (timings, now_ms) = (self.timings(), self.now_ms);
        self.profile.record(now_ms, self.live);
        let piled_bytes = std::mem::replace(&mut self.profile, Profile::new(now_ms, self.live)).piled();
        (self.epoch_ms, self.riser) = (now_ms, None);
        let (device_piled_bytes, mut clues) = self.device_pile.cut(now_ms);
        clues.extend(self.kept(true));
        // Removals leave marks in a hash table, which in the end make it double though it holds no more.
        self.accounts.values_mut().for_each(|account| account.blocks.shrink_to(account.blocks.len() / 4 * 5));
        let open = self.accounts.iter_mut().flat_map(|(&pid, account)| account.changes.cut(pid, now_ms));
        let deltas =
            merge(open.chain(self.settled.drain(..)).chain(std::mem::take(&mut self.peak).1).chain(clues));
        Cut { deltas, piled_bytes, device_piled_bytes, timings }
    }

    fn timings(&self) -> Vec<Timing> {
        let mut sums = BTreeMap::<StackId, [f64; 3]>::new();
        for (stack, moments) in self.accounts.values().flat_map(|account| account.changes.moments()) {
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

    /// The stacks that the ledger still refers to.
    pub fn stacks_in_use(&mut self) -> FxHashSet<StackId> {
        let clues = self.settled.iter().chain(&self.peak.1).chain(&self.device_pile.peak.1);
        let mut stacks: FxHashSet<_> = clues.map(|delta| delta.stack).collect();
        for account in self.accounts.values_mut() {
            stacks.extend(account.blocks.values().map(|block| block.stack));
            stacks.extend(account.driver.stacks().chain(account.tensors.stacks()));
            stacks.extend(account.ranges.stacks().chain(account.changes.stacks()));
            stacks.extend(account.keepers.iter().flat_map(Keepers::stacks));
            stacks.extend(account.touched.values().map(|touch| touch.stack));
        }
        stacks
    }
}
