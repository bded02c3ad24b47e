//! `leaklined`, the daemon: it places the probes and serves the traces over gRPC. Its workers read the jobs.

mod broker;
mod cpython;
mod elf;
mod epochs;
mod error;
mod holder;
mod ipc;
mod job;
mod kernel_support;
mod libraries;
mod limits;
mod measure;
mod process;
mod server;
mod sources;
mod spool;
mod stacks;
mod system;
mod trace;
mod worker;

use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

#[cfg(feature = "fuzzing")]
pub use cpython::fuzzing;

/// The daemon of leakline. The `leakline` command starts one by itself when none is running.
#[derive(Parser)]
#[command(version)]
struct Args {
    #[command(flatten)]
    options: server::Options,
    /// Log more: -v for progress, -vv for debugging
    #[arg(short, long, action = clap::ArgAction::Count)]
    verbose: u8,
    /// Print the manual page
    #[arg(long, hide = true)]
    man: bool,
    /// Be a worker of the daemon on standard input, and log at this level
    #[arg(long, hide = true)]
    worker: Option<Level>,
}

/// Parses the command line, and serves until told to stop.
pub fn main() -> ExitCode {
    let args = Args::parse();
    if args.man {
        let written = clap_mangen::Man::new(Args::command()).section("8").render(&mut std::io::stdout());
        return ExitCode::from(if written.is_ok() { 0 } else { 2 });
    }
    let levels = [Level::WARN, Level::INFO, Level::DEBUG];
    let level = args
        .worker
        .unwrap_or(levels[(usize::from(args.verbose) + usize::from(!args.options.private)).min(2)]);
    // Debug messages from dependencies would bury the daemon's own.
    let targets = Targets::new().with_default(Level::INFO).with_target("leaklined", level);
    tracing_subscriber::fmt()
        .with_max_level(level)
        .with_target(false)
        .with_writer(std::io::stderr)
        .log_internal_errors(false)
        .finish()
        .with(targets)
        .init();
    // Raise the limit on open files, since each mapped library of each job is held open.
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });

    // SAFETY: the default runs no code. If the signal were inherited as ignored, a child's status would be lost.
    unsafe { libc::signal(libc::SIGCHLD, libc::SIG_DFL) };

    limits::self_limits::raise_oom_score();
    limits::self_limits::set_mmap_threshold();

    match if args.worker.is_some() { worker::run() } else { server::serve(args.options) } {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("leaklined: {error:#}");
            ExitCode::from(2)
        }
    }
}
