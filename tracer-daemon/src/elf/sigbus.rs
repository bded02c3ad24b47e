//! Keeps a worker alive when a mapped file is truncated, as `cp` does when it overwrites a file.
//!
//! Reading past the new end raises SIGBUS, which would end its trace. Such pages read as zeros instead.

use std::ffi::{c_int, c_void};
use std::sync::Once;

use crate::system::page_bytes;

extern "C" fn fill_with_zeros(signal: c_int, info: *mut libc::siginfo_t, _context: *mut c_void) {
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED;
    // SAFETY: the kernel gives a valid `info`. With `BUS_ADRERR`, the address is in a mapping past its file's
    // end, so no data is replaced. These are bare system calls, which a signal handler may make.
    unsafe {
        let page = ((*info).si_addr() as u64 & !(page_bytes() - 1)) as *mut c_void;
        if (*info).si_code != libc::BUS_ADRERR
            || libc::mmap(page, page_bytes() as usize, libc::PROT_READ, flags, -1, 0) != page
        {
            libc::signal(signal, libc::SIG_DFL);
            libc::raise(signal);
        }
    }
}

/// Installs the handler once. It covers all the process's mappings, including the symbolizer's.
pub(super) fn install_handler() {
    static INSTALLED: Once = Once::new();
    // SAFETY: zeros are a valid `sigaction`, and the handler has the signature that `SA_SIGINFO` asks for.
    INSTALLED.call_once(|| unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        (action.sa_sigaction, action.sa_flags) = (fill_with_zeros as *const () as usize, libc::SA_SIGINFO);
        libc::sigaction(libc::SIGBUS, &action, std::ptr::null_mut());
    });
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use crate::elf::Module;
    use crate::process::view::FsView;

    #[test]
    fn a_module_whose_file_is_emptied_reads_as_zeros() {
        let mut file = tempfile::tempfile().unwrap();
        std::io::copy(&mut std::fs::File::open("/bin/sh").unwrap(), &mut file).unwrap();
        let view = Arc::new(FsView::of(std::process::id()).unwrap());
        let module = Module::new(file.try_clone().unwrap(), "sh".into(), true, view).unwrap();
        file.set_len(0).unwrap();
        assert!(module.data().iter().all(|&byte| byte == 0));
        assert_eq!(module.file_offset(0), None);
    }
}
