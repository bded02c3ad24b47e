//! Checks that imports go in one direction only, and that no files import each other in a circle.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use anyhow::{Result, anyhow, ensure};

use crate::imports::{self, ModulePath};
use crate::shell::root;

/// Each crate's folder, the [`GUARDED`] crates that it may import, and its top-level modules from lowest to highest.
/// A module may import only the modules before it. A crate that lists none is only checked for circles.
const LAYERS: &[(&str, &str, &str)] = &[
    ("tracer-common", "", ""),
    ("tracer-ebpf", "tracer_common", ""),
    ("tracer-sampler", "tracer_common", ""),
    ("tracer-model", "", ""),
    ("tracer-host", "tracer_model", ""),
    ("proto", "tracer_model", ""),
    (
        "tracer-collect",
        "tracer_common tracer_model",
        "epochs estimates ledger overhead python_source stack_table",
    ),
    (
        "tracer-analysis",
        "tracer_model",
        "constants stats timeline series verdict report charts compare suspect",
    ),
    (
        "tracer-daemon",
        "aya leakline_proto tracer_analysis tracer_collect tracer_common tracer_host tracer_model",
        "error system ipc kernel_support limits process elf cpython libraries epochs sources measure job stacks spool \
         holder trace worker broker server",
    ),
    (
        "tracer-cli",
        "leakline_proto tracer_analysis tracer_common tracer_host tracer_model",
        "line_start terminal node launch args views screen files daemon session commands fuzzing",
    ),
    ("calibration", "leakline_proto tracer_analysis tracer_model", ""),
    ("xtask", "", ""),
];
/// The prefixes of the crates that may be imported only where [`LAYERS`] allows it.
const GUARDED: [&str; 3] = ["aya", "leakline", "tracer_"];

pub(crate) fn check() -> Result<()> {
    let mut problems = Vec::new();
    for &(folder, crates, layers) in LAYERS {
        let source = root().join(folder).join("src");
        let mut files = Vec::new();
        for path in glob::glob(&format!("{}/**/*.rs", glob::Pattern::escape(&source.to_string_lossy())))? {
            let path = path?;
            files.push((
                path.strip_prefix(&source)?.to_string_lossy().into_owned(),
                fs::read_to_string(&path)?,
            ));
        }
        ensure!(!files.is_empty(), "{folder} has no source files; remove it from LAYERS in {}", file!());
        problems.extend(check_crate(&files, crates, layers)?.iter().map(|it| format!("{folder}/src/{it}")));
    }
    ensure!(problems.is_empty(), "{}\nThe allowed directions are in {}.", problems.join("\n"), file!());
    Ok(())
}

/// Takes the path and the text of each file of one crate, and returns the problems.
fn check_crate(files: &[(String, String)], crates: &str, layers: &str) -> Result<Vec<String>> {
    // A `main.rs` beside a `lib.rs` is a crate of its own, and tests may import anything.
    let has_library = files.iter().any(|(path, _)| path == "lib.rs");
    let files = files.iter().filter(|(path, _)| {
        !(has_library && path == "main.rs" || path.ends_with("tests.rs") || path.contains("/tests/"))
    });
    let modules: BTreeMap<ModulePath, _> = files.map(|file| (imports::module_of(&file.0), file)).collect();
    let layer =
        |module: &ModulePath| layers.split(' ').position(|name| module.first().is_some_and(|it| it == name));
    let (mut problems, mut graph) = (BTreeSet::new(), BTreeMap::<&str, BTreeSet<&str>>::new());
    for (module, (file, text)) in &modules {
        if !layers.is_empty() && !module.is_empty() && layer(module).is_none() {
            problems.insert(format!("{file} is in no layer. Add `{}` to LAYERS.", module[0]));
        }
        for path in imports::paths(text.parse().map_err(|error| anyhow!("{file}: {error}"))?) {
            let name = path[0].as_str();
            if GUARDED.iter().any(|it| name.starts_with(it))
                && !name.starts_with("aya_")
                && !crates.split(' ').any(|it| it == name)
            {
                problems.insert(format!("{file} must not import the crate {name}."));
            }
            let Some((target, (other, _))) = imports::resolve(&path, module, &modules) else { continue };
            if layer(module).zip(layer(target)).is_some_and(|(own, imported)| own < imported) {
                problems.insert(format!("{file} must not import {other}, which is in a higher layer."));
            }
            graph.entry(file).or_default().extend((file != other).then_some(other.as_str()));
        }
    }
    let mut done = BTreeSet::new();
    let circle = graph.keys().find_map(|file| find_circle(&graph, &mut vec![file], &mut done));
    problems.extend(circle.map(|files| format!("{} is a circle of imports.", files.join(" -> "))));
    Ok(problems.into_iter().collect())
}

/// Searches depth-first from the last file of `path`. The files in `done` are known to lead to no circle.
fn find_circle<'a>(
    graph: &BTreeMap<&str, BTreeSet<&'a str>>,
    path: &mut Vec<&'a str>,
    done: &mut BTreeSet<&'a str>,
) -> Option<Vec<&'a str>> {
    for &next in graph.get(path.last()?).into_iter().flatten() {
        if let Some(start) = path.iter().position(|&file| file == next) {
            return Some([&path[start..], &[next]].concat());
        }
        path.push(next);
        if let Some(circle) = (!done.contains(next)).then(|| find_circle(graph, path, done)).flatten() {
            return Some(circle);
        }
        done.extend(path.pop());
    }
    None
}

#[cfg(test)]
mod tests {
    /// Checks a crate whose layers are `low` and `high`, and which may import `tracer_model`.
    fn check(files: &[(&str, &str)]) -> Vec<String> {
        let files = Vec::from_iter(files.iter().map(|&(path, text)| (path.into(), text.into())));
        super::check_crate(&files, "tracer_model", "low high").unwrap()
    }

    #[test]
    fn imports_from_lower_layers_pass_and_so_do_comments_strings_and_tests() {
        let low = "// crate::high::A\nconst B: &str = \"crate::high::A\"; #[cfg(test)] mod tests { use crate::high::A; }";
        let high = "use crate::low::B; use tracer_model::Pid;";
        assert_eq!(
            check(&[("lib.rs", "mod low; pub use high::A;"), ("low.rs", low), ("high.rs", high)]),
            [""; 0]
        );
    }

    #[test]
    fn a_circle_fails_however_its_imports_are_written() {
        let files = [
            ("low/mod.rs", "mod a; mod b; pub use a::A;"),
            ("low/a.rs", "use crate::{low::{b::{self, B}}};"),
            ("low/b.rs", "fn f() { println!(\"{}\", super::C); }"),
        ];
        assert_eq!(check(&files), ["low/a.rs -> low/b.rs -> low/mod.rs -> low/a.rs is a circle of imports."]);
    }

    #[test]
    fn an_import_from_a_higher_layer_or_a_forbidden_crate_fails() {
        let problems = check(&[
            ("low.rs", "use crate::high::A;"),
            ("high.rs", "use tracer_collect::B;"),
            ("new.rs", ""),
        ]);
        let expected = [
            "high.rs must not import the crate tracer_collect.",
            "low.rs must not import high.rs, which is in a higher layer.",
            "new.rs is in no layer. Add `new` to LAYERS.",
        ];
        assert_eq!(problems, expected);
    }
}
