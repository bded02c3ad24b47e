//! Holds what the daemon knows of one trace, and passes a client's orders on to its worker.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, Weak};

use leakline_proto::convert::encode;
use leakline_proto::v1;
use tracer_host::process::PidFd;
use tracer_model::{NoticeCode, Pid, Update};

use super::metric_samples::MetricsCache;
use crate::ipc::channel::Channel;
use crate::ipc::requests::User;
use crate::spool::{self, Spool};
use crate::worker::messages::Order;

pub(super) struct Trace {
    pub(super) id: String,
    pub(super) owner: u32,
    pub(super) pid: Pid,
    command: Vec<String>,
    pub(super) recording: Option<PathBuf>,
    pub(super) spool: Spool,
    pub(super) writer: Weak<spool::Writer>,
    /// The channel to the worker, while that runs.
    pub(super) orders: Arc<tokio::sync::Mutex<Option<Channel>>>,
    is_stopping: AtomicBool,
    /// Set when a quota ends the trace. Its recording then stays until its owner starts another trace.
    pub(super) is_spared: AtomicBool,
    pub(super) watchers: AtomicUsize,
    pub(super) stop_when_unwatched: bool,
    /// The one process of the job whose marks are accepted; `None` if the user chose a clock.
    pub(super) marking_pid: Option<AtomicU32>,
    /// Filled in at the first scrape.
    pub(super) metrics: Mutex<Option<MetricsCache>>,
}

impl Trace {
    pub(super) fn new(
        id: String,
        owner: u32,
        pid: Pid,
        command: Vec<String>,
        recording: Option<PathBuf>,
        spool: Spool,
    ) -> Self {
        Self {
            id,
            owner,
            pid,
            command,
            recording,
            spool,
            writer: Weak::new(),
            orders: Arc::default(),
            is_stopping: AtomicBool::new(false),
            is_spared: AtomicBool::new(false),
            watchers: AtomicUsize::new(0),
            stop_when_unwatched: false,
            marking_pid: None,
            metrics: Mutex::default(),
        }
    }

    /// Restores a trace that an earlier daemon recorded. The file's owner becomes the trace's owner.
    pub(super) fn from_recording(path: PathBuf) -> Option<Self> {
        let file = File::open(&path).ok()?;
        let (owner, (snapshot, spool)) = (file.metadata().ok()?.uid(), spool::reopen(file)?);
        Some(Self::new(snapshot.trace, owner, snapshot.pid, snapshot.command, Some(path), spool))
    }

    /// Whether a mark from `source` starts an epoch. The first process to mark is followed until it ends.
    pub(super) fn accepts_mark(&self, source: Pid) -> bool {
        self.marking_pid.as_ref().is_some_and(|marking_pid| {
            let known = marking_pid.load(Ordering::Relaxed);
            let accepts = known == source || PidFd::open(known).is_none_or(|process| process.has_ended());
            marking_pid.store(if accepts { source } else { known }, Ordering::Relaxed);
            accepts
        })
    }

    pub(super) fn is_visible_to(&self, user: &User) -> bool {
        user.is_root() || self.owner == user.uid
    }

    pub(super) fn is_running(&self) -> bool {
        !self.spool.progress.borrow().ended
    }

    pub(super) fn is_stopping(&self) -> bool {
        self.is_stopping.load(Ordering::Relaxed)
    }

    /// The size of the recording.
    pub(super) fn bytes(&self) -> u64 {
        self.spool.progress.borrow().length
    }

    pub(super) fn describe(&self) -> v1::Trace {
        v1::Trace {
            id: self.id.clone(),
            pid: self.pid,
            command: self.command.clone(),
            running: self.is_running(),
            epochs: self.spool.progress.borrow().epochs,
            recording: self.recording.as_ref().map(|path| path.display().to_string()).unwrap_or_default(),
        }
    }

    /// Returns the worker's answer, or false if it has ended. Orders take turns, so a worker that does not answer
    /// holds up one thread at most.
    pub(super) async fn order(&self, order: Order) -> bool {
        let channel = self.orders.clone().lock_owned().await;
        let call =
            move || channel.as_ref().is_some_and(|it| it.call(&order, &[]).is_ok_and(|(answer, _)| answer));
        tokio::task::spawn_blocking(call).await.unwrap_or(false)
    }

    /// Returns once the probes are gone and the last update is written.
    pub(super) async fn stop(&self) {
        self.is_stopping.store(true, Ordering::Relaxed);
        self.order(Order::Stop).await;
        self.spool.ended().await;
    }

    /// Stops the trace in the background, with a notice that gives the reason.
    pub(super) fn stop_because(self: Arc<Self>, reason: String) {
        if let Some(writer) = self.writer.upgrade().filter(|writer| !writer.is_empty())
            && !self.is_stopping.swap(true, Ordering::Relaxed)
        {
            let notice = NoticeCode::Overflow.with(format!("The trace ended early, because {reason}."));
            self.is_spared.store(true, Ordering::Relaxed);
            tokio::spawn(async move {
                let _ =
                    tokio::task::spawn_blocking(move || writer.append(&encode(Update::Notice(notice)))).await;
                self.stop().await
            });
        }
    }
}
