//! Runs the monitor: a second child of `run`, which does nothing but collect signals.
//!
//! A signal does not say whether it was sent to one process or to many. The monitor shares the job's process group,
//! cgroup and arguments, but neither leakline's name nor its program. So whatever reaches it has reached the job too.

use std::ffi::OsString;
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, parent_id};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use nix::sys::signal::{SigSet, SigmaskHow};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use procfs::process::{MMapPath, Process};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Signal, getpgid, getpgrp, getppid, kill_process, setpgid};
use tracer_host::process::{stat, status};
use tracer_model::Pid;

/// For this long, a signal that the monitor has collected can explain one that leakline receives.
pub(super) const MEMORY: Duration = Duration::from_secs(1);
const POLL_INTERVAL: Duration = Duration::from_millis(200);

/// A signal's number, and the PID of its sender, which is 0 for the kernel.
pub(super) type Delivery = (i32, Pid);

/// Ends the monitor when dropped. It also ends by itself when leakline does.
pub(super) struct MonitorProcess(Child);

impl Drop for MonitorProcess {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

pub(super) struct Monitor {
    pid: rustix::process::Pid,
    socket: BufReader<UnixStream>,
}

/// Returns the dynamic loader that has loaded this program.
fn loader() -> Option<PathBuf> {
    let own = Process::myself().ok()?;
    let base = *own.auxv().ok()?.get(&libc::AT_BASE)?;
    let map = own.maps().ok()?.into_iter().find(|map| map.address.0 == base)?;
    if let MMapPath::Path(path) = map.pathname { path.exists().then_some(path) } else { None }
}

impl Monitor {
    pub(super) fn start(job: Pid, words: &[OsString]) -> io::Result<(Self, MonitorProcess)> {
        // Started through the loader, it is not found by `pidof leakline` or by `killall` with leakline's path.
        let (own, loader) = (PathBuf::from(format!("/proc/{}/exe", std::process::id())), loader());
        let mut command = Command::new(loader.as_ref().unwrap_or(&own));
        command.arg0("signal-monitor").args(loader.and(Some(own)));
        command.args(["monitor-signals", &job.to_string(), "--"]).args(words);
        let (socket, far) = UnixStream::pair()?;
        socket.set_read_timeout(Some(POLL_INTERVAL))?;
        command.stdin(OwnedFd::from(far)).stdout(Stdio::null()).stderr(Stdio::null());
        // It inherits the mask, so that no signal can end it as it starts.
        let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
        let child = command.spawn();
        mask.thread_set_mask()?;
        child.map(|child| {
            (
                Self { pid: rustix::process::Pid::from_child(&child), socket: BufReader::new(socket) },
                MonitorProcess(child),
            )
        })
    }

    /// Returns what the monitor has lately received, since the last call.
    pub(super) fn collect(&mut self) -> Option<Vec<Delivery>> {
        let mut line = String::new();
        self.socket.get_mut().write_all(b"\n").ok()?;
        while self.socket.read_line(&mut line).is_err_and(|error| error.kind() == ErrorKind::WouldBlock) {
            // It may have been stopped with the whole group, of which only leakline was continued.
            let _ = kill_process(self.pid, Signal::CONT);
        }
        serde_json::from_str(&line).ok()
    }
}

/// Runs in the monitor: answers each byte of input with a line that lists the signals.
pub(crate) fn run(job: Pid) -> anyhow::Result<u8> {
    let mut socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let signals = SignalFd::with_flags(&SigSet::all(), SfdFlags::SFD_NONBLOCK)?;
    let (mut collected, timeout) = (Vec::<(Delivery, Instant)>::new(), Timespec::try_from(POLL_INTERVAL)?);
    loop {
        let mut sources = [PollFd::new(&socket, PollFlags::IN), PollFd::new(&signals, PollFlags::IN)];
        let is_asked = poll(&mut sources, Some(&timeout)).is_ok() && !sources[0].revents().is_empty();
        let new = std::iter::from_fn(|| signals.read_signal().ok()?);
        collected.extend(new.map(|it| ((it.ssi_signo as i32, it.ssi_pid), Instant::now())));
        if is_asked {
            let deliveries = Vec::from_iter(collected.drain(..).map(|(delivery, _)| delivery));
            socket.read_exact(&mut [0])?;
            writeln!(socket, "{}", serde_json::to_string(&deliveries)?)?;
        }
        collected.retain_mut(|((signal, _), time)| {
            // While leakline is stopped, its own copy waits.
            if status(parent_id()).is_some_and(|parent| parent.shdpnd >> (*signal - 1) & 1 != 0) {
                *time = Instant::now();
            }
            time.elapsed() < MEMORY
        });
        follow_group(job);
    }
}

/// Leaves leakline's group when the job has, if leakline leads it. Without leakline the job would be that leader,
/// and the group's signals would still reach it, so from then on they must be forwarded.
fn follow_group(job: Pid) -> Option<()> {
    let (leader, own) = (getppid()?, getpgrp());
    let wanted =
        rustix::process::Pid::from_raw(stat(job).filter(|_| getpgid(Some(leader)) == Ok(leader))?.pgrp)?;
    // A group in another session cannot be joined.
    (wanted != own).then(|| setpgid(None, Some(wanted)).or_else(|_| setpgid(None, None)).ok())?
}
