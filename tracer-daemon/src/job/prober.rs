//! Places and removes uprobes on a thread of its own. Both take so long that the ring would overflow meanwhile.

use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;

use anyhow::{Context, Result};
use rustc_hash::FxHashMap;
use tracer_collect::overhead::probe_schedule::ProbeSet;
use tracer_common::event::Call;
use tracer_model::Pid;

use crate::ipc::requests::ProbeGroup;
use crate::kernel_support;
use crate::libraries::allocators;
use crate::libraries::code_map::Library;
use crate::libraries::probes::{self, Probe};
use crate::sources::kernel::Uprobes;

/// More functions than this in one library with the name given to `--epoch-call` cannot be what was meant.
const MAX_EPOCH_PROBES: usize = 16;

pub(super) type ProbeList = Vec<(Arc<Library>, ProbeGroup)>;

/// The function whose calls may start epochs.
pub(crate) enum EpochCall {
    None,
    Named(String),
    /// The one with which a DataLoader draws its seed.
    Loader,
}

enum ProbeRequest {
    Probe(Pid, ProbeList, ProbeSet),
    Detach(Pid, &'static [ProbeGroup]),
}

/// The result of probing some of a process's libraries.
#[derive(Default)]
pub(super) struct ProbeResult {
    pub(super) pid: Pid,
    pub(super) heap: bool,
    pub(super) device: bool,
    pub(super) failures: Vec<String>,
    /// The number of epoch functions that got no probe because of [`MAX_EPOCH_PROBES`].
    pub(super) skipped_functions: usize,
}

/// Dropping this removes every probe, and waits for that.
pub(crate) struct Prober {
    /// The queue needs no limit, since only libraries, processes and windows add to it.
    requests: Option<mpsc::Sender<ProbeRequest>>,
    pub(super) results: mpsc::Receiver<ProbeResult>,
    thread: Option<JoinHandle<()>>,
}

struct Worker {
    uprobes: Uprobes,
    epoch_call: EpochCall,
    /// The probes on the epoch function, by library.
    epoch_probes: FxHashMap<u32, Vec<Probe>>,
}

impl Prober {
    pub(crate) fn start(epoch_call: EpochCall) -> Result<Self> {
        let ((requests, inbox), (outbox, results)) = (mpsc::channel(), mpsc::channel());
        let mut worker = Worker { uprobes: Uprobes, epoch_call, epoch_probes: FxHashMap::default() };
        let work = move || {
            for request in inbox {
                match request {
                    ProbeRequest::Probe(pid, wanted, set) => {
                        drop(outbox.send(worker.probe(pid, &wanted, set)))
                    }
                    ProbeRequest::Detach(pid, groups) => worker.uprobes.detach(pid, groups),
                }
            }
        };
        let thread =
            std::thread::Builder::new().name("prober".into()).spawn(work).context("cannot start a thread")?;
        Ok(Self { requests: Some(requests), results, thread: Some(thread) })
    }

    fn send(&self, request: ProbeRequest) {
        let _ = self.requests.as_ref().map(|requests| requests.send(request));
    }

    /// `set` chooses among the heap probes.
    pub(super) fn probe(&self, pid: Pid, wanted: ProbeList, set: ProbeSet) {
        self.send(ProbeRequest::Probe(pid, wanted, set));
    }

    pub(super) fn detach(&self, pid: Pid, groups: &'static [ProbeGroup]) {
        self.send(ProbeRequest::Detach(pid, groups));
    }
}

impl Drop for Prober {
    fn drop(&mut self) {
        self.requests = None;
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

impl Worker {
    fn probes(&mut self, library: &Library, group: ProbeGroup, set: ProbeSet) -> Vec<Probe> {
        let module = &library.module;
        match group {
            ProbeGroup::Heap => {
                let heap = library.heap.filter(|_| set != ProbeSet::Mappings);
                let mut probes = heap.map(|heap| allocators::heap_probes(module, heap)).unwrap_or_default();
                probes.retain(|probe| {
                    set == ProbeSet::All || matches!(probe.call, Call::PosixMemalign | Call::Memalign)
                });
                probes.extend(library.aligned_frees.iter().filter(|_| set == ProbeSet::Aligned));
                probes
            }
            ProbeGroup::Epoch => {
                let find = || match &self.epoch_call {
                    EpochCall::None => Vec::new(),
                    EpochCall::Named(name) => probes::epoch_probes(module, name),
                    EpochCall::Loader => probes::loader_probes(module),
                };
                self.epoch_probes.entry(library.id).or_insert_with(find).clone()
            }
            ProbeGroup::Pinned => library.torch_cuda().pinned_probes.clone(),
            ProbeGroup::Driver | ProbeGroup::Tensors => {
                let is_in_group = |probe: &Probe| probe.call.is_frequent() == (group == ProbeGroup::Tensors);
                library.gpu.probes.iter().copied().filter(is_in_group).collect()
            }
        }
    }

    fn probe(&mut self, pid: Pid, wanted: &ProbeList, set: ProbeSet) -> ProbeResult {
        let mut result = ProbeResult { pid, ..ProbeResult::default() };
        let hits_seccomp_bug = kernel_support::hits_seccomp_bug(pid);
        for &(ref library, group) in wanted {
            let (module, mut probes) = (&library.module, self.probes(library, group, set));
            if group == ProbeGroup::Epoch {
                result.skipped_functions += probes.drain(probes.len().min(MAX_EPOCH_PROBES)..).count();
            }
            let is_optional = group == ProbeGroup::Epoch && matches!(self.epoch_call, EpochCall::Loader);
            if hits_seccomp_bug && probes.iter().any(|probe| probe.call.needs_return()) {
                result.failures.push(format!("{}: {}", module.path, kernel_support::SECCOMP_BUG));
                continue;
            }
            let points = Vec::from_iter(probes.into_iter().map(Probe::point));
            match (!points.is_empty()).then(|| self.uprobes.attach((pid, group), module.file(), points)) {
                None => {}
                Some(Err(_)) if is_optional => {}
                Some(Ok(())) => {
                    result.heap |= group == ProbeGroup::Heap;
                    result.device |= matches!(group, ProbeGroup::Driver | ProbeGroup::Tensors);
                }
                Some(Err(error)) => result.failures.push(format!("{}: {error}", module.path)),
            }
        }
        result
    }
}
