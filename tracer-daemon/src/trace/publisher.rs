//! Symbolizes stacks and writes updates on a thread of its own, so that neither delays the reading of events.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread::{Builder, JoinHandle};

use anyhow::{Context, Result};
use rustc_hash::FxHashSet;
use tracer_collect::estimates::{Estimates, LikelyStacks};
use tracer_collect::ledger::Ledger;
use tracer_model::{Delta, Epoch, Footprint, Notice, NoticeCode, Snapshot, StackId, Update, merge};

use crate::job::table::Job;
use crate::measure::Measurement;
use crate::spool;
use crate::stacks::resolver::{Location, LocationId, StackResolver};
use crate::stacks::symbols::StackSymbolizer;

const QUEUE: usize = 256;
/// Each update symbolizes at most this many new stacks, largest change first. Start-up leaves tens of thousands.
const MAX_NEW_STACKS: usize = 1024;
const MAX_NAMED_STACKS: usize = 500_000;
/// This limit keeps an update within the size of one gRPC message.
const MAX_DELTAS: usize = 50_000;
const MAX_NOTICES: usize = 100;
/// An update has at most this many frames or stacks, so that it fits in one gRPC message.
const NAMES_PER_UPDATE: usize = 200;

enum Work {
    Symbolize(Vec<(StackId, Vec<(LocationId, Location)>)>),
    /// Writes an update, once its measurement has arrived.
    Write(Box<Update>, Option<(Receiver<Measurement>, LikelyStacks)>),
    /// The sender is dropped once all earlier work is done.
    Flush(SyncSender<()>),
}

pub(super) struct Publisher {
    queue: SyncSender<Work>,
    backlog: Arc<AtomicUsize>,
    thread: JoinHandle<()>,
    spool: spool::Spool,
    symbolized: FxHashSet<StackId>,
    sent_notices: Vec<Notice>,
}

/// Completes an update with the measurement that was asked for when its span ended.
fn add_measurement(update: &mut Update, measured: &Measurement, deltas: Vec<Delta>) {
    let footprint = match update {
        Update::Snapshot(Snapshot { footprint, .. }) => footprint,
        Update::Tick(span) | Update::Epoch(Epoch { span, .. }) => {
            span.deltas.extend(deltas.into_iter().take(MAX_DELTAS));
            span.processes.clone_from(&measured.processes);
            let censuses = &measured.censuses;
            span.has_old_census = !censuses.is_empty() && censuses.iter().all(|it| it.histogram.is_none());
            &mut span.footprint
        }
        _ => return,
    };
    *footprint = Footprint { page_cache_bytes: footprint.page_cache_bytes, ..measured.footprint };
}

/// Runs on the publisher's thread until the queue closes or the spool cannot be written.
fn write_all(
    queue: impl Iterator<Item = Work>,
    spool: &spool::Appender,
    symbol_file_bytes: u64,
) -> io::Result<()> {
    let (mut symbolizer, mut estimates) = (StackSymbolizer::new(symbol_file_bytes), Estimates::default());
    for work in queue {
        match work {
            Work::Write(mut update, awaited) => {
                if let Some((Ok(measured), likely)) = awaited.map(|(reply, likely)| (reply.recv(), likely)) {
                    let deltas =
                        estimates.deltas(&measured.censuses, &likely, !matches!(*update, Update::Tick(_)));
                    add_measurement(&mut update, &measured, deltas);
                }
                (spool.append)(*update)?;
            }
            Work::Flush(waiter) => drop(waiter),
            Work::Symbolize(paths) => {
                let (frames, stacks) = symbolizer.symbolize(paths);
                let frames = frames.chunks(NAMES_PER_UPDATE).map(|it| Update::Names(it.to_vec(), Vec::new()));
                let stacks = stacks.chunks(NAMES_PER_UPDATE).map(|it| Update::Names(Vec::new(), it.to_vec()));
                frames.chain(stacks).try_for_each(&spool.append)?;
            }
        }
    }
    Ok(())
}

impl Publisher {
    pub(super) fn start(writer: spool::Appender, symbol_file_bytes: u64) -> Result<Self> {
        let (queue, inbox) = mpsc::sync_channel(QUEUE);
        let (backlog, spool) = (Arc::new(AtomicUsize::new(0)), writer.spool.clone());
        let left = backlog.clone();
        let work = move || {
            let inbox = inbox.into_iter().inspect(|_| _ = left.fetch_sub(1, Ordering::Relaxed));
            if let Err(error) = write_all(inbox, &writer, symbol_file_bytes) {
                tracing::error!("cannot write a trace's spool: {error}");
            }
        };
        let thread = Builder::new().name("publisher".into()).spawn(work).context("cannot start a thread")?;
        let symbolized = FxHashSet::from_iter([StackId::UNKNOWN, StackId::PREEXISTING]);
        Ok(Self { queue, backlog, thread, spool, symbolized, sent_notices: Vec::new() })
    }

    fn send(&self, work: Work) {
        self.backlog.fetch_add(1, Ordering::Relaxed);
        // If the thread has ended, the event loop learns that from `has_failed`.
        let _ = self.queue.send(work);
    }

    /// Whether ticks and epochs should be put off. The other half of the queue is for updates that cannot wait.
    pub(super) fn is_busy(&self) -> bool {
        self.backlog.load(Ordering::Relaxed) >= QUEUE / 2
    }

    pub(super) fn is_full(&self) -> bool {
        self.spool.progress.borrow().is_full
    }

    pub(super) fn has_failed(&self) -> bool {
        self.thread.is_finished()
    }

    pub(super) fn publish(&self, update: Update) {
        self.send(Work::Write(update.into(), None));
    }

    /// Publishes an update once the job has been measured.
    pub(super) fn publish_measured(
        &self,
        update: Update,
        measurement: Receiver<Measurement>,
        ledger: &Ledger,
    ) {
        let mut likely = ledger.likely_stacks();
        likely.retain(|_, stack| self.symbolized.contains(stack));
        self.send(Work::Write(update.into(), Some((measurement, likely))));
    }

    /// Publishes the notices and the roles that the job has gathered since the last call.
    pub(super) fn publish_pending(&mut self, job: &mut Job) {
        job.notices.drain(..).for_each(|notice| self.notify(notice));
        job.members.drain(..).for_each(|member| self.publish(Update::Member(member)));
    }

    /// Publishes a notice unless it has been given before. Beyond a limit, only the first of each kind is published.
    pub(super) fn notify(&mut self, mut notice: Notice) {
        let sent = &self.sent_notices;
        let is_alike = |it: &Notice| it.code == notice.code && it.weakens_evidence == notice.weakens_evidence;
        if sent.len() >= MAX_NOTICES && !sent.contains(&notice) && sent.iter().any(is_alike) {
            notice = NoticeCode::NoticesLeftOut.with("Further notices of the same kinds were left out.");
        }
        if !self.sent_notices.contains(&notice) {
            tracing::info!("{}", notice.message);
            self.sent_notices.push(notice.clone());
            self.publish(Update::Notice(notice));
        }
    }

    /// Queues the deltas' new stacks to be symbolized. Deltas beyond the limits are moved to the unknown stack.
    pub(super) fn symbolize(&mut self, mut deltas: Vec<Delta>, resolver: &StackResolver) -> Vec<Delta> {
        deltas.sort_by_key(|delta| std::cmp::Reverse(delta.amount.bytes.unsigned_abs()));
        let mut new = Vec::new();
        for (rank, delta) in deltas.iter_mut().enumerate() {
            let has_room = new.len() < MAX_NEW_STACKS && self.symbolized.len() < MAX_NAMED_STACKS;
            if has_room
                && !self.symbolized.contains(&delta.stack)
                && let Some(locations) = resolver.locations_of(delta.stack)
            {
                self.symbolized.insert(delta.stack);
                new.push((delta.stack, locations));
            }
            if rank >= MAX_DELTAS || !self.symbolized.contains(&delta.stack) {
                delta.stack = StackId::UNKNOWN;
            }
        }
        if !new.is_empty() {
            self.send(Work::Symbolize(new));
        }
        merge(deltas)
    }

    /// Waits until what is queued has been written.
    pub(super) fn flush(&self) {
        let (waiter, written) = mpsc::sync_channel(0);
        self.send(Work::Flush(waiter));
        let _ = written.recv();
    }

    /// Writes what is queued.
    pub(super) fn finish(self) {
        drop(self.queue);
        let _ = self.thread.join();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn beyond_the_limit_only_new_kinds_of_notice_are_given_and_that_is_said() {
        let writer = spool::Appender::temporary();
        let spool = writer.spool.clone();
        let mut publisher = Publisher::start(writer, 0).unwrap();
        publisher.publish(Update::Snapshot(Snapshot::default()));
        (0..2 * MAX_NOTICES).for_each(|index| publisher.notify(NoticeCode::Overflow.with(index.to_string())));
        publisher.notify(NoticeCode::Range.with(""));
        publisher.finish();
        let mut reading = spool::TimelineReader::new(spool.follow().unwrap());
        reading.catch_up();
        let report = tracer_analysis::report::Report::of(&reading.timeline);
        let codes = Vec::from_iter(report.notices().map(|notice| notice.code.to_string()));
        assert_eq!(codes[MAX_NOTICES - 1..], ["overflow", "notices_left_out", "range"]);
    }
}
