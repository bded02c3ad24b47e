//! Implements `--on-limit`, which warns the job before it runs out of memory. It runs in the client, because
//! it needs no privileges and must work after the daemon has gone.

use std::ffi::OsStr;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Duration;

use rustix::process::Signal;
use signal_hook::low_level::signal_name;
use tracer_host::limits::MemoryLimits;
use tracer_host::process::{PidFd, ProcessTree, stat};
use tracer_model::{Headroom, Pid};

use crate::args::{DaemonArgs, OnLimitArgs};
use crate::terminal::log;
use crate::views::text::words::limit_name;

const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// The watchdog acts again only after memory use has fallen by this share of the limit.
const HYSTERESIS: f64 = 0.05;
/// These signals are meant to stop or continue the job, so they are sent even if it has no handler.
const NEED_NO_HANDLER: [Signal; 5] = [Signal::TERM, Signal::INT, Signal::KILL, Signal::STOP, Signal::CONT];

fn used_share(headroom: &Headroom) -> f64 {
    1.0 - headroom.free_bytes as f64 / headroom.limit_bytes as f64
}

/// Refuses to watch a job that may be on another machine.
pub(crate) fn ensure_local(daemons: &DaemonArgs, args: &OnLimitArgs) -> anyhow::Result<()> {
    anyhow::ensure!(
        args.on_limit.is_none() || daemons.connect.len() < 2 && !daemons.connect.iter().any(|it| it.is_tcp()),
        "--on-limit acts on the machine where leakline runs. Run it on the job's, without TCP"
    );
    Ok(())
}

/// Starts a thread that watches the job's limits until the job or this program ends.
pub(crate) fn start(pid: Pid, args: &OnLimitArgs) {
    let (Some(share), Some(job), args) = (args.on_limit, PidFd::open(pid), args.clone()) else { return };
    let watch = move || {
        let (limits, mut is_armed) = (MemoryLimits::of(pid), true);
        while !job.has_ended() {
            let shared = std::fs::File::open(tracer_host::process::proc_path(pid, "root"))
                .ok()
                .and_then(tracer_host::limits::shm_headroom);
            let headrooms = limits.headroom().into_iter().chain(shared);
            if let Some(headroom) = headrooms.max_by(|a, b| used_share(a).total_cmp(&used_share(b))) {
                if is_armed && used_share(&headroom) >= share {
                    let limit = limit_name(headroom.limit, headroom.limit_bytes);
                    log(format_args!("{:.0}% of {limit} is in use", 100.0 * used_share(&headroom)));
                    args.signal.into_iter().for_each(|signal| send(pid, signal));
                    args.exec.iter().for_each(|command| execute(command, pid, &headroom));
                }
                is_armed = used_share(&headroom) < share - if is_armed { 0.0 } else { HYSTERESIS };
            }
            std::thread::sleep(POLL_INTERVAL);
        }
    };
    if let Err(error) = std::thread::Builder::new().spawn(watch) {
        log(format_args!("cannot watch the limit: {error}. --on-limit has no effect"));
    }
}

/// Signals the job's root process, or its nearest descendants with a handler if it is a launcher without one.
fn send(root: Pid, signal: Signal) {
    let name = signal_name(signal.as_raw()).unwrap_or("the signal");
    let handles = |pid| stat(pid).is_some_and(|stat| stat.sigcatch >> (signal.as_raw() - 1) & 1 != 0);
    let mut pids = match NEED_NO_HANDLER.contains(&signal) || handles(root) {
        true => vec![root],
        false => ProcessTree::read(&[std::process::id()]).descendants(root, handles),
    };
    pids.retain(|&pid| pid == root || handles(pid));
    if pids.is_empty() {
        let reason = "the job has no handler for it, and might die of it";
        log(format_args!("{name} was not sent: {reason}. Install one, or use TERM"));
    }
    for (pid, handle) in pids.into_iter().filter_map(|pid| Some((pid, PidFd::open(pid)?))) {
        match handle.signal(signal) {
            Ok(()) => log(format_args!("sent {name} to pid {pid}")),
            Err(error) => {
                log(format_args!("cannot send {name} to pid {pid}: {error}. Run leakline as the job's owner"))
            }
        }
    }
}

fn execute(command: &OsStr, pid: Pid, headroom: &Headroom) {
    let variables =
        [("PID", pid.into()), ("LIMIT_BYTES", headroom.limit_bytes), ("FREE_BYTES", headroom.free_bytes)];
    let mut shell = Command::new("/bin/sh");
    shell.arg("-c").arg(command);
    shell.envs(variables.map(|(name, value)| (format!("LEAKLINE_{name}"), value.to_string())));
    // The command's output goes to stderr, because stdout may carry the report.
    match shell.stdin(Stdio::null()).stdout(std::io::stderr()).process_group(0).status() {
        Ok(status) if status.success() => {}
        Ok(status) => log(format_args!("the --exec command ended with {status}")),
        Err(error) => log(format_args!("cannot run the --exec command: {error}")),
    }
}
