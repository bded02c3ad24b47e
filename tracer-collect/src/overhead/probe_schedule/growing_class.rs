//! Follows the growth of one size class in one process, and decides when it is due for a probe window.

use tracer_model::{ClassCount, SizeClass};

use super::rss_rise::{RISING_NS, RssRise};

/// A class gets windows once its floor has risen by this much, plus twice its largest fall.
const MIN_GAIN: i64 = 256 << 10;
/// A planned window opens at most this late.
const SLOT_NS: u64 = 100_000_000;
/// A class whose site is known gets no window for this long, and four times as long after each confirmation.
const FIRST_BACKOFF_NS: u64 = 5_000_000_000;
const MAX_BACKOFFS: u32 = 5;

#[derive(Default)]
pub(super) struct GrowingClass {
    lowest: ClassCount,
    last: ClassCount,
    /// The last three levels, newest first.
    recent: [i64; 3],
    peak: i64,
    largest_fall: i64,
    pub(super) seen_ns: u64,
    /// When a census last saw a new high.
    pub(super) rose_ns: Option<u64>,
    /// The time from the previous census to the one at `rose_ns`.
    gap_ns: u64,
    /// The times of the two censuses between which the latest run of new highs began.
    began: Option<(u64, u64)>,
    /// The time from the start of the previous run to the start of the latest.
    pub(super) period_ns: Option<u64>,
    /// Whether the previous run was already over when a census first saw it.
    is_bursty: bool,
    /// How long the last window lasted.
    pub(super) window_ns: u64,
    pub(super) tries: u32,
    /// Whether the process grew during a window on aligned blocks that saw nothing. Other blocks can reuse
    /// aligned addresses, and so look aligned in a census.
    pub(super) has_missed: bool,
    backoffs: u32,
    resume_ns: u64,
}

impl GrowingClass {
    pub(super) fn new(count: ClassCount, seen_ns: u64) -> Self {
        let peak = count.bytes;
        Self { lowest: count, last: count, recent: [peak; 3], peak, seen_ns, ..Self::default() }
    }

    pub(super) fn feed(&mut self, count: ClassCount, now_ns: u64) {
        let level = count.bytes;
        if level > self.peak + self.gain() / 1024 {
            if self.rose_ns != Some(self.seen_ns) {
                self.period_ns = self.began.map(|(_, before)| now_ns - before);
                self.is_bursty = self.began.is_some_and(|(_, before)| self.rose_ns == Some(before));
                self.began = Some((self.seen_ns, now_ns));
            }
            (self.peak, self.rose_ns, self.gap_ns) = (level, Some(now_ns), now_ns - self.seen_ns);
        }
        // Old extremes fade, or one spike during warm-up would hide a small leak for good.
        self.peak -= (self.peak - level).max(0) / 256;
        self.largest_fall = (self.largest_fall - self.largest_fall / 64).max(self.last.bytes - level);
        self.lowest = if level < self.lowest.bytes { count } else { self.lowest };
        (self.recent, self.last, self.seen_ns) = ([level, self.recent[0], self.recent[1]], count, now_ns);
    }

    /// Returns how far the lowest of the last three levels is above the lowest level ever.
    pub(super) fn gain(&self) -> i64 {
        self.recent.into_iter().min().unwrap_or(0).max(self.lowest.bytes) - self.lowest.bytes
    }

    pub(super) fn has_grown(&self) -> bool {
        self.gain() >= MIN_GAIN + 2 * self.largest_fall
    }

    pub(super) fn is_candidate(&self, now_ns: u64) -> bool {
        self.has_grown() && now_ns >= self.resume_ns
    }

    pub(super) fn back_off(&mut self, now_ns: u64) {
        (self.resume_ns, self.backoffs) =
            (now_ns + (FIRST_BACKOFF_NS << (2 * self.backoffs)), MAX_BACKOFFS.min(self.backoffs + 1));
    }

    pub(super) fn is_due(&self, rss: Option<&RssRise>, now_ns: u64) -> bool {
        let Some(rose) = self.rose_ns else { return false };
        // A rise in RSS may be due to another class, so two tries in four ignore it.
        let rss = rss.filter(|_| self.tries % 4 < 2);
        if let Some(rss) = rss.filter(|rss| self.began.is_some_and(|(from, _)| rss.rose_since(from))) {
            return rss.is_rising(now_ns);
        }
        if self.tries == 0 || self.tries.is_multiple_of(2) && !self.is_bursty && self.period_ns.is_some() {
            return now_ns < rose + RISING_NS;
        }
        // Each try aims at another point between the two censuses. The first aims at the later census, since
        // most bursts come just before the census at an epoch's end.
        let slot = |(from, to): (u64, u64), period: u64| {
            let middle = to - (to - from) * [0, 2, 4, 1, 3][(self.tries as usize - 1) % 5] / 5;
            (middle + period).saturating_sub(self.window_ns.min(period / 2)).max(to)
        };
        let expected = self.began.zip(self.period_ns).map(|(began, period)| slot(began, period));
        // A run that has no period, or has outlasted it, may have a burst between every two censuses.
        let since = expected.filter(|&expected| rose < expected + SLOT_NS);
        let since = since.unwrap_or_else(|| slot((rose - self.gap_ns, rose), self.gap_ns));
        (since..since + SLOT_NS).contains(&now_ns)
    }

    pub(super) fn probe_set(&self, class: SizeClass) -> ProbeSet {
        let gain = self.last.bytes - self.lowest.bytes;
        match class.log2() {
            Some(_) if self.has_missed || self.tries >= 3 && self.tries % 2 == 1 => ProbeSet::All,
            Some(_) if self.last.mapped - self.lowest.mapped > gain / 4 * 3 => ProbeSet::Mappings,
            Some(_) if self.last.unaligned - self.lowest.unaligned < gain / 4 => ProbeSet::Aligned,
            _ => ProbeSet::All,
        }
    }
}

/// What a window probes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProbeSet {
    /// Nothing is probed: the blocks are mappings of their own, which the tracepoints see.
    Mappings,
    /// The functions that make and free aligned blocks, which are a tenth of PyTorch's calls.
    Aligned,
    /// The malloc family and `free`.
    All,
}
