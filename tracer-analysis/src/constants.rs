//! Holds every number that verdicts depend on. `cargo xtask calibrate` measures the resulting error rates.

/// Growth must show in this many epochs, or come in this many steps. Fewer can be warm-up, or an array that
/// doubles a few times.
pub const MIN_EPOCHS: usize = 4;

/// A healthy heap can gain holes for nearly this many epochs in a row, while it makes room for temporary blocks.
pub(crate) const SETTLING_EPOCHS: usize = 2 * MIN_EPOCHS;

/// Growth matters once it totals this many bytes, in a job of any size. Interpreters and frameworks gain a
/// few MiB in small tables for a long time.
pub const MIN_GROWTH: f64 = 4.0 * 1024.0 * 1024.0;

/// Growth is firm when noise alone would make it in this share of jobs. It is a tenth of the 1% of false
/// leaks that is tolerated, because a job has several kinds of series, and real noise has heavy tails.
pub(crate) const P_SIGNIFICANT: f64 = 0.001;

/// Growth is likely, and the job inconclusive, when noise alone would make it in this share of jobs. Its 95%
/// interval is then above zero.
pub(crate) const P_LIKELY: f64 = 0.025;

/// The chance at each end for which the interval of firm growth is worked out. The model chooses its window
/// and its noise from the same data, so this must be below 2.5% for the interval to hold the truth in 95% of
/// jobs.
pub(crate) const P_INTERVAL: f64 = 0.01;

/// A model of a series is preferred to a simpler one when its log-likelihood is higher by this much, which is
/// the usual 5% level of a likelihood-ratio test.
pub(crate) const MIN_LOG_RATIO: f64 = 2.0;

/// How many mixtures of a random walk and independent noise are tried. More change no error rate, and take
/// time.
pub(crate) const NOISE_MODELS: i32 = 6;

/// A figure that is this many times another is of a different kind: an outlier beside it, or negligible.
pub(crate) const LARGE_RATIO: f64 = 10.0;

/// A figure that is this many times another clearly exceeds it. An array that doubles waits this many times
/// as long for each step, so growth has not stopped until it has rested for longer than that.
pub(crate) const CLEAR_RATIO: f64 = 2.0;

/// Memory that comes and goes within an epoch is a `peak` only from this share of the job, since every step
/// needs some room.
pub(crate) const PEAK_SHARE: f64 = 0.25;

/// A peak must also reach this many bytes, so that the batches of a very small job do not count.
pub(crate) const MIN_PEAK: f64 = 16.0 * 1024.0 * 1024.0;

/// A worker must copy this much within an epoch, because every forked interpreter copies tens of MiB anyway.
pub(crate) const MIN_COPIED: f64 = 64.0 * 1024.0 * 1024.0;

/// A job that waits for memory for this share of its time is thrashing.
pub(crate) const THRASHING: f64 = 0.05;

/// A job may take this many seconds to save its work, print its error and exit. A clock that has been silent
/// for less has not failed, and a job that ends so soon after a failed allocation has died of it.
pub(crate) const SHUTDOWN_SECONDS: f64 = 30.0;

/// Ticks that stand in for epochs are at least this far apart, unless a kill or a growing variable is further evidence.
pub(crate) const MIN_INTERVAL_SECONDS: f64 = 1.0;

/// Ticks are never quite regular, so two stretches of time count as equal if one is this share of the other.
pub(crate) const EVEN_SHARE: f64 = 0.8;

/// How many series, and how many levels over all of them, are judged one stack at a time. This bounds a
/// report's time to some tenths of a second. The stacks that move least are then judged only in their sum.
pub(crate) const MAX_SERIES: usize = 2000;
pub(crate) const MAX_LEVELS: usize = 500_000;

/// Returns whether `part` is at least half of `whole`.
pub(crate) fn is_most(part: f64, whole: f64) -> bool {
    CLEAR_RATIO * part >= whole
}
