//! Forgets a timeline's older half, so that the daemon can judge a trace of any length.

use tracer_model::{Amount, Pool};

use super::{History, Point, Timeline};

impl Timeline {
    /// Folds the older half of a history that has over `most` deltas into its first point.
    pub fn keep_recent(&mut self, most: usize) {
        if self.deltas <= most {
            return;
        }
        let gone = self.points.len() / 2;
        self.points.drain(..gone);
        self.points[0].epoch = None;
        let mut deltas = self.points.iter().map(Point::weight).sum::<usize>();
        let mut fold = |history: &mut History, is_level: bool| {
            let first = if is_level { history.change(&(0..gone + 1)) } else { Amount::default() };
            let later = history
                .within(&(gone + 1..usize::MAX))
                .iter()
                .map(|&(at, amount)| (at - gone as u32, amount));
            history.changes =
                [(0, first)].into_iter().filter(|_| first != Amount::default()).chain(later).collect();
            deltas += history.changes.iter().filter(|(at, _)| *at > 0).count();
            !history.changes.is_empty()
        };
        // These are never taken back, so those of each worker that has ended would stay for good.
        let is_level = |pool| !matches!(pool, Pool::Copied | Pool::AtPeak | Pool::AtDevicePeak);
        self.histories.retain(|&(_, pool, _), history| fold(history, is_level(pool)));
        for counted in self.counted.values_mut() {
            counted.classes.retain(|_, history| fold(history, true));
            counted.kept.retain(|_, history| fold(history, true));
        }
        // At the first point, an old kill would look like the end of the job.
        self.kills.retain(|&(_, point)| point >= gone);
        let marks = self
            .kills
            .iter_mut()
            .map(|(_, point)| point)
            .chain(self.refusals.iter_mut().map(|(_, point)| point));
        marks.chain([&mut self.first_judged]).for_each(|point| *point = point.saturating_sub(gone));
        self.estimated.take();
        self.deltas = deltas;
    }
}

#[cfg(test)]
mod tests {
    use crate::made_up::{Job, MIB, Site};
    use crate::report::{Report, Verdict};
    use tracer_model::{Pool, Update};

    #[test]
    fn a_timeline_that_keeps_only_what_is_recent_gives_the_recent_rate() {
        let mut job = Job::new([Site::new("train.py", 1, "step", "")]).epochs(100, &[1]);
        for _ in 0..100 {
            job = job.epochs(1, &[3]);
            job.timeline.keep_recent(300);
        }
        let report = Report::of(&job.timeline);
        assert!((8..=30).contains(&report.epochs.len()), "{}", report.epochs.len());
        assert_eq!(report.findings[0].bytes_per_epoch, 3 * MIB);
        assert_eq!(report.outstanding.values().map(|pool| pool.bytes).sum::<i64>(), 400 * MIB);
    }

    #[test]
    fn a_kill_that_the_job_has_long_outlived_does_not_end_what_is_judged() {
        let job = Job::new([Site::new("train.py", 1, "step", "")]).epochs(2, &[0]).then(Update::Killed(9));
        let mut job = job.epochs(100, &[3]);
        job.timeline.keep_recent(0);
        assert_eq!(Report::of(&job.timeline).verdict, Verdict::Leak);
    }

    #[test]
    fn old_clues_are_forgotten() {
        let copier = Site { pool: Pool::Copied, ..Site::new("train.py", 1, "load", "") };
        let mut job = Job::new([copier]).epochs(2, &[1]).epochs(8, &[]);
        assert_eq!(job.timeline.histories().count(), 1);
        job.timeline.keep_recent(0);
        assert_eq!(job.timeline.histories().count(), 0);
    }
}
