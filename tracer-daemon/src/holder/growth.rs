//! Decides whether what a variable keeps rises with a finding. Only such a variable is named as its holder.

use tracer_model::HolderQuery;

/// A holder must gain this share of what a leak gains meanwhile.
const LEAK_SHARE: f64 = 0.5;
/// A holder must gain this share of a peak. A pile that is concatenated or stacked exists twice at its peak.
pub(super) const PEAK_SHARE: f64 = 0.25;
/// A variable that also lets blocks go can rise by chance, so it must rise this many times in a row.
const RISES_WITH_TURNOVER: usize = 3;
/// A variable that gains over this many blocks for each one that it loses is not replacing them.
const GAINS_PER_LOSS: usize = 4;
/// A variable is given up once the finding has risen this many times without it.
const PATIENCE: f64 = 3.0;

/// What a variable keeps at one time.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Size {
    /// The time since the variable was first read.
    pub(super) seconds: f64,
    pub(super) bytes: f64,
    pub(super) items: Option<u64>,
    /// Whether the bytes were estimated from some of its items.
    pub(super) is_estimate: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Growth {
    Rises,
    Undecided,
    Flat,
}

/// How the sample blocks that a variable holds have changed since it was first read.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct BlockChanges {
    /// The blocks that it held at first.
    pub(super) first: usize,
    /// Those of them that have been freed.
    pub(super) freed: usize,
    /// Those of them that it no longer leads to, whether they have been freed or not.
    pub(super) unreached: usize,
    /// The newer blocks that it holds.
    pub(super) gained: usize,
}

impl BlockChanges {
    /// Whether it has stopped leading to over a quarter of its first blocks.
    pub(super) fn has_left_blocks(&self) -> bool {
        4 * self.unreached > self.first
    }

    /// Whether new blocks may be taking the place of old ones. Any variable can seem to lose a few, because a
    /// reading also finds the blocks that a step is using, and those to which stale pointers lead.
    pub(super) fn is_turnover(&self) -> bool {
        let has_lost = self.freed > 1.max(self.first / 100) || self.has_left_blocks();
        has_lost && self.gained <= GAINS_PER_LOSS * self.freed.max(self.unreached)
    }
}

/// What is known of a variable that reaches a site's blocks.
pub(super) struct Evidence<'a> {
    /// Its sizes, oldest first.
    pub(super) sizes: &'a [Size],
    /// Whether it has let go of blocks that it held at first.
    pub(super) has_turnover: bool,
    /// Whether it has most of the site's new blocks, in a place where its size does not count them.
    pub(super) has_new_blocks: bool,
}

fn rise(from: &Size, to: &Size) -> f64 {
    match from.items.zip(to.items) {
        // Two samples of a long container differ by more than a few new items add.
        Some((before, now)) if to.is_estimate && before != now => {
            to.bytes * (1.0 - before as f64 / now.max(1) as f64)
        }
        _ => to.bytes - from.bytes,
    }
}

/// Judges a variable. `expected` is the rate of a leak in bytes per second, or the height of a peak, summed over
/// this finding and those that the variable is already known to hold.
pub(super) fn judge(evidence: &Evidence<'_>, query: &HolderQuery, expected: f64) -> Growth {
    let sizes = evidence.sizes;
    let [first, .., last] = sizes else { return Growth::Undecided };
    let keeps_up =
        |from: &Size, to: &Size| rise(from, to) >= LEAK_SHARE * expected * (to.seconds - from.seconds);
    let rises = if query.pile_up.is_some() {
        let bytes = || sizes.iter().map(|size| size.bytes);
        bytes().fold(0.0, f64::max) - bytes().fold(f64::INFINITY, f64::min) >= PEAK_SHARE * expected
    } else if evidence.has_turnover || query.replaces_blocks {
        let in_a_row = sizes.array_windows().rev().take_while(|[from, to]| rise(from, to) > 0.0).count();
        in_a_row >= RISES_WITH_TURNOVER && keeps_up(first, last)
    } else {
        // The first size may have been read in the middle of a step.
        evidence.has_new_blocks || sizes[..sizes.len() - 1].iter().take(2).any(|from| keeps_up(from, last))
    };
    match rises {
        true => Growth::Rises,
        false if last.seconds >= PATIENCE * query.rise_seconds && sizes.len() > RISES_WITH_TURNOVER => {
            Growth::Flat
        }
        false => Growth::Undecided,
    }
}

#[cfg(test)]
mod tests {
    use tracer_model::{Pool, StackId};

    use super::Growth::*;
    use super::*;

    fn query(pile_up: Option<u64>) -> HolderQuery {
        HolderQuery {
            stack: StackId::FIRST,
            pool: Pool::Heap,
            stacks: Vec::new(),
            pile_up,
            leaked: None,
            bytes_per_second: 100.0,
            epoch_seconds: 1.0,
            rise_seconds: 1.0,
            replaces_blocks: false,
            made_in: None,
            packages: Vec::new(),
            line: None,
            is_early: false,
        }
    }

    fn sizes(bytes: &[u32]) -> Vec<Size> {
        (0..)
            .zip(bytes)
            .map(|(at, &bytes)| Size { seconds: at.into(), bytes: bytes.into(), ..Size::default() })
            .collect()
    }

    /// Judges sizes that are a second apart, against a leak of 100 bytes per second.
    fn leak(sizes: &[Size], has_turnover: bool, has_new_blocks: bool) -> Growth {
        judge(&Evidence { sizes, has_turnover, has_new_blocks }, &query(None), 100.0)
    }

    #[test]
    fn a_holder_gains_at_least_half_of_what_the_leak_gains() {
        let judged = [&[900][..], &[900, 950], &[900, 949], &[900, 940, 980, 1020]]
            .map(|it| leak(&sizes(it), false, false));
        assert_eq!(judged, [Undecided, Rises, Undecided, Flat]);
    }

    #[test]
    fn a_cache_that_replaces_its_items_is_no_holder_even_if_its_size_jumps() {
        let judged = [&[900, 2000][..], &[900, 2000, 1900, 2100], &[900, 1000, 1100, 1200]]
            .map(|it| leak(&sizes(it), true, true));
        assert_eq!(judged, [Undecided, Flat, Rises]);
    }

    #[test]
    fn lost_blocks_are_turnover_only_if_they_offset_the_new_ones() {
        let is_turnover =
            |(freed, unreached, gained)| BlockChanges { first: 28, freed, unreached, gained }.is_turnover();
        let replaced = [(3, 0, 3), (3, 3, 9), (0, 28, 28), (28, 28, 0)];
        let kept = [(0, 0, 0), (1, 1, 1), (0, 7, 2), (0, 8, 84), (2, 2, 40)];
        assert_eq!((replaced.map(is_turnover), kept.map(is_turnover)), ([true; 4], [false; 5]));
    }

    #[test]
    fn a_long_container_gains_only_what_its_new_items_weigh() {
        let size = |seconds, bytes, items| Size { seconds, bytes, items: Some(items), is_estimate: true };
        let judged = [(1.2e5, 10_002), (0.9e5, 10_010)]
            .map(|(bytes, items)| leak(&[size(0.0, 1e5, 10_000), size(1.0, bytes, items)], false, false));
        assert_eq!(judged, [Undecided, Rises]);
    }

    #[test]
    fn new_blocks_show_growth_that_the_size_misses() {
        assert_eq!(leak(&sizes(&[64, 64]), false, true), Rises);
    }

    #[test]
    fn the_holder_of_a_peak_is_seen_both_low_and_high() {
        let peak = |bytes| {
            judge(
                &Evidence { sizes: &sizes(bytes), has_turnover: true, has_new_blocks: true },
                &query(Some(1000)),
                1000.0,
            )
        };
        assert_eq!([peak(&[600, 0]), peak(&[600, 900]), peak(&[600, 700, 600, 700])], [Rises, Rises, Flat]);
    }
}
