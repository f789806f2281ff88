//! Other people's text stays text. Every name in the founding reports is given a hostile ending.

use std::path::PathBuf;
use std::process::Command;

use events::text::printable;
use events::{Entry, Record};
use serde_json::Value;
use tempfile::TempDir;

use crate::browser::Browser;
use crate::build::*;
use crate::command::shell;
use crate::fixtures::{ALL, fixture, replay};

const MARK: &str = "[2J";
const HOSTILE: &str = "\x1b[2J\r\n\u{9b}\u{202e}'\";$(>ran)`>ran`;>ran;</script><img src=x>";
/// The fields of records that hold what a device, pod, process, program or rule is called.
const NAMES: [&str; 7] = ["name", "node", "kernel", "comment", "text", "driver", "chain"];

fn spoil(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(spoil),
        Value::Object(fields) => fields.iter_mut().for_each(|(field, value)| match value {
            Value::String(text) if NAMES.contains(&&**field) => text.push_str(HOSTILE),
            _ => spoil(value),
        }),
        _ => {}
    }
}

fn spoiled(mut entry: Entry) -> Entry {
    if let Record::Observation(seen) = &mut entry.record {
        let seen = std::sync::Arc::make_mut(seen);
        if !seen.device.name.is_empty() {
            seen.device.name.push_str(HOSTILE);
        }
        // As long as the label that it replaces.
        let mut bytes = seen.bytes.to_vec();
        if let Some(at) = bytes.windows(7).position(|label| label == b"default") {
            bytes[at..at + 7].copy_from_slice(b"\x1b[2J<b>");
        }
        seen.bytes = bytes.into();
    } else {
        let mut value = serde_json::to_value(&entry.record).unwrap();
        spoil(&mut value);
        entry.record = serde_json::from_value(value).unwrap();
    }
    entry
}

fn hostile_copy(folder: &TempDir, name: &str) -> Vec<PathBuf> {
    let copy = |(node, file): (usize, PathBuf)| {
        let entries = read(&std::fs::read(file).unwrap()).unwrap().0;
        let entries: Vec<_> = entries.into_iter().map(spoiled).collect();
        save(folder, &format!("{name}{node}"), &record(&entries))
    };
    fixture(name).into_iter().enumerate().map(copy).collect()
}

fn assert_is_only_text(output: &str) {
    assert!(output.contains(MARK), "the hostile text is not shown:\n{output}");
    for line in output.split('\n') {
        assert_eq!(printable(line), line);
    }
}

#[test]
fn in_the_terminal_and_in_json() {
    let folder = tempfile::tempdir().unwrap();
    for name in ALL {
        let files = hostile_copy(&folder, name);
        assert_is_only_text(&replay(&files, &[]).stdout);
        assert_is_only_text(&replay(&files, &["--timelines"]).stdout);
        assert_is_only_text(&replay(&files, &["--device=none", "-w", "/dev/null"]).stderr);
        let json = replay(&files, &["--json"]);
        assert_is_only_text(&json.stdout);
        assert!(json.flows()[0]["timeline"][0]["node"].as_str().unwrap().ends_with(HOSTILE));
    }
}

#[test]
#[ignore = "needs bash"]
fn in_printed_commands() {
    let folder = tempfile::tempdir().unwrap();
    let mut quoted = 0;
    for flow in
        ALL.iter().flat_map(|name| replay(&hostile_copy(&folder, name), &["--json"]).flows())
    {
        for command in flow["findings"][0]["commands"].as_array().into_iter().flatten() {
            // With no PATH, no program runs; the shell only expands the words.
            let mut bash = Command::new("/bin/bash");
            bash.args(["-c", command.as_str().unwrap()]).env("PATH", "/nowhere");
            assert_eq!(bash.current_dir(&folder).output().unwrap().status.code(), Some(127));
            assert!(!folder.path().join("ran").exists(), "{command}");
            quoted += usize::from(command.as_str().unwrap().contains(MARK));
        }
    }
    assert!(quoted > 0, "no command names anything");
}

#[test]
#[ignore = "needs tshark"]
fn in_what_wireshark_shows() {
    let folder = tempfile::tempdir().unwrap();
    hostile_copy(&folder, "bridged-reply");
    let script = "$0 read bridged-reply0 -w out >/dev/null; tshark -r out -T json \
        -e frame.comment -e frame.interface_name -e frame.interface_description";
    let packets: Vec<Value> = serde_json::from_str(&shell(folder.path(), script).stdout).unwrap();
    let fields =
        packets.iter().flat_map(|it| it["_source"]["layers"].as_object().unwrap().values());
    let texts: Vec<_> = fields.map(|values| values[0].as_str().unwrap()).collect();
    assert!(texts.iter().all(|text| printable(text) == *text), "{texts:?}");
    assert!(texts.iter().any(|text| text.contains("FAILED") && text.contains(MARK)));
}

#[test]
#[ignore = "needs a browser"]
fn in_the_page() {
    let folder = tempfile::tempdir().unwrap();
    let page = folder.path().join("page.html");
    replay(&hostile_copy(&folder, "tunnel-checksum"), &["--html", page.to_str().unwrap()]);
    assert_is_only_text(&std::fs::read_to_string(&page).unwrap());
    let mut browser = Browser::showing(&page);
    assert_eq!(browser.evaluate("document.querySelectorAll('img, script').length"), 1);
    assert_eq!(browser.evaluate("document.body.innerText.includes('</script><img src=x>')"), true);
}
