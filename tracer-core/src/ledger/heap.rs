//! The ledger's blocks from the malloc family, and how they are sampled.

use tracer_common::arch::ADDRESSES;
use tracer_common::sampling::{self, ChunkHeader};
use tracer_model::{Pid, Pool, StackId};

use super::changes::Entry;
use super::kept::Source;
use super::{Account, Caller, Ledger, Undo};

/// The most by which a glibc chunk exceeds its block: header, rounding and an unsplit remainder.
const CHUNK_SLACK: u64 = 8 + 15 + 32;

/// Who allocated a block.
#[derive(Clone, Copy, Debug)]
pub enum Origin {
    /// This stack, which was kept with probability `2^-thinning`.
    Stack {
        /// The stack.
        id: StackId,
        /// 0 unless the ring was filling.
        thinning: u8,
    },
    /// The same from the sampler, which has chosen the block at random with probability `2^-rarity`.
    Sampler {
        /// The stack.
        id: StackId,
        /// See above.
        rarity: u8,
    },
    /// The stack was passed over, and other blocks' weights stand for this one.
    PassedOver,
}

/// Packed, because there can be millions.
#[derive(Clone, Copy, Debug)]
#[repr(C, packed)]
pub(super) struct Block {
    pub(super) size: u64,
    pub(super) stack: StackId,
    /// When it was allocated, in milliseconds of the trace.
    pub(super) born: u32,
    /// It stands for `2^weight` blocks, or for none.
    pub(super) weight: Option<u8>,
    /// The rarity at which its address was chosen.
    by_address: u8,
}

impl Block {
    pub(super) fn entry(self) -> Entry {
        let Self { size, stack, born, weight, .. } = self;
        let blocks = weight.map_or(0, |weight| 1i64 << weight.min(40));
        Entry {
            stack,
            pool: Pool::Heap,
            size,
            bytes: (size as i64).saturating_mul(blocks),
            blocks,
            sampled: blocks != 1,
            born,
        }
    }
}

/// Small blocks that were freed lately. As a thread ends, glibc passes those in its cache to `free` again, and they
/// must not be taken for blocks from before the trace.
pub(super) struct Freed(Vec<u64>);

impl Freed {
    const SLOT_BITS: u32 = 15;
    /// The largest chunk that a thread caches.
    const MAX_CHUNK: u64 = 1040;

    pub(super) fn new() -> Self {
        Self(vec![0; 1 << Self::SLOT_BITS])
    }

    /// Says whether the address has been freed before.
    pub(super) fn note(&mut self, pid: Pid, address: u64, header: Option<ChunkHeader>) -> bool {
        let key = (address ^ u64::from(pid).rotate_right(22)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        header.is_some_and(|header| header.size() <= Self::MAX_CHUNK)
            && std::mem::replace(&mut self.0[(key >> (64 - Self::SLOT_BITS)) as usize], key) == key
    }
}

impl Ledger {
    /// The rarity at which a block is tracked, or `None` if it is not.
    pub(super) fn rarity(&self, address: u64, size: u64) -> Option<u32> {
        let rarity = sampling::rarity(size, self.limits.shift);
        sampling::chosen(address, self.limits.salt, rarity).then_some(rarity)
    }

    /// Enters a block of the heap.
    pub fn acquire(&mut self, pid: Pid, address: u64, size: u64, origin: Origin) {
        if self.block_count >= self.limits.blocks {
            self.thin();
        }
        let rarity = match origin {
            // Its own sampling counts towards what a full ledger asks for.
            Origin::Sampler { rarity, .. } => {
                let more = sampling::rarity(size, self.limits.shift).saturating_sub(rarity.into());
                Some(if self.thinnings == 0 { 0 } else { more })
                    .filter(|&more| sampling::chosen(address, self.limits.salt, more))
            }
            _ => self.rarity(address, size),
        };
        let Some(rarity) = rarity else { return };
        if let Some(request) = self.requests.get_mut((size.saturating_add(8).div_ceil(16) as usize).max(2)) {
            *request = size as u16;
        }
        let is_live = |account: &Account| account.blocks.contains_key(&address);
        self.missed_frees += u64::from(
            matches!(origin, Origin::Sampler { .. }) && self.accounts.get(&pid).is_some_and(is_live),
        );
        let (stack, weight) = match origin {
            Origin::Stack { id, thinning } | Origin::Sampler { id, rarity: thinning } => {
                (id, Some((rarity as u8).saturating_add(thinning)))
            }
            Origin::PassedOver => (StackId::UNKNOWN, None),
        };
        let block = Block { size, stack, born: self.now_ms, weight, by_address: rarity as u8 };
        let account = self.accounts.entry(pid).or_default();
        if matches!(origin, Origin::Sampler { .. }) {
            (account.keepers, account.sensed) = (None, None);
        }
        match &mut account.keepers {
            Some(keepers) => {
                self.unkept += u64::from(!keepers.enter(address, block.kept(Source::Window, None)))
            }
            None => self.insert(pid, address, block),
        }
    }

    pub(super) fn insert(&mut self, pid: Pid, address: u64, block: Block) {
        let account = self.accounts.entry(pid).or_default();
        account.changes.add(block.entry());
        match account.blocks.insert(address, block) {
            // The address is in use again, so the earlier block's free was missed.
            Some(stale) => account.changes.remove(stale.entry()),
            None => self.block_count += 1,
        }
    }

    /// Removes a block. One that is unknown, but would have been tracked, is older than the trace.
    pub fn free(&mut self, pid: Pid, address: u64, header: Option<ChunkHeader>, by: Option<Caller>) {
        let account = self.accounts.entry(pid).or_default();
        if account.keepers.is_some() {
            return self.free_counted(pid, address, header);
        }
        let is_repeated = by.is_none() && self.freed.note(pid, address, header);
        let undo = if let Some(block) = account.blocks.remove(&address) {
            account.changes.remove(block.entry());
            self.block_count -= 1;
            Some(Undo::Block(block))
        } else {
            self.older_block(address, header).filter(|_| !is_repeated).map(|entry| {
                self.accounts.entry(pid).or_default().changes.remove(entry);
                Undo::Older(entry)
            })
        };
        self.remember(by, address, undo);
    }

    pub(super) fn older_block(&self, address: u64, header: Option<ChunkHeader>) -> Option<Entry> {
        // A mapped chunk is accounted for by the munmap that follows.
        let chunk = header.filter(|header| !header.is_mapped() && header.size() < ADDRESSES.end)?.size();
        let rarity = self.rarity(address, chunk.saturating_sub(CHUNK_SLACK))? as u8;
        let size = match self.requests.get(chunk as usize / 16) {
            Some(&request) if request != 0 => request.into(),
            _ => chunk.saturating_sub(16),
        };
        Some(Block { size, stack: StackId::OLDER, born: 0, weight: Some(rarity), by_address: rarity }.entry())
    }

    /// Makes the sample sparser until the blocks fit again. Sums stay unbiased.
    fn thin(&mut self) {
        while self.block_count > self.limits.blocks / 4 * 3 && self.limits.shift < 36 {
            let (before, salt) = (self.limits.shift, self.limits.salt);
            let after = before.max(6) + 1;
            for account in self.accounts.values_mut() {
                account.blocks.retain(|&address, block| {
                    let more =
                        (sampling::rarity(block.size, after) - sampling::rarity(block.size, before)) as u8;
                    block.by_address += more;
                    account.changes.remove(block.entry());
                    if !sampling::chosen(address, salt, block.by_address.into()) {
                        self.block_count -= 1;
                        return false;
                    }
                    block.weight = block.weight.map(|weight| weight.saturating_add(more));
                    account.changes.add(block.entry());
                    true
                });
            }
            self.limits.shift = after;
            self.thinnings += 1;
        }
    }
}
