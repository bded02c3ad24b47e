//! Reads a process's resident memory, its status and its relatives from `/proc`.

use std::collections::HashMap;
use std::fs::File;
use std::io::Read;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use procfs::process::{Process, Stat, StatFlags, Status};
use procfs::{FromBufRead, FromRead};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use tracer_model::Pid;

use crate::stat_file::StatFile;

/// The kernel's counters, in bytes. Pages that processes share count in each.
#[derive(Clone, Copy, Debug, Default)]
pub struct RssCounters {
    /// Anonymous, shared and swapped memory.
    pub bytes: u64,
    /// The shared part of `bytes`.
    pub shared: u64,
    /// The swapped part of `bytes`.
    pub swapped: u64,
    /// The most that has ever been resident, mapped files included.
    pub high_water: u64,
    /// How far `high_water` is above what is resident now.
    pub below_high_water: u64,
}

impl RssCounters {
    /// Returns `None` once the process has ended.
    pub fn of(pid: Pid) -> Option<Self> {
        Self::of_thread(pid).or_else(|| Self::of_thread(live_tid(pid)))
    }

    fn of_thread(tid: Pid) -> Option<Self> {
        let status = StatFile::read(format!("/proc/{tid}/status"));
        let high_water = status.kib(&["VmHWM:"])?;
        Some(Self {
            bytes: status.kib(&["RssAnon:", "RssShmem:", "VmSwap:"])?,
            shared: status.kib(&["RssShmem:"])?,
            swapped: status.kib(&["VmSwap:"])?,
            high_water,
            below_high_water: high_water.saturating_sub(status.kib(&["VmRSS:"])?),
        })
    }
}

/// Returns the id under which `/proc` shows a process's memory and files. That is its PID, or another
/// thread's id once its main thread has ended.
pub fn live_tid(pid: Pid) -> Pid {
    let other_thread = || thread_ids(pid).into_iter().find(|&tid| has_memory(tid));
    if has_memory(pid) { pid } else { other_thread().unwrap_or(pid) }
}

/// Returns the ids of a process's threads, the main thread first.
pub fn thread_ids(pid: Pid) -> Vec<Pid> {
    let threads = std::fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    threads.filter_map(|thread| thread.file_name().to_str()?.parse().ok()).collect()
}

/// Whether a thread has not yet given up its memory. Any user may ask this.
pub fn has_memory(tid: Pid) -> bool {
    let mut size = [b'0'];
    File::open(format!("/proc/{tid}/statm")).and_then(|mut file| file.read(&mut size)).is_ok()
        && size != *b"0"
}

/// Returns the path of one of a process's files in `/proc`, by way of [`live_tid`].
pub fn proc_path(pid: Pid, name: &str) -> String {
    format!("/proc/{}/{name}", live_tid(pid))
}

/// Whether all the process's threads have ended, so that it only waits for its parent.
pub fn is_zombie(stat: &Stat) -> bool {
    stat.state == 'Z' && stat.num_threads <= 1
}

/// Returns a process's share of anonymous, shared and swapped memory. The kernel stalls the process's mapping
/// calls while it counts, for about 10 ms per GiB.
pub fn pss_bytes(pid: Pid) -> Option<u64> {
    StatFile::read(proc_path(pid, "smaps_rollup")).kib(&["Pss_Anon:", "Pss_Shmem:", "SwapPss:"])
}

/// Returns the size of the library code that a process has mapped.
pub fn code_bytes(pid: Pid) -> Option<u64> {
    StatFile::read(proc_path(pid, "status")).kib(&["VmLib:"])
}

/// Returns the number of seccomp filters that confine this process, if there are any.
pub fn seccomp_filters() -> Option<u64> {
    let status = StatFile::read("/proc/self/status");
    // Before Linux 5.9 the file gives only the mode.
    status
        .sum(&["Seccomp_filters:"])
        .or(status.sum(&["Seccomp:"]).map(|mode| mode.min(1)))
        .filter(|&count| count > 0)
}

pub fn stat(pid: Pid) -> Option<Stat> {
    Process::new(pid as i32).ok()?.stat().ok()
}

/// Reads a task's `status`. The kernel cuts the task's name at 15 bytes, so the file need not be UTF-8.
pub fn status(pid: Pid) -> Option<Status> {
    let text = std::fs::read(format!("/proc/{pid}/status")).ok()?;
    Status::from_buf_read(String::from_utf8_lossy(&text).as_bytes()).ok()
}

/// Returns a process's command line, which is empty once the process has ended.
pub fn command(pid: Pid) -> Vec<String> {
    let text = std::fs::read(proc_path(pid, "cmdline")).unwrap_or_default();
    String::from_utf8_lossy(&text).split('\0').filter(|word| !word.is_empty()).map(str::to_owned).collect()
}

/// Returns the CPU time of all a process's threads: that outside the kernel, and that inside.
pub fn cpu_seconds(pid: Pid) -> Option<[f64; 2]> {
    stat(pid)
        .map(|stat| [stat.utime, stat.stime].map(|ticks| ticks as f64 / procfs::ticks_per_second() as f64))
}

/// Returns the seconds for which a process's main thread has run, and those for which it has waited for a core.
pub fn schedule_seconds(pid: Pid) -> Option<[f64; 2]> {
    let times = procfs::process::Schedstat::from_file(proc_path(pid, "schedstat")).ok()?;
    Some([times.sum_exec_runtime, times.run_delay].map(|nanoseconds| nanoseconds as f64 / 1e9))
}

/// Whether a process still runs the program that it was forked with.
pub fn is_fork(stat: &Stat) -> bool {
    stat.flags & StatFlags::PF_FORKNOEXEC.bits() != 0
}

/// Yields a process, then its parent, and so on.
pub fn ancestors(pid: Pid) -> impl Iterator<Item = Pid> {
    const MAX_DEPTH: usize = 256;
    std::iter::successors(Some(pid), |&pid| Some(stat(pid)?.ppid as Pid)).take(MAX_DEPTH)
}

/// Returns text that two processes share only if they are in the same PID namespace of the same boot.
pub fn pid_space_id() -> String {
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    format!("{} {}", boot.trim(), std::fs::read_link("/proc/self/ns/pid").unwrap_or_default().display())
}

/// The living processes, by parent.
pub struct ProcessTree(HashMap<Pid, Vec<Pid>>);

impl ProcessTree {
    /// Reads all processes except those in `left_out`.
    pub fn read(left_out: &[Pid]) -> Self {
        let mut children: HashMap<Pid, Vec<Pid>> = HashMap::new();
        let all = procfs::process::all_processes().into_iter().flatten();
        for stat in all.filter_map(|process| process.ok()?.stat().ok()) {
            if !is_zombie(&stat) && !left_out.contains(&(stat.pid as Pid)) {
                children.entry(stat.ppid as Pid).or_default().push(stat.pid as Pid);
            }
        }
        Self(children)
    }

    /// Returns the descendants of `root`, parents first, without those below a process for which `stops` is
    /// true.
    pub fn descendants(&self, root: Pid, mut stops: impl FnMut(Pid) -> bool) -> Vec<Pid> {
        let children = |pid| self.0.get(&pid).into_iter().flatten().copied();
        let (mut found, mut next) = (children(root).collect::<Vec<_>>(), 0);
        // A PID that was reused during the reading could close a loop.
        let most = self.0.values().map(Vec::len).sum();
        while let Some(&pid) = found.get(next).filter(|_| next < most) {
            if !stops(pid) {
                found.extend(children(pid));
            }
            next += 1;
        }
        found
    }
}

/// Refers to one process, even after its PID is reused.
pub struct PidFd(OwnedFd);

impl From<OwnedFd> for PidFd {
    fn from(descriptor: OwnedFd) -> Self {
        Self(descriptor)
    }
}

impl AsFd for PidFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl PidFd {
    /// Returns `None` if there is no such process.
    pub fn open(pid: Pid) -> Option<Self> {
        let pid = rustix::process::Pid::from_raw(pid.try_into().ok()?)?;
        pidfd_open(pid, PidfdFlags::empty()).ok().map(Self)
    }

    /// Whether all the process's threads have ended.
    pub fn has_ended(&self) -> bool {
        self.ends_within(Duration::ZERO)
    }

    /// Waits for the process to end. A signal can cut the wait short.
    pub fn ends_within(&self, timeout: Duration) -> bool {
        poll(&mut [PollFd::new(&self.0, PollFlags::IN)], Timespec::try_from(timeout).ok().as_ref())
            .is_ok_and(|ready| ready > 0)
    }

    pub fn signal(&self, signal: Signal) -> std::io::Result<()> {
        Ok(pidfd_send_signal(self.0.as_fd(), signal)?)
    }
}
