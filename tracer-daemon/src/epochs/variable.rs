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

pub(crate) struct EpochVariable {
    memory: Rc<ProcessMemory>,
    runtime: Runtime,
    /// The word that refers to the number, and what it last referred to.
    reference: Option<Reference>,
    number: Option<u64>,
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
        Self { memory, runtime, reference: None, number: None, pause_ns: PAUSE_NS, searched_ns: 0 }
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

    /// Returns the new number if the variable has changed, and whether exactly one epoch has passed.
    pub(super) fn poll(&mut self, now_ns: u64) -> Option<(u64, bool)> {
        let has_changed =
            self.reference.is_some_and(|known| self.memory.word(known.slot) & !3 != known.address);
        (has_changed || now_ns >= self.searched_ns + self.pause_ns).then_some(())?;
        let found = self.find();
        self.pause_ns = if found.is_some() { PAUSE_NS } else { (2 * self.pause_ns).min(MAX_PAUSE_NS) };
        (self.reference, self.searched_ns) = (found.map(|(reference, _)| reference), now_ns);
        let number = found?.1;
        // A change that the poll of the word missed may have happened at any time since the last search.
        let before = self.number.replace(number).filter(|&before| before != number)?;
        Some((number, has_changed && number == before + 1))
    }
}
