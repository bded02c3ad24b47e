//! Shares out the growth that a census counted among the stacks that probe windows saw keeping such blocks.
//!
//! The census says how much grew, and the windows say only where. So growth from before a window goes to the
//! site that the window found, and a block whose free was not seen adds nothing to any figure.

mod caches;

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use tracer_model::{Amount, Pid, Pool, SizeClass, StackId};

use super::history::{Histories, History};
use super::names::Names;
use super::site::Site;
use caches::SiteEffect;

/// A site that keeps under this share of what the largest does gets none of a class's growth.
const MIN_SHARE: f64 = 0.05;
const MAX_SITES: usize = 12;
/// At most this many histories of kept blocks are read for one class of one process, to bound the time.
const MAX_HISTORIES: usize = 4096;

/// The histories of counted classes, and of what stacks were seen to keep in them.
#[derive(Default)]
pub(crate) struct ClassHistories {
    pub(crate) classes: BTreeMap<(SizeClass, Pid), History>,
    pub(crate) kept: BTreeMap<(SizeClass, Pid, StackId), History>,
}

/// Returns the points up to which kept blocks are counted: the ends of the class's last and first high. Later
/// ones mislead, because a job frees everything as it ends, and a full cache replaces its first entries.
fn peak_points(history: &History, kept: &[(StackId, &History)]) -> [usize; 2] {
    // A job can end between two censuses, so the class may still look high when its kept blocks are gone.
    let gains = kept.iter().filter_map(|(_, it)| it.changes.iter().rfind(|(_, amount)| amount.bytes > 0));
    let last = gains.chain(history.changes.last()).map(|&(point, _)| point as usize + 1).max().unwrap_or(0);
    let levels = history.changes.iter().scan(0i64, |level, &(_, amount)| {
        *level = level.saturating_add(amount.bytes);
        Some(*level)
    });
    let levels: Vec<i64> = levels.collect();
    let highest = levels.iter().copied().max().unwrap_or(0);
    let is_high = |level: &i64| *level >= highest.saturating_sub((highest / 10).abs());
    let end = |index: Option<usize>| {
        index.and_then(|index| history.changes.get(index + 1)).map_or(last, |next| next.0 as usize)
    };
    [end(levels.iter().rposition(is_high)), end(levels.iter().position(is_high))]
}

/// A site's part in a class.
struct Share {
    /// The site's stack that kept most.
    stack: StackId,
    fraction: f64,
    is_ambiguous: bool,
}

/// Shares out what was kept before a point. The result is `None` if nothing was, and empty if only caches
/// kept it.
fn shares(names: &Names, kept: &[(StackId, &History)], until: usize) -> Option<Vec<Share>> {
    let mut sites = BTreeMap::<Site<'_>, ((i64, StackId), Amount)>::new();
    for &(stack, history) in kept {
        let amount = Some(history.change(&(0..until))).filter(|amount| amount.bytes > 0).unwrap_or_default();
        let site = sites.entry(Site::of(stack, names.site(stack))).or_insert(((0, stack), Amount::default()));
        site.0 = site.0.max((amount.bytes, stack));
        site.1 += amount;
    }
    let freed = sites.remove(&Site::Preexisting).map_or(0, |(_, amount)| amount.blocks);
    let mut sums: Vec<_> = sites.into_values().filter(|(_, amount)| amount.bytes > 0).collect();
    sums.sort_by_key(|(_, amount)| std::cmp::Reverse(amount.bytes));
    sums.truncate(MAX_SITES);
    sums.first()?;
    let blocks: Vec<f64> = sums.iter().map(|(_, amount)| amount.blocks as f64).collect();
    let effects = caches::effects(&blocks, freed as f64);
    let share = |(((_, stack), amount), effect): ((_, Amount), _)| {
        let share =
            Share { stack, fraction: amount.bytes as f64, is_ambiguous: effect == SiteEffect::Ambiguous };
        (effect != SiteEffect::Replaces).then_some(share)
    };
    let mut shares: Vec<_> = sums.into_iter().zip(effects).filter_map(share).collect();

    let least = shares.first().map_or(0.0, |largest| MIN_SHARE * largest.fraction);
    shares.retain(|share| share.fraction > least);

    let listed: f64 = shares.iter().map(|share| share.fraction).sum();
    shares.iter_mut().for_each(|share| share.fraction /= listed);
    Some(shares)
}

impl ClassHistories {
    fn kept(&self, keys: RangeInclusive<(SizeClass, Pid)>) -> impl Iterator<Item = (StackId, &History)> {
        let ((first, low), (last, high)) = keys.into_inner();
        let kept = self.kept.range((first, low, StackId(0))..=(last, high, StackId(u32::MAX)));
        kept.rev().take(MAX_HISTORIES).map(|(&(.., stack), history)| (stack, history))
    }

    /// Returns a class's shares by the best evidence: the class itself, then nearby classes, then other
    /// processes.
    fn site_shares(
        &self,
        names: &Names,
        (class, pid): (SizeClass, Pid),
        history: &History,
    ) -> Option<Vec<Share>> {
        let own = |class| self.kept((class, pid)..=(class, pid));
        // If a nearby class has changed too, its kept blocks explain that class and not this one.
        let is_near = |other: &SizeClass| {
            class.is_near(*other) && (class == SizeClass::ANY || !self.classes.contains_key(&(*other, pid)))
        };
        let evidence = |tier| -> Vec<_> {
            match tier {
                0 => own(class).collect(),
                1 => (0..=255).map(SizeClass).filter(is_near).flat_map(own).collect(),
                _ => self.kept((class, 0)..=(class, Pid::MAX)).collect(),
            }
        };
        let weigh = |kept: Vec<_>| {
            let all = peak_points(history, &kept).into_iter().filter_map(|until| shares(names, &kept, until));
            all.reduce(|first, second| if first.is_empty() { second } else { first })
        };
        (0..3).map(evidence).find_map(weigh).filter(|shares| !shares.is_empty())
    }

    /// Converts the histories of classes into histories of stacks.
    pub(crate) fn attribute(&self, names: &Names, pool: Pool) -> Histories {
        let mut histories = Histories::new();
        for (&(class, pid), history) in &self.classes {
            // Where a heap's blocks cannot be counted, growth that no window has seen may be holes.
            let whole = || Share { stack: StackId::for_class(class), fraction: 1.0, is_ambiguous: false };
            let unnamed = || (class.log2().is_some() || pool != Pool::Heap).then(whole).into_iter().collect();
            let shares = self.site_shares(names, (class, pid), history).unwrap_or_else(unnamed);
            let gain = history.change(&(0..usize::MAX)).bytes.max(0);
            for Share { stack, fraction, is_ambiguous } in shares {
                let part = |figure: i64| (figure as f64 * fraction) as i64;
                let changes = history
                    .changes
                    .iter()
                    .map(|&(at, it)| (at, Amount::new(part(it.bytes), part(it.blocks))));
                let shared = histories.entry((stack, pool, pid)).or_default();
                shared.changes.extend(changes);
                shared.is_estimated = true;
                match fraction < 1.0 - 2.0 * MIN_SHARE {
                    true => shared.split_bytes += part(gain) as f64,
                    false => shared.own_classes.push((gain, class)),
                }
                shared.ambiguous_bytes += if is_ambiguous { part(gain) as f64 } else { 0.0 };
            }
        }
        histories.values_mut().for_each(|history| history.changes.sort_by_key(|&(point, _)| point));
        histories
    }
}
