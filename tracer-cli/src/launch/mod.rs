//! Prepares the start of a job: the sampler to preload, the user to run it as, and its signals.

pub(crate) mod inherited;
pub(crate) mod monitor;
pub(crate) mod sampler;
pub(crate) mod signals;
pub(crate) mod sudo;
