//! Follows fork, exec and exit. A child is added to the trace here, before it runs its first instruction.

use aya_ebpf::macros::raw_tracepoint;
use aya_ebpf::programs::RawTracePointContext;
use tracer_common::config::ProcessConfig;
use tracer_common::event::{Call, EventKind, Loss};

use crate::kernel::emit;
use crate::kernel::maps::{Layer, OPEN_CALLS, PROCESSES, count_loss};
use crate::kernel::memory::{current_task, kernel_word};
use crate::kernel::task::{Traced, visible_pid};

/// The kernel sets this flag on a process whose threads are all ending.
const SIGNAL_GROUP_EXIT: u32 = 4;

#[raw_tracepoint]
fn sched_process_fork(context: RawTracePointContext) -> u32 {
    let Some(traced) = Traced::current() else { return 0 };
    let child = visible_pid(traced.settings, context.arg::<u64>(1));
    if child == traced.pid {
        return 0;
    }
    let process = ProcessConfig { heap_probed: 0, device_probed: 0, only_totals: 0, ..*traced.process };
    match PROCESSES.insert(child, process, 0) {
        Ok(()) => emit::with_wakeup(&emit::event(&traced, EventKind::Fork, Call::None, child.into(), 0)),
        Err(_) => count_loss(Loss::Process),
    }
    0
}

#[raw_tracepoint]
fn sched_process_exec(context: RawTracePointContext) -> u32 {
    let Some(traced) = Traced::current() else { return 0 };
    // Uprobes survive an exec; what was known of the interpreter does not.
    traced.process.python.thread_id = 0;
    traced.process.python_key = 0;
    traced.process.allocator = [0; 2];
    traced.process.wanted_sizes = 0;
    traced.process.only_totals = 0;
    let bit = traced.settings.kernel.binprm_secureexec;
    let is_privileged = kernel_word(context.arg::<u64>(2), bit / 8) >> (bit % 8) & 1;
    emit::with_wakeup(&emit::event(&traced, EventKind::Exec, Call::None, 0, is_privileged));
    // Not one word of a setuid program may reach a ring that its caller's worker reads.
    if is_privileged != 0 {
        let _ = PROCESSES.remove(traced.pid);
    }
    0
}

#[raw_tracepoint]
fn sched_process_exit(_: RawTracePointContext) -> u32 {
    let Some(traced) = Traced::current() else { return 0 };
    let _ = OPEN_CALLS.remove(Layer::Heap.key(traced.tid));
    let _ = OPEN_CALLS.remove(Layer::Device.key(traced.tid));
    let _ = OPEN_CALLS.remove(Layer::Context.key(traced.tid));
    let (layout, task) = (&traced.settings.kernel, current_task());
    let signal = kernel_word(task, layout.task_signal);
    if kernel_word(signal, layout.signal_live) as u32 == 0 {
        // Two threads can both see the count at zero; only one removes the entry.
        if PROCESSES.remove(traced.pid).is_ok() {
            let killed = kernel_word(signal, layout.signal_oom_mm) != 0;
            emit::with_wakeup(&emit::event(&traced, EventKind::Exit, Call::None, 0, killed.into()));
        }
    } else if kernel_word(task, layout.task_tgid) as u32 == traced.tid
        && kernel_word(signal, layout.signal_flags) as u32 & SIGNAL_GROUP_EXIT == 0
    {
        emit::with_wakeup(&emit::event(&traced, EventKind::LeaderExit, Call::None, 0, 0));
    }
    0
}
