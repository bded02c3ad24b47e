//! Counts the blocks that were allocated before a window and freed within it.
//!
//! To a short window a full cache looks like a leak: all its new entries stay. But as many old ones go.

use std::collections::BTreeMap;

use crate::model::SizeClass;

/// The times of a window's frees are told apart this finely, in milliseconds. That also bounds their number.
const GRAIN_MS: u32 = 8;

/// Blocks by class.
pub(super) type Counts = BTreeMap<SizeClass, f64>;

/// What became of the blocks that windows saw stay.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Balance {
    /// Those that took the place of older ones.
    pub(super) replacing: f64,
    /// The rest.
    pub(super) added: f64,
}

impl Balance {
    /// How many of `kept` blocks are only replacements. Those that have since been found gone no longer count.
    pub(super) fn among(self, kept: f64) -> f64 {
        (kept - self.added).clamp(0.0, self.replacing)
    }
}

#[derive(Default)]
pub(super) struct Turnover {
    /// In the window that is open, by time and class.
    freed: BTreeMap<(u32, SizeClass), f64>,
    /// Over those that have closed.
    closed: BTreeMap<SizeClass, Balance>,
}

impl Turnover {
    pub(super) fn note(&mut self, class: SizeClass, blocks: f64, now: u32) {
        *self.freed.entry((now / GRAIN_MS, class)).or_default() += blocks;
    }

    /// The balances so far, given the blocks that have stayed in the open window and the time from
    /// which its frees count. Earlier ones are of blocks that were in flight.
    pub(super) fn balances(&self, stayed: &Counts, since: u32) -> BTreeMap<SizeClass, Balance> {
        let (mut balances, mut freed) = (self.closed.clone(), Counts::new());
        for (&(_, class), blocks) in self.freed.range((since.div_ceil(GRAIN_MS), SizeClass::NONE)..) {
            *freed.entry(class).or_default() += blocks;
        }
        for (&class, &stayed) in stayed {
            let replacing = freed.get(&class).map_or(0.0, |freed| freed.min(stayed));
            let balance = balances.entry(class).or_default();
            *balance = Balance {
                replacing: balance.replacing + replacing,
                added: balance.added + stayed - replacing,
            };
        }
        balances
    }

    pub(super) fn close(&mut self, stayed: &Counts, since: u32) {
        *self = Self { closed: self.balances(stayed, since), freed: BTreeMap::new() };
    }
}
