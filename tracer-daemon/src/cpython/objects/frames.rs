//! Reads the variables of frames and closures.

use tracer_common::capture;
use tracer_common::config::MAX_PYTHON_FRAMES;
use tracer_common::event::PythonFrame;

use super::Objects;
use super::object::{Contents, Link, MAX_FIELDS, Object, Reference, Shape};
use crate::cpython::Layout;
use crate::cpython::code::{self, Function};
use crate::process::memory::ReadBytes;

/// The offsets of a code object's tuples of names. Before 3.11 there are three: locals, cells and free names.
const OLD_NAMES: [u16; 3] = [56, 72, 64];
const NAMES: [u16; 1] = [80];
const MAX_TEMPORARIES: u64 = 16;
/// The offset of a frame's `f_executing`, up to 3.9.
const OLD_EXECUTING: u16 = 116;
/// The offsets of a function's defaults, keyword defaults and closure: up to 3.9, and later.
const OLD_FUNCTION: [u16; 3] = [16, 24, 32];
const FUNCTION: [u16; 3] = [40, 48, 56];

impl<M: ReadBytes> Objects<'_, M> {
    fn is_pre_311(&self) -> bool {
        self.layout.minor <= 10
    }

    fn tuple(&self, address: u64) -> Vec<u64> {
        let tuple = self.get(address).filter(|tuple| tuple.kind.shape == Shape::Tuple);
        let items = tuple.map(|tuple| self.items(&tuple, &mut Vec::new())).unwrap_or_default();
        (0..items.slots.min(MAX_FIELDS)).map(|index| items.at(self.memory, index).1).collect()
    }

    /// Returns the names of a code object's variables, in the order of a frame's slots.
    fn variables(&self, code: u64) -> Vec<u64> {
        let tuples = if self.is_pre_311() { &OLD_NAMES[..] } else { &NAMES };
        tuples.iter().flat_map(|&offset| self.tuple(self.body(code, offset))).collect()
    }

    /// Returns the code object that a frame runs, unless the frame is a placeholder or has ended.
    pub(crate) fn code(&self, frame: u64) -> Option<u64> {
        let code = self.get(self.memory.field(frame, self.layout.probe.frame_code) & !3)?;
        (code.kind.name == "code").then_some(code.address)
    }

    pub(crate) fn file(&self, code: u64) -> Option<String> {
        self.name(self.memory.field(code, self.layout.probe.code_file))
    }

    /// Returns a frame's function and current line.
    pub(crate) fn position(&self, frame: u64) -> Option<(Function, u32)> {
        let mut frames = [PythonFrame::default(); MAX_PYTHON_FRAMES];
        capture::walk(self.memory, &self.layout.probe, frame, &mut frames);
        code::read(self.memory, &self.layout, &frames[0])
    }

    /// Returns how many values are on a frame's evaluation stack. The slots above them hold dead pointers.
    /// Before 3.14, a frame that is executing does not say.
    fn stack_depth(&self, frame: u64, variables: u64) -> Option<u64> {
        let top = self.memory.field(frame, self.layout.frame_stack_top);
        let slots = match self.layout.minor {
            ..=9 if top == 0 => (self.memory.field(frame, OLD_EXECUTING) as u8 == 0).then_some(0)?,
            10 => return u64::try_from(top as i32).ok(),
            11..=13 => u64::try_from(top as i32).ok()?,
            _ => top.checked_sub(frame.wrapping_add(self.layout.frame_variables.into()))? / 8,
        };
        Some(slots.saturating_sub(variables))
    }

    /// Adds a frame's variables, the bottom of its evaluation stack and its namespaces to `contents`.
    pub(crate) fn locals(&self, frame: u64, contents: &mut Contents) {
        let Some(code) = self.code(frame) else { return };
        let Layout { frame_variables, frame_namespace, code_first_line, .. } = self.layout;
        let capacity = self.memory.field(code, code_first_line - 8) >> if self.is_pre_311() { 0 } else { 32 };
        let variables = self.variables(code);
        let depth = self.stack_depth(frame, variables.len() as u64).unwrap_or(u64::from(capacity as u32));
        let temporaries = (0..depth.min(MAX_TEMPORARIES)).map(Link::Temporary);
        let links = variables.into_iter().map(Link::Local).chain(temporaries);
        for (index, link) in links.enumerate() {
            // 3.14 has tags in the low bits, both of which are set for an integer.
            let tagged =
                self.reference(link, frame.wrapping_add(8 * index as u64 + u64::from(frame_variables)));
            let address = tagged.address & !3;
            contents.links.extend((tagged.address & 3 != 3).then_some(Reference { address, ..tagged }));
        }
        let globals = frame_namespace - if self.is_pre_311() { 8 } else { 16 };
        let namespaces = [(Link::Globals, globals), (Link::Unnamed, frame_namespace)];
        contents
            .links
            .extend(namespaces.map(|(link, offset)| self.reference(link, frame.wrapping_add(offset.into()))));
    }

    /// Adds the variables that a frame's code can assign to. At the top level of a module, they are its globals.
    pub(crate) fn variables_of(&self, frame: u64, contents: &mut Contents) {
        self.locals(frame, contents);
        let namespace = contents.links.last().and_then(|namespace| self.get(namespace.address));
        let items = namespace.map(|dict| self.items(&dict, &mut Vec::new())).unwrap_or_default();
        let pairs = (0..items.slots.min(MAX_FIELDS)).map(|index| items.addresses(index));
        contents
            .links
            .extend(pairs.map(|(name, value)| self.reference(Link::Local(self.memory.word(name)), value)));
        // A variable that an inner function uses is kept in a cell.
        for variable in &mut contents.links {
            if self.get(variable.address).is_some_and(|value| value.kind.name == "cell") {
                *variable = self.body_reference(variable.link, variable.address, 0);
            }
        }
    }

    /// Returns the frame inside a frame object, or inside a generator that has not finished.
    pub(super) fn frame_in(&self, object: &Object) -> Option<u64> {
        match object.kind.shape {
            Shape::Frame if self.is_pre_311() => Some(object.address),
            Shape::Frame => Some(self.body(object.address, 8)),
            _ => {
                let frame = object.address + u64::from(self.layout.generator_frame);
                // The generator's state lies just before its frame, and is above 0 once it has finished.
                Some(frame).filter(|frame| (self.memory.word(frame - 8) >> 24) as i8 <= 0)
            }
        }
    }

    /// Adds a function's globals, defaults and closure variables to `contents`.
    pub(super) fn closure(&self, function: u64, contents: &mut Contents) {
        let (code, globals, fields) =
            if self.layout.minor <= 9 { (0, 8, OLD_FUNCTION) } else { (32, 0, FUNCTION) };
        contents.links.push(self.body_reference(Link::Globals, function, globals));
        let [defaults, keywords, closure] =
            fields.map(|offset| self.body_reference(Link::Unnamed, function, offset));
        contents.links.extend([defaults, keywords]);
        if contents.is_literal {
            return contents.links.push(closure);
        }
        let cells = self.tuple(closure.address);
        if !cells.is_empty() {
            let names = self.variables(self.body(function, code));
            let pairs = names.into_iter().rev().zip(cells.into_iter().rev());
            contents.links.extend(pairs.map(|(name, address)| Reference {
                link: Link::Closure(name),
                address,
                ..closure
            }));
        }
    }
}
