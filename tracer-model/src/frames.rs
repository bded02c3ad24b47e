//! Defines frames and stacks, and the ids by which updates refer to them.

use serde::Serialize;

use crate::sizes::SizeClass;

/// Names a stack within one trace.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct StackId(pub u32);

impl StackId {
    /// Memory whose stack was lost, or was too minor to be named.
    pub const UNKNOWN: Self = Self(0);
    /// Memory from before the trace. It is only ever seen being freed.
    pub const PREEXISTING: Self = Self(1);
    /// The first id of a real stack.
    pub const FIRST: Self = Self(2);

    /// Returns the id that stands for the unknown stacks behind a size class. No delta has such an id.
    pub fn for_class(class: SizeClass) -> Self {
        Self(!u32::from(class.0))
    }

    /// The inverse of [`Self::for_class`].
    pub fn class(self) -> Option<SizeClass> {
        u8::try_from(!self.0).ok().map(SizeClass)
    }
}

/// Names a frame within one trace.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FrameId(pub u32);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Language {
    #[default]
    Native,
    Python,
}

/// What the daemon learnt about a native frame from its file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum FrameRole {
    #[default]
    Plain,
    /// Code of the process's main program.
    Program,
    /// Code of the Python interpreter.
    Interpreter,
    /// A probed function, or one that takes a size and returns untyped memory.
    Allocator,
    /// Python code in the checkout of another project than the job's own, as with an editable install.
    Editable,
}

/// One call in a stack.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Frame {
    /// The demangled name, or Python's qualified name.
    pub function: Option<String>,
    pub file: Option<String>,
    pub line: Option<u32>,
    /// The text of the source line, for the user's own code.
    pub source: Option<String>,
    /// The path of the program or library.
    pub module: Option<String>,
    /// The address within the module, as `addr2line` takes it.
    pub offset: Option<u64>,
    pub language: Language,
    /// Whether the compiler inlined this call into the next frame.
    pub inlined: bool,
    pub role: FrameRole,
}

/// Why a stack's native frames end where they do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum StackEnd {
    /// The thread's first function was reached.
    #[default]
    Root,
    /// The stack is deeper than what is copied.
    TooDeep,
    /// Some code has no usable unwind information.
    NoUnwindInfo,
    /// Some code belongs to no file, as a JIT compiler's does.
    UnknownCode,
    /// No native stack was copied.
    NotCopied,
}

/// A call path, innermost frame first.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stack {
    pub id: StackId,
    pub frames: Vec<FrameId>,
    pub end: StackEnd,
    /// The GPU on which the stack allocates. One call path has a stack for each GPU, so that deltas and
    /// histories need no further key.
    pub device: Gpu,
}

/// A GPU's number on its machine, or `None` if no call has said which GPU it is.
pub type Gpu = Option<u32>;
