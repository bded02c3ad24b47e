//! Does for one worker what needs privileges: it opens descriptors, drives the probes and writes the spool.
//!
//! The broker runs in the daemon. It checks each request, since a job may have taken control of its worker, and it
//! never looks into what it opens.

pub(crate) mod btf;
mod multi;
mod probes;
pub(crate) mod programs;
mod rights;
mod sampler_ring;
mod unit_costs;
pub(crate) mod uprobes;
mod watchdog;
mod watchpoints;

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::sync::Arc;
use std::thread::Builder;

use leakline_proto::v1;
use prost::Message;
use rustix::io::Errno;
use serde::Serialize;
use tracer_host::process::proc_path;
use tracer_model::Pid;

use crate::ipc::channel::Channel;
use crate::ipc::requests::{Failure, Log, Request, User};
use crate::limits::self_limits;
use crate::process::files;
use crate::process::privileges::Privileges;
use crate::process::root::RootProcess;
use crate::spool;
pub(crate) use probes::Probes;
use rights::Rights;
pub(crate) use sampler_ring::open_sampler_ring;

/// A worker has a channel for each of its threads, and far fewer threads than this.
const MAX_CHANNELS: usize = 16;

/// What the worker of a trace may use. A worker that only takes a snapshot has none of it.
#[derive(Default)]
pub(crate) struct TraceResources {
    /// The path that the client gave to `--epoch-log`.
    pub(crate) log: Option<PathBuf>,
    pub(crate) sampler_ring: Option<File>,
    pub(crate) spool: Option<Arc<spool::Writer>>,
    pub(crate) probes: Option<Arc<Probes>>,
}

pub(crate) struct Broker {
    root: Pid,
    client: User,
    rights: Rights,
    resources: TraceResources,
}

fn reply<T: Serialize>(channel: &Channel, answer: io::Result<T>) -> io::Result<()> {
    channel.send(&answer.map_err(Failure::from), &[])
}

fn reply_with_file(channel: &Channel, file: io::Result<impl AsFd>) -> io::Result<()> {
    match file {
        Ok(file) => channel.send(&Ok::<(), Failure>(()), &[file.as_fd()]),
        Err(error) => reply::<()>(channel, Err(error)),
    }
}

/// Turns the lack of something that the worker was never given into a refusal.
fn granted<T>(resource: Option<T>) -> io::Result<T> {
    Ok(resource.ok_or(Errno::PERM)?)
}

impl Broker {
    pub(crate) fn new(
        root: &RootProcess,
        limit: Privileges,
        client: User,
        resources: TraceResources,
    ) -> Self {
        Self { root: root.pid, client, rights: Rights::new(root, limit), resources }
    }

    /// Serves until the worker has ended. Returns the socket through which the worker connects.
    pub(crate) fn start(self) -> io::Result<OwnedFd> {
        let ((listener, socket), broker) = (Channel::pair()?, Arc::new(self));
        let accept = move || {
            let channels = std::iter::from_fn(|| listener.receive::<()>().ok()?.1.pop());
            for channel in channels.take(MAX_CHANNELS).map(Channel::from) {
                let broker = broker.clone();
                // If the thread cannot start, the channel closes and the worker ends.
                let _ = Builder::new().name("broker".into()).spawn(move || broker.serve(&channel));
            }
        };
        Builder::new().name("broker".into()).spawn(accept).map(|_| socket)
    }

    fn serve(&self, channel: &Channel) -> io::Result<()> {
        self_limits::raise_priority();
        loop {
            let (request, mut descriptors) = channel.receive()?;
            self.answer(channel, request, descriptors.pop())?;
        }
    }

    fn answer(&self, channel: &Channel, request: Request, descriptor: Option<OwnedFd>) -> io::Result<()> {
        let (rights, resources) = (&self.rights, &self.resources);
        match request {
            Request::Admit(pid) => {
                let is_denied =
                    rights.check(pid).is_err_and(|it| it.kind() == io::ErrorKind::PermissionDenied);
                reply(channel, Ok(!is_denied))
            }
            Request::Forget(pid) => {
                rights.forget(pid);
                reply(channel, Ok(()))
            }
            Request::Open(pid, file) => {
                reply_with_file(channel, rights.checked(pid, || files::open(pid, file)))
            }
            Request::HeapStart(pid) => reply(channel, rights.checked(pid, || Ok(files::heap_start(pid)))),
            Request::StoredBytes(pid, ranges) => {
                reply(channel, rights.checked(pid, || Ok(files::stored_bytes(pid, ranges))))
            }
            Request::OpenAs(user, path) => {
                let root = granted(descriptor.filter(|_| rights.is_root()));
                reply_with_file(channel, root.and_then(|root| user.open_inside(root.as_fd(), path.as_ref())))
            }
            Request::OpenLog(log) => reply_with_file(channel, self.open_log(log)),
            Request::OpenSampler => reply_with_file(channel, granted(resources.sampler_ring.as_ref())),
            Request::OpenSpool => {
                reply_with_file(channel, granted(resources.spool.as_ref()).and_then(|it| it.open_to_read()))
            }
            Request::Append(update) => {
                let append = || granted(resources.spool.as_ref())?.append(&v1::Update::decode(&update[..])?);
                reply(channel, append())
            }
            Request::Watch(pid, tid, trigger) => {
                reply_with_file(channel, rights.checked(pid, || watchpoints::open(pid, tid, trigger)))
            }
            Request::Probes(request) => reply(
                channel,
                granted(resources.probes.as_ref()).and_then(|it| it.answer(request, descriptor, rights)),
            ),
        }
    }

    fn open_log(&self, log: Log) -> io::Result<File> {
        let path = match log {
            Log::Named => granted(self.resources.log.clone())?,
            Log::Output(number @ (1 | 2)) => self
                .rights
                .checked(self.root, || std::fs::read_link(proc_path(self.root, &format!("fd/{number}"))))?,
            Log::Output(_) => return Err(Errno::PERM.into()),
        };
        // A pipe or a socket has a name that is no path.
        self.client.open(granted(path.is_absolute().then_some(&path))?)
    }
}
