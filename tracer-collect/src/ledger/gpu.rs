//! Enters GPU memory in the ledger: the driver's blocks, and the tensors of the frameworks' caching
//! allocators.

use std::collections::BTreeMap;
use std::ops::Range;

use rustc_hash::FxHashMap;
use tracer_model::{Delta, DeviceUse, Gpu, Hint, Pid, Pool, SizeClass, StackId, merge};

use super::Ledger;
use super::tables::address_map::ZoneKind;
use super::tables::changes::Entry;
use super::tables::driver::{DeviceBlock, DriverEntry, DriverKey, GpuContext, RECENT_FREES, cached};
use super::tables::kept::{KeptBlock, KeptTable, SeenBy};
use super::tables::preexisting::UNKNOWN_SIZE;
use super::tables::tensors::{CacheStats, CacheTotals, PoolEstimate, Tensors};

impl Ledger {
    /// Enters a block from the driver, or a pinned tensor.
    pub fn driver_alloc(&mut self, pid: Pid, key: DriverKey, block: DeviceBlock, is_segment: bool) {
        let (process, born) = (self.processes.entry(pid).or_default(), self.now_ms);
        let driver = &mut process.driver;
        // If the key is still in use, the earlier block's free was missed.
        driver.remove(key, &mut process.changes);
        driver.freed.retain(|&other| other != key);
        if driver.blocks.len() >= self.limits.mappings {
            self.untracked_mappings += 1;
            return;
        }
        let entry = DriverEntry { block, born, is_segment, references: 1, is_released: false };
        driver.insert(key, entry, &mut process.changes);
    }

    /// Stops counting a mapping that backs one of the driver's blocks, which is counted already.
    pub fn exclude_mapping(&mut self, pid: Pid, range: Range<u64>) {
        self.map(pid, range, ZoneKind::Other, None);
    }

    /// Removes a driver's block. An unknown block is older than the trace, and offsets new blocks unless a
    /// caching allocator frees it.
    pub fn driver_free(&mut self, pid: Pid, key: DriverKey, by_cache: bool) {
        let process = self.processes.entry(pid).or_default();
        let driver = &mut process.driver;
        if driver.freed.contains(&key) {
            return;
        }
        driver.freed.truncate(RECENT_FREES - 1);
        driver.freed.push_front(key);
        match (driver.blocks.get_mut(&key), key) {
            (Some(entry), _) if entry.is_released => {}
            (Some(entry), _) => {
                entry.is_released = true;
                driver.unref(key, &mut process.changes);
            }
            (None, DriverKey::Pinned(_)) => {
                process.changes.remove(DeviceBlock::preexisting(Pool::PageLocked, UNKNOWN_SIZE))
            }
            (None, _) if by_cache => {}
            (None, _) => process.changes.remove(DeviceBlock::preexisting(Pool::Device, UNKNOWN_SIZE)),
        }
    }

    /// Returns a pinned tensor's block to its cache. An unknown tensor is older than the trace.
    pub fn free_pinned_tensor(&mut self, pid: Pid, address: u64, size: u64) {
        let process = self.processes.entry(pid).or_default();
        if process.driver.remove(DriverKey::PinnedTensor(address), &mut process.changes).is_none() {
            process.changes.remove(DeviceBlock::preexisting(Pool::PageLocked, size));
            process.changes.add(cached(size));
        }
    }

    /// Removes the blocks of the contexts that have ended.
    pub fn free_contexts(&mut self, pid: Pid, has_ended: impl Fn(GpuContext) -> bool) {
        let process = self.processes.entry(pid).or_default();
        let ended =
            process.driver.blocks.iter().filter(|(_, entry)| entry.block.context.is_some_and(&has_ended));
        for key in Vec::from_iter(ended.map(|(&key, _)| key)) {
            process.driver.unref(key, &mut process.changes);
        }
    }

    /// Records that a handle was mapped at an address.
    pub fn map_handle(&mut self, pid: Pid, address: u64, handle: u64) {
        let process = self.processes.entry(pid).or_default();
        let driver = &mut process.driver;
        let Some(entry) = driver.blocks.get_mut(&DriverKey::Handle(handle)) else { return };
        if driver.mapped.len() >= self.limits.mappings {
            self.untracked_mappings += 1;
            return;
        }
        entry.references += 1;
        if let Some(earlier) = driver.mapped.insert(address, handle) {
            driver.unref(DriverKey::Handle(earlier), &mut process.changes);
        }
    }

    /// Records that the handles in a range were unmapped.
    pub fn unmap_handles(&mut self, pid: Pid, range: Range<u64>) {
        let process = self.processes.entry(pid).or_default();
        for (_, handle) in process.driver.mapped.extract_if(range, |_, _| true).collect::<Vec<_>>() {
            process.driver.unref(DriverKey::Handle(handle), &mut process.changes);
        }
    }

    fn tensors(&mut self, pid: Pid) -> &mut Tensors {
        &mut self.processes.entry(pid).or_default().tensors
    }

    pub fn alloc_tensor(&mut self, pid: Pid, address: u64, block: DeviceBlock) {
        let (process, born) = (self.processes.entry(pid).or_default(), self.now_ms);
        if block.pool == Pool::Device {
            process.driver.mark_segments(address..address.saturating_add(block.size), &mut process.changes);
        }
        let tensors = &mut process.tensors;
        if let Some(estimates) = &mut tensors.estimates {
            let kept = KeptBlock::new(block.size, block.stack, born, SeenBy::Window);
            let estimate = estimates.get_mut(&block.pool);
            self.dropped_blocks +=
                u64::from(estimate.is_some_and(|estimate| !estimate.kept_table.insert(address, kept)));
        } else if tensors.blocks.len() >= self.limits.blocks {
            self.untracked_mappings += 1;
        } else {
            process.changes.add(block.entry(born));
            if let Some(stale) = tensors.blocks.insert(address, block.entry(born)) {
                process.changes.remove(stale);
            }
        }
    }

    /// Removes a tensor. An unknown tensor is older than the trace.
    pub fn free_tensor(&mut self, pid: Pid, pool: Pool, address: u64, size: u64) {
        let (process, now) = (self.processes.entry(pid).or_default(), self.now_ms);
        let Some(estimates) = &mut process.tensors.estimates else {
            let entry = process.tensors.blocks.remove(&address);
            return process.changes.remove(entry.unwrap_or(DeviceBlock::preexisting(pool, size)));
        };
        if let Some(PoolEstimate { kept_table: table, .. }) = estimates.get_mut(&pool) {
            table.count_free(size, 1.0, table.at(address).map(|kept| kept.born), now);
            table.remove(address..address.saturating_add(1), now);
        }
    }

    /// Records a reading of a caching allocator's totals.
    pub fn record_totals(&mut self, pid: Pid, pool: Pool, device: Gpu, totals: CacheTotals) {
        let tensors = self.tensors(pid);
        let stats =
            tensors.caches.entry((pool, device)).or_insert(CacheStats { totals, ..CacheStats::default() });
        stats.peak = stats.peak.max(totals.live);
        if tensors.estimates.is_some() {
            stats.floor = Some(stats.floor.unwrap_or(u64::MAX).min(totals.live));
            stats.totals = CacheTotals { live: stats.totals.live, ..totals };
        } else {
            stats.totals = totals;
        }
    }

    /// Switches a process to estimates once its tensor probes are off. Its live tensors stay in the figures,
    /// and those of the stacks that went on keeping tensors become the first hints.
    pub fn estimate_tensors(&mut self, pid: Pid) {
        let now = self.now_ms;
        let tensors = self.tensors(pid);
        let blocks = std::mem::take(&mut tensors.blocks);
        let since = blocks.values().map(|entry| entry.born).min().unwrap_or(now);
        // All sizes of tensor share one total, so a stack that ran only once, as an optimizer's first step does,
        // would get a share of any later growth.
        let mut births = FxHashMap::<StackId, (u32, u32)>::default();
        for &Entry { stack, born, .. } in blocks.values() {
            let (first, last) = births.entry(stack).or_insert((born, born));
            (*first, *last) = (born.min(*first), born.max(*last));
        }
        let recurs =
            |stack| births.get(&stack).is_some_and(|(first, last)| last - first >= (now - since) / 4);
        let kept = |(&address, &Entry { size, stack, born, .. }): (&u64, &Entry)| {
            (address, KeptBlock { watch_end: Some(now), ..KeptBlock::new(size, stack, born, SeenBy::Ledger) })
        };
        let estimate = |pool| {
            let own = blocks.iter().filter(|(_, entry)| entry.pool == pool && recurs(entry.stack)).map(kept);
            let mut inherited: Vec<_> = blocks.values().filter(|entry| entry.pool == pool).copied().collect();
            inherited.sort_by_key(|entry| entry.born);
            let kept_table = KeptTable::from_ledger(own, since, now);
            (pool, PoolEstimate { kept_table, inherited, ..PoolEstimate::default() })
        };
        tensors.estimates = Some([Pool::Device, Pool::Pooled].map(estimate).into());
    }

    /// Sets each allocator's estimated level to its lowest reading since the last call.
    pub fn apply_tensor_floor(&mut self, pid: Pid) {
        let process = self.processes.entry(pid).or_default();
        let Tensors { caches, estimates, .. } = &mut process.tensors;
        for ((pool, _), stats) in caches {
            if let Some((floor, estimate)) =
                stats.floor.take().zip(estimates.as_mut().and_then(|all| all.get_mut(pool)))
            {
                estimate.pending += floor as i64 - std::mem::replace(&mut stats.totals.live, floor) as i64;
                // The probes went off in the middle of a step, so charge a fall to the youngest tensors that
                // were live then, and not to other stacks.
                while estimate.level() < 0
                    && let Some(entry) = estimate.inherited.pop()
                {
                    process.changes.remove(entry);
                    estimate.pending += entry.bytes;
                }
                estimate.lowest = estimate.lowest.min(estimate.level());
            }
        }
        self.observe_devices(pid);
    }

    /// Returns how far a process's estimates have risen from their lowest level.
    pub fn tensor_gain(&mut self, pid: Pid) -> u64 {
        let gain = |(_, estimate): (_, &mut PoolEstimate)| (estimate.level() - estimate.lowest) as u64;
        self.tensors(pid).estimates().map(gain).sum()
    }

    /// Records that a window on a process's tensors has opened.
    pub fn open_tensor_window(&mut self, pid: Pid) {
        let now = self.now_ms;
        self.tensors(pid).estimates().for_each(|(_, estimate)| estimate.kept_table.open(now));
    }

    /// Closes the window, and returns how many tensors all windows so far have seen kept.
    pub fn close_tensor_window(&mut self, pid: Pid) -> usize {
        let now = self.now_ms;
        let close = |(_, estimate): (_, &mut PoolEstimate)| {
            estimate.kept_table.close(now);
            estimate.kept_table.count_kept(SizeClass::ANY, 0, now).1
        };
        self.tensors(pid).estimates().map(close).sum()
    }

    /// Returns the job's memory on each GPU, and resets the peaks.
    pub fn take_devices(&mut self) -> Vec<DeviceUse> {
        let mut devices = BTreeMap::<Gpu, DeviceUse>::new();
        for process in self.processes.values_mut() {
            let caches = process.tensors.caches.iter_mut().filter(|((pool, _), _)| *pool == Pool::Device);
            for (&(_, device), CacheStats { totals, peak, .. }) in caches {
                let sum = devices.entry(device).or_insert(DeviceUse { device, ..DeviceUse::default() });
                sum.live_bytes += totals.live;
                sum.cached_bytes += totals.reserved.saturating_sub(totals.live);
                sum.peak_bytes += std::mem::replace(peak, totals.live);
                sum.capacity_bytes = totals.limit;
                sum.free_bytes = totals.limit.map(|limit| limit.saturating_sub(totals.reserved));
            }
            for (&device, &bytes) in process.driver.outside_bytes.iter().filter(|(_, bytes)| **bytes > 0) {
                let sum = devices.entry(device).or_insert(DeviceUse { device, ..DeviceUse::default() });
                sum.outside_bytes = sum.outside_bytes.saturating_add(bytes);
            }
        }
        devices.into_values().collect()
    }

    /// Updates the job's live bytes on GPUs, with their peak, after those of `pid` have changed.
    pub fn observe_devices(&mut self, pid: Pid) {
        let Some(process) = self.processes.get_mut(&pid) else { return };
        let live = process.changes.on_device + process.tensors.estimated_on_device();
        if self.device.add(self.now_ms, live - std::mem::replace(&mut process.observed_on_device, live)) {
            let (rise, since, now) = (self.device.rise, self.epoch_ms, self.now_ms);
            let gains = self.processes.iter().flat_map(|(&pid, process)| {
                let seen = process.changes.gains(pid, rise / 256, |pool| pool == Pool::Device);
                seen.chain(process.tensors.gains_on_device(pid, since, now))
            });
            self.device.gains =
                merge(gains.map(|gain| Delta { pool: Pool::Hint(Hint::AtDevicePeak), ..gain }));
        }
    }
}
