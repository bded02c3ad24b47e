//! One walk of a job's page tables, which puts each page down to one cause.

use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::time::Instant;

use procfs::process::{MMPermissions, MMapPath, MemoryMap};
use rustc_hash::{FxHashMap, FxHashSet};
use tracer_common::ring;
use tracer_core::ledger::{Purpose, Zone};
use tracer_model::Causes;

use super::Subject;
use super::buffers::{self, Block};
use super::older::Contents;
use super::pagemap::{Counted, Page, Pagemap};
use crate::target::{self, ARENA_ALIGNMENT};

const PAGE: u64 = tracer_common::event::PAGE as u64;
/// Entries per read.
const BATCH: usize = 4096;

/// One process, ready to be walked.
pub(super) struct Space<'a> {
    pub(super) subject: &'a Subject,
    pub(super) maps: &'a [MemoryMap],
    pub(super) pagemap: &'a Pagemap,
    /// That of the process from which it was forked.
    pub(super) parent: Option<Pagemap>,
    pub(super) contents: &'a Contents,
    /// glibc's free chunks, if they could be read.
    pub(super) free: Option<&'a [Range<u64>]>,
}

impl Space<'_> {
    /// Whether a mapping is one in which the sampler marks blocks. Its pages are leakline's, and not the job's.
    fn is_bitmap(&self, map: &MemoryMap) -> bool {
        let is_guard = |address: u64| {
            let found = self.maps.get(self.maps.partition_point(|other| other.address.1 <= address));
            found
                .is_some_and(|other| other.address.0 <= address && !other.perms.contains(MMPermissions::READ))
        };
        let (start, end) = map.address;
        end - start == ring::BITMAP_MAPPING_BYTES as u64 && is_guard(start.wrapping_sub(1)) && is_guard(end)
    }

    fn large_blocks(&self) -> Vec<Block> {
        let atlas = &self.subject.atlas;
        let is_still_mapped = |range: &Range<u64>| {
            let is_older = |zone: Option<Zone>| zone.is_some_and(|zone| zone.purpose == Purpose::Older);
            !self.subject.is_watched
                || atlas.pieces(range.clone()).into_iter().all(|(_, zone)| is_older(zone))
        };
        let older = self.contents.chunks().filter(is_still_mapped).map(|range| (range, 0));
        // Another allocator maps room for many blocks at once.
        let newer =
            atlas.chunk_zones().filter(|_| self.free.is_some()).map(|(range, zone)| (range, zone.born));
        let large = older.chain(newer).filter(|(range, _)| range.end - range.start >= buffers::MIN_BYTES);
        let mut blocks = Vec::from_iter(large.map(|(range, born)| Block { range, born, resident_bytes: 0 }));
        blocks.sort_by_key(|block| block.range.start);
        blocks
    }
}

/// What one process adds to the job.
#[derive(Default)]
pub(super) struct Share {
    /// Private pages that were counted for another process, or that are the sampler's.
    pub(super) duplicates: u64,
    pub(super) shared: u64,
    /// Its large blocks that are mappings of their own, in order of address.
    pub(super) blocks: Vec<Block>,
}

type FileId = ((i32, i32), u64);

/// The resident bytes of those parts of libraries that hold only file pages, by file and offset.
pub(super) type Code = FxHashMap<(FileId, u64), u64>;

pub(super) struct Walk {
    /// What is here is not walked again.
    pub(super) code: Code,
    pub(super) causes: Causes,
    /// Pages in mappings that the ledger did not know: as a rule, those made since the cut.
    pub(super) unknown: u64,
    deadline: Instant,
    counted: Counted,
    shared_files: FxHashSet<FileId>,
    libraries: FxHashSet<(FileId, u64)>,
    in_memory: FxHashMap<(i32, i32), bool>,
    pages: Vec<Page>,
    parent_pages: Vec<Page>,
}

impl Walk {
    pub(super) fn new(deadline: Instant, code: Code) -> Self {
        Self {
            code,
            causes: Causes::default(),
            unknown: 0,
            deadline,
            counted: Counted::default(),
            shared_files: FxHashSet::default(),
            libraries: FxHashSet::default(),
            in_memory: FxHashMap::default(),
            pages: vec![Page::default(); BATCH],
            parent_pages: vec![Page::default(); BATCH],
        }
    }

    pub(super) fn is_overdue(&self) -> bool {
        Instant::now() > self.deadline
    }

    /// Adds a process, after its parent. Stops early if it ends, or at the deadline.
    pub(super) fn add(&mut self, space: &Space<'_>) -> Option<Share> {
        let file = |map: &MemoryMap| (map.dev, map.inode);
        let code: FxHashSet<_> =
            space.maps.iter().filter(|map| map.perms.contains(MMPermissions::EXECUTE)).map(file).collect();
        let mut share = Share { blocks: space.large_blocks(), ..Share::default() };
        let mut shared = FxHashMap::<FileId, (u64, String)>::default();
        // That page is the kernel's, and beyond the end of `pagemap`.
        let maps = space.maps.iter().filter(|map| map.pathname != MMapPath::Vsyscall);
        for map in maps.filter(|map| map.perms.contains(MMPermissions::READ)) {
            let range = map.address.0..map.address.1;
            if target::is_memory_file(map, ring::NAME) {
                continue;
            } else if map.perms.contains(MMPermissions::SHARED) {
                let link = target::mapped_file(space.subject.pid, map);
                if self.is_in_memory(map, &link) {
                    shared.entry(file(map)).or_insert((0, link)).0 += range.end - range.start;
                    continue;
                }
            }
            // Each process has much the same pages of a library, and they are most of its address space.
            let is_library =
                map.inode != 0 && code.contains(&file(map)) && !map.perms.contains(MMPermissions::WRITE);
            let key = (file(map), map.offset);
            if is_library && !self.libraries.insert(key) {
                continue;
            } else if let Some(bytes) = self.code.get(&key).filter(|_| is_library) {
                self.causes.mapped_files += bytes;
                continue;
            }
            let (before, unknown) = ((self.causes, share.duplicates), self.unknown);
            for (piece, zone) in space.subject.atlas.pieces(range) {
                self.add_piece(space, map, piece, zone, &mut share)?;
            }
            if space.is_bitmap(map) {
                share.duplicates += self.causes.host_bytes() - before.0.host_bytes();
                (self.causes, self.unknown) = (before.0, unknown);
            }
            if is_library && (self.causes.host_bytes(), share.duplicates) == (before.0.host_bytes(), before.1)
            {
                self.code.insert(key, self.causes.mapped_files - before.0.mapped_files);
            }
        }
        // Shared memory takes its RAM whether or not the process that keeps it has touched it.
        for (_, (mapped, link)) in shared.into_iter().filter(|(file, _)| self.shared_files.insert(*file)) {
            share.shared += match std::fs::metadata(link) {
                Ok(file) => mapped.min(file.blocks() * 512),
                Err(error) if error.kind() == std::io::ErrorKind::PermissionDenied => mapped,
                Err(_) => 0,
            };
        }
        self.causes.shared += share.shared;
        Some(share)
    }

    /// Only a file system without a device can be tmpfs. Another's server is not kept waiting for.
    fn is_in_memory(&mut self, map: &MemoryMap, link: &str) -> bool {
        if let Some(&known) = self.in_memory.get(&map.dev) {
            return known;
        }
        let kind = (map.dev.0 == 0).then(|| rustix::fs::statfs(link).ok()).flatten();
        kind.map_or(target::looks_shared(map), |kind| {
            *self.in_memory.entry(map.dev).or_insert(kind.f_type == libc::TMPFS_MAGIC)
        })
    }

    fn add_piece(
        &mut self,
        space: &Space<'_>,
        map: &MemoryMap,
        piece: Range<u64>,
        zone: Option<Zone>,
        share: &mut Share,
    ) -> Option<()> {
        let unwatched = (!space.subject.is_watched).then_some(Purpose::Older);
        let is_aligned = map.inode == 0 && map.address.0.is_multiple_of(ARENA_ALIGNMENT);
        let purpose = match (&map.pathname, zone.map(|zone| zone.purpose).or(unwatched)) {
            (MMapPath::Heap, _) => Some(Purpose::Heap),
            (MMapPath::Stack, _) => Some(Purpose::Stack),
            (MMapPath::Path(_), _) => Some(Purpose::Other),
            (_, Some(Purpose::Older | Purpose::Other)) if is_aligned && space.free.is_some() => {
                Some(Purpose::Heap)
            }
            (_, purpose) => purpose,
        };
        let inherited = zone.map_or(unwatched.is_some(), |zone| space.subject.atlas.is_inherited(zone));
        let parent = space.parent.as_ref().filter(|_| inherited);
        let mut block = share.blocks.partition_point(|block| block.range.end <= piece.start);
        for start in piece.clone().step_by(BATCH * PAGE as usize) {
            let count = ((piece.end - start).div_ceil(PAGE) as usize).min(BATCH);
            space
                .pagemap
                .read(start, &mut self.pages[..count])
                .filter(|()| count < BATCH || !self.is_overdue())?;
            let mut parent_read = None;
            for index in 0..count {
                let (page, address) = (self.pages[index], start + index as u64 * PAGE);
                if !page.is_present() && !page.is_swapped() {
                    continue;
                }
                if !self.counted.is_new(page, space.parent.is_some()) {
                    share.duplicates += if page.is_file() { 0 } else { PAGE };
                    continue;
                }
                let mut read_parent = || parent?.read(start, &mut self.parent_pages[..count]);
                if page.is_swapped() {
                    self.causes.swap += PAGE;
                } else if page.is_file() {
                    self.causes.mapped_files += PAGE;
                    continue;
                } else if parent_read.get_or_insert_with(&mut read_parent).is_some()
                    && self.parent_pages[index].is_present()
                {
                    self.causes.copy_on_write += PAGE;
                    continue;
                } else {
                    self.add_page(space, address, purpose);
                }
                block += share.blocks[block..].iter().take_while(|block| block.range.end <= address).count();
                if let Some(block) = share.blocks.get_mut(block).filter(|block| block.range.start <= address)
                {
                    block.resident_bytes += PAGE;
                }
            }
        }
        Some(())
    }

    fn add_page(&mut self, space: &Space<'_>, address: u64, purpose: Option<Purpose>) {
        let causes = &mut self.causes;
        let known =
            |purpose| if purpose == Purpose::Older { space.contents.purpose(address) } else { purpose };
        match (purpose.map(known), space.free) {
            (Some(Purpose::Heap | Purpose::Chunk), Some(free)) => {
                let from = free.partition_point(|chunk| chunk.end <= address);
                let within = free[from..].iter().take_while(|chunk| chunk.start < address + PAGE);
                let slack: u64 =
                    within.map(|chunk| chunk.end.min(address + PAGE) - chunk.start.max(address)).sum();
                causes.allocator_slack += slack;
                causes.live_heap += PAGE.saturating_sub(slack);
            }
            (Some(Purpose::Heap | Purpose::Chunk), None) => causes.opaque_heap += PAGE,
            (Some(Purpose::Objects), _) => causes.python_objects += PAGE,
            (Some(Purpose::Stack), _) => causes.thread_stacks += PAGE,
            (Some(Purpose::Other | Purpose::Older), _) => causes.mappings += PAGE,
            (None, _) => self.unknown += PAGE,
        }
    }
}
