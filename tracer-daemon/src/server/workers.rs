//! Starts workers, holds them to their limits, and says why one has failed.

use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::Duration;

use anyhow::Context;
use bytesize::ByteSize;
use rustix::process::{Signal, WaitOptions, waitpid};
use serde::de::DeserializeOwned;
use tracer_host::process::{PidFd, cpu_seconds};
use tracer_model::Pid;
use tracing::Level;

use crate::broker::{Broker, TraceResources};
use crate::error::RequestError;
use crate::ipc::channel::Channel;
use crate::ipc::requests::User;
use crate::process::privileges::Privileges;
use crate::process::root::RootProcess;
use crate::worker::messages::{Start, Task};

/// A worker is checked this often. Its deadlines count checks, so that they pause while the daemon is suspended.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// A worker that should answer or end has this many checks in a row to do so. Clients wait for 60 seconds.
const PATIENCE: u32 = 50;
/// A worker may use the CPU time of this many checks at once.
const BURST_CHECKS: f64 = 30.0;

#[derive(Clone, Copy, clap::Args)]
pub(super) struct WorkerLimits {
    /// Let the process that reads one job allocate this much memory
    #[arg(long, value_name = "SIZE", default_value = "8GiB")]
    pub(super) max_worker_memory: ByteSize,
    /// End a trace whose process keeps more cores than this busy
    #[arg(long, value_name = "CORES", default_value_t = 2.0, value_parser = parse_cores)]
    max_worker_cpu: f64,
}

fn parse_cores(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|&cores| cores > 0.0).ok_or("give a number above 0, such as 0.5")
}

/// A job that a client has been found to have the right to read.
pub(super) struct CheckedJob {
    pub(super) root: RootProcess,
    privileges: Privileges,
    pub(super) client: User,
    pub(super) client_pid: Option<Pid>,
}

impl CheckedJob {
    pub(super) fn of(pid: Pid, client: User, client_pid: Option<Pid>) -> Result<Self, RequestError> {
        let (root, privileges) = RootProcess::open(pid, &client)?;
        Ok(Self { root, privileges, client, client_pid })
    }
}

pub(super) struct Worker {
    child: Child,
    handle: PidFd,
    channel: Channel,
    limits: WorkerLimits,
}

impl Worker {
    /// Starts a worker with its broker. Its answer to the task arrives on the returned channel.
    pub(super) fn start(
        job: &CheckedJob,
        task: Task,
        resources: TraceResources,
        ring: Option<BorrowedFd<'_>>,
        limits: WorkerLimits,
    ) -> anyhow::Result<(Self, Channel)> {
        let CheckedJob { root, privileges, client, client_pid } = job;
        let start = || {
            let broker = Broker::new(root, privileges.clone(), client.clone(), resources).start()?;
            let (channel, far) = Channel::pair()?;
            let start = Start {
                user: privileges.user.clone(),
                max_memory: limits.max_worker_memory.as_u64(),
                pid: root.pid,
                command: root.command.clone(),
                client_pid: *client_pid,
                task,
            };
            // This link leads to the daemon's own version even after an upgrade has replaced its file.
            let mut command = Command::new("/proc/self/exe");
            command.arg0("leaklined").arg(format!("--worker={}", log_level()));
            let child = command.stdin(far).stdout(Stdio::null()).spawn()?;
            drop(command);
            let handle = PidFd::open(child.id()).ok_or_else(std::io::Error::last_os_error)?;
            let worker = Self { child, handle, channel: channel.try_clone()?, limits };
            channel.send(
                &start,
                &Vec::from_iter([broker.as_fd(), root.handle.as_fd()].into_iter().chain(ring)),
            )?;
            std::io::Result::Ok((worker, channel))
        };
        start().context("the daemon cannot start a worker. Check its limits on processes and open files")
    }

    /// Runs `talk`, which may block on the worker, and waits until the worker has ended. Also returns why it failed,
    /// if it did. At each check, `is_due` says whether the worker should have finished.
    pub(super) fn supervise<T>(
        self,
        is_due: impl FnMut() -> bool + Send,
        talk: impl FnOnce() -> T,
    ) -> anyhow::Result<(T, Option<String>)> {
        std::thread::scope(|scope| {
            let waiter = std::thread::Builder::new().spawn_scoped(scope, || self.wait(is_due));
            let waiter = waiter.context("cannot start a thread")?;
            Ok((talk(), waiter.join().ok().flatten()))
        })
    }

    fn wait(mut self, mut is_due: impl FnMut() -> bool) -> Option<String> {
        let cores = self.limits.max_worker_cpu;
        let (mut overdue, mut used, mut balance) = (0, 0.0, cores * BURST_CHECKS);
        while !self.handle.ends_within(CHECK_INTERVAL) {
            let total = cpu_seconds(self.child.id()).map_or(used, |[user, system]| user + system);
            balance = (balance + cores - (total - used)).min(cores * BURST_CHECKS);
            (overdue, used) = (if is_due() { overdue + 1 } else { 0 }, total);
            if balance < 0.0 {
                return Some(format!("used more than {cores} cores. Raise the daemon's --max-worker-cpu"));
            } else if overdue >= PATIENCE {
                return Some(
                    "stopped answering. Check whether it was suspended, or a file system hangs".into(),
                );
            }
        }
        self.child.wait().ok().filter(|status| !status.success()).map(|status| self.describe(status))
    }

    fn describe(&self, status: ExitStatus) -> String {
        match status.signal() {
            Some(libc::SIGKILL) => "was killed, by a user or by the kernel for lack of memory".into(),
            _ => format!(
                "failed ({status}). The daemon's log has the cause; if that is a lack of memory, raise its --max-worker-memory of {}",
                self.limits.max_worker_memory
            ),
        }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        // A worker that waits for a file system may not end even now, so nothing waits for it.
        if self.handle.signal(Signal::KILL).is_ok() {
            let pid = rustix::process::Pid::from_child(&self.child);
            let _ =
                std::thread::Builder::new().spawn(move || waitpid(Some(pid), WaitOptions::empty()).map(drop));
            self.channel.close();
        }
    }
}

fn log_level() -> Level {
    let enabled =
        [(tracing::enabled!(Level::DEBUG), Level::DEBUG), (tracing::enabled!(Level::INFO), Level::INFO)];
    enabled.into_iter().find_map(|(is_on, level)| is_on.then_some(level)).unwrap_or(Level::WARN)
}

/// Makes a message of the reason that [`Worker::supervise`] returned.
pub(super) fn failure_message(reason: Option<String>) -> String {
    format!(
        "leakline's worker for this job {}",
        reason.as_deref().unwrap_or("ended early. See the daemon's log")
    )
}

/// Has a worker do a task that ends with its answer.
pub(super) fn run_once<T: DeserializeOwned>(
    job: &CheckedJob,
    task: Task,
    limits: WorkerLimits,
) -> Result<T, RequestError> {
    let (worker, channel) = Worker::start(job, task, TraceResources::default(), None, limits)?;
    let (answer, reason) = worker.supervise(|| true, || channel.receive())?;
    answer.map_or_else(|_| Err(RequestError::Unsupported(failure_message(reason))), |(answer, _)| answer)
}
