//! Carries messages and descriptors between the daemon and its workers.

pub(crate) mod channel;
pub(crate) mod client;
pub(crate) mod requests;
