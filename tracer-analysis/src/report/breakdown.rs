//! Reconciles the job's growth with its causes.

use serde::Serialize;
use tracer_model::{Causes, Pool, cause_names};

use crate::boundaries::Boundaries;
use crate::trend::{self, Estimator};

/// Bytes per epoch, by cause. The other fields sum to `growth`.
#[derive(Debug, Default, Serialize)]
pub struct Breakdown {
    /// The job's PSS and swap, with the page cache that it caused.
    pub growth: i64,
    /// Blocks from the malloc family.
    pub live_heap: i64,
    /// Free chunks that glibc keeps in RAM.
    pub allocator_slack: i64,
    /// The heap of an allocator whose free lists cannot be read.
    pub opaque_heap: i64,
    /// CPython's arenas of small objects.
    pub python_objects: i64,
    /// Other private mappings.
    pub mappings: i64,
    /// Shared memory.
    pub shared: i64,
    /// Stacks.
    pub thread_stacks: i64,
    /// Forked processes' own copies of their parents' pages.
    pub copy_on_write: i64,
    /// Pages of mapped files.
    pub mapped_files: i64,
    /// Pages in swap.
    pub swap: i64,
    /// Page cache beyond the mapped files.
    pub page_cache: i64,
    /// What is left.
    pub unexplained: i64,
}

impl Breakdown {
    pub(super) fn of(boundaries: &Boundaries<'_>) -> Self {
        let walked = boundaries
            .at()
            .enumerate()
            .filter_map(|(index, point)| Some((index, point.footprint, point.footprint.causes?)));
        let walked: Vec<_> = walked.collect();
        let mut breakdown = if walked.len() >= boundaries.points.len().clamp(2, 3) {
            let totals: Vec<_> = walked
                .iter()
                .map(|(index, footprint, _)| (*index as f64, footprint.host_bytes as f64))
                .collect();
            let estimator = Estimator::for_total(&totals);
            let rate = |cause: fn(&Causes) -> u64| estimator.rate(|at| cause(&walked[at].2) as f64) as i64;
            let files: Vec<_> =
                walked.iter().map(|(index, _, causes)| (*index as f64, causes.mapped_files as f64)).collect();
            let mapped_files = Estimator::for_total(&files).rate(|at| files[at].1) as i64;
            Self {
                growth: (estimator.rate(|at| totals[at].1) as i64).saturating_add(mapped_files),
                live_heap: rate(|causes| causes.live_heap),
                allocator_slack: rate(|causes| causes.allocator_slack),
                opaque_heap: rate(|causes| causes.opaque_heap),
                python_objects: rate(|causes| causes.python_objects),
                mappings: rate(|causes| causes.mappings),
                shared: rate(|causes| causes.shared),
                thread_stacks: rate(|causes| causes.thread_stacks),
                copy_on_write: rate(|causes| causes.copy_on_write),
                swap: rate(|causes| causes.swap),
                mapped_files,
                ..Self::default()
            }
        } else {
            Self::from_ledger(boundaries)
        };
        let cache = trend::slope(&boundaries.measured(|footprint| footprint.page_cache_bytes)).rate as i64;
        // The kernel's evictions are not the job's doing, and must not hide its growth.
        breakdown.page_cache = cache.saturating_sub(breakdown.mapped_files.max(0)).max(0);
        breakdown.growth = breakdown.growth.saturating_add(breakdown.page_cache);
        breakdown.unexplained =
            breakdown.causes().iter().fold(breakdown.growth, |rest, (_, rate)| rest.saturating_sub(*rate));
        breakdown
    }

    /// For a job too large to walk at enough boundaries.
    fn from_ledger(boundaries: &Boundaries<'_>) -> Self {
        let rate = |pool| trend::slope(&boundaries.live(|other| other == pool)).rate as i64;
        let [live_heap, python_objects, mappings, shared] =
            [Pool::Heap, Pool::Arena, Pool::Mapping, Pool::Shared].map(rate);
        let growth = trend::slope(&boundaries.measured(|footprint| footprint.host_bytes)).rate as i64;
        Self { growth, live_heap, python_objects, mappings, shared, ..Self::default() }
    }

    pub(super) fn rates_mut(&mut self) -> [&mut i64; 13] {
        [
            &mut self.growth,
            &mut self.live_heap,
            &mut self.allocator_slack,
            &mut self.opaque_heap,
            &mut self.python_objects,
            &mut self.mappings,
            &mut self.shared,
            &mut self.thread_stacks,
            &mut self.copy_on_write,
            &mut self.mapped_files,
            &mut self.swap,
            &mut self.page_cache,
            &mut self.unexplained,
        ]
    }

    /// Each cause, in words.
    pub fn causes(&self) -> [(&'static str, i64); 11] {
        [
            (cause_names::LIVE_HEAP, self.live_heap),
            (cause_names::HOLES, self.allocator_slack),
            (cause_names::OPAQUE_HEAP, self.opaque_heap),
            (cause_names::PYTHON_OBJECTS, self.python_objects),
            (cause_names::MAPPINGS, self.mappings),
            (cause_names::SHARED, self.shared),
            (cause_names::THREAD_STACKS, self.thread_stacks),
            (cause_names::COPY_ON_WRITE, self.copy_on_write),
            (cause_names::MAPPED_FILES, self.mapped_files),
            (cause_names::SWAP, self.swap),
            (cause_names::PAGE_CACHE, self.page_cache),
        ]
    }
}
