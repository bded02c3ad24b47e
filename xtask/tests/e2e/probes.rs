//! What the probes count.

use rustix::process::Signal;

use crate::support::*;

fn check_exact(daemon_flags: &str) {
    let lab = Lab::new();
    let (_daemon, address) = lab.daemon(daemon_flags);
    let mut job = lab.ready(&mut lab.command(lab.build("exact.c", "-fno-builtin"), ""));
    let tracer = lab.attach(&job, &format!("--exact --epoch-every 100ms --connect {address}"));
    job.go();
    job.await_text("counted");
    tracer.interrupt().succeeded();

    let own: Vec<i64> = job.stdout().split_whitespace().map(|figure| figure.parse().unwrap()).collect();
    let report = lab.report();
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
    let lab = Lab::new();
    let report = lab.trace(&mut lab.trainer("mmap"), &format!("{EPOCH_LINE} --epochs 6"));
    report.verdict("leak").site(0, "trainer.c", "shard").rate(0, 2 * MIB, 0);
}

#[test]
fn small_blocks_are_sampled_and_weighed() {
    let lab = Lab::new();
    let report = lab.trace(&mut lab.trainer("small"), &format!("{EPOCH_LINE} --epochs 8"));
    report.verdict("leak").site(0, "trainer.c", "row").rate(0, 2 * MIB, 15);
    assert_eq!(report["findings"][0]["evidence"], "sampled");
}

#[test]
fn an_overflowing_ring_is_logged_and_counted_and_makes_no_leak() {
    let lab = Lab::new();
    let (mut daemon, address) = lab.daemon("");
    let mut job = lab.ready(&mut lab.command(lab.build("storm.c", ""), ""));
    let tracer = lab.attach(&job, &format!("{EPOCH_LINE} --epochs 6 --connect {address}"));
    daemon.signal(Signal::STOP);
    job.go();
    job.await_text("stormed");
    daemon.signal(Signal::CONT);
    daemon.await_text("dropped data");
    job.go();
    tracer.finish().succeeded();
    let report = lab.report();
    report.flat().notice("overflow", "events were lost").check(report["lost_events"] != 0, "lost events");
}

#[test]
fn a_killed_daemon_leaves_no_probe_and_a_readable_recording() {
    let lab = Lab::new();
    let (daemon, address) = lab.daemon("");
    let mut job = lab.trainer("leak");
    let mut tracer = lab.attach(&job, &format!("{EPOCH_LINE} --connect {address}"));
    assert!(is_probed(job.pid()));
    job.go();
    tracer.await_text("epoch 6");
    daemon.signal(Signal::KILL);
    let ended = tracer.finish().said(2, &["the daemon stopped answering", "what was gathered"]);
    assert!(ended.stdout.starts_with("LEAK"));
    lab.report().verdict("leak").site(0, "trainer.c", "row");
    wait_until("the probes to go", || (!is_probed(job.pid())).then_some(()));
    assert!(job.is_running());
}

#[test]
fn a_killed_client_takes_its_private_daemon_and_probes_with_it() {
    let lab = Lab::new();
    let job = lab.trainer("steady");
    lab.attach(&job, "").signal(Signal::KILL);
    wait_until("the probes to go", || (!is_probed(job.pid())).then_some(()));
    assert!(job.is_running());
}

#[test]
fn tracing_works_from_inside_a_pid_namespace() {
    let lab = Lab::new();
    let run = lab.under_run(EPOCH_LINE, &lab.command(lab.build("trainer.c", ""), "leak write 8"));
    let mut contained = lab.command("unshare", "--pid --fork --mount-proc --kill-child");
    lab.finish(contained.arg(run.get_program()).args(run.get_args())).succeeded();
    lab.report().verdict("leak").site(0, "trainer.c", "row");
}

#[test]
fn doctor_and_demo_work() {
    let lab = Lab::new();
    assert!(lab.finish(&mut lab.leakline("doctor")).succeeded().stdout.contains("unwound to its root"));
    let demo = lab.finish(&mut lab.leakline("demo")).succeeded().stdout;
    assert!(demo.starts_with("LEAK") && demo.contains("predictions.push("), "{demo}");
}
