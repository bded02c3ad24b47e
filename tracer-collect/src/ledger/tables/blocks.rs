//! Defines the records that the ledger keeps for single blocks and pages.

use tracer_common::event::PAGE;
use tracer_common::sampling::ChunkHeader;
use tracer_model::{Pid, Pool, StackId};

use super::changes::Entry;
use super::kept::{KeptBlock, SeenBy};

/// Where a block's stack came from.
#[derive(Clone, Copy, Debug)]
pub enum BlockOrigin {
    /// A probe copied the stack with probability `2^-sample_log2`, which is 1 unless the ring was filling.
    Stack { id: StackId, sample_log2: u8 },
    /// The sampler chose the block at random, with probability `2^-sample_log2`.
    Sampler { id: StackId, sample_log2: u8 },
    /// The stack was not copied. The weights of other blocks stand for this one.
    StackSkipped,
}

/// A live heap block. It is packed, because there can be millions.
#[derive(Clone, Copy, Debug)]
#[repr(C, packed)]
pub(crate) struct HeapBlock {
    pub(crate) size: u64,
    pub(crate) stack: StackId,
    /// When it was allocated, in milliseconds of the trace.
    pub(crate) born: u32,
    /// The block stands for `2^weight_log2` blocks, or for none if its stack was skipped.
    pub(crate) weight_log2: Option<u8>,
    /// The block's address was chosen with probability `2^-sample_log2`.
    pub(crate) sample_log2: u8,
}

impl HeapBlock {
    pub(crate) fn entry(self) -> Entry {
        let Self { size, stack, born, weight_log2, .. } = self;
        let blocks = weight_log2.map_or(0, |log2| 1i64 << log2.min(40));
        let bytes = (size as i64).saturating_mul(blocks);
        Entry { stack, pool: Pool::Heap, size, bytes, blocks, sampled: blocks != 1, born }
    }

    pub(crate) fn to_kept(self, seen_by: SeenBy, watch_end: Option<u32>) -> KeptBlock {
        let weight = self.weight_log2.map_or(0.0, |log2| 2f64.powi(log2.into()));
        KeptBlock { watch_end, weight, ..KeptBlock::new(self.size, self.stack, self.born, seen_by) }
    }
}

/// Small blocks that were freed lately. As a thread ends, glibc passes those in its cache to `free` again,
/// and they must not be taken for blocks from before the trace.
pub(crate) struct RecentFrees(Vec<u64>);

impl Default for RecentFrees {
    fn default() -> Self {
        Self(vec![0; 1 << Self::SLOT_BITS])
    }
}

impl RecentFrees {
    const SLOT_BITS: u32 = 15;
    /// The largest chunk that a thread caches.
    const MAX_CHUNK: u64 = 1040;

    /// Records a free, and returns whether the same small block was freed lately.
    pub(crate) fn is_repeat(&mut self, pid: Pid, address: u64, header: Option<ChunkHeader>) -> bool {
        let key = (address ^ u64::from(pid).rotate_right(22)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        header.is_some_and(|header| header.size() <= Self::MAX_CHUNK)
            && std::mem::replace(&mut self.0[(key >> (64 - Self::SLOT_BITS)) as usize], key) == key
    }
}

/// Which stack first wrote to a sampled page, and when.
#[derive(Clone, Copy)]
pub(crate) struct PageFault {
    pub(crate) stack: StackId,
    pub(crate) pool: Pool,
    pub(crate) born: u32,
    pub(crate) sample_log2: u8,
}

impl PageFault {
    /// Returns the pages that one sampled fault stands for.
    pub(crate) fn entry(self) -> Entry {
        let (Self { stack, pool, born, .. }, blocks) = (self, 1 << self.sample_log2);
        Entry { stack, pool, size: PAGE as u64, bytes: blocks * PAGE as i64, blocks, sampled: true, born }
    }
}

/// A live block, or a page of small objects, whose holder a search looks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SampleBlock {
    pub address: u64,
    pub size: u64,
    /// When it was allocated, in milliseconds of the trace.
    pub born: u32,
    /// Whether it is a page, which other objects may share.
    pub is_page: bool,
    /// Whether it is from a GPU's driver or a framework's cache, rather than from malloc or the kernel.
    pub is_cached: bool,
}

/// Some of the live blocks that one site has in one process.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SiteSample {
    pub pid: Pid,
    /// Blocks of all ages, oldest first.
    pub blocks: Vec<SampleBlock>,
    /// The bytes of all the site's live blocks in this process.
    pub bytes: f64,
    /// This process's share of the site's live bytes.
    pub share: f64,
}
