//! Turns a job's events into the updates of its trace. Nothing here does I/O or reads a clock.
//!
//! The daemon uses [`stacks`], [`ledger`], [`estimates`], [`matcher`], [`progress`] and [`curve`] to
//! make the updates, and [`budget`], [`aim`] and [`steering`] to keep that cheap.

#![forbid(unsafe_code)]

pub mod aim;
pub mod budget;
pub mod curve;
pub mod estimates;
pub mod ledger;
pub mod matcher;
mod numbering;
pub mod outline;
pub mod progress;
pub mod stacks;
pub mod steering;
