//! Routes each event to the part that it concerns, and publishes an update whenever an epoch ends or a tick is due.

use std::time::SystemTime;

use anyhow::{Context, Result};
use tracer_common::event::{EventKind, Loss};
use tracer_model::{
    Amount, Counters, Delta, DeviceOom, Ending, Epoch, NoticeCode, Pid, Pool, Snapshot, Span, Update,
};

use super::config::{TraceConfig, TraceSetup};
use super::device_totals::has_unread_cache;
use super::devices::Devices;
use super::epochs::OpenEpoch;
use super::heap_windows::HeapWindows;
use super::publisher::Publisher;
use super::sampling::{self, Sampling};
use super::tensor_windows::TensorWindows;
use super::tracker::Tracker;
use super::{allocations, holders};
use crate::epochs::{ClockChoice, EpochEvent};
use crate::holder::worker::HolderWorker;
use crate::ipc::requests::{Counts, Spending};
use crate::job::table::KernelProbes;
use crate::measure::MeasureWorker;
use crate::sources::record::Record;
use crate::spool;

/// Probes may cost this many seconds more than they are allowed before the broker removes them itself.
const GRACE: f64 = 0.03;
/// Calls that go unseen for longer than this count as lost events.
const MAX_UNAWARE_NS: u64 = 2_000_000_000;

pub(super) struct Pipeline {
    pub(super) tracker: Tracker,
    devices: Devices,
    pub(super) sampling: Sampling,
    heap_windows: HeapWindows,
    tensor_windows: TensorWindows,
    /// The latest [`Spending::seconds`], and when they were read.
    spent: [f64; 2],
    renewed_ns: u64,
    epoch: OpenEpoch,
    pub(super) measurer: MeasureWorker,
    pub(super) holders: Option<HolderWorker>,
    pub(super) publisher: Publisher,
    /// The counts of events, of unreadable events and of merged epochs. The parts keep the other counts.
    pub(super) counters: Counters,
    /// Whether the kernel's programs have had to drop anything.
    has_lost: bool,
    /// Once this is set, no further event is handled.
    pub(super) ending: Option<Ending>,
}

impl Pipeline {
    /// Takes the clock and the sampler out of `config`. Also returns the snapshot, to be given to [`Self::begin`].
    pub(super) fn new(
        config: &mut TraceConfig,
        kernel: Option<KernelProbes>,
        setup: &TraceSetup,
        spool: spool::Appender,
        now_ns: u64,
    ) -> Result<(Self, Snapshot)> {
        let snapshot = Snapshot {
            trace: setup.id.clone(),
            pid: config.root.pid,
            command: config.root.command.clone(),
            host: rustix::system::uname().nodename().to_string_lossy().into_owned(),
            started_unix: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs(),
            exact: config.allowance.is_none(),
            without_probes: kernel.is_none(),
            with_sampler: config.sampler.is_some(),
            fixed_intervals: matches!(config.clock, ClockChoice::Every(_)),
            with_holders: config.with_holders,
            ..Snapshot::default()
        };
        let mut tracker = Tracker::new(config, kernel, setup, now_ns);
        let heap_windows = HeapWindows::new(config.allowance);
        tracker.job.is_throttled =
            tracker.job.kernel.is_some() && !heap_windows.budget.allows_constant_probes(0.0);
        let follower = || spool.spool.follow().context("cannot read the trace's spool");
        let pipeline = Self {
            devices: Devices::default(),
            sampling: Sampling::new(config.sampler.take()),
            heap_windows,
            tensor_windows: TensorWindows::default(),
            spent: [0.0; 2],
            renewed_ns: now_ns,
            epoch: OpenEpoch::first(
                config.epochs,
                config.is_multi_node && !snapshot.fixed_intervals,
                tracker.clock.current(),
                now_ns,
            ),
            measurer: MeasureWorker::start(config.root.pid)?,
            holders: config
                .with_holders
                .then(|| HolderWorker::start(follower()?, setup.sizes.symbol_file_bytes))
                .transpose()?,
            publisher: Publisher::start(spool, setup.sizes.symbol_file_bytes)?,
            counters: Counters::default(),
            has_lost: false,
            ending: None,
            tracker,
        };
        Ok((pipeline, snapshot))
    }

    /// Sets the first sample rates and publishes the snapshot, once the job's processes have been added.
    pub(super) fn begin(&mut self, snapshot: Snapshot, salt: u64) {
        let now_ns = self.tracker.started_ns;
        self.heap_windows.start_estimates(&mut self.tracker, now_ns);
        self.heap_windows.accrue(&self.tracker, now_ns);
        self.sampling.adjust_rates(&mut self.tracker, &self.heap_windows.budget, 0.0, now_ns);
        self.sampling.sampler.iter().for_each(|sampler| sampler.enable(salt, snapshot.without_probes));
        let measurement = self.measurer.measure(self.tracker.measure_targets(), true);
        self.publisher.publish_measured(Update::Snapshot(snapshot), measurement, &self.tracker.ledger);
    }

    /// Handles a record from the sampler's ring, where the job can write anything.
    pub(super) fn handle_sampled(&mut self, key: u64, bytes: &[u8]) {
        match Record::parse(bytes).filter(|record| sampling::is_credible(record, &self.tracker.job)) {
            Some(record) => self.handle(&Record { key: Some(key), ..record }),
            // Its process has left the job, or is in another PID namespace and so is left to the probes.
            None => self.counters.events += 1,
        }
    }

    /// Handles one event. An interval that was over before the event is closed first.
    pub(super) fn handle(&mut self, record: &Record<'_>) {
        self.tracker.clock.advance(record.event.time_ns);
        self.handle_clock_events();
        self.sampling.count(record, self.tracker.job.is_throttled);
        self.counters.events += 1;
        self.route(record);
        self.handle_clock_events();
    }

    fn route(&mut self, record: &Record<'_>) {
        let (event, tracker) = (record.event, &mut self.tracker);
        // `EventKind` says what the address and the size of each kind of event mean.
        let (pid, other_pid, now_ns) = (event.pid, event.address as Pid, event.time_ns);
        // The fork event of an unknown process was lost, or came while the trace was starting.
        if !tracker.job.processes.contains_key(&pid) && event.kind != EventKind::Hello {
            if event.kind == EventKind::Exit || !tracker.job.admit(pid) {
                return;
            }
            tracker.job.adopt(pid, now_ns);
        }
        tracker.advance(now_ns);
        match event.kind {
            EventKind::PythonStack => tracker.python_stack(record),
            _ if event.call.is_device() => {
                let has_window = self.tensor_windows.is_open_in(pid);
                self.devices
                    .handle(record, tracker, has_window)
                    .into_iter()
                    .for_each(|oom| self.device_oom(oom, now_ns));
            }
            EventKind::Alloc | EventKind::Free | EventKind::Unmap | EventKind::Restore | EventKind::Fault => {
                allocations::handle(record, tracker)
            }
            EventKind::Output => tracker.output(record),
            EventKind::EpochCall => tracker.clock.on_call(pid, now_ns),
            EventKind::CodeMapped => _ = tracker.job.processes.entry(pid).and_modify(|it| it.stale = true),
            // A child that was forked as the trace began may be known from `/proc` already.
            EventKind::Fork if tracker.job.processes.contains_key(&other_pid) => {}
            EventKind::Fork => tracker.forked(pid, other_pid, now_ns),
            // The kernel programs have let go of a process that gained privileges. The broker may allow it again.
            EventKind::Exec if event.size != 0 => {
                self.remove_process(pid);
                self.tracker.add_process(pid, now_ns);
            }
            EventKind::Exec if tracker.job.admit(pid) => self.executed(pid, now_ns),
            EventKind::Exec => self.remove_process(pid),
            EventKind::Hello => self.sampler_started(pid, other_pid, event.size != 0, now_ns),
            EventKind::Goodbye => self.sampler_stopped(pid, now_ns),
            EventKind::LeaderExit => {
                tracker.job.leader_exited(pid);
                self.start_estimates(now_ns);
            }
            EventKind::Exit => self.exited(pid, event.size != 0, now_ns),
            EventKind::StackOnly | EventKind::Totals | EventKind::DeviceOom | EventKind::Bind => {}
        }
        if matches!(event.kind, EventKind::Alloc | EventKind::Free | EventKind::Unmap) {
            self.tracker.ledger.observe(pid);
        }
    }

    /// The sampler has started in a fork of `parent`, or in a new program if that is 0.
    fn sampler_started(&mut self, pid: Pid, parent: Pid, hooks_new: bool, now_ns: u64) {
        let job = &self.tracker.job;
        if job.kernel.is_none() && parent == 0 {
            self.executed(pid, now_ns);
        } else if job.processes.get(&pid).is_none_or(|known| job.kernel.is_none() && !known.is_sampled) {
            self.tracker.forked(parent, pid, now_ns);
        }
        self.tracker.job.set_sampled(pid, hooks_new);
    }

    /// The sampler will report no more frees, so the process starts afresh, with probes if there are any.
    fn sampler_stopped(&mut self, pid: Pid, now_ns: u64) {
        if self.epoch.count > 0 && pid == self.tracker.job.root {
            let message = "The job confined itself with seccomp during the trace, so the sampler stopped. A leak from \
                 before then may not show. Trace it as root with --no-sampler.";
            self.publisher.notify(NoticeCode::HeapUnseen.with(message));
        }
        self.heap_windows.forget(pid, &mut self.tracker.job);
        self.tracker.executed(pid, now_ns);
    }

    pub(super) fn executed(&mut self, pid: Pid, now_ns: u64) {
        if pid == self.tracker.job.root && self.epoch.count > 0 {
            let message = "The job replaced its program during the trace, which released all that it held. A leak in \
                 the earlier program may not show.";
            self.publisher.notify(NoticeCode::ReplacedProgram.with(message));
        }
        self.heap_windows.forget(pid, &mut self.tracker.job);
        self.tracker.executed(pid, now_ns);
    }

    pub(super) fn exited(&mut self, pid: Pid, was_killed: bool, now_ns: u64) {
        self.tracker.job.note_exit(pid, now_ns);
        if was_killed {
            // What the process held is the evidence, so it is published before the ledger drops it.
            self.tick(now_ns);
            self.publisher.publish(Update::Killed(pid));
        }
        // The root is not removed, so that what it still had at its end stays in the report.
        if pid == self.tracker.job.root {
            self.ending = Some(Ending::JobEnded)
        } else {
            self.remove_process(pid)
        }
    }

    pub(super) fn remove_process(&mut self, pid: Pid) {
        self.heap_windows.forget(pid, &mut self.tracker.job);
        self.tracker.remove_process(pid);
    }

    /// Publishes a failed GPU allocation, after a tick that shows who held the memory at that moment.
    fn device_oom(&mut self, oom: DeviceOom, now_ns: u64) {
        if self.devices.should_list(&oom, now_ns, self.publisher.is_busy()) {
            let delta = Delta::new(oom.pid, oom.stack, Pool::Device, Amount::new(1, 0));
            let stack = self.publisher.symbolize(vec![delta], &self.tracker.stacks)[0].stack;
            self.tick(now_ns);
            self.publisher.publish(Update::DeviceOom(DeviceOom { stack, ..oom }));
        }
    }

    /// Takes in the results of the threads that place probes, search for holders and measure the job.
    pub(super) fn poll_workers(&mut self, now_ns: u64) {
        for pid in self.tracker.job.housekeep(now_ns) {
            self.tracker.add_mappings(pid);
        }
        self.publisher.publish_pending(&mut self.tracker.job);
        for request in self.holders.iter().flat_map(|worker| worker.requests.try_iter()) {
            holders::serve(request, &mut self.tracker, &self.publisher, Some(now_ns));
        }
        for event in self.measurer.events.try_iter() {
            self.heap_windows.on_measurement(event, &mut self.tracker, now_ns);
        }
    }

    /// Tells the broker at which cost to remove the probes if this thread is held up. Returns their cost so far.
    pub(super) fn renew_limits(&self) -> Option<Spending> {
        let (heap, job) = (&self.heap_windows, &self.tracker.job);
        let allowances = [heap.allowance(job), self.tensor_windows.allowance(&heap.budget)];
        Some(
            job.kernel
                .as_ref()?
                .controls
                .spend([0, 1].map(|at| self.spent[at] + allowances[at].max(0.0) + GRACE)),
        )
    }

    /// Charges the budget with what the probes have cost, and turns probes on and off to match. While
    /// none of the frequent probes is on, their cost is read only at slow polls.
    pub(super) fn enforce_budget(&mut self, now_ns: u64, is_slow_poll: bool) {
        self.tracker.advance(now_ns);
        if !is_slow_poll && self.heap_windows.is_idle(&self.tracker.job) && self.spent[1] == 0.0 {
            return self.heap_windows.update(&mut self.tracker, None, now_ns, false);
        }
        let Some(Spending { seconds: [on_heap, on_tensors], were_removed }) = self.renew_limits() else {
            self.heap_windows.start_estimates(&mut self.tracker, now_ns);
            return;
        };
        self.spent = [on_heap, on_tensors];
        // Until this thread has learnt that the broker removed constant probes, the ledger misses every call.
        let was_held_up = now_ns > std::mem::replace(&mut self.renewed_ns, now_ns) + MAX_UNAWARE_NS;
        self.counters.lost_events +=
            u64::from(was_held_up && were_removed[0] && !self.tracker.job.is_throttled);
        self.heap_windows.charge(on_heap + on_tensors, were_removed[0], &mut self.tracker, now_ns);
        self.tensor_windows.update(
            on_tensors,
            were_removed[1],
            &self.heap_windows.budget,
            &mut self.tracker,
            now_ns,
        );
        self.start_estimates(now_ns);
        let tensor_balance = self.tensor_windows.balance(&self.heap_windows.budget);
        self.heap_windows.update(&mut self.tracker, tensor_balance, now_ns, is_slow_poll);
    }

    fn start_estimates(&mut self, now_ns: u64) {
        if self.heap_windows.start_estimates(&mut self.tracker, now_ns) {
            // This tick takes the first census, from which changes are measured.
            self.tick(now_ns);
        }
    }

    /// Runs the housekeeping that is too costly for every round. `seconds` have passed since the last call.
    pub(super) fn slow_poll(&mut self, seconds: f64, now_ns: u64) {
        let tracker = &mut self.tracker;
        self.sampling.adjust_rates(tracker, &self.heap_windows.budget, seconds, now_ns);
        self.heap_windows.accrue(tracker, now_ns);
        self.devices.poll(tracker, now_ns);
        self.sampling.check_frees(tracker);
        tracker.feed_clock(now_ns);
        if self.measurer.is_idle() {
            self.measurer.update(tracker.measure_targets());
        }
    }

    /// Ends the epoch if the clock says so, and otherwise publishes a tick if one is due.
    pub(super) fn poll_clock(&mut self, now_ns: u64) {
        self.tracker.clock.poll(now_ns);
        self.handle_clock_events();
        if self.ending.is_none()
            && self.epoch.is_tick_due(now_ns, self.tracker.started_ns)
            && !self.publisher.is_busy()
        {
            self.tick(now_ns);
        }
    }

    pub(super) fn handle_clock_events(&mut self) {
        // This runs twice for each event, and almost always finds nothing.
        if !self.tracker.clock.has_events() {
            return;
        }
        for event in self.tracker.clock.take_events() {
            match event {
                EpochEvent::Notice(notice) => self.publisher.notify(notice),
                EpochEvent::Mark(_) if self.ending.is_some() => {}
                EpochEvent::Mark(_) if self.publisher.is_busy() => self.counters.merged_epochs += 1,
                EpochEvent::Mark(mark) => {
                    self.sampling.first_mark_ns.get_or_insert(mark.time_ns);
                    self.close_epoch(self.epoch.index_at(&mark), mark.time_ns);
                    self.epoch.restart(mark);
                    self.ending = self.epoch.has_enough().then_some(Ending::Done);
                }
            }
        }
    }

    /// Publishes the epoch that is under way. Its `index` is 0 if the trace saw only a part of it.
    fn close_epoch(&mut self, index: u64, time_ns: u64) {
        self.tracker.advance(time_ns);
        if self.ending.is_none() {
            self.heap_windows.plan_next_epoch(&mut self.tracker, time_ns);
        }
        self.holders.iter().for_each(|worker| worker.epoch_ended(index));
        // A job begins to use its GPU by its first epochs, which may all be over before the next search is due.
        if index < 2 {
            self.tracker.job.processes.values_mut().for_each(|process| process.gpus.next_search_ns = 0);
        }
        let (rising_pid, changes) = (self.tracker.ledger.unexplained_peak(), self.tracker.ledger.end_epoch());
        let measurement = self.measurer.measure(self.tracker.measure_targets(), true);
        self.heap_windows.on_pile_up(changes.piled_bytes, rising_pid, self.epoch.middle_of_next(time_ns));
        let span = self.span(changes.deltas, time_ns);
        let epoch = Epoch {
            index,
            planned: self.tracker.clock.planned(),
            piled_bytes: changes.piled_bytes,
            device_piled_bytes: changes.device_piled_bytes,
            timings: changes.timings,
            span,
            ..self.epoch.describe()
        };
        self.publisher.publish_measured(Update::Epoch(epoch), measurement, &self.tracker.ledger);
    }

    /// Publishes the changes since the last tick, so that little is lost if the epoch never ends.
    fn tick(&mut self, now_ns: u64) {
        let measurement = self.measurer.measure(self.tracker.measure_targets(), false);
        let deltas = self.epoch.since_last_tick(self.tracker.ledger.open_deltas());
        let span = self.span(deltas, now_ns);
        self.publisher.publish_measured(Update::Tick(span), measurement, &self.tracker.ledger);
    }

    /// Gathers the figures of all parts. The publisher adds the measurement when that is ready.
    fn span(&mut self, deltas: Vec<Delta>, time_ns: u64) -> Span {
        let deltas = self.publisher.symbolize(deltas, &self.tracker.stacks);
        self.tracker.evict_stacks(time_ns);
        let devices = self.devices.usage(&mut self.tracker);
        let Tracker { job, stacks, ledger, clock, .. } = &self.tracker;
        let counts = job.kernel.as_ref().map(|kernel| kernel.controls.counts()).unwrap_or_default();
        let losses = |loss: Loss| counts.losses[loss as usize];
        if counts.losses != Counts::default().losses && !std::mem::replace(&mut self.has_lost, true) {
            tracing::warn!("the kernel dropped data: {:?} events, writes, children and files", counts.losses);
        }
        let counters = Counters {
            events: self.counters.events,
            lost_events: self.counters.lost_events + losses(Loss::Event) + self.sampling.lost_events(),
            lost_stacks: stacks.counters.lost_stacks + ledger.dropped_blocks,
            lost_output: losses(Loss::Output) + clock.dropped_lines(),
            merged_epochs: self.counters.merged_epochs,
            untraced_processes: job.untraced_processes + losses(Loss::Process),
            untracked_mappings: ledger.untracked_mappings + job.libraries.skipped,
            thinnings: ledger.downsamples,
            uncounted_cache: losses(Loss::File),
            unlisted_refusals: self.devices.unlisted_ooms,
            ..stacks.counters
        };
        let rates = &mut self.sampling.rates;
        let mut span = Span {
            end_seconds: self.tracker.seconds(self.epoch.advance(time_ns)),
            counters,
            overhead: Some(self.heap_windows.overhead(rates.spent)),
            step: clock.step(),
            devices,
            has_unread_cache: job.processes.values().any(has_unread_cache),
            tensor_readings: self.tensor_windows.readings() + self.devices.totals.readings,
            max_sample_bytes: std::mem::take(&mut rates.max_sample_bytes)
                .max(2 << ledger.block_sample_log2()),
            deltas,
            ..Span::default()
        };
        span.footprint.page_cache_bytes = counts.cached_bytes;
        span
    }

    /// Publishes the part of an epoch in which the trace ends, unless it ends exactly at a mark.
    pub(super) fn close(&mut self, now_ns: u64) {
        self.tracker.clock.warn_no_epochs(now_ns);
        self.handle_clock_events();
        self.publisher.publish_pending(&mut self.tracker.job);
        if !self.epoch.has_enough() {
            self.close_epoch(0, now_ns);
        }
    }

    /// Frees the tables, and then waits until the last update has been written.
    pub(super) fn finish(self, ending: Ending) {
        tracing::info!(
            events = self.counters.events,
            stacks = self.tracker.stacks.counters.stacks,
            "ended: {ending:?}"
        );
        drop((self.holders, self.tracker));
        self.publisher.publish(Update::End(ending));
        self.publisher.finish();
    }
}
