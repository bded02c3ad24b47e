//! Turns heap censuses into deltas, for the processes whose heap probes are off.
//!
//! The heap is counted by size class because its total is too noisy to give a rate, and cannot tell a leak
//! from a full cache beside it. A probe window alone cannot tell them apart either.

use std::collections::BTreeMap;

use tracer_model::{Amount, Census, ClassCount, Delta, Pid, Pool, SizeClass, SizeHistogram, StackId, merge};

/// A class's change is held back until it is this large, which keeps a recording small.
const MIN_CHANGE: u64 = 32 << 10;

/// The stack that is thought to keep most of each class in each process.
pub type LikelyStacks = BTreeMap<(Pid, SizeClass), StackId>;

#[derive(Default)]
struct HeapEstimate {
    exec_id: u64,
    /// The level of each class that the deltas so far have reported.
    levels: SizeHistogram,
    published: BTreeMap<(StackId, SizeClass), Amount>,
    /// The first and the latest count of CPython's arenas.
    arenas: Option<[ClassCount; 2]>,
}

fn arena_delta(pid: Pid, from: ClassCount, to: ClassCount) -> Delta {
    Delta::new(
        pid,
        StackId::UNKNOWN,
        Pool::Arena,
        Amount::new(to.bytes - from.bytes, to.blocks - from.blocks),
    )
}

fn delta(pid: Pid, (stack, class): (StackId, SizeClass), amount: Amount) -> Delta {
    Delta { pid, stack, pool: Pool::Heap, class, amount, sampled: true }
}

impl HeapEstimate {
    fn update(
        &mut self,
        pid: Pid,
        histogram: &SizeHistogram,
        likely: &LikelyStacks,
        deltas: &mut Vec<Delta>,
    ) {
        let is_coarse = |histogram: &SizeHistogram| histogram.contains_key(&SizeClass::ANY);
        if self.levels.is_empty() || is_coarse(&self.levels) != is_coarse(histogram) {
            self.levels = histogram.clone();
        }
        histogram.keys().for_each(|&class| _ = self.levels.entry(class).or_default());
        for (&class, level) in self.levels.iter_mut().filter(|(class, _)| **class != SizeClass::HOLES) {
            let now = histogram.get(&class).copied().unwrap_or_default();
            if now.bytes.abs_diff(level.bytes) >= MIN_CHANGE {
                let amount = Amount::new(now.bytes - level.bytes, now.blocks - level.blocks);
                let key = (likely.get(&(pid, class)).copied().unwrap_or(StackId::UNKNOWN), class);
                *self.published.entry(key).or_default() += amount;
                *level = now;
                deltas.push(delta(pid, key, amount));
            }
        }
    }
}

/// Remembers what has been reported about each heap.
#[derive(Default)]
pub struct Estimates {
    heaps: BTreeMap<Pid, HeapEstimate>,
    /// The sum of what the running epoch's ticks have reported.
    tick_deltas: Vec<Delta>,
}

impl Estimates {
    /// Returns the deltas of a tick, or of the whole epoch if it ends. A process that has no census has
    /// ended, so its earlier deltas are undone.
    pub fn deltas(&mut self, censuses: &[Census], likely: &LikelyStacks, ends_epoch: bool) -> Vec<Delta> {
        let (mut before, mut deltas) = (std::mem::take(&mut self.heaps), Vec::new());
        for &Census { pid, exec_id, ref histogram, arenas } in censuses {
            let known = before.extract_if(pid..=pid, |_, heap| heap.exec_id == exec_id).next();
            let mut heap =
                known.map_or(HeapEstimate { exec_id, ..HeapEstimate::default() }, |(_, heap)| heap);
            histogram.iter().for_each(|histogram| heap.update(pid, histogram, likely, &mut deltas));
            if let Some(now) = arenas {
                let [_, latest] = heap.arenas.get_or_insert([now; 2]);
                deltas.push(arena_delta(pid, std::mem::replace(latest, now), now));
            }
            self.heaps.insert(pid, heap);
        }
        for (pid, heap) in before {
            deltas.extend(heap.published.into_iter().map(|(key, amount)| delta(pid, key, -amount)));
            deltas.extend(heap.arenas.map(|[first, latest]| arena_delta(pid, latest, first)));
        }
        self.tick_deltas = merge(self.tick_deltas.drain(..).chain(deltas.iter().copied()));
        if ends_epoch { std::mem::take(&mut self.tick_deltas) } else { merge(deltas) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_epoch_repeats_its_ticks_and_an_ended_process_leaves_nothing() {
        let mut estimates = Estimates::default();
        let mut step = |kib: Option<Option<i64>>, ends_epoch| {
            let histogram =
                |kib: i64| [(SizeClass(9), ClassCount { bytes: kib << 10, ..ClassCount::default() })].into();
            let census =
                kib.map(|kib| Census { pid: 1, exec_id: 1, histogram: kib.map(histogram), arenas: None });
            let deltas = estimates.deltas(census.as_slice(), &LikelyStacks::new(), ends_epoch);
            deltas.iter().map(|delta| delta.amount.bytes >> 10).sum::<i64>()
        };
        let changes = [
            step(Some(Some(500)), true),
            step(Some(Some(600)), false),
            step(Some(None), false),
            step(Some(Some(620)), true),
            step(Some(Some(640)), true),
            step(None, true),
        ];
        assert_eq!(changes, [0, 100, 0, 100, 40, -140]);
    }
}
