//! Translates updates between the model and protobuf, and rejects those that no daemon would send.
//!
//! To add a field, add it to the `.proto` file, to the model and to its struct's list here.

#[macro_use]
mod wire;

use tracer_model::{self as model, Amount, FrameId, Memory, SearchResult, SizeClass, StackId, Update};

use crate::v1::{self, search::Outcome, update::Kind};
pub use wire::InvalidUpdate;
use wire::{Decoded, Wire};

// No daemon exceeds these limits. They bound the memory that a crafted recording can make a client use.
const MAX_DEVICES: usize = 257;
const MAX_TIMINGS: usize = 16;
const MAX_HELD_TYPES: usize = 32;
/// The most frames in a stack, inlined calls included.
const MAX_DEPTH: usize = 20_000;
/// The most text in one frame.
const MAX_FRAME_BYTES: usize = 20 << 10;

/// Returns the protobuf form of an update.
pub fn encode(update: Update) -> v1::Update {
    let kind = match update {
        Update::Snapshot(snapshot) => Kind::Snapshot(snapshot.into_wire()),
        Update::Names(frames, stacks) => {
            Kind::Names(v1::Names { frames: frames.into_wire(), stacks: stacks.into_wire() })
        }
        Update::Tick(span) => Kind::Tick(span.into_wire()),
        Update::Epoch(epoch) => Kind::Epoch(epoch.into_wire()),
        Update::Notice(notice) => Kind::Notice(notice.into_wire()),
        Update::Member(member) => Kind::Member(member.into_wire()),
        Update::Killed(pid) => Kind::Killed(v1::Killed { pid }),
        Update::DeviceOom(model::DeviceOom { pid, stack, memory, device, bytes }) => {
            let pinned = memory == Memory::Pinned;
            Kind::Refused(v1::Refusal { pid, stack: stack.0, pinned, device, bytes })
        }
        Update::Search(search) => Kind::Search(encode_search(search)),
        Update::End(ending) => Kind::End(v1::End { reason: ending.into_wire() }),
    };
    v1::Update { kind: Some(kind) }
}

/// Returns the update that a message stands for, or `None` if only a later version understands it.
pub fn decode(update: v1::Update) -> Result<Option<Update>, InvalidUpdate> {
    let Some(kind) = update.kind else { return Ok(None) };
    Ok(Some(match kind {
        Kind::Snapshot(snapshot) => Update::Snapshot(Wire::from_wire(snapshot)?),
        Kind::Names(names) => Update::Names(Wire::from_wire(names.frames)?, Wire::from_wire(names.stacks)?),
        Kind::Tick(span) => Update::Tick(Wire::from_wire(span)?),
        Kind::Epoch(epoch) => Update::Epoch(Wire::from_wire(epoch)?),
        Kind::Notice(notice) => Update::Notice(Wire::from_wire(notice)?),
        Kind::Member(member) => Update::Member(Wire::from_wire(member)?),
        Kind::Killed(killed) => Update::Killed(killed.pid),
        Kind::Refused(v1::Refusal { pid, stack, pinned, device, bytes }) => {
            let memory = if pinned { Memory::Pinned } else { Memory::Device };
            Update::DeviceOom(model::DeviceOom { pid, stack: StackId(stack), memory, device, bytes })
        }
        Kind::Search(search) => return Ok(decode_search(search).map(Update::Search)),
        Kind::End(end) => Update::End(Wire::from_wire(end.reason)?),
    }))
}

impl From<model::Inventory> for v1::Inventory {
    fn from(inventory: model::Inventory) -> Self {
        inventory.into_wire()
    }
}

impl From<v1::Inventory> for model::Inventory {
    fn from(inventory: v1::Inventory) -> Self {
        // No field of an inventory has a check, so the decoding cannot fail.
        Self::from_wire(inventory).unwrap_or_default()
    }
}

fn valid_time(seconds: f64) -> Decoded<f64> {
    if (0.0..1e10).contains(&seconds) { Ok(seconds) } else { Err(InvalidUpdate("time")) }
}

fn valid_depth(frames: Vec<u32>) -> Decoded<Vec<u32>> {
    if frames.len() <= MAX_DEPTH { Ok(frames) } else { Err(InvalidUpdate("stack")) }
}

fn keep_first<T>(count: usize) -> impl Fn(Vec<T>) -> Decoded<Vec<T>> {
    move |items| Ok(items.into_iter().take(count).collect())
}

same_variants!(Language as Language: Native, Python);
same_variants!(FrameRole as Role: Plain, Program, Interpreter, Allocator, Editable);
same_variants!(OwnerKind as OwnerKind: Native, Garbage, Extension, Threads);
same_variants!(StackEnd as StackEnd: Root, TooDeep, NoUnwindInfo, UnknownCode, NotCopied);
same_variants!(Clock as Clock: Interval, Output, Buffer, Log, Call, Manual, Restart, Loader, Curve, Steps, Variable);
same_variants!(Limit as Limit: Machine, Cgroup, DevShm, Device);
same_variants!(Ending as Ending: Done, Stopped, JobEnded, Failed, Yielded);
same_variants!(Root as Root: Global, Local, Interpreter, NativeGlobal, Thread);
same_variants!(Pattern as Pattern: Plain, Graph, View, Hooks, Cache, Traceback, Queue, Figures, LibraryCache);

same_fields!(Snapshot as Snapshot: trace, pid, command, host, started_unix, exact, without_probes,
    with_sampler, fixed_intervals, with_holders, footprint);
same_fields!(Epoch as Epoch: index, label, planned, clock, seconds => valid_time, piled_bytes,
    device_piled_bytes, timings => keep_first(MAX_TIMINGS), span);
same_fields!(Timing as Timing: stack, bytes, mean_seconds => valid_time, spread_seconds => valid_time);
same_fields!(Stack as Stack: id, frames => valid_depth, end, device);
same_fields!(Notice as Notice: code, message, weakens_evidence);
same_fields!(Member as Member: pid, parent, role);
same_fields!(Step as Step: counter, count, shown, total);
same_fields!(Overhead as Overhead: added_seconds => valid_time, running_seconds => valid_time, windows,
    delay_seconds => valid_time,
    estimated_since => |time: Option<f64>| time.map(valid_time).transpose());
same_fields!(Counters as Counters: events, lost_events, stacks, complete_stacks, lost_stacks, lost_output,
    merged_epochs, untraced_processes, untracked_mappings, thinnings, cache_resets, uncounted_cache,
    unlisted_refusals);
same_fields!(Footprint as Footprint: host_bytes, peak_bytes, peak_copied_bytes, headroom, shared_headroom,
    causes, buffers, heap_block_bytes, page_cache_bytes, refault_bytes, stalled_seconds => valid_time);
same_fields!(Headroom as Headroom: limit, limit_bytes, free_bytes);
same_fields!(Buffers as Buffers: size_bytes, resident_bytes, filled_bytes);
same_fields!(Causes as Causes: live_heap, allocator_slack, opaque_heap, python_objects, mappings, shared,
    thread_stacks, copy_on_write, mapped_files, swap, unclassified);
same_fields!(DeviceUse as DeviceUse: device, live_bytes, cached_bytes, peak_bytes, outside_bytes, job_bytes,
    capacity_bytes, free_bytes);
same_fields!(Holder as Holder: variable, pattern, blocks_sought, blocks_held,
    items_per_epoch => |rate: Option<f64>| Ok(rate.filter(|rate| rate.is_finite())),
    types => keep_first(MAX_HELD_TYPES), kept_bytes, max_items, store);
same_fields!(Store as Store: line, is_inferred, library_line, edit);
same_fields!(Edit as Edit: line, old, new, ending);
same_fields!(Owner as Owner: kind, package, version, class);
same_fields!(Variable as Variable: path, type_name, class, root, scope, module, items, graph_nodes);
same_fields!(Scope as Scope: function, file, line);
same_fields!(TypeCount as TypeCount: name, count);
same_fields!(Inventory as Inventory: command, processes, variables, notes);
same_fields!(ProcessUsage as Resident: member, host_bytes, causes);
same_fields!(SizedVariable as Keeper: variable, pid, host_bytes, device_bytes, sampled);
always_present!(Span, Footprint, Counters, Causes, Member, Variable, Store);

translate!(StackId as u32, |id| id.0, |id| Ok(Self(id)));
translate!(FrameId as u32, |id| id.0, |id| Ok(Self(id)));
translate!(model::NoticeCode as String, |code| code.to_string(), |code| Ok(code.as_str().into()));
translate!(
    (model::Pid, u64) as v1::ProcessMemory,
    |(pid, host_bytes)| v1::ProcessMemory { pid, host_bytes },
    |process| Ok((process.pid, process.host_bytes))
);
translate!(
    model::Buffers as Option<v1::Buffers>,
    |buffers| (buffers.size_bytes > 0).then(|| buffers.into_wire()),
    |buffers| Self::from_wire(buffers.unwrap_or_default())
);

/// Translates pools. The wire has one enum for pools and hints. An unknown pool is an error, since
/// counting it as heap would add up memory that must stay apart.
macro_rules! pools {
    ($($pool:ident),+; $($hint:ident = $wire:ident),+) => {
        translate!(
            model::Pool as i32,
            |pool| match pool {
                $(Self::$pool => v1::Pool::$pool.into(),)+
                $(Self::Hint(model::Hint::$hint) => v1::Pool::$wire.into()),+
            },
            |number| Ok(match v1::Pool::try_from(number).map_err(|_| InvalidUpdate("pool"))? {
                $(v1::Pool::$pool => Self::$pool,)+
                $(v1::Pool::$wire => Self::Hint(model::Hint::$hint)),+
            })
        );
    };
}
pools!(Heap, Mapping, Shared, Device, PageLocked, Pooled, Arena;
    ObjectPages = ObjectPages, Touched = Touched, Copied = Copied, HeapHoles = Pinned, AtPeak = AtPeak,
    Resident = Resident, Kept = Kept, KeptOnDevice = KeptOnDevice, KeptInPool = KeptInPool,
    AtDevicePeak = AtDevicePeak, PinnedCache = PageLockedCache);

impl Wire<v1::Frame> for (FrameId, model::Frame) {
    fn into_wire(self) -> v1::Frame {
        let model::Frame { function, file, line, source, module, offset, language, inlined, role } = self.1;
        let (id, language, role) = (self.0.into_wire(), language.into_wire(), role.into_wire());
        v1::Frame { id, function, file, line, source, module, offset, language, inlined, role }
    }

    fn from_wire(frame: v1::Frame) -> Decoded<Self> {
        let v1::Frame { id, function, file, line, source, module, offset, language, inlined, role } = frame;
        let texts = [&function, &file, &source, &module].into_iter().flatten();
        if texts.map(String::len).sum::<usize>() > MAX_FRAME_BYTES {
            return Err(InvalidUpdate("name"));
        }
        let (id, language, role) = (FrameId(id), Wire::from_wire(language)?, Wire::from_wire(role)?);
        Ok((id, model::Frame { function, file, line, source, module, offset, language, inlined, role }))
    }
}

translate!(model::Frame as v1::Frame, |frame| (FrameId(0), frame).into_wire(), |frame| {
    <(FrameId, Self)>::from_wire(frame).map(|(_, frame)| frame)
});

impl Wire<v1::Delta> for model::Delta {
    fn into_wire(self) -> v1::Delta {
        let Self { pid, stack, pool, class, amount: Amount { bytes, blocks, replaced }, sampled } = self;
        let (pool, size_class) = (pool.into_wire(), class.0.into());
        v1::Delta { pid, stack: stack.0, pool, bytes, blocks, replaced, sampled, size_class }
    }

    fn from_wire(delta: v1::Delta) -> Decoded<Self> {
        let v1::Delta { pid, stack, pool, bytes, blocks, replaced, sampled, size_class } = delta;
        let (stack, pool) = (StackId(stack), Wire::from_wire(pool)?);
        // No machine has an exbibyte, and sums of smaller figures cannot overflow unnoticed.
        if [bytes, blocks, replaced].iter().any(|figure| figure.unsigned_abs() >= 1 << 60) {
            return Err(InvalidUpdate("size"));
        }
        let class = SizeClass(size_class.try_into().map_err(|_| InvalidUpdate("size"))?);
        Ok(Self { pid, stack, pool, class, amount: Amount { bytes, blocks, replaced }, sampled })
    }
}

/// Hints travel in a list of their own, so that a reader can skip the kinds that it does not know.
impl Wire<v1::Span> for model::Span {
    fn into_wire(self) -> v1::Span {
        let (hints, deltas): (Vec<_>, _) = self.deltas.into_iter().partition(|delta| delta.pool.is_hint());
        v1::Span {
            end_seconds: self.end_seconds,
            max_sample_bytes: self.max_sample_bytes,
            has_unread_cache: self.has_unread_cache,
            tensor_readings: self.tensor_readings,
            has_old_census: self.has_old_census,
            footprint: self.footprint.into_wire(),
            counters: self.counters.into_wire(),
            overhead: self.overhead.into_wire(),
            step: self.step.into_wire(),
            devices: self.devices.into_wire(),
            processes: self.processes.into_wire(),
            deltas: deltas.into_wire(),
            clues: hints.into_wire(),
        }
    }

    fn from_wire(mut span: v1::Span) -> Decoded<Self> {
        span.deltas.extend(span.clues.into_iter().filter(|hint| v1::Pool::try_from(hint.pool).is_ok()));
        Ok(Self {
            end_seconds: valid_time(span.end_seconds)?,
            max_sample_bytes: span.max_sample_bytes,
            has_unread_cache: span.has_unread_cache,
            tensor_readings: span.tensor_readings,
            has_old_census: span.has_old_census,
            footprint: Wire::from_wire(span.footprint)?,
            counters: Wire::from_wire(span.counters)?,
            overhead: Wire::from_wire(span.overhead)?,
            step: Wire::from_wire(span.step)?,
            devices: Wire::from_wire(keep_first(MAX_DEVICES)(span.devices)?)?,
            processes: Wire::from_wire(keep_first(model::MAX_SPAN_PROCESSES)(span.processes)?)?,
            deltas: Wire::from_wire(span.deltas)?,
        })
    }
}

fn encode_search(
    model::HolderSearch { pid, stack, pool, is_early, result }: model::HolderSearch,
) -> v1::Search {
    let outcome = match result {
        SearchResult::Held(holder) => Outcome::Holder(Box::new((*holder).into_wire())),
        SearchResult::Owned(owner) => Outcome::Owner(owner.into_wire()),
        SearchResult::Lost(line) => {
            Outcome::Lost(v1::Lost { released_at: line.map(|it| (*it).into_wire()) }.into())
        }
        SearchResult::Unknown(reason) => Outcome::Unknown(reason),
    };
    v1::Search { pid, stack: stack.0, pool: pool.into_wire(), is_early, outcome: Some(outcome) }
}

/// Returns `None` if the pool or the outcome is from a later version, or if a holder has no variable.
fn decode_search(
    v1::Search { pid, stack, pool, is_early, outcome }: v1::Search,
) -> Option<model::HolderSearch> {
    let result = match outcome? {
        Outcome::Holder(holder) if holder.variable.is_none() => return None,
        Outcome::Holder(holder) => SearchResult::Held(Box::new(Wire::from_wire(*holder).ok()?)),
        Outcome::Owner(owner) => SearchResult::Owned(Wire::from_wire(owner).ok()?),
        Outcome::Lost(lost) => SearchResult::Lost(Option::from_wire(lost.released_at).ok()?.map(Box::new)),
        Outcome::Unknown(reason) => SearchResult::Unknown(reason),
    };
    Some(model::HolderSearch {
        pid,
        stack: StackId(stack),
        pool: Wire::from_wire(pool).ok()?,
        is_early,
        result,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_notice_keeps_its_code_even_if_this_version_does_not_know_it() {
        for (code, is_blind_spot) in
            [("heap_unseen", true), ("probe_failed", true), ("from_the_future", false)]
        {
            let sent = v1::Update {
                kind: Some(Kind::Notice(v1::Notice { code: code.into(), ..Default::default() })),
            };
            let Ok(Some(Update::Notice(notice))) = decode(sent.clone()) else { panic!("{code}") };
            assert_eq!(notice.code.is_blind_spot(), is_blind_spot);
            assert_eq!(encode(Update::Notice(notice)), sent);
        }
    }

    #[test]
    fn names_and_stacks_beyond_their_limits_are_refused() {
        let is_taken = |bytes, depth| {
            let frames = vec![v1::Frame { function: Some("f".repeat(bytes)), ..Default::default() }];
            let stacks = vec![v1::Stack { frames: vec![0; depth], ..Default::default() }];
            decode(v1::Update { kind: Some(Kind::Names(v1::Names { frames, stacks })) }).is_ok()
        };
        assert!(is_taken(MAX_FRAME_BYTES, MAX_DEPTH));
        assert!(!is_taken(MAX_FRAME_BYTES + 1, 1) && !is_taken(1, MAX_DEPTH + 1));
    }
}
