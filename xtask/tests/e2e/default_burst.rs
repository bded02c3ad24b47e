//! Tests `attach` with the default burst and budget, and that no probe outlasts them.

use rustix::process::{Signal, kill_process};

use crate::holders::{SCRIPT, trace_until};
use crate::support::*;

fn busy(dir: &TestDir, behaviour: &str) -> std::process::Command {
    dir.command(dir.build("busy.c", "-fno-builtin"), behaviour)
}

#[test]
fn a_job_that_allocates_all_the_time_is_named_within_the_budget() {
    let dir = TestDir::with_default_burst();
    let (report, _) = trace_until(&dir, &mut busy(&dir, "rows"), "", Report::has_site);
    report.site(0, "busy.c", "rows").rate(0, 2 * MIB, 25);
    let [added, running] =
        ["added_seconds", "running_seconds"].map(|it| report["overhead"][it].as_f64().unwrap());
    report.check(report["overhead"]["estimated_since"].is_f64(), "the probes to go off");
    report.check(added < 1.0 + 0.02 * running, "no more than the burst and the budget");
}

#[test]
fn a_leak_that_starts_after_a_quiet_time_is_named() {
    let dir = TestDir::with_default_burst();
    trace_until(&dir, &mut busy(&dir, "rows-late"), "", Report::has_site).0.site(0, "busy.c", "rows");
}

#[test]
fn a_leak_in_which_every_block_has_a_stack_of_its_own_is_named() {
    let dir = TestDir::with_default_burst();
    let (report, _) = trace_until(&dir, &mut busy(&dir, "scattered"), "", Report::has_site);
    report.site(0, "busy.c", "scattered").rate(0, 2 * MIB, 25);
}

#[test]
fn a_holder_and_its_line_need_no_probe_window() {
    let dir = TestDir::new();
    let mut job = dir.python("python-3.11", SCRIPT, "global");
    let (report, _) = trace_until(&dir, &mut job, "--burst 0s --budget 0.1%", Report::has_kept_at);
    report.verdict("leak").site(0, SCRIPT, "global").check(report["overhead"]["windows"] == 0, "no window");
    assert_eq!(report["findings"][0]["holder"]["path"], "__main__.history");
    assert_eq!(report.functions(0), [""; 0]);
}

#[test]
fn a_silent_loader_gives_every_epoch_while_the_heap_probes_are_off() {
    let dir = TestDir::new();
    let mut job = dir.start_ready(&mut dir.python("torch", "torch_job.py", "silent"));
    dir.trace(&mut job, "--burst 0s --epochs 12").clock("loader").verdict("leak").rate(0, 4 * MIB, 10);
}

#[test]
fn probes_come_off_while_the_worker_and_the_daemon_are_stopped() {
    let dir = TestDir::with_default_burst();
    let (daemon, address) = dir.daemon("");
    let mut job = dir.start_ready(&mut busy(&dir, "rows"));
    let mut tracer = dir.attach(&job, &format!("{EPOCH_LINE} --connect {address}"));
    assert!(is_probed(job.pid()));
    let worker = daemon.workers()[0];
    kill_process(worker, Signal::STOP).unwrap();
    daemon.signal(Signal::STOP);
    job.resume();
    wait_until("the probes to come off", || (!is_probed(job.pid())).then_some(()));
    kill_process(worker, Signal::CONT).unwrap();
    daemon.signal(Signal::CONT);
    tracer.await_text("#12 ");
    tracer.interrupt().succeeded();
    let report = dir.report();
    report.verdict("leak").check(report["overhead"]["estimated_since"].is_f64(), "estimates");
}

mod long {
    use serde_json::Value;

    use super::*;
    use crate::holders::holders;

    #[test]
    fn a_cache_of_compiled_programs_is_named_although_its_blocks_are_of_all_sizes() {
        let dir = TestDir::with_default_burst();
        let is_held = |report: &Report| {
            let is_in_jax =
                |holder: &Value| holder["path"].as_str().is_some_and(|path| path.starts_with("jax."));
            report["verdict"] == "leak" && holders(report).into_iter().any(is_in_jax)
        };
        let (report, _) = trace_until(&dir, &mut dir.python("jax", "recompiling.py", ""), "", is_held);
        report.check(is_held(&report), "a leak in one of JAX's caches");
    }
}
