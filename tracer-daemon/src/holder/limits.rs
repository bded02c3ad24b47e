//! Limits the time and the memory that one search may take.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use tracer_model::Pid;

use crate::limits::self_limits;
use crate::system::thread_seconds;

/// One search may take this much CPU time. `TIMEOUT` bounds its elapsed time on a busy machine.
const CPU_SECONDS: f64 = 9.5;
const BRIEF_CPU_SECONDS: f64 = 0.5;
/// A brief search that has reached some of its blocks may take this much longer, to finish what it has begun.
const BRIEF_EXTENSION: f64 = 1.5;
const BRIEF_NODES: usize = 300_000;
pub(super) const TIMEOUT: Duration = Duration::from_secs(30);
/// A tenth of each limit is kept for confirming what the search found.
const RESERVE_DIVISOR: u32 = 10;
#[derive(Clone)]
pub(super) struct SearchLimits {
    pub(super) nodes: usize,
    pub(super) cpu_deadline: f64,
    pub(super) deadline: Instant,
    /// The CPU seconds that are added once a block has been reached.
    pub(super) extension: f64,
    pub(super) has_hit: Rc<Cell<bool>>,
    pub(super) is_cancelled: Arc<AtomicBool>,
}

impl SearchLimits {
    pub(super) fn new(pid: Pid, is_cancelled: Arc<AtomicBool>) -> Self {
        let nodes = self_limits::max_search_nodes(pid);
        let cpu_deadline = thread_seconds() + CPU_SECONDS;
        Self {
            nodes,
            cpu_deadline,
            deadline: Instant::now() + TIMEOUT,
            extension: 0.0,
            has_hit: Rc::default(),
            is_cancelled,
        }
    }

    /// Returns the limits for a search that has time for little more than the user's own variables.
    pub(super) fn brief(self) -> Self {
        Self {
            cpu_deadline: thread_seconds() + BRIEF_CPU_SECONDS,
            nodes: self.nodes.min(BRIEF_NODES),
            extension: BRIEF_EXTENSION,
            has_hit: Rc::default(),
            ..self
        }
    }

    pub(super) fn minus_reserve(&self) -> Self {
        let cpu_deadline =
            self.cpu_deadline - (self.cpu_deadline - thread_seconds()).max(0.0) / f64::from(RESERVE_DIVISOR);
        let deadline = self.deadline - TIMEOUT / RESERVE_DIVISOR;
        Self { cpu_deadline, deadline, ..self.minus_nodes(self.nodes / RESERVE_DIVISOR as usize) }
    }

    /// Returns the limits for a further search, while a tree of `nodes` nodes is still in memory.
    pub(super) fn minus_nodes(&self, nodes: usize) -> Self {
        Self { nodes: self.nodes.saturating_sub(nodes), ..self.clone() }
    }

    pub(super) fn note_hit(&self) {
        self.has_hit.set(true);
    }

    pub(super) fn is_exceeded(&self) -> bool {
        let extension = if self.has_hit.get() { self.extension } else { 0.0 };
        self.is_cancelled.load(Ordering::Relaxed)
            || Instant::now() > self.deadline
            || thread_seconds() > self.cpu_deadline + extension
    }
}
