//! Tests the sampler, the library that `run` preloads, both with and without the kernel's probes.

use std::process::Command;

use rustix::process::Signal;
use serde_json::json;

use crate::support::*;

/// Returns a command that runs `command` under `leakline run`, with or without capabilities.
fn run(dir: &TestDir, privileged: bool, command: &Command) -> Command {
    let run = dir.under_run("", command);
    let mut wrapped =
        dir.command("setpriv", if privileged { "" } else { "--inh-caps=-all --bounding-set=-all" });
    wrapped.arg(run.get_program()).args(run.get_args());
    wrapped.envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
    wrapped
}

fn trace(dir: &TestDir, privileged: bool, command: &Command) -> Report {
    dir.finish(&mut run(dir, privileged, command)).succeeded();
    let report = dir.report();
    assert_eq!(
        report["job"]["sources"],
        if privileged { json!(["probes", "sampler"]) } else { json!(["sampler"]) }
    );
    report
}

/// Declares two tests with one body: with the probes (privileged), and with the sampler alone.
macro_rules! both {
    ($name:ident, $body:expr) => {
        mod $name {
            use super::*;

            const BODY: fn(&TestDir, bool) = $body;

            #[test]
            fn beside_probes() {
                BODY(&TestDir::new(), true);
            }

            #[test]
            fn alone() {
                BODY(&TestDir::new(), false);
            }
        }
    };
}

both!(native_stacks_have_no_frame_of_the_sampler, |dir, privileged| {
    let report = trace(dir, privileged, &dir.command(dir.build("trainer.c", ""), "leak write 7"));
    report.verdict("leak").site(0, "trainer.c", "row").rate(0, 2 * MIB, 0);
    assert_eq!(report.functions(0)[..5], ["malloc", "grab", "decode_row", "load_row", "load"]);
    assert_eq!(report["findings"][0]["stack_end"], "root");
});

both!(small_blocks_are_scaled_to_the_true_rate, |dir, privileged| {
    let report = trace(dir, privileged, &dir.command(dir.build("trainer.c", ""), "small writev 16"));
    report.verdict("leak").site(0, "trainer.c", "row").rate(0, 2 * MIB, 20);
});

both!(mappings_count_once, |dir, privileged| {
    let report = trace(dir, privileged, &dir.command(dir.build("trainer.c", ""), "mmap write 7"));
    assert_eq!(
        report.verdict("leak").site(0, "trainer.c", "shard").rate(0, 2 * MIB, 0).list("findings").len(),
        1
    );
});

both!(an_unruly_job_is_unharmed_and_leaks_nothing, |dir, privileged| {
    let mut command = dir.command(dir.build("unruly.c", "-fno-builtin"), "");
    let traced = dir.finish(&mut run(dir, privileged, &command)).succeeded();
    assert_eq!(traced.stdout, dir.finish(&mut command).succeeded().stdout);
    assert_eq!(dir.report().flat().labels().len(), 11);
});

both!(cpp_leaks_are_named_under_jemalloc_and_tcmalloc, |dir, privileged| {
    for allocator in ["libjemalloc.so.2", "libtcmalloc_minimal.so.4"] {
        let mut command = dir.command(dir.build("throwing.cpp", "-DEPOCHS=10"), "");
        let report = trace(dir, privileged, command.env("LD_PRELOAD", allocator));
        report.verdict("leak").site(0, "throwing.cpp", "vector").rate(0, 2 * MIB, 1);
        report.check(report.list("findings").len() == 1, "one finding");
    }
});

both!(leaks_are_named_on_every_python, |dir, privileged| {
    for version in ["3.8", "3.9", "3.10", "3.11", "3.12", "3.13", "3.14", "3.14t"] {
        let report = trace(dir, privileged, &dir.python(&format!("python-{version}"), "frames.py", "7"));
        report.verdict("leak").site(0, "frames.py", "held").site(1, "frames.py", "released").site(
            2,
            "frames.py",
            "thread",
        );
    }
});

both!(leaks_are_named_in_workers_of_each_kind, |dir, privileged| {
    for kind in ["fork 8", "forkserver 8", "exec 8"] {
        let report = trace(dir, privileged, &dir.python("python-3.12", "family.py", kind));
        report.verdict("leak").site(0, "family.py", "kept").rate(0, 4 * MIB, 1).cause("live_heap", 4 * MIB);
        assert_eq!(report["findings"][0]["roles"], json!(["worker 0", "worker 1"]));
    }
});

both!(a_kill_for_memory_is_reported_with_its_site, |dir, privileged| {
    let cgroup = Cgroup::new(dir, 250 * MIB);
    let command = dir.command(dir.build("pages.c", ""), "leak");
    let mut inside = cgroup.wrap(dir, &run(dir, privileged, &command));
    dir.finish(&mut inside).assert_exit(128 + 9, &["KILLED"]);
    dir.report().verdict("leak").site(0, "pages.c", "leak");
});

#[test]
fn calls_of_a_function_start_epochs() {
    let dir = TestDir::new();
    let trainer = dir.command(dir.build("trainer.c", ""), "leak none 12");
    dir.finish(&mut dir.under_run("--epoch-call train_one_epoch", &trainer)).succeeded();
    dir.report().clock("call").verdict("leak").site(0, "trainer.c", "row").rate(0, 2 * MIB, 0);
    let script = dir.python("python-3.12", "frames.py", "9");
    dir.finish(&mut dir.under_run("--epoch-call Evaluator.collect", &script)).succeeded();
    dir.report().clock("call").verdict("leak").site(0, "frames.py", "held").rate(0, 3 * MIB, 1);
}

#[test]
fn frees_that_bypass_the_sampler_get_a_notice() {
    let dir = TestDir::new();
    let script = "import ctypes as c, time; m, f = c.CDLL(None).malloc, c.CDLL('libc.so.6').free; m.restype = c.c_void_p
for epoch in range(12): print('epoch', epoch); [f(c.c_void_p(m(1 << 20))) for _ in range(9)]; time.sleep(0.1)";
    let mut python = dir.command(cached("python-3.12/bin/python"), "-c");
    trace(&dir, true, python.arg(script)).notice("missed_frees", "--no-sampler").flat();
}

#[test]
fn the_users_own_preload_stays() {
    let dir = TestDir::new();
    let mut command = dir.command("grep", "-c -e libjemalloc -e leakline-sampler /proc/self/maps");
    let mut count = |preload| {
        let found = dir.finish(&mut run(&dir, true, command.env("LD_PRELOAD", preload))).succeeded().stdout;
        found.trim().parse::<u32>().unwrap()
    };
    let alone = count("");
    assert!(alone > 0 && count("libjemalloc.so.2") > alone);
}

#[test]
fn heap_probes_are_used_only_when_the_sampler_cannot_be_loaded() {
    let dir = TestDir::new();
    let mut command = dir.command("sh", "-c");
    let mut job = dir.start(&mut run(&dir, true, command.arg("sleep 1; echo $$ ready; read x")));
    job.await_text("ready");
    assert!(!is_probed(job.stdout().split(' ').next().unwrap().parse().unwrap()));
    drop(job);
    let command = dir.command(dir.build("trainer.c", "-static"), "leak write 20");
    trace(&dir, true, &command).verdict("leak").site(0, "trainer.c", "row").rate(0, 2 * MIB, 0);
    trace(&dir, false, &command).notice("heap_unseen", "could not be loaded");
}

#[test]
fn a_stopped_or_dead_daemon_never_holds_the_job_up() {
    for signal in [Signal::STOP, Signal::KILL] {
        let dir = TestDir::new();
        let (daemon, address) = dir.daemon("");
        let mut command = dir.command("sh", "-c");
        command.arg(r#"echo ready; read x; "$0" steady none 4000 0 && "$0" leak none 3 0 && echo done"#);
        command.arg(dir.build("trainer.c", ""));
        let mut run = dir.start_ready(&mut dir.under_run(&format!("--connect {address}"), &command));
        daemon.signal(signal);
        (0..3).for_each(|_| run.resume());
        run.await_text("done\n");
    }
}

both!(a_shared_mapping_of_dev_zero_is_shared_memory_although_it_is_a_device, |dir, privileged| {
    let script = "import mmap, os, time
kept = []
for epoch in range(8):
    print('epoch', epoch, flush=True)
    kept.append(mmap.mmap(os.open('/dev/zero', os.O_RDWR), 4 << 20))
    kept[-1].write(b'x' * (4 << 20))
    time.sleep(0.05)";
    let report = trace(dir, privileged, dir.command("/usr/bin/python3", "-c").arg(script));
    report.check(report["growth"]["shared"]["gained"].as_i64() >= Some(16 * MIB), "shared mappings");
});

/// A copy of the sampler that asks for a `dlsym` of another name stands in for a glibc before 2.34, which has none.
#[test]
fn a_program_without_dlsym_is_sampled_too() {
    let dir = TestDir::new();
    dir.build("trainer.c", "");
    let script = r#"copy=$PWD/${LD_PRELOAD##*/}; LC_ALL=C sed s/dlsym/dlxym/g $LD_PRELOAD > $copy
        ! cmp -s $LD_PRELOAD $copy && LD_PRELOAD=$copy exec ./trainer leak write 8"#;
    let run = dir.under_run(EPOCH_LINE, dir.command("sh", "-c").arg(script));
    assert!(dir.finish(&mut dir.unprivileged(&run)).succeeded().stdout.contains("epoch 8\n"));
    dir.report().site(0, "trainer.c", "row");
}
