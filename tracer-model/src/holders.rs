//! Describes what keeps memory alive. These types carry names, types and counts from a job, never its values.

use serde::Serialize;

use crate::deltas::{Hint, Pool};
use crate::footprint::Causes;
use crate::frames::{Frame, StackId};
use crate::process::{Member, Pid};

/// A site whose holder is wanted.
#[derive(Clone, Debug, PartialEq)]
pub struct HolderQuery {
    /// The stack under which the result is to be recorded.
    pub stack: StackId,
    /// The pool or hint in which the site grows.
    pub pool: Pool,
    /// All the site's stacks, sorted.
    pub stacks: Vec<StackId>,
    /// Whether the site has only begun to rise, and is no finding yet.
    pub is_early: bool,
    /// The bytes that the site usually piles up within an epoch, if it does.
    pub pile_up: Option<u64>,
    /// The bytes that the site has leaked so far, if it leaks.
    pub leaked: Option<f64>,
    /// The rate of the leak.
    pub bytes_per_second: f64,
    pub epoch_seconds: f64,
    /// The usual time from one rise of the site's memory to the next. It is at least an epoch.
    pub rise_seconds: f64,
    /// Whether blocks from before the trace are being replaced by the site's.
    pub replaces_blocks: bool,
    /// The installed Python package that the site's line calls, if it allocates inside one.
    pub made_in: Option<String>,
    /// The installed packages inside which the site allocates. A site without Python frames also takes these, and
    /// its `line`, from the rest of the job's growth.
    pub packages: Vec<String>,
    /// The site's line, if it is the user's.
    pub line: Option<Frame>,
}

impl HolderQuery {
    pub fn calls(&self, package: &str) -> bool {
        self.packages.iter().any(|own| own == package)
    }

    /// Whether the site's memory is small Python objects, which are known only by their pages.
    pub fn has_objects(&self) -> bool {
        matches!(self.pool, Pool::Arena | Pool::Hint(Hint::ObjectPages))
    }

    /// Whether an earlier query was for the same finding.
    pub fn same_finding(&self, earlier: &Self) -> bool {
        let kind = |pool: Pool| (pool.is_hint().then_some(pool), pool.memory());
        kind(self.pool) == kind(earlier.pool) && self.stacks.binary_search(&earlier.stack).is_ok()
    }
}

/// Where a reference path starts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Root {
    /// At a Python module.
    #[default]
    Global,
    /// At a variable of a running Python function.
    Local,
    /// In the interpreter's own state, as for context variables and `atexit`.
    Interpreter,
    /// At a global of C or C++.
    NativeGlobal,
    /// On a thread's stack.
    Thread,
}

/// A known way of keeping memory by mistake.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Pattern {
    /// None of the below.
    #[default]
    Plain,
    /// Tensors keep their autograd graphs.
    Graph,
    /// Small views keep large storages.
    View,
    /// Hooks are registered and never removed.
    Hooks,
    /// A `functools` cache has no bound.
    Cache,
    /// Exceptions keep their frames.
    Traceback,
    /// A queue is not emptied.
    Queue,
    /// Figures of pyplot are never closed.
    Figures,
    /// A library keeps an entry of its own for each call that it has not seen before.
    LibraryCache,
}

/// The running function that has a local variable.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Scope {
    pub function: String,
    pub file: String,
    /// The line that the function was running.
    pub line: u32,
}

/// Something in a job that keeps memory.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Variable {
    /// The reference path from the root, such as `__main__.trainer.outputs`.
    pub path: String,
    #[serde(rename = "type")]
    pub type_name: Option<String>,
    /// The class of the object whose attribute the path ends in.
    pub class: Option<String>,
    pub root: Root,
    /// Set only for [`Root::Local`].
    pub scope: Option<Scope>,
    /// The file name of the program or library. Set only for [`Root::NativeGlobal`].
    pub module: Option<String>,
    /// The variable's length, if it is a container.
    pub items: Option<u64>,
    /// The number of autograd nodes that the variable keeps.
    pub graph_nodes: u64,
}

impl Variable {
    /// Returns the top-level module at which its path starts, if it starts at one.
    pub fn root_module(&self) -> Option<&str> {
        self.path.split('.').next().filter(|_| self.root == Root::Global)
    }
}

/// The objects of one type that a holder keeps.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TypeCount {
    pub name: String,
    pub count: u64,
}

/// A change to some whole lines of a source file.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Edit {
    /// The number of the first line that is replaced.
    pub line: u32,
    /// The lines as they are. This and `new` have no line break at their end.
    pub old: String,
    pub new: String,
    /// The line break that follows them, which the last line of a file may lack.
    pub ending: String,
}

/// The code that stores into a holder.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Store {
    /// The innermost line of the user's own code.
    pub line: Option<Frame>,
    /// Whether that line was read from the source, rather than caught by a watchpoint.
    pub is_inferred: bool,
    /// The library's line, if a library makes the store.
    pub library_line: Option<Frame>,
    /// A change to the file of `line` that ends the growth, where that is mechanical.
    pub edit: Option<Edit>,
}

/// The variable that keeps a site's memory.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Holder {
    pub variable: Variable,
    pub pattern: Pattern,
    pub blocks_sought: u64,
    /// How many of the blocks that were looked for the variable reaches.
    pub blocks_held: u64,
    /// The change in the variable's length, once that has been read at the ends of two epochs.
    pub items_per_epoch: Option<f64>,
    /// For a leak of small objects, the commonest types that the variable reaches.
    pub types: Vec<TypeCount>,
    /// The memory that the variable keeps. Recordings from before growth was checked lack it.
    pub kept_bytes: Option<u64>,
    /// The length at which the container stops growing, from its `maxlen` or `maxsize`.
    pub max_items: Option<u64>,
    pub store: Store,
}

/// What keeps memory that no variable reaches.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum OwnerKind {
    /// Native code keeps the blocks, or has lost them.
    #[default]
    Native,
    /// Reference cycles wait for the garbage collector.
    Garbage,
    /// An extension has references to Python objects, or has failed to release them.
    Extension,
    /// The blocks are the stacks of threads that still run.
    Threads,
}

/// Something other than a variable that keeps a site's memory.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Owner {
    pub kind: OwnerKind,
    /// The Python package inside which the memory is allocated.
    pub package: Option<String>,
    /// That package's `__version__`.
    pub version: Option<String>,
    /// For garbage, the class of the objects that keep the blocks.
    pub class: Option<String>,
}

/// The result of a search for a holder.
#[derive(Clone, Debug, PartialEq)]
pub enum SearchResult {
    /// A holder was found and confirmed.
    Held(Box<Holder>),
    Owned(Owner),
    /// Nothing points to the blocks. The frame is that of the release which left them behind, if that was seen.
    Lost(Option<Box<Frame>>),
    /// The search gave no answer, for this reason.
    Unknown(String),
}

/// A search for a site's holder. A later one for the same site replaces it.
#[derive(Clone, Debug, PartialEq)]
pub struct HolderSearch {
    /// The process that was searched; 0 if none was.
    pub pid: Pid,
    /// One of the site's stacks.
    pub stack: StackId,
    /// The pool or hint in which the site grows.
    pub pool: Pool,
    /// Whether the site was no finding yet.
    pub is_early: bool,
    pub result: SearchResult,
}

/// A variable with all that it keeps.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct SizedVariable {
    #[serde(flatten)]
    pub variable: Variable,
    pub pid: Pid,
    pub host_bytes: u64,
    pub device_bytes: u64,
    /// Whether only a sample of a large container was read.
    pub sampled: bool,
}

/// One process's memory.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct ProcessUsage {
    #[serde(flatten)]
    pub member: Member,
    /// The process's RAM, without the pages that it shares with an earlier process in the list.
    pub host_bytes: u64,
    /// The process's memory, split by what the pages hold.
    pub causes: Causes,
}

/// What holds a job's memory at one moment.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Inventory {
    /// The command line of the root process.
    pub command: Vec<String>,
    /// The root process comes first.
    pub processes: Vec<ProcessUsage>,
    /// The largest variable comes first.
    pub variables: Vec<SizedVariable>,
    /// What was left out, and why.
    pub notes: Vec<String>,
}
