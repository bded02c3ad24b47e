//! Tests that each user's mistake gets a cause and a remedy, and loses none of the data gathered.

use std::fs;

use crate::support::*;

fn attach(dir: &TestDir, words: String) -> Exited {
    dir.finish(&mut dir.leakline(&format!("attach {words}")))
}

#[test]
fn a_missing_process_is_an_error_and_leaves_no_file() {
    let dir = TestDir::new();
    attach(&dir, "4194305 -o out".into()).assert_exit(2, &["no process 4194305", "PID with"]);
    assert!(!dir.path("out").exists());
}

#[test]
fn a_thread_id_is_rejected_with_the_pid_to_use() {
    let dir = TestDir::new();
    let job = dir.start_ready(&mut dir.command(dir.build("exact.c", ""), ""));
    let tasks = fs::read_dir(format!("/proc/{}/task", job.pid())).unwrap();
    let mut threads = tasks.map(|task| task.unwrap().file_name().into_string().unwrap());
    let thread = threads.find(|thread| *thread != job.pid().to_string()).unwrap();
    attach(&dir, thread).assert_exit(2, &["is a thread of", &format!("Attach to {}", job.pid())]);
}

#[test]
fn a_regex_that_never_matches_keeps_what_was_gathered() {
    let dir = TestDir::new();
    let report = dir.trace(&mut dir.trainer("leak"), r"--epoch-regex=Step\s\d+ --duration 7s");
    report.notice("no_epochs", "matched none of the").site(0, "trainer.c", "row");
}

#[test]
fn an_unwritable_output_is_an_error_with_a_remedy() {
    let dir = TestDir::new();
    let job = dir.trainer("steady");
    attach(&dir, format!("{} -o absent/out", job.pid()))
        .assert_exit(2, &["cannot write absent/out", "with -o"]);
}

#[test]
fn a_full_disk_still_gives_the_report() {
    let dir = TestDir::new();
    let mut job = dir.trainer("leak");
    job.resume();
    let ended = attach(&dir, format!("{} -o /dev/full --epochs 5", job.pid()));
    assert!(ended.assert_exit(2, &["No space left", "Tracing goes on"]).stdout.starts_with("LEAK"));
}

#[test]
fn an_existing_output_is_kept_unless_forced() {
    let dir = TestDir::new();
    let job = dir.trainer("steady");
    fs::write(dir.path("out"), "precious").unwrap();
    attach(&dir, format!("{} -o out", job.pid())).assert_exit(2, &["already exists", "--force"]);
    attach(&dir, "4194305 -o out --force".into()).assert_exit(2, &["no process"]);
    dir.finish(&mut dir.leakline("run -o out -- true")).assert_exit(0, &["already exists", "another name"]);
    assert_eq!(fs::read(dir.path("out")).unwrap(), b"precious");
    attach(&dir, format!("{} -o out --force --duration 100ms", job.pid())).succeeded();
    assert!(fs::read(dir.path("out")).unwrap().starts_with(b"LEAKLINE"));
}
