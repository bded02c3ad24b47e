//! Writes events to the ring, in the form that the kernel programs use.

use core::ffi::c_int;
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::Relaxed;

use tracer_common::arch::Registers;
use tracer_common::config::MAX_PYTHON_FRAMES;
use tracer_common::event::{Call, Event, EventKind, NativeStack, PythonFrame, flag};
use tracer_common::ring::{KEY_LIFE_SHIFT, KEYS, Reserved, Ring};
use tracer_common::sampling;

use super::python::ThreadFrames;
use super::state::{self, ProcessLocal};
use super::system::{self, PAGE};
use super::thread::ThreadLocal;
use super::{arch, stack};

const CLOCK_MONOTONIC: c_int = 1;
/// Native stacks are dropped once this many eighths of the ring are full, and Python's at the next limit.
const NATIVE_EIGHTHS: u64 = 4;
const PYTHON_EIGHTHS: u64 = 6;

/// The last process that sent a hello from this memory. After a fork, that is the parent.
static HELLO_PID: AtomicU32 = AtomicU32::new(0);

unsafe extern "C" {
    fn clock_gettime(clock: c_int, time: *mut [u64; 2]) -> c_int;
}

/// The right to publish from this thread.
pub(super) struct EventWriter {
    ring: Ring<'static>,
    process: &'static ProcessLocal,
    was_busy: bool,
}

impl Drop for EventWriter {
    fn drop(&mut self) {
        ThreadLocal::current().is_busy.set(self.was_busy);
    }
}

/// Returns the address just after a record's event.
fn payload<T>(record: &Reserved<'_>) -> *mut T {
    record.content().as_ptr().cast::<Event>().wrapping_add(1).cast::<T>().cast_mut()
}

impl EventWriter {
    /// Returns `None` while another event is being published, as when asking Python for its state allocates.
    pub(super) fn get() -> Option<Self> {
        Self::even_if_busy().filter(|writer| !writer.was_busy)
    }

    /// Like [`Self::get`], for events without a stack, which call nothing that could come back here.
    pub(super) fn even_if_busy() -> Option<Self> {
        let ((ring, process), thread) = (state::state()?, ThreadLocal::current());
        let writer = Self { ring, process, was_busy: thread.is_busy.replace(true) };
        let known = process.pid.load(Relaxed);
        if known == 0 {
            thread.ids.set((system::process_id(), system::thread_id()));
            writer.send_hello()?;
        } else if thread.ids.get().0 != known {
            // This is a new thread, or a child of `vfork`, whose use of its parent's memory is the parent's.
            thread.ids.set((known, system::thread_id()));
        }
        Some(writer)
    }

    fn send_hello(&self) -> Option<()> {
        let (pid, _) = ThreadLocal::current().ids.get();
        // Siblings would otherwise draw the same numbers.
        ThreadLocal::current()
            .random
            .update(|random| if random == 0 { 0 } else { stack::mix(random, pid.into()) | 1 });
        if state::has_no_probes() {
            system::allow_reader(self.ring.header.daemon_pid.load(Relaxed));
        }
        self.no_stacks(
            &self.event(
                EventKind::Hello,
                Call::None,
                HELLO_PID.load(Relaxed) as usize,
                cfg!(feature = "operators").into(),
            ),
            0,
        )?;
        HELLO_PID.store(pid, Relaxed);
        self.process.pid.store(pid, Relaxed);
        Some(())
    }

    pub(super) fn event(&self, kind: EventKind, call: Call, address: usize, size: usize) -> Event {
        let ((pid, tid), mut time) = (ThreadLocal::current().ids.get(), [0; 2]);
        // SAFETY: the array has the layout of a `timespec`.
        unsafe { clock_gettime(CLOCK_MONOTONIC, &mut time) };
        let time_ns = time[0].wrapping_mul(1_000_000_000).wrapping_add(time[1]);
        Event {
            kind,
            call,
            flags: 0,
            stack_sample_log2: 0,
            row: 0,
            device: 0,
            pid,
            tid,
            time_ns,
            address: address as u64,
            size: size as u64,
        }
    }

    /// Publishes an event, after `fill` has written `more` bytes behind it and perhaps changed it.
    #[inline(always)]
    fn record(
        &self,
        mut event: Event,
        key: u64,
        more: usize,
        fill: impl FnOnce(&Reserved<'_>, &mut Event),
    ) -> Option<()> {
        let record = self.ring.reserve(size_of::<Event>() + more)?;
        fill(&record, &mut event);
        // SAFETY: the record is this thread's, is large enough, and is made of atomics.
        unsafe { record.content().as_ptr().cast::<Event>().cast_mut().write(event) };
        record.commit(key);
        Some(())
    }

    pub(super) fn no_stacks(&self, event: &Event, key: u64) -> Option<()> {
        let published = self.record(*event, key, 0, |_, _| {});
        if published.is_none() {
            self.ring.header.lost.0.fetch_add(1, Relaxed);
        }
        published
    }

    /// Publishes a piece of output.
    ///
    /// # Safety
    /// `event.size` bytes must be readable at `text`.
    pub(super) unsafe fn output(&self, event: Event, text: usize) {
        let bytes = event.size as usize;
        // SAFETY: the caller vouches for the source, and the record has room.
        let copy = |record: &Reserved<'_>, _: &mut Event| unsafe {
            arch::copy(text, payload::<u8>(record) as usize, bytes)
        };
        if self.record(event, 0, bytes, copy).is_none() {
            self.ring.header.lost.0.fetch_add(1, Relaxed);
        }
    }

    /// Publishes the thread's Python frames alone.
    pub(super) fn stack_only(&self) {
        ThreadFrames::current(&self.process.readers)
            .and_then(|frames| self.python(&frames, self.event(EventKind::StackOnly, Call::None, 0, 0)));
    }

    fn python(&self, frames: &ThreadFrames, event: Event) -> Option<()> {
        type Frames = [PythonFrame; MAX_PYTHON_FRAMES];
        (self.ring.eighths_used() < PYTHON_EIGHTHS).then_some(())?;
        self.record(event, 0, size_of::<Frames>(), |record, event| {
            // SAFETY: the record is this thread's, has room, and any bytes are valid frames.
            let (count, more) = frames.copy(unsafe { &mut *payload::<Frames>(record) });
            let flags = if more { flag::TRUNCATED } else { 0 };
            *event = Event {
                kind: EventKind::PythonStack,
                flags,
                address: frames.state,
                size: count as u64,
                ..*event
            };
        })
    }

    /// Publishes an event with the thread's stacks, or with their key if they were published before.
    ///
    /// The key is made of the Python frames, the native depth and the size class. A thread without Python
    /// frames has its stack copied each time, since two native call paths can be equally deep.
    #[inline(never)]
    pub(super) fn with_stacks(&self, mut event: Event) {
        let (registers, frames) = (arch::registers(), ThreadFrames::current(&self.process.readers));
        let key = frames.as_ref().map_or(0, |frames| {
            let depth = stack::depth(registers.sp as usize).unwrap_or(0) as u64;
            let hash = stack::mix(
                frames.hash(),
                depth << 24 | (sampling::class(event.size) as u64) << 8 | event.call as u64,
            );
            hash.rotate_left(32) ^ (event.time_ns >> KEY_LIFE_SHIFT) << 32 | 1 << 63
        });
        let known = &self.process.keys[key as usize % KEYS];
        if key != 0 && known.load(Relaxed) == key {
            event.flags |= flag::KNOWN_STACK;
            self.no_stacks(&event, key);
            return;
        }
        if frames.as_ref().is_some_and(|frames| self.python(frames, event).is_some()) {
            event.flags |= flag::PYTHON;
        }
        // Only whole stacks are remembered.
        let key = if event.flags & flag::PYTHON == 0 { 0 } else { key };
        match self.native(event, key, registers) {
            Some(()) if key != 0 => known.store(key, Relaxed),
            Some(()) => {}
            None => drop(self.no_stacks(&event, 0)),
        }
        // Keeps this frame, which the registers describe, from being replaced by a tail call.
        core::hint::black_box(&event);
    }

    #[inline(never)]
    fn native(&self, event: Event, key: u64, registers: Registers) -> Option<()> {
        (self.ring.eighths_used() < NATIVE_EIGHTHS).then_some(())?;
        let sp = registers.sp as usize;
        let (pages, unused) = (stack::pages(sp), sp % PAGE);
        self.record(event, key, size_of::<NativeStack>() + pages * PAGE, |record, _| {
            let head = payload::<NativeStack>(record);
            // SAFETY: the record has room for both, and the pages were found readable.
            unsafe {
                head.write(NativeStack { registers, pages: pages as u64, ..NativeStack::default() });
                arch::copy(sp, head.add(1) as usize + unused, pages * PAGE - unused);
            }
        })
    }
}
