//! Finds the likely training jobs on this machine.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use procfs::process::Process;
use serde::Serialize;
use tracer_model::Pid;
use tracer_model::frame_rank::file_name;

use crate::process::{ProcessTree, RssCounters, is_fork, pss_bytes, stat};

/// Parts of the paths of mapped files, each with the framework that it shows. The first match wins.
const FRAMEWORKS: [(&str, &str); 9] = [
    ("/libtorch", "PyTorch"),
    ("/libtensorflow", "TensorFlow"),
    ("/jaxlib/", "JAX"),
    ("/libdarknet", "Darknet"),
    ("/darknet\n", "Darknet"),
    ("/libxgboost", "XGBoost"),
    ("lib_lightgbm", "LightGBM"),
    ("/libcuda.so", "CUDA"),
    ("/libamdhip64", "ROCm"),
];
/// Words that mark a Python command as training, when its mapped files cannot be read or tell nothing.
const TRAINING_WORDS: [&str; 5] = ["train", "finetune", "fine_tune", "torchrun", "deepspeed"];
/// The PSS of a larger process is not read, since the kernel would stall the process while it counts.
const MAX_WALKED: u64 = 2 << 30;

/// Growth is the lowest reading in the second half of these polls, less the lowest in the first half.
const POLLS: usize = 20;
const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// A job as `leakline ps` lists it. Its JSON is a public interface.
#[derive(Serialize)]
pub struct ListedJob {
    /// The root process.
    pub pid: Pid,
    /// The number of processes, the root included.
    pub processes: usize,
    /// The training framework, if one was recognised.
    pub framework: Option<String>,
    pub host_bytes: u64,
    /// A rough rate of growth, from two seconds of polling.
    pub bytes_per_hour: i64,
    /// The ids of the traces that are watching the job's processes.
    pub traces: Vec<String>,
    pub command: Vec<String>,
}

/// A process and its descendants.
struct JobCandidate {
    /// The root process comes first.
    pids: Vec<Pid>,
    command: Vec<String>,
    framework: Option<&'static str>,
}

/// Lists the likely jobs among the `visible` processes, largest first. Measuring growth takes two seconds.
pub fn list(traces: &[(Pid, String)], visible: impl Fn(Pid) -> bool, measure_growth: bool) -> Vec<ListedJob> {
    let jobs = find(&traces.iter().map(|&(pid, _)| pid).collect::<Vec<_>>(), visible);
    let (began, mut polls) = (Instant::now(), vec![Vec::new(); jobs.len()]);
    for _ in 0..if measure_growth && !jobs.is_empty() { POLLS } else { 0 } {
        jobs.iter().zip(&mut polls).for_each(|(job, polls)| polls.push(job.resident()));
        std::thread::sleep(POLL_INTERVAL);
    }
    let half = began.elapsed().as_secs_f64() / 2.0;
    let listed = |(job, polls): (JobCandidate, Vec<Vec<Option<u64>>>)| {
        let floor = |polls: &[Vec<Option<u64>>], index: usize| polls.iter().map(|poll| poll[index]).min()?;
        let (early, late) = polls.split_at(polls.len() / 2);
        let change = |index| Some(floor(late, index)? as f64 - floor(early, index)? as f64);
        let own_traces = traces.iter().filter(|(pid, _)| job.pids.contains(pid));
        ListedJob {
            pid: job.pids[0],
            processes: job.pids.len(),
            framework: job.framework.map(str::to_owned),
            host_bytes: job.host_bytes(),
            bytes_per_hour: ((0..job.pids.len()).filter_map(change).sum::<f64>() * 3600.0 / half) as i64,
            traces: own_traces.map(|(_, id)| id.clone()).collect(),
            command: job.command,
        }
    };
    let mut listed: Vec<_> = jobs.into_iter().zip(polls).map(listed).collect();
    listed.sort_by_key(|job| (std::cmp::Reverse(job.host_bytes), job.pid));
    listed
}

fn framework(pid: Pid) -> Option<&'static str> {
    let maps = std::fs::read(crate::process::proc_path(pid, "maps")).ok()?;
    let maps = String::from_utf8_lossy(&maps);
    FRAMEWORKS.into_iter().find(|(part, _)| maps.contains(part)).map(|(_, name)| name)
}

fn is_training_command(command: &[String]) -> bool {
    let program = command.first().map_or("", |program| file_name(program));
    let has_training_word =
        command.iter().any(|word| TRAINING_WORDS.iter().any(|part| file_name(word).contains(part)));
    program == "darknet" || program.starts_with("python") && has_training_word
}

/// Finds the outermost processes that look like training, or are among `traced`.
fn find(traced: &[Pid], visible: impl Fn(Pid) -> bool) -> Vec<JobCandidate> {
    let job = |process: Process| {
        let pid = Some(process.pid as Pid).filter(|&pid| visible(pid))?;
        let command = Some(crate::process::command(pid)).filter(|words| !words.is_empty())?;
        let framework = framework(pid);
        let is_likely = framework.is_some() || is_training_command(&command) || traced.contains(&pid);
        is_likely.then_some((pid, JobCandidate { pids: vec![pid], command, framework }))
    };
    let mut jobs: BTreeMap<Pid, JobCandidate> =
        procfs::process::all_processes().into_iter().flatten().flatten().filter_map(job).collect();
    let (tree, frameworks): (_, BTreeMap<_, _>) =
        (ProcessTree::read(&[]), jobs.iter().map(|(&pid, job)| (pid, job.framework)).collect());
    for (&pid, job) in &mut jobs {
        job.pids.extend(tree.descendants(pid, |_| false));
        job.framework = job.pids.iter().find_map(|pid| *frameworks.get(pid)?);
    }
    let inner: BTreeSet<Pid> = jobs.values().flat_map(|job| &job.pids[1..]).copied().collect();
    jobs.into_values().filter(|job| !inner.contains(&job.pids[0])).collect()
}

impl JobCandidate {
    /// Returns each process's resident bytes, or `None` for a process that has ended.
    fn resident(&self) -> Vec<Option<u64>> {
        self.pids.iter().map(|&pid| Some(RssCounters::of(pid)?.bytes)).collect()
    }

    /// Returns the job's memory with shared pages counted once. If PSS is not read, forks are left out
    /// instead.
    fn host_bytes(&self) -> u64 {
        let resident = self.resident();
        let may_walk = resident.iter().flatten().all(|&bytes| bytes <= MAX_WALKED);
        let shares = self.pids.iter().filter(|_| may_walk).filter_map(|&pid| pss_bytes(pid));
        shares.reduce(|a, b| a + b).unwrap_or_else(|| {
            let is_own = |&(index, _): &(usize, _)| {
                index == 0 || stat(self.pids[index]).is_some_and(|stat| !is_fork(&stat))
            };
            resident.into_iter().enumerate().filter(is_own).filter_map(|(_, bytes)| bytes).sum()
        })
    }
}
