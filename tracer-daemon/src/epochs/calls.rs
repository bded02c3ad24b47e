//! Detects calls of a Python function in the stacks that are captured anyway.
//!
//! CPython calls Python functions without passing any point that a probe could watch. So a call counts as new
//! when a thread is inside the function after being seen outside it, or when a caller's line differs.

use std::hash::BuildHasher;
use std::sync::Arc;

use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};
use tracer_model::Pid;

use crate::cpython::code::Function;

const MAX_CALLERS: usize = 4096;

/// A thread's Python frames, innermost first, with their lines.
pub(crate) type PythonStack<'a> = &'a [(&'a Arc<Function>, u32)];

pub(crate) struct CallTracker {
    name: String,
    /// The first thread that was seen in the function. Other threads are ignored.
    thread: Option<u64>,
    /// The line of each caller, while the thread is inside the function.
    inside: Option<Vec<u32>>,
}

impl CallTracker {
    pub(super) fn new(name: &str) -> Self {
        Self { name: name.to_owned(), thread: None, inside: None }
    }

    fn matches(&self, function: &Function) -> bool {
        let ends_with = |long: &str, short: &str| {
            long.strip_suffix(short).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
        };
        ends_with(&function.name, &self.name)
            || !function.is_qualified && ends_with(&self.name, &function.name)
    }

    /// Whether `stack` is inside the function, although the thread was last seen outside it.
    pub(super) fn is_entered_in(&self, stack: PythonStack<'_>) -> bool {
        self.inside.is_none() && stack.iter().any(|(function, _)| self.matches(function))
    }

    pub(super) fn is_new_call(&mut self, thread: u64, stack: PythonStack<'_>) -> bool {
        if self.thread.is_some_and(|watched| watched != thread) {
            return false;
        }
        let outermost = stack.iter().rposition(|(function, _)| self.matches(function));
        let inside = outermost.map(|index| stack[index + 1..].iter().map(|&(_, line)| line).collect());
        let is_new = inside.is_some() && inside != self.inside;
        if is_new {
            self.thread = Some(thread);
        }
        self.inside = inside;
        is_new
    }
}

/// Detects restarts of PyTorch's DataLoaders. Of several loaders, it follows the first that starts twice.
#[derive(Default)]
pub(super) struct LoaderTracker {
    /// The threads that were last seen inside `__iter__`, and whether each has drawn the loader's seed there.
    inside: FxHashMap<u64, bool>,
    /// Each process and hash of a call path that has started a loader.
    callers: FxHashSet<(Pid, u64)>,
    chosen: Option<(Pid, u64)>,
}

impl LoaderTracker {
    /// `draws_seed` says that the thread is drawing a random seed. A loader does that once for each pass, so a
    /// second one shows a restart even if the thread was never seen outside the loader.
    pub(super) fn is_restart(
        &mut self,
        pid: Pid,
        thread: u64,
        stack: PythonStack<'_>,
        draws_seed: bool,
    ) -> bool {
        let is_in = |(function, _): &(&Arc<Function>, u32), method| {
            function.name.ends_with(method) && function.file.ends_with("/utils/data/dataloader.py")
        };
        let Some(index) = stack.iter().rposition(|frame| is_in(frame, "__iter__")) else {
            self.inside.remove(&thread);
            return false;
        };
        // Forked workers never leave `__iter__`, so each would leave an entry here for good.
        if self.inside.len().max(self.callers.len()) >= MAX_CALLERS {
            self.inside.retain(|&other, _| other == thread);
            self.callers.clear();
        }
        let (is_seed, had_seed) =
            (draws_seed && is_in(&stack[0], "__init__"), self.inside.get(&thread).copied());
        self.inside.insert(thread, is_seed || had_seed == Some(true));
        if had_seed.is_some_and(|had_seed| !(had_seed && is_seed)) {
            return false;
        }
        let caller = (pid, FxBuildHasher.hash_one(&stack[index + 1..]));
        if !self.callers.insert(caller) {
            self.chosen.get_or_insert(caller);
        }
        self.chosen == Some(caller)
    }
}
