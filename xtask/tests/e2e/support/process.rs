//! Controls a process that a test started, and kills its process group when dropped.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, kill_process_group, waitid};

use super::environment::wait_until;

pub struct Process {
    child: Child,
    stdout: PathBuf,
    stderr: PathBuf,
}

fn read(path: &Path) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap()).into_owned()
}

impl Process {
    /// Starts `command` with its output in `STEM.out` and `STEM.err`. A given `stdout` replaces the former.
    pub fn start(command: &mut Command, stem: &Path, stdout: Option<Stdio>) -> Self {
        let [out, err] = ["out", "err"].map(|extension| stem.with_extension(extension));
        let file = File::create(&out).unwrap();
        command
            .stdin(Stdio::piped())
            .stdout(stdout.unwrap_or(file.into()))
            .stderr(File::create(&err).unwrap());
        // A child that another test forked may briefly hold the newly written program open for writing.
        let child = wait_until("the program to be free", || match command.process_group(0).spawn() {
            Err(error) if error.kind() == std::io::ErrorKind::ExecutableFileBusy => None,
            child => Some(child.unwrap_or_else(|error| panic!("cannot start {command:?}: {error}"))),
        });
        Self { child, stdout: out, stderr: err }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn stdout(&self) -> String {
        read(&self.stdout)
    }

    pub fn stderr(&self) -> String {
        read(&self.stderr)
    }

    /// Does not reap a process that has ended, so that its PID cannot be reused before it is signalled.
    pub fn is_running(&self) -> bool {
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        waitid(WaitId::Pid(Pid::from_child(&self.child)), options).is_ok_and(|status| status.is_none())
    }

    /// Waits for `text` on stdout or stderr.
    #[track_caller]
    pub fn await_text(&mut self, text: &str) {
        let (found, output) = wait_until(text, || {
            let (running, output) = (self.is_running(), self.stdout() + &self.stderr());
            (output.contains(text) || !running).then(|| (output.contains(text), output))
        });
        assert!(found, "the process ended without {text:?}:\n{output}");
    }

    /// Lets a fixture past its next pause.
    pub fn resume(&mut self) {
        let _ = self.child.stdin.as_mut().unwrap().write_all(b"\n");
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Returns a daemon's workers, oldest first.
    pub fn workers(&self) -> Vec<Pid> {
        let all = procfs::process::all_processes().unwrap().flat_map(|process| process?.stat());
        let mut own = Vec::from_iter(all.filter(|stat| stat.ppid as u32 == self.pid() && stat.state != 'Z'));
        own.sort_by_key(|stat| (stat.starttime, stat.pid));
        own.iter().filter_map(|stat| Pid::from_raw(stat.pid)).collect()
    }

    /// Closes stdin and waits for the process to exit.
    #[track_caller]
    pub fn finish(mut self) -> Exited {
        self.child.stdin = None;
        wait_until("a process to end", || (!self.is_running()).then_some(()));
        let status = self.reap();
        let code = status.code().or(status.signal().map(|signal| -signal)).unwrap();
        Exited { code, stdout: self.stdout(), stderr: self.stderr() }
    }

    /// Sends SIGINT, as Ctrl-C does, and waits for the process to exit.
    #[track_caller]
    pub fn interrupt(self) -> Exited {
        self.signal(Signal::INT);
        self.finish()
    }

    fn reap(&mut self) -> std::process::ExitStatus {
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        let pid = Pid::from_child(&self.child);
        if waitid(WaitId::Pid(pid), options).is_ok() {
            let _ = kill_process_group(pid, Signal::KILL);
        }
        self.child.wait().unwrap()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.reap();
    }
}

#[derive(Debug)]
pub struct Exited {
    /// The exit status, or the negated number of the signal that killed the process.
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Exited {
    #[track_caller]
    pub fn succeeded(self) -> Self {
        assert_eq!(self.code, 0, "{}{}", self.stdout, self.stderr);
        self
    }

    /// Checks the status, and that stderr has each of `texts`.
    #[track_caller]
    pub fn assert_exit(self, code: i32, texts: &[&str]) -> Self {
        let fits = self.code == code && texts.iter().all(|text| self.stderr.contains(text));
        assert!(fits && !self.stderr.contains("panicked"), "wanted status {code} and {texts:?}: {self:#?}");
        self
    }
}
