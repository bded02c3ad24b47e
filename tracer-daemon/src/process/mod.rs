//! Reads a process from outside: its mappings, its memory, and who may trace it.

pub(crate) mod files;
pub(crate) mod mappings;
pub(crate) mod memory;
pub(crate) mod pagemap;
pub(crate) mod permissions;
pub(crate) mod privileges;
pub(crate) mod root;
pub(crate) mod view;
