//! Follows the processes of a job as they start, fork, replace their programs and end.

use rustc_hash::FxHashMap;
use tracer_common::config::MAX_PROCESSES;
use tracer_host::process::{ProcessTree, code_bytes, has_memory, is_fork, live_tid, stat};
use tracer_model::{Member, Notice, NoticeCode, Pid};

use super::blind_spots::{self, check_process};
use super::prober::{EpochCall, Prober};
use super::process::Process;
use super::roles::Roles;
use crate::epochs::buffer::StdoutBuffer;
use crate::libraries::code_map::Libraries;
use crate::measure::MeasureTarget;
use crate::process::files;
use crate::sources::kernel::Controls;

/// A child gets heap probes once it has lived this long. Until then only its mappings are followed.
const PROBE_DELAY_NS: u64 = 250_000_000;
pub(crate) const BRIEF_NS: u64 = 10_000_000;

/// The handles through which the kernel's probes are configured and placed.
pub(crate) struct KernelProbes {
    pub(crate) controls: Controls,
    pub(crate) prober: Prober,
    /// Whether the probes on the function that starts epochs are only there in case they find a DataLoader's.
    pub(super) is_for_loader: bool,
}

impl KernelProbes {
    pub(crate) fn start(epoch_call: EpochCall) -> anyhow::Result<Self> {
        let is_for_loader = matches!(epoch_call, EpochCall::Loader);
        Ok(Self { controls: Controls::default(), is_for_loader, prober: Prober::start(epoch_call)? })
    }
}

pub(crate) struct Job {
    pub(crate) root: Pid,
    /// The daemon, its workers and its client are never traced, or their own work would come back as events.
    own_pids: Vec<Pid>,
    pub(crate) processes: FxHashMap<Pid, Process>,
    pub(crate) libraries: Libraries,
    /// This is `None` where the daemon lacks the privileges for probes.
    pub(crate) kernel: Option<KernelProbes>,
    /// Whether the job's programs may turn out to have loaded the sampler.
    pub(crate) expects_sampler: bool,
    /// Whether heap probes are on only in windows.
    pub(crate) is_throttled: bool,
    /// Whether the budget has ended the probes on pinned tensors.
    pub(super) skips_pinned: bool,
    pub(super) skips_loader: bool,
    pub(crate) untraced_processes: u64,
    /// Counts the processes that have ended within [`BRIEF_NS`] of their start, since this was last reset.
    pub(crate) brief_processes: u32,
    roles: Roles,
    /// The notices and the roles that have not been published yet.
    pub(crate) notices: Vec<Notice>,
    pub(crate) members: Vec<Member>,
}

impl Job {
    pub(crate) fn new(root: Pid, client_pid: Option<Pid>) -> Self {
        Self {
            root,
            own_pids: client_pid.into_iter().chain([std::os::unix::process::parent_id()]).collect(),
            processes: FxHashMap::default(),
            libraries: Libraries::default(),
            kernel: None,
            expects_sampler: false,
            is_throttled: false,
            skips_pinned: false,
            skips_loader: false,
            untraced_processes: 0,
            brief_processes: 0,
            roles: Roles::default(),
            notices: Vec::new(),
            members: Vec::new(),
        }
    }

    /// Scans `/proc` for the root's descendants.
    pub(crate) fn descendants(&self) -> Vec<Pid> {
        ProcessTree::read(&self.own_pids).descendants(self.root, |_| false)
    }

    /// Checks that a process may be read, and lets go of it if not, as after it has run a setuid program.
    pub(crate) fn admit(&mut self, pid: Pid) -> bool {
        if !self.processes.contains_key(&pid) {
            files::forget(pid);
        }
        let is_allowed = files::may_read(pid);
        if !is_allowed {
            self.kernel.iter_mut().for_each(|kernel| kernel.controls.remove_process(pid));
            let message = format!(
                "Process {pid} has privileges that the job did not start with, and is not traced. To trace it, attach to it with sudo."
            );
            self.notices.push(NoticeCode::ProcessDenied.with(message));
        }
        is_allowed
    }

    /// Starts to follow a running process. Returns false if it may not be traced, or if there is no room for it.
    pub(crate) fn add(&mut self, pid: Pid, now_ns: u64) -> bool {
        if !self.admit(pid) {
            return false;
        }
        let has_room = self.processes.len() < MAX_PROCESSES as usize;
        let is_added = self.kernel.as_mut().map_or(has_room, |kernel| kernel.controls.add_process(pid));
        self.untraced_processes += u64::from(!is_added && has_memory(live_tid(pid)));
        is_added.then(|| self.adopt(pid, now_ns)).is_some()
    }

    /// Enters a process whose start was not seen.
    pub(crate) fn adopt(&mut self, pid: Pid, now_ns: u64) {
        let forked_from = stat(pid).filter(is_fork).map(|stat| stat.ppid as Pid);
        let parent = forked_from.and_then(|parent| self.processes.get_mut(&parent));
        let has_parent = parent.map(|parent| parent.has_forked = true).is_some();
        let forked_from = forked_from.filter(|_| has_parent);
        self.processes.insert(pid, Process { forked_from, ..Process::new(pid, now_ns) });
        if live_tid(pid) != pid && self.kernel.is_some() {
            self.leader_exited(pid);
        }
        self.assign_role(pid);
    }

    fn assign_role(&mut self, pid: Pid) {
        if self.processes.get_mut(&pid).is_some_and(|process| !std::mem::replace(&mut process.has_role, true))
        {
            self.members.extend(self.roles.assign(pid, pid == self.root));
        }
    }

    pub(crate) fn forked(&mut self, parent: Pid, pid: Pid, now_ns: u64) {
        // Another thread may have asked about an earlier process with this PID after it had ended.
        files::forget(pid);
        let mut child = Process::new(pid, now_ns);
        child.forked_from = Some(parent);
        if let Some(parent) = self.processes.get_mut(&parent) {
            parent.has_forked = true;
            child.gpus.is_disabled = parent.gpus.is_disabled || parent.gpus.is_active && parent.has_driver();
            (child.is_sampled, child.hooks_new) = (parent.is_sampled, parent.hooks_new);
            (child.code, child.python, child.stale) = (parent.code.clone(), parent.python, parent.stale);
            child.python_cache = parent.python_cache.clone();
        }
        self.processes.insert(pid, child);
    }

    /// Resets a process after `exec`. Its uprobes stay and see the new program from its first call, unless that
    /// program may load the sampler, or another thread has taken the main thread's place.
    pub(crate) fn executed(&mut self, pid: Pid, now_ns: u64) {
        if self.expects_sampler || self.processes.get(&pid).is_some_and(|process| process.has_lost_leader) {
            self.detach_probes(pid);
        }
        let probed = self.processes.remove(&pid).and_then(|process| process.probed);
        self.processes.insert(pid, Process { probed, ..Process::new(pid, now_ns) });
    }

    pub(crate) fn note_exit(&mut self, pid: Pid, now_ns: u64) {
        let is_brief = self.processes.get(&pid).is_some_and(|it| now_ns < it.started_ns + BRIEF_NS);
        self.brief_processes = self.brief_processes.saturating_add(is_brief.into());
    }

    /// The kernel ties a process's uprobes to its main thread. Once that has ended, it drops them without a word
    /// whenever anyone's probes on the same library change. So censuses take over from the heap probes.
    pub(crate) fn leader_exited(&mut self, pid: Pid) {
        let Some(process) = self.processes.get_mut(&pid) else { return };
        (process.has_lost_leader, process.stale) = (true, true);
        if !process.is_sampled && !self.is_throttled {
            self.throttle();
        }
    }

    /// Leaves a process's heap to the sampler, which has announced itself there.
    pub(crate) fn set_sampled(&mut self, pid: Pid, hooks_new: bool) -> Option<()> {
        let process = self.processes.get_mut(&pid)?;
        let was_sampled = std::mem::replace(&mut process.is_sampled, true);
        (process.hooks_new, process.stale) = (hooks_new, process.stale || !was_sampled);
        if !was_sampled {
            self.detach_probes(pid);
            // The root's function that starts epochs may be called at once.
            (pid == self.root).then(|| self.probe(pid));
        }
        Some(())
    }

    pub(crate) fn remove(&mut self, pid: Pid) {
        self.roles.remove(pid);
        self.detach_probes(pid);
        self.processes.remove(&pid);
        files::forget(pid);
    }

    /// Returns a process for an event's stack. Without kernel probes nothing announces new code, so the size of the
    /// process's code is compared first.
    pub(crate) fn at_event(&mut self, pid: Pid, event_ns: u64) -> Option<&mut Process> {
        let process = self.processes.get_mut(&pid)?;
        if self.kernel.is_none() && event_ns > process.code_size.1 {
            let (now_ns, size) = (crate::system::now_ns(), code_bytes(pid).unwrap_or(0));
            process.stale |= std::mem::replace(&mut process.code_size, (size, now_ns)).0 != size;
        }
        self.current(pid)
    }

    /// Where no event tells of new code, looks for it in every process. Returns those that have replaced their program.
    pub(crate) fn poll_code(&mut self, now_ns: u64) -> Vec<Pid> {
        let pids = Vec::from_iter(self.processes.keys().copied());
        let has_executed = |&pid: &Pid| {
            // The memory that was opened ends with the program, and reads of it fail from then on.
            let is_gone = |process: &Process| {
                let code = process.code.0.first().filter(|_| process.memory.is_open());
                code.is_some_and(|code| process.memory.read(code.range.start, &mut [0]) == 0)
            };
            self.at_event(pid, now_ns).is_some_and(|process| is_gone(process)) && code_bytes(pid).is_some()
        };
        pids.into_iter().filter(has_executed).collect()
    }

    /// Reads a process's libraries again, and asks for probes in the new ones. Returns `None` if it asked for none.
    pub(super) fn rescan(&mut self, pid: Pid) -> Option<()> {
        let process = self.processes.get_mut(&pid)?;
        process.stale = false;
        // A process that has ended keeps the map that it had, for the events that are still to come.
        let code = self.libraries.scan(pid, process.view.as_ref()?);
        process.code = Some(code).filter(|code| !code.0.is_empty())?;
        self.notices.extend(process.find_python());
        self.notices.extend(blind_spots::in_private_heaps(process));
        self.notices.extend(blind_spots::without_leader(process).filter(|_| process.has_lost_leader));
        self.configure(pid);
        self.probe_new_libraries(pid)
    }

    /// Describes every process for the measuring thread, without what the ledger knows of it.
    pub(crate) fn measure_targets(&self) -> Vec<MeasureTarget> {
        let target = |(pid, process): (Pid, &Process)| MeasureTarget {
            pid,
            started_ns: process.started_ns,
            forked_from: process.forked_from.filter(|parent| self.processes.contains_key(parent)),
            address_map: Default::default(),
            map_is_complete: self.kernel.is_some(),
            glibc_data: process.glibc_data(),
            is_estimated: process.is_estimated,
            claims: Vec::new(),
        };
        self.by_age().into_iter().map(|pid| target((pid, &self.processes[&pid]))).collect()
    }

    /// Returns a process with its code map up to date.
    pub(crate) fn current(&mut self, pid: Pid) -> Option<&mut Process> {
        if self.processes.get(&pid)?.stale {
            self.rescan(pid);
        }
        self.processes.get_mut(&pid)
    }

    /// Lists the processes with the root first, and each parent before its forks.
    pub(crate) fn by_age(&self) -> Vec<Pid> {
        let depth = |pid| {
            let parents = std::iter::successors(Some(pid), |pid| self.processes.get(pid)?.forked_from);
            parents.take(self.processes.len()).count()
        };
        let mut pids: Vec<Pid> = self.processes.keys().copied().collect();
        pids.sort_by_cached_key(|&pid| (pid != self.root, depth(pid), self.processes[&pid].started_ns, pid));
        pids
    }

    /// Gives roles and probes to the processes that are old enough. Returns those that have just got heap probes.
    pub(crate) fn housekeep(&mut self, now_ns: u64) -> Vec<Pid> {
        self.collect_probe_results();
        let (mut probed, sees_heaps) = (Vec::new(), (self.kernel.is_some(), self.expects_sampler));
        for pid in self.by_age() {
            let Some(process) = self.current(pid) else { continue };
            let age = now_ns.saturating_sub(process.started_ns);
            let due = process.probed.is_none() && age >= PROBE_DELAY_NS && !process.is_checked;
            let is_sampled = process.is_sampled;
            let notice = check_process(process, sees_heaps, now_ns);
            self.notices.extend(notice);
            if age >= PROBE_DELAY_NS {
                self.assign_role(pid);
            }
            if due && self.probe(pid) && !is_sampled {
                probed.push(pid);
            }
        }
        probed
    }

    /// Returns the output buffers that have been found since the last call.
    pub(crate) fn new_buffers(&mut self) -> Vec<(Pid, StdoutBuffer)> {
        let probed = self.processes.iter_mut().filter(|(_, process)| process.probed.is_some());
        probed.flat_map(|(&pid, process)| process.new_buffers().map(move |buffer| (pid, buffer))).collect()
    }
}
