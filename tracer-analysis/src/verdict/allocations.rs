//! Judges live allocations, site by site.

use tracer_model::blame::file_name;
use tracer_model::units::bytes;
use tracer_model::{Amount, Memory, Pool};

use super::{Judge, Judged};
use crate::report::{Cause, Verdict};
use crate::sites::{Group, Kind, Site};
use crate::trend::{self, Growth, MIN_EPOCHS, MIN_GROWTH, Shape, Slope};

/// A leak below this share of the job's, and below [`MIN_GROWTH`], is not listed.
const MINOR_SHARE: f64 = 0.02;
/// About what one sample stands for at a busy site. The error of its estimate is the root of that times its size.
const SAMPLE_BYTES: f64 = 64.0 * 1024.0;
/// A rise of so many errors is no luck.
const LUCKY_ERRORS: f64 = 4.0;

/// Drops minor sites, unless they are most of the leak.
fn drop_minor(sites: &mut Vec<Judged<'_>>, is_minor: impl Fn(&Judged<'_>) -> bool) {
    let balance: f64 =
        sites.iter().map(|site| if is_minor(site) { -site.gained() } else { site.gained() }).sum();
    sites.retain(|site| balance < 0.0 || !is_minor(site));
}

fn is_among(group: &Group<'_>, findings: &[Judged<'_>]) -> bool {
    findings.iter().any(|finding| finding.group.is_some_and(|other| other.site == group.site))
}

impl<'a> Judge<'a> {
    fn levels(&self, groups: &[&Group<'_>]) -> Vec<f64> {
        self.boundaries.levels(groups.iter().flat_map(|group| group.histories()), Amount::growth)
    }

    fn at_site(&self, group: &'a Group<'a>, memory: Memory, levels: &[f64], shape: Shape) -> Judged<'a> {
        let verdict = match shape {
            Shape::Growing(_) => Verdict::Leak,
            Shape::Filled { .. } => Verdict::Bounded,
            Shape::Flat | Shape::Unsettled { .. } => Verdict::Inconclusive,
        };
        let cause = if group.site == Site::Arenas { Cause::PythonObjects } else { Cause::Allocations };
        Judged { group: Some(group), memory, ..self.finding(verdict, cause, levels, shape) }
    }

    /// Whether a site may be a full cache of uneven entries: its bytes can then rise for long by chance.
    fn may_wander(&self, group: &Group<'_>) -> bool {
        let mut total = Amount::default();
        group.histories().for_each(|history| total += history.change(&self.boundaries.span()));
        let blocks = || self.boundaries.levels(group.histories(), |amount| amount.blocks);
        matches!(group.site, Site::Sized(_))
            || total.replaced > total.bytes / 2
            || !matches!(trend::classify(&blocks()), Shape::Growing(_))
    }

    /// What a rising site does, if its rise may be the luck of the draw. Blocks that are replaced are sampled
    /// afresh, so their estimate drifts while the job's RAM stays level.
    fn but_for_luck(&self, group: &Group<'_>, levels: &[f64]) -> Option<Shape> {
        let is_sampled = group.kind == Kind::Allocated(Memory::Host) && group.is_sampled();
        let since = self.level_since.filter(|_| is_sampled)?;
        let (&[first, second, .., last], tail @ &[full, _, ..]) = (levels, levels.get(since..)?) else {
            return None;
        };
        if last - second < LUCKY_ERRORS * trend::largest_drop(levels) {
            return Some(Shape::Flat);
        }
        // The rise of a buffer as it filled says nothing of what has followed.
        let (bytes, drift, rest) = (full - first, last - full, tail.len() - 1);
        let (fall, ram) = (trend::largest_drop(tail), &self.host[since..]);
        let is_disproved = ram.iter().all(|level| (level - ram[0]).abs() < drift / 2.0);
        let is_luck = (fall > 0.0 || is_disproved)
            && (drift < LUCKY_ERRORS * (bytes * SAMPLE_BYTES).sqrt().max(fall)
                || !trend::outruns_wandering(tail));
        (is_luck && drift / (rest as f64) < bytes / since as f64 / 2.0)
            .then_some(Shape::Filled { bytes, rest })
    }

    /// What a site does, if the last boundary only caught it in the middle of a step. No later level can show
    /// that, so it must take and give back as much in most epochs, and have been caught at it before.
    fn but_for_last_step(&self, group: &Group<'_>, levels: &[f64]) -> Option<Shape> {
        let (&last, earlier) = levels.split_last()?;
        let &before = earlier.last()?;
        let key = (Kind::Clue(Pool::AtPeak), group.site);
        let at_peak = self.groups.binary_search_by_key(&key, |other| (other.kind, other.site)).ok()?;
        let taken = self.levels(&[&self.groups[at_peak]]);
        let given_back = (taken.windows(2).zip(earlier.windows(2)))
            .map(|(taken, level)| taken[1] - taken[0] - (level[1] - level[0]).max(0.0));
        let most = trend::median(given_back.collect()).min(10.0 * trend::largest_drop(earlier));
        let shape = trend::classify(&[earlier, &[before.min(last)]].concat());
        (last - before <= most && matches!(shape, Shape::Flat | Shape::Filled { .. })).then_some(shape)
    }

    /// Whether a site's rise in its last `rest` epochs, though too noisy to be firm, is most of one that RAM goes on making.
    fn may_still_grow(&self, group: &Group<'_>, levels: &[f64], rest: usize) -> bool {
        let rise = |levels: &[f64]| levels[levels.len() - 1] - levels[levels.len() - 1 - rest];
        group.kind == Kind::Allocated(Memory::Host)
            && self.level_since.is_none()
            && rise(levels).min(rise(&self.host)) >= MIN_GROWTH
            && rise(levels) > rise(&self.host) / 2.0
    }

    /// What a site does, and whether a rise of its was put down to chance.
    fn shape_of(&self, group: &Group<'_>, memory: Memory, levels: &[f64]) -> (Shape, bool) {
        let seen = match trend::classify(levels) {
            shape @ Shape::Unsettled { slowing: false, .. } if memory == Memory::Host => {
                self.but_for_last_step(group, levels).unwrap_or(shape)
            }
            shape => shape,
        };
        let is_rising = matches!(seen, Shape::Growing(_) | Shape::Unsettled { .. });
        let lucky = is_rising.then(|| self.but_for_luck(group, levels)).flatten();
        let unsettled = |bytes| Shape::Unsettled { bytes, slowing: false };
        let shape = match lucky.unwrap_or(seen) {
            Shape::Growing(growth) if !trend::outruns_wandering(levels) && self.may_wander(group) => {
                return (unsettled(growth.total), growth.total >= MIN_GROWTH);
            }
            Shape::Growing(growth) if !group.site.is_named() && self.may_be_in_flight(&[group], growth) => {
                unsettled(growth.total)
            }
            Shape::Growing(growth) if group.is_sampled() => Shape::Growing(trend::with_drift(growth, levels)),
            Shape::Filled { bytes, rest } if self.may_still_grow(group, levels, rest) => unsettled(bytes),
            shape => shape,
        };
        (shape, lucky.is_some())
    }

    /// Judges the sites of one kind of memory.
    pub(super) fn weigh_allocations(&mut self, memory: Memory) {
        let mut groups: Vec<_> =
            self.groups.iter().filter(|group| group.kind == Kind::Allocated(memory)).collect();
        let (mut growing, mut settled, mut draining) = (Vec::new(), Vec::new(), 0.0);
        let mut has_wandered = false;
        for &group in &groups {
            let levels = self.levels(&[group]);
            let falling: Vec<f64> = levels.iter().map(|level| -level).collect();
            if let Shape::Growing(growth) = trend::classify(&falling) {
                draining += growth.slope.rate;
            }
            if group.site == Site::Older {
                continue;
            }
            let (shape, wanders) = self.shape_of(group, memory, &levels);
            has_wandered |= wanders;
            let sites = match shape {
                Shape::Flat => continue,
                Shape::Growing(_) => &mut growing,
                _ => &mut settled,
            };
            sites.push(self.at_site(group, memory, &levels, shape));
        }
        let idle: Vec<_> = growing.extract_if(.., |site| self.is_address_space_only(site)).collect();
        groups.retain(|group| !is_among(group, &idle));
        let net = self.levels(&groups);
        let rate: f64 = growing.iter().map(Judged::rate).sum();
        let gained: f64 = growing.iter().map(Judged::gained).sum();
        let net_growth = match trend::classify(&net) {
            Shape::Growing(growth) if growth.total >= MIN_GROWTH => Some(growth),
            _ => None,
        };
        let outgrows_what_is_freed = net_growth.is_some() && trend::outruns_wandering(&net);
        if gained >= MIN_GROWTH && draining > 0.75 * rate && !outgrows_what_is_freed {
            self.remarks.push(format!(
                "Some sites gain {} per epoch, but as much is freed elsewhere: new memory is replacing old.",
                bytes(rate as i64)
            ));
        } else if gained >= MIN_GROWTH {
            drop_minor(&mut growing, |site| site.gained() < MIN_GROWTH && site.rate() < MINOR_SHARE * rate);
            self.confirm(memory, rate, growing);
        } else if let Some(growth) = net_growth
            && is_scattered(&settled, growth)
            && (!has_wandered || trend::outruns_wandering(&net))
            && !self.may_be_in_flight(&groups, growth)
        {
            let sites = self.share_out(&groups, memory, &net, growth);
            settled.retain(|other| !other.group.is_some_and(|group| is_among(group, &sites)));
            self.confirm(memory, growth.slope.rate, sites);
        } else if gained >= MIN_GROWTH / 16.0 {
            let fastest =
                growing.iter().max_by(|a, b| a.rate().total_cmp(&b.rate())).and_then(|site| site.group);
            let place = match fastest.map(|group| group.site) {
                Some(Site::Line(file, line)) => format!(", most at {}:{line}", file_name(file)),
                Some(Site::Arenas) => ", most in small Python objects".into(),
                _ => String::new(),
            };
            self.remarks.push(format!(
                "Live memory creeps up by {} per epoch{place}. That is too little to judge; a longer trace would tell.",
                bytes(rate as i64)
            ));
        }
        // A site that only took over what another gave up has not made the job larger.
        let larger = net.first().zip(net.last()).map_or(0.0, |(first, last)| last - first);
        settled
            .iter_mut()
            .filter(|site| self.still_makes_objects(site))
            .for_each(|site| site.verdict = Verdict::Inconclusive);
        settled.retain(|site| {
            site.gained() >= MIN_GROWTH && larger >= site.gained().min(2.0 * MIN_GROWTH) / 2.0
        });
        // Nor has one that was caught in the middle of a step, in a job that is level after its first epoch.
        if net.len() > MIN_EPOCHS && trend::classify(&net[1..]) == Shape::Flat {
            settled.retain(|site| site.verdict != Verdict::Inconclusive);
        }
        self.list(settled);
    }

    /// Whether a site that seems to have stopped goes on filling arenas. The table of a growing dict
    /// rests between doublings, while its keys pile up.
    fn still_makes_objects(&self, site: &Judged<'_>) -> bool {
        let (Shape::Filled { rest, .. }, Some(own)) = (site.shape, site.group) else { return false };
        let points = self.boundaries.points[self.boundaries.epochs() - rest] + 1..site.points.end;
        let gains = |kind, site| {
            let group = self.groups.iter().find(|group| group.kind == kind && group.site == site);
            group.is_some_and(|group| group.gain(&points) >= MIN_GROWTH / 8.0)
        };
        gains(Kind::Clue(Pool::ObjectPages), own.site) && gains(Kind::Allocated(Memory::Host), Site::Arenas)
    }

    /// Lists sites. Arenas go to the lines that first wrote to their pages.
    fn list(&mut self, sites: Vec<Judged<'a>>) {
        for site in sites {
            let is_arenas = site.cause == Cause::PythonObjects;
            self.findings.extend(if is_arenas { self.by_clue(site, Pool::ObjectPages) } else { vec![site] });
        }
    }

    /// Shares out a leak that is regular only in its sum, as when a pool grows for whichever line asks next.
    fn share_out(
        &self,
        groups: &[&'a Group<'a>],
        memory: Memory,
        levels: &[f64],
        net: Growth,
    ) -> Vec<Judged<'a>> {
        let gain = |group: &Group<'_>| group.gain(&self.boundaries.span());
        let all: f64 = groups.iter().map(|group| gain(group).max(0.0)).sum();
        let shares = groups.iter().map(|&group| (group, gain(group) / all));
        let judged = |(group, share): (_, f64)| {
            let slope = Slope { rate: net.slope.rate * share, low: 0.0, high: net.slope.high };
            self.at_site(
                group,
                memory,
                levels,
                Shape::Growing(Growth { slope, total: net.total * share, ..net }),
            )
        };
        let mut sites: Vec<_> =
            shares.filter(|&(group, share)| group.site != Site::Older && share > 0.0).map(judged).collect();
        drop_minor(&mut sites, |site| site.gained() < MINOR_SHARE * net.total);
        sites
    }

    /// Mappings take no RAM until they are touched, and `madvise` can empty them again.
    fn is_address_space_only(&mut self, site: &Judged<'_>) -> bool {
        let gained = |pool| {
            let parts = site.group.iter().flat_map(|group| &group.parts).filter(|part| part.pool == pool);
            parts.map(|part| part.history.change(&site.points).growth() as f64).sum::<f64>()
        };
        let spread = self.host.iter().copied().fold(0.0, f64::max)
            - self.host.iter().copied().fold(f64::INFINITY, f64::min);
        let idle = gained(Pool::Mapping) > gained(Pool::Heap).max(0.0)
            && site.gained() >= MIN_GROWTH
            && spread < site.gained() / 4.0
            && !matches!(trend::classify(&self.host), Shape::Growing(growth) if growth.total >= MIN_GROWTH);
        if idle {
            let rate = bytes(site.rate() as i64);
            self.remarks
                .push(format!("Mappings gain {rate} of address space per epoch, but it is not using RAM."));
        }
        idle
    }

    /// Accepts leaks, unless the ledger may have missed their frees and the kernel's or the framework's figures disagree.
    fn confirm(&mut self, memory: Memory, rate: f64, mut sites: Vec<Judged<'a>>) {
        let resident =
            if memory == Memory::Device { self.counted_on_devices() } else { trend::slope(&self.host).rate };
        let agrees = resident >= rate / 2.0;
        if self.ledger_incomplete && !agrees {
            sites.iter_mut().for_each(|site| site.verdict = Verdict::Inconclusive);
            self.doubts.push(format!(
                "Allocations seem to grow by {} per epoch, but frees may have been missed and the job's measured memory \
                 does not confirm it. Trace it again from its start with `leakline run`.",
                bytes(rate as i64)
            ));
        } else if !agrees && memory != Memory::Device {
            self.remarks.push(format!(
                "RAM in use grows by only {} per epoch so far: the leaked blocks fill free heap, or are not all touched yet.",
                bytes(resident.max(0.0) as i64)
            ));
        }
        self.list(sites);
    }
}

/// Whether net growth is more than a few buffers that fill one after another.
fn is_scattered(settled: &[Judged<'_>], net: Growth) -> bool {
    settled.iter().map(Judged::gained).filter(|&gained| gained >= MIN_GROWTH).sum::<f64>() < net.total / 2.0
}
