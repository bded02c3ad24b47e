//! Picks some of a site's live blocks, for a search to find what holds them.

use rustc_hash::{FxHashMap, FxHashSet};
use tracer_common::event::PAGE;
use tracer_model::{Hint, HolderQuery, Memory, Pid, Pool, StackId};

use super::tables::blocks::{SampleBlock, SiteSample};
use super::tables::changes::LiveBlock;
use super::{Ledger, ProcessLedger};

/// The most blocks that one search looks for.
const MAX_SAMPLES: usize = 512;
/// No more blocks than this are sorted, since events wait meanwhile.
const MAX_SORTED: usize = 8192;
/// The smallest blocks that make up this share of a site's bytes are left out.
const MINOR_SHARE: f64 = 0.1;
/// If no faults are seen, one page in every so many bytes stands for an arena.
const ARENA_STEP: usize = 64 << 10;

impl ProcessLedger {
    fn live(&self) -> impl Iterator<Item = LiveBlock> {
        let blocks = self.blocks.iter().map(|(&address, block)| block.entry().at(address));
        let kept = self.kept_table.iter().flat_map(|table| table.live(Pool::Heap));
        let touched = self.faults.iter().map(|(page, fault)| fault.entry().at(page * PAGE as u64));
        let for_gpus = self.tensors.live().chain(self.driver.live());
        blocks.chain(kept).chain(self.counted.live()).chain(touched).chain(self.ranges.live()).chain(for_gpus)
    }

    /// Returns the live blocks of each query's site, in one pass. `by_stack` has the queries' positions.
    fn blocks_for(&self, pools: &[Pool], by_stack: &FxHashMap<StackId, Vec<usize>>) -> Vec<Vec<LiveBlock>> {
        let mut sites = vec![Vec::new(); pools.len()];
        for block in self.live() {
            let positions = by_stack.get(&block.stack).into_iter().flatten();
            for &at in positions.filter(|&&at| is_in(block.pool, pools[at])) {
                match block.pool {
                    Pool::Arena => sites[at].extend(arena_pages(block)),
                    _ => sites[at].push(block),
                }
            }
        }
        sites
    }
}

/// Whether the blocks of a pool make up the growth in the pool or hint `wanted`.
fn is_in(pool: Pool, wanted: Pool) -> bool {
    match wanted {
        Pool::Arena | Pool::Hint(Hint::ObjectPages) | Pool::Hint(Hint::Touched) => pool == wanted,
        _ if pool >= Pool::Arena => false,
        Pool::Hint(Hint::AtPeak) => pool.is_in_ram(),
        Pool::Hint(Hint::AtDevicePeak) => pool.memory() == Memory::Device,
        _ => pool.memory() == wanted.memory(),
    }
}

fn sample(&LiveBlock { address, size, born, pool, .. }: &LiveBlock) -> SampleBlock {
    let is_cached = matches!(pool, Pool::Device | Pool::PageLocked | Pool::Pooled);
    SampleBlock { address, size, born, is_page: pool >= Pool::Arena, is_cached }
}

fn arena_pages(arena: LiveBlock) -> impl Iterator<Item = LiveBlock> {
    let starts = (arena.address + ARENA_STEP as u64 / 2..arena.address + arena.size).step_by(ARENA_STEP);
    starts.map(move |address| LiveBlock { address, size: PAGE as u64, ..arena })
}

pub(super) fn bytes<'a>(blocks: impl IntoIterator<Item = &'a LiveBlock>) -> f64 {
    blocks.into_iter().map(LiveBlock::bytes).sum()
}

/// Drops blocks that are far larger than all that has leaked, since they were allocated only once. Such a
/// block stays if smaller ones from earlier epochs cannot explain the leak: it may be a growing buffer.
fn drop_workspaces(blocks: &mut Vec<LiveBlock>, leaked: f64, epoch_ms: u32) {
    let fits = |block: &LiveBlock| block.size as f64 <= 2.0 * leaked;
    if bytes(blocks.iter().filter(|block| fits(block) && block.born < epoch_ms)) >= leaked / 4.0 {
        blocks.retain(fits);
    }
}

/// Keeps about [`MAX_SORTED`] blocks, chosen in proportion to their bytes.
fn downsample(blocks: &mut Vec<LiveBlock>) {
    if blocks.len() > MAX_SORTED {
        let (step, mut sum) = (bytes(blocks.iter()) / MAX_SORTED as f64, 0.0);
        blocks.retain_mut(|block| {
            sum += block.bytes();
            let is_kept = sum >= step;
            if is_kept {
                block.weight = std::mem::take(&mut sum) / block.size.max(1) as f64;
            }
            is_kept
        });
    }
}

impl Ledger {
    /// Samples each query's blocks, in the given process or else in the one that has most of them. `has_faults`
    /// says whether the pages that a site wrote are known.
    pub fn sample_blocks(
        &self,
        queries: &[(HolderQuery, Option<Pid>)],
        has_faults: bool,
    ) -> Vec<Option<SiteSample>> {
        let (mut by_stack, mut pools) = (FxHashMap::<_, Vec<_>>::default(), Vec::new());
        for (at, (query, _)) in queries.iter().enumerate() {
            query.stacks.iter().for_each(|&stack| by_stack.entry(stack).or_default().push(at));
            let lacks_pages = query.pool == Pool::Hint(Hint::ObjectPages) && !has_faults;
            pools.push(if lacks_pages { Pool::Arena } else { query.pool });
        }
        let mut sites = vec![Vec::new(); queries.len()];
        for (&pid, process) in &self.processes {
            let found = sites.iter_mut().zip(process.blocks_for(&pools, &by_stack));
            found
                .filter(|(_, blocks)| !blocks.is_empty())
                .for_each(|(site, blocks)| site.push((pid, blocks)));
        }
        queries.iter().zip(sites).map(|((query, pid), all)| self.sample(query, *pid, all)).collect()
    }

    fn sample(
        &self,
        query: &HolderQuery,
        wanted: Option<Pid>,
        mut all: Vec<(Pid, Vec<LiveBlock>)>,
    ) -> Option<SiteSample> {
        if let Some(leaked) = query.leaked.map(|bytes| bytes / all.len() as f64) {
            all.iter_mut().for_each(|(_, blocks)| drop_workspaces(blocks, leaked, self.epoch_ms));
        }
        let total = bytes(all.iter().flat_map(|(_, blocks)| blocks));
        let key = |(pid, blocks): &(Pid, Vec<LiveBlock>)| (Some(*pid) == wanted, bytes(blocks) as u64);
        let (pid, mut blocks) = all.into_iter().max_by_key(key)?;
        let own = bytes(&blocks);
        // For a leak, prefer earlier epochs' blocks, as the newest may be in use. A pile has only new ones.
        let is_typical = |block: &LiveBlock| (block.born >= self.epoch_ms) == query.pile_up.is_some();
        if bytes(blocks.iter().filter(|block| is_typical(block))) >= bytes(&blocks) / 3.0 {
            blocks.retain(is_typical);
        }
        downsample(&mut blocks);
        blocks.sort_unstable_by_key(|block| block.size);
        let mut minor = MINOR_SHARE * bytes(&blocks);
        let least = blocks.iter().find(|block| {
            minor -= block.bytes();
            minor < 0.0
        });
        let least = least?.size;
        blocks.retain(|block| block.size >= least);
        blocks.sort_unstable_by_key(|block| (block.born, block.address));
        let blocks = blocks.iter().step_by(blocks.len().div_ceil(MAX_SAMPLES)).map(sample).collect();
        Some(SiteSample { pid, blocks, bytes: own, share: own / total })
    }

    /// Returns the newest blocks that a query's site has in a process, oldest first.
    pub fn newest_blocks(&self, query: &HolderQuery, pid: Pid) -> Vec<SampleBlock> {
        let is_own = |block: &LiveBlock| {
            is_in(block.pool, query.pool) && query.stacks.binary_search(&block.stack).is_ok()
        };
        let mut blocks =
            Vec::from_iter(self.processes.get(&pid).into_iter().flat_map(ProcessLedger::live).filter(is_own));
        blocks.sort_unstable_by_key(|block| block.born);
        blocks[blocks.len().saturating_sub(MAX_SAMPLES)..].iter().map(sample).collect()
    }

    /// Returns the first heap block that is known at one of some addresses, if it is a query's and was allocated before
    /// a time of the trace. No block is known in a process whose frees are not all seen.
    pub fn survivor(
        &self,
        query: &HolderQuery,
        pid: Pid,
        addresses: &[u64],
        before_ns: u64,
    ) -> Option<SampleBlock> {
        let blocks = &self.processes.get(&pid)?.blocks;
        let block = addresses.iter().find_map(|&address| Some(blocks.get(&address)?.entry().at(address)))?;
        let is_old = u64::from(block.born) < before_ns / 1_000_000;
        (is_old && query.stacks.binary_search(&block.stack).is_ok()).then(|| sample(&block))
    }

    /// Counts the sample blocks that have been freed. Neither a page nor a block that censuses no longer look
    /// for is counted as freed.
    pub fn count_freed(&self, pid: Pid, samples: &[SampleBlock]) -> usize {
        let process = self.processes.get(&pid);
        let is_skipped = |it: &SampleBlock| {
            !it.is_cached && process.is_some_and(|process| process.counted.skips(it.address, it.size))
        };
        let blocks = samples.iter().filter(|sample| !sample.is_page && !is_skipped(sample));
        let mut freed = FxHashSet::from_iter(blocks.map(|sample| (sample.address, sample.born)));
        for block in process.into_iter().flat_map(ProcessLedger::live) {
            freed.remove(&(block.address, block.born));
        }
        freed.len()
    }
}

#[cfg(test)]
mod tests {
    use tracer_model::SizeClass;

    use super::super::{BlockOrigin, CountedBlock, LedgerLimits};
    use super::*;

    fn query(stacks: &[u32], leaked: Option<f64>) -> HolderQuery {
        HolderQuery {
            stack: StackId(stacks[0]),
            pool: Pool::Heap,
            stacks: stacks.iter().copied().map(StackId).collect(),
            pile_up: None,
            leaked,
            bytes_per_second: 1.0,
            epoch_seconds: 1.0,
            rise_seconds: 1.0,
            replaces_blocks: false,
            made_in: None,
            packages: Vec::new(),
            line: None,
            is_early: false,
        }
    }

    #[test]
    fn samples_are_the_old_and_large_blocks_of_the_process_that_has_most() {
        let mut ledger =
            Ledger::new(LedgerLimits { salt: 0, block_sample_log2: 0, blocks: 1000, mappings: 10 });
        let alloc = |ledger: &mut Ledger, pid, address, size, stack| {
            ledger.alloc(pid, address, size, BlockOrigin::Stack { id: StackId(stack), sample_log2: 0 })
        };
        for (pid, address, size, stack) in
            [(1, 0x10, 4096, 2), (2, 0x20, 4096, 2), (2, 0x30, 4096, 3), (2, 0x40, 8, 2), (2, 0x50, 4096, 4)]
        {
            alloc(&mut ledger, pid, address, size, stack);
        }
        ledger.advance(5_000_000);
        ledger.end_epoch();
        alloc(&mut ledger, 2, 0x60, 4096, 2);
        let (own, on_device) =
            (query(&[2, 3], None), HolderQuery { pool: Pool::Device, ..query(&[2], None) });
        let queries = [(own.clone(), None), (own, Some(1)), (query(&[4], None), None), (on_device, None)];
        let samples = ledger.sample_blocks(&queries, true);
        let addresses =
            |sample: &SiteSample| (sample.pid, sample.blocks.iter().map(|it| it.address).collect());
        assert_eq!(
            Vec::from_iter(samples.iter().map(|it| it.as_ref().map(addresses))),
            [Some((2, vec![0x20, 0x30])), Some((1, vec![0x10])), Some((2, vec![0x50])), None]
        );

        ledger.free(2, 0x20, None, None);
        alloc(&mut ledger, 2, 0x20, 4096, 2);
        let blocks = &samples[0].as_ref().unwrap().blocks;
        assert_eq!([&blocks[..], &blocks[1..]].map(|blocks| ledger.count_freed(2, blocks)), [1, 0]);
        assert_eq!(ledger.newest_blocks(&query(&[3, 4], None), 2).len(), 2);
    }

    #[test]
    fn a_block_that_a_sparser_census_leaves_out_is_not_counted_as_freed() {
        let mut ledger =
            Ledger::new(LedgerLimits { salt: 0, block_sample_log2: 0, blocks: 1000, mappings: 10 });
        let census = |blocks: u64, sample_log2| {
            let addresses =
                (1..=blocks).map(|at| at << 12).filter(|&at| CountedBlock::is_sampled(at, sample_log2));
            Vec::from_iter(addresses.map(|address| CountedBlock {
                address,
                size: 64,
                pool: Pool::Heap,
                sample_log2,
            }))
        };
        ledger.estimate_heap(1, true);
        [0, 200].into_iter().for_each(|blocks| ledger.set_counted(1, census(blocks, 0)));
        let query = query(&[StackId::for_class(SizeClass::of_block(64)).0], None);
        let blocks = ledger.sample_blocks(&[(query, None)], true).remove(0).unwrap().blocks;
        ledger.set_counted(1, census(200, 1));
        assert_eq!((blocks.len(), ledger.count_freed(1, &blocks)), (200, 0));
        ledger.set_counted(1, census(100, 1));
        assert_eq!(ledger.count_freed(1, &blocks), census(200, 1).len() - census(100, 1).len());
    }

    #[test]
    fn a_block_at_a_reused_address_is_no_survivor_and_neither_is_one_whose_free_could_be_missed() {
        let mut ledger =
            Ledger::new(LedgerLimits { salt: 0, block_sample_log2: 0, blocks: 1000, mappings: 10 });
        let origin = |stack| BlockOrigin::Stack { id: StackId(stack), sample_log2: 0 };
        for (address, stack) in [(0x10, 2), (0x20, 2), (0x30, 3)] {
            ledger.alloc(1, address, 4096, origin(stack));
        }
        ledger.advance(5_000_000);
        ledger.free(1, 0x20, None, None);
        ledger.alloc(1, 0x20, 4096, origin(2));
        let survivor = |ledger: &Ledger, addresses: [u64; 2]| {
            ledger.survivor(&query(&[2], None), 1, &addresses, 5_500_000).map(|block| block.address)
        };
        let groups = [[0x40, 0x10], [0x20, 0x10], [0x30, 0x40]];
        assert_eq!(groups.map(|it| survivor(&ledger, it)), [Some(0x10), None, None]);
        ledger.estimate_heap(1, true);
        assert_eq!(survivor(&ledger, groups[0]), None);
    }

    #[test]
    fn a_huge_block_is_a_sample_only_if_no_others_explain_the_leak() {
        for (count, expected) in [(8, vec![4096; 8]), (1, vec![1 << 30])] {
            let mut ledger =
                Ledger::new(LedgerLimits { salt: 0, block_sample_log2: 0, blocks: 1000, mappings: 10 });
            for (index, size) in std::iter::repeat_n(4096, count).chain([1 << 30]).enumerate() {
                ledger.alloc(
                    1,
                    (index as u64 + 1) << 16,
                    size,
                    BlockOrigin::Stack { id: StackId(2), sample_log2: 0 },
                );
            }
            ledger.advance(5_000_000);
            ledger.end_epoch();
            let samples = ledger.sample_blocks(&[(query(&[2], Some(8.0 * 4096.0)), None)], true);
            let samples = &samples[0].as_ref().unwrap().blocks;
            assert_eq!(Vec::from_iter(samples.iter().map(|it| it.size)), expected);
        }
    }
}
