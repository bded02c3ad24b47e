//! Says what cannot be seen in a process. Traces and `doctor` use the same messages.

use tracer_model::frame_rank::file_name;
use tracer_model::{Notice, NoticeCode};

use super::process::Process;
use crate::libraries::allocators::HeapKind;

/// After this long a program has loaded its allocator.
const SETTLED_NS: u64 = 1_000_000_000;

/// Returns the notice for a traced process whose heap cannot be seen, once that is clear.
pub(super) fn check_process(
    process: &mut Process,
    (has_probes, expects_sampler): (bool, bool),
    now_ns: u64,
) -> Option<Notice> {
    if now_ns < process.started_ns + SETTLED_NS || std::mem::replace(&mut process.is_checked, true) {
        return None;
    }
    if has_probes || process.is_sampled || process.is_estimated {
        return in_heap(process);
    }
    let program = program(process).filter(|_| expects_sampler)?;
    let message = format!(
        "The sampler could not be loaded into {program}, as when a program is static, has its own malloc or uses seccomp. Run leakline as root to see its heap."
    );
    Some(NoticeCode::HeapUnseen.with(message))
}

fn program(process: &Process) -> Option<&str> {
    let program = process.code.0.iter().find(|region| region.library.module.is_program)?;
    Some(file_name(&program.library.module.path))
}

/// Warns if a process without its main thread uses a GPU, since no census can replace the probes on that.
pub(super) fn without_leader(process: &Process) -> Option<Notice> {
    let message = "A process's main thread ended before its others, and the kernel may have stopped the probes on its \
         GPU memory. Keep the main thread alive to trace that.";
    process.has_driver().then(|| NoticeCode::ProbeFailed.with(message))
}

pub(super) fn in_heap(process: &Process) -> Option<Notice> {
    let (program, mut heaps) = (program(process)?, process.loaded().filter_map(|it| it.heap).peekable());
    if heaps.peek().is_none() {
        let message = format!(
            "No malloc was found in {program}, so only its mappings are seen. If it is linked statically, trace a build that is not stripped."
        );
        return Some(NoticeCode::HeapUnseen.with(message));
    }
    let HeapKind::Other(name) = heaps.find(|&heap| heap != HeapKind::Glibc && !process.hooks_new)? else {
        return None;
    };
    let message = format!(
        "{program} allocates with {name}, where C++ `new` and frees of older blocks are not seen. \
         A leak is reported only if the job's measured memory grows with it."
    );
    Some(NoticeCode::OtherAllocator.with(message))
}

/// Warns of heaps that bypass malloc. Their pages are still counted, so no growth is missed.
pub(super) fn in_private_heaps(process: &Process) -> Vec<Notice> {
    let is_free_threaded = process.python.is_some_and(|python| python.is_free_threaded());
    let heaps = [
        (is_free_threaded, "Free-threaded Python keeps its objects"),
        (process.loaded().any(|it| it.has_private_heap), "This build of PyTorch keeps its tensors in RAM"),
    ];
    let notice = |what| {
        let message = format!(
            "{what} in a heap of its own. They show only as pages that fill, at the line that first writes to them, and \
             holes in that heap look the same."
        );
        NoticeCode::PrivateHeap.with(message)
    };
    heaps.into_iter().filter(|&(is_there, _)| is_there).map(|(_, what)| notice(what)).collect()
}

pub(super) fn in_tensors(process: &Process) -> Option<Notice> {
    let message = "A framework's GPU allocator cannot be probed, so only the growth of its pool is seen. For JAX, set \
         XLA_PYTHON_CLIENT_ALLOCATOR=platform.";
    let is_opaque = process.has_driver() && process.loaded().any(|library| library.gpu.is_opaque);
    is_opaque.then(|| NoticeCode::TensorsUnseen.with(message))
}
