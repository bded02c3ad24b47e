//! Builds the objects that the binaries embed. They are committed so that `cargo install` needs only stable
//! Rust, and a digest of their sources tells when they are stale.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Result, ensure};
use sha2::{Digest, Sha256};

use crate::arch::{Arch, build_std};
use crate::shell::{Run, cargo, path_with, root, target_dir};
use crate::tools;

/// Each build of the sampler: the suffix of its file name, and its cargo features.
const SAMPLERS: [(&str, &str); 2] = [("", ""), ("-operators", "operators")];
const STAMP: &str = "xtask/embedded.sha256";
const CRATES: [&str; 3] = ["tracer-common", "tracer-ebpf", "tracer-sampler"];

/// Encodes `flag` for `CARGO_ENCODED_RUSTFLAGS`, with flags that keep the builder's paths out of the object.
fn rustflags(flag: &str) -> Result<String> {
    let cargo_home =
        env::var_os("CARGO_HOME").map(PathBuf::from).or(env::home_dir().map(|h| h.join(".cargo")));
    let mut flags = format!("{flag}\x1f--remap-path-prefix={}=library", tools::rust_src()?.display());
    flags.extend(cargo_home.map(|home| format!("\x1f--remap-path-prefix={}=cargo", home.display())));
    Ok(flags)
}

fn object(arch: Arch) -> PathBuf {
    root().join(format!("tracer-daemon/bpf/{}.o", arch.name))
}

fn sampler(arch: Arch, suffix: &str) -> PathBuf {
    root().join(format!("tracer-cli/sampler/{}{suffix}.so", arch.name))
}

pub(crate) fn for_sampler(subcommand: &str, arch: Arch, features: &str) -> Result<Command> {
    let mut cargo = cargo(&format!("{subcommand} --package tracer-sampler --profile sampler --features"));
    cargo.arg(features).arg("--target-dir").arg(target_dir().join("sampler").join(arch.name));
    arch.set_target(&mut cargo, "core")?;
    cargo.env("CARGO_ENCODED_RUSTFLAGS", rustflags("-Cforce-unwind-tables=yes")?);
    Ok(cargo)
}

/// A cargo command for the kernel programs. It builds `core` too, which stable Rust lacks for their target.
pub(crate) fn for_kernel(subcommand: &str, arch: Arch) -> Result<Command> {
    let flags = rustflags(&format!("--cfg=bpf_target_arch=\"{}\"", arch.name))?;
    let mut cargo =
        cargo(&format!("{subcommand} --package tracer-ebpf --profile ebpf --target bpfel-unknown-none"));
    cargo.arg("--target-dir").arg(target_dir().join("bpf")).env("CARGO_ENCODED_RUSTFLAGS", flags);
    build_std(&mut cargo, "core")?;
    Ok(cargo)
}

pub(crate) fn build() -> Result<()> {
    let path = path_with(tools::bpf_linker()?)?;
    for arch in Arch::ALL {
        arch.install_compiler()?;
        for_kernel("build", arch)?.env("PATH", &path).run()?;
        fs::write(object(arch), fs::read(target_dir().join("bpf/bpfel-unknown-none/ebpf/tracer-ebpf"))?)?;
        for (suffix, features) in SAMPLERS {
            // Without libc, the sampler's symbols have no versions, so it loads beside any glibc or musl.
            // `-Bsymbolic-functions` keeps its calls of its own functions from going to a program's.
            // `norelro` and `--no-rosegment` leave fewer segments, each of which every process of a job must map.
            let linking = "-nostdlib -Wl,-Bsymbolic-functions -Wl,-z,norelro";
            let one_segment = (arch == Arch::X86_64).then_some("-Wl,--no-rosegment");
            let linking = linking.split(' ').chain(one_segment).map(|flag| format!("-Clink-arg={flag}"));
            for_sampler("rustc", arch, features)?.arg("--").args(linking).run()?;
            let built = format!("sampler/{}/{}/sampler/libtracer_sampler.so", arch.name, arch.target());
            fs::write(sampler(arch, suffix), fs::read(target_dir().join(built))?)?;
        }
    }
    Ok(fs::write(root().join(STAMP), stamp()?)?)
}

pub(crate) fn check_fresh() -> Result<()> {
    let recorded = fs::read_to_string(root().join(STAMP)).unwrap_or_default();
    ensure!(
        recorded == stamp()?,
        "the embedded objects were not built from this source; run `cargo xtask build-embedded`"
    );
    Ok(())
}

/// One digest of the objects and all their sources. File times would not do, since a clone loses them.
fn stamp() -> Result<String> {
    let mut files = Vec::new();
    for arch in Arch::ALL {
        files.push(object(arch));
        files.extend(SAMPLERS.map(|(suffix, _)| sampler(arch, suffix)));
    }
    for name in CRATES {
        files.push(root().join(name).join("Cargo.toml"));
        collect_sources(&root().join(name).join("src"), &mut files)?;
    }
    files.sort();
    let mut digest = Sha256::new();
    for file in files {
        digest.update(Sha256::digest(fs::read(file)?));
    }
    Ok(digest.finalize().iter().map(|byte| format!("{byte:02x}")).collect::<String>() + "\n")
}

fn collect_sources(folder: &Path, files: &mut Vec<PathBuf>) -> Result<()> {
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        if path.is_dir() {
            collect_sources(&path, files)?;
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            files.push(path);
        }
    }
    Ok(())
}
