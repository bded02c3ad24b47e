//! Reads the ELF programs and libraries that a job has mapped. Their contents are untrusted.

pub(crate) mod debug;
pub(crate) mod entry;
pub(crate) mod registers;
mod sigbus;
pub(crate) mod unwind_rules;
pub(crate) mod wrappers;

use std::fs::File;
use std::io::Write;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, OnceLock};

use memmap2::Mmap;
use object::LittleEndian as LE;
use object::elf::{self, FileHeader64, ProgramHeader64, Sym64};
use object::read::elf::{
    FileHeader, ProgramHeader, SectionHeader, SectionTable, Sym, SymbolTable, VersionTable,
};

use crate::process::view::FsView;
use crate::system::fd_path;

type Header = FileHeader64<LE>;

const MAX_NAME_BYTES: usize = 512;

/// An ELF file, held open so that it stays readable after the job has ended or the file is replaced.
pub(crate) struct Module {
    /// The path as the job sees it.
    pub(crate) path: String,
    pub(crate) is_program: bool,
    /// The job's view of the file system, in which to find the sources and the debug file.
    pub(crate) view: Arc<FsView>,
    file: File,
    data: Mmap,
    /// A copy in memory, if one was needed.
    copy: OnceLock<Option<File>>,
}

impl Module {
    pub(crate) fn new(file: File, path: String, is_program: bool, view: Arc<FsView>) -> Option<Self> {
        sigbus::install_handler();
        // SAFETY: the mapping is only read, with checked bounds. If another program rewrites or shortens the
        // file, the parsers see garbage, which they must survive anyway.
        let data = unsafe { Mmap::map(&file) }.ok()?;
        Header::parse(&*data).ok()?;
        Some(Self { path, is_program, view, file, data, copy: OnceLock::new() })
    }

    pub(crate) fn data(&self) -> &[u8] {
        &self.data
    }

    pub(crate) fn file(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }

    /// Returns a path by which this process can reopen this file, even if it has been replaced.
    pub(crate) fn open_path(&self) -> String {
        fd_path(&self.file)
    }

    /// Like [`Self::open_path`], for a library that takes only paths. A job can have mapped a file that its worker may
    /// not open, as root can another user's, and then this is the path of a copy.
    pub(crate) fn readable_path(&self) -> String {
        let copy = self.copy.get_or_init(|| {
            File::open(self.open_path()).err()?;
            let mut copy =
                File::from(rustix::fs::memfd_create("leakline-copy", rustix::fs::MemfdFlags::CLOEXEC).ok()?);
            copy.write_all(&self.data).ok().map(|()| copy)
        });
        fd_path(copy.as_ref().unwrap_or(&self.file))
    }

    fn segments(&self) -> &[ProgramHeader64<LE>] {
        let data = self.data();
        Header::parse(data).and_then(|header| header.program_headers(LE, data)).unwrap_or_default()
    }

    fn loaded(&self) -> impl Iterator<Item = &ProgramHeader64<LE>> {
        self.segments().iter().filter(|segment| segment.p_type(LE) == elf::PT_LOAD)
    }

    fn sections(&self) -> SectionTable<'_, Header> {
        Header::parse(self.data()).and_then(|header| header.sections(LE, self.data())).unwrap_or_default()
    }

    /// Returns what to add to the file's addresses, given that its code at `offset` is mapped at `mapped`.
    pub(crate) fn bias(&self, mapped: &Range<u64>, offset: u64) -> Option<u64> {
        let end = offset.saturating_add(mapped.end - mapped.start);
        let code = self.loaded().find(|segment| {
            let (start, size) = segment.file_range(LE);
            segment.p_flags(LE) & elf::PF_X != 0 && start < end && offset < start.saturating_add(size)
        })?;
        Some(mapped.start.wrapping_sub(offset).wrapping_add(code.p_offset(LE)).wrapping_sub(code.p_vaddr(LE)))
    }

    pub(crate) fn file_offset(&self, address: u64) -> Option<u64> {
        self.loaded().find_map(|segment| {
            let within =
                address.checked_sub(segment.p_vaddr(LE)).filter(|&within| within < segment.p_filesz(LE))?;
            segment.p_offset(LE).checked_add(within)
        })
    }

    /// Returns the file's bytes from an address to the end of the file.
    pub(crate) fn bytes_at(&self, address: u64) -> Option<&[u8]> {
        self.data.get(self.file_offset(address)? as usize..)
    }

    /// Returns all the bytes of a function.
    pub(crate) fn code(&self, function: &Range<u64>) -> Option<&[u8]> {
        self.bytes_at(function.start)?.get(..(function.end - function.start) as usize)
    }

    /// Returns the address ranges of the writable segments, which hold `.data` and `.bss`.
    pub(crate) fn writable(&self) -> impl Iterator<Item = Range<u64>> {
        let segments = self.loaded().filter(|segment| segment.p_flags(LE) & elf::PF_W != 0);
        segments.map(|segment| segment.p_vaddr(LE)..segment.p_vaddr(LE).saturating_add(segment.p_memsz(LE)))
    }

    /// Returns the address range and the mangled name of the variable that contains an address.
    pub(crate) fn variable_at(&self, address: u64) -> Option<(Range<u64>, String)> {
        [elf::SHT_SYMTAB, elf::SHT_DYNSYM].into_iter().find_map(|kind| {
            let table = self.table(kind);
            let mut variables = table.iter().filter(|symbol| symbol.st_type() == elf::STT_OBJECT);
            let symbol = variables.find(|symbol| extent(symbol).contains(&address))?;
            let name = symbol.name(LE, table.strings()).ok()?;
            let name = String::from_utf8_lossy(&name[..name.len().min(MAX_NAME_BYTES)]);
            Some((extent(symbol), name.into_owned()))
        })
    }

    /// Returns the address of `.eh_frame_hdr`.
    pub(crate) fn unwind_index(&self) -> Option<u64> {
        let segment = self.segments().iter().find(|segment| segment.p_type(LE) == elf::PT_GNU_EH_FRAME)?;
        Some(segment.p_vaddr(LE))
    }

    /// Returns the address of a section.
    pub(crate) fn section(&self, name: &str) -> Option<u64> {
        self.sections().section_by_name(LE, name.as_bytes()).map(|(_, section)| section.sh_addr(LE))
    }

    fn table(&self, kind: u32) -> SymbolTable<'_, Header> {
        self.sections().symbols(LE, self.data(), kind).unwrap_or_default()
    }

    /// Returns the address range of a symbol that the file exports or, if it is a program, has linked in.
    pub(crate) fn symbol(&self, name: &str) -> Option<Range<u64>> {
        let (name, exported) = (name.as_bytes(), self.table(elf::SHT_DYNSYM));
        let search = |table: &SymbolTable<'_, Header>| {
            let named = |symbol: &&Sym64<LE>| {
                !symbol.is_undefined(LE) && symbol.name(LE, table.strings()) == Ok(name)
            };
            table.iter().find(named).map(extent)
        };
        let found = match self.sections().gnu_hash(LE, self.data()) {
            Ok(Some((hashes, _))) => {
                let found =
                    hashes.find(LE, name, elf::gnu_hash(name), None, &exported, &VersionTable::default());
                found.filter(|(_, symbol)| !symbol.is_undefined(LE)).map(|(_, symbol)| extent(symbol))
            }
            _ => search(&exported),
        };
        found.or_else(|| {
            (self.is_program && self.mentions(name)).then(|| search(&self.table(elf::SHT_SYMTAB)))?
        })
    }

    /// Whether `.strtab` contains `text`. This is much quicker than searching the full symbol table.
    pub(crate) fn mentions(&self, text: &[u8]) -> bool {
        let Some((_, names)) = self.sections().section_by_name(LE, b".strtab") else { return false };
        names.data(LE, self.data()).is_ok_and(|names| memchr::memmem::find(names, text).is_some())
    }

    /// Returns the mangled name and the address range of every function whose name contains `text`.
    pub(crate) fn functions_mentioning(&self, text: &str) -> Vec<(String, Range<u64>)> {
        let (finder, mut found) = (memchr::memmem::Finder::new(text), Vec::new());
        for kind in [elf::SHT_DYNSYM, elf::SHT_SYMTAB] {
            if kind == elf::SHT_SYMTAB && !self.mentions(text.as_bytes()) {
                continue;
            }
            let table = self.table(kind);
            let functions = table.iter().filter(|it| it.st_type() == elf::STT_FUNC && !it.is_undefined(LE));
            found.extend(functions.filter_map(|symbol| {
                let name =
                    symbol.name(LE, table.strings()).ok().filter(|name| finder.find(name).is_some())?;
                Some((String::from_utf8_lossy(name).into_owned(), extent(symbol)))
            }));
        }
        found
    }
}

fn extent(symbol: &Sym64<LE>) -> Range<u64> {
    symbol.st_value(LE)..symbol.st_value(LE).saturating_add(symbol.st_size(LE))
}
