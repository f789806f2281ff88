//! The licences of the crates that end up in the binary.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use spdx::{Expression, ParseMode};

use crate::command::{Run, command};

/// Permissive ones only, since the binary is linked statically.
const ALLOWED: [&str; 7] =
    ["MIT", "Apache-2.0", "BSD-2-Clause", "BSD-3-Clause", "ISC", "Unicode-3.0", "Zlib"];
const NOTICE_FILES: [&str; 4] = ["licen", "copying", "copyright", "notice"];
const PREFACE: &str = "\
svctrace is built from the crates below, and from Rust's standard library (MIT OR Apache-2.0).
The static binary also holds the GNU C Library (LGPL-2.1-or-later). To link it with another
version of that library, build it from its source.
";

struct Crate {
    /// With its version.
    name: String,
    licence: String,
    folder: PathBuf,
}

pub fn check() -> Result<()> {
    let crates = linked()?;
    let refused = crates.iter().filter(|it| !is_allowed(&it.licence));
    let refused: Vec<_> = refused.map(|it| format!("{} ({})", it.name, it.licence)).collect();
    ensure!(refused.is_empty(), "these may not go into the binary: {}", refused.join(", "));
    println!("{} crates, each under one of {}", crates.len(), ALLOWED.join(", "));
    Ok(())
}

fn is_allowed(licence: &str) -> bool {
    Expression::parse_mode(licence, ParseMode::LAX).is_ok_and(|expression| {
        expression.evaluate(|it| it.license.id().is_some_and(|id| ALLOWED.contains(&id.name)))
    })
}

/// The list of crates, and then each of their licence texts once.
pub fn notices() -> Result<String> {
    let (mut list, mut texts) = (format!("{PREFACE}\n"), BTreeMap::<_, BTreeSet<_>>::new());
    for Crate { name, licence, folder } in linked()? {
        list += &format!("{name}: {licence}\n");
        for entry in fs::read_dir(folder)? {
            let path = entry?.path();
            let file = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
            if NOTICE_FILES.iter().any(|start| file.starts_with(start)) && path.is_file() {
                let text = String::from_utf8_lossy(&fs::read(path)?).trim_end().to_owned();
                texts.entry(text).or_default().insert(name.clone());
            }
        }
    }
    let sections = texts.into_iter().map(|(text, crates)| {
        format!("\n======== {}\n\n{text}\n", Vec::from_iter(crates).join(", "))
    });
    Ok(list + &sections.collect::<String>())
}

fn linked() -> Result<Vec<Crate>> {
    let mut crates = dependencies("tracer/Cargo.toml")?;
    crates.extend(dependencies("tracer-ebpf/Cargo.toml")?);
    crates.sort_by(|a, b| a.name.cmp(&b.name));
    crates.dedup_by(|a, b| a.name == b.name);
    Ok(crates)
}

/// `cargo tree` knows which are linked, and `cargo metadata` where they are.
fn dependencies(manifest: &str) -> Result<Vec<Crate>> {
    let cargo = |words: &str| {
        command("cargo")
            .args(words.split(' '))
            .args(["--locked", "--manifest-path", manifest])
            .read()
    };
    let tree = cargo("tree --edges normal,no-proc-macro --prefix none")?;
    let names: BTreeSet<_> = tree.lines().filter_map(|line| line.split(" (").next()).collect();
    let metadata = cargo("metadata --format-version 1 --filter-platform host-tuple")?;
    let metadata: Value = serde_json::from_str(&metadata)?;
    let packages = metadata["packages"].as_array().context("cargo lists no packages")?;
    let describe = |package: &Value| {
        let text = |key: &str| package[key].as_str().unwrap_or("none");
        Crate {
            name: format!("{} v{}", text("name"), text("version")),
            licence: text("license").into(),
            folder: Path::new(text("manifest_path")).with_file_name(""),
        }
    };
    let others = packages.iter().filter(|package| !package["source"].is_null()).map(describe);
    Ok(others.filter(|it| names.contains(&*it.name)).collect())
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_choice_needs_one_allowed_licence_and_a_conjunction_all() {
        for licence in ["MIT/Apache-2.0", "GPL-3.0-only OR MIT", "Apache-2.0 AND ISC"] {
            assert!(super::is_allowed(licence), "{licence}");
        }
        for licence in ["LGPL-2.1-or-later", "(MIT OR ISC) AND GPL-3.0-only", "none"] {
            assert!(!super::is_allowed(licence), "{licence}");
        }
    }
}
