//! Measures the search for a holder in a large job, and the job's pace beside an untraced twin on one core.

use std::path::Path;

use anyhow::{Context, Result};
use serde_json::Value;

use super::workload::{BenchDaemon, Workload};
use crate::shell::command;
use crate::{suite, tools};

const LEAK_KINDS: [&str; 3] = ["list", "deep", "garbage"];
const EPOCHS: usize = 80;

/// Waits for the workload's next epoch, and returns its end time and its length.
fn next_epoch(workload: &mut Workload) -> Result<(f64, f64)> {
    let line = workload.read_after("took ")?;
    let (end, length) = line.split_once(' ').context("the workload's line lacks a figure")?;
    Ok((end.parse()?, length.parse()?))
}

fn measure(leak_kind: &str, python: &Path) -> Result<String> {
    let folder = tempfile::tempdir()?;
    let start = |mode| Workload::start(command(python).args(["fixtures/bench/hoard.py", mode]));
    let (daemon, mut job, mut twin) = (BenchDaemon::start(folder.path())?, start(leak_kind)?, start("twin")?);
    let (_, _client) = (twin.read_after("ready ")?, daemon.attach(&job.read_after("ready ")?, "--burst 0s")?);
    [&mut job, &mut twin].into_iter().try_for_each(Workload::resume)?;
    let (mut epochs, mut spent, mut most) = (Vec::new(), vec![0.0], 0f64);
    while epochs.len() < EPOCHS {
        epochs.push(next_epoch(&mut job)?);
        spent.push(daemon.thread_seconds("holder")?);
        most = most.max(daemon.anonymous_mib()?);
    }
    let mut twins = vec![next_epoch(&mut twin)?];
    while twins[twins.len() - 1].0 < epochs[EPOCHS - 1].0 {
        twins.push(next_epoch(&mut twin)?);
    }
    let finding = &serde_json::from_str::<Value>(&daemon.report("json")?)?["findings"][0];
    let answer = finding["holder"]["path"].as_str().or(finding["holder_reason"].as_str());
    let answer = answer.context("no search was made")?;

    let spent = Vec::from_iter(spent.windows(2).map(|pair| pair[1] - pair[0]));
    let longest = spent.split(|&spent| spent < 0.05).map(|search| search.iter().sum()).fold(0.0, f64::max);
    // The number of epochs that the twin completed during one epoch of the job.
    let twin_epochs = |&(end, length): &(f64, f64)| -> f64 {
        let overlap =
            |twin_end: f64, twin_length: f64| twin_end.min(end) - (twin_end - twin_length).max(end - length);
        twins.iter().map(|&(end, length)| overlap(end, length).max(0.0) / length).sum()
    };
    let ratio = |is_busy| {
        let own = epochs.iter().zip(&spent).filter(|&(epoch, &spent)| (spent > epoch.1 / 4.0) == is_busy);
        let ratios = Vec::from_iter(own.map(|(epoch, _)| twin_epochs(epoch)));
        match ratios.len() {
            ..3 => "too brief".into(),
            count => format!("{:.3}", ratios.iter().sum::<f64>() / count as f64),
        }
    };
    Ok(format!("{answer} | {longest:.1} s | {most:.0} MiB | {} | {}", ratio(true), ratio(false)))
}

pub(crate) fn holder() -> Result<()> {
    suite::build()?;
    let python = tools::install_for_benchmark()?;
    println!("| Leak | Answer | Longest search | The daemon's memory | Slowdown during it | Otherwise |");
    println!("|---|---|---|---|---|---|");
    for leak_kind in LEAK_KINDS {
        println!("| {leak_kind} | {} |", measure(leak_kind, &python)?);
    }
    Ok(())
}
