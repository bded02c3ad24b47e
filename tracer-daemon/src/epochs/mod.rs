//! Divides a trace into epochs.
//!
//! Start at [`EpochClock`]. Its marks come from the job's output (`text`, which also reads a `log` or a
//! `buffer`), from `calls` of a function, or from `auto_clock` if the user chose no clock.

mod auto_clock;
pub(crate) mod buffer;
pub(crate) mod calls;
mod clock;
pub(crate) mod log;
mod text;
pub(crate) mod variable;

pub(crate) use clock::{ClockChoice, EpochClock, EpochEvent, Mark};
