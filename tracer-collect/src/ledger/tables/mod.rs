//! Holds the tables that the ledger keeps for each process. The files above this folder enter events in them.

pub(crate) mod address_map;
pub(crate) mod blocks;
pub(crate) mod changes;
pub(crate) mod counted;
pub(crate) mod driver;
pub(crate) mod floor_history;
pub(crate) mod intervals;
pub(crate) mod kept;
pub(crate) mod peak;
pub(crate) mod preexisting;
pub(crate) mod ranges;
pub(crate) mod tensors;
pub(crate) mod turnover;
