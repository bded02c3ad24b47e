//! Chooses where in a function's first instructions it is probed, and tells what that costs.

#[cfg(any(test, target_arch = "aarch64"))]
mod aarch64;
#[cfg(target_arch = "x86_64")]
mod x86_64;

#[cfg(target_arch = "aarch64")]
pub(crate) use aarch64::{cheapest_point, is_stepped};
#[cfg(target_arch = "x86_64")]
pub(crate) use x86_64::{cheapest_point, is_stepped};
