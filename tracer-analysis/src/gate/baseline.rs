//! Excuses the findings that an earlier run had too.

use super::{Ruling, Status};
use crate::pairing::{self, Likeness};
use crate::report::Report;

/// Each of the baseline's findings stands for one at most.
pub(super) fn compare(report: &Report, baseline: &Report, rulings: &mut [Ruling]) {
    let scale = pairing::scale(report, baseline);
    for (new, old) in pairing::pairs(report, baseline, Likeness::Line) {
        let (ratio, is_worse) = pairing::excess(&report.findings[new], &baseline.findings[old], scale);
        let ruling = &mut rulings[new];
        ruling.baseline_ratio = Some(ratio);
        match ruling.status {
            Status::New if is_worse => {
                ruling.status = Status::Worse;
                ruling.share = ruling.share.min(1.0 - ratio.recip());
            }
            Status::New | Status::Unsettled if !is_worse => ruling.status = Status::Known,
            _ => {}
        }
    }
}
