//! Declares the commands. Scripts rely on these spellings: add to them, never change them.

mod gate;
mod recordings;
mod trace;
mod values;

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::{ArgAction, Parser, Subcommand};
use leakline_proto::address::Address;

pub(crate) use gate::{CheckArgs, GateArgs};
pub(crate) use recordings::{DiffArgs, ReportArgs, ReportFormat};
pub(crate) use trace::{ClockArgs, Format, ListFormat, OnLimitArgs, OutputArgs, TraceArgs};
use values::{duration, time};

/// Attach to a live training job and name the line that leaks memory.
#[derive(Parser)]
#[command(version, after_help = "Start with `leakline demo`, then `leakline attach PID`.")]
pub(crate) struct Args {
    #[command(subcommand)]
    pub(crate) command: Command,
    #[command(flatten)]
    pub(crate) daemon: DaemonArgs,
}

#[derive(clap::Args, Clone)]
#[command(next_help_heading = "Daemon")]
pub(crate) struct DaemonArgs {
    /// Use the daemon at HOST:PORT or unix:PATH instead of a local one. Repeat this for each node of a job
    #[arg(long, global = true, env = "LEAKLINE_CONNECT", hide_env_values = true, value_name = "ADDRESS")]
    pub(crate) connect: Vec<Address>,
    /// Use the daemon on each HOST or HOST:PORT that this file lists
    #[arg(long, global = true, value_name = "FILE")]
    pub(crate) hosts: Option<PathBuf>,
    /// Read your TCP credentials from this folder, made by `leakline certs` [default: ~/.config/leakline]
    #[arg(long, global = true, env = "LEAKLINE_CREDENTIALS", hide_env_values = true, value_name = "DIR")]
    pub(crate) credentials: Option<PathBuf>,
    /// Try to reconnect for this long after a TCP connection breaks
    #[arg(long, global = true, default_value = "10m", value_name = "TIME", value_parser = time)]
    pub(crate) reconnect: Duration,
    /// Show the log of a daemon that leakline starts. Use -v for progress and -vv for debugging
    #[arg(short, long, global = true, action = ArgAction::Count)]
    pub(crate) verbose: u8,
}

#[derive(Subcommand)]
pub(crate) enum Command {
    #[command(flatten)]
    Served(DaemonCommand),
    /// Report on a job's recordings as text, as a web page, or in a format for other tools
    Report(ReportArgs),
    /// Compare two recordings site by site, to see whether a fix has worked
    ///
    /// The exit status is 0 whatever the answer. To fail on new or worse sites, use `check --baseline`.
    Diff(DiffArgs),
    /// Create the certificates and tokens that a daemon's TCP port needs, or add users to them
    Certs(CertsArgs),
    /// Print a script that completes leakline's commands in a shell
    Completions {
        /// Print the script for this shell
        shell: clap_complete::Shell,
    },
    /// Writes the manual pages into a folder.
    #[command(hide = true)]
    Man { folder: PathBuf },
    /// Waits until `run` closes the socket at `gate`, and then executes the command.
    #[command(hide = true)]
    Launch {
        gate: Address,
        inherited: crate::launch::inherited::Inherited,
        #[arg(last = true, required = true)]
        command: Vec<OsString>,
    },
    /// Tells `run` which signals have reached the job. The command is there only for `pkill -f` to match.
    #[command(hide = true)]
    MonitorSignals {
        job: u32,
        #[arg(last = true)]
        command: Vec<OsString>,
    },
    /// Runs the job that `demo` traces.
    #[command(hide = true)]
    DemoTrainer,
}

// The commands that may need a daemon.
#[derive(Subcommand)]
pub(crate) enum DaemonCommand {
    /// Trace a running process and its descendants
    ///
    /// It prints a report after --epochs or --duration, on Ctrl-C, or when the job ends.
    Attach(Box<AttachArgs>),
    /// Start a command and trace it
    ///
    /// It reports on stderr and exits with the command's status. The command runs even if tracing fails.
    Run(Box<RunArgs>),
    /// Check a command or a recording for leaks, and pass or fail it for CI
    ///
    /// The exit status is 0 if the check passes, 1 if memory grows more than is allowed, 3 if there is too
    /// little evidence, and 4 if the command fails.
    Check(Box<CheckArgs>),
    /// Watch a job, a trace or a recording in a full-screen view
    ///
    /// If the job is being traced, `top` joins that trace. Otherwise it starts one, which ends when you quit.
    Top(Box<TopArgs>),
    /// Show what holds a job's memory right now
    ///
    /// It lists the job's processes with their kinds of memory, and the Python variables that keep the most.
    /// It needs no epochs and places no probes.
    Snapshot {
        /// Look at the job whose main process has this PID
        pid: u32,
        /// Print the snapshot in this format
        #[arg(long, value_enum, default_value = "text")]
        format: ListFormat,
    },
    /// Join a trace that runs without a client, and receive it from its start
    ///
    /// It prints a report when the trace ends. Ctrl-C also prints a report, and leaves the trace running.
    Follow(FollowArgs),
    /// Save what a trace has gathered so far as a recording
    Fetch(FetchArgs),
    /// End the current epoch and start the next, by hand or from a script
    Mark {
        /// Give this name to the epoch that starts
        #[arg(long, default_value = "", hide_default_value = true)]
        label: String,
        /// Mark the trace with this id or job PID [default: the calling job's trace, or your only trace]
        #[arg(long)]
        trace: Option<String>,
        /// Mark only the trace of the job that calls this command, and do nothing if that job is not traced
        #[arg(long, conflicts_with = "trace")]
        if_traced: bool,
    },
    /// End a trace and leave its job running
    Detach {
        /// End the trace with this id or job PID. Give one for each node
        #[arg(required = true, value_name = "TRACE")]
        traces: Vec<String>,
    },
    /// List the processes that look like training jobs, with their memory, growth and running traces
    Ps {
        /// Print the list in this format
        #[arg(long, value_enum, default_value = "text")]
        format: ListFormat,
    },
    /// List your traces, including finished ones that a daemon still keeps
    Traces {
        /// Print the list in this format
        #[arg(long, value_enum, default_value = "text")]
        format: ListFormat,
    },
    /// Check that this machine can trace, and say what it lacks
    Doctor {
        /// Also say what `attach` would be unable to see in the job with this PID
        #[arg(value_parser = clap::value_parser!(u32).range(1..))]
        pid: Option<u32>,
    },
    /// Trace a small built-in trainer that leaks
    Demo {
        #[command(flatten)]
        output: OutputArgs,
    },
}

#[derive(clap::Args, Default)]
pub(crate) struct AttachArgs {
    /// Trace the job whose main process has this PID. Give one for each node, in the order of the nodes
    #[arg(required_unless_present = "matching", value_name = "PID")]
    pub(crate) pids: Vec<u32>,
    /// Instead of a PID, trace the job on each node whose command contains this text (see `leakline ps`)
    #[arg(long = "match", value_name = "TEXT", conflicts_with = "pids", allow_hyphen_values = true)]
    pub(crate) matching: Option<String>,
    /// Print the trace's id and exit while the daemon keeps tracing. Come back with `follow` or `fetch`
    #[arg(long, conflicts_with_all = ["output", "on_limit"])]
    pub(crate) detach: bool,
    /// Stop after this many whole epochs
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    pub(crate) epochs: Option<u64>,
    /// Stop after this long, such as 10m
    #[arg(long, value_name = "TIME", value_parser = duration)]
    pub(crate) duration: Option<Duration>,
    #[command(flatten)]
    pub(crate) trace: TraceArgs,
}

#[derive(clap::Args)]
pub(crate) struct FollowArgs {
    /// Join the trace with this id or job PID. Give one for each node
    #[arg(required = true, value_name = "TRACE")]
    pub(crate) traces: Vec<String>,
    #[command(flatten)]
    pub(crate) output: OutputArgs,
}

#[derive(clap::Args)]
pub(crate) struct FetchArgs {
    /// Save the trace with this id or job PID. Give one for each node
    #[arg(required = true, value_name = "TRACE")]
    pub(crate) traces: Vec<String>,
    /// Write the recording to this file. %p is the PID and %h is the host [default: leakline-%p.leakline]
    #[arg(short, long, value_name = "FILE")]
    pub(crate) output: Option<PathBuf>,
    /// Overwrite the output file if it exists
    #[arg(short, long)]
    pub(crate) force: bool,
}

#[derive(clap::Args)]
pub(crate) struct CertsArgs {
    /// Write the files to this folder. Keep it private, because it holds the certificate authority's key
    #[arg(value_name = "DIR")]
    pub(crate) folder: PathBuf,
    /// Let in this user of the daemon's machine, by name or as UID:GID. You can repeat this [default: you]
    #[arg(long = "user", value_name = "USER")]
    pub(crate) users: Vec<String>,
    /// Add this name or address to the daemon's certificate, for other clients. You can repeat this flag
    #[arg(long = "host", value_name = "NAME")]
    pub(crate) names: Vec<String>,
    /// Replace the credentials of a user who already has some, which revokes the old ones
    #[arg(short, long)]
    pub(crate) force: bool,
    /// Renew the daemon's certificate and the credentials of every user, or of those given with --user
    #[arg(long, conflicts_with = "force")]
    pub(crate) renew: bool,
    /// Let what is made or renewed expire after this many days
    #[arg(long, value_name = "N", default_value_t = 365, value_parser = clap::value_parser!(u16).range(..=3650))]
    pub(crate) days: u16,
}

#[derive(clap::Args)]
pub(crate) struct RunArgs {
    /// Run this command with its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    pub(crate) command: Vec<OsString>,
    /// Do not preload the sampler into the command. Probe its heap from the kernel, as `attach` does
    #[arg(long)]
    pub(crate) no_sampler: bool,
    #[command(flatten)]
    pub(crate) trace: TraceArgs,
}

#[derive(clap::Args)]
pub(crate) struct TopArgs {
    /// Show the job with this PID, the trace with this id, or this recording [default: your only trace]
    pub(crate) target: Option<String>,
    #[command(flatten)]
    pub(crate) trace: TraceArgs,
}
