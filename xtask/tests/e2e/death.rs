//! Tests jobs that reach their memory limit, each in a cgroup that the test creates.

use rustix::process::Signal;

use crate::support::*;

const KILLED: i32 = -9;

fn confined(dir: &TestDir, cgroup: &Cgroup, behaviours: &str) -> Process {
    dir.start_ready(&mut cgroup.wrap(dir, &dir.command(dir.build("pages.c", ""), behaviours)))
}

fn last_epoch(output: &str) -> f64 {
    output.lines().rev().find_map(|line| line.strip_prefix("epoch ")).unwrap().parse().unwrap()
}

#[test]
fn a_kill_is_reported_with_its_site_and_was_forecast_from_the_peaks() {
    let dir = TestDir::new();
    let cgroup = Cgroup::new(&dir, 240 * MIB);
    let mut job = confined(&dir, &cgroup, "leak pile");
    let (pid, mut tracer) = (job.pid(), dir.attach(&job, ""));
    job.resume();
    tracer.await_text("#21 ");
    let half_way = dir.report();
    tracer.finish().assert_exit(0, &["has killed"]);
    let (report, ended) = (dir.report(), job.finish());
    report.verdict("leak").site(0, "pages.c", "leak").check(report.says("KILLED"), "the kill");
    assert_eq!((ended.code, &report["killed"][0]["pid"]), (KILLED, &pid.into()));
    let left = last_epoch(&ended.stdout) - half_way.list("epochs").len() as f64;
    let forecast = half_way["forecast"]["epochs"].as_f64().unwrap();
    println!("{forecast:.1} epochs were forecast, and {left} were left");
    half_way.check(
        half_way["forecast"]["limit"] == "cgroup" && (forecast / left - 1.0).abs() < 0.2,
        &format!("{left} epochs"),
    );
}

#[test]
fn a_job_that_dies_of_a_spike_is_not_steady() {
    let dir = TestDir::new();
    let cgroup = Cgroup::new(&dir, 100 * MIB);
    let report = dir.trace(&mut confined(&dir, &cgroup, "spike"), "");
    report.verdict("peak").site(0, "pages.c", "spike").check(report.list("killed").len() == 1, "the kill");
}

#[test]
fn a_spike_is_a_peak_only_near_the_limit() {
    for (limit, verdict) in [(205, "peak"), (1000, "steady")] {
        let dir = TestDir::new();
        let cgroup = Cgroup::new(&dir, limit * MIB);
        dir.trace(&mut confined(&dir, &cgroup, "spike"), "--epochs 10").verdict(verdict);
    }
}

#[test]
fn a_plain_sigkill_is_not_blamed_on_memory() {
    let dir = TestDir::new();
    let job = dir.trainer("steady");
    let tracer = dir.attach(&job, "");
    job.signal(Signal::KILL);
    tracer.finish().succeeded();
    assert!(dir.report().list("killed").is_empty());
}

/// Returns the epoch in which a job given 200 MiB more is killed. If `traced`, leakline shares its cgroup.
fn death_with_little_left(dir: &TestDir, traced: bool) -> f64 {
    // If the job's cgroup were the first to read its code, it would evict and reread that for minutes before a kill.
    let read = r#"cat "$0"/lib/python*/site-packages/torch/lib/lib{c10,torch_cpu,torch_python,gomp}*.so* > /dev/null"#;
    dir.finish(dir.command("bash", "-c").arg(read).arg(cached("torch"))).succeeded();
    let cgroup = Cgroup::new(dir, 2000 * MIB);
    let mut job = dir.start_ready(&mut cgroup.wrap(dir, &dir.python("torch", "torch_job.py", "")));
    cgroup.limit(cgroup.anonymous_bytes() + 200 * MIB);
    let attach = dir.leakline(&format!("attach {} -o {RECORDING}", job.pid()));
    let mut tracer = traced.then(|| dir.start(&mut cgroup.wrap(dir, &attach)));
    tracer.iter_mut().for_each(|tracer| tracer.await_text("recording to"));
    job.resume();
    let ended = job.finish();
    tracer.into_iter().for_each(|tracer| drop(tracer.finish().succeeded()));
    assert_eq!(ended.code, KILLED);
    last_epoch(&ended.stdout)
}

#[test]
fn attaching_with_200_mib_left_gets_the_site_and_does_not_hasten_the_end() {
    let dir = TestDir::new();
    let [alone, traced] = [false, true].map(|traced| death_with_little_left(&dir, traced));
    println!("the job died in epoch {alone} alone, and in {traced} when traced");
    let report = dir.report();
    report
        .verdict("leak")
        .site(0, "torch_job.py", "kept")
        .check(report.list("killed").len() == 1, "the kill");
    assert!(report.functions(0).iter().any(|name| name.contains("c10::alloc_cpu")));
    assert!(traced >= alone - 1.0, "epoch {traced}, against {alone}");
}

/// The worker is stopped, as if the job grew too fast for it to give way.
#[test]
fn a_kill_is_recorded_when_the_kernel_has_killed_the_worker_first() {
    let dir = TestDir::new();
    let cgroup = Cgroup::new(&dir, 200 * MIB);
    let mut job = confined(&dir, &cgroup, "leak");
    let (daemon, address) = dir.daemon("");
    let mut tracer = dir.attach(&job, &format!("--connect {address}"));
    job.resume();
    tracer.await_text("#6 ");
    let worker = daemon.workers()[0];
    rustix::process::kill_process(worker, Signal::STOP).unwrap();
    cgroup.add(worker);
    tracer.finish().assert_exit(2, &["for lack of memory", "has killed pid"]);
    let report = dir.report();
    report.site(0, "pages.c", "leak").check(report["killed"][0]["pid"] == job.pid(), "the kill");
}

#[test]
fn attach_is_refused_inside_a_cgroup_with_no_memory_to_spare() {
    let dir = TestDir::new();
    let cgroup = Cgroup::new(&dir, 50 * MIB);
    let job = confined(&dir, &cgroup, "leak");
    dir.finish(&mut cgroup.wrap(&dir, &dir.leakline(&format!("attach {}", job.pid()))))
        .assert_exit(2, &["outside the job's cgroup"]);
    assert!(job.is_running());
}

#[test]
fn the_daemon_has_the_highest_oom_score() {
    let dir = TestDir::new();
    let (daemon, _) = dir.daemon("");
    assert_eq!(std::fs::read_to_string(format!("/proc/{}/oom_score_adj", daemon.pid())).unwrap(), "1000\n");
}

#[test]
fn a_long_epoch_is_on_disk_when_leakline_is_killed() {
    let dir = TestDir::new();
    let mut job = dir.trainer("leak none");
    let mut tracer = dir.attach(&job, EPOCH_LINE);
    job.resume();
    tracer.await_text("suspect: trainer.c:");
    tracer.signal(Signal::KILL);
    let report = dir.report();
    report.verdict("leak").site(0, "trainer.c", "row").check(report["ending"].is_null(), "no ending");
}

#[test]
fn on_limit_signals_the_job_and_runs_a_command() {
    let dir = TestDir::new();
    let cgroup = Cgroup::new(&dir, 100 * MIB);
    let mut job = confined(&dir, &cgroup, "leak handler");
    let mut command = dir.leakline(&format!("attach {} --on-limit 70% --signal USR1 --exec", job.pid()));
    let mut tracer = dir.start(command.arg("echo $LEAKLINE_LIMIT_BYTES > limit"));
    tracer.await_text("recording to");
    job.resume();
    let output = job.finish().succeeded().stdout;
    assert!(output.ends_with("saved\n") && (15.0..=20.0).contains(&last_epoch(&output)), "{output}");
    tracer.finish().assert_exit(0, &["sent SIGUSR1"]);
    let wanted = format!("{}\n", 100 * MIB);
    wait_until("the command", || {
        std::fs::read_to_string(dir.path("limit")).ok().filter(|text| *text == wanted)
    });
}

#[test]
fn on_limit_holds_back_a_signal_that_would_kill() {
    let dir = TestDir::new();
    let cgroup = Cgroup::new(&dir, 400 * MIB);
    let mut job = confined(&dir, &cgroup, "leak");
    let mut tracer = dir.attach(&job, "--on-limit 5% --signal usr1");
    job.resume();
    tracer.await_text("no handler");
    assert!(job.is_running());
}
