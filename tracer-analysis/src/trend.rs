//! Tells a series that keeps growing from one that has filled, and both from noise.
//!
//! The test is on the *floor*: at each point, the lowest level that is ever seen again. Spikes and
//! saw-teeth do not move it, and a step at every fifth epoch raises it like any other leak.

/// Fewer epochs than this cannot separate a trend from warm-up and chance.
pub const MIN_EPOCHS: usize = 4;
/// Growth counts once it totals this many bytes.
pub const MIN_GROWTH: f64 = 4.0 * 1024.0 * 1024.0;

/// The pairwise statistics are quadratic, so longer series are subsampled to this.
const MAX_POINTS: usize = 256;
/// Mann-Kendall's score at a one-sided level of about 1%, which five rising points just reach.
const FIRM_Z: f64 = 2.19;
/// The same for Student's score of the changes.
const FIRM_T: f64 = 3.0;
/// Student's score for a 95% interval from some twenty steps, and a tenth more for the slope being a median.
const DRIFT_T: f64 = 2.3;
/// Levelling an outlier flatters any series, so it must then score higher.
const OUTLIER_PENALTY: f64 = 0.5;
/// Epochs without growth after which a series has stopped.
const MIN_REST: usize = 3;
/// Growth is slowing when each third of it has less than this share of the rate before.
const SLOWING: f64 = 0.75;

/// A rate in bytes per epoch, with its 95% interval.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Slope {
    /// The median of the pairwise slopes.
    pub rate: f64,
    /// The lower end.
    pub low: f64,
    /// The upper end.
    pub high: f64,
}

impl Slope {
    /// The same for a series that is `factor` times as large.
    pub fn scaled(self, factor: f64) -> Self {
        Self { rate: self.rate * factor, low: self.low * factor, high: self.high * factor }
    }
}

/// Widens a slope's interval for a series whose errors add up, as those of a sample do. Sen's own supposes that each
/// level errs anew.
pub fn with_drift(growth: Growth, levels: &[f64]) -> Growth {
    let floor = floor(levels);
    let steps = steps_above(&floor, nth_largest_step(&floor, 2) / 10.0);
    let mut rates = step_rates(&floor, &steps);
    // A jump is no part of the rate, nor of its error.
    rates.retain(|&rate| rate < 4.0 * growth.slope.rate);
    let (Slope { rate, low, high }, count) = (growth.slope, rates.len() as f64);
    let variance = rates.iter().map(|each| (each - rate).powi(2)).sum::<f64>() / (count - 1.0).max(1.0);
    let error = DRIFT_T * (variance / count.max(1.0)).sqrt();
    Growth {
        slope: Slope { rate, low: low.min((rate - error).max(0.0)), high: high.max(rate + error) },
        ..growth
    }
}

/// Growth that goes on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Growth {
    /// How fast.
    pub slope: Slope,
    /// How much, one-off jumps aside.
    pub total: f64,
    /// In how many epochs.
    pub steps: usize,
    /// The usual number of epochs from one step to the next.
    pub period: usize,
    /// Whether the steps keep to that.
    pub is_periodic: bool,
}

/// What a series does.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Shape {
    /// Nothing beyond its own noise.
    Flat,
    /// It is still growing.
    Growing(Growth),
    /// It rose by `bytes`, and not at all in the last `rest` epochs.
    Filled {
        /// The rise.
        bytes: f64,
        /// Epochs since.
        rest: usize,
    },
    /// It rose by `bytes`, and only more epochs can tell whether it goes on.
    Unsettled {
        /// The rise.
        bytes: f64,
        /// Whether the rate is falling, as that of a cache does as it fills.
        slowing: bool,
    },
}

impl Shape {
    /// The same for a series that is `factor` times as large.
    pub fn scaled(self, factor: f64) -> Self {
        match self {
            Self::Flat => Self::Flat,
            Self::Growing(growth) => Self::Growing(Growth {
                slope: growth.slope.scaled(factor),
                total: growth.total * factor,
                ..growth
            }),
            Self::Filled { bytes, rest } => Self::Filled { bytes: bytes * factor, rest },
            Self::Unsettled { bytes, slowing } => Self::Unsettled { bytes: bytes * factor, slowing },
        }
    }
}

/// The work of classifying so many levels, counted in levels.
pub fn cost(levels: usize) -> usize {
    1 + levels + levels.min(MAX_POINTS).pow(2) / 8
}

/// Classifies the levels at successive epoch boundaries.
pub fn classify(levels: &[f64]) -> Shape {
    let shape = classify_whole(levels);
    // A small leak can go on at a site whose buffer has filled.
    if let Shape::Filled { rest, .. } = shape
        && let tail @ Shape::Growing(growth) = classify_whole(&levels[levels.len() - 1 - rest..])
        && growth.total >= MIN_GROWTH
    {
        return tail;
    }
    let is_rising = matches!(shape, Shape::Growing(_) | Shape::Unsettled { slowing: false, .. });
    let Some(knee) = knee(levels).filter(|_| is_rising) else { return shape };
    // Once a buffer is full, only what follows counts. Uneven entries make its size wander, so
    // that must be more than noise could be.
    let (tail, bytes) = (&levels[knee..], levels[levels.len() - 1] - levels[0]);
    match classify_whole(tail) {
        Shape::Growing(growth) if growth.total < MIN_GROWTH => Shape::Filled { bytes, rest: tail.len() - 1 },
        Shape::Growing(growth) if growth.total > 4.0 * largest_drop(tail) => {
            Shape::Growing(Growth { steps: growth.steps + knee / growth.period, ..growth })
        }
        Shape::Growing(_) => Shape::Unsettled { bytes, slowing: false },
        Shape::Unsettled { bytes: more, slowing } if more > bytes / 4.0 => {
            Shape::Unsettled { bytes, slowing }
        }
        _ => Shape::Filled { bytes, rest: tail.len() - 1 },
    }
}

/// Whether a series rises faster than one that wanders, each of whose levels starts from the last, as
/// the size of a full cache of uneven entries does.
pub fn outruns_wandering(levels: &[f64]) -> bool {
    let changes: Vec<f64> = levels.windows(2).map(|pair| pair[1] - pair[0]).collect();
    let (rise, count) = (changes.iter().sum::<f64>(), changes.len() as f64);
    let variance = changes.iter().map(|change| (change - rise / count).powi(2)).sum::<f64>() / (count - 1.0);
    // Only a spike that no walk would make is set aside.
    let fall = Some(largest_drop(levels)).filter(|&fall| fall < rise / 2.0);
    rise > 20.0 * fall.unwrap_or_else(|| largest_drop(&without_outlier(levels)))
        || rise > FIRM_T * (variance * count).sqrt()
}

/// The point at which a rise in every epoch gives way to one of under half the pace, if that is
/// too marked to be noise.
fn knee(levels: &[f64]) -> Option<usize> {
    let last = levels.len().checked_sub(1)?;
    let above_chord = |index: usize| levels[index] - (levels[last] - levels[0]) * index as f64 / last as f64;
    let knee = (0..=last).max_by(|&a, &b| above_chord(a).total_cmp(&above_chord(b)))?;
    let knee = Some(knee).filter(|&knee| knee >= MIN_REST && knee + MIN_REST <= last)?;
    let changes: Vec<f64> = levels[..=knee].windows(2).map(|pair| pair[1] - pair[0]).collect();
    let (before, noise) = (median(changes.clone()), largest_drop(levels));
    // Without noise, epochs that add nothing show a leak that comes at odd times.
    let is_even = noise > before / 10.0 || changes.iter().all(|&change| change > before / 10.0);
    let after = (levels[last] - levels[knee]) / (last - knee) as f64;
    let shortfall = (before - after) * (last - knee) as f64;
    (is_even && before > 0.0 && after < before / 2.0 && shortfall > 3.0 * noise).then_some(knee)
}

fn classify_whole(raw: &[f64]) -> Shape {
    let levels = without_outlier(raw);
    let floor = floor(&levels);
    let (Some(first), Some(last)) = (floor.first(), floor.last()) else { return Shape::Flat };
    let (rise, noise) = (last - first, largest_drop(&levels));
    if rise <= 1.5 * noise {
        return Shape::Flat;
    }
    // A jump at warm-up makes nothing that follows it any firmer.
    let warm_up = usize::from(raw.len() > MIN_EPOCHS + 1 && floor[1] - first > last - floor[1]);
    if let Some((growth, is_slowing)) = firm_growth(&raw[warm_up..]) {
        if is_slowing {
            return Shape::Unsettled { bytes: rise, slowing: true };
        }
        if growth.total >= MIN_GROWTH || growth.total >= rise / 2.0 {
            return Shape::Growing(growth);
        }
    }
    let steps = steps_above(&floor, nth_largest_step(&floor, 0) / 10.0);
    let rest = floor.len() - 1 - steps.last().copied().unwrap_or(0);
    if rest >= MIN_REST.max(2 * gaps(&steps).max().unwrap_or(0)) {
        Shape::Filled { bytes: rise, rest }
    } else if rise <= 1.5 * largest_drop(raw) {
        Shape::Flat
    } else {
        Shape::Unsettled { bytes: rise, slowing: false }
    }
}

/// Growth that goes on and is no chance, and whether it is slowing.
fn firm_growth(raw: &[f64]) -> Option<(Growth, bool)> {
    let levels = without_outlier(raw);
    let floor = floor(&levels);
    let rise = floor.last()? - floor.first()?;
    // Measured against the third largest step, so that one or two jumps hide no leak.
    let steps = steps_above(&floor, nth_largest_step(&floor, 2) / 10.0);
    let wanted_z = if levels == raw { FIRM_Z } else { FIRM_Z + OUTLIER_PENALTY };
    let is_firm = rise > 10.0 * largest_drop(raw)
        || rise > 2.0 * largest_drop(&levels) && kendall_z(&levels) >= wanted_z;
    Some((ongoing(&floor, &steps).filter(|_| is_firm)?, is_slowing(&floor, &steps)))
}

/// Growth at `steps`, if there are enough of them and the next is not overdue.
fn ongoing(floor: &[f64], steps: &[usize]) -> Option<Growth> {
    let period = median(gaps(steps).map(|gap| gap as f64).collect()) as usize;
    if steps.len() < if period > 1 { 3 } else { MIN_EPOCHS } {
        return None;
    }
    let (first, last) = (*steps.first()?, *steps.last()?);
    // A container that doubles waits twice as long each time.
    let widening = gaps(steps).zip(gaps(steps).skip(1)).all(|(before, after)| after >= before);
    let widest = gaps(steps).max()?;
    let patience = if widening && widest > period { 2 * widest } else { widest };
    if floor.len() - 1 - last > patience {
        return None;
    }
    let mut slope = theil_sen(&steps.iter().map(|&step| (step as f64, floor[step])).collect::<Vec<_>>());
    let total = (slope.rate * (last - first + period) as f64).min(floor[last] - floor[0]);
    let is_periodic = widest <= period + period / 2;
    // Just after it has doubled, a container is ahead of its contents.
    let mean = (floor[last] - floor[first - 1]) / (floor.len() - first) as f64;
    if widening && !is_periodic && mean < slope.rate {
        slope = Slope { rate: mean, low: slope.low.min(mean), ..slope };
    }
    Some(Growth { slope, total, steps: steps.len(), period, is_periodic })
}

fn step_rates(floor: &[f64], steps: &[usize]) -> Vec<f64> {
    steps.windows(2).map(|pair| (floor[pair[1]] - floor[pair[0]]) / (pair[1] - pair[0]) as f64).collect()
}

fn is_slowing(floor: &[f64], steps: &[usize]) -> bool {
    let rates = step_rates(floor, steps);
    let third = rates.len() / 3;
    if third < 2 {
        return false;
    }
    let [late, middle, early] =
        [0, 1, 2].map(|part| median(rates[rates.len() - (part + 1) * third..][..third].to_vec()));
    middle < SLOWING * early && late < SLOWING * middle
}

/// Levels the one point that stands furthest outside its neighbours. A short series has none to spare.
fn without_outlier(levels: &[f64]) -> Vec<f64> {
    let mut levels = levels.to_vec();
    if levels.len() >= 7 {
        let tamed = |index: usize| median(levels[index - 1..=index + 1].to_vec());
        // A spike and the point after it both stand out; the spike bends the line more.
        let bend = |index: usize| (2.0 * levels[index] - levels[index - 1] - levels[index + 1]).abs();
        let outside = (1..levels.len() - 1).filter(|&index| tamed(index) != levels[index]);
        if let Some(worst) = outside.max_by(|&a, &b| bend(a).total_cmp(&bend(b))) {
            levels[worst] = tamed(worst);
        }
    }
    levels
}

fn floor(levels: &[f64]) -> Vec<f64> {
    let mut floor = levels.to_vec();
    for index in (1..floor.len()).rev() {
        floor[index - 1] = floor[index - 1].min(floor[index]);
    }
    floor
}

/// The furthest that the series ever falls from an earlier level.
pub fn largest_drop(levels: &[f64]) -> f64 {
    levels.iter().zip(floor(levels)).map(|(level, floor)| level - floor).fold(0.0, f64::max)
}

fn nth_largest_step(floor: &[f64], rank: usize) -> f64 {
    let mut steps: Vec<f64> = floor.windows(2).map(|pair| pair[1] - pair[0]).collect();
    steps.sort_by(|a, b| b.total_cmp(a));
    steps.get(rank).copied().unwrap_or(0.0)
}

fn steps_above(floor: &[f64], threshold: f64) -> Vec<usize> {
    (1..floor.len()).filter(|&index| floor[index] - floor[index - 1] > threshold).collect()
}

fn gaps(steps: &[usize]) -> impl Iterator<Item = usize> {
    steps.windows(2).map(|pair| pair[1] - pair[0])
}

/// The median, or 0 for no values.
pub fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    match values.len() {
        0 => 0.0,
        count => (values[(count - 1) / 2] + values[count / 2]) / 2.0,
    }
}

/// Every pair of an evenly subsampled series, and the variance of Kendall's score over them.
fn pairs<T: Copy>(points: &[T]) -> (Vec<(T, T)>, f64) {
    let points: Vec<T> = points.iter().copied().step_by(points.len().div_ceil(MAX_POINTS).max(1)).collect();
    let count = points.len() as f64;
    let pairs =
        points.iter().enumerate().flat_map(|(index, &a)| points[index + 1..].iter().map(move |&b| (a, b)));
    (pairs.collect(), count * (count - 1.0) * (2.0 * count + 5.0) / 18.0)
}

fn kendall_z(levels: &[f64]) -> f64 {
    let (pairs, variance) = pairs(levels);
    let score: f64 = pairs.iter().map(|(a, b)| f64::from(b.total_cmp(a) as i8)).sum();
    (score - 1.0) / variance.sqrt()
}

fn theil_sen(points: &[(f64, f64)]) -> Slope {
    let (pairs, variance) = pairs(points);
    let mut slopes: Vec<f64> = pairs.iter().map(|(a, b)| (b.1 - a.1) / (b.0 - a.0)).collect();
    slopes.sort_by(f64::total_cmp);
    let Some(last) = slopes.len().checked_sub(1) else { return Slope::default() };
    let outside = ((slopes.len() as f64 - 1.96 * variance.sqrt()) / 2.0).max(0.0) as usize;
    Slope { low: slopes[outside.min(last)], high: slopes[last - outside.min(last)], rate: median(slopes) }
}

/// The robust slope of a whole series.
pub fn slope(levels: &[f64]) -> Slope {
    theil_sen(&levels.iter().enumerate().map(|(index, &level)| (index as f64, level)).collect::<Vec<_>>())
}

/// A robust slope that, unlike a median, adds up: the rates of a total's parts sum to its own.
///
/// It is the mean over those pairs of points between which the total's slope is in its middle half.
pub struct Estimator(Vec<(usize, usize, f64)>);

impl Estimator {
    /// Chooses the pairs, from the total's level at each time.
    pub fn for_total(points: &[(f64, f64)]) -> Self {
        let (indices, _) = pairs(&(0..points.len()).collect::<Vec<_>>());
        let mut chosen: Vec<_> =
            indices.into_iter().map(|(a, b)| (a, b, points[b].0 - points[a].0)).collect();
        let slope = |&(a, b, time): &(usize, usize, f64)| (points[b].1 - points[a].1) / time;
        chosen.sort_by(|a, b| slope(a).total_cmp(&slope(b)));
        Self(chosen[chosen.len() / 4..chosen.len() - chosen.len() / 4].to_vec())
    }

    /// The rate of a series, given its level at the index of each point.
    pub fn rate(&self, level: impl Fn(usize) -> f64) -> f64 {
        let time: f64 = self.0.iter().map(|pair| pair.2).sum();
        self.0.iter().map(|&(a, b, _)| (level(b) - level(a)) / time).sum()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const MIB: f64 = 1024.0 * 1024.0;

    /// Takes the change in each epoch, in MiB.
    #[track_caller]
    fn check(changes: &[f64], expected: &str) {
        let mut levels = vec![0.0];
        changes.iter().for_each(|change| levels.push(levels[levels.len() - 1] + change * MIB));
        let shape = match classify(&levels) {
            Shape::Flat => "flat".to_owned(),
            Shape::Growing(growth) => format!("{:.1} every {}", growth.slope.rate / MIB, growth.period),
            Shape::Filled { bytes, .. } => format!("filled {:.0}", bytes / MIB),
            Shape::Unsettled { slowing, .. } => if slowing { "slowing" } else { "unsettled" }.to_owned(),
        };
        assert_eq!(shape, expected);
    }

    #[test]
    fn leaks() {
        check(
            &(1..=18)
                .map(|epoch| if [1, 2, 4, 7, 8, 12, 17].contains(&epoch) { 9.0 } else { 0.0 })
                .collect::<Vec<_>>(),
            "3.6 every 2",
        );
        check(&[6.0; 4], "6.0 every 1");
        check(&[500.0, 2.0, 2.0, 2.0, 2.0, 2.0], "2.0 every 1");
        check(&[0.0, 24.0].repeat(5), "12.0 every 2");
        check(&[0.0, 0.0, 50.0, 0.0, 0.0].repeat(3), "10.0 every 5");
        check(&[3.0, 3.0, 3.0, 903.0, -897.0, 3.0, 3.0, 3.0], "3.0 every 1");
        check(&[[0.0; 20].as_slice(), &[5.0; 4]].concat(), "5.0 every 1");
        check(&[[64.0; 4].as_slice(), &[1.0; 8]].concat(), "1.0 every 1");
    }

    #[test]
    fn buffers_and_warm_up() {
        check(&[[16.0; 6].as_slice(), &[0.0; 9]].concat(), "filled 96");
        check(&[[16.0; 6].as_slice(), &[0.01; 9]].concat(), "filled 96");
        check(&[300.0, 40.0, 0.01, 0.01, 0.01, 0.01], "filled 340");
        check(&(0..12).map(|epoch| 50.0 * 0.8f64.powi(epoch)).collect::<Vec<_>>(), "slowing");
    }

    #[test]
    fn a_full_cache_of_uneven_entries_has_stopped() {
        let mut random = generator(1);
        let mut leaks = |epochs: usize, rate: f64| {
            let entries: Vec<f64> = (0..6 * epochs).map(|_| random() / 16.0).collect();
            let level = |epoch: usize| {
                entries[(6 * epoch).saturating_sub(40)..6 * epoch].iter().sum::<f64>() + rate * epoch as f64
            };
            matches!(classify(&(0..=epochs).map(level).collect::<Vec<_>>()), Shape::Growing(_))
        };
        for (epochs, most) in [(14, 20), (24, 4), (50, 2)] {
            assert!((0..200).filter(|_| leaks(epochs, 0.0)).count() <= most, "{epochs} epochs");
        }
        assert!((0..200).filter(|_| leaks(50, 4.0 * MIB)).count() >= 160);
    }

    #[test]
    fn wandering_rarely_outruns_itself_and_a_leak_does() {
        let mut random = generator(3);
        let mut leaks = |epochs: usize, rate: f64| {
            let mut level = 0.0;
            let levels = (0..=epochs).map(|_| {
                level += random() - random() + rate;
                level
            });
            let levels: Vec<f64> = levels.collect();
            matches!(classify(&levels), Shape::Growing(_)) && outruns_wandering(&levels)
        };
        for epochs in [8, 14, 50] {
            let alarms = (0..1000).filter(|_| leaks(epochs, 0.0)).count();
            assert!(alarms <= 20, "{alarms} false alarms in 1000 walks of {epochs}");
        }
        assert!((0..1000).filter(|_| leaks(14, 40.0 * MIB)).count() >= 900);
    }

    #[test]
    fn a_container_that_doubles_has_its_mean_rate() {
        let doubles = |epoch: u32| if epoch.is_power_of_two() { f64::from(epoch) } else { 0.0 };
        check(&(1..=60).map(doubles).collect::<Vec<_>>(), "1.1 every 4");
    }

    /// Evenly spread up to 64 MiB.
    fn generator(mut state: u64) -> impl FnMut() -> f64 {
        move || {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
            (state >> 40) as f64 * 4.0
        }
    }

    #[test]
    fn too_little_to_tell() {
        check(&[8.0; 3], "unsettled");
        check(&[0.0, 0.0, 0.0, 0.0, 0.0, 30.0], "unsettled");
        check(&[0.0, 0.0, 30.0, 0.0, 0.0, 30.0, 0.0, 0.0], "unsettled");
        check(&[8.0, 8.0, 8.0, 8.0, 8.0, 0.0, 0.0], "unsettled");
    }

    #[test]
    fn saw_teeth_are_flat_wherever_they_are_cut() {
        for period in 2..8 {
            for length in period + 1..4 * period {
                let changes: Vec<f64> = (1..=length)
                    .map(|epoch| if epoch % period == 0 { 9.0 - 9.0 * period as f64 } else { 9.0 })
                    .collect();
                check(&changes, "flat");
            }
        }
    }

    #[test]
    fn noise_is_rarely_a_leak() {
        let mut random = generator(1);
        for length in [5, 6, 7, 9, 17, 40] {
            let alarms = (0..4000)
                .filter(|_| {
                    matches!(classify(&(0..length).map(|_| random()).collect::<Vec<_>>()), Shape::Growing(_))
                })
                .count();
            assert!(alarms < 40, "{alarms} false alarms in 4000 series of {length}");
        }
    }

    #[test]
    fn noise_after_warm_up_is_rarely_a_leak() {
        let mut random = generator(2);
        for length in [6, 7, 9] {
            let mut series =
                || (0..=length).map(|index| if index == 0 { -1e9 } else { random() }).collect::<Vec<_>>();
            let alarms = (0..4000).filter(|_| matches!(classify(&series()), Shape::Growing(_))).count();
            assert!(alarms < 40, "{alarms} false alarms in 4000 series of {length}");
        }
    }

    proptest! {
        #[test]
        fn one_outlier_is_no_leak(length in 5..60usize, at in 0..60usize, size in -1e12..1e12f64) {
            let mut levels = vec![0.0; length];
            levels[at % length] = size;
            prop_assert!(!matches!(classify(&levels), Shape::Growing(_)));
        }
    }
}
