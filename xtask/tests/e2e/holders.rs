//! Tests the search for holders, the variables that keep leaked memory alive.

use std::process::Command;

use rustix::process::Signal;
use serde_json::Value;

use crate::support::*;

pub const SCRIPT: &str = "holders.py";

/// A behaviour of `holders.py`, followed by the path, type and pattern expected of its holder.
type Case = (&'static str, &'static str, &'static str, &'static str);

const VARIABLES: &[Case] = &[
    ("global", "__main__.history", "list", "plain"),
    ("attribute", "__main__.trainer.outputs", "list", "plain"),
    ("local", "recent", "collections.deque", "plain"),
    ("dict", "kept['by_index']", "dict", "plain"),
    ("linked", "chain", "Slotted", "plain"),
];
const CONTAINERS: &[Case] = &[
    ("key", "__main__.registry['frames']", "list", "plain"),
    ("private_key", "__main__.registry[...]", "list", "plain"),
    ("class", "__main__.Trainer.seen", "set", "plain"),
    ("layers", "__main__.layers[...]", "list", "plain"),
    ("queue", "pending.queue", "collections.deque", "queue"),
];
const FUNCTIONS: &[Case] = &[
    ("closure", "__main__.log.<closure>.lines", "list", "plain"),
    ("default", "__main__.remember.__defaults__[0]", "list", "plain"),
    ("cache", "__main__.load.<cache>", "dict", "cache"),
    ("generator", "__main__.sink.<locals>.gathered", "list", "plain"),
    ("traceback", "__main__.errors", "list", "traceback"),
];
const UNNAMED: &[Case] = &[
    ("cycle", "<enumerate>.<cycle>.<list>", "list", "plain"),
    ("unpickled", "__main__.unpickled.__globals__['memo']", "list", "plain"),
];
const TENSORS: &[Case] = &[
    ("torch_graph", "kept['total']", "Tensor", "graph"),
    ("torch_graphs", "__main__.losses", "list", "graph"),
    ("torch_view", "__main__.slices", "list", "view"),
    ("torch_hook", "__main__.model.head._forward_hooks", "collections.OrderedDict", "hooks"),
    ("numpy_view", "__main__.rows", "list", "view"),
];

/// Traces a job until `is_enough` accepts the report of the recording so far.
pub fn trace_until(
    dir: &TestDir,
    command: &mut Command,
    flags: &str,
    is_enough: impl Fn(&Report) -> bool,
) -> (Report, Process) {
    let mut job = dir.start_ready(command);
    let tracer = dir.attach(&job, &format!("{EPOCH_LINE} --epochs 100 {flags}"));
    job.resume();
    (dir.report_when(tracer, 6, is_enough), job)
}

pub fn holders(report: &Report) -> Vec<&Value> {
    report
        .list("findings")
        .iter()
        .map(|finding| &finding["holder"])
        .filter(|holder| !holder.is_null())
        .collect()
}

/// Returns a check that `count` findings have a holder, and that each holder with a length has a rate.
fn has_holders(count: usize) -> impl Fn(&Report) -> bool {
    move |report| {
        holders(report).iter().filter(|it| it["items"].is_null() || !it["items_per_epoch"].is_null()).count()
            >= count
    }
}

fn has_holder(report: &Report) -> bool {
    report["findings"][0]["holder"].is_object()
}

fn has_searched(report: &Report) -> bool {
    let first = &report["findings"][0];
    !first["holder"].is_null()
        || first["holder_reason"].as_str().is_some_and(|reason| !reason.starts_with("no search"))
}

#[track_caller]
fn check(environment: &str, cases: &[Case]) -> Report {
    let (dir, words) = (TestDir::new(), Vec::from_iter(cases.iter().map(|case| case.0)).join(" "));
    let (report, _) =
        trace_until(&dir, &mut dir.python(environment, SCRIPT, &words), "", has_holders(cases.len()));
    for &(case, path, kind, pattern) in cases {
        let found = holders(&report).into_iter().find(|holder| holder["path"] == path);
        let holder = found.unwrap_or_else(|| {
            panic!("no holder {path} for {case}: {:#?}\n{}", holders(&report), report.text)
        });
        assert_eq!([&holder["type"], &holder["pattern"]], [kind, pattern], "{case}");
        assert_eq!(holder["root"], if path.starts_with("__main__") { "global" } else { "local" });
        // The rate is inexact, since the job has begun its next epoch by the time that a length is read.
        assert!(
            case == "cycle"
                || holder["items_per_epoch"].as_f64().is_none_or(|rate| (11.0..21.0).contains(&rate)),
            "{holder}"
        );
    }
    let recording = String::from_utf8_lossy(&std::fs::read(dir.path(RECORDING)).unwrap()).into_owned();
    assert!(!recording.contains("confidentialconf") && !recording.contains("sample 1"));
    report
}

macro_rules! on_pythons {
    ($($name:ident: $version:literal),+) => {
        $(mod $name {
            use super::*;

            const PYTHON: &str = concat!("python-", $version);

            #[test]
            fn containers_are_named_as_holders() {
                check(PYTHON, CONTAINERS);
            }

            #[test]
            fn functions_are_named_as_holders() {
                check(PYTHON, FUNCTIONS);
            }
        })+
    };
}

on_pythons!(on_3_9: "3.9", on_3_11: "3.11", on_3_13: "3.13");

#[test]
fn variables_are_named_on_the_older_pythons() {
    ["3.8", "3.9", "3.10", "3.11"]
        .into_iter()
        .for_each(|version| _ = check(&format!("python-{version}"), VARIABLES));
}

#[test]
fn variables_are_named_on_the_newer_pythons() {
    for version in ["3.12", "3.13", "3.14", "3.14t"] {
        let report = check(&format!("python-{version}"), VARIABLES);
        let scope = &holders(&report).into_iter().find(|holder| holder["path"] == "recent").unwrap()["scope"];
        assert!(scope["function"] == "train" && scope["file"].as_str().unwrap().ends_with(SCRIPT), "{scope}");
    }
}

fn check_tensors(environment: &str) {
    let report = check(environment, TENSORS);
    let advice = |path: &str| {
        report.list("findings").iter().find(|it| it["holder"]["path"] == path).unwrap()["advice"]
            .as_str()
            .unwrap()
    };
    for (path, fix) in [
        (TENSORS[0].1, ".item()"),
        (TENSORS[2].1, ".clone()"),
        (TENSORS[3].1, ".remove()"),
        (TENSORS[4].1, ".copy()"),
    ] {
        assert!(advice(path).contains(fix), "{path}: {}", advice(path));
    }
    assert!(
        holders(&report)
            .iter()
            .all(|holder| (holder["pattern"] == "graph") == (holder["graph_nodes"].as_u64() > Some(64)))
    );
}

#[test]
fn holders_are_found_through_tensors_views_graphs_and_hooks() {
    check_tensors("torch");
}

/// Dead pointers to the loop's list lie in an object's padding and above the top of a generator's stack.
/// Each of these versions records that top in its own way.
#[test]
fn holders_are_found_through_a_loops_iterator_and_globals_without_a_module() {
    for version in ["3.9", "3.10", "3.13", "3.14"] {
        check(&format!("python-{version}"), UNNAMED);
    }
}

#[test]
fn every_one_of_many_findings_gets_its_holder() {
    check("python-3.12", &[VARIABLES, &CONTAINERS[2..], FUNCTIONS].concat());
}

#[test]
fn a_full_cache_is_not_named_beside_the_list_that_the_same_line_feeds() {
    let report = python("beside_cache", |it| !holders(it).is_empty());
    assert_eq!(Vec::from_iter(holders(&report).iter().map(|it| &it["path"])), ["__main__.history"]);
}

#[test]
fn a_bound_on_the_holders_length_gives_a_ceiling_and_decides_the_verdict() {
    for version in ["3.8", "3.11", "3.14"] {
        let dir = TestDir::new();
        let mut command = dir.python(&format!("python-{version}"), SCRIPT, "bounded vast");
        let (report, _) = trace_until(&dir, &mut command, "", has_holders(4));
        for (path, items, verdict) in [
            ("window", 2000, "bounded"),
            ("recall.<cache>", 3000, "bounded"),
            ("backlog.queue", 4000, "bounded"),
            ("vast", 1_000_000_000, "leak"),
        ] {
            let own =
                report.list("findings").iter().find(|it| it["holder"]["path"] == format!("__main__.{path}"));
            let own = own.unwrap_or_else(|| panic!("no {path} on {version}:\n{}", report.text));
            let per_item = own["ceiling_bytes"].as_i64().unwrap_or(0) / items;
            report.check(own["verdict"] == verdict && (120 << 10..170 << 10).contains(&per_item), path);
        }
    }
}

#[test]
fn a_list_of_only_the_newest_blocks_does_not_hide_the_list_of_all() {
    check("python-3.12", &[("windowed", "__main__.archive['all']['items']", "list", "plain")]);
}

#[test]
fn a_workspace_allocated_once_on_the_leaking_line_is_not_mistaken_for_the_leak() {
    let report = check("python-3.12", &[("workspace", "__main__.history", "list", "plain")]);
    let finding = &report["findings"][0];
    assert!(!finding["stack"][0].to_string().contains("mmap"), "{finding}");
    assert!(finding["blocks_per_epoch"].as_f64() > Some(12.0), "{finding}");
}

#[test]
fn views_that_cover_their_whole_array_do_not_get_the_view_pattern() {
    let dir = TestDir::new();
    let (report, _) = trace_until(&dir, &mut dir.python("torch", SCRIPT, "numpy_rows"), "", has_holder);
    let holder = &report["findings"][0]["holder"];
    assert_eq!([&holder["path"], &holder["pattern"]], ["__main__.rows", "plain"]);
}

mod long {
    use super::*;

    #[test]
    fn holders_of_tensors_are_named_on_3_9() {
        check_tensors("torch-3.9");
    }

    #[test]
    fn holders_of_tensors_are_named_on_3_13() {
        check_tensors("torch-3.13");
    }

    #[test]
    fn containers_functions_and_unnamed_holders_are_found_on_the_remaining_pythons() {
        for version in ["3.8", "3.10", "3.12", "3.14", "3.14t"] {
            [CONTAINERS, FUNCTIONS, UNNAMED]
                .into_iter()
                .for_each(|cases| _ = check(&format!("python-{version}"), cases));
        }
    }
}

fn python(cases: &str, is_enough: impl Fn(&Report) -> bool) -> Report {
    let dir = TestDir::new();
    trace_until(&dir, &mut dir.python("python-3.11", SCRIPT, cases), "", is_enough).0
}

#[test]
fn small_objects_are_counted_by_type() {
    let report =
        python("objects", |report| holders(report).iter().any(|it| it["types"][0]["per_epoch"].is_number()));
    let holder = holders(&report).into_iter().find(|it| it["types"][0]["per_epoch"].is_number()).unwrap();
    let names =
        Vec::from_iter(holder["types"].as_array().unwrap().iter().map(|kind| kind["name"].as_str().unwrap()));
    assert_eq!((&holder["path"], names), (&"__main__.records".into(), vec!["Record", "float", "int"]));
    assert!((24_000.0..40_000.0).contains(&holder["types"][0]["per_epoch"].as_f64().unwrap()), "{holder}");
}

#[test]
fn the_holder_of_a_peak_is_found_before_its_memory_is_freed() {
    let report = python("pile", |report| !holders(report).is_empty());
    assert_eq!(report.verdict("peak")["findings"][0]["holder"]["path"], "pile");
}

#[test]
fn a_few_blocks_are_found_among_many_objects() {
    assert_eq!(python("crowded", has_holder)["findings"][0]["holder"]["path"], "__main__.crowd");
}

#[test]
fn what_no_one_variable_keeps_has_no_holder_and_a_reason() {
    for (case, reason, owner, advice) in [
        ("garbage", "cyclic garbage", Some("garbage"), "gc.collect()"),
        ("lost_references", "an extension has lost", Some("extension"), "another release"),
        ("threads", "their stacks", Some("threads"), "never end"),
        ("scattered", "unknown: the blocks are reachable, but no one variable", None, "Find the list"),
    ] {
        let report = python(case, |it| it.says(reason));
        let finding = &report.verdict("leak")["findings"][0];
        assert!(finding["holder"].is_null() && finding["lost"] == false, "{finding}");
        report.check(
            finding["owner"]["kind"].as_str() == owner && report.says(reason) && report.says(advice),
            case,
        );
    }
}

#[test]
fn the_package_and_its_version_are_named_for_blocks_that_no_object_reaches() {
    let dir = TestDir::new();
    let has_owner = |it: &Report| it["findings"][0]["owner"].is_object();
    let (report, _) = trace_until(&dir, &mut dir.python("torch", SCRIPT, "numpy_lost"), "", has_owner);
    let owner = &report["findings"][0]["owner"];
    let version = dir
        .finish(dir.command(cached("torch/bin/python"), "-c").arg("print(__import__('numpy').__version__)"));
    report.check(
        owner["package"] == "numpy" && owner["version"] == version.stdout.trim(),
        "NumPy and its version",
    );
}

#[test]
fn the_interpreters_stale_pointers_hold_nothing() {
    for version in ["3.9", "3.11", "3.12", "3.13"] {
        let dir = TestDir::new();
        let mut command = dir.python(&format!("python-{version}"), SCRIPT, "recycled");
        let (report, _) = trace_until(&dir, &mut command, "", has_searched);
        assert!(
            has_searched(report.verdict("leak")) && holders(&report).is_empty(),
            "{version}: {}",
            report.text
        );
    }
}

#[test]
fn containers_that_keep_changing_give_the_right_holder_or_none() {
    let report = python("moving", has_searched);
    assert!(
        holders(&report)
            .iter()
            .all(|holder| holder["path"].as_str().unwrap().starts_with("__main__.shelves")),
        "{}",
        report.text
    );
    assert!(has_searched(&report));
}

#[test]
fn a_job_that_dies_during_the_search_gets_no_false_holder() {
    let dir = TestDir::new();
    // The many objects of `crowd` make each search last several epochs, and a failed search is repeated.
    let mut job = dir.start_ready(&mut dir.python("python-3.11", SCRIPT, "scattered crowd"));
    let (daemon, address) = dir.daemon("-v");
    let mut tracer = dir.attach(&job, &format!("{EPOCH_LINE} --connect {address}"));
    job.resume();
    tracer.await_text("epoch 6 ");
    let searches = |word| daemon.stderr().matches(word).count();
    wait_until("a search", || (searches("searching for") > searches("searched in")).then_some(()));
    job.signal(Signal::KILL);
    tracer.finish().succeeded();
    wait_until("the worker's end", || daemon.workers().is_empty().then_some(()));
    let report = dir.report();
    assert!(
        holders(report.verdict("leak")).is_empty() && report["findings"][0]["lost"] == false,
        "{}",
        report.text
    );
    assert!(daemon.is_running() && !daemon.stderr().contains("panicked"));
}

#[test]
fn run_records_the_holder_before_the_job_is_killed_and_streams_it() {
    let dir = TestDir::new();
    let mut run = dir.start_ready(
        &mut dir
            .under_run(&format!("{EPOCH_LINE} --format jsonl"), &dir.python("python-3.11", SCRIPT, "global")),
    );
    run.resume();
    run.await_text(r#""type":"holder""#);
    let start: Value =
        serde_json::from_str(run.stderr().lines().find(|line| line.contains(r#""type":"start""#)).unwrap())
            .unwrap();
    dir.finish(dir.command("sh", "-c").arg(format!("kill -KILL {}", start["pid"]))).succeeded();
    assert_eq!(run.finish().code, 137);
    assert_eq!(dir.report()["findings"][0]["holder"]["path"], "__main__.history");
}

#[test]
fn the_no_holder_flag_turns_the_search_off() {
    let dir = TestDir::new();
    let mut job = dir.start_ready(&mut dir.python("python-3.11", SCRIPT, "global"));
    let report = dir.trace(&mut job, &format!("{EPOCH_LINE} --epochs 6 --no-holder"));
    let finding = &report.verdict("leak")["findings"][0];
    assert!(finding["holder"].is_null() && finding["holder_reason"].is_null() && !report.says("held by"));
}

#[test]
fn a_budget_leaves_enough_blocks_to_search_for() {
    let dir = TestDir::new();
    let (report, _) = trace_until(
        &dir,
        &mut dir.python("python-3.11", SCRIPT, "global busy"),
        "--burst 0s --budget 20%",
        |it| !holders(it).is_empty(),
    );
    let finding = &report["findings"][0];
    assert_eq!(
        (&finding["estimated"], &finding["holder"]["path"]),
        (&true.into(), &"__main__.history".into())
    );
}

/// Traces `holders.cpp` once with each behaviour, and returns the first finding of each trace.
fn native<const N: usize>(flags: &str, cases: [&str; N]) -> [Value; N] {
    let dir = TestDir::new();
    let program = dir.build("holders.cpp", flags);
    cases.map(|case| {
        let mut job = dir.start_ready(&mut dir.command(&program, case));
        dir.trace(&mut job, &format!("{EPOCH_LINE} --epochs 5")).verdict("leak")["findings"][0].clone()
    })
}

#[test]
fn the_global_or_the_thread_is_named_in_cpp() {
    let found = native("", ["map", "array", "list", "middle", "main", "thread", "intrusive"]);
    let paths = found
        .each_ref()
        .map(|finding| finding["holder"]["path"].as_str().unwrap_or_else(|| panic!("{finding}")));
    assert_eq!(paths[..5], ["cache::images", "table", "head", "middles", "<main thread>"]);
    assert_eq!(paths[6], "links");
    assert!(paths[5].starts_with("<thread ") && found[5]["holder"]["root"] == "thread");
    assert_eq!([&found[0]["holder"]["root"], &found[0]["holder"]["module"]], ["native_global", "holders"]);
}

#[test]
fn lost_blocks_are_told_from_kept_ones_without_symbols() {
    let [kept, lost, lost_list] = native("-s", ["array", "lost", "lost_list"]);
    assert!(
        kept["lost"] == false && kept["holder"]["path"].as_str().unwrap().starts_with("holders+0x"),
        "{kept}"
    );
    for finding in [lost, lost_list] {
        assert!(finding["lost"] == true && finding["holder"].is_null(), "{finding}");
    }
}
