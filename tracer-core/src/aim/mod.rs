//! Chooses when a window of heap probes opens, in which process, and for which sizes.
//!
//! A class of sizes that sets records and has no known site is chased. A window opens as soon as it
//! rises. If that finds nothing, later ones are laid around the time at which the next rise should
//! begin: every other one, or all where a rise is over before it shows. Where it rose with a surge of the
//! process's resident memory, the next surge is the better sign.

mod chase;
mod surge;

use std::collections::BTreeMap;
use std::ops::Range;

use tracer_model::{Census, Pid, SizeClass, Tally};

use chase::Chase;
use surge::Surge;

/// A rise is still under way for this long after a census has seen it.
const FRESH_NS: u64 = 150_000_000;
/// The credit that a first window needs, in seconds. It doubles after each that finds nothing.
const FIRST_STAKE: f64 = 0.04;
const MAX_DOUBLINGS: u32 = 7;
/// The longest that a first window stays open.
const FIRST_LENGTH_NS: u64 = 5_000_000_000;
/// A window that the process outgrows by this many blocks should have seen some.
const SLIPPED_BLOCKS: u64 = 8;
/// All sizes from 4 KiB up.
const LARGE_SIZES: u64 = !0 << 12;

/// What a window probes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    /// No function: the blocks are mappings of their own, which tracepoints see.
    Mappings,
    /// The functions that make and free aligned blocks, which are a tenth of PyTorch's calls.
    Aligned,
    /// The malloc family and `free`.
    All,
}

/// A window that is due.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Target {
    /// Where.
    pub pid: Pid,
    /// The class whose site is sought; [`SizeClass::NONE`] for what piles up within an epoch.
    pub class: SizeClass,
    /// A bit for each octave of sizes that needs stacks.
    pub sizes: u64,
    /// What to probe.
    pub reach: Reach,
    /// The seconds of credit that it needs.
    pub stake: f64,
    /// The longest that it may stay open.
    pub length_ns: u64,
    /// The process's record of resident bytes as it opens.
    record: u64,
}

/// What a window has shown of a class.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Catch {
    /// No block that was kept.
    Nothing,
    /// Too few to be sure.
    Some,
    /// Its site.
    Enough,
}

/// A chunk is a little larger than its block, so the octave below may be needed too.
fn sizes(class: SizeClass) -> u64 {
    let below = SizeClass(class.0.saturating_sub(1)).octave().unwrap_or(0);
    class.octave().map_or(!0, |octave| 1 << octave | 1 << below)
}

/// What is being chased.
#[derive(Default)]
pub struct Aim {
    /// At most one for each class of each process.
    chases: BTreeMap<(Pid, SizeClass), Chase>,
    surges: BTreeMap<Pid, Surge>,
    /// Where and from when a pile is expected.
    pile: Option<(Pid, u64)>,
    pile_tries: u32,
}

impl Aim {
    /// Takes in a count of a heap.
    pub fn feed(&mut self, census: &Census, now_ns: u64) {
        let Some(tallies) = &census.tallies else { return };
        let all = (census.pid, SizeClass::NONE)..=(census.pid, SizeClass::ANY);
        let before = self.chases.range(all.clone()).map(|(_, chase)| chase.seen_ns).next();
        for (&class, &tally) in tallies {
            let first =
                || before.map_or(Chase::new(tally, now_ns), |then| Chase::new(Tally::default(), then));
            self.chases.entry((census.pid, class)).or_insert_with(first);
        }
        for ((_, class), chase) in self.chases.range_mut(all) {
            chase.feed(tallies.get(class).copied().unwrap_or_default(), now_ns);
        }
    }

    /// Takes in a process's resident bytes.
    pub fn sense(&mut self, pid: Pid, resident: u64, now_ns: u64) {
        self.surges.entry(pid).or_default().feed(resident, now_ns);
    }

    /// An epoch has piled up memory whose site is not known. The next should be doing so at `when_ns`.
    pub fn expect_pile(&mut self, pid: Pid, when_ns: u64) {
        self.pile = Some((pid, when_ns));
    }

    /// A process has ended or replaced its program.
    pub fn forget(&mut self, pid: Pid) {
        self.chases.retain(|&(other, _), _| other != pid);
        self.surges.remove(&pid);
        self.pile.take_if(|pile| pile.0 == pid);
    }

    /// The window to open now, if there is one that `credit` seconds allow.
    pub fn target(&self, credit: f64, now_ns: u64) -> Option<Target> {
        let suspects = || self.chases.iter().filter(|(_, chase)| chase.is_suspect(now_ns));
        // Credit is saved for the largest, even while that is not rising, unless it has stopped.
        let is_live = |chase: &Chase| {
            chase
                .rose_ns
                .is_some_and(|rose| now_ns < rose + 2 * chase.period_ns.unwrap_or(0).max(FIRST_LENGTH_NS))
        };
        let worth = |chase: &Chase| chase.gain() >> chase.tries.min(16);
        // Holes are most often a leak's, and go with it.
        let has_leak = suspects().any(|((_, class), chase)| *class != SizeClass::HOLES && is_live(chase));
        let candidates = || suspects().filter(|((_, class), _)| *class != SizeClass::HOLES || !has_leak);
        let best = candidates()
            .filter(|(_, chase)| is_live(chase))
            .map(|(_, chase)| worth(chase))
            .max()
            .unwrap_or(0);
        let due = candidates().filter(|((pid, _), chase)| {
            chase.is_due(self.surges.get(pid), now_ns) && worth(chase) >= best / 4
        });
        let (pid, class, sizes, reach, tries) = match due.max_by_key(|(_, chase)| worth(chase)) {
            Some((&(pid, class), chase)) => {
                let others = suspects().filter(|((other, class), chase)| {
                    *other == pid && class.octave().is_some() && is_live(chase)
                });
                let sizes = others.fold(sizes(class), |all, (&(_, class), _)| all | sizes(class));
                (pid, class, sizes, chase.reach(class), chase.tries)
            }
            None => {
                let (pid, _) = self.pile.filter(|&(_, when)| (when..when + FRESH_NS).contains(&now_ns))?;
                (pid, SizeClass::NONE, LARGE_SIZES, Reach::All, self.pile_tries)
            }
        };
        let factor = 1u32 << tries.min(MAX_DOUBLINGS);
        let (stake, length_ns) =
            (FIRST_STAKE * f64::from(factor), FIRST_LENGTH_NS * u64::from(factor.min(16)));
        (credit >= stake).then_some(Target {
            pid,
            class,
            sizes,
            reach,
            stake,
            length_ns,
            record: self.record(pid),
        })
    }

    fn record(&self, pid: Pid) -> u64 {
        self.surges.get(&pid).map_or(0, |surge| surge.record)
    }

    /// A window that was open during `time` has closed.
    pub fn closed(&mut self, target: &Target, time: Range<u64>, caught: impl Fn(SizeClass) -> Catch) {
        let (now_ns, grown) = (time.end, self.record(target.pid).saturating_sub(target.record));
        if target.class == SizeClass::NONE {
            (self.pile, self.pile_tries) = (None, self.pile_tries + 1);
        }
        let all = (target.pid, SizeClass::NONE)..=(target.pid, SizeClass::ANY);
        for (&(_, class), chase) in self.chases.range_mut(all).filter(|(_, chase)| chase.is_suspect(now_ns)) {
            match caught(class) {
                Catch::Enough if class == target.class || class.octave().is_some() => {
                    chase.tries = chase.tries.min(1);
                    chase.rest(now_ns);
                }
                Catch::Nothing if class == target.class => {
                    chase.has_slipped = target.reach == Reach::Aligned
                        && grown >> class.octave().unwrap_or(0) >= SLIPPED_BLOCKS;
                    (chase.tries, chase.window_ns) = (chase.tries + 1, time.end - time.start);
                    (chase.tries > MAX_DOUBLINGS).then(|| chase.rest(now_ns));
                }
                _ => {}
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TENTH: u64 = 100_000_000;

    /// Takes a class's level in MiB at each tenth of a second, and gives the tenths at which windows open.
    fn windows(level: impl Fn(i64) -> i64, finds: impl Fn(i64) -> bool) -> Vec<i64> {
        let mut aim = Aim::default();
        let opens = |&time: &i64| {
            if time % 3 == 0 {
                let tally = Tally { bytes: level(time) << 20, ..Tally::default() };
                let tallies = Some([(SizeClass::of(1 << 20), tally)].into());
                aim.feed(&Census { pid: 1, program: 0, tallies }, time as u64 * TENTH);
            }
            let target = aim.target(100.0, time as u64 * TENTH);
            target
                .inspect(|target| {
                    aim.closed(target, time as u64 * TENTH..(time as u64 + 2) * TENTH, |_| {
                        if finds(time) { Catch::Enough } else { Catch::Nothing }
                    })
                })
                .is_some()
        };
        (0..1500).filter(opens).collect()
    }

    #[test]
    fn a_known_leak_is_looked_at_ever_less_often() {
        assert_eq!(windows(|time| time, |_| true), [9, 61, 264, 1066]);
    }

    #[test]
    fn a_steady_leak_that_paused_once_is_tried_again() {
        let opened = windows(|time| if (12..18).contains(&time) { 11 } else { time }, |time| time > 100);
        assert!(opened.iter().any(|time| (101..400).contains(time)), "{opened:?}");
    }

    #[test]
    fn churn_and_a_full_buffer_get_no_window() {
        assert_eq!(windows(|time| (time + 5).pow(3) * 7919 % 53, |_| false).len(), 0);
        assert!(windows(|time| time.min(60), |_| false).iter().all(|&time| time < 65));
    }

    #[test]
    fn a_short_phase_between_sparse_counts_is_met_by_its_surge() {
        let phases = [281..301, 595..615, 872..892, 1190..1210];
        let level = |time: u64| {
            phases.iter().map(|phase| time.clamp(phase.start, phase.end) - phase.start).sum::<u64>()
        };
        let (mut aim, mut open, mut opened) = (Aim::default(), None, Vec::new());
        for time in 0..1250 {
            aim.sense(1, (100 + level(time)) << 20, time * TENTH);
            if time % 25 == 0 {
                let tally = Tally { bytes: (level(time) << 20) as i64, ..Tally::default() };
                aim.feed(
                    &Census { pid: 1, program: 0, tallies: Some([(SizeClass(69), tally)].into()) },
                    time * TENTH,
                );
            }
            if let Some(target) = open.take() {
                aim.closed(&target, (time - 1) * TENTH..time * TENTH, |_| Catch::Nothing);
            }
            open = aim.target(100.0, time * TENTH).filter(|_| opened.len() < 2);
            opened.extend(open.map(|target| (time, target.reach)));
        }
        assert_eq!(opened, [(597, Reach::Aligned), (598, Reach::All)]);
    }

    #[test]
    fn a_lump_that_is_over_when_it_shows_is_awaited_one_period_later() {
        let opened = windows(|time| (time + 1) / 300 * 64, |time| time % 300 == 298);
        assert_eq!(opened, [600, 898, 1198, 1498]);
    }
}
