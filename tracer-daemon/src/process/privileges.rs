//! Reads and compares the privileges of processes.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;

use tracer_host::process::{has_memory, live_tid, status};
use tracer_model::Pid;

use crate::ipc::requests::User;

#[derive(Clone, Debug)]
pub(crate) struct Privileges {
    /// The effective user.
    pub(crate) user: User,
    /// The real, effective and saved ids.
    uids: [u32; 3],
    gids: [u32; 3],
    /// Those within a user namespace that its own user has made do not count, as that user has them anyway.
    capabilities: u64,
    /// Whether the kernel lets its owner read its memory. It does not after the process has changed its user.
    is_dumpable: bool,
}

/// Whether a user other than root has made the user namespace of a thread.
fn owns_namespace(tid: Pid, uid: u32) -> bool {
    let (Ok(namespace), mut owner) = (File::open(format!("/proc/{tid}/ns/user")), 0u32) else { return false };
    // SAFETY: the request writes one `uid_t`.
    unsafe {
        libc::ioctl(namespace.as_raw_fd(), libc::NS_GET_OWNER_UID, &mut owner) == 0
            && owner == uid
            && uid != 0
    }
}

impl Privileges {
    /// Returns `None` once the process has ended.
    pub(crate) fn of(pid: Pid) -> Option<Self> {
        let tid = live_tid(pid);
        // The `/proc` files of a process belong to root if it is not dumpable, or if it has given up its memory.
        let (status, owner) = (status(tid)?, std::fs::metadata(format!("/proc/{tid}/mem")).ok()?.uid());
        (owner == status.euid || has_memory(tid)).then_some(Self {
            uids: [status.ruid, status.euid, status.suid],
            gids: [status.rgid, status.egid, status.sgid],
            capabilities: if status.capprm != 0 && owns_namespace(tid, status.euid) {
                0
            } else {
                status.capprm
            },
            is_dumpable: owner == status.euid,
            user: User { uid: status.euid, gid: status.egid, groups: status.groups },
        })
    }

    /// Whether `other` has no id and no capability that this lacks, and hides its memory only if this does.
    pub(crate) fn includes(&self, other: &Self) -> bool {
        other.uids.iter().all(|uid| self.uids.contains(uid))
            && other.gids.iter().all(|gid| self.gids.contains(gid))
            && other.capabilities & !self.capabilities == 0
            && (other.is_dumpable || !self.is_dumpable)
    }

    /// Whether the kernel would let `user` ptrace the process, ignoring Yama's limit to descendants.
    pub(crate) fn are_open_to(&self, user: &User) -> bool {
        let (uids, gids) = ([user.uid; 3], [user.gid; 3]);
        let plain = Self { user: user.clone(), uids, gids, capabilities: 0, is_dumpable: true };
        let scope = || std::fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
        user.is_root() || plain.includes(self) && !matches!(scope().trim(), "2" | "3")
    }
}

pub(crate) fn may_trace(user: &User, pid: Pid) -> bool {
    user.is_root() || Privileges::of(pid).is_some_and(|process| process.are_open_to(user))
}
