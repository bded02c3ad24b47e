//! One search of a process for the holders of some sites' blocks.
//!
//! It widens from the user's own variables, and ends once each site has a holder. That is believed only if a second
//! search, along its path alone, reaches the blocks again. A variable that is replaced while it is read can be missed,
//! so what is found for want of one, a loss or a pointer that may be stale, is put to a second whole search.

use std::collections::BTreeMap;
use std::ops::Range;

use tracer_core::ledger::Specimen;
use tracer_model::Outcome;

use super::choice::{self, Choice, Trail};
use super::roots::{self, Origin, PythonRoots, Tier};
use super::search::{Hit, Kind, Lens, Node, Search};
use super::way::Way;
use super::{Ration, Subject, naming};
use crate::cpython::objects::Link;

/// Fewer blocks than this may only be between two pointers.
const LEAST_LOST: usize = 3;
/// The blocks that a second search must reach, where there are so many.
const CONFIRMING: usize = 8;
/// A variable that is replaced at every step can be gone between two reads.
const ATTEMPTS: usize = 3;
const ENDED: &str = "the process ended before it could be searched";

/// Is told of each site's outcome, by its index, as soon as there is one.
type Tell<'a> = &'a mut dyn FnMut(usize, Outcome, Option<Way>);

struct Hunt<'a> {
    subject: &'a Subject,
    lens: &'a Lens<'a>,
    roots: Option<&'a PythonRoots>,
    ration: &'a Ration,
    specimens: &'a [Specimen],
    /// The sites that have no outcome yet, each with its specimens.
    open: BTreeMap<usize, Range<usize>>,
    /// The hits when the sites were last looked at.
    seen: usize,
    has_wavered: bool,
    tell: Tell<'a>,
}

/// Takes each site's specimens, oldest first.
pub(super) fn hunt(subject: &Subject, sites: &[&[Specimen]], ration: &Ration, tell: Tell<'_>) {
    let mut doubtful = Vec::new();
    once(
        subject,
        sites.iter().copied().enumerate(),
        ration,
        &mut |index, outcome, way| match (&outcome, &way) {
            (Outcome::Lost, _) => doubtful.push((index, sites[index])),
            (Outcome::Held(holder), Some(way)) if way.may_be_stale(holder) => {
                doubtful.push((index, sites[index]))
            }
            _ => tell(index, outcome, way),
        },
    );
    if !doubtful.is_empty() {
        once(subject, doubtful.into_iter(), ration, tell);
    }
}

fn once<'a>(
    subject: &Subject,
    sites: impl Iterator<Item = (usize, &'a [Specimen])>,
    ration: &Ration,
    tell: Tell<'_>,
) {
    let (mut specimens, mut open) = (Vec::new(), BTreeMap::new());
    for (index, site) in sites {
        open.insert(index, specimens.len()..specimens.len() + site.len());
        specimens.extend(site);
    }
    let searched = subject.read(|lens, roots| {
        Hunt {
            subject,
            lens,
            roots,
            ration,
            specimens: &specimens,
            open: open.clone(),
            seen: 0,
            has_wavered: false,
            tell,
        }
        .run()
    });
    if searched.is_none() {
        open.into_keys().for_each(|index| tell(index, Outcome::Unknown(ENDED.into()), None));
    }
}

impl Hunt<'_> {
    fn run(mut self) {
        let ration = self.ration.with_reserve();
        let mut search = Search::new(self.lens, &ration, self.specimens);
        if self.through_python(&mut search).is_none() || self.through_native(&mut search).is_none() {
            return;
        }
        self.conclude(&search, 3);
        if !self.subject.has_python() && self.subject.has_chunks && !self.open.is_empty() {
            search.follow_vague();
        }
        for (index, range) in std::mem::take(&mut self.open) {
            let outcome = self
                .why_not_lost(&search, range)
                .map_or(Outcome::Lost, |reason| Outcome::Unknown(reason.into()));
            (self.tell)(index, outcome, None);
        }
    }

    /// For a site that has no holder.
    fn why_not_lost(&self, search: &Search<'_>, range: Range<usize>) -> Option<&'static str> {
        let (image, specimens) = (self.lens.image, &self.specimens[range.clone()]);
        let hits = search.hits.iter().filter(|hit| range.contains(&hit.specimen));
        let reached = choice::held(self.specimens, hits.map(|hit| (hit.specimen, hit.bytes))).len();
        let is_live = |it: &&Specimen| {
            it.is_cached
                || self.lens.natives.block(it.address).is_some()
                || it.address.is_multiple_of(super::image::PAGE) && image.area(it.address).is_some()
        };
        Some(match () {
            _ if !image.is_alive() => ENDED,
            _ if self.has_wavered => "what held the blocks changed while it was being read",
            _ if search.is_partial() => {
                "the search met its limit of time or memory, or part of the job is in swap"
            }
            _ if 4 * reached > range.len() => {
                "the blocks are reached, but no one variable has a third of them, old and new"
            }
            _ if !self.subject.has_chunks => {
                "the job's malloc is not glibc's, so its native objects cannot be followed"
            }
            _ if self.roots.is_some() => {
                "no variable was found to reach the blocks. They may be cyclic garbage, or kept or lost by a native library"
            }
            _ if self.subject.has_python() => {
                "the job's interpreter cannot be read; it must be CPython 3.8 to 3.14"
            }
            _ if image.shares_memory || roots::stacks(image).len() < self.subject.threads() => {
                "no pointer to the blocks was found, but shared memory or a thread's stack could not be searched"
            }
            _ if specimens.len() < LEAST_LOST
                || 4 * specimens.iter().filter(is_live).count() < 3 * specimens.len()
                || specimens[0].is_page =>
            {
                "too few blocks are known to be live to say that nothing points to them"
            }
            _ => return None,
        })
    }

    /// `None` once every site has its holder; and so for the next three.
    fn through_python(&mut self, search: &mut Search<'_>) -> Option<()> {
        let Some((roots, objects)) = self.roots.zip(self.lens.objects.as_ref()) else { return Some(()) };
        let lasting = roots.lasting_frames(self.lens.image, objects);
        roots.fence(search);
        for tier in Tier::ALL {
            roots.add(search, tier, &lasting);
            search.follow_graphs();
            self.through_containers(search, tier == Tier::Unnamed)?;
        }
        search.follow_doubts();
        self.through_containers(search, false)
    }

    /// Reads the rest of the large containers beneath which something was hit, and then perhaps `all` others.
    fn through_containers(&mut self, search: &mut Search<'_>, all: bool) -> Option<()> {
        loop {
            while search.read_more(false) {}
            self.conclude(search, 2)?;
            if !all || !search.read_more(true) {
                return Some(());
            }
        }
    }

    fn through_native(&mut self, search: &mut Search<'_>) -> Option<()> {
        let image = self.lens.image;
        // A Python thread's stack has only passing pointers.
        let stacks =
            roots::stacks(image).into_iter().map(|(stack, _)| stack).filter(|_| self.roots.is_none());
        for ranges in [roots::globals(image), stacks.collect()] {
            ranges.into_iter().for_each(|range| _ = search.add_words(range));
            search.follow_doubts();
            self.through_containers(search, true)?;
        }
        Some(())
    }

    /// Settles the sites for which one holder has a block in every `share`.
    fn conclude(&mut self, search: &Search<'_>, share: usize) -> Option<()> {
        let is_stale =
            std::mem::replace(&mut self.seen, search.hits.len()) == search.hits.len() && share == 2;
        for (index, range) in self.open.clone().into_iter().filter(|_| !is_stale) {
            let (specimens, least) =
                (&self.specimens[range.clone()], range.len().div_ceil(share).max(range.len().min(2)));
            let Some((way, held)) = self.way(search, &range, least) else { continue };
            let ration = self.ration.less(search.tree.len());
            let confirmed = (0..ATTEMPTS).find_map(|_| {
                let fresh = Search::new(self.lens, &ration, specimens);
                way.confirm(self.roots, fresh, least.min(CONFIRMING))
            });
            self.has_wavered |= confirmed.is_none() && !self.ration.is_spent();
            if let Some(mut holder) = confirmed {
                holder.blocks_held = holder.blocks_held.max(held as u64);
                self.open.remove(&index);
                (self.tell)(index, Outcome::Held(holder), Some(way));
            }
        }
        (!self.open.is_empty()).then_some(())
    }

    /// The likeliest way, with the specimens that lie along it.
    fn way(&self, search: &Search<'_>, range: &Range<usize>, least: usize) -> Option<(Way, usize)> {
        let (origin, choice) = self.choose(search, range, least)?;
        let choice = self.deepen(&origin, choice, search, self.ration, range, least);
        match &origin {
            // A framework's allocator has pointers to all its blocks.
            Origin::Words(_) if self.roots.is_some() && self.specimens[range.start].is_cached => false,
            // One word of a stack may be left from a call that has returned.
            Origin::Words(words)
                if roots::stacks(self.lens.image).iter().any(|(stack, _)| stack == words) =>
            {
                choice.held >= LEAST_LOST
            }
            Origin::Words(_) => true,
            _ => !choice.guide.is_empty(),
        }
        .then_some((Way { origin, guide: choice.guide }, choice.held))
    }

    /// A field such as `last_batch` may have claimed the newest blocks before their container could. So the
    /// branch at which a choice has stopped is searched again, alone.
    fn deepen(
        &self,
        origin: &Origin,
        mut choice: Choice,
        search: &Search<'_>,
        ration: &Ration,
        range: &Range<usize>,
        least: usize,
    ) -> Choice {
        let Some(branch) = choice.branch.take() else { return choice };
        let way = Way { origin: origin.clone(), guide: [&choice.guide[..], &[branch.link]].concat() };
        let ration = ration.less(search.tree.len());
        let mut alone = Search::new(self.lens, &ration, self.specimens);
        branch.rivals.iter().for_each(|&rival| _ = alone.tree.claim(search.tree[rival].address));
        let mut alone = way.follow(self.roots, alone);
        while alone.read_more(false) {}
        match self.choose(&alone, range, least) {
            Some((_, deeper)) if deeper.guide.len() > choice.guide.len() => {
                self.deepen(origin, deeper, &alone, &ration, range, least)
            }
            _ => choice,
        }
    }

    fn choose(&self, search: &Search<'_>, range: &Range<usize>, least: usize) -> Option<(Origin, Choice)> {
        let (tree, mut origins) = (&search.tree, Vec::<Origin>::new());
        let stacks = roots::stacks(self.lens.image);
        let trail = |hit: &Hit| {
            let nodes = tree.trail(hit.node);
            let origin = match (tree[nodes[0]], nodes.get(1).map(|&id| tree[id].link)) {
                (Node { kind: Kind::Object, address, link: Link::Attribute(name), .. }, _) => {
                    Origin::Module(address, name)
                }
                (Node { kind: Kind::Frame, link: Link::Word(code), .. }, _) => Origin::Function(code),
                (Node { kind: Kind::State, .. }, _) => Origin::State,
                (_, Some(Link::Word(slot))) => {
                    let known = origins
                        .iter()
                        .find(|origin| matches!(origin, Origin::Words(words) if words.contains(&slot)));
                    let stack =
                        || stacks.iter().map(|(stack, _)| stack).find(|stack| stack.contains(&slot)).cloned();
                    known.cloned().or_else(|| {
                        Some(Origin::Words(
                            stack().or_else(|| Some(naming::global(self.lens.image, slot)?.0))?,
                        ))
                    })?
                }
                _ => return None,
            };
            let place = origins.iter().position(|known| *known == origin).unwrap_or(origins.len());
            origins.extend((place == origins.len()).then_some(origin));
            let named = nodes[1..].iter().take_while(|&&id| tree[id].kind.is_python());
            Some(Trail {
                origin: place,
                steps: named.map(|&id| (tree[id].link, id)).collect(),
                specimen: hit.specimen - range.start,
                bytes: hit.bytes,
            })
        };
        let trails: Vec<_> =
            search.hits.iter().filter(|hit| range.contains(&hit.specimen)).filter_map(trail).collect();
        let choice = choice::choose(&self.specimens[range.clone()], &trails, least)?;
        Some((origins.swap_remove(choice.origin), choice))
    }
}
