//! Holds what events change (the processes, their stacks, the ledger and the epoch clock), and keeps these in step.

use tracer_collect::ledger::{Ledger, LedgerLimits};
use tracer_common::capture;
use tracer_common::config::MAX_PYTHON_FRAMES;
use tracer_common::event::{Call, PythonFrame, flag};
use tracer_common::ring::{KEY_LIFE_SHIFT, KEYS};
use tracer_model::{Clock, Gpu, Pid, StackId};

use super::config::{TraceConfig, TraceSetup};
use crate::epochs::{ClockChoice, EpochClock};
use crate::job::table::{Job, KernelProbes};
use crate::limits::self_limits::TableSizes;
use crate::measure::MeasureTarget;
use crate::process::mappings::pooled_mappings;
use crate::sources::record::Record;
use crate::stacks::resolver::StackResolver;

/// The source id of the Python frames that the daemon reads itself. No thread has this id.
const POLLED_SOURCE: u64 = u64::MAX;

pub(super) struct Tracker {
    pub(super) job: Job,
    pub(super) stacks: StackResolver,
    pub(super) ledger: Ledger,
    pub(super) clock: EpochClock,
    pub(super) started_ns: u64,
    /// Whether page faults were sampled. This stays true after the probes have been removed.
    pub(super) has_faults: bool,
}

impl Tracker {
    pub(super) fn new(
        config: &mut TraceConfig,
        kernel: Option<KernelProbes>,
        &TraceSetup { salt, block_sample_log2, sizes, .. }: &TraceSetup,
        started_ns: u64,
    ) -> Self {
        let TableSizes { blocks, mappings, stack_frames, .. } = sizes;
        let mut job = Job::new(config.root.pid, config.client_pid);
        (job.kernel, job.expects_sampler) = (kernel, config.sampler.is_some());
        let choice = std::mem::replace(&mut config.clock, ClockChoice::Detect);
        let mut clock = EpochClock::new(choice, config.from_start, started_ns);
        if config.is_multi_node {
            clock.use_fallback(started_ns);
        }
        let ledger = Ledger::new(LedgerLimits { salt, block_sample_log2, blocks, mappings });
        Self {
            has_faults: job.kernel.is_some(),
            job,
            stacks: StackResolver::new(stack_frames),
            ledger,
            clock,
            started_ns,
        }
    }

    /// The time since the trace began.
    pub(super) fn seconds(&self, now_ns: u64) -> f64 {
        now_ns.saturating_sub(self.started_ns) as f64 / 1e9
    }

    /// Sets the time of what is entered in the ledger next.
    pub(super) fn advance(&mut self, now_ns: u64) {
        self.ledger.advance(now_ns.saturating_sub(self.started_ns));
    }

    /// Starts tracing a running process. Returns whether probes have been requested for it.
    pub(super) fn add_process(&mut self, pid: Pid, now_ns: u64) -> bool {
        // A process that is about to load the sampler needs no probes.
        if !self.job.add(pid, now_ns) || self.job.expects_sampler {
            return false;
        }
        self.add_mappings(pid);
        self.job.probe(pid)
    }

    /// Tells the ledger of the mappings that a process had before it was probed.
    pub(super) fn add_mappings(&mut self, pid: Pid) {
        if self.job.kernel.is_some() {
            pooled_mappings(pid).for_each(|(range, pool)| self.ledger.add_preexisting(pid, range, pool));
        }
    }

    pub(super) fn forked(&mut self, parent: Pid, child: Pid, now_ns: u64) {
        self.job.forked(parent, child, now_ns);
        self.ledger.fork(parent, child);
    }

    pub(super) fn executed(&mut self, pid: Pid, now_ns: u64) {
        self.ledger.remove_process(pid);
        self.clock.forget(pid);
        self.job.executed(pid, now_ns);
        // The kernel maps a new program without a system call, so no event tells of those mappings.
        if self.job.kernel.is_some() {
            pooled_mappings(pid).for_each(|(range, _)| self.ledger.add_preexisting(pid, range, None));
        }
    }

    pub(super) fn remove_process(&mut self, pid: Pid) {
        self.ledger.remove_process(pid);
        self.clock.forget(pid);
        self.job.remove(pid);
    }

    /// Describes every process for the measuring thread, parents first.
    pub(super) fn measure_targets(&mut self) -> Vec<MeasureTarget> {
        let mut targets = self.job.measure_targets();
        for target in &mut targets {
            (target.address_map, target.claims) =
                (self.ledger.address_map(target.pid), self.ledger.next_checks(target.pid));
        }
        targets
    }

    /// Returns the stack of an event. The GPU is part of a stack's identity, so that deltas need no further key.
    pub(super) fn stack(&mut self, record: &Record<'_>, device: Gpu) -> StackId {
        let (event, key) = (record.event, record.key.unwrap_or(0));
        if record.has(flag::KNOWN_STACK) {
            return self.known_stack(record, key);
        }
        let Some(process) = self.job.at_event(event.pid, event.time_ns) else { return StackId::UNKNOWN };
        let id = self.stacks.stack(record, device, process);
        if key != 0 {
            process.keys.insert(key as usize % KEYS, (key, id, event.time_ns));
        }
        id
    }

    /// Looks up a stack that the sampler has published before, and now names only by its key.
    fn known_stack(&mut self, record: &Record<'_>, key: u64) -> StackId {
        let event = record.event;
        let known = self.job.processes.get(&event.pid).and_then(|it| it.keys.get(&(key as usize % KEYS)));
        let id = known.filter(|known| known.0 == key).map_or(StackId::UNKNOWN, |known| known.1);
        self.stacks.counters.lost_stacks += u64::from(id == StackId::UNKNOWN);
        if self.clock.watches_python()
            && let Some(frames) = self.stacks.python_frames_of(id)
        {
            self.clock.on_stack(event.pid, record.thread(), &frames, event.call, event.time_ns);
        }
        id
    }

    /// Keeps a thread's Python frames for its next event, and shows them to the clock.
    pub(super) fn python_stack(&mut self, record: &Record<'_>) {
        let event = record.event;
        let Some(process) = self.job.at_event(event.pid, event.time_ns) else { return };
        if event.call == Call::None {
            process.last_writer = Some((record.thread(), event.address));
        }
        self.stacks.python_stack(
            record.source_id(),
            record.python_frames(),
            record.has(flag::TRUNCATED),
            process,
        );
        if self.clock.watches_python()
            && let Some(frames) = self.stacks.python_frames(record.source_id())
        {
            self.clock.on_stack(event.pid, record.thread(), &frames, event.call, event.time_ns);
        }
    }

    /// Drops the stacks that neither the ledger nor a key of the sampler's refers to, if the table is nearly full.
    pub(super) fn evict_stacks(&mut self, now_ns: u64) {
        let keys = self.job.processes.values().flat_map(|process| process.keys.values());
        let keyed =
            keys.filter(|(.., since)| now_ns.saturating_sub(*since) >> KEY_LIFE_SHIFT == 0).map(|key| key.1);
        self.stacks.evict_unused(|| self.ledger.stacks_in_use().into_iter().chain(keyed).collect());
    }

    /// Shows the clock what the job has written to stdout or stderr.
    pub(super) fn output(&mut self, record: &Record<'_>) {
        let (event, is_continued) = (record.event, record.has(flag::CONTINUED));
        let stream = (event.pid, event.address as u32);
        self.clock.on_write(stream, record.thread(), record.text(), is_continued, event.time_ns);
    }

    /// Gives the clock what no event carries: a Python stack, new output buffers, variables and the memory curve.
    pub(super) fn feed_clock(&mut self, now_ns: u64) {
        self.poll_python_stack(now_ns);
        if !self.clock.would_use(Clock::Restart) {
            self.job.stop_loader_probes();
        }
        if self.clock.wants_buffers() {
            self.job.new_buffers().into_iter().for_each(|(pid, buffer)| self.clock.watch_buffer(pid, buffer));
        }
        let sees_calls = self.job.kernel.is_some() || self.job.expects_sampler;
        for (&pid, process) in self.job.processes.iter_mut().filter(|_| !sees_calls) {
            let variable = self.clock.wants_variable().then(|| process.new_epoch_variable()).flatten();
            variable.into_iter().for_each(|variable| self.clock.watch_variable(pid, variable));
        }
        self.clock.on_floor(self.ledger.take_floor(), now_ns);
    }

    /// While the heap probes are off, an epoch's function that neither prints nor maps memory causes no event.
    /// It is seen only by reading the thread's frames from outside.
    fn poll_python_stack(&mut self, now_ns: u64) -> Option<()> {
        let pid = self.clock.caller(self.job.root)?;
        let process = self.job.processes.get(&pid).filter(|process| process.is_estimated)?;
        let ((thread, state), layout) = process.last_writer.zip(process.python)?;
        let (memory, mut frames) = (&*process.memory, [PythonFrame::default(); MAX_PYTHON_FRAMES]);
        let top = capture::top_frame(memory, &layout.probe, state);
        let (count, _) = capture::walk(memory, &layout.probe, top, &mut frames);
        self.stacks.python_stack(POLLED_SOURCE, &frames[..count], false, process);
        self.clock.on_polled_stack(pid, thread, &self.stacks.python_frames(POLLED_SOURCE)?, now_ns);
        Some(())
    }
}
