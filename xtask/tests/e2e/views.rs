//! The HTML report in Chromium, and the exports in the tools that read them.

use std::process::Command;

use serde_json::Value;

use crate::made_up::Job;
use crate::support::*;

/// Would run in a browser, a spreadsheet and a terminal, and split a folded stack.
pub const HOSTILE: Job = Job {
    epochs: 6,
    stacks: 60,
    prefix: "=1+1;\"'<!--</script><img src=x onerror=alert(1)>]]>\x1b]0;owned\x07\n",
};

fn export(lab: &Lab, recordings: &str, flags: &str) -> String {
    lab.finish(&mut lab.leakline(&format!("report {recordings} -f -o export {flags}"))).succeeded();
    String::from_utf8_lossy(&std::fs::read(lab.path("export")).unwrap()).into_owned()
}

fn json(lab: &Lab, recordings: &str, flags: &str) -> Value {
    serde_json::from_str(&export(lab, recordings, &format!("--format json {flags}"))).unwrap()
}

/// The page's text, once it has been zoomed and searched without a network.
fn browse(lab: &Lab, recording: &str, word: &str) -> String {
    lab.finish(&mut lab.leakline(&format!("report {recording} --format html -f -o page.html"))).succeeded();
    let mut browser = lab.client("unshare", "--net python");
    lab.finish(browser.arg(fixture("browser.py")).args(["page.html", word])).succeeded().stdout
}

#[test]
fn the_page_of_a_pytorch_job_renders_zooms_and_searches() {
    let lab = Lab::new();
    let text = browse(&lab, &lab.recording("v1-holder"), "validate");
    for part in [
        "zooming widened a frame",
        "LEAK train.py",
        "history (list",
        "live heap",
        "forecast: full in",
        "Growth by site",
        "RAM over time",
    ] {
        assert!(text.contains(part), "{part}\n{text}");
    }
}

#[test]
fn names_from_the_job_stay_text() {
    let lab = Lab::new();
    HOSTILE.write(&lab.path(RECORDING)).unwrap();
    let text = browse(&lab, RECORDING, "step_");
    assert!(text.contains("<img src=x onerror=alert(1)>") && text.contains("GPU 0"), "{text}");
    for format in ["text", "html", "flame", "folded", "csv"] {
        let output = export(&lab, RECORDING, &format!("--format {format}"));
        assert!(output.contains("step_") && !output.contains(['\x1b', '\x07']), "{format}");
    }
    let python = |format: &str, script: &str| {
        export(&lab, RECORDING, &format!("--stacks --format {format}"));
        lab.finish(lab.client("python", "-c").arg(script)).succeeded().stdout
    };
    let cells = "import csv; print({c[0] for r in csv.reader(open('export')) for c in r if 'onerror' in c})";
    assert_eq!(python("csv", cells), "{\"'\"}\n");
    assert_eq!(python("folded", "print({line.count(';') for line in open('export')})"), "{29}\n");
    let tags = "import xml.etree.ElementTree as t; print([e.tag.split('}')[1] for e in t.parse('export').iter()].count('script'))";
    assert_eq!(python("flame", tags), "1\n");
}

fn pprof(lab: &Lab, flags: &str) -> Command {
    lab.client("go", &format!("tool pprof -top -unit=B -nodefraction=0 {flags} export"))
}

#[test]
fn pprof_folded_and_csv_add_up_to_the_json() {
    let lab = Lab::new();
    HOSTILE.write(&lab.path(RECORDING)).unwrap();
    let [pages, torch] = ["v1", "v1-holder"].map(|name| lab.recording(name));
    for (recordings, range, measures) in [
        (torch.as_str(), "", &["host"][..]),
        (&pages, "", &["copies", "host"]),
        (RECORDING, "--epochs 2-4", &["device", "host"]),
        (&format!("{pages} {torch}"), "", &["copies", "host"]),
    ] {
        let growth = json(&lab, recordings, range)["growth"].take();
        assert_eq!(Vec::from_iter(growth.as_object().unwrap().keys()), measures);
        for measure in measures {
            let [gained, released] = ["gained", "released"].map(|sum| growth[measure][sum].as_i64().unwrap());
            export(&lab, recordings, &format!("--format pprof {range}"));
            let top = lab.finish(&mut pprof(&lab, &format!("-sample_index={measure}"))).succeeded();
            assert!(gained > MIB && top.stdout.contains(&format!("of {gained}B total")), "{gained}: {top:?}");

            let folded = export(&lab, recordings, &format!("--format folded --measure {measure} {range}"));
            let bytes = folded.lines().map(|line| line.rsplit(' ').next().unwrap().parse::<i64>().unwrap());
            assert_eq!(bytes.sum::<i64>(), gained);

            let csv = export(&lab, recordings, &format!("--format csv {range}"));
            let cell = |row: &str| {
                row.split(&format!(",\"{measure}\",")).nth(1)?.split(',').next()?.parse::<i64>().ok()
            };
            // Each row is rounded.
            assert!(
                (csv.lines().filter_map(cell).sum::<i64>() - (gained - released)).abs()
                    <= csv.lines().count() as i64
            );
        }
    }
    export(&lab, &torch, "--format pprof");
    let lines = lab.finish(&mut pprof(&lab, "-lines -cum")).succeeded().stdout;
    assert!(lines.contains("validate /srv/job/train.py:11"), "{lines}");
}

#[test]
fn the_page_of_a_large_recording_is_small_and_right() {
    let lab = Lab::new();
    Job::LARGE.write(&lab.path(RECORDING)).unwrap();
    let text = browse(&lab, RECORDING, "part_0");
    assert!(
        text.contains("leaks 1.0 MiB of RAM and 2.0 MiB of GPU memory per epoch")
            && text.contains("10,000 epochs")
    );
    assert!(lab.read("page.html").len() < 10 << 20);
}

#[test]
fn diff_tells_a_fix_from_none() {
    let lab = Lab::new();
    let program = lab.build("trainer.c", "");
    for (name, way) in [("old", "leak"), ("again", "leak"), ("new", "steady")] {
        lab.trace(&mut lab.ready(&mut lab.command(&program, way)), &format!("{EPOCH_LINE} --epochs 8"));
        std::fs::rename(lab.path(RECORDING), lab.path(name)).unwrap();
    }
    for (words, outcome) in [("old new", "fixed"), ("old again", "same"), ("new old", "worse")] {
        let diff = lab.finish(&mut lab.leakline(&format!("diff --format json {words}"))).succeeded().stdout;
        let diff: Value = serde_json::from_str(&diff).unwrap();
        let finding = &diff["sites"][0][if outcome == "worse" { "new" } else { "old" }];
        assert!(
            diff["outcome"] == outcome && finding["site"]["line"] == line_of("trainer.c", "row"),
            "{words}: {diff}"
        );
    }
}

#[test]
fn the_live_report_and_the_replay_are_the_same() {
    let lab = Lab::new();
    let mut job = lab.trainer("leak");
    let tracer = lab.attach(&job, &format!("{EPOCH_LINE} --epochs 5"));
    job.go();
    let live = tracer.finish().said(0, &["epoch 1 ", "epoch 5 ", "trainer.c:"]);
    assert_eq!(live.stdout, lab.report().verdict("leak").text);
}
