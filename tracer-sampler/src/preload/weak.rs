//! Declares the symbols that a process may lack. The loader sets each to null if so.

use core::ffi::{c_char, c_int};

/// Stable Rust has no weak imports, so each is a word of data that refers to one.
macro_rules! weak {
    ($($name:ident = $symbol:literal: $type:ty;)*) => {$(
        core::arch::global_asm!(
            ".pushsection .data",
            concat!(".weak ", $symbol),
            concat!(".globl ", stringify!($name)),
            concat!(".hidden ", stringify!($name)),
            ".balign 8",
            concat!(stringify!($name), ": .quad ", $symbol),
            ".popsection",
        );
        unsafe extern "C" {
            pub(super) safe static $name: Option<$type>;
        }
    )*};
}

weak! {
    DLSYM = "dlsym": unsafe extern "C" fn(usize, *const c_char) -> usize;
    DLERROR = "dlerror": extern "C" fn() -> usize;
    LOADER_STATE = "_r_debug": &'static [usize; 2];
    PY_GET_VERSION = "Py_GetVersion": extern "C" fn() -> *const c_char;
    THREAD_CLOCK = "pthread_getcpuclockid": unsafe extern "C" fn(usize, &mut c_int) -> c_int;
}
