//! `leakline`, the unprivileged client: it asks a daemon for a trace, records it and reports on it.

#![deny(unsafe_code)]

mod args;
mod commands;
mod daemon;
mod files;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod launch;
mod line_start;
mod node;
mod screen;
mod session;
mod terminal;
mod views;

use std::process::ExitCode;

use clap::Parser;

use args::{Args, Command, DaemonArgs, DaemonCommand};
use commands::control;
use terminal::FAILED;

pub fn main() -> ExitCode {
    ExitCode::from(dispatch(Args::parse()).unwrap_or_else(|error| {
        terminal::log(format_args!("error: {error:#}"));
        FAILED
    }))
}

fn dispatch(Args { command, mut daemon }: Args) -> anyhow::Result<u8> {
    match command {
        Command::Report(report) => commands::report::report(&report),
        Command::Diff(diff) => commands::diff::diff(&diff),
        Command::Certs(certs) => commands::certs::certs(&certs),
        Command::Completions { shell } => commands::manual::completions(shell),
        Command::Man { folder } => commands::manual::pages(&folder),
        Command::Launch { gate, inherited, command } => Ok(commands::run::launch(&gate, inherited, &command)),
        Command::MonitorSignals { job, .. } => launch::monitor::run(job),
        Command::DemoTrainer => Ok(commands::demo_trainer::train()),
        Command::Served(command) => {
            daemon::add_hosts(&mut daemon)?;
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
            let status = runtime.block_on(serve(command, &daemon));
            // Do not wait for a host name lookup that is still running.
            runtime.shutdown_background();
            status
        }
    }
}

async fn serve(command: DaemonCommand, daemon: &DaemonArgs) -> anyhow::Result<u8> {
    match command {
        DaemonCommand::Attach(attach) => commands::attach::attach(daemon, &attach).await,
        DaemonCommand::Run(run) => commands::run::run(daemon, &run).await,
        DaemonCommand::Check(check) => commands::check::check(daemon, *check).await,
        DaemonCommand::Top(top) => commands::top::top(daemon, *top).await,
        DaemonCommand::Snapshot { pid, format } => commands::snapshot::snapshot(daemon, pid, format).await,
        DaemonCommand::Follow(follow) => commands::follow::follow(daemon, &follow).await,
        DaemonCommand::Fetch(fetch) => commands::follow::fetch(daemon, &fetch).await,
        DaemonCommand::Mark { label, if_traced: true, .. } => control::mark_for_parent(daemon, label).await,
        DaemonCommand::Mark { label, trace, .. } => control::mark(daemon, trace.as_deref(), label).await,
        DaemonCommand::Detach { traces } => control::detach(daemon, &traces).await,
        DaemonCommand::Ps { format } => commands::ps::ps(daemon, format).await,
        DaemonCommand::Traces { format } => commands::ps::traces(daemon, format).await,
        DaemonCommand::Doctor { pid } => commands::doctor::doctor(daemon, pid).await,
        DaemonCommand::Demo { output } => commands::demo::demo(daemon, output).await,
    }
}
