//! Decides which processes a worker may read, and keeps hold of each so that a reused PID is refused.

use std::io;
use std::sync::{Arc, Mutex, MutexGuard};

use rustc_hash::FxHashMap;
use rustix::io::Errno;
use tracer_common::config::MAX_PROCESSES;
use tracer_host::process::PidFd;
use tracer_model::Pid;

use crate::process::privileges::Privileges;
use crate::process::root::RootProcess;
use crate::system::lock;

pub(super) struct Rights {
    root: Pid,
    /// The privileges that the root process had when the client's right to trace it was checked. The worker runs
    /// as that user, so it must not see into any process that has more.
    limit: Privileges,
    processes: Mutex<FxHashMap<Pid, Arc<PidFd>>>,
}

impl Rights {
    pub(super) fn new(root: &RootProcess, limit: Privileges) -> Self {
        let processes = Mutex::new([(root.pid, root.handle.clone())].into_iter().collect());
        Self { root: root.pid, limit, processes }
    }

    pub(super) fn is_root(&self) -> bool {
        self.limit.user.is_root()
    }

    fn processes(&self) -> MutexGuard<'_, FxHashMap<Pid, Arc<PidFd>>> {
        lock(&self.processes)
    }

    /// Returns the process that had `pid` when the worker first named it.
    fn process(&self, pid: Pid) -> Option<Arc<PidFd>> {
        let mut processes = self.processes();
        if let Some(known) = processes.get(&pid) {
            return Some(known.clone());
        }
        if processes.len() >= 2 * MAX_PROCESSES as usize {
            processes.retain(|&pid, process| pid == self.root || !process.has_ended());
        }
        let process = Arc::new(PidFd::open(pid).filter(|_| processes.len() < 2 * MAX_PROCESSES as usize)?);
        processes.insert(pid, process.clone());
        Some(process)
    }

    pub(super) fn forget(&self, pid: Pid) {
        if pid != self.root {
            self.processes().remove(&pid);
        }
    }

    /// Fails with `ESRCH` if the process has ended, and with `EPERM` if it has too many privileges.
    pub(super) fn check(&self, pid: Pid) -> io::Result<()> {
        let process = self.process(pid).ok_or(Errno::SRCH)?;
        let is_allowed = self.is_root() || self.limit.includes(&Privileges::of(pid).ok_or(Errno::SRCH)?);
        // Only a process that is still there can be the one whose privileges were read.
        match (process.has_ended(), is_allowed) {
            (true, _) => Err(Errno::SRCH.into()),
            (false, false) => Err(Errno::PERM.into()),
            (false, true) => Ok(()),
        }
    }

    /// Runs `work`, which names the process by its PID, and returns its result only if the check passes both before
    /// and after it. The process could otherwise run a setuid program in between.
    pub(super) fn checked<T>(&self, pid: Pid, work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        self.check(pid)?;
        let result = work()?;
        self.check(pid).map(|()| result)
    }
}
