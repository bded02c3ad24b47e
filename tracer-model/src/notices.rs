//! Defines notices: the messages that tell the user what a trace could not see or do.

use serde::Serialize;

/// The kind of a notice. Scripts and recordings hold its name in snake case, so a variant must never be
/// renamed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, strum::Display, strum::EnumString)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum NoticeCode {
    BufferedOutput,
    GpuUnseen,
    HeapUncounted,
    HeapUnseen,
    MissedFrees,
    NoEpochs,
    NoProbes,
    NodeLost,
    NoticesLeftOut,
    OtherAllocator,
    OverBudget,
    Overflow,
    PrivateHeap,
    ProbeFailed,
    ProcessDenied,
    Range,
    Remark,
    ReplacedProgram,
    TensorsEstimated,
    TensorsUnseen,
    UnsupportedPython,
    WorkerFailed,
    /// A code that only another version of leakline knows. It is passed on unchanged.
    #[serde(untagged)]
    #[strum(default)]
    Other(String),
}

impl NoticeCode {
    /// Whether the notice says that some of the job's memory was not traced at all. The gate cannot pass such
    /// a trace.
    pub fn is_blind_spot(&self) -> bool {
        matches!(self, Self::HeapUnseen | Self::ProbeFailed | Self::ProcessDenied)
    }

    /// Makes a notice of this kind.
    pub fn with(self, message: impl Into<String>) -> Notice {
        let weakens_evidence = self.is_blind_spot()
            || matches!(
                self,
                Self::HeapUncounted | Self::MissedFrees | Self::OtherAllocator | Self::TensorsUnseen
            );
        Notice { code: self, message: message.into(), weakens_evidence }
    }
}

/// Something that the user should know about a trace.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Notice {
    pub code: NoticeCode,
    /// Says what happened, and what to do about it.
    pub message: String,
    /// Whether the ledger is incomplete as a result, so that a leak must also show in the kernel's figures.
    pub weakens_evidence: bool,
}
