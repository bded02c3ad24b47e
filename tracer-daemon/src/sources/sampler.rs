//! Reads the sampler's ring, and writes the settings in its header. The job can write anything there at any time.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, Release};

use anyhow::Context;
use memmap2::{MmapOptions, MmapRaw};
use tracer_common::event::Event;
use tracer_common::ring::{self, PYTHON_LAYOUTS, Ring, RingHeader, option};
use tracer_common::sampling::NEVER;
use zerocopy::IntoBytes;

use crate::cpython::Layout;
use crate::ipc::client;
use crate::ipc::requests::Request;

/// A record that is not committed after this long is skipped, because its writer has been killed or stopped.
const TIMEOUT_NS: u64 = 500_000_000;
const TIME_WORD: usize = std::mem::offset_of!(Event, time_ns) / 8;

pub(crate) struct Sampler {
    mapping: MmapRaw,
    position: u64,
    /// The time since which a later record has been waiting behind the record at `position`.
    blocked_ns: Option<u64>,
    skipped: u64,
}

impl Sampler {
    /// Maps the client's memory file, whose size and seals the daemon has checked.
    pub(crate) fn open() -> anyhow::Result<Self> {
        let mapping =
            client::open(Request::OpenSampler, &[]).and_then(|file| MmapOptions::new().map_raw(&file));
        Ok(Self {
            mapping: mapping.context("cannot map the sampler's ring")?,
            position: 0,
            blocked_ns: None,
            skipped: 0,
        })
    }

    fn ring(&self) -> Ring<'_> {
        let (start, words) = (self.mapping.as_ptr(), (ring::BYTES - ring::HEADER_BYTES) / 8);
        // SAFETY: the mapping has that size for good, is aligned, and is only reached through atomics.
        unsafe {
            let words = std::slice::from_raw_parts(start.add(ring::HEADER_BYTES).cast::<AtomicU64>(), words);
            Ring { header: &*start.cast::<RingHeader>(), words }
        }
    }

    /// Lets the samplers that load from now on publish events.
    pub(crate) fn enable(&self, salt: u64, has_no_probes: bool) {
        let header = self.ring().header;
        for (index, row) in header.python_layouts.iter().enumerate() {
            let layout = Layout::of((index % (PYTHON_LAYOUTS / 2)) as u8, index >= PYTHON_LAYOUTS / 2)
                .map(|layout| layout.probe);
            let words: [u16; 12] = zerocopy::transmute!(layout.unwrap_or_default());
            row.iter().zip(words).for_each(|(place, word)| place.store(word, Relaxed));
        }
        header.salt.store(salt, Relaxed);
        header.daemon_pid.store(std::os::unix::process::parent_id().into(), Relaxed);
        header.options.store(if has_no_probes { option::NO_PROBES } else { 0 }, Relaxed);
        header.magic.store(ring::MAGIC, Release);
    }

    /// Writes only the rates that have changed, since every allocation of the job reads their cache lines.
    pub(crate) fn set_rates(&self, sample_log2s: &[u8], observe_loaders: bool) {
        let header = self.ring().header;
        let changed =
            header.sample_log2s.iter().zip(sample_log2s).filter(|(old, new)| old.load(Relaxed) != **new);
        changed.for_each(|(old, &new)| old.store(new, Relaxed));
        if observe_loaders != (header.options.load(Relaxed) & option::OBSERVE_LOADERS != 0) {
            header.options.fetch_xor(option::OBSERVE_LOADERS, Relaxed);
        }
    }

    /// Copies out the next record, unless it is later than `until_ns`, and gives its key and bytes.
    pub(crate) fn next<'a>(&mut self, until_ns: u64, copy: &'a mut Vec<u64>) -> Option<(u64, &'a [u8])> {
        // A filler pads the end of the ring, so at most one comes before the next record.
        for _ in 0..2 {
            let ring = self.ring();
            let (key, content, next) = ring.read(self.position)?;
            let is_filler = content.first()?.load(Relaxed) == 0;
            let time_ns = content.get(TIME_WORD)?.load(Relaxed);
            // A job in another time namespace must not block the ring with times that never come.
            if !is_filler && time_ns > until_ns && time_ns <= crate::system::now_ns() {
                return None;
            }
            copy.clear();
            copy.extend(
                content.iter().take(if is_filler { 0 } else { usize::MAX }).map(|word| word.load(Relaxed)),
            );
            ring.release(next);
            (self.position, self.blocked_ns) = (next, None);
            if !is_filler {
                copy[TIME_WORD] = time_ns.min(until_ns);
                return Some((key, copy.as_bytes()));
            }
        }
        None
    }

    /// Passes over a record that has held up others for too long.
    pub(crate) fn skip_stalled(&mut self, now_ns: u64) {
        let ring = self.ring();
        let later = ring.read(self.position).is_none().then(|| ring.next_committed(self.position)).flatten();
        self.blocked_ns = later.and(self.blocked_ns.or(Some(now_ns)));
        if let Some(later) =
            later.filter(|_| self.blocked_ns.is_some_and(|since| now_ns > since + TIMEOUT_NS))
        {
            (self.position, self.blocked_ns, self.skipped) = (later, None, self.skipped + 1);
        }
    }

    pub(crate) fn lost_events(&self) -> u64 {
        self.ring().header.lost.0.load(Relaxed).min(1 << 48) + self.skipped
    }
}

impl Drop for Sampler {
    fn drop(&mut self) {
        self.ring().header.magic.store(0, Relaxed);
        self.ring().header.sample_log2s.iter().for_each(|sample_log2| sample_log2.store(NEVER, Relaxed));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sampler() -> Sampler {
        let mapping = memmap2::MmapMut::map_anon(ring::BYTES).unwrap().into();
        Sampler { mapping, position: 0, blocked_ns: None, skipped: 0 }
    }

    fn publish(sampler: &Sampler, key: u64, bytes: usize) -> Option<()> {
        let record = sampler.ring().reserve(bytes)?;
        record.content()[..=TIME_WORD].iter().for_each(|word| word.store(1, Relaxed));
        record.commit(key);
        Some(())
    }

    fn keys(sampler: &mut Sampler) -> Vec<u64> {
        std::iter::from_fn(|| Some(sampler.next(1, &mut Vec::new())?.0)).collect()
    }

    #[test]
    fn records_come_in_order_over_many_laps_and_a_full_ring_refuses() {
        let mut sampler = sampler();
        for lap in 0..4 {
            let written: Vec<u64> =
                (0..).take_while(|&key| publish(&sampler, key, 100_000 + lap * 777).is_some()).collect();
            assert!(written.len() > 150);
            assert_eq!(keys(&mut sampler), written);
        }
    }

    #[test]
    fn a_writer_that_dies_costs_one_event() {
        let mut sampler = sampler();
        sampler.ring().reserve(5000).unwrap();
        publish(&sampler, 7, 40).unwrap();
        for (now_ns, expected) in [(1, &[][..]), (TIMEOUT_NS, &[]), (TIMEOUT_NS + 2, &[7])] {
            sampler.skip_stalled(now_ns);
            assert_eq!(keys(&mut sampler), expected);
        }
        assert_eq!(sampler.lost_events(), 1);
    }
}
