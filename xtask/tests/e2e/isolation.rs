//! Tests that on a shared daemon no job can hurt the daemon or another user, or read more than its user may.

use std::fs::{self, Permissions};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::process::Command;

use procfs::process::{FDTarget, LimitValue};
use rustix::process::{Signal, kill_process};

use crate::support::*;

const VICTIM: u32 = 61_001;
const TROUBLEMAKER: u32 = 61_002;

/// A daemon that runs as root, and a folder in which every user can run `leakline` and the trainer.
struct Node {
    dir: TestDir,
    daemon: Process,
}

impl Node {
    /// `wrapper` goes before the daemon's command.
    fn start(wrapper: &str, flags: &str) -> Self {
        let dir = TestDir::new();
        fs::copy(binary("leakline"), dir.path("leakline")).unwrap();
        dir.build("trainer.c", "");
        fs::set_permissions(dir.path(""), Permissions::from_mode(0o777)).unwrap();
        let words = format!("{wrapper} {} --listen unix:socket {flags}", binary("leaklined").display());
        let mut daemon = dir.start(&mut dir.command("env", &words));
        daemon.await_text("listening on");
        Self { dir, daemon }
    }

    fn command(&self, uid: u32, words: &str) -> Command {
        self.dir.command("setpriv", &format!("--reuid={uid} --regid={uid} --clear-groups {words}"))
    }

    fn leakline(&self, uid: u32, words: &str) -> Command {
        self.command(uid, &format!("./leakline --connect unix:socket {words}"))
    }

    fn job(&self, uid: u32, words: &str) -> Process {
        self.dir.start_ready(&mut self.command(uid, words))
    }

    /// Starts a trace whose recording [`Self::report`] reads.
    fn attach(&self, uid: u32, job: &Process, flags: &str) -> Process {
        let words = format!("attach {} -f -o {uid} {EPOCH_LINE} {flags}", job.pid());
        let mut tracer = self.dir.start(&mut self.leakline(uid, &words));
        tracer.await_text("recording to");
        tracer
    }

    fn report(&self, uid: u32) -> Report {
        fs::copy(self.dir.path(&uid.to_string()), self.dir.path(RECORDING)).unwrap();
        self.dir.report()
    }

    /// Runs `trouble` while another user's trace is under way, and checks that this trace is whole.
    fn spares_another_user(&self, trouble: impl FnOnce()) {
        let mut job = self.job(VICTIM, "./trainer leak");
        let tracer = self.attach(VICTIM, &job, "--epochs 6");
        trouble();
        job.resume();
        tracer.finish().succeeded();
        let report = self.report(VICTIM);
        report.verdict("leak").site(0, "trainer.c", "row").rate(0, 2 * MIB, 0);
        report.check(report["ending"] == "done" && report.list("notices").is_empty(), "a whole trace");
    }

    /// Makes a copy of a program that runs as root whoever starts it.
    fn install_setuid(&self, program: &str, name: &str) {
        fs::copy(self.dir.path(program), self.dir.path(name)).unwrap();
        fs::set_permissions(self.dir.path(name), Permissions::from_mode(0o4755)).unwrap();
    }
}

fn open_files(pid: u32) -> Vec<String> {
    let descriptors = procfs::process::Process::new(pid as i32).unwrap().fd().unwrap().flatten();
    let path =
        |target| if let FDTarget::Path(path) = target { Some(path.display().to_string()) } else { None };
    descriptors.filter_map(|descriptor| path(descriptor.target)).collect()
}

#[test]
fn a_jobs_files_are_parsed_only_by_a_limited_process_of_its_user_without_capabilities() {
    let node = Node::start("", "");
    // Root traces the first job, and the second job is root's.
    let traces = [(TROUBLEMAKER, 0), (0, 0), (VICTIM, VICTIM)].map(|(owner, client)| {
        let mut job = node.job(owner, "./trainer leak");
        let _ = fs::remove_file(node.dir.path(&client.to_string()));
        let tracer = node.attach(client, &job, "");
        job.resume();
        (owner, job, tracer)
    });
    let maps_trainer =
        |pid: u32| fs::read_to_string(format!("/proc/{pid}/maps")).unwrap().contains("/trainer");
    assert!(!maps_trainer(node.daemon.pid()));
    let workers = node.daemon.workers();
    assert_eq!(workers.len(), traces.len());
    for ((owner, ..), worker) in traces.iter().zip(workers) {
        let process = procfs::process::Process::new(worker.as_raw_pid()).unwrap();
        let status = process.status().unwrap();
        assert!(maps_trainer(process.pid as u32));
        assert_eq!([status.ruid, status.euid, status.suid, status.rgid, status.egid], [*owner; 5]);
        assert_eq!((status.capprm, status.capeff, status.nonewprivs), (0, 0, Some(1)));
        assert!(matches!(
            process.limits().unwrap().max_data_size.hard_limit,
            LimitValue::Value(0x2_0000_0000)
        ));
    }
    let peek = format!("cat /proc/{}/environ", node.daemon.workers()[2].as_raw_pid());
    node.dir.finish(&mut node.command(VICTIM, &peek)).assert_exit(1, &["Permission denied"]);
}

#[test]
fn a_malformed_elf_file_costs_only_its_own_lines() {
    let node = Node::start("", "");
    fs::rename(node.dir.build("trainer.c", "-gz=zlib"), node.dir.path("malformed")).unwrap();
    node.dir.build("trainer.c", "");
    let sections = node.dir.finish(&mut node.dir.command("readelf", "-SW malformed")).stdout;
    let offset = sections.split_once(" .debug_info ").unwrap().1.split_whitespace().nth(2).unwrap();
    // The header of a compressed section has the section's full size in its second word.
    let file = fs::File::options().write(true).open(node.dir.path("malformed")).unwrap();
    file.write_all_at(&(1u64 << 60).to_le_bytes(), u64::from_str_radix(offset, 16).unwrap() + 8).unwrap();
    drop(file);
    node.spares_another_user(|| {
        let mut job = node.job(TROUBLEMAKER, "./malformed leak");
        let tracer = node.attach(TROUBLEMAKER, &job, "--epochs 6");
        job.resume();
        tracer.finish().succeeded();
        assert!(node.report(TROUBLEMAKER).verdict("leak").functions(0).contains(&"load"));
    });
}

#[test]
fn a_worker_that_crashes_ends_one_trace_whose_recording_is_whole() {
    let node = Node::start("", "");
    node.spares_another_user(|| {
        let mut job = node.job(TROUBLEMAKER, "./trainer leak");
        let mut tracer = node.attach(TROUBLEMAKER, &job, "");
        job.resume();
        tracer.await_text("#6 ");
        kill_process(node.daemon.workers()[1], Signal::ABORT).unwrap();
        tracer.finish().assert_exit(2, &["ended early", "SIGABRT"]);
        assert!(job.is_running() && !is_probed(job.pid()));
        let report = node.report(TROUBLEMAKER);
        report.verdict("leak").site(0, "trainer.c", "row").notice("worker_failed", "SIGABRT");
        report.check(report["ending"] == "failed" && report.list("epochs").len() >= 6, "every epoch");
    });
}

#[test]
fn a_worker_that_takes_too_much_cpu_time_is_ended() {
    let node = Node::start("", "--max-worker-cpu 0.00001");
    let mut job = node.job(TROUBLEMAKER, "./trainer leak");
    job.resume();
    let attach = format!("attach {} -o trace", job.pid());
    node.dir.finish(&mut node.leakline(TROUBLEMAKER, &attach)).assert_exit(2, &["--max-worker-cpu"]);
    assert!(job.is_running() && !is_probed(job.pid()));
}

#[test]
fn a_user_who_fills_their_quotas_takes_nothing_from_another() {
    let node = Node::start("", "--state-dir kept --max-traces-per-user 1 --max-kept-per-user 64KiB");
    let kept = || fs::read_dir(node.dir.path("kept")).unwrap().count();
    node.spares_another_user(|| {
        let job = node.job(TROUBLEMAKER, "./trainer steady");
        let first = node.attach(TROUBLEMAKER, &job, "");
        let again = format!("attach {} -o again", job.pid());
        node.dir.finish(&mut node.leakline(TROUBLEMAKER, &again)).assert_exit(2, &["--max-traces-per-user"]);
        first.interrupt().succeeded();
        assert_eq!(kept(), 2);

        let mut job = node.job(TROUBLEMAKER, "./trainer steady write 100000 10");
        let second = node.attach(TROUBLEMAKER, &job, "");
        job.resume();
        second.finish().succeeded();
        node.report(TROUBLEMAKER).notice("overflow", "--max-kept-per-user");
        wait_until("the first recording to go", || (kept() == 2).then_some(()));
    });
    assert_eq!(kept(), 2);
}

#[test]
fn a_spool_is_not_put_in_ram() {
    let node = Node::start("TMPDIR=/dev/shm", "");
    let job = node.job(VICTIM, "./trainer leak");
    let _tracer = node.attach(VICTIM, &job, "");
    let nameless =
        Vec::from_iter(open_files(node.daemon.pid()).into_iter().filter(|it| it.ends_with("(deleted)")));
    assert!(
        !nameless.is_empty() && nameless.iter().all(|path| path.starts_with("/var/tmp/")),
        "{nameless:?}"
    );
}

/// leakline is held up while the job runs a setuid program, which is gone again before anyone can check.
#[test]
fn nothing_of_a_setuid_program_reaches_its_callers_trace() {
    let node = Node::start("", "");
    node.install_setuid("/bin/dash", "privileged");
    let back = format!("exec setpriv --reuid={VICTIM} --regid={VICTIM} --clear-groups ./trainer steady");
    fs::write(node.dir.path("secret.sh"), format!("for n in 1 2 3; do echo epoch 4711$n; done; {back}"))
        .unwrap();
    let script = "echo ready; read x; exec ./privileged -p secret.sh";
    let mut job = node.dir.start_ready(node.command(VICTIM, "sh -c").arg(script));
    let tracer = node.attach(VICTIM, &job, "--epochs 6");
    let signal_all = |signal| {
        node.daemon.workers().into_iter().for_each(|worker| kill_process(worker, signal).unwrap());
        node.daemon.signal(signal);
    };
    signal_all(Signal::STOP);
    job.resume();
    wait_until("the ordinary program", || job.stderr().contains("ready").then_some(()));
    signal_all(Signal::CONT);
    wait_until("its probes", || is_probed(job.pid()).then_some(()));
    job.resume();
    tracer.finish().succeeded();
    let report = node.report(VICTIM);
    assert!(
        job.stdout().contains("epoch 47113") && !report.json.to_string().contains("epoch 4711"),
        "{}",
        report.text
    );
}

/// Without probes, no event tells of the `exec`.
#[test]
fn a_setuid_exec_ends_the_reading_of_memory() {
    let node = Node::start("setpriv --bounding-set=-sys_admin", "");
    node.install_setuid("trainer", "privileged");
    let script = "echo ready; read x; exec ./privileged leak";
    let mut job = node.dir.start_ready(node.command(VICTIM, "sh -c").arg(script));
    let mut tracer = node.attach(VICTIM, &job, "--epochs 30");
    job.resume();
    job.resume();
    tracer.await_text("is not traced");
    tracer.interrupt().succeeded();
    let report = node.report(VICTIM);
    report.check(report["breakdown"]["live_heap"].as_i64().unwrap_or(0) == 0, "nothing of the heap");
}

#[test]
fn a_job_in_its_users_own_namespace_is_traced_and_one_of_roots_under_hidepid_too() {
    let node = Node::start("", "");
    let mut job = node.job(VICTIM, "unshare --map-root-user ./trainer leak");
    let tracer = node.attach(VICTIM, &job, "--epochs 5");
    job.resume();
    tracer.finish().succeeded();
    node.report(VICTIM).verdict("leak").site(0, "trainer.c", "row");

    // The working directory's name is not UTF-8, and the source's name is relative to it.
    let script = format!(
        r#"mount -o remount,hidepid=2,gid=4711 /proc; mkdir "$(printf 'caf\351')"; cd caf*
        leakline run -f -o ../{RECORDING} --no-sampler -- /usr/bin/python3 -c "exec(compile(open('{}').read(), 'frames.py', 'exec'))" 7"#,
        fixture("frames.py").display()
    );
    node.dir.finish(node.dir.client("unshare", "--pid --fork --mount-proc sh -ec").arg(script)).succeeded();
    node.dir.report().verdict("leak").site(0, "frames.py", "held");
}

#[test]
fn a_job_of_roots_gets_its_lines_from_files_that_only_another_user_may_read() {
    let dir = TestDir::new();
    for name in ["trainer.c", "common.h"] {
        fs::copy(fixture(name), dir.path(name)).unwrap();
    }
    dir.finish(&mut dir.command("cc", "-O2 -g -pthread -o trainer trainer.c")).succeeded();
    for name in ["trainer", "trainer.c"] {
        std::os::unix::fs::chown(dir.path(name), Some(VICTIM), Some(VICTIM)).unwrap();
        fs::set_permissions(dir.path(name), Permissions::from_mode(0o700)).unwrap();
    }
    let report = dir.trace(&mut dir.trainer("leak"), "--epochs 5");
    report.site(0, "trainer.c", "row").check(report["findings"][0]["site"]["source"].is_string(), "its text");
}

mod long {
    use super::*;

    #[test]
    fn a_user_who_takes_all_the_traces_that_they_can_leaves_room_for_another() {
        let node = Node::start("", "");
        let job = node.job(TROUBLEMAKER, "./trainer steady");
        let attach = || {
            node.dir.finish(
                &mut node.leakline(TROUBLEMAKER, &format!("attach {} --detach --burst 0s", job.pid())),
            )
        };
        assert_eq!((0..100).take_while(|_| attach().code == 0).count(), 16);
        node.spares_another_user(|| {});
    }

    #[test]
    fn a_worker_that_its_user_has_stopped_does_not_keep_its_trace_from_ending() {
        let node = Node::start("", "");
        let job = node.job(TROUBLEMAKER, "./trainer steady");
        let tracer = node.attach(TROUBLEMAKER, &job, "");
        kill_process(node.daemon.workers()[0], Signal::STOP).unwrap();
        node.spares_another_user(|| tracer.signal(Signal::INT));
        tracer.finish().assert_exit(2, &["stopped answering"]);
        assert!(!is_probed(job.pid()));
    }
}
