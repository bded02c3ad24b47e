//! Tests that a job cannot tell that it runs under `leakline run` or `check`, beyond what `docs/sampler.md` lists.

use std::collections::BTreeSet;
use std::fs;

use rustix::process::Signal;

use crate::support::*;

/// The shell's commands that prepare each way of starting the job. `"$@"` is leakline, or nothing.
const STARTS: [&str; 4] = [
    r#""$@" ./observer $$ '' 'two words' --help > seen"#,
    r#"trap '' PIPE HUP INT CHLD RTMIN+3; umask 027; ulimit -S -n 200 -c 1; "$@" ./observer $$ > seen 7< observer"#,
    r#""$@" ./observer $$ > seen <&- 2>&-"#,
    r#"env --block-signal=USR1,TERM nice "$@" ./observer $$ > seen"#,
];

/// Returns the lines that the job prints, and its status, when `words` go before it. The shell has a terminal.
fn observed(dir: &TestDir, start: &str, words: &str) -> BTreeSet<String> {
    fs::write(dir.path("start.sh"), format!("{start}\necho status $? >> seen")).unwrap();
    dir.finish(dir.command("script", "-qec").args([&format!("bash start.sh {words}"), "/dev/null"]));
    // The shell sets `_` to the program that it starts.
    dir.read("seen").lines().filter(|line| !line.starts_with("variable _=")).map(String::from).collect()
}

#[test]
fn the_job_observes_only_the_documented_differences() {
    let (dir, documented) = (TestDir::new(), fs::read_to_string(in_project("docs/sampler.md")).unwrap());
    dir.build("observer.c", "");
    let run = format!("{} run -f -o {RECORDING} --", binary("leakline").display());
    // Without privileges the sampler does more.
    let wrappers = ["", "setpriv --inh-caps=-all --bounding-set=-all"].into_iter().cycle();
    for (start, wrapper) in STARTS.into_iter().zip(wrappers) {
        let [plain, traced] =
            ["", &run].map(|leakline| observed(&dir, start, &format!("{wrapper} {leakline}")));
        assert!(plain.contains("status 7") && plain.iter().any(|line| line.contains("SigIgn")), "{plain:#?}");
        let is_documented = |line: &&String| match line.strip_prefix("variable ") {
            Some(variable) => documented.contains(&format!("`{}`", variable.split('=').next().unwrap())),
            None => line.starts_with("the parent is the shell"),
        };
        let differences =
            Vec::from_iter(plain.symmetric_difference(&traced).filter(|line| !is_documented(line)));
        assert!(differences.is_empty(), "{start}: {differences:#?}");
    }
}

fn kill(dir: &TestDir, signal: i32, targets: &str) {
    dir.finish(dir.command("bash", "-c").arg(format!("kill -{signal} -- {targets}"))).succeeded();
}

#[test]
fn each_signal_reaches_the_job_once_however_it_is_sent() {
    const LAST: i32 = 60;
    let dir = TestDir::new();
    let mut run =
        dir.start_ready(&mut dir.under_run("", &dir.command(dir.build("observer.c", ""), "signals")));
    let named =
        [Signal::HUP, Signal::INT, Signal::USR1, Signal::PIPE, Signal::TERM, Signal::XCPU, Signal::POWER];
    let signals = Vec::from_iter(named.map(Signal::as_raw).into_iter().chain([40]));
    let own = run.pid();
    let family = tracer_host::process::ProcessTree::read(&[]).descendants(own, |_| false);
    let family = Vec::from_iter(family.iter().map(u32::to_string)).join(" ");
    let mut expected = Vec::new();
    // Signals go to leakline alone, to its group, and to each process in turn, as from a scheduler.
    for targets in [format!("{own}"), format!("-{own}"), format!("{own} {family}")] {
        for &signal in &signals {
            let is_in_turn = targets.contains(' ');
            // However slowly they are sent in turn, leakline sees them only when all have been sent.
            is_in_turn.then(|| run.signal(Signal::STOP));
            kill(&dir, signal, &targets);
            is_in_turn.then(|| run.signal(Signal::CONT));
            // leakline forwards this last, so that any second copy of the signal has arrived by then.
            kill(&dir, LAST, &own.to_string());
            expected.extend([signal, LAST]);
            let received = wait_until("the last signal", || {
                let received = Vec::from_iter(run.stdout().lines().map(|line| line.parse::<i32>().unwrap()));
                let is_done = received.iter().filter(|&&it| it == LAST).count() == expected.len() / 2;
                (is_done || !run.is_running()).then_some(received)
            });
            let received = Vec::from_iter(received.into_iter().filter(|&it| it != Signal::CONT.as_raw()));
            assert_eq!(received, expected, "sent to {targets}");
        }
    }
    run.resume();
    run.finish().succeeded();
}

/// A trainer that is told twice to stop skips its checkpoint.
#[test]
fn a_signal_to_the_group_is_not_repeated_by_a_leakline_that_is_slow_to_see_it() {
    let dir = TestDir::new();
    let mut run =
        dir.start_ready(&mut dir.under_run("", &dir.command(dir.build("observer.c", ""), "signals")));
    run.signal(Signal::STOP);
    kill(&dir, Signal::USR1.as_raw(), &format!("-{}", run.pid()));
    run.await_text("10\n");
    run.signal(Signal::CONT);
    run.signal(Signal::TERM);
    run.await_text("15\n");
    assert_eq!(run.stdout().matches("10\n").count(), 1);
}

#[test]
fn a_signal_reaches_the_job_when_leakline_is_found_by_its_program_or_continued_alone() {
    let dir = TestDir::new();
    let mut run =
        dir.start_ready(&mut dir.under_run("", &dir.command(dir.build("observer.c", ""), "signals")));
    let family = tracer_host::process::ProcessTree::read(&[]).descendants(run.pid(), |_| false);
    let is_leakline =
        |pid: &u32| fs::read_link(format!("/proc/{pid}/exe")).is_ok_and(|it| it.ends_with("leakline"));
    let found = family.into_iter().chain([run.pid()]).filter(is_leakline).map(|pid| pid.to_string());
    kill(&dir, Signal::USR1.as_raw(), &Vec::from_iter(found).join(" "));
    run.await_text("10\n");
    kill(&dir, Signal::STOP.as_raw(), &format!("-{}", run.pid()));
    run.signal(Signal::CONT);
    run.await_text("18\n");
}

#[test]
fn a_job_under_a_filter_from_its_start_is_sampled() {
    let dir = TestDir::new();
    let run = dir.under_run(EPOCH_LINE, &dir.command(dir.build("trainer.c", ""), "leak write 7"));
    let mut confined = dir.command(dir.build("sandboxed.c", ""), "container");
    confined.arg(run.get_program()).args(run.get_args());
    dir.finish(&mut dir.unprivileged(&confined)).succeeded();
    dir.report().verdict("leak").site(0, "trainer.c", "row");
}

#[test]
fn ctrl_c_ends_a_shell_loop_after_the_report() {
    for verb in ["run", "check"] {
        let dir = TestDir::new();
        let script = format!(
            "for turn in 1 2; do leakline {verb} -- sh -c 'echo ready; exec cat'; done; echo went on"
        );
        let mut shell = dir.start_ready(dir.client("env", "--default-signal=INT bash -c").arg(script));
        kill(&dir, Signal::INT.as_raw(), &format!("-{}", shell.pid()));
        shell.await_text("INCONCLUSIVE");
        assert_eq!(shell.finish().assert_exit(-Signal::INT.as_raw(), &[]).stdout, "ready\n");
    }
}

#[test]
fn leaklines_lines_start_a_line_beside_a_progress_bar() {
    let dir = TestDir::new();
    dir.build("trainer.c", "");
    let run = format!("leakline run -f -o {RECORDING} -- ./trainer leak bar 8 < /dev/null > /dev/null");
    let on_terminal = format!("script -qec 'stty cols 100; {run}' /dev/null");
    for script in [format!("{run} 2> log; cat log"), format!("({run}) 2>&1 | cat"), on_terminal] {
        let log = dir.finish(dir.client("sh", "-c").arg(&script)).succeeded().stdout;
        let log = log.replace(&format!("{}\r", " ".repeat(100)), "\n");
        let lines = Vec::from_iter(log.lines().filter(|line| line.contains("leakline: ")));
        assert!(
            lines.len() > 8 && lines.iter().all(|line| line.starts_with("leakline: ")),
            "{script}\n{log}"
        );
    }
}

#[test]
fn a_scripts_name_cannot_give_a_command_to_a_ci_system() {
    let dir = TestDir::new();
    let name = "a\n::error::b ##[error]c ##vso[task.complete]d.py";
    fs::copy(fixture("frames.py"), dir.path(name)).unwrap();
    let mut check = dir.leakline(&format!("check -o {RECORDING} {EPOCH_LINE} -- /usr/bin/python3"));
    let log = dir.finish(check.args([name, "7"])).assert_exit(1, &["d.py"]).stderr;
    let json = dir.finish(&mut dir.leakline(&format!("check {RECORDING} --format json"))).stdout;
    assert!(dir.report()["findings"][0]["site"]["file"].as_str().unwrap().ends_with(name));
    for line in log.lines().chain(json.lines()) {
        assert!(
            !line.trim_start().starts_with("::") && !line.contains("##[") && !line.contains("##vso["),
            "{line}"
        );
    }
}

#[test]
fn a_job_that_confines_itself_with_seccomp_is_not_killed() {
    let dir = TestDir::new();
    dir.build("sandboxed.c", "");
    for way in ["strict", "prctl", "syscall", "exec", "unseen"] {
        let mut job = dir.command("./sandboxed", way);
        assert_eq!(dir.finish(&mut job).succeeded().stdout, "finished\n");
        for mut run in [dir.under_run("", &job), dir.unprivileged(&dir.under_run("", &job))] {
            assert_eq!(dir.finish(&mut run).succeeded().stdout, "finished\n", "{way}");
        }
    }
}
