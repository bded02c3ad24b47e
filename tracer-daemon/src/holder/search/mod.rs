//! Searches a process's objects breadth-first, and records in a tree which object first reached each.
//!
//! Going forward from the roots needs no index of the heap, and usually ends among the user's variables.
//! Certain references are followed first, then autograd graphs, and last the words that only look like
//! pointers. A stale word therefore seldom reaches anything first.

mod native;
mod python;
mod tree;

use std::collections::VecDeque;
use std::ops::Range;

use rustc_hash::{FxHashMap, FxHashSet};
use tracer_collect::ledger::SampleBlock;

use super::image::{MemoryImage, PAGE};
use super::limits::SearchLimits;
use super::native::NativeReader;
use crate::cpython::objects::{Contents, Link, Objects};
pub(super) use tree::{Node, NodeId, NodeKind, Tree};

/// Each of the first nodes is read afresh, because the user's own variables change at every step. The items
/// of a long container seldom do, and an autograd graph never does.
const VOLATILE_NODES: usize = 20_000;
/// Once in this many steps, the cached pages are dropped and the time limits are checked.
const REFRESH_STEPS: u64 = 4096;
/// Autograd graphs are read for at least this many nodes beyond their last hit.
const GRAPH_MARGIN: usize = 16_384;
const MAX_MAYBE_PTRS: usize = 1 << 20;
const RECENT_PTRS: usize = 1 << 14;
/// Native blocks are followed this far from a Python object. Stale words would lead a longer search everywhere.
const MAX_HOPS: u8 = 5;
/// At most this many hits are recorded for a sample block, and `PAGE_HITS` for a page of small objects.
const BLOCK_HITS: u8 = 16;
const PAGE_HITS: u8 = 128;

pub(super) struct Readers<'a> {
    pub(super) image: &'a MemoryImage,
    pub(super) objects: Option<Objects<'a, MemoryImage>>,
    pub(super) native: NativeReader<'a>,
}

/// Records that a node owns or points into a sample block.
#[derive(Clone, Copy)]
pub(super) struct Hit {
    pub(super) node: NodeId,
    pub(super) sample: usize,
    /// How many bytes of the block the node uses.
    pub(super) bytes: u64,
}

struct MaybePtr {
    parent: NodeId,
    link: Link,
    address: u64,
    /// The distance from a Python object, in native blocks of differing sizes. It is 0 below a native root.
    hops: u8,
    /// The size of the block in which the word was found, or 0.
    size: u32,
}

/// How far the autograd graphs that are queued have been read.
#[derive(Default)]
struct GraphProgress {
    nodes: usize,
    /// The number of hits at the last node, and the number of nodes that had been read at the last hit.
    hits: usize,
    nodes_at_hit: Option<usize>,
}

pub(super) struct GraphSearch<'a> {
    pub(super) readers: &'a Readers<'a>,
    limits: &'a SearchLimits,
    pub(super) samples: &'a [SampleBlock],
    /// Each sample's addresses, index and number of hits, sorted by address.
    by_address: Vec<(Range<u64>, usize, u8)>,
    pub(super) tree: Tree,
    pub(super) hits: Vec<Hit>,
    /// The path to follow from a root. If it is empty, every link is followed.
    pub(super) links: &'a [Link],
    /// Whether the search continues beyond the end of `links`.
    pub(super) is_deep: bool,
    /// Whether [`Link::Temporary`] is followed.
    pub(super) follows_temps: bool,
    /// Whether words that may be pointers are queued.
    pub(super) scans_words: bool,
    /// Of a larger container, only this many items are read at first.
    pub(super) item_limit: u64,
    /// The containers with unread items, each with how many items have been read from its end.
    pub(super) partly_read: Vec<(NodeId, u64)>,
    /// The total length of the containers at the end of `links`.
    pub(super) items: Option<u64>,
    /// The words that refer to the objects at the end of `links`.
    pub(super) slots: Vec<u64>,
    /// At most this much of a native block is scanned for pointers.
    pub(super) scan_limit: u64,
    /// The estimated number of objects beyond the end of `links`, by the address of their type.
    pub(super) type_counts: FxHashMap<u64, f32>,
    queue: VecDeque<NodeId>,
    graphs: VecDeque<NodeId>,
    graph: GraphProgress,
    /// The queued words, by their `hops`. A block thus goes to the Python object that is nearest to it.
    maybe_ptrs: [VecDeque<MaybePtr>; MAX_HOPS as usize + 1],
    /// Native objects point to the same few things again and again, which would fill the queues. Only the
    /// pointers to a sample block all count.
    recently_queued: FxHashSet<(u64, u8)>,
    /// Pointers for which no enclosing block was found.
    interior_ptrs: Vec<u64>,
    contents: Contents,
    steps: u64,
    /// Whether a full queue or a swapped page made the search skip something.
    has_gaps: bool,
    hit_limit: bool,
}

impl<'a> GraphSearch<'a> {
    pub(super) fn new(
        readers: &'a Readers<'a>,
        limits: &'a SearchLimits,
        samples: &'a [SampleBlock],
    ) -> Self {
        let span = |(index, sample): (_, &SampleBlock)| {
            (sample.address..sample.address.saturating_add(sample.size.max(1)), index, 0)
        };
        let mut by_address: Vec<_> = samples.iter().enumerate().map(span).collect();
        by_address.sort_by_key(|(range, ..)| range.start);
        readers.image.refresh();
        Self {
            readers,
            limits,
            samples,
            by_address,
            tree: Tree::default(),
            hits: Vec::new(),
            links: &[],
            is_deep: true,
            follows_temps: false,
            scans_words: true,
            item_limit: 4096,
            partly_read: Vec::new(),
            items: None,
            slots: Vec::new(),
            scan_limit: u64::MAX,
            type_counts: FxHashMap::default(),
            queue: VecDeque::new(),
            graphs: VecDeque::new(),
            graph: GraphProgress::default(),
            maybe_ptrs: Default::default(),
            recently_queued: FxHashSet::default(),
            interior_ptrs: Vec::new(),
            contents: Contents::default(),
            steps: 0,
            has_gaps: false,
            hit_limit: false,
        }
    }

    /// Whether the search may have missed something, because of a limit or of swap.
    pub(super) fn is_partial(&self) -> bool {
        self.has_gaps || self.hit_limit || self.readers.image.saw_swap.get()
    }

    /// Returns the nodes at the end of `links`.
    pub(super) fn ends(&self) -> impl Iterator<Item = &Node> {
        self.tree.nodes.iter().filter(|node| node.depth as usize == self.links.len())
    }

    /// Counts a step, and says whether another may be taken.
    pub(super) fn try_step(&mut self) -> bool {
        self.steps += 1;
        if self.steps.is_multiple_of(REFRESH_STEPS) {
            self.readers.image.refresh();
            self.readers.image.check_swap();
            self.hit_limit |= self.limits.is_exceeded() || !self.readers.image.is_alive();
        }
        self.hit_limit |= self.tree.len() >= self.limits.nodes;
        !self.hit_limit
    }

    /// Adds a module, a frame or the threads' states as a root.
    pub(super) fn add_root(&mut self, kind: NodeKind, address: u64, link: Link) -> NodeId {
        let root = self.tree.add(None, link, address, kind, 1.0);
        self.queue.push_back(root);
        root
    }

    fn may_follow(&self, parent: NodeId, link: Link) -> bool {
        match (self.links.get(self.tree[parent].depth as usize), link) {
            (_, Link::Temporary(_)) if !self.follows_temps => false,
            (None, _) => self.is_deep,
            (Some(Link::Item), _) => link.is_item(),
            (Some(Link::Word(_)), Link::Word(_)) => true,
            (Some(&wanted), _) => wanted == link,
        }
    }

    /// Returns the indices in `by_address` of the samples that overlap a range.
    fn overlapping(&self, range: &Range<u64>) -> Range<usize> {
        let end = self.by_address.partition_point(|(span, ..)| span.start < range.end);
        let earlier = self.by_address[..end].iter().rev();
        end - earlier.take_while(|(span, ..)| span.end > range.start).count()..end
    }

    fn is_wanted(&self, range: &Range<u64>) -> bool {
        !self.overlapping(range).is_empty()
    }

    /// Records a hit on each sample that overlaps `range`, of which the node uses at most `bytes`.
    fn record_hit(&mut self, node: NodeId, range: &Range<u64>, bytes: u64) {
        for index in self.overlapping(range) {
            let (span, sample, count) = &mut self.by_address[index];
            let max_hits = if self.samples[*sample].is_page { PAGE_HITS } else { BLOCK_HITS };
            if *count < max_hits {
                *count += 1;
                self.limits.note_hit();
                let overlap = span.end.min(range.end).saturating_sub(span.start.max(range.start));
                // The last hit claims the whole block, to stand for the hits that are not recorded.
                let bytes =
                    if *count == max_hits && bytes > 0 { span.end - span.start } else { overlap.min(bytes) };
                self.hits.push(Hit { node, sample: *sample, bytes });
            }
        }
    }

    /// Records hits on a buffer without reading it. Its size counts for the first node that reaches it.
    fn charge_buffer(&mut self, node: NodeId, buffer: &Range<u64>, used: u64) {
        if !buffer.is_empty() {
            self.record_hit(node, buffer, used);
            if self.tree.mark_visited(buffer.start) {
                self.tree.charge(node, self.readers.image.resident_bytes(buffer));
            }
        }
    }

    fn push_maybe_ptr(&mut self, maybe_ptr: MaybePtr) {
        let span = maybe_ptr.address..maybe_ptr.address.saturating_add(1);
        if self.scans_words
            && (self.readers.image.is_pointer(maybe_ptr.address) || self.is_wanted(&span))
            && !self.tree.is_visited(maybe_ptr.address)
            && self.may_follow(maybe_ptr.parent, maybe_ptr.link)
            && (self.recently_queued.insert((maybe_ptr.address, maybe_ptr.hops)) || self.is_wanted(&span))
        {
            if self.recently_queued.len() >= RECENT_PTRS {
                self.recently_queued.clear();
            }
            let has_room = self.maybe_ptrs.iter().map(VecDeque::len).sum::<usize>() < MAX_MAYBE_PTRS;
            self.has_gaps |= !has_room;
            self.maybe_ptrs[usize::from(maybe_ptr.hops)].extend(has_room.then_some(maybe_ptr));
        }
    }

    fn expand(&mut self, id: NodeId) {
        let node = &self.tree[id];
        let is_in_graph = || matches!(self.tree[node.parent].kind, NodeKind::Native(_));
        if self.tree.len() < VOLATILE_NODES && node.link != Link::Item && !is_in_graph() {
            self.readers.image.refresh();
        }
        match self.tree[id].kind {
            NodeKind::Object | NodeKind::Frame | NodeKind::State => self.expand_python(id),
            NodeKind::Native(class) => self.expand_native(id, class),
            NodeKind::Leaf | NodeKind::Block | NodeKind::Words => {}
        }
    }

    /// Follows all certain references, but does not enter autograd graphs.
    pub(super) fn follow_references(&mut self) {
        while self.try_step()
            && let Some(id) = self.queue.pop_front()
        {
            self.expand(id);
        }
    }

    /// Follows all certain references, and autograd graphs too.
    pub(super) fn follow_graphs(&mut self) {
        while self.try_step()
            && let Some(id) = self.queue.pop_front().or_else(|| self.next_graph_node())
        {
            self.expand(id);
        }
    }

    /// A graph is read from its newest node on. What lies far beyond the last of the sample blocks is older than the
    /// trace, and can be too large to read.
    fn next_graph_node(&mut self) -> Option<NodeId> {
        let GraphProgress { nodes, hits, nodes_at_hit } = &mut self.graph;
        if std::mem::replace(hits, self.hits.len()) != self.hits.len() && *nodes > 0 {
            *nodes_at_hit = Some(*nodes);
        }
        if nodes_at_hit.is_some_and(|then| *nodes > then + GRAPH_MARGIN.max(then / 2)) {
            self.has_gaps |= !self.graphs.is_empty();
            self.graphs.clear();
        }
        *nodes += 1;
        let next = self.graphs.pop_front();
        if next.is_none() {
            self.graph = GraphProgress::default();
        }
        next
    }

    /// Follows references and graphs, and then every word that looks like a pointer.
    pub(super) fn follow_maybe_ptrs(&mut self) {
        self.follow_graphs();
        while self.try_step()
            && let Some(maybe_ptr) = self.maybe_ptrs.iter_mut().find_map(VecDeque::pop_front)
        {
            self.resolve(maybe_ptr);
            self.follow_graphs();
        }
    }
}

/// Trims a range to whole aligned words, and splits it at page boundaries.
pub(super) fn pages(range: Range<u64>) -> impl Iterator<Item = Range<u64>> {
    let start = range.start.next_multiple_of(8);
    (start / PAGE..range.end.div_ceil(PAGE))
        .map(move |page| (page * PAGE).max(start)..((page + 1) * PAGE).min(range.end / 8 * 8))
}
