//! Enters the events of a process whose heap is counted by censuses, and probed only in windows.

use std::ops::Range;
use std::sync::Arc;

use tracer_common::sampling::ChunkHeader;
use tracer_model::{Delta, Pid, Pool, SizeClass, StackId};

use super::Ledger;
use super::tables::address_map::{AddressMap, ZoneKind};
use super::tables::changes::Changes;
use super::tables::counted::CountedBlock;
use super::tables::kept::{BlockCheck, KeptBlock, KeptTable, SeenBy};
use crate::estimates::LikelyStacks;

/// The most kept blocks that each census checks.
const MAX_CHECKS: usize = 2048;

impl Ledger {
    fn kept_table(&mut self, pid: Pid) -> Option<&mut KeptTable> {
        self.processes.get_mut(&pid)?.kept_table.as_mut()
    }

    /// Switches a process to estimates once its heap probes are off. Its live blocks stay in the figures, and
    /// become hints if censuses of its heap can tell size classes apart.
    pub fn estimate_heap(&mut self, pid: Pid, has_classes: bool) {
        let (process, now) = (self.processes.entry(pid).or_default(), self.now_ms);
        if process.kept_table.is_none() {
            let blocks = std::mem::take(&mut process.blocks);
            self.block_count -= blocks.len();
            let since = blocks.values().map(|block| block.born).min().unwrap_or(now);
            let blocks = blocks.into_iter().filter(|_| has_classes);
            let kept = blocks.map(|(address, block)| (address, block.to_kept(SeenBy::Ledger, Some(now))));
            process.kept_table = Some(KeptTable::from_ledger(kept, since, now));
        }
    }

    /// Records that a window has opened in a process. Returns the time, for [`Self::count_kept`].
    pub fn open_window(&mut self, pid: Pid) -> u32 {
        let now = self.now_ms;
        self.kept_table(pid).into_iter().for_each(|table| table.open(now));
        now
    }

    /// Records that the window has closed. Frees are not watched any longer: the reuse of an address shows
    /// that a block has gone, and censuses find the rest at no cost to the job.
    pub fn close_window(&mut self, pid: Pid) {
        let now = self.now_ms;
        self.kept_table(pid).into_iter().for_each(|table| table.close(now));
    }

    /// Returns how many blocks of a class windows have seen kept: those since `since`, then all.
    pub fn count_kept(&self, pid: Pid, class: SizeClass, since: u32) -> (usize, usize) {
        let table = self.processes.get(&pid).and_then(|process| process.kept_table.as_ref());
        table.map_or((0, 0), |table| table.count_kept(class, since, self.now_ms))
    }

    pub(super) fn free_estimated(&mut self, pid: Pid, address: u64, header: Option<ChunkHeader>) {
        let (preexisting, now) = (self.preexisting_block(address, header), self.now_ms);
        let Some(table) = self.kept_table(pid) else { return };
        if let Some(entry) = preexisting {
            let born = table.at(address).map(|kept| kept.born);
            table.count_free(entry.size, entry.blocks as f64, born, now);
        }
        table.remove(address..address.saturating_add(1), now);
    }

    /// Enters a mapping that malloc has made for one block.
    pub fn map_chunk(&mut self, pid: Pid, range: Range<u64>, stack: StackId, sample_log2: u32) {
        let is_huge = range.end - range.start >= AddressMap::HUGE;
        let owner = is_huge.then_some((Pool::Heap, stack));
        self.map_sampled(pid, range.clone(), ZoneKind::Chunk, owner, sample_log2);
        if is_huge {
            return;
        }
        // Subtract what `SizeClass::of_block` adds for a header, so that the block's class is the mapping's.
        let (size, born) = ((range.end - range.start).saturating_sub(16), self.now_ms);
        let weight = 2f64.powi(sample_log2 as i32);
        let kept = KeptBlock { weight, ..KeptBlock::new(size, stack, born, SeenBy::Mapping) };
        self.dropped_blocks +=
            u64::from(self.kept_table(pid).is_some_and(|table| !table.insert(range.start, kept)));
    }

    /// Enters a block that malloc has resized with `mremap`. A block that keeps growing would pass through
    /// every size class, so it is counted as a mapping.
    pub fn remap_chunk(&mut self, pid: Pid, range: Range<u64>, stack: StackId) {
        self.map(pid, range, ZoneKind::Other, Some((Pool::Mapping, stack)));
    }

    /// Removes a range that libc has unmapped, if censuses account for it. Otherwise returns false, and the
    /// caller must use [`Self::unmap`].
    pub fn unmap_estimated(&mut self, pid: Pid, range: Range<u64>, is_chunk: bool) -> bool {
        let Some(process) = self.processes.get_mut(&pid) else { return false };
        let Some(table) = &mut process.kept_table else { return false };
        let zone = process.address_map.at(range.start);
        let kind = zone.map(|zone| zone.kind);
        if !matches!(kind, Some(ZoneKind::Preexisting | ZoneKind::Heap | ZoneKind::Chunk)) {
            return false;
        }
        let size = range.end - range.start;
        if is_chunk && size >= AddressMap::HUGE {
            // A huge block from before the probes went off offsets new ones, like any preexisting block.
            process.ranges.add_preexisting(range, Pool::Heap);
            return false;
        }
        process.ranges.remove(range.clone(), &mut Changes::default());
        if is_chunk {
            table.count_free(size.saturating_sub(16), 1.0, zone.map(|zone| zone.born), self.now_ms);
        }
        if is_chunk && kind == Some(ZoneKind::Preexisting) {
            Arc::make_mut(&mut process.address_map).free_preexisting(size);
        }
        self.unmap(pid, range, None);
        true
    }

    /// Returns the next batch of a process's kept blocks, for a census to check.
    pub fn next_checks(&mut self, pid: Pid) -> Vec<BlockCheck> {
        self.kept_table(pid).map(|table| table.next_checks(MAX_CHECKS)).unwrap_or_default()
    }

    /// Records which of the kept blocks a census has found to be freed, and which to be alive.
    pub fn mark_checked(&mut self, pid: Pid, checks: &[(BlockCheck, bool)]) {
        let now = self.now_ms;
        if let Some(table) = self.kept_table(pid) {
            checks.iter().for_each(|&(check, is_freed)| table.mark_checked(check, is_freed, now));
        }
    }

    /// Records the blocks that a census has sampled, which are in order of address.
    pub fn set_counted(&mut self, pid: Pid, sample: Vec<CountedBlock>) {
        if let Some(process) = self.processes.get_mut(&pid).filter(|process| process.kept_table.is_some()) {
            process.counted.update(sample, self.now_ms);
        }
    }

    /// Records a process's live bytes as measured from outside. Piles and peaks are then found from these.
    pub fn set_measured(&mut self, pid: Pid, bytes: i64) {
        if let Some(process) = self.processes.get_mut(&pid).filter(|process| process.kept_table.is_some()) {
            let offset = process.measured.map_or(process.observed - bytes, |(_, offset)| offset);
            process.measured = Some((bytes + offset, offset));
            self.observe(pid);
        }
    }

    /// Returns the process whose growth made the epoch's peak, unless known stacks explain that peak.
    pub fn unexplained_peak(&self) -> Option<Pid> {
        self.rising_pid.filter(|_| self.named_gain() < self.host.rise / 200)
    }

    /// Returns the running epoch's hints and tensor estimates. An ended process's hints are never undone.
    pub(super) fn window_deltas(&mut self, ends_epoch: bool) -> Vec<Delta> {
        let (mut deltas, now) = (Vec::new(), self.now_ms);
        for (&pid, process) in &mut self.processes {
            deltas.extend(process.kept_table.iter_mut().flat_map(|table| table.deltas(pid, now, ends_epoch)));
            deltas.extend(process.tensors.deltas(pid, now, ends_epoch));
        }
        deltas
    }

    pub fn likely_stacks(&self) -> LikelyStacks {
        let mut likely = LikelyStacks::new();
        for (&pid, process) in &self.processes {
            let Some(table) = &process.kept_table else { continue };
            // The stack that keeps most comes last, and so overwrites the others.
            for (class, stack) in table.likely_stacks(self.now_ms) {
                likely.extend([class, SizeClass::ANY].map(|class| ((pid, class), stack)));
            }
        }
        likely
    }
}
