//! Replays raw events through the pipeline. No probe is loaded, so these tests need no privileges.

use tracer_common::event::{Call, Event, EventKind, flag};
use tracer_model::{Clock, Ending, Update};
use zerocopy::IntoBytes;

use super::config::{TraceConfig, TraceSetup};
use super::pipeline::Pipeline;
use crate::epochs::ClockChoice;
use crate::ipc::requests::User;
use crate::limits::self_limits::TableSizes;
use crate::process::root::RootProcess;
use crate::sources::record::Record;
use crate::spool;

/// No process has this PID, so nothing is read from `/proc` on its behalf.
const CHILD: u32 = 1 << 30;

/// The bytes of one record. A `pid` of 0 stands for the root.
fn event(pid: u32, kind: EventKind, address: u64, size: u64, flags: u16, payload: &str) -> Vec<u8> {
    let pid = if pid == 0 { std::os::unix::process::parent_id() } else { pid };
    let call = if kind == EventKind::Output { Call::None } else { Call::Malloc };
    let event = Event {
        kind,
        call,
        flags,
        stack_sample_log2: 0,
        row: 0,
        device: 0,
        pid,
        tid: pid,
        time_ns: 0,
        address,
        size,
    };
    [event.as_bytes(), payload.as_bytes()].concat()
}

fn alloc(pid: u32, address: u64, size: u64) -> Vec<u8> {
    event(pid, EventKind::Alloc, address, size, 0, "")
}

fn epoch(number: u32) -> Vec<u8> {
    let line = format!("Epoch {number}\n");
    event(0, EventKind::Output, 1, line.len() as u64, 0, &line)
}

/// Replays the records a second apart, as an exact trace of at most three epochs. Describes the updates that result.
fn replay(records: &[Vec<u8>]) -> Vec<String> {
    let (pid, root) = (std::os::unix::process::parent_id(), User::peer(0, 0, None));
    let mut config = TraceConfig {
        root: RootProcess::open(pid, &root).unwrap().0,
        client_pid: None,
        clock: ClockChoice::Output(tracer_model::epoch_pattern::EpochPattern::new(r"Epoch \d+").unwrap()),
        from_start: false,
        is_multi_node: false,
        epochs: Some(3),
        duration: None,
        allowance: None,
        sampler: None,
        with_holders: false,
    };
    let (writer, sizes) = (spool::Appender::temporary(), TableSizes::choose(pid, None, u64::MAX).unwrap());
    let setup = TraceSetup {
        id: String::new(),
        request: Vec::new(),
        salt: 0,
        block_sample_log2: 0,
        sizes,
        no_probes: None,
    };
    let spool = writer.spool.clone();
    let (mut pipeline, snapshot) = Pipeline::new(&mut config, None, &setup, writer, 0).unwrap();
    // With no source of events at all, the heap would be left to censuses.
    pipeline.tracker.job.expects_sampler = true;
    pipeline.tracker.add_process(pid, 0);
    pipeline.begin(snapshot, 0);
    for (second, bytes) in (1..).zip(records) {
        let mut record = Record::parse(bytes).unwrap();
        record.event.time_ns = second * 1_000_000_000;
        pipeline.handle(&record);
    }
    let ending = pipeline.ending.unwrap_or(Ending::Stopped);
    pipeline.close(records.len() as u64 * 1_000_000_000);
    pipeline.finish(ending);

    let mut follower = spool.follow().unwrap();
    let updates =
        std::iter::from_fn(|| leakline_proto::convert::decode(follower.try_next().unwrap()?).unwrap());
    let bytes = |span: tracer_model::Span| {
        span.deltas.iter().filter(|it| !it.pool.is_hint()).map(|it| it.amount.bytes).sum::<i64>()
    };
    let describe = |update| match update {
        Update::Epoch(epoch) if epoch.clock == Clock::Output => {
            Some(format!("{} {:?} {} s {:+}", epoch.index, epoch.label, epoch.seconds, bytes(epoch.span)))
        }
        Update::Tick(span) => Some(format!("tick {:+}", bytes(span))),
        Update::Killed(pid) => Some(format!("killed {}", if pid == CHILD { "child" } else { "root" })),
        Update::End(ending) => Some(format!("{ending:?}")),
        _ => None,
    };
    updates.filter_map(describe).collect()
}

#[test]
fn each_epoch_gets_the_blocks_that_it_kept_and_the_last_one_ends_the_trace() {
    let free = event(0, EventKind::Free, 0x2000, 0, 0, "");
    let records = [
        alloc(0, 0x1000, 1),
        epoch(1),
        alloc(0, 0x2000, 20),
        epoch(2),
        free,
        alloc(0, 0x3000, 300),
        epoch(3),
        epoch(4),
    ];
    let whole = [r#"1 "Epoch 1" 2 s +20"#, r#"2 "Epoch 2" 3 s +280"#, r#"3 "Epoch 3" 1 s +0"#, "Done"];
    assert_eq!(replay(&records), [&[r#"0 "" 2 s +1"#][..], &whole].concat());
}

#[test]
fn a_release_by_a_call_that_then_fails_is_undone() {
    let [free, restore] =
        [EventKind::Free, EventKind::Restore].map(|kind| event(0, kind, 0x1000, 0, flag::TENTATIVE, ""));
    assert_eq!(replay(&[alloc(0, 0x1000, 50), free, restore]), [r#"0 "" 3 s +50"#, "Stopped"]);
}

#[test]
fn what_a_killed_child_held_is_published_before_it_is_dropped() {
    let (fork, kill) =
        (event(0, EventKind::Fork, CHILD.into(), 0, 0, ""), event(CHILD, EventKind::Exit, 0, 1, 0, ""));
    let records =
        [alloc(0, 0x1000, 1), fork, alloc(CHILD, 0x1000, 700), kill, event(0, EventKind::Exit, 0, 0, 0, "")];
    assert_eq!(replay(&records), ["tick +701", "killed child", r#"0 "" 5 s +1"#, "JobEnded"]);
}
