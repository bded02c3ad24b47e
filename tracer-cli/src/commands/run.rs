//! `leakline run` starts a command as a child, with this process's user and terminal, and traces it.

use std::ffi::{OsStr, OsString};
use std::io::{self, Read};
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::time::Duration;

use anyhow::{Context, Result};
use leakline_proto::address::Address;
use leakline_proto::v1;
use tokio::process::Command;

use crate::args::{DaemonArgs, RunArgs, TraceArgs};
use crate::daemon::{Daemon, Sudo, unique_address};
use crate::files::output::OutputFile;
use crate::launch::inherited::Inherited;
use crate::launch::sampler::Sampler;
use crate::launch::signals::Forwarder;
use crate::launch::sudo::Environment;
use crate::line_start::{self, Sharing};
use crate::node::Node;
use crate::session::live::{self, Session, SessionOptions};
use crate::session::watchdog;
use crate::terminal::{FAILED, OutStream, log};

/// How long the daemon may take to finish the trace after the command has ended.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(120);
/// The statuses that shells return for a command that does not exist, and for one that cannot run.
const NOT_FOUND: u8 = 127;
const CANNOT_RUN: u8 = 126;

pub(super) struct RunSpec<'a> {
    pub(super) command: &'a [OsString],
    pub(super) environment: Environment,
    pub(super) no_sampler: bool,
    pub(super) trace: &'a TraceArgs,
}

pub(crate) async fn run(daemon: &DaemonArgs, args: &RunArgs) -> Result<u8> {
    let environment = std::env::vars_os().collect();
    let job =
        RunSpec { command: &args.command, environment, no_sampler: args.no_sampler, trace: &args.trace };
    let report = async |session: Session| {
        if let Err(error) = session.finish().await {
            log(format_args!("{error:#}"));
        }
    };
    let (status, signals) = run_traced(&job, daemon, Daemon::get(daemon, Sudo::NoPrompt), report).await?;
    signals.repeat_interrupt();
    Ok(status)
}

/// Runs a job and returns its exit status as a shell would. If it was traced, `conclude` gets the session.
pub(super) async fn run_traced(
    args: &RunSpec<'_>,
    daemons: &DaemonArgs,
    daemon: impl Future<Output = Result<Daemon>>,
    conclude: impl AsyncFnOnce(Session),
) -> Result<(u8, Forwarder)> {
    // The child waits on this socket while it gets its probes. Closing the socket, or dying, lets it go.
    let address = unique_address("leakline/gate/");
    let gate = UnixListener::bind_addr(&address.socket()?)?;
    // This link works even if the user may not enter the folder that holds this program.
    let mut command = Command::new("/proc/self/exe");
    command
        .args(["launch", &address.to_string(), &Inherited::at_start().to_string(), "--"])
        .args(args.command);
    command.env_clear().envs(&args.environment);
    if args.environment.get(OsStr::new("PYTHONUNBUFFERED")).is_none_or(|value| value.is_empty()) {
        command.env("PYTHONUNBUFFERED", "1");
    }
    // These variables let the job's own marks find this program and its daemon.
    command.envs(std::env::current_exe().map(|program| ("LEAKLINE_PROGRAM", program)));
    command.envs(daemons.connect.first().map(|address| ("LEAKLINE_CONNECT", address.to_string())));
    command.envs(daemons.credentials.iter().map(|folder| ("LEAKLINE_CREDENTIALS", folder)));
    let warn =
        |error: &anyhow::Error| log(format_args!("{error:#}. The heap is left to the kernel's probes."));
    let sampler =
        if args.no_sampler { None } else { Sampler::prepare(&args.environment).inspect_err(warn).ok() };
    command.envs(sampler.iter().flat_map(|sampler| sampler.environment(&args.environment)));
    let mut child = command.spawn().context("cannot start the command")?;
    let pid = child.id().unwrap_or(0);
    let warn = |error: &io::Error| {
        log(format_args!("cannot pass signals on: {error}. Send them to the command itself."))
    };
    let signals = Forwarder::start(pid, args.command).inspect_err(warn).unwrap_or_default();
    watchdog::start(pid, &args.trace.alarm);

    let trace = async {
        let session = start(args, daemons, daemon, pid, sampler.as_ref()).await;
        let session =
            session.inspect_err(|error| log(format_args!("{error:#}. The command runs without tracing.")));
        line_start::set(Sharing::RunningJob);
        drop(gate);
        session.ok()
    };
    let job = async {
        let status = child.wait().await?;
        signals.job_ended(status.signal());
        line_start::set(Sharing::EndedJob);
        let code = status.code().or(status.signal().map(|signal| 128 + signal));
        Ok(code.map_or(FAILED, |code| code as u8))
    };
    Ok((follow(trace, job, conclude).await?, signals))
}

/// Follows the trace for as long as the job runs, and returns the job's status.
async fn follow(
    trace: impl Future<Output = Option<Session>>,
    job: impl Future<Output = Result<u8>>,
    conclude: impl AsyncFnOnce(Session),
) -> Result<u8> {
    let mut job = std::pin::pin!(job);
    let session = tokio::select! {
        session = trace => session,
        status = &mut job => return status,
    };
    let Some(mut session) = session else { return job.await };
    let early_status = tokio::select! {
        () = session.follow() => None,
        status = &mut job => Some(status),
    };
    if early_status.is_some() {
        let _ = tokio::time::timeout(DRAIN_TIMEOUT, session.follow()).await;
    }
    conclude(session).await;
    match early_status {
        Some(status) => status,
        None => job.await,
    }
}

async fn start(
    args: &RunSpec<'_>,
    daemons: &DaemonArgs,
    daemon: impl Future<Output = Result<Daemon>>,
    pid: u32,
    sampler: Option<&Sampler>,
) -> Result<Session> {
    let node = &Node::local();
    let options = SessionOptions { output: &args.trace.output, results: OutStream::Stderr, node, daemons };
    let recording = options.reserve_recording(pid).or_else(|error| {
        log(format_args!("{error:#}. This run is recorded under another name."));
        OutputFile::for_recording(None, false, pid, node)
    })?;
    let mut request = live::request(pid, args.trace)?;
    request.sampler_ring = sampler.map(Sampler::descriptor);
    request.command =
        args.command.iter().take(64).map(|word| word.to_string_lossy().chars().take(512).collect()).collect();
    let daemon = daemon.await?;
    let origin = || v1::Origin { machine: tracer_host::process::pid_space_id(), pid: std::process::id() };
    request.origin = daemon.address.is_tcp().then(origin);
    Session::open(live::start(daemon, request).await?, Some(recording), options).await
}

/// Runs in the child: waits for `run` to close the socket at `gate`, and then executes the command.
pub(crate) fn launch(gate: &Address, inherited: Inherited, command: &[OsString]) -> u8 {
    let _ = gate.socket().and_then(|gate| UnixStream::connect_addr(&gate)?.read(&mut [0]));
    let Some((program, arguments)) = command.split_first() else { return NOT_FOUND };
    let error = inherited.restore_in(std::process::Command::new(program).args(arguments)).exec();
    log(format_args!("cannot run {}: {error}. Check its name and its permissions", program.display()));
    if error.kind() == io::ErrorKind::NotFound { NOT_FOUND } else { CANNOT_RUN }
}
