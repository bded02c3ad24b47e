//! Implements the gRPC methods.

use std::collections::HashMap;
use std::sync::atomic::Ordering;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use leakline_proto::v1;
use leakline_proto::v1::tracer_server::Tracer;
use prost::Message;
use serde::de::DeserializeOwned;
use tokio::sync::{Mutex, mpsc};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status};
use tracer_host::jobs::{self, ListedJob};
use tracer_model::Pid;

use super::access::Access;
use super::doctor;
use super::registry::Registry;
use super::trace::Trace;
use super::workers::{self, CheckedJob};
use crate::error::RequestError;
use crate::ipc::requests::User;
use crate::process::privileges::may_trace;
use crate::process::root::shorten;
use crate::spool::Follower;
use crate::system::lock;
use crate::worker::messages::{Order, Task};

const MAX_LABEL_BYTES: usize = 200;
/// Only this many of the largest jobs are listed. With the longest commands, they fill a gRPC message.
const MAX_JOBS: usize = 120;
const MAX_WATCHERS: usize = 32;
/// How long a trace with `stop_when_unwatched` waits for its first watcher.
const WATCH_TIMEOUT: Duration = Duration::from_secs(10);

/// Diagnoses of the machine run one at a time, since each loads the kernel programs.
static DIAGNOSING: LazyLock<Arc<Mutex<()>>> = LazyLock::new(Arc::default);

pub(super) struct Api {
    pub(super) registry: Arc<Registry>,
    pub(super) access: Arc<Access>,
    /// A user's listings and snapshots run one at a time, since each can take a core. None waits for another user's.
    pub(super) user_locks: std::sync::Mutex<HashMap<u32, Arc<Mutex<()>>>>,
}

type Reply<T> = Result<Response<T>, Status>;

impl Api {
    fn trace<T>(&self, request: &Request<T>, id: &str) -> Result<Arc<Trace>, Status> {
        Ok(self.registry.find(id, &self.access.identify(request)?.0)?)
    }

    fn lock_of(&self, user: &User) -> Arc<Mutex<()>> {
        lock(&self.user_locks).entry(user.uid).or_default().clone()
    }

    /// Has a worker read the job at `pid` once.
    async fn read_job<R, T: DeserializeOwned + Send + 'static>(
        &self,
        request: &Request<R>,
        pid: Pid,
        task: Task,
    ) -> Result<T, Status> {
        let ((client, client_pid), limits) = (self.access.identify(request)?, self.registry.options.limits);
        let lock = self.lock_of(&client);
        Ok(in_turn(lock, move || workers::run_once(&CheckedJob::of(pid, client, client_pid)?, task, limits))
            .await??)
    }
}

/// Checks that the client may trace the job that it names. The worker checks the rest of the request.
fn check_job(
    request: &v1::StartTraceRequest,
    client: User,
    client_pid: Option<Pid>,
) -> Result<CheckedJob, RequestError> {
    if request.origin.as_ref().is_some_and(|origin| origin.machine != tracer_host::process::pid_space_id()) {
        let message = "the daemon is on another machine or in another container, and cannot trace a command that starts \
             here. Start the command there, or use `leakline attach` on its PID there";
        return Err(RequestError::Invalid(message.into()));
    }
    let named_pid = request.origin.as_ref().map(|origin| origin.pid).filter(|&pid| may_trace(&client, pid));
    let mut job = CheckedJob::of(request.pid, client, client_pid.filter(|&pid| pid != 0).or(named_pid))?;
    if !request.command.is_empty() {
        job.root.command = shorten(request.command.clone());
    }
    Ok(job)
}

async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<T, Status> {
    tokio::task::spawn_blocking(work).await.map_err(|error| Status::internal(error.to_string()))
}

/// Runs blocking `work` under `lock`, which stays held until the work ends, even if the client has left.
async fn in_turn<T: Send + 'static>(
    lock: Arc<Mutex<()>>,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, Status> {
    let turn = lock.lock_owned().await;
    blocking(move || (work(), turn).0).await
}

async fn stop_if_unwatched(trace: &Trace) {
    if trace.stop_when_unwatched && trace.watchers.load(Ordering::Relaxed) == 0 {
        trace.stop().await;
    }
}

/// Sends a spool's updates. The spool only grows, so a client resumes by giving a count of them to `skip`.
async fn forward(
    mut follower: Follower,
    v1::WatchTraceRequest { skip, until_now, .. }: v1::WatchTraceRequest,
    sender: &mpsc::Sender<Result<v1::Update, Status>>,
) {
    for index in 0.. {
        if !until_now {
            follower.wait().await;
        }
        let Some(next) = follower.try_next().map_err(Status::data_loss).transpose() else { break };
        let failed = next.is_err();
        if index < skip && !failed {
            tokio::task::coop::consume_budget().await;
        } else if sender.send(next).await.is_err() || failed {
            break;
        }
    }
}

#[tonic::async_trait]
impl Tracer for Api {
    type WatchTraceStream = ReceiverStream<Result<v1::Update, Status>>;

    async fn start_trace(&self, request: Request<v1::StartTraceRequest>) -> Reply<v1::Trace> {
        let (client, client_pid) = self.access.identify(&request)?;
        let request = request.into_inner();
        let (job, request) =
            blocking(move || check_job(&request, client, client_pid).map(|job| (job, request))).await??;
        let trace = self.registry.start(job, request).await?;
        let description = trace.describe();
        tokio::spawn(async move {
            tokio::time::sleep(WATCH_TIMEOUT).await;
            stop_if_unwatched(&trace).await;
        });
        Ok(Response::new(description))
    }

    async fn stop_trace(&self, request: Request<v1::StopTraceRequest>) -> Reply<v1::Trace> {
        let trace = self.trace(&request, &request.get_ref().id)?;
        trace.stop().await;
        Ok(Response::new(trace.describe()))
    }

    async fn list_traces(&self, request: Request<v1::ListTracesRequest>) -> Reply<v1::ListTracesResponse> {
        let (client, _) = self.access.identify(&request)?;
        let traces = self.registry.visible_to(&client).iter().map(|trace| trace.describe()).collect();
        Ok(Response::new(v1::ListTracesResponse { traces }))
    }

    async fn mark_epoch(&self, request: Request<v1::MarkEpochRequest>) -> Reply<v1::MarkEpochResponse> {
        let trace = self.trace(&request, &request.get_ref().id)?;
        let v1::MarkEpochRequest { label, source, .. } = request.into_inner();
        if label.len() > MAX_LABEL_BYTES {
            let message = format!("the label is too long. Keep it within {MAX_LABEL_BYTES} bytes");
            return Err(Status::invalid_argument(message));
        }
        if source != 0 && !trace.accepts_mark(source) {
            return Ok(Response::new(v1::MarkEpochResponse {}));
        }
        if !trace.order(Order::Mark(label)).await {
            return Err(Status::failed_precondition(
                "the trace has ended. Start another with `leakline attach`",
            ));
        }
        Ok(Response::new(v1::MarkEpochResponse {}))
    }

    async fn watch_trace(&self, request: Request<v1::WatchTraceRequest>) -> Reply<Self::WatchTraceStream> {
        let trace = self.trace(&request, &request.get_ref().id)?;
        let unreadable = |error| Status::data_loss(format!("cannot read the spool: {error}"));
        let follower = trace.spool.follow().map_err(unreadable)?;
        if trace.watchers.load(Ordering::Relaxed) >= MAX_WATCHERS {
            let message = format!("the trace already has {MAX_WATCHERS} watchers. Disconnect one");
            return Err(Status::resource_exhausted(message));
        }
        trace.watchers.fetch_add(1, Ordering::Relaxed);
        let (sender, receiver) = mpsc::channel(1);
        tokio::spawn(async move {
            tokio::select! {
                () = forward(follower, request.into_inner(), &sender) => {}
                () = sender.closed() => {}
            }
            drop(sender);
            trace.watchers.fetch_sub(1, Ordering::Relaxed);
            stop_if_unwatched(&trace).await;
        });
        Ok(Response::new(ReceiverStream::new(receiver)))
    }

    async fn list_jobs(&self, request: Request<v1::ListJobsRequest>) -> Reply<v1::ListJobsResponse> {
        let (client, measure_growth) = (self.access.identify(&request)?.0, request.get_ref().measure_growth);
        let (registry, lock) = (self.registry.clone(), self.lock_of(&client));
        let list = move || {
            let running = registry.visible_to(&client).into_iter().filter(|trace| trace.is_running());
            let traces: Vec<_> = running.map(|trace| (trace.pid, trace.id.clone())).collect();
            jobs::list(&traces, |pid| may_trace(&client, pid), measure_growth)
        };
        let listed = in_turn(lock, list).await?;
        let job = |ListedJob { pid, processes, framework, host_bytes, bytes_per_hour, traces, command }| {
            let (processes, command) = (processes as u32, shorten(command));
            v1::Job { pid, processes, framework, host_bytes, bytes_per_hour, traces, command }
        };
        Ok(Response::new(v1::ListJobsResponse { jobs: listed.into_iter().take(MAX_JOBS).map(job).collect() }))
    }

    async fn take_snapshot(&self, request: Request<v1::TakeSnapshotRequest>) -> Reply<v1::Inventory> {
        let encoded: Vec<u8> = self.read_job(&request, request.get_ref().pid, Task::Snapshot).await?;
        v1::Inventory::decode(&encoded[..])
            .map(Response::new)
            .map_err(|error| Status::internal(error.to_string()))
    }

    async fn diagnose(&self, request: Request<v1::DiagnoseRequest>) -> Reply<v1::DiagnoseResponse> {
        let (pid, single_uprobes) = (request.get_ref().pid, self.registry.options.single_uprobes);
        let unseen = match pid {
            0 => self.access.identify(&request).map(|_| doctor::unseen_in_any_job())?,
            _ => self.read_job(&request, pid, Task::Diagnose).await?,
        };
        let checks = in_turn(DIAGNOSING.clone(), move || doctor::diagnose(single_uprobes)).await?;
        Ok(Response::new(v1::DiagnoseResponse { checks, unseen, pid }))
    }
}
