//! Sets how sparsely each class of sizes is sampled, so that sampling keeps to its share of the time.
//!
//! One rate for all would lose a small leak beneath heavy churn. Here each class has a part of the
//! time that grows with its size, so that one with few calls is sampled in full.

use std::ops::RangeInclusive;

use tracer_common::sampling::{self, CLASSES, DEFAULT_SHIFT, FAULT_RARITY};

/// What a block costs the job, its release included, by whether its stacks are copied.
const KNOWN_SECONDS: f64 = 1.2e-6;
const COPIED_SECONDS: f64 = 4e-6;
/// The same for one that is not sampled.
const PASSED_SECONDS: f64 = 6e-9;
/// The past counts for half after this long.
const HALF_LIFE_SECONDS: f64 = 1.0;
/// No class is sampled more sparsely.
pub const MAX_RARITY: u8 = 24;
/// Stacks per second, of faults or of mappings, that are too many. A quarter of it is too few.
const STACKS_PER_SECOND: f64 = 400.0;
const FAULT_RARITIES: RangeInclusive<u32> = FAULT_RARITY..=14;
/// At the first, every mapping has a stack.
const MAPPING_SHIFTS: RangeInclusive<u32> = 12..=36;

/// A setting each step of which halves some stacks.
pub struct Dial {
    /// Where it stands.
    pub value: u32,
    range: RangeInclusive<u32>,
    stacks: f64,
    most_per_second: f64,
}

impl Dial {
    fn new(range: RangeInclusive<u32>) -> Self {
        Self { value: *range.start(), range, stacks: 0.0, most_per_second: STACKS_PER_SECOND }
    }

    /// A stack was copied.
    pub fn count(&mut self) {
        self.stacks += 1.0;
    }

    fn turn(&mut self, kept: f64, seconds: f64) {
        self.stacks *= kept;
        let load = self.stacks / seconds / self.most_per_second;
        if load > 1.0 && self.value < *self.range.end() {
            (self.value, self.stacks) = (self.value + 1, self.stacks / 2.0);
        } else if load < 0.25 && self.value > *self.range.start() {
            (self.value, self.stacks) = (self.value - 1, self.stacks * 2.0);
        }
    }
}

/// What has been sampled lately.
pub struct Steering {
    /// By class: what tracking every block would have cost.
    demand: Vec<f64>,
    /// The time over which that was gathered.
    seconds: f64,
    /// See [`sampling::fault_chosen`].
    pub faults: Dial,
    /// The shift of [`sampling::rarity`] for mappings.
    pub mappings: Dial,
    /// About what the sampler has cost the job, in seconds.
    pub spent: f64,
    /// The most bytes that one block has stood for since this was last taken, where others were passed over.
    pub max_sample_bytes: u64,
}

impl Default for Steering {
    fn default() -> Self {
        let (faults, mappings) = (Dial::new(FAULT_RARITIES), Dial::new(MAPPING_SHIFTS));
        Self { demand: vec![0.0; CLASSES], seconds: 0.0, faults, mappings, spent: 0.0, max_sample_bytes: 0 }
    }
}

impl Steering {
    /// A block was sampled.
    pub fn block(&mut self, size: u64, rarity: u32, was_copied: bool) {
        let cost = if was_copied { COPIED_SECONDS } else { KNOWN_SECONDS };
        let blocks = 2f64.powi(rarity.min(MAX_RARITY.into()) as i32);
        self.demand[sampling::class(size)] += cost * blocks;
        self.spent += cost + PASSED_SECONDS * blocks;
        if rarity > 0 {
            self.max_sample_bytes = self.max_sample_bytes.max((size as f64 * blocks) as u64);
        }
    }

    /// The budget is down to its share of the job's running time, which is `activity` of the elapsed.
    /// Faults must then leave most of it to windows.
    pub fn ration(&mut self, activity: f64) {
        self.faults.most_per_second = STACKS_PER_SECOND / 4.0 * activity.clamp(0.2, 1.0);
    }

    /// The job has run for `seconds` more.
    pub fn advance(&mut self, seconds: f64) {
        let kept = 0.5f64.powf(seconds / HALF_LIFE_SECONDS);
        self.demand.iter_mut().for_each(|demand| *demand *= kept);
        self.seconds = (self.seconds + seconds) * kept;
        self.faults.turn(kept, self.seconds);
        self.mappings.turn(kept, self.seconds);
    }

    /// The rarity of each class at which sampling takes at most `share` of the time.
    pub fn rarities(&self, share: f64) -> Vec<u8> {
        let rarity = |class: usize, level: f64| {
            let size = sampling::class_size(class);
            let needed = (self.demand[class] / (level * (size as f64).sqrt())).log2().ceil() as u8;
            needed.max(sampling::rarity(size, DEFAULT_SHIFT) as u8).min(MAX_RARITY)
        };
        let busy: Vec<usize> = (0..CLASSES).filter(|&class| self.demand[class] > 1e-9).collect();
        let cost = |level| {
            busy.iter().map(|&class| self.demand[class] / f64::from(1 << rarity(class, level))).sum::<f64>()
        };
        let levels: Vec<f64> = (0..128).map(|step| 2f64.powf(-0.5 * f64::from(step))).collect();
        // A job's first bursts are no rate yet.
        let allowed = share * self.seconds.max(HALF_LIFE_SECONDS);
        let level = levels[levels.partition_point(|&level| cost(level) > allowed).min(127)];
        (0..CLASSES).map(|class| rarity(class, level)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn churn_is_thinned_to_the_share_and_a_rare_size_is_not() {
        let (mut steering, rates) = (Steering::default(), [(48, 1_000_000), (8192, 100_000), (16_384, 50)]);
        for _ in 0..50 {
            for (size, count) in rates {
                (0..count / 10).for_each(|_| steering.block(size, 0, false));
            }
            steering.advance(0.1);
        }
        let rarities = steering.rarities(0.004);
        let cost =
            |(size, count): (u64, i32)| f64::from(count >> rarities[sampling::class(size)]) * KNOWN_SECONDS;
        assert!((0.002..=0.004).contains(&rates.map(cost).iter().sum::<f64>()));
        assert_eq!([16_384, 1 << 30, 64].map(|size| rarities[sampling::class(size)]), [0, 0, 6]);
    }

    #[test]
    fn only_a_thinned_block_stands_for_others() {
        let mut steering = Steering::default();
        [(1 << 30, 0), (4096, 3), (48, 6)]
            .into_iter()
            .for_each(|(size, rarity)| steering.block(size, rarity, false));
        assert_eq!(steering.max_sample_bytes, 8 * 4096);
    }

    #[test]
    fn bursts_that_fit_the_share_are_not_thinned_at_the_start() {
        let mut steering = Steering::default();
        for seconds in [0.01].into_iter().chain([0.1; 50]) {
            (0..64).for_each(|_| steering.block(1 << 16, 0, true));
            steering.advance(seconds);
            assert_eq!(steering.rarities(0.0035)[sampling::class(1 << 16)], 0);
        }
    }

    #[test]
    fn faults_are_thinned_while_they_are_many() {
        let mut steering = Steering::default();
        for (faults, expected) in [(80_000, 8), (0, FAULT_RARITY)] {
            for _ in 0..100 {
                (0..(faults / 10) >> steering.faults.value).for_each(|_| steering.faults.count());
                steering.advance(0.1);
            }
            assert_eq!(steering.faults.value, expected);
        }
    }
}
