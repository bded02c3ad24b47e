//! Opens files with another user's rights.
//!
//! The daemon may be root, so it never uses its own rights to open a path that a client or a job names.

use std::fs::File;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::path::Path;

use rustix::fs::{Mode, OFlags, ResolveFlags};
use rustix::process::{Gid, getegid, geteuid, getgroups};
use rustix::thread::set_thread_groups;
use tracer_host::account::UserAccount;
use tracer_host::process::status;
use tracer_model::Pid;

use crate::ipc::requests::User;
use crate::system::fd_path;

impl From<UserAccount> for User {
    fn from(UserAccount { uid, gid, groups, .. }: UserAccount) -> Self {
        Self { uid, gid, groups }
    }
}

impl User {
    /// Describes a socket's peer. Its supplementary groups count only if its process still has that uid.
    pub(crate) fn peer(uid: u32, gid: u32, pid: Option<Pid>) -> Self {
        let groups = pid.and_then(status).filter(|status| status.euid == uid).map(|status| status.groups);
        Self { uid, gid, groups: groups.unwrap_or_default() }
    }

    pub(crate) fn is_root(&self) -> bool {
        self.uid == 0
    }

    /// Runs `work` on this thread with the user's rights to files.
    fn run_as<T>(&self, work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        let (uid, gid) = (geteuid().as_raw(), getegid().as_raw());
        if self.uid == uid {
            return work();
        }
        let own_groups = getgroups()?;
        let groups: Vec<_> = self.groups.iter().map(|&group| Gid::from_raw_unchecked(group)).collect();
        set_thread_groups(&groups)?;
        let has_switched = set_file_ids(self.uid, self.gid);
        let result = if has_switched { work() } else { Err(io::ErrorKind::PermissionDenied.into()) };
        set_file_ids(uid, gid);
        set_thread_groups(&own_groups)?;
        result
    }

    /// Opens a regular file in the daemon's own view of the file system.
    pub(crate) fn open(&self, path: &Path) -> io::Result<File> {
        self.run_as(|| {
            let resolve = ResolveFlags::NO_MAGICLINKS;
            open_regular(rustix::fs::openat2(rustix::fs::CWD, path, PATH_ONLY, Mode::empty(), resolve)?)
        })
    }

    /// Opens a regular file, with `root` as the root directory.
    pub(crate) fn open_inside(&self, root: BorrowedFd<'_>, path: &Path) -> io::Result<File> {
        self.run_as(|| {
            let resolve = ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS;
            open_regular(rustix::fs::openat2(root, path, PATH_ONLY, Mode::empty(), resolve)?)
        })
    }
}

/// These flags find a file without opening it, since opening a device or a FIFO has side effects.
pub(crate) const PATH_ONLY: OFlags = OFlags::PATH.union(OFlags::CLOEXEC);

pub(super) fn open_regular(found: OwnedFd) -> io::Result<File> {
    let found = File::from(found);
    // `/proc` is refused, because the daemon may read its own files there whichever user it acts for.
    if !found.metadata()?.is_file() || rustix::fs::fstatfs(&found)?.f_type == rustix::fs::PROC_SUPER_MAGIC {
        return Err(io::Error::other("not a regular file"));
    }
    File::open(fd_path(&found))
}

/// Sets this thread's file-system ids, and says whether that took effect.
fn set_file_ids(uid: u32, gid: u32) -> bool {
    // SAFETY: these calls take plain integers. Each returns the id in force before it, and an
    // invalid id changes nothing.
    unsafe {
        libc::setfsgid(gid);
        libc::setfsuid(uid);
        (libc::setfsuid(u32::MAX) as u32, libc::setfsgid(u32::MAX) as u32) == (uid, gid)
    }
}
