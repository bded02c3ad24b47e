//! Reads one of TensorFlow's BFC allocators from outside: what it serves, and its totals.
//!
//! Its layout changes between releases, so its name and its `AllocatorStats` are found by their looks.

use tracer_core::ledger::Totals;

use crate::remote::{Readable, Remote};

/// Of the object, in words.
const SEARCHED: usize = 256;
/// All its sizes are multiples of this.
const GRAIN: u64 = 256;
/// From the start of the statistics to their end, at most.
const STATS_WORDS: usize = 16;

/// What an allocator serves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Serves {
    /// The GPU with this number in its process, if it says.
    Device(Option<u8>),
    /// Pinned memory, which is counted as the driver gives it.
    Pinned,
    Host,
}

pub(crate) struct Bfc {
    pub(crate) serves: Serves,
    /// The address of its statistics.
    stats: Option<u64>,
}

/// Names of up to 15 characters are stored within the object.
fn by_name(object: &[u8]) -> Option<Serves> {
    let end = memchr::memmem::find(object, b"_bfc\0")?;
    if object[..end].ends_with(b"host") {
        return Some(Serves::Pinned);
    }
    let digits = &object[memchr::memmem::rfind(&object[..end], b"GPU_")? + 4..end];
    Some(Serves::Device(str::from_utf8(digits).ok()?.parse().ok()))
}

/// The totals, if these words start with `AllocatorStats`: a count, the bytes in use, their peak, the
/// largest block, and an optional limit. The last two optional figures are the pool's size and its peak.
fn totals(words: &[u64]) -> Option<Totals> {
    let &[count, live, peak, largest, limit, has_limit, ref rest @ ..] = words else { return None };
    let are_sizes = [live, peak, largest].iter().all(|size| size.is_multiple_of(GRAIN) && *size < 1 << 46);
    let is_stats = count > 0 && count < 1 << 44 && (GRAIN..=peak).contains(&largest) && has_limit as u8 == 1;
    let pool = |window: &[u64]| match *window {
        [size, has_size, most, has_most] if has_size as u8 == 1 && has_most as u8 == 1 => {
            Some(size).filter(|size| (live..=most).contains(size) && most < 1 << 46)
        }
        _ => None,
    };
    let reserved = rest.windows(4).take(STATS_WORDS - 9).find_map(pool).unwrap_or(live);
    (are_sizes && is_stats && peak <= limit).then_some(Totals { live, reserved, limit: Some(limit) })
}

impl Bfc {
    /// `is_in_ram` is asked about an allocator whose name does not tell.
    pub(crate) fn find(memory: &Remote, address: u64, is_in_ram: impl FnOnce() -> bool) -> Self {
        let words = memory.words(address, SEARCHED);
        let stats = (0..words.len()).find(|&index| totals(&words[index..]).is_some());
        // Its name comes before its statistics, and another allocator's may come after them.
        let named = by_name(&memory.some_bytes(address, 8 * stats.unwrap_or(SEARCHED / 2)));
        let serves = named.unwrap_or_else(|| if is_in_ram() { Serves::Host } else { Serves::Device(None) });
        Self { serves, stats: stats.map(|index| address.wrapping_add(8 * index as u64)) }
    }

    pub(crate) fn totals(&self, memory: &Remote) -> Option<Totals> {
        totals(&memory.words(self.stats?, STATS_WORDS))
    }

    pub(crate) fn has_totals(&self) -> bool {
        self.stats.is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_tells_what_is_served() {
        assert_eq!(by_name(b"\x09\0GPU_12_bfc\0"), Some(Serves::Device(Some(12))));
        assert_eq!(by_name(b"\0gpu_host_bfc\0"), Some(Serves::Pinned));
        assert_eq!(by_name(b"\0mklcpu\0"), None);
    }

    #[test]
    fn statistics_are_read_with_or_without_the_pools_size() {
        let head = [70, 2048, 4096, 1024, 1 << 30, 0xdead_0001];
        let read =
            |tail: &[u64]| totals(&[&head[..], tail].concat()).map(|totals| (totals.live, totals.reserved));
        assert_eq!(read(&[0, 0, 0, 0, 0, 8192, 1, 8192, 1]), Some((2048, 8192)));
        assert_eq!(read(&[0, 0, 0, 0, 0, 8192, 1, 8192, 0]), Some((2048, 2048)));
        assert_eq!(totals(&[70, 2047, 4096, 1024, 1 << 30, 1]), None);
    }
}
