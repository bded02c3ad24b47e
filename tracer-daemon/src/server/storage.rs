//! Chooses where the spools go, and makes their files.

use std::fs::{DirBuilder, File};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, fchown};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

const DEFAULT_STATE_DIR: &str = "/var/lib/leakline";
const EXTENSION: &str = "leakline";
const RAMFS_MAGIC: u32 = 0x8584_58f6;

#[derive(clap::Args)]
pub(super) struct Storage {
    /// Keep a recording of each trace in this directory [default: /var/lib/leakline when the default socket is served]
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// Without a state directory, keep each trace in a nameless file here [default: the first of TMPDIR, /var/tmp,
    /// ~/.cache and the working directory that is not in RAM]
    #[arg(long, value_name = "DIR", env = "LEAKLINE_SPOOL_DIR")]
    spool_dir: Option<PathBuf>,
}

/// Whether a folder's files take RAM, which a job may need.
fn is_in_ram(folder: &Path) -> bool {
    rustix::fs::statfs(folder)
        .is_ok_and(|it| [libc::TMPFS_MAGIC as u32, RAMFS_MAGIC].contains(&(it.f_type as u32)))
}

impl Storage {
    /// Makes the state directory. The machine's own daemon has one by default, unless that would be in RAM.
    pub(super) fn prepare(&mut self, is_system: bool) -> Result<()> {
        let default = (is_system && self.state_dir.is_none()).then(|| PathBuf::from(DEFAULT_STATE_DIR));
        if let Some(folder) = self.state_dir.as_ref().or(default.as_ref()) {
            let made = DirBuilder::new().recursive(true).mode(0o700).create(folder);
            made.with_context(|| format!("cannot make {}. Choose another --state-dir", folder.display()))?;
        }
        match default {
            Some(folder) if is_in_ram(&folder) => {
                tracing::warn!(
                    "{DEFAULT_STATE_DIR} is in RAM, so no recordings are kept. Choose a --state-dir"
                )
            }
            Some(folder) => self.state_dir = Some(folder),
            None => {}
        }
        Ok(())
    }

    /// Makes the file for a trace, and returns it with its path if it is to be kept.
    pub(super) fn create(&self, id: &str, owner: u32) -> Result<(File, Option<PathBuf>)> {
        let path = self.state_dir.as_ref().map(|folder| folder.join(id).with_extension(EXTENSION));
        let unwritable = |folder: &Path| {
            format!("the daemon cannot make a file in {}. Free some space there", folder.display())
        };
        let file = match (&path, &self.spool_dir) {
            (Some(path), _) => File::options()
                .read(true)
                .write(true)
                .create_new(true)
                .mode(0o600)
                .open(path)
                .with_context(|| unwritable(path.parent().unwrap_or(path)))?,
            (None, Some(folder)) => tempfile::tempfile_in(folder).with_context(|| unwritable(folder))?,
            (None, None) => {
                let cache = std::env::home_dir().map(|home| home.join(".cache"));
                let folders = [Some(std::env::temp_dir()), Some("/var/tmp".into()), cache, Some(".".into())];
                let mut on_disk = folders.into_iter().flatten().filter(|folder| !is_in_ram(folder));
                on_disk.find_map(|folder| tempfile::tempfile_in(folder).ok()).context(
                    "the daemon has no folder on a disk for the trace, and one in RAM would take memory from the job. \
                     Set LEAKLINE_SPOOL_DIR to the folder that it should use",
                )?
            }
        };
        // A daemon that may not change a file's owner serves only one user anyway.
        let _ = fchown(&file, Some(owner), None);
        Ok((file, path))
    }

    /// The daemon's own recordings, oldest first.
    pub(super) fn recordings(&self) -> Vec<PathBuf> {
        let is_ours = |path: &Path| {
            let id = path.file_stem().and_then(|stem| stem.to_str()?.strip_prefix('t')).unwrap_or_default();
            path.extension() == Some(EXTENSION.as_ref())
                && id.len() == 7
                && id.bytes().all(|byte| byte.is_ascii_hexdigit())
        };
        let entries = self.state_dir.iter().flat_map(std::fs::read_dir).flatten().flatten();
        let mut own: Vec<_> = entries.map(|entry| entry.path()).filter(|path| is_ours(path)).collect();
        own.sort_by_cached_key(|path| path.metadata().and_then(|file| file.modified()).ok());
        own
    }
}
