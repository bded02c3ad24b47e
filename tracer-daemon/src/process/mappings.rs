//! Reads and classifies a process's mappings.

use std::io::Read;
use std::ops::Range;

use procfs::FromBufRead;
use procfs::process::{MMPermissions, MMapPath, MemoryMap, MemoryMaps};
use tracer_model::{Pid, Pool};

use super::files;
use crate::ipc::requests::ProcFile;

/// glibc aligns the heaps of all arenas but the main one to this.
pub(crate) const ARENA_ALIGNMENT: u64 = 64 << 20;

/// Returns a process's mappings, or none once it has ended.
pub(crate) fn mappings(pid: Pid) -> Vec<MemoryMap> {
    let mut text = Vec::new();
    if files::open(pid, ProcFile::Maps).and_then(|mut maps| maps.read_to_end(&mut text)).is_err() {
        return Vec::new();
    }
    // A path need not be UTF-8, but the parser accepts only UTF-8.
    MemoryMaps::from_buf_read(String::from_utf8_lossy(&text).as_bytes()).map_or(Vec::new(), |maps| maps.0)
}

/// Returns each mapping, with the pool that the ledger would have chosen if it had seen the `mmap`.
pub(crate) fn pooled_mappings(pid: Pid) -> impl Iterator<Item = (Range<u64>, Option<Pool>)> {
    mappings(pid).into_iter().map(|map| {
        let pool = match &map.pathname {
            _ if !map.perms.contains(MMPermissions::READ) => None,
            MMapPath::Anonymous if map.address.0 % ARENA_ALIGNMENT != 0 => Some(Pool::Mapping),
            MMapPath::Other(name) if name.starts_with("anon:") => Some(Pool::Mapping),
            _ if looks_shared(&map) => Some(Pool::Shared),
            _ => None,
        };
        (map.address.0..map.address.1, pool)
    })
}

/// Whether a mapping is of a `memfd` whose name starts with `name`.
pub(crate) fn is_memfd(map: &MemoryMap, name: &str) -> bool {
    let MMapPath::Path(path) = &map.pathname else { return false };
    path.to_string_lossy().strip_prefix("/memfd:").is_some_and(|rest| rest.starts_with(name))
}

/// Whether a mapping's path is one that shared memory usually has.
pub(crate) fn looks_shared(map: &MemoryMap) -> bool {
    let in_memory =
        |path: &str| ["/dev/shm/", "/dev/zero", "/memfd:"].iter().any(|prefix| path.starts_with(prefix));
    matches!(&map.pathname, MMapPath::Path(path) if in_memory(&path.to_string_lossy()))
        && map.perms.contains(MMPermissions::SHARED)
}

/// Whether a process has a CUDA context. Each context maps NVIDIA's device for unified memory.
pub(crate) fn has_gpu_context(pid: Pid) -> bool {
    mappings(pid)
        .iter()
        .any(|map| matches!(&map.pathname, MMapPath::Path(path) if path.ends_with("nvidia-uvm")))
}
