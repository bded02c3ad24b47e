//! Measures how much `run` slows a job that does nothing but start short subprocesses.

use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result};

use crate::shell::{Run, binary, command};
use crate::suite;

const RUNS: usize = 9;
/// Each job prints the seconds that its subprocesses took.
const JOBS: [(&str, &str, &str); 2] = [
    (
        "Python",
        "/usr/bin/python3",
        "import subprocess, time\nbegan = time.time()\nfor _ in range(1000): subprocess.run('/bin/true')\nprint(time.time() - began)",
    ),
    ("A shell", "bash", "TIMEFORMAT=%R; { time for _ in {1..1000}; do /bin/true; done; } 2>&1"),
];

/// Returns the seconds that the job has printed, and those that the whole command took.
fn time(mut command: Command) -> Result<[f64; 2]> {
    let (began, output) = (Instant::now(), command.output()?);
    let printed = String::from_utf8_lossy(&output.stdout).trim().parse();
    Ok([printed.with_context(|| format!("the job failed: {output:?}"))?, began.elapsed().as_secs_f64()])
}

pub(crate) fn subprocesses() -> Result<()> {
    suite::build()?;
    let folder = tempfile::tempdir()?;
    println!(
        "| Job | Privileges | Alone | Under `run` | Ratio | With leakline's start and end |\n|---|---|---|---|---|---|"
    );
    for (name, program, script) in JOBS {
        for (privileges, wrapper) in [("root", ""), ("none", "setpriv --inh-caps=-all --bounding-set=-all")] {
            let job = |is_traced: bool| {
                let mut job = command("env");
                job.words(wrapper);
                if is_traced {
                    job.arg(binary("leakline"))
                        .words("run -q -f -o")
                        .arg(folder.path().join("trace"))
                        .arg("--");
                }
                job.args([program, "-c", script]);
                time(job)
            };
            // The two take turns, so that both meet the same noise.
            let runs =
                (0..RUNS).map(|_| Ok([job(false)?, job(true)?].concat())).collect::<Result<Vec<_>>>()?;
            let [alone, _, traced, whole] = [0, 1, 2, 3].map(|figure| {
                let mut seconds = Vec::from_iter(runs.iter().map(|run| run[figure]));
                seconds.sort_by(f64::total_cmp);
                seconds[RUNS / 2]
            });
            println!(
                "| {name} | {privileges} | {alone:.2} s | {traced:.2} s | {:.2} | {whole:.2} s |",
                traced / alone
            );
        }
    }
    Ok(())
}
