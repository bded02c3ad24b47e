//! Passes on the signals that were meant for the job but reached only leakline, its parent.

use std::ffi::OsString;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use libc::{SIGBUS, SIGCHLD, SIGINT, SIGPIPE, SIGTSTP, SIGTTIN, SIGTTOU, SIGXCPU, SIGXFSZ};
use nix::sys::signal::SigSet;
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithOrigin;
use tracer_model::Pid;

use super::inherited;
use super::monitor::{Delivery, MEMORY, Monitor, MonitorProcess};

/// A scheduler may signal a job's processes one by one, and has this long to reach the monitor.
const GRACE: Duration = Duration::from_millis(100);
/// leakline leaves these alone: its own faults and children, and the signals with which a terminal stops a group.
const NOT_CAUGHT: [i32; 5] = [SIGBUS, SIGCHLD, SIGTSTP, SIGTTIN, SIGTTOU];
/// When the kernel raises one of these, it is about leakline's own writes or CPU time.
const ABOUT_ONESELF: [i32; 3] = [SIGPIPE, SIGXCPU, SIGXFSZ];

#[derive(Default)]
pub(crate) struct Forwarder {
    was_interrupted: Arc<AtomicBool>,
    has_ended: Arc<AtomicBool>,
    _monitor: Option<MonitorProcess>,
}

impl Forwarder {
    /// Catches every signal that can be caught, and forwards it to the child `pid` unless that has received it too.
    /// `words` are the child's command.
    pub(crate) fn start(pid: Pid, words: &[OsString]) -> io::Result<Self> {
        let (mut monitor, process) = Monitor::start(pid, words)?;
        let forwarder = Self { _monitor: Some(process), ..Self::default() };
        let is_caught =
            |signal: &i32| !NOT_CAUGHT.contains(signal) && !signal_hook::consts::FORBIDDEN.contains(signal);
        let all = (1..32).chain(libc::SIGRTMIN()..=inherited::LAST_SIGNAL);
        let mut signals = SignalsInfo::<WithOrigin>::new(all.filter(is_caught))?;
        signal_hook::flag::register(SIGINT, forwarder.was_interrupted.clone())?;
        let (job, has_ended) = (rustix::process::Pid::from_raw(pid as i32), forwarder.has_ended.clone());
        std::thread::Builder::new().spawn(move || {
            // A signal that the job inherits as blocked may be one that it waits for.
            let _ = SigSet::empty().thread_set_mask();
            let mut collected = Vec::<(Delivery, Instant)>::new();
            loop {
                let mut origins = Vec::from_iter(signals.wait());
                std::thread::sleep(GRACE);
                origins.extend(signals.pending());
                let own =
                    origins.iter().map(|it| (it.signal, it.process.map_or(0, |sender| sender.pid as Pid)));
                let own = Vec::from_iter(own);
                collected.retain(|(_, time)| time.elapsed() < MEMORY);
                collected.extend(
                    monitor.collect().into_iter().flatten().map(|delivery| (delivery, Instant::now())),
                );
                for delivery @ &(signal, sender) in &own {
                    let is_own =
                        sender == std::process::id() || sender == 0 && ABOUT_ONESELF.contains(&signal);
                    let is_new =
                        !is_own && sender != pid && collected.iter().all(|(other, _)| other != delivery);
                    if let Some(job) = job.filter(|_| is_new && !has_ended.load(Ordering::SeqCst)) {
                        let _ = rustix::process::kill_process(job, inherited::signal(signal));
                    }
                }
                collected.retain(|(delivery, _)| !own.contains(delivery));
            }
        })?;
        Ok(forwarder)
    }

    /// Stops the forwarding, since the job has been reaped and its PID can be reused. A SIGINT that did not kill
    /// the job is forgotten.
    pub(crate) fn job_ended(&self, signal: Option<i32>) {
        self.has_ended.store(true, Ordering::SeqCst);
        self.was_interrupted.fetch_and(signal == Some(SIGINT), Ordering::SeqCst);
    }

    /// After Ctrl-C, a shell ends its loop or script only if the command has died of the signal. So leakline does, if
    /// the job did or had ended already.
    pub(crate) fn repeat_interrupt(self) {
        let was_interrupted = self.was_interrupted.load(Ordering::SeqCst);
        drop(self);
        if was_interrupted {
            inherited::die_of_interrupt();
        }
    }
}
