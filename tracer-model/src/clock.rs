//! Defines the clocks that divide a trace into epochs.

use serde::Serialize;

/// The source of the marks that start epochs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Clock {
    /// Fixed intervals.
    #[default]
    Interval,
    /// Lines on stdout or stderr.
    Output,
    /// Lines that wait in the job's output buffer.
    Buffer,
    /// Lines of a file.
    Log,
    /// Calls of a function.
    Call,
    /// `leakline mark`.
    Manual,
    /// Each time the job's step counter or progress bar starts again.
    Restart,
    /// Each time a PyTorch DataLoader starts again.
    Loader,
    /// Each time a regular saw-tooth in the job's memory falls.
    Curve,
    /// Equal numbers of steps, by the job's own counter.
    Steps,
    /// Each time a Python variable such as `epoch` changes.
    Variable,
}

impl Clock {
    /// Whether the clock cuts the trace into equal parts, which are not the job's own epochs.
    pub fn is_synthetic(self) -> bool {
        matches!(self, Self::Interval | Self::Steps)
    }
}

/// A reading of the job's own step counter.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Step {
    /// Identifies the counter. Only readings of the same counter can be compared.
    pub counter: u32,
    /// The steps so far, over all the counter's restarts.
    pub count: u64,
    /// The number that the job printed.
    pub shown: u64,
    /// The number that the counter runs up to, if the job printed one.
    pub total: Option<u64>,
}
