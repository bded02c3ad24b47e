//! Packs the tests for a real GPU, so that a machine without Rust can run them.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use crate::shell::{Run, command, root, target_dir};
use crate::suite;

const MAX_BYTES: u64 = 50 << 20;
const FIXTURES: [&str; 4] = ["gpu/suite.py", "gpu/training.py", "gpu/blocks.c", "native/common.h"];

fn pack() -> Result<PathBuf> {
    suite::build()?;
    let (folder, mut bytes) = (target_dir().join("gpu-test"), 0);
    ["gpu", "native"].into_iter().try_for_each(|part| fs::create_dir_all(folder.join(part)))?;
    for name in FIXTURES {
        bytes += fs::copy(root().join("fixtures").join(name), folder.join(name))?;
    }
    for name in ["leakline", "leaklined"] {
        command("strip")
            .arg("-o")
            .arg(folder.join(name))
            .arg(target_dir().join("release").join(name))
            .run()?;
        bytes += folder.join(name).metadata()?.len();
    }
    ensure!(
        bytes < MAX_BYTES,
        "the GPU tests take {} MiB, and must stay under {}",
        bytes >> 20,
        MAX_BYTES >> 20
    );
    eprintln!(
        "Packed {} MiB. Elsewhere, copy {} and run `python3 gpu/suite.py .` in it.",
        bytes >> 20,
        folder.display()
    );
    Ok(folder)
}

pub(crate) fn test(python: &Path, only_packs: bool) -> Result<()> {
    let folder = pack()?;
    if only_packs { Ok(()) } else { command(python).arg(folder.join(FIXTURES[0])).arg(&folder).run() }
}
