//! Creates a memory cgroup beneath the test's own cgroup, and removes it when dropped.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use super::dir::TestDir;
use super::environment::wait_until;

pub struct Cgroup {
    folder: PathBuf,
    is_v1: bool,
}

impl Cgroup {
    pub fn new(dir: &TestDir, limit: i64) -> Self {
        let own = fs::read_to_string("/proc/self/cgroup").unwrap();
        let path = |controllers| own.lines().find_map(|line| Some(line.split_once(controllers)?.1));
        let (mount, path) =
            path(":memory:").map_or_else(|| ("", path("0::").unwrap()), |path| ("memory", path));
        let name = dir.path("").file_name().unwrap().to_string_lossy().replace('.', "leakline-");
        let cgroup =
            Self { folder: format!("/sys/fs/cgroup/{mount}{path}/{name}").into(), is_v1: mount == "memory" };
        fs::create_dir(&cgroup.folder).unwrap();
        cgroup.limit(limit);
        cgroup
    }

    /// Sets the limit, and forbids swap.
    pub fn limit(&self, bytes: i64) {
        let (limit, swap) = match self.is_v1 {
            true => ("memory.limit_in_bytes", "memory.swappiness"),
            false => ("memory.max", "memory.swap.max"),
        };
        fs::write(self.folder.join(limit), bytes.to_string())
            .expect("the test's cgroup must delegate memory");
        let _ = fs::write(self.folder.join(swap), "0");
    }

    /// Returns the anonymous memory in use, which the kernel cannot reclaim without swap.
    pub fn anonymous_bytes(&self) -> i64 {
        let stat = fs::read_to_string(self.folder.join("memory.stat")).unwrap();
        let key = if self.is_v1 { "rss " } else { "anon " };
        stat.lines().find_map(|line| line.strip_prefix(key)).unwrap().parse().unwrap()
    }

    pub fn add(&self, pid: rustix::process::Pid) {
        fs::write(self.folder.join("cgroup.procs"), pid.as_raw_pid().to_string()).unwrap();
    }

    /// Returns a command that runs `command` inside this cgroup.
    pub fn wrap(&self, dir: &TestDir, command: &Command) -> Command {
        let mut shell = dir.command("sh", "-c");
        shell.arg(r#"echo $$ > "$0" && exec "$@""#).arg(self.folder.join("cgroup.procs"));
        shell.arg(command.get_program()).args(command.get_args());
        shell
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        wait_until("a cgroup to empty", || fs::remove_dir(&self.folder).ok());
    }
}
