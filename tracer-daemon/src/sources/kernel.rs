//! Reads the kernel programs' events, and controls the programs through the broker.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::time::Duration;

use aya::maps::{Map, MapData, RingBuf};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde::de::DeserializeOwned;
use tracer_model::Pid;

use crate::ipc::client;
use crate::ipc::requests::{Counts, ProbeGroup, ProbeRequest, ProcessChange, Rates, Request, Spending};
use crate::process::files;

pub(crate) struct Ring {
    pub(crate) events: RingBuf<MapData>,
}

impl Ring {
    /// Maps the ring. Before Linux 5.19 that needs privileges, so a worker does it before it gives them up.
    pub(crate) fn map(descriptor: OwnedFd) -> anyhow::Result<Self> {
        Ok(Self { events: Map::RingBuf(MapData::from_fd(descriptor)?).try_into()? })
    }

    /// Sleeps until an urgent event arrives or `timeout` passes.
    pub(crate) fn wait(&mut self, timeout: Duration) {
        let _ =
            poll(&mut [PollFd::new(&self.events, PollFlags::IN)], Timespec::try_from(timeout).ok().as_ref());
    }
}

fn ask<T: DeserializeOwned + Default>(request: ProbeRequest) -> T {
    client::ask(Request::Probes(request)).unwrap_or_default()
}

/// Configures the kernel programs, and reads their counters.
#[derive(Default)]
pub(crate) struct Controls {
    rates: Option<Rates>,
}

impl Controls {
    pub(crate) fn set_rates(&mut self, rates: Rates) {
        if self.rates.replace(rates) != Some(rates) {
            ask(ProbeRequest::SetRates(rates))
        }
    }

    pub(crate) fn is_traced(&self, pid: Pid) -> bool {
        ask(ProbeRequest::IsTraced(pid))
    }

    /// Starts tracing a process, unless the programs have added it already. Returns false if it cannot be added.
    pub(crate) fn add_process(&self, pid: Pid) -> bool {
        ask(ProbeRequest::Add(pid))
    }

    /// Changes a process's entry, unless it has ended.
    pub(crate) fn change(&self, pid: Pid, change: ProcessChange) {
        ask(ProbeRequest::Change(pid, change))
    }

    pub(crate) fn remove_process(&self, pid: Pid) {
        ask(ProbeRequest::Remove(pid))
    }

    pub(crate) fn counts(&self) -> Counts {
        ask(ProbeRequest::Counts)
    }

    /// Returns what the probes have cost. The broker removes a group's probes if that passes its limit before the
    /// next call.
    pub(crate) fn spend(&self, limits: [f64; 2]) -> Spending {
        ask(ProbeRequest::Spend(limits.map(|limit| limit.is_finite().then_some(limit))))
    }
}

/// Places and removes uprobes. Dropping this removes every probe, and waits for that.
pub(crate) struct Uprobes;

impl Uprobes {
    /// Probes `file` in one process at `points`, each an offset and a cookie.
    pub(crate) fn attach(
        &self,
        (pid, group): (Pid, ProbeGroup),
        file: BorrowedFd<'_>,
        points: Vec<(u64, u64)>,
    ) -> std::io::Result<()> {
        client::call(&Request::Probes(ProbeRequest::Attach(files::name(pid), group, points)), &[file])
            .map(|((), _)| ())
    }

    pub(crate) fn detach(&self, pid: Pid, groups: &[ProbeGroup]) {
        ask(ProbeRequest::Detach(pid, groups.into()))
    }
}

impl Drop for Uprobes {
    fn drop(&mut self) {
        ask(ProbeRequest::Unload)
    }
}
