//! Reads another process's memory, whose contents are untrusted.
//!
//! It uses `/proc/PID/mem`, because `process_vm_readv` pins pages, which makes a fork copy them.

use std::fs::File;
use std::os::unix::fs::FileExt;

use tracer_common::capture::ReadMemory;
use tracer_model::Pid;

use super::files;
use crate::ipc::requests::ProcFile;

const MAX_TEXT_BYTES: usize = 256;

/// Memory from which runs of bytes can be read, as well as single words.
pub(crate) trait ReadBytes: ReadMemory {
    /// Returns as many of the `length` bytes at `address` as can be read.
    fn bytes_up_to(&self, address: u64, length: usize) -> Vec<u8>;

    fn bytes(&self, address: u64, length: usize) -> Option<Vec<u8>> {
        Some(self.bytes_up_to(address, length)).filter(|bytes| bytes.len() == length)
    }

    /// Returns as many of the `count` words at `address` as can be read.
    fn words(&self, address: u64, count: usize) -> Vec<u64> {
        let bytes = self.bytes_up_to(address, count * 8);
        bytes.as_chunks().0.iter().map(|&word| u64::from_le_bytes(word)).collect()
    }

    /// Reads a C string, if it is short enough to be a name.
    fn text(&self, address: u64) -> Option<String> {
        let bytes = self.bytes_up_to(address, MAX_TEXT_BYTES);
        Some(std::ffi::CStr::from_bytes_until_nul(&bytes).ok()?.to_str().ok()?.to_owned())
    }
}

/// The memory of one process. Reads fail once the process has ended or called `exec`.
#[derive(Default)]
pub(crate) struct ProcessMemory(Option<File>);

impl ProcessMemory {
    pub(crate) fn open(pid: Pid) -> Self {
        Self(files::open(pid, ProcFile::Memory).ok())
    }

    /// Returns how many bytes could be read.
    pub(crate) fn read(&self, address: u64, bytes: &mut [u8]) -> usize {
        self.0.as_ref().and_then(|file| file.read_at(bytes, address).ok()).unwrap_or(0)
    }
}

impl ReadBytes for ProcessMemory {
    fn bytes_up_to(&self, address: u64, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        let count = self.read(address, &mut bytes);
        bytes.truncate(count);
        bytes
    }
}

impl ReadMemory for ProcessMemory {
    fn word(&self, address: u64) -> u64 {
        self.words(address, 1).first().copied().unwrap_or(0)
    }
}
