//! Lists all that a worker can ask of the broker. Each request's comment says what the answer holds.

use std::ffi::OsString;
use std::io;

use serde::{Deserialize, Serialize};
use tracer_model::Pid;

#[derive(Serialize, Deserialize)]
pub(crate) enum Request {
    /// Whether the process is within the trace's rights, or has ended.
    Admit(Pid),
    /// Nothing. The PID may stand for another process from now on.
    Forget(Pid),
    /// The file's descriptor.
    Open(Pid, ProcFile),
    /// The address at which the process's main heap starts.
    HeapStart(Pid),
    /// For each of these mappings, the bytes that its file occupies.
    StoredBytes(Pid, Vec<(u64, u64)>),
    /// The descriptor of a file, opened as this user inside the root directory that comes with the request.
    OpenAs(User, OsString),
    /// The log's descriptor, opened with the client's rights.
    OpenLog(Log),
    /// The descriptor of the sampler's ring.
    OpenSampler,
    /// A descriptor through which the trace's spool can be read.
    OpenSpool,
    /// The status of the spool, once this encoded update has been added to it.
    Append(Vec<u8>),
    /// The descriptor of a hardware watchpoint on this thread of the process.
    Watch(Pid, Pid, Trigger),
    Probes(ProbeRequest),
}

/// What a thread does to hit a watchpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Trigger {
    /// It writes to the word at this address.
    Write(u64),
    /// It reads or writes that word. Such a watchpoint also reports the threads that its thread starts.
    Access(u64),
    /// It runs the instruction at this address.
    Execute(u64),
}

/// The requests that need the kernel programs.
#[derive(Serialize, Deserialize)]
pub(crate) enum ProbeRequest {
    /// Whether the programs report on the process.
    IsTraced(Pid),
    /// Whether the programs now report on the process.
    Add(Pid),
    Change(Pid, ProcessChange),
    Remove(Pid),
    SetRates(Rates),
    /// The [`Counts`] of the programs.
    Counts,
    /// Asks what the probes have cost, and sets the costs at which the broker removes each of
    /// [`ProbeGroup::BUDGETED`] unasked.
    Spend([Option<f64>; 2]),
    /// Probes the file that comes with the request, at these offsets and with these cookies.
    Attach(Pid, ProbeGroup, Vec<(u64, u64)>),
    Detach(Pid, Vec<ProbeGroup>),
    /// Removes every probe, and answers once they are gone.
    Unload,
}

/// A file in a process's folder of `/proc`, or the target of a link there.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) enum ProcFile {
    Memory,
    Pagemap,
    Maps,
    Environment,
    Program,
    /// The regular file that is mapped at this range.
    Mapped(u64, u64),
    /// This and the rest give a descriptor that locates the file, but cannot read it.
    MappedPath(u64, u64),
    ProgramPath,
    Root,
    WorkingDirectory,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) enum Log {
    /// The file that the client gave to `--epoch-log`.
    Named,
    /// The file that the root process has open as this descriptor, which must be 1 or 2.
    Output(u32),
}

/// The ids that decide a user's file permissions.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct User {
    pub(crate) uid: u32,
    pub(crate) gid: u32,
    pub(crate) groups: Vec<u32>,
}

/// A set of probes that come and go together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum ProbeGroup {
    /// The malloc family, or the part of it that a window needs.
    Heap,
    /// The function that starts an epoch, or a pass of a DataLoader.
    Epoch,
    /// A GPU's functions that are called seldom.
    Driver,
    /// The GPU and tensor functions that can be called at every operation.
    Tensors,
    /// PyTorch's cache of pinned RAM.
    Pinned,
}

impl ProbeGroup {
    pub(crate) const ALL: [Self; 5] = [Self::Heap, Self::Epoch, Self::Driver, Self::Tensors, Self::Pinned];
    /// The groups that can fire at every operation, and so come off when the budget is spent.
    pub(crate) const BUDGETED: [Self; 2] = [Self::Heap, Self::Tensors];
}

/// The state of each of [`ProbeGroup::BUDGETED`].
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct Spending {
    /// The seconds that its probes have added to the job. Those of all other groups count towards the first.
    pub(crate) seconds: [f64; 2],
    /// Whether the broker has removed its probes since the last request.
    pub(crate) were_removed: [bool; 2],
}

/// New values for some fields of a [`tracer_common::config::ProcessConfig`].
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct ProcessChange {
    pub(crate) python: Option<[u16; 12]>,
    pub(crate) allocator: Option<[u64; 2]>,
    pub(crate) wanted_sizes: Option<u64>,
    pub(crate) heap_probed: Option<bool>,
    pub(crate) device_probed: Option<bool>,
    pub(crate) only_totals: Option<bool>,
}

/// The only fields of [`tracer_common::config::ProbeSettings`] that a worker may set. Others decide which kernel
/// memory the programs read.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Rates {
    pub(crate) block_sample_log2: u32,
    pub(crate) fault_sample_log2: u32,
    pub(crate) mapping_sample_log2: u32,
    pub(crate) observe_loaders: bool,
    pub(crate) batch_events: bool,
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Counts {
    /// The count of each [`tracer_common::event::Loss`].
    pub(crate) losses: [u64; tracer_common::event::Loss::COUNT as usize],
    /// The bytes of page cache that the job has caused to be filled.
    pub(crate) cached_bytes: u64,
}

/// An [`io::Error`] in a form that can be sent.
#[derive(Serialize, Deserialize)]
pub(crate) enum Failure {
    System(i32),
    Other(String),
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        error.raw_os_error().map_or_else(|| Self::Other(error.to_string()), Self::System)
    }
}

impl From<Failure> for io::Error {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::System(number) => Self::from_raw_os_error(number),
            Failure::Other(text) => Self::other(text),
        }
    }
}
