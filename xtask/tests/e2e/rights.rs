//! What a user who is not root can do.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::process::Command;

use crate::support::*;

const NOBODY: u32 = 65534;
const DROP: &str = "--reuid=65534 --regid=65534 --clear-groups";

/// A folder that belongs to `nobody`, with both programs and the trainer in it.
fn open_lab() -> Lab {
    let lab = Lab::new();
    for name in ["leakline", "leaklined"] {
        fs::copy(binary(name), lab.path(name)).unwrap();
    }
    lab.build("trainer.c", "");
    std::os::unix::fs::chown(lab.path(""), Some(NOBODY), Some(NOBODY)).unwrap();
    lab
}

fn as_nobody(lab: &Lab, words: &str) -> Command {
    lab.command("setpriv", &format!("{DROP} {words}"))
}

/// Runs as `nobody` under a sudo policy that only this command's mount namespace has.
fn under_policy(lab: &Lab, policy: &str, words: &str) -> Command {
    fs::write(lab.path("sudoers"), format!("Defaults !syslog\n{policy}\n")).unwrap();
    fs::set_permissions(lab.path("sudoers"), Permissions::from_mode(0o440)).unwrap();
    let mut command = lab.command("unshare", "--mount sh -c");
    command.arg(format!("mount --bind sudoers /etc/sudoers && exec setpriv {DROP} {words}"));
    command
}

#[test]
fn only_the_daemon_is_elevated_through_sudo() {
    let lab = open_lab();
    let policy = format!("nobody ALL=(root) NOPASSWD: {}", lab.path("leaklined").display());
    let words = format!("./leakline run -o {RECORDING} -- sh -c 'id -u; exec ./trainer leak write 8'");
    assert!(lab.finish(&mut under_policy(&lab, &policy, &words)).succeeded().stdout.starts_with("65534\n"));
    lab.report().verdict("leak").site(0, "trainer.c", "row");
    assert_eq!(lab.path(RECORDING).metadata().unwrap().uid(), NOBODY);
}

#[test]
fn holders_need_no_privileges_and_another_users_memory_is_not_read() {
    let lab = open_lab();
    fs::copy(fixture("holders.py"), lab.path("holders.py")).unwrap();
    let words = format!("./leakline run -o {RECORDING} {EPOCH_LINE} -- /usr/bin/python3 holders.py global");
    let mut run = lab.ready(&mut as_nobody(&lab, &words));
    run.go();
    run.await_text("is held by __main__.history");

    let (_daemon, address) = lab.daemon("");
    let roots = lab.trainer("leak");
    let words = format!("./leakline snapshot {} --connect {address}", roots.pid());
    lab.finish(&mut as_nobody(&lab, &words)).said(2, &["belongs to another user"]);
}

#[test]
fn without_privileges_attach_and_doctor_say_what_is_needed_and_report_works() {
    let lab = open_lab();
    let mut job = lab.ready(&mut as_nobody(&lab, "./trainer leak"));
    let attach = format!("./leakline attach {} -o mine --duration 100ms", job.pid());
    lab.finish(&mut under_policy(&lab, "", &attach)).said(0, &["needs root", "Run it with sudo"]);
    assert!(
        lab.finish(&mut under_policy(&lab, "", "./leakline doctor"))
            .said(2, &[])
            .stdout
            .contains("needs root")
    );

    let report = lab.trace(&mut job, "--epochs 5");
    let replayed = lab.finish(&mut as_nobody(&lab, &format!("./leakline report {RECORDING}")));
    assert_eq!(replayed.succeeded().stdout, report.verdict("leak").text);
}

#[test]
fn a_shared_daemon_serves_each_user_only_their_own() {
    let lab = open_lab();
    let (_daemon, address) = lab.daemon("");
    let leakline = |words: String| as_nobody(&lab, &format!("./leakline --connect {address} {words}"));
    let (roots, mut own) = (lab.trainer("steady"), lab.ready(&mut as_nobody(&lab, "./trainer leak")));
    lab.finish(&mut leakline(format!("attach {}", roots.pid()))).said(2, &["belongs to another user"]);

    let _tracer = lab.attach(&roots, &format!("--connect {address}"));
    lab.finish(&mut leakline(format!("detach {}", roots.pid()))).said(2, &["no trace of yours"]);
    assert!(is_probed(roots.pid()));

    fs::write(lab.path("secret"), "epoch 1\n").unwrap();
    fs::set_permissions(lab.path("secret"), Permissions::from_mode(0o600)).unwrap();
    lab.finish(&mut leakline(format!("attach {} --epoch-log secret", own.pid())))
        .said(2, &["Permission denied"]);

    let mut tracer = lab.start(&mut leakline(format!("attach {} --epochs 5", own.pid())));
    tracer.await_text("recording to");
    own.go();
    assert!(tracer.finish().succeeded().stdout.starts_with("LEAK"));
}

#[test]
fn source_that_the_job_cannot_read_stays_out_of_the_recording() {
    let lab = open_lab();
    fs::copy(fixture("trainer.c"), lab.path("private.c")).unwrap();
    fs::copy(fixture("common.h"), lab.path("common.h")).unwrap();
    fs::set_permissions(lab.path("private.c"), Permissions::from_mode(0o600)).unwrap();
    lab.finish(&mut lab.command("cc", "-O2 -g -pthread -o trainer private.c")).succeeded();
    let report = lab.trace(&mut lab.ready(&mut as_nobody(&lab, "./trainer leak")), "--epochs 5");
    let site = &report["findings"][0]["site"];
    assert!(site["line"] == line_of("trainer.c", "row") && site["source"].is_null(), "{site}");
}

#[test]
fn under_sudo_check_runs_the_command_as_the_user_with_their_python() {
    let lab = open_lab();
    fs::create_dir_all(lab.path("venv/bin")).unwrap();
    fs::write(
        lab.path("venv/bin/python"),
        "#!/bin/sh\necho $(id -u) $VIRTUAL_ENV $HOME; exec ./trainer leak write 8\n",
    )
    .unwrap();
    fs::set_permissions(lab.path("venv/bin/python"), Permissions::from_mode(0o755)).unwrap();
    let check = |flags: &str| {
        let user =
            format!("env PATH={}:/usr/bin VIRTUAL_ENV=venv HOME=/there", lab.path("venv/bin").display());
        let policy = "Defaults secure_path=/usr/bin\nnobody ALL=(root) NOPASSWD: ALL";
        lab.finish(&mut under_policy(
            &lab,
            policy,
            &format!("{user} sudo ./leakline check -f -o {RECORDING} {flags}"),
        ))
    };
    assert!(
        check("--junit out/junit.xml -- python")
            .said(1, &["FAILED"])
            .stdout
            .starts_with("65534 venv /there\n")
    );
    assert_eq!(lab.report()["job"]["sources"], serde_json::json!(["probes", "sampler"]));
    assert_eq!(
        [RECORDING, "out/junit.xml"].map(|name| lab.path(name).metadata().unwrap().uid()),
        [NOBODY; 2]
    );
    assert_eq!(check("--as-root -- id -u").said(3, &[]).stdout, "0\n");
}
