//! Follows a log file as `tail -F` does.

use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;

use crate::error::RequestError;
use crate::ipc::client;
use crate::ipc::requests::{Log, Request};

const MAX_READ: usize = 256 << 10;

pub(crate) struct LogFile {
    pub(super) path: PathBuf,
    source: Log,
    file: Option<File>,
    position: u64,
}

fn open(source: Log) -> io::Result<File> {
    client::open(Request::OpenLog(source), &[])
}

fn identity(file: &File) -> Option<(u64, u64)> {
    file.metadata().ok().map(|file| (file.dev(), file.ino()))
}

impl LogFile {
    /// Opens the log that the client named, and skips to its end. The file need not exist yet.
    pub(crate) fn named(path: PathBuf) -> Result<Self, RequestError> {
        let name = path.display();
        if !path.is_absolute() {
            return Err(RequestError::Invalid(format!("the log's path must be absolute, and {name} is not")));
        }
        let file = match open(Log::Named) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                let message = format!("cannot read the log {name}: {error}. Give a file that you can read");
                return Err(RequestError::Invalid(message));
            }
            file => file.ok(),
        };
        Ok(Self::at_end(path, Log::Named, file))
    }

    /// Opens the file to which the job's stdout or stderr goes, if it is a file.
    pub(crate) fn output(descriptor: u32) -> Option<Self> {
        let source = Log::Output(descriptor);
        Some(Self::at_end(PathBuf::new(), source, Some(open(source).ok()?)))
    }

    fn at_end(path: PathBuf, source: Log, file: Option<File>) -> Self {
        let position = file.as_ref().and_then(|file| file.metadata().ok()).map_or(0, |file| file.len());
        Self { path, source, file, position }
    }

    /// The device and the inode of the open file.
    pub(crate) fn identity(&self) -> Option<(u64, u64)> {
        self.file.as_ref().and_then(identity)
    }

    pub(super) fn exists(&self) -> bool {
        self.file.is_some()
    }

    /// Returns the text added since the last call. If there is none, checks whether the file was replaced.
    pub(crate) fn read(&mut self) -> Vec<u8> {
        let known = self.file.as_ref().and_then(|file| file.metadata().ok());
        if let (Some(file), Some(known)) = (&self.file, &known)
            && known.len() != self.position
        {
            let start = if known.len() < self.position { 0 } else { self.position };
            let mut text = vec![0; ((known.len() - start) as usize).min(MAX_READ)];
            let count = file.read_at(&mut text, start).unwrap_or(0);
            text.truncate(count);
            self.position = start + count as u64;
            return text;
        }
        if let Ok(current) = open(self.source)
            && identity(&current) != self.identity()
        {
            (self.file, self.position) = (Some(current), 0);
        }
        Vec::new()
    }
}
