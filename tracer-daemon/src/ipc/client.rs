//! Sends a worker's requests to the broker. Each thread has a channel of its own, so that none waits for another.

use std::cell::OnceCell;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::OnceLock;

use serde::de::DeserializeOwned;

use super::channel::Channel;
use super::requests::{Failure, Request};

/// The channel over which the broker is given the far ends of the threads' channels.
static BROKER: OnceLock<Channel> = OnceLock::new();

thread_local! {
    static OWN: OnceCell<Channel> = const { OnceCell::new() };
}

pub(crate) fn connect(broker: Channel) {
    BROKER.get_or_init(|| broker);
}

/// Whether this process is a worker. The daemon reads only its own process, and needs no broker for that.
pub(crate) fn is_connected() -> bool {
    BROKER.get().is_some()
}

fn new_channel() -> io::Result<Channel> {
    let (near, far) = Channel::pair()?;
    BROKER.get().ok_or(io::ErrorKind::NotConnected)?.send(&(), &[far.as_fd()])?;
    Ok(near)
}

/// Sends a request with descriptors, and returns the answer with its descriptors.
pub(crate) fn call<T: DeserializeOwned>(
    request: &Request,
    descriptors: &[BorrowedFd<'_>],
) -> io::Result<(T, Vec<OwnedFd>)> {
    let answer = OWN.with(|own| match own.get() {
        Some(channel) => channel.call(request, descriptors),
        None => new_channel().and_then(|new| own.get_or_init(|| new).call(request, descriptors)),
    });
    // A worker that went on without its broker would take every process for ended.
    let (answer, descriptors): (Result<T, Failure>, _) = answer.unwrap_or_else(|error| {
        tracing::info!("a worker has lost its daemon: {error}");
        std::process::exit(1)
    });
    Ok((answer?, descriptors))
}

pub(crate) fn ask<T: DeserializeOwned>(request: Request) -> io::Result<T> {
    call(&request, &[]).map(|(answer, _)| answer)
}

/// Sends a request that is answered with a descriptor.
pub(crate) fn open(request: Request, descriptors: &[BorrowedFd<'_>]) -> io::Result<File> {
    // The kernel drops a descriptor for which the receiver has no room.
    let ((), mut answer) = call(&request, descriptors)?;
    Ok(answer.pop().ok_or(rustix::io::Errno::MFILE)?.into())
}
