//! Connects to the ring when the library is loaded.

use core::ffi::{CStr, c_char};
use core::sync::atomic::Ordering::{Acquire, Relaxed};

use tracer_common::ring;

use super::publish::EventWriter;
use super::state::{PROCESS, ProcessLocal, connect_to, has_no_probes, ring_at};
use super::thread::ThreadLocal;
use super::{heap, next, python, seccomp, stack, syscall_hooks, system};

#[used]
#[unsafe(link_section = ".init_array")]
static ON_LOAD: extern "C" fn() = on_load;

unsafe extern "C" {
    fn getenv(name: *const c_char) -> *const c_char;
}

extern "C" fn on_load() {
    next::find_all();
    connect();
}

/// Whether the job's calls come here. A program that has its own malloc takes them first.
fn is_interposed() -> Option<bool> {
    let (malloc, free, thread) = (next::global(c"malloc")?, next::global(c"free")?, ThreadLocal::current());
    if malloc == heap::malloc as *const () as usize {
        return Some(true);
    }
    // A function that comes first may still pass its calls on.
    let before = thread.random.get();
    // SAFETY: these are the C functions, and the block is freed once.
    unsafe {
        let block = core::mem::transmute::<usize, extern "C" fn(usize) -> usize>(malloc)(1);
        core::mem::transmute::<usize, extern "C" fn(usize)>(free)(block);
    }
    Some(thread.random.get() != before)
}

fn connect() -> Option<()> {
    // SAFETY: the name is a string, and so is a result that is not null.
    let variable = |name: &CStr| unsafe {
        Some(CStr::from_ptr(Some(getenv(name.as_ptr())).filter(|text| !text.is_null())?))
    };
    let link = variable(ring::ENV_VAR)?;
    (!seccomp::has_new_filter(variable(ring::FILTERS_ENV_VAR))).then_some(())?;
    is_interposed()?.then_some(())?;
    let start = system::map_memory_file(link, ring::NAME, ring::BYTES)?;
    // SAFETY: the file is sealed at that size.
    let ring = unsafe { ring_at(start) };
    (ring.header.magic.load(Acquire) == ring::MAGIC).then_some(())?;
    PROCESS.store(system::reserve_wiped(size_of::<ProcessLocal>())?, Relaxed);
    python::prepare(ring.header);
    stack::prepare();
    connect_to(start);
    if has_no_probes() {
        syscall_hooks::hook_stdio();
    }
    send_hello();
    // A child that bypasses `pthread_atfork` sends its hello with its first event.
    // SAFETY: this is the signature of glibc's function behind `pthread_atfork`.
    unsafe {
        type Register = extern "C" fn(usize, usize, extern "C" fn(), usize) -> i32;
        core::mem::transmute::<usize, Register>(next::global(c"__register_atfork")?)(0, 0, send_hello, 0);
    }
    Some(())
}

extern "C" fn send_hello() {
    EventWriter::get();
}
