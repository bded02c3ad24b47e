//! Reads CPython's objects and their references, from outside and while they change.
//!
//! An object may be freed between two reads. So every count is bounded, and an address is taken for an object
//! only if it has a valid type.

pub(crate) mod bytecode;
mod capacity;
mod frames;
mod items;
mod object;
pub(crate) mod runtime;
mod types;

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::Layout;
use crate::process::memory::ReadBytes;
pub(crate) use object::{Contents, Items, Link, Object, Reference, Shape, Type};
use object::{MAX_LENGTH, extent};

/// The bytes that the garbage collector keeps in front of an object.
const GC_HEADER: u64 = 16;
const MAX_ATTRIBUTES: u64 = 1 << 16;
/// NumPy's flag `NPY_ARRAY_OWNDATA`.
const OWNS_DATA: u64 = 4;
const MAX_DIMENSIONS: u64 = 64;

pub(crate) struct Objects<'a, M> {
    memory: &'a M,
    layout: Layout,
    /// The address of `type`.
    metatype: u64,
    types: RefCell<FxHashMap<u64, Option<Rc<Type>>>>,
}

impl<'a, M: ReadBytes> Objects<'a, M> {
    /// Reads the word `offset` bytes after the end of an object's header.
    fn body(&self, object: u64, offset: u16) -> u64 {
        self.memory.field(object, self.layout.header_bytes + offset)
    }

    fn reference(&self, link: Link, slot: u64) -> Reference {
        Reference { link, slot, address: self.memory.word(slot) }
    }

    /// Reads the reference that lies `offset` bytes after the end of an object's header.
    fn body_reference(&self, link: Link, object: u64, offset: u16) -> Reference {
        self.reference(link, object.wrapping_add(u64::from(self.layout.header_bytes + offset)))
    }

    fn count(&self, object: u64) -> u64 {
        Some(self.body(object, 0)).filter(|&count| count < MAX_LENGTH).unwrap_or(0)
    }

    /// Returns the object at an address, if it has a plausible reference count and a valid type.
    pub(crate) fn get(&self, address: u64) -> Option<Object> {
        (address >> 16 != 0 && address.is_multiple_of(8)).then_some(())?;
        let references = if self.layout.is_free_threaded() {
            let local = self.memory.field(address, 8) >> 32;
            local.saturating_add_signed(self.memory.field(address, 16) as i64 >> 2)
        } else {
            // A freed block has a pointer in place of the count. 3.14 keeps flags in the top bits.
            Some(self.memory.word(address) & ((1 << 48) - 1)).filter(|count| count >> 32 == 0)?
        };
        (references > 0).then_some(())?;
        let kind = self.kind(self.memory.field(address, self.layout.header_bytes - 8))?;
        Some(Object { address, kind, references })
    }

    /// Reads a string, if it is short enough to be a name.
    pub(crate) fn name(&self, string: u64) -> Option<String> {
        self.get(string).filter(|object| object.kind.shape == Shape::Text && self.count(string) <= 512)?;
        self.layout.string(self.memory, string)
    }

    /// Whether a string is a given name. Most differ in length, which takes only one read.
    pub(crate) fn is_text(&self, string: u64, name: &str) -> bool {
        self.count(string) == name.len() as u64 && self.name(string).is_some_and(|own| own == name)
    }

    /// Reads an `int` from 0 to 2^30, which has at most one digit.
    pub(crate) fn small_number(&self, address: u64) -> Option<u64> {
        self.get(address).filter(|object| object.kind.name == "int")?;
        // From 3.12 on, the number of digits comes after three bits, of which the lowest two are the sign.
        let size = self.body(address, 0);
        let digits = if self.layout.minor >= 12 { Some(size >> 3).filter(|_| size & 3 != 2)? } else { size };
        (digits <= 1).then(|| digits * u64::from(self.body(address, 8) as u32))
    }

    /// Returns the addresses of the object itself, without any buffers that it owns.
    pub(crate) fn extent(&self, &Object { address, ref kind, .. }: &Object) -> Range<u64> {
        let more = match kind.shape {
            Shape::Text => {
                let width = self.layout.text_state(self.memory, address) & 7;
                return extent(address, u64::from(self.layout.ascii_data) + self.count(address) * width + 1);
            }
            Shape::Bytes | Shape::Tuple => {
                self.count(address).saturating_mul(kind.item_bytes).min(MAX_LENGTH)
            }
            _ => 0,
        };
        let header = if kind.has_gc && !self.layout.is_free_threaded() { GC_HEADER } else { 0 };
        extent(address - header, (header + kind.bytes + more).next_multiple_of(8))
    }

    /// Adds an object's references and buffers to `contents`, and returns its items.
    pub(crate) fn read(&self, object: &Object, contents: &mut Contents) -> Items {
        let (address, kind) = (object.address, &object.kind);
        self.attributes(object, contents);
        for &(offset, name) in &kind.fields {
            let link = if name == 0 { Link::Unnamed } else { Link::Member(name) };
            contents.links.push(self.reference(link, address.wrapping_add(offset)));
        }
        match kind.shape {
            Shape::Function => self.closure(address, contents),
            Shape::Frame | Shape::Generator => contents.frame = self.frame_in(object),
            Shape::NdArray => return self.array(address, contents),
            Shape::ByteArray => contents.buffers.push(extent(self.body(address, 16), self.body(address, 8))),
            Shape::StdArray => {
                let width = self.memory.field(self.body(address, 24), 0) >> 32 & 15;
                let (start, capacity) = (self.body(address, 8), self.body(address, 16));
                contents.buffers.push(extent(start, capacity.saturating_mul(width)));
            }
            _ => return self.items(object, &mut contents.buffers),
        }
        Items::default()
    }

    /// Returns the address of an object's `__dict__`, or 0.
    pub(crate) fn namespace(&self, object: &Object) -> u64 {
        let (address, kind) = (object.address, &object.kind);
        let offset = match kind.dict_offset {
            _ if kind.has_managed_dict && self.layout.is_free_threaded() => -8,
            _ if kind.has_managed_dict => -24,
            0 => return 0,
            offset @ ..0 => offset.wrapping_add((self.extent(object).end - address) as i64),
            offset => offset,
        };
        self.memory.word(address.wrapping_add_signed(offset))
    }

    fn attributes(&self, object: &Object, contents: &mut Contents) {
        let (address, kind, namespace) = (object.address, &object.kind, self.namespace(object));
        let values = match self.layout.minor {
            _ if !kind.has_managed_dict => 0,
            11 => self.memory.word(address - 32),
            12 if namespace & 1 == 1 => namespace.wrapping_add(1),
            // The header of the inline values says whether they are still in use.
            13.. if kind.has_inline_values && self.memory.word(address + kind.bytes) >> 24 & 0xff != 0 => {
                address + kind.bytes
            }
            _ => 0,
        };
        let items = if values != 0 {
            self.entries(kind.shared_keys, values, &mut Vec::new())
        } else if contents.is_literal {
            return contents.links.push(Reference { link: Link::Unnamed, slot: 0, address: namespace });
        } else if let Some(dict) = self.get(namespace).filter(|dict| dict.kind.shape == Shape::Dict) {
            self.items(&dict, &mut contents.buffers)
        } else {
            return;
        };
        let pairs = (0..items.slots.min(MAX_ATTRIBUTES)).map(|index| items.addresses(index));
        contents.links.extend(
            pairs.map(|(name, value)| self.reference(Link::Attribute(self.memory.word(name)), value)),
        );
    }

    /// Reads a NumPy array, whose field offsets are part of NumPy's ABI.
    fn array(&self, array: u64, contents: &mut Contents) -> Items {
        let [data, rank, sizes, strides, description, flags] =
            [0, 8, 16, 24, 40, 48].map(|offset| self.body(array, offset));
        let axis = |table: u64, index: u64| self.memory.word(table.wrapping_add(8 * index));
        let rank = u64::from(rank as u32).min(MAX_DIMENSIONS);
        let count = (0..rank).map(|index| axis(sizes, index)).fold(1, u64::saturating_mul);
        // NumPy 2 moved the element size within the dtype, and left zeros or flags in its old place.
        let (code, old_width, new_width) =
            (self.body(description, 8) >> 8 & 0xff, self.body(description, 16), self.body(description, 24));
        let is_old = self.body(description, 8) >> 24 & 0xff != 0 || new_width == 0 || new_width >> 32 != 0;
        let width = if is_old { u64::from(old_width as u32) } else { new_width };
        let bytes = count.saturating_mul(width).min(MAX_LENGTH);
        contents.buffers.extend((rank > 0).then(|| extent(sizes, 16 * rank)).filter(|_| strides != 0));
        contents.links.push(self.body_reference(Link::Base, array, 32));
        if flags & OWNS_DATA == 0 {
            contents.view = Some((data, bytes));
            return Items::default();
        }
        contents.buffers.push(extent(data, bytes));
        if code == u64::from(b'O') { Items::array(data, bytes / 8) } else { Items::default() }
    }
}
