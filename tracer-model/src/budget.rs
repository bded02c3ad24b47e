//! Defines the limit on the time that tracing may add to a job.

/// Tracing may add the burst, plus a share of the job's running time.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct BudgetLimit {
    pub burst_seconds: f64,
    pub share: f64,
}

impl BudgetLimit {
    /// The values of `share` that the user may ask for.
    pub const SHARES: std::ops::RangeInclusive<f64> = 0.001..=10.0;
}

impl Default for BudgetLimit {
    fn default() -> Self {
        Self { burst_seconds: 0.7, share: 0.02 }
    }
}
