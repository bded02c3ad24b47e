//! Finds the places in a library at which to probe its functions.

use tracer_common::event::{Call, cookie};
use tracer_model::frame_rank::short_name;

use crate::elf::{Module, debug, entry};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Probe {
    /// The file offset of an instruction at which the function's arguments, or its result, can be read.
    pub(crate) offset: u64,
    pub(crate) call: Call,
    /// See [`tracer_common::event::Event::row`].
    pub(crate) row: u8,
    /// Whether the kernel must single-step that instruction.
    pub(crate) is_stepped: bool,
}

impl Probe {
    /// Returns the offset, and the cookie that tells the kernel program the rest.
    pub(crate) fn point(self) -> (u64, u64) {
        let stepped = if self.is_stepped { cookie::STEPPED } else { 0 };
        (self.offset, self.call as u64 | u64::from(self.row) << cookie::ROW_SHIFT | stepped)
    }
}

/// Returns the address at which a function is cheapest to probe.
fn probe_point(module: &Module, name: &str) -> Option<u64> {
    let function = module.symbol(name)?;
    Some(function.start + module.code(&function).map_or(0, entry::cheapest_point))
}

pub(crate) fn probe(module: &Module, name: &str, call: Call) -> Option<Probe> {
    probes(module, [(probe_point(module, name)?, call)].into_iter()).pop()
}

pub(super) fn resolve<'a>(module: &Module, rows: impl Iterator<Item = &'a (&'a str, Call)>) -> Vec<Probe> {
    probes(module, rows.filter_map(|&(name, call)| Some((probe_point(module, name)?, call))))
}

/// Makes one probe per address, because many of the functions are aliases of one another.
pub(super) fn probes(module: &Module, functions: impl Iterator<Item = (u64, Call)>) -> Vec<Probe> {
    let probe = |(address, call)| {
        let (offset, code) = (module.file_offset(address)?, module.bytes_at(address)?);
        Some(Probe { offset, call, row: 0, is_stepped: entry::is_stepped(code) })
    };
    let mut probes: Vec<_> = functions.filter_map(probe).collect();
    probes.sort_by_key(|probe| probe.offset);
    probes.dedup_by_key(|probe| probe.offset);
    probes
}

/// Returns a probe for PyTorch's `Tensor.random_()` without a range, which little but a DataLoader calls.
pub(crate) fn loader_probes(module: &Module) -> Vec<Probe> {
    // The second name is from before PyTorch used `std::optional`.
    const NAMES: &[(&str, Call)] = &[
        ("_ZN2at6native7random_ERNS_6TensorESt8optionalINS_9GeneratorEE", Call::Seed),
        ("_ZN2at6native7random_ERNS_6TensorEN3c108optionalINS_9GeneratorEEE", Call::Seed),
    ];
    resolve(module, NAMES.iter())
}

/// Returns probes for the functions called `name`, and for the compiler's specialised copies of them.
pub(crate) fn epoch_probes(module: &Module, name: &str) -> Vec<Probe> {
    let last = name.rsplit("::").next().unwrap_or(name);
    let mut found = module.functions_mentioning(last);
    found.extend(debug::find(module).iter().flat_map(|debug| debug.functions_mentioning(last)));
    let matches = |raw: &str| {
        let (base, suffix) = raw.split_once('.').unwrap_or((raw, ""));
        let demangled = || cpp_demangle::Symbol::new(base).ok()?.demangle().ok();
        // `.cold` and `.part` are pieces that the function jumps to, not further entry points.
        !suffix.contains("cold")
            && !suffix.contains("part")
            && (base == name || demangled().is_some_and(|full| short_name(&full) == name))
    };
    probes(module, found.iter().filter(|(raw, _)| matches(raw)).map(|(_, code)| (code.start, Call::Epoch)))
}
