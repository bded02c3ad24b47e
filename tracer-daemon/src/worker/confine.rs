//! Gives up the privileges that a worker has inherited from the daemon.

use anyhow::{Context, Result};
use nix::sys::signal::{SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV, SigSet};
use nix::unistd::{Gid, Uid, setgroups, setresgid, setresuid};
use rustix::process::{DumpableBehavior, Resource, Rlimit, geteuid, getrlimit, setrlimit};
use rustix::thread::{CapabilitySet, CapabilitySets, capabilities};

use crate::ipc::requests::User;
use crate::limits::self_limits;

/// Returns the group that the `gid` option of `/proc` exempts from `hidepid`.
fn proc_group() -> Option<Gid> {
    let mut mounts = procfs::process::Process::myself().ok()?.mountinfo().ok()?.into_iter();
    let mut proc = mounts.rfind(|mount| mount.mount_point.as_os_str() == "/proc")?;
    proc.super_options.remove("gid")??.parse().ok().map(Gid::from_raw)
}

/// Must be called while the process has one thread, since capabilities belong to a thread.
pub(super) fn enter(user: &User, max_memory: u64) -> Result<()> {
    let _ = rustix::thread::set_name(c"leakline-worker");
    // A scheduler signals every process of a job, and systemd every process of a service. Only the daemon decides
    // when a worker ends. Faults are exempt.
    let mut signals = SigSet::all();
    [SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV].into_iter().for_each(|fault| signals.remove(fault));
    signals.thread_set_mask()?;
    self_limits::allow_raised_priority();
    let data = Some(max_memory.min(getrlimit(Resource::Data).current.unwrap_or(u64::MAX)));
    setrlimit(Resource::Data, Rlimit { current: data, maximum: data })
        .context("cannot limit a worker's memory")?;

    // Where `/proc` hides processes, root without capabilities sees those of a job only as a member of this group.
    if let Some(group) = proc_group().filter(|_| user.is_root()) {
        let _ = setgroups(&[group]);
    }
    // A daemon without capabilities cannot change its user, and has no rights to pass on.
    if user.uid != geteuid().as_raw() && !capabilities(None)?.permitted.is_empty() {
        let (uid, gid) = (Uid::from_raw(user.uid), Gid::from_raw(user.gid));
        setgroups(&Vec::from_iter(user.groups.iter().copied().map(Gid::from_raw)))
            .and_then(|()| setresgid(gid, gid, gid))
            .and_then(|()| setresuid(uid, uid, uid))
            .context("a worker cannot become the job's user. Give the daemon CAP_SETUID and CAP_SETGID")?;
    }
    let none = CapabilitySet::empty();
    rustix::thread::set_capabilities(
        None,
        CapabilitySets { effective: none, permitted: none, inheritable: none },
    )?;
    rustix::thread::set_no_new_privs(true)?;
    // The job's user could otherwise take over the worker with a debugger, and with it the broker's channel.
    Ok(rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?)
}
