//! Formats rates, epochs and names in the same way for every view.

use tracer_analysis::charts::ChartLimit;
use tracer_analysis::report::{Finding, PageKind, Report, Verdict};
use tracer_model::frame_rank::file_name;
use tracer_model::units::{bytes, plural};
use tracer_model::{Clock, Limit, Memory, cause_names};

use crate::terminal::sanitize;
use crate::views::frames;

/// Returns the unit of time for rates. An interval means nothing to the job's owner, so its rates are per
/// hour.
pub(crate) fn unit(report: &Report) -> &'static str {
    if report.clock.is_synthetic() { "hour" } else { "epoch" }
}

/// Converts bytes per epoch to bytes per [`unit`], and formats them.
pub(crate) fn amount(report: &Report, per_epoch: i64) -> String {
    let factor = if report.clock.is_synthetic() { 3600.0 / report.pace.seconds } else { 1.0 };
    bytes((per_epoch as f64 * factor) as i64)
}

/// Formats bytes per epoch as in `4.0 MiB per epoch` or `1.2 GiB per hour`.
pub(crate) fn rate(report: &Report, per_epoch: i64) -> String {
    format!("{} per {}", amount(report, per_epoch), unit(report))
}

/// Formats a count, as in `3 epochs` or `3 intervals`.
pub(crate) fn epochs(report: &Report, number: usize) -> String {
    plural(number as u64, if report.clock.is_synthetic() { "interval" } else { "epoch" })
}

/// Returns the name of the job's program, or of its script if the program is an interpreter.
pub(crate) fn job_name(command: &[String]) -> &str {
    let program = command.first().map_or("the job", |program| file_name(program));
    let is_interpreter = program.starts_with("python") || ["sh", "bash", "torchrun"].contains(&program);
    let module = command.iter().skip_while(|word| *word != "-m").nth(1);
    let script =
        command.iter().skip(1).find(|word| [".py", ".sh"].iter().any(|ending| word.ends_with(ending)));
    script.or(module).filter(|_| is_interpreter).map_or(program, |script| file_name(script))
}

pub(crate) fn memory_name(memory: Memory) -> &'static str {
    match memory {
        Memory::Host => "RAM",
        Memory::Shared => "shared memory",
        Memory::Pinned => "pinned memory",
        Memory::Device => "GPU memory",
    }
}

pub(crate) fn page_kind_name(kind: PageKind) -> &'static str {
    match kind {
        PageKind::LiveHeap => cause_names::LIVE_HEAP,
        PageKind::AllocatorSlack => cause_names::HOLES,
        PageKind::OpaqueHeap => cause_names::OPAQUE_HEAP,
        PageKind::PythonObjects => cause_names::PYTHON_OBJECTS,
        PageKind::Mappings => cause_names::MAPPINGS,
        PageKind::Shared => cause_names::SHARED,
        PageKind::ThreadStacks => cause_names::THREAD_STACKS,
        PageKind::CopyOnWrite => cause_names::COPY_ON_WRITE,
        PageKind::Swap => cause_names::SWAP,
        PageKind::MappedFiles => cause_names::MAPPED_FILES,
        PageKind::PageCache => cause_names::PAGE_CACHE,
    }
}

pub(crate) fn verdict_name(verdict: Verdict) -> String {
    verdict.name().replace('_', "-")
}

/// Describes a finding's line to edit or else its site, or says that it has neither.
pub(crate) fn place(finding: &Finding) -> String {
    sanitize(&finding.first_line().map_or("no known line".into(), frames::describe))
}

/// Formats an unsigned number of bytes.
pub(crate) fn size(figure: u64) -> String {
    bytes(figure.min(i64::MAX as u64) as i64)
}

/// Names a limit, as in `the cgroup's 8.0 GiB`.
pub(crate) fn limit_name(limit: Limit, size: u64) -> String {
    let owner = match limit {
        Limit::Machine => "the machine's",
        Limit::Cgroup => "the cgroup's",
        Limit::DevShm => "/dev/shm's",
        Limit::Device => "the GPU's",
    };
    format!("{owner} {}", bytes(size as i64))
}

/// Names a limit, as in `6.1 GiB of the cgroup's 8.0 GiB` if other processes use some of it.
pub(crate) fn chart_limit_name(chart_limit: ChartLimit) -> String {
    let (own, limit) = (
        bytes(chart_limit.bytes as i64),
        limit_name(chart_limit.headroom.limit, chart_limit.headroom.limit_bytes),
    );
    if chart_limit.bytes < chart_limit.headroom.limit_bytes / 20 * 19 {
        format!("{own} of {limit}")
    } else {
        limit
    }
}

/// Says where a clock's epochs come from.
pub(crate) fn clock_name(clock: Clock) -> &'static str {
    match clock {
        Clock::Interval => "the time",
        Clock::Output => "the job's output",
        Clock::Buffer => "the job's output buffer",
        Clock::Log => "the job's log",
        Clock::Call => "calls of a function",
        Clock::Manual => "`leakline mark`",
        Clock::Restart => "restarts of the job's progress bar",
        Clock::Loader => "restarts of its DataLoader",
        Clock::Variable => "the variable that counts its epochs",
        Clock::Curve => "the period of its memory curve",
        Clock::Steps => "the job's step counter",
    }
}
