//! Recordings that the release of format 1 (a061b27) made. outcomes.txt has what it said of them.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::build::read;
use crate::fixtures::replay;

fn folder(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/recording").join(name)
}

#[test]
fn each_opens_whole_with_the_same_verdicts_and_causes() {
    for line in fs::read_to_string(folder("format-1/outcomes.txt")).unwrap().lines() {
        let (name, due) = line.split_once(": ").unwrap();
        let file = |node| folder(&format!("format-1/{name}-node{node}.pcapng.gz"));
        let files: Vec<_> = (1..).map(file).take_while(|file| file.exists()).collect();
        let output = replay(&files, &["--json"]);
        let mut counts = BTreeMap::<_, u32>::new();
        output.outcomes().into_iter().for_each(|outcome| *counts.entry(outcome).or_default() += 1);
        let found =
            Vec::from_iter(counts.iter().map(|(outcome, count)| format!("{count} {outcome}")));
        assert_eq!((&*found.join(", "), &*output.stderr), (due, ""), "{name}");
    }
}

fn add_names(names: &mut BTreeSet<String>, path: &str, value: &Value) {
    match value {
        Value::Object(fields) => {
            fields.iter().for_each(|(name, it)| add_names(names, &format!("{path}/{name}"), it));
        }
        Value::Array(items) => items.iter().for_each(|it| add_names(names, path, it)),
        _ => _ = names.insert(path.to_owned()),
    }
}

/// A field that was renamed would read as its default, with no error. Names are only added here.
#[test]
fn no_wire_name_changes() {
    let mut names = BTreeSet::new();
    let files = ["fixtures", "format-1"].into_iter().flat_map(|it| folder(it).read_dir().unwrap());
    for file in files.map(|it| it.unwrap().path()).filter(|it| !it.ends_with("outcomes.txt")) {
        for entry in read(&fs::read(file).unwrap()).unwrap().0 {
            add_names(&mut names, "", &serde_json::to_value(entry.record).unwrap());
        }
    }
    insta::assert_snapshot!(Vec::from_iter(names).join("\n"));
}
