//! Measures the job's memory as the kernel sees it, on a thread of its own.
//!
//! `meter` reads the kernel's counters and walks page tables; `census` counts heaps by size class.

mod buffers;
mod census;
mod chunk_sample;
mod chunks;
mod glibc;
mod messages;
mod meter;
mod preexisting;
mod walk;

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::time::Duration;

use anyhow::{Context, Result};
use tracer_host::limits::MemoryLimits;
use tracer_model::{Causes, Pid};

use crate::limits::cpu_budget::CpuBudget;
use crate::limits::self_limits::{self, HeadroomMonitor};
use census::HeapCounter;
use messages::MeasureRequest;
pub(crate) use messages::{MeasureEvent, MeasureTarget, Measurement};
use meter::MemoryMeter;

/// How often the kernel's counters are read between requests, to catch peaks.
const POLL_INTERVAL: Duration = Duration::from_millis(25);
/// More requests than the publisher's queue can have outstanding, so that sending one never blocks.
const QUEUE: usize = 512;

/// Walks a job once. A page that several processes share is counted for the first of them.
pub(crate) fn by_process(targets: Vec<MeasureTarget>) -> Vec<(Pid, Causes)> {
    let mut meter = MemoryMeter::default();
    meter.set_targets(targets);
    meter.by_process()
}

type Task = (Vec<MeasureTarget>, MeasureRequest);

#[derive(Default)]
struct Flags {
    is_idle: AtomicBool,
    is_low_on_memory: AtomicBool,
}

pub(crate) struct MeasureWorker {
    requests: SyncSender<Task>,
    pub(crate) events: Receiver<MeasureEvent>,
    flags: Arc<Flags>,
}

impl MeasureWorker {
    pub(crate) fn start(root: Pid) -> Result<Self> {
        let (requests, inbox) = mpsc::sync_channel(QUEUE);
        let (sender, events) = mpsc::sync_channel(QUEUE);
        let worker = Self { requests, events, flags: Arc::default() };
        let flags = worker.flags.clone();
        let work = move || run(root, &inbox, &|event| drop(sender.try_send(event)), &flags);
        std::thread::Builder::new().name("measure".into()).spawn(work).context("cannot start a thread")?;
        Ok(worker)
    }

    /// Asks for a footprint. One that `ends_epoch` may use more of the CPU budget than one for a tick.
    pub(crate) fn measure(&self, targets: Vec<MeasureTarget>, ends_epoch: bool) -> Receiver<Measurement> {
        let (reply, answer) = mpsc::sync_channel(1);
        let _ = self.requests.send((targets, MeasureRequest::Footprint { ends_epoch, reply }));
        answer
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.flags.is_idle.load(Ordering::Relaxed)
    }

    /// Updates the set of processes between measurements.
    pub(crate) fn update(&self, targets: Vec<MeasureTarget>) {
        let _ = self.requests.try_send((targets, MeasureRequest::Copies));
    }

    /// Whether memory is so short that the job is about to need what the daemon uses.
    pub(crate) fn is_low_on_memory(&self) -> bool {
        self.flags.is_low_on_memory.load(Ordering::Relaxed)
    }
}

/// The measuring thread, which runs until the [`MeasureWorker`] is dropped.
fn run(root: Pid, inbox: &Receiver<Task>, send: &impl Fn(MeasureEvent), flags: &Flags) {
    let (limits, mut headroom) = (MemoryLimits::of(root), HeadroomMonitor::new(root));
    let (mut meter, mut counter, mut walk_budget) =
        (MemoryMeter::default(), HeapCounter::new(), CpuBudget::new());
    let (mut waiting, mut pause) = (VecDeque::<Task>::new(), POLL_INTERVAL);
    // On a busy machine a measurement would otherwise come epochs late, and hold the lock on the job's mappings
    // while it waits for a core. `CpuBudget` still limits its CPU time.
    self_limits::raise_priority();
    loop {
        flags.is_idle.store(waiting.is_empty(), Ordering::Relaxed);
        let task = waiting.pop_front().map_or_else(|| inbox.recv_timeout(pause), Ok);
        flags.is_idle.store(false, Ordering::Relaxed);
        waiting.extend(inbox.try_iter().take(QUEUE - waiting.len()));
        match task {
            Ok((targets, request)) => {
                // Polling takes about 40 microseconds a process, so this keeps it to 1% of a core.
                pause = POLL_INTERVAL.max(Duration::from_millis(4) * targets.len() as u32);
                meter.set_targets(targets);
                let is_late = waiting.iter().any(|(_, later)| request.is_superseded_by(later));
                // The census comes first, since it should be as close to the epoch's end as possible.
                let mut censuses = counter.take(&meter.targets, (!is_late).then_some(&request), send);
                send(MeasureEvent::Counted(censuses.clone()));
                let free = counter.take_free_chunks();
                if let MeasureRequest::Footprint { ends_epoch, reply } = request {
                    let walks = !is_late && walk_budget.allows(ends_epoch);
                    let causes = if walks { walk_budget.spend(|| meter.walk(free, send)) } else { None };
                    let footprint = meter.footprint(causes, &limits);
                    if walks {
                        counter.fill_from_walk(&mut censuses, &meter, send);
                    }
                    let _ = reply.send(Measurement { footprint, processes: meter.largest.clone(), censuses });
                } else if !is_late {
                    // A fork's copied pages go when it exits, so only a walk within the epoch sees them.
                    let has_forks = meter.targets.iter().any(|target| target.forked_from.is_some());
                    if has_forks && walk_budget.allows(false) {
                        walk_budget.spend(|| meter.walk(free, &drop));
                    }
                }
            }
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return,
        }
        meter.poll();
        counter.poll_holes();
        let live = |&(pid, bytes): &(Pid, u64)| Some((pid, counter.live(pid, bytes)?, bytes));
        send(MeasureEvent::Live(meter.resident.iter().filter_map(live).collect()));
        flags.is_low_on_memory.fetch_or(headroom.is_low(), Ordering::Relaxed);
    }
}
