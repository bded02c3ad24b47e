//! Describes one finding: how it grows, and where.

use tracer_analysis::report::{Cause, Evidence, Finding, FrameView, Phase, Report, Verdict};
use tracer_model::frame_rank::FrameRank;
use tracer_model::units::{bytes, plural};
use tracer_model::{Memory, StackEnd};

use super::words::{amount, epochs, memory_name, unit};
use crate::views::{frames, holder};

const SHOWN_NAMES: usize = 4;
const SHOWN_LINES: usize = 3;

fn noun(finding: &Finding) -> Option<&'static str> {
    Some(match finding.cause {
        Cause::Cache if finding.memory == Memory::Pinned => "pinned memory in PyTorch's cache",
        Cause::Cache => "cached but free GPU memory",
        _ if finding.memory != Memory::Host => memory_name(finding.memory),
        Cause::Allocations | Cause::PileUp | Cause::Spike | Cause::Resident => return None,
        Cause::PythonObjects => "small Python objects",
        Cause::Filling => "newly written pages",
        Cause::ThreadStacks => "thread stacks",
        Cause::Copies => "copied pages",
        Cause::Holes => "heap holes",
        Cause::PageCache => "page cache",
    })
}

fn short_list(names: &[String]) -> String {
    names[..names.len().min(SHOWN_NAMES)].join(", ")
        + if names.len() > SHOWN_NAMES { " and more" } else { "" }
}

pub(crate) fn summary(report: &Report, finding: &Finding) -> String {
    let kind = noun(finding).map(|noun| format!(" of {noun}")).unwrap_or_default();
    let (size, share) = (bytes(finding.bytes), finding.growing_epochs);
    let share = format!("in {share} of {}", epochs(report, report.epochs.len().max(share)));
    let mut facts = match (finding.verdict, finding.resting_epochs, finding.bytes_per_epoch_interval) {
        (Verdict::Bounded, Some(rest), _) => {
            vec![format!("{size}{kind}, bounded: flat for the last {}", epochs(report, rest))]
        }
        (Verdict::Bounded, _, None) => vec![format!("{size}{kind} so far")],
        (Verdict::Inconclusive, ..) => vec![format!("{size}{kind} so far"), share],
        (_, _, Some(interval)) => growth(report, finding, &kind, interval, share),
        _ if finding.cause == Cause::Spike => vec![format!("{size} at the top of the spike")],
        _ if report.clock.is_synthetic() => vec![format!("{size}{kind} at an epoch's peak")],
        _ => vec![format!("{size}{kind} at the peak"), share],
    };
    facts.extend(finding.ceiling_bytes.map(|size| format!("up to a ceiling of {}", bytes(size as i64))));
    facts.extend(finding.slowing.then(|| "slower than before".into()));
    facts.extend(finding.released.then(|| "until its run ended".into()));
    if !finding.devices.is_empty() {
        let indices: Vec<_> = finding.devices.iter().map(u32::to_string).collect();
        facts.push(format!("on GPU {}", indices.join(" and ")));
    }
    let mut places = Vec::new();
    if (finding.pids != [report.job.pid] || !finding.nodes.is_empty()) && !finding.roles.is_empty() {
        places.push(format!("in {}", short_list(&finding.roles)));
    }
    places.extend((!finding.nodes.is_empty()).then(|| format!("on {}", short_list(&finding.nodes))));
    facts.extend((!places.is_empty()).then(|| places.join(" ")));
    facts.join(", ")
        + match finding.evidence {
            Evidence::Inferred if finding.estimated && !finding.stack.is_empty() => {
                " (estimated; the site is inferred)"
            }
            _ if finding.estimated => " (estimated)",
            _ if finding.site.is_none() => "",
            Evidence::Exact => "",
            Evidence::Sampled => " (sampled)",
            Evidence::Inferred if finding.stack.is_empty() => "",
            Evidence::Inferred => " (the site is inferred)",
        }
}

fn growth(report: &Report, finding: &Finding, kind: &str, interval: [i64; 2], share: String) -> Vec<String> {
    let [low, high] = interval.map(|end| amount(report, end));
    let range = if low == high { String::new() } else { format!(" ({low} to {high})") };
    let mut facts =
        vec![format!("{}{kind} per {}{range}", amount(report, finding.bytes_per_epoch), unit(report))];
    if report.clock.is_synthetic() {
        facts.extend(finding.bytes_per_1000_steps.map(|rate| format!("{} per 1,000 steps", bytes(rate))));
    } else if finding.blocks_per_epoch >= 0.95 {
        facts.push(plural(finding.blocks_per_epoch.round() as u64, "block"));
    }
    facts.push(share);
    facts.extend(finding.period.filter(|&period| period > 1).map(|period| format!("a step every {period}")));
    facts.extend(finding.phase.map(|phase| match phase {
        Phase::Start => "at the start of each".into(),
        Phase::Middle => "in the middle of each".into(),
        Phase::End => "at the end of each".into(),
        Phase::Throughout => "all through each".into(),
    }));
    facts
}

/// Returns a labelled row for the heap holes that a finding causes, if they are large.
pub(crate) fn holes(report: &Report, finding: &Finding) -> Option<(&'static str, String)> {
    let holes = Some(finding.holes_per_epoch).filter(|&holes| holes > finding.bytes_per_epoch / 10)?;
    Some(("pins", format!("{} of heap holes per {} as well", amount(report, holes), unit(report))))
}

/// Returns labelled rows that say where a finding is, with the line to edit first.
pub(crate) fn location(finding: &Finding, whole: bool) -> Vec<(&'static str, String)> {
    let mut rows = holder::line_rows(finding);
    let (leads, held_by) = (!rows.is_empty(), holder::rows(finding));
    let allocation =
        [site_rows(&finding.parts()[0], finding.kept_at(), whole), line_rows(finding, whole)].concat();
    rows.extend(if leads { [held_by, allocation] } else { [allocation, held_by] }.concat());
    rows.extend(stack_rows(&finding.parts()[0]).into_iter().filter(|_| whole));
    rows
}

/// Lists the lines of a finding beyond its first, each with its share of the bytes.
fn line_rows(finding: &Finding, whole: bool) -> Vec<(&'static str, String)> {
    let parts = || finding.lines.iter().filter(|line| line.cause != Cause::Holes);
    let mut lines = Vec::<&Finding>::new();
    parts().for_each(|line| lines.extend(lines.iter().all(|it| it.site != line.site).then_some(line)));
    let lines = lines.get(1..).unwrap_or_default();
    let shown = &lines[..if whole || lines.len() <= SHOWN_LINES + 1 { lines.len() } else { SHOWN_LINES }];
    let total: f64 = parts().map(|line| line.bytes as f64).sum();
    let describe = |line: &&Finding| {
        let place = line.site.as_ref().map_or("lines too minor to name".into(), frames::describe);
        let own: f64 = parts().filter(|it| it.site == line.site).map(|it| it.bytes as f64).sum();
        let doubt = if line.holder.is_none() && finding.holder.is_some() { ", probably" } else { "" };
        format!("{place} ({:.0}%{doubt})", (100.0 * own / total).max(1.0))
    };
    let more = (lines.len() - shown.len()) as u64;
    let more =
        (more > 0).then(|| format!("{}; `leakline report --stacks` lists all", plural(more, "more line")));
    let label = |at| if at == 0 { "and at" } else { "" };
    shown.iter().map(describe).chain(more).enumerate().map(|(at, text)| (label(at), text)).collect()
}

fn stack_rows(finding: &Finding) -> Vec<(&'static str, String)> {
    let end = match finding.stack_end {
        _ if finding.site_index.is_none() => return Vec::new(),
        StackEnd::Root => None,
        StackEnd::TooDeep => Some("(deeper native frames were not copied)"),
        StackEnd::NoUnwindInfo | StackEnd::UnknownCode => {
            Some("(native frames end here: no unwind information)")
        }
        StackEnd::NotCopied => Some("(native frames were lost)"),
    };
    let texts = finding.stack.iter().map(frames::describe).chain(end.map(Into::into));
    texts.enumerate().map(|(at, text)| (if at == 0 { "stack" } else { "" }, text)).collect()
}

/// Describes the line that allocates. `kept_at` has been shown already.
fn site_rows(finding: &Finding, kept_at: Option<&FrameView>, whole: bool) -> Vec<(&'static str, String)> {
    let label = match finding.cause {
        Cause::Allocations | Cause::PileUp | Cause::Spike => "allocated at",
        Cause::PythonObjects if kept_at.is_some_and(|line| !finding.stack.contains(line)) => "maybe made at",
        Cause::PythonObjects => "made at",
        Cause::Filling | Cause::ThreadStacks | Cause::Copies => "written at",
        Cause::Holes => "pinned by",
        Cause::PageCache | Cause::Resident | Cause::Cache => return Vec::new(),
    };
    let Some((site, index)) = finding.site.as_ref().zip(finding.site_index) else {
        let unseen = match finding.estimated {
            true if finding.without_probes => "lines that only kernel probes can see; run leakline as root",
            true => "lines that no window has caught yet; trace for longer, or raise --budget",
            false => "lines that were not seen, or each too minor to name",
        };
        return vec![(label, unseen.into())];
    };
    let is_shown = kept_at.is_some_and(|line| (&line.file, line.line) == (&site.file, site.line));
    let mut rows = vec![(label, if is_shown { "the same line".into() } else { frames::describe(site) })];
    rows.extend(site.source.iter().filter(|_| !is_shown).map(|source| ("", format!("  {source}"))));
    rows.extend(finding.library_site.iter().map(|line| ("in library", frames::describe(line))));
    if finding.ambiguous {
        let doubt = "older blocks of this size are being freed, so this line may only refill a cache; \
             `leakline run` can tell";
        rows.push(("unsure", doubt.into()));
    }
    if whole {
        return rows;
    }
    let callers = finding.stack[index + 1..]
        .iter()
        .filter(|frame| frame.rank <= site.rank.max(FrameRank::User) && frame.rank != FrameRank::Runtime);
    let callers: Vec<String> = callers.take(2).map(frames::describe).collect();
    rows.push(("called from", callers.join(" < ")));
    rows.push(("through", frames::inner_calls(&finding.stack[..index])));
    rows.retain(|(_, text)| !text.is_empty());
    rows
}
