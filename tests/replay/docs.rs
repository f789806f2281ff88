//! docs/causes.md is made from the causes' own text, and from what the corpus shows of them.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::fs;

use engine::causes;

use crate::corpus::{self, KERNELS, Stream, folder};

const MARKER: &str = "<!-- `INSTA_UPDATE=always cargo test` rewrites the rest. -->\n";

type Reached = BTreeMap<(&'static str, &'static str), BTreeSet<&'static str>>;

/// The certainties that each cause reaches on each kernel.
fn reached() -> Reached {
    let of_lab = corpus::all().into_iter().map(|it| (it.kernel, it.streams()));
    let of_cluster = folder("kubernetes").read_dir().unwrap();
    let of_cluster = of_cluster.map(|file| ("local", vec![Stream::open(&[file.unwrap().path()])]));
    let mut reached = Reached::new();
    for (kernel, streams) in of_lab.chain(of_cluster) {
        for finding in streams.iter().flat_map(Stream::reports).flat_map(|it| it.findings) {
            reached.entry((finding.cause, kernel)).or_default().insert(finding.certainty.name());
        }
    }
    reached
}

#[test]
fn the_corpus_shows_every_cause_and_the_docs_say_how_surely() {
    let reached = reached();
    let mut due =
        format!("\n| Cause | {} |\n|---|---|---|---|---|\n", KERNELS.map(|it| it.1).join(" | "));
    for name in causes().iter().map(|cause| cause.name) {
        let cells = KERNELS.map(|(kernel, _)| match reached.get(&(name, kernel)) {
            Some(all) => Vec::from_iter(all.iter().rev().copied()).join(" or "),
            None => "-".into(),
        });
        assert_ne!(cells, ["-"; KERNELS.len()], "no recording shows {name}");
        writeln!(due, "| [`{name}`](#{name}) | {} |", cells.join(" | ")).unwrap();
    }
    for family in causes().chunk_by(|a, b| a.family == b.family) {
        writeln!(due, "\n## {}", family[0].family.name()).unwrap();
        for cause in family {
            let (first, rest) = cause.title.split_at(1);
            let is_name = cause.title.starts_with("rp_");
            let first = if is_name { first.into() } else { first.to_uppercase() };
            writeln!(due, "\n### {}\n\n{first}{rest}.\n", cause.name).unwrap();
            for (label, text) in cause.page() {
                writeln!(due, "- **{label}.** {text}").unwrap();
            }
        }
    }
    let path = folder("../../docs/causes.md");
    let page = fs::read_to_string(&path).unwrap();
    let (by_hand, made) = page.split_once(MARKER).unwrap();
    match std::env::var_os("INSTA_UPDATE").is_some_and(|mode| mode == "always") {
        true => fs::write(&path, format!("{by_hand}{MARKER}{due}")).unwrap(),
        false => assert!(made == due, "docs/causes.md is out of date: {MARKER}"),
    }
}
