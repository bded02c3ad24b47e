//! Writes recordings that no test could wait for, or that no job here could cause.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::Path;

use leakline_proto::{convert, recording};
use tracer_model::*;

const MIB: i64 = 1 << 20;
const LIBRARY_FRAMES: u32 = 20_000;
const DEPTH: u32 = 30;
/// Stacks that change in each epoch, beside the new ones.
const BUSY_STACKS: u32 = 40;

/// A job whose first stack leaks 1 MiB of RAM per epoch, and whose second leaks 2 MiB on a GPU.
/// Each of the others has a line of its own, and keeps a few bytes once; some also come and go.
pub struct Job {
    pub epochs: u32,
    pub stacks: u32,
    /// Goes before every name.
    pub prefix: &'static str,
}

impl Job {
    pub const LARGE: Self = Self { epochs: 10_000, stacks: 100_000, prefix: "" };

    fn name(&self, name: impl std::fmt::Display) -> Option<String> {
        Some(format!("{}{name}", self.prefix))
    }

    fn names(&self, id: u32) -> Update {
        let own = Frame {
            function: self.name(format_args!("step_{}", id % 1000)),
            file: self.name(format_args!("part_{}.py", id / 1000)),
            line: Some(id % 1000 + 1),
            source: self.name("kept.append(model(images))"),
            language: Language::Python,
            ..Frame::default()
        };
        let library =
            |depth: u32| FrameId(id.wrapping_mul(2_654_435_761).rotate_left(depth) % LIBRARY_FRAMES);
        let frames = (1..DEPTH).map(library).chain([FrameId(LIBRARY_FRAMES + id)]).collect();
        let stack = Stack {
            id: StackId(StackId::FIRST.0 + id),
            frames,
            end: StackEnd::Root,
            device: (id == 1).then_some(0),
        };
        Update::Names(vec![(FrameId(LIBRARY_FRAMES + id), own)], vec![stack])
    }

    fn epoch(&self, index: u32, new: std::ops::Range<u32>) -> Update {
        let delta = |id: u32, bytes: i64| Delta {
            pid: 1 + id % 2,
            stack: StackId(StackId::FIRST.0 + id),
            pool: if id == 1 { Pool::Device } else { Pool::Heap },
            class: SizeClass::NONE,
            amount: Amount { bytes, blocks: bytes.signum(), replaced: 0 },
            sampled: false,
        };
        let churn = (2..BUSY_STACKS.min(new.start))
            .map(|id| delta(id, if (index + id).is_multiple_of(2) { 1 << 16 } else { -1 << 16 }));
        let deltas = [delta(0, MIB), delta(1, 2 * MIB)].into_iter().chain(churn);
        let deltas = deltas.chain(new.filter(|&id| id > 1).map(|id| delta(id, 16 + i64::from(id % 16))));
        let live_bytes = u64::from(index) << 21;
        let gpu = DeviceUse {
            device: Some(0),
            live_bytes,
            cached_bytes: 8 << 20,
            peak_bytes: live_bytes + (4 << 20),
            capacity_bytes: Some(80 << 30),
            free_bytes: Some((80 << 30) - live_bytes),
            ..DeviceUse::default()
        };
        let footprint = footprint(index);
        let span = Span {
            end_seconds: f64::from(index),
            footprint,
            devices: vec![gpu],
            processes: vec![(1, footprint.host_bytes - (20 << 20)), (2, 20 << 20)],
            deltas: deltas.collect(),
            ..Span::default()
        };
        let label = self.name(format_args!("epoch {index}")).unwrap_or_default();
        Update::Epoch(Epoch {
            index: index.into(),
            label,
            clock: Clock::Output,
            seconds: 1.0,
            span,
            ..Epoch::default()
        })
    }

    pub fn write(&self, path: &Path) -> std::io::Result<()> {
        let mut file = BufWriter::new(File::create(path)?);
        file.write_all(&recording::header())?;
        let mut write = |update| file.write_all(&recording::record(&convert::encode(update)));
        let [host, command, role] =
            ["node1", "train.py", "worker 0"].map(|name| self.name(name).unwrap_or_default());
        write(Update::Snapshot(Snapshot {
            pid: 1,
            host,
            command: vec![command],
            footprint: footprint(0),
            ..Snapshot::default()
        }))?;
        write(Update::Member(Member { pid: 1, parent: 0, role: "main".into() }))?;
        write(Update::Member(Member { pid: 2, parent: 1, role }))?;
        for id in 0..LIBRARY_FRAMES {
            let function = self.name(format_args!("at::native::kernel_{id}<float>(at::Tensor const&)"));
            let frame =
                Frame { function, module: Some("/usr/lib/libtorch_cpu.so".into()), ..Frame::default() };
            write(Update::Names(vec![(FrameId(id), frame)], Vec::new()))?;
        }
        let each = self.stacks / self.epochs;
        for index in 0..self.epochs {
            (index * each..(index + 1) * each).try_for_each(|id| write(self.names(id)))?;
            write(self.epoch(index + 1, index * each..(index + 1) * each))?;
        }
        write(Update::End(Ending::Done))?;
        file.flush()
    }
}

fn footprint(epochs: u32) -> Footprint {
    let causes =
        Causes { live_heap: (100 + u64::from(epochs)) << 20, python_objects: 30 << 20, ..Causes::default() };
    let (host_bytes, limit_bytes) = (causes.host_bytes(), 16 << 30);
    let headroom = Some(Headroom { limit: Limit::Cgroup, limit_bytes, free_bytes: limit_bytes - host_bytes });
    Footprint { host_bytes, peak_bytes: host_bytes, headroom, causes: Some(causes), ..Footprint::default() }
}
