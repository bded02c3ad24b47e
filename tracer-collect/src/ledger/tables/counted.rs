//! Keeps a sample of the blocks that heap censuses have met, and tells from it which blocks are new.
//!
//! A census knows no stacks, but the new blocks of a growing size class are enough to search for their holder. A block
//! of the same size at the same address is taken to be the same block.

use std::collections::BTreeMap;

use tracer_common::sampling;
use tracer_model::{Pool, SizeClass, StackId};

use super::changes::LiveBlock;

/// A heap block or an arena of CPython's that a census has met.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CountedBlock {
    pub address: u64,
    pub size: u64,
    pub pool: Pool,
    /// The block stands for `2^sample_log2` blocks.
    pub sample_log2: u8,
}

impl CountedBlock {
    /// Whether a census lists the heap block at an address, if it lists one in `2^sample_log2` of its class.
    pub fn is_sampled(address: u64, sample_log2: u8) -> bool {
        sampling::is_sampled(address, 0, sample_log2.into())
    }
}

#[derive(Default)]
pub(crate) struct CountedBlocks {
    /// The blocks in order of address, each with the time at which it was first met, unless that was in the first
    /// census. Before that census there is no list.
    blocks: Option<Vec<(CountedBlock, Option<u32>)>>,
    /// How sparse the sample of each class has become.
    sample_log2: BTreeMap<SizeClass, u8>,
}

impl CountedBlocks {
    /// Takes the sample of a later census, in order of address.
    pub(crate) fn update(&mut self, sample: Vec<CountedBlock>, now: u32) {
        let thinned = sample.iter().filter(|block| block.sample_log2 > 0);
        self.sample_log2.extend(thinned.map(|block| (SizeClass::of_block(block.size), block.sample_log2)));
        let born = self.blocks.is_some().then_some(now);
        let mut earlier = self.blocks.take().unwrap_or_default().into_iter().peekable();
        let dated = |block: CountedBlock| {
            while earlier.next_if(|(known, _)| known.address < block.address).is_some() {}
            let known = earlier.next_if(|(it, _)| (it.address, it.size) == (block.address, block.size));
            (block, known.map_or(born, |(_, born)| born))
        };
        self.blocks = Some(sample.into_iter().map(dated).collect());
    }

    /// Whether the latest census would have left out this block even if it was alive.
    pub(crate) fn skips(&self, address: u64, size: u64) -> bool {
        let sample_log2 = self.sample_log2.get(&SizeClass::of_block(size));
        sample_log2.is_some_and(|&sample_log2| !CountedBlock::is_sampled(address, sample_log2))
    }

    /// Yields the blocks that the first census did not have. A heap block has the stack that stands for its class.
    pub(crate) fn live(&self) -> impl Iterator<Item = LiveBlock> {
        self.blocks.iter().flatten().filter_map(|&(block, born)| {
            let CountedBlock { address, size, pool, sample_log2 } = block;
            let stack = match pool {
                Pool::Heap => StackId::for_class(SizeClass::of_block(size)),
                _ => StackId::UNKNOWN,
            };
            Some(LiveBlock { address, size, born: born?, stack, pool, weight: 2f64.powi(sample_log2.into()) })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_is_as_old_as_the_run_of_censuses_that_has_met_it() {
        let censuses: [&[(u64, u64)]; 4] = [
            &[(1, 64), (3, 64), (5, 64)],
            &[(1, 64), (2, 64), (4, 64), (5, 128)],
            &[(1, 64), (2, 64), (3, 64), (5, 128)],
            &[(1, 64), (2, 64), (3, 64), (4, 64), (5, 128)],
        ];
        let mut counted = CountedBlocks::default();
        for (time, blocks) in (0..).zip(censuses) {
            let block = |&(address, size)| CountedBlock { address, size, pool: Pool::Heap, sample_log2: 0 };
            counted.update(blocks.iter().map(block).collect(), time);
        }
        let ages = Vec::from_iter(counted.live().map(|block| (block.address, block.born)));
        assert_eq!(ages, [(2, 1), (3, 2), (4, 3), (5, 1)]);
    }
}
