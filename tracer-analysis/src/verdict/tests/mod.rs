//! Verdicts on traces from the builder, where a real job cannot be made to do the thing on demand.

mod censuses;

use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};
use tracer_model::test_traces::*;
use tracer_model::*;

use crate::report::Verdict::*;
use crate::report::{Cause, Doubt, Finding, PageKind, Remark, Report, Verdict};

trait Check {
    /// Asserts that the trace so far gets a verdict, and returns its report.
    fn check(&self, verdict: Verdict) -> Report;
}

impl Check for TraceBuilder {
    #[track_caller]
    fn check(&self, verdict: Verdict) -> Report {
        let report = Report::of(&self.build());
        assert_eq!(report.verdict, verdict, "{report:#?}");
        report
    }
}

/// Returns the delta of the first stack when it gains this many blocks of 1 MiB.
fn gain(mib: i64) -> Delta {
    heap_delta(StackId::FIRST, mib * MIB, mib)
}

/// Returns a stack of one frame, at this line.
fn at_line(stack: u32, line: u32) -> (StackId, Vec<Frame>) {
    (StackId(stack), vec![Frame { language: Language::default(), ..python_frame("a.py", line) }])
}

/// Makes eight epochs. In each, `change` is applied, the ledger gains `live` MiB and the heap `resident`.
fn eight_epochs(live: i64, resident: i64, change: impl Fn(&mut TraceBuilder)) -> TraceBuilder {
    let mut trace = TraceBuilder::with_heap();
    for _ in 0..8 {
        change(&mut trace);
        trace.grow(1, live, resident);
    }
    trace
}

#[test]
fn after_lost_events_a_leak_needs_the_kernel_to_agree() {
    for (resident, verdict) in [(0, Inconclusive), (4, Leak)] {
        let mut trace = TraceBuilder::with_heap();
        trace.span.counters.lost_events = 1;
        trace.grow(8, 4, resident).check(verdict);
    }
}

#[test]
fn a_cache_that_is_not_probed_leaks_only_if_a_holder_grows_with_it() {
    let module = Some("/torch/lib/libtorch_cuda.so".into());
    let pinned = Frame { function: Some("cudaHostAlloc".into()), module, ..Frame::default() };
    let cupy = Frame { module: Some("/site-packages/cupy/cuda/memory.abi3.so".into()), ..Frame::default() };
    for (frame, pool) in [(pinned.clone(), Pool::Shared), (pinned, Pool::PageLocked), (cupy, Pool::Device)] {
        let mut trace = TraceBuilder::with_sites([TestSite { pool, ..TestSite::new("a.py", 1, "f", "") }]);
        trace.push(Update::Snapshot(Snapshot { pid: 1, with_holders: true, ..Snapshot::default() }));
        trace.name([(stack_id(0), vec![frame, python_frame("a.py", 1)])]);
        assert_eq!(trace.epochs(8, &[4]).check(Inconclusive).doubts, [Doubt::CacheWithoutHolder]);
        assert_eq!(crate::report::holder_queries::of(&trace.build()).len(), 1);
        for (items, verdict) in [(0.0, Inconclusive), (4.0, Leak)] {
            let result =
                SearchResult::Held(Holder { items_per_epoch: Some(items), ..Holder::default() }.into());
            trace.push(Update::Search(HolderSearch {
                pid: 1,
                stack: stack_id(0),
                pool,
                is_early: false,
                result,
            }));
            assert_eq!(trace.check(verdict).findings[0].holder.is_some(), verdict == Leak);
        }
    }
}

#[test]
fn a_search_that_gives_up_leaves_the_holder_of_another_stack_only_if_that_stack_leaks() {
    // The first search names a holder for one stack, and the second finds nothing for a stack of the same line.
    for (held, unknown, is_named) in [(2, 3, true), (2, 2, false), (4, 3, false)] {
        let mut trace = TraceBuilder::new(Snapshot { with_holders: true, ..Snapshot::default() });
        trace.name([2, 3, 4].map(|id| at_line(id, 1))).walk(100);
        for index in 0..8 {
            let gains = [(2, 4), (3, 4), (4, i64::from(index == 0))];
            trace.walk(8).epoch(gains.map(|(id, mib)| Delta { stack: StackId(id), ..gain(mib) }));
        }
        let results = [SearchResult::Held(Box::default()), SearchResult::Unknown("no time".into())];
        for (stack, result) in [held, unknown].map(StackId).into_iter().zip(results) {
            trace.push(Update::Search(HolderSearch {
                pid: 1,
                stack,
                pool: Pool::Heap,
                is_early: false,
                result,
            }));
        }
        assert_eq!(trace.check(Leak).findings[0].holder.is_some(), is_named, "{held} and {unknown}");
    }
}

#[test]
fn epochs_that_stop_early_are_not_called_too_few() {
    let mut trace = TraceBuilder::with_heap();
    assert_eq!(trace.grow(8, 0, 0).ticks(20, 0).check(Inconclusive).doubts, [Doubt::EpochsStopped]);
}

#[test]
fn a_site_whose_probes_stop_has_not_stopped_growing() {
    let mut trace = TraceBuilder::with_heap();
    trace.grow(13, 2, 2).push(Update::Notice(NoticeCode::HeapUnseen.with("")));
    [0, 4, 0, 0, 6, 0, 4].into_iter().fold(&mut trace, |trace, mib| trace.grow(1, 0, mib));
    trace.check(Inconclusive);
}

#[test]
fn a_sampled_estimate_that_rises_by_luck_is_no_leak_unless_ram_rises_too() {
    let estimates = [4, -1, -1, 2, 0, -2, 2, 0, 2, 0, 2];
    for (resident, is_level) in [([26, -2, -4, 0, 1, 1, 5, 1, -5, -1, -2], true), ([1; 11], false)] {
        let mut trace = TraceBuilder::with_heap();
        for (live, resident) in estimates.into_iter().zip(resident) {
            trace.walk(resident).epoch([Delta { sampled: true, ..gain(live) }]);
        }
        let verdict = Report::of(&trace.build()).verdict;
        assert_eq!(verdict == Leak, !is_level, "{verdict:?}");
    }
}

#[test]
fn a_leak_is_written_to_although_every_other_walk_comes_before_the_writes() {
    let mut trace = TraceBuilder::with_heap();
    for resident in [0, 4, 0, 4, 0, 4, 0] {
        trace.grow(1, 2, resident);
    }
    let report = trace.check(Leak);
    assert_eq!(Vec::from_iter(report.findings.iter().map(|it| it.cause)), [Cause::Allocations]);
}

/// A buffer of 96 MiB fills in `filling` epochs, and then replaces its blocks at random. Each is sampled with
/// one chance in `sample_period`. The same line also leaks `leak` MiB per epoch.
fn shuffled(seed: u8, filling: usize, sample_period: u32, leak: i64) -> Verdict {
    const BLOCKS: usize = 6144;
    let mut rng = TestRng::from_seed(RngAlgorithm::ChaCha, &[seed; 32]);
    let (mut trace, mut buffer) = (TraceBuilder::with_heap(), Vec::new());
    for _ in 1..=16 {
        let (before, count): (i64, _) = (buffer.iter().sum(), buffer.len());
        for _ in 0..BLOCKS / filling {
            let weight = i64::from(sample_period) * i64::from(rng.next_u32().is_multiple_of(sample_period));
            match buffer.len() {
                BLOCKS => buffer[rng.next_u32() as usize % BLOCKS] = weight,
                _ => buffer.push(weight),
            }
        }
        let blocks = buffer.iter().sum::<i64>() - before + 64 * leak;
        trace.walk((buffer.len() - count) as i64 / 64 + leak);
        trace.epoch([Delta { sampled: true, ..heap_delta(StackId::FIRST, blocks * MIB / 64, blocks) }]);
    }
    Report::of(&trace.build()).verdict
}

#[test]
fn a_full_buffer_is_no_leak_however_its_sample_drifts() {
    let buffers = [(2, 3), (6, 3), (6, 8), (8, 2)].into_iter();
    let verdicts = buffers.flat_map(|(fill, period)| (0..48).map(move |it| shuffled(it, fill, period, 0)));
    let others = Vec::from_iter(verdicts.filter(|&verdict| verdict != Bounded));
    assert!(others.len() < 10 && others.iter().all(|&it| it == Inconclusive), "{others:?} of 192");
}

#[test]
fn a_leak_on_the_line_of_a_sampled_buffer_still_shows() {
    let verdicts = Vec::from_iter((0..48).map(|seed| shuffled(seed, 6, 3, 3)));
    let count = |wanted| verdicts.iter().filter(|&&verdict| verdict == wanted).count();
    let (leaks, unsure) = (count(Leak), count(Inconclusive));
    assert!(leaks >= 40 && leaks + unsure == 48, "{verdicts:?}");
}

/// Eight epochs in which a class gains `mib` each. In the last, some stacks are seen to keep blocks of it.
fn estimated(mib: i64, kept: &[(u32, i64)]) -> TraceBuilder {
    let (mut trace, class) = (TraceBuilder::with_heap(), SizeClass::of(1 << 20));
    let named = kept.iter().filter(|&&(id, _)| id >= StackId::FIRST.0);
    trace.name(named.map(|&(id, _)| at_line(id, id / 100)));
    let pool = Pool::Hint(Hint::Kept);
    let hint = |&(id, blocks): &(u32, i64)| Delta { stack: StackId(id), pool, class, ..gain(blocks) };
    for index in 1..=8 {
        let counted = Delta { stack: StackId::UNKNOWN, class, ..gain(mib) };
        trace.walk(mib).epoch([counted].into_iter().chain(kept.iter().filter(|_| index == 8).map(hint)));
    }
    trace
}

#[test]
fn kept_blocks_are_no_leak_unless_their_class_grows() {
    estimated(0, &[(2, 500)]).check(Steady);
}

#[test]
fn a_class_keeps_its_site_when_the_job_frees_everything_after_the_last_census() {
    let (mut trace, class) = (estimated(10, &[(100, 10)]), SizeClass::of(1 << 20));
    trace.epoch([Delta { stack: StackId(100), pool: Pool::Hint(Hint::Kept), class, ..gain(-10) }]);
    assert_eq!(trace.check(Leak).findings[0].site.as_ref().and_then(|site| site.line), Some(1));
}

#[test]
fn a_class_is_shared_out_by_site_however_many_stacks_lead_there() {
    let kept: Vec<_> = (2..32).map(|id| (id, 3)).chain([(100, 10)]).collect();
    let report = estimated(10, &kept).check(Leak);
    let site = |it: &Finding| (it.site.as_ref().unwrap().line, (it.bytes_per_epoch + 9) / MIB);
    assert_eq!(Vec::from_iter(report.findings.iter().map(site)), [(Some(0), 9), (Some(1), 1)]);
}

#[test]
fn a_site_that_only_replaces_older_blocks_gets_no_share() {
    let sites = |kept: &[(u32, i64)]| -> Vec<_> {
        let findings = estimated(10, kept).check(Leak).findings.into_iter();
        findings.map(|found| (found.site.and_then(|site| site.line), found.ambiguous)).collect()
    };
    let older = StackId::PREEXISTING.0;
    assert_eq!(sites(&[(2, 80), (100, 20), (older, 78)]), [(Some(1), false)]);
    assert_eq!(sites(&[(2, 80), (older, 78)]), [(None, false)]);
    assert_eq!(sites(&[(2, 21), (100, 20), (older, 20)]), [(Some(0), true), (Some(1), true)]);
}

/// Takes each class's block size in KiB and its blocks at each epoch's end, and the MiB that RAM gains per
/// epoch. No window has seen any of them kept.
fn counted(classes: &[(i64, &[i64])], resident: i64) -> TraceBuilder {
    let mut trace = TraceBuilder::with_heap();
    for index in 1..classes[0].1.len() {
        let change = |&(kib, levels): &(i64, &[i64])| {
            let (size, blocks) = (kib << 10, levels[index] - levels[index - 1]);
            Delta { class: SizeClass::of(size as u64), ..heap_delta(StackId::UNKNOWN, blocks * size, blocks) }
        };
        trace.walk(resident).epoch(classes.iter().map(change));
    }
    trace
}

#[test]
fn a_count_that_rises_by_what_may_be_in_flight_is_no_leak_unless_ram_rises_too() {
    let together: [(i64, &[i64]); 3] = [
        (512, &[0, 1, 1, 1, 1, 0, 1, 0, 1, 1, 2]),
        (1024, &[0, 0, 0, 1, 1, 0, 1, 0, 2, 1, 2]),
        (2048, &[0, 0, 0, 1, 1, 2, 1, 2, 1, 1, 1]),
    ];
    counted(&together, 0).check(Steady);
    counted(&together, 1).check(Leak);

    let alone: [(i64, &[i64]); 1] = [(2048, &[0, 0, 0, 1, 1, 1, 2, 2, 2, 3, 3])];
    counted(&alone, 0).check(Steady);
    counted(&alone, 1).check(Leak);
}

#[test]
fn a_leak_counts_while_it_still_fills_free_room_in_the_heap() {
    let mut trace = TraceBuilder::with_heap();
    for holes in (40..50).rev() {
        trace.causes.allocator_slack = holes << 20;
        trace.grow(1, 1, 1);
    }
    assert_eq!(trace.check(Leak).remarks[0], Remark::FillsHoles);
}

#[test]
fn counts_of_a_level_job_are_no_leak_wherever_in_a_step_they_fall() {
    let mut random = TestRng::from_seed(RngAlgorithm::ChaCha, &[0; 32]);
    let is_leak = |_: &u32| {
        // Counting starts in the third epoch, at any point of a step.
        let mut class = || {
            let first = i64::from(random.next_u32() % 3);
            let level = |epoch| if epoch < 3 { 0 } else { first + i64::from(random.next_u32() % 2) };
            Vec::from_iter((0..=10).map(level))
        };
        let levels = [512, 1024, 2048].map(|kib| (kib, class()));
        let classes = levels.each_ref().map(|(kib, levels)| (*kib, levels.as_slice()));
        Report::of(&counted(&classes, 0).build()).verdict == Leak
    };
    assert_eq!((0..2000).filter(is_leak).count(), 0);
}

/// Takes the MiB that a GPU's cache has reserved, and that the driver has beside it, at each epoch's end.
fn on_gpu(epochs: impl IntoIterator<Item = (u64, u64)>) -> TraceBuilder {
    let mut trace = TraceBuilder::with_heap();
    for (cached, unseen) in epochs {
        trace.span.devices = vec![DeviceUse {
            device: Some(1),
            live_bytes: 100 << 20,
            cached_bytes: cached << 20,
            job_bytes: Some((100 + cached + unseen) << 20),
            capacity_bytes: Some(2000 << 20),
            free_bytes: Some((1900 - cached - unseen) << 20),
            ..DeviceUse::default()
        }];
        trace.grow(1, 0, 0);
    }
    trace
}

#[test]
fn a_gpu_cache_that_grows_beside_flat_tensors_is_no_leak() {
    let report = on_gpu((1..=8).map(|epoch| (100 * epoch, 0))).check(Fragmentation);
    assert_eq!(report.findings[0].devices, [1]);
    assert_eq!((report.device_forecast.unwrap().epochs.round(), report.forecast.is_none()), (11.0, true));
    on_gpu((1..=12).map(|epoch| (100 * epoch.min(4), 0))).check(Bounded);
    on_gpu([(400, 0); 8]).check(Steady);
}

#[test]
fn an_old_reading_of_the_tensors_totals_does_not_show_that_they_are_flat() {
    let start =
        || TraceBuilder::with_sites([TestSite { pool: Pool::Device, ..TestSite::new("a.py", 1, "f", "") }]);
    let read = |trace: &mut TraceBuilder, gain, wait: i64| {
        trace.span.tensor_readings += 1;
        Report::of(&trace.epochs(1, &[gain]).epochs(wait as usize - 1, &[0]).build())
    };
    for (exact, wait) in [(100, 12), (100, 3), (6, 12), (6, 40), (0, 12)] {
        let (mut leaking, mut flat) = (start(), start());
        read(leaking.epochs(exact, &[16]), 9, wait);
        read(flat.epochs(exact, &[0]), 9, wait);
        // The first reading is a floor, so it lies below the level at an epoch's end.
        let reports = [-40, 0, 0, 0, 0, 0, 0].map(|offset| {
            (read(&mut leaking, 16 * wait + offset, wait).verdict, read(&mut flat, offset, wait).verdict)
        });
        let is_wrong = |&(leaking, flat): &(Verdict, Verdict)| leaking > Inconclusive || flat.is_harmful();
        assert!(!reports.iter().any(is_wrong) && reports[6] == (Leak, Steady), "{exact} {wait} {reports:?}");
    }
    assert_eq!(read(&mut start(), 0, 12).doubts, [Doubt::TooFewReadings]);
}

#[test]
fn a_gpu_cache_that_stays_unread_keeps_a_job_from_being_steady() {
    let mut trace = TraceBuilder::with_heap();
    trace.span.has_unread_cache = true;
    assert_eq!(trace.grow(8, 0, 0).check(Inconclusive).doubts, [Doubt::TensorsUnseen]);
    trace.span.has_unread_cache = false;
    trace.grow(2, 0, 0).check(Inconclusive);
    trace.grow(8, 0, 0).check(Steady);
}

#[test]
fn a_job_that_died_for_lack_of_gpu_memory_gets_no_forecast() {
    let oom =
        DeviceOom { pid: 1, stack: StackId::UNKNOWN, memory: Memory::Device, device: Some(1), bytes: 1 };
    for (ending, has_forecast) in [(Ending::Stopped, true), (Ending::JobEnded, false)] {
        let mut trace = on_gpu((1..=8).map(|epoch| (100 * epoch, 0)));
        let report = trace.push(Update::DeviceOom(oom)).push(Update::End(ending)).check(Fragmentation);
        assert_eq!(report.device_forecast.is_some(), has_forecast);
    }
}

#[test]
fn a_gpu_cache_that_follows_growing_peaks_is_not_fragmentation() {
    let trace = eight_epochs(0, 0, |trace| {
        let bytes = (trace.epoch.index + 1) * (100 << 20);
        trace.span.devices = vec![DeviceUse { cached_bytes: bytes, peak_bytes: bytes, ..Default::default() }];
    });
    assert_eq!(trace.check(Inconclusive).doubts[0], Doubt::RisingDevicePeaks);
}

#[test]
fn gpu_memory_that_only_nvml_sees_grow_is_a_doubt() {
    let report = on_gpu((1..=8).map(|epoch| (0, 50 * epoch))).check(Inconclusive);
    assert_eq!(report.doubts[0], Doubt::UnexplainedDeviceGrowth);
}

#[test]
fn a_program_that_a_python_job_runs_briefly_in_each_epoch_is_no_pile() {
    for (pid, is_lasting, verdict) in [(2, false, Steady), (2, true, Peak), (1, false, Peak)] {
        let mut trace = TraceBuilder::with_heap();
        trace.name([at_line(2, 1), (StackId(3), vec![python_frame("train.py", 1)])]);
        trace.span.processes.extend(is_lasting.then_some((pid, 1 << 20)));
        trace.epoch.piled_bytes = 40 << 20;
        for _ in 0..8 {
            trace.walk(0).epoch([Delta { pid, pool: Pool::Hint(Hint::AtPeak), ..gain(40) }]);
        }
        trace.check(verdict);
    }
}

#[test]
fn a_leak_keeps_its_rate_when_walks_catch_temporary_blocks_but_the_jobs_size_rises_evenly() {
    let mut trace = TraceBuilder::with_heap();
    trace.name([at_line(2, 1), at_line(3, 1)]).causes.allocator_slack = 20 << 20;
    trace.walk(0).epoch([]);
    let walked = [5, 5, 5, 5, 4, 6, 14, -1, 2, 15, 3, -2, 10, -2];
    for (walked, counted) in walked.into_iter().zip([4, 4, 3, 4, 3, 3, 3, -7, 5, 10, 4, -3, 4, 15]) {
        trace.causes.allocator_slack = trace.causes.allocator_slack.saturating_add_signed((5 - walked) * MIB);
        trace.walk(walked).epoch([gain(1), Delta { stack: StackId(3), ..gain(counted) }]);
    }
    let leaks = trace.check(Leak).findings.into_iter().filter(|it| it.verdict == Leak);
    let rate: i64 = leaks.map(|it| it.bytes_per_epoch).sum();
    assert!((4 * MIB..6 * MIB).contains(&rate), "{rate}");
}

#[test]
fn a_killed_job_is_never_steady_or_bounded() {
    for first in [0, 50] {
        let mut trace = TraceBuilder::with_heap();
        trace.grow(2, first, first).grow(8, 0, 0).push(Update::Killed(1));
        assert_eq!(trace.check(Inconclusive).doubts[0], Doubt::Killed);
    }
}

#[test]
fn what_a_job_frees_after_a_kill_does_not_hide_its_leak() {
    TraceBuilder::with_heap().grow(8, 4, 4).push(Update::Killed(2)).grow(1, -32, -32).check(Leak);
}

#[test]
fn early_intervals_do_not_speak_for_a_long_epoch() {
    TraceBuilder::with_heap().on(Clock::Interval).grow(6, 0, 0).ticks(30, 2).check(Leak);
}

#[test]
fn a_long_epoch_that_is_flat_proves_nothing() {
    TraceBuilder::with_heap().ticks(30, 0).check(Inconclusive);
}

#[test]
fn two_long_epochs_show_a_leak_but_not_a_ramp_that_is_released() {
    TraceBuilder::with_heap().ticks(9, 2).grow(1, 2, 2).ticks(9, 2).grow(1, 2, 2).check(Leak);
    TraceBuilder::with_heap().ticks(9, 2).grow(1, -18, -18).ticks(9, 2).check(Inconclusive);
}

#[test]
fn growth_in_another_allocators_heap_is_not_steady() {
    let trace = gaining(&[8; 8], 0, |causes| &mut causes.opaque_heap);
    assert_eq!(trace.check(Inconclusive).breakdown.causes[&PageKind::OpaqueHeap], 8 * MIB);
}

#[test]
fn growth_without_a_cause_is_a_doubt_in_a_job_of_any_size() {
    for size in [0, 200_000] {
        let mut trace = TraceBuilder::with_heap();
        trace.on(Clock::Interval).grow(1, size, size).on(Clock::Output);
        for _ in 0..8 {
            trace.causes.unclassified += 1 << 20;
            trace.grow(1, 0, 0);
        }
        trace.check(Inconclusive);
    }
}

#[test]
fn pages_of_unknown_origin_stay_unexplained() {
    let trace = eight_epochs(1, 1, |trace| trace.causes.unclassified += 3 << 20);
    let breakdown = trace.check(Leak).breakdown;
    let rates = [breakdown.growth, breakdown.causes[&PageKind::LiveHeap], breakdown.unexplained];
    assert_eq!(rates.map(|rate| (rate + 9) / MIB), [4, 1, 3]);
}

#[test]
fn readings_that_catch_the_next_epochs_work_do_not_add_to_an_exact_rate() {
    // Each reading has none, a quarter or all of the 2 MiB that the next epoch allocates.
    for pattern in 0..3u32.pow(7) {
        let mut trace = TraceBuilder::with_heap();
        for epoch in 0..7 {
            let early = [0, 1 << 19, 2 << 20][(pattern / 3u32.pow(epoch) % 3) as usize];
            trace.causes.live_heap = ((100 + 2 * u64::from(epoch)) << 20) + early;
            trace.grow(1, 2, 2);
        }
        assert_eq!(trace.check(Leak).harmful_growth(false), 2 * MIB, "pattern {pattern}");
    }
}

/// Each walk finds up to 8 MiB of the next step in the heap, and mappings gain `leak` MiB in each epoch.
fn in_mid_step(max_sample_bytes: u64, leak: u64) -> TraceBuilder {
    let mut trace = TraceBuilder::with_heap();
    trace.span.max_sample_bytes = max_sample_bytes;
    for in_flight in [8, -8, 0, 8, -4, -4] {
        trace.causes.mappings += leak << 20;
        trace.grow(1, 0, in_flight);
    }
    trace
}

#[test]
fn blocks_in_flight_blur_the_limit_only_where_a_leak_could_have_gone_unsampled() {
    let limit = |sample| in_mid_step(sample, 0).check(Steady).detection_limit.unwrap();
    assert!(limit(8 << 10) < MIB && limit(8 << 20) > 4 * MIB);
    assert_eq!(limit(0), limit(1 << 30), "an older recording does not say how it was sampled");
    assert_eq!(in_mid_step(8 << 10, 2).check(Leak).harmful_growth(false), 2 * MIB);
}

#[test]
fn heap_that_a_coarse_sample_falls_short_of_is_no_memory_that_was_reserved_earlier() {
    let causes = |sample| {
        let mut trace = TraceBuilder::with_heap();
        trace.span.max_sample_bytes = sample;
        Vec::from_iter(trace.grow(12, 6, 10).check(Leak).findings.iter().map(|it| it.cause))
    };
    assert_eq!(causes(8 << 10), [Cause::Allocations, Cause::Filling]);
    assert!(causes(8 << 20).iter().all(|&cause| cause == Cause::Allocations));
}

#[test]
fn the_size_of_the_heaps_blocks_tells_new_blocks_that_the_sample_missed_from_old_ones_that_fill() {
    for (new_blocks, expected) in [(4, Cause::Allocations), (0, Cause::Filling)] {
        let mut trace = TraceBuilder::with_heap();
        trace.span.max_sample_bytes = 16 << 20;
        for _ in 0..12 {
            trace.span.footprint.heap_block_bytes += new_blocks << 20;
            trace.grow(1, 0, 4);
        }
        let causes = Vec::from_iter(trace.check(Leak).findings.iter().map(|it| it.cause));
        assert_eq!(causes, [expected]);
    }
}

/// Returns the rates that are reported for lines which each leak so many blocks of 128 bytes per epoch, as shares
/// of the true rates. Their sample gets sparser, down to one block in 512.
fn sampled_rates(seed: u8, blocks: &[u32]) -> Vec<f64> {
    let mut rng = TestRng::from_seed(RngAlgorithm::ChaCha, &[seed; 32]);
    let mut trace = TraceBuilder::with_heap();
    trace.name((0..blocks.len() as u32).map(|at| at_line(stack_id(at).0, at + 1)));
    for epoch in 0..15 {
        let period = 32 << (epoch / 3);
        let delta = |(at, &count): (u32, &u32)| {
            let sampled = (0..count).filter(|_| rng.next_u32().is_multiple_of(period)).count() as i64;
            let estimate = sampled * i64::from(period);
            Delta { sampled: true, ..heap_delta(stack_id(at), 128 * estimate, estimate) }
        };
        let deltas = Vec::from_iter((0..).zip(blocks).map(delta));
        trace.span.max_sample_bytes = u64::from(128 * period);
        trace.causes.live_heap += 144 * u64::from(blocks.iter().sum::<u32>());
        trace.walk(0).epoch(deltas);
    }
    let findings = trace.check(Leak).findings;
    let share = |(found, &count): (&Finding, &u32)| found.bytes_per_epoch as f64 / f64::from(128 * count);
    findings.iter().zip(blocks).map(share).collect()
}

#[test]
fn the_luck_of_a_sample_is_not_taken_for_a_change_of_rate() {
    let errors = Vec::from_iter((0..100).map(|seed| (sampled_rates(seed, &[16_384])[0] - 1.0).abs()));
    let close = errors.iter().filter(|&&error| error < 0.02).count();
    assert!(close >= 90 && errors.iter().all(|&error| error < 0.2), "{errors:.3?}");
}

#[test]
fn sampled_leaks_share_the_growth_of_the_heap() {
    for seed in 0..20 {
        let rates = sampled_rates(seed, &[32_768, 8192]);
        assert!(rates.len() == 2 && rates.iter().all(|rate| (rate - 1.0).abs() < 0.2), "{seed}: {rates:?}");
    }
}

#[test]
fn a_last_walk_that_finds_the_holes_in_use_is_no_doubt_but_new_mappings_are() {
    for (in_heap, verdict) in [(true, Steady), (false, Inconclusive)] {
        let mut trace = TraceBuilder::with_heap();
        trace.causes.allocator_slack = 20 << 20;
        trace.grow(9, 0, 0);
        if in_heap {
            trace.causes.allocator_slack -= 16 << 20;
            trace.causes.live_heap += 16 << 20;
        } else {
            trace.causes.mappings += 16 << 20;
        }
        trace.grow(1, 0, 0).check(verdict);
    }
}

#[test]
fn the_last_walks_may_each_catch_more_of_the_temporary_blocks() {
    for (gains, verdict) in [([0, 16], Steady), ([8, 8], Steady), ([24, 24], Inconclusive)] {
        gaining(&[&[0; 20][..], &gains].concat(), 16, |causes| &mut causes.live_heap).check(verdict);
    }
}

#[test]
fn a_heap_that_settles_in_equal_steps_is_not_fragmenting() {
    // These are the holes of `examples/train.py` once its leak is fixed.
    gaining(&[8, 8, 8, 0, -23, 7, 0, 8, 0], 16, |causes| &mut causes.allocator_slack).check(Steady);
    gaining(&[10, 26, 8, 8, -22, 12, 0, 0, -18], 16, |causes| &mut causes.allocator_slack).check(Steady);
    for (gains, needed) in [(&[8, 8, 8, 0][..], 4), (&[10, 25, 8, 8, 8, 8], 3)] {
        let report = gaining(gains, 16, |causes| &mut causes.allocator_slack).check(Inconclusive);
        assert_eq!(report.doubts, [Doubt::TooEarly(Some(needed))]);
        assert_eq!(report.findings[0].cause, crate::report::Cause::Holes);
    }
}

#[test]
fn holes_are_fragmentation_once_they_have_risen_for_long_or_dwarf_the_temporary_blocks() {
    gaining(&[8; 8], 1000, |causes| &mut causes.allocator_slack).check(Fragmentation);
    gaining(&[48; 4], 16, |causes| &mut causes.allocator_slack).check(Fragmentation);
}

#[test]
fn of_two_growing_sites_the_one_whose_rate_ram_lacks_is_unwritten() {
    for (written, unwritten) in [(2, 9), (9, 2)] {
        let mut trace = TraceBuilder::with_heap();
        let unwritten = heap_delta(StackId::UNKNOWN, unwritten * MIB, 16 * unwritten);
        for _ in 1..=8 {
            trace.walk(written).epoch([gain(written), unwritten]);
        }
        assert_eq!(trace.check(Leak).findings[0].shares[0].0, StackId::FIRST);
    }
}

#[test]
fn three_walks_show_that_large_mappings_are_not_written_to() {
    let mut trace = TraceBuilder::with_heap();
    for (index, swing) in (1..).zip([90, -90, 90, -90, 90, -89]) {
        trace.causes.mappings += index << 16;
        trace.walk(swing).span.footprint.causes.take_if(|_| index % 3 != 0);
        trace.epoch([Delta { pool: Pool::Mapping, ..gain(8) }]);
    }
    assert!(matches!(trace.check(Steady).remarks[0], Remark::Unwritten(_)));
}

#[test]
fn mappings_that_leak_are_not_cleared_by_walks_that_missed_their_growth() {
    for walks in [&[][..], &[7, 8]] {
        let mut trace = TraceBuilder::with_heap();
        let Update::Snapshot(start) = &mut trace.updates[0] else { panic!() };
        start.footprint.causes = None;
        for index in 1..=18 {
            let mib = if index % 3 == 0 { 12 } else { 0 };
            trace.causes.mappings += (mib * MIB) as u64;
            trace.walk(0).span.footprint.causes.take_if(|_| !walks.contains(&index));
            trace.epoch([Delta { pool: Pool::Mapping, ..gain(mib) }]);
        }
        assert_eq!(trace.check(Leak).harmful_growth(false), 4 * MIB);
    }
}

#[test]
fn walks_that_have_stopped_cannot_clear_a_later_leak() {
    let mut trace = TraceBuilder::with_heap();
    trace.grow(8, 0, 0);
    for _ in 9..=24 {
        trace.walk(8).span.footprint.causes = None;
        trace.epoch([gain(8)]);
    }
    assert_eq!(trace.check(Leak).harmful_growth(false), 8 * MIB);
}

#[test]
fn a_heap_that_settles_in_a_few_steps_is_not_fragmentation() {
    let steps = [20, 0, 12, 0, 0, 9, 0, 0, 0, 15, 0, 0];
    gaining(&steps, 0, |causes| &mut causes.allocator_slack).check(Steady);
}

/// One cause gains each number of MiB in turn, while temporary blocks reach `temporary` MiB in each epoch.
fn gaining(steps: &[i64], temporary: i64, cause: fn(&mut Causes) -> &mut u64) -> TraceBuilder {
    let mut trace = TraceBuilder::with_heap();
    for step in steps {
        let level = cause(&mut trace.causes);
        *level = level.strict_add_signed(step * MIB);
        let at_peak = Delta { pool: Pool::Hint(Hint::AtPeak), ..gain(temporary) };
        trace.span.deltas.extend((temporary > 0).then_some(at_peak));
        trace.grow(1, 0, 0);
    }
    trace
}

#[test]
fn growth_that_races_the_end_of_each_epoch_is_still_regular() {
    for late in 0..1 << 11 {
        let level = |epoch: i64| 4 * (epoch - (late << 1 >> epoch & 1));
        let steps = Vec::from_iter((1..=12).map(|epoch| level(epoch) - level(epoch - 1)));
        gaining(&steps, 0, |causes| &mut causes.mappings).check(Leak);
    }
    let steps = [0, 8, 0, 8, 4, 0, 8, 0, 8, 4, 0, 8];
    gaining(&steps, 0, |causes| &mut causes.allocator_slack).check(Fragmentation);
    gaining(&steps, 0, |causes| &mut causes.copy_on_write).check(CopyOnWrite);
}

#[test]
fn pages_that_grow_at_every_third_epoch_are_a_leak() {
    let steps = [0, 0, 12].repeat(4);
    gaining(&steps, 0, |causes| &mut causes.thread_stacks).check(Leak);
    gaining(&steps, 0, |causes| &mut causes.mappings).check(Leak);
}

#[test]
fn the_interval_of_a_sampled_rate_allows_for_the_luck_of_the_draw() {
    let holds_the_rate = |&seed: &u8| {
        let mut rng = TestRng::from_seed(RngAlgorithm::ChaCha, &[seed; 32]);
        let mut trace = TraceBuilder::with_heap();
        for _ in 1..=20 {
            let live = 2 * i64::from(rng.next_u32().count_ones());
            trace.walk(32).epoch([Delta { sampled: true, ..gain(live) }]);
        }
        let [low, high] = trace.check(Leak).findings[0].bytes_per_epoch_interval.unwrap();
        (low..=high).contains(&(32 * MIB))
    };
    let right = (0..200).filter(holds_the_rate).count();
    assert!((185..200).contains(&right), "{right} of 200");
}

#[test]
fn a_workers_leak_into_inherited_heap_is_not_copy_on_write() {
    let trace = eight_epochs(8, 0, |trace| {
        trace.causes.copy_on_write += 8 << 20;
        trace.causes.allocator_slack += 6 << 20;
    });
    assert_eq!(trace.check(Leak).findings.len(), 1);
}

#[test]
fn pages_that_fill_count_in_a_job_of_any_size() {
    for size in [0, 200_000] {
        let mut trace = TraceBuilder::with_heap();
        trace.on(Clock::Interval).grow(1, size, size).on(Clock::Output).grow(6, 0, 2).check(Leak);
    }
}

/// A buffer of `size` MiB gains 8 MiB in each of 12 epochs, in a cgroup of 1,000 MiB.
fn filling(size: u64) -> TraceBuilder {
    let mut trace = TraceBuilder::with_heap();
    for filled_bytes in (1..=12).map(|epoch| epoch * (8 << 20)) {
        let free_bytes = (900 << 20) - filled_bytes;
        let footprint = &mut trace.span.footprint;
        footprint.headroom = Some(Headroom { limit: Limit::Cgroup, limit_bytes: 1000 << 20, free_bytes });
        footprint.buffers = Buffers { size_bytes: size << 20, resident_bytes: filled_bytes, filled_bytes };
        trace.grow(1, 0, 8);
    }
    trace
}

#[test]
fn a_buffer_is_bounded_if_its_ceiling_fits_and_has_a_forecast_if_not() {
    let fits = filling(800).check(Bounded);
    assert_eq!((fits.findings[0].ceiling_bytes, fits.forecast.is_none()), (Some(800 << 20), true));
    let too_large = filling(2000).check(Leak);
    assert_eq!(too_large.findings[0].ceiling_bytes, Some(2000 << 20));
    assert_eq!(too_large.forecast.unwrap().epochs as u64, (900 - 96) / 8);
}

#[test]
fn the_forecast_uses_the_current_rate_and_says_whether_the_plan_fits() {
    for (planned, finishes) in [(None, None), (Some(50), Some(true)), (Some(100), Some(false))] {
        let mut trace = TraceBuilder::with_heap();
        for index in 1..=38 {
            let mib = if index > 30 { 16 } else { 0 };
            trace.span.footprint = in_cgroup(trace.walk(mib).causes, 500 << 20);
            (trace.epoch.label, trace.epoch.planned) = (format!("Epoch {index}"), planned);
            trace.epoch([gain(mib)]);
        }
        let forecast = trace.check(Leak).forecast.unwrap();
        assert_eq!((forecast.epochs.round(), forecast.finishes), (17.0, finishes));
        let [earliest, latest] = forecast.epochs_interval;
        assert!((earliest..=latest).contains(&forecast.epochs));
    }
}

#[test]
fn a_leak_cannot_hide_behind_a_bounded_stack_on_its_line() {
    let site = TestSite::new("train.py", 1, "copy", "");
    let mut job = TraceBuilder::with_sites([site, TestSite { caller: "remember", ..site }]);
    let report = Report::of(&job.epochs(6, &[4, 80]).epochs(24, &[4, 0]).end());
    assert_eq!((report.verdict, report.findings[0].bytes_per_epoch), (Leak, 4 * MIB));
}

#[test]
fn a_late_import_is_start_up() {
    for (file, verdict) in [("<frozen importlib._bootstrap>", Steady), ("train.py", Inconclusive)] {
        let mut job = TraceBuilder::with_sites([TestSite::new(file, 1, "load", "")]);
        job.epochs(8, &[0]).epochs(1, &[60]).epochs(1, &[0]).push(Update::End(Ending::Done)).check(verdict);
    }
}

#[test]
fn blocks_in_flight_after_warm_up_are_no_doubt_but_two_steps_are() {
    for (changes, verdict) in [([13, 4, -2, -2, 0, -2, 3], Steady), ([0, 30, 0, 0, 0, 30, 0], Inconclusive)] {
        let mut trace = TraceBuilder::with_heap();
        changes.into_iter().fold(&mut trace, |trace, change| trace.grow(1, change, change)).check(verdict);
    }
}

/// The site also takes `turnover` MiB within each epoch, and gives it back.
fn churning(live: &[i64], resident: &[i64], turnover: i64) -> TraceBuilder {
    let mut trace = TraceBuilder::with_heap();
    for (&live, &resident) in live.iter().zip(resident) {
        let at_peak = heap_delta(StackId::FIRST, (turnover + live.max(0)) * MIB, 0);
        trace.walk(resident).epoch([gain(live), Delta { pool: Pool::Hint(Hint::AtPeak), ..at_peak }]);
    }
    trace
}

#[test]
fn a_rise_at_the_last_boundary_is_in_flight_only_at_a_site_that_turns_as_much_over() {
    let (caught, level) = ([18, -1, 1, -1, 0, 0, 7], [30, 0, 0, 0, 0, 0, 0]);
    churning(&caught, &level, 10).check(Steady);
    churning(&caught, &caught, 10).check(Steady);
    churning(&caught, &caught, 0).check(Inconclusive);
    let rising_already = [18, -1, 1, -1, 0, 7, 7];
    churning(&rising_already, &rising_already, 10).check(Inconclusive);
    let leaking = [6, 7, -1, 8, 7, 6, 7, 7];
    churning(&leaking, &leaking, 40).check(Leak);
}

#[test]
fn an_excused_leak_does_not_excuse_ram_that_grows_beside_it() {
    use crate::compare::gate::{GateOutcome, Policy, decide};

    for (resident, outcome) in [(2, GateOutcome::Passed), (9, GateOutcome::Failed)] {
        let baseline = Some(TraceBuilder::with_heap().grow(8, 2, 2).check(Leak));
        let timeline = TraceBuilder::with_heap().grow(8, 2, resident).end();
        let (report, policy) = (Report::of(&timeline), Policy { baseline, ..Policy::default() });
        assert_eq!((report.verdict, decide(&timeline, &report, &policy).outcome), (Leak, outcome));
    }
}

#[test]
fn the_largest_harmful_cause_gives_the_verdict() {
    let trace = eight_epochs(2, 2, |trace| {
        trace.causes.copy_on_write += 20 << 20;
        trace.span.footprint.page_cache_bytes += 500 << 20;
    });
    let verdicts = Vec::from_iter(trace.check(CopyOnWrite).findings.iter().map(|it| it.verdict));
    assert_eq!(verdicts, [CopyOnWrite, Leak, PageCache]);
}

#[test]
fn what_a_line_copies_once_at_the_start_is_no_share_of_the_rate() {
    let mut trace = TraceBuilder::with_heap();
    let (fork, read) = (100, 101);
    trace.name([fork, read].map(|id| at_line(id, id)));
    for index in 1..=12 {
        let copies = [(fork, if index == 1 { 200 * MIB } else { 0 }), (read, 12 * MIB)];
        trace.causes.copy_on_write += copies.iter().map(|&(_, bytes)| bytes as u64).sum::<u64>();
        let hint = |(id, bytes)| Delta::new(1, StackId(id), Pool::Hint(Hint::Copied), Amount::new(bytes, 1));
        trace.walk(0).epoch(copies.map(hint));
    }
    let findings = trace.check(CopyOnWrite).findings;
    let rates = findings.iter().map(|finding| (finding.stack[0].line, finding.bytes_per_epoch));
    assert_eq!(Vec::from_iter(rates), [(Some(read), 12 * MIB)]);
}

#[test]
fn refaults_with_stalls_are_thrashing() {
    let trace = eight_epochs(0, 0, |trace| {
        trace.span.footprint.refault_bytes += 64 << 20;
        trace.span.footprint.stalled_seconds += 0.3;
    });
    assert!(matches!(trace.check(Steady).remarks[0], Remark::Thrashing { .. }));
}

#[test]
fn estimates_that_stand_still_while_the_heap_grows_are_not_bounded() {
    let mut trace = TraceBuilder::with_heap();
    trace.span.overhead = Some(Overhead { estimated_since: Some(1.0), ..Overhead::default() });
    for counted in [24, 24, 0, 0, 0, 0] {
        trace.grow(1, 0, 0).grow(1, counted, 24);
    }
    trace.check(Inconclusive);
}

#[test]
fn a_site_that_gains_what_another_gives_up_leaks_only_if_their_sum_grows() {
    let sites = [TestSite::new("train.py", 1, "step", ""), TestSite::new("train.py", 2, "load", "")];
    for (gains, verdict) in [([10, -10], Steady), ([10, -8], Leak)] {
        assert_eq!(Report::of(&TraceBuilder::with_sites(sites).epochs(10, &gains).end()).verdict, verdict);
    }
}

#[test]
fn rates_per_hour_and_the_forecast_are_for_the_pace_without_tracing() {
    let [untraced, slowed] = [0.0, 3.0].map(|delay| {
        let mut trace = TraceBuilder::with_heap();
        for epoch in 1..=8 {
            trace.span.footprint = in_cgroup(trace.causes, 1 << 30);
            let delay_seconds = delay * f64::from(epoch);
            trace.span.overhead = Some(Overhead { delay_seconds, ..Overhead::default() });
            trace.lasting(1.0 + delay).grow(1, 4, 4);
        }
        let report = trace.check(Leak);
        (report.findings[0].bytes_per_hour / MIB, report.forecast.unwrap().seconds.round())
    });
    assert_eq!((slowed, untraced.0), (untraced, 4 * 3600));
}

#[test]
fn a_mapping_that_is_half_written_does_not_cancel_a_leak_of_objects_beside_it() {
    let mut trace = TraceBuilder::with_heap();
    trace.name([at_line(2, 1), at_line(3, 2)]);
    for _ in 0..8 {
        trace.causes.python_objects += 2 << 20;
        trace.causes.mappings += 2 << 20;
        let gains = [(2, Pool::Arena, 2), (3, Pool::Mapping, 4)];
        trace.walk(0).epoch(gains.map(|(id, pool, mib)| Delta { stack: StackId(id), pool, ..gain(mib) }));
    }
    let report = trace.check(Leak);
    let rate = |cause| report.findings.iter().find(|it| it.cause == cause).map(|it| it.bytes_per_epoch / MIB);
    assert_eq!([Cause::PythonObjects, Cause::Allocations].map(rate), [Some(2); 2], "{report:#?}");
}
