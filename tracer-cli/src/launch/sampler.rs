//! Puts the sampler where a job can load it, and creates the ring buffer that the sampler writes to.

use std::ffi::{OsStr, OsString};
use std::fs::{self, DirBuilder, File};
use std::hash::{DefaultHasher, Hasher};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::{env, io};

use anyhow::{Context, Result};
use rustix::fs::{MemfdFlags, SealFlags, StatVfsMountFlags};
use rustix::process::{Resource, geteuid, getrlimit};
use tracer_common::ring;
use tracer_model::frame_rank::SAMPLER_PREFIX;

use super::sudo::Environment;

#[cfg(target_arch = "aarch64")]
static LIBRARIES: [&[u8]; 2] =
    [include_bytes!("../../sampler/aarch64.so"), include_bytes!("../../sampler/aarch64-operators.so")];
#[cfg(target_arch = "x86_64")]
static LIBRARIES: [&[u8]; 2] =
    [include_bytes!("../../sampler/x86_64.so"), include_bytes!("../../sampler/x86_64-operators.so")];
/// These allocators have their own C++ `new`, so they need the second of `LIBRARIES`, which wraps it too.
const OTHER_ALLOCATORS: [&str; 3] = ["jemalloc", "tcmalloc", "mimalloc"];

pub(crate) struct Sampler {
    library: PathBuf,
    ring: File,
}

impl Sampler {
    /// Installs the sampler and creates the ring for a job that will start with `job_env`.
    pub(crate) fn prepare(job_env: &Environment) -> Result<Self> {
        let preloaded = job_env.get(OsStr::new("LD_PRELOAD")).cloned().unwrap_or_default();
        let has_other_allocator =
            OTHER_ALLOCATORS.iter().any(|name| preloaded.to_string_lossy().contains(name));
        let subfolder = format!("leakline-{}", geteuid().as_raw());
        let cache = env::var_os("XDG_CACHE_HOME").map(PathBuf::from);
        let cache = cache.or(env::home_dir().map(|home| home.join(".cache")));
        // Temporary folders come first, because the job may drop to a user who cannot read a home.
        let folders = [Some("/var/tmp".into()), Some(env::temp_dir()), cache, Some("/dev/shm".into())];
        let install_in = |folder: PathBuf| {
            install(&folder.join(&subfolder), LIBRARIES[usize::from(has_other_allocator)]).ok()
        };
        let library = folders.into_iter().flatten().find_map(install_in);
        let library = library.context(
            "there is no folder from which the sampler can be loaded. Set TMPDIR to one that allows programs",
        )?;
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let ring = File::from(rustix::fs::memfd_create(ring::NAME, flags)?);
        // Growing a file past `ulimit -f` would end this process with a signal.
        let limit = getrlimit(Resource::Fsize).current;
        let has_room = limit.is_none_or(|limit| limit >= ring::BYTES as u64);
        anyhow::ensure!(has_room, "`ulimit -f` leaves the sampler no room. Raise it");
        ring.set_len(ring::BYTES as u64)?;
        rustix::fs::fcntl_add_seals(&ring, SealFlags::SHRINK | SealFlags::GROW)?;
        Ok(Self { library, ring })
    }

    pub(crate) fn descriptor(&self) -> u32 {
        self.ring.as_raw_fd() as u32
    }

    /// Returns the variables to set for the job. The user's own preloaded libraries stay, after the sampler.
    pub(crate) fn environment(&self, job_env: &Environment) -> Vec<(String, OsString)> {
        let prepend = |name: &str, mut value: OsString| {
            if let Some(old) = job_env.get(OsStr::new(name)).cloned().filter(|old| !old.is_empty()) {
                value.extend([":".into(), old]);
            }
            (name.to_owned(), value)
        };
        let link = format!("/proc/{}/fd/{}", std::process::id(), self.descriptor());
        let mut variables = vec![
            prepend("LD_PRELOAD", self.library.clone().into()),
            // AddressSanitizer would otherwise refuse to start when another library is loaded before it.
            prepend("ASAN_OPTIONS", "verify_asan_link_order=0".into()),
            (ring::ENV_VAR.to_string_lossy().into_owned(), link.into()),
        ];
        let name = ring::FILTERS_ENV_VAR.to_string_lossy();
        variables.extend(
            tracer_host::process::seccomp_filters().map(|count| (name.into(), count.to_string().into())),
        );
        variables
    }
}

/// Writes the library unless it exists. It is never removed, since a job may `exec` after leakline has ended.
fn install(folder: &Path, library: &[u8]) -> io::Result<PathBuf> {
    let _ = DirBuilder::new().recursive(true).mode(0o755).create(folder);
    let found = fs::symlink_metadata(folder)?;
    let is_own = found.is_dir() && found.uid() == geteuid().as_raw() && found.mode() & 0o022 == 0;
    // The loader splits `LD_PRELOAD` at colons and spaces, and expands `$`.
    let is_plain = folder.is_absolute() && !folder.to_string_lossy().contains([':', ' ', '$']);
    if !is_own || !is_plain || rustix::fs::statvfs(folder)?.f_flag.contains(StatVfsMountFlags::NOEXEC) {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    let mut hasher = DefaultHasher::new();
    hasher.write(library);
    let path = folder.join(format!("{SAMPLER_PREFIX}{:016x}.so", hasher.finish()));
    if !fs::read(&path).is_ok_and(|content| content == library) {
        let file = tempfile::NamedTempFile::new_in(folder)?;
        fs::write(&file, library)?;
        file.as_file().set_permissions(fs::Permissions::from_mode(0o755))?;
        file.persist(&path)?;
    }
    Ok(path)
}
