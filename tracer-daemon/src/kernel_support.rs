//! Checks what the running kernel and the daemon's privileges allow.
//!
//! No check goes by the kernel's version, since distributions bring both features and faults to older ones.

use std::sync::LazyLock;

use anyhow::{Context, Result, ensure};
use rustix::thread::{CapabilitySet, capabilities};
use tracer_host::process::{live_tid, status};
use tracer_model::Pid;

/// The system call that a return probe makes on x86-64, in kernels that have it.
const URETPROBE: u32 = 335;

/// Tells the user why a process for which [`hits_seccomp_bug`] holds gets no heap probes.
pub(crate) const SECCOMP_BUG: &str =
    "on this kernel a return probe can kill a process that seccomp confines. Boot Linux 6.12.14 or 6.14";

/// Reads the kernel's description of its own types and functions.
pub(crate) fn read_btf() -> Result<Vec<u8>> {
    std::fs::read("/sys/kernel/btf/vmlinux").context(
        "this kernel does not describe its types in /sys/kernel/btf/vmlinux. Boot one built with CONFIG_DEBUG_INFO_BTF, \
         as the major distributions' are; in a container, mount /sys",
    )
}

/// Whether a return probe makes a system call that seccomp filters see, and so may kill the process for.
pub(crate) fn has_seccomp_bug() -> bool {
    static HAS_BUG: LazyLock<bool> = LazyLock::new(|| {
        let has_call = |btf: Vec<u8>| memchr::memmem::find(&btf, b"sys_uretprobe\0").is_some();
        cfg!(target_arch = "x86_64") && read_btf().is_ok_and(has_call) && !passes_filters(URETPROBE)
    });
    *HAS_BUG
}

/// Makes the call in a child whose filter refuses it. If the call runs even so, it raises SIGILL, as it does
/// anywhere but in a probe.
fn passes_filters(call: u32) -> bool {
    extern "C" fn succeed(_: libc::c_int) {
        // SAFETY: the call is allowed in a signal handler.
        unsafe { libc::_exit(0) }
    }
    let rule = |code: u32, jf, k| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut rules = [
        rule(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        rule(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, 1, call),
        rule(libc::BPF_RET | libc::BPF_K, 0, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32),
        rule(libc::BPF_RET | libc::BPF_K, 0, libc::SECCOMP_RET_ALLOW),
    ];
    let (filter, mut status) = (libc::sock_fprog { len: rules.len() as u16, filter: rules.as_mut_ptr() }, 1);
    // SAFETY: the child makes only system calls, with pointers to its own copy of the stack.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::signal(libc::SIGILL, succeed as *const () as usize);
            let _ = nix::sys::signal::SigSet::empty().thread_set_mask();
            if rustix::thread::set_no_new_privs(true).is_ok()
                && libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER as libc::c_ulong, &filter) == 0
            {
                libc::syscall(call.into());
            }
            libc::_exit(1)
        }
        child > 0 && libc::waitpid(child, &mut status, 0) == child && status == 0
    }
}

pub(crate) fn hits_seccomp_bug(pid: Pid) -> bool {
    status(live_tid(pid)).is_some_and(|status| status.seccomp.is_some_and(|mode| mode != 0))
        && has_seccomp_bug()
}

pub(crate) fn check_privileges() -> Result<()> {
    let held = capabilities(None)?.effective;
    for (name, capability) in
        [("CAP_SYS_ADMIN", CapabilitySet::SYS_ADMIN), ("CAP_SYS_PTRACE", CapabilitySet::SYS_PTRACE)]
    {
        ensure!(
            held.contains(capability),
            "placing probes needs root, and the daemon lacks {name}. Run it with sudo; start a container with --privileged"
        );
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_call_that_filters_can_refuse_is_recognised() {
        assert!(!super::passes_filters(libc::SYS_getppid as u32));
    }
}
