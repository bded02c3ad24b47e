//! Reads the calling thread's own Python frames, which cannot change while it is in this library.

use core::ffi::{CStr, c_int};
use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicU16, AtomicU32, AtomicUsize};

use tracer_common::capture::{self, ReadMemory};
use tracer_common::config::{MAX_PYTHON_FRAMES, PythonLayout};
use tracer_common::event::PythonFrame;
use tracer_common::ring::{PYTHON_LAYOUTS, RingHeader};

use super::stack::mix;
use super::system::{self, PAGE};
use super::thread::ThreadLocal;
use super::{arch, next, state, weak};

const LAYOUT_WORDS: usize = size_of::<PythonLayout>() / 2;

/// Bounds the wait for a reader that has been stopped.
const MAX_YIELDS: usize = 100_000;

/// A private copy of the layout, so that nothing in shared memory decides where the job reads.
static LAYOUT: [AtomicU16; LAYOUT_WORDS] = [const { AtomicU16::new(0) }; LAYOUT_WORDS];
static IS_INITIALIZED: AtomicUsize = AtomicUsize::new(0);
static THREAD_STATE: AtomicUsize = AtomicUsize::new(0);

/// Recognises an interpreter that was loaded with the program.
pub(super) fn prepare(header: &RingHeader) -> Option<()> {
    // SAFETY: `Py_GetVersion` has this signature, needs no initialised interpreter, and gives a string.
    let version = unsafe { CStr::from_ptr(weak::PY_GET_VERSION?()) };
    let digits =
        version.to_bytes().strip_prefix(b"3.")?.iter().take(2).take_while(|byte| byte.is_ascii_digit());
    let minor = Some(digits.fold(0, |sum, digit| 10 * sum + usize::from(digit - b'0')))
        .filter(|&minor| minor < PYTHON_LAYOUTS / 2)?;
    let row = header
        .python_layouts
        .get(minor + next::global(c"_Py_DecRefShared").map_or(0, |_| PYTHON_LAYOUTS / 2))?;
    LAYOUT.iter().zip(row).for_each(|(own, given)| own.store(given.load(Relaxed), Relaxed));
    // Only CPython has this symbol.
    next::global(c"_PyRuntime").filter(|_| layout().thread_id != 0)?;
    THREAD_STATE.store(next::global(c"PyGILState_GetThisThreadState")?, Relaxed);
    IS_INITIALIZED.store(next::global(c"Py_IsInitialized")?, Relaxed);
    Some(())
}

fn layout() -> PythonLayout {
    zerocopy::transmute!(LAYOUT.each_ref().map(|word| word.load(Relaxed)))
}

struct OwnMemory;

impl ReadMemory for OwnMemory {
    #[inline(always)]
    fn word(&self, address: u64) -> u64 {
        // SAFETY: the address is a field of a live frame or of its code, unless that is null.
        if address < PAGE as u64 { 0 } else { unsafe { (address as *const u64).read_unaligned() } }
    }
}

fn is_initialized() -> Option<bool> {
    let function = Some(IS_INITIALIZED.load(Relaxed)).filter(|&function| function != 0)?;
    // SAFETY: `Py_IsInitialized` has this signature, and needs no GIL.
    Some(unsafe { core::mem::transmute::<usize, extern "C" fn() -> c_int>(function)() } != 0)
}

/// Delays a `munmap` until no thread is reading its frames. An interpreter that is ending unmaps the frames
/// of threads that still run.
pub(super) fn await_readers() {
    let Some((_, process)) = state::state() else { return };
    let must_wait = || process.readers.load(SeqCst) != 0 && is_initialized() == Some(false);
    (0..MAX_YIELDS)
        .take_while(|_| must_wait() && !ThreadLocal::current().is_busy.get())
        .for_each(|_| system::yield_cpu());
}

struct ReadGuard(&'static AtomicU32);

impl Drop for ReadGuard {
    fn drop(&mut self) {
        self.0.fetch_sub(1, SeqCst);
    }
}

/// A thread that is running Python code.
pub(super) struct ThreadFrames {
    pub(super) state: u64,
    top: u64,
    layout: PythonLayout,
    _reader: ReadGuard,
}

impl ThreadFrames {
    pub(super) fn current(readers: &'static AtomicU32) -> Option<Self> {
        is_initialized()?;
        readers.fetch_add(1, SeqCst);
        let reader = ReadGuard(readers);
        // An interpreter frees its threads' states only after it has ceased to be initialised.
        is_initialized()?.then_some(())?;
        // SAFETY: `PyGILState_GetThisThreadState` has this signature, and needs no GIL.
        let state =
            unsafe { core::mem::transmute::<usize, extern "C" fn() -> u64>(THREAD_STATE.load(Relaxed))() };
        let layout = layout();
        let is_own = OwnMemory.field(state, layout.thread_id) == arch::thread() as u64;
        let top = if is_own { capture::top_frame(&OwnMemory, &layout, state) } else { 0 };
        (top != 0).then_some(Self { state, top, layout, _reader: reader })
    }

    /// Returns a hash that tells this chain of calls from others.
    pub(super) fn hash(&self) -> u64 {
        let (layout, mut frame, mut hash) = (&self.layout, self.top, 0);
        // A code object that was run once may leave its address to another.
        let innermost =
            capture::fingerprint(&OwnMemory, layout, OwnMemory.field(frame, layout.frame_code) & !3);
        for _ in 0..MAX_PYTHON_FRAMES {
            let instruction = OwnMemory.field(frame, layout.frame_instruction) as u32;
            hash = mix(hash, OwnMemory.field(frame, layout.frame_code) ^ u64::from(instruction) << 32);
            frame = OwnMemory.field(frame, layout.frame_previous);
            if frame == 0 {
                break;
            }
        }
        mix(hash, innermost.into())
    }

    /// See [`capture::walk`].
    pub(super) fn copy(&self, out: &mut [PythonFrame; MAX_PYTHON_FRAMES]) -> (usize, bool) {
        capture::walk(&OwnMemory, &self.layout, self.top, out)
    }
}
