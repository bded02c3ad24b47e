//! A breadth-first search of a process's objects, which leaves a tree of who reached each first.
//!
//! Sure references come before autograd graphs, and both before words that only look like pointers. So a
//! stale word seldom finds anything left to claim.

mod native;
mod python;
mod tree;

use std::collections::VecDeque;
use std::ops::Range;

use rustc_hash::FxHashMap;
use tracer_core::ledger::Specimen;

use super::Ration;
use super::image::{Image, PAGE};
use super::native::Natives;
use crate::cpython::objects::{Contents, Link, Objects};
pub(super) use tree::{Kind, Node, NodeId, Tree};

/// The first nodes are those of the user's own variables, which change at every step. Each is read afresh.
const VOLATILE_NODES: usize = 20_000;
/// After that, the pages are read again, and the clock, once in so many steps.
const STRIDE: u64 = 4096;
const MAX_DOUBTS: usize = 1 << 20;
/// Hits that are noted for one block, and for one page.
const BLOCK_HITS: u8 = 16;
const PAGE_HITS: u8 = 128;

/// What a search reads with.
pub(super) struct Lens<'a> {
    pub(super) image: &'a Image,
    pub(super) objects: Option<Objects<'a, Image>>,
    pub(super) natives: Natives<'a>,
}

/// A node has been found to own or to point into a specimen.
#[derive(Clone, Copy)]
pub(super) struct Hit {
    pub(super) node: NodeId,
    pub(super) specimen: usize,
    /// How much of it the node uses.
    pub(super) bytes: u64,
}

/// A word that may be a pointer.
struct Doubt {
    parent: NodeId,
    link: Link,
    address: u64,
    /// The blocks of different sizes that lie between it and a Python object.
    hops: u8,
    /// The size of the block that it was in.
    size: u32,
}

pub(super) struct Search<'a> {
    lens: &'a Lens<'a>,
    ration: &'a Ration,
    pub(super) specimens: &'a [Specimen],
    /// Their places, in order of address, each with its hits so far.
    by_address: Vec<(Range<u64>, usize, u8)>,
    pub(super) tree: Tree,
    pub(super) hits: Vec<Hit>,
    /// From a root on, only these links are followed.
    pub(super) guide: &'a [Link],
    /// Whether the search goes on beneath the guide's end.
    pub(super) is_deep: bool,
    /// Whether values that have no name are followed.
    pub(super) takes_temporaries: bool,
    /// Whether words that may be pointers are noted.
    pub(super) doubts_words: bool,
    /// The items of a container that are read at first.
    pub(super) sample: u64,
    /// The containers that have more, each with the items that have been read from its end.
    pub(super) sampled: Vec<(NodeId, u64)>,
    /// The total length of the containers at the guide's end.
    pub(super) items: Option<u64>,
    /// The objects beneath the guide's end, by type, as far as the samples tell.
    pub(super) census: FxHashMap<u64, f32>,
    sure: VecDeque<NodeId>,
    graphs: VecDeque<NodeId>,
    doubts: VecDeque<Doubt>,
    /// Pointers into memory whose blocks are not known.
    vague: Vec<u64>,
    contents: Contents,
    steps: u64,
    /// Whether something was left out.
    has_gaps: bool,
    is_spent: bool,
}

impl<'a> Search<'a> {
    pub(super) fn new(lens: &'a Lens<'a>, ration: &'a Ration, specimens: &'a [Specimen]) -> Self {
        let place =
            |(index, it): (_, &Specimen)| (it.address..it.address.saturating_add(it.size.max(1)), index, 0);
        let mut by_address: Vec<_> = specimens.iter().enumerate().map(place).collect();
        by_address.sort_by_key(|(range, ..)| range.start);
        lens.image.refresh();
        Self {
            lens,
            ration,
            specimens,
            by_address,
            tree: Tree::default(),
            hits: Vec::new(),
            guide: &[],
            is_deep: true,
            takes_temporaries: false,
            doubts_words: true,
            sample: 4096,
            sampled: Vec::new(),
            items: None,
            census: FxHashMap::default(),
            sure: VecDeque::new(),
            graphs: VecDeque::new(),
            doubts: VecDeque::new(),
            vague: Vec::new(),
            contents: Contents::default(),
            steps: 0,
            has_gaps: false,
            is_spent: false,
        }
    }

    pub(super) fn lens(&self) -> &'a Lens<'a> {
        self.lens
    }

    /// Whether a limit was met, or memory was in swap.
    pub(super) fn is_partial(&self) -> bool {
        self.has_gaps || self.is_spent || self.lens.image.has_met_swap.get()
    }

    /// Counts a step, and says whether another may be taken.
    fn goes_on(&mut self) -> bool {
        self.steps += 1;
        if self.steps.is_multiple_of(STRIDE) {
            self.lens.image.refresh();
            self.lens.image.heed_swap();
            self.is_spent |= self.ration.is_spent() || !self.lens.image.is_alive();
        }
        self.is_spent |= self.tree.len() >= self.ration.nodes;
        !self.is_spent
    }

    /// Adds a module or a frame, and the threads' states if `address` is 0.
    pub(super) fn add_root(&mut self, kind: Kind, address: u64, link: Link) -> NodeId {
        let root = self.tree.add(None, link, address, kind, 1.0);
        self.sure.push_back(root);
        root
    }

    /// Whether the guide lets a link be followed from a node.
    fn admits(&self, parent: NodeId, link: Link) -> bool {
        match (self.guide.get(self.tree[parent].depth as usize), link) {
            (_, Link::Temporary) if !self.takes_temporaries => false,
            (None, _) => self.is_deep,
            (Some(Link::Item), _) => link.is_item(),
            (Some(Link::Word(_)), Link::Word(_)) => true,
            (Some(&wanted), _) => wanted == link,
        }
    }

    /// The places of the specimens that may overlap a range.
    fn near(&self, range: &Range<u64>) -> Range<usize> {
        let end = self.by_address.partition_point(|(place, ..)| place.start < range.end);
        end - self.by_address[..end].iter().rev().take_while(|(place, ..)| place.end > range.start).count()
            ..end
    }

    fn is_wanted(&self, range: &Range<u64>) -> bool {
        !self.near(range).is_empty()
    }

    /// Notes that a node uses at most `bytes` of a range.
    fn touch(&mut self, node: NodeId, range: &Range<u64>, bytes: u64) {
        for index in self.near(range) {
            let (place, specimen, count) = &mut self.by_address[index];
            let most = if self.specimens[*specimen].is_page { PAGE_HITS } else { BLOCK_HITS };
            if *count < most {
                *count += 1;
                let overlap = place.end.min(range.end).saturating_sub(place.start.max(range.start));
                // The last stands for all that are not noted.
                let bytes =
                    if *count == most && bytes > 0 { place.end - place.start } else { overlap.min(bytes) };
                self.hits.push(Hit { node, specimen: *specimen, bytes });
            }
        }
    }

    /// Charges a node with memory that is not to be read, unless another has been.
    fn own(&mut self, node: NodeId, buffer: &Range<u64>, used: u64) {
        if !buffer.is_empty() {
            self.touch(node, buffer, used);
            if self.tree.claim(buffer.start) {
                self.tree.charge(node, self.lens.image.footprint(buffer));
            }
        }
    }

    fn doubt(&mut self, doubt: Doubt) {
        let place = doubt.address..doubt.address.saturating_add(1);
        if self.doubts_words
            && (self.lens.image.is_pointer(doubt.address) || self.is_wanted(&place))
            && !self.tree.is_claimed(doubt.address)
        {
            self.has_gaps |= self.doubts.len() >= MAX_DOUBTS;
            self.doubts.extend((self.doubts.len() < MAX_DOUBTS).then_some(doubt));
        }
    }

    fn expand(&mut self, id: NodeId) {
        if self.tree.len() < VOLATILE_NODES {
            self.lens.image.refresh();
        }
        match self.tree[id].kind {
            Kind::Object | Kind::Frame | Kind::State => self.expand_python(id),
            Kind::Native(class) => self.expand_native(id, class),
            Kind::Leaf | Kind::Block | Kind::Words => {}
        }
    }

    /// Follows all sure references, short of autograd graphs.
    pub(super) fn follow_references(&mut self) {
        while self.goes_on()
            && let Some(id) = self.sure.pop_front()
        {
            self.expand(id);
        }
    }

    /// The same, and through those graphs.
    pub(super) fn follow_graphs(&mut self) {
        while self.goes_on()
            && let Some(id) = self.sure.pop_front().or_else(|| self.graphs.pop_front())
        {
            self.expand(id);
        }
    }

    /// The same, and then through whatever looks like a pointer.
    pub(super) fn follow_doubts(&mut self) {
        self.follow_graphs();
        while self.goes_on()
            && let Some(doubt) = self.doubts.pop_front()
        {
            self.resolve(doubt);
            self.follow_graphs();
        }
    }
}

/// The addresses of the aligned words in a range, a page at a time.
fn pages(range: Range<u64>) -> impl Iterator<Item = Range<u64>> {
    let start = range.start.next_multiple_of(8);
    (start / PAGE..range.end.div_ceil(PAGE))
        .map(move |page| (page * PAGE).max(start)..((page + 1) * PAGE).min(range.end / 8 * 8))
}
