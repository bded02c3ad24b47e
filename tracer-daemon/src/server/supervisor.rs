//! Runs the daemon's side of one trace: it loads the probes, starts the worker, and cleans up after it.

use std::hash::{BuildHasher, RandomState};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use leakline_proto::convert::encode;
use leakline_proto::v1::StartTraceRequest;
use leakline_proto::v1::start_trace_request::Clock;
use prost::Message;
use tokio::sync::{OwnedMutexGuard, oneshot};
use tracer_common::config::ProbeSettings;
use tracer_common::sampling::{BLOCK_SAMPLE_LOG2, FAULT_SAMPLE_LOG2};
use tracer_model::{Ending, NoticeCode, Snapshot, Update};

use super::trace::Trace;
use super::workers::{CheckedJob, Worker, WorkerLimits, failure_message};
use crate::broker::{self, Probes, TraceResources, programs};
use crate::error::RequestError;
use crate::ipc::channel::Channel;
use crate::limits::self_limits::TableSizes;
use crate::trace::{TraceSetup, budget_limit};
use crate::worker::messages::{Order, Task};
use crate::{kernel_support, spool};

const UNLOAD_TIMEOUT: Duration = Duration::from_secs(8);

/// Is sent `Ok` once a trace's probes are in place, or the reason why they are not.
pub(super) type Started = oneshot::Sender<Result<(), RequestError>>;

#[derive(Clone, Copy, clap::Args)]
pub(super) struct TraceOptions {
    #[command(flatten)]
    pub(super) limits: WorkerLimits,
    /// Attach each uprobe on its own, as on a kernel without multi-uprobe links
    #[arg(long)]
    pub(super) single_uprobes: bool,
}

pub(super) struct Supervisor {
    pub(super) trace: Arc<Trace>,
    pub(super) job: CheckedJob,
    pub(super) request: StartTraceRequest,
    pub(super) options: TraceOptions,
    pub(super) spool: Arc<spool::Writer>,
}

/// Removes the probes that a failed worker has left. One that is being placed on a hung file system holds that up.
fn unload(probes: Arc<Probes>) {
    let (done, finished) = std::sync::mpsc::channel::<()>();
    let _ = std::thread::Builder::new().spawn(move || (probes.unload(), done).0);
    let _ = finished.recv_timeout(UNLOAD_TIMEOUT);
}

impl Supervisor {
    /// Returns once the worker has ended, its probes are gone, and the spool is complete. `orders` is the trace's
    /// place for the channel to its worker, which stays locked until the worker takes orders.
    pub(super) fn run(self, orders: OwnedMutexGuard<Option<Channel>>, started: Started) {
        let _span = tracing::info_span!("trace", id = self.trace.id, pid = self.trace.pid).entered();
        let mut started = Some(started);
        let outcome = self.supervise(orders, &mut started);
        self.spool.close();
        self.trace.orders.blocking_lock().take();
        let _ = started.map(|started| started.send(outcome));
    }

    fn supervise(
        &self,
        mut orders: OwnedMutexGuard<Option<Channel>>,
        started: &mut Option<Started>,
    ) -> Result<(), RequestError> {
        let (worker, channel, probes) = self.start()?;
        let mut bytes = 0;
        let is_due = || {
            let has_written = std::mem::replace(&mut bytes, self.trace.bytes()) != bytes;
            let is_busy = has_written || probes.as_ref().is_some_and(|probes| probes.is_unloading());
            !is_busy && (self.trace.is_stopping() || !self.trace.is_running() || self.job.root.has_ended())
        };
        let (answer, reason) = worker.supervise(is_due, move || {
            let answer = channel.receive::<Result<(), RequestError>>().ok()?.0;
            if answer.is_ok() && started.take()?.send(Ok(())).is_err() {
                let _ = channel.call::<bool>(&Order::Stop, &[]);
            }
            *orders = Some(channel);
            Some(answer)
        })?;
        probes.into_iter().for_each(unload);
        let message = failure_message(reason);
        answer.unwrap_or_else(|| Err(RequestError::Unsupported(message.clone())))?;
        if self.trace.is_running() {
            tracing::warn!("{message}");
            let _ = self.record_failure(&message);
        }
        Ok(())
    }

    fn start(&self) -> Result<(Worker, Channel, Option<Arc<Probes>>), RequestError> {
        let (job, request, limits) = (&self.job, &self.request, self.options.limits);
        let open_ring = |descriptor| broker::open_sampler_ring(&job.client, job.client_pid, descriptor);
        let sampler_ring = request.sampler_ring.map(open_ring).transpose()?;
        let sizes =
            TableSizes::choose(job.root.pid, budget_limit(request)?, limits.max_worker_memory.as_u64())?;
        let settings = ProbeSettings {
            salt: RandomState::new().hash_one(&self.trace.id),
            ring_bytes: sizes.ring_bytes,
            block_sample_log2: if request.exact { 0 } else { BLOCK_SAMPLE_LOG2 },
            fault_sample_log2: FAULT_SAMPLE_LOG2,
            watch_output: matches!(request.clock, None | Some(Clock::OutputRegex(_))).into(),
            observe_calls: matches!(request.clock, Some(Clock::Call(_))).into(),
            ..ProbeSettings::default()
        };
        let (ring, probes, no_probes) =
            match programs::load(settings, sizes.files, self.options.single_uprobes) {
                Ok((ring, maps, costs, uprobes)) => {
                    let probes = Probes::new(maps, costs, uprobes).context("cannot start a thread")?;
                    (Some(ring), Some(Arc::new(probes)), None)
                }
                Err(error) if sampler_ring.is_some() || kernel_support::check_privileges().is_err() => {
                    (None, None, Some(format!("{error:#}")))
                }
                Err(error) => return Err(error.into()),
            };
        let setup = TraceSetup {
            id: self.trace.id.clone(),
            request: request.encode_to_vec(),
            salt: settings.salt,
            block_sample_log2: settings.block_sample_log2,
            sizes,
            no_probes,
        };
        let log =
            if let Some(Clock::Log(log)) = &request.clock { Some(log.path.clone().into()) } else { None };
        let resources =
            TraceResources { log, sampler_ring, spool: Some(self.spool.clone()), probes: probes.clone() };
        let (worker, channel) =
            Worker::start(job, Task::Trace(setup), resources, ring.as_ref().map(AsFd::as_fd), limits)?;
        Ok((worker, channel, probes))
    }

    /// Ends the recording of a worker that did not end it.
    fn record_failure(&self, message: &str) -> std::io::Result<()> {
        let (trace, pid, command) = (self.trace.id.clone(), self.trace.pid, self.job.root.command.clone());
        let snapshot = self.spool.is_empty().then(|| Snapshot { trace, pid, command, ..Snapshot::default() });
        let notice = NoticeCode::WorkerFailed.with(format!("The trace ended early, because {message}."));
        let mut updates = snapshot
            .map(Update::Snapshot)
            .into_iter()
            .chain([Update::Notice(notice), Update::End(Ending::Failed)]);
        updates.try_for_each(|update| self.spool.append(&encode(update)).map(drop))
    }
}
