//! Measures what leakline itself takes: its time to start, its memory for an idle job, and its CPU for many threads.

use std::time::{Duration, Instant};

use anyhow::Result;

use super::workload::{BenchDaemon, ChildGuard, Workload};
use crate::shell::{Run, binary, command};
use crate::suite;

const STARTS: usize = 9;
const MINUTE: Duration = Duration::from_secs(60);

fn start_seconds() -> Result<f64> {
    let folder = tempfile::tempdir()?;
    let time = |_| {
        let began = Instant::now();
        command(binary("leakline"))
            .words("run -q -f -o")
            .arg(folder.path().join("trace"))
            .words("-- true")
            .output()?;
        Ok(began.elapsed().as_secs_f64())
    };
    let mut seconds = (0..STARTS).map(time).collect::<Result<Vec<_>>>()?;
    seconds.sort_by(f64::total_cmp);
    Ok(seconds[STARTS / 2])
}

fn idle_mib() -> Result<f64> {
    let folder = tempfile::tempdir()?;
    let (daemon, job) = (BenchDaemon::start(folder.path())?, ChildGuard(command("sleep").arg("60").spawn()?));
    let _client = daemon.attach(&job.0.id().to_string(), "")?;
    std::thread::sleep(MINUTE / 6);
    daemon.resident_mib()
}

/// Returns the daemon's percentage of a core in the first minute and in the second.
fn threads_share(buffers: &str) -> Result<[f64; 2]> {
    let folder = tempfile::tempdir()?;
    let daemon = BenchDaemon::start(folder.path())?;
    let mut job =
        Workload::start(command("/usr/bin/python3").args(["fixtures/bench/threads.py", "200", buffers]))?;
    let _client = daemon.attach(&job.read_after("ready ")?, "")?;
    job.resume()?;
    let _job = job.detach();
    let [first, both] = [(); 2].map(|()| (std::thread::sleep(MINUTE), daemon.cpu_seconds()).1);
    let (first, both) = (first?, both?);
    daemon.check_report()?;
    Ok([first, both - first].map(|seconds| 100.0 * seconds / MINUTE.as_secs_f64()))
}

pub(crate) fn daemon() -> Result<()> {
    suite::build()?;
    println!("`leakline run -- true` takes {:.2} s.", start_seconds()?);
    println!("The daemon and its worker have {:.0} MiB resident for an idle job.", idle_mib()?);
    for buffers in ["1", "20"] {
        let [first, later] = threads_share(buffers)?;
        println!(
            "For 200 threads with {buffers} buffers each, they take {first:.1}% of a core, and later {later:.1}%."
        );
    }
    Ok(())
}
