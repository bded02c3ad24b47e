//! `large_recording FILE` writes one of 10,000 epochs and 100,000 stacks, for `cargo xtask bench-report`.

#[path = "../tests/made_up/mod.rs"]
mod made_up;

use anyhow::Context;

fn main() -> anyhow::Result<()> {
    Ok(made_up::Job::LARGE.write(std::env::args_os().nth(1).context("give the file to write")?.as_ref())?)
}
