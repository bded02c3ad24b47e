//! Runs one search of a process for the variables that may hold some sites' blocks.
//!
//! The search widens from the user's own variables until each site has a candidate. A candidate counts only if a
//! second search, along its path alone, reaches the blocks again.

use std::collections::BTreeMap;
use std::ops::Range;

use rustc_hash::FxHashSet;
use tracer_collect::ledger::SampleBlock;
use tracer_host::process::thread_ids;
use tracer_model::{HolderQuery, OwnerKind, Pid, SearchResult};

use super::candidate::{self, Candidate, HitPath};
use super::growth::{PEAK_SHARE, Size};
use super::limits::SearchLimits;
use super::owners::{ENDED, MIN_LOST, Owners, Unheld};
use super::ref_path::{Reading, RefPath};
use super::roots::{self, PathOrigin, PythonRoots, RootTier};
use super::search::{GraphSearch, Hit, Node, NodeId, NodeKind, Readers, Tree};
use super::{SearchTarget, naming, ranking};
use crate::cpython::objects::Link;

/// The confirming search must reach this many blocks, or fewer if the candidate needed fewer.
pub(super) const MIN_CONFIRMED: usize = 8;
/// Confirmation is retried, because a variable that is replaced at every step can vanish between two reads.
pub(super) const ATTEMPTS: usize = 3;
/// A site has at most this many candidates. A large cache may have most of its blocks, beside a small list that grows.
const MAX_CANDIDATES: usize = 3;
/// A search ends once the sites without a candidate make up less than this share of the growth. They often turn
/// out to have the same holder as the others.
const MINOR_SHARE: f64 = 0.1;
pub(super) const NOT_GROWING: &str = "the variables that reach the blocks were not seen to grow with them";

#[derive(Clone, Copy)]
pub(super) struct Site<'a> {
    pub(super) query: &'a HolderQuery,
    /// Its sample blocks, from the oldest to the newest.
    pub(super) blocks: &'a [SampleBlock],
}

pub(super) enum Found<'a> {
    /// A variable that may be the holder, with the site's blocks that it reaches. It has none if it was only seen
    /// to be large.
    Candidate(&'a RefPath, &'a Reading, Vec<SampleBlock>),
    Result(SearchResult),
}

/// Receives a site's index and what was found for it, as soon as that is known.
type OnFound<'a> = &'a mut dyn FnMut(usize, Found<'_>);

/// What a candidate must reach: `least` of some of a site's sample blocks.
struct Goal {
    /// The indices of those blocks, in order.
    samples: Vec<usize>,
    least: usize,
}

struct SearchRun<'a> {
    target: &'a SearchTarget,
    readers: &'a Readers<'a>,
    roots: Option<&'a PythonRoots>,
    limits: &'a SearchLimits,
    sites: &'a [Site<'a>],
    samples: &'a [SampleBlock],
    /// The sites that have no candidate yet, each with its range of `samples`.
    pending: BTreeMap<usize, Range<usize>>,
    /// The variables that are known not to grow.
    excluded: &'a [RefPath],
    readings: Vec<(RefPath, Reading)>,
    /// The number of hits when `report_found` last ran.
    hits_seen: usize,
    /// Whether a candidate was found, but was gone when it was to be confirmed.
    is_unstable: bool,
    report: OnFound<'a>,
}

/// Reports candidates or a result for each site, except for minor ones. A search can miss a variable that is
/// replaced while it is read, and then find the blocks unreached or behind a stale pointer. Those results must come
/// from a second whole search.
pub(super) fn search(
    target: &SearchTarget,
    sites: &[Site],
    excluded: &[RefPath],
    limits: &SearchLimits,
    report: OnFound,
) {
    let blocks = without_excluded(target, sites, excluded, limits);
    let sites = &Vec::from_iter(sites.iter().zip(&blocks).map(|(&site, blocks)| Site { blocks, ..site }));
    let mut doubtful = Vec::new();
    search_once(target, sites, excluded, limits, &mut |index, found| match &found {
        Found::Result(SearchResult::Lost(_)) => doubtful.push(index),
        Found::Result(SearchResult::Owned(owner)) if owner.kind != OwnerKind::Garbage => doubtful.push(index),
        Found::Candidate(path, reading, _) if path.may_be_stale(&reading.holder) => doubtful.push(index),
        _ => report(index, found),
    });
    doubtful.dedup();
    if !doubtful.is_empty() {
        let sites = Vec::from_iter(doubtful.iter().map(|&index| sites[index]));
        search_once(target, &sites, excluded, limits, &mut |index, found| report(doubtful[index], found));
    }
}

/// Returns each site's blocks without those of the variables that are known not to grow, if enough are left. A full
/// cache can have nearly all of them, and the holder would then never reach its share.
fn without_excluded(
    target: &SearchTarget,
    sites: &[Site],
    excluded: &[RefPath],
    limits: &SearchLimits,
) -> Vec<Vec<SampleBlock>> {
    let (samples, ranges) = concatenate(sites.iter().map(|site| site.blocks));
    let held_by = |path: &RefPath| {
        let read = target.read(|readers, roots| {
            path.read(roots, GraphSearch::new(readers, limits, &samples), &[], |size, _| !size.is_estimate)
        });
        read.flatten().map(|reading| reading.held)
    };
    let held = FxHashSet::from_iter(excluded.iter().filter_map(held_by).flatten());
    let rest = |range: Range<usize>| {
        let rest = Vec::from_iter(range.clone().filter(|at| !held.contains(at)).map(|at| samples[at]));
        if rest.len() >= MIN_LOST { rest } else { samples[range].to_vec() }
    };
    ranges.into_iter().map(rest).collect()
}

/// Returns the sample blocks of all sites, and each site's range among them.
pub(super) fn concatenate<'a>(
    sites: impl Iterator<Item = &'a [SampleBlock]>,
) -> (Vec<SampleBlock>, Vec<Range<usize>>) {
    let (mut samples, mut ranges) = (Vec::new(), Vec::new());
    for blocks in sites {
        ranges.push(samples.len()..samples.len() + blocks.len());
        samples.extend(blocks);
    }
    (samples, ranges)
}

fn search_once(
    target: &SearchTarget,
    sites: &[Site],
    excluded: &[RefPath],
    limits: &SearchLimits,
    report: OnFound,
) {
    let (samples, ranges) = concatenate(sites.iter().map(|site| site.blocks));
    let threads = thread_ids(target.pid);
    let searched = target.read(|readers, roots| {
        let (samples, pending) = (&samples, ranges.into_iter().enumerate().collect());
        let (readings, hits_seen, is_unstable) = Default::default();
        SearchRun {
            target,
            readers,
            roots,
            limits,
            sites,
            samples,
            pending,
            excluded,
            readings,
            hits_seen,
            is_unstable,
            report,
        }
        .run(&threads)
    });
    if searched.is_none() {
        (0..sites.len()).for_each(|index| report(index, Found::Result(SearchResult::Unknown(ENDED.into()))));
    }
}

/// Returns the root of the path to a node, unless that is native memory or has no name.
fn python_origin(root: &Node) -> Option<PathOrigin> {
    match (root.kind, root.link) {
        (NodeKind::Object, Link::Attribute(name)) => Some(PathOrigin::Module(root.address, name)),
        (NodeKind::Frame, Link::Word(code)) => Some(PathOrigin::Function(code)),
        (NodeKind::State, _) => Some(PathOrigin::State),
        _ => None,
    }
}

fn python_path(tree: &Tree, id: NodeId) -> Option<RefPath> {
    let nodes = tree.nodes_to(id);
    Some(RefPath {
        origin: python_origin(&nodes[0])?,
        links: nodes[1..].iter().map(|node| node.link).collect(),
    })
}

impl SearchRun<'_> {
    fn run(mut self, threads: &[Pid]) {
        let limits = self.limits.minus_reserve();
        let mut search = GraphSearch::new(self.readers, &limits, self.samples);
        for path in self.excluded.iter().filter(|path| !path.links.is_empty()) {
            let found = path.locate(self.readers, self.roots, &limits);
            found.ends().for_each(|node| _ = search.tree.mark_visited(node.address));
        }
        let is_open = self.search_python(&mut search).and_then(|()| self.search_native(&mut search));
        if is_open.and_then(|()| self.report_found(&search, 3)).is_none() {
            return;
        }
        let unheld = |(&index, range): (&usize, &Range<usize>)| Unheld {
            range: range.clone(),
            package: self.sites[index].query.made_in.as_deref(),
            has_objects: self.sites[index].query.has_objects(),
        };
        let unknown = |reason: &str| vec![SearchResult::Unknown(reason.into()); self.pending.len()];
        let results = match self.readers.image.is_alive() {
            true if self.is_unstable => unknown("what held the blocks changed while it was being read"),
            // What only the excluded variables reach would look as if nothing did.
            true if self.excluded.iter().any(|path| !path.links.is_empty()) => unknown(NOT_GROWING),
            _ => Owners { target: self.target, roots: self.roots, threads, search: &mut search }
                .explain(&Vec::from_iter(self.pending.iter().map(unheld)), limits.nodes),
        };
        self.pending
            .keys()
            .zip(results)
            .for_each(|(&index, result)| (self.report)(index, Found::Result(result)));
    }

    /// Searches from Python's roots, best tier first. This and the next methods return `None` once the sites
    /// have their candidates, so that `?` ends the search.
    fn search_python(&mut self, search: &mut GraphSearch<'_>) -> Option<()> {
        let Some((roots, objects)) = self.roots.zip(self.readers.objects.as_ref()) else { return Some(()) };
        let stable_frames = roots.stable_frames(self.readers.image, objects);
        roots.exclude_modules(search);
        // A peak would be over by the time that all libraries have been searched.
        let has_peak = self.sites.iter().any(|site| site.query.pile_up.is_some());
        for tier in if has_peak { RootTier::FRAMES_FIRST } else { RootTier::ALL } {
            roots.add(search, tier, &stable_frames);
            search.follow_graphs();
            if tier == RootTier::Transient {
                self.report_largest(&search.tree)?;
            }
            self.search_containers(search, tier == RootTier::Unnamed)?;
        }
        roots.exclude_shared(search);
        search.follow_maybe_ptrs();
        self.search_containers(search, false)
    }

    /// Finishes the partly read containers that lead to a hit and then, if `all` is set, the others.
    fn search_containers(&mut self, search: &mut GraphSearch<'_>, all: bool) -> Option<()> {
        loop {
            while search.read_more(false) {}
            self.report_found(search, 2)?;
            if !all || !search.read_more(true) {
                return Some(());
            }
        }
    }

    fn search_native(&mut self, search: &mut GraphSearch<'_>) -> Option<()> {
        let image = self.readers.image;
        // A GPU's driver lists every block that it has handed out, and any handle or stale word leads to that list.
        search.exclude_reachable(roots::driver_globals(image));
        // The native stack of a Python thread has only short-lived pointers.
        let stacks =
            roots::stacks(image).into_iter().map(|(stack, _)| stack).filter(|_| self.roots.is_none());
        for ranges in [roots::globals(image, self.roots.is_some()), stacks.collect()] {
            ranges.into_iter().for_each(|range| search.add_words(range));
            search.follow_maybe_ptrs();
            self.search_containers(search, true)?;
        }
        Some(())
    }

    fn has_work(&self) -> Option<()> {
        // Beside a finding, a site that has only begun to rise is no reason to go on.
        let has_finding = self.sites.iter().any(|site| !site.query.is_early);
        let growth = |&Site { query, .. }: &Site<'_>| {
            let bytes = query.leaked.or(query.pile_up.map(|height| height as f64));
            bytes.filter(|_| !(has_finding && query.is_early)).unwrap_or(0.0)
        };
        let pending: f64 = self.pending.keys().map(|&index| growth(&self.sites[index])).sum();
        (!self.pending.is_empty() && pending >= MINOR_SHARE * self.sites.iter().map(growth).sum::<f64>())
            .then_some(())
    }

    /// Reports the largest variables for each peak. A pile that is replaced by a larger one at each step, as by
    /// concatenation, has new blocks before a search can reach the sampled ones.
    fn report_largest(&mut self, tree: &Tree) -> Option<()> {
        for index in Vec::from_iter(self.pending.keys().copied()) {
            let Some(height) = self.sites[index].query.pile_up else { continue };
            let largest = ranking::largest(tree, PEAK_SHARE * height as f64 / 2.0);
            for path in largest.into_iter().filter_map(|id| python_path(tree, id)).take(MAX_CANDIDATES) {
                if let Some(at) = self.confirm(&path, tree, &Goal { samples: Vec::new(), least: 0 }) {
                    self.pending.remove(&index);
                    (self.report)(index, Found::Candidate(&path, &self.readings[at].1, Vec::new()));
                }
            }
        }
        self.has_work()
    }

    /// Confirms and reports each candidate that reaches at least `1 / share` of its site's sample blocks, and those
    /// that reach that share of the blocks which it leaves.
    fn report_found(&mut self, search: &GraphSearch<'_>, share: usize) -> Option<()> {
        let is_stale =
            std::mem::replace(&mut self.hits_seen, search.hits.len()) == search.hits.len() && share == 2;
        for (index, range) in self.pending.clone().into_iter().filter(|_| !is_stale) {
            let least = range.len().div_ceil(share).max(range.len().min(2));
            let mut goal = Goal { samples: range.collect(), least };
            for _ in 0..MAX_CANDIDATES {
                let Some((path, held)) = self.best_path(search, &goal) else { break };
                let Some(at) = self.confirm(&path, &search.tree, &goal) else {
                    self.is_unstable |= self.pending.contains_key(&index) && !self.limits.is_exceeded();
                    break;
                };
                if self.is_coincidence(&path, &self.readings[at].1, self.sites[index].query) {
                    break;
                }
                self.pending.remove(&index);
                let blocks = held.iter().map(|&at| self.samples[goal.samples[at]]).collect();
                (self.report)(index, Found::Candidate(&path, &self.readings[at].1, blocks));
                let rest = (0..).zip(&goal.samples).filter(|(at, _)| held.binary_search(at).is_err());
                let samples = Vec::from_iter(rest.map(|(_, &sample)| sample));
                goal = Goal { least: samples.len().div_ceil(share).max(MIN_LOST), samples };
            }
        }
        self.has_work()
    }

    /// Whether only guessed pointers lead from a library's own object to blocks that were made outside that library.
    /// Its native objects may well point to much that they do not keep.
    fn is_coincidence(&self, path: &RefPath, reading: &Reading, query: &HolderQuery) -> bool {
        let variable = &reading.holder.variable;
        self.roots.is_some_and(|roots| roots.is_library(&path.origin))
            && reading.is_behind_words
            && variable.items.is_none()
            && !variable.root_module().is_some_and(|module| query.calls(module))
    }

    /// Reads a variable on its own, unless that has been done, and returns the reading's position if it meets a goal.
    fn confirm(&mut self, path: &RefPath, tree: &Tree, goal: &Goal) -> Option<usize> {
        // The blocks of a long container are looked for again only if its length fails to show its growth.
        let is_enough = |size: &Size, held: &[usize]| {
            let own = held.iter().filter(|sample| goal.samples.binary_search(sample).is_ok());
            size.is_estimate || own.count() >= goal.least.min(MIN_CONFIRMED)
        };
        let is_met = |reading: &Reading| is_enough(&reading.size, &reading.held);
        if let Some(at) = self.readings.iter().position(|(known, _)| known == path) {
            return is_met(&self.readings[at].1).then_some(at);
        }
        let limits = self.limits.minus_nodes(tree.len());
        let read =
            |_| path.read(self.roots, GraphSearch::new(self.readers, &limits, self.samples), &[], is_enough);
        self.readings.push((path.clone(), (0..ATTEMPTS).filter_map(read).find(is_met)?));
        Some(self.readings.len() - 1)
    }

    /// Returns the path to the likeliest holder, and the positions in the goal of the blocks that it reaches.
    fn best_path(&self, search: &GraphSearch<'_>, goal: &Goal) -> Option<(RefPath, Vec<usize>)> {
        let (origin, candidate) = self.choose(search, goal)?;
        let Candidate { links, held, .. } = self.deepen(&origin, candidate, search, self.limits, goal);
        let is_stack = |words| roots::stacks(self.readers.image).iter().any(|(stack, _)| stack == words);
        let is_credible = match &origin {
            // A framework's allocator points to all its blocks, but does not hold them.
            PathOrigin::Words(_) if self.roots.is_some() && self.samples[goal.samples[0]].is_cached => false,
            // One word of a stack may be left from a call that has returned.
            PathOrigin::Words(words) => !is_stack(words) || held.len() >= MIN_LOST,
            _ => !links.is_empty(),
        };
        let path = RefPath { origin, links };
        (is_credible && !self.excluded.contains(&path)).then_some((path, held))
    }

    /// Searches the branch at which a candidate stopped again, without its siblings. A field such as
    /// `last_batch` may have reached the newest blocks before their real container could.
    fn deepen(
        &self,
        origin: &PathOrigin,
        mut candidate: Candidate,
        search: &GraphSearch<'_>,
        limits: &SearchLimits,
        goal: &Goal,
    ) -> Candidate {
        let Some(branch) = candidate.branch.take() else { return candidate };
        let path = RefPath { origin: origin.clone(), links: [&candidate.links[..], &[branch.link]].concat() };
        let limits = limits.minus_nodes(search.tree.len());
        let mut alone = GraphSearch::new(self.readers, &limits, self.samples);
        branch.siblings.iter().for_each(|&sibling| _ = alone.tree.mark_visited(search.tree[sibling].address));
        path.follow(self.roots, &mut alone);
        while alone.read_more(false) {}
        match self.choose(&alone, goal) {
            Some((_, deeper)) if deeper.links.len() > candidate.links.len() => {
                self.deepen(origin, deeper, &alone, &limits, goal)
            }
            _ => candidate,
        }
    }

    /// Traces each of a site's hits back to its root, and picks the holder among those paths.
    fn choose(&self, search: &GraphSearch<'_>, goal: &Goal) -> Option<(PathOrigin, Candidate)> {
        let (tree, mut origins) = (&search.tree, Vec::<PathOrigin>::new());
        let stacks = roots::stacks(self.readers.image);
        let stack_or_global = |slot| match stacks.iter().find(|(stack, _)| stack.contains(&slot)) {
            Some((stack, _)) => Some(stack.clone()),
            None => naming::global(self.readers.image, slot).map(|(words, ..)| words),
        };
        let hit_path = |hit: &Hit| {
            let (sample, nodes) = (goal.samples.binary_search(&hit.sample).ok()?, tree.path_to(hit.node));
            let origin = match (python_origin(&tree[nodes[0]]), nodes.get(1).map(|&id| tree[id].link)) {
                (Some(origin), _) => origin,
                (_, Some(Link::Word(slot))) => {
                    let has_slot = |it: &&_| matches!(it, PathOrigin::Words(words) if words.contains(&slot));
                    let known = origins.iter().find(has_slot).cloned();
                    known.or_else(|| stack_or_global(slot).map(PathOrigin::Words))?
                }
                _ => return None,
            };
            let index = origins.iter().position(|known| *known == origin).unwrap_or(origins.len());
            origins.extend((index == origins.len()).then_some(origin));
            Some(HitPath { origin: index, steps: tree.python_steps(hit.node), sample, bytes: hit.bytes })
        };
        let hit_paths: Vec<_> = search.hits.iter().filter_map(hit_path).collect();
        let candidate = candidate::choose(
            &Vec::from_iter(goal.samples.iter().map(|&at| self.samples[at])),
            &hit_paths,
            goal.least,
        )?;
        Some((origins.swap_remove(candidate.origin), candidate))
    }
}
