//! Keeps the daemon's traces, both running and recently finished.

use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use anyhow::Context;
use leakline_proto::v1::StartTraceRequest;
use tokio::sync::oneshot;

use super::quotas::{Quotas, Usage};
use super::storage::Storage;
use super::supervisor::{Started, Supervisor, TraceOptions};
use super::trace::Trace;
use super::workers::CheckedJob;
use crate::error::RequestError;
use crate::ipc::requests::User;
use crate::spool;
use crate::system::lock;

/// The recordings are compared with the quotas this often.
const QUOTA_INTERVAL: Duration = Duration::from_secs(1);

pub(super) struct Registry {
    /// Oldest first.
    traces: Mutex<Vec<Arc<Trace>>>,
    storage: Storage,
    quotas: Quotas,
    pub(super) options: TraceOptions,
}

/// A random trace id of eight characters, which cannot be mistaken for a PID.
fn new_id() -> String {
    format!("t{:07x}", RandomState::new().hash_one(0) >> 36)
}

fn usage(traces: &[Arc<Trace>]) -> Vec<Usage> {
    let usage = |trace: &Arc<Trace>| Usage {
        owner: trace.owner,
        bytes: trace.bytes(),
        is_running: trace.is_running(),
        is_needed: trace.watchers.load(Ordering::Relaxed) > 0 || trace.is_spared.load(Ordering::Relaxed),
    };
    traces.iter().map(usage).collect()
}

impl Registry {
    pub(super) fn new(storage: Storage, quotas: Quotas, options: TraceOptions) -> Self {
        let kept = storage.recordings().into_iter().filter_map(Trace::from_recording).map(Arc::new);
        Self { traces: Mutex::new(kept.collect()), storage, quotas, options }
    }

    fn traces(&self) -> MutexGuard<'_, Vec<Arc<Trace>>> {
        lock(&self.traces)
    }

    pub(super) fn running(&self) -> Vec<Arc<Trace>> {
        let (running, ended): (_, Vec<_>) =
            self.traces().iter().cloned().partition(|trace| trace.is_running());
        // Ended traces are not scraped again, so their caches can go.
        ended.iter().for_each(|trace| drop(trace.metrics.lock().map(|mut cache| cache.take())));
        running
    }

    pub(super) fn visible_to(&self, user: &User) -> Vec<Arc<Trace>> {
        self.traces().iter().filter(|trace| trace.is_visible_to(user)).cloned().collect()
    }

    pub(super) fn find(&self, id: &str, user: &User) -> Result<Arc<Trace>, RequestError> {
        let message = "you have no trace with that id. `leakline traces` or ListTraces gives the ids";
        let found = self.visible_to(user).into_iter().find(|trace| trace.id == id);
        found.ok_or_else(|| RequestError::NotFound(message.into()))
    }

    /// Starts a trace, and returns once its probes are in place.
    pub(super) async fn start(
        &self,
        job: CheckedJob,
        request: StartTraceRequest,
    ) -> Result<Arc<Trace>, RequestError> {
        let (report, started) = oneshot::channel();
        let trace = self.launch(job, request, report)?;
        self.enforce_quotas();
        let outcome = started.await.unwrap_or_else(|_| {
            Err(RequestError::Unsupported("the trace failed to start; see the daemon's log".into()))
        });
        if outcome.is_err() {
            self.delete(trace.clone());
        }
        outcome.map(|()| trace)
    }

    fn launch(
        &self,
        job: CheckedJob,
        request: StartTraceRequest,
        started: Started,
    ) -> Result<Arc<Trace>, RequestError> {
        let (mut traces, id, owner) = (self.traces(), new_id(), job.client.uid);
        traces
            .iter()
            .filter(|it| it.owner == owner)
            .for_each(|it| it.is_spared.store(false, Ordering::Relaxed));
        if let Some(reason) = self.quotas.refusal(&usage(&traces), owner) {
            return Err(RequestError::Busy(reason));
        }
        let (file, recording) = self.storage.create(&id, owner)?;
        let writer = spool::Writer::create(file, recording.is_some(), self.quotas.max_recording.as_u64());
        let writer =
            Arc::new(writer.context("the daemon cannot write its spool. Free some space on its disk")?);
        let mut trace =
            Trace::new(id, owner, job.root.pid, job.root.command.clone(), recording, writer.spool());
        (trace.writer, trace.stop_when_unwatched) = (Arc::downgrade(&writer), request.stop_when_unwatched);
        trace.marking_pid = request.clock.is_none().then(AtomicU32::default);
        let (orders, trace) =
            (trace.orders.clone().try_lock_owned().map_err(anyhow::Error::new)?, Arc::new(trace));
        let supervisor =
            Supervisor { trace: trace.clone(), job, request, options: self.options, spool: writer };
        let thread = std::thread::Builder::new().name("supervisor".into());
        thread.spawn(move || supervisor.run(orders, started)).context("cannot start a thread")?;
        traces.push(trace.clone());
        Ok(trace)
    }

    fn delete(&self, trace: Arc<Trace>) {
        self.traces().retain(|other| other.id != trace.id);
        tokio::task::spawn_blocking(move || trace.recording.as_ref().map(std::fs::remove_file));
    }

    pub(super) async fn keep_enforcing_quotas(self: Arc<Self>) {
        loop {
            tokio::time::sleep(QUOTA_INTERVAL).await;
            self.enforce_quotas();
        }
    }

    /// Deletes recordings and ends traces, as the quotas require. Nothing is deleted while no trace needs the room.
    fn enforce_quotas(&self) {
        let traces = self.traces().clone();
        if traces.iter().any(|trace| trace.is_running()) {
            let plan = self.quotas.plan(&usage(&traces));
            plan.deleted.iter().for_each(|&index| self.delete(traces[index].clone()));
            for trace in traces.into_iter().filter(|trace| trace.is_running()) {
                plan.full
                    .get(&trace.owner)
                    .into_iter()
                    .for_each(|reason| trace.clone().stop_because(reason.clone()));
            }
        }
    }

    pub(super) async fn stop_all(&self) {
        let traces = self.traces().clone();
        futures_util::future::join_all(traces.iter().map(|trace| trace.stop())).await;
    }
}
