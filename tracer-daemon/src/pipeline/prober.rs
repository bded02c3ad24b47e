//! Places and removes uprobes on a thread of its own. Both take long enough to overflow the ring.

use std::sync::{Arc, OnceLock, mpsc};
use std::thread::JoinHandle;

use anyhow::{Context, Result};
use rustc_hash::FxHashMap;
use tracer_common::event::Call;
use tracer_core::aim::Reach;
use tracer_model::Pid;

use crate::allocators;
use crate::code::Library;
use crate::kernel::prices::Prices;
use crate::kernel::support;
use crate::kernel::uprobes::{self, Link, Probe, Uprobes};

/// Threads that wait for the kernel to finish removing probes.
const MAX_REMOVALS: usize = 256;
/// More functions than this in one library with the name given to `--epoch-call` cannot be what was meant.
const MAX_EPOCH_PROBES: usize = 16;

/// A set of probes that come and go together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Tier {
    /// Some of the malloc family.
    Heap,
    /// The function that starts an epoch.
    Epoch,
    /// A GPU's functions that are called seldom.
    Driver,
    /// Those that can be called at every operation.
    Tensors,
}

impl Tier {
    pub(super) const ALL: [Self; 4] = [Self::Heap, Self::Epoch, Self::Driver, Self::Tensors];
}

pub(super) type Wanted = Vec<(Arc<Library>, Tier)>;

enum Request {
    Probe(Pid, Wanted, Reach),
    Release(Pid, &'static [Tier]),
    Measure,
}

/// They are the same for every trace.
static PRICES: OnceLock<Prices> = OnceLock::new();

/// What came of probing some of a process's libraries.
#[derive(Default)]
pub(super) struct Outcome {
    pub(super) pid: Pid,
    pub(super) heap: bool,
    pub(super) device: bool,
    pub(super) failures: Vec<String>,
    /// Those beyond [`MAX_EPOCH_PROBES`].
    pub(super) skipped_functions: usize,
}

/// Dropping this removes every probe, and waits for that.
pub(super) struct Prober {
    /// Holds a request per library, a release for each probed process, and two for each window.
    requests: Option<mpsc::Sender<Request>>,
    pub(super) outcomes: mpsc::Receiver<Outcome>,
    thread: Option<JoinHandle<()>>,
}

struct Worker {
    links: FxHashMap<(Pid, Tier), Vec<Link>>,
    removals: Vec<JoinHandle<()>>,
    uprobes: Uprobes,
    epoch_call: Option<String>,
    /// The probes on the epoch function, by library.
    epoch_probes: FxHashMap<u32, Vec<Probe>>,
}

impl Prober {
    pub(super) fn start(uprobes: Uprobes, epoch_call: Option<String>) -> Result<Self> {
        let ((requests, inbox), (outbox, outcomes)) = (mpsc::channel(), mpsc::channel());
        let mut worker = Worker {
            links: FxHashMap::default(),
            removals: Vec::new(),
            uprobes,
            epoch_call,
            epoch_probes: FxHashMap::default(),
        };
        let work = move || {
            for request in inbox {
                match request {
                    Request::Probe(pid, wanted, reach) => {
                        drop(outbox.send(worker.probe(pid, &wanted, reach)))
                    }
                    Request::Release(pid, tiers) => {
                        let links = tiers
                            .iter()
                            .filter_map(|&tier| worker.links.remove(&(pid, tier)))
                            .flatten()
                            .collect();
                        worker.remove(links);
                    }
                    Request::Measure if PRICES.get().is_some() => {}
                    Request::Measure => {
                        if let Some((prices, links)) = Prices::measure(&mut worker.uprobes) {
                            let _ = PRICES.set(prices);
                            worker.remove(links);
                        }
                    }
                }
            }
            std::mem::take(&mut worker.links).into_values().for_each(|links| worker.remove(links));
            worker.removals.drain(..).for_each(|removal| drop(removal.join()));
        };
        let thread =
            std::thread::Builder::new().name("prober".into()).spawn(work).context("cannot start a thread")?;
        Ok(Self { requests: Some(requests), outcomes, thread: Some(thread) })
    }

    fn send(&self, request: Request) {
        let _ = self.requests.as_ref().map(|requests| requests.send(request));
    }

    /// `reach` is that of the heap's probes.
    pub(super) fn probe(&self, pid: Pid, wanted: Wanted, reach: Reach) {
        self.send(Request::Probe(pid, wanted, reach));
    }

    pub(super) fn release(&self, pid: Pid, tiers: &'static [Tier]) {
        self.send(Request::Release(pid, tiers));
    }

    pub(super) fn measure_prices(&self) {
        self.send(Request::Measure);
    }

    pub(super) fn prices(&self) -> Prices {
        PRICES.get().copied().unwrap_or_default()
    }
}

impl Drop for Prober {
    fn drop(&mut self) {
        self.requests = None;
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

impl Worker {
    fn remove(&mut self, links: Vec<Link>) {
        self.removals.retain(|removal| !removal.is_finished());
        if self.removals.len() >= MAX_REMOVALS {
            let _ = self.removals.remove(0).join();
        }
        self.removals.extend(uprobes::remove(links));
    }

    fn probes(&mut self, library: &Library, tier: Tier, reach: Reach) -> Vec<Probe> {
        let module = &library.module;
        match tier {
            Tier::Heap => {
                let heap = library.heap.filter(|_| reach != Reach::Mappings);
                let mut probes = heap.map(|heap| allocators::heap_probes(module, heap)).unwrap_or_default();
                probes.retain(|probe| {
                    reach == Reach::All || matches!(probe.call, Call::PosixMemalign | Call::Memalign)
                });
                probes.extend(library.aligned_frees.iter().filter(|_| reach == Reach::Aligned));
                probes
            }
            Tier::Epoch => self.epoch_call.as_ref().map_or(Vec::new(), |name| {
                self.epoch_probes
                    .entry(library.id)
                    .or_insert_with(|| allocators::epoch_probes(module, name))
                    .clone()
            }),
            Tier::Driver | Tier::Tensors => {
                let is_in_tier = |probe: &Probe| probe.call.is_frequent() == (tier == Tier::Tensors);
                library.gpu.probes.iter().copied().filter(is_in_tier).collect()
            }
        }
    }

    fn probe(&mut self, pid: Pid, wanted: &Wanted, reach: Reach) -> Outcome {
        let mut outcome = Outcome { pid, ..Outcome::default() };
        let endangered = support::is_endangered(pid);
        for &(ref library, tier) in wanted {
            let (module, mut probes) = (&library.module, self.probes(library, tier, reach));
            if tier == Tier::Epoch {
                outcome.skipped_functions += probes.drain(probes.len().min(MAX_EPOCH_PROBES)..).count();
            }
            if endangered && probes.iter().any(|probe| probe.call.needs_return()) {
                outcome.failures.push(format!("{}: {}", module.path, support::DANGER));
                continue;
            }
            match self.uprobes.attach(pid, module, &probes) {
                Ok(links) if links.is_empty() => {}
                Ok(links) => {
                    self.links.entry((pid, tier)).or_default().extend(links);
                    outcome.heap |= tier == Tier::Heap;
                    outcome.device |= matches!(tier, Tier::Driver | Tier::Tensors);
                }
                Err(error) => outcome
                    .failures
                    .push(format!("{}: {error:#}. The kernel needs CONFIG_UPROBE_EVENTS", module.path)),
            }
        }
        outcome
    }
}
