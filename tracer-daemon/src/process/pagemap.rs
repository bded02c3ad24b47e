//! Reads a process's page table from `pagemap`.
//!
//! That locks the process's mappings for 2 MiB at a time, whereas `smaps` locks a large process for seconds.

use std::fs::File;
use std::os::unix::fs::FileExt;

use rustc_hash::FxHashMap;
use tracer_common::event::PAGE;
use tracer_model::Pid;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::ipc::requests::ProcFile;
use crate::process::files;
use crate::system::subpages;

const FRAME: u64 = (1 << 55) - 1;

#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(transparent)]
pub(crate) struct Page(u64);

impl Page {
    pub(crate) fn is_present(self) -> bool {
        self.0 >> 63 != 0
    }

    pub(crate) fn is_swapped(self) -> bool {
        // Guard pages are marked like swapped ones.
        self.0 >> 62 == 1 && self.0 >> 58 & 1 == 0
    }

    pub(crate) fn is_file(self) -> bool {
        self.0 >> 61 & 1 != 0
    }

    pub(crate) fn is_exclusive(self) -> bool {
        self.0 >> 56 & 1 != 0
    }

    /// The physical frame or the place in swap, or 0 if the kernel hides it.
    fn frame(self) -> u64 {
        self.0 & FRAME
    }
}

/// Splits the entries of large pages, at the start of `pages`, into `parts` entries of 4 KiB each, so that
/// little else depends on the page size. The first `skipped` parts of the first page are left out.
fn split(pages: &mut [Page], parts: u64, skipped: u64) {
    for index in (0..pages.len()).rev() {
        let place = skipped + index as u64;
        let whole = pages[(place / parts) as usize];
        let frame = if whole.frame() == 0 { 0 } else { (whole.frame() * parts + place % parts) & FRAME };
        pages[index] = Page(whole.0 & !FRAME | frame);
    }
}

pub(crate) struct Pagemap(File);

impl Pagemap {
    pub(crate) fn open(pid: Pid) -> Option<Self> {
        files::open(pid, ProcFile::Pagemap).ok().map(Self)
    }

    /// Fills `pages` with an entry for each [`PAGE`] from `address` on. Fails once the process has ended.
    pub(crate) fn read(&self, address: u64, pages: &mut [Page]) -> Option<()> {
        let (parts, first) = (subpages(), address / PAGE as u64);
        let whole = pages.len().min((first % parts + pages.len() as u64).div_ceil(parts) as usize);
        self.0.read_exact_at(pages[..whole].as_mut_bytes(), first / parts * 8).ok()?;
        if parts > 1 {
            split(pages, parts, first % parts);
        }
        Some(())
    }

    pub(crate) fn is_present(&self, address: u64) -> bool {
        let mut page = [Page::default()];
        self.read(address, &mut page).is_some() && page[0].is_present()
    }
}

/// A bitmap of the shared frames that have been counted, 64 to an entry. The machine's RAM bounds its size.
#[derive(Default)]
pub(crate) struct SeenFrames(FxHashMap<u64, u64>);

impl SeenFrames {
    /// Whether a page has yet to be counted. Without frames, a fork's shared pages are its parent's.
    pub(crate) fn is_new(&mut self, page: Page, in_fork: bool) -> bool {
        if page.is_exclusive() || page.frame() == 0 {
            return page.is_exclusive() || !in_fork;
        }
        let frames = self.0.entry(page.frame() >> 6 | u64::from(page.is_swapped()) << 63).or_default();
        let bit = 1 << (page.frame() & 63);
        std::mem::replace(frames, *frames | bit) & bit == 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_part_of_a_large_page_has_its_flags_and_a_frame_of_its_own() {
        let mut pages = [1 << 63 | 5, 0, 1 << 63 | 9, 0, 0, 0, 0].map(Page);
        split(&mut pages, 4, 2);
        assert_eq!(pages.map(Page::frame), [22, 23, 0, 0, 0, 0, 36]);
        assert_eq!(pages.map(Page::is_present), [true, true, false, false, false, false, true]);
    }
}
