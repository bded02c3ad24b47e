//! Tests jobs that have several processes.

use serde_json::json;

use crate::support::*;

fn trace(kind: &str) -> Report {
    let dir = TestDir::new();
    dir.trace(&mut dir.start_ready(&mut dir.python("python-3.12", "family.py", kind)), "--epochs 12")
}

#[track_caller]
fn check_workers(kind: &str) {
    let report = trace(kind);
    report.verdict("leak").site(0, "family.py", "kept").rate(0, 4 * MIB, 1).cause("live_heap", 4 * MIB);
    assert_eq!(report["findings"][0]["roles"], json!(["worker 0", "worker 1"]));
    assert_eq!(report["findings"][0]["pids"].as_array().unwrap().len(), 2);
    report
        .check(report["epochs"][11]["host_bytes"].as_i64() < Some(200 * MIB), "inherited pages counted once");
}

#[test]
fn a_leak_in_forked_workers_is_named() {
    check_workers("fork");
}

#[test]
fn a_leak_in_spawned_workers_is_named() {
    check_workers("spawn");
}

#[test]
fn a_leak_in_the_workers_of_a_fork_server_is_named() {
    check_workers("forkserver");
}

#[test]
fn a_job_that_execs_is_followed() {
    check_workers("exec");
}

#[test]
fn brief_children_show_in_the_peaks_and_leave_nothing() {
    let report = trace("brief");
    report.verdict("steady");
    let outstanding = ["heap", "mapping"].map(|pool| report["outstanding"][pool]["bytes"].as_i64().unwrap());
    assert!(outstanding.iter().all(|&bytes| bytes < MIB), "{outstanding:?}");
    let sites = report.list("epochs").iter().map(|epoch| &epoch["peak_sites"][0]);
    assert!(sites.filter(|peak| peak["site"]["function"] == "live_briefly").count() >= 10);
}

#[test]
fn the_one_rank_that_leaks_under_torchrun_is_named() {
    let dir = TestDir::new();
    let mut command = dir.command(cached("torch/bin/python"), "-m torch.distributed.run --nproc-per-node=2");
    command.args(["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--rdzv-conf=is_host=1"]);
    let mut job = dir.start(command.arg("--local-addr=127.0.0.1").arg(fixture("torch_job.py")));
    job.await_text("epoch 2");
    let report = dir.trace(&mut job, "--epochs 6");
    // Each rank has a session of its own, so only the launcher can end them.
    job.interrupt();
    report.verdict("leak").site(0, "torch_job.py", "kept").rate(0, 4 * MIB, 1);
    assert_eq!(report["findings"][0]["roles"], json!(["rank 1"]));
}

#[test]
fn a_job_in_other_pid_and_mount_namespaces_is_traced_with_its_source() {
    let dir = TestDir::new();
    // The program and its source exist only inside the mount namespace.
    let script = r#"mkdir inner && mount -t tmpfs none inner && cp "$0" "$1" inner && cd inner &&
        cc -O2 -g -w -pthread pages.c -o pages && exec ./pages slow leak copy"#;
    let mut command = dir.command("unshare", "--pid --mount --mount-proc --kill-child sh -c");
    command.arg(script).args(["pages.c", "common.h"].map(fixture));
    let report = dir.trace(&mut dir.start_ready(&mut command), "--epochs 8");
    let leak = report.list("findings").iter().position(|finding| finding["verdict"] == "leak").unwrap();
    report.site(leak, "pages.c", "leak").cause("copy_on_write", 4 * MIB);
    assert!(report["findings"][leak]["site"]["source"].as_str().unwrap().contains("malloc(STEP)"));
}

#[test]
fn ps_lists_a_job_with_its_workers_and_its_trace() {
    let dir = TestDir::new();
    let mut job = dir.start_ready(&mut dir.python("torch", "torch_job.py", "workers=2"));
    let _tracer = dir.attach(&job, "");
    job.resume();
    let rows: serde_json::Value =
        serde_json::from_str(&dir.finish(&mut dir.leakline("ps --format json")).succeeded().stdout).unwrap();
    let row = rows.as_array().unwrap().iter().find(|row| row["pid"] == job.pid()).unwrap();
    assert_eq!([&row["framework"], &row["processes"]], [&json!("PyTorch"), &json!(3)]);
    assert!(
        row["host_bytes"].as_i64() > Some(100 * MIB) && row["traces"].as_array().unwrap().len() == 1,
        "{row}"
    );
    assert!(dir.finish(&mut dir.leakline("ps")).succeeded().stdout.contains(&format!("{} ", job.pid())));
}

mod long {
    use super::*;

    #[test]
    fn thirty_two_busy_workers_keep_the_daemon_small() {
        let dir = TestDir::new();
        let (daemon, address) = dir.daemon("");
        let mut job = dir.start_ready(&mut dir.python("torch", "torch_job.py", "workers=32"));
        let mut tracer = dir.attach(&job, &format!("--connect {address}"));
        job.resume();
        tracer.await_text("#10 ");
        let high_water = |pid| tracer_host::process::RssCounters::of(pid).unwrap().high_water as i64;
        let most = high_water(daemon.pid()) + high_water(daemon.workers()[0].as_raw_pid() as u32);
        tracer.interrupt().succeeded();
        let report = dir.report();
        report.verdict("leak").site(0, "torch_job.py", "kept").check(report.says("32 workers"), "32 workers");
        println!("the resident memory of the daemon and its worker reached {} MiB", most / MIB);
        assert!(most < 500 * MIB, "{most} bytes");
    }
}
