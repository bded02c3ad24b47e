//! Keeps a trace's updates on disk, where each watcher reads them at its own pace.
//!
//! So a slow client costs no memory and never holds up the trace, and a late one misses nothing.

use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex};

use leakline_proto::recording::{self, ReadError, RecordReader};
use leakline_proto::v1::update::Kind;
use leakline_proto::{convert, v1};
use prost::Message;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tracer_analysis::timeline::Timeline;
use tracer_model::Update;

use crate::ipc::client;
use crate::ipc::requests::Request;
use crate::system::{fd_path, lock};

/// Limits the deltas that the daemon keeps for its own analysis: about 10 MiB, or hours of one-second epochs.
const MAX_DELTAS: usize = 200_000;
/// The updates that end a trace may take a spool this far beyond its limit.
const OVERRUN_BYTES: u64 = 64 << 20;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct SpoolStatus {
    /// The bytes of the file that hold complete records.
    pub(crate) length: u64,
    pub(crate) epochs: u64,
    pub(crate) ended: bool,
    /// Whether the trace must end, so as not to fill a disk that the job needs. Its last updates still fit.
    pub(crate) is_full: bool,
    /// Why the spool could not be written.
    failure: Option<String>,
}

/// The writing end of a spool, which is the daemon's. So a worker that crashes never leaves half a record.
pub(crate) struct Writer {
    file: Arc<File>,
    /// Whether the file is a recording that outlives the daemon.
    durable: bool,
    max_bytes: u64,
    progress: watch::Sender<SpoolStatus>,
    appending: Mutex<()>,
}

/// A handle from which any number of [`Follower`]s can be made.
#[derive(Clone)]
pub(crate) struct Spool {
    file: Arc<File>,
    pub(crate) progress: watch::Receiver<SpoolStatus>,
}

/// The way in which a pipeline adds to its spool.
pub(crate) struct Appender {
    pub(crate) spool: Spool,
    pub(crate) append: Box<dyn Fn(Update) -> io::Result<()> + Send>,
}

impl Appender {
    /// Has the broker write each update.
    pub(crate) fn through_broker() -> io::Result<Self> {
        let (file, (sender, progress)) =
            (client::open(Request::OpenSpool, &[])?, watch::channel(SpoolStatus::default()));
        let append = move |update| {
            sender.send_replace(client::ask(Request::Append(convert::encode(update).encode_to_vec()))?);
            Ok(())
        };
        Ok(Self { spool: Spool { file: Arc::new(file), progress }, append: Box::new(append) })
    }

    #[cfg(test)]
    pub(crate) fn temporary() -> Self {
        let writer = Writer::create(tempfile::tempfile().unwrap(), false, u64::MAX).unwrap();
        Self {
            spool: writer.spool(),
            append: Box::new(move |update| writer.append(&convert::encode(update)).map(drop)),
        }
    }
}

/// Opens a recording that an earlier daemon made, and returns its snapshot and its spool.
pub(crate) fn reopen(file: File) -> Option<(v1::Snapshot, Spool)> {
    let mut reader = RecordReader::new(BufReader::new(&file)).ok()?;
    let Some(Kind::Snapshot(snapshot)) = reader.read().ok()??.kind else { return None };
    let mut progress = SpoolStatus { length: reader.position(), ended: true, ..SpoolStatus::default() };
    while let Ok(Some(update)) = reader.read() {
        progress.length = reader.position();
        if let Some(Kind::Epoch(epoch)) = update.kind {
            progress.epochs = progress.epochs.max(epoch.index);
        }
    }
    Some((snapshot, Spool { file: Arc::new(file), progress: watch::channel(progress).1 }))
}

impl Writer {
    pub(crate) fn create(mut file: File, durable: bool, max_bytes: u64) -> io::Result<Self> {
        file.write_all(&recording::header())?;
        let status = SpoolStatus { length: recording::header().len() as u64, ..SpoolStatus::default() };
        Ok(Self {
            file: Arc::new(file),
            durable,
            max_bytes,
            progress: watch::Sender::new(status),
            appending: Mutex::new(()),
        })
    }

    pub(crate) fn spool(&self) -> Spool {
        Spool { file: self.file.clone(), progress: self.progress.subscribe() }
    }

    pub(crate) fn open_to_read(&self) -> io::Result<File> {
        File::open(fd_path(&self.file))
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.progress.borrow().length == recording::header().len() as u64
    }

    pub(crate) fn append(&self, update: &v1::Update) -> io::Result<SpoolStatus> {
        let _turn = lock(&self.appending);
        let before = self.progress.borrow().clone();
        if before.ended || before.failure.is_some() {
            return Err(io::Error::other("the spool has ended"));
        }
        let (record, syncs) =
            (recording::record(update), self.durable && !matches!(update.kind, Some(Kind::Names(_))));
        let written = match before.length > self.max_bytes.saturating_add(OVERRUN_BYTES) {
            true => Err(io::ErrorKind::FileTooLarge.into()),
            false => (&*self.file)
                .write_all(&record)
                .and_then(|()| if syncs { self.file.sync_data() } else { Ok(()) }),
        };
        self.progress.send_modify(|progress| match &written {
            Ok(()) => {
                progress.length += record.len() as u64;
                if let Some(Kind::Epoch(epoch)) = &update.kind {
                    progress.epochs = progress.epochs.max(epoch.index);
                }
                progress.is_full = progress.length >= self.max_bytes;
                // A client that has read the last update must never be told that the trace is still running.
                progress.ended |= matches!(update.kind, Some(Kind::End(_)));
            }
            Err(error) => progress.failure = Some(error.to_string()),
        });
        written.map(|()| self.progress.borrow().clone())
    }

    /// Marks the trace as ended, even if its last update is missing.
    pub(crate) fn close(&self) {
        self.progress.send_modify(|progress| progress.ended = true);
    }
}

struct Cursor {
    file: Arc<File>,
    position: u64,
}

impl Read for Cursor {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.file.read_at(buffer, self.position)?;
        self.position += count as u64;
        Ok(count)
    }
}

/// One watcher's place in a spool.
pub(crate) struct Follower {
    reader: RecordReader<Cursor>,
    progress: watch::Receiver<SpoolStatus>,
}

impl Spool {
    pub(crate) fn follow(&self) -> Result<Follower, ReadError> {
        let reader = RecordReader::new(Cursor { file: self.file.clone(), position: 0 })?;
        Ok(Follower { reader, progress: self.progress.clone() })
    }

    pub(crate) async fn ended(&self) {
        let _ = self.progress.clone().wait_for(|progress| progress.ended).await;
    }
}

impl Follower {
    /// Waits until there is another update, or never will be.
    pub(crate) async fn wait(&mut self) {
        let position = self.reader.position();
        let _ = self.progress.wait_for(|progress| progress.length > position || progress.ended).await;
    }

    /// The next update, if it has been written.
    pub(crate) fn try_next(&mut self) -> Result<Option<v1::Update>, String> {
        let (position, progress) = (self.reader.position(), self.progress.borrow().clone());
        match progress.failure {
            _ if progress.length > position => {
                self.reader.read().map_err(|error| format!("the daemon cannot read its spool: {error}"))
            }
            Some(error) => {
                Err(format!("the daemon cannot write its spool: {error}. Free some space on its disk"))
            }
            None => Ok(None),
        }
    }
}

/// Builds a timeline from a spool, for the daemon's own analysis.
pub(crate) struct TimelineReader {
    follower: Follower,
    pub(crate) timeline: Timeline,
}

impl TimelineReader {
    pub(crate) fn new(follower: Follower) -> Self {
        Self { follower, timeline: Timeline::sites_only() }
    }

    /// Applies the new updates, and returns whether they included an epoch or a tick to analyse.
    pub(crate) fn catch_up(&mut self) -> bool {
        let mut has_grown = false;
        while let Ok(Some(update)) = self.follower.try_next() {
            has_grown |= matches!(update.kind, Some(Kind::Tick(_) | Kind::Epoch(_)));
            convert::decode(update).iter().flatten().for_each(|update| self.timeline.apply(update));
            self.timeline.compact(MAX_DELTAS);
        }
        has_grown && self.timeline.has_started()
    }
}

#[cfg(test)]
mod tests {
    use tracer_model::{Ending, Snapshot};

    use super::*;

    #[test]
    fn a_trace_has_ended_as_soon_as_its_end_can_be_read() {
        let Appender { spool, append } = Appender::temporary();
        append(Update::Snapshot(Snapshot::default())).unwrap();
        assert!(!spool.progress.borrow().ended);
        append(Update::End(Ending::Stopped)).unwrap();
        assert!(spool.progress.borrow().ended);
    }
}
