//! Runs the processes of a benchmark: copies of the workload, and a daemon that is measured too.

use std::io::{BufRead, BufReader, Lines, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, Stdio};

use anyhow::{Context, Result, ensure};
use procfs::process::{Process, Stat, Status};
use serde_json::Value;

use crate::shell::{Run, binary, command, size_mib};

pub(super) const WORKLOAD: &str = "fixtures/bench/training.py";

/// A child process that is killed when this is dropped.
pub(super) struct ChildGuard(pub(super) Child);

impl Drop for ChildGuard {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

impl ChildGuard {
    /// Starts `command`, and waits for the first line on its stderr.
    fn spawn_ready(mut command: Command) -> Result<Self> {
        let mut started = Self(command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn()?);
        let mut log = BufReader::new(started.0.stderr.take().context("no output")?);
        log.read_line(&mut String::new())?;
        std::thread::spawn(move || std::io::copy(&mut log, &mut std::io::sink()));
        Ok(started)
    }
}

/// A workload that prints `ready PID`, and then waits for a line on stdin.
pub(super) struct Workload {
    pub(super) process: ChildGuard,
    lines: Lines<BufReader<ChildStdout>>,
}

impl Workload {
    pub(super) fn start(command: &mut Command) -> Result<Self> {
        // Left alone, glibc trims and regrows its heap differently in each copy.
        command.env("MALLOC_MMAP_THRESHOLD_", "33554432").env("MALLOC_TRIM_THRESHOLD_", "1073741824");
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
        let lines = BufReader::new(child.stdout.take().context("no output")?).lines();
        Ok(Self { process: ChildGuard(child), lines })
    }

    /// What follows `word` on the next line that starts with it.
    pub(super) fn read_after(&mut self, word: &str) -> Result<String> {
        let mut lines = self.lines.by_ref().map_while(Result::ok);
        let found = lines.find_map(|line| Some(line.strip_prefix(word)?.to_owned()));
        found.with_context(|| format!("the workload ended without saying `{word}`"))
    }

    /// Lets the workload keep running, with its output discarded.
    pub(super) fn detach(self) -> ChildGuard {
        std::thread::spawn(|| self.lines.map_while(Result::ok).count());
        self.process
    }

    pub(super) fn resume(&mut self) -> Result<()> {
        Ok(self.process.0.stdin.take().context("no input")?.write_all(b"\n")?)
    }
}

/// A daemon for one trace.
pub(super) struct BenchDaemon {
    process: ChildGuard,
    address: String,
    pub(super) recording: PathBuf,
}

impl BenchDaemon {
    pub(super) fn start(folder: &Path) -> Result<Self> {
        let (mut daemon, address) =
            (command(binary("leaklined")), format!("unix:{}/socket", folder.display()));
        daemon.args(["--listen", &address]);
        Ok(Self { process: ChildGuard::spawn_ready(daemon)?, address, recording: folder.join("capture") })
    }

    /// A `leakline` command with these arguments, which traces through this daemon.
    pub(super) fn client(&self, words: &str) -> Command {
        let mut client = command(binary("leakline"));
        client.words(words).args(["-q", "--connect", &self.address, "-o"]).arg(&self.recording);
        client
    }

    /// Returns once the probes are in place.
    pub(super) fn attach(&self, pid: &str, flags: &str) -> Result<ChildGuard> {
        ChildGuard::spawn_ready(self.client(&format!("attach {pid} {flags}")))
    }

    /// The daemon and its workers. Each figure is their sum.
    fn processes(&self) -> Result<Vec<Process>> {
        let own = self.process.0.id() as i32;
        let is_ours =
            |process: &Process| process.stat().is_ok_and(|stat| [stat.pid, stat.ppid].contains(&own));
        Ok(procfs::process::all_processes()?.flatten().filter(is_ours).collect())
    }

    fn mib(&self, kib: fn(Status) -> Option<u64>) -> Result<f64> {
        let kib =
            self.processes()?.iter().filter_map(|process| kib(process.status().ok()?)).reduce(|a, b| a + b);
        Ok(kib.context("the daemon has ended")? as f64 / 1024.0)
    }

    pub(super) fn anonymous_mib(&self) -> Result<f64> {
        self.mib(|status| status.rssanon)
    }

    /// Includes the mapped files, and both mappings of the kernel's ring.
    pub(super) fn resident_mib(&self) -> Result<f64> {
        self.mib(|status| status.vmrss)
    }

    /// Includes the workers that have ended.
    pub(super) fn cpu_seconds(&self) -> Result<f64> {
        let ticks = |stat: Stat| stat.utime + stat.stime + (stat.cutime + stat.cstime) as u64;
        let ticks: u64 = self.processes()?.iter().flat_map(Process::stat).map(ticks).sum();
        Ok(ticks as f64 / procfs::ticks_per_second() as f64)
    }

    pub(super) fn thread_seconds(&self, name: &str) -> Result<f64> {
        let tasks = self.processes()?.into_iter().flat_map(|process| process.tasks()).flatten().flatten();
        let threads = tasks.filter_map(|task| task.stat().ok());
        let ticks: u64 = threads.filter(|stat| stat.comm == name).map(|stat| stat.utime + stat.stime).sum();
        Ok(ticks as f64 / procfs::ticks_per_second() as f64)
    }

    pub(super) fn recorded_mib(&self) -> Result<f64> {
        size_mib(&self.recording)
    }

    /// Checks that the leak was found. Returns the report's stated slowdown and share of lost events.
    pub(super) fn check_report(&self) -> Result<String> {
        let report: Value = serde_json::from_str(&self.report("json")?)?;
        let source = report["findings"][0]["site"]["source"].as_str().unwrap_or_default();
        let is_right = report["verdict"] == "leak" && source.starts_with("kept.append(");
        ensure!(is_right, "the answer is wrong:\n{}", self.report("text")?);
        let share = |group: &str, part: &str, whole: &str| {
            Some(report[group][part].as_f64()? / report[group][whole].as_f64()?)
        };
        let added = share("overhead", "added_seconds", "running_seconds");
        let lost = share("counters", "lost_events", "events");
        let (added, lost) = added.zip(lost).context("the report lacks a figure")?;
        Ok(format!("{:.3} | {:.3}%", 1.0 + added, 100.0 * lost))
    }

    pub(super) fn report(&self, format: &str) -> Result<String> {
        command(binary("leakline")).arg("report").arg(&self.recording).args(["--format", format]).read()
    }
}
