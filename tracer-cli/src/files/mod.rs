//! Reads and writes the user's files: recordings, settings and reports.

pub(crate) mod authority;
pub(crate) mod input;
pub(crate) mod output;
pub(crate) mod replay;
pub(crate) mod settings;
