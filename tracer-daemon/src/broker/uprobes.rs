//! Places uprobes on a file, for one process only.

use std::ffi::CString;
use std::num::NonZeroU32;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::thread::JoinHandle;

use anyhow::{Context, Result};
use aya::Ebpf;
use aya::programs::UProbe;
use aya::programs::uprobe::{UProbeAttachPoint, UProbeLink, UProbeScope};
use tracer_common::event::Call;
use tracer_host::process::live_tid;
use tracer_model::Pid;

use super::multi::{self, ENTRY, RETURN};
use crate::system::fd_path;

/// At most this many threads wait for the kernel to finish removing probes.
pub(super) const MAX_REMOVALS: usize = 256;

/// Keeps probes in place until it is dropped.
pub(crate) enum ProbeLink {
    Multi { _link: OwnedFd },
    Single { _link: UProbeLink, call: Call },
}

/// Removes probes on background threads, since the kernel waits after each link. Multi-uprobe links are
/// removed in parallel. The kernel removes single uprobes in turn, so the busiest go first.
pub(crate) fn remove(links: Vec<ProbeLink>) -> Vec<JoinHandle<()>> {
    let (mut single, multi): (Vec<_>, Vec<_>) =
        links.into_iter().partition(|link| matches!(link, ProbeLink::Single { .. }));
    single.sort_by_key(|link| match link {
        ProbeLink::Single { call: Call::Malloc | Call::TorchTensor | Call::BfcTensor, .. } => 0,
        ProbeLink::Single { call: Call::Free | Call::FreeChunk | Call::PosixMemalign, .. } => 1,
        _ => 2,
    });
    let batches = multi.into_iter().map(|link| vec![link]).chain([single]).filter(|links| !links.is_empty());
    // If a thread cannot be started, its links are dropped here instead.
    batches.filter_map(|links| std::thread::Builder::new().spawn(|| drop(links)).ok()).collect()
}

/// The loaded programs. Dropping this detaches the tracepoints too.
pub(crate) struct Uprobes {
    bpf: Ebpf,
    multi: Option<multi::Programs>,
}

/// Returns a program for single uprobes, and loads it if this is its first use.
fn loaded<'a>(bpf: &'a mut Ebpf, name: &str) -> Result<&'a mut UProbe> {
    let program: &mut UProbe =
        bpf.program_mut(name).context("the embedded object is incomplete")?.try_into()?;
    if program.fd().is_err() {
        program.load().with_context(|| format!("the kernel refused the program {name}"))?;
    }
    Ok(program)
}

impl Uprobes {
    pub(super) fn new(mut bpf: Ebpf, multi: Option<multi::Programs>) -> Result<Self> {
        for name in [ENTRY, RETURN].into_iter().filter(|_| multi.is_none()) {
            loaded(&mut bpf, name)?;
        }
        Ok(Self { bpf, multi })
    }

    /// Probes `file` in one process at `points`, each an offset and a cookie.
    ///
    /// Returns are probed before entries, and frees before allocations, so that no block is seen
    /// whose end could be missed.
    pub(crate) fn attach(
        &mut self,
        pid: Pid,
        file: BorrowedFd<'_>,
        points: &[(u64, u64)],
    ) -> Result<Vec<ProbeLink>> {
        let (acquiring, others): (Vec<(u64, u64)>, _) =
            points.iter().partition(|(_, cookie)| Call::from_cookie(*cookie).needs_return());
        let (path, mut links) = (fd_path(file), Vec::new());
        // A multi-uprobe link needs the main thread. A single uprobe can be tied to any thread, and sees them all.
        let tid = live_tid(pid);
        for (at_return, points) in [(true, acquiring.clone()), (false, [others, acquiring].concat())] {
            if points.is_empty() {
                continue;
            }
            if let Some(multi) = self.multi.as_ref().filter(|_| tid == pid) {
                let link = multi.attach(&CString::new(path.as_str())?, pid, &points, at_return)?;
                links.push(ProbeLink::Multi { _link: link });
                continue;
            }
            let program = loaded(&mut self.bpf, if at_return { RETURN } else { ENTRY })?;
            for (offset, cookie) in points {
                let scope = UProbeScope::OneProcess(NonZeroU32::new(tid).context("PID 0 is not a process")?);
                let point = UProbeAttachPoint { location: offset.into(), cookie: Some(cookie) };
                let id = program.attach(point, &path, scope)?;
                let link = program.take_link(id)?;
                links.push(ProbeLink::Single { _link: link, call: Call::from_cookie(cookie) });
            }
        }
        Ok(links)
    }
}
