//! The requests that the measuring thread takes, and the results that it sends back.

use std::sync::Arc;
use std::sync::mpsc::SyncSender;

use tracer_collect::ledger::{AddressMap, BlockCheck, CountedBlock};
use tracer_model::{Census, Footprint, Pid};

/// A process to measure, with what the event loop knew of it when it sent the request.
#[derive(Clone)]
pub(crate) struct MeasureTarget {
    pub(crate) pid: Pid,
    /// When its current program started. This changes at each `exec`.
    pub(crate) started_ns: u64,
    /// The parent whose pages it inherited, if that parent still runs.
    pub(crate) forked_from: Option<Pid>,
    pub(crate) address_map: Arc<AddressMap>,
    /// Whether `address_map` has seen every mapping, including those that malloc makes.
    pub(crate) map_is_complete: bool,
    /// Where glibc's data starts, which holds the main arena; `None` if another malloc is in use.
    pub(crate) glibc_data: Option<u64>,
    /// Whether its heap probes are off, so that its heap needs a census.
    pub(crate) is_estimated: bool,
    /// Blocks that the ledger believes to be live, for the census to verify.
    pub(crate) claims: Vec<BlockCheck>,
}

/// The job's memory at the end of an epoch or at a tick.
pub(crate) struct Measurement {
    pub(crate) footprint: Footprint,
    pub(crate) processes: Vec<(Pid, u64)>,
    /// One for each process whose heap probes are off.
    pub(crate) censuses: Vec<Census>,
}

/// Results that guide the event loop. A full queue drops an event, and a later one makes up for it.
pub(crate) enum MeasureEvent {
    /// A process's heap holes, each as its size and the address of the block above it.
    Holes(Pid, Vec<(u64, u64)>),
    /// Each of a process's [`MeasureTarget::claims`], and whether it turned out to be freed.
    Checked(Pid, Vec<(BlockCheck, bool)>),
    /// The live bytes and the resident bytes of each process whose heap probes are off.
    Live(Vec<(Pid, i64, u64)>),
    Counted(Vec<Census>),
    /// The blocks that a census has sampled in a process, in order of address.
    Sampled(Pid, Vec<CountedBlock>),
    /// The census of a glibc heap has been given up for now.
    Uncountable,
}

/// What to measure: a footprint, or only the pages that forks have copied. Either may bring a census.
pub(super) enum MeasureRequest {
    Copies,
    Footprint { ends_epoch: bool, reply: SyncSender<Measurement> },
}

impl MeasureRequest {
    /// Whether a `later` request of at least equal importance is waiting. A measurement taken now belongs to
    /// that request. If it were recorded for this one, a shrinking backlog would make growth look too slow.
    pub(super) fn is_superseded_by(&self, later: &Self) -> bool {
        match (self, later) {
            (Self::Footprint { ends_epoch, .. }, Self::Footprint { ends_epoch: later_ends_epoch, .. }) => {
                *later_ends_epoch || !ends_epoch
            }
            (Self::Footprint { .. }, Self::Copies) => false,
            (Self::Copies, _) => true,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_later_epoch_supersedes_an_epochs_measurement() {
        let footprint =
            |ends_epoch| MeasureRequest::Footprint { ends_epoch, reply: std::sync::mpsc::sync_channel(1).0 };
        let superseded_by = |request: MeasureRequest| {
            [MeasureRequest::Copies, footprint(false), footprint(true)]
                .map(|later| request.is_superseded_by(&later))
        };
        assert_eq!(superseded_by(footprint(true)), [false, false, true]);
        assert_eq!(superseded_by(footprint(false)), [false, true, true]);
    }
}
