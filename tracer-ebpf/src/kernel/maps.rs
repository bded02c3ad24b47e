//! Declares the maps and counts losses and costs.

use aya_ebpf::bindings::BPF_F_NO_PREALLOC;
use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, HashMap, PerCpuArray, RingBuf};
use tracer_common::config::{MAX_CACHED_FILES, MAX_OPEN_CALLS, MAX_PROCESSES, ProbeSettings, ProcessConfig};
use tracer_common::event::{Call, Cost, Loss};

#[map]
pub(crate) static SETTINGS: Array<ProbeSettings> = Array::with_max_entries(1, 0);

#[map]
pub(crate) static PROCESSES: HashMap<u32, ProcessConfig> = HashMap::with_max_entries(MAX_PROCESSES, 0);

/// The calls that have not returned yet, keyed by [`Layer::key`].
#[map]
pub(crate) static OPEN_CALLS: HashMap<u64, OpenCall> = HashMap::with_max_entries(MAX_OPEN_CALLS, 0);

/// The pages that the job has brought into the page cache, by `address_space`. The daemon sets the size.
#[map]
pub(crate) static CACHED_FILES: HashMap<u64, i64> =
    HashMap::with_max_entries(MAX_CACHED_FILES, BPF_F_NO_PREALLOC);

/// The sum of the pages in [`CACHED_FILES`].
#[map]
pub(crate) static CACHED_PAGES: PerCpuArray<i64> = PerCpuArray::with_max_entries(1, 0);

/// The ring that carries events to the daemon, which sets its size.
#[map]
pub(crate) static EVENTS: RingBuf = RingBuf::with_byte_size(1 << 20, 0);

#[map]
static LOSSES: PerCpuArray<u64> = PerCpuArray::with_max_entries(Loss::COUNT, 0);

#[map]
static COSTS: PerCpuArray<u64> = PerCpuArray::with_max_entries(2 * Cost::COUNT, 0);

/// A probed call that has not returned yet.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct OpenCall {
    /// The stack pointer at entry.
    pub(crate) sp: u64,
    pub(crate) return_address: u64,
    /// The block being resized, the address that receives the result, or the old program break.
    pub(crate) pointer: u64,
    pub(crate) size: u64,
    /// The address that receives a pitch, or a handle's location.
    pub(crate) extra: u64,
    pub(crate) cookie: u64,
}

/// A family of calls. Nested calls within one layer count once; a call in another is a separate allocation.
#[derive(Clone, Copy)]
pub(crate) enum Layer {
    Heap,
    Device,
    Context,
    Brk,
}

impl Layer {
    #[inline(always)]
    pub(crate) fn of(call: Call) -> Self {
        match call {
            _ if call.returns_context() => Self::Context,
            _ if call.is_device() => Self::Device,
            _ => Self::Heap,
        }
    }

    #[inline(always)]
    pub(crate) fn key(self, tid: u32) -> u64 {
        (self as u64) << 32 | u64::from(tid)
    }
}

/// Adds to the count of what tracing has cost the job.
#[inline(always)]
pub(crate) fn charge(cost: Cost, amount: u64) {
    add_cost(cost as u32, amount);
}

/// Attributes a cost to the tensor probes. The cost must also be passed to [`charge`].
#[inline(always)]
pub(crate) fn charge_tensors(cost: Cost, amount: u64) {
    add_cost(Cost::COUNT + cost as u32, amount);
}

#[inline(always)]
fn add_cost(index: u32, amount: u64) {
    if let Some(sum) = COSTS.get_ptr_mut(index) {
        // SAFETY: the pointer is to this CPU's value, which lives as long as the map.
        unsafe { *sum += amount };
    }
}

/// Counts a loss. The daemon logs it, because a message from here would cost the verifier thousands of steps.
#[inline(never)]
pub(crate) fn count_loss(loss: Loss) {
    if let Some(count) = LOSSES.get_ptr_mut(loss as u32) {
        // SAFETY: the pointer is to this CPU's value, which lives as long as the map.
        unsafe { *count += 1 };
    }
}
