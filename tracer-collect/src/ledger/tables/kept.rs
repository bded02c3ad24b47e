//! Keeps the blocks that probe windows saw stay allocated, in a process whose probes are otherwise off.
//!
//! Their frees may go unseen, so they are only hints to sites, and never count as bytes. A block is
//! long-lived only if it was watched for much longer than its stack's other blocks have lived.

use std::collections::BTreeMap;
use std::ops::Range;

use rustc_hash::{FxHashMap, FxHashSet};
use tracer_model::{Amount, Delta, Hint, Pid, Pool, SizeClass, StackId};

use super::changes::LiveBlock;
use super::turnover::{KeptCounts, Survivor, Turnover};

/// The most blocks within a window; then the most that are stored after it, in all and per stack and class.
const MAX_WATCHED: usize = 100_000;
const MAX_STORED: usize = 4096;
const MAX_PER_GROUP: usize = 32;
/// A stack needs this many long-lived blocks to count, since a single one can be chance.
const MIN_BLOCKS: usize = 2;
/// A leak can be spread over so many stacks that a window sees each only once. Such blocks count once this many of
/// one class have each been found alive by [`MIN_CHECKS`] censuses, which the blocks of a step seldom are.
const MIN_SCATTERED: usize = 8;
const MIN_CHECKS: u8 = 6;
/// The factor that reduces the weight of a stack which a later window did not see.
const STALE_WEIGHT: f64 = 0.125;
/// If a smaller share of a class's blocks replace older ones, the class is taken to have no cache.
const MIN_TURNOVER: f64 = 0.05;

/// How a block was seen.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum SeenBy {
    /// While the probes were still on all the time.
    Ledger,
    Window,
    /// As a mapping of its own, whose end is always seen.
    Mapping,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct KeptBlock {
    pub(crate) size: u64,
    pub(crate) stack: StackId,
    /// When the block was allocated, in milliseconds of the trace.
    pub(crate) born: u32,
    /// When the probes stopped watching for its free, or `None` while they still do.
    pub(crate) watch_end: Option<u32>,
    /// The number of blocks that this one stands for.
    pub(crate) weight: f64,
    pub(crate) seen_by: SeenBy,
    /// How many censuses have found it alive.
    pub(crate) checks: u8,
}

impl KeptBlock {
    /// Returns a block that stands for itself alone, and whose free the probes still watch for.
    pub(crate) fn new(size: u64, stack: StackId, born: u32, seen_by: SeenBy) -> Self {
        Self { size, stack, born, watch_end: None, weight: 1.0, seen_by, checks: 0 }
    }

    fn class(&self) -> SizeClass {
        SizeClass::of_block(self.size)
    }
}

/// A kept block that a census can check for having been freed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BlockCheck {
    pub address: u64,
    /// The size that was asked for.
    pub size: u64,
    born: u32,
}

/// What became of a stack's other blocks.
#[derive(Clone, Copy, Default)]
struct Lifetimes {
    longest: u32,
    /// The weight of the blocks that seemed long-lived, but turned out to be freed.
    found_freed: f64,
}

#[derive(Default)]
pub(crate) struct KeptTable {
    blocks: BTreeMap<u64, KeptBlock>,
    lifetimes: FxHashMap<StackId, Lifetimes>,
    /// When the open window began, if one is open.
    opened: Option<u32>,
    /// When a window last saw a call.
    last_call: u32,
    turnover: Turnover,
    /// The sum of the hints of finished epochs.
    published: BTreeMap<(StackId, SizeClass), Amount>,
    /// The address at which the last batch of checks ended.
    check_cursor: u64,
}

impl KeptTable {
    /// Starts from the blocks that were live when the probes went off. The oldest and the youngest eighth of
    /// the time are left out, since those blocks may be from warm-up or still in use.
    pub(crate) fn from_ledger(blocks: impl Iterator<Item = (u64, KeptBlock)>, since: u32, now: u32) -> Self {
        let span = now.saturating_sub(since);
        let ages = span / 8..=span - span / 8;
        let steady = blocks.filter(|(_, kept)| ages.contains(&now.saturating_sub(kept.born)));
        let mut table = Self { blocks: steady.collect(), ..Self::default() };
        table.compact(now);
        table
    }

    pub(crate) fn open(&mut self, now: u32) {
        self.opened = Some(now);
    }

    fn count_call(&mut self, now: u32) {
        if self.opened.is_some() {
            self.last_call = now;
            self.turnover.count_call(now);
        }
    }

    /// Counts a free that stands for `blocks` blocks. `born` is known only if the allocation was seen.
    pub(crate) fn count_free(&mut self, size: u64, blocks: f64, born: Option<u32>, now: u32) {
        self.count_call(now);
        if self.opened.is_some_and(|opened| born.is_none_or(|born| born < opened)) {
            self.turnover.count_free(SizeClass::of_block(size), blocks, now);
        }
    }

    fn survivors(&self, now: u32) -> impl Iterator<Item = Survivor> {
        let is_new = |kept: &&KeptBlock| {
            kept.watch_end.is_none() && self.opened.is_some_and(|opened| kept.born >= opened)
        };
        self.blocks.values().filter(is_new).map(move |kept| Survivor {
            class: kept.class(),
            stack: kept.stack,
            born: kept.born,
            weight: kept.weight,
            is_long_lived: self.is_long_lived(kept, now),
        })
    }

    /// Returns, for each class that has a cache, the share of its kept blocks that only replace older ones.
    fn replaced_shares(&self, now: u32) -> BTreeMap<SizeClass, f64> {
        let mut kept = BTreeMap::<SizeClass, f64>::new();
        for (block, weight) in self.evidence(now).filter(|(block, _)| block.seen_by != SeenBy::Ledger) {
            *kept.entry(block.class()).or_default() += weight;
        }
        let share = |(class, counts): (_, KeptCounts)| {
            let kept = *kept.get(&class)?;
            Some((class, counts.replaced_of(kept) / kept)).filter(|&(_, share)| share >= MIN_TURNOVER)
        };
        self.turnover.counts(self.survivors(now)).into_iter().filter_map(share).collect()
    }

    pub(crate) fn close(&mut self, now: u32) {
        self.turnover = self.turnover.closed(self.survivors(now));
        let mut blocks = std::mem::take(&mut self.blocks);
        blocks.retain(|_, kept| kept.seen_by == SeenBy::Mapping || self.is_long_lived(kept, now));
        let watched = blocks.values_mut().filter(|kept| kept.seen_by == SeenBy::Window);
        watched.for_each(|kept| kept.watch_end = kept.watch_end.or(Some(now)));
        self.blocks = blocks;
        if let Some(opened) = self.opened.take() {
            self.decay_stale(opened, now);
        }
        self.compact(now);
    }

    /// Lowers the weight of the stacks that kept no block of a class in this window while other stacks did.
    /// They are not what makes the class grow now, unless the others are caches.
    fn decay_stale(&mut self, opened: u32, now: u32) {
        let (mut active, mut weights) = (FxHashSet::default(), FxHashMap::<SizeClass, [f64; 2]>::default());
        let key = |kept: &KeptBlock| (kept.stack, kept.class());
        for (kept, weight) in self.evidence(now).filter(|(kept, _)| kept.born >= opened) {
            active.insert(key(kept));
            weights.entry(key(kept).1).or_default()[0] += weight;
        }
        self.replaced_shares(now).keys().for_each(|class| _ = weights.remove(class));
        for kept in self.blocks.values().filter(|kept| !active.contains(&key(kept))) {
            weights.entry(key(kept).1).and_modify(|[_, idle]| *idle += kept.weight);
        }
        for kept in self.blocks.values_mut().filter(|kept| !active.contains(&key(kept))) {
            kept.weight *=
                weights.get(&key(kept).1).map_or(1.0, |[new, idle]| (new / idle).min(1.0) * STALE_WEIGHT);
        }
    }

    fn is_long_lived(&self, kept: &KeptBlock, now: u32) -> bool {
        let watched = kept.watch_end.unwrap_or(now).saturating_sub(kept.born);
        let is_open = kept.seen_by == SeenBy::Window && kept.watch_end.is_none();
        let window = self.opened.filter(|_| is_open).map_or(0, |opened| now.saturating_sub(opened));
        let life = self.lifetimes.get(&kept.stack).map_or(0, |lifetimes| lifetimes.longest);
        // Time in which the job makes no calls does not count towards outliving other blocks.
        let outlasted = if is_open { self.last_call.saturating_sub(kept.born) } else { watched };
        kept.stack != StackId::UNKNOWN && watched >= window / 4 && outlasted >= life.saturating_mul(2)
    }

    /// Enters a block in place of any that start inside it. Returns false if there is no room.
    pub(crate) fn insert(&mut self, address: u64, kept: KeptBlock) -> bool {
        self.count_call(kept.born);
        self.remove(address..address.saturating_add(kept.size.max(1)), kept.born);
        let has_room = self.blocks.len() < MAX_WATCHED;
        if has_room && (self.opened.is_some() || kept.seen_by == SeenBy::Mapping) {
            self.blocks.insert(address, kept);
        }
        has_room
    }

    /// Removes the blocks that start in `range`, and learns their stacks' lifetimes from them.
    pub(crate) fn remove(&mut self, range: Range<u64>, now: u32) {
        while let Some((&address, &kept)) = self.blocks.range(range.clone()).next() {
            self.blocks.remove(&address);
            let was_long_lived = self.is_long_lived(&kept, now);
            let lifetimes = self.lifetimes.entry(kept.stack).or_default();
            match kept.watch_end {
                None => {
                    lifetimes.longest = lifetimes.longest.max(now.saturating_sub(kept.born).saturating_add(1))
                }
                Some(_) if was_long_lived => lifetimes.found_freed += kept.weight,
                Some(_) => {}
            }
        }
    }

    pub(crate) fn live(&self, pool: Pool) -> impl Iterator<Item = LiveBlock> {
        self.blocks.iter().map(move |(&address, &KeptBlock { size, stack, born, weight, .. })| LiveBlock {
            address,
            size,
            born,
            stack,
            pool,
            weight,
        })
    }

    pub(crate) fn at(&self, address: u64) -> Option<&KeptBlock> {
        self.blocks.get(&address)
    }

    /// Returns up to `count` blocks that are no longer watched. Each call goes on where the last ended.
    pub(crate) fn next_checks(&mut self, count: usize) -> Vec<BlockCheck> {
        let all = self.blocks.range(self.check_cursor..).chain(self.blocks.range(..self.check_cursor));
        let unwatched = all.filter(|(_, kept)| kept.watch_end.is_some()).take(count);
        let check = |(&address, &KeptBlock { size, born, .. })| BlockCheck { address, size, born };
        let checks: Vec<_> = unwatched.map(check).collect();
        self.check_cursor = checks.last().map_or(0, |check| check.address.saturating_add(1));
        checks
    }

    pub(crate) fn mark_checked(&mut self, check: BlockCheck, is_freed: bool, now: u32) {
        match self.blocks.get_mut(&check.address).filter(|kept| kept.born == check.born) {
            Some(_) if is_freed => self.remove(check.address..check.address.saturating_add(1), now),
            Some(kept) => kept.checks = kept.checks.saturating_add(1),
            None => {}
        }
    }

    /// Shrinks the table: a few blocks of each stack and class take on the weight of the rest.
    fn compact(&mut self, now: u32) {
        let mut groups = BTreeMap::<_, Vec<(u64, KeptBlock)>>::new();
        for (address, kept) in std::mem::take(&mut self.blocks) {
            let key = (kept.stack, kept.class(), kept.seen_by as u8, self.is_long_lived(&kept, now));
            groups.entry(key).or_default().push((address, kept));
        }
        let mut blocks = Vec::new();
        for alike in groups.values().flat_map(|group| group.chunks(group.len().div_ceil(MAX_PER_GROUP))) {
            let (address, first) = alike[0];
            blocks.push((
                address,
                KeptBlock { weight: alike.iter().map(|(_, kept)| kept.weight).sum(), ..first },
            ));
        }
        let bytes = |(_, kept): &(u64, KeptBlock)| kept.weight * kept.size as f64;
        blocks.sort_by(|a, b| bytes(b).total_cmp(&bytes(a)));
        self.blocks = blocks.into_iter().take(MAX_STORED).collect();
        if self.lifetimes.len() > MAX_WATCHED {
            let stacks: FxHashSet<_> = self.stacks().collect();
            self.lifetimes.retain(|stack, _| stacks.contains(stack));
        }
    }

    /// Yields the blocks that point to the sites of their classes, with their weights. Scattered blocks do so only
    /// in the classes that have no better evidence.
    fn evidence(&self, now: u32) -> impl Iterator<Item = (&KeptBlock, f64)> {
        let repeated = Vec::from_iter(self.repeated(now));
        let classes = FxHashSet::from_iter(repeated.iter().map(|(kept, _)| kept.class()));
        let is_verified = |kept: &&KeptBlock| {
            let has_freed = self.lifetimes.get(&kept.stack).is_some_and(|others| others.found_freed > 0.0);
            kept.checks >= MIN_CHECKS && kept.seen_by == SeenBy::Window && !has_freed
        };
        let mut scattered = BTreeMap::<SizeClass, Vec<&KeptBlock>>::new();
        self.blocks
            .values()
            .filter(is_verified)
            .for_each(|it| scattered.entry(it.class()).or_default().push(it));
        scattered.retain(|class, blocks| blocks.len() >= MIN_SCATTERED && !classes.contains(class));
        repeated.into_iter().chain(scattered.into_values().flatten().map(|kept| (kept, kept.weight)))
    }

    /// Yields the long-lived blocks of stacks that have several. Each weight is reduced by the share of the
    /// stack's blocks that turned out to be freed.
    fn repeated(&self, now: u32) -> impl Iterator<Item = (&KeptBlock, f64)> {
        let long_lived = move || self.blocks.values().filter(move |kept| self.is_long_lived(kept, now));
        let mut counts = FxHashMap::<StackId, (usize, f64)>::default();
        for kept in long_lived() {
            let count = counts.entry(kept.stack).or_default();
            *count = (count.0 + 1, count.1 + kept.weight);
        }
        long_lived().filter_map(move |kept| {
            let (count, weight) = counts[&kept.stack];
            let holds =
                1.0 - self.lifetimes.get(&kept.stack).map_or(0.0, |lifetimes| lifetimes.found_freed) / weight;
            (count >= MIN_BLOCKS && holds > 0.0).then_some((kept, kept.weight * holds))
        })
    }

    /// Counts the long-lived blocks of a class that windows saw, less those that replace older ones. Returns
    /// those allocated since `since`, then all that are [evidence](Self::evidence).
    pub(crate) fn count_kept(&self, class: SizeClass, since: u32, now: u32) -> (usize, usize) {
        let counts = |kept: &&KeptBlock| {
            kept.seen_by != SeenBy::Ledger && (class.log2().is_none() || kept.class() == class)
        };
        let is_new = |kept: &&KeptBlock| kept.born >= since && self.is_long_lived(kept, now);
        let new = self.blocks.values().filter(counts).filter(is_new);
        let replacing = self.replaced_shares(now);
        let added = |kept: &KeptBlock| 1.0 - replacing.get(&kept.class()).unwrap_or(&0.0);
        // Counting a cache's entries is never exact, so a small surplus is ignored.
        let added = |kept| Some(added(kept)).filter(|&added| added >= MIN_TURNOVER).unwrap_or(0.0);
        let all = self.evidence(now).map(|(kept, _)| kept).filter(counts);
        (new.map(added).sum::<f64>().round() as usize, all.map(added).sum::<f64>().round() as usize)
    }

    /// Returns what each stack keeps of each class and, under [`StackId::PREEXISTING`], how much of that
    /// replaces older blocks. If windows have seen a class, its blocks from before them are ignored.
    pub(crate) fn levels(&self, now: u32) -> BTreeMap<(StackId, SizeClass), Amount> {
        let mut sums = BTreeMap::<(SizeClass, bool, StackId), (f64, f64)>::new();
        for (kept, weight) in self.evidence(now) {
            let (bytes, blocks) =
                sums.entry((kept.class(), kept.seen_by == SeenBy::Ledger, kept.stack)).or_default();
            (*bytes, *blocks) = (*bytes + weight * kept.size as f64, *blocks + weight);
        }
        let in_windows = |class| (class, false, StackId(0))..(class, true, StackId(0));
        for (class, share) in self.replaced_shares(now) {
            let seen = sums.range(in_windows(class)).map(|(_, sum)| sum);
            let (bytes, blocks) = seen.fold((0.0, 0.0), |all, sum| (all.0 + sum.0, all.1 + sum.1));
            sums.insert((class, false, StackId::PREEXISTING), (bytes * share, blocks * share));
        }
        let has_window = |class| sums.range(in_windows(class)).next().is_some();
        let trusted = sums.iter().filter(|((class, by_ledger, _), _)| !by_ledger || !has_window(*class));
        let amount = |(bytes, blocks): (f64, f64)| Amount::new(bytes as i64, blocks as i64);
        trusted.map(|(&(class, _, stack), &sum)| ((stack, class), amount(sum))).collect()
    }

    /// Returns the stacks that may make each class grow, sorted so that the one that keeps most is last.
    pub(crate) fn likely_stacks(&self, now: u32) -> Vec<(SizeClass, StackId)> {
        let levels = self.levels(now);
        // If a class has a cache, the stack that keeps most need not be the one that grows.
        let is_clear = |&(&(_, class), amount): &(&(StackId, SizeClass), &Amount)| {
            levels.get(&(StackId::PREEXISTING, class)).is_none_or(|freed| freed.blocks < amount.blocks / 2)
        };
        let mut clear: Vec<_> = levels.iter().filter(is_clear).collect();
        clear.sort_by_key(|(_, amount)| amount.bytes);
        clear.into_iter().map(|(&(stack, class), _)| (class, stack)).collect()
    }

    /// Returns the changes in [`Self::levels`] since the epoch began.
    pub(crate) fn deltas(&mut self, pid: Pid, now: u32, ends_epoch: bool) -> Vec<Delta> {
        if self.opened.is_none() && self.blocks.len() > MAX_STORED {
            self.compact(now);
        }
        let (levels, pool) = (self.levels(now), Pool::Hint(Hint::Kept));
        let delta = |(&(stack, class), &amount)| Delta { pid, stack, pool, class, amount, sampled: true };
        let before = self.published.iter().map(delta).map(Delta::negated);
        let deltas = before.chain(levels.iter().map(delta)).collect();
        if ends_epoch {
            self.published = levels;
        }
        deltas
    }

    /// Yields what stacks were seen to keep since `since`, as hints to a peak.
    pub(crate) fn gains(&self, pid: Pid, since: u32, now: u32) -> impl Iterator<Item = Delta> {
        let counts = move |kept: &&KeptBlock| kept.born >= since && self.is_long_lived(kept, now);
        self.blocks.values().filter(counts).map(move |kept| {
            let amount = Amount::new((kept.weight * kept.size as f64) as i64, 0);
            Delta { sampled: true, ..Delta::new(pid, kept.stack, Pool::Hint(Hint::AtPeak), amount) }
        })
    }

    pub(crate) fn stacks(&self) -> impl Iterator<Item = StackId> {
        self.blocks.values().map(|kept| kept.stack)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LEAK: StackId = StackId(2);
    const CHURN: StackId = StackId(3);
    const CACHE: StackId = StackId(4);

    fn block(stack: StackId, born: u32) -> KeptBlock {
        KeptBlock::new(4096, stack, born, SeenBy::Window)
    }

    fn kept(table: &KeptTable, stack: StackId) -> i64 {
        table.levels(9999).get(&(stack, SizeClass::of_block(4096))).map_or(0, |amount| amount.blocks)
    }

    /// Runs ten steps of 10 ms. Each leaks a block, and allocates four that the next step replaces.
    fn window() -> KeptTable {
        let mut table = KeptTable::default();
        table.open(0);
        for step in 0..10 {
            table.insert(u64::from(100 + step) << 13, block(LEAK, 10 * step));
            (0..4).for_each(|place| _ = table.insert(place << 13, block(CHURN, 10 * step)));
        }
        table.close(100);
        table
    }

    #[test]
    fn blocks_in_flight_when_a_window_closes_do_not_count_as_kept() {
        assert_eq!([LEAK, CHURN].map(|stack| kept(&window(), stack)), [8, 0]);
    }

    #[test]
    fn a_stack_counts_for_less_as_its_blocks_turn_out_to_be_freed() {
        let mut table = window();
        for expected in [4, 0] {
            table.next_checks(2).into_iter().for_each(|check| table.mark_checked(check, true, 200));
            assert_eq!(kept(&table, LEAK), expected);
        }
    }

    #[test]
    fn single_blocks_of_many_stacks_count_once_censuses_have_kept_finding_them() {
        let stacks_named = |blocks: u32, censuses| {
            let mut table = KeptTable::default();
            table.open(0);
            (10..10 + blocks).for_each(|id| _ = table.insert(u64::from(id) << 13, block(StackId(id), 0)));
            table.close(100);
            for _ in 0..censuses {
                table.next_checks(100).into_iter().for_each(|check| table.mark_checked(check, false, 200));
            }
            table.levels(9999).len()
        };
        assert_eq!([stacks_named(40, 5), stacks_named(40, 6), stacks_named(5, 60)], [0, 40, 0]);
    }

    #[test]
    fn a_stack_that_has_stopped_gives_way_to_one_that_goes_on() {
        let mut table = KeptTable::default();
        for (stack, count, time) in [(CHURN, 1000, 0), (LEAK, 16, 200), (LEAK, 16, 400)] {
            table.open(time);
            (0..count)
                .for_each(|place| _ = table.insert(u64::from(time * 10 + place) << 13, block(stack, time)));
            table.close(time + 100);
        }
        assert_eq!([LEAK, CHURN].map(|stack| kept(&table, stack)), [32, 0]);
    }

    #[test]
    fn blocks_that_replace_older_ones_are_reported_and_do_not_count_as_growth() {
        for (leaked, found) in [(0, false), (1, true)] {
            let mut table = KeptTable::default();
            table.open(0);
            for (step, time) in (0..100).map(|step| (step, 8 * step as u32)) {
                table.count_free(4096, 1.0, None, time);
                table.insert(step << 13, block(CHURN, time));
                (leaked > 0).then(|| table.insert((1000 + step) << 13, block(LEAK, time)));
            }
            table.close(799);
            assert_eq!(
                [CHURN, LEAK, StackId::PREEXISTING].map(|stack| kept(&table, stack)),
                [76, 76 * leaked, 76]
            );
            assert_eq!(table.count_kept(SizeClass::of_block(4096), 0, 799).0 > 0, found);
        }
    }

    /// Twenty steps of 8 ms, with `stall` ms lost before one of them or after the last. Each leaks a block,
    /// renews sixteen that are in flight, and perhaps replaces an entry of a cache.
    fn stalled(has_cache: bool, before: u32, stall: u32) -> KeptTable {
        let mut table = KeptTable::default();
        table.open(0);
        for step in 0..20 {
            let time = 8 * step + if step >= before { stall } else { 0 };
            let flight = (0..16).map(|place| (place, CHURN));
            for (place, stack) in flight.chain(has_cache.then_some((100 + step, CACHE))) {
                let address = u64::from(place) << 13;
                table.count_free(4096, 1.0, table.at(address).map(|kept| kept.born), time);
                table.insert(address, block(stack, time));
            }
            table.insert(u64::from(200 + step) << 13, block(LEAK, time));
        }
        table.close(160 + stall);
        table
    }

    #[test]
    fn late_probes_and_stalls_neither_hide_a_cache_nor_make_one_up() {
        for (before, stall) in (0..=20).flat_map(|before| [0, 60, 120, 300].map(|stall| (before, stall))) {
            for has_cache in [false, true] {
                let table = stalled(has_cache, before, stall);
                let [leak, cache, churn, preexisting] =
                    [LEAK, CACHE, CHURN, StackId::PREEXISTING].map(|stack| kept(&table, stack));
                let case =
                    format!("{stall} ms before step {before}: {leak}, {cache}, {churn} and {preexisting}");
                assert!(leak >= 5 && churn == 0 && (preexisting - cache).abs() <= 1, "{case}");
                assert_eq!(cache, if has_cache { leak } else { 0 }, "{case}");
            }
        }
    }

    #[test]
    fn compacting_keeps_the_total_weight_in_few_blocks() {
        let mut table = KeptTable::default();
        table.open(0);
        (0..5000).for_each(|place| _ = table.insert(place << 13, block(LEAK, 0)));
        table.close(100);
        assert_eq!((kept(&table, LEAK), table.blocks.len()), (5000, MAX_PER_GROUP));
    }
}
