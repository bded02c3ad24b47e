//! Runs the end-to-end tests on other kernels and processors, under QEMU.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use crate::arch::Arch;
use crate::shell::{Run, cargo, command, root, target_dir};
use crate::{suite, tools};

/// The tests that depend most on the kernel or the processor. Each takes about half a minute to emulate.
const DEFAULT_TESTS: &str = "probes:: harm::a_ harm::two harm::storms pages::a_worker pages::a_zeroed pages::files pages::shared \
    pages::the_ death::a_job_that death::on_limit_signals sampler::a_kill sampler::an_unruly sampler::native \
    stacks::a_threads stacks::cpp stacks::python_of holders::the_global in_vm:: isolation::a_jobs \
    isolation::nothing --skip harm::a_ring";
/// The packages that a guest of another architecture needs, since it cannot run the host's programs.
const USERLAND: &str = "base-files,base-passwd,bash,binutils,coreutils,dash,findutils,g++,gcc,grep,\
    libgoogle-perftools-dev,libjemalloc-dev,mount,musl-tools,procps,python3,sed,util-linux";

struct Vm {
    name: &'static str,
    arch: Arch,
    /// Debian's release, with the version of its Python.
    release: (&'static str, &'static str),
    /// What follows `linux-image-` in the name of the kernel's Debian package.
    kernel: &'static str,
    tests: &'static [&'static str],
}

const VMS: [Vm; 5] = {
    let (x86, arm) = (Arch::X86_64, Arch::AARCH64);
    let (bullseye, bookworm, trixie) = (("bullseye", "3.9"), ("bookworm", "3.11"), ("trixie", "3.13"));
    [
        Vm::new("linux-5.10", x86, bullseye, "amd64", &["old_kernel::"]),
        Vm::new("linux-6.1", x86, bookworm, "amd64", &[DEFAULT_TESTS]),
        Vm::new("linux-6.12", x86, trixie, "amd64", &[DEFAULT_TESTS]),
        Vm::new("arm-6.1", arm, bookworm, "arm64", &[DEFAULT_TESTS, "sampler::cpp frameworks::long"]),
        Vm::new("arm-6.12-16k", arm, trixie, "arm64-16k", &[DEFAULT_TESTS, "holders::on_3_13::functions"]),
    ]
};

/// Each word names a VM or filters tests. By default all VMs run, each with its own list of tests.
pub(crate) fn test(words: &[String]) -> Result<()> {
    let (names, filters): (Vec<_>, Vec<_>) =
        words.iter().map(String::as_str).partition(|word| VMS.iter().any(|vm| vm.name == *word));
    let mut failed = Vec::new();
    for vm in VMS.iter().filter(|vm| names.is_empty() || names.contains(&vm.name)) {
        let usual = Vec::from_iter(vm.tests.iter().flat_map(|tests| tests.split_whitespace()));
        if let Err(error) = vm.test(if filters.is_empty() { &usual } else { &filters }) {
            eprintln!("{}: {error:#}", vm.name);
            failed.push(vm.name);
        }
    }
    ensure!(failed.is_empty(), "the tests failed on {}", failed.join(" and "));
    Ok(())
}

impl Vm {
    const fn new(
        name: &'static str,
        arch: Arch,
        release: (&'static str, &'static str),
        kernel: &'static str,
        tests: &'static [&'static str],
    ) -> Self {
        Self { name, arch, release, kernel, tests }
    }

    fn test(&self, filters: &[&str]) -> Result<()> {
        let (arch, system) = (self.arch, self.install()?);
        let runner = [root().join("fixtures/vm/boot.sh"), arch.name.into(), system, target_dir()];
        let mut tests = suite::e2e_command(&runner.map(|path| path.display().to_string()));
        let (mut build, mut binaries, mut cache) =
            (cargo("build --locked --release"), target_dir(), tools::cache()?);
        if arch.is_cross() {
            arch.install_compiler()?;
            for cargo in [&mut build, &mut tests] {
                arch.set_target(cargo.env("CARGO_TARGET_DIR", arch.target_dir()), "std")?;
            }
            (binaries, cache) = (arch.target_dir().join(arch.target()), "/cache".into());
        }
        build.run()?;
        tests.env("LEAKLINE_CACHE", cache).env("LEAKLINE_BINARIES", binaries.join("release"));
        suite::run_tests(tests.env("RUST_TEST_THREADS", "1").args(["--", "--nocapture"]).args(filters), || ())
    }

    /// Installs QEMU, and unpacks the guest's packages.
    fn install(&self) -> Result<PathBuf> {
        let qemu = if self.arch == Arch::X86_64 { "qemu-system-x86" } else { "qemu-system-arm" };
        tools::debian_packages(&format!("cpio e2fsprogs kmod mmdebstrap {qemu} xz-utils"))?;
        let userland = if self.arch.is_cross() { USERLAND } else { "dash" };
        let packages = format!("--include=busybox-static,linux-image-{},{userland}", self.kernel);
        tools::cached(self.name, &packages, |folder| {
            let mut unpack = command("mmdebstrap");
            unpack.args(["--quiet", "--variant=extract", "--arch", self.arch.debian_name, &packages]);
            unpack.arg(self.release.0).arg(folder).run()?;
            let modules = "{ [ -e lib ] || ln -s usr/lib lib; } && /sbin/depmod -b . $(ls lib/modules)";
            command("sh").current_dir(folder).args(["-c", modules]).run()?;
            if self.arch.is_cross() { self.post_install(folder) } else { Ok(()) }
        })
    }

    /// Does what the packages' install scripts would have done, and sets up the tests' Python.
    fn post_install(&self, folder: &Path) -> Result<()> {
        symlink("gcc", folder.join("usr/bin/cc"))?;
        symlink("g++", folder.join("usr/bin/c++"))?;
        for file in ["passwd", "group"] {
            let master = folder.join(format!("usr/share/base-passwd/{file}.master"));
            fs::copy(master, folder.join("etc").join(file))?;
        }
        let version = self.release.1;
        fs::create_dir_all(folder.join(format!("cache/python-{version}/bin")))?;
        symlink("/usr/bin/python3", folder.join(format!("cache/python-{version}/bin/python")))?;
        if self.tests.concat().contains("frameworks::") {
            tools::cross_torch(self.arch.name, version, &folder.join("usr/lib/python3/dist-packages"))?;
            symlink(format!("python-{version}"), folder.join("cache/torch"))?;
        }
        let mut compile = command(tools::python(version)?);
        compile.args(["-m", "compileall", "-q"]).arg(folder.join(format!("usr/lib/python{version}"))).run()
    }
}
