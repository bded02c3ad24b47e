//! Gives each test a scratch folder, in which fixtures are built, started and traced.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use super::environment::{RECORDING, Scratch, binary, cached, fixture, in_project, wait_until};
use super::process::{Exited, Process};
use super::report::Report;

pub struct TestDir {
    folder: Arc<Scratch>,
    started: AtomicU32,
    has_default_burst: bool,
}

impl TestDir {
    /// [`Self::attach`] then gives a burst of 30 s, unless its flags choose one. Under the default, the speed of the
    /// machine decides whether a fixture's figures are exact or estimates.
    pub fn new() -> Self {
        // `/tmp` may be a tmpfs, and the tests of the page cache need a disk.
        Self {
            folder: Arc::new(Scratch(tempfile::tempdir_in("/var/tmp").unwrap())),
            started: AtomicU32::new(0),
            has_default_burst: false,
        }
    }

    pub fn with_default_burst() -> Self {
        Self { has_default_burst: true, ..Self::new() }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.0.path().join(name)
    }

    /// Returns a command that runs in this folder. `words` holds its arguments, separated by spaces.
    pub fn command(&self, program: impl AsRef<OsStr>, words: &str) -> Command {
        let mut command = Command::new(program);
        command.current_dir(self.folder.0.path()).args(words.split_whitespace());
        for name in
            ["PYTHONUNBUFFERED", "LEAKLINE_CONNECT", "LEAKLINE_CREDENTIALS", "LEAKLINE_TOKEN", "SUDO_UID"]
        {
            command.env_remove(name);
        }
        command.env("TMPDIR", self.folder.0.path()).env("PYTHONDONTWRITEBYTECODE", "1");
        command
    }

    /// Returns a command that runs the program and arguments of `command` without capabilities.
    pub fn unprivileged(&self, command: &Command) -> Command {
        let mut wrapped = self.command("setpriv", "--inh-caps=-all --bounding-set=-all");
        wrapped.arg(command.get_program()).args(command.get_args());
        wrapped
    }

    pub fn leakline(&self, words: &str) -> Command {
        self.command(binary("leakline"), words)
    }

    /// Returns a command that runs the fixture `script` in one of the installed Python environments.
    pub fn python(&self, environment: &str, script: &str, words: &str) -> Command {
        let mut command = self.command(cached(environment).join("bin/python"), "");
        command.arg(fixture(script)).args(words.split_whitespace());
        command
    }

    /// Starts a command with its output going to files.
    pub fn start(&self, command: &mut Command) -> Process {
        Process::start(command, &self.path(&self.started.fetch_add(1, Ordering::Relaxed).to_string()), None)
    }

    pub fn finish(&self, command: &mut Command) -> Exited {
        self.start(command).finish()
    }

    /// Returns a command that can find leakline, its Python package, and the test tools from PyPI.
    pub fn client(&self, program: &str, words: &str) -> Command {
        let mut command = self.command(program, words);
        let path = format!("{}:{}:/usr/bin:/bin", cached("clients/bin").display(), binary("").display());
        command.env("PATH", path).env("PYTHONPATH", in_project("python")).env("HOME", self.folder.0.path());
        command
    }

    /// Copies a recording from `fixtures/recordings` into this folder, and returns its file name.
    pub fn recording(&self, stem: &str) -> String {
        let name = format!("{stem}.leakline");
        fs::copy(in_project("fixtures/recordings").join(&name), self.path(&name)).unwrap();
        name
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    /// Compiles a fixture as training code is: optimised, without frame pointers. The program is
    /// named after its source. Tests share what is built, since an emulated compiler is slow.
    pub fn build(&self, source: &str, flags: &str) -> PathBuf {
        static BUILT: Mutex<BTreeMap<String, Arc<OnceLock<Vec<u8>>>>> = Mutex::new(BTreeMap::new());
        let program = self.path(source).with_extension("");
        let built = BUILT.lock().unwrap().entry(format!("{source} {flags}")).or_default().clone();
        let bytes = built.get_or_init(|| self.compile(source, flags, &program));
        let _ = fs::remove_file(&program);
        File::options()
            .write(true)
            .create_new(true)
            .mode(0o755)
            .open(&program)
            .unwrap()
            .write_all(bytes)
            .unwrap();
        program
    }

    fn compile(&self, source: &str, flags: &str, program: &Path) -> Vec<u8> {
        let mut compiler =
            self.command(if source.ends_with(".cpp") { "c++" } else { "cc" }, "-O2 -g -w -pthread");
        compiler.args(["-fomit-frame-pointer", "-o"]).arg(program).arg(fixture(source));
        self.finish(compiler.args(flags.split_whitespace())).succeeded();
        fs::read(program).unwrap()
    }

    /// Starts a fixture and waits until it says that it is ready.
    pub fn start_ready(&self, command: &mut Command) -> Process {
        let mut job = self.start(command);
        job.await_text("ready\n");
        job
    }

    /// Starts `trainer.c`, building it if necessary, and leaves it waiting for [`Process::resume`].
    pub fn trainer(&self, words: &str) -> Process {
        let program = Some(self.path("trainer")).filter(|program| program.exists());
        self.start_ready(&mut self.command(program.unwrap_or_else(|| self.build("trainer.c", "")), words))
    }

    /// Starts `leakline attach`, and waits until the probes are in place.
    pub fn attach(&self, job: &Process, flags: &str) -> Process {
        let is_chosen = self.has_default_burst || flags.contains("--burst") || flags.contains("--exact");
        let flags = format!("-f -o {RECORDING} {flags} {}", if is_chosen { "" } else { "--burst 30s" });
        let mut tracer = self.start(&mut self.leakline(&format!("attach {} {flags}", job.pid())));
        tracer.await_text("recording to");
        tracer
    }

    /// Attaches, resumes the job, waits for the trace to end, and returns its report.
    pub fn trace(&self, job: &mut Process, flags: &str) -> Report {
        let tracer = self.attach(job, flags);
        job.resume();
        tracer.finish().succeeded();
        self.report()
    }

    /// Follows a trace from its epoch `first` on, and ends it once `is_enough` accepts the report so far.
    pub fn report_when(
        &self,
        mut tracer: Process,
        first: u32,
        is_enough: impl Fn(&Report) -> bool,
    ) -> Report {
        for epoch in (first..100).step_by(2) {
            tracer.await_text(&format!("#{epoch} "));
            if is_enough(&self.report()) {
                break;
            }
        }
        tracer.interrupt().succeeded();
        self.report()
    }

    /// Returns a command that runs `command` under `leakline run`.
    pub fn under_run(&self, flags: &str, command: &Command) -> Command {
        let mut run = self.leakline(&format!("run -f -o {RECORDING} {flags} --"));
        run.arg(command.get_program()).args(command.get_args());
        run
    }

    pub fn report(&self) -> Report {
        self.report_of(RECORDING)
    }

    pub fn report_of(&self, recording: &str) -> Report {
        let view = |flags| {
            self.finish(&mut self.leakline(&format!("report {recording} {flags}"))).succeeded().stdout
        };
        self.parse_report(&view("--format json"), view(""))
    }

    pub fn parse_report(&self, json: &str, text: String) -> Report {
        Report { json: serde_json::from_str(json).unwrap(), text, _files: self.folder.clone() }
    }

    /// Starts a daemon, and returns it with its address.
    pub fn daemon(&self, flags: &str) -> (Process, String) {
        let address = format!("unix:{}", self.path("daemon.sock").display());
        let mut daemon =
            self.start(&mut self.command(binary("leaklined"), &format!("--listen {address} {flags}")));
        daemon.await_text("listening on");
        (daemon, address)
    }

    /// Starts a daemon on a TCP port. Credentials for the users `root` and `nobody` are in `fleet`.
    pub fn daemon_on_tcp(&self, flags: &str) -> (Process, String) {
        if !self.path("fleet").exists() {
            self.finish(&mut self.leakline("certs fleet --user root --user nobody")).succeeded();
        }
        let daemon = self.daemon(&format!("--listen 127.0.0.1:0 --credentials fleet/daemon {flags}")).0;
        let address = wait_until("the port", || {
            Some(daemon.stderr().split_once(" and 127")?.1.split_once('\n')?.0.to_owned())
        });
        (daemon, format!("127{address}"))
    }
}
