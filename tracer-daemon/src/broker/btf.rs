//! Finds the offsets of kernel struct members in BTF.
//!
//! aya keeps its own parser's members private, and Rust has no compile-time relocations for them.

use anyhow::{Context, Result, ensure};
use tracer_common::config::KernelLayout;

use crate::kernel_support;

const THREAD_POINTER: &str = if cfg!(target_arch = "aarch64") {
    "task_struct.thread.uw.tp_value"
} else {
    "task_struct.thread.fsbase"
};
const MAGIC: u32 = 0xeb9f;
const STRUCT: u32 = 4;
const UNION: u32 = 5;
const ENUM: u32 = 6;

struct Btf<'a> {
    /// The words of each type. Ids start at 1, so a type's index is its id less one.
    types: Vec<&'a [[u8; 4]]>,
    strings: &'a [u8],
}

fn word(words: &[[u8; 4]], index: usize) -> Option<u32> {
    words.get(index).map(|&word| u32::from_le_bytes(word))
}

fn kind(words: &[[u8; 4]]) -> Option<u32> {
    Some(word(words, 1)? >> 24 & 0x1f)
}

impl<'a> Btf<'a> {
    fn parse(data: &'a [u8]) -> Option<Self> {
        let header = |index| word(data.as_chunks().0, index).map(|value| value as usize);
        let section = |index| data.get(header(1)? + header(index)?..)?.get(..header(index + 1)?);
        let (mut rest, mut types) = (section(2)?.as_chunks().0, Vec::new());
        while !rest.is_empty() {
            let members = (word(rest, 1)? & 0xffff) as usize;
            // The number of words that follow a type's header depends on its kind, as in Linux's `uapi/linux/btf.h`.
            let extra = match kind(rest)? {
                1 | 14 | 17 => 1,
                3 => 3,
                STRUCT | UNION | 15 | 19 => 3 * members,
                ENUM | 13 => 2 * members,
                2 | 7..=12 | 16 | 18 => 0,
                // Kinds of unknown length come from a later kernel, which puts its own types last.
                _ => break,
            };
            let (this, next) = rest.split_at_checked(3 + extra)?;
            types.push(this);
            rest = next;
        }
        Some(Self { types, strings: section(4)? })
    }

    fn is_named(&self, offset: u32, name: &str) -> bool {
        let rest = self.strings.get(offset as usize..).and_then(|text| text.strip_prefix(name.as_bytes()));
        rest.is_some_and(|rest| rest.first() == Some(&0))
    }

    /// Finds the offset in bits and the type of a member, which may be inside an anonymous struct or union.
    fn member(&self, parent: &[[u8; 4]], name: &str) -> Option<(u32, &'a [[u8; 4]])> {
        if !matches!(kind(parent)?, STRUCT | UNION) {
            return None;
        }
        parent[3..].chunks(3).find_map(|member| {
            let (label, offset) = (word(member, 0)?, word(member, 2)? & 0xff_ffff);
            let own = *self.types.get((word(member, 1)? as usize).checked_sub(1)?)?;
            match label {
                0 => self.member(own, name).map(|(inner, found)| (offset + inner, found)),
                _ => self.is_named(label, name).then_some((offset, own)),
            }
        })
    }

    /// The value of an enum's member.
    fn constant(&self, name: &str) -> Option<u32> {
        let enums = self.types.iter().filter(|words| kind(words) == Some(ENUM));
        let mut members = enums.flat_map(|words| words[3..].chunks(2));
        word(members.find(|member| word(member, 0).is_some_and(|label| self.is_named(label, name)))?, 1)
    }

    /// The offset of `path`, such as `task_struct.thread.fsbase`.
    fn offset(&self, path: &str) -> Option<u32> {
        self.bit_offset(path).map(|bits| bits / 8)
    }

    fn bit_offset(&self, path: &str) -> Option<u32> {
        let mut names = path.split('.');
        let name = names.next()?;
        let named = |words: &&&[[u8; 4]]| {
            kind(words) == Some(STRUCT) && word(words, 0).is_some_and(|label| self.is_named(label, name))
        };
        let start = (0, *self.types.iter().find(named)?);
        let step = |(sum, parent), name| self.member(parent, name).map(|(offset, own)| (sum + offset, own));
        names.try_fold(start, step).map(|(offset, _)| offset)
    }
}

/// Checks that the running kernel has what the programs need, and reads its layout.
pub(crate) fn layout() -> Result<KernelLayout> {
    let data = kernel_support::read_btf()?;
    ensure!(
        word(data.as_chunks().0, 0).is_some_and(|magic| magic & 0xffff == MAGIC),
        "the kernel's BTF has the wrong magic"
    );
    let btf = Btf::parse(&data).context("the kernel's BTF is malformed")?;
    // The last of the programs' needs to arrive, in Linux 5.15, was a cookie for each probe.
    ensure!(
        btf.constant("BPF_FUNC_get_attach_cookie").is_some(),
        "this kernel is too old for leakline's probes, as it has no BPF cookies. `leakline run` names the line without \
         them; otherwise boot Linux 5.15 or later, or RHEL 9"
    );
    let bit_offset = |path| {
        btf.bit_offset(path)
            .with_context(|| format!("this kernel has no {path}; leakline needs an update for it"))
    };
    let offset = |path| bit_offset(path).map(|bits| bits / 8);
    let robust_list = match btf.offset("task_struct.futex.robust_list") {
        Some(offset) => offset,
        None if cfg!(target_arch = "aarch64") => offset("task_struct.robust_list")?,
        // Only the programs for AArch64 read this field.
        None => btf.offset("task_struct.robust_list").unwrap_or(0),
    };
    // A folio's order has moved twice. It began in the second `struct page`, of 64 bytes.
    let folio_order =
        btf.offset("folio._folio_order").or(btf.offset("page.compound_order").map(|it| 64 + it));
    Ok(KernelLayout {
        task_thread_pointer: offset(THREAD_POINTER)?,
        task_robust_list: robust_list,
        task_mm: offset("task_struct.mm")?,
        task_tgid: offset("task_struct.tgid")?,
        task_signal: offset("task_struct.signal")?,
        task_files: offset("task_struct.files")?,
        task_group_leader: offset("task_struct.group_leader")?,
        task_thread_pid: offset("task_struct.thread_pid")?,
        signal_live: offset("signal_struct.live")?,
        signal_flags: offset("signal_struct.flags")?,
        mm_start_stack: offset("mm_struct.start_stack")?,
        mm_brk: offset("mm_struct.brk")?,
        pid_level: offset("pid.level")?,
        pid_numbers: offset("pid.numbers")?,
        namespace_inode: offset("pid_namespace.ns.inum")?,
        files_fdt: offset("files_struct.fdt")?,
        fdtable_fd: offset("fdtable.fd")?,
        file_inode: offset("file.f_inode")?,
        inode_sb: offset("inode.i_sb")?,
        inode_rdev: offset("inode.i_rdev")?,
        sb_magic: offset("super_block.s_magic")?,
        signal_oom_mm: offset("signal_struct.oom_mm")?,
        page_mapping: offset("page.mapping")?,
        folio_order: folio_order.map_or_else(|| offset("folio._flags_1"), Ok)?,
        binprm_secureexec: bit_offset("linux_binprm.secureexec")?,
        head_bit: btf
            .constant("PG_head")
            .context("this kernel has no PG_head; leakline needs an update for it")?,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const STRINGS: &str = "\0task\0pid\0thread\0base\0flags\0PG_head\0";

    /// Makes the BTF of these types, followed by `more`:
    /// `struct task { int pid; union { int flags; struct { int pid, base; } thread; }; }` and `enum { PG_head = 6 }`.
    fn example(more: &[u32]) -> Vec<u8> {
        let name = |name: &str| STRINGS.find(&format!("\0{name}\0")).unwrap() as u32 + 1;
        let types: [&[u32]; 6] = [
            &[0, 1 << 24, 4, 32],
            &[0, STRUCT << 24 | 2, 8, name("pid"), 1, 0, name("base"), 1, 32],
            &[0, UNION << 24 | 2, 8, name("flags"), 1, 0, name("thread"), 2, 0],
            // With the top bit of the second word set, a member's offset also holds the width of a bit field.
            &[name("task"), 1 << 31 | STRUCT << 24 | 2, 16, name("pid"), 1, 3 << 24, 0, 3, 64],
            &[0, ENUM << 24 | 1, 4, name("PG_head"), 6],
            more,
        ];
        let length = 4 * types.concat().len() as u32;
        let words =
            [&[MAGIC | 1 << 16, 24, 0, length, length, STRINGS.len() as u32], &types.concat()[..]].concat();
        words.into_iter().flat_map(u32::to_le_bytes).chain(STRINGS.bytes()).collect()
    }

    #[test]
    fn members_are_found_through_structs_and_anonymous_unions_even_before_a_type_of_unknown_kind() {
        for data in [example(&[]), example(&[0, 31 << 24, 0, 7])] {
            let btf = Btf::parse(&data).unwrap();
            let found = ["task.pid", "task.flags", "task.thread.base"].map(|path| btf.offset(path));
            assert_eq!((found, btf.constant("PG_head")), ([Some(0), Some(8), Some(12)], Some(6)));
            let missing =
                ["task.base", "task.pi", "task.pid.base", "thread.base"].map(|path| btf.offset(path));
            assert_eq!((missing, btf.constant("PG")), ([None; 4], None));
        }
    }

    #[test]
    fn data_that_is_cut_short_is_refused() {
        let data = example(&[]);
        assert!((0..data.len()).all(|length| Btf::parse(&data[..length]).is_none()));
        assert!(Btf::parse(&example(&[0, STRUCT << 24 | 5, 8])).is_none());
    }
}
