//! Defines size classes and heap censuses, which count a heap's blocks by size without any probe.

use std::collections::BTreeMap;

use crate::process::Pid;

/// A range of sizes within about a fifth of each other. Each doubling of size has four classes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SizeClass(pub u8);

impl SizeClass {
    /// The class of a delta that is not split by size.
    pub const NONE: Self = Self(0);
    /// A heap's free chunks.
    pub const HOLES: Self = Self(254);
    /// All of a heap whose blocks cannot be counted.
    pub const ANY: Self = Self(255);

    pub fn of(size: u64) -> Self {
        let Some(octave) = size.min(1 << 60).checked_ilog2() else { return Self::NONE };
        let quarter = (size >> octave.saturating_sub(2)) & 3;
        Self(octave as u8 * 4 + quarter as u8 + 1)
    }

    /// Returns the class of the glibc chunk that holds a block of `size` bytes.
    pub fn of_block(size: u64) -> Self {
        Self::of((size.saturating_add(8 + 15) & !15).max(32))
    }

    /// Returns the base-2 logarithm of the class's sizes, rounded down, or `None` for a special class.
    pub fn log2(self) -> Option<u32> {
        (Self::NONE < self && self < Self::HOLES).then(|| u32::from(self.0 - 1) / 4)
    }

    /// Whether blocks of `other` can be counted in this class. A chunk is a little larger than its block.
    pub fn is_near(self, other: Self) -> bool {
        self.log2().is_none() || self.0.abs_diff(other.0) <= 1
    }
}

/// The blocks of one class.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ClassCount {
    pub bytes: i64,
    pub blocks: i64,
    /// The bytes in blocks that are mappings of their own.
    pub mapped: i64,
    /// The bytes in the other blocks that do not start on a cache line. Tensors always start on one.
    pub unaligned: i64,
}

impl ClassCount {
    /// Counts blocks that each have a mapping of `bytes`, and returns their class too.
    pub fn mapped(bytes: u64, blocks: i64) -> (SizeClass, Self) {
        let sum = (bytes as i64).saturating_mul(blocks);
        (SizeClass::of(bytes), Self { bytes: sum, blocks, mapped: sum, unaligned: 0 })
    }
}

impl std::ops::AddAssign for ClassCount {
    fn add_assign(&mut self, other: Self) {
        self.bytes += other.bytes;
        self.blocks += other.blocks;
        self.mapped += other.mapped;
        self.unaligned += other.unaligned;
    }
}

/// A heap's blocks by size class. Only the changes from one census to the next are meaningful.
pub type SizeHistogram = BTreeMap<SizeClass, ClassCount>;

/// One count of one process's heap.
#[derive(Clone, Debug, Default)]
pub struct Census {
    pub pid: Pid,
    /// Changes when the process replaces its program.
    pub exec_id: u64,
    /// `None` if the heap could not be counted this time.
    pub histogram: Option<SizeHistogram>,
    /// The number and the size of CPython's arenas, if they were counted because no probe sees them being mapped.
    pub arenas: Option<ClassCount>,
}
