//! Decides, within each user's quota and the daemon's totals, which traces may run and which recordings stay.

use std::collections::BTreeMap;

use bytesize::ByteSize;

/// The most recordings that are kept for one user, running ones included, and for all users.
const MAX_COUNTS: [u64; 2] = [64, 1024];

#[derive(Clone, Copy, clap::Args)]
pub(super) struct Quotas {
    /// Run at most this many traces at once
    #[arg(long, value_name = "N", default_value_t = 64, value_parser = clap::value_parser!(u8).range(1..))]
    max_traces: u8,
    /// Run at most this many traces of one user at once
    #[arg(long, value_name = "N", default_value_t = 16, value_parser = clap::value_parser!(u8).range(1..))]
    max_traces_per_user: u8,
    /// End a trace once its recording has this size
    #[arg(long, value_name = "SIZE", default_value = "4GiB")]
    pub(super) max_recording: ByteSize,
    /// Keep at most this much of recordings
    #[arg(long, value_name = "SIZE", default_value = "32GiB")]
    max_kept: ByteSize,
    /// Keep at most this much of one user's recordings
    #[arg(long, value_name = "SIZE", default_value = "8GiB")]
    max_kept_per_user: ByteSize,
}

/// One trace, as far as quotas concern it.
#[derive(Clone, Copy)]
pub(super) struct Usage {
    pub(super) owner: u32,
    pub(super) bytes: u64,
    pub(super) is_running: bool,
    /// Whether a client is reading the recording, or has yet to learn that a quota has ended it.
    pub(super) is_needed: bool,
}

/// What must happen to bring the recordings within the quotas.
#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct Plan {
    /// The indices of the recordings to delete.
    pub(super) deleted: Vec<usize>,
    /// The users whose traces must end, since they have nothing left to delete, each with the reason.
    pub(super) full: BTreeMap<u32, String>,
}

impl Quotas {
    /// Returns the reason if `owner` may not start another trace.
    pub(super) fn refusal(&self, traces: &[Usage], owner: u32) -> Option<String> {
        let running = || traces.iter().filter(|trace| trace.is_running);
        let (own, all) = (running().filter(|trace| trace.owner == owner).count(), running().count());
        if own >= self.max_traces_per_user.into() {
            Some(format!(
                "you already run as many traces as --max-traces-per-user allows ({own}). End one with `leakline detach`"
            ))
        } else if all >= self.max_traces.into() {
            Some(format!(
                "the daemon already runs as many traces as --max-traces allows ({all}). Try again later"
            ))
        } else {
            self.plan(traces).full.remove(&owner)
        }
    }

    /// Takes the traces oldest first. Where the total is too large, the user who has the most gives way, so that no
    /// user can push out the recordings of one who has less.
    pub(super) fn plan(&self, traces: &[Usage]) -> Plan {
        let mut plan = Plan::default();
        let sizes = [self.max_kept_per_user, self.max_kept];
        let reasons = [
            format!(
                "your recordings fill the daemon's --max-kept-per-user of {}. Raise it, or end a trace",
                sizes[0]
            ),
            format!(
                "the recordings fill the daemon's --max-kept of {}, and most are yours. Raise it, or end a trace",
                sizes[1]
            ),
        ];
        plan.trim(traces, |trace| trace.bytes, sizes.map(|size| size.as_u64()), Some(reasons));
        plan.trim(traces, |_| 1, MAX_COUNTS, None);
        plan
    }
}

impl Plan {
    /// Brings each user's sum of `amount` within the first limit, and the total within the second.
    fn trim(
        &mut self,
        traces: &[Usage],
        amount: fn(&Usage) -> u64,
        limits: [u64; 2],
        reasons: Option<[String; 2]>,
    ) {
        let mut kept =
            Vec::from_iter(traces.iter().enumerate().filter(|(index, _)| !self.deleted.contains(index)));
        let mut sums = BTreeMap::<u32, u64>::new();
        kept.iter().for_each(|(_, trace)| *sums.entry(trace.owner).or_default() += amount(trace));
        while let Some((&owner, &sum)) = sums.iter().max_by_key(|&(_, sum)| sum)
            && let Some(limit) =
                [sum, sums.values().sum()].iter().zip(limits).position(|(&used, limit)| used > limit)
        {
            let is_unused = |trace: &Usage| trace.owner == owner && !trace.is_running && !trace.is_needed;
            if let Some(oldest) = kept.iter().position(|(_, trace)| is_unused(trace)) {
                let (index, trace) = kept.remove(oldest);
                self.deleted.push(index);
                sums.insert(owner, sum - amount(trace));
            } else {
                // This user's excess is dealt with, and is no reason to take from the others.
                self.full.extend(reasons.as_ref().map(|reasons| (owner, reasons[limit].clone())));
                sums.remove(&owner);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const QUOTAS: Quotas = Quotas {
        max_traces: 3,
        max_traces_per_user: 2,
        max_recording: ByteSize(0),
        max_kept: ByteSize(150),
        max_kept_per_user: ByteSize(100),
    };

    fn ended(owner: u32, bytes: u64) -> Usage {
        Usage { owner, bytes, is_running: false, is_needed: false }
    }

    fn running(owner: u32, bytes: u64) -> Usage {
        Usage { is_running: true, ..ended(owner, bytes) }
    }

    fn plan(traces: &[Usage]) -> (Vec<usize>, Vec<u32>) {
        let plan = QUOTAS.plan(traces);
        (plan.deleted, plan.full.into_keys().collect())
    }

    #[test]
    fn a_user_over_quota_loses_their_own_oldest_recordings_and_then_their_trace() {
        assert_eq!(plan(&[ended(2, 10), ended(1, 30), ended(1, 30), running(1, 40)]), (vec![], vec![]));
        assert_eq!(plan(&[ended(2, 10), ended(1, 30), ended(1, 30), running(1, 41)]), (vec![1], vec![]));
        assert_eq!(plan(&[ended(2, 10), ended(1, 30), running(1, 500), running(2, 10)]), (vec![1], vec![1]));
        assert_eq!(plan(&[Usage { is_needed: true, ..ended(1, 90) }, running(1, 20)]), (vec![], vec![1]));
    }

    #[test]
    fn over_the_total_the_largest_user_gives_way() {
        assert_eq!(plan(&[ended(2, 60), ended(1, 50), running(1, 45)]), (vec![1], vec![]));
        assert_eq!(plan(&[ended(2, 60), running(1, 95)]), (vec![], vec![1]));
        let many = [vec![ended(2, 0)], vec![ended(1, 0); MAX_COUNTS[0] as usize + 2]].concat();
        assert_eq!(plan(&many), (vec![1, 2], vec![]));
    }

    #[test]
    fn a_user_at_their_limit_of_traces_leaves_room_for_another() {
        let traces = [running(1, 0), running(1, 0), ended(2, 0), running(2, 0)];
        assert!(QUOTAS.refusal(&traces[..3], 1).unwrap().contains("--max-traces-per-user"));
        assert_eq!(QUOTAS.refusal(&traces[..3], 2), None);
        assert!(QUOTAS.refusal(&traces, 2).unwrap().contains("--max-traces allows"));
    }
}
