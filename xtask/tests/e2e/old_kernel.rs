//! Tests that a kernel is judged by its features. On a newer kernel, an altered description of its types stands in
//! for one that is too old.

use std::fs;
use std::process::Command;

use serde_json::json;

use crate::support::*;

const BTF: &str = "/sys/kernel/btf/vmlinux";

fn on_old_kernel(dir: &TestDir, command: &Command) -> Command {
    let (mut types, name) = (fs::read(BTF).unwrap(), b"BPF_FUNC_get_attach_cookie");
    if let Some(start) = types.windows(name.len()).position(|bytes| bytes == name) {
        types[start] = b'X';
    }
    fs::write(dir.path("types"), types).unwrap();
    let mut old = dir.command("unshare", "--mount sh -c");
    old.arg(format!(r#"mount --bind types {BTF} && exec "$0" "$@""#));
    old.arg(command.get_program()).args(command.get_args());
    old
}

#[test]
fn run_names_the_site_with_the_sampler_alone() {
    let dir = TestDir::new();
    let run = dir.under_run("", &dir.command(dir.build("trainer.c", ""), "leak write 7"));
    dir.finish(&mut on_old_kernel(&dir, &run)).succeeded();
    let report = dir.report();
    report.verdict("leak").site(0, "trainer.c", "row").rate(0, 2 * MIB, 0).notice("no_probes", "too old");
    assert_eq!(report["job"]["sources"], json!(["sampler"]));
}

#[test]
fn attach_and_doctor_say_what_is_needed() {
    let dir = TestDir::new();
    let job = dir.trainer("leak");
    let attach = dir.leakline(&format!("attach {} --duration 1s", job.pid()));
    dir.finish(&mut on_old_kernel(&dir, &attach)).assert_exit(2, &["too old", "5.15", "`leakline run`"]);
    let doctor = dir.finish(&mut on_old_kernel(&dir, &dir.leakline("doctor"))).assert_exit(2, &[]).stdout;
    assert!(doctor.contains("too old") && doctor.contains("`leakline run` names the line"), "{doctor}");
}
