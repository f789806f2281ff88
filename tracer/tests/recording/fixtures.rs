//! Recordings that the lab made, most of the founding reports. Every release must read these files.

use std::path::{Path, PathBuf};

use tempfile::TempDir;

use crate::build::*;
use crate::command::{Output, run};

pub const ALL: [&str; 5] =
    ["bridged-reply", "tunnel-checksum", "node-port", "node-local-dns", "no-endpoints"];

/// The recording of each of its nodes.
pub fn fixture(name: &str) -> Vec<PathBuf> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/recording/fixtures");
    let file = |node| folder.join(format!("{name}-node{node}.pcapng"));
    (1..).map(file).take_while(|file| file.exists()).collect()
}

pub fn replay(files: &[PathBuf], options: &[&str]) -> Output {
    run(&files.iter().map(PathBuf::as_path).collect::<Vec<_>>(), options)
}

fn troubles(output: &Output) -> Vec<String> {
    output.outcomes().into_iter().filter(|outcome| outcome != "ok").collect()
}

/// Saves what the options choose, and returns the file.
fn subset(folder: &TempDir, files: &[PathBuf], options: &[&str]) -> PathBuf {
    let file = folder.path().join(format!("subset{}", folder.path().read_dir().unwrap().count()));
    let output = replay(files, &[options, &["-w", file.to_str().unwrap()]].concat());
    assert!(output.status < 2, "{}", output.stderr);
    file
}

#[test]
fn each_founding_report_gets_its_cause() {
    let causes = [
        ("reply-bridged-past-nat", "bridge-nf-call-iptables=1"),
        ("tunnel-inner-checksum", "tx-checksum-ip-generic off"),
        ("tunnel-inner-checksum", "tx-checksum-ip-generic off"),
        ("tc-drop", "169.254."),
        ("service-no-endpoints", "kube-system/kube-dns:dns"),
    ];
    for (name, (cause, words)) in ALL.into_iter().zip(causes) {
        let output = replay(&fixture(name), &["--json"]);
        assert_eq!((output.status, output.stderr.as_str()), (1, ""), "{name}");
        assert_eq!(troubles(&output), [format!("failed {cause}")], "{name}");
        let failed = output.flows().into_iter().find(|flow| flow["verdict"] == "failed").unwrap();
        assert_eq!(failed["findings"][0]["certainty"], "proven", "{name}");
        assert!(failed["findings"][0].to_string().contains(words), "{name}: {failed}");
    }
}

/// The founding reports' observations are all MessagePack, and most of these are not.
#[test]
fn observations_in_short_form_are_read() {
    let output = replay(&fixture("queue-denies"), &["--json"]);
    assert_eq!(output.outcomes(), ["failed netfilter-queue-drop", "ok"]);
    let timeline = output.flows()[1]["timeline"].to_string();
    for words in ["lxcf1c", "to 10.132.196.144:17473", "new conntrack entry", "a listener"] {
        assert!(timeline.contains(words), "{words} should be in {timeline}");
    }
}

#[test]
fn the_order_of_the_files_does_not_change_the_findings() {
    for name in ["tunnel-checksum", "node-port"] {
        let mut files = fixture(name);
        let forwards = replay(&files, &["--json"]).stdout;
        files.reverse();
        assert_eq!(replay(&files, &["--json"]).stdout, forwards);
    }
}

#[test]
fn a_saved_merge_and_a_subset_of_failures_read_alike() {
    let folder = tempfile::tempdir().unwrap();
    for files in ALL.map(fixture) {
        let whole = replay(&files, &["--json"]);
        assert_eq!(run(&[&subset(&folder, &files, &[])], &["--json"]).flows(), whole.flows());
        let failed = run(&[&subset(&folder, &files, &["--failed"])], &["--json"]);
        assert_eq!(failed.outcomes(), troubles(&whole));
    }
}

#[test]
fn what_was_left_out_of_a_subset_does_not_count_as_lost_on_the_way() {
    let folder = tempfile::tempdir().unwrap();
    let files = fixture("tunnel-checksum");
    let pings = subset(&folder, &files[1..], &["--proto=icmp"]);
    let alone = replay(&files[..1], &["--json"]);
    assert_eq!(troubles(&run(&[&files[0], &pings], &["--json"])), troubles(&alone));
}

#[test]
fn one_device_is_saved_as_a_plain_capture() {
    let folder = tempfile::tempdir().unwrap();
    let files = fixture("bridged-reply");
    let flow = replay(&files, &["--json"]).flows().remove(0);
    let (in_pod, on_node) = (&flow["timeline"][0], &flow["timeline"][1]);
    let word = |step: &serde_json::Value, field: &str| step[field].as_str().unwrap().to_owned();
    for device in [
        format!("{}:{}", word(in_pod, "namespace"), word(in_pod, "device")),
        format!("{}:{}", word(on_node, "node"), word(on_node, "device")),
        word(on_node, "device"),
    ] {
        let file = subset(&folder, &files, &["--device", &device]);
        let entries = read(&std::fs::read(&file).unwrap()).unwrap().0;
        assert_eq!(observations(&entries).len(), 3, "{device}: the query, its reply, and ICMP");
        assert_eq!(run(&[&file], &["--json"]).outcomes(), ["failed reply-wrong-source"]);
    }
    let pods_own = replay(&files, &["--device", &word(in_pod, "device"), "-w", "/dev/null"]);
    assert!(pods_own.status == 2 && pods_own.stderr.contains(&word(in_pod, "namespace")));
}
