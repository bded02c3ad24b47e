//! What people call the kinds of a job's memory.

pub(crate) const LIVE_HEAP: &str = "live heap";
pub(crate) const HOLES: &str = "heap holes";
pub(crate) const OPAQUE_HEAP: &str = "another allocator's heap";
pub(crate) const PYTHON_OBJECTS: &str = "Python objects";
pub(crate) const MAPPINGS: &str = "mappings";
pub(crate) const SHARED: &str = "shared memory";
pub(crate) const THREAD_STACKS: &str = "thread stacks";
pub(crate) const COPY_ON_WRITE: &str = "copy-on-write";
pub(crate) const MAPPED_FILES: &str = "mapped files";
pub(crate) const SWAP: &str = "swap";
pub(crate) const PAGE_CACHE: &str = "page cache";
pub(crate) const UNCLASSIFIED: &str = "unclassified";
