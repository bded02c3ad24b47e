//! The ledger's side of a process whose heap is counted, and probed only in windows.

use std::ops::Range;
use std::sync::Arc;

use tracer_common::sampling::ChunkHeader;
use tracer_model::{Delta, Pid, Pool, SizeClass, StackId};

use super::changes::Changes;
use super::kept::{Claim, Keepers, Kept, Source};
use super::{Atlas, Block, Ledger, Purpose};
use crate::estimates::Likely;

/// Blocks that are checked with each count of a heap.
const CLAIMS: usize = 256;

impl Block {
    pub(super) fn kept(self, source: Source, unwatched: Option<u32>) -> Kept {
        let weight = self.weight.map_or(0.0, |weight| 2f64.powi(weight.into()));
        Kept { size: self.size, stack: self.stack, born: self.born, unwatched, weight, source }
    }
}

impl Ledger {
    fn keepers(&mut self, pid: Pid) -> Option<&mut Keepers> {
        self.accounts.get_mut(&pid)?.keepers.as_mut()
    }

    /// A process's heap probes are off. Its blocks stay in the figures, and become clues if a count
    /// of its heap can tell their sizes apart.
    pub fn estimate(&mut self, pid: Pid, has_classes: bool) {
        let (account, now) = (self.accounts.entry(pid).or_default(), self.now_ms);
        if account.keepers.is_none() {
            let blocks = std::mem::take(&mut account.blocks);
            self.block_count -= blocks.len();
            let since = blocks.values().map(|block| block.born).min().unwrap_or(now);
            let blocks =
                blocks.into_iter().map(|(address, block)| (address, block.kept(Source::Ledger, Some(now))));
            account.keepers = Some(Keepers::inherit(blocks.filter(|_| has_classes), since, now));
        }
    }

    /// Heap probes are on again in a process. Returns the time, for [`Self::found`].
    pub fn open_window(&mut self, pid: Pid) -> u32 {
        let now = self.now_ms;
        self.keepers(pid).into_iter().for_each(|keepers| keepers.open(now));
        now
    }

    /// They are off.
    pub fn close_window(&mut self, pid: Pid) {
        let now = self.now_ms;
        self.keepers(pid).into_iter().for_each(|keepers| keepers.close(now));
    }

    /// How many blocks of a class windows have seen kept: since some time, and in all.
    pub fn found(&self, pid: Pid, class: SizeClass, since: u32) -> (usize, usize) {
        let keepers = self.accounts.get(&pid).and_then(|account| account.keepers.as_ref());
        keepers.map_or((0, 0), |keepers| keepers.found(class, since, self.now_ms))
    }

    pub(super) fn free_counted(&mut self, pid: Pid, address: u64, header: Option<ChunkHeader>) {
        let (older, now) = (self.older_block(address, header), self.now_ms);
        let Some(keepers) = self.keepers(pid) else { return };
        if let Some(entry) = older {
            let born = keepers.at(address).map(|kept| kept.born);
            keepers.release(entry.size, entry.blocks as f64, born, now);
        }
        keepers.end(address..address.saturating_add(1), now);
    }

    /// Enters a mapping that malloc has made for one block.
    pub fn keep_mapping(&mut self, pid: Pid, range: Range<u64>, stack: StackId, rarity: u32) {
        let is_huge = range.end - range.start >= Atlas::HUGE;
        self.map_sampled(pid, range.clone(), Purpose::Chunk, is_huge.then_some((Pool::Heap, stack)), rarity);
        if is_huge {
            return;
        }
        // Less what rounding adds, so that the block's class is the mapping's.
        let (size, born) = ((range.end - range.start).saturating_sub(16), self.now_ms);
        let kept = Kept {
            size,
            stack,
            born,
            unwatched: None,
            weight: 2f64.powi(rarity as i32),
            source: Source::Mapping,
        };
        self.unkept += u64::from(self.keepers(pid).is_some_and(|keepers| !keepers.enter(range.start, kept)));
    }

    /// Enters one that it has resized. A block that keeps growing would pass through every class of
    /// sizes, so it is followed by itself.
    pub fn keep_resized(&mut self, pid: Pid, range: Range<u64>, stack: StackId) {
        self.map(pid, range, Purpose::Other, Some((Pool::Mapping, stack)));
    }

    /// Removes a range that libc has given back. False unless the count of the heap tells of that.
    pub fn unmap_counted(&mut self, pid: Pid, range: Range<u64>, is_chunk: bool) -> bool {
        let Some(account) = self.accounts.get_mut(&pid).filter(|account| account.keepers.is_some()) else {
            return false;
        };
        let zone = account.atlas.at(range.start);
        let purpose = zone.map(|zone| zone.purpose);
        if !matches!(purpose, Some(Purpose::Older | Purpose::Heap | Purpose::Chunk)) {
            return false;
        }
        let size = range.end - range.start;
        if is_chunk && size >= Atlas::HUGE {
            // One from before the probes went off is weighed against new ones, like any that is older.
            account.ranges.adopt(range, Pool::Heap);
            return false;
        }
        account.ranges.remove(range.clone(), &mut Changes::default());
        if let Some(keepers) = account.keepers.as_mut().filter(|_| is_chunk) {
            keepers.release(size.saturating_sub(16), 1.0, zone.map(|zone| zone.born), self.now_ms);
        }
        if is_chunk && purpose == Some(Purpose::Older) {
            Arc::make_mut(&mut account.atlas).release_older(size);
        }
        self.unmap(pid, range, None);
        true
    }

    /// Some of a process's kept blocks, for a look at its heap to check.
    pub fn claims(&mut self, pid: Pid) -> Vec<Claim> {
        self.keepers(pid).map(|keepers| keepers.claims(CLAIMS)).unwrap_or_default()
    }

    /// Those that it found to be free.
    pub fn disprove(&mut self, pid: Pid, claims: &[Claim]) {
        let now = self.now_ms;
        if let Some(keepers) = self.keepers(pid) {
            claims.iter().for_each(|&claim| keepers.disprove(claim, now));
        }
    }

    /// Takes a measure of what a process has live, from which piles and peaks are then judged.
    pub fn sense(&mut self, pid: Pid, bytes: i64) {
        if let Some(account) = self.accounts.get_mut(&pid).filter(|account| account.keepers.is_some()) {
            let offset = account.sensed.map_or(account.observed - bytes, |(_, offset)| offset);
            account.sensed = Some((bytes + offset, offset));
            self.observe(pid);
        }
    }

    /// The process that had gained most at the epoch's peak, unless stacks are known for that.
    pub fn unexplained_peak(&self) -> Option<Pid> {
        let named: i64 = self.peak.1.iter().map(|delta| delta.amount.bytes).sum();
        self.riser.filter(|_| named < self.peak.0 / 200)
    }

    /// The running epoch's clues, and its estimates of tensors. An ended process's clues are not taken back.
    pub(super) fn kept(&mut self, ends_epoch: bool) -> Vec<Delta> {
        let (mut deltas, now) = (Vec::new(), self.now_ms);
        for (&pid, account) in &mut self.accounts {
            deltas
                .extend(account.keepers.iter_mut().flat_map(|keepers| keepers.deltas(pid, now, ends_epoch)));
            deltas.extend(account.tensors.deltas(pid, now, ends_epoch));
        }
        deltas
    }

    /// See [`Likely`].
    pub fn likely(&self) -> Likely {
        let mut likely = Likely::new();
        for (&pid, account) in &self.accounts {
            // The largest come last, and stay.
            for (class, stack) in account.keepers.iter().flat_map(|keepers| keepers.likely(self.now_ms)) {
                likely.extend([class, SizeClass::ANY].map(|class| ((pid, class), stack)));
            }
        }
        likely
    }
}
