//! Defines the points in time at which a trace was read, and each stack's changes between them.

use std::collections::BTreeMap;
use std::ops::Range;

use tracer_model::{Amount, Clock, DeviceUse, Footprint, Pid, Pool, SizeClass, StackId, Step, Timing};

/// A moment at which the ledger's changes were reported.
#[derive(Clone, Debug, Default)]
pub(crate) struct Point {
    pub(crate) seconds: f64,
    /// The part of `seconds` by which tracing had held the job up.
    pub(crate) delay_seconds: f64,
    pub(crate) footprint: Footprint,
    pub(crate) step: Option<Step>,
    pub(crate) devices: Vec<DeviceUse>,
    pub(crate) has_unread_cache: bool,
    pub(crate) tensor_readings: u64,
    pub(crate) has_old_census: bool,
    pub(crate) processes: Vec<(Pid, u64)>,
    pub(crate) max_sample_bytes: u64,
    /// The whole epoch that ends here, if one does.
    pub(crate) epoch: Option<EpochEnd>,
    /// Whether an epoch, whole or not, ends here.
    pub(crate) is_boundary: bool,
}

impl Point {
    /// Returns the number of deltas that take as much memory as this point.
    pub(super) fn size_in_deltas(&self) -> usize {
        let timings = self.epoch.as_ref().map_or(0, |epoch| epoch.timings.len());
        let own = size_of::<Self>() / size_of::<(u32, Amount)>();
        own + timings + self.devices.len() + self.processes.len() / 2
    }
}

#[derive(Clone, Debug)]
pub(crate) struct EpochEnd {
    pub(crate) label: String,
    pub(crate) planned: Option<u64>,
    pub(crate) clock: Clock,
    pub(crate) piled_bytes: u64,
    pub(crate) device_piled_bytes: u64,
    pub(crate) timings: Vec<Timing>,
}

impl EpochEnd {
    /// Returns the job's own number for the epoch: the first in its label.
    pub(crate) fn number(&self) -> Option<u64> {
        self.label.split(|c: char| !c.is_ascii_digit()).find(|digits| !digits.is_empty())?.parse().ok()
    }
}

/// The changes of one stack in one process, each with the index of the point that it leads to.
#[derive(Default)]
pub(crate) struct History {
    pub(crate) changes: Vec<(u32, Amount)>,
    pub(crate) sampled: bool,
    /// Whether this is a stack's share of a size class that a census counted.
    pub(crate) is_estimated: bool,
    /// The size classes that an estimate has nearly to itself, each with its gain.
    pub(crate) own_classes: Vec<(i64, SizeClass)>,
    /// The part of the estimated growth that is in classes which other sites share.
    pub(crate) split_bytes: f64,
    /// The part of the estimated growth that is in classes where the site may be only a full cache.
    pub(crate) ambiguous_bytes: f64,
}

pub(crate) type Histories = BTreeMap<(StackId, Pool, Pid), History>;

impl History {
    /// Returns the changes at a range of points.
    pub(crate) fn within(&self, points: &Range<usize>) -> &[(u32, Amount)] {
        let place = |end: usize| self.changes.partition_point(|&(point, _)| (point as usize) < end);
        self.changes.get(place(points.start)..place(points.end)).unwrap_or_default()
    }

    /// Returns the sum of the changes at a range of points.
    pub(crate) fn change(&self, points: &Range<usize>) -> Amount {
        let mut sum = Amount::default();
        self.within(points).iter().for_each(|&(_, amount)| sum += amount);
        sum
    }
}

/// Some of a trace's epochs, chosen by the user.
#[derive(Clone)]
pub(crate) struct EpochRange {
    pub(crate) points: Vec<usize>,
    pub(crate) clock: Clock,
    pub(crate) is_fallback: bool,
    /// The numbers of epochs before the range and after it.
    pub(crate) skipped: [usize; 2],
}
