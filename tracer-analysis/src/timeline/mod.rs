//! Folds a trace's updates into the history from which reports are made.

pub(crate) mod attribution;
mod compaction;
pub(crate) mod history;
mod names;
pub(crate) mod site;

use std::borrow::Borrow;
use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::ops::Range;

use tracer_model::{
    Clock, Counters, Delta, DeviceOom, Ending, HolderSearch, Member, Notice, NoticeCode, Overhead, Pid, Pool,
    SearchResult, SizeClass, Snapshot, Span, StackId, Update, merge,
};

use crate::constants::SHUTDOWN_SECONDS;
use attribution::ClassHistories;
use history::EpochRange;
pub(crate) use history::{EpochEnd, Histories, History, Point};
pub use names::Names;

/// At most this many deltas are kept: about 800 MiB, or a week of one-second epochs with thirty each.
const MAX_DELTAS: usize = 26_000_000;
const MAX_NOTICES: usize = 200;
const MAX_MEMBERS: usize = 1_000_000;
/// At most this many kills, roles and searches are listed.
const MAX_LISTED: usize = 1024;
const MAX_OOMS: usize = 8;

/// The start of a run, which is not to be judged.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum WarmUp {
    Epochs(usize),
    Seconds(f64),
}

/// All that a trace has said so far.
#[derive(Default)]
pub struct Timeline {
    pub(crate) snapshot: Snapshot,
    /// The frames and stacks that the deltas refer to.
    pub names: Names,
    pub(crate) points: Vec<Point>,
    /// The point at which warm-up is over.
    pub(crate) first_judged: usize,
    /// Up to this point the deltas of neighbouring points have been merged, to save memory.
    pub(crate) compacted: usize,
    /// The number of old points that have been folded into the first, to save memory.
    pub(crate) folded: u64,
    pub(crate) selected: Option<EpochRange>,
    histories: Histories,
    counted: BTreeMap<Pool, ClassHistories>,
    /// The counted classes attributed to stacks, computed when first needed.
    estimated: OnceCell<Histories>,
    pub(crate) overhead: Option<Overhead>,
    /// The sum of the running epoch's ticks, which the epoch will repeat.
    tick_deltas: Vec<Delta>,
    deltas: usize,
    pub(crate) dropped_updates: u64,
    pub(crate) counters: Counters,
    pub(crate) notices: Vec<Notice>,
    /// Each process, with the point at which it joined.
    members: BTreeMap<Pid, (usize, Member)>,
    /// The processes that were killed for memory, each with the last point before that.
    pub(crate) kills: Vec<(Pid, usize)>,
    /// The latest failed allocations, each with the last point before it.
    pub(crate) device_ooms: Vec<(DeviceOom, usize)>,
    pub(crate) dropped_ooms: u64,
    /// The latest search for each stack and pool, oldest first.
    pub(crate) searches: Vec<HolderSearch>,
    pub(crate) ending: Option<Ending>,
}

impl<U: Borrow<Update>> FromIterator<U> for Timeline {
    fn from_iter<I: IntoIterator<Item = U>>(updates: I) -> Self {
        let mut timeline = Self::default();
        updates.into_iter().for_each(|update| timeline.apply(update.borrow()));
        timeline
    }
}

impl Timeline {
    /// Returns a timeline that keeps only the site of each stack. That is enough for verdicts, and far
    /// smaller.
    pub fn sites_only() -> Self {
        Self { names: Names::sites_only(), ..Self::default() }
    }

    pub fn apply(&mut self, update: &Update) {
        match update {
            Update::Snapshot(snapshot) => {
                self.snapshot = snapshot.clone();
                let footprint = snapshot.footprint;
                self.points.push(Point { footprint, is_boundary: true, ..Point::default() });
            }
            Update::Names(frames, stacks) => {
                self.dropped_updates += u64::from(!self.names.add(frames, stacks))
            }
            Update::Tick(span) => {
                self.tick_deltas = merge(self.tick_deltas.iter().chain(&span.deltas).copied());
                self.add_point(span, &span.deltas, None, false);
            }
            Update::Epoch(epoch) => {
                let repeated = self.tick_deltas.drain(..).map(Delta::negated);
                let rest = merge(epoch.span.deltas.iter().copied().chain(repeated));
                let end = (epoch.index > 0).then(|| EpochEnd {
                    label: epoch.label.clone(),
                    planned: epoch.planned,
                    clock: epoch.clock,
                    piled_bytes: epoch.piled_bytes,
                    device_piled_bytes: epoch.device_piled_bytes,
                    timings: epoch.timings.clone(),
                });
                if end.is_some() && !epoch.clock.is_synthetic() {
                    // The job has epochs after all, and was only slow to start.
                    self.notices.retain(|notice| notice.code != NoticeCode::NoEpochs);
                }
                self.add_point(&epoch.span, &rest, end, true);
            }
            Update::Notice(_) if self.notices.len() >= MAX_NOTICES => self.dropped_updates += 1,
            Update::Notice(notice) => self.notices.push(notice.clone()),
            Update::Member(member) => {
                self.prune_members(MAX_MEMBERS);
                self.members.insert(member.pid, (self.points.len(), member.clone()));
            }
            Update::Killed(_) if self.kills.len() >= MAX_LISTED || !self.has_started() => {
                self.dropped_updates += 1
            }
            Update::Killed(pid) => self.kills.push((*pid, self.points.len() - 1)),
            Update::DeviceOom(_) if !self.has_started() => self.dropped_updates += 1,
            Update::DeviceOom(oom) => {
                self.device_ooms.push((*oom, self.points.len() - 1));
                self.dropped_ooms +=
                    self.device_ooms.drain(..self.device_ooms.len().saturating_sub(MAX_OOMS)).count() as u64;
            }
            Update::Search(search) => {
                self.searches.retain(|other| (other.stack, other.pool) != (search.stack, search.pool));
                self.searches.push(search.clone());
                self.searches.drain(..self.searches.len().saturating_sub(MAX_LISTED));
            }
            Update::End(ending) => self.ending = Some(*ending),
        }
    }

    fn add_point(&mut self, span: &Span, deltas: &[Delta], epoch: Option<EpochEnd>, is_boundary: bool) {
        let index = self.points.len() as u32;
        self.points.push(Point {
            seconds: span.end_seconds,
            delay_seconds: span.overhead.map_or(0.0, |it| it.delay_seconds),
            footprint: span.footprint,
            step: span.step,
            devices: span.devices.clone(),
            has_unread_cache: span.has_unread_cache,
            tensor_readings: span.tensor_readings,
            has_old_census: span.has_old_census,
            processes: span.processes.clone(),
            max_sample_bytes: span.max_sample_bytes,
            epoch,
            is_boundary,
        });
        (self.counters, self.overhead) = (span.counters, span.overhead);
        self.estimated.take();
        self.deltas += deltas.len() + self.points[index as usize].size_in_deltas();
        for delta in deltas {
            let Delta { pid, stack, pool, class, .. } = *delta;
            let is_estimated = |&(own, hint): &_| pool == own || pool == Pool::Hint(hint);
            let history = match Pool::ESTIMATED.into_iter().find(is_estimated) {
                Some((own, hint)) if pool == Pool::Hint(hint) => {
                    self.counted.entry(own).or_default().kept.entry((class, pid, stack)).or_default()
                }
                Some(_) if class != SizeClass::NONE => {
                    self.counted.entry(pool).or_default().classes.entry((class, pid)).or_default()
                }
                _ => self.histories.entry((stack, pool, pid)).or_default(),
            };
            match history.changes.last_mut() {
                Some((point, amount)) if *point == index => *amount += delta.amount,
                _ => history.changes.push((index, delta.amount)),
            }
            history.sampled |= delta.sampled;
        }
        self.compact(MAX_DELTAS);
    }

    /// Returns every history, the estimated ones last.
    pub(crate) fn histories(&self) -> impl Iterator<Item = (&(StackId, Pool, Pid), &History)> {
        let attribute = || {
            self.counted.iter().flat_map(|(&pool, counted)| counted.attribute(&self.names, pool)).collect()
        };
        self.histories.iter().chain(self.estimated.get_or_init(attribute))
    }

    /// Returns whether the heap has no probes, so that it is only counted by size.
    pub(crate) fn uses_census(&self) -> bool {
        self.overhead.is_some_and(|it| it.estimated_since.is_some())
    }

    /// Returns whether probes, the sampler or censuses tell anything about the blocks on the heap.
    pub(crate) fn sees_blocks(&self) -> bool {
        !self.snapshot.is_proc_only() || self.uses_census()
    }

    /// Returns how many points are judged. Points after a kill are not, unless the job long outlives the
    /// kill.
    pub(crate) fn judged_points(&self) -> usize {
        if let Some(EpochRange { points, skipped: [_, (1..)], .. }) = &self.selected {
            return points[points.len() - 1] + 1;
        }
        let end = self.points.last().map_or(0.0, |point| point.seconds);
        let mut kills = self.kills.iter().map(|&(_, point)| point);
        let death = kills.find(|&point| end < 2.0 * self.points[point].seconds + 60.0);
        death.map_or(self.points.len(), |point| point + 1)
    }

    /// Returns the judged points that lie in the user's range of epochs.
    pub(crate) fn shown_points(&self) -> Range<usize> {
        self.selected.as_ref().map_or(0, |selected| selected.points[0])..self.judged_points()
    }

    /// Returns the points of the epoch, whole or not, to which a point belongs.
    pub(crate) fn epoch_points(&self, point: usize) -> Range<usize> {
        let start = self.points[..point].iter().rposition(|point| point.is_boundary).unwrap_or(0) + 1;
        let rest = self.points.iter().skip(start).position(|point| point.is_boundary);
        start..rest.map_or(self.points.len(), |more| start + more + 1)
    }

    /// Returns the points of each whole epoch that is the job's own.
    pub(crate) fn job_epochs(&self) -> impl Iterator<Item = Range<usize>> {
        let is_jobs_own = |&index: &usize| {
            self.points[index].epoch.as_ref().is_some_and(|epoch| !epoch.clock.is_synthetic())
        };
        let epochs = (1..self.judged_points()).filter(is_jobs_own).map(|index| self.epoch_points(index));
        let first = self.first_judged.max(self.shown_points().start);
        epochs.filter(move |epoch| epoch.start > first)
    }

    /// Returns a process. One that lived too briefly has no role.
    pub fn member(&self, pid: Pid) -> Member {
        self.members.get(&pid).map_or(Member { pid, ..Member::default() }, |(_, member)| member.clone())
    }

    pub(crate) fn role(&self, pid: Pid) -> Option<&str> {
        Some(&self.members.get(&pid)?.1.role)
    }

    /// Returns the roles of some processes, each once.
    pub(crate) fn roles(&self, pids: &[Pid]) -> Vec<String> {
        let mut roles: Vec<_> = pids.iter().filter_map(|pid| self.role(*pid)).map(str::to_owned).collect();
        roles.sort_by(|a, b| (a.len(), a).cmp(&(b.len(), b)));
        roles.dedup();
        roles
    }

    /// Returns the last process to have each role.
    pub(crate) fn latest_members(&self) -> Vec<Member> {
        let mut members: Vec<_> = self.members.values().collect();
        members.sort_by_key(|(order, member)| (&member.role, std::cmp::Reverse(*order)));
        members.dedup_by_key(|(_, member)| &member.role);
        members.sort_by_key(|(order, member)| (*order, member.pid));
        members.into_iter().take(MAX_LISTED).map(|(_, member)| member.clone()).collect()
    }

    pub fn has_kills(&self) -> bool {
        !self.kills.is_empty()
    }

    /// Returns whether the job seems to have died for lack of GPU memory.
    pub(crate) fn died_of_device_oom(&self) -> bool {
        let since = self.device_ooms.last().zip(self.points.last());
        self.ending == Some(Ending::JobEnded)
            && since
                .is_some_and(|(&(_, point), end)| end.seconds < self.points[point].seconds + SHUTDOWN_SECONDS)
    }

    /// Whether any variable has been seen to grow with a site.
    pub(crate) fn has_growing_holder(&self) -> bool {
        self.searches
            .iter()
            .any(|it| matches!(&it.result, SearchResult::Held(holder) if holder.kept_bytes.is_some()))
    }

    pub(crate) fn has_notice(&self, code: NoticeCode) -> bool {
        self.notices.iter().any(|notice| notice.code == code)
    }

    pub fn snapshot(&self) -> &Snapshot {
        &self.snapshot
    }

    /// Returns the clock of the latest whole epoch.
    pub fn clock(&self) -> Option<Clock> {
        self.points.iter().rev().find_map(|point| Some(point.epoch.as_ref()?.clock))
    }

    pub fn has_started(&self) -> bool {
        !self.points.is_empty()
    }

    pub fn ending(&self) -> Option<Ending> {
        self.ending
    }
}
