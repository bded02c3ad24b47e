//! Starts a trace, feeds events to its pipeline in order of time, and runs the periodic housekeeping.

use std::sync::mpsc::{self, TryRecvError};
use std::time::Duration;

use anyhow::Context;
use tracer_model::{Ending, NoticeCode, Pid};

use super::config::{Command, TraceSetup};
use super::pipeline::Pipeline;
use super::{holders, request};
use crate::epochs::ClockChoice;
use crate::error::RequestError;
use crate::job::prober::EpochCall;
use crate::job::table::{BRIEF_NS, KernelProbes};
use crate::process::root::RootProcess;
use crate::sources::kernel::Ring;
use crate::sources::polling::{self, Polling};
use crate::sources::record::Record;
use crate::spool;
use crate::system::now_ns;

/// Events wait in the rings for at most this long. Logs and output buffers are read equally often.
const POLL_INTERVAL: Duration = Duration::from_millis(10);
/// The housekeeping that costs more, such as reading `/proc`, runs only this often.
const SLOW_POLL_NS: u64 = 100_000_000;
/// The most records that are read from the sampler at once. A job that writes without end must not block the loop.
const MAX_SAMPLER_RECORDS: usize = 1 << 19;

pub(crate) struct EventLoop {
    pipeline: Pipeline,
    root: RootProcess,
    /// Takes the place of the kernel's probes where they cannot be loaded.
    polling: Option<Polling>,
    /// The sampler's current record. It is copied out of the ring, because the job could change it there.
    sampler_copy: Vec<u64>,
    /// The processes whose rights are still to be checked in this round, one at each slow poll.
    unchecked: Vec<Pid>,
    slow_polled_ns: u64,
    deadline_ns: Option<u64>,
}

impl EventLoop {
    /// Returns once the probes are in place.
    pub(crate) fn start(
        root: RootProcess,
        client_pid: Option<Pid>,
        setup: &TraceSetup,
    ) -> Result<Self, RequestError> {
        let (pid, mut config) = (root.pid, request::check(setup, root, client_pid)?);
        let epoch_call = match &config.clock {
            ClockChoice::Call(name) => EpochCall::Named(name.clone()),
            ClockChoice::Detect => EpochCall::Loader,
            _ => EpochCall::None,
        };
        let kernel = setup.no_probes.is_none().then(|| KernelProbes::start(epoch_call)).transpose()?;
        let no_probes =
            setup.no_probes.as_ref().map(|cause| polling::notice(cause, config.sampler.is_some()));
        let spool = spool::Appender::through_broker().context("cannot read the trace's spool")?;
        let started_ns = now_ns();
        let polling = kernel.is_none().then(|| Polling::new(pid, config.sampler.is_some()));
        let (mut pipeline, snapshot) = Pipeline::new(&mut config, kernel, setup, spool, started_ns)?;
        pipeline.renew_limits();
        if pipeline.tracker.add_process(pid, started_ns) {
            pipeline.tracker.job.await_probes();
        }
        if config.root.has_ended() {
            let message =
                format!("process {pid} ended before it could be traced. Start it with `leakline run`");
            return Err(RequestError::NotFound(message));
        }
        for child in pipeline.tracker.job.descendants() {
            pipeline.tracker.add_process(child, started_ns);
        }
        pipeline.begin(snapshot, setup.salt);
        let unreadable = pipeline.tracker.job.processes.get(&pid).filter(|root| !root.memory.is_open());
        no_probes
            .into_iter()
            .chain(unreadable.map(|_| polling::unreadable_notice()))
            .for_each(|notice| pipeline.publisher.notify(notice));
        tracing::info!("started");
        let deadline_ns = config.duration.map(|duration| started_ns + duration.as_nanos() as u64);
        let (root, sampler_copy) = (config.root, Vec::new());
        Ok(Self {
            pipeline,
            root,
            polling,
            sampler_copy,
            unchecked: Vec::new(),
            slow_polled_ns: started_ns,
            deadline_ns,
        })
    }

    /// Runs the trace to its end.
    pub(crate) fn run(mut self, mut ring: Option<Ring>, commands: mpsc::Receiver<Command>) {
        let (mut polled_ns, mut handled_ns) = (0, self.slow_polled_ns);
        let ending = loop {
            if let Some(ending) = self.pipeline.ending {
                break ending;
            }
            match ring.as_mut().filter(|_| !self.pipeline.sampling.batches_events) {
                Some(ring) => ring.wait(POLL_INTERVAL),
                None => std::thread::sleep(POLL_INTERVAL),
            }
            // These are read before the rings, so that every earlier event is counted before a mark or the end.
            let (command, job_ended, now) = (commands.try_recv(), self.root.has_ended(), now_ns());
            // Events that gather are also left to age, unless a mark or the end must come after them.
            let may_lag = self.pipeline.sampling.batches_events && command.is_err() && !job_ended;
            handled_ns = handled_ns.max(if may_lag { now - BRIEF_NS } else { now });
            let now = handled_ns;
            ring.iter_mut().for_each(|ring| self.drain_kernel(ring, now));
            self.drain_sampler(now);
            let pipeline = &mut self.pipeline;
            match command {
                _ if pipeline.ending.is_some() => {}
                Ok(Command::Mark(label, done)) => {
                    pipeline.tracker.clock.mark_manually(label, now);
                    pipeline.handle_clock_events();
                    let _ = done.send(());
                }
                Ok(Command::Stop) | Err(TryRecvError::Disconnected) => {
                    pipeline.ending = Some(Ending::Stopped)
                }
                _ if job_ended => {
                    self.poll_processes(now);
                    self.pipeline.ending = Some(Ending::JobEnded);
                }
                _ if pipeline.measurer.is_low_on_memory() => pipeline.ending = Some(Ending::Yielded),
                _ if pipeline.publisher.has_failed() => pipeline.ending = Some(Ending::Failed),
                _ if pipeline.publisher.is_full() => {
                    let message = "The trace ended early, because its recording reached the daemon's --max-recording. \
                        Raise that limit, or choose longer epochs.";
                    pipeline.publisher.notify(NoticeCode::Overflow.with(message));
                    pipeline.ending = Some(Ending::Stopped);
                }
                _ if self.deadline_ns.is_some_and(|end| now >= end) => pipeline.ending = Some(Ending::Done),
                _ if now >= polled_ns + POLL_INTERVAL.as_nanos() as u64 / 2 => {
                    polled_ns = now;
                    self.housekeep(now);
                }
                _ => {}
            }
        };
        let Self { mut pipeline, root, .. } = self;
        pipeline.close(now_ns());
        drop(commands);
        let mut counted = pipeline.tracker.measure_targets();
        counted.retain(|target| target.is_estimated);
        drop((ring, pipeline.sampling.sampler.take(), pipeline.tracker.job.kernel.take()));
        if let Some(worker) =
            pipeline.holders.take().filter(|_| matches!(ending, Ending::Done | Ending::Stopped))
        {
            let must_stop = || root.has_ended() || pipeline.measurer.is_low_on_memory();
            let workers = (&pipeline.publisher, &pipeline.measurer);
            holders::finish(&worker, &mut pipeline.tracker, workers, &counted, must_stop);
        }
        pipeline.finish(ending);
    }

    /// Handles the kernel's events up to `until_ns`, with the sampler's events in their places between them.
    fn drain_kernel(&mut self, ring: &mut Ring, until_ns: u64) {
        while self.pipeline.ending.is_none()
            && let Some(item) = ring.events.next()
        {
            let Some(record) = Record::parse(&item) else {
                self.pipeline.counters.lost_events += 1;
                continue;
            };
            self.drain_sampler(record.event.time_ns);
            self.pipeline.handle(&record);
            if record.event.time_ns > until_ns {
                break;
            }
        }
    }

    fn drain_sampler(&mut self, until_ns: u64) {
        let pipeline = &mut self.pipeline;
        for _ in 0..MAX_SAMPLER_RECORDS {
            let sampler = pipeline.sampling.sampler.as_mut().filter(|_| pipeline.ending.is_none());
            let Some((key, bytes)) = sampler.and_then(|it| it.next(until_ns, &mut self.sampler_copy)) else {
                break;
            };
            pipeline.handle_sampled(key, bytes);
        }
    }

    fn housekeep(&mut self, now_ns: u64) {
        let is_slow_poll = now_ns >= self.slow_polled_ns + SLOW_POLL_NS
            || self.pipeline.sampling.should_batch(&self.pipeline.tracker.job);
        for (descriptor, log) in self.polling.iter_mut().flat_map(|polling| &mut polling.output_files) {
            self.pipeline.tracker.clock.on_write((self.root.pid, *descriptor), 0, &log.read(), false, now_ns);
        }
        self.pipeline.poll_workers(now_ns);
        self.pipeline.enforce_budget(now_ns, is_slow_poll);
        if is_slow_poll {
            let passed_ns = now_ns - std::mem::replace(&mut self.slow_polled_ns, now_ns);
            self.poll_processes(now_ns);
            self.recheck_rights();
            self.pipeline.slow_poll(passed_ns as f64 / 1e9, now_ns);
        }
        self.pipeline.poll_clock(now_ns);
    }

    /// A process can gain privileges without an event. The broker refuses it at once, and this gives the notice.
    fn recheck_rights(&mut self) {
        if self.unchecked.is_empty() {
            self.unchecked.extend(self.pipeline.tracker.job.processes.keys());
        }
        let job = &mut self.pipeline.tracker.job;
        let denied = self.unchecked.pop().filter(|&pid| job.processes.contains_key(&pid) && !job.admit(pid));
        denied.into_iter().for_each(|pid| self.pipeline.remove_process(pid));
    }

    /// Without kernel probes, finds the processes that have ended or started by reading `/proc`.
    fn poll_processes(&mut self, now: u64) {
        let Some(polling) = &mut self.polling else { return };
        let tracker = &mut self.pipeline.tracker;
        let changes = polling.poll(tracker.job.processes.keys().copied(), &self.root, now);
        for (pid, bytes) in changes.resident.into_iter().filter(|_| !tracker.job.expects_sampler) {
            tracker.ledger.add_resident(pid, bytes);
        }
        // The last events of the processes that have ended are in the ring by now.
        self.drain_sampler(now_ns());
        changes.ended.into_iter().for_each(|(pid, was_killed)| self.pipeline.exited(pid, was_killed, now));
        if changes.is_scan_due && !self.pipeline.tracker.job.expects_sampler && self.pipeline.ending.is_none()
        {
            self.pipeline
                .tracker
                .job
                .poll_code(now)
                .into_iter()
                .for_each(|pid| self.pipeline.executed(pid, now));
        }
        let tracker = &mut self.pipeline.tracker;
        for pid in if changes.is_scan_due { tracker.job.descendants() } else { Vec::new() } {
            if !tracker.job.processes.contains_key(&pid) {
                tracker.add_process(pid, now);
            }
        }
    }
}
