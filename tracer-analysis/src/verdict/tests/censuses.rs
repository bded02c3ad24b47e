//! Verdicts and holders for heaps that are only counted by size.

use std::ops::Range;

use super::*;
use crate::report::holder_queries;

/// The classes over which the leaks of these tests are spread.
const CLASSES: Range<u8> = 40..60;

fn counted_heap() -> TraceBuilder {
    let mut trace = TraceBuilder::with_heap();
    if let Update::Snapshot(snapshot) = &mut trace.updates[0] {
        snapshot.with_holders = true;
    }
    trace.span.overhead = Some(Overhead { estimated_since: Some(0.0), ..Overhead::default() });
    trace
}

fn counted(class: u8, bytes: i64) -> Delta {
    Delta { class: SizeClass(class), sampled: true, ..heap_delta(StackId::UNKNOWN, bytes, bytes >> 12) }
}

/// Returns a generator of what a step has in use when a census meets it, from 0 up to `most` bytes.
fn in_flight(seed: u8, most: i64) -> impl FnMut() -> i64 {
    let mut random = TestRng::from_seed(RngAlgorithm::ChaCha, &[seed; 32]);
    move || i64::from(random.next_u32()) % most
}

#[test]
fn a_leak_stays_a_leak_when_the_censuses_become_sparse() {
    for seed in 0..20 {
        let (mut trace, mut noise, mut level) = (counted_heap(), in_flight(seed, 6 * MIB), 0);
        for epoch in 1..=60 {
            // The budget for censuses runs out, and then pays for one in every nine epochs.
            trace.span.has_old_census = epoch > 50 && epoch % 9 != 0;
            let now = if trace.span.has_old_census { level } else { 4 * MIB * epoch + noise() };
            trace.walk(4).epoch([counted(50, now - std::mem::replace(&mut level, now))]);
        }
        let first = trace.check(Leak).findings.remove(0);
        assert!((first.bytes_per_epoch - 4 * MIB).abs() < MIB / 2, "{seed}: {first:#?}");
    }
}

/// Makes a leak of 4 MiB per epoch that is spread evenly over classes, beside a line that leaks 1 MiB. Each epoch has
/// a list of the bytes that a step has in use in each class.
fn spread_leak(in_use: impl Iterator<Item = Vec<i64>>) -> TraceBuilder {
    let (mut trace, mut before) = (counted_heap(), vec![0; CLASSES.len()]);
    let called = python_frame("/env/site-packages/jax/api.py", 1);
    trace.name([(StackId::FIRST, vec![called, python_frame("/job/train.py", 7)])]);
    let mut holes = in_flight(0, 96 * MIB);
    for now in in_use {
        let changes = Vec::from_iter(now.iter().zip(&before).map(|(now, before)| now - before));
        // A walk meets the step at another moment. Its blocks fill the heap's holes, so the job's size hides them.
        let holes = holes() as u64;
        trace.causes.live_heap = trace.causes.live_heap + trace.causes.allocator_slack - holes;
        trace.causes.allocator_slack = holes;
        let delta = |(class, change)| counted(class, 4 * MIB / CLASSES.len() as i64 + change);
        trace.walk(5).epoch(CLASSES.zip(changes).map(delta).chain([gain(1)]));
        before = now;
    }
    trace
}

#[test]
fn counts_that_are_only_likely_to_grow_get_the_firm_rate_of_the_jobs_size() {
    let in_use = [9, 1, 14, 3, 0, 12, 2, 15, 4, 11].map(|mib| vec![mib * MIB / 16; CLASSES.len()]);
    let report = spread_leak(in_use.into_iter()).check(Leak);
    let rate: i64 = report.findings.iter().filter(|it| it.verdict == Leak).map(|it| it.bytes_per_epoch).sum();
    assert!((rate - 5 * MIB).abs() < MIB / 2, "{rate}");
}

fn hold(trace: &mut TraceBuilder, classes: Range<u8>, path: &str) {
    let variable = Variable { path: path.into(), ..Variable::default() };
    for stack in classes.map(|class| StackId::for_class(SizeClass(class))) {
        let result = SearchResult::Held(Holder { variable: variable.clone(), ..Holder::default() }.into());
        trace.push(Update::Search(HolderSearch { pid: 1, stack, pool: Pool::Heap, is_early: false, result }));
    }
}

/// Makes a spread leak that shows only in the sum of its classes, since they take turns to have blocks in use.
fn leak_in_minor_classes() -> TraceBuilder {
    let in_use =
        |epoch: u8, class: u8| if epoch < 8 { [2, -2][usize::from(epoch + class) % 2] * MIB } else { 0 };
    spread_leak((1..=8).map(|epoch| CLASSES.map(|class| in_use(epoch, class)).collect()))
}

#[test]
fn a_spread_leak_gets_a_holder_only_if_one_variable_has_a_third_of_it() {
    for (first, second, expected) in [(40..47, 47..50, Some("first")), (40..46, 46..52, None)] {
        let mut trace = leak_in_minor_classes();
        hold(&mut trace, first, "first");
        hold(&mut trace, second, "second");
        let holder = trace.check(Leak).findings.remove(0).holder;
        assert_eq!(holder.as_ref().map(|it| it.variable.path.as_str()), expected);
    }
}

#[test]
fn the_classes_of_a_spread_leak_are_searched_until_its_holder_is_known() {
    let mut trace = leak_in_minor_classes();
    let classes = |trace: &TraceBuilder| {
        let queries = holder_queries::of(&trace.build()).into_iter();
        Vec::from_iter(queries.filter(|query| query.stack.class().is_some() && !query.is_early))
    };
    let queries = classes(&trace);
    assert_eq!(queries.len(), CLASSES.len());
    // A class may be held by the library that the job's other growth is in, but is not said to be made there.
    let HolderQuery { packages, line, made_in, .. } = &queries[0];
    assert_eq!((&packages[..], line.as_ref().unwrap().line, made_in), (&["jax".into()][..], Some(7), &None));
    hold(&mut trace, 40..50, "cache");
    assert_eq!(classes(&trace).len(), 10);
}

#[test]
fn holes_are_not_called_fragmentation_while_the_blocks_between_them_may_be_leaking() {
    for (gains, verdict) in [([0; 5], Fragmentation), ([3, 1, 4, 1, 3], Inconclusive), ([3; 5], Leak)] {
        let mut trace = counted_heap();
        for mib in gains {
            trace.causes.allocator_slack += 100 << 20;
            trace.walk(mib).epoch([counted(50, mib * MIB)]);
        }
        trace.check(verdict);
    }
}
