//! Reads the epoch's number from a variable of the job, for traces that see neither its calls nor its terminal.

use std::rc::Rc;

use tracer_common::capture::ReadMemory;

use crate::cpython::objects::runtime::Runtime;
use crate::cpython::objects::{Contents, Link, Objects, Reference};
use crate::process::memory::{ProcessMemory, ReadBytes};

/// Where training loops count their epochs, as paths from a running function's variables. The last is Lightning's.
const PATHS: [&[&str]; 6] = [
    &["epoch"],
    &["current_epoch"],
    &["self", "epoch"],
    &["self", "_epoch"],
    &["self", "current_epoch"],
    &["self", "epoch_progress", "current", "ready"],
];
/// Only this many of the main thread's outermost frames are searched.
const MAX_FRAMES: usize = 32;
/// The variable is looked for this often, since it moves when its dict grows or its function is called again. While
/// there is none, the pause doubles up to [`MAX_PAUSE_NS`].
const PAUSE_NS: u64 = 500_000_000;
const MAX_PAUSE_NS: u64 = 16_000_000_000;
/// After this many searches without it, the variable's loop has ended. If it comes back, that loop is an inner one.
const MAX_MISSES: u32 = 3;
/// A variable starts epochs once it has risen by one this many times, unless that took less than [`MIN_EPOCH_NS`].
const MIN_RISES: u32 = 2;
const MIN_EPOCH_NS: u64 = 200_000_000;

pub(crate) struct EpochVariable {
    memory: Rc<ProcessMemory>,
    runtime: Runtime,
    /// The word that refers to the number, and what it last referred to.
    reference: Option<Reference>,
    counter: Counter,
    /// How many searches in a row have not found it.
    misses: u32,
    pause_ns: u64,
    searched_ns: u64,
}

fn named<M: ReadBytes>(objects: &Objects<'_, M>, contents: &Contents, name: &str) -> Option<Reference> {
    let has_name = |reference: &&Reference| match reference.link {
        Link::Local(own) | Link::Attribute(own) => objects.is_text(own, name),
        _ => false,
    };
    contents.links.iter().find(has_name).copied()
}

impl EpochVariable {
    pub(crate) fn new(memory: Rc<ProcessMemory>, runtime: Runtime) -> Self {
        Self {
            memory,
            runtime,
            reference: None,
            counter: Counter::default(),
            misses: 0,
            pause_ns: PAUSE_NS,
            searched_ns: 0,
        }
    }

    /// Finds the outermost counter. One that a library keeps further in may count something else.
    fn find(&self) -> Option<(Reference, u64)> {
        let objects = &self.runtime.objects(&*self.memory);
        let in_frame = |frame| {
            let mut variables = Contents::default();
            objects.variables_of(frame, &mut variables);
            PATHS.into_iter().find_map(|path| {
                let attribute = |outer: Reference, name: &&str| {
                    let mut attributes = Contents::default();
                    objects.read(&objects.get(outer.address)?, &mut attributes);
                    named(objects, &attributes, name)
                };
                let found = path[1..].iter().try_fold(named(objects, &variables, path[0])?, attribute)?;
                Some((found, objects.small_number(found.address)?))
            })
        };
        self.runtime.main_frames(&*self.memory).into_iter().take(MAX_FRAMES).find_map(in_frame)
    }

    /// Returns the number and whether its word was seen to change, if a search was due and has found it.
    fn read(&mut self, now_ns: u64) -> Option<(u64, bool)> {
        let has_changed = self.reference.is_some_and(|it| self.memory.word(it.slot) & !3 != it.address);
        (has_changed || now_ns >= self.searched_ns + self.pause_ns).then_some(())?;
        let found = self.find();
        self.searched_ns = now_ns;
        let Some((reference, number)) = found else {
            // A search can fail because a function returned while it was being read.
            self.misses += 1;
            if self.misses >= MAX_MISSES {
                (self.reference, self.pause_ns) = (None, (2 * self.pause_ns).min(MAX_PAUSE_NS));
            }
            return None;
        };
        self.counter.is_inner |= self.misses >= MAX_MISSES && self.counter.last.is_some();
        (self.reference, self.pause_ns, self.misses) = (Some(reference), PAUSE_NS, 0);
        Some((number, has_changed))
    }

    /// Whether the variable has turned out to count something within an epoch, such as PPO's passes over a rollout.
    pub(super) fn is_inner(&self) -> bool {
        self.counter.is_inner
    }

    /// Returns the number of an epoch that has begun, and whether the one before it was seen whole.
    pub(super) fn poll(&mut self, now_ns: u64) -> Option<(u64, bool)> {
        let (number, has_changed) = self.read(now_ns)?;
        self.counter.feed(number, has_changed, now_ns).map(|is_whole| (number, is_whole))
    }
}

/// Decides whether the values of a variable are those of a loop over epochs.
#[derive(Default)]
struct Counter {
    /// The latest value, and when it was first read.
    last: Option<(u64, u64)>,
    /// How many times it has been seen to rise by one.
    rises: u32,
    is_inner: bool,
}

impl Counter {
    /// Returns whether a whole epoch has ended, if an epoch starts. A change that was not `seen_at_once` may have
    /// happened at any time since the last reading.
    fn feed(&mut self, number: u64, seen_at_once: bool, now_ns: u64) -> Option<bool> {
        let (before, since_ns) = *self.last.get_or_insert((number, now_ns));
        (number != before).then(|| self.last = Some((number, now_ns)))?;
        let is_next = seen_at_once && number == before + 1;
        self.is_inner |= (1..MIN_RISES).contains(&self.rises) && now_ns - since_ns < MIN_EPOCH_NS;
        self.rises += u32::from(is_next);
        (self.rises >= MIN_RISES && !self.is_inner).then_some(is_next)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Takes each value with the tenths of a second since the one before, and returns the epochs' ends.
    fn marks(values: &[(u64, u64)], seen_at_once: bool) -> Vec<bool> {
        let (mut counter, mut now_ns) = (Counter::default(), 0);
        let mark = |&(number, tenths): &(u64, u64)| {
            now_ns += tenths * 100_000_000;
            counter.feed(number, seen_at_once, now_ns)
        };
        values.iter().filter_map(mark).collect()
    }

    #[test]
    fn a_counter_starts_epochs_once_it_has_risen_twice_and_a_gap_or_a_new_fold_ends_no_whole_one() {
        let values = [(3, 0), (4, 1), (5, 9), (5, 5), (6, 4), (8, 9), (0, 9), (1, 9)];
        assert_eq!(marks(&values, true), [true, true, false, false, true]);
    }

    #[test]
    fn a_fast_inner_loop_and_a_counter_that_is_only_found_late_start_none() {
        let values = Vec::from_iter((0..40).map(|pass| (pass % 10, if pass % 10 == 0 { 30 } else { 1 })));
        assert_eq!(marks(&values, true), [false; 0]);
        assert_eq!(marks(&[(1, 9), (2, 9), (3, 9), (4, 9)], false), [false; 0]);
    }
}
