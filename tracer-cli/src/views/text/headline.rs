//! Writes the first lines of a report: the verdict, and what becomes of the job.

use std::collections::BTreeMap;

use tracer_analysis::report::{Cause, Finding, Forecast, Report, Verdict};
use tracer_model::Memory;
use tracer_model::units::{bytes, count, duration, plural};

use super::words::{self, amount, epochs, job_name, limit_name, memory_name, unit, verdict_name};

/// Names the job, as in `train.py (pid 4242, 8 workers)`.
fn job(report: &Report) -> String {
    let mut facts = vec![match report.nodes.len() {
        0 => format!("pid {}", report.job.pid),
        nodes => plural(nodes as u64, "node"),
    }];
    for noun in ["rank", "worker"] {
        let has_role = |role: &str| role.rsplit(' ').nth(1) == Some(noun);
        let number = report.job.processes.iter().filter(|member| has_role(&member.role)).count();
        facts.extend((number > 0).then(|| plural(number as u64, noun)));
    }
    format!("{} ({})", job_name(&report.job.command), facts.join(", "))
}

fn main_findings(report: &Report) -> impl Iterator<Item = &Finding> {
    report.findings.iter().filter(|finding| finding.verdict == report.verdict)
}

/// Joins amounts, as in `4.0 MiB of RAM and 2.0 MiB of GPU memory`.
fn by_memory(amounts: impl Iterator<Item = (Memory, String)>) -> String {
    amounts.map(|(memory, it)| format!("{it} of {}", memory_name(memory))).collect::<Vec<_>>().join(" and ")
}

pub(crate) fn verdict(report: &Report) -> String {
    let rate =
        by_memory(report.bytes_per_epoch.iter().map(|(&memory, &rate)| (memory, amount(report, rate))));
    let rate = format!("{rate} per {}", unit(report));
    let mut sizes = BTreeMap::<Memory, i64>::new();
    for finding in main_findings(report) {
        let size = sizes.entry(finding.memory).or_default();
        *size = size.saturating_add(finding.bytes);
    }
    let size = by_memory(sizes.into_iter().map(|(memory, size)| (memory, bytes(size))));
    let is_growing = |it: &&Finding| it.verdict.is_harmful() && it.bytes_per_epoch > 0;
    let is_mixed = report.findings.iter().filter(is_growing).any(|it| it.verdict != report.verdict);
    let first = main_findings(report).next();
    let ceiling =
        first.filter(|it| it.bytes_per_epoch > 0).and_then(|it| Some(bytes(it.ceiling_bytes? as i64)));
    let are_all = |cause| main_findings(report).all(|finding| finding.cause == cause);
    let first_rate = first.map(|finding| finding.bytes_per_epoch);
    let predicate = match report.verdict {
        Verdict::Leak if are_all(Cause::Filling) => {
            format!("gains {rate}, as it fills memory that it allocated earlier")
        }
        Verdict::Leak if is_mixed => format!("gains {rate}, most of all through leaks"),
        Verdict::Leak if main_findings(report).all(|finding| finding.released) => {
            format!("leaks {rate}, and frees that only when a run ends")
        }
        Verdict::Leak => format!("leaks {rate}"),
        Verdict::Peak if first.is_some_and(|finding| finding.cause == Cause::Spike) => {
            format!("took {size} in one spike, at its limit")
        }
        Verdict::Peak if report.clock.is_synthetic() => {
            format!("piles up {size} again and again, and releases it each time")
        }
        Verdict::Peak => format!("piles up {size} within an epoch, then releases it"),
        Verdict::CopyOnWrite if first_rate == Some(0) => {
            format!("copies {size} into forked processes within an epoch")
        }
        Verdict::CopyOnWrite if is_mixed => format!("gains {rate}, most of all through copies"),
        Verdict::CopyOnWrite => format!("copies {rate} into forked processes"),
        Verdict::Fragmentation if is_mixed => format!("gains {rate}, most of all as free room"),
        Verdict::Fragmentation if are_all(Cause::Cache) => format!("loses {rate} to its framework's cache"),
        Verdict::Fragmentation => format!("loses {rate} to holes in its heap"),
        Verdict::PageCache => format!(
            "is not leaking; only buff/cache grows, by {}",
            words::rate(report, first_rate.unwrap_or(0))
        ),
        Verdict::Bounded => match ceiling {
            Some(ceiling) => format!("is filling {ceiling} that it allocated once, and that fits"),
            None => format!("gained {size}, then stopped growing"),
        },
        Verdict::Steady => {
            format!("has no leak of {} or more", words::rate(report, report.detection_limit.unwrap_or(0)))
        }
        Verdict::Inconclusive => return format!("INCONCLUSIVE  {}", job(report)),
    };
    let word =
        if report.verdict == Verdict::PageCache { "page cache".into() } else { verdict_name(report.verdict) };
    format!("{}  {} {predicate}", word.to_uppercase(), job(report))
}

/// Says that the job was killed, or when it will run out of memory.
pub(crate) fn outlook(report: &Report) -> Vec<String> {
    let Some((first, others)) = report.killed.split_first() else {
        return report
            .device_forecast
            .iter()
            .chain(&report.forecast)
            .map(|it| forecast(report, it))
            .collect();
    };
    let victim = match first.role.as_str() {
        "" | "main" => format!("pid {}", first.pid),
        role => format!("{role} (pid {})", first.pid),
    };
    let more = if others.is_empty() { String::new() } else { format!(" and {} more", others.len()) };
    vec![format!("KILLED: the kernel ended {victim}{more} for lack of memory.")]
}

fn forecast(report: &Report, forecast: &Forecast) -> String {
    let (limit, time) = (limit_name(forecast.limit, forecast.limit_bytes), duration(forecast.seconds));
    let limit =
        forecast.device.map_or(limit.clone(), |index| limit.replace("the GPU", &format!("GPU {index}")));
    let limit = forecast.node.as_ref().map_or(limit.clone(), |node| format!("{limit} on {node}"));
    let [earliest, latest] = forecast.epochs_interval.map(|end| match report.clock.is_synthetic() {
        true => duration(end * report.pace.seconds),
        false => count(end as u64),
    });
    let range = if earliest == latest { String::new() } else { format!("{earliest} to {latest}") };
    let when = match (report.clock.is_synthetic(), range.is_empty()) {
        (true, true) => time,
        (true, false) => format!("{time} ({range})"),
        (false, true) => format!("{} ({time})", epochs(report, forecast.epochs as usize)),
        (false, false) => format!("{} ({range}), or {time}", epochs(report, forecast.epochs as usize)),
    };
    let step = match (forecast.at_step.filter(|_| report.clock.is_synthetic()), forecast.last_step) {
        (Some(step), Some(last)) if step > last => {
            format!(", at step {}; but it stops at {}", count(step), count(last))
        }
        (Some(step), Some(last)) => format!(", at step {} of {}", count(step), count(last)),
        (Some(step), None) => format!(", at step {}", count(step)),
        (None, _) => String::new(),
    };
    let levels_off =
        |it: &Finding| it.cause == Cause::Copies || it.cause == Cause::Filling && it.ceiling_bytes.is_none();
    let opening = if report.verdict == Verdict::Inconclusive {
        "If that goes on, it"
    } else if report.findings.first().is_some_and(levels_off) {
        "Unless this levels off first, it"
    } else {
        "It"
    };
    let outcome = match forecast.finishes {
        Some(true) => "it should finish in time",
        Some(false) => "it will not finish at this rate",
        None => "it may not finish",
    };
    let to_run = forecast.epochs_to_run.map(|to_run| to_run.ceil() as u64).filter(|&to_run| to_run > 0);
    let plan = to_run.map(|to_run| format!(" Its log plans {}, so {outcome}.", plural(to_run, "more epoch")));
    format!("{opening} will have used {limit} in about {when}{step}.{}", plan.unwrap_or_default())
}
