//! The programs' entry points: each reads arguments and hands them to `emit`.

mod allocator;
mod devices;
pub(super) mod faults;
mod lifecycle;
mod mappings;
mod output;
mod page_cache;
mod syscalls;
