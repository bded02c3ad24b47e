//! Holds the two uprobe programs, and handles the malloc family. The cookie says which function was hit.
//!
//! Frees are published at entry and allocations at return. In any other order, a free could erase another
//! thread's new block at the same address. Stacks are taken at return too, since the address decides
//! sampling.

use aya_ebpf::helpers::{bpf_get_attach_cookie, generated};
use aya_ebpf::macros::{uprobe, uretprobe};
use aya_ebpf::programs::{ProbeContext, RetProbeContext};
use tracer_common::arch::{PUSHED_BY_CALL, Registers};
use tracer_common::capture::ReadMemory;
use tracer_common::event::{Call, Cost, Event, EventKind, Loss, flag};
use tracer_common::sampling::{self, ChunkHeader};

use super::devices;
use super::registers::{argument, register, stack_pointer};
use crate::kernel::maps::{Layer, OPEN_CALLS, OpenCall, charge, count_loss};
use crate::kernel::memory::UserMemory;
use crate::kernel::task::Traced;
use crate::kernel::{arch, emit};

#[uprobe]
fn call_entry(context: ProbeContext) -> u32 {
    entered(context.regs.cast());
    0
}

#[uretprobe]
fn call_return(context: RetProbeContext) -> u32 {
    returned(context.regs.cast());
    0
}

#[inline(always)]
fn cookie(registers: *mut Registers) -> u64 {
    // SAFETY: the pointer is the program's context.
    unsafe { bpf_get_attach_cookie(registers.cast()) }
}

#[inline(always)]
fn publish(traced: &mut Traced, mut event: Event, registers: *mut Registers) {
    // Copying the event onto itself hides its value from the verifier, which then checks the code for stacks
    // once rather than for each kind of call.
    let place = &raw mut event;
    // SAFETY: the source is valid and is the destination, and the helper copies it word by word.
    unsafe { generated::bpf_probe_read_kernel(place.cast(), size_of::<Event>() as u32, place.cast()) };
    if matches!(event.kind, EventKind::Alloc | EventKind::DeviceOom | EventKind::StackOnly) {
        emit::with_stacks(traced, &mut event, registers);
    } else {
        emit::without_wakeup(&event);
    }
}

#[inline(always)]
fn entered(registers: *mut Registers) -> Option<()> {
    let (mut traced, cookie) = (Traced::current()?, cookie(registers));
    let (call, layer) = (Call::from_cookie(cookie), Layer::Heap);
    charge(Cost::of_trap(cookie), 1);
    if call.is_device() || call == Call::Seed && traced.settings.observe_loaders != 0 {
        let event = match call {
            Call::Seed => emit::event(&traced, EventKind::StackOnly, call, 0, 0),
            _ => devices::entered(&traced, cookie, registers)?,
        };
        publish(&mut traced, event, registers);
        return None;
    }
    if call == Call::Epoch {
        emit::with_wakeup(&emit::event(&traced, EventKind::EpochCall, call, 0, 0));
        return None;
    }

    let sp = stack_pointer(registers);
    if traced.process.heap_probed == 0 || traced.enclosing_call(layer, registers, sp).is_some() {
        return None;
    }
    let (first, second, third) = (argument(registers, 0), argument(registers, 1), argument(registers, 2));
    let (pointer, size) = match call {
        Call::Free | Call::FreeChunk => {
            emit_free(&traced, call, first, 0);
            return None;
        }
        Call::Malloc | Call::Valloc => (0, first),
        Call::Calloc => (0, first.wrapping_mul(second)),
        Call::Memalign => (0, second),
        Call::PosixMemalign => (first, third),
        Call::Realloc | Call::ReallocChunk => (first, second),
        _ => return None,
    };
    let open =
        OpenCall { sp, return_address: arch::return_address(registers, sp), pointer, size, extra: 0, cookie };
    if OPEN_CALLS.insert(layer.key(traced.tid), open, 0).is_err() {
        count_loss(Loss::Event);
    }
    if resizes(call) {
        emit_free(&traced, call, pointer, flag::TENTATIVE);
    }
    None
}

#[inline(always)]
fn resizes(call: Call) -> bool {
    matches!(call, Call::Realloc | Call::ReallocChunk)
}

#[inline(always)]
fn emit_free(traced: &Traced, call: Call, address: u64, flags: u16) {
    if address == 0 {
        return;
    }
    let has_header = matches!(call, Call::FreeChunk | Call::ReallocChunk);
    let header = if has_header { UserMemory.word(address - 8) } else { 0 };
    if header != 0 {
        // A chunk is at least as large as its block, so this passes every block that is tracked.
        let sample_log2 =
            sampling::sample_log2(ChunkHeader(header).size(), traced.settings.block_sample_log2);
        if !sampling::is_sampled(address, traced.settings.salt, sample_log2) {
            return;
        }
    }
    let mut event = emit::event(traced, EventKind::Free, call, address, header);
    event.flags = flags;
    emit::without_wakeup(&event);
}

#[inline(always)]
fn returned(registers: *mut Registers) -> Option<()> {
    let mut traced = Traced::current()?;
    let layer = Layer::of(Call::from_cookie(cookie(registers)));
    charge(Cost::Return, 1);
    let open = *traced.last_call(layer)?;
    // An inner call returns deeper in the stack. A tail call returns here too, with the same result.
    if stack_pointer(registers) != open.sp.wrapping_add(PUSHED_BY_CALL) {
        return None;
    }
    let _ = OPEN_CALLS.remove(layer.key(traced.tid));
    let result = register(registers, Registers::RESULT);
    let event = match layer {
        Layer::Heap => alloc_event(&traced, &open, result),
        _ => devices::returned(&traced, &open, result as u32),
    };
    publish(&mut traced, event?, registers);
    None
}

/// Returns the event of a call to the malloc family, if it needs stacks.
#[inline(always)]
fn alloc_event(traced: &Traced, open: &OpenCall, result: u64) -> Option<Event> {
    let call = Call::from_cookie(open.cookie);
    let address = match call {
        Call::PosixMemalign if result as u32 == 0 => UserMemory.word(open.pointer),
        Call::PosixMemalign => 0,
        _ => result,
    };
    if address == 0 {
        // `realloc(p, 0)` frees; any other null result leaves the old block alone.
        if resizes(call) && open.pointer != 0 && open.size != 0 {
            emit::without_wakeup(&emit::event(traced, EventKind::Restore, call, open.pointer, 0));
        }
        return None;
    }
    let sample_log2 = sampling::sample_log2(open.size, traced.settings.block_sample_log2);
    let event = emit::event(traced, EventKind::Alloc, call, address, open.size);
    let sizes = traced.process.wanted_sizes;
    let is_wanted = sizes == 0 || sampling::is_wanted(open.size, sizes);
    (is_wanted && sampling::is_sampled(address, traced.settings.salt, sample_log2)).then_some(event)
}
