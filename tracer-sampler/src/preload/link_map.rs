//! Finds a symbol in a process that has no `dlsym`. Before glibc 2.34 that was in a library of its own, and loading
//! that library into every process would slow its start.

use core::ffi::{CStr, c_char};

use super::weak::LOADER_STATE;

const DT_HASH: usize = 4;
const DT_STRTAB: usize = 5;
const DT_SYMTAB: usize = 6;
const DT_GNU_HASH: usize = 0x6fff_fef5;
const DT_VERSYM: usize = 0x6fff_fff0;
const STT_GNU_IFUNC: u8 = 10;
/// Marks a version of a symbol that only older programs use.
const VERSION_HIDDEN: u16 = 0x8000;

/// The public start of glibc's `struct link_map`.
#[repr(C)]
struct Object {
    base: usize,
    name: usize,
    dynamic: *const [usize; 2],
    next: Option<&'static Object>,
}

#[repr(C)]
struct Symbol {
    name: u32,
    info: u8,
    other: u8,
    section: u16,
    value: usize,
    size: usize,
}

unsafe extern "C" {
    /// The linker puts this at the library's own base.
    static __ehdr_start: u8;
}

impl Object {
    fn table<T>(&self, wanted: usize) -> Option<*const T> {
        // SAFETY: the dynamic section ends with a tag of zero.
        let entries = (0..).map(|index| unsafe { *self.dynamic.add(index) });
        let [_, address] = entries.take_while(|&[tag, _]| tag != 0).find(|&[tag, _]| tag == wanted)?;
        // The loader has added the base already, unless the section is read-only.
        Some(if address < self.base { address + self.base } else { address } as *const T)
    }

    /// Returns the indices of the symbols that may have the name.
    ///
    /// # Safety
    /// The object's tables must be valid, as the loader has found them to be.
    unsafe fn candidates(&self, name: &CStr) -> Option<core::ops::Range<usize>> {
        // SAFETY: the caller vouches for the tables.
        unsafe {
            let Some(table) = self.table::<u32>(DT_GNU_HASH) else {
                return Some(0..*self.table::<u32>(DT_HASH)?.add(1) as usize);
            };
            let [count, first_hashed, filter_words] = [0, 1, 2].map(|index| *table.add(index) as usize);
            let hash = name
                .to_bytes()
                .iter()
                .fold(5381u32, |sum, &byte| sum.wrapping_mul(33).wrapping_add(byte.into()));
            let buckets = table.add(4 + 2 * filter_words);
            let first = *buckets.add((hash as usize).checked_rem(count)?) as usize;
            let chain = buckets.add(count + first.checked_sub(first_hashed).filter(|_| first != 0)?);
            Some(first..first + 1 + (0..).take_while(|&index| *chain.add(index) & 1 == 0).count())
        }
    }

    fn find(&self, name: &CStr) -> Option<usize> {
        let (symbols, names) = (self.table::<Symbol>(DT_SYMTAB)?, self.table::<c_char>(DT_STRTAB)?);
        let versions = self.table::<u16>(DT_VERSYM);
        // SAFETY: the loader has used these tables, and each index comes from them.
        unsafe {
            let is_current =
                |&index: &usize| versions.is_none_or(|all| *all.add(index) & VERSION_HIDDEN == 0);
            let is_named = |symbol: &Symbol| {
                CStr::from_ptr(names.add(symbol.name as usize)).to_bytes().iter().eq(name.to_bytes())
            };
            let mut found = self.candidates(name)?.filter(is_current).map(|index| &*symbols.add(index));
            let symbol = found.find(|symbol| symbol.section != 0 && is_named(symbol))?;
            let address = self.base.wrapping_add(symbol.value);
            let resolve = || core::mem::transmute::<usize, extern "C" fn() -> usize>(address)();
            Some(if symbol.info & 15 == STT_GNU_IFUNC { resolve() } else { address })
        }
    }
}

/// Searches the loaded objects in the loader's order: all of them, or only those after this library.
pub(super) fn find(name: &CStr, is_next: bool) -> Option<usize> {
    // SAFETY: the second word of glibc's `struct r_debug` leads to the first object.
    let first = unsafe { (LOADER_STATE?[1] as *const Object).as_ref() };
    let (objects, own) =
        (core::iter::successors(first, |object| object.next), &raw const __ehdr_start as usize);
    objects
        .skip_while(|object| is_next && object.base != own)
        .skip(is_next.into())
        .find_map(|object| object.find(name))
}
