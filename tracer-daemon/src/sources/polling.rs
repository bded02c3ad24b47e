//! Follows a job by reading `/proc`, where the daemon may not place kernel probes.

use rustc_hash::FxHashMap;
use tracer_host::limits::MemoryLimits;
use tracer_host::process::{PidFd, RssCounters};
use tracer_model::{Notice, NoticeCode, Pid};

use crate::epochs::log::LogFile;
use crate::process::root::RootProcess;

/// All of `/proc` is scanned for new children this often.
const SCAN_NS: u64 = 1_000_000_000;
/// A large process can take this long to end after it is killed.
const EXIT_DELAY_NS: u64 = 10_000_000_000;

pub(crate) struct Polling {
    limits: MemoryLimits,
    /// The kernel's count of out-of-memory kills, and the time of a kill that no ended process accounts for yet.
    kills: (u64, Option<u64>),
    resident: FxHashMap<Pid, u64>,
    /// These tell that a process has ended even if another has its PID by the next poll.
    handles: FxHashMap<Pid, Option<PidFd>>,
    scanned_ns: u64,
    /// The root's stdout and stderr by descriptor, where they are files and no sampler reports the writes.
    pub(crate) output_files: Vec<(u32, LogFile)>,
}

/// What has happened since the last poll.
#[derive(Default)]
pub(crate) struct Changes {
    /// The change in the resident bytes of each living process.
    pub(crate) resident: Vec<(Pid, i64)>,
    /// Each process that has ended, and whether it was killed for memory.
    pub(crate) ended: Vec<(Pid, bool)>,
    pub(crate) is_scan_due: bool,
}

impl Polling {
    pub(crate) fn new(root: Pid, is_sampled: bool) -> Self {
        let open = |number| Some((number, LogFile::output(number)?));
        let mut output_files = Vec::from_iter((1..=2).filter(|_| !is_sampled).filter_map(open));
        output_files.dedup_by_key(|(_, log)| log.identity());
        let limits = MemoryLimits::of(root);
        let kills = (limits.oom_kills().unwrap_or(0), None);
        Self {
            kills,
            limits,
            resident: FxHashMap::default(),
            handles: FxHashMap::default(),
            scanned_ns: 0,
            output_files,
        }
    }

    pub(crate) fn poll(
        &mut self,
        pids: impl Iterator<Item = Pid>,
        root: &RootProcess,
        now_ns: u64,
    ) -> Changes {
        let mut known = std::mem::take(&mut self.handles);
        self.handles =
            pids.map(|pid| (pid, known.remove(&pid).unwrap_or_else(|| PidFd::open(pid)))).collect();
        let read = |(&pid, handle): (&Pid, &Option<PidFd>)| {
            (pid, RssCounters::of(pid).filter(|_| handle.as_ref().is_none_or(|it| !it.has_ended())))
        };
        let counters = Vec::from_iter(self.handles.iter().map(read));
        if let Some(kills) = self.limits.oom_kills().filter(|&kills| kills > self.kills.0) {
            self.kills = (kills, Some(now_ns));
        }
        let mut changes = Changes { is_scan_due: now_ns >= self.scanned_ns + SCAN_NS, ..Changes::default() };
        self.scanned_ns = if changes.is_scan_due { now_ns } else { self.scanned_ns };
        for (pid, counters) in counters {
            match counters {
                Some(RssCounters { bytes, .. }) => {
                    let before = self.resident.insert(pid, bytes).unwrap_or(bytes);
                    changes.resident.push((pid, bytes as i64 - before as i64));
                }
                // A large process gives up its memory well before it has ended.
                None if pid == root.pid && !root.has_ended() => {}
                None => {
                    self.handles.remove(&pid);
                    changes.ended.push((pid, self.was_oom_killed(pid, now_ns)))
                }
            }
        }
        changes
    }

    /// Whether a process that has ended was killed for memory. The kernel kills the largest process.
    fn was_oom_killed(&mut self, pid: Pid, now_ns: u64) -> bool {
        let own = self.resident.remove(&pid);
        own >= self.resident.values().copied().max()
            && self.kills.1.take().is_some_and(|when| now_ns < when + EXIT_DELAY_NS)
    }
}

/// Says what a trace without kernel probes cannot see, and why it has none.
pub(crate) fn notice(cause: &str, is_sampled: bool) -> Notice {
    let unseen = match is_sampled {
        true => {
            "page cache, raw system calls, and the lines that use a GPU or copy or fill pages are not seen"
        }
        false => "this names the variable and the line that keep memory, but not the line that allocates it",
    };
    NoticeCode::NoProbes
        .with(format!("Without kernel probes, {unseen}. Cause: {}.", cause.trim_end_matches('.')))
}

/// Says why the job's own user may not read its memory, and what to do about it.
pub(crate) fn unreadable_notice() -> Notice {
    let scope = std::fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
    let remedy = match scope.trim() {
        "1" => {
            "The kernel's Yama setting lets only a process's ancestors read it. Start the job with `leakline run`, \
             attach with sudo, or have an administrator run `sysctl kernel.yama.ptrace_scope=0`"
        }
        _ => {
            "A container or a security module forbids it. Attach from inside the job's container and give that \
             the capability SYS_PTRACE, attach as root on the host, or start the job with `leakline run`"
        }
    };
    let message = format!(
        "The job's memory cannot be read, so only its size is followed and no line is named. {remedy}."
    );
    NoticeCode::HeapUnseen.with(message)
}
