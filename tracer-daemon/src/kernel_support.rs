//! Checks what the running kernel and the daemon's privileges allow.

use anyhow::{Result, ensure};
use rustix::thread::{CapabilitySet, capabilities};
use tracer_host::process::{live_tid, status};
use tracer_model::Pid;

/// Major, minor and patch level.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Version(u32, u32, u32);

impl Version {
    pub(crate) fn running() -> Self {
        Self::parse(&release())
    }

    fn parse(release: &str) -> Self {
        let mut numbers =
            release.split(|c: char| !c.is_ascii_digit()).map(|number| number.parse().unwrap_or(0));
        let [major, minor, patch] = [(); 3].map(|()| numbers.next().unwrap_or(0));
        Self(major, minor, patch)
    }

    /// Before 6.10, the PID filter of a multi-uprobe link misses all threads but one.
    pub(crate) fn has_multi_uprobes(self) -> bool {
        self >= Self(6, 10, 0)
    }

    /// Whether an x86-64 return probe makes a system call, for which a seccomp filter may kill the process.
    pub(crate) fn has_seccomp_bug(self) -> bool {
        let affected = [Self(6, 11, 0)..Self(6, 12, 14), Self(6, 13, 0)..Self(6, 14, 0)];
        cfg!(target_arch = "x86_64") && affected.iter().any(|releases| releases.contains(&self))
    }
}

/// Tells the user why a process for which [`hits_seccomp_bug`] holds gets no heap probes.
pub(crate) const SECCOMP_BUG: &str =
    "on this kernel a return probe can kill a process that seccomp confines. Boot Linux 6.12.14 or 6.14";

pub(crate) fn hits_seccomp_bug(pid: Pid) -> bool {
    let has_seccomp =
        || status(live_tid(pid)).is_some_and(|status| status.seccomp.is_some_and(|mode| mode != 0));
    Version::running().has_seccomp_bug() && has_seccomp()
}

fn release() -> String {
    rustix::system::uname().release().to_string_lossy().into_owned()
}

/// Returns the kernel's release if it is recent enough.
pub(crate) fn check_kernel() -> Result<String> {
    let release = release();
    ensure!(
        Version::running() >= Version(5, 15, 0),
        "Linux {release} is too old for leakline's probes. `leakline run` names the line without them; otherwise boot Linux 5.15 or later"
    );
    Ok(release)
}

pub(crate) fn check_privileges() -> Result<()> {
    let held = capabilities(None)?.effective;
    for (name, capability) in
        [("CAP_SYS_ADMIN", CapabilitySet::SYS_ADMIN), ("CAP_SYS_PTRACE", CapabilitySet::SYS_PTRACE)]
    {
        ensure!(
            held.contains(capability),
            "placing probes needs root, and the daemon lacks {name}. Run it with sudo; start a container with --privileged"
        );
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    #[test]
    #[cfg(target_arch = "x86_64")]
    fn kernels_whose_return_probes_can_kill_are_recognised() {
        let affected = |release| super::Version::parse(release).has_seccomp_bug();
        assert!(["6.11.0-9-generic", "6.12.13", "6.13-rc1"].into_iter().all(affected));
        assert!(
            !["5.15.0-91-generic", "6.10.14", "6.12.14+deb13", "6.14.0", "7.3.0"].into_iter().any(affected)
        );
    }
}
