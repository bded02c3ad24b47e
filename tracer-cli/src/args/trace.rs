//! The flags that every command which starts a trace takes.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::{ArgGroup, ValueEnum};
use rustix::process::Signal;

use super::values::{budget, duration, pattern, share, signal, time};

#[derive(clap::Args, Default)]
pub(crate) struct TraceArgs {
    /// Let tracing slow the job by this share of its running time, on top of the burst [default: 2%]
    #[arg(long, value_name = "PERCENT", value_parser = budget)]
    pub(crate) budget: Option<f64>,
    /// Let tracing add this much time once, so that the first answer comes quickly [default: 700ms]
    #[arg(long, value_name = "TIME", value_parser = time)]
    pub(crate) burst: Option<Duration>,
    /// Track every allocation all the time, however much that slows the job
    #[arg(long, conflicts_with_all = ["budget", "burst"])]
    pub(crate) exact: bool,
    /// Do not search the job's memory for the variable that keeps leaked memory alive
    #[arg(long)]
    pub(crate) no_holder: bool,
    #[command(flatten)]
    pub(crate) output: OutputArgs,
    #[command(flatten)]
    pub(crate) clock: ClockArgs,
    #[command(flatten)]
    pub(crate) alarm: OnLimitArgs,
}

#[derive(clap::Args, Default)]
pub(crate) struct OutputArgs {
    /// Write the recording to this file. %p is the PID and %h is the host [default: leakline-%p.leakline]
    #[arg(short, long, value_name = "FILE")]
    pub(crate) output: Option<PathBuf>,
    /// Overwrite the output file if it exists
    #[arg(short, long)]
    pub(crate) force: bool,
    /// Print the report in this format
    #[arg(long, value_enum, default_value_t)]
    pub(crate) format: Format,
    /// Do not print a line for each epoch
    #[arg(short, long)]
    pub(crate) quiet: bool,
}

#[derive(clap::Args, Default, PartialEq)]
#[command(next_help_heading = "Epochs (detected automatically if none of these flags is given)")]
pub(crate) struct ClockArgs {
    /// Start an epoch when a line of the job's stdout or stderr matches this regular expression, and the
    /// matched text (or its first group, if it has one) is new
    #[arg(long, value_name = "RE", value_parser = pattern, allow_hyphen_values = true)]
    pub(crate) epoch_regex: Option<String>,
    /// Look for epochs in the lines of this file instead of in the job's output
    #[arg(long, value_name = "FILE")]
    pub(crate) epoch_log: Option<PathBuf>,
    /// Start an epoch at each call of this native or Python function
    #[arg(long, value_name = "NAME", conflicts_with_all = ["epoch_regex", "epoch_log", "epoch_every"])]
    pub(crate) epoch_call: Option<String>,
    /// Start an epoch at this fixed interval, such as 30s
    #[arg(long, value_name = "TIME", value_parser = duration, conflicts_with_all = ["epoch_regex", "epoch_log"])]
    pub(crate) epoch_every: Option<Duration>,
}

#[derive(clap::Args, Clone, Default)]
#[command(next_help_heading = "Near the limit")]
#[command(group = ArgGroup::new("action").args(["signal", "exec"]).multiple(true).requires("on_limit"))]
pub(crate) struct OnLimitArgs {
    /// Use --signal or --exec when this share of the nearest memory limit is in use, such as 90%
    #[arg(long, value_name = "PERCENT", value_parser = share, requires = "action")]
    pub(crate) on_limit: Option<f64>,
    /// Send the job this signal, such as USR1. Except for TERM, INT, KILL, STOP and CONT, it is sent only to
    /// a process that has a handler for it
    #[arg(long, value_name = "NAME", value_parser = signal)]
    pub(crate) signal: Option<Signal>,
    /// Run this shell command locally, with LEAKLINE_PID, LEAKLINE_LIMIT_BYTES and LEAKLINE_FREE_BYTES set
    #[arg(long, value_name = "COMMAND")]
    pub(crate) exec: Option<OsString>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, ValueEnum)]
pub(crate) enum Format {
    /// Print one screen of text for people
    #[default]
    Text,
    /// Print one JSON object
    Json,
    /// Print a line of JSON for each epoch, with its deltas, and a last line for the report
    Jsonl,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(crate) enum ListFormat {
    /// Print text for people
    Text,
    /// Print JSON
    Json,
}
