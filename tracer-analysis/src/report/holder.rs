//! Describes the result of the search for a finding's holder.

use serde::Serialize;
use tracer_model::{Edit, Holder, Owner, OwnerKind, Pattern, Pid, SearchResult, Variable};

use super::frame_view::FrameView;
use super::holder_queries;
use crate::timeline::Timeline;
use crate::verdict::{Cause, RawFinding};

/// The variable that keeps a finding's memory alive.
#[derive(Clone, Debug, Serialize)]
pub struct HolderView {
    #[serde(flatten)]
    pub variable: Variable,
    pub pid: Pid,
    pub pattern: Pattern,
    /// The change in the holder's length.
    pub items_per_epoch: Option<f64>,
    /// How many of the site's blocks were searched for.
    pub blocks_sought: u64,
    /// How many of those blocks the holder reaches.
    pub blocks_held: u64,
    /// The commonest types beneath the holder, if the finding is about small objects.
    pub types: Vec<TypeView>,
    /// The memory that it kept when it was last read.
    pub kept_bytes: Option<u64>,
    /// The length at which it stops growing.
    pub max_items: Option<u64>,
    /// The innermost line of the user's code that stores into it.
    pub kept_at: Option<FrameView>,
    /// Whether that line was read from the source, rather than caught in the act.
    pub kept_at_inferred: bool,
    /// The library's line, if a library makes the store.
    pub stored_by: Option<FrameView>,
    /// A change to the file of `kept_at` that ends the growth.
    #[serde(skip)]
    pub edit: Option<Edit>,
}

/// The objects of one type beneath a holder.
#[derive(Clone, Debug, Serialize)]
pub struct TypeView {
    pub name: String,
    pub count: u64,
    /// The objects per item of the holder, times the holder's items per epoch.
    pub per_epoch: Option<f64>,
}

impl HolderView {
    /// Describes a holder that a search found in the process `pid`.
    pub fn of(pid: Pid, holder: &Holder) -> Self {
        let Holder {
            variable,
            pattern,
            blocks_sought,
            blocks_held,
            items_per_epoch,
            types,
            kept_bytes,
            max_items,
            store,
        } = holder.clone();
        let items = variable.items.filter(|&items| items > 0);
        let growth = items_per_epoch.zip(items).map(|(rate, items)| rate / items as f64);
        let types = types.into_iter().map(|kind| TypeView {
            per_epoch: growth.map(|growth| (growth * kind.count as f64).round()),
            name: kind.name,
            count: kind.count,
        });
        Self {
            variable,
            pid,
            pattern,
            items_per_epoch,
            blocks_sought,
            blocks_held,
            types: types.collect(),
            kept_bytes,
            max_items,
            kept_at: store.line.as_ref().map(FrameView::from),
            kept_at_inferred: store.is_inferred,
            stored_by: store.library_line.as_ref().map(FrameView::from),
            edit: store.edit,
        }
    }
}

/// Why a finding has no holder, although one was expected.
#[derive(Clone, Debug, PartialEq)]
pub enum NoHolder {
    /// Nothing points to the blocks any more. The line is that of the release which left them behind.
    Lost(Option<FrameView>),
    /// Something other than a variable keeps them.
    Owned(Owner),
    /// The search gave up, for the reason that the daemon gave.
    Unknown(String),
    SpikeOver,
    NotSearched,
}

/// Returns a finding's holder or the reason why it has none, or neither if no holder was expected.
pub(super) fn of(timeline: &Timeline, finding: &RawFinding<'_>) -> (Option<HolderView>, Option<NoHolder>) {
    if finding.cause == Cause::ThreadStacks && finding.verdict.is_harmful() {
        return (None, Some(NoHolder::Owned(Owner { kind: OwnerKind::Threads, ..Owner::default() })));
    }
    // Every tensor points to its cache and so to the free blocks. A holder that does not grow is therefore not shown.
    let is_expected = timeline.snapshot.with_holders && !finding.needs_holder;
    if !is_expected || !holder_queries::is_searched(finding) {
        return (None, None);
    }
    match finding.search(timeline).map(|search| (search.pid, &search.result)) {
        Some((pid, SearchResult::Held(holder))) => (Some(HolderView::of(pid, holder)), None),
        Some((_, SearchResult::Lost(line))) => {
            (None, Some(NoHolder::Lost(line.as_deref().map(FrameView::from))))
        }
        Some((_, SearchResult::Owned(owner))) => (None, Some(NoHolder::Owned(owner.clone()))),
        Some((_, SearchResult::Unknown(reason))) => (None, Some(NoHolder::Unknown(reason.clone()))),
        None if finding.cause == Cause::Spike => (None, Some(NoHolder::SpikeOver)),
        None => (None, Some(NoHolder::NotSearched)),
    }
}
