//! Chooses the epochs to judge, and gives levels at their boundaries.

use std::collections::BTreeSet;
use std::ops::{Range, RangeInclusive};

use tracer_model::{Amount, Clock, DeviceUse, Ending, Footprint, Gpu, Pool};

use crate::timeline::{History, Point, Timeline};
use crate::trend::MIN_EPOCHS;

/// A job frees its memory as it exits. On a clock of intervals that would read as a release.
const EXIT_SECONDS: f64 = 5.0;

/// The points of a timeline that bound the epochs to judge.
pub(crate) struct Boundaries<'a> {
    pub(crate) timeline: &'a Timeline,
    /// One more than there are epochs.
    pub(crate) points: Vec<usize>,
    pub(crate) clock: Clock,
    /// Too few epochs ended, so stretches of equal time stand in.
    pub(crate) improvised: bool,
}

/// Some of a trace's epochs, chosen by the user.
#[derive(Clone)]
pub(crate) struct Narrowed {
    pub(crate) points: Vec<usize>,
    clock: Clock,
    improvised: bool,
    /// The epochs before them, and after.
    pub(crate) left_out: [usize; 2],
}

impl<'a> Boundaries<'a> {
    pub(crate) fn of(timeline: &'a Timeline) -> Self {
        if let Some(Narrowed { points, clock, improvised, .. }) = timeline.narrowed.clone() {
            return Self { timeline, points, clock, improvised };
        }
        let end = timeline.judged_points();
        let improvised = Self::improvised(timeline, timeline.first_judged..end);
        let mut runs = Self::runs(timeline, end);
        let is_sound = |run: &Self| run.epochs() >= MIN_EPOCHS && !run.is_stale(end);
        let least = if timeline.kills.is_empty() { 2 * MIN_EPOCHS } else { MIN_EPOCHS };
        let mut chosen = match runs.iter().rposition(is_sound) {
            Some(sound) => runs.swap_remove(sound),
            None => runs.pop().filter(|_| improvised.epochs() < least).unwrap_or(improvised),
        };
        if chosen.clock.is_arbitrary()
            && timeline.ending == Some(Ending::JobEnded)
            && timeline.kills.is_empty()
        {
            chosen.drop_exit();
        }
        chosen
    }

    /// Those of its epochs, counted from 1, that are in a range.
    pub(crate) fn narrowed(&self, range: RangeInclusive<usize>) -> Option<Narrowed> {
        let (first, last) = (*range.start().max(&1), self.epochs().min(*range.end()));
        (first <= last).then(|| Narrowed {
            points: self.points[first - 1..=last].to_vec(),
            clock: self.clock,
            improvised: self.improvised,
            left_out: [first - 1, self.epochs() - last],
        })
    }

    pub(crate) fn epochs(&self) -> usize {
        self.points.len().saturating_sub(1)
    }

    /// From the first boundary to the last.
    pub(crate) fn seconds(&self) -> f64 {
        let times = || self.at().map(|point| point.seconds);
        times().next_back().zip(times().next()).map_or(0.0, |(last, first)| last - first)
    }

    /// The points whose changes lie within the epochs.
    pub(crate) fn span(&self) -> Range<usize> {
        self.points.first().zip(self.points.last()).map_or(0..0, |(first, last)| first + 1..last + 1)
    }

    /// The point at each boundary.
    pub(crate) fn at(&self) -> impl DoubleEndedIterator<Item = &'a Point> {
        self.points.iter().map(|&point| &self.timeline.points[point])
    }

    /// One of the kernel's figures at each boundary.
    pub(crate) fn measured(&self, figure: impl Fn(&Footprint) -> u64) -> Vec<f64> {
        self.at().map(|point| figure(&point.footprint) as f64).collect()
    }

    /// The GPUs that the job has used at any boundary.
    pub(crate) fn devices(&self) -> BTreeSet<Gpu> {
        self.at().flat_map(|point| &point.devices).map(|used| used.device).collect()
    }

    /// A figure of one GPU at each boundary. Where it is not known, the last reading stands in, or else the first.
    pub(crate) fn on_device(&self, device: Gpu, figure: impl Fn(&DeviceUse) -> Option<u64>) -> Vec<f64> {
        let read = |point: &Point| figure(point.devices.iter().find(|used| used.device == device)?);
        let mut last = self.at().find_map(read).unwrap_or(0);
        let level = |point| {
            last = read(point).unwrap_or(last);
            last as f64
        };
        self.at().map(level).collect()
    }

    /// Each GPU at the end of an epoch, counted from 1, with its peak within that.
    pub(crate) fn devices_in(&self, epoch: usize) -> Vec<DeviceUse> {
        let points = &self.timeline.points[self.points[epoch - 1] + 1..=self.points[epoch]];
        let with_peak = |last: &DeviceUse| {
            let alike =
                points.iter().flat_map(|point| &point.devices).filter(|used| used.device == last.device);
            DeviceUse { peak_bytes: alike.map(|used| used.peak_bytes).max().unwrap_or(0), ..*last }
        };
        points.last().into_iter().flat_map(|point| &point.devices).map(with_peak).collect()
    }

    /// The job's most memory in each epoch.
    pub(crate) fn peaks(&self) -> Vec<f64> {
        let peak = |pair: &[usize]| {
            let points = &self.timeline.points[pair[0] + 1..=pair[1]];
            points.iter().map(|point| point.footprint.peak_bytes as f64).fold(0.0, f64::max)
        };
        self.points.windows(2).map(peak).collect()
    }

    /// Each run of whole epochs on one clock.
    fn runs(timeline: &'a Timeline, end: usize) -> Vec<Self> {
        let mut runs = Vec::<Self>::new();
        let judged = timeline.points[..end].iter().enumerate().skip(timeline.first_judged);
        let mut boundaries = judged.filter(|(_, point)| point.is_boundary);
        let mut previous = boundaries.next().map_or(0, |(index, _)| index);
        for (index, point) in boundaries {
            match (&point.epoch, runs.last_mut()) {
                (Some(epoch), Some(run))
                    if run.clock == epoch.clock && run.points.last() == Some(&previous) =>
                {
                    run.points.push(index);
                }
                (Some(epoch), _) => runs.push(Self {
                    timeline,
                    points: vec![previous, index],
                    clock: epoch.clock,
                    improvised: false,
                }),
                (None, _) => {}
            }
            previous = index;
        }
        runs
    }

    /// Whether the trace went on for so long after these epochs that they no longer speak for it.
    fn is_stale(&self, end: usize) -> bool {
        let since = self.timeline.points[end - 1].seconds - self.timeline.points[self.span().end - 1].seconds;
        since
            > if self.clock.is_arbitrary() { self.seconds() / 2.0 } else { (2.0 * self.seconds()).max(30.0) }
    }

    /// Ticks get sparser as an epoch wears on, so the widest gap sets the interval.
    pub(crate) fn improvised(timeline: &'a Timeline, within: Range<usize>) -> Self {
        let time = |index: usize| timeline.points[index].seconds;
        let step = within.clone().skip(1).map(|index| time(index) - time(index - 1)).fold(0.0, f64::max);
        let mut points: Vec<usize> = Vec::new();
        for index in within {
            if points.last().is_none_or(|&last| time(index) - time(last) >= 0.8 * step && step > 0.0) {
                points.push(index);
            }
        }
        Self { timeline, points, clock: Clock::Interval, improvised: true }
    }

    fn drop_exit(&mut self) {
        let live = self.live(|pool| !pool.is_clue());
        let end = self.timeline.points.last().map_or(0.0, |point| point.seconds);
        let exiting = |index: usize| self.timeline.points[self.points[index]].seconds > end - EXIT_SECONDS;
        let fall = (1..live.len()).find(|&index| exiting(index) && live[index] < 0.75 * live[index - 1]);
        self.points.truncate(fall.unwrap_or(live.len()));
    }

    /// The growth of some pools at each boundary, counted from the start of the trace.
    pub(crate) fn live(&self, wanted: impl Fn(Pool) -> bool) -> Vec<f64> {
        let histories = self.timeline.histories().filter(|((_, pool, _), _)| wanted(*pool));
        self.levels(histories.map(|(_, history)| history), Amount::growth)
    }

    /// The growth of some histories, each times its factor, in each epoch that has any. Epochs count from 0.
    pub(crate) fn changes<'b>(
        &self,
        histories: impl Iterator<Item = (&'b History, f64)>,
    ) -> Vec<(usize, i64)> {
        let (span, mut changes) = (self.span(), Vec::new());
        for (history, factor) in histories {
            changes.extend(history.within(&span).iter().map(|&(point, amount)| {
                (
                    self.points.partition_point(|&end| end < point as usize) - 1,
                    amount.growth() as f64 * factor,
                )
            }));
        }
        changes.sort_by_key(|&(epoch, _)| epoch);
        let sums = changes.chunk_by(|a, b| a.0 == b.0);
        let sums =
            sums.map(|same| (same[0].0, same.iter().map(|(_, bytes)| bytes).sum::<f64>().round() as i64));
        sums.filter(|&(_, bytes)| bytes != 0).collect()
    }

    /// The sum of some histories at each boundary, counted from the start of the trace.
    pub(crate) fn levels<'b>(
        &self,
        histories: impl IntoIterator<Item = &'b History>,
        measure: fn(Amount) -> i64,
    ) -> Vec<f64> {
        let mut levels = vec![0.0; self.points.len()];
        for &(point, amount) in histories.into_iter().flat_map(|history| &history.changes) {
            if let Some(level) =
                levels.get_mut(self.points.partition_point(|&boundary| boundary < point as usize))
            {
                *level += measure(amount) as f64;
            }
        }
        for index in 1..levels.len() {
            levels[index] += levels[index - 1];
        }
        levels
    }
}
