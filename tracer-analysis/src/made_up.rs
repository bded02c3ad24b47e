//! Makes up the traces of jobs with named sites, for tests.

use tracer_model::*;

use crate::timeline::Timeline;

pub(crate) const MIB: i64 = 1 << 20;

#[derive(Clone, Copy)]
pub(crate) struct Site {
    pub(crate) file: &'static str,
    pub(crate) line: u32,
    pub(crate) function: &'static str,
    pub(crate) source: &'static str,
    pub(crate) caller: &'static str,
    pub(crate) pool: Pool,
}

impl Site {
    pub(crate) const fn new(
        file: &'static str,
        line: u32,
        function: &'static str,
        source: &'static str,
    ) -> Self {
        Self { file, line, function, source, caller: "main", pool: Pool::Heap }
    }
}

/// A job of 100 MiB, whose epochs take a second each.
pub(crate) struct Job {
    pub(crate) timeline: Timeline,
    pools: Vec<Pool>,
    epoch: Epoch,
    unit: i64,
}

impl Job {
    pub(crate) fn new(sites: impl IntoIterator<Item = Site>) -> Self {
        let footprint = Footprint { host_bytes: 100 << 20, ..Footprint::default() };
        let epoch =
            Epoch { clock: Clock::Output, span: Span { footprint, ..Span::default() }, ..Epoch::default() };
        let job = Self { timeline: Timeline::default(), pools: Vec::new(), epoch, unit: MIB };
        let job = job.then(Update::Snapshot(Snapshot { pid: 1, footprint, ..Snapshot::default() }));
        sites.into_iter().zip(StackId::FIRST.0..).fold(job, |mut job, (site, id)| {
            let frame = |function: &str, line| Frame {
                function: Some(function.into()),
                file: Some(site.file.into()),
                line: Some(line),
                source: Some(site.source.into()),
                language: Language::Python,
                ..Frame::default()
            };
            let ids = [2 * id, 2 * id + 1].map(FrameId);
            let frames = ids.into_iter().zip([frame(site.function, site.line), frame(site.caller, 999)]);
            job.pools.push(site.pool);
            let stack = Stack { id: StackId(id), frames: ids.into(), end: StackEnd::Root, device: None };
            job.then(Update::Names(frames.collect(), vec![stack]))
        })
    }

    pub(crate) fn on(mut self, clock: Clock) -> Self {
        self.epoch.clock = clock;
        self
    }

    /// Has gains count in blocks of this size, rather than in MiB.
    pub(crate) fn in_units_of(self, unit: i64) -> Self {
        Self { unit, ..self }
    }

    pub(crate) fn then(mut self, update: Update) -> Self {
        self.timeline.apply(&update);
        self
    }

    /// In each, every site gains its number of MiB.
    pub(crate) fn epochs(self, count: usize, gains: &[i64]) -> Self {
        self.lasting(1.0, count, gains)
    }

    pub(crate) fn lasting(mut self, seconds: f64, count: usize, gains: &[i64]) -> Self {
        for _ in 0..count {
            let delta = |((&blocks, &pool), id)| Delta {
                pid: 1,
                stack: StackId(id),
                pool,
                class: SizeClass::NONE,
                amount: Amount { bytes: blocks * self.unit, blocks, replaced: 0 },
                sampled: false,
            };
            let span = &mut self.epoch.span;
            span.deltas = gains.iter().zip(&self.pools).zip(StackId::FIRST.0..).map(delta).collect();
            let in_ram = span.deltas.iter().filter(|delta| delta.pool.is_in_ram());
            let host_bytes =
                span.footprint.host_bytes.saturating_add_signed(in_ram.map(|it| it.amount.bytes).sum());
            span.footprint = Footprint { host_bytes, peak_bytes: host_bytes, ..Footprint::default() };
            span.end_seconds += seconds;
            self.epoch.index += 1;
            self.timeline.apply(&Update::Epoch(self.epoch.clone()));
        }
        self
    }

    pub(crate) fn end(self) -> Timeline {
        self.then(Update::End(Ending::Done)).timeline
    }
}
