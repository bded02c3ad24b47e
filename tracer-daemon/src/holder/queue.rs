//! Decides when to search for each finding's holder, and publishes the variables that are seen to grow.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::{Duration, Instant};

use tracer_collect::ledger::SiteSample;
use tracer_model::{HolderQuery, Pattern, Pid, SearchResult};

use super::SearchTarget;
use super::growth::Growth;
use super::pace::SearchPace;
use super::pipeline_link::PipelineLink;
use super::ref_path::RefPath;
use super::release::ReleaseWatch;
use super::search_run::{self, Found, NOT_GROWING, Site};
use super::stores::Lines;
use super::tracked::{TaskId, Tracked, poll_interval, seconds};
use crate::system::thread_seconds;

/// The pause after a failed search is this many times the search's CPU time, and doubles with each failure.
const BACKOFF: u32 = 4;
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const MAX_SEARCHES: u32 = 6;
/// A whole trace has at most this many searches for sites that are no findings yet.
const MAX_EARLY_SEARCHES: u32 = 6;
/// What such a search found is withdrawn once the site has not risen for this many epochs.
const EARLY_EPOCHS: f64 = 4.0;
/// Beyond this many tasks, the oldest that are no longer wanted are dropped. Far fewer are wanted at once.
const MAX_TASKS: usize = 256;
/// A peak is searched once half of it is there. That share halves with each so many polls that find less.
const POLLS_PER_HALVING: f64 = 20.0;
const NOT_YET: &str = "a variable reaches the blocks, but the trace ended before it was seen to grow";

struct Task {
    query: HolderQuery,
    /// Whether the latest analysis still asks for this holder.
    is_wanted: bool,
    is_done: bool,
    /// Whether its holder may only be an object around the container that grows.
    is_vague: bool,
    /// The process that was searched last, and its share of the site's memory.
    process: Option<(Pid, f64)>,
    /// How often sample blocks were requested. `searches` counts the tries that led to a search.
    tries: u32,
    searches: u32,
    next: Instant,
    /// The result that was published last, and for which process.
    result: Option<(Pid, SearchResult)>,
    /// When the analysis last asked for it.
    asked: Instant,
}

impl Task {
    fn new(query: HolderQuery) -> Self {
        let ((is_done, is_vague, process, tries, searches, result), now) =
            (Default::default(), Instant::now());
        Self {
            query,
            is_wanted: true,
            is_done,
            is_vague,
            process,
            tries,
            searches,
            next: now,
            result,
            asked: now,
        }
    }

    fn has_holder(&self) -> bool {
        matches!(self.result, Some((_, SearchResult::Held(_))))
    }

    fn publish(&mut self, link: &PipelineLink, pid: Pid, result: SearchResult) {
        // An early search is too brief for its failure to mean anything.
        if !(self.query.is_early && matches!(result, SearchResult::Unknown(_)) && self.result.is_none()) {
            link.publish(&self.query, pid, result.clone());
            self.result = Some((pid, result));
        }
    }

    /// Takes the analysis's latest view of the site.
    fn update(&mut self, query: HolderQuery, link: &PipelineLink) {
        let is_now_firm = self.query.is_early && !query.is_early;
        // Once firm, a finding stays so here, even if it wavers for an epoch.
        self.query = HolderQuery { is_early: self.query.is_early && query.is_early, ..query };
        (self.is_wanted, self.asked) = (true, Instant::now());
        if is_now_firm {
            (self.tries, self.searches, self.next) = (0, 0, Instant::now());
            // With blocks of more ages, a search can tell that container from its neighbours.
            self.is_done &= !self.is_vague;
            self.result.take().into_iter().for_each(|(pid, result)| self.publish(link, pid, result));
        }
    }

    /// Returns the rate of the leak or the height of the peak in the process that was searched.
    fn growth(&self) -> f64 {
        let whole = self.query.pile_up.map_or(self.query.bytes_per_second, |height| height as f64);
        whole * self.process.map_or(1.0, |(_, share)| share)
    }
}

pub(super) struct SearchQueue {
    link: PipelineLink,
    lines: Lines,
    tasks: BTreeMap<TaskId, Task>,
    next_id: TaskId,
    tracked: Vec<Tracked>,
    /// The variables that were seen not to grow, each with a task that they were a candidate for.
    rejected: Vec<(TaskId, Pid, RefPath)>,
    /// The watches for the lines that lose blocks.
    releases: Vec<(TaskId, ReleaseWatch)>,
    /// Whether the trace has ended, so that the ledger no longer follows the job.
    is_finishing: bool,
    early_searches: u32,
    pace: SearchPace,
}

impl SearchQueue {
    pub(super) fn new(link: PipelineLink, symbol_file_bytes: u64) -> Self {
        let (tasks, next_id, tracked, rejected, releases, is_finishing, early_searches) = Default::default();
        Self {
            link,
            lines: Lines::new(symbol_file_bytes),
            tasks,
            next_id,
            tracked,
            rejected,
            releases,
            is_finishing,
            early_searches,
            pace: SearchPace::default(),
        }
    }

    pub(super) fn set_queries(&mut self, queries: Vec<HolderQuery>) {
        self.tasks.values_mut().for_each(|task| task.is_wanted = false);
        for query in queries {
            let is_same = |task: &Task| {
                query.same_finding(&task.query) && query.pile_up.is_some() == task.query.pile_up.is_some()
            };
            match self.tasks.values_mut().find(|task| is_same(task)) {
                Some(task) => task.update(query, &self.link),
                None => {
                    self.tasks.insert(self.next_id, Task::new(query));
                    self.next_id += 1;
                }
            }
        }
        let has_stopped = |task: &Task| {
            // A graph's lines have few sampled blocks and often seem to pause, but a graph is no cache that fills.
            let has_graph =
                matches!(&task.result, Some((_, SearchResult::Held(it))) if it.pattern == Pattern::Graph);
            task.query.is_early
                && !has_graph
                && !task.is_wanted
                && task.asked.elapsed() > seconds(EARLY_EPOCHS * task.query.epoch_seconds)
        };
        for (_, mut task) in self.tasks.extract_if(.., |_, task| has_stopped(task)) {
            task.publish(&self.link, 0, SearchResult::Unknown(NOT_GROWING.into()));
        }
        let excess = self.tasks.len().saturating_sub(MAX_TASKS);
        self.tasks.extract_if(.., |_, task| !task.is_wanted).take(excess).for_each(drop);
        self.rejected.retain(|(id, ..)| self.tasks.contains_key(id));
        self.releases.retain(|(id, _)| self.tasks.contains_key(id));
        self.drop_settled();
    }

    /// Forgets each variable's sites that are gone or have another holder, and the variables that have none left.
    fn drop_settled(&mut self) {
        for tracked in &mut self.tracked {
            tracked.sites.retain(|id, share| {
                self.tasks.get(id).is_some_and(|task| !task.is_done || share.confirmed.is_some())
            });
        }
        self.tracked.retain(|tracked| !tracked.sites.is_empty());
    }

    /// Makes each search that has not succeeded due once more.
    pub(super) fn finish(&mut self) {
        self.is_finishing = true;
        self.tasks.retain(|_, task| !task.query.is_early);
        self.tasks.values_mut().for_each(|task| task.next = Instant::now());
        self.releases.retain(|(id, _)| self.tasks.contains_key(id));
        self.drop_settled();
    }

    /// Whether a holder or its line may still be found before `deadline`.
    pub(super) fn expects_more(&self, deadline: Instant) -> bool {
        self.tasks.iter().any(|(id, task)| self.is_due(*id, task))
            || !self.releases.is_empty()
            || self.tracked.iter().any(|it| (it.is_open() || it.awaits_line()) && it.next_reading < deadline)
    }

    /// Waits for a watchpoint's hit if one must be read at once. Returns how much longer the thread may sleep.
    pub(super) fn await_hit(&mut self, timeout: Duration) -> Duration {
        // The variables take turns.
        let turn = self.tracked.len().min(1);
        self.tracked.rotate_left(turn);
        let has_waited = self.tracked.iter_mut().any(|tracked| tracked.await_callers(timeout));
        let due = self
            .releases
            .iter()
            .map(|(_, watch)| watch.next)
            .chain(self.tracked.iter().filter(|it| it.is_open()).map(|it| it.next_reading));
        let pause =
            due.min().map_or(timeout, |due| due.saturating_duration_since(Instant::now()).min(timeout));
        if has_waited { Duration::ZERO } else { pause }
    }

    pub(super) fn run_due(&mut self) {
        for index in 0..self.tracked.len() {
            let has_competitors = has_competitors(&self.tracked, index);
            let tracked = &mut self.tracked[index];
            let (query, pid) = (&self.tasks[&largest(&self.tasks, tracked)].query, tracked.target.pid);
            tracked.poll_stores(query, has_competitors, || self.link.limits(pid), &mut self.lines);
            if tracked.has_new_line() {
                self.publish_holder(index, true);
            }
        }
        self.read_due();
        self.search_due();
        for (id, watch) in &mut self.releases {
            let Some(task) = self.tasks.get_mut(id) else { continue };
            if let Some(line) = watch.poll(&task.query, &self.link, &mut self.lines) {
                task.publish(&self.link, watch.target.pid, SearchResult::Lost(Some(line.into())));
            }
        }
        self.releases.retain(|(_, watch)| !watch.is_done);
    }

    /// Reads and publishes the lengths of the variables, if `is_prompt` says that the epoch has only just ended.
    pub(super) fn end_epoch(&mut self, epoch: u64, is_prompt: impl Fn() -> bool) {
        for index in 0..self.tracked.len() {
            let tracked = &mut self.tracked[index];
            let (is_leak, pid) =
                (self.tasks[&largest(&self.tasks, tracked)].query.pile_up.is_none(), tracked.target.pid);
            if is_leak && is_prompt() && tracked.end_epoch(epoch, || self.link.limits(pid)) {
                self.publish_holder(index, false);
            }
        }
    }

    /// Publishes a variable for each site whose holder it is. `is_changed` says that more than its length is new.
    fn publish_holder(&mut self, index: usize, is_changed: bool) {
        let tracked = &mut self.tracked[index];
        let (pid, first) = (tracked.target.pid, largest(&self.tasks, tracked));
        let ids = Vec::from_iter(tracked.sites.iter().filter(|it| it.1.confirmed.is_some()).map(|it| *it.0));
        if is_changed && !ids.is_empty() {
            tracked.describe(&self.tasks[&first].query, &self.link.limits(pid), &mut self.lines);
        }
        for (&id, task) in self.tasks.iter_mut().filter(|(id, _)| ids.contains(id)) {
            let are_objects = task.query.has_objects();
            task.publish(&self.link, pid, SearchResult::Held(tracked.holder(id, are_objects).into()));
        }
    }

    /// Samples the blocks of some tasks, each in the process that was searched for it if that still has any.
    fn sample(&self, ids: &[TaskId]) -> Vec<(TaskId, Option<SiteSample>)> {
        let queries =
            ids.iter().map(|id| &self.tasks[id]).map(|it| (it.query.clone(), it.process.map(|it| it.0)));
        ids.iter().copied().zip(self.link.sample(queries.collect())).collect()
    }

    /// Reads the variables that are due, with the blocks of every site that has no holder yet, and judges them.
    fn read_due(&mut self) {
        let is_due = |it: &Tracked| it.next_reading <= Instant::now() && it.is_open();
        let due = Vec::from_iter((0..self.tracked.len()).filter(|&index| is_due(&self.tracked[index])));
        if due.is_empty() {
            return;
        }
        let is_tracked = |id| self.tracked.iter().any(|it| it.sites.contains_key(id));
        let open = self.tasks.iter().filter(|(id, task)| !task.is_done && (task.is_wanted || is_tracked(id)));
        let samples = self.sample(&Vec::from_iter(open.map(|(&id, _)| id)));
        for &index in &due {
            let tracked = &mut self.tracked[index];
            let (pid, query) = (tracked.target.pid, self.tasks[&largest(&self.tasks, tracked)].query.clone());
            // The ledger's peak is long gone once the trace has ended.
            let is_usable = |id| {
                self.tasks[id].query.pile_up.is_some() == query.pile_up.is_some()
                    && !(self.is_finishing && query.pile_up.is_some())
            };
            let own = samples.iter().filter_map(|(id, sample)| {
                Some((*id, sample.as_ref().filter(|it| it.pid == pid && is_usable(id))?))
            });
            let own = Vec::from_iter(own);
            let freed = self.link.count_freed(pid, &tracked.first_blocks);
            tracked.read(&own, freed, &query, &self.link.limits(pid));
            for (id, sample) in own.iter().filter(|(id, _)| tracked.sites.contains_key(id)) {
                self.tasks.entry(*id).and_modify(|task| task.process = Some((pid, sample.share)));
            }
        }
        self.judge(&due);
    }

    /// Gives each site to the variable that has most of its blocks among those that grow with it.
    fn judge(&mut self, read: &[usize]) {
        let mut pairs = Vec::new();
        for &index in read {
            let (tracked, kept) = (&self.tracked[index], self.tracked[index].kept_bytes());
            let open = tracked.sites.iter().filter(|(_, share)| share.confirmed.is_none());
            // Of two variables with the same blocks, the smaller is the nearer to them.
            pairs.extend(open.map(|(&id, it)| {
                (
                    4 - 4 * it.held / it.sought.max(1),
                    kept,
                    u64::MAX - self.tasks[&id].growth() as u64,
                    id,
                    index,
                )
            }));
        }
        pairs.sort_unstable();
        let wanted = Vec::from_iter(self.tasks.iter().filter(|(_, task)| task.is_wanted).map(|(&id, _)| id));
        let mut confirmed = Vec::new();
        for (.., id, index) in pairs {
            if must_wait(&self.tracked, &self.tracked[index], id) {
                continue;
            }
            let (tracked, Some(task)) = (&mut self.tracked[index], self.tasks.get_mut(&id)) else { continue };
            if task.is_done {
                continue;
            }
            match tracked.judge(id, &task.query, task.growth(), &wanted) {
                Growth::Rises => {
                    (task.is_done, task.is_vague) = (true, tracked.is_vague());
                    tracked.sites.entry(id).and_modify(|share| share.confirmed = Some(task.growth()));
                    confirmed.push(index);
                    let others = self.tracked.iter_mut().enumerate().filter(|(at, _)| *at != index);
                    others.for_each(|(_, other)| _ = other.sites.remove(&id));
                }
                Growth::Flat if task.has_holder() => task.is_done = true,
                Growth::Flat => {
                    tracked.sites.remove(&id);
                    self.rejected.push((id, tracked.target.pid, tracked.path.clone()));
                    task.publish(&self.link, tracked.target.pid, SearchResult::Unknown(NOT_GROWING.into()));
                }
                Growth::Undecided => {}
            }
        }
        confirmed.sort_unstable();
        confirmed.dedup();
        confirmed.into_iter().for_each(|index| self.publish_holder(index, true));
        self.drop_settled();
    }

    fn is_due(&self, id: TaskId, task: &Task) -> bool {
        // A site that is left over may well belong to a variable that is about to be read.
        let is_open = |it: &Tracked| {
            it.sites.get(&id).is_some_and(|share| share.confirmed.is_none())
                || task.tries > 0 && !it.is_confirmed() && task.searches == 0 && task.query.pile_up.is_none()
        };
        let is_over = self.is_finishing && (task.query.pile_up.is_some() || task.query.is_early)
            || task.query.is_early && self.early_searches >= MAX_EARLY_SEARCHES;
        task.is_wanted
            && !task.is_done
            && !is_over
            && task.searches < MAX_SEARCHES
            && task.next <= Instant::now()
            && !self.tracked.iter().any(is_open)
    }

    /// Gets sample blocks for the tasks that are due, and searches each process once for all its tasks.
    fn search_due(&mut self) {
        let is_brief = self.pace.is_paused() && !self.is_finishing;
        let is_due = |(id, task): &(&TaskId, &Task)| {
            self.is_due(**id, task) && (!is_brief || task.searches == 0 && !task.query.is_early)
        };
        let due = Vec::from_iter(self.tasks.iter().filter(is_due).map(|(&id, _)| id));
        if due.is_empty() || is_brief && !self.pace.allows_brief() {
            return;
        }
        let (mut processes, mut is_peak_high) = (BTreeMap::<_, Vec<_>>::new(), false);
        for (id, sample) in self.sample(&due) {
            let Some(task) = self.tasks.get_mut(&id) else { continue };
            let pause = FIRST_PAUSE * (1 << (task.tries / 2).min(8)) / 4;
            let least = task.query.pile_up.map_or(0.0, |it| {
                it as f64 * 0.5f64.powf(1.0 + (f64::from(task.tries) / POLLS_PER_HALVING).floor())
            });
            let is_polled = task.query.pile_up.is_some() && f64::from(task.tries) < 8.0 * POLLS_PER_HALVING;
            task.next = Instant::now() + if is_polled { poll_interval(&task.query) } else { pause };
            task.tries += 1;
            // The lines of one pile rise together, and the largest comes first.
            let is_high = |it: &SiteSample| it.bytes / it.share >= least || is_peak_high;
            match sample.filter(is_high) {
                Some(sample) => {
                    is_peak_high |= task.query.pile_up.is_some();
                    // Sites that have rejected different variables cannot share a search.
                    let own = self.rejected.iter().filter(|it| it.0 == id);
                    let rejected = own.map(|own| self.rejected.iter().position(|it| it.2 == own.2));
                    processes
                        .entry((sample.pid, BTreeSet::from_iter(rejected)))
                        .or_default()
                        .push((id, sample))
                }
                None if task.tries == 1 => {
                    let reason = "none of its blocks was known to be live in a running process";
                    task.publish(&self.link, 0, SearchResult::Unknown(reason.into()));
                }
                None => {}
            }
        }
        for ((pid, _), sites) in processes {
            self.link.target(pid).into_iter().for_each(|target| self.search(target.into(), &sites, is_brief));
        }
    }

    fn search(&mut self, target: Rc<SearchTarget>, sites: &[(TaskId, SiteSample)], is_brief: bool) {
        let (began, pid, limits) = (Instant::now(), target.pid, self.link.limits(target.pid));
        let queries = Vec::from_iter(sites.iter().map(|(id, _)| self.tasks[id].query.clone()));
        let all = Vec::from_iter(
            queries.iter().zip(sites).map(|(query, (_, it))| Site { query, blocks: &it.blocks }),
        );
        let is_excluded =
            |(id, own, _): &&(TaskId, Pid, RefPath)| *own == pid && sites.iter().any(|site| site.0 == *id);
        let excluded = Vec::from_iter(self.rejected.iter().filter(is_excluded).map(|it| it.2.clone()));
        let is_early = queries.iter().all(|query| query.is_early);
        self.early_searches += u32::from(is_early);
        let (is_brief, cpu_before) = (is_brief || is_early, thread_seconds());
        let limits = if is_brief { limits.brief() } else { limits };
        let mut answered = vec![false; sites.len()];
        tracing::info!(pid, "searching for {} holders", sites.len());
        search_run::search(&target, &all, &excluded, &limits, &mut |site, found| {
            let ((id, sample), query) = (&sites[site], &queries[site]);
            let result = match found {
                Found::Candidate(path, reading, held) => {
                    tracing::debug!(
                        pid,
                        "{} has {} of {} blocks",
                        reading.holder.variable.path,
                        held.len(),
                        sample.blocks.len()
                    );
                    let known = self.tracked.iter().position(|it| it.target.pid == pid && it.path == *path);
                    let index = known.unwrap_or(self.tracked.len());
                    self.tracked.extend(
                        known
                            .is_none()
                            .then(|| Tracked::new(target.clone(), path.clone(), reading.clone(), query)),
                    );
                    self.tracked[index].add_site(*id, &held, sample.blocks.len());
                    let has_competitors = has_competitors(&self.tracked, index);
                    self.tracked[index].poll_stores(
                        query,
                        has_competitors,
                        || limits.clone(),
                        &mut self.lines,
                    );
                    SearchResult::Unknown(NOT_YET.into())
                }
                Found::Result(result @ SearchResult::Unknown(_)) => result,
                // A block that was freed during the search is of course unreached.
                Found::Result(_)
                    if query.pile_up.is_some()
                        || 4 * self.link.count_freed(pid, &sample.blocks) > sample.blocks.len() =>
                {
                    SearchResult::Unknown(
                        "no variable had the blocks, which may have been freed during the search".into(),
                    )
                }
                Found::Result(result) => result,
            };
            if matches!(result, SearchResult::Lost(_)) {
                self.releases.push((*id, ReleaseWatch::new(target.clone(), query.pool, &sample.blocks)));
            }
            if let Some(task) =
                self.tasks.get_mut(id).filter(|_| !std::mem::replace(&mut answered[site], true))
            {
                if task.has_holder() {
                    let is_open =
                        |it: &Tracked| it.sites.get(id).is_some_and(|share| share.confirmed.is_none());
                    task.is_done = !self.tracked.iter().any(is_open);
                    return;
                }
                task.is_done = !matches!(result, SearchResult::Unknown(_));
                task.publish(&self.link, pid, result);
            }
        });
        tracing::info!(pid, "searched in {:.2?}", began.elapsed());
        // On a busy machine a search takes far longer than it runs, and only the latter is a cost.
        let took = seconds(thread_seconds() - cpu_before);
        self.pace.record(took, is_brief);
        for ((id, sample), is_answered) in sites.iter().zip(answered) {
            let Some(task) = self.tasks.get_mut(id) else { continue };
            task.process = Some((pid, sample.share));
            if is_answered {
                task.next = Instant::now() + FIRST_PAUSE.max(took * BACKOFF) * (1 << task.searches);
                task.searches += 1;
            }
        }
    }
}

/// Whether another candidate for a site must be judged first. Whatever surrounds the holder grows with it, and a
/// variable with a few of the site's blocks may be growing for another reason.
fn must_wait(all: &[Tracked], own: &Tracked, id: TaskId) -> bool {
    let has_inner = |outer: &Tracked| all.iter().any(|inner| inner.is_open_inside(outer, id));
    has_inner(own) || all.iter().any(|other| other.is_likelier_than(own, id) && !has_inner(other))
}

fn has_competitors(tracked: &[Tracked], index: usize) -> bool {
    tracked.iter().any(|other| other.competes_with(&tracked[index]))
}

/// Returns the task of a variable's largest site.
fn largest(tasks: &BTreeMap<TaskId, Task>, tracked: &Tracked) -> TaskId {
    tracked.sites.keys().copied().max_by_key(|id| tasks[id].growth() as u64).unwrap_or_default()
}
