//! Lists what holds a job's memory right now, for `leakline snapshot`. It needs no trace and no probes.

use tracer_model::units::plural;
use tracer_model::{Inventory, Pid, ProcessUsage, SizedVariable};

use super::limits::SearchLimits;
use super::{SearchTarget, ranking};
use crate::error::RequestError;
use crate::job::scan::ProcessScan;
use crate::measure;
use crate::process::root::RootProcess;

/// At most this many Python processes are searched, and only those with a fiftieth of the job's memory.
const MAX_SEARCHED: usize = 4;
const MIN_SHARE_DIVISOR: u64 = 50;

/// Measures `root` and its descendants, and ranks the variables of the largest Python processes.
pub(crate) fn take(root: RootProcess, client_pid: Option<Pid>) -> Result<Inventory, RequestError> {
    let (pid, scan) = (root.pid, ProcessScan::of(root.pid, client_pid));
    let causes = measure::by_process(scan.measure_targets());
    let resident = |(pid, causes): (Pid, tracer_model::Causes)| {
        Some(ProcessUsage { member: scan.member(pid)?, host_bytes: causes.host_bytes(), causes })
    };
    let processes: Vec<_> = causes.into_iter().filter_map(resident).collect();
    if processes.first().is_none_or(|first| first.member.pid != pid) {
        if root.has_ended() {
            return Err(RequestError::NotFound(format!("process {pid} ended while it was being read")));
        }
        let message = format!("the memory of process {pid} cannot be read. Run leakline with sudo");
        return Err(RequestError::Denied(message));
    }

    let (mut variables, mut notes) = (Vec::<SizedVariable>::new(), Vec::new());
    if let unread @ 1.. = scan.descendants.saturating_sub(processes.len() - 1) {
        notes.push(format!("{} could not be read or had ended.", plural(unread as u64, "process")));
    }
    let total: u64 = processes.iter().map(|process| process.host_bytes).sum();
    let mut large: Vec<_> =
        processes.iter().filter(|process| process.host_bytes >= total / MIN_SHARE_DIVISOR).collect();
    large.sort_by_key(|process| std::cmp::Reverse(process.host_bytes));
    let mut targets: Vec<_> = large
        .iter()
        .filter_map(|it| Some(SearchTarget::of(it.member.pid, scan.job.processes.get(&it.member.pid)?)))
        .filter(|it| it.has_python())
        .collect();
    if let more @ 1.. = targets.drain(MAX_SEARCHED.min(targets.len())..).count() {
        let processes = plural(more as u64, "smaller Python process");
        notes.push(format!("The variables of {processes} are not listed; give one's PID to see them."));
    } else if targets.is_empty() {
        notes.push("The job does not run Python, so no variables are listed. `leakline attach` names what holds a leak in C or C++.".into());
    }
    targets.sort_by_key(|target| processes.iter().position(|process| process.member.pid == target.pid));
    let deadline = std::time::Instant::now() + super::limits::TIMEOUT;
    for target in targets {
        let pid = target.pid;
        let limits = SearchLimits { deadline, ..SearchLimits::new(pid, Default::default()) };
        let Some((ranked, is_partial)) = ranking::rank(&target, &limits) else {
            notes.push(format!("The variables of process {pid} cannot be read: it has ended, or its CPython is not 3.8 to 3.14."));
            continue;
        };
        if is_partial {
            notes.push(format!("The search of process {pid} met its limit, so its sizes are lower bounds."));
        }
        // A fork shares its parent's variables in the same pages, so they are listed only once.
        let is_inherited = |sized: &SizedVariable| {
            let is_same = |other: &SizedVariable| {
                other.variable.path == sized.variable.path
                    && other.host_bytes.abs_diff(sized.host_bytes) <= sized.host_bytes / 100
            };
            variables.iter().any(|other| Some(other.pid) == scan.forked_from(pid) && is_same(other))
        };
        variables.extend(Vec::from_iter(ranked.into_iter().filter(|sized| !is_inherited(sized))));
    }
    variables.sort_by_key(|sized| std::cmp::Reverse(sized.host_bytes.saturating_add(sized.device_bytes)));
    variables.truncate(ranking::MAX_VARIABLES);
    Ok(Inventory { command: root.command, processes, variables, notes })
}
