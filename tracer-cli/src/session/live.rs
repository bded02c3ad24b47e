//! Runs one live trace from the client's side: starts it, records it, shows its progress and reports on it.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use leakline_proto::v1::start_trace_request::Clock;
use leakline_proto::{convert, v1};
use tokio::sync::mpsc;
use tracer_analysis::report::Report;
use tracer_analysis::suspect::SuspectTracker;
use tracer_analysis::timeline::Timeline;
use tracer_model::{Ending, Update};

use super::feed::{self, FeedEvent};
use super::oom_wait::OomWait;
use crate::args::{ClockArgs, DaemonArgs, Format, OutputArgs, TraceArgs};
use crate::daemon::{Daemon, rpc_error};
use crate::files::output::OutputFile;
use crate::node::Node;
use crate::terminal::OutStream;
use crate::views::live::LiveView;
use crate::views::{self, jsonl};

/// Builds the request to start a trace from the command line's flags.
pub(crate) fn request(pid: u32, args: &TraceArgs) -> Result<v1::StartTraceRequest> {
    let ClockArgs { epoch_regex, epoch_log, epoch_call, epoch_every } = &args.clock;
    let clock = match epoch_log {
        Some(path) => {
            let path = std::path::absolute(path)?.into_os_string().into_string().ok();
            let path = path.context("the path given to --epoch-log is not UTF-8. Give a link to it")?;
            Some(Clock::Log(v1::LogClock { path, regex: epoch_regex.clone().unwrap_or_default() }))
        }
        None => (epoch_regex.clone().map(Clock::OutputRegex))
            .or(epoch_call.clone().map(Clock::Call))
            .or(epoch_every.map(|interval| Clock::EverySeconds(interval.as_secs_f64()))),
    };
    Ok(v1::StartTraceRequest {
        pid,
        clock,
        exact: args.exact,
        no_holder: args.no_holder,
        burst_seconds: args.burst.map(|burst| burst.as_secs_f64()),
        budget: args.budget,
        stop_when_unwatched: true,
        ..Default::default()
    })
}

/// Returns whether none of the flags that change how a job is traced was given.
pub(crate) fn has_default_flags(args: &TraceArgs) -> Result<bool> {
    Ok(args.alarm.on_limit.is_none() && request(0, args)? == request(0, &TraceArgs::default())?)
}

pub(crate) struct StartedTrace {
    pub(crate) daemon: Daemon,
    pub(crate) trace: v1::Trace,
    /// The request that started the trace, or `None` if another client started it.
    pub(crate) request: Option<v1::StartTraceRequest>,
}

/// Starts a trace, and returns once its probes are in place.
pub(crate) async fn start(mut daemon: Daemon, mut request: v1::StartTraceRequest) -> Result<StartedTrace> {
    // A TCP connection can break while its client still wants the trace, so the trace must outlive it.
    request.stop_when_unwatched &= !daemon.address.is_tcp();
    match daemon.client.start_trace(request.clone()).await {
        Ok(reply) => Ok(StartedTrace { daemon, trace: reply.into_inner(), request: Some(request) }),
        Err(status) => {
            daemon.close().await;
            Err(rpc_error(status))
        }
    }
}

/// Where a session shows and records its trace, and how it reconnects.
#[derive(Clone, Copy)]
pub(crate) struct SessionOptions<'a> {
    pub(crate) output: &'a OutputArgs,
    pub(crate) results: OutStream,
    pub(crate) node: &'a Node,
    pub(crate) daemons: &'a DaemonArgs,
}

impl SessionOptions<'_> {
    pub(crate) fn reserve_recording(&self, pid: u32) -> Result<OutputFile> {
        OutputFile::for_recording(self.output.output.as_deref(), self.output.force, pid, self.node)
    }
}

pub(crate) struct Session {
    daemon: Daemon,
    id: String,
    /// Whether this client started the trace, and is therefore the one to end it.
    is_own: bool,
    node: Option<String>,
    events: mpsc::Receiver<FeedEvent>,
    /// The open recording. It is `None` if none is wanted, or after a write has failed.
    recording: Option<OutputFile>,
    path: Option<PathBuf>,
    pub(crate) timeline: Timeline,
    /// The number of whole epochs on the current clock.
    pub(crate) epochs: u64,
    suspects: SuspectTracker,
    oom_wait: OomWait,
    format: Format,
    results: OutStream,
    live: LiveView,
    is_reconnecting: bool,
    /// Why the session ended before its trace did.
    pub(crate) failure: Option<String>,
    is_stopping: bool,
    is_detached: bool,
}

impl Session {
    pub(crate) async fn open(
        started: StartedTrace,
        recording: Option<OutputFile>,
        options: SessionOptions<'_>,
    ) -> Result<Self> {
        let StartedTrace { daemon, trace: v1::Trace { id, pid, .. }, request } = started;
        let SessionOptions { output, results, node, daemons } = options;
        let (is_remote, node) = (daemon.address.is_tcp(), node.is_multi_node.then(|| node.name.clone()));
        let retry_for = is_remote.then_some(daemons.reconnect);
        let events = feed::open(daemon.client.clone(), id.clone(), retry_for).await?;
        let mut live = LiveView::new(request.as_ref(), output, results, node.as_deref());
        let path = recording.as_ref().map(|recording| recording.path.clone());
        live.begin(&id, pid, path.as_deref());
        Ok(Self {
            daemon,
            id,
            is_own: request.is_some(),
            node,
            events,
            path,
            recording,
            timeline: Timeline::default(),
            epochs: 0,
            suspects: SuspectTracker::default(),
            oom_wait: OomWait::new(pid, !is_remote && request.is_some()),
            format: output.format,
            results,
            live,
            is_reconnecting: false,
            failure: None,
            is_stopping: false,
            is_detached: false,
        })
    }

    pub(crate) fn is_over(&self) -> bool {
        self.timeline.ending().is_some() || self.failure.is_some() || self.is_detached
    }

    pub(crate) fn is_disconnected(&self) -> bool {
        self.is_reconnecting && !self.is_over()
    }

    /// Asks the daemon to end the trace. The ending then arrives as the last update.
    pub(crate) fn stop(&mut self) {
        if !std::mem::replace(&mut self.is_stopping, true) {
            self.oom_wait.cancel();
            self.send_stop();
        }
    }

    fn send_stop(&self) {
        let (mut client, id) = (self.daemon.client.clone(), self.id.clone());
        tokio::spawn(async move { client.stop_trace(v1::StopTraceRequest { id }).await });
    }

    /// Handles Ctrl-C: gives up reconnecting, or ends a trace that this client started, or else leaves it.
    pub(crate) fn interrupt(&mut self) {
        if self.is_disconnected() {
            self.fail("the connection broke".into());
        } else if self.is_own {
            self.stop();
        } else {
            self.is_detached = true;
        }
    }

    fn fail(&mut self, cause: String) {
        self.live.warn(format_args!("{cause}. The report covers what was gathered."));
        self.failure = Some(cause);
    }

    /// Waits for the next event and handles it. Cancelling the future loses nothing.
    pub(crate) async fn step(&mut self) {
        let event = self.events.recv().await;
        match event.unwrap_or_else(|| FeedEvent::Lost("the daemon ended the stream early".into())) {
            FeedEvent::Update(update) => {
                // A notice may be the daemon's own, about a worker that can report no kill any more.
                let is_notice = matches!(update.kind, Some(v1::update::Kind::Notice(_)));
                match self.apply(*update) {
                    Ok(()) if self.timeline.ending().is_none() && !is_notice => self.oom_wait.refresh_kills(),
                    Ok(()) => {}
                    Err(error) => self.fail(format!("{error:#}")),
                }
            }
            FeedEvent::Disconnected => {
                self.live.warn(
                    "the connection broke. The trace goes on there, and nothing is lost if it comes back.",
                );
                self.is_reconnecting = true;
            }
            FeedEvent::Reconnected => {
                self.live.warn("the connection is back");
                self.is_reconnecting = false;
                if self.is_stopping {
                    self.send_stop();
                }
            }
            FeedEvent::Lost(cause) => self.fail(cause),
        }
    }

    /// Handles updates until the trace ends. The future may be cancelled, and this called again.
    pub(crate) async fn follow(&mut self) {
        while !self.is_over() {
            self.step().await;
        }
        let is_lost = self.failure.is_some() || self.timeline.ending() == Some(Ending::Failed);
        if (is_lost || self.timeline.ending() == Some(Ending::Yielded)) && !self.timeline.has_kills() {
            self.daemon.close().await;
            if let Some(pid) = self.oom_wait.wait(is_lost).await {
                let _ = self.apply(convert::encode(Update::Killed(pid)));
            }
        }
    }

    fn apply(&mut self, update: v1::Update) -> Result<()> {
        if let Some(Err(error)) = self.recording.as_mut().map(|recording| recording.record(&update)) {
            let path = self.path().display();
            self.live.warn(format_args!("cannot write {path}: {error}. Tracing goes on without a recording; free some space, or use -o."));
            self.recording = None;
        }
        let Some(update) = convert::decode(update)? else { return Ok(()) };
        self.timeline.apply(&update);
        self.live.show(&update, &self.timeline);
        if let Update::Epoch(epoch) = &update {
            self.epochs = epoch.index;
        }
        let suspects = self.suspects.poll(&self.timeline);
        suspects.iter().for_each(|suspect| self.live.suspect(suspect));
        if self.format == Format::Jsonl {
            let node = self.node.as_deref();
            self.results.emit(&jsonl::lines(&update, &suspects, &self.timeline, self.path(), node))?;
        }
        Ok(())
    }

    /// Ends the progress output before a report, and says how to rejoin any trace that continues.
    pub(crate) fn end_progress(sessions: &[&Self]) {
        for Self { id, daemon, timeline, failure, live, .. } in sessions {
            let may_continue = !daemon.is_private() && (failure.is_none() || daemon.address.is_tcp());
            if timeline.ending().is_none() && may_continue {
                let command = format!("leakline follow {id} --connect {}", daemon.address);
                live.warn(format_args!("the trace is left to the daemon: {command}"));
            }
        }
        let recorded =
            sessions.iter().filter(|session| session.is_recorded() && session.timeline.has_started());
        let paths: Vec<_> = recorded.map(|session| session.path()).collect();
        sessions.first().iter().for_each(|first| first.live.end(&paths));
    }

    fn path(&self) -> &Path {
        self.path.as_deref().unwrap_or(Path::new(""))
    }

    pub(crate) fn is_recorded(&self) -> bool {
        self.recording.is_some()
    }

    /// Returns whether the trace, its stream and any recording that was wanted all went without failure.
    pub(crate) fn succeeded(&self) -> bool {
        self.is_recorded() == self.path.is_some()
            && self.failure.is_none()
            && self.timeline.ending() != Some(Ending::Failed)
    }

    /// Ends the daemon if it is private, and returns what the session has gathered.
    pub(crate) async fn close(mut self) -> Timeline {
        drop(self.events);
        self.daemon.close().await;
        self.timeline
    }

    /// Prints the report, closes the session and returns whether it [succeeded](Self::succeeded).
    pub(crate) async fn finish(self) -> Result<bool> {
        Self::end_progress(&[&self]);
        let shown = self.results.emit(&views::render(&Report::of(&self.timeline), self.format, false));
        let succeeded = self.succeeded();
        self.close().await;
        shown.map(|()| succeeded)
    }
}
