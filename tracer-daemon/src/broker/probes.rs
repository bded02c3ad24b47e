//! Holds one trace's kernel programs and uprobes, and changes them at the worker's request.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Mutex;
use std::thread::JoinHandle;

use rustc_hash::FxHashMap;
use rustix::io::Errno;
use serde::Serialize;
use tracer_model::Pid;

use super::programs::Maps;
use super::rights::Rights;
use super::unit_costs::{CostCounters, UnitCosts};
use super::uprobes::{self, ProbeLink, Uprobes};
use super::watchdog::Watchdog;
use crate::ipc::requests::{Counts, ProbeGroup, ProbeRequest, Spending};
use crate::system::lock;

/// Each link takes a descriptor of the daemon's, and those must suffice for all traces.
const MAX_LINKS: usize = 8192;

/// Each kind of answer is sent as its content alone.
#[derive(Serialize)]
#[serde(untagged)]
pub(super) enum Answer {
    Done,
    Flag(bool),
    Counts(Counts),
    Spending(Spending),
}

struct Links {
    uprobes: Uprobes,
    /// The links that the watchdog does not have.
    placed: FxHashMap<(Pid, ProbeGroup), Vec<ProbeLink>>,
    removals: Vec<JoinHandle<()>>,
}

impl Links {
    fn remove(&mut self, links: Vec<ProbeLink>) {
        self.removals.retain(|removal| !removal.is_finished());
        if self.removals.len() >= uprobes::MAX_REMOVALS {
            let _ = self.removals.remove(0).join();
        }
        self.removals.extend(uprobes::remove(links));
    }
}

impl Drop for Links {
    fn drop(&mut self) {
        std::mem::take(&mut self.placed).into_values().for_each(|links| self.remove(links));
        self.removals.drain(..).for_each(|removal| drop(removal.join()));
    }
}

/// The maps and the links have separate locks, because placing a probe is slow. Both are `None` once unloaded.
pub(crate) struct Probes {
    maps: Mutex<Option<Maps>>,
    links: Mutex<Option<Links>>,
    watchdog: Watchdog,
}

fn with<T, R>(part: &Mutex<Option<T>>, work: impl FnOnce(&mut T) -> R) -> io::Result<R> {
    Ok(work(lock(part).as_mut().ok_or(Errno::NODEV)?))
}

impl Probes {
    pub(crate) fn new(maps: Maps, costs: CostCounters, uprobes: Uprobes) -> io::Result<Self> {
        let links = Links { uprobes, placed: FxHashMap::default(), removals: Vec::new() };
        Ok(Self {
            maps: Mutex::new(Some(maps)),
            links: Mutex::new(Some(links)),
            watchdog: Watchdog::start(costs)?,
        })
    }

    pub(crate) fn is_unloading(&self) -> bool {
        lock(&self.maps).is_none() && self.links.try_lock().is_err()
    }

    /// Removes every probe, and waits for that.
    pub(crate) fn unload(&self) {
        // The probes take a moment to remove, and meanwhile nobody would read their events.
        if let Some(mut maps) = lock(&self.maps).take() {
            maps.remove_all_processes();
        }
        let mut links = lock(&self.links);
        links.iter_mut().for_each(|links| links.remove(self.watchdog.take(|_| true)));
        *links = None;
    }

    pub(super) fn answer(
        &self,
        request: ProbeRequest,
        file: Option<OwnedFd>,
        rights: &Rights,
    ) -> io::Result<Answer> {
        let (maps, done) = (&self.maps, |()| Answer::Done);
        match request {
            ProbeRequest::IsTraced(pid) => with(maps, |maps| maps.is_traced(pid)).map(Answer::Flag),
            ProbeRequest::Add(pid) => {
                let added = rights.checked(pid, || with(maps, |maps| maps.add_process(pid)));
                added.inspect_err(|_| _ = with(maps, |maps| maps.remove_process(pid))).map(Answer::Flag)
            }
            ProbeRequest::Change(pid, change) => with(maps, |maps| maps.change(pid, &change)).map(done),
            ProbeRequest::Remove(pid) => with(maps, |maps| maps.remove_process(pid)).map(done),
            ProbeRequest::SetRates(rates) => with(maps, |maps| maps.set_rates(rates)).map(done),
            ProbeRequest::Counts => with(maps, |maps| maps.counts()).map(Answer::Counts),
            ProbeRequest::Spend(limits) => Ok(Answer::Spending(self.watchdog.renew(limits))),
            ProbeRequest::Attach(pid, group, points) => {
                self.attach((pid, group), &file.ok_or(Errno::BADF)?, &points, rights).map(done)
            }
            ProbeRequest::Detach(pid, groups) => with(&self.links, |links| {
                let mut removed = self.watchdog.take(|key| key.0 == pid && groups.contains(&key.1));
                removed
                    .extend(groups.iter().filter_map(|&group| links.placed.remove(&(pid, group))).flatten());
                links.remove(removed);
                Answer::Done
            }),
            ProbeRequest::Unload => {
                self.unload();
                Ok(Answer::Done)
            }
        }
    }

    fn attach(
        &self,
        key: (Pid, ProbeGroup),
        file: &OwnedFd,
        points: &[(u64, u64)],
        rights: &Rights,
    ) -> io::Result<()> {
        with(&self.links, |links| {
            let count = links.placed.values().map(Vec::len).sum::<usize>() + self.watchdog.link_count();
            if count + 2 * points.len() > MAX_LINKS {
                return Err(io::Error::other("the job needs too many probes. Attach to a part of it"));
            }
            // A trace that places no uprobe is spared the slow removal of the probes that measure their cost.
            let measuring = UnitCosts::measure_once(&mut links.uprobes);
            links.remove(measuring.unwrap_or_default());
            let refused =
                |error| io::Error::other(format!("{error:#}. The kernel needs CONFIG_UPROBE_EVENTS"));
            let new = rights
                .checked(key.0, || links.uprobes.attach(key.0, file.as_fd(), points).map_err(refused))?;
            match ProbeGroup::BUDGETED.contains(&key.1) {
                true => self.watchdog.add(key, new),
                false => links.placed.entry(key).or_default().extend(new),
            }
            Ok(())
        })?
    }
}
