//! Publishes events, with stacks where they are wanted and there is room.
//!
//! Native stacks are copied raw and unwound in the daemon, because the jobs have no frame pointers, and
//! libtorch alone has 2.8 million rows of unwind tables.

use aya_ebpf::bindings::{BPF_RB_AVAIL_DATA, BPF_RB_FORCE_WAKEUP, BPF_RB_NO_WAKEUP};
use aya_ebpf::helpers::{bpf_get_prandom_u32, bpf_ktime_get_ns, generated};
use tracer_common::arch::{PUSHED_BY_CALL, Registers};
use tracer_common::config::{MAX_PYTHON_FRAMES, MAX_STACK_PAGES};
use tracer_common::event::{Call, Cost, Event, EventKind, Loss, NativeStack, PAGE, PythonFrame, flag};
use tracer_common::{capture, sampling};

use super::arch;
use super::maps::{EVENTS, Layer, SETTINGS, charge, charge_tensors, count_loss};
use super::memory::{BufferedMemory, UserMemory, kernel_word};
use super::task::Traced;

/// Once the ring is half full, only blocks of `2^BUSY_SAMPLE_LOG2` bytes or more always get a stack.
const BUSY_SAMPLE_LOG2: u32 = 18;
/// Copying stacks takes longer than this only if the thread is preempted.
const MAX_STACK_NS: u64 = 100_000;

#[repr(C)]
struct StackRecord<const PAGES: usize> {
    event: Event,
    native: NativeStack,
    pages: [[u8; PAGE]; PAGES],
}

#[repr(C)]
struct PythonRecord {
    event: Event,
    frames: [PythonFrame; MAX_PYTHON_FRAMES],
    scratch: [u64; 16],
}

/// Makes an event for the running thread.
#[inline(always)]
pub(crate) fn event(traced: &Traced, kind: EventKind, call: Call, address: u64, size: u64) -> Event {
    // SAFETY: the helper has no preconditions.
    let time_ns = unsafe { bpf_ktime_get_ns() };
    Event {
        kind,
        call,
        flags: 0,
        stack_sample_log2: 0,
        row: 0,
        device: 0,
        pid: traced.pid,
        tid: traced.tid,
        time_ns,
        address,
        size,
    }
}

/// Publishes an event that can wait for the daemon's next poll. Waking the daemon costs more than a probe.
#[inline(always)]
pub(crate) fn without_wakeup(event: &Event) {
    publish(event, BPF_RB_NO_WAKEUP);
}

/// Publishes an event after which the daemon must read `/proc` soon.
#[inline(never)]
pub(crate) fn with_wakeup(event: &Event) {
    let is_batched = event.kind != EventKind::EpochCall
        && SETTINGS.get(0).is_some_and(|settings| settings.batch_events != 0);
    publish(event, if is_batched { BPF_RB_NO_WAKEUP } else { BPF_RB_FORCE_WAKEUP });
}

#[inline(never)]
fn publish(event: &Event, wakeup: u32) {
    if EVENTS.output::<Event>(event, wakeup.into()).is_err() {
        count_loss(Loss::Event);
    }
}

/// Publishes an event with the thread's stacks. An allocation gets them as its `stack_sample_log2` says.
///
/// As the ring fills, stacks are dropped before events are. Faults go first, since they are only hints. Then
/// stacks are sampled, with a weight that keeps sums unbiased. The last eighth of the ring is kept for events
/// without stacks, since a lost free looks like a leak.
#[inline(never)]
pub(crate) fn with_stacks(traced: &mut Traced, event: &mut Event, registers: *const Registers) {
    let used = EVENTS.query(BPF_RB_AVAIL_DATA.into());
    let ring = traced.settings.ring_bytes;
    let block_log2 = traced.settings.block_sample_log2;
    if used > ring / 2 && block_log2 != 0 && event.call.is_heap() {
        event.stack_sample_log2 = sampling::sample_log2(event.size, BUSY_SAMPLE_LOG2)
            .saturating_sub(sampling::sample_log2(event.size, block_log2))
            as u16;
    }
    // SAFETY: the helper has no preconditions.
    let draw = unsafe { bpf_get_prandom_u32() };
    if event.kind == EventKind::Alloc && draw & ((1 << (event.stack_sample_log2 & 31)) - 1) != 0 {
        event.flags |= flag::STACK_SKIPPED;
        return without_wakeup(event);
    }
    if used > ring / 4 && matches!(event.kind, EventKind::Fault | EventKind::StackOnly) {
        return;
    }
    if used > ring - ring / 8 {
        return without_wakeup(event);
    }
    python_stack(traced, event);
    if event.kind != EventKind::StackOnly && !native_stack(traced, event, registers) {
        without_wakeup(event);
    }
    charge_since(event);
}

/// Adds the time since an event was made to the cost of copying stacks.
#[inline(always)]
fn charge_since(event: &Event) {
    // SAFETY: the helper has no preconditions.
    let passed = unsafe { bpf_ktime_get_ns() }.wrapping_sub(event.time_ns);
    charge(Cost::StackNanosecond, passed.min(MAX_STACK_NS));
    if event.call.is_frequent() {
        charge_tensors(Cost::StackNanosecond, passed.min(MAX_STACK_NS));
    }
}

/// Publishes the thread's Python frames, if it has any, and notes that in `event`.
#[inline(never)]
fn python_stack(traced: &mut Traced, event: &mut Event) {
    let layout = &traced.process.python;
    if layout.thread_id == 0 {
        return;
    }
    let thread = arch::thread(traced.settings, traced.process);
    if traced.process.python_key == 0 {
        let Some(key) = capture::find_key(&UserMemory, layout, thread) else { return };
        traced.process.python_key = key + 1;
    }
    // The key is read back from the map, so that the verifier sees one path rather than one per key.
    // SAFETY: the reference is valid.
    let key = unsafe { (&raw const traced.process.python_key).read_volatile() }.wrapping_sub(1);
    let state = capture::thread_state(&UserMemory, layout, thread, key);
    let top = if state == 0 { 0 } else { capture::top_frame(&UserMemory, layout, state) };
    if top == 0 {
        return;
    }
    let Some(mut entry) = EVENTS.reserve::<PythonRecord>(0) else { return };
    // SAFETY: the daemon reads only the head and the frames that are written here.
    let record = unsafe { &mut *entry.as_mut_ptr() };
    record.scratch = [0; 16];
    let (count, more) =
        capture::walk(&BufferedMemory(&raw mut record.scratch), layout, top, &mut record.frames);
    let flags = if more { flag::TRUNCATED } else { 0 };
    record.event =
        Event { kind: EventKind::PythonStack, flags, address: state, size: count as u64, ..*event };
    entry.submit(BPF_RB_NO_WAKEUP.into());
    event.flags |= flag::PYTHON;
}

#[inline(never)]
fn native_stack(traced: &Traced, event: &Event, registers: *const Registers) -> bool {
    let sp = kernel_word(registers as u64, core::mem::offset_of!(Registers, sp) as u32);
    // On a stack that is not a thread's own, such as a coroutine's, both distances are huge, so the largest
    // record is used.
    let to_descriptor = traced.thread_pointer().wrapping_sub(sp);
    let to_main_top = traced.mm(traced.settings.kernel.mm_start_stack).wrapping_sub(sp);
    let depth = to_descriptor.min(to_main_top).min((MAX_STACK_PAGES * PAGE) as u64);
    let pages = (sp % PAGE as u64 + depth) / PAGE as u64 + 1;
    // A reservation's size must be a constant.
    match pages {
        ..=2 => copy_stack::<2>(traced, event, registers, pages),
        3..=5 => copy_stack::<5>(traced, event, registers, pages),
        6..=12 => copy_stack::<12>(traced, event, registers, pages),
        _ => copy_stack::<MAX_STACK_PAGES>(traced, event, registers, pages),
    }
}

#[inline(always)]
fn copy_stack<const PAGES: usize>(
    traced: &Traced,
    event: &Event,
    registers: *const Registers,
    pages: u64,
) -> bool {
    let Some(mut entry) = EVENTS.reserve::<StackRecord<PAGES>>(0) else { return false };
    // SAFETY: the daemon reads only the heads and the pages that are written here.
    let record = unsafe { &mut *entry.as_mut_ptr() };
    record.event = *event;
    let native = &mut record.native;
    // SAFETY: the destination has the size that is passed, and the helper checks the source.
    unsafe {
        let size = size_of::<Registers>() as u32;
        generated::bpf_probe_read_kernel((&raw mut native.registers).cast(), size, registers.cast());
    }
    native.pages = pages.min(PAGES as u64);
    let pending = traced.last_call(Layer::Heap).or_else(|| traced.last_call(Layer::Device));
    (native.hijacked_frame, native.hijacked_return) = match pending {
        Some(call) => (call.sp.wrapping_add(PUSHED_BY_CALL), call.return_address),
        None => (0, 0),
    };
    let first = native.registers.sp & !(PAGE as u64 - 1);
    // A read that meets an absent page fails as a whole, so each page is read alone. A failure zeroes it.
    for (index, page) in record.pages.iter_mut().enumerate() {
        // SAFETY: the reference is valid; rereading it keeps the loop's states alike for the verifier.
        if index as u64 >= unsafe { (&raw const native.pages).read_volatile() } {
            break;
        }
        let source = first + (index * PAGE) as u64;
        // SAFETY: the destination is one page, and the helper checks the source.
        unsafe { generated::bpf_probe_read_user(page.as_mut_ptr().cast(), PAGE as u32, source as *const _) };
    }
    let filling = EVENTS.query(BPF_RB_AVAIL_DATA.into()) > traced.settings.ring_bytes / 16;
    entry.submit(if filling { 0 } else { BPF_RB_NO_WAKEUP.into() });
    true
}
