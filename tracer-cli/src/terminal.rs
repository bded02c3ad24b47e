//! Writes to stdout and stderr, safely against closed pipes and control characters in a job's text.

use std::collections::VecDeque;
use std::fmt::Display;
use std::io::{self, Write};
use std::sync::{Mutex, MutexGuard, PoisonError};

use tracer_model::epoch_pattern::OWN_PREFIX;

use crate::line_start;

/// GitHub Actions, Azure Pipelines and TeamCity obey these anywhere in a line.
pub(crate) const CI_COMMANDS: [&str; 3] = ["##[", "##vso[", "##teamcity["];

/// Replaces control and text-direction characters, with which a job's text could drive the terminal. Also
/// breaks up what a CI system would take for a command in its log.
pub(crate) fn sanitize(text: &str) -> String {
    let replace = |c: char| match c {
        '\t' => ' ',
        '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}' => char::REPLACEMENT_CHARACTER,
        _ if c.is_control() => char::REPLACEMENT_CHARACTER,
        _ => c,
    };
    let mut text: String = text.chars().map(replace).collect();
    // GitHub Actions obeys `::NAME ...::` at the start of a line, even after spaces.
    if let Some(rest) = text.trim_start().strip_prefix("::").filter(|rest| rest.contains("::")) {
        text.insert(text.len() - rest.len() - 1, '\\');
    }
    CI_COMMANDS.iter().fold(text, |text, start| match text.contains(start) {
        true => text.replace(start, &start.replace('[', "\\[")),
        false => text,
    })
}

/// Sanitizes the first `most` characters of a text, and adds an ellipsis if there were more.
pub(crate) fn clipped(text: &str, most: usize) -> String {
    text.char_indices().nth(most).map_or_else(|| sanitize(text), |(end, _)| sanitize(&text[..end]) + "…")
}

const MAX_DEFERRED: usize = 100;

/// The latest messages held back while `top` has the terminal, and the number of earlier ones dropped.
type Deferred = Option<(VecDeque<String>, u64)>;

fn deferred() -> MutexGuard<'static, Deferred> {
    static DEFERRED: Mutex<Deferred> = Mutex::new(None);
    DEFERRED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Holds messages back until [`flush_logs`] is called.
pub(crate) fn defer_logs() {
    deferred().get_or_insert_default();
}

pub(crate) fn last_deferred() -> Option<String> {
    deferred().as_ref()?.0.back().cloned()
}

pub(crate) fn flush_logs() {
    let (messages, dropped) = deferred().take().unwrap_or_default();
    let note = (dropped > 0).then(|| format!("{dropped} earlier messages are not repeated"));
    note.into_iter().chain(messages).for_each(log);
}

/// Writes a message to stderr in a single write, so that a job's output cannot split it.
pub(crate) fn log(message: impl Display) {
    let message = Vec::from_iter(message.to_string().lines().map(sanitize)).join("\n");
    if let Some((messages, dropped)) = deferred().as_mut() {
        *dropped += messages.drain(..(messages.len() + 1).saturating_sub(MAX_DEFERRED)).count() as u64;
        return messages.push_back(message);
    }
    let _ = io::stderr().write_all(format!("{}{OWN_PREFIX}{message}\n", line_start::lead(true)).as_bytes());
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum OutStream {
    Stdout,
    /// Used when the job itself writes to our stdout, as under `run`.
    Stderr,
}

impl OutStream {
    pub(crate) fn emit(self, text: &str) -> anyhow::Result<()> {
        match self {
            Self::Stdout => emit(&mut std::io::stdout(), text),
            Self::Stderr if text.is_empty() => Ok(()),
            Self::Stderr => emit(&mut std::io::stderr(), line_start::lead(!text.starts_with('{')) + text),
        }
    }
}

/// Writes a result. It is no error if the reader has closed the pipe, as `head` does.
pub(crate) fn emit(out: &mut dyn Write, result: impl AsRef<[u8]>) -> anyhow::Result<()> {
    match out.write_all(result.as_ref()).and_then(|()| out.flush()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            anyhow::bail!("cannot write the report: {error}")
        }
        _ => Ok(()),
    }
}

/// The exit status for wrong usage, or for a failure of leakline itself.
pub(crate) const FAILED: u8 = 2;
