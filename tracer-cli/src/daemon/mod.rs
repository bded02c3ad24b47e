//! Finds a running daemon, or starts a private one that serves only this client.

pub(crate) mod hosts;
mod tcp;

use std::collections::BTreeSet;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::path::PathBuf;
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use hyper_util::rt::TokioIo;
use leakline_proto::address::{self, Address};
use leakline_proto::v1::tracer_client::TracerClient;
use rustix::process::geteuid;
use tokio::net::UnixStream;
use tokio::process::{Child, Command};
use tonic::transport::Endpoint;

use crate::args::DaemonArgs;
use crate::terminal::log;
pub(crate) use hosts::add_hosts;
pub(crate) use tcp::Client;
use tcp::{Bearer, RPC_TIMEOUT};

/// The prefix by which `mark` and `detach` find the sockets of private daemons. The sockets are abstract, so
/// they need no directory that both root and the user trust, and leave nothing behind.
const PRIVATE_PREFIX: &str = "leakline/daemon/";
const EXIT_TIMEOUT: Duration = Duration::from_secs(10);

/// Whether sudo may ask for a password. `run` never asks, because its sampler works without root.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Sudo {
    Prompt,
    NoPrompt,
}

/// A connection to a daemon. If the daemon is private, dropping this ends it.
pub(crate) struct Daemon {
    pub(crate) client: Client,
    pub(crate) address: Address,
    private: Option<Child>,
}

/// Returns a random socket name, so that nobody else can take it first.
pub(crate) fn unique_address(prefix: &str) -> Address {
    Address::Abstract(format!("{prefix}{:016x}", RandomState::new().hash_one(std::process::id())))
}

/// Turns a failed request into the daemon's own message, without gRPC's wrapping.
pub(crate) fn rpc_error(status: tonic::Status) -> anyhow::Error {
    match std::error::Error::source(&status) {
        Some(_) => anyhow!(
            "the daemon stopped answering. See its log and the network; a private one logs more with -v"
        ),
        None => anyhow!("{}", status.message()),
    }
}

async fn connect(address: &Address) -> io::Result<Client> {
    let stream = std::os::unix::net::UnixStream::connect_addr(&address.socket()?)?;
    stream.set_nonblocking(true)?;
    let stream = UnixStream::from_std(stream)?;
    if ![0, geteuid().as_raw()].contains(&stream.peer_cred()?.uid()) {
        return Err(io::Error::other("it belongs to another user"));
    }
    let mut stream = Some(TokioIo::new(stream));
    let connector = tower::service_fn(move |_| {
        std::future::ready(stream.take().ok_or(io::Error::from(io::ErrorKind::NotConnected)))
    });
    let endpoint = Endpoint::from_static("http://localhost").timeout(RPC_TIMEOUT);
    let channel = endpoint.connect_with_connector(connector).await.map_err(io::Error::other)?;
    Ok(TracerClient::with_interceptor(channel, Bearer::default()))
}

/// Connects to every daemon that may have this user's traces: the chosen ones, or else this machine's.
pub(crate) async fn all(args: &DaemonArgs) -> Vec<(Address, Result<Daemon>)> {
    if !args.connect.is_empty() {
        let reach = async |address: &Address| (address.clone(), Daemon::at(address, args).await);
        return futures_util::future::join_all(args.connect.iter().map(reach)).await;
    }
    let sockets = String::from_utf8_lossy(&std::fs::read("/proc/net/unix").unwrap_or_default()).into_owned();
    let names = sockets.lines().filter_map(|line| line.rsplit_once(" @")).map(|(_, name)| name);
    let names: BTreeSet<_> = names.filter(|name| name.starts_with(PRIVATE_PREFIX)).collect();
    let private = names.into_iter().map(|name| Address::Abstract(name.into()));
    let mut daemons = Vec::new();
    for address in private.chain(address::SYSTEM.parse()) {
        if let Ok(daemon) = Daemon::at(&address, args).await {
            daemons.push((address, Ok(daemon)));
        }
    }
    daemons
}

impl Daemon {
    pub(crate) async fn at(address: &Address, args: &DaemonArgs) -> Result<Self> {
        let advice = "Start `leaklined --listen` there, or leave out --connect and LEAKLINE_CONNECT";
        let client = match address {
            Address::Tcp(host, _) => tcp::connect(address, host, args).await?,
            _ => connect(address)
                .await
                .map_err(|error| anyhow!("cannot reach a daemon at {address}: {error}. {advice}"))?,
        };
        Ok(Self { client, address: address.clone(), private: None })
    }

    /// Connects to the daemon that the flags name, or else to the system's daemon if that is running.
    pub(crate) async fn running(args: &DaemonArgs) -> Result<Option<Self>> {
        match &args.connect[..] {
            [] => Ok(Self::at(&address::SYSTEM.parse()?, args).await.ok()),
            [address] => Self::at(address, args).await.map(Some),
            _ => bail!(
                "a command starts on one machine, so it takes one daemon. For several nodes, use `leakline attach`"
            ),
        }
    }

    /// Connects as [`Self::running`] does, or else starts a private daemon, as root if possible.
    pub(crate) async fn get(args: &DaemonArgs, sudo: Sudo) -> Result<Self> {
        if let Some(daemon) = Self::running(args).await? {
            return Ok(daemon);
        }
        let (program, address) = (program()?, unique_address(PRIVATE_PREFIX));
        let elevated = if geteuid().is_root() { None } else { sudo_command(&program, sudo).await };
        let mut command = elevated.unwrap_or_else(|| Command::new(&program));
        command.args(["--private", "--listen", &address.to_string()]).args((0..args.verbose).map(|_| "-v"));
        // sudo does not pass the environment on.
        command.args(
            std::env::var_os("LEAKLINE_SPOOL_DIR").into_iter().flat_map(|it| ["--spool-dir".into(), it]),
        );
        // In a process group of their own, the daemon and sudo neither touch the terminal nor receive Ctrl-C.
        let spawned = command.stdin(Stdio::piped()).stdout(Stdio::null()).process_group(0).spawn();
        let mut child = spawned.with_context(|| format!("cannot start {}", program.display()))?;
        let (deadline, shown) = (Instant::now() + RPC_TIMEOUT, program.display());
        loop {
            if let Ok(client) = connect(&address).await {
                return Ok(Self { client, address, private: Some(child) });
            }
            if let Some(status) = child.try_wait()? {
                bail!(
                    "{shown} ended as it started ({status}). Check that it is the same version as leakline"
                );
            }
            ensure!(Instant::now() < deadline, "{shown} did not start listening. Try it with -v");
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    }

    /// Connects again after this process has changed its user, so that the daemon sees the new one.
    pub(crate) async fn reconnect(&mut self, args: &DaemonArgs) -> Result<()> {
        self.client = Self::at(&self.address, args).await?.client;
        Ok(())
    }

    /// Returns another handle on the connection. Dropping the handle does not end a private daemon.
    pub(crate) fn clone_handle(&self) -> Self {
        Self { client: self.client.clone(), address: self.address.clone(), private: None }
    }

    pub(crate) fn is_private(&self) -> bool {
        self.private.is_some()
    }

    /// Ends a private daemon, and waits for it.
    pub(crate) async fn close(&mut self) {
        if let Some(child) = &mut self.private {
            // Waiting closes the daemon's stdin, which tells it to exit.
            let _ = tokio::time::timeout(EXIT_TIMEOUT, child.wait()).await;
        }
    }
}

/// Finds `leaklined` beside this program or on the PATH.
fn program() -> Result<PathBuf> {
    let beside = std::env::current_exe().ok().and_then(|program| Some(program.parent()?.to_owned()));
    let path = std::env::var_os("PATH").unwrap_or_default();
    // The daemon is about to run as root, so the working directory is not searched.
    let folders =
        beside.into_iter().chain(std::env::split_paths(&path).filter(|folder| folder.is_absolute()));
    let found = folders.map(|folder| folder.join("leaklined")).find(|program| program.is_file());
    found.context("cannot find leaklined beside leakline or on the PATH. Install both programs")
}

/// Returns a command that runs the daemon through sudo, if the user is allowed to.
async fn sudo_command(program: &PathBuf, mode: Sudo) -> Option<Command> {
    let sudo = || {
        let mut command = Command::new("sudo");
        command.args(["-n", "--"]).arg(program);
        command
    };
    let allowed =
        || sudo().arg("--version").stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).status();
    if !allowed().await.ok()?.success() {
        std::fs::File::open("/dev/tty").ok().filter(|_| mode == Sudo::Prompt)?;
        log("probes need root, so the daemon alone is started through sudo");
        Command::new("sudo").arg("-v").status().await.ok()?;
        allowed().await.ok().filter(|status| status.success())?;
    }
    Some(sudo())
}
