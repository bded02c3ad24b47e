//! Finds a module's separate debug file, where gdb would look, with the job's own rights.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use object::{CompressionFormat, Object, ObjectSection};

use super::Module;

const SYSTEM: &str = "/usr/lib/debug";
/// The sections that name further files.
const LINKS: [&str; 3] = [".gnu_debuglink", ".gnu_debugaltlink", ".debug_sup"];

/// Returns the memory that the symbolizer may take for a file. It reserves whatever size a compressed section claims.
pub(crate) fn expanded_bytes(module: &Module) -> u64 {
    let Ok(file) = object::File::parse(module.data()) else { return u64::MAX };
    let ranges = file.sections().filter_map(|section| section.compressed_file_range().ok());
    let compressed = ranges.filter(|range| range.format != CompressionFormat::None);
    compressed.fold(module.data().len() as u64, |sum, range| sum.saturating_add(range.uncompressed_size))
}

/// Whether the symbolizer may read a file's DWARF. It would look for a linked file outside the job's root directory,
/// so links are allowed only in the debug files that are installed on the daemon's own system.
pub(crate) fn is_safe_to_read(module: &Module) -> bool {
    let identity = |path: &Path| path.metadata().ok().map(|file| (file.dev(), file.ino()));
    let open = PathBuf::from(module.open_path());
    let is_installed = || {
        open.canonicalize().is_ok_and(|path| path.starts_with(SYSTEM) && identity(&path) == identity(&open))
    };
    let has_no_links = |file: object::File<'_>| LINKS.iter().all(|name| file.section_by_name(name).is_none());
    object::File::parse(module.data()).is_ok_and(has_no_links) || is_installed()
}

/// Returns the debug file that matches `module`, by build ID or by the checksum in its debug link.
pub(crate) fn find(module: &Module) -> Option<Module> {
    let file = object::File::parse(module.data()).ok()?;
    if file.has_debug_symbols() {
        return None;
    }
    let (build_id, link) = (file.build_id().ok().flatten(), file.gnu_debuglink().ok().flatten());
    let mut candidates: Vec<PathBuf> = Vec::new();
    if let Some([first, rest @ ..]) = build_id {
        let rest: String = rest.iter().map(|byte| format!("{byte:02x}")).collect();
        candidates.push(format!("{SYSTEM}/.build-id/{first:02x}/{rest}.debug").into());
    }
    if let (Some((name, _)), Some(folder)) = (link, Path::new(&module.path).parent()) {
        let folders =
            [folder.to_owned(), folder.join(".debug"), format!("{SYSTEM}{}", folder.display()).into()];
        candidates.extend(folders.map(|folder| folder.join(&*String::from_utf8_lossy(name))));
    }
    let open = |path: &PathBuf| {
        Module::new(module.view.open(path).ok()?, module.path.clone(), module.is_program, module.view.clone())
    };
    candidates.iter().filter_map(open).find(|candidate| {
        let Ok(other) = object::File::parse(candidate.data()) else { return false };
        other.has_debug_symbols()
            && match build_id {
                Some(_) => other.build_id().ok().flatten() == build_id,
                None => link.is_some_and(|(_, checksum)| crc32fast::hash(candidate.data()) == checksum),
            }
    })
}
