//! A recording is someone else's file. No edit to it gets words of its own into a printed command.

use serde_json::Value;

use crate::build::*;
use crate::command::run;
use crate::fixtures::{ALL, fixture};

/// Every command of the JSON output, and every line that offers one.
fn commands(value: &Value, found: &mut Vec<String>) {
    match value {
        Value::Array(items) => items.iter().for_each(|item| commands(item, found)),
        Value::Object(fields) => fields.iter().for_each(|(field, value)| match &**field {
            "commands" | "list_command" | "remove_command" => found.push(value.to_string()),
            _ => commands(value, found),
        }),
        Value::String(line) if line.starts_with("list it with") => found.push(line.clone()),
        _ => {}
    }
}

/// The commands that are printed once `old` has been replaced throughout the files.
fn printed_after(name: &str, old: &str, new: &str) -> String {
    let folder = tempfile::tempdir().unwrap();
    let new = format!("{new:0$}", old.len());
    let edit = |(node, file): (usize, std::path::PathBuf)| {
        let mut bytes = std::fs::read(file).unwrap();
        for at in 0..bytes.len() {
            if bytes[at..].starts_with(old.as_bytes()) {
                bytes[at..at + old.len()].copy_from_slice(new.as_bytes());
            }
        }
        save(&folder, &node.to_string(), &bytes)
    };
    let files: Vec<_> = fixture(name).into_iter().enumerate().map(edit).collect();
    let output = run(&files.iter().map(|file| &**file).collect::<Vec<_>>(), &["--json"]);
    assert_eq!(output.status, 1, "{name}: {}", output.stderr);
    let mut found = Vec::new();
    commands(&output.flows().into(), &mut found);
    found.join("\n")
}

#[test]
fn the_commands_that_format_1_stored_are_not_printed() {
    for name in ALL {
        assert!(printed_after(name, "unchanged", "").contains("ip netns exec node"), "{name}");
        for (old, new) in [("ip netns exec", "reboot; echo"), ("iptables-nft -t", "reboot; echo")] {
            let printed = printed_after(name, old, new);
            assert!(!printed.contains("reboot"), "{name}: {printed}");
        }
    }
}

#[test]
fn a_name_does_not_become_an_option() {
    let printed = printed_after("no-endpoints", "KUBE-SERVICES", "-M/tmp/reboot");
    assert!(printed.contains("iptables-nft-save") && !printed.contains("reboot"), "{printed}");
}
