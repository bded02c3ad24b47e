//! Reads another process's memory, whose contents are untrusted.
//!
//! It uses `/proc/PID/mem`, because `process_vm_readv` pins pages, which makes a fork copy them.

use std::cell::Cell;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use tracer_common::capture::ReadMemory;
use tracer_common::event::PAGE;
use tracer_host::process::RssCounters;
use tracer_model::Pid;

use super::files;
use super::pagemap::{Page, Pagemap};
use crate::ipc::requests::ProcFile;

const MAX_TEXT_BYTES: usize = 256;
const SWAP_CHECK_INTERVAL: Duration = Duration::from_millis(10);

/// Memory from which runs of bytes can be read, as well as single words.
pub(crate) trait ReadBytes: ReadMemory {
    /// Returns as many of the `length` bytes at `address` as can be read.
    fn bytes_up_to(&self, address: u64, length: usize) -> Vec<u8>;

    fn bytes(&self, address: u64, length: usize) -> Option<Vec<u8>> {
        Some(self.bytes_up_to(address, length)).filter(|bytes| bytes.len() == length)
    }

    /// Returns as many of the `count` words at `address` as can be read.
    fn words(&self, address: u64, count: usize) -> Vec<u64> {
        let bytes = self.bytes_up_to(address, count * 8);
        bytes.as_chunks().0.iter().map(|&word| u64::from_le_bytes(word)).collect()
    }

    /// Reads a C string, if it is short enough to be a name.
    fn text(&self, address: u64) -> Option<String> {
        let bytes = self.bytes_up_to(address, MAX_TEXT_BYTES);
        Some(std::ffi::CStr::from_bytes_until_nul(&bytes).ok()?.to_str().ok()?.to_owned())
    }
}

/// The memory of one process. Reads fail once the process has ended or called `exec`.
#[derive(Default)]
pub(crate) struct ProcessMemory {
    file: Option<File>,
    swap_check: Option<SwapCheck>,
}

/// Asks the page table before each read, but only while the process has pages in swap.
struct SwapCheck {
    pid: Pid,
    pagemap: Option<Pagemap>,
    has_swap: Cell<Option<(bool, Instant)>>,
    refusals: Cell<u64>,
}

impl SwapCheck {
    /// Returns how many of the `length` bytes at `address` come before the first page in swap.
    fn allowed(&self, address: u64, length: usize) -> usize {
        let known = self.has_swap.get().filter(|(_, time)| time.elapsed() < SWAP_CHECK_INTERVAL);
        let known = known
            .unwrap_or_else(|| (RssCounters::of(self.pid).is_some_and(|it| it.swapped > 0), Instant::now()));
        self.has_swap.set(Some(known));
        let (true, Some(pagemap)) = (known.0, &self.pagemap) else { return length };
        let skipped = address as usize % PAGE;
        let mut pages = vec![Page::default(); (skipped + length).div_ceil(PAGE)];
        pagemap.read(address, &mut pages);
        let Some(first) = pages.iter().position(|page| page.is_swapped()) else { return length };
        self.refusals.update(|count| count + 1);
        (first * PAGE).saturating_sub(skipped)
    }
}

impl ProcessMemory {
    /// For the few reads that must succeed even if they bring a page back from swap, such as that of a function's name.
    pub(crate) fn open(pid: Pid) -> Self {
        Self { file: files::open(pid, ProcFile::Memory).ok(), swap_check: None }
    }

    /// For reads all over the heap. They stop at a page that is in swap, which would otherwise take RAM again.
    pub(crate) fn open_resident(pid: Pid) -> Self {
        let check = SwapCheck {
            pid,
            pagemap: Pagemap::open(pid),
            has_swap: Cell::default(),
            refusals: Cell::default(),
        };
        Self { swap_check: Some(check), ..Self::open(pid) }
    }

    /// Whether the kernel has let the memory be opened.
    pub(crate) fn is_open(&self) -> bool {
        self.file.is_some()
    }

    /// Returns the result of `read`, unless that has met a page in swap and so is incomplete.
    pub(crate) fn unless_swapped<T>(&self, read: impl FnOnce() -> Option<T>) -> Option<T> {
        let before = self.refusals();
        read().filter(|_| self.refusals() == before)
    }

    /// Counts the reads that have met a page in swap.
    pub(crate) fn refusals(&self) -> u64 {
        self.swap_check.as_ref().map_or(0, |check| check.refusals.get())
    }

    /// Returns how many bytes could be read.
    pub(crate) fn read(&self, address: u64, bytes: &mut [u8]) -> usize {
        let length =
            self.swap_check.as_ref().map_or(bytes.len(), |check| check.allowed(address, bytes.len()));
        self.file.as_ref().and_then(|file| file.read_at(&mut bytes[..length], address).ok()).unwrap_or(0)
    }
}

impl ReadBytes for ProcessMemory {
    fn bytes_up_to(&self, address: u64, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        let count = self.read(address, &mut bytes);
        bytes.truncate(count);
        bytes
    }
}

impl ReadMemory for ProcessMemory {
    fn word(&self, address: u64) -> u64 {
        self.words(address, 1).first().copied().unwrap_or(0)
    }
}
