//! Opens files as a traced process would.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use tracer_host::process::{command, live_tid, stat, status};
use tracer_model::Pid;

use super::files;
use crate::ipc::client;
use crate::ipc::requests::{ProcFile, Request, User};
use crate::system::fd_path;

/// Opens files with a traced process's root directory and rights, even after the process has ended.
pub(crate) struct FsView {
    user: User,
    root: File,
    /// The process's working directory.
    pub(crate) directory: PathBuf,
    /// The script that its command line names, if it has one.
    pub(crate) script: Option<PathBuf>,
    /// When the process started, in seconds since 1970.
    pub(crate) started: u64,
}

impl FsView {
    pub(crate) fn of(pid: Pid) -> Option<Self> {
        let (root, tid) = (files::open(pid, ProcFile::Root).ok()?, live_tid(pid));
        let status = status(tid)?;
        let directory = files::open(pid, ProcFile::WorkingDirectory)
            .and_then(|found| std::fs::read_link(fd_path(&found)));
        let directory = directory.unwrap_or_default();
        let script = command(tid).into_iter().find(|word| word.ends_with(".py"));
        Some(Self {
            user: User { uid: status.fuid, gid: status.fgid, groups: status.groups },
            root,
            script: script.map(|script| directory.join(script)),
            directory,
            started: procfs::boot_time_secs().ok()? + stat(tid)?.starttime / procfs::ticks_per_second(),
        })
    }

    pub(crate) fn open(&self, path: &Path) -> io::Result<File> {
        // A job of root's can read any file and become any user. Its worker has no capabilities, and can do neither.
        match client::is_connected() && rustix::process::geteuid().is_root() {
            true => client::open(Request::OpenAs(self.user.clone(), path.into()), &[self.root.as_fd()]),
            false => self.user.open_inside(self.root.as_fd(), path),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_files_that_hold_data_are_opened() {
        let view = FsView::of(std::process::id()).unwrap();
        assert!(view.open(&std::env::current_exe().unwrap()).is_ok());
        for path in ["/proc/self/environ", "/dev/null", "/"] {
            assert_eq!(view.open(path.as_ref()).unwrap_err().to_string(), "not a regular file");
        }
    }
}
