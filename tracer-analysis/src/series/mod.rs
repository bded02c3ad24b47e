//! Turns a timeline into the series that are judged: which epochs count, and which stacks share a site.

pub(crate) mod boundaries;
pub(crate) mod sites;
