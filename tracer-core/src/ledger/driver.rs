//! The ledger's side of what a process has from a GPU's driver.
//!
//! A block that a caching allocator cuts tensors from is a segment. It is kept here so that its end is
//! recognised, but is in no figure: its tensors are.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use rustc_hash::FxHashMap;
use tracer_model::{Gpu, Pid, Pool, StackId};

use super::changes::{Changes, Entry};
use super::older::UNKNOWN_SIZE;
use super::specimens::Live;
use super::{Ledger, Purpose};

/// Frees that are remembered, since one passes through both the runtime and the driver.
const RECENT_FREES: usize = 64;

/// A block of a GPU's or of pinned memory, or a tensor.
#[derive(Clone, Copy, Debug)]
pub struct Grant {
    /// Its pool.
    pub pool: Pool,
    /// Its GPU.
    pub device: Gpu,
    /// Its size.
    pub size: u64,
    /// Who asked for it.
    pub stack: StackId,
}

impl Grant {
    pub(super) fn entry(self, born: u32) -> Entry {
        let Self { pool, size, stack, .. } = self;
        Entry { stack, pool, size, bytes: size.min(1 << 50) as i64, blocks: 1, sampled: false, born }
    }

    pub(super) fn older(pool: Pool, size: u64) -> Entry {
        Self { pool, device: None, size, stack: StackId::OLDER }.entry(0)
    }
}

/// How the driver knows a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Name {
    /// By its address on a GPU.
    Device(u64),
    /// By its address in RAM.
    Locked(u64),
    /// By a handle, which can be mapped at any number of addresses.
    Handle(u64),
}

struct Held {
    grant: Grant,
    born: u32,
    is_segment: bool,
    /// Its name, and each mapping of it. It lives until the last has gone.
    references: u32,
    is_released: bool,
}

#[derive(Default)]
pub(super) struct Driver {
    blocks: BTreeMap<Name, Held>,
    /// The handle that is mapped at each address.
    mapped: BTreeMap<u64, u64>,
    freed: VecDeque<Name>,
    /// The bytes on each GPU that are no segments.
    pub(super) outside: FxHashMap<Gpu, u64>,
}

impl Driver {
    pub(super) fn stacks(&self) -> impl Iterator<Item = StackId> {
        self.blocks.values().map(|held| held.grant.stack)
    }

    pub(super) fn live(&self) -> impl Iterator<Item = Live> {
        let counted = self.blocks.iter().filter(|(_, held)| !held.is_segment);
        counted.filter_map(|(&name, held)| match name {
            Name::Device(address) | Name::Locked(address) => Some(held.grant.entry(held.born).at(address)),
            Name::Handle(_) => None,
        })
    }

    fn uncount(&mut self, name: Name, changes: &mut Changes) -> Option<()> {
        let held = self.blocks.get_mut(&name).filter(|held| !held.is_segment)?;
        held.is_segment = true;
        changes.remove(held.grant.entry(held.born));
        let outside = self.outside.get_mut(&held.grant.device).filter(|_| held.grant.pool == Pool::Device)?;
        *outside = outside.saturating_sub(held.grant.size);
        Some(())
    }

    fn let_go(&mut self, name: Name, changes: &mut Changes) {
        let Some(held) = self.blocks.get_mut(&name) else { return };
        held.references = held.references.saturating_sub(1);
        if held.references == 0 {
            self.uncount(name, changes);
            self.blocks.remove(&name);
        }
    }

    /// A tensor lies in `range`, so whatever holds it is a segment.
    pub(super) fn holds_tensor(&mut self, range: Range<u64>, changes: &mut Changes) {
        let reaches = |start: u64, name| {
            self.blocks.get(&name).is_some_and(|held| start.saturating_add(held.grant.size) > range.start)
        };
        let block = self.blocks.range(..=Name::Device(range.start)).next_back().map(|(&name, _)| name);
        let block = block.filter(|&name| matches!(name, Name::Device(start) if reaches(start, name)));
        let mapped =
            self.mapped.range(..range.end).rev().map(|(&start, &handle)| (start, Name::Handle(handle)));
        let mapped = mapped.take_while(|&(start, name)| reaches(start, name)).map(|(_, name)| name);
        let counted = block.into_iter().chain(mapped).filter(|name| !self.blocks[name].is_segment);
        for name in counted.collect::<Vec<_>>() {
            self.uncount(name, changes);
        }
    }
}

impl Ledger {
    /// Enters a block from the driver.
    pub fn grant(&mut self, pid: Pid, name: Name, grant: Grant, is_segment: bool) {
        let (account, born) = (self.accounts.entry(pid).or_default(), self.now_ms);
        let driver = &mut account.driver;
        // The name is in use again, so the earlier block's end was missed.
        driver.uncount(name, &mut account.changes);
        driver.freed.retain(|&other| other != name);
        if driver.blocks.len() >= self.limits.mappings {
            self.untracked_mappings += 1;
            return;
        }
        driver.blocks.insert(name, Held { grant, born, is_segment, references: 1, is_released: false });
        if !is_segment {
            account.changes.add(grant.entry(born));
        }
        if !is_segment && grant.pool == Pool::Device {
            let outside = driver.outside.entry(grant.device).or_default();
            *outside = outside.saturating_add(grant.size);
        }
    }

    /// The driver has made this memory itself, by a mapping that must not be counted as well.
    pub fn disown(&mut self, pid: Pid, range: Range<u64>) {
        self.map(pid, range, Purpose::Other, None);
    }

    /// Removes a block. An unknown one is older than the trace, and is weighed against new ones unless
    /// a caching allocator frees it.
    pub fn revoke(&mut self, pid: Pid, name: Name, by_cache: bool) {
        let account = self.accounts.entry(pid).or_default();
        let driver = &mut account.driver;
        if driver.freed.contains(&name) {
            return;
        }
        driver.freed.truncate(RECENT_FREES - 1);
        driver.freed.push_front(name);
        match (driver.blocks.get_mut(&name), name) {
            (Some(held), _) if held.is_released => {}
            (Some(held), _) => {
                held.is_released = true;
                driver.let_go(name, &mut account.changes);
            }
            (None, Name::Locked(_)) => account.changes.remove(Grant::older(Pool::PageLocked, UNKNOWN_SIZE)),
            (None, _) if by_cache => {}
            (None, _) => account.changes.remove(Grant::older(Pool::Device, UNKNOWN_SIZE)),
        }
    }

    /// A handle has been mapped at an address.
    pub fn bind(&mut self, pid: Pid, address: u64, handle: u64) {
        let account = self.accounts.entry(pid).or_default();
        let driver = &mut account.driver;
        let Some(held) = driver.blocks.get_mut(&Name::Handle(handle)) else { return };
        if driver.mapped.len() >= self.limits.mappings {
            self.untracked_mappings += 1;
            return;
        }
        held.references += 1;
        if let Some(earlier) = driver.mapped.insert(address, handle) {
            driver.let_go(Name::Handle(earlier), &mut account.changes);
        }
    }

    /// The handles in a range have been unmapped.
    pub fn unbind(&mut self, pid: Pid, range: Range<u64>) {
        let account = self.accounts.entry(pid).or_default();
        for (_, handle) in account.driver.mapped.extract_if(range, |_, _| true).collect::<Vec<_>>() {
            account.driver.let_go(Name::Handle(handle), &mut account.changes);
        }
    }
}
