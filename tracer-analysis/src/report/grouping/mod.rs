//! Makes one finding of all the lines whose memory one holder keeps, since they are one bug.

use tracer_model::frame_rank::FrameRank;
use tracer_model::{OwnerKind, Pattern};

use super::finding::{Evidence, Finding};
use super::holder::HolderView;
use crate::constants::{CLEAR_RATIO, LARGE_RATIO};
use crate::verdict::{Cause, Verdict};

/// Returns a path without the keys and indices at its end.
fn container(path: &str) -> &str {
    match path.strip_suffix(']').and_then(|path| path.rsplit_once('[')) {
        Some((outer, _)) => container(outer),
        None => path,
    }
}

/// Workers and ranks run the same code, so it does not matter in which process a holder is.
fn is_same_holder(a: &HolderView, b: &HolderView) -> bool {
    let function = |it: &HolderView| it.variable.scope.as_ref().map(|scope| scope.function.clone());
    // One line may fill several items of a container, and one call several caches of a library.
    let are_caches = a.pattern == Pattern::LibraryCache && b.pattern == Pattern::LibraryCache;
    let is_one_store = are_caches || container(&a.variable.path) == container(&b.variable.path);
    // A cache whose line is unknown was found from a size class, and goes with any other of its library.
    let lacks_line = a.kept_at.is_none() || b.kept_at.is_none();
    a.variable.path == b.variable.path && function(a) == function(b)
        || a.kept_at.is_some() && a.kept_at == b.kept_at && is_one_store
        || are_caches && lacks_line && a.variable.root_module() == b.variable.root_module()
}

fn is_kept_alike(a: &Finding, b: &Finding) -> bool {
    let is_same = match ((&a.holder, &b.holder), (&a.owner, &b.owner)) {
        ((Some(a), Some(b)), _) => is_same_holder(a, b),
        // One collection frees all garbage, but owners of another kind may be different bugs.
        ((None, None), (Some(a), Some(b))) => {
            (a.kind, &a.package) == (b.kind, &b.package)
                && (a.package.is_some() || a.kind == OwnerKind::Garbage)
        }
        // A reader cannot tell one size class from another, so those of which nothing more is known are listed as one.
        _ => [a, b].iter().all(|it| it.is_unexplained()),
    };
    is_same && (a.verdict, a.memory) == (b.verdict, b.memory)
}

/// Whether a finding without a holder belongs to a group all the same.
fn is_part_of(finding: &Finding, group: &[Finding]) -> bool {
    let lead = &group[0];
    let is_answered = lead.holder.is_some() || lead.owner.is_some() || lead.lost;
    if finding.holder.is_some() || finding.memory != lead.memory || !lead.verdict.is_harmful() || !is_answered
    {
        return false;
    }
    // The holes that one of the group's lines pins, or more growth of such a line that is not settled.
    let is_side_effect = finding.cause == Cause::Holes || finding.verdict == Verdict::Inconclusive;
    if is_side_effect && finding.site.is_some() && group.iter().any(|line| line.site == finding.site) {
        return true;
    }
    // The call that fills a library's cache may be the site of blocks that the search could not follow.
    let cache = lead.holder.as_ref().filter(|holder| holder.pattern == Pattern::LibraryCache);
    if cache.is_some_and(|it| it.kept_at.is_some() && it.kept_at == finding.site)
        && finding.verdict == lead.verdict
    {
        return true;
    }
    // A kept graph and a library's cache have parts that no search follows.
    let is_beside = match lead.holder.as_ref().map(|holder| holder.pattern) {
        _ if finding.owner.as_ref().is_some_and(|owner| owner.kind != OwnerKind::Native) => return false,
        Some(Pattern::Graph) => finding.allocates_in_torch(),
        Some(Pattern::LibraryCache) => finding.packages.iter().any(|it| lead.packages.contains(it)),
        _ => return false,
    };
    // They also have lines with so few sampled blocks that they seem to stop.
    let ratio = match finding.verdict {
        verdict if verdict == lead.verdict || verdict == Verdict::Inconclusive => CLEAR_RATIO,
        Verdict::Bounded if finding.evidence == Evidence::Sampled => LARGE_RATIO,
        _ => return false,
    };
    (is_beside || finding.site.is_none())
        && finding.pids.iter().all(|pid| group.iter().any(|line| line.pids.contains(pid)))
        && (ratio * finding.bytes as f64 <= known_bytes(group) || finding.is_autograd_node())
}

fn belongs(finding: &Finding, group: &[Finding]) -> bool {
    is_kept_alike(&group[0], finding) || is_part_of(finding, group)
}

/// Returns how much a group's holder is known to keep. Its own size also counts the lines that were not traced to it.
fn known_bytes(group: &[Finding]) -> f64 {
    let measured = group.iter().filter_map(|line| line.holder.as_ref()?.kept_bytes).max().unwrap_or(0);
    let traced = group.iter().filter(|line| line.is_traced()).map(|line| line.bytes as f64);
    traced.sum::<f64>().max(measured as f64)
}

/// Returns the holder of several lines, with the best evidence that any of them has for the line to edit.
fn joint_holder(lines: &[Finding]) -> Option<HolderView> {
    let holders = || lines.iter().flat_map(|line| &line.holder);
    let best = holders().min_by_key(|it| (it.kept_at.is_none(), it.kept_at_inferred, it.edit.is_none()))?;
    let (mut holder, outer) = (holders().next()?.clone(), container(&best.variable.path));
    if holder.pattern == Pattern::LibraryCache {
        return Some(if holder.kept_at.is_some() { holder } else { best.clone() });
    } else if holders().any(|other| other.variable.path != holder.variable.path) {
        match holders().find(|it| it.variable.path == outer) {
            Some(whole) => holder = whole.clone(),
            None => holder.variable.path = format!("{outer}[...]"),
        }
    }
    let HolderView { kept_at, kept_at_inferred, stored_by, edit, .. } = best.clone();
    Some(HolderView { kept_at, kept_at_inferred, stored_by, edit, ..holder })
}

fn combine(mut lines: Vec<Finding>) -> Finding {
    let (verdict, known) = (lines[0].verdict, known_bytes(&lines));
    // A minor line that has neither a firm trend nor a link to the holder may be anything, such as a checkpoint.
    let is_minor = |line: &Finding| LARGE_RATIO * line.bytes as f64 <= known;
    lines.retain(|line| {
        line.verdict == verdict || line.verdict.is_harmful() || line.is_traced() || !is_minor(line)
    });
    if lines.len() == 1 && !lines[0].is_site_doubtful() {
        return lines.remove(0);
    }
    lines.sort_by_key(|line| (line.verdict != verdict || line.site.is_none(), std::cmp::Reverse(line.bytes)));
    let mut whole = lines[0].clone();
    if let Some(holder) = joint_holder(&lines) {
        (whole.holder, whole.holder_reason, whole.owner) = (Some(holder), None, None);
    }
    lines[1..].iter().for_each(|line| whole.add_line(line));
    let total: f64 = lines.iter().filter(|line| !line.shares.is_empty()).map(|line| line.bytes as f64).sum();
    let shares =
        lines.iter().flat_map(|line| line.shares.iter().map(|it| (it.0, it.1 * line.bytes as f64 / total)));
    whole.shares = shares.collect();
    if whole.is_site_doubtful() {
        (whole.site, whole.stack, whole.site_index) = (whole.kept_at().cloned(), Vec::new(), None);
        whole.library_site = None;
    }
    Finding { lines, ..whole }
}

impl Finding {
    /// Whether the site is only the line that first wrote to a page of small objects. Short-lived objects often do
    /// that, so the line that keeps is the only one that is known. So it is where no allocation was seen at all.
    fn is_site_doubtful(&self) -> bool {
        (self.cause == Cause::PythonObjects || self.site.is_none())
            && self.kept_at().is_some_and(|line| !self.stack.contains(line))
    }

    /// Whether it is of allocations whose line and holder are both unknown.
    fn is_unexplained(&self) -> bool {
        let is_answered = self.holder.is_some() || self.owner.is_some() || self.lost;
        self.cause == Cause::Allocations && self.site.is_none() && !is_answered
    }

    /// Whether its blocks are known to be a holder's.
    fn is_traced(&self) -> bool {
        self.holder.is_some() || self.is_autograd_node()
    }

    /// Whether the site calls PyTorch. A data set's own code is only called by it.
    fn allocates_in_torch(&self) -> bool {
        let inner = self.stack.iter().take(self.site_index.map_or(0, |site| site + 1));
        self.packages.iter().any(|package| package == "torch")
            || inner.filter_map(|frame| frame.module.as_ref()).any(|module| module.starts_with("libtorch"))
    }

    /// Whether autograd itself allocates the blocks, which are then parts of a graph rather than tensors' data.
    fn is_autograd_node(&self) -> bool {
        let caller = self.stack.iter().find(|frame| frame.rank != FrameRank::Runtime);
        caller
            .and_then(|frame| frame.function.as_ref())
            .is_some_and(|name| name.contains("torch::autograd::"))
    }

    pub(crate) fn add_line(&mut self, line: &Self) {
        // Growth that is not firm is no part of a harmful rate.
        if !line.verdict.is_harmful() && self.verdict != line.verdict {
            return;
        } else if line.cause == Cause::Holes {
            self.holes_per_epoch = self.holes_per_epoch.saturating_add(line.bytes_per_epoch);
            return;
        }
        let (ceiling_bytes, evidence) = (self.ceiling_bytes, self.evidence);
        self.add(line.clone());
        // The ceiling is the whole holder's, and a minor line does not make the site less certain.
        (self.ceiling_bytes, self.evidence) = (ceiling_bytes, evidence);
        self.in_torch |= line.in_torch;
    }

    /// Returns the findings of its single lines.
    pub fn parts(&self) -> &[Self] {
        if self.lines.is_empty() { std::slice::from_ref(self) } else { &self.lines }
    }
}

/// Groups findings that are in order of importance. Also returns the position of each one's group. A `minor` leak
/// may join a group, but starts none.
pub(super) fn by_holder(
    findings: Vec<Finding>,
    minor: impl Iterator<Item = Finding>,
    epochs: usize,
) -> (Vec<Finding>, Vec<usize>) {
    let mut groups = Vec::<(Vec<Finding>, Vec<usize>)>::new();
    let (held, rest): (Vec<_>, Vec<_>) =
        findings.into_iter().enumerate().partition(|it| it.1.holder.is_some());
    for (position, finding) in held.into_iter().chain(rest) {
        let at = groups.iter().position(|(group, _)| belongs(&finding, group)).unwrap_or(groups.len());
        groups.resize_with(groups.len().max(at + 1), Default::default);
        groups[at].0.push(finding);
        groups[at].1.push(position);
    }
    for finding in minor {
        if let Some((group, _)) = groups.iter_mut().find(|(group, _)| belongs(&finding, group)) {
            // A suppression need not match what would not be listed by itself.
            group.push(Finding { shares: Vec::new(), ..finding });
        }
    }
    let mut groups = Vec::from_iter(groups.into_iter().map(|(lines, positions)| (combine(lines), positions)));
    groups.sort_by_key(|(_, positions)| positions.iter().min().copied());
    // A group moves up among the findings of its verdict as far as its total takes it.
    let size = |it: &Finding| {
        it.bytes
            .max(it.bytes_per_epoch.saturating_mul(epochs as i64))
            .saturating_add(it.holes_per_epoch.saturating_mul(epochs as i64))
    };
    for at in 0..groups.len() {
        let (finding, positions) = &groups[at];
        let is_smaller =
            |other: &(Finding, _)| other.0.verdict == finding.verdict && size(&other.0) < size(finding);
        if let Some(place) = groups[..at].iter().position(is_smaller).filter(|_| positions.len() > 1) {
            groups[place..=at].rotate_right(1);
        }
    }
    let mut places =
        Vec::from_iter((0..).zip(&groups).flat_map(|(at, it)| it.1.iter().map(move |&old| (old, at))));
    places.sort_unstable();
    (groups.into_iter().map(|it| it.0).collect(), places.into_iter().map(|it| it.1).collect())
}

#[cfg(test)]
mod tests;
