//! Opens the memory file that a client has made for the sampler's events.

use std::fs::File;
use std::os::unix::fs::MetadataExt;

use rustix::fs::{Mode, SealFlags};
use tracer_common::ring;
use tracer_model::Pid;

use crate::error::RequestError;
use crate::ipc::requests::User;
use crate::process::permissions::PATH_ONLY;
use crate::system::fd_path;

/// Opens the file that the client's process `pid` holds as `descriptor`.
pub(crate) fn open_sampler_ring(
    client: &User,
    pid: Option<Pid>,
    descriptor: u32,
) -> Result<File, RequestError> {
    let open = || {
        // Opening a device has effects of its own, so the file is looked at first.
        let found = rustix::fs::open(format!("/proc/{}/fd/{descriptor}", pid?), PATH_ONLY, Mode::empty());
        let found = File::from(found.ok()?);
        let link = fd_path(&found);
        let is_named =
            std::fs::read_link(&link).ok()?.to_str()?.starts_with(&format!("/memfd:{}", ring::NAME));
        found.metadata().ok().filter(|file| is_named && file.is_file() && file.uid() == client.uid)?;
        let file = File::options().read(true).write(true).open(link).ok()?;
        // A file that shrank under its mapping would crash the worker.
        rustix::fs::fcntl_get_seals(&file).ok().filter(|seals| seals.contains(SealFlags::SHRINK))?;
        (file.metadata().ok()?.len() == ring::BYTES as u64).then_some(file)
    };
    let message =
        "the sampler's ring is not a sealed memory file of yours. Use leakline and leaklined of one version";
    open().ok_or_else(|| RequestError::Invalid(message.into()))
}
