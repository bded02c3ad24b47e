//! Follows a variable that may be a holder, until it is seen to grow with a finding or not to.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use tracer_collect::ledger::{SampleBlock, SiteSample};
use tracer_model::{Holder, HolderQuery, Root};

use super::SearchTarget;
use super::growth::{self, BlockChanges, Evidence, Growth, Size};
use super::limits::SearchLimits;
use super::ref_path::{Reading, RefPath, StoredValue};
use super::search::GraphSearch;
use super::search_run::{ATTEMPTS, MIN_CONFIRMED, concatenate};
use super::stores::{Lines, StoreWatch, Watched};

/// In a long epoch, a variable is read again after this time.
const MAX_FIRST_PAUSE: Duration = Duration::from_secs(5);
/// Within these bounds, watchpoints and peaks are polled ten times in each epoch.
const POLL_RANGE: [Duration; 2] = [Duration::from_millis(25), Duration::from_secs(1)];
/// The watchpoints are given up if the finding rises this many times without a hit that shows the user's line.
const WATCHED_RISES: f64 = 8.0;

pub(super) type TaskId = u64;

/// A variable's part in one site.
#[derive(Clone, Default)]
pub(super) struct Share {
    pub(super) held: usize,
    pub(super) sought: usize,
    /// When the newest block that it held at first was allocated.
    newest: u32,
    has_new_blocks: bool,
    /// What the variable is expected to gain for this site, once it is known to be the holder.
    pub(super) confirmed: Option<f64>,
}

pub(super) struct Tracked {
    pub(super) target: Rc<SearchTarget>,
    pub(super) path: RefPath,
    reading: Reading,
    described: Holder,
    is_line_described: bool,
    pub(super) sites: BTreeMap<TaskId, Share>,
    /// The blocks that it held at first.
    pub(super) first_blocks: Vec<SampleBlock>,
    has_turnover: bool,
    began: Instant,
    sizes: Vec<Size>,
    pub(super) next_reading: Instant,
    stores: StoreWatch,
    next_poll: Instant,
    /// When it last had to wait for the debug registers of other variables.
    watched_since: Instant,
    /// The index of the first epoch at whose end the length was read, and that length.
    first_length: Option<(u64, u64)>,
    /// The length is next read this many epochs after that.
    length_due: u64,
    /// The latest such length, and its change per epoch.
    length: Option<(u64, f64)>,
}

pub(super) fn poll_interval(query: &HolderQuery) -> Duration {
    seconds(query.epoch_seconds / 10.0).clamp(POLL_RANGE[0], POLL_RANGE[1])
}

pub(super) fn seconds(seconds: f64) -> Duration {
    Duration::try_from_secs_f64(seconds.min(1e9)).unwrap_or_default()
}

impl Tracked {
    pub(super) fn new(
        target: Rc<SearchTarget>,
        path: RefPath,
        reading: Reading,
        query: &HolderQuery,
    ) -> Self {
        // A stack's dead words point to one old block after another.
        let (began, has_turnover) = (reading.time, reading.holder.variable.root == Root::Thread);
        let mut tracked = Self {
            target,
            path,
            sizes: vec![reading.size],
            reading,
            described: Holder::default(),
            is_line_described: false,
            sites: BTreeMap::new(),
            first_blocks: Vec::new(),
            has_turnover,
            began,
            next_reading: began,
            stores: StoreWatch::default(),
            next_poll: began,
            watched_since: began,
            first_length: None,
            length_due: 1,
            length: None,
        };
        tracked.schedule(query);
        tracked
    }

    /// Records that it reaches `held` of a site's `sought` blocks.
    pub(super) fn add_site(&mut self, task: TaskId, held: &[SampleBlock], sought: usize) {
        let newest = held.iter().map(|block| block.born).max().unwrap_or(0);
        let share = self.sites.entry(task).or_insert_with(|| {
            self.first_blocks.extend(held);
            Share { newest, ..Share::default() }
        });
        if held.len() * share.sought >= share.held * sought {
            (share.held, share.sought) = (held.len(), sought);
        }
    }

    pub(super) fn kept_bytes(&self) -> u64 {
        self.reading.size.bytes as u64
    }

    /// Sets the time of the next reading. That of a leak is at the same phase of a later epoch, where epochs are short.
    fn schedule(&mut self, query: &HolderQuery) {
        let (last, took) =
            (self.began + seconds(self.sizes[self.sizes.len() - 1].seconds), self.reading.time.elapsed());
        let pause = match query.pile_up {
            Some(_) => poll_interval(query),
            None => seconds(query.rise_seconds).min(MAX_FIRST_PAUSE.max(self.began.elapsed() / 2)),
        };
        self.next_reading = last + pause.max(2 * took.min(MAX_FIRST_PAUSE));
    }

    /// Reads what it keeps now, and which of some sites' blocks are among that. `freed` counts those of its
    /// first blocks that have been freed, and `query` is that of its largest site.
    pub(super) fn read(
        &mut self,
        sites: &[(TaskId, &SiteSample)],
        freed: usize,
        query: &HolderQuery,
        limits: &SearchLimits,
    ) {
        let (mut samples, ranges) = concatenate(sites.iter().map(|(_, sample)| &sample.blocks[..]));
        // The blocks that it held at first are looked for too, unless they have been sampled again.
        let places = FxHashMap::from_iter(samples.iter().enumerate().map(|(at, block)| (block.address, at)));
        let place = |block: &SampleBlock| {
            places.get(&block.address).copied().unwrap_or_else(|| (samples.len(), samples.push(*block)).0)
        };
        let first_samples = Vec::from_iter(self.first_blocks.iter().map(place));
        let (time, first) = (Instant::now(), self.sizes[0]);
        let is_new =
            |task, block: &SampleBlock| self.sites.get(task).is_some_and(|share| block.born > share.newest);
        let new_samples = sites
            .iter()
            .zip(&ranges)
            .flat_map(|((task, _), range)| range.clone().filter(|&at| is_new(task, &samples[at])));
        let new_samples = Vec::from_iter(new_samples);
        let changes_in = |size: &Size, held: &[usize]| {
            let count = |wanted: &[usize]| wanted.iter().filter(|at| held.binary_search(at).is_ok()).count();
            let unreached = if size.is_estimate { 0 } else { first_samples.len() - count(&first_samples) };
            BlockChanges { first: first_samples.len(), freed, unreached, gained: count(&new_samples) }
        };
        let is_enough = |size: &Size, held: &[usize]| {
            let changes = changes_in(size, held);
            let is_sampled =
                size.is_estimate && (size.items != first.items || changes.gained >= MIN_CONFIRMED);
            let is_whole = changes.gained >= new_samples.len().div_ceil(2) && !changes.has_left_blocks();
            self.has_turnover || is_sampled || is_whole
        };
        let read = self.target.read(|readers, roots| {
            let read =
                |_| self.path.read(roots, GraphSearch::new(readers, limits, &samples), &ranges, is_enough);
            // One word that is misread while the job changes it can cut off most of what lies behind native pointers.
            let is_cut_off = |it: &Reading| {
                !self.has_turnover
                    && self.reading.is_behind_words
                    && changes_in(&it.size, &it.held).has_left_blocks()
            };
            let is_whole = |it: &Reading| {
                query.pile_up.is_some() || it.size.bytes >= first.bytes / 2.0 && !is_cut_off(it)
            };
            let mut readings = (0..ATTEMPTS).filter_map(read).peekable();
            let fallback = readings.peek().cloned();
            readings.find(is_whole).or(fallback)
        });
        // A pile that is gone keeps nothing. The holder of a leak can only have been missed.
        let unread = if query.pile_up.is_some() { Size::default() } else { self.sizes[self.sizes.len() - 1] };
        let size = read.as_ref().and_then(|it| Some(it.as_ref()?.size)).unwrap_or(unread);
        self.sizes.push(Size { seconds: (time - self.began).as_secs_f64(), ..size });
        let read = read.flatten();
        let in_ledger = BlockChanges { first: first_samples.len(), freed, ..BlockChanges::default() };
        let changes = read.as_ref().map_or(in_ledger, |it| changes_in(&it.size, &it.held));
        self.has_turnover |= changes.is_turnover();
        if let Some(reading) = read {
            for (((task, sample), range), &is_candidate) in
                sites.iter().zip(ranges).zip(&reading.is_candidate)
            {
                let held = Vec::from_iter(
                    reading.held.iter().filter(|at| range.contains(at)).map(|&at| samples[at]),
                );
                if let Some(share) = self.sites.get_mut(task) {
                    let [gained, new] = [&held, &sample.blocks]
                        .map(|it| it.iter().filter(|it| it.born > share.newest).count());
                    let least = if reading.size.is_estimate {
                        MIN_CONFIRMED.min(new.div_ceil(2))
                    } else {
                        new.div_ceil(2)
                    };
                    share.has_new_blocks = reading.is_size_unsure && new > 0 && gained >= least;
                }
                if is_candidate || self.sites.get(task).is_some_and(|share| share.held > 0) {
                    self.add_site(*task, &held, range.len());
                }
            }
            // A reading describes a variable best when it has the blocks, and a pile when it is high.
            if !reading.held.is_empty()
                && (query.pile_up.is_none() || reading.size.bytes >= self.reading.size.bytes)
            {
                // A name can be misread while the job changes, or frees everything as it ends.
                let path = std::mem::take(&mut self.reading.holder.variable.path);
                self.reading = reading;
                self.reading.holder.variable.path = path;
            }
        }
        self.reading.time = time;
        self.schedule(query);
    }

    /// Judges whether it is a site's holder, given that site's growth in this process. Its other sites count only
    /// while they are `wanted`: a size class is not once its line is known, and would count the same bytes again.
    pub(super) fn judge(&self, task: TaskId, query: &HolderQuery, growth: f64, wanted: &[TaskId]) -> Growth {
        let share = &self.sites[&task];
        let evidence = Evidence {
            sizes: &self.sizes,
            has_turnover: self.has_turnover,
            has_new_blocks: share.has_new_blocks,
        };
        let expected = growth + wanted.iter().filter_map(|id| self.sites.get(id)?.confirmed).sum::<f64>();
        match growth::judge(&evidence, query, expected) {
            // It was chosen for its size, and has yet to be seen with the site's blocks.
            Growth::Rises if share.held == 0 => growth::judge(&evidence, query, f64::INFINITY),
            growth => growth,
        }
    }

    /// Whether it is a Python object that has not gained items, and is no running sum.
    pub(super) fn is_vague(&self) -> bool {
        let has_gained = self.sizes[self.sizes.len() - 1].items > self.sizes[0].items;
        !(has_gained || self.path.links.is_empty() || self.reading.value == StoredValue::Sum)
    }

    /// Whether it is a part of `outer` that has some of a site's blocks, and has yet to be judged for that site.
    pub(super) fn is_open_inside(&self, outer: &Self, task: TaskId) -> bool {
        self.target.pid == outer.target.pid
            && self.path.extends(&outer.path)
            && self.sites.get(&task).is_some_and(|share| share.held > 0 && share.confirmed.is_none())
    }

    /// Whether it has over twice as many of a site's blocks as `other`, and is not known to replace them.
    pub(super) fn is_likelier_than(&self, other: &Self, task: TaskId) -> bool {
        let shares = self.sites.get(&task).zip(other.sites.get(&task));
        !self.has_turnover
            && shares.is_some_and(|(own, its)| own.held * its.sought > 2 * its.held * own.sought)
    }

    /// Whether it has a site for which it has yet to be judged.
    pub(super) fn is_open(&self) -> bool {
        self.sites.values().any(|share| share.confirmed.is_none())
    }

    pub(super) fn is_confirmed(&self) -> bool {
        self.sites.values().any(|share| share.confirmed.is_some())
    }

    /// Whether its watchpoints may yet show which line stores into it.
    pub(super) fn awaits_line(&self) -> bool {
        !self.stores.has_line() && self.stores.is_armed()
    }

    pub(super) fn await_callers(&mut self, timeout: Duration) -> bool {
        self.stores.await_callers(&self.target, timeout)
    }

    /// Whether it takes up debug registers that another variable could use.
    pub(super) fn competes_with(&self, other: &Self) -> bool {
        self.target.pid == other.target.pid && self.path != other.path && self.stores.is_armed()
    }

    /// Polls its watchpoints if that is due. With competitors, it may have to wait for its turn.
    pub(super) fn poll_stores(
        &mut self,
        query: &HolderQuery,
        has_competitors: bool,
        limits: impl FnOnce() -> SearchLimits,
        lines: &mut Lines,
    ) {
        let began = Instant::now();
        if began < self.next_poll || self.stores.is_spent() {
            return;
        }
        let watched = Watched { target: &self.target, path: &self.path, reading: &self.reading };
        self.stores.poll(&watched, &limits(), lines);
        self.next_poll = began + poll_interval(query).max(4 * began.elapsed());
        if has_competitors && self.stores.defer() {
            self.watched_since = began;
        }
        let is_late =
            began - self.watched_since > seconds(WATCHED_RISES * query.rise_seconds).max(MAX_FIRST_PAUSE);
        if self.is_confirmed() && (self.stores.has_line() || is_late) {
            self.stores.stop();
        }
    }

    /// Whether it is a holder whose line has been caught since it was last described.
    pub(super) fn has_new_line(&self) -> bool {
        self.is_confirmed() && self.stores.has_line() && !self.is_line_described
    }

    /// Describes it anew from its latest reading and its watchpoints' hits.
    pub(super) fn describe(&mut self, query: &HolderQuery, limits: &SearchLimits, lines: &mut Lines) {
        let watched = Watched { target: &self.target, path: &self.path, reading: &self.reading };
        self.stores.poll(&watched, limits, lines);
        self.described = self.stores.holder(&watched, query, lines);
        self.is_line_described = self.stores.has_line();
    }

    /// Reads its length at the end of an epoch, at growing intervals. Returns whether that has given a new rate.
    pub(super) fn end_epoch(&mut self, epoch: u64, limits: impl FnOnce() -> SearchLimits) -> bool {
        self.first_length.take_if(|(first, _)| epoch <= *first);
        let epochs = self.first_length.map(|(first, _)| epoch - first);
        let is_due =
            self.reading.size.items.is_some() && epochs.is_none_or(|epochs| epochs >= self.length_due);
        let Some(items) = is_due.then(|| self.path.count(&self.target, &limits())).flatten() else {
            return false;
        };
        let (_, before) = *self.first_length.get_or_insert((epoch, items));
        self.length_due = epochs.map_or(1, |epochs| epochs + 1 + epochs / 8);
        // A length that stays or falls says nothing about the growth that was seen.
        let length =
            epochs.filter(|_| items > before).map(|epochs| (items, (items - before) as f64 / epochs as f64));
        self.length = length.or(self.length);
        length.is_some()
    }

    /// Describes it as the holder of one site.
    pub(super) fn holder(&self, task: TaskId, are_objects: bool) -> Holder {
        let (mut holder, share) = (self.described.clone(), &self.sites[&task]);
        (holder.blocks_held, holder.blocks_sought) = (share.held as u64, share.sought as u64);
        holder.types.retain(|_| are_objects);
        if let Some(((items, per_epoch), before)) = self.length.zip(holder.variable.items) {
            // The bytes and types were counted at an earlier length.
            let scaled = |count: u64| (count as f64 * items.max(before) as f64 / before.max(1) as f64) as u64;
            holder.types.iter_mut().for_each(|kind| kind.count = scaled(kind.count));
            holder.kept_bytes = holder.kept_bytes.map(scaled);
            (holder.variable.items, holder.items_per_epoch) = (Some(items.max(before)), Some(per_epoch));
        }
        holder
    }
}
