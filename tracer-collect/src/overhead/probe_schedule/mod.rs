//! Chooses when a probe window opens, in which process, and for which sizes.
//!
//! A size class needs a window if it keeps reaching new highs and its site is unknown. The first window opens
//! as soon as the class rises. If that finds nothing, every other window is timed for the next expected rise,
//! or every window if the rises are over before a census shows them. If the class last rose together with the
//! process's RSS, the next rise in RSS is the better signal.

mod growing_class;
mod rss_rise;

use std::collections::BTreeMap;
use std::ops::Range;

use tracer_model::{Census, ClassCount, Pid, SizeClass};

use growing_class::GrowingClass;
pub use growing_class::ProbeSet;
use rss_rise::{RISING_NS, RssRise};

/// The balance that a first window needs, in seconds. It doubles after each window that finds nothing.
const FIRST_MIN_BALANCE: f64 = 0.04;
const MAX_DOUBLINGS: u32 = 7;
/// The longest that a first window stays open.
const FIRST_LENGTH_NS: u64 = 5_000_000_000;
/// If the process grows by this many blocks during a window, the window should have seen some.
const MISSED_BLOCKS: u64 = 8;
/// The mask for all sizes from 4 KiB up.
const LARGE_SIZES: u64 = !0 << 12;

/// A window that is due.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct WindowPlan {
    pub pid: Pid,
    /// The class whose site is wanted, or [`SizeClass::NONE`] for memory that piles up within an epoch.
    pub class: SizeClass,
    /// Bit `n` is set if blocks from `2^n` to `2^(n+1)` bytes need stacks.
    pub sizes: u64,
    pub probe_set: ProbeSet,
    /// The seconds of unspent budget that the window needs.
    pub min_balance: f64,
    /// The longest that the window may stay open.
    pub length_ns: u64,
    /// The process's highest RSS when the window opens.
    peak_rss: u64,
}

/// What a window has shown of a class.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WindowResult {
    /// The window saw no block being kept.
    Nothing,
    /// The window saw too few kept blocks to be sure of the site.
    TooFew,
    /// The window found the site.
    Enough,
}

/// Returns [`WindowPlan::sizes`] for a class. A chunk is a little larger than its block, so the next lower
/// bit may be needed too.
fn size_mask(class: SizeClass) -> u64 {
    let below = SizeClass(class.0.saturating_sub(1)).log2().unwrap_or(0);
    class.log2().map_or(!0, |octave| 1 << octave | 1 << below)
}

/// Follows the growth of each process's heap, and plans windows from it.
#[derive(Default)]
pub struct ProbeSchedule {
    classes: BTreeMap<(Pid, SizeClass), GrowingClass>,
    rss_rises: BTreeMap<Pid, RssRise>,
    /// The process in which memory is expected to pile up, and when.
    pile: Option<(Pid, u64)>,
    pile_tries: u32,
}

impl ProbeSchedule {
    pub fn feed_census(&mut self, census: &Census, now_ns: u64) {
        let Some(histogram) = &census.histogram else { return };
        let all = (census.pid, SizeClass::NONE)..=(census.pid, SizeClass::ANY);
        let before = self.classes.range(all.clone()).map(|(_, growth)| growth.seen_ns).next();
        for (&class, &count) in histogram {
            // A class that earlier censuses lacked was empty then.
            let (first, seen_ns) = before.map_or((count, now_ns), |then| (ClassCount::default(), then));
            self.classes.entry((census.pid, class)).or_insert_with(|| GrowingClass::new(first, seen_ns));
        }
        for ((_, class), growth) in self.classes.range_mut(all) {
            growth.feed(histogram.get(class).copied().unwrap_or_default(), now_ns);
        }
    }

    pub fn feed_rss(&mut self, pid: Pid, resident: u64, now_ns: u64) {
        self.rss_rises.entry(pid).or_default().feed(resident, now_ns);
    }

    /// Plans a window at `when_ns`, since the last epoch piled up memory whose site is not known.
    pub fn expect_pile(&mut self, pid: Pid, when_ns: u64) {
        self.pile = Some((pid, when_ns));
    }

    /// Forgets a process that has ended or replaced its program.
    pub fn forget(&mut self, pid: Pid) {
        self.classes.retain(|&(other, _), _| other != pid);
        self.rss_rises.remove(&pid);
        self.pile.take_if(|pile| pile.0 == pid);
    }

    /// Returns the window to open now, if one is due and `balance` seconds can pay for it. No window
    /// waits for more than `most` seconds.
    pub fn next_window(&self, balance: f64, most: f64, now_ns: u64) -> Option<WindowPlan> {
        let growing = || self.classes.iter().filter(|(_, growth)| growth.is_candidate(now_ns));
        // The balance is saved for the largest class even between its rises, unless it has stopped growing.
        let is_live = |growth: &GrowingClass| {
            let period_ns = growth.period_ns.unwrap_or(0).max(FIRST_LENGTH_NS);
            growth.rose_ns.is_some_and(|rose| now_ns < rose + 2 * period_ns)
        };
        let priority = |growth: &GrowingClass| growth.gain() >> growth.tries.min(16);
        // Heap holes are usually caused by a leak, so they get no window beside one, even once its site is known.
        let is_leak = |growth: &GrowingClass| growth.has_grown() && is_live(growth);
        let has_leak =
            self.classes.iter().any(|((_, class), growth)| *class != SizeClass::HOLES && is_leak(growth));
        let candidates = || growing().filter(|((_, class), _)| *class != SizeClass::HOLES || !has_leak);
        let live = candidates().filter(|(_, growth)| is_live(growth));
        let best = live.map(|(_, growth)| priority(growth)).max().unwrap_or(0);
        let due = candidates().filter(|((pid, _), growth)| {
            growth.is_due(self.rss_rises.get(pid), now_ns) && priority(growth) >= best / 4
        });
        let (pid, class, sizes, probe_set, tries) = match due.max_by_key(|(_, growth)| priority(growth)) {
            Some((&(pid, class), growth)) => {
                let others = growing().filter(|((other, class), growth)| {
                    *other == pid && class.log2().is_some() && is_live(growth)
                });
                let sizes = others.fold(size_mask(class), |all, (&(_, class), _)| all | size_mask(class));
                (pid, class, sizes, growth.probe_set(class), growth.tries)
            }
            None => {
                let (pid, _) = self.pile.filter(|&(_, when)| (when..when + RISING_NS).contains(&now_ns))?;
                (pid, SizeClass::NONE, LARGE_SIZES, ProbeSet::All, self.pile_tries)
            }
        };
        let factor = 1u32 << tries.min(MAX_DOUBLINGS);
        let min_balance = (FIRST_MIN_BALANCE * f64::from(factor)).min(most);
        let (length_ns, peak_rss) = (FIRST_LENGTH_NS * u64::from(factor.min(16)), self.peak_rss(pid));
        let plan = WindowPlan { pid, class, sizes, probe_set, min_balance, length_ns, peak_rss };
        (balance >= min_balance).then_some(plan)
    }

    fn peak_rss(&self, pid: Pid) -> u64 {
        self.rss_rises.get(&pid).map_or(0, |rss| rss.peak)
    }

    /// Records what a window that was open during `time` has found, and backs off where the site is known.
    pub fn window_closed(
        &mut self,
        plan: &WindowPlan,
        time: Range<u64>,
        result_for: impl Fn(SizeClass) -> WindowResult,
    ) {
        let (now_ns, grown) = (time.end, self.peak_rss(plan.pid).saturating_sub(plan.peak_rss));
        if plan.class == SizeClass::NONE {
            (self.pile, self.pile_tries) = (None, self.pile_tries + 1);
        }
        let all = (plan.pid, SizeClass::NONE)..=(plan.pid, SizeClass::ANY);
        let growing = self.classes.range_mut(all).filter(|(_, growth)| growth.is_candidate(now_ns));
        for (&(_, class), growth) in growing {
            match result_for(class) {
                WindowResult::Enough if class == plan.class || class.log2().is_some() => {
                    growth.tries = growth.tries.min(1);
                    growth.back_off(now_ns);
                }
                WindowResult::Nothing if class == plan.class => {
                    growth.has_missed = plan.probe_set == ProbeSet::Aligned
                        && grown >> class.log2().unwrap_or(0) >= MISSED_BLOCKS;
                    (growth.tries, growth.window_ns) = (growth.tries + 1, time.end - time.start);
                    (growth.tries > MAX_DOUBLINGS).then(|| growth.back_off(now_ns));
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

    /// Takes a class's level in MiB at each tenth of a second, and returns the tenths at which windows open.
    fn windows(level: impl Fn(i64) -> i64, finds: impl Fn(i64) -> bool) -> Vec<i64> {
        let mut schedule = ProbeSchedule::default();
        let opens = |&time: &i64| {
            if time % 3 == 0 {
                let count = ClassCount { bytes: level(time) << 20, ..ClassCount::default() };
                let histogram = Some([(SizeClass::of(1 << 20), count)].into());
                schedule.feed_census(&Census { pid: 1, histogram, ..Census::default() }, time as u64 * TENTH);
            }
            let plan = schedule.next_window(100.0, 100.0, time as u64 * TENTH);
            plan.inspect(|plan| {
                schedule.window_closed(plan, time as u64 * TENTH..(time as u64 + 2) * TENTH, |_| {
                    if finds(time) { WindowResult::Enough } else { WindowResult::Nothing }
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
    fn a_leak_that_starts_late_gets_a_window_as_soon_as_an_early_one() {
        assert_eq!(windows(|time| (time - 1200).max(0), |_| true)[0], 1209);
    }

    #[test]
    fn the_holes_beside_a_known_leak_get_no_window() {
        let (mut schedule, mut classes) = (ProbeSchedule::default(), Vec::new());
        for time in 0..600 {
            let count = ClassCount { bytes: (time as i64) << 20, ..ClassCount::default() };
            let histogram = Some([SizeClass(80), SizeClass::HOLES].map(|class| (class, count)).into());
            schedule.feed_census(&Census { pid: 1, histogram, ..Census::default() }, time * TENTH);
            if let Some(plan) = schedule.next_window(100.0, 100.0, time * TENTH) {
                schedule.window_closed(&plan, time * TENTH..time * TENTH, |_| WindowResult::Enough);
                classes.push(plan.class);
            }
        }
        assert_eq!(classes, [SizeClass(80); 3]);
    }

    #[test]
    fn churn_and_a_full_buffer_get_no_window() {
        assert_eq!(windows(|time| (time + 5).pow(3) * 7919 % 53, |_| false).len(), 0);
        assert!(windows(|time| time.min(60), |_| false).iter().all(|&time| time < 65));
    }

    #[test]
    fn a_short_phase_between_sparse_censuses_is_caught_by_its_rise_in_rss() {
        let phases = [281..301, 595..615, 872..892, 1190..1210];
        let level = |time: u64| {
            phases.iter().map(|phase| time.clamp(phase.start, phase.end) - phase.start).sum::<u64>()
        };
        let (mut schedule, mut open, mut opened) = (ProbeSchedule::default(), None, Vec::new());
        for time in 0..1250 {
            schedule.feed_rss(1, (100 + level(time)) << 20, time * TENTH);
            if time % 25 == 0 {
                let count = ClassCount { bytes: (level(time) << 20) as i64, ..ClassCount::default() };
                schedule.feed_census(
                    &Census { pid: 1, histogram: Some([(SizeClass(69), count)].into()), ..Census::default() },
                    time * TENTH,
                );
            }
            if let Some(plan) = open.take() {
                schedule.window_closed(&plan, (time - 1) * TENTH..time * TENTH, |_| WindowResult::Nothing);
            }
            open = schedule.next_window(100.0, 100.0, time * TENTH).filter(|_| opened.len() < 2);
            opened.extend(open.map(|plan| (time, plan.probe_set)));
        }
        assert_eq!(opened, [(597, ProbeSet::Aligned), (598, ProbeSet::All)]);
    }

    #[test]
    fn a_burst_that_is_over_when_it_shows_is_awaited_one_period_later() {
        let opened = windows(|time| (time + 1) / 300 * 64, |time| time % 300 == 298);
        assert_eq!(opened, [600, 898, 1198, 1498]);
    }
}
