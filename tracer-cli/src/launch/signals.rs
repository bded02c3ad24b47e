//! Passes on the signals that were meant for the job but reached only leakline, its parent.
//!
//! A signal does not say whether it was sent to one process or to many. So a second child, the monitor, does nothing
//! but collect signals. It shares the job's process group, cgroup and command line, and whatever reaches it has
//! reached the job too.

use std::ffi::OsString;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

use libc::{SIGBUS, SIGCHLD, SIGINT, SIGPIPE, SIGTSTP, SIGTTIN, SIGTTOU, SIGXCPU, SIGXFSZ};
use nix::sys::signal::{SigSet, SigmaskHow};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithOrigin;
use tracer_host::process::{PidFd, stat};
use tracer_model::Pid;

use super::inherited;

/// A scheduler may signal a job's processes one by one, and has this long to reach the monitor.
const GRACE: Duration = Duration::from_millis(100);
/// For this long, a signal that the monitor has collected can explain one that reaches leakline later.
const MEMORY: Duration = Duration::from_secs(1);
/// leakline leaves these alone: its own faults and children, and the signals with which a terminal stops a group.
const NOT_CAUGHT: [i32; 5] = [SIGBUS, SIGCHLD, SIGTSTP, SIGTTIN, SIGTTOU];
/// When the kernel raises one of these, it is about leakline's own writes or CPU time.
const ABOUT_ONESELF: [i32; 3] = [SIGPIPE, SIGXCPU, SIGXFSZ];

/// A signal's number, and the PID of its sender, which is 0 for the kernel.
type Delivery = (i32, Pid);

/// The monitor's process. It ends when this is dropped, or when leakline ends.
pub(crate) struct Monitor(Child);

impl Monitor {
    pub(crate) fn start(job: &[OsString]) -> io::Result<Self> {
        // Its name must not contain leakline's, or `pkill leakline` would seem to have reached the job.
        let mut command = Command::new("/proc/self/exe");
        command.arg0("signal-monitor").args(["monitor-signals", "--"]).args(job);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
        // It inherits the mask, so that no signal can end it as it starts.
        let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
        let child = command.spawn();
        mask.thread_set_mask()?;
        child.map(Self)
    }

    /// Returns what the monitor has received since the last call.
    fn collect(&mut self) -> Option<Vec<Delivery>> {
        let mut line = String::new();
        self.0.stdin.as_mut()?.write_all(b"\n").ok()?;
        BufReader::new(self.0.stdout.as_mut()?).read_line(&mut line).ok()?;
        serde_json::from_str(&line).ok()
    }
}

/// Runs in the monitor: answers each byte of input with a line that lists the pending signals.
pub(crate) fn monitor() -> anyhow::Result<u8> {
    let pending = SignalFd::with_flags(&SigSet::all(), SfdFlags::SFD_NONBLOCK)?;
    while io::stdin().read(&mut [0])? > 0 {
        let signals = std::iter::from_fn(|| pending.read_signal().ok()?);
        let deliveries = Vec::<Delivery>::from_iter(signals.map(|it| (it.ssi_signo as i32, it.ssi_pid)));
        writeln!(io::stdout(), "{}", serde_json::to_string(&deliveries)?)?;
    }
    Ok(0)
}

/// Catches every signal that can be caught, and forwards it to the child `pid` unless that has received it too.
/// The returned flag says whether leakline has been sent SIGINT.
pub(crate) fn forward(pid: Pid, mut monitor: Monitor) -> io::Result<Arc<AtomicBool>> {
    let job = PidFd::open(pid).ok_or_else(io::Error::last_os_error)?;
    let is_caught =
        |signal: &i32| !NOT_CAUGHT.contains(signal) && !signal_hook::consts::FORBIDDEN.contains(signal);
    let all = (1..32).chain(libc::SIGRTMIN()..=inherited::LAST_SIGNAL);
    let (mut signals, was_interrupted) =
        (SignalsInfo::<WithOrigin>::new(all.filter(is_caught))?, Arc::default());
    signal_hook::flag::register(SIGINT, Arc::clone(&was_interrupted))?;
    std::thread::Builder::new().spawn(move || {
        // A signal that the job inherits as blocked may be one that it waits for.
        let _ = SigSet::empty().thread_set_mask();
        let mut collected = Vec::<(Delivery, Instant)>::new();
        loop {
            let mut origins = Vec::from_iter(signals.wait());
            std::thread::sleep(GRACE);
            origins.extend(signals.pending());
            let own = origins.iter().map(|it| (it.signal, it.process.map_or(0, |sender| sender.pid as Pid)));
            collected.retain(|(_, time)| time.elapsed() < MEMORY);
            collected
                .extend(monitor.collect().into_iter().flatten().map(|delivery| (delivery, Instant::now())));
            let (own, has_left) = (Vec::from_iter(own), has_left_own_group(pid));
            for delivery @ &(signal, sender) in &own {
                let is_own = sender == std::process::id() || sender == 0 && ABOUT_ONESELF.contains(&signal);
                let is_shared = !has_left && collected.iter().any(|(other, _)| other == delivery);
                if !is_own && !is_shared && sender != pid {
                    let _ = job.signal(inherited::signal(signal));
                }
            }
            collected.retain(|(delivery, _)| !own.contains(delivery));
        }
    })?;
    Ok(was_interrupted)
}

/// Whether the job has made a group of its own, while leakline leads the one that it left. Without leakline the job
/// would be that leader, and the group's signals would still reach it.
fn has_left_own_group(job: Pid) -> bool {
    let own = std::process::id();
    let group = |pid| stat(pid).map(|stat| stat.pgrp as Pid);
    group(own) == Some(own) && group(job) != Some(own)
}
