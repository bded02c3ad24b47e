//! Reads a process's memory through a cache of pages. Pages that are not resident are never touched.

use std::cell::{Cell, RefCell};
use std::ops::Range;

use procfs::process::{MMPermissions, MMapPath, MemoryMap};
use rustc_hash::FxHashMap;
use tracer_common::arch::ADDRESSES;
use tracer_common::capture::ReadMemory;
use tracer_common::ring;
use tracer_host::process::RssCounters;
use tracer_model::Pid;

use crate::libraries::code_map::CodeMap;
use crate::process::mappings;
use crate::process::memory::{ProcessMemory, ReadBytes};
use crate::process::pagemap::{Page, Pagemap};

pub(super) const PAGE: u64 = tracer_common::event::PAGE as u64;
const CACHED_PAGES: usize = 2048;
/// `pagemap` is read in groups of this many pages, and `MAX_GROUPS` bounds the cache of the answers.
const GROUP_PAGES: u64 = 64;
const MAX_GROUPS: usize = 1 << 20;
/// A buffer this large may be mostly untouched, so its resident size is estimated from `TESTED_PAGES` pages.
const SPARSE_BYTES: u64 = 1 << 20;
const TESTED_PAGES: u64 = 32;
/// Memory that is mapped during a search is assumed to lie within this distance of an older mapping.
const MAX_GROWTH: u64 = 1 << 30;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum AreaKind {
    /// The heap that `brk` grows.
    Heap,
    /// Any other private, writable memory without a file.
    Anonymous,
    MainStack,
    /// Private memory that cannot be read: a stack's guard, or address space that is only reserved.
    Guard,
    Code,
    /// A private mapping of a file that is not executable.
    File,
    /// Memory that is never read: shared, a device's, or anonymous and read-only.
    Excluded,
}

#[derive(Clone, Default)]
struct CachedPage {
    page: u64,
    generation: u32,
    bytes: Vec<u8>,
}

pub(super) struct MemoryImage {
    memory: ProcessMemory,
    pagemap: Pagemap,
    pub(super) code: CodeMap,
    pub(super) areas: Vec<(Range<u64>, AreaKind)>,
    /// Whether the process can write to shared memory, other than the sampler's ring.
    pub(super) shares_memory: bool,
    /// Whether a page that the search needed was in swap.
    pub(super) saw_swap: Cell<bool>,
    pid: Pid,
    /// For each group of pages, a bit for each page that has been seen resident, and the generation in which it was.
    present: RefCell<FxHashMap<u64, (u64, u32)>>,
    slots: RefCell<Vec<CachedPage>>,
    generation: Cell<u32>,
}

impl MemoryImage {
    /// Returns `None` once the process has ended.
    pub(super) fn open(pid: Pid, code: CodeMap) -> Option<Self> {
        let (memory, pagemap) = (ProcessMemory::open(pid), Pagemap::open(pid)?);
        let maps = mappings::mappings(pid);
        let is_shared = |map: &MemoryMap| {
            mappings::looks_shared(map)
                && map.perms.contains(MMPermissions::WRITE)
                && !mappings::is_memfd(map, ring::NAME)
        };
        let shares_memory = maps.iter().any(is_shared);
        let area = |map: MemoryMap| {
            let area = match &map.pathname {
                _ if map.perms.contains(MMPermissions::SHARED) => AreaKind::Excluded,
                _ if map.perms.contains(MMPermissions::EXECUTE) && map.inode != 0 => AreaKind::Code,
                MMapPath::Path(path) if path.starts_with("/dev") => AreaKind::Excluded,
                MMapPath::Path(_) => AreaKind::File,
                _ if !map.perms.contains(MMPermissions::READ) => AreaKind::Guard,
                _ if !map.perms.contains(MMPermissions::WRITE) => AreaKind::Excluded,
                MMapPath::Heap => AreaKind::Heap,
                MMapPath::Stack => AreaKind::MainStack,
                _ => AreaKind::Anonymous,
            };
            (map.address.0..map.address.1, area)
        };
        let areas = Some(Vec::from_iter(maps.into_iter().map(area))).filter(|areas| !areas.is_empty())?;

        Some(Self {
            memory,
            pagemap,
            code,
            areas,
            shares_memory,
            saw_swap: Cell::new(false),
            pid,
            present: RefCell::default(),
            slots: RefCell::new(vec![CachedPage::default(); CACHED_PAGES]),
            generation: Cell::new(1),
        })
    }

    /// Invalidates the cache, so that each page is read again when it is next needed.
    pub(super) fn refresh(&self) {
        self.generation.set(self.generation.get().wrapping_add(1));
    }

    /// Forgets which pages are resident if the process has any in swap, since a read would bring them back.
    pub(super) fn check_swap(&self) {
        if RssCounters::of(self.pid).is_some_and(|resident| resident.swapped > 0) {
            self.present.borrow_mut().clear();
        }
    }

    /// Whether the process has neither ended nor called `exec` since the image was opened.
    pub(super) fn is_alive(&self) -> bool {
        self.pagemap.read(0, &mut [Page::default()]).is_some()
    }

    /// Returns the mapping that contained an address when the image was opened.
    pub(super) fn area(&self, address: u64) -> Option<&(Range<u64>, AreaKind)> {
        let index = self.areas.partition_point(|(range, _)| range.end <= address);
        self.areas.get(index).filter(|(range, _)| range.contains(&address))
    }

    pub(super) fn is_in(&self, address: u64, wanted: &[AreaKind]) -> bool {
        ADDRESSES.contains(&address) && self.area(address).is_some_and(|(_, area)| wanted.contains(area))
    }

    /// Whether a word may point to memory that the job has allocated, even since the image was opened.
    pub(super) fn is_pointer(&self, word: u64) -> bool {
        let is_near = || {
            let next = self.areas.partition_point(|(range, _)| range.end <= word.saturating_sub(MAX_GROWTH));
            self.areas.get(next).is_some_and(|(range, _)| range.start <= word + MAX_GROWTH)
        };
        let is_new = || word.is_multiple_of(8) && is_near() && self.is_resident(word);
        ADDRESSES.contains(&word)
            && match self.area(word) {
                Some((_, AreaKind::Heap | AreaKind::Anonymous)) => true,
                None | Some((_, AreaKind::Guard)) => is_new(),
                Some(_) => false,
            }
    }

    /// Whether a whole range lies in the process's memory. A size that was read from garbage seldom does.
    pub(super) fn is_mapped(&self, range: &Range<u64>) -> bool {
        let first = self.areas.partition_point(|(area, _)| area.end <= range.start);
        let mut covered = range.start;
        for (area, kind) in &self.areas[first..] {
            if covered >= range.end || area.start > covered || *kind == AreaKind::Guard {
                break;
            }
            covered = area.end;
        }
        // The rest may have been mapped since the image was opened.
        covered >= range.end || range.end - covered < MAX_GROWTH && self.is_resident(covered)
    }

    pub(super) fn is_resident(&self, address: u64) -> bool {
        let (mut present, page) = (self.present.borrow_mut(), address / PAGE);
        if present.len() >= MAX_GROUPS {
            present.clear();
        }
        let ((known, seen), bit) =
            (present.entry(page / GROUP_PAGES).or_default(), 1 << (page % GROUP_PAGES));
        if *known & bit == 0 && std::mem::replace(seen, self.generation.get()) != self.generation.get() {
            let mut pages = [Page::default(); GROUP_PAGES as usize];
            self.pagemap.read(page / GROUP_PAGES * GROUP_PAGES * PAGE, &mut pages);
            *known = pages.iter().rev().fold(0, |bits, page| bits << 1 | u64::from(page.is_present()));
        }
        *known & bit != 0
    }

    pub(super) fn is_swapped(&self, address: u64) -> bool {
        let mut page = [Page::default()];
        self.pagemap.read(address, &mut page).is_some() && page[0].is_swapped()
    }

    /// Estimates how much of a buffer is in RAM or in swap.
    pub(super) fn resident_bytes(&self, buffer: &Range<u64>) -> u64 {
        let bytes = buffer.end - buffer.start;
        if bytes < SPARSE_BYTES || self.is_in(buffer.start, &[AreaKind::Excluded]) {
            return bytes;
        }
        let step = bytes / TESTED_PAGES;
        let used = (0..TESTED_PAGES).map(|index| buffer.start + step / 2 + index * step);
        bytes * used.filter(|&page| self.is_resident(page) || self.is_swapped(page)).count() as u64
            / TESTED_PAGES
    }

    /// Calls `read` with the bytes from an address to the end of its page, or with none if it is unreadable.
    fn with_page<T>(&self, address: u64, read: impl FnOnce(&[u8]) -> T) -> T {
        let (page, mut slots) = (address / PAGE * PAGE, self.slots.borrow_mut());
        let slot = &mut slots[(page / PAGE) as usize % CACHED_PAGES];
        if (slot.page, slot.generation) != (page, self.generation.get()) {
            (slot.page, slot.generation) = (page, self.generation.get());
            let is_allowed = ADDRESSES.contains(&page) && !self.is_in(page, &[AreaKind::Excluded]);
            let is_safe = is_allowed && self.is_resident(page);
            self.saw_swap.update(|saw| saw || !is_safe && self.area(page).is_some() && self.is_swapped(page));
            slot.bytes.resize(PAGE as usize, 0);
            let count = if is_safe { self.memory.read(page, &mut slot.bytes) } else { 0 };
            slot.bytes.truncate(count);
        }
        read(slot.bytes.get((address - page) as usize..).unwrap_or_default())
    }

    /// Reads a library's constants from its file, since in a fork their pages are not resident until used.
    fn constant(&self, address: u64, length: usize) -> Option<Vec<u8>> {
        self.is_in(address, &[AreaKind::File, AreaKind::Code]).then_some(())?;
        let mut regions = self.code.0.iter();
        let bytes = regions.find_map(|it| it.library.module.bytes_at(address.wrapping_sub(it.bias)))?;
        Some(bytes[..length.min(bytes.len())].to_vec())
    }
}

impl ReadMemory for MemoryImage {
    fn word(&self, address: u64) -> u64 {
        // A field of four bytes is read as part of a word, which can cross into the next page.
        if address % PAGE > PAGE - 8 {
            return self
                .bytes_up_to(address, 8)
                .iter()
                .rev()
                .fold(0, |word, &byte| word << 8 | u64::from(byte));
        }
        self.with_page(address, |bytes| bytes.first_chunk().map_or(0, |&word| u64::from_le_bytes(word)))
    }
}

impl ReadBytes for MemoryImage {
    fn bytes_up_to(&self, address: u64, length: usize) -> Vec<u8> {
        let mut bytes = Vec::new();
        while bytes.len() < length {
            let before = bytes.len();
            let next = address.wrapping_add(before as u64);
            self.with_page(next, |page| bytes.extend(page.iter().take(length - before)));
            if bytes.len() == before {
                return self.constant(address, length).unwrap_or(bytes);
            }
        }
        bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_that_runs_beyond_the_processs_memory_is_not_mapped() {
        let bytes = std::hint::black_box(vec![1u8; 1 << 20]);
        let (start, image) =
            (bytes.as_ptr() as u64, MemoryImage::open(std::process::id(), CodeMap::default()).unwrap());
        let is_mapped = |start: u64, length: u64| image.is_mapped(&(start..start + length));
        assert!(is_mapped(start, 1 << 20) && !is_mapped(start, 8 << 40) && !is_mapped(1 << 16, 8));
    }

    #[test]
    fn a_word_that_crosses_the_end_of_a_page_is_read_whole() {
        let bytes = std::hint::black_box(Vec::from_iter((0..3 * PAGE).map(|index| index as u8)));
        let (start, image) =
            (bytes.as_ptr() as u64, MemoryImage::open(std::process::id(), CodeMap::default()).unwrap());
        let page_end = (start + 8).next_multiple_of(PAGE);
        for address in page_end - 8..=page_end {
            let expected = *bytes[(address - start) as usize..].first_chunk().unwrap();
            assert_eq!(image.word(address), u64::from_le_bytes(expected), "at {address:#x}");
        }
    }
}
