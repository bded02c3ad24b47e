//! Chooses the chunks whose addresses a census reports, so that each size class has a bounded sample.
//!
//! The choice depends on the address, and a class's sample only ever gets sparser. So a block that is in the sample
//! now would have been in it at every earlier census, and one that was not there must be new.

use tracer_collect::ledger::CountedBlock;
use tracer_model::{Pool, SizeClass};

/// A class is sampled half as densely whenever it has this many blocks in the sample.
const MAX_PER_CLASS: u32 = 2048;
/// A block starts this far into its chunk, and may use the first half of the next chunk's header.
const HEADER: u64 = 16;

/// A chunk's address and size.
pub(super) type Chunk = (u64, u64);

pub(super) struct ChunkSample {
    sample_log2: [u8; 256],
    /// About how many chunks of each class the current census has chosen.
    chosen: [u32; 256],
}

impl Default for ChunkSample {
    fn default() -> Self {
        Self { sample_log2: [0; 256], chosen: [0; 256] }
    }
}

impl ChunkSample {
    pub(super) fn start_census(&mut self) {
        self.chosen = [0; 256];
    }

    fn has(&self, (address, size): Chunk) -> bool {
        CountedBlock::is_sampled(address + HEADER, self.sample_log2[usize::from(SizeClass::of(size).0)])
    }

    /// Decides whether a chunk is in the sample. Each census must ask once for each chunk that may be.
    pub(super) fn choose(&mut self, chunk: Chunk) -> bool {
        let (is_chosen, class) = (self.has(chunk), usize::from(SizeClass::of(chunk.1).0));
        self.chosen[class] += u32::from(is_chosen);
        if self.chosen[class] >= MAX_PER_CLASS {
            self.chosen[class] /= 2;
            self.sample_log2[class] = (self.sample_log2[class] + 1).min(31);
        }
        is_chosen
    }

    /// Returns the block in a chosen chunk, unless the sample has become too sparse for it since.
    pub(super) fn block(&self, chunk @ (address, size): Chunk) -> Option<CountedBlock> {
        self.has(chunk).then(|| CountedBlock {
            address: address + HEADER,
            size: size.saturating_sub(HEADER),
            pool: Pool::Heap,
            sample_log2: self.sample_log2[usize::from(SizeClass::of(size).0)],
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_crowded_class_is_thinned_without_bias_and_a_rare_one_is_kept_whole() {
        let mut sample = ChunkSample::default();
        let chunks = (0..1_000_000).map(|index| (index << 12, if index % 10_000 == 0 { 4096 } else { 64 }));
        let chosen = Vec::from_iter(chunks.filter(|&chunk| sample.choose(chunk)));
        let blocks = Vec::from_iter(chosen.into_iter().filter_map(|chunk| sample.block(chunk)));
        let (small, large): (Vec<_>, Vec<_>) = blocks.into_iter().partition(|block| block.size < 64);
        let estimate = small.iter().map(|block| 1u64 << block.sample_log2).sum::<u64>();
        assert!(small.len() <= 2 * MAX_PER_CLASS as usize && estimate.abs_diff(1_000_000) < 100_000);
        assert_eq!(large.len(), 100);
    }
}
