//! `leakline check` on commands, and what it leaves for CI systems.

use std::fs;
use std::process::Command;

use serde_json::Value;

use crate::support::*;

fn check(lab: &Lab, words: &str) -> Command {
    lab.leakline(&format!("check -f -o {RECORDING} {words}"))
}

/// Checks both files against their schemas, and gives the SARIF's run.
fn validate(lab: &Lab, junit: &str, sarif: &str) -> Value {
    lab.finish(lab.client("xmlschema-validate", "--schema").arg(cached("schemas/junit.xsd")).arg(junit))
        .succeeded();
    lab.finish(
        lab.client("check-jsonschema", "--regex-variant python --schemafile")
            .arg(cached("schemas/sarif.json"))
            .arg(sarif),
    )
    .succeeded();
    serde_json::from_str::<Value>(&lab.read(sarif)).unwrap()["runs"][0].take()
}

/// Builds the trainer from a copy of its source in `folder`, with some lines before it.
fn check_out(lab: &Lab, folder: &str, lines: usize) {
    fs::create_dir_all(lab.path(folder)).unwrap();
    fs::copy(fixture("common.h"), lab.path(folder).join("common.h")).unwrap();
    let source = "\n".repeat(lines) + &fs::read_to_string(fixture("trainer.c")).unwrap();
    fs::write(lab.path(folder).join("trainer.c"), source).unwrap();
    lab.finish(lab.command("cc", "-O2 -g -pthread -o trainer").arg(lab.path(folder).join("trainer.c")))
        .succeeded();
}

#[test]
fn each_outcome_has_its_status_and_valid_files() {
    let lab = Lab::new();
    check_out(&lab, "my src", 0);
    for (command, status, word, trouble) in [
        ("./trainer leak write 8", 1, "FAILED", "<failure"),
        ("./trainer steady write 8", 0, "PASSED", "failures=\"0\" errors=\"0\""),
        ("./trainer leak write 3", 3, "UNDECIDED", "<error"),
        ("./absent", 4, "COMMAND FAILED", "<error"),
    ] {
        let mut command =
            check(&lab, &format!("--junit junit.xml --sarif out/r.sarif --markdown page.md -- {command}"));
        assert!(!lab.finish(&mut command).said(status, &[word]).stdout.contains(word));
        assert!(
            lab.read("junit.xml").contains(trouble) && lab.read("page.md").contains(&word.to_lowercase())
        );
        let run = validate(&lab, "junit.xml", "out/r.sarif");
        assert_eq!(run["invocations"][0]["executionSuccessful"], status < 2);
        if status == 1 {
            let place = &run["results"][0]["locations"][0]["physicalLocation"];
            assert_eq!(place["artifactLocation"]["uri"], "my%20src/trainer.c");
            assert_eq!(place["region"]["startLine"], line_of("trainer.c", "row"));
        }
    }
}

#[test]
fn a_trace_that_is_stopped_midway_does_not_pass() {
    let lab = Lab::new();
    lab.build("trainer.c", "");
    let mut command = check(&lab, "-- sh -c");
    command.arg(r#"./trainer steady write 8 && "$LEAKLINE_PROGRAM" detach $$ && ./trainer leak write 8"#);
    lab.finish(&mut command).said(3, &["stopped before the command had ended"]);
    let replayed = lab.finish(&mut lab.leakline(&format!("check {RECORDING}"))).said(3, &[]);
    assert!(replayed.stdout.contains("stopped before the command had ended"), "{replayed:#?}");
}

#[test]
fn results_replace_those_of_the_last_check_and_nothing_else() {
    let lab = Lab::new();
    let files = [("junit.xml", "passed"), ("page.md", "passed"), ("newer", "LEAKLINE\x7f\0\0\0")];
    files.iter().for_each(|(name, text)| fs::write(lab.path(name), text).unwrap());
    lab.finish(&mut check(&lab, "--junit junit.xml --baseline absent -- true")).said(2, &["the baseline"]);
    assert_eq!(lab.read("junit.xml"), "");
    lab.finish(&mut check(&lab, "--junit newer -- true")).said(2, &["is a recording"]);
    assert_eq!(lab.read("newer"), files[2].1);
    lab.finish(check(&lab, "--markdown page.md -- sh -c").arg("echo its own >> page.md")).said(3, &[]);
    let page = lab.read("page.md");
    assert!(page.starts_with("its own\n") && page.contains("undecided"), "{page}");
    lab.finish(&mut lab.leakline(&format!("check {RECORDING} --epoch-every 1s")))
        .said(2, &["do nothing for a recording"]);
}

#[test]
fn a_baseline_from_another_checkout_excuses_its_own_leak_alone() {
    let lab = Lab::new();
    check_out(&lab, "old/src", 0);
    lab.finish(&mut lab.leakline("check -o base.leakline -- ./trainer leak write 8")).said(1, &[]);
    check_out(&lab, "builds/7/src", 17);
    fs::write(lab.path("leakline.toml"), "baseline = 'base.leakline'\nepoch-regex = '^epoch \\d+'\n")
        .unwrap();
    lab.finish(&mut check(&lab, "-- ./trainer leak write 8")).said(0, &["in the baseline"]);
    lab.finish(&mut check(&lab, "-- ./trainer mmap write 8")).said(1, &["in map_shard"]);
}

#[test]
fn the_action_fails_a_leak_on_a_runner_without_root() {
    let lab = Lab::new();
    check_out(&lab, "src", 0);
    let step = |flags: &str| {
        let mut step = lab.command("setpriv", "--inh-caps=-all --bounding-set=-all");
        step.arg(in_project("packaging/github/check.sh"))
            .env("PATH", format!("{}:/usr/bin:/bin", binary("").display()));
        step.envs([
            ("LEAKLINE_RUN", "./trainer leak write 8 | cat"),
            ("LEAKLINE_FLAGS", flags),
            ("LEAKLINE_RESULTS", "out"),
        ]);
        lab.finish(step.envs([("GITHUB_STEP_SUMMARY", "summary"), ("GITHUB_OUTPUT", "outputs")]))
    };
    step("").said(1, &["FAILED"]);
    assert_eq!(validate(&lab, "out/junit.xml", "out/results.sarif")["results"][0]["ruleId"], "leak");
    step("--max-growth '3 MiB'").said(0, &["within the limit"]);
    assert!(lab.read("outputs") == "status=1\nstatus=0\n" && lab.read("summary").contains("passed"));
}

#[test]
fn the_recipes_for_ci_pass_their_linters() {
    let lab = Lab::new();
    fs::create_dir_all(lab.path(".git")).unwrap();
    for (from, to) in [
        ("action.yml", "actions/leakline/action.yml"),
        ("packaging/github/workflow.yml", "workflows/memory.yml"),
    ] {
        lab.finish(lab.command("install", "-D").arg(in_project(from)).arg(lab.path(".github").join(to)))
            .succeeded();
    }
    lab.finish(&mut lab.command(cached("checkers/bin/actionlint"), "")).succeeded();
    for (schema, file) in [("github-actions", "action.yml"), ("gitlab-ci", "packaging/gitlab/leakline.yml")] {
        lab.finish(
            lab.client("check-jsonschema", &format!("--builtin-schema vendor.{schema}"))
                .arg(in_project(file)),
        )
        .succeeded();
    }
}

mod long {
    use super::*;

    #[test]
    fn a_steady_pytorch_job_passes_twenty_times_running() {
        let lab = Lab::new();
        for _ in 0..20 {
            let job = lab.python("torch", "torch_trainer.py", "fixed 12");
            lab.finish(check(&lab, "--").arg(job.get_program()).args(job.get_args())).said(0, &["PASSED"]);
        }
    }
}
