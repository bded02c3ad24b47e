//! Measures how much tracers slow training.
//!
//! A traced and an untraced copy share one core at the same time, so both meet the same noise. The
//! figure is the ratio of their CPU time per step.

mod daemon;
mod holder;
mod report;
mod soak;
mod subprocesses;
mod workload;

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::ValueEnum;

use crate::shell::{Run, command};
use crate::{suite, tools};
pub(crate) use daemon::daemon;
pub(crate) use holder::holder;
pub(crate) use report::report;
pub(crate) use soak::soak;
pub(crate) use subprocesses::subprocesses;
use workload::{BenchDaemon, WORKLOAD, Workload};

pub(crate) const MODELS: [&str; 4] = ["convolutions", "attention", "tiny", "ranks"];
/// The first minute is reported apart, and so is the slowest stretch of this many seconds.
const FIRST_SECONDS: usize = 60;
const STRETCH_SECONDS: usize = 5;
const LARGE_JOB_GIB: u64 = 12;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(crate) enum Tool {
    /// No tracer, which shows the noise of the method.
    None,
    Run,
    Attach,
    /// `attach` on a job that holds 12 GiB, measured by wall-clock time.
    AttachLarge,
    AttachExact,
    Memray,
    MemrayNative,
    Heaptrack,
}

/// The command that runs a Python script under `tool`, without the script's path.
fn launcher(tool: Tool, python: &Path, daemon: &BenchDaemon) -> Command {
    let (mut launcher, words) = match tool {
        Tool::None | Tool::Attach | Tool::AttachLarge | Tool::AttachExact => return command(python),
        Tool::Run => (daemon.client("run"), "--"),
        Tool::Memray => (command(python), "-m memray run -q -o"),
        Tool::MemrayNative => (command(python), "-m memray run -q --native -o"),
        Tool::Heaptrack => (command("heaptrack"), "-o"),
    };
    launcher.words(words).args((tool != Tool::Run).then_some(&daemon.recording));
    launcher.args(matches!(tool, Tool::Run | Tool::Heaptrack).then_some(python));
    launcher
}

/// Measures the daemon's CPU, memory and recording for `seconds`. Rates come from the second half.
fn watch(daemon: &BenchDaemon, seconds: u32) -> Result<String> {
    let mut readings = Vec::new();
    for _ in 1..seconds {
        std::thread::sleep(Duration::from_secs(1));
        readings.push([daemon.cpu_seconds()?, daemon.recorded_mib()?, daemon.anonymous_mib()?]);
    }
    let late = &readings[readings.len() / 2..];
    let rate = |figure: usize| (late[late.len() - 1][figure] - late[0][figure]) / (late.len() - 1) as f64;
    let memory = readings.iter().map(|reading| reading[2]).fold(0.0, f64::max);
    Ok(format!("{:.1}% | {memory:.0} MiB | {:.1} MiB", 100.0 * rate(0), 3600.0 * rate(1)))
}

/// Returns the slowdown in the first minute, in the slowest stretch, and after that minute. `clock` is 0 for the elapsed
/// time and 1 for the CPU time.
fn slowdowns(traced: &mut Workload, plain: &mut Workload, clock: usize) -> Result<String> {
    let read =
        |it: &mut Workload| anyhow::Ok(serde_json::from_str::<Vec<[f64; 3]>>(&it.read_after("readings ")?)?);
    let (traced, plain) = (read(traced)?, read(plain)?);
    let ratio = |from: usize, to: usize| {
        let per_step = |it: &[[f64; 3]]| (it[to][clock] - it[from][clock]) / (it[to][2] - it[from][2]);
        per_step(&traced) / per_step(&plain)
    };
    let end = traced.len() - 1;
    let slowest = (STRETCH_SECONDS..=end).map(|to| ratio(to - STRETCH_SECONDS, to)).fold(0.0, f64::max);
    let later = if end > FIRST_SECONDS { format!("{:.3}", ratio(FIRST_SECONDS, end)) } else { String::new() };
    Ok(format!("{:.3} | {slowest:.3} | {later}", ratio(0, end.min(FIRST_SECONDS))))
}

fn measure(tool: Tool, model: &str, seconds: u32, python: &Path) -> Result<String> {
    let folder = tempfile::tempdir()?;
    let (daemon, is_large) = (BenchDaemon::start(folder.path())?, tool == Tool::AttachLarge);
    let free = <procfs::Meminfo as procfs::Current>::current()?.mem_available.unwrap_or(0);
    let needed = LARGE_JOB_GIB + 4;
    ensure!(!is_large || free >> 30 >= needed, "the large job needs {needed} GiB of free memory");
    let start = |mut launcher: Command, ballast: u64| {
        if model == "ranks" {
            launcher.words("-m torch.distributed.run --standalone --nproc-per-node 2");
        }
        Workload::start(launcher.args([WORKLOAD, model, &seconds.to_string(), &ballast.to_string()]))
    };
    let mut plain = start(command(python), 0)?;
    let mut traced = start(launcher(tool, python, &daemon), if is_large { LARGE_JOB_GIB } else { 0 })?;
    let (_, pid) = (plain.read_after("ready ")?, traced.read_after("ready ")?);
    let mut attached = match tool {
        Tool::Attach | Tool::AttachLarge => Some(daemon.attach(&pid, "")?),
        Tool::AttachExact => Some(daemon.attach(&pid, "--exact")?),
        _ => None,
    };
    [&mut plain, &mut traced].into_iter().try_for_each(Workload::resume)?;
    let daemon_usage =
        (attached.is_some() || tool == Tool::Run).then(|| watch(&daemon, seconds)).transpose()?;
    let ratios = slowdowns(&mut traced, &mut plain, if is_large { 0 } else { 1 })?;
    attached.iter_mut().chain([&mut traced.process]).try_for_each(|started| started.0.wait().map(drop))?;
    Ok(match daemon_usage {
        Some(daemon_usage) => format!("{ratios} | {} | {daemon_usage}", daemon.check_report()?),
        None => ratios,
    })
}

pub(crate) fn run(chosen: &[Tool], models: &[String], seconds: u32) -> Result<()> {
    suite::build()?;
    let python = tools::install_for_benchmark()?;
    println!(
        "| Tracer | Model | First minute | Slowest 5 s | Later | Stated | Events lost | Daemon's CPU | Its memory | Recorded per hour |"
    );
    println!("|---|---|---|---|---|---|---|---|---|---|");
    for &tool in if chosen.is_empty() { Tool::value_variants() } else { chosen } {
        // The other tracers follow one process only.
        let has_ranks = matches!(tool, Tool::None | Tool::Run | Tool::Attach | Tool::AttachExact);
        for model in models.iter().filter(|&model| has_ranks || model != "ranks") {
            println!("| {tool:?} | {model} | {} |", measure(tool, model, seconds, &python)?);
        }
    }
    Ok(())
}
