//! Records what each part of a process's address space is for.
//!
//! The kernel merges neighbouring mappings, so `/proc` cannot tell malloc's pages from Python's.

use std::ops::Range;

use tracer_model::{ClassCount, SizeClass, SizeHistogram};

use super::intervals::Intervals;

/// Why a range was mapped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ZoneKind {
    /// The range was mapped before the process was traced.
    Preexisting,
    /// For one of malloc's heaps.
    Heap,
    /// For a single block that malloc gave a mapping of its own.
    Chunk,
    /// For CPython's small objects.
    Objects,
    /// For a thread's stack.
    Stack,
    Other,
}

/// A range's purpose and age.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Zone {
    pub kind: ZoneKind,
    /// How many forks the process had been through when the range was mapped.
    pub(crate) generation: u32,
    /// When the range was mapped, in milliseconds of the trace.
    pub born: u32,
}

/// One process's zones.
#[derive(Clone, Debug, Default)]
pub struct AddressMap {
    zones: Intervals<Zone>,
    pub(crate) generation: u32,
    /// Negative counts of the chunks that were mapped before the trace, and freed while censuses were taken.
    released: SizeHistogram,
}

impl AddressMap {
    /// A mapping of this size takes far longer to fill than its stack takes to copy. So such a chunk always
    /// has a stack, and is counted in the ledger rather than in the heap census.
    pub const HUGE: u64 = 8 << 20;

    pub(crate) fn free_preexisting(&mut self, bytes: u64) {
        let (class, count) = ClassCount::mapped(bytes, -1);
        *self.released.entry(class).or_default() += count;
    }

    /// Yields the blocks that malloc gave mappings of their own during the trace.
    pub fn chunk_zones(&self) -> impl Iterator<Item = (Range<u64>, Zone)> {
        self.zones.overlapping(&(0..u64::MAX)).filter(|(_, zone)| zone.kind == ZoneKind::Chunk)
    }

    /// Counts the blocks that are mappings of their own. Only the change between two snapshots is meaningful.
    pub fn chunks(&self) -> impl Iterator<Item = (SizeClass, ClassCount)> {
        let released = self.released.iter().map(|(&class, &count)| (class, count));
        self.chunk_zones().map(|(range, _)| ClassCount::mapped(range.end - range.start, 1)).chain(released)
    }

    pub(crate) fn len(&self) -> usize {
        self.zones.len()
    }

    pub(crate) fn insert(&mut self, range: Range<u64>, kind: ZoneKind, born: u32) {
        self.zones.cut_out(range.clone());
        self.zones.insert(range, Zone { kind, generation: self.generation, born });
    }

    pub(crate) fn add_preexisting(&mut self, range: Range<u64>) {
        self.zones.fill(range, Zone { kind: ZoneKind::Preexisting, generation: 0, born: 0 });
    }

    /// Removes a range, and returns the kind of the lowest zone in it.
    pub(crate) fn remove(&mut self, range: Range<u64>) -> Option<ZoneKind> {
        self.zones.cut_out(range).last().map(|(_, zone, _)| zone.kind)
    }

    pub(crate) fn at(&self, address: u64) -> Option<Zone> {
        self.zones.overlapping(&(address..address.saturating_add(1))).next().map(|(_, zone)| zone)
    }

    /// Whether a zone can have come from the process's parent.
    pub fn is_inherited(&self, zone: Zone) -> bool {
        zone.kind == ZoneKind::Preexisting || zone.generation < self.generation
    }

    /// Splits `range` where its zone changes, lowest piece first.
    pub fn pieces(&self, range: Range<u64>) -> Vec<(Range<u64>, Option<Zone>)> {
        self.zones.pieces(range)
    }
}
