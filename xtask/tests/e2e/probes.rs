//! Tests what the probes count, and that they are removed when leakline dies.

use rustix::process::{Signal, kill_process};

use crate::support::*;

/// RHEL 9 has all that the probes need under an older version number.
#[test]
fn a_kernel_is_not_refused_for_its_version_number() {
    let dir = TestDir::new();
    let mut doctor = dir.command("setarch", &format!("{} --uname-2.6", std::env::consts::ARCH));
    let checks = dir.finish(doctor.arg(binary("leakline")).arg("doctor")).succeeded().stdout;
    assert!(checks.contains("Linux 2.6") && checks.contains("This machine can trace"), "{checks}");
}

fn check_exact(daemon_flags: &str) {
    let dir = TestDir::new();
    let (_daemon, address) = dir.daemon(daemon_flags);
    let mut job = dir.start_ready(&mut dir.command(dir.build("exact.c", "-fno-builtin"), ""));
    let tracer = dir.attach(&job, &format!("--exact --epoch-every 100ms --connect {address}"));
    job.resume();
    job.await_text("counted");
    tracer.interrupt().succeeded();

    let own: Vec<i64> = job.stdout().split_whitespace().map(|figure| figure.parse().unwrap()).collect();
    let report = dir.report();
    let (heap, mapping) = (&report["outstanding"]["heap"], &report["outstanding"]["mapping"]);
    assert_eq!(
        own,
        [&heap["bytes"], &heap["blocks"], &mapping["bytes"]].map(|figure| figure.as_i64().unwrap())
    );
    assert_eq!(report["lost_events"], 0);
    assert!(!is_probed(job.pid()));
}

#[test]
fn exact_totals_equal_the_programs_own_to_the_byte() {
    check_exact("");
}

#[test]
fn exact_totals_hold_with_the_uprobes_of_older_kernels() {
    check_exact("--single-uprobes");
}

#[test]
fn a_partly_unmapped_mapping_leaks_the_rest() {
    let dir = TestDir::new();
    let report = dir.trace(&mut dir.trainer("mmap"), &format!("{EPOCH_LINE} --epochs 6"));
    report.verdict("leak").site(0, "trainer.c", "shard").rate(0, 2 * MIB, 0);
}

#[test]
fn small_blocks_are_sampled_and_scaled_to_the_true_rate() {
    let dir = TestDir::new();
    let report = dir.trace(&mut dir.trainer("small"), &format!("{EPOCH_LINE} --epochs 8"));
    report.verdict("leak").site(0, "trainer.c", "row").rate(0, 2 * MIB, 15);
    assert_eq!(report["findings"][0]["evidence"], "sampled");
}

#[test]
fn an_overflowing_ring_is_logged_and_counted_and_makes_no_leak() {
    let dir = TestDir::new();
    let (mut daemon, address) = dir.daemon("");
    let mut job = dir.start_ready(&mut dir.command(dir.build("storm.c", ""), ""));
    let tracer = dir.attach(&job, &format!("{EPOCH_LINE} --epochs 6 --connect {address}"));
    let worker = daemon.workers()[0];
    kill_process(worker, Signal::STOP).unwrap();
    job.resume();
    job.await_text("stormed");
    kill_process(worker, Signal::CONT).unwrap();
    daemon.await_text("dropped data");
    job.resume();
    tracer.finish().succeeded();
    let report = dir.report();
    report.flat().notice("overflow", "events were lost").check(report["lost_events"] != 0, "lost events");
}

#[test]
fn a_killed_daemon_leaves_no_probe_and_a_readable_recording() {
    let dir = TestDir::new();
    let (daemon, address) = dir.daemon("");
    let mut job = dir.trainer("leak");
    let mut tracer = dir.attach(&job, &format!("{EPOCH_LINE} --connect {address}"));
    assert!(is_probed(job.pid()));
    job.resume();
    tracer.await_text("epoch 6");
    daemon.signal(Signal::KILL);
    let ended = tracer.finish().assert_exit(2, &["the daemon stopped answering", "what was gathered"]);
    assert!(ended.stdout.starts_with("LEAK"));
    dir.report().verdict("leak").site(0, "trainer.c", "row");
    wait_until("the probes to go", || (!is_probed(job.pid())).then_some(()));
    assert!(job.is_running());
}

#[test]
fn a_killed_client_takes_its_private_daemon_and_probes_with_it() {
    let dir = TestDir::new();
    let job = dir.trainer("steady");
    dir.attach(&job, "").signal(Signal::KILL);
    wait_until("the probes to go", || (!is_probed(job.pid())).then_some(()));
    assert!(job.is_running());
}

#[test]
fn tracing_works_from_inside_a_pid_namespace() {
    let dir = TestDir::new();
    let run = dir.under_run(EPOCH_LINE, &dir.command(dir.build("trainer.c", ""), "leak write 8"));
    let mut contained = dir.command("unshare", "--pid --fork --mount-proc --kill-child");
    dir.finish(contained.arg(run.get_program()).args(run.get_args())).succeeded();
    dir.report().verdict("leak").site(0, "trainer.c", "row");
}

#[test]
fn doctor_and_demo_work() {
    let dir = TestDir::new();
    assert!(dir.finish(&mut dir.leakline("doctor")).succeeded().stdout.contains("unwound to its root"));
    let demo = dir.finish(&mut dir.leakline("demo")).succeeded().stdout;
    assert!(demo.starts_with("LEAK") && demo.contains("predictions.push("), "{demo}");
}
