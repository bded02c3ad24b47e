//! Decides which probes each process of a job has, and tells the kernel programs about the process.

use rustc_hash::FxHashSet;
use tracer_collect::ledger::AddressMap;
use tracer_collect::overhead::probe_schedule::{ProbeSet, WindowPlan};
use tracer_model::units::plural;
use tracer_model::{NoticeCode, Pid};

use super::blind_spots;
use super::prober::ProbeResult;
use super::process::Process;
use super::table::Job;
use crate::ipc::requests::{ProbeGroup, ProcessChange};
use crate::libraries::code_map::Library;
use crate::process::mappings::mappings;

/// At most this many processes have heap probes at once.
const MAX_PROBED: usize = 128;
/// The size mask for blocks of [`AddressMap::HUGE`] bytes and more.
const HUGE_SIZES: u64 = !(AddressMap::HUGE - 1);

impl Job {
    /// Asks for the probes that a process needs and does not have. Returns `None` if there are none.
    pub(super) fn probe_new_libraries(&mut self, pid: Pid) -> Option<()> {
        let (kernel, process) = self.kernel.as_ref().zip(self.processes.get_mut(&pid))?;
        // Forked workers have a framework's GPU libraries too, but seldom use them.
        let uses_gpus = pid == self.root || process.has_driver() && !process.gpus.is_disabled;
        self.notices.extend(blind_spots::in_tensors(process).filter(|_| uses_gpus));
        let follows_pinned = uses_gpus && process.has_driver() && !self.skips_pinned;
        let is_wanted = |library: &Library, group| match group {
            ProbeGroup::Heap => !process.is_sampled && !self.is_throttled,
            ProbeGroup::Epoch => !self.skips_loader,
            ProbeGroup::Driver => uses_gpus || library.gpu.has_bfc,
            ProbeGroup::Tensors => (uses_gpus || library.gpu.has_bfc) && !process.gpus.is_windowed,
            ProbeGroup::Pinned => follows_pinned,
        };
        let all = process.code.0.iter().flat_map(|it| ProbeGroup::ALL.map(|group| (&it.library, group)));
        let probed = process.probed.as_mut()?;
        let new = all.filter(|&(it, group)| is_wanted(it, group) && probed.insert((it.id, group)));
        let new = Vec::from_iter(new.map(|(library, group)| (library.clone(), group)));
        (!new.is_empty()).then(|| kernel.prober.probe(pid, new, ProbeSet::All))
    }

    pub(super) fn collect_probe_results(&mut self) {
        while let Some(result) = self.kernel.as_ref().and_then(|it| it.prober.results.try_recv().ok()) {
            self.enable_probes(result);
        }
    }

    /// Removes a process's uprobes.
    pub(super) fn detach_probes(&mut self, pid: Pid) -> Option<()> {
        self.processes.get_mut(&pid)?.probed.take()?;
        let kernel = self.kernel.as_mut()?;
        let off = ProcessChange {
            heap_probed: Some(false),
            device_probed: Some(false),
            ..ProcessChange::default()
        };
        kernel.controls.change(pid, off);
        kernel.prober.detach(pid, &ProbeGroup::ALL);
        Some(())
    }

    /// Tells the kernel programs what they must know of a process.
    pub(super) fn configure(&mut self, pid: Pid) -> Option<()> {
        let process = self.processes.get_mut(&pid)?;
        let Some(kernel) = &mut self.kernel else {
            process.is_estimated =
                !self.expects_sampler && process.probed.is_some() && process.memory.is_open();
            return None;
        };
        let is_throttled = self.is_throttled && !process.is_sampled;
        let allocator = process.allocator().filter(|_| is_throttled || process.is_sampled);
        process.is_estimated = is_throttled && allocator.is_some() && process.probed.is_some();
        if is_throttled && allocator.is_none() && process.loaded().any(|library| library.heap.is_some()) {
            let message = "The heap probes have come off, and a program has its own malloc, so only its \
                 mappings are seen from here on. Raise --burst or --budget.";
            self.notices.extend(process.probed.as_ref().map(|_| NoticeCode::HeapUnseen.with(message)));
        }
        let python = process.python.map(|layout| layout.probe).unwrap_or_default();
        let change = ProcessChange {
            python: Some(zerocopy::transmute!(python)),
            allocator: Some(allocator.unwrap_or_default()),
            wanted_sizes: Some(if process.is_estimated { HUGE_SIZES | process.window_sizes } else { 0 }),
            heap_probed: is_throttled.then_some(process.window_sizes != 0),
            ..ProcessChange::default()
        };
        kernel.controls.change(pid, change);
        Some(())
    }

    /// Turns all heap probes off.
    pub(crate) fn throttle(&mut self) {
        self.is_throttled = true;
        self.by_age().into_iter().for_each(|pid| self.close_window(pid));
    }

    /// Turns heap probes on for a window. Returns `None` if the process's heap is not being estimated.
    pub(crate) fn open_window(&mut self, plan: &WindowPlan) -> Option<()> {
        let process = self.processes.get_mut(&plan.pid).filter(|process| process.is_estimated)?;
        process.window_sizes = plan.sizes;
        let has_heap = |library: &Library| library.heap.is_some() || !library.aligned_frees.is_empty();
        let heaps = process.libraries(ProbeGroup::Heap, has_heap);
        self.kernel.as_ref()?.prober.probe(plan.pid, heaps, plan.probe_set);
        self.configure(plan.pid)
    }

    pub(crate) fn close_window(&mut self, pid: Pid) {
        self.processes.entry(pid).and_modify(|process| process.window_sizes = 0);
        self.configure(pid);
        self.kernel.iter().for_each(|kernel| kernel.prober.detach(pid, &[ProbeGroup::Heap]));
    }

    pub(crate) fn open_tensor_window(&mut self, pid: Pid, has_stacks: bool) -> Option<()> {
        let (kernel, process) = self.kernel.as_mut().zip(self.processes.get(&pid))?;
        kernel
            .controls
            .change(pid, ProcessChange { only_totals: Some(!has_stacks), ..ProcessChange::default() });
        let libraries = process.libraries(ProbeGroup::Tensors, |library| !library.gpu.probes.is_empty());
        kernel.prober.probe(pid, libraries, ProbeSet::All);
        Some(())
    }

    /// Turns a process's tensor probes off. From then on they come on only in windows.
    pub(crate) fn close_tensor_window(&mut self, pid: Pid) -> Option<()> {
        let (kernel, process) = self.kernel.as_mut().zip(self.processes.get_mut(&pid))?;
        process.gpus.is_windowed = true;
        process.gpus.contexts.forget_threads();
        process.probed.as_mut()?.retain(|&(_, group)| group != ProbeGroup::Tensors);
        kernel.controls.change(pid, ProcessChange { only_totals: Some(true), ..ProcessChange::default() });
        kernel.prober.detach(pid, &[ProbeGroup::Tensors]);
        Some(())
    }

    /// Asks again for the tensor probes of the processes that should have them all the time.
    pub(crate) fn replace_tensor_probes(&mut self) {
        for process in self.processes.values_mut().filter(|process| !process.gpus.is_windowed) {
            process.probed.iter_mut().for_each(|probed| probed.retain(|it| it.1 != ProbeGroup::Tensors));
            process.stale = true;
        }
    }

    /// Turns the probes that look for a DataLoader's passes off for good, if there are any.
    pub(crate) fn stop_loader_probes(&mut self) {
        if let Some(kernel) = self.kernel.as_ref().filter(|kernel| kernel.is_for_loader && !self.skips_loader)
        {
            self.skips_loader = true;
            self.processes.keys().for_each(|&pid| kernel.prober.detach(pid, &[ProbeGroup::Epoch]));
        }
    }

    /// Turns the probes on pinned tensors off for good, if there are any.
    pub(crate) fn stop_pinned_probes(&mut self) -> Option<()> {
        let mut libraries = self.processes.values().filter(|it| it.has_driver()).flat_map(Process::loaded);
        let are_on =
            !self.skips_pinned && libraries.any(|library| !library.torch_cuda().pinned_probes.is_empty());
        let kernel = self.kernel.as_ref().filter(|_| are_on)?;
        self.skips_pinned = true;
        self.processes.keys().for_each(|&pid| kernel.prober.detach(pid, &[ProbeGroup::Pinned]));
        let message = "To keep to the budget, pinned tensors are no longer followed, and all new pinned memory counts as \
             PyTorch's cache. Raise --budget to get its lines.";
        self.notices.push(NoticeCode::OverBudget.with(message));
        Some(())
    }

    /// Asks for a process's uprobes. Returns whether a [`ProbeResult`] will follow.
    pub(crate) fn probe(&mut self, pid: Pid) -> bool {
        let needs_heap =
            |process: &Process| !process.is_sampled && self.kernel.is_some() && !self.is_throttled;
        let probed =
            self.processes.values().filter(|process| process.probed.is_some() && needs_heap(process));
        if self.processes.get(&pid).is_some_and(needs_heap) && probed.count() >= MAX_PROBED {
            let message = format!(
                "The job has over {MAX_PROBED} processes, and the heaps of the rest are not probed. Attach to a part of it."
            );
            self.notices.push(NoticeCode::HeapUnseen.with(message));
            return false;
        }
        self.processes.entry(pid).and_modify(|process| process.probed = Some(FxHashSet::default()));
        self.rescan(pid).is_some()
    }

    /// Waits until the first probes that were asked for are in place.
    pub(crate) fn await_probes(&mut self) {
        if let Some(result) = self.kernel.as_ref().and_then(|kernel| kernel.prober.results.recv().ok()) {
            self.enable_probes(result);
        }
    }

    fn enable_probes(&mut self, result: ProbeResult) {
        let Some((kernel, process)) = self.kernel.as_mut().zip(self.processes.get(&result.pid)) else {
            return;
        };
        let change = ProcessChange {
            heap_probed: (result.heap && !process.is_sampled && !self.is_throttled).then_some(true),
            device_probed: result.device.then_some(true),
            ..ProcessChange::default()
        };
        kernel.controls.change(result.pid, change);
        if let skipped @ 1.. = result.skipped_functions {
            let message = format!(
                "{} of the name that --epoch-call gives will start no epoch, as there are too many. Choose a rarer name.",
                plural(skipped as u64, "function")
            );
            self.notices.push(NoticeCode::Overflow.with(message));
        }
        // Probes also fail in a process that has ended meanwhile, which needs no notice.
        if !result.failures.is_empty() && !mappings(result.pid).is_empty() {
            let notice =
                |failure| NoticeCode::ProbeFailed.with(format!("Allocations are not seen in {failure}."));
            self.notices.extend(result.failures.into_iter().map(notice));
        }
    }
}
