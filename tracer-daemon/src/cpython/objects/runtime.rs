//! Finds an interpreter's threads and modules.
//!
//! Their offsets change between patch releases, so each struct is found by scanning for pointers.

use tracer_common::arch::ADDRESSES;
use tracer_common::capture;

use super::object::{Object, Shape};
use super::{GC_HEADER, Objects};
use crate::cpython::{INTERPRETER_WORDS, Layout, THREAD_INTERPRETER};
use crate::process::memory::ReadBytes;

/// The main interpreter's address is within this many words of the start of `_PyRuntime`.
const RUNTIME_WORDS: u64 = 160;
/// A thread state's references are within this many words of its start.
const THREAD_WORDS: u64 = 32;
/// The offsets of a thread state's links to the previous and the next state.
const PREVIOUS: u16 = 0;
const NEXT: u16 = 8;
const MAX_THREADS: usize = 4096;
const MAX_DEPTH: usize = 4096;
/// Limits the frames of all threads together, including addresses that turn out not to be frames.
const MAX_FRAMES: usize = 1 << 16;
const CHAIN_READS: usize = 3;
const MAX_MODULES: u64 = 1 << 16;

/// A process's main interpreter.
#[derive(Clone, Copy)]
pub(crate) struct Runtime {
    pub(crate) layout: Layout,
    pub(super) metatype: u64,
    /// The address of `_PyRuntime`.
    start: u64,
    interpreter: u64,
    /// The address of the interpreter's pointer to its first thread state.
    threads: u64,
    /// `sys.modules`.
    modules: u64,
}

fn words(memory: &impl ReadBytes, start: u64, count: u64) -> impl Iterator<Item = (u64, u64)> {
    let slots = (0..count).map(move |index| start.wrapping_add(8 * index));
    let words = slots.map(|slot| (slot, memory.word(slot)));
    words.filter(|(_, word)| ADDRESSES.contains(word) && word.is_multiple_of(8))
}

impl Runtime {
    pub(crate) fn objects<'a, M>(&self, memory: &'a M) -> Objects<'a, M> {
        Objects { memory, layout: self.layout, metatype: self.metatype, types: Default::default() }
    }

    /// Finds the main interpreter, given the address of `_PyRuntime`.
    pub(crate) fn find(memory: &impl ReadBytes, layout: Layout, start: u64) -> Option<Self> {
        words(memory, start, RUNTIME_WORDS).find_map(|(_, interpreter)| {
            let members = || words(memory, interpreter, INTERPRETER_WORDS as u64);
            let is_first_thread = |&(_, state): &(u64, u64)| {
                memory.field(state, THREAD_INTERPRETER) == interpreter
                    && memory.field(state, PREVIOUS) == 0
                    && memory.field(state, layout.probe.thread_id) != 0
            };
            let (threads, _) = members().find(is_first_thread)?;
            members().filter(|&(_, member)| layout.is_a(memory, member, "dict")).find_map(|(_, dict)| {
                let metatype =
                    memory.field(memory.field(dict, layout.header_bytes - 8), layout.header_bytes - 8);
                let runtime = Self { layout, metatype, start, interpreter, threads, modules: 0 };
                let objects = runtime.objects(memory);
                objects.lookup(dict, "_getframe", MAX_MODULES)?;
                Some(Self { modules: objects.lookup(dict, "modules", MAX_MODULES)?, ..runtime })
            })
        })
    }

    fn threads(&self, memory: &impl ReadBytes) -> impl Iterator<Item = u64> {
        let next = |&state: &u64| Some(memory.field(state, NEXT));
        let states = std::iter::successors(Some(memory.word(self.threads)), next).take(MAX_THREADS);
        states.take_while(|&state| memory.field(state, THREAD_INTERPRETER) == self.interpreter)
    }

    /// Returns the address of each thread's state, and that of its `pthread_t`.
    pub(crate) fn thread_states(&self, memory: &impl ReadBytes) -> Vec<(u64, u64)> {
        self.threads(memory).map(|state| (state, memory.field(state, self.layout.probe.thread_id))).collect()
    }

    /// Returns the objects that the garbage collector tracks, unless there are more than `most`.
    /// A free-threaded build has no such lists.
    pub(crate) fn tracked<M: ReadBytes>(&self, objects: &Objects<'_, M>, most: usize) -> Option<Vec<u64>> {
        let memory = objects.memory;
        // Each link has flags in its low bits.
        let [next, previous] = [0, 8].map(|offset| move |link: u64| memory.field(link, offset) & !3);
        let state = match self.layout.minor {
            ..=8 => words(memory, self.start, RUNTIME_WORDS),
            _ => words(memory, self.interpreter, INTERPRETER_WORDS as u64),
        };
        let is_head =
            |&(head, first): &(u64, u64)| previous(first) == head && objects.get(first + GC_HEADER).is_some();
        let mut all = Vec::new();
        for (head, first) in state.filter(is_head) {
            let mut link = first;
            // The youngest list changes all the time, and whatever leaks has left it.
            while link != head && previous(next(link)) == link {
                (all.len() < most).then(|| all.push(link + GC_HEADER))?;
                link = next(link);
            }
        }
        Some(all).filter(|all| !all.is_empty())
    }

    /// Returns a thread's frames, innermost first. A chain breaks if a frame returns while it is read, so the longest
    /// of several reads is used, each after `refresh`.
    fn stack(&self, memory: &impl ReadBytes, state: u64, refresh: impl Fn()) -> Vec<u64> {
        let probe = &self.layout.probe;
        let chain = |_| {
            refresh();
            let caller = |&frame: &u64| Some(memory.field(frame, probe.frame_previous));
            let frames = std::iter::successors(Some(capture::top_frame(memory, probe, state)), caller);
            Vec::from_iter(frames.take_while(|&frame| frame != 0).take(MAX_DEPTH))
        };
        (0..CHAIN_READS).map(chain).max_by_key(Vec::len).unwrap_or_default()
    }

    /// Returns the frames of the oldest thread, callers first.
    pub(crate) fn main_frames(&self, memory: &impl ReadBytes) -> Vec<u64> {
        let frames = self.threads(memory).last().map(|state| self.stack(memory, state, || ()));
        frames.into_iter().flatten().rev().collect()
    }

    /// Returns every frame with its code object, oldest thread first and callers first. `refresh` is called before
    /// each read of a thread's frames.
    pub(crate) fn frames(&self, objects: &Objects<impl ReadBytes>, refresh: impl Fn()) -> Vec<(u64, u64)> {
        let memory = objects.memory;
        let frames =
            self.threads(memory).flat_map(|state| self.stack(memory, state, &refresh)).take(MAX_FRAMES);
        let mut frames: Vec<_> = frames.filter_map(|frame| Some((frame, objects.code(frame)?))).collect();
        frames.reverse();
        frames
    }

    /// Returns each module, preceded by the address of its name.
    pub(crate) fn modules<M: ReadBytes>(&self, objects: &Objects<'_, M>) -> Vec<(u64, Object)> {
        let items =
            objects.get(self.modules).map(|dict| objects.items(&dict, &mut Vec::new())).unwrap_or_default();
        let entries = (0..items.slots.min(MAX_MODULES)).map(|index| items.at(objects.memory, index));
        let modules = entries.filter_map(|(name, module)| Some((name, objects.get(module)?)));
        modules.filter(|(_, module)| module.kind.shape == Shape::Module).collect()
    }

    /// Returns the words of the thread states, some of which are references. The interpreter's own state is
    /// left out, because its free lists and caches point to objects that they do not keep.
    pub(crate) fn state(&self, memory: &impl ReadBytes) -> Vec<u64> {
        let words = self.threads(memory).flat_map(|state| words(memory, state, THREAD_WORDS));
        words.map(|(_, word)| word).collect()
    }
}
