//! `svctrace explain`, and the page of the docs that is made from the same text.

use std::fmt::Write;
use std::fs;

use engine::{FAMILIES, causes};

use super::{in_package, svctrace};

const MARKER: &str = "<!-- The rest is the text of `svctrace explain`. `INSTA_UPDATE=always cargo test` rewrites it. -->\n";

#[test]
fn every_cause_has_a_page_and_is_listed() {
    let (_, list) = svctrace(200, &["explain"]);
    for cause in causes() {
        let (status, page) = svctrace(80, &["explain", cause.name]);
        assert_eq!(status, 0);
        assert!(page.starts_with(cause.name) && page.contains("What to do"), "{page}");
        assert!(list.contains(&format!("  {} ", cause.name)), "{}", cause.name);
    }
    assert_eq!(svctrace(80, &["explain", "gremlins"]), (2, String::new()));
}

#[test]
fn the_docs_say_what_explain_says() {
    let path = in_package("../docs/causes.md");
    let page = fs::read_to_string(&path).unwrap();
    let (by_hand, _) = page.split_once(MARKER).unwrap();
    let mut due = format!("{by_hand}{MARKER}");
    for family in FAMILIES {
        writeln!(due, "\n## {}", family.name).unwrap();
        for cause in family.causes {
            let (first, rest) = cause.title.split_at(1);
            let first =
                if cause.title.starts_with("rp_") { first.into() } else { first.to_uppercase() };
            writeln!(due, "\n### {}\n\n{first}{rest}.\n", cause.name).unwrap();
            cause
                .page()
                .iter()
                .for_each(|(label, text)| writeln!(due, "- **{label}.** {text}").unwrap());
            assert!(
                by_hand.contains(&format!("`{}`", cause.name)),
                "the table lacks {}",
                cause.name
            );
        }
    }
    if std::env::var_os("INSTA_UPDATE").is_some_and(|mode| mode == "always") {
        fs::write(&path, &due).unwrap();
    }
    assert!(fs::read_to_string(&path).unwrap() == due, "docs/causes.md is out of date: {MARKER}");
}
