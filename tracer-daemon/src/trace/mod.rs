//! Runs one trace, from the raw events of its sources to the updates in its spool.
//!
//! The `event_loop` waits for events and does the periodic work. It hands each event to the `pipeline`, which needs
//! no kernel, and whose parts are the other files in this folder.

mod allocations;
mod config;
mod device_totals;
mod devices;
mod epochs;
mod event_loop;
mod heap_windows;
mod holders;
mod job_clock;
mod pipeline;
mod publisher;
mod request;
mod sampling;
mod tensor_windows;
#[cfg(test)]
mod tests;
mod tracker;

pub(crate) use config::{Command, TraceSetup};
pub(crate) use event_loop::EventLoop;
pub(crate) use request::budget_limit;
