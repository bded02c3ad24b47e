//! Reads a job's processes once, without a trace, for `snapshot` and `doctor`.

use std::collections::BTreeSet;

use tracer_host::process::live_tid;
use tracer_model::units::plural;
use tracer_model::{Member, Pid};

use super::blind_spots;
use super::table::Job;
use crate::process::files;
use crate::{kernel_support, measure};

const MAX_PROCESSES: usize = 1024;

pub(crate) struct ProcessScan {
    pub(crate) job: Job,
    /// The number of the root's descendants, including those that were not read.
    pub(crate) descendants: usize,
}

impl ProcessScan {
    /// Reads the processes that the broker allows.
    pub(crate) fn of(root: Pid, client_pid: Option<Pid>) -> Self {
        let mut job = Job::new(root, client_pid);
        let descendants = Vec::from_iter(job.descendants().into_iter().filter(|&pid| pid != root));
        let allowed = descendants.iter().copied().filter(|&pid| files::may_read(pid));
        for pid in [root].into_iter().chain(allowed).take(MAX_PROCESSES) {
            job.adopt(pid, 0);
            job.current(pid);
        }
        Self { job, descendants: descendants.len() }
    }

    /// Lists what `attach` would not see in these processes.
    pub(crate) fn unseen(&self) -> Vec<String> {
        let mut messages = BTreeSet::from_iter(self.job.notices.iter().map(|notice| notice.message.clone()));
        for (&pid, process) in &self.job.processes {
            let leaderless = blind_spots::without_leader(process).filter(|_| live_tid(pid) != pid);
            let notices = [blind_spots::in_heap(process), blind_spots::in_tensors(process), leaderless];
            messages.extend(notices.into_iter().flatten().map(|notice| notice.message));
            let seccomp = format!("The job's heap is not seen: {}.", kernel_support::SECCOMP_BUG);
            messages.extend(kernel_support::hits_seccomp_bug(pid).then_some(seccomp));
        }
        let readable = self.job.processes.values().filter(|process| !process.code.0.is_empty()).count();
        if let unread @ 1.. = (1 + self.descendants).saturating_sub(readable) {
            messages.insert(format!("{} could not be read or had ended.", plural(unread as u64, "process")));
        }
        messages.into_iter().collect()
    }

    pub(crate) fn member(&self, pid: Pid) -> Option<Member> {
        self.job.members.iter().find(|member| member.pid == pid).cloned()
    }

    pub(crate) fn forked_from(&self, pid: Pid) -> Option<Pid> {
        self.job.processes.get(&pid)?.forked_from
    }

    pub(crate) fn measure_targets(&self) -> Vec<measure::MeasureTarget> {
        self.job.measure_targets()
    }
}
