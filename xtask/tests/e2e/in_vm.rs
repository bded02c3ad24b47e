//! Tests what needs a change to the whole machine. Only `cargo xtask vm-test` runs these, in a guest that has swap.

use std::fs;

use tracer_host::process::RssCounters;

use crate::support::*;

#[test]
fn reading_a_job_leaves_its_swapped_pages_in_swap() {
    let dir = TestDir::new();
    let job = dir.start_ready(&mut dir.command(dir.build("swapped.c", ""), ""));
    let swapped = || RssCounters::of(job.pid()).unwrap().swapped as i64;
    let before = swapped();
    assert!(
        before > 30 * MIB,
        "{before} bytes are in swap, and the machine has\n{:?}",
        fs::read_to_string("/proc/swaps")
    );
    dir.attach(&job, "--burst 0s --epoch-every 200ms --epochs 5").finish().succeeded();
    dir.finish(&mut dir.leakline(&format!("snapshot {}", job.pid()))).succeeded();
    assert!(before - swapped() < MIB / 16, "{} of {before} bytes are left in swap", swapped());
}
