//! Chooses the epochs to judge, and gives levels at their boundaries.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Range, RangeInclusive};

use tracer_model::{Amount, Causes, Clock, DeviceUse, Ending, Footprint, Gpu, Pool};

use crate::constants::{
    CLEAR_RATIO, EVEN_SHARE, LARGE_RATIO, MIN_EPOCHS, MIN_GROWTH, MIN_INTERVAL_SECONDS, SHUTDOWN_SECONDS,
};
use crate::stats::median;
use crate::timeline::history::EpochRange;
use crate::timeline::{EpochEnd, History, Point, Timeline, WarmUp};

/// The points of a timeline that bound the epochs to judge.
pub(crate) struct Boundaries<'a> {
    pub(crate) timeline: &'a Timeline,
    /// The indices of the points. There is one more than there are epochs.
    pub(crate) points: Vec<usize>,
    pub(crate) clock: Clock,
    /// Whether too few epochs ended, so that equal stretches of time stand in for them.
    pub(crate) is_fallback: bool,
}

impl<'a> Boundaries<'a> {
    pub(crate) fn of(timeline: &'a Timeline) -> Self {
        if let Some(EpochRange { points, clock, is_fallback, .. }) = timeline.selected.clone() {
            return Self { timeline, points, clock, is_fallback };
        }
        let end = timeline.judged_points();
        let shortest = if timeline.kills.is_empty() { MIN_INTERVAL_SECONDS } else { 0.0 };
        let fallback = Self::fallback(timeline, timeline.first_judged..end, shortest);
        let mut stretches = Self::by_clock(timeline, end);
        let is_sound = |stretch: &Self| stretch.epochs() >= MIN_EPOCHS && !stretch.is_stale(end);
        let least = if timeline.kills.is_empty() { 2 * MIN_EPOCHS } else { MIN_EPOCHS };
        let mut chosen = match stretches.iter().rposition(is_sound) {
            Some(sound) => stretches.swap_remove(sound),
            None => stretches.pop().filter(|_| fallback.epochs() < least).unwrap_or(fallback),
        };
        if chosen.clock.is_synthetic() {
            chosen.trim();
        }
        // Ticks are too close together to tell growth from a slow step, unless a variable was seen to grow as well.
        let has_proof = timeline.ending.is_some() && timeline.has_growing_holder();
        has_proof.then(|| chosen.by_ticks()).flatten().unwrap_or(chosen)
    }

    /// Returns the trace's ticks as its epochs, if these are intervals that nobody asked for and too few to judge.
    /// Of a job that has ended there will be no more, so twice the least number is still too few for estimates.
    pub(crate) fn by_ticks(&self) -> Option<Self> {
        let timeline = self.timeline;
        let is_own_clock = self.clock == Clock::Interval && !timeline.snapshot.fixed_intervals;
        let is_over = timeline.ending == Some(Ending::JobEnded) && timeline.uses_census();
        (is_own_clock && self.epochs() < if is_over { 2 * MIN_EPOCHS } else { MIN_EPOCHS }).then(|| {
            let mut ticks = Self::fallback(timeline, timeline.first_judged..timeline.judged_points(), 0.0);
            ticks.trim();
            Self { is_fallback: self.is_fallback || self.epochs() < MIN_EPOCHS, ..ticks }
        })
    }

    /// Returns the epochs that lie in `range`, counted from 1.
    pub(crate) fn select(&self, range: RangeInclusive<usize>) -> Option<EpochRange> {
        let (first, last) = (*range.start().max(&1), self.epochs().min(*range.end()));
        (first <= last).then(|| EpochRange {
            points: self.points[first - 1..=last].to_vec(),
            clock: self.clock,
            is_fallback: self.is_fallback,
            skipped: [first - 1, self.epochs() - last],
        })
    }

    pub(crate) fn epochs(&self) -> usize {
        self.points.len().saturating_sub(1)
    }

    /// Returns the time from the first boundary to the last.
    pub(crate) fn seconds(&self) -> f64 {
        let times = || self.at().map(|point| point.seconds);
        times().next_back().zip(times().next()).map_or(0.0, |(last, first)| last - first)
    }

    /// Returns the points whose changes lie within the epochs.
    pub(crate) fn span(&self) -> Range<usize> {
        self.points.first().zip(self.points.last()).map_or(0..0, |(first, last)| first + 1..last + 1)
    }

    /// Returns the point at each boundary.
    pub(crate) fn at(&self) -> impl DoubleEndedIterator<Item = &'a Point> {
        self.points.iter().map(|&point| &self.timeline.points[point])
    }

    /// Returns the first boundary at or after a point.
    fn next(&self, point: u32) -> usize {
        self.points.partition_point(|&boundary| boundary < point as usize)
    }

    /// Returns one of the kernel's figures at each boundary.
    pub(crate) fn measured(&self, figure: impl Fn(&Footprint) -> u64) -> Vec<f64> {
        self.at().map(|point| figure(&point.footprint) as f64).collect()
    }

    /// Returns a figure of the job's pages at each boundary, or NaN where they were not walked.
    pub(crate) fn walked(&self, figure: impl Fn(&Causes) -> u64) -> Vec<f64> {
        self.at().map(|point| point.footprint.causes.map_or(f64::NAN, |it| figure(&it) as f64)).collect()
    }

    /// Returns the GPUs that the job has used at any boundary.
    pub(crate) fn devices(&self) -> BTreeSet<Gpu> {
        self.at().flat_map(|point| &point.devices).map(|used| used.device).collect()
    }

    /// Returns a figure of one GPU at each boundary. Gaps take the previous reading, or else the first.
    pub(crate) fn on_device(&self, device: Gpu, figure: impl Fn(&DeviceUse) -> Option<u64>) -> Vec<f64> {
        let read = |point: &Point| figure(point.devices.iter().find(|used| used.device == device)?);
        let mut last = self.at().find_map(read).unwrap_or(0);
        let level = |point| {
            last = read(point).unwrap_or(last);
            last as f64
        };
        self.at().map(level).collect()
    }

    /// Returns whether the GPU's tensors were read anew for each boundary. They were not at the first boundary after
    /// their probes went off, which happens in the middle of an epoch.
    pub(crate) fn tensors_are_current(&self) -> impl Iterator<Item = bool> {
        let mut last = None;
        self.at().map(move |point| {
            let readings = point.tensor_readings;
            last.replace(readings).is_none_or(|before| readings == 0 || before != 0 && readings != before)
        })
    }

    /// Returns levels of GPU memory with NaN in place of those that only repeat an old reading.
    pub(crate) fn without_old_readings(&self, levels: &[f64]) -> Vec<f64> {
        let known = |(&level, is_current)| if is_current { level } else { f64::NAN };
        levels.iter().zip(self.tensors_are_current()).map(known).collect()
    }

    /// Returns levels of the heap with NaN in place of those that only repeat an old census.
    pub(crate) fn without_old_censuses(&self, levels: &[f64]) -> Vec<f64> {
        let known = |(&level, point): (_, &Point)| if point.has_old_census { f64::NAN } else { level };
        levels.iter().zip(self.at()).map(known).collect()
    }

    /// Returns each GPU at the end of an epoch, counted from 1, with its peak within that epoch.
    pub(crate) fn devices_in(&self, epoch: usize) -> Vec<DeviceUse> {
        let points = &self.timeline.points[self.points[epoch - 1] + 1..=self.points[epoch]];
        let with_peak = |last: &DeviceUse| {
            let alike =
                points.iter().flat_map(|point| &point.devices).filter(|used| used.device == last.device);
            DeviceUse { peak_bytes: alike.map(|used| used.peak_bytes).max().unwrap_or(0), ..*last }
        };
        points.last().into_iter().flat_map(|point| &point.devices).map(with_peak).collect()
    }

    /// Returns the highest value of a figure in each epoch.
    pub(crate) fn peaks(&self, figure: fn(&Point) -> u64) -> Vec<f64> {
        let peak =
            |&[start, end]: &[usize; 2]| self.timeline.points[start + 1..=end].iter().map(figure).max();
        self.points.array_windows().map(|pair| peak(pair).unwrap_or(0) as f64).collect()
    }

    /// Returns how far an epoch's peak usually lies above its end, over the epochs of `window`.
    pub(crate) fn peak_excess(&self, window: &Range<usize>) -> f64 {
        let ends = self.at().skip(1).map(|point| point.footprint.host_bytes as f64);
        let peaks = self.peaks(|point| point.footprint.peak_bytes);
        let excesses = peaks.into_iter().zip(ends).map(|(peak, end)| (peak - end).max(0.0));
        median(excesses.take(window.end).skip(window.start).collect())
    }

    /// Returns the first and last boundary of each run, such as a fold or a trial, if there are several. A
    /// run starts where the job counts its epochs from the beginning again.
    pub(crate) fn runs(&self) -> Vec<Range<usize>> {
        let numbers = Vec::from_iter(self.at().map(|point| point.epoch.as_ref()?.number()));
        let restarts = |&at: &usize| {
            numbers[at].zip(numbers[at + 1]).is_some_and(|(last, next)| next < last && next <= 1)
        };
        let starts =
            Vec::from_iter([0].into_iter().chain((1..self.epochs()).filter(restarts)).chain([self.epochs()]));
        starts.array_windows().map(|&[start, end]| start..end).filter(|_| starts.len() > 2).collect()
    }

    /// Splits the trace into stretches of whole epochs that share a clock.
    fn by_clock(timeline: &'a Timeline, end: usize) -> Vec<Self> {
        let mut stretches = Vec::<Self>::new();
        let judged = timeline.points[..end].iter().enumerate().skip(timeline.first_judged);
        let mut boundaries = judged.filter(|(_, point)| point.is_boundary);
        let mut previous = boundaries.next().map_or(0, |(index, _)| index);
        for (index, point) in boundaries {
            if let Some(EpochEnd { clock, .. }) = point.epoch {
                match stretches
                    .last_mut()
                    .filter(|it| it.clock == clock && it.points.last() == Some(&previous))
                {
                    Some(last) => last.points.push(index),
                    None => stretches.push(Self {
                        timeline,
                        points: vec![previous, index],
                        clock,
                        is_fallback: false,
                    }),
                }
            }
            previous = index;
        }
        stretches
    }

    /// Returns whether the trace went on for so long after these epochs that they no longer represent it.
    fn is_stale(&self, end: usize) -> bool {
        let since = self.timeline.points[end - 1].seconds - self.timeline.points[self.span().end - 1].seconds;
        let own = self.seconds();
        let is_synthetic = self.clock.is_synthetic();
        since > if is_synthetic { own / CLEAR_RATIO } else { (CLEAR_RATIO * own).max(SHUTDOWN_SECONDS) }
    }

    /// Cuts some points into equal intervals. Ticks get sparser in a long epoch, so the widest gap sets the
    /// length, if it is longer than `least` seconds.
    pub(crate) fn fallback(timeline: &'a Timeline, within: Range<usize>, least: f64) -> Self {
        let time = |index: usize| timeline.points[index].seconds;
        let step = within.clone().skip(1).map(|index| time(index) - time(index - 1)).fold(least, f64::max);
        let mut points: Vec<usize> = Vec::new();
        for index in within {
            if points.last().is_none_or(|&last| time(index) - time(last) >= EVEN_SHARE * step && step > 0.0) {
                points.push(index);
            }
        }
        Self { timeline, points, clock: Clock::Interval, is_fallback: true }
    }

    /// Leaves out the first intervals, while the job imports modules, and the last, while it frees memory to
    /// exit. A job's own epochs need no trimming, because they lie between the two.
    fn trim(&mut self) {
        let (timeline, live) = (self.timeline, self.live(Pool::is_in_ram));
        let exit = live.array_windows().rev().position(|[from, to]| from - to < MIN_GROWTH);
        self.points
            .truncate(live.len() - exit.filter(|_| timeline.ending == Some(Ending::JobEnded)).unwrap_or(0));
        let imports =
            timeline.histories().filter(|(key, _)| key.1.is_in_ram() && timeline.names.is_import(key.0));
        let levels = self.levels(imports.map(|(_, history)| history), Amount::growth);
        let start_up = levels.array_windows().position(|[from, to]| LARGE_RATIO * (to - from) < MIN_GROWTH);
        self.points.drain(..start_up.unwrap_or(0));
    }

    /// Returns the growth of some pools at each boundary, counted from the start of the trace.
    pub(crate) fn live(&self, wanted: impl Fn(Pool) -> bool) -> Vec<f64> {
        let histories = self.timeline.histories().filter(|((_, pool, _), _)| wanted(*pool));
        self.levels(histories.map(|(_, history)| history), Amount::growth)
    }

    /// Returns the summed growth of some weighted histories in each epoch that has any. Epochs count from 0.
    pub(crate) fn changes<'b>(
        &self,
        histories: impl Iterator<Item = (&'b History, f64)>,
    ) -> Vec<(usize, i64)> {
        let (span, mut sums) = (self.span(), BTreeMap::<usize, f64>::new());
        for (history, factor) in histories {
            for &(point, amount) in history.within(&span) {
                *sums.entry(self.next(point) - 1).or_default() += amount.growth() as f64 * factor;
            }
        }
        let rounded = sums.into_iter().map(|(epoch, bytes)| (epoch, bytes.round() as i64));
        rounded.filter(|&(_, bytes)| bytes != 0).collect()
    }

    /// Returns the sum of some histories at each boundary, counted from the start of the trace.
    pub(crate) fn levels<'b>(
        &self,
        histories: impl IntoIterator<Item = &'b History>,
        measure: fn(Amount) -> i64,
    ) -> Vec<f64> {
        let mut levels = vec![0.0; self.points.len()];
        for &(point, amount) in histories.into_iter().flat_map(|history| &history.changes) {
            if let Some(level) = levels.get_mut(self.next(point)) {
                *level += measure(amount) as f64;
            }
        }
        for index in 1..levels.len() {
            levels[index] += levels[index - 1];
        }
        levels
    }
}

impl Timeline {
    /// Leaves the warm-up out of all later verdicts.
    pub fn skip_warm_up(&mut self, warm_up: WarmUp) {
        let first = match warm_up {
            WarmUp::Epochs(0) => Some(0),
            WarmUp::Epochs(count) => Boundaries::of(self).points.get(count).copied(),
            WarmUp::Seconds(seconds) => self.points.iter().position(|point| point.seconds >= seconds),
        };
        self.first_judged = first.unwrap_or(usize::MAX).min(self.judged_points().saturating_sub(1));
    }

    /// Limits all later reports to a range of epochs, counted from 1. The error is the number of epochs that
    /// exist.
    pub fn select_epochs(&mut self, epochs: RangeInclusive<usize>) -> Result<(), usize> {
        self.selected = None;
        let boundaries = Boundaries::of(self);
        let selected = boundaries.select(epochs).ok_or(boundaries.epochs())?;
        self.selected = Some(selected);
        Ok(())
    }
}

/// Returns the job's RAM without heap holes. It is empty unless recent walks could tell holes from blocks.
pub(crate) fn in_use(boundaries: &Boundaries<'_>) -> Vec<f64> {
    let walks =
        Vec::from_iter(boundaries.at().enumerate().filter_map(|(at, it)| Some((at, it.footprint.causes?))));
    let is_readable = walks.last().is_some_and(|&(last, causes)| {
        let is_recent =
            (boundaries.epochs() - last) as f64 <= (CLEAR_RATIO * last as f64 / walks.len() as f64).ceil();
        walks.len() > MIN_EPOCHS && is_recent && (causes.opaque_heap as f64) < MIN_GROWTH
    });
    let without_holes = |it: &Causes| it.host_bytes().saturating_sub(it.allocator_slack);
    if is_readable { boundaries.walked(without_holes) } else { Vec::new() }
}

/// Sums the pages outside the heap. Blocks in flight hardly affect them, so they are less noisy than all RAM.
pub fn bytes_outside_heap(causes: &Causes) -> u64 {
    let kinds = [causes.python_objects, causes.mappings, causes.shared, causes.thread_stacks, causes.swap];
    kinds.into_iter().fold(0, u64::saturating_add)
}
