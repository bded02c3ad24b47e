//! Moves to the start of a line on stderr, where a job may have left a progress bar without a newline.

use std::fs::File;
use std::io::{IsTerminal, stderr};
use std::os::unix::fs::FileExt;
use std::sync::Mutex;
use std::sync::PoisonError;

/// Who else writes to stderr.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Sharing {
    Nobody,
    RunningJob,
    /// A job that has ended, so that only the next line needs care.
    EndedJob,
}

static SHARING: Mutex<Sharing> = Mutex::new(Sharing::Nobody);

pub(crate) fn set(sharing: Sharing) {
    *SHARING.lock().unwrap_or_else(PoisonError::into_inner) = sharing;
}

/// Returns what to write before the next line. Nobody can tell where a pipe stands, so there it is always a newline,
/// unless the reader expects JSON and `allows_blank_line` is false.
pub(crate) fn lead(allows_blank_line: bool) -> String {
    let mut sharing = SHARING.lock().unwrap_or_else(PoisonError::into_inner);
    match *sharing {
        Sharing::Nobody => return String::new(),
        Sharing::RunningJob => {}
        Sharing::EndedJob => *sharing = Sharing::Nobody,
    }
    // A full row of spaces wraps to the next line only if it does not begin in the first column.
    let columns = rustix::termios::tcgetwinsize(stderr()).map_or(0, |size| size.ws_col.into());
    if stderr().is_terminal() && columns > 0 {
        return " ".repeat(columns) + "\r";
    }
    if is_within_line().unwrap_or(allows_blank_line) { "\n".into() } else { String::new() }
}

/// Returns `None` unless stderr is a file that can be read.
fn is_within_line() -> Option<bool> {
    const PATH: &str = "/proc/self/fd/2";
    let (length, mut last) = (std::fs::metadata(PATH).ok().filter(|file| file.is_file())?.len(), [b'\n']);
    File::open(PATH).ok()?.read_at(&mut last, length.saturating_sub(1)).ok()?;
    Some(last != *b"\n")
}
