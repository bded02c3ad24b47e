//! Finds the successors: the functions that the job would have called without this library.

use core::ffi::CStr;
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::Relaxed;

use super::thread::ThreadLocal;
use super::{link_map, weak};

const RTLD_DEFAULT: usize = 0;
const RTLD_NEXT: usize = usize::MAX;

/// Returns 0 if there is no such symbol, or if called from within `dlsym`. The loader allocates there, and
/// copes with a failure.
fn find_symbol(handle: usize, name: &CStr) -> usize {
    let Some((dlsym, dlerror)) = weak::DLSYM.zip(weak::DLERROR) else {
        return link_map::find(name, handle == RTLD_NEXT).unwrap_or(0);
    };
    let thread = ThreadLocal::current();
    if thread.is_in_dlsym.replace(true) {
        return 0;
    }
    // SAFETY: both handles are the loader's own, and the name is a string.
    let address = unsafe { dlsym(handle, name.as_ptr()) };
    if address == 0 {
        // This clears the error, which is not the job's.
        dlerror();
    }
    thread.is_in_dlsym.set(false);
    address
}

/// Returns the symbol that the job itself would find.
pub(super) fn global(name: &CStr) -> Option<usize> {
    Some(find_symbol(RTLD_DEFAULT, name)).filter(|&address| address != 0)
}

/// Finds all successors as soon as one is needed. A later lookup could come from within the loader's own
/// error handling, which must not be entered again.
pub(super) fn find_all() {
    if !ThreadLocal::current().is_in_dlsym.get() {
        let heap = [&MALLOC, &FREE, &CALLOC, &REALLOC, &POSIX_MEMALIGN, &ALIGNED_ALLOC, &MEMALIGN, &VALLOC];
        for next in heap.into_iter().chain([&MMAP, &MUNMAP, &MREMAP, &WRITE, &WRITEV, &PRCTL, &SYSCALL]) {
            next.look_up();
        }
    }
}

/// The name of a function, and its successor's address once that is known.
pub(super) struct NextFn(&'static CStr, AtomicUsize);

impl NextFn {
    pub(super) const fn new(name: &'static CStr) -> Self {
        Self(name, AtomicUsize::new(0))
    }

    /// Returns 0 if there is no successor.
    #[inline(always)]
    pub(super) fn address(&self) -> usize {
        match self.1.load(Relaxed) {
            0 => self.find(),
            known => known,
        }
    }

    /// Returns the successor if it has been found already.
    #[inline(always)]
    pub(super) fn known(&self) -> Option<usize> {
        Some(self.1.load(Relaxed)).filter(|&address| address != 0)
    }

    #[cold]
    fn find(&self) -> usize {
        find_all();
        self.look_up()
    }

    pub(super) fn look_up(&self) -> usize {
        if self.1.load(Relaxed) == 0 {
            self.1.fetch_max(find_symbol(RTLD_NEXT, self.0), Relaxed);
        }
        self.1.load(Relaxed)
    }
}

/// Calls the successor with arguments that are all words, or gives `$failure` if there is none.
macro_rules! forward {
    ($next:expr, $failure:expr; $($argument:ident),*) => {
        match $next.address() {
            0 => $failure,
            // SAFETY: the successor has this function's signature, and the job vouches for the arguments.
            address => unsafe {
                core::mem::transmute::<usize, extern "C" fn($($argument: usize),*) -> usize>(address)($($argument),*)
            },
        }
    };
}
pub(super) use forward;
pub(super) static MALLOC: NextFn = NextFn::new(c"malloc");
pub(super) static FREE: NextFn = NextFn::new(c"free");
pub(super) static CALLOC: NextFn = NextFn::new(c"calloc");
pub(super) static REALLOC: NextFn = NextFn::new(c"realloc");
pub(super) static POSIX_MEMALIGN: NextFn = NextFn::new(c"posix_memalign");
pub(super) static ALIGNED_ALLOC: NextFn = NextFn::new(c"aligned_alloc");
pub(super) static MEMALIGN: NextFn = NextFn::new(c"memalign");
pub(super) static VALLOC: NextFn = NextFn::new(c"valloc");
pub(super) static MMAP: NextFn = NextFn::new(c"mmap");
pub(super) static MUNMAP: NextFn = NextFn::new(c"munmap");
pub(super) static MREMAP: NextFn = NextFn::new(c"mremap");
pub(super) static WRITE: NextFn = NextFn::new(c"write");
pub(super) static WRITEV: NextFn = NextFn::new(c"writev");
pub(super) static PRCTL: NextFn = NextFn::new(c"prctl");
pub(super) static SYSCALL: NextFn = NextFn::new(c"syscall");
