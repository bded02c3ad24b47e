//! Other allocators and C libraries, however they come into a program.

use std::process::Command;

use crate::support::*;

/// Names the leak under `attach` and under `run`, and finds none in the twin.
fn check(lab: &Lab, trainer: impl Fn(&str) -> Command) {
    let attach = |words| lab.trace(&mut lab.ready(&mut trainer(words)), &format!("{EPOCH_LINE} --epochs 14"));
    attach("leak").verdict("leak").site(0, "trainer.c", "row").rate(0, 2 * MIB, 0);
    attach("steady").flat();
    let command = trainer("leak write 16");
    let mut run = lab.under_run(EPOCH_LINE, &command);
    lab.finish(run.envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))))).succeeded();
    lab.report().verdict("leak").site(0, "trainer.c", "row").rate(0, 2 * MIB, 1);
}

fn preloaded(library: &str, name: &str) {
    let lab = Lab::new();
    let program = lab.build("trainer.c", "");
    let trainer = |words: &str| {
        let mut command = lab.command(&program, words);
        command.env("LD_PRELOAD", library);
        command
    };
    check(&lab, trainer);
    lab.trace(&mut lab.ready(&mut trainer("leak")), "--duration 1.5s").notice("other_allocator", name);
}

fn linked(flags: &str) {
    let lab = Lab::new();
    let program = lab.build("trainer.c", flags);
    check(&lab, |words| lab.command(&program, words));
}

fn with_musl(flags: &str) {
    let lab = Lab::new();
    lab.finish(lab.command("musl-gcc", &format!("-O2 -g -w -o trainer {flags}")).arg(fixture("trainer.c")))
        .succeeded();
    check(&lab, |words| lab.command(lab.path("trainer"), words));
}

#[test]
fn jemalloc_preloaded() {
    preloaded("libjemalloc.so.2", "jemalloc");
}

#[test]
fn tcmalloc_preloaded() {
    preloaded("libtcmalloc_minimal.so.4", "tcmalloc");
}

#[test]
fn mimalloc_preloaded() {
    preloaded("libmimalloc.so.2", "mimalloc");
}

#[test]
fn jemalloc_within_the_program() {
    linked("-l:libjemalloc_pic.a -lm");
}

#[test]
fn tcmalloc_within_the_program() {
    linked("-l:libtcmalloc_minimal.a -lstdc++ -lm");
}

#[test]
fn mimalloc_as_a_linked_library() {
    linked("-l:libmimalloc.so.2");
}

#[test]
fn musl() {
    with_musl("");
}

#[test]
fn musl_linked_statically() {
    with_musl("-static");
}

#[test]
fn a_program_whose_malloc_cannot_be_found_is_never_steady() {
    let lab = Lab::new();
    lab.build("trainer.c", "-static -s");
    let report = lab.trace(&mut lab.trainer("leak"), &format!("{EPOCH_LINE} --epochs 14"));
    report.notice("heap_unseen", "No malloc was found");
    report.check(report["verdict"] == "leak" || report["verdict"] == "inconclusive", "no clean bill");
}

#[test]
fn doctor_says_what_would_not_be_seen_in_a_job() {
    let lab = Lab::new();
    let doctor = |command: &mut Command| {
        let job = lab.ready(command);
        lab.finish(&mut lab.leakline(&format!("doctor {}", job.pid()))).succeeded().stdout
    };
    let mut trainer = lab.command(lab.build("trainer.c", ""), "leak");
    for (said, expected) in [
        (doctor(&mut trainer), "ok    job"),
        (doctor(trainer.env("LD_PRELOAD", "libjemalloc.so.2")), "trainer allocates with jemalloc"),
        (doctor(&mut lab.command(lab.build("trainer.c", "-static -s"), "leak")), "No malloc was found"),
        (doctor(&mut lab.python("python-3.14t", "frames.py", "200")), "Free-threaded"),
    ] {
        assert!(
            said.contains(expected) && said.contains("note  unseen") != said.contains("ok    job"),
            "{said}"
        );
    }
    lab.finish(&mut lab.leakline("doctor 4194304")).said(2, &["no process 4194304"]);
}

/// As when packages are upgraded beneath a running job.
#[test]
fn files_that_are_replaced_while_they_are_mapped() {
    let lab = Lab::new();
    lab.finish(&mut lab.command("cp", &format!("/lib/{}-linux-gnu/libc.so.6 .", std::env::consts::ARCH)))
        .succeeded();
    let mut job =
        lab.ready(lab.command(lab.build("trainer.c", ""), "leak").env("LD_LIBRARY_PATH", lab.path("")));
    for name in ["libc.so.6", "trainer"] {
        std::fs::rename(lab.build("pages.c", ""), lab.path(name)).unwrap();
    }
    let report = lab.trace(&mut job, &format!("{EPOCH_LINE} --epochs 6"));
    report.verdict("leak").site(0, "trainer.c", "row").rate(0, 2 * MIB, 0);
    assert_eq!(report["findings"][0]["stack_end"], "root");
}
