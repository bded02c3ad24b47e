//! Counts the heaps of the processes whose heap probes are off, as often as that is affordable.

use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use tracer_core::ledger::Atlas;
use tracer_host::process::{Resident, stat};
use tracer_model::{Census, Pid, SizeClass, Tallies, Tally};

use super::chunks::{self, Counter};
use super::{News, Subject, Want, glibc};
use crate::credit::Credit;
use crate::remote::Remote;

const LONGEST_COUNT: Duration = Duration::from_secs(10);
/// Between the counts that no cut asks for.
const PAUSE: Duration = Duration::from_millis(250);
/// After so many failures in a row, a heap is measured only as a whole for a while.
const MAX_FAILURES: u32 = 4;
const RETRY: Duration = Duration::from_secs(60);

/// What is remembered of one program in one process.
struct Heap {
    program: u64,
    memory: Remote,
    /// Where the main heap starts.
    start: Option<u64>,
    bins: Option<u64>,
    counter: Counter,
    failures: u32,
    tried: Instant,
    holes: i64,
}

impl Heap {
    fn new(subject: &Subject) -> Self {
        Self {
            program: subject.started_ns,
            memory: Remote::open(subject.pid),
            start: stat(subject.pid).and_then(|stat| stat.start_brk),
            bins: None,
            counter: Counter::default(),
            failures: 0,
            tried: Instant::now(),
            holes: 0,
        }
    }

    /// Reading a heap would bring its pages back from swap.
    fn can_be_counted(&self, subject: &Subject) -> bool {
        subject.glibc_data.is_some()
            && (self.failures < MAX_FAILURES || self.tried.elapsed() > RETRY)
            && Resident::of(subject.pid).is_some_and(|resident| resident.swapped == 0)
    }

    fn count(&mut self, subject: &Subject, tell: &impl Fn(News)) -> Option<Tallies> {
        let memory = &self.memory;
        self.bins = self.bins.or_else(|| glibc::main_bins(memory, subject.glibc_data?));
        let arenas = glibc::arenas(memory, self.bins?)?;
        let (free, heaps) =
            (glibc::free_chunks(memory, &arenas)?, glibc::heaps(memory, &arenas, self.start?));
        let mut tallies = self.counter.count(memory, &heaps, &free, Instant::now() + LONGEST_COUNT)?;
        let chunks = subject.atlas.chunks().filter(|&(class, _)| class < SizeClass::of(Atlas::HUGE));
        chunks.for_each(|(class, tally)| *tallies.entry(class).or_default() += tally);
        self.holes = free.iter().map(|hole| (hole.end - hole.start).min(1 << 40) as i64).sum();
        let gone = subject.claims.iter().filter(|claim| chunks::is_gone(memory, &free, claim));
        tell(News::Gone(subject.pid, gone.copied().collect()));
        Some(tallies)
    }
}

pub(super) struct Counters {
    heaps: FxHashMap<Pid, Heap>,
    credit: Credit,
    counted: Instant,
}

impl Counters {
    pub(super) fn new() -> Self {
        Self { heaps: FxHashMap::default(), credit: Credit::new(), counted: Instant::now() }
    }

    /// A census for each subject that is estimated. An epoch's end has first call on them.
    /// Without a `want`, they are all empty.
    pub(super) fn take(
        &mut self,
        subjects: &[Subject],
        want: Option<&Want>,
        tell: &impl Fn(News),
    ) -> Vec<Census> {
        let is_due = match want {
            Some(&Want::Footprint { is_needed, .. }) => self.credit.allows(is_needed),
            Some(Want::Copies) => self.counted.elapsed() >= PAUSE && self.credit.allows(false),
            None => false,
        };
        self.counted = if is_due { Instant::now() } else { self.counted };
        let (mut before, heaps) = (std::mem::take(&mut self.heaps), &mut self.heaps);
        let census = |subject: &Subject| {
            let known = before.remove(&subject.pid).filter(|heap| heap.program == subject.started_ns);
            let heap = heaps.entry(subject.pid).or_insert(known.unwrap_or_else(|| Heap::new(subject)));
            let mut tallies = None;
            if is_due && heap.can_be_counted(subject) {
                tallies = heap.count(subject, tell);
                heap.tried = Instant::now();
                heap.failures = if tallies.is_some() { 0 } else { heap.failures + 1 };
            }
            Census { pid: subject.pid, program: subject.started_ns, tallies }
        };
        self.credit.spend(|| subjects.iter().filter(|subject| subject.is_estimated).map(census).collect())
    }

    /// Gives the heaps that cannot be counted the size that a walk has found.
    pub(super) fn complete(
        &self,
        censuses: &mut [Census],
        subjects: &[Subject],
        sizes: &FxHashMap<Pid, u64>,
        tell: &impl Fn(News),
    ) {
        for (census, subject) in
            censuses.iter_mut().zip(subjects.iter().filter(|subject| subject.is_estimated))
        {
            if let Some((heap, &bytes)) = self.heaps.get(&census.pid).zip(sizes.get(&census.pid))
                && census.tallies.is_none()
                && !heap.can_be_counted(subject)
            {
                let mut bytes = bytes as i64;
                if subject.glibc_data.is_some() {
                    tell(News::Uncountable);
                    let huge =
                        subject.atlas.chunks().filter(|&(class, _)| class >= SizeClass::of(Atlas::HUGE));
                    bytes -= huge.map(|(_, tally)| tally.bytes).sum::<i64>();
                }
                census.tallies = Some([(SizeClass::ANY, Tally { bytes, ..Tally::default() })].into());
                tell(News::Counted(vec![census.clone()]));
            }
        }
    }

    /// What a process that is estimated has live, given its resident bytes.
    pub(super) fn live(&self, pid: Pid, resident: u64) -> Option<i64> {
        self.heaps.get(&pid).map(|heap| resident as i64 - heap.holes)
    }
}
