//! Checks that this machine can trace, by making real probes fire in the daemon itself.

use std::hint::black_box;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use leakline_proto::v1::Check;
use tracer_common::config::ProbeSettings;
use tracer_common::event::{Call, EventKind};
use tracer_model::StackEnd;

use crate::broker::{btf, programs};
use crate::elf::unwind_rules;
use crate::ipc::requests::ProcessChange;
use crate::kernel_support;
use crate::libraries::allocators;
use crate::libraries::code_map::{CodeMap, Libraries};
use crate::libraries::probes::Probe;
use crate::process::view::FsView;
use crate::sources::kernel::Ring;
use crate::sources::record::Record;
use crate::stacks::unwind;

/// The size of the test's block. Nothing else in the daemon allocates this size.
const BLOCK: usize = 54_321;
/// The size of the test's mapping, which is as unusual, and a multiple of every page size.
const MAPPING: usize = 77 << 16;

/// Runs the checks in order, and stops at the first that fails.
pub(super) fn diagnose(single_uprobes: bool) -> Vec<Check> {
    let checks: [(&str, &dyn Fn() -> Result<String>); 3] = [
        ("kernel", &|| {
            btf::layout().map(|_| format!("Linux {}", rustix::system::uname().release().to_string_lossy()))
        }),
        ("privileges", &|| kernel_support::check_privileges().map(|()| "the daemon may place probes".into())),
        ("probes", &|| test_probes(single_uprobes)),
    ];
    let mut results: Vec<Check> = Vec::new();
    for (name, check) in checks {
        let outcome = check();
        let passed = outcome.is_ok();
        let detail = outcome.unwrap_or_else(|error| format!("{error:#}"));
        results.push(Check { name: name.into(), passed, detail });
        if !passed {
            break;
        }
    }
    results
}

/// Lists what `attach` would not see in any job on this machine.
pub(super) fn unseen_in_any_job() -> Vec<String> {
    let warning = format!("`attach` sees no heap in most containers: {}.", kernel_support::SECCOMP_BUG);
    Vec::from_iter(kernel_support::has_seccomp_bug().then_some(warning))
}

fn test_probes(single_uprobes: bool) -> Result<String> {
    let pid = std::process::id();
    let settings = ProbeSettings { ring_bytes: 16 << 20, ..ProbeSettings::default() };
    let (ring, mut maps, _, mut uprobes) = programs::load(settings, 1024, single_uprobes)?;
    let mut ring = Ring::map(ring)?;
    let view = FsView::of(pid).context("cannot read /proc; mount it")?;
    let code = Libraries::default().scan(pid, &Arc::new(view));
    let found = code.0.iter().find_map(|region| Some((&region.library.module, region.library.heap?)));
    let (module, heap) = found.context("cannot open the daemon's own libc through /proc/PID/map_files")?;
    ensure!(!kernel_support::hits_seccomp_bug(pid), kernel_support::SECCOMP_BUG);
    let points = Vec::from_iter(allocators::heap_probes(module, heap).into_iter().map(Probe::point));
    let _links = uprobes
        .attach(pid, module.file(), &points)
        .context("cannot place a uprobe; the kernel needs CONFIG_UPROBE_EVENTS")?;

    maps.add_process(pid);
    maps.change(pid, &ProcessChange { heap_probed: Some(true), ..ProcessChange::default() });
    drop(black_box(Vec::<u8>::with_capacity(BLOCK)));
    drop(memmap2::MmapMut::map_anon(MAPPING)?);
    maps.remove_process(pid);

    let (mut stack, mut mapped) = (None, false);
    while let Some(item) = ring.events.next() {
        let Some(record) = Record::parse(&item).filter(|record| record.event.kind == EventKind::Alloc) else {
            continue;
        };
        match (record.event.call, record.event.size as usize) {
            (Call::Malloc, BLOCK) => stack = unwind_own(&record, &code),
            (Call::Mmap, MAPPING) => mapped = true,
            _ => {}
        }
    }
    ensure!(
        mapped,
        "the tracepoint on mmap attached but did not fire. Sandboxes such as gVisor only imitate the kernel"
    );
    let (frames, end) = stack
        .context("the uprobe on malloc attached but did not fire. The file system may not support uprobes")?;
    ensure!(end == StackEnd::Root, "the probes fire, but a test stack ended after {frames} frames ({end:?})");
    Ok(format!("a malloc and an mmap were seen, and a stack of {frames} frames was unwound to its root"))
}

fn unwind_own(record: &Record<'_>, code: &CodeMap) -> Option<(usize, StackEnd)> {
    let mut frames = 0;
    let end = unwind::walk(&record.stack()?, |address, _| {
        frames += 1;
        let region = code.find(address).ok_or(StackEnd::UnknownCode)?;
        unwind_rules::compile(&region.library.module, address.wrapping_sub(region.bias))
            .ok_or(StackEnd::NoUnwindInfo)
    });
    Some((frames, end))
}
