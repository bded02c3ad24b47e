//! `leakline check` is the gate for CI: it passes or fails a command or a recording.

use std::io::{Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, bail, ensure};
use leakline_proto::recording::{ReadError, RecordReader};
use tracer_analysis::compare::gate::{self, Gap, GateLimits, GateOutcome, Policy};
use tracer_analysis::report::Report;
use tracer_analysis::timeline::Timeline;
use tracer_model::Ending;

use super::run::{self, RunSpec};
use crate::args::{CheckArgs, DaemonArgs, GateArgs};
use crate::daemon::{Daemon, Sudo};
use crate::files::output::OutputFile;
use crate::files::replay::replay;
use crate::files::{input, settings};
use crate::launch::signals::Forwarder;
use crate::launch::sudo;
use crate::session::live::{self, Session};
use crate::terminal::{FAILED, OutStream};
use crate::views::gate::{self as views, GateReport};

type View = fn(&GateReport<'_>) -> String;
/// A file for CI to read, and the function that renders its content.
type Artifact = (OutputFile, View);

pub(crate) async fn check(daemons: &DaemonArgs, mut args: CheckArgs) -> Result<u8> {
    let recording = match (&args.recording[..], &args.command[..]) {
        ([], [_, ..]) => None,
        ([recording], []) => Some(recording.clone()),
        _ => bail!("give one recording, or a command after --, as in `leakline check -- python train.py`"),
    };
    ensure!(
        recording.is_none() || live::has_default_flags(&args.trace)? && !args.no_sampler,
        "the flags for tracing do nothing for a recording. Leave them out, or give a command after --"
    );
    settings::apply(&mut args)?;
    clear_artifacts(&args);
    let policy = policy(&args.gate)?;
    let (mut timeline, failure, artifacts, signals) = match &recording {
        Some(path) => (replay(path, |_, _| {})?, None, artifacts(&args)?, Forwarder::default()),
        None => trace(daemons, &args).await?,
    };
    let report = after_warm_up(&mut timeline, &args.gate);
    let mut gate = gate::decide(&timeline, &report, &policy);
    failure.into_iter().for_each(|(outcome, reason)| gate.set_failure(outcome, Gap::Error(reason)));

    let stopped_early = recording.is_none() && timeline.ending() != Some(Ending::JobEnded);
    if stopped_early && gate.outcome == GateOutcome::Passed {
        gate.set_failure(GateOutcome::Inconclusive, Gap::StoppedEarly);
    }

    let checked = GateReport { report: &report, gate: &gate, checkout: &input::repo_root() };
    let results = if recording.is_some() { OutStream::Stdout } else { OutStream::Stderr };
    results.emit(&views::render(&checked, args.trace.output.format))?;
    for (mut output, view) in artifacts {
        // The command may have written to the summary too, as steps of GitHub Actions do, so we append.
        let is_shared = Some(&output.path) == args.gate.markdown.as_ref() && output.path.is_file();
        let file = if is_shared { output.seek_to_end() } else { output.truncate() };
        file.and_then(|file| file.write_all(view(&checked).as_bytes()))
            .map_err(|error| anyhow!("cannot write {}: {error}. Free some space", output.path.display()))?;
    }
    signals.repeat_interrupt();
    Ok(match gate.outcome {
        GateOutcome::Passed => 0,
        GateOutcome::Failed => 1,
        GateOutcome::Error => FAILED,
        GateOutcome::Inconclusive => 3,
        GateOutcome::CommandFailed => 4,
    })
}

/// Reports on a timeline without its warm-up. A run and its baseline must both go through here.
fn after_warm_up(timeline: &mut Timeline, args: &GateArgs) -> Report {
    if let Some(warm_up) = args.warmup {
        timeline.skip_warm_up(warm_up);
    }
    Report::of(timeline)
}

fn policy(args: &GateArgs) -> Result<Policy> {
    let mut policy = Policy {
        host: GateLimits { growth: args.max_growth, peak: args.max_peak },
        device: GateLimits { growth: args.max_device_growth.or(args.max_growth), peak: args.max_device_peak },
        needs_devices: args.max_device_growth.is_some() || args.max_device_peak.is_some(),
        ..Policy::default()
    };
    for path in &args.suppress {
        let read = policy.suppressions.read(&input::read_text(path, "--suppress")?);
        read.map_err(|error| anyhow!("{}: {error}", path.display()))?;
    }
    if let Some(path) = &args.baseline {
        let mut timeline = replay(path, |_, _| {}).map_err(|error| anyhow!("the baseline: {error:#}"))?;
        policy.baseline = Some(after_warm_up(&mut timeline, args));
    }
    Ok(policy)
}

fn is_recording(path: &Path) -> bool {
    let file = Some(path).filter(|path| path.is_file()).and_then(|path| std::fs::File::open(path).ok());
    file.is_some_and(|file| {
        matches!(RecordReader::new(file.take(64)), Ok(_) | Err(ReadError::Newer(_) | ReadError::Damaged(_)))
    })
}

fn artifact_paths(gate: &GateArgs) -> impl Iterator<Item = (&PathBuf, View)> {
    let wanted: [(_, View); 3] =
        [(&gate.junit, views::junit), (&gate.sarif, views::sarif), (&gate.markdown, views::markdown)];
    wanted.into_iter().filter_map(|(path, view)| Some((path.as_ref()?, view)))
}

/// Returns whether a file must not be overwritten: any recording, and the check's own inputs and output.
fn is_protected(path: &Path, args: &CheckArgs) -> bool {
    let inputs =
        args.gate.suppress.iter().chain(&args.gate.baseline).chain(&args.config).chain(&args.recording);
    is_recording(path) || inputs.chain(&args.trace.output.output).any(|other| input::are_same(path, other))
}

/// Empties old result files, so that an earlier pass is not left standing if this check never finishes.
fn clear_artifacts(args: &CheckArgs) {
    let paths = artifact_paths(&args.gate).map(|(path, _)| path);
    for path in paths.filter(|path| path.is_file() && !is_protected(path, args)) {
        // A file that cannot be written is reported when it is reserved.
        let _ = std::fs::File::create(path);
    }
}

/// Reserves the result files. Each replaces that of the last run, as CI expects.
fn artifacts(args: &CheckArgs) -> Result<Vec<Artifact>> {
    let mut artifacts = Vec::<Artifact>::new();
    for (path, view) in artifact_paths(&args.gate) {
        let _ = path.parent().map(std::fs::create_dir_all);
        let output = OutputFile::reserve(path.clone(), true)
            .map_err(|error| anyhow!("{}", error.to_string().trim_end_matches(" with -o")))?;
        let is_repeated = artifacts.iter().any(|(other, _)| input::are_same(path, &other.path));
        if path.is_file() && (is_repeated || is_protected(path, args)) {
            bail!(
                "{} is a recording, or a file of this check's. Give the result another name",
                path.display()
            );
        }
        artifacts.push((output, view));
    }
    Ok(artifacts)
}

/// Runs the command. Returns its trace, any failure that overrides the gate's verdict, the result files,
/// and what catches signals.
async fn trace(
    daemons: &DaemonArgs,
    args: &CheckArgs,
) -> Result<(Timeline, Option<(GateOutcome, String)>, Vec<Artifact>, Forwarder)> {
    let mut daemon = Daemon::get(daemons, Sudo::NoPrompt).await?;
    let invoker = sudo::invoker().filter(|_| !args.as_root);
    let environment = invoker.as_ref().map_or_else(|| std::env::vars_os().collect(), sudo::environment);
    if let Some(user) = invoker {
        user.switch_to().map_err(|error| {
            anyhow!("cannot become uid {}: {error}. Leave out sudo, or add --as-root", user.uid)
        })?;
        daemon.reconnect(daemons).await?;
    }
    let artifacts = artifacts(args)?;

    let job =
        RunSpec { command: &args.command, environment, no_sampler: args.no_sampler, trace: &args.trace };
    let (mut timeline, mut is_recorded) = (Timeline::default(), true);
    let keep_timeline = async |session: Session| {
        Session::end_progress(&[&session]);
        is_recorded = session.is_recorded();
        timeline = session.close().await;
    };
    let (status, signals) = run::run_traced(&job, daemons, async { Ok(daemon) }, keep_timeline).await?;
    let error = |reason: &str| Some((GateOutcome::Error, reason.into()));
    let failure = match status {
        1.. => Some((GateOutcome::CommandFailed, format!("The command ended with status {status}."))),
        0 if !timeline.has_started() => error("The command could not be traced. Try `leakline doctor`."),
        0 if !is_recorded => error("The recording could not be written. Free some space."),
        0 => None,
    };
    Ok((timeline, failure, artifacts, signals))
}
