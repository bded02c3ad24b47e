//! Opens the files in `/proc` that not everyone may read. A worker has the broker do that, after a check of rights.

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::sync::{Mutex, MutexGuard};

use rustix::fs::Mode;
use rustix::io::Errno;
use rustix::process::test_kill_process;
use tracer_host::process::{live_tid, proc_path, stat};
use tracer_model::Pid;

use super::permissions::{PATH_ONLY, open_regular};
use crate::ipc::client;
use crate::ipc::requests::{Failure, ProcFile, Request};
use crate::system::lock;

/// The processes that the broker has been asked about, and so keeps hold of.
fn named() -> MutexGuard<'static, BTreeSet<Pid>> {
    static NAMED: Mutex<BTreeSet<Pid>> = Mutex::new(BTreeSet::new());
    lock(&NAMED)
}

/// Notes that a process is about to be named to the broker, and returns its PID.
pub(crate) fn name(pid: Pid) -> Pid {
    named().insert(pid);
    pid
}

/// The name of a link to a mapped file, which works even if the file is deleted or in another namespace.
fn mapped(start: u64, end: u64) -> String {
    format!("map_files/{start:x}-{end:x}")
}

/// Whether no process has the PID. That spares the broker many requests about processes that lived only a moment.
fn is_gone(pid: Pid) -> bool {
    rustix::process::Pid::from_raw(pid.try_into().unwrap_or(0))
        .is_none_or(|pid| test_kill_process(pid) == Err(Errno::SRCH))
}

pub(crate) fn open(pid: Pid, file: ProcFile) -> io::Result<File> {
    if is_gone(pid) {
        return Err(Errno::SRCH.into());
    } else if client::is_connected() {
        return client::open(Request::Open(name(pid), file), &[]);
    }
    let read = |file| File::open(proc_path(pid, file));
    let find = |link: &str| {
        io::Result::<OwnedFd>::Ok(rustix::fs::open(proc_path(pid, link), PATH_ONLY, Mode::empty())?)
    };
    match file {
        ProcFile::Memory => read("mem"),
        ProcFile::Pagemap => read("pagemap"),
        ProcFile::Maps => read("maps"),
        ProcFile::Environment => read("environ"),
        ProcFile::Program => open_regular(find("exe")?),
        ProcFile::Mapped(start, end) => open_regular(find(&mapped(start, end))?),
        ProcFile::MappedPath(start, end) => find(&mapped(start, end)).map(File::from),
        ProcFile::ProgramPath => find("exe").map(File::from),
        ProcFile::Root => find("root").map(File::from),
        ProcFile::WorkingDirectory => find("cwd").map(File::from),
    }
}

/// Returns the address at which a process's main heap starts. The kernel hides it from other users.
pub(crate) fn heap_start(pid: Pid) -> Option<u64> {
    match client::is_connected() {
        true => client::ask(Request::HeapStart(name(pid))).ok()?,
        false => stat(live_tid(pid))?.start_brk,
    }
}

/// Returns the bytes that the file of each mapping occupies. A job can have thousands, so they are asked for at once.
pub(crate) fn stored_bytes(pid: Pid, ranges: Vec<(u64, u64)>) -> Vec<Result<u64, Failure>> {
    if client::is_connected() && !ranges.is_empty() {
        return client::ask(Request::StoredBytes(name(pid), ranges)).unwrap_or_default();
    }
    let folder = proc_path(pid, "");
    let bytes = |(start, end)| Ok(std::fs::metadata(folder.clone() + &mapped(start, end))?.blocks() * 512);
    ranges.into_iter().map(bytes).collect()
}

/// Whether a process is within the trace's rights, or has ended.
pub(crate) fn may_read(pid: Pid) -> bool {
    if !client::is_connected() || is_gone(pid) {
        return true;
    }
    client::ask(Request::Admit(name(pid))).unwrap_or(false)
}

/// Tells the broker that a process has left the job. Until then, it refuses any other process with that PID.
pub(crate) fn forget(pid: Pid) {
    if named().remove(&pid) {
        let _ = client::ask::<()>(Request::Forget(pid));
    }
}
