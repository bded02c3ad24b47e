//! Loads the kernel programs for one trace, and holds their maps.
//!
//! Nothing is pinned in the BPF file system, so every probe is removed when the daemon ends, however it ends.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::panic::resume_unwind;
use std::thread::Builder;

use anyhow::{Context, Result, ensure};
use aya::maps::{Array, HashMap, Map, MapData, PerCpuArray};
use aya::programs::perf_event::{PerfEventConfig, PerfEventScope, SamplePolicy, SoftwareEvent};
use aya::programs::{Program, RawTracePoint};
use aya::{Ebpf, EbpfLoader, VerifierLogLevel};
use tracer_common::config::{ProbeSettings, ProcessConfig};
use tracer_model::Pid;
use zerocopy::transmute;

use super::unit_costs::CostCounters;
use super::uprobes::Uprobes;
use super::{btf, multi};
use crate::ipc::requests::{Counts, ProcessChange, Rates};
use crate::kernel_support;
use crate::system::page_bytes;

#[cfg(target_arch = "aarch64")]
static OBJECT: &[u8] = aya::include_bytes_aligned!(concat!(env!("CARGO_MANIFEST_DIR"), "/bpf/aarch64.o"));
#[cfg(target_arch = "x86_64")]
static OBJECT: &[u8] = aya::include_bytes_aligned!(concat!(env!("CARGO_MANIFEST_DIR"), "/bpf/x86_64.o"));

const TRACEPOINTS: [&str; 8] = [
    "sched_process_exit",
    "sched_process_exec",
    "sched_process_fork",
    "sys_enter",
    "sys_exit",
    "page_fault_user",
    "mm_filemap_delete_from_page_cache",
    "mm_filemap_add_to_page_cache",
];
const INITIAL_PID_NAMESPACE: u64 = 0xefff_fffc;
/// The flag that updates a map's entry only if it still exists.
const BPF_EXIST: u64 = 2;

/// The maps through which the daemon configures the kernel programs and reads their counters.
pub(crate) struct Maps {
    settings: ProbeSettings,
    settings_map: Array<MapData, [u8; size_of::<ProbeSettings>()]>,
    processes: HashMap<MapData, Pid, [u8; size_of::<ProcessConfig>()]>,
    losses: PerCpuArray<MapData, u64>,
    cached_pages: PerCpuArray<MapData, i64>,
}

/// Loads the programs and attaches the tracepoints. They report nothing until a process is added.
/// The descriptor is that of the ring of events.
pub(crate) fn load(
    mut settings: ProbeSettings,
    cached_files: u32,
    single_uprobes: bool,
) -> Result<(OwnedFd, Maps, CostCounters, Uprobes)> {
    kernel_support::check_privileges()?;
    settings.kernel = btf::layout()?;
    let namespace =
        std::fs::metadata("/proc/self/ns/pid").context("cannot read /proc/self/ns/pid; mount /proc")?.ino();
    settings.pid_namespace = if namespace == INITIAL_PID_NAMESPACE { 0 } else { namespace as u32 };

    let mut bpf = EbpfLoader::new()
        .btf(None)
        .verifier_log_level(VerifierLogLevel::STATS)
        .map_max_entries("EVENTS", settings.ring_bytes as u32)
        .map_max_entries("CACHED_FILES", cached_files)
        .load(OBJECT)
        .context(
            "the kernel refused leakline's maps. Lockdown or a container's seccomp profile may forbid BPF",
        )?;
    let bound = (!single_uprobes).then(|| multi::Programs::bind(OBJECT, &bpf));
    // The verifier takes most of the time that a trace needs to start, so the programs are loaded side by side.
    let multi = std::thread::scope(|scope| {
        let programs = bpf.programs_mut().filter(|(name, _)| TRACEPOINTS.contains(name));
        let loads =
            programs.map(|(name, program)| Builder::new().spawn_scoped(scope, move || attach(program, name)));
        let loads = loads.collect::<io::Result<Vec<_>>>().context("cannot start a thread")?;
        ensure!(loads.len() == TRACEPOINTS.len(), "the embedded object is incomplete");
        let multi = bound.map(|object| multi::Programs::load(&object?));
        loads.into_iter().try_for_each(|load| load.join().unwrap_or_else(|panic| resume_unwind(panic)))?;
        Ok(multi)
    })?;
    let multi = multi
        .and_then(|loaded| loaded.inspect_err(|error| tracing::info!("no multi-uprobes: {error:#}")).ok());

    let Some(Map::RingBuf(ring)) = bpf.map("EVENTS") else {
        anyhow::bail!("the embedded object has no ring")
    };
    let ring = ring.fd().as_fd().try_clone_to_owned()?;
    let mut maps = Maps {
        settings,
        settings_map: take(&mut bpf, "SETTINGS")?,
        processes: take(&mut bpf, "PROCESSES")?,
        losses: take(&mut bpf, "LOSSES")?,
        cached_pages: take(&mut bpf, "CACHED_PAGES")?,
    };
    maps.write_settings()?;
    Ok((ring, maps, CostCounters(take(&mut bpf, "COSTS")?), Uprobes::new(bpf, multi)?))
}

fn attach(program: &mut Program, name: &str) -> Result<()> {
    let refused = || format!("the kernel refused the program {name}");
    let failed = || format!("cannot attach to the tracepoint {name}; the kernel needs CONFIG_BPF_EVENTS");
    // AArch64 has no tracepoint for page faults, so the kernel's counter of them is used. A kprobe would add
    // a trap to every fault on the machine.
    if let Program::PerfEvent(program) = program {
        program.load().with_context(refused)?;
        let cpus = aya::util::online_cpus().map_err(|(_, error)| error);
        for cpu in cpus.context("cannot list the CPUs; mount /sys")? {
            let faults = PerfEventConfig::Software(SoftwareEvent::PageFaults);
            let scope = PerfEventScope::AllProcessesOneCpu { cpu };
            program.attach(faults, scope, SamplePolicy::Period(1), false).with_context(failed)?;
        }
        return Ok(());
    }
    let program: &mut RawTracePoint = program.try_into()?;
    program.load().with_context(refused)?;
    program.attach(name).map(drop).with_context(failed)
}

fn take<T: TryFrom<aya::maps::Map, Error = aya::maps::MapError>>(bpf: &mut Ebpf, name: &str) -> Result<T> {
    Ok(bpf.take_map(name).with_context(|| format!("the embedded object has no map {name}"))?.try_into()?)
}

impl Maps {
    fn write_settings(&mut self) -> Result<()> {
        let bytes: [u8; size_of::<ProbeSettings>()] = transmute!(self.settings);
        Ok(self.settings_map.set(0, bytes, 0)?)
    }

    pub(super) fn set_rates(&mut self, rates: Rates) {
        self.settings.block_sample_log2 = rates.block_sample_log2;
        self.settings.fault_sample_log2 = rates.fault_sample_log2;
        self.settings.mapping_sample_log2 = rates.mapping_sample_log2;
        self.settings.observe_loaders = rates.observe_loaders.into();
        self.settings.batch_events = rates.batch_events.into();
        // The ledger applies the sampling rates again, so a failure here only costs time.
        let _ = self.write_settings();
    }

    pub(super) fn counts(&self) -> Counts {
        let pages = self.cached_pages.get(&0, 0).map_or(0, |counts| counts.iter().sum::<i64>());
        let losses = |loss| self.losses.get(&(loss as u32), 0).map_or(0, |counts| counts.iter().sum());
        Counts { losses: std::array::from_fn(losses), cached_bytes: pages.max(0) as u64 * page_bytes() }
    }

    pub(crate) fn is_traced(&self, pid: Pid) -> bool {
        self.processes.get(&pid, 0).is_ok()
    }

    /// Starts tracing a process, unless the programs have added it already. Returns false if the map is full.
    pub(crate) fn add_process(&mut self, pid: Pid) -> bool {
        self.is_traced(pid) || self.processes.insert(pid, [0; size_of::<ProcessConfig>()], 0).is_ok()
    }

    /// Changes a process's entry, unless it has ended.
    pub(crate) fn change(&mut self, pid: Pid, change: &ProcessChange) {
        if let Ok(bytes) = self.processes.get(&pid, 0) {
            let mut process: ProcessConfig = transmute!(bytes);
            process.python = change.python.map_or(process.python, |words| transmute!(words));
            process.allocator = change.allocator.unwrap_or(process.allocator);
            process.wanted_sizes = change.wanted_sizes.unwrap_or(process.wanted_sizes);
            process.heap_probed = change.heap_probed.map_or(process.heap_probed, u32::from);
            process.device_probed = change.device_probed.map_or(process.device_probed, u32::from);
            process.only_totals = change.only_totals.map_or(process.only_totals, u32::from);
            let bytes: [u8; size_of::<ProcessConfig>()] = transmute!(process);
            let _ = self.processes.insert(pid, bytes, BPF_EXIST);
        }
    }

    pub(crate) fn remove_process(&mut self, pid: Pid) {
        let _ = self.processes.remove(&pid);
    }

    pub(super) fn remove_all_processes(&mut self) {
        Vec::from_iter(self.processes.keys().flatten()).into_iter().for_each(|pid| self.remove_process(pid));
    }
}
