//! Defines the vocabulary of a trace: frames, deltas and the updates that carry them.

#![forbid(unsafe_code)]

pub mod budget;
pub mod cause_names;
mod clock;
mod deltas;
mod devices;
pub mod epoch_pattern;
mod footprint;
pub mod frame_rank;
mod frames;
mod holders;
mod notices;
mod process;
mod sizes;
#[cfg(feature = "test-traces")]
pub mod test_traces;
pub mod units;
mod updates;

pub use clock::{Clock, Step};
pub use deltas::{Amount, Delta, Hint, Memory, Pool, merge};
pub use devices::{DeviceOom, DeviceUse};
pub use footprint::{Buffers, Causes, Footprint, Headroom, Limit};
pub use frames::{Frame, FrameId, FrameRole, Gpu, Language, Stack, StackEnd, StackId};
pub use holders::{
    Edit, Holder, HolderQuery, HolderSearch, Inventory, Owner, OwnerKind, Pattern, ProcessUsage, Root, Scope,
    SearchResult, SizedVariable, Store, TypeCount, Variable,
};
pub use notices::{Notice, NoticeCode};
pub use process::{Member, Pid};
pub use sizes::{Census, ClassCount, SizeClass, SizeHistogram};
pub use updates::{Counters, Ending, Epoch, MAX_SPAN_PROCESSES, Overhead, Snapshot, Span, Timing, Update};
