//! leakline's analysis. Nothing here does I/O or reads a clock, so a replay gives what the live
//! trace gave.
//!
//! The daemon uses [`stacks`], [`ledger`], [`estimates`], [`matcher`], [`progress`] and [`curve`] to
//! turn events into [`model::Update`]s, and [`budget`], [`aim`] and [`steering`] to keep that cheap.
//! Clients fold those into a [`timeline::Timeline`], from which
//! [`report::Report`] is made, which the [`gate`] passes or fails and [`diff`] compares with another.
//! A [`picture`] adds what charts need.

#![forbid(unsafe_code)]

pub mod aim;
mod attribution;
pub mod blame;
mod boundaries;
pub mod budget;
pub mod curve;
pub mod diff;
pub mod estimates;
pub mod gate;
pub mod growth;
pub mod ledger;
#[cfg(test)]
mod made_up;
pub mod matcher;
pub mod model;
mod numbering;
pub mod outline;
mod pairing;
pub mod picture;
pub mod progress;
pub mod quests;
pub mod report;
mod sites;
pub mod stacks;
pub mod steering;
pub mod suspect;
pub mod timeline;
pub mod trend;
pub mod units;
mod verdict;
