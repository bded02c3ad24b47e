//! Removes the probes that the budget pays for once they have cost more than their worker has allowed.
//!
//! Only the process that placed a probe can remove it, and a job pays for it until then. So this thread depends on
//! nothing else in the daemon: it has real-time priority, and a timer continues the daemon if a signal stops it.

use std::sync::{Arc, Condvar, Mutex};
use std::thread::{Builder, JoinHandle};
use std::time::Duration;

use nix::sys::signal::{SigEvent, SigevNotify, Signal};
use nix::sys::timer::{Expiration, Timer, TimerSetTimeFlags};
use nix::time::ClockId;
use rustc_hash::FxHashMap;
use tracer_model::Pid;

use super::unit_costs::CostCounters;
use super::uprobes::{self, ProbeLink};
use crate::ipc::requests::{ProbeGroup, Spending};
use crate::limits::self_limits;
use crate::system::lock;

const POLL_INTERVAL: Duration = Duration::from_millis(10);
/// A daemon that is stopped while it has such probes is continued after this long.
const MAX_STOP: Duration = Duration::from_millis(100);

#[derive(Default)]
struct State {
    links: FxHashMap<(Pid, ProbeGroup), Vec<ProbeLink>>,
    /// For each of [`ProbeGroup::BUDGETED`], the cost at which its probes are removed.
    limits: [Option<f64>; 2],
    /// Whether that has happened since the worker last asked.
    were_removed: [bool; 2],
    is_ended: bool,
}

impl State {
    fn take(&mut self, is_wanted: impl Fn(&(Pid, ProbeGroup)) -> bool) -> Vec<ProbeLink> {
        self.links.extract_if(|key, _| is_wanted(key)).flat_map(|(_, links)| links).collect()
    }
}

struct Shared {
    costs: CostCounters,
    state: Mutex<State>,
    changed: Condvar,
}

impl Shared {
    /// Takes out the links that are over their limit.
    fn take_overdue(&self) -> Vec<ProbeLink> {
        let (seconds, state, mut overdue) = (self.costs.seconds(), &mut *lock(&self.state), Vec::new());
        for (at, group) in ProbeGroup::BUDGETED.into_iter().enumerate() {
            if state.limits[at].is_some_and(|limit| seconds[at] > limit) {
                let links = state.take(|key| key.1 == group);
                state.were_removed[at] |= !links.is_empty();
                overdue.extend(links);
            }
        }
        overdue
    }

    fn run(&self) {
        self_limits::use_real_time();
        let wake = SigEvent::new(SigevNotify::SigevSignal { signal: Signal::SIGCONT, si_value: 0 });
        let mut timer = Timer::new(ClockId::CLOCK_MONOTONIC, wake).ok();
        let mut wake_after = |time: Duration| {
            let set =
                |timer: &mut Timer| timer.set(Expiration::OneShot(time.into()), TimerSetTimeFlags::empty());
            let _ = timer.as_mut().map(set);
        };
        loop {
            let state = lock(&self.state);
            if state.is_ended {
                return;
            } else if state.links.is_empty() || state.limits == [None; 2] {
                // A time of zero disarms the timer.
                wake_after(Duration::ZERO);
                drop(self.changed.wait(state));
                continue;
            }
            wake_after(MAX_STOP);
            drop(self.changed.wait_timeout(state, POLL_INTERVAL));
            let mut overdue = self.take_overdue().into_iter().peekable();
            while overdue.peek().is_some() {
                // The threads that wait for the kernel inherit this one's priority, so their number has a limit.
                let removals = uprobes::remove(overdue.by_ref().take(uprobes::MAX_REMOVALS).collect());
                removals.into_iter().for_each(|removal| drop(removal.join()));
            }
        }
    }
}

pub(super) struct Watchdog {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

impl Watchdog {
    pub(super) fn start(costs: CostCounters) -> std::io::Result<Self> {
        let shared = Arc::new(Shared { costs, state: Mutex::default(), changed: Condvar::new() });
        let own = shared.clone();
        Ok(Self { shared, thread: Some(Builder::new().name("watchdog".into()).spawn(move || own.run())?) })
    }

    /// Sets new limits, and returns what has happened under the old ones.
    pub(super) fn renew(&self, limits: [Option<f64>; 2]) -> Spending {
        let (seconds, mut state) = (self.shared.costs.seconds(), lock(&self.shared.state));
        if std::mem::replace(&mut state.limits, limits) == [None; 2] && limits != [None; 2] {
            self.shared.changed.notify_one();
        }
        Spending { seconds, were_removed: std::mem::take(&mut state.were_removed) }
    }

    pub(super) fn add(&self, key: (Pid, ProbeGroup), links: Vec<ProbeLink>) {
        lock(&self.shared.state).links.entry(key).or_default().extend(links);
        self.shared.changed.notify_one();
    }

    pub(super) fn take(&self, is_wanted: impl Fn(&(Pid, ProbeGroup)) -> bool) -> Vec<ProbeLink> {
        lock(&self.shared.state).take(is_wanted)
    }

    pub(super) fn link_count(&self) -> usize {
        lock(&self.shared.state).links.values().map(Vec::len).sum()
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        lock(&self.shared.state).is_ended = true;
        self.shared.changed.notify_one();
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
