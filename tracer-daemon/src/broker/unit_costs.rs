//! Measures what a probe costs on this machine, by probing three empty functions of the daemon's own.
//!
//! Overhead is counted traps times these costs. The job's system time is too coarse, and faults swamp it.

use std::arch::naked_asm;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use aya::maps::{MapData, PerCpuArray};
use tracer_analysis::stats::median;
use tracer_common::event::{Call, Cost};

use super::uprobes::{ProbeLink, Uprobes};
use crate::kernel_support;
use crate::libraries::code_map::Libraries;
use crate::libraries::probes::Probe;
use crate::process::view::FsView;
use crate::system::thread_seconds;

const CALLS: u32 = 100;
const ROUNDS: usize = 7;
/// A trap in a real job costs this many times more: its program has work to do, and it disturbs the caches.
const JOB_FACTOR: f64 = 1.6;

/// The costs of probes depend only on the machine, so all traces share one measurement.
static MEASURED: OnceLock<UnitCosts> = OnceLock::new();

/// One trace's counts of each [`Cost`]: first for all probes, and then for those beneath caching allocators.
pub(crate) struct CostCounters(pub(super) PerCpuArray<MapData, u64>);

impl CostCounters {
    /// Returns [`crate::ipc::requests::Spending::seconds`].
    pub(super) fn seconds(&self) -> [f64; 2] {
        let unit = MEASURED.get().copied().unwrap_or_default();
        let count = |index: u32| self.0.get(&index, 0).map_or(0, |counts| counts.iter().sum::<u64>()) as f64;
        let seconds = |first| (first..).zip(unit.0).map(|(index, cost)| cost * count(index)).sum::<f64>();
        let on_tensors = seconds(Cost::COUNT);
        [seconds(0) - on_tensors, on_tensors]
    }
}

/// The seconds that one unit of each [`Cost`] takes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct UnitCosts([f64; Cost::COUNT as usize]);

impl Default for UnitCosts {
    /// The costs on a slow machine, which are used until the real ones are measured.
    fn default() -> Self {
        Self([2.5e-6, 8e-6, 1.5e-6, 1e-9])
    }
}

/// Chooses a naked function's instructions: the first list on x86-64, and the second on AArch64.
macro_rules! per_processor {
    ([$($x86:literal),+], [$($arm:literal),+]) => {
        std::cfg_select! {
            target_arch = "x86_64" => { naked_asm!($($x86),+) }
            _ => { naked_asm!($($arm),+) }
        }
    };
}

#[unsafe(naked)]
extern "C" fn emulated() {
    per_processor!(["push rax", "pop rax", "ret"], ["adr x9, .", "ret"])
}

#[unsafe(naked)]
extern "C" fn stepped() {
    per_processor!(["mov rax, rdi", "ret"], ["mov x9, x0", "ret"])
}

#[unsafe(naked)]
extern "C" fn returning() {
    per_processor!(["push rcx", "pop rcx", "ret"], ["adr x10, .", "ret"])
}

impl UnitCosts {
    /// Measures the costs, unless that has been tried. Returns the test probes' links, because dropping them is slow.
    pub(crate) fn measure_once(uprobes: &mut Uprobes) -> Option<Vec<ProbeLink>> {
        let pid = std::process::id();
        static IS_TRIED: AtomicBool = AtomicBool::new(false);
        (!IS_TRIED.swap(true, Ordering::Relaxed) && !kernel_support::hits_seccomp_bug(pid)).then_some(())?;
        let functions: [(extern "C" fn(), Call); 3] =
            [(emulated, Call::Free), (stepped, Call::Free), (returning, Call::Malloc)];
        let code = Libraries::default().scan(pid, &Arc::new(FsView::of(pid)?));
        let region = code.find(functions[0].0 as usize as u64)?;
        let module = &region.library.module;
        let probe = |(function, call): (extern "C" fn(), Call)| {
            let offset = module.file_offset((function as usize as u64).wrapping_sub(region.bias))?;
            Some(Probe { offset, call, row: 0, is_stepped: false }.point())
        };
        let probes = functions.into_iter().map(probe).collect::<Option<Vec<_>>>()?;
        let links = uprobes.attach(pid, module.file(), &probes).ok()?;
        let [trap, step, both] = functions.map(|(function, _)| {
            let round = |_| {
                let began = thread_seconds();
                (0..CALLS).for_each(|_| function());
                (thread_seconds() - began) / f64::from(CALLS)
            };
            median((0..ROUNDS).map(round).collect()) * JOB_FACTOR
        });
        let costs = Self([trap, step, (both - trap).max(trap / 4.0), 1e-9]);
        tracing::info!("{costs:?}");
        let _ = MEASURED.set(costs);
        Some(links)
    }
}
