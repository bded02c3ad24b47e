//! Gathers the library's modules and its panic handler.

#[cfg_attr(target_arch = "aarch64", path = "arch/aarch64.rs")]
#[cfg_attr(target_arch = "x86_64", path = "arch/x86_64.rs")]
mod arch;
mod bitmap;
mod heap;
mod link_map;
mod next;
#[cfg(feature = "operators")]
mod operators;
mod publish;
mod python;
mod seccomp;
mod stack;
mod start;
mod state;
mod syscall_hooks;
mod system;
mod thread;
mod weak;

/// Nothing here can panic. If it did, there would be no allocator to return to.
#[panic_handler]
fn panic(_: &core::panic::PanicInfo<'_>) -> ! {
    arch::trap()
}
