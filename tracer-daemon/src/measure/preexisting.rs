//! Classifies the mappings from before the trace by their contents.

use std::ops::Range;

use procfs::process::{MMPermissions, MMapPath, MemoryMap};
use tracer_collect::ledger::ZoneKind;
use tracer_common::event::PAGE;
use tracer_common::sampling::ChunkHeader;

use crate::process::memory::{ProcessMemory, ReadBytes};
use crate::process::pagemap::Pagemap;

/// After this many unrecognised pages in a row, the scan skips to the next range that an earlier scan
/// recognised, or else to the mapping's last page.
const MAX_MISSES: usize = 64;
const MAX_RANGES: usize = 200_000;
/// The default size of a thread's stack under glibc.
const THREAD_STACK: u64 = 8 << 20;
const MAX_GUARD: u64 = 64 << 10;
/// The sizes of a CPython pool and of its arena: first since Python 3.10, then before it.
const POOLS: [(u64, u64); 2] = [(16 << 10, 1 << 20), (4 << 10, 256 << 10)];

/// The ranges that were recognised, in order of address.
#[derive(Default)]
pub(super) struct PreexistingMap(Vec<(Range<u64>, ZoneKind)>);

impl PreexistingMap {
    pub(super) fn read(
        maps: &[MemoryMap],
        pagemap: &Pagemap,
        memory: &ProcessMemory,
        earlier: &Self,
    ) -> Self {
        let (mut known, mut guard_end) = (Vec::<(Range<u64>, ZoneKind)>::new(), 0);
        let is_anonymous = |map: &MemoryMap| map.pathname == MMapPath::Anonymous;
        // `madvise` splits a block's mapping after its first page, as NumPy does to ask for huge pages.
        let adjoin = |a: &MemoryMap, b: &MemoryMap| {
            (a.address.1, a.perms, &a.pathname) == (b.address.0, b.perms, &b.pathname)
        };
        for adjoining in maps.chunk_by(adjoin).filter(|maps| is_anonymous(&maps[0])) {
            let (mut at, end) = (adjoining[0].address.0, adjoining[adjoining.len() - 1].address.1);
            if !adjoining[0].perms.contains(MMPermissions::WRITE) {
                guard_end = if end - at <= MAX_GUARD { end } else { 0 };
                continue;
            }
            if at == guard_end {
                known.push((at..adjoining[0].address.1.min(at + THREAD_STACK), ZoneKind::Stack));
                at = known[known.len() - 1].0.end;
            }
            for map in adjoining {
                let (last_page, mut misses) = (map.address.1 - PAGE as u64, 0);
                while at < map.address.1 && known.len() < MAX_RANGES {
                    // Reading an absent page would map one.
                    let found = pagemap.is_present(at).then(|| classify(memory, at, end)).flatten();
                    misses = if found.is_some() { 0 } else { misses + 1 };
                    let skip_to =
                        if misses < MAX_MISSES { at } else { earlier.next_start(at).min(last_page) };
                    let next = found.map_or(skip_to.max(at + PAGE as u64), |(next, _)| next.min(end));
                    known.extend(found.map(|(_, kind)| (at..next, kind)));
                    at = next;
                }
            }
        }
        Self(known)
    }

    fn next_start(&self, after: u64) -> u64 {
        let next = self.0.get(self.0.partition_point(|(range, _)| range.start <= after));
        next.map_or(u64::MAX, |(range, _)| range.start)
    }

    /// The blocks to which malloc has given mappings of their own.
    pub(super) fn chunks(&self) -> impl Iterator<Item = Range<u64>> {
        self.ranges(ZoneKind::Heap)
    }

    pub(super) fn ranges(&self, wanted: ZoneKind) -> impl Iterator<Item = Range<u64>> {
        self.0.iter().filter(move |(_, kind)| *kind == wanted).map(|(range, _)| range.clone())
    }

    pub(super) fn kind(&self, address: u64) -> ZoneKind {
        let found = self.0.get(self.0.partition_point(|(range, _)| range.end <= address));
        found.filter(|(range, _)| range.contains(&address)).map_or(ZoneKind::Other, |&(_, kind)| kind)
    }
}

/// Returns the size of the arena whose pools were found to span a range.
pub(super) fn arena_bytes(pools: &Range<u64>) -> u64 {
    (pools.end - pools.start).next_power_of_two()
}

/// Recognises a malloc chunk or a CPython arena that starts at `at`, and returns its end and its kind.
fn classify(memory: &ProcessMemory, at: u64, end: u64) -> Option<(u64, ZoneKind)> {
    let [before, size, _, _, index, offsets] = memory.words(at, 6)[..] else { return None };
    let chunk = ChunkHeader(size);
    if before == 0 && size % PAGE as u64 == 2 && (1..=end - at).contains(&chunk.size()) {
        return Some((at + chunk.size(), ZoneKind::Heap));
    }
    // A pool's header has its size class, and the offset of its last block.
    let (class, last_block) = (index >> 32, offsets >> 32);
    let (pool, arena) =
        POOLS.into_iter().find(|&(pool, _)| class < 32 && last_block == pool - 16 * (class + 1))?;
    // An arena may start before its first pool, so the next arena may begin almost a pool earlier.
    Some((at + arena - pool + PAGE as u64, ZoneKind::Objects))
}
