//! Renders a report as one screen of text.

pub(super) mod advice;
pub(super) mod devices;
pub(super) mod doubts;
pub(super) mod finding;
pub(super) mod headline;
pub(super) mod notices;
pub(crate) mod words;

use tracer_analysis::report::{PageKind, Report, Verdict};

use tracer_model::units::{bytes, duration, plural};
use tracer_model::{Clock, Ending, Memory, Overhead};

use super::{edit, holder};
use crate::terminal::sanitize;
use advice::advice;
use words::{amount, clock_name, epochs, page_kind_name, rate};

const SHOWN_FINDINGS: usize = 3;
const WIDTH: usize = 100;
const LABEL_WIDTH: usize = 14;

pub(super) fn render(report: &Report, whole: bool) -> String {
    lines(report, whole, WIDTH).iter().map(|line| sanitize(line.trim_end()) + "\n").collect()
}

/// Returns the indented label that goes before the text of a row.
pub(super) fn labelled(label: &str) -> String {
    format!("     {label:LABEL_WIDTH$}")
}

pub(super) fn lines(report: &Report, whole: bool, width: usize) -> Vec<String> {
    let wrap = |lead: &str, sentence: &str| wrap_to(width, lead, sentence);
    let mut lines = vec![headline::verdict(report)];
    lines.extend(headline::outlook(report).iter().flat_map(|sentence| wrap("  ", sentence)));
    if let Some((sentence, rows)) = report.out_of_memory.last().map(devices::describe_oom) {
        lines.extend(wrap("  ", &sentence));
        lines.extend(rows.into_iter().map(|(name, text)| labelled(name) + &text));
    }
    for doubt in &doubts::doubts(report) {
        lines.push(String::new());
        lines.extend(wrap("  ", doubt));
    }
    let shown =
        &report.findings[..if whole { usize::MAX } else { SHOWN_FINDINGS }.min(report.findings.len())];
    for (index, finding) in shown.iter().enumerate() {
        lines.push(String::new());
        lines.extend(wrap(&format!("  {}. ", index + 1), &finding::summary(report, finding)));
        for (name, text) in finding::location(finding, whole) {
            match name {
                holder::HELD_BY | holder::OBJECTS => lines.extend(wrap(&labelled(name), &text)),
                _ => lines.push(labelled(name) + &text),
            }
        }
        lines.extend(finding::holes(report, finding).map(|(name, text)| labelled(name) + &text));
        let is_said = shown[..index].iter().any(|earlier| advice(earlier) == advice(finding));
        if !is_said && finding.verdict != Verdict::Inconclusive {
            lines.extend(wrap(&labelled("what to do"), advice(finding)));
        }
        lines.extend(edit::rows(finding).into_iter().map(|(name, text)| labelled(name) + &text));
    }
    lines.push(String::new());
    let more = (report.findings.len() - shown.len()) as u64;
    let more = (more > 0)
        .then(|| format!("{} more; `leakline report --stacks` lists all.", plural(more, "finding")));
    lines.extend(more.into_iter().chain(footer(report)).flat_map(|sentence| wrap("  ", &sentence)));
    lines
}

/// Describes the job's growth by cause. Harmless growth is given separately, so that the total is the
/// headline's.
fn breakdown(report: &Report) -> Option<String> {
    let grows = report.findings.iter().any(|it| it.bytes_per_epoch > 0 && it.memory != Memory::Device);
    let (whole, harmful) = (&report.breakdown, report.harmful_growth(false));
    let [mapped, cached] = [PageKind::MappedFiles, PageKind::PageCache].map(|kind| whole.causes[&kind]);
    let in_files = if harmful > 0 { mapped.saturating_add(cached) } else { 0 };
    let growth = Some(whole.growth.saturating_sub(in_files)).filter(|&growth| grows && growth > 0)?;
    let is_notable = |rate: i64| rate.saturating_abs() > growth / 50;
    let mut causes = Vec::from_iter(whole.causes.clone());
    causes.retain(|&(kind, rate)| is_notable(rate) && (harmful == 0 || kind < PageKind::MappedFiles));
    causes.sort_by_key(|&(_, rate)| std::cmp::Reverse(rate));
    let describe = |(kind, rate)| format!("{} {}", amount(report, rate), page_kind_name(kind));
    let mut causes = Vec::from_iter(causes.into_iter().map(describe));
    let rest =
        if is_notable(whole.unexplained) { amount(report, whole.unexplained) } else { "under 2%".into() };
    causes.push(rest + " unexplained");
    let mut sentence = format!("In all it gains {}: {}.", rate(report, growth), causes.join(", "));
    let harmless = growth.saturating_sub(harmful);
    if harmful > 0 && is_notable(harmless) {
        sentence += &format!(" Of that, {} goes into a buffer that fits.", amount(report, harmless));
    }
    if is_notable(in_files.max(0)) {
        let pages = amount(report, in_files);
        sentence += &format!(" It also gains {pages} of file pages, which the kernel can take back.");
    }
    Some(sentence)
}

fn overhead(cost: Overhead) -> String {
    if cost.added_seconds == 0.0 && cost.estimated_since.is_some() {
        return "The heap was counted by size from outside the job, so its figures are estimates.".into();
    }
    let mut text = format!("Tracing added about {}", duration(cost.added_seconds));
    // The job's own time is what is left after the added time, so it is uncertain where little is left.
    if cost.added_seconds > 2.0 * cost.running_seconds.max(1.0) {
        text += " (most of its running time)";
    } else if cost.running_seconds >= 1.0 {
        text += &format!(" ({:.1}%)", 100.0 * cost.added_seconds / cost.running_seconds);
    }
    let Some(since) = cost.estimated_since else { return text + " to the job." };
    let start = if since < 1.0 { "The".into() } else { format!("After {} the", duration(since)) };
    text += &format!(" to the job. {start} heap was counted by size");
    if cost.windows > 0 {
        text += &format!(", and probed only in {}", plural(cost.windows, "window"));
    }
    text + ": its figures are estimates."
}

/// Returns the sentences that follow the findings.
pub(super) fn footer(report: &Report) -> Vec<String> {
    let mut sentences = Vec::from_iter(breakdown(report));
    let gpus = report.epochs.last().into_iter().flat_map(|epoch| &epoch.devices);
    sentences.extend(
        gpus.map(|used| format!("On {} it has {}.", devices::name(used.device), devices::usage(used))),
    );
    sentences.extend(notices::notices(report).iter().map(|notice| format!("Note: {}", notice.message)));
    sentences.extend(match report.ending {
        None => Some("Note: The trace was cut short. This covers it up to its last whole record.".into()),
        Some(Ending::Yielded) => {
            Some("Note: Memory ran short, so the trace ended to free its own memory for the job.".into())
        }
        Some(_) => None,
    });
    sentences.extend(report.overhead.map(overhead));
    let source = match (report.clock, report.pace.steps) {
        (Clock::Interval, _) if report.epochs.is_empty() => String::new(),
        (Clock::Steps, Some(steps)) => format!(" of {}", plural(steps.round() as u64, "step")),
        (Clock::Interval, _) => format!(" of {}", duration(report.pace.traced_seconds)),
        (clock, _) => format!(", from {},", clock_name(clock)),
    };
    let ram =
        report.epochs.last().map(|epoch| format!("; {} of RAM at the last", bytes(epoch.host_bytes as i64)));
    let stacks =
        (report.counters.stacks > 0).then(|| format!("; {}", plural(report.counters.stacks, "stack")));
    sentences.push(format!(
        "Judged on {}{source} in {}{}{}.{}",
        epochs(report, report.epochs.len()),
        duration(report.job.seconds),
        ram.unwrap_or_default(),
        stacks.unwrap_or_default(),
        if report.ending == Some(Ending::JobEnded) { " The job has ended." } else { "" }
    ));
    sentences
}

/// Breaks a sentence into lines: the first after `lead`, and the others beneath it.
pub(super) fn wrap(lead: &str, sentence: &str) -> Vec<String> {
    wrap_to(WIDTH, lead, sentence)
}

pub(super) fn wrap_to(width: usize, lead: &str, sentence: &str) -> Vec<String> {
    let mut lines: Vec<String> = Vec::new();
    for word in sentence.split_whitespace() {
        match lines.last_mut() {
            Some(line) if line.chars().count() + word.chars().count() < width => *line += &format!(" {word}"),
            Some(_) => lines.push(" ".repeat(lead.len()) + word),
            None => lines.push(format!("{lead}{word}")),
        }
    }
    lines
}
