//! Tests `attach` without capabilities, which only reads the job from outside.

use std::process::Command;

use serde_json::json;

use crate::holders::SCRIPT;
use crate::support::*;

/// Traces a job until `is_enough` accepts the report so far.
fn trace(dir: &TestDir, job: &Command, is_enough: impl Fn(&Report) -> bool) -> Report {
    let mut job = dir.start_ready(&mut dir.unprivileged(job));
    let attach = dir.leakline(&format!("attach {} -f -o {RECORDING} --epochs 100", job.pid()));
    let mut tracer = dir.start(&mut dir.unprivileged(&attach));
    tracer.await_text("recording to");
    job.resume();
    dir.report_when(tracer, 12, is_enough)
}

#[test]
fn a_leak_gets_its_holder_and_the_line_that_keeps_it() {
    let dir = TestDir::new();
    let report = trace(&dir, &dir.python("python-3.12", SCRIPT, "attribute"), Report::has_kept_at);
    report.verdict("leak").clock("output").notice("no_probes", "lacks CAP_SYS_ADMIN").site(
        0,
        SCRIPT,
        "attribute",
    );
    assert_eq!(report["findings"][0]["holder"]["path"], "__main__.trainer.outputs");
    assert_eq!((report.list("findings").len(), report.functions(0)), (1, vec![]), "{}", report.text);
}

#[test]
fn small_objects_get_their_holder() {
    let dir = TestDir::new();
    let report = trace(&dir, &dir.python("torch", "styles.py", "objects"), Report::has_kept_at);
    report.verdict("leak").site(0, "styles.py", "objects");
    assert_eq!(report["findings"][0]["holder"]["path"], "__main__.records");
}

#[test]
fn a_leak_in_workers_gets_their_roles_its_rate_and_a_forecast() {
    let dir = TestDir::new();
    let report = trace(&dir, &dir.python("python-3.12", "family.py", "fork"), |_| true);
    report.verdict("leak").rate(0, 4 * MIB, 10).explained();
    assert_eq!(report["findings"][0]["roles"], json!(["worker 0", "worker 1"]));
    assert!(report["forecast"]["epochs"].as_f64() > Some(1.0));
}

#[test]
fn a_healthy_job_passes_the_gate() {
    let dir = TestDir::new();
    let job = dir.command(dir.build("busy.c", "-fno-builtin"), "cache");
    trace(&dir, &job, |_| true).verdict("steady");
    dir.finish(&mut dir.leakline(&format!("check {RECORDING}"))).succeeded();
}

#[test]
fn epochs_come_from_a_variable_where_the_output_cannot_be_read() {
    for (python, place) in [("3.8", "local"), ("3.11", "global"), ("3.12", "cell"), ("3.14", "attribute")] {
        let (dir, python) = (TestDir::new(), format!("python-{python}"));
        let report = trace(&dir, &dir.python(&python, "counting.py", place), |it| it["clock"] == "variable");
        report.clock("variable").verdict("leak").rate(0, 2 * MIB, 10);
        let numbers = Vec::from_iter(
            report.labels().into_iter().map(|it| it["epoch ".len()..].parse::<u32>().unwrap()),
        );
        assert_eq!(numbers, Vec::from_iter((numbers[0]..).take(numbers.len())), "{python}");
    }
}

/// A process in another user namespace may not read the job, just as one in another container may not.
#[test]
fn a_job_that_cannot_be_read_is_not_called_healthy_and_the_remedy_is_given() {
    let dir = TestDir::new();
    let mut job = dir.start_ready(&mut dir.unprivileged(&dir.command(dir.build("busy.c", ""), "cache")));
    job.resume();
    let attach = dir.leakline(&format!("attach {} -o {RECORDING} --epoch-every 100ms --epochs 8", job.pid()));
    let attach = dir.unprivileged(&attach);
    let mut confined = dir.command("unshare", "--user --map-current-user");
    dir.finish(confined.arg(attach.get_program()).args(attach.get_args())).succeeded();
    dir.report().verdict("inconclusive").notice("heap_unseen", "leakline run");
}

#[test]
fn a_program_that_replaces_the_one_attached_to_is_read_too() {
    let dir = TestDir::new();
    let python = dir.python("python-3.12", SCRIPT, "global");
    let mut job = dir.command("sh", "-c");
    job.arg(r#"echo ready; read line; exec "$0" "$@" < /dev/null"#)
        .arg(python.get_program())
        .args(python.get_args());
    trace(&dir, &job, Report::has_kept_at).verdict("leak").site(0, SCRIPT, "global");
}
