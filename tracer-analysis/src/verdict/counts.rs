//! Tells a rise in the counts of a heap from the blocks that happened to be in flight as they were taken.

use tracer_model::{Amount, Memory};

use super::Judge;
use crate::sites::{Group, Kind};
use crate::trend::{self, Growth, Shape};

/// So many blocks of a class may be in flight though no count has shown it.
const UNSEEN_BLOCKS: f64 = 2.0;
/// A few counts catch neither the emptiest nor the fullest point of a step.
const MARGIN: f64 = 2.0;

impl Judge<'_> {
    /// How far a site's counts are known to swing, within epochs too.
    fn in_flight(&self, group: &Group<'_>) -> f64 {
        let span = self.boundaries.span();
        let counted = group.histories().filter(|history| history.is_estimated);
        let mut changes: Vec<_> = counted.flat_map(|history| history.within(&span)).collect();
        changes.sort_by_key(|(point, _)| point);
        let (mut total, mut levels) = (Amount::default(), vec![0.0]);
        for together in changes.chunk_by(|a, b| a.0 == b.0) {
            together.iter().for_each(|(_, amount)| total += *amount);
            levels.push(total.bytes as f64);
        }
        let block = if total.blocks > 0 { total.bytes as f64 / total.blocks as f64 } else { 0.0 };
        trend::largest_drop(&levels).max(UNSEEN_BLOCKS * block)
    }

    /// Whether the growth of some sites together may come only from where in a step their counts fell.
    pub(super) fn may_be_in_flight(&self, groups: &[&Group<'_>], growth: Growth) -> bool {
        let in_ram = groups.iter().filter(|group| group.kind == Kind::Allocated(Memory::Host));
        growth.total <= MARGIN * in_ram.map(|group| self.in_flight(group)).sum::<f64>()
            && !matches!(trend::classify(&self.host), Shape::Growing(ram) if ram.total >= growth.total / 2.0)
    }
}
