//! Runs the demo and the tests.

use std::ffi::OsStr;
use std::io::{self, BufRead, BufReader, Write};
use std::process::{Command, Output, Stdio};
use std::thread::{self, JoinHandle};

use anyhow::{Context, Result, ensure};

use crate::shell::{Run, cargo, command, is_root, target_dir};
use crate::tools;

/// All tests use this one choice of packages. Otherwise their dependencies would be built twice, with other features.
const TESTS: &str = "test --locked --workspace --features xtask/e2e \
    --exclude leakline-fuzz --exclude tracer-ebpf --exclude tracer-sampler";

pub(crate) fn build() -> Result<()> {
    cargo("build --locked --release --bin leakline --bin leaklined").run()
}

pub(crate) fn demo() -> Result<()> {
    build()?;
    command(target_dir().join("release/leakline")).arg("demo").run()
}

/// Runs one task of the calibration's program, which is too slow without optimisation.
pub(crate) fn calibration(task: &str, arguments: Vec<impl AsRef<OsStr>>) -> Result<()> {
    cargo(&format!("run --locked --quiet --release --package leakline-calibration -- {task}"))
        .args(arguments)
        .run()
}

pub(crate) fn unit() -> Result<()> {
    run_tests(&mut cargo(&format!("{TESTS} --lib --bins --test cli --test replays --test generated")), || ())
}

/// Runs what CI runs. The end-to-end tests leave the cores idle for much of their time, which the other checks use.
pub(crate) fn all() -> Result<()> {
    // Downloads leave the cores idle too.
    let installing = thread::spawn(tools::install_for_tests);
    build()?;
    join(installing)?;
    let mut others = Vec::new();
    let filters = ["--skip", "cases::", "--skip", "::long::"].map(String::from);
    // Cargo builds one thing at a time, so the others wait until the end-to-end tests have been built.
    let start_others =
        || others.extend(["lint", "unit"].map(|task| thread::spawn(move || run_when_idle(task))));
    let outcome = end_to_end(&filters, start_others);
    others.into_iter().map(join).map(show).fold(outcome, Result::and)
}

fn join<T>(thread: JoinHandle<T>) -> T {
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// Runs another task on CPU time that nothing else wants, and keeps its output.
fn run_when_idle(task: &'static str) -> (&'static str, io::Result<Output>) {
    // The tests' build replaces this program's file, and the link in /proc outlasts that.
    let xtask = format!("/proc/{}/exe", std::process::id());
    (task, command("sh").args(["-c", r#"exec chrt --idle 0 "$0" "$1" 2>&1"#, &xtask, task]).output())
}

fn show((task, output): (&str, io::Result<Output>)) -> Result<()> {
    let output = output.context("cannot start sh")?;
    io::stdout().write_all(&output.stdout)?;
    ensure!(output.status.success(), "`cargo xtask {task}` failed");
    Ok(())
}

/// Runs the end-to-end tests, and calls `started` once they have been built.
pub(crate) fn end_to_end(filters: &[String], started: impl FnOnce()) -> Result<()> {
    // Only the tests are elevated, so that the build's files stay the user's.
    let sudo = ["sudo", "--preserve-env=LEAKLINE_CACHE,LEAKLINE_BINARIES"].map(String::from);
    // Most of them wait for epochs to pass, which would leave cores idle.
    let threads = thread::available_parallelism().map_or(1, usize::from) * 3 / 2;
    build()?;
    let mut tests = e2e_command(if is_root() { &[] } else { &sudo });
    tests.env("LEAKLINE_CACHE", tools::cache()?).env("LEAKLINE_BINARIES", target_dir().join("release"));
    run_tests(
        tests.env("RUST_TEST_THREADS", threads.to_string()).args(["--", "--skip", "in_vm::"]).args(filters),
        started,
    )
}

/// Makes the `cargo test` command for the end-to-end tests, which are started through `runner`.
pub(crate) fn e2e_command(runner: &[String]) -> Command {
    let mut tests = cargo(&format!("{TESTS} --test e2e"));
    if !runner.is_empty() {
        tests.args(["--config", &format!("target.'cfg(all())'.runner={runner:?}")]);
    }
    tests
}

/// Runs `cargo test`, and fails as well if a test was ignored or none ran. Calls `started` at its first output.
/// What failed tests have printed goes into the error, so that it stands at the very end of a long log.
pub(crate) fn run_tests(tests: &mut Command, started: impl FnOnce()) -> Result<()> {
    let mut child = tests.stdout(Stdio::piped()).spawn().context("cannot start cargo")?;
    let (mut passed, mut ignored, mut failures) = (0, 0, String::new());
    let mut output = BufReader::new(child.stdout.take().context("cargo has no output")?);
    output.fill_buf()?;
    started();
    for line in output.split(b'\n') {
        let line = String::from_utf8_lossy(&line?).into_owned();
        match line == "failures:" || !failures.is_empty() {
            true => failures += &format!("\n{line}"),
            false => println!("{line}"),
        }
        if line.starts_with("test result:") {
            let count = |what| line.split_once(what)?.0.rsplit(' ').next()?.parse::<u32>().ok();
            passed += count(" passed").context("cannot read the tests' summary")?;
            ignored += count(" ignored").context("cannot read the tests' summary")?;
        }
    }
    ensure!(child.wait()?.success(), "tests failed{failures}");
    ensure!(ignored == 0, "{ignored} tests were skipped, and none is expected to be");
    ensure!(passed > 0, "no test ran");
    Ok(())
}
