//! Tests that no mishap in a trace changes the job's output, or leaves a probe or a process behind.

use std::fs;
use std::process::Command;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};

use crate::support::*;

const SOURCE: &str = "digest.cpp";
const THROWS_AND_FORKS: &str = "unwind,family";

fn program(dir: &TestDir, modes: &str) -> Command {
    let built = Some(dir.path("digest")).filter(|program| program.exists());
    dir.command(built.unwrap_or_else(|| dir.build(SOURCE, "-fno-builtin")), modes)
}

fn running(dir: &TestDir, modes: &str) -> Process {
    let mut job = dir.start_ready(&mut program(dir, modes));
    job.resume();
    job.await_text("epoch 1 ");
    job
}

/// Returns the PIDs of the test's descendants whose names start with `name`.
fn started(dir: &TestDir, name: &str) -> Vec<i32> {
    let is_ours = |process: &procfs::process::Process| {
        let folder = || process.environ().ok()?.remove(std::ffi::OsStr::new("TMPDIR"));
        process.stat().is_ok_and(|stat| stat.comm.starts_with(name))
            && folder().is_some_and(|folder| dir.path("").as_path() == folder)
    };
    procfs::process::all_processes().unwrap().flatten().filter(is_ours).map(|process| process.pid).collect()
}

#[track_caller]
fn nothing_is_left(dir: &TestDir) {
    wait_until("leakline's processes to end", || started(dir, "leakline").is_empty().then_some(()));
}

#[track_caller]
fn same_as_untraced(dir: &TestDir, modes: &str, output: &str) {
    let epochs = output.lines().count();
    let untraced = dir.finish(program(dir, modes).arg(epochs.to_string())).succeeded().stdout;
    assert!(epochs > 1 && output == untraced, "{output}\nagainst\n{untraced}");
}

/// Runs the job for two more epochs, then checks that nothing is left and that its output is unchanged.
#[track_caller]
fn check_unharmed(dir: &TestDir, mut job: Process, modes: &str) {
    nothing_is_left(dir);
    job.await_text(&format!("epoch {} ", job.stdout().lines().count() + 2));
    wait_until("the probes to go", || (!is_probed(job.pid())).then_some(()));
    same_as_untraced(dir, modes, &job.finish().succeeded().stdout);
}

fn attach_repeatedly(count: usize) {
    let dir = TestDir::new();
    let job = running(&dir, THROWS_AND_FORKS);
    for flags in ["", "--exact", "--burst 0s --budget 10%"].into_iter().cycle().take(count) {
        let tracer = dir.attach(&job, &format!("--duration 0.15s {flags}"));
        tracer.finish().succeeded();
        assert!(!is_probed(job.pid()));
    }
    check_unharmed(&dir, job, THROWS_AND_FORKS);
}

#[test]
fn attaching_again_and_again_does_no_harm() {
    attach_repeatedly(6);
}

/// Returns `count` delays spread evenly over `span`, with an offset that differs in each run.
fn moments(span: Duration, count: u32) -> Vec<Duration> {
    let chance = f64::from(std::time::UNIX_EPOCH.elapsed().unwrap().subsec_micros()) / 1e6;
    let moments =
        Vec::from_iter((0..count).map(|at| span.mul_f64((f64::from(at) + chance) / f64::from(count))));
    println!("kills after {moments:?}");
    moments
}

/// Kills the daemon or the client, in turn, between the start of `attach` and its end.
fn kill_repeatedly(count: u32) {
    let dir = TestDir::new();
    let (job, began) = (running(&dir, THROWS_AND_FORKS), Instant::now());
    let attach =
        || dir.start(&mut dir.leakline(&format!("attach {} -f -o {RECORDING} --duration 1s", job.pid())));
    attach().finish().succeeded();
    for (turn, moment) in moments(began.elapsed(), count).into_iter().enumerate() {
        let client = attach();
        std::thread::sleep(moment);
        match started(&dir, "leaklined").first().filter(|_| turn % 2 == 0) {
            Some(&daemon) => _ = kill_process(Pid::from_raw(daemon).unwrap(), Signal::KILL),
            None => client.signal(Signal::KILL),
        }
        // Reaping the client first would kill its process group, and hide a daemon that fails to exit.
        nothing_is_left(&dir);
        assert!(!client.finish().stderr.contains("panicked"));
    }
    check_unharmed(&dir, job, THROWS_AND_FORKS);
}

#[test]
fn killing_the_daemon_or_the_client_at_any_moment_does_no_harm() {
    kill_repeatedly(6);
}

#[test]
fn killing_the_daemon_of_a_run_does_no_harm() {
    let dir = TestDir::new();
    let mut run = dir.start_ready(&mut dir.under_run("", &program(&dir, THROWS_AND_FORKS)));
    run.resume();
    std::thread::sleep(moments(Duration::from_secs(1), 1)[0]);
    kill_process(Pid::from_raw(started(&dir, "leaklined")[0]).unwrap(), Signal::KILL).unwrap();
    run.await_text("epoch 15 ");
    same_as_untraced(&dir, THROWS_AND_FORKS, &run.finish().stdout);
    nothing_is_left(&dir);
}

mod long {
    #[test]
    fn two_hundred_attaches_do_no_harm() {
        super::attach_repeatedly(200);
    }

    #[test]
    fn forty_kills_of_the_daemon_or_the_client_do_no_harm() {
        super::kill_repeatedly(40);
    }
}

/// Returns the report of `run`, after checking that it left the job unharmed.
fn run_unharmed(modes: &str, flags: &str) -> Report {
    let dir = TestDir::new();
    let mut run =
        dir.start_ready(&mut dir.under_run(&format!("{EPOCH_LINE} {flags}"), &program(&dir, modes)));
    run.resume();
    run.await_text("epoch 20 ");
    same_as_untraced(&dir, modes, &run.finish().succeeded().stdout);
    nothing_is_left(&dir);
    dir.report()
}

/// Returns the reports of `attach` and of `run`, after checking that each left the job unharmed.
fn attach_and_run(modes: &str, run_flags: &str) -> [Report; 2] {
    let dir = TestDir::new();
    let mut job = dir.start_ready(&mut program(&dir, modes));
    let attached = dir.trace(&mut job, &format!("{EPOCH_LINE} --epochs 20"));
    check_unharmed(&dir, job, modes);
    [attached, run_unharmed(modes, run_flags)]
}

#[test]
fn storms_of_forks_and_threads_with_exceptions_and_longjmp_are_traced_without_harm() {
    // On the usual budget, the storm leaves the sampler only two or three of an epoch's leaked blocks.
    for report in attach_and_run("unwind,family,storm,leak", "--budget 20%") {
        report.verdict("leak").site(0, SOURCE, "kept");
        let leaks = report.list("findings").iter().filter(|finding| finding["verdict"] == "leak");
        report.check(leaks.count() == 1, "one leak");
    }
}

const OUTLIVES_MAIN_THREAD: &str = "orphan,leak";

#[test]
fn a_main_thread_that_ends_first_does_not_hide_the_leak_from_attach() {
    let (dir, other_dir) = (TestDir::new(), TestDir::new());
    let mut job = dir.start_ready(&mut program(&dir, OUTLIVES_MAIN_THREAD));
    let other = running(&other_dir, "steady");
    let tracer = dir.attach(&job, &format!("{EPOCH_LINE} --exact"));
    job.resume();
    job.await_text("epoch 2 ");
    // When these probes on malloc go, the kernel also drops any that are tied to a thread that has ended.
    other_dir.attach(&other, "--exact --duration 0.1s").finish().succeeded();
    let report = dir.report_when(tracer, 20, Report::has_site);
    report.verdict("leak").site(0, SOURCE, "kept").cause("live_heap", 2 * MIB);
    report.check(report["job"]["exact"] == false, "an estimate");
    check_unharmed(&dir, job, OUTLIVES_MAIN_THREAD);
}

#[test]
fn a_main_thread_that_ends_first_does_not_hide_the_leak_from_run() {
    // With this budget the sampler takes every large block, so that the rate has no error.
    let report = run_unharmed(OUTLIVES_MAIN_THREAD, "--budget 50%");
    report.verdict("leak").site(0, SOURCE, "kept").cause("live_heap", 2 * MIB);
}

#[test]
fn a_main_thread_that_had_ended_before_the_attach_does_not_hide_the_leak() {
    let dir = TestDir::new();
    let job = running(&dir, OUTLIVES_MAIN_THREAD);
    let report = dir.report_when(dir.attach(&job, EPOCH_LINE), 20, Report::has_site);
    report.verdict("leak").site(0, SOURCE, "kept").cause("live_heap", 2 * MIB);
    check_unharmed(&dir, job, OUTLIVES_MAIN_THREAD);
}

#[test]
fn a_job_that_seccomp_confines_is_traced_without_harm() {
    // With this budget the sampler takes every large block, so that the rate has no error.
    for report in attach_and_run("seccomp,leak", "--budget 50%") {
        report.verdict("leak").site(0, SOURCE, "kept").rate(0, 2 * MIB, 1);
    }
}

#[test]
fn two_traces_of_one_process_both_find_the_leak() {
    let (dir, modes) = (TestDir::new(), "unwind,leak");
    let mut job = dir.start_ready(&mut program(&dir, modes));
    let mut shorter = dir.start(&mut dir.leakline(&format!("attach {} -o other --epochs 6", job.pid())));
    shorter.await_text("recording to");
    let longer = dir.trace(&mut job, "--epochs 20");
    longer.verdict("leak").site(0, SOURCE, "kept").rate(0, 2 * MIB, 1);
    assert_eq!(longer["findings"][0]["growing_epochs"], 20);
    shorter.finish().succeeded();
    fs::rename(dir.path("other"), dir.path(RECORDING)).unwrap();
    dir.report().verdict("leak").site(0, SOURCE, "kept").rate(0, 2 * MIB, 1);
    check_unharmed(&dir, job, modes);
}

#[test]
fn a_pid_that_is_reused_by_another_process_is_not_traced() {
    reuse_a_pid("");
}

#[test]
fn a_pid_that_is_reused_is_not_read_by_a_daemon_without_probes() {
    reuse_a_pid("setpriv --bounding-set=-sys_admin");
}

/// The daemon is stopped while a process of the job ends and an unrelated, leaking process gets its PID.
/// `wrapper` goes before the daemon's command. The trace is exact, because a daemon with a budget continues itself.
fn reuse_a_pid(wrapper: &str) {
    let dir = TestDir::new();
    program(&dir, "");
    let script = r#"
        await() { until grep -qs "$1" "$2"; do sleep 0.05; done; }
        feed() { echo; sleep 600; }
        $1 leaklined --listen unix:$PWD/socket 2> daemon.log & daemon=$!
        await listening daemon.log
        feed | sh -c 'sleep 600 & echo $! > child; exec 3<&0; ./digest steady <&3 & wait' > job.log & job=$!
        await . child
        leakline attach $job --exact --connect unix:$PWD/socket -o trace.leakline 2> client.log & client=$!
        await 'recording to' client.log
        await '#1 ' client.log
        daemon="$daemon $(cat /proc/$daemon/task/*/children)"
        kill -STOP $daemon
        mkfifo input
        feed > input &
        sleep 0.2
        read pid < child
        kill $pid
        while [ -e /proc/$pid ]; do :; done
        echo $((pid - 1)) > /proc/sys/kernel/ns_last_pid
        ./digest leak < input > stranger.log & [ $! = $pid ]
        await 'epoch 2 ' stranger.log
        for stopped in $daemon; do grep 'State:.T' /proc/$stopped/status >&2; done
        kill -CONT $daemon
        await 'epoch 20 ' stranger.log
        grep -c uprobes /proc/$pid/maps || :
        kill -TERM $client
        wait $client"#;
    let mut shell = dir.client("unshare", "--pid --mount-proc --kill-child bash -ec");
    assert!(dir.finish(shell.args([script, "bash", wrapper])).succeeded().stdout.starts_with("0\n"));
    let report = dir.report();
    let sizes =
        Vec::from_iter(report.list("epochs").iter().map(|epoch| epoch["host_bytes"].as_i64().unwrap()));
    report.check(sizes[sizes.len() - 1] < sizes[0] + 8 * MIB, "none of the stranger's growth");
    if wrapper.is_empty() {
        report.flat().check(report["breakdown"]["growth"].as_i64() < Some(MIB / 4), "no growth");
    }
    same_as_untraced(&dir, "leak", &dir.read("stranger.log"));
}

/// Both the recording and the daemon's spool are on the disk that fills up.
#[test]
fn a_disk_that_fills_up_ends_the_trace_and_leaves_a_readable_recording() {
    let (dir, modes) = (TestDir::new(), "leak");
    let mut job = dir.start_ready(&mut program(&dir, modes));
    let script = format!(
        "mkdir disk && mount -t tmpfs -o size=64k none disk && cd disk && export LEAKLINE_SPOOL_DIR=$PWD
        (until [ -e ../full ]; do sleep 0.05; done; cat /dev/zero > filler) 2> /dev/null &
        leakline attach {} --epoch-every 10ms -o {RECORDING}; status=$?; cp {RECORDING} ..; exit $status",
        job.pid()
    );
    let mut tracer = dir.start(dir.client("unshare", "--mount sh -c").arg(script));
    tracer.await_text("recording to");
    job.resume();
    job.await_text("epoch 6 ");
    fs::write(dir.path("full"), "").unwrap();
    tracer.finish().assert_exit(2, &["No space left"]);
    assert!(dir.report().list("epochs").len() > 10);
    check_unharmed(&dir, job, modes);
}

#[test]
fn a_recording_that_reaches_its_limit_ends_the_trace_with_a_notice() {
    let (dir, modes) = (TestDir::new(), "leak");
    let ((daemon, address), mut job) =
        (dir.daemon("--max-recording 20KiB"), dir.start_ready(&mut program(&dir, modes)));
    let report = dir.trace(&mut job, &format!("--epoch-every 10ms --connect {address}"));
    report.notice("overflow", "--max-recording");
    assert!((20 << 10..60 << 10).contains(&fs::metadata(dir.path(RECORDING)).unwrap().len()));
    drop(daemon);
    check_unharmed(&dir, job, modes);
}

#[test]
fn a_ring_that_overflows_gives_a_notice_and_no_false_leak() {
    let (dir, modes) = (TestDir::new(), "busy");
    let ((mut daemon, address), mut job) = (dir.daemon(""), dir.start_ready(&mut program(&dir, modes)));
    let tracer = dir.attach(&job, &format!("{EPOCH_LINE} --exact --connect {address}"));
    job.resume();
    job.await_text("epoch 4 ");
    let worker = daemon.workers()[0];
    kill_process(worker, Signal::STOP).unwrap();
    job.await_text("epoch 30 ");
    kill_process(worker, Signal::CONT).unwrap();
    daemon.await_text("dropped data");
    job.await_text(&format!("epoch {} ", job.stdout().lines().count() + 6));
    tracer.interrupt().succeeded();
    drop(daemon);
    let report = dir.report();
    report.notice("overflow", "events were lost").check(report["verdict"] != "leak", "no leak");
    check_unharmed(&dir, job, modes);
}
