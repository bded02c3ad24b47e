//! Tests programs modelled on public bug reports. Their epochs and sites must be found without any flag.

use crate::support::*;

fn trace(script: &str, words: &str) -> Report {
    let dir = TestDir::with_default_burst();
    let environment = if script.starts_with("keras") { "tensorflow" } else { "torch" };
    let mut job = dir.start(&mut dir.python(environment, script, words));
    job.await_text("ready\n");
    dir.trace(&mut job, "--epochs 8")
}

/// Declares a test that traces `NAME.py`, checks its verdict and site, and passes the report to `$check`.
macro_rules! case {
    ($name:ident, $verdict:literal, $check:expr) => {
        #[test]
        fn $name() {
            let (script, check): (_, fn(&Report) -> &Report) = (concat!(stringify!($name), ".py"), $check);
            check(trace(script, "").verdict($verdict).site(0, script, "site").explained());
        }
    };
}

case!(eval_pileup, "peak", |report| report);
case!(forward_hooks, "leak", |report| report.rate(0, 6 * MIB, 5));
case!(hf_trainer_metrics, "leak", |report| {
    let rate = report["findings"][0]["bytes_per_1000_steps"].as_i64().unwrap();
    report.clock("steps").check((rate - 250 * MIB).abs() < 25 * MIB, "256 KiB per step")
});
case!(keras_fit_augmented, "leak", |report| report.clock("output").rate(0, 8 * MIB, 5));
case!(lightning_outputs, "leak", |report| report.clock("loader").rate(0, 8 * MIB, 5));
case!(matplotlib_figures, "leak", |report| report.rate(0, 1600 * 1200 * 4, 25));
case!(replay_buffer, "bounded", |report| report.rate(0, 8 * MIB, 10));
case!(respawned_workers_cow, "copy_on_write", |report| report);
case!(retained_batches, "leak", |report| report.rate(0, 8 * MIB, 5).cause("shared", 8 * MIB));
case!(thread_per_epoch, "leak", |report| report.rate(0, 6 * MIB, 20));
case!(view_pins_storage, "leak", |report| report.rate(0, 6 * MIB, 5));

#[test]
fn lightnings_tqdm_bar_gives_the_epochs_of_its_leak() {
    let script = "lightning_outputs.py";
    trace(script, "tqdm").clock("output").verdict("leak").site(0, script, "site").rate(0, 8 * MIB, 5);
}
