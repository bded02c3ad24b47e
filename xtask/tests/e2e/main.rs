//! The real binaries on the real kernel. `cargo xtask e2e` installs the targets and runs these as root.

mod allocators;
mod api;
mod bad_input;
mod budget;
mod cases;
mod darknet;
mod death;
mod detection;
mod epochs;
mod family;
mod fleet;
mod frameworks;
mod gate;
mod gpu;
mod harm;
mod holders;
#[path = "../made_up/mod.rs"]
mod made_up;
mod manual;
mod nodes;
mod old_kernel;
mod pages;
mod probes;
mod python;
mod remote;
mod rights;
mod run;
mod sampler;
mod snapshot;
mod stacks;
mod support;
mod top;
mod views;
