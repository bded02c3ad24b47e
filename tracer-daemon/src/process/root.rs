//! Checks that a process can be the root of a trace.

use std::io::Read;
use std::sync::Arc;

use procfs::process::{Stat, StatFlags};
use tracer_host::process::{self, PidFd, is_zombie};
use tracer_model::Pid;

use super::files;
use super::privileges::Privileges;
use crate::error::RequestError;
use crate::ipc::requests::{ProcFile, User};

const MAX_COMMAND_WORDS: usize = 64;
const MAX_WORD_CHARS: usize = 512;

pub(crate) struct RootProcess {
    pub(crate) pid: Pid,
    pub(crate) command: Vec<String>,
    pub(crate) handle: Arc<PidFd>,
}

impl RootProcess {
    /// Checks that `pid` is a process that `client` may trace. Also returns the privileges that were checked.
    pub(crate) fn open(pid: Pid, client: &User) -> Result<(Self, Privileges), RequestError> {
        let gone = || {
            RequestError::NotFound(format!(
                "there is no process {pid}. Find the job's PID with `pgrep -af python`; inside a container PIDs differ from the host's"
            ))
        };
        let handle = PidFd::open(pid);
        let (stat, status) = process::stat(pid).zip(process::status(pid)).ok_or_else(gone)?;
        if let Some(problem) = why_untraceable(&stat, status.tgid) {
            return Err(RequestError::Invalid(problem));
        }
        let privileges = Privileges::of(pid).ok_or_else(gone)?;
        if !privileges.are_open_to(client) {
            return Err(RequestError::Denied(format!(
                "process {pid} belongs to another user or has more privileges than you. Run leakline as its owner, or with sudo"
            )));
        }
        let command = shorten(process::command(pid));
        // Only a process that is still there can be the one that was checked.
        let handle = handle.filter(|handle| !handle.has_ended()).ok_or_else(gone)?.into();
        Ok((Self { pid, command, handle }, privileges))
    }

    /// Reads the start of the process's program, so only a worker may call this.
    pub(crate) fn check_program(&self) -> Result<(), RequestError> {
        let (pid, mut ident) = (self.pid, [0; 5]);
        if process::stat(pid).is_none() && !self.has_ended() {
            let message = format!(
                "the hidepid option of /proc hides process {pid} from its own user. Start it with `leakline run`"
            );
            return Err(RequestError::Unsupported(message));
        }
        let read = files::open(pid, ProcFile::Program).and_then(|mut program| program.read_exact(&mut ident));
        if read.is_ok() && ident[4] == object::elf::ELFCLASS32 {
            let message = format!("process {pid} is a 32-bit program. Only 64-bit programs can be traced");
            return Err(RequestError::Invalid(message));
        }
        Ok(())
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.handle.has_ended()
    }
}

/// Returns why a task cannot be the root of a trace, if so. `owner` is the process that it belongs to.
fn why_untraceable(stat: &Stat, owner: i32) -> Option<String> {
    let pid = stat.pid;
    Some(if owner != pid {
        format!("{pid} is a thread of process {owner}. Attach to {owner}; all its threads are traced")
    } else if stat.flags & StatFlags::PF_KTHREAD.bits() != 0 {
        format!("{pid} is the kernel thread [{}], which has no heap. Give the PID of the job", stat.comm)
    } else if is_zombie(stat) {
        format!("process {pid} has already ended. Start the job with `leakline run`")
    } else if pid as Pid == std::process::id() {
        format!("{pid} is leaklined itself. Give the PID of the job")
    } else {
        return None;
    })
}

/// Truncates a command line, which the job controls, to a bounded size.
pub(crate) fn shorten(command: Vec<String>) -> Vec<String> {
    command.iter().take(MAX_COMMAND_WORDS).map(|word| word.chars().take(MAX_WORD_CHARS).collect()).collect()
}

#[cfg(test)]
mod tests {
    use procfs::FromRead;

    use super::*;

    #[test]
    fn kernel_threads_and_zombies_are_refused() {
        let problem = |state: char, flags: u32| {
            let line = format!("2 (kthreadd) {state} 0 0 0 0 -1 {flags}{}", " 0".repeat(43));
            why_untraceable(&Stat::from_read(line.as_bytes()).unwrap(), 2)
        };
        assert!(problem('S', 0x20_8040).unwrap().contains("kernel thread [kthreadd]"));
        assert!(problem('Z', 0x40_0000).unwrap().contains("already ended"));
        assert_eq!(problem('S', 0x40_0000), None);
    }
}
