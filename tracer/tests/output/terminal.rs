//! Snapshots of what an operator reads. `INSTA_UPDATE=always cargo test` rewrites them.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::Command;

use super::{in_package, svctrace};

/// The recordings that the lab made, a file for each node.
pub fn fixtures() -> BTreeMap<String, Vec<PathBuf>> {
    let mut reports = BTreeMap::<_, Vec<_>>::new();
    for file in in_package("tests/recording/fixtures").read_dir().unwrap().map(Result::unwrap) {
        if let Some((name, _)) = file.file_name().to_str().unwrap().rsplit_once("-node") {
            reports.entry(name.to_owned()).or_default().push(file.path());
        }
    }
    assert!(reports.len() >= 5, "{reports:?}");
    reports
}

#[test]
fn the_recordings_in_a_narrow_and_a_wide_terminal() {
    const HEALTHY: [&str; 2] = ["one-socket-bridged", "one-socket-routed-ipv6"];
    for (name, files) in fixtures() {
        let files = files.iter().map(|file| file.to_str().unwrap());
        let args: Vec<&str> = ["read"].into_iter().chain(files).collect();
        for columns in [80, 160] {
            let (status, text) = svctrace(columns, &args);
            assert_eq!(status, if HEALTHY.contains(&name.as_str()) { 0 } else { 1 }, "{name}");
            // A command is left whole, so that it can be copied.
            let is_command =
                |line: &str| line.contains("ip netns exec") || line.contains("kubectl");
            let too_long =
                text.lines().find(|line| line.chars().count() > columns && !is_command(line));
            assert_eq!(too_long, None, "{name}");
            insta::assert_snapshot!(format!("{name}-{columns}"), text);
        }
    }
}

#[test]
fn help_has_examples() {
    for command in ["", "trace", "read", "probe", "cluster"] {
        let args: Vec<&str> =
            [command, "--help"].into_iter().filter(|word| !word.is_empty()).collect();
        let (status, text) = svctrace(80, &args);
        assert!(status == 0 && text.contains("Examples:"), "{text}");
        insta::assert_snapshot!(args.join(""), text);
    }
}

#[test]
fn a_terminal_gets_colour_unless_that_is_turned_off() {
    let recording = fixtures().remove("bridged-reply").unwrap().remove(0);
    let shown = |no_colour: &str| {
        let mut script = Command::new("script");
        script.args(["--quiet", "--command", r#""$SVCTRACE" read "$RECORDING""#, "/dev/null"]);
        script.env("SVCTRACE", env!("CARGO_BIN_EXE_svctrace")).env("RECORDING", &recording);
        script.env("TERM", "xterm").env("NO_COLOR", no_colour).env_remove("CLICOLOR");
        String::from_utf8(script.output().unwrap().stdout).unwrap()
    };
    let (coloured, plain) = (shown(""), shown("1"));
    assert!(coloured.contains("mFAILED\x1b[0m"), "{coloured:?}");
    assert!(plain.contains("FAILED") && !plain.contains("\x1b[0m"), "{plain:?}");
}

#[test]
fn the_man_page_and_the_completions_cover_the_commands() {
    let (_, page) = svctrace(80, &["manual"]);
    let sections: Vec<_> = page.lines().filter_map(|line| line.strip_prefix(".SH ")).collect();
    let commands = [
        "TRACE",
        "WATCH",
        "READ",
        "DIFF",
        "PROBE",
        "CLUSTER",
        "DOCTOR",
        "EXPLAIN",
        "COMPLETIONS",
        "MANUAL",
    ];
    let due = commands.map(|command| format!("\"SVCTRACE {command}\""));
    assert_eq!(sections[..4], ["NAME", "SYNOPSIS", "OPTIONS", "TROUBLESHOOTING"]);
    assert_eq!(sections[4..], due);
    assert!(page.contains(r"\-\-max\-size") && page.contains(r"svctrace trace udp port 53"));
    for shell in ["bash", "zsh", "fish"] {
        let (status, script) = svctrace(80, &["completions", shell]);
        assert!(
            status == 0 && script.contains("cluster") && script.contains("max-size"),
            "{shell}"
        );
    }
}
