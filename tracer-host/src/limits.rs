//! Finds the limits on a process's memory, and how near it is to them.

use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use procfs::process::Process;
use rustix::fs::{Mode, OFlags, ResolveFlags};
use tracer_model::{Headroom, Limit, Pid};

use crate::stat_file::StatFile;

/// Cgroup v1 writes "no limit" as a number above this.
const UNLIMITED: u64 = 1 << 60;

/// The files of one version of the memory controller.
struct Controller {
    /// The file with the limit, then the file with the usage.
    memory: [&'static str; 2],
    swap: [&'static str; 2],
    /// Whether the `swap` files count RAM too.
    swap_includes_ram: bool,
    /// The lines of `memory.stat` that count what the kernel can reclaim.
    cache: &'static [&'static str],
    refaults: &'static str,
    /// The file that counts OOM kills.
    events: &'static str,
}

const V1: Controller = Controller {
    memory: ["memory.limit_in_bytes", "memory.usage_in_bytes"],
    swap: ["memory.memsw.limit_in_bytes", "memory.memsw.usage_in_bytes"],
    swap_includes_ram: true,
    cache: &["total_active_file", "total_inactive_file"],
    refaults: "total_workingset_refault_file",
    events: "memory.oom_control",
};
const V2: Controller = Controller {
    memory: ["memory.max", "memory.current"],
    swap: ["memory.swap.max", "memory.swap.current"],
    swap_includes_ram: false,
    cache: &["active_file", "inactive_file", "slab_reclaimable"],
    refaults: "workingset_refault_file",
    events: "memory.events",
};

/// The cgroups that limit one process's memory.
pub struct MemoryLimits {
    /// The process's memory cgroup, then that cgroup's ancestors.
    cgroups: Vec<PathBuf>,
    files: &'static Controller,
}

impl MemoryLimits {
    /// Finds the process's cgroups. Without them, the machine is its only limit.
    pub fn of(pid: Pid) -> Self {
        let (cgroups, files) = cgroups(pid).unwrap_or((Vec::new(), &V2));
        Self { cgroups, files }
    }

    /// Keeps only the cgroups that the calling process is in too.
    pub fn shared_with_self(mut self) -> Self {
        let own = Self::of(std::process::id());
        self.cgroups.retain(|folder| own.cgroups.contains(folder));
        self
    }

    /// Returns the limit that has the least room left.
    pub fn headroom(&self) -> Option<Headroom> {
        self.nearest(&StatFile::read("/proc/meminfo"))
    }

    fn nearest(&self, machine: &StatFile) -> Option<Headroom> {
        let swap_free = machine.kib(&["SwapFree:"]).unwrap_or(0);
        let swap_left = |folder: &PathBuf| self.left(folder, self.files.swap).map(|(_, left)| left);
        let swap_left = self.cgroups.iter().filter_map(swap_left).min().unwrap_or(u64::MAX);
        let in_cgroup = |folder: &PathBuf| {
            let (limit_bytes, left) = self.left(folder, self.files.memory)?;
            let cache = StatFile::read(folder.join("memory.stat")).sum(self.files.cache).unwrap_or(0);
            let left = match self.files.swap_includes_ram {
                true => (left + swap_free).min(swap_left),
                false => left + swap_free.min(swap_left),
            };
            Some(Headroom { limit: Limit::Cgroup, limit_bytes, free_bytes: left.saturating_add(cache) })
        };
        let in_machine = machine
            .kib(&["MemTotal:", "SwapTotal:"])
            .zip(machine.kib(&["MemAvailable:", "SwapFree:"]))
            .map(|(limit_bytes, free_bytes)| Headroom { limit: Limit::Machine, limit_bytes, free_bytes });
        self.cgroups.iter().filter_map(in_cgroup).chain(in_machine).min_by_key(|room| room.free_bytes)
    }

    /// Returns a cgroup's limit and the bytes left under it, or `None` if it has no limit.
    fn left(&self, folder: &Path, [limit, usage]: [&str; 2]) -> Option<(u64, u64)> {
        let limit = StatFile::read(folder.join(limit)).value().filter(|&limit| limit < UNLIMITED)?;
        Some((limit, limit.saturating_sub(StatFile::read(folder.join(usage)).value()?)))
    }

    fn in_own_cgroup(&self, file: &str) -> Option<StatFile> {
        self.cgroups.first().map(|folder| StatFile::read(folder.join(file)))
    }

    /// Counts the OOM kills in the process's cgroup or, if it has none, on the machine.
    pub fn oom_kills(&self) -> Option<u64> {
        let events = self.in_own_cgroup(self.files.events);
        events.unwrap_or_else(|| StatFile::read("/proc/vmstat")).sum(&["oom_kill"])
    }

    /// Returns the bytes of file pages that the cgroup has had to read again after their eviction.
    pub fn refault_bytes(&self) -> u64 {
        let pages = self.in_own_cgroup("memory.stat").and_then(|stat| stat.sum(&[self.files.refaults]));
        pages.unwrap_or(0).saturating_mul(rustix::param::page_size() as u64)
    }

    /// Returns the time for which the cgroup, or else the machine, has waited for memory.
    pub fn stalled_seconds(&self) -> f64 {
        let own = self.in_own_cgroup("memory.pressure").and_then(|pressure| pressure.stalled_seconds());
        own.or_else(|| StatFile::read("/proc/pressure/memory").stalled_seconds()).unwrap_or(0.0)
    }
}

/// Returns the room in the `/dev/shm` of a process whose root directory is `root`.
pub fn shm_headroom(root: impl AsFd) -> Option<Headroom> {
    let flags = OFlags::PATH | OFlags::CLOEXEC;
    let folder = rustix::fs::openat2(root, "dev/shm", flags, Mode::empty(), ResolveFlags::IN_ROOT);
    let stats = rustix::fs::fstatvfs(folder.ok()?).ok().filter(|stats| stats.f_blocks > 0)?;
    let [limit_bytes, free_bytes] =
        [stats.f_blocks, stats.f_bavail].map(|blocks| blocks.saturating_mul(stats.f_frsize));
    Some(Headroom { limit: Limit::DevShm, limit_bytes, free_bytes })
}

fn cgroups(pid: Pid) -> Option<(Vec<PathBuf>, &'static Controller)> {
    let groups = Process::new(crate::process::live_tid(pid) as i32).ok()?.cgroups().ok()?.0;
    let v1 = groups.iter().find(|group| group.controllers.iter().any(|name| name == "memory"));
    let group = v1.or(groups.iter().find(|group| group.hierarchy == 0))?;
    let mut mounts = Process::myself().ok()?.mountinfo().ok()?.into_iter().filter(|mount| match v1 {
        Some(_) => mount.fs_type == "cgroup" && mount.super_options.contains_key("memory"),
        None => mount.fs_type == "cgroup2",
    });
    let files = if v1.is_some() { &V1 } else { &V2 };
    mounts.find_map(|mount| {
        let within = Path::new(&group.pathname).strip_prefix(&mount.root).ok()?;
        let folders = within.ancestors().map(|folder| mount.mount_point.join(folder));
        Some((folders.filter(|folder| folder.join(files.memory[1]).exists()).collect(), files))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Writes the files of a cgroup and of its parent, and returns what is left of the nearest limit.
    fn left(files: &'static Controller, swap_kib: u64, contents: &[(&str, &str)]) -> (Limit, u64) {
        let parent = tempfile::tempdir().unwrap();
        std::fs::create_dir(parent.path().join("job")).unwrap();
        let machine = format!("MemTotal: 90 kB\nMemAvailable: 50 kB\nSwapFree: {swap_kib} kB\n");
        for (name, text) in contents.iter().chain(&[("meminfo", &machine[..])]) {
            std::fs::write(parent.path().join(name), text).unwrap();
        }
        let limits = MemoryLimits { cgroups: vec![parent.path().join("job"), parent.path().into()], files };
        let room = limits.nearest(&StatFile::read(parent.path().join("meminfo"))).unwrap();
        (room.limit, room.free_bytes)
    }

    #[test]
    fn a_parents_limit_counts_and_its_page_cache_is_free() {
        let files = [
            ("job/memory.max", "max\n"),
            ("job/memory.current", "100\n"),
            ("memory.max", "9000\n"),
            ("memory.current", "8000\n"),
            ("memory.stat", "anon 7000\nactive_file 300\ninactive_file 200\nshmem 500\n"),
        ];
        assert_eq!(left(&V2, 0, &files), (Limit::Cgroup, 1500));
        assert_eq!(left(&V2, 0, &files[..2]), (Limit::Machine, 50 << 10));
    }

    #[test]
    fn swap_counts_as_far_as_the_cgroup_may_use_it() {
        let v2 = [
            ("memory.max", "9000"),
            ("memory.current", "8000"),
            ("job/memory.swap.max", "700"),
            ("job/memory.swap.current", "200"),
        ];
        assert_eq!([left(&V2, 4, &v2).1, left(&V2, 4, &v2[..2]).1], [1500, 5096]);
        let v1 = [
            ("memory.limit_in_bytes", "9000"),
            ("memory.usage_in_bytes", "8000"),
            ("memory.memsw.limit_in_bytes", "9700"),
            ("memory.memsw.usage_in_bytes", "8200"),
            ("job/memory.limit_in_bytes", "9223372036854771712"),
            ("job/memory.usage_in_bytes", "1"),
        ];
        assert_eq!([left(&V1, 4, &v1).1, left(&V1, 0, &v1).1], [1500, 1000]);
    }
}
