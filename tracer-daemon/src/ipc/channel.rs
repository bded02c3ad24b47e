//! Sends typed messages, each with a few descriptors, over a Unix socket.

use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::io::retry_on_intr;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// The largest message holds one record of a recording.
const MAX_BYTES: usize = leakline_proto::recording::MAX_RECORD + 64;
const MAX_DESCRIPTORS: usize = 3;
const CONTROL_BYTES: usize = rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS));

pub(crate) struct Channel(UnixStream);

impl From<OwnedFd> for Channel {
    fn from(socket: OwnedFd) -> Self {
        Self(socket.into())
    }
}

impl Channel {
    /// Returns a channel, and its other end for another process.
    pub(crate) fn pair() -> io::Result<(Self, OwnedFd)> {
        UnixStream::pair().map(|(near, far)| (Self(near), far.into()))
    }

    /// Sends a message as its length, followed by its bytes.
    pub(crate) fn send(&self, message: &impl Serialize, descriptors: &[BorrowedFd<'_>]) -> io::Result<()> {
        let mut bytes = postcard::to_extend(message, vec![0; 4]).map_err(io::Error::other)?;
        let length = bytes.len() as u32 - 4;
        bytes[..4].copy_from_slice(&length.to_le_bytes());
        let mut space = [MaybeUninit::uninit(); CONTROL_BYTES];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !descriptors.is_empty() && !control.push(SendAncillaryMessage::ScmRights(descriptors)) {
            return Err(io::Error::other("a message has too many descriptors"));
        }
        let send =
            || rustix::net::sendmsg(&self.0, &[IoSlice::new(&bytes)], &mut control, SendFlags::NOSIGNAL);
        let sent = retry_on_intr(send)?;
        (&self.0).write_all(&bytes[sent..])
    }

    /// Fails once the other end has closed, and for a message that is too long or of another type.
    pub(crate) fn receive<T: DeserializeOwned>(&self) -> io::Result<(T, Vec<OwnedFd>)> {
        let (mut length, mut space) = ([0; 4], [MaybeUninit::uninit(); CONTROL_BYTES]);
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let flags = RecvFlags::CMSG_CLOEXEC;
        let receive =
            || rustix::net::recvmsg(&self.0, &mut [IoSliceMut::new(&mut length)], &mut control, flags);
        let received = retry_on_intr(receive)?.bytes;
        let descriptors = control.drain().flat_map(|message| match message {
            RecvAncillaryMessage::ScmRights(descriptors) => descriptors.collect(),
            _ => Vec::new(),
        });
        let descriptors = descriptors.collect();
        (&self.0).read_exact(&mut length[received..])?;
        let length = Some(u32::from_le_bytes(length) as usize).filter(|&length| length <= MAX_BYTES);
        let mut bytes = vec![0; length.ok_or(io::ErrorKind::InvalidData)?];
        (&self.0).read_exact(&mut bytes)?;
        Ok((postcard::from_bytes(&bytes).map_err(io::Error::other)?, descriptors))
    }

    pub(crate) fn try_clone(&self) -> io::Result<Self> {
        self.0.try_clone().map(Self)
    }

    /// Makes every use of the channel fail, even one that is waiting.
    pub(crate) fn close(&self) {
        let _ = self.0.shutdown(std::net::Shutdown::Both);
    }

    /// Sends a message, and waits for the answer.
    pub(crate) fn call<T: DeserializeOwned>(
        &self,
        message: &impl Serialize,
        descriptors: &[BorrowedFd<'_>],
    ) -> io::Result<(T, Vec<OwnedFd>)> {
        self.send(message, descriptors).and_then(|()| self.receive())
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_message_arrives_whole_with_its_own_descriptors() {
        let (near, far) = Channel::pair().unwrap();
        let sender = std::thread::spawn(move || {
            near.send(&vec![7u8; 1 << 20], &[]).unwrap();
            near.send(&vec![8u8], &[near.as_fd(), near.as_fd()]).unwrap();
        });
        let far = Channel::from(far);
        let next = || far.receive::<Vec<u8>>().map(|(bytes, descriptors)| (bytes, descriptors.len()));
        assert!(next().unwrap() == (vec![7; 1 << 20], 0));
        assert_eq!(next().unwrap(), (vec![8], 2));
        sender.join().unwrap();
        assert_eq!(next().unwrap_err().kind(), io::ErrorKind::UnexpectedEof);
    }

    #[test]
    fn a_claim_of_a_huge_message_is_refused_at_once() {
        let (near, far) = Channel::pair().unwrap();
        (&near.0).write_all(&u32::MAX.to_le_bytes()).unwrap();
        assert_eq!(Channel::from(far).receive::<()>().unwrap_err().kind(), io::ErrorKind::InvalidData);
    }
}
