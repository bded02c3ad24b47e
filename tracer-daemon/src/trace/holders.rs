//! Answers the requests of the thread that searches for holders, since only the pipeline may read the ledger.

use std::sync::mpsc::RecvTimeoutError;
use std::time::{Duration, Instant};

use tracer_model::Update;

use super::publisher::Publisher;
use super::tracker::Tracker;
use crate::holder::SearchTarget;
use crate::holder::worker::{HolderRequest, HolderWorker};
use crate::measure::{MeasureEvent, MeasureTarget, MeasureWorker};
use crate::system::now_ns;

/// The end of a trace waits at most this long for the last search, and checks this often whether it must give up.
const FINAL_WAIT: Duration = Duration::from_secs(20);
const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// `handled_ns` is the time up to which the ledger has the job's events, unless the trace has ended.
pub(super) fn serve(
    request: HolderRequest,
    tracker: &mut Tracker,
    publisher: &Publisher,
    handled_ns: Option<u64>,
) {
    let ledger = &tracker.ledger;
    match request {
        HolderRequest::Samples(queries, reply) => {
            _ = reply.send(ledger.sample_blocks(&queries, tracker.has_faults))
        }
        HolderRequest::Newest(query, pid, reply) => _ = reply.send(ledger.newest_blocks(&query, pid)),
        HolderRequest::Survivors(request, reply) => {
            let group = |(addresses, before_ns): &(Vec<u64>, u64)| {
                ledger.survivor(
                    &request.query,
                    request.pid,
                    addresses,
                    before_ns.saturating_sub(tracker.started_ns),
                )
            };
            let is_current = handled_ns.is_some_and(|handled| handled >= request.since_ns);
            _ = reply.send(is_current.then(|| request.groups.iter().map(group).collect()))
        }
        HolderRequest::CountFreed(pid, blocks, reply) => _ = reply.send(ledger.count_freed(pid, &blocks)),
        HolderRequest::Target(pid, reply) => {
            _ = reply.send(tracker.job.current(pid).map(|process| SearchTarget::of(pid, process)))
        }
        HolderRequest::Publish(search) => publisher.publish(Update::Search(*search)),
    }
}

/// Gives the ledger the blocks that a census has sampled since the trace ended. Each census starts an epoch, so that
/// the blocks of the one before count as old enough to be searched for.
fn add_late_samples(measurer: &MeasureWorker, tracker: &mut Tracker) {
    for event in measurer.events.try_iter() {
        if let MeasureEvent::Sampled(pid, blocks) = event {
            tracker.advance(now_ns());
            tracker.ledger.end_epoch();
            tracker.ledger.set_counted(pid, blocks);
        }
    }
}

/// Lets the worker search once more, with the whole trace before it. The heaps of `counted` still get censuses
/// meanwhile, since a holder whose size cannot be read shows its growth only by having new blocks.
pub(super) fn finish(
    worker: &HolderWorker,
    tracker: &mut Tracker,
    (publisher, measurer): (&Publisher, &MeasureWorker),
    counted: &[MeasureTarget],
    must_stop: impl Fn() -> bool,
) {
    publisher.flush();
    let (deadline, mut is_told) = (Instant::now() + FINAL_WAIT, false);
    while Instant::now() < deadline && !must_stop() {
        is_told = is_told || worker.finish();
        if !counted.is_empty() && measurer.is_idle() {
            measurer.update(counted.to_vec());
        }
        add_late_samples(measurer, tracker);
        match worker.requests.recv_timeout(POLL_INTERVAL) {
            Ok(request) => serve(request, tracker, publisher, None),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return,
        }
    }
}
