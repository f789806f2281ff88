//! Snapshots of what an operator reads. `INSTA_UPDATE=always cargo test` rewrites them.

use std::collections::BTreeMap;
use std::path::PathBuf;

use super::{in_package, svctrace};

/// The recordings of the founding reports, a file for each node.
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
fn the_founding_reports_in_a_narrow_and_a_wide_terminal() {
    for (name, files) in fixtures() {
        let files = files.iter().map(|file| file.to_str().unwrap());
        let args: Vec<&str> = ["read"].into_iter().chain(files).collect();
        for columns in [80, 160] {
            let (status, text) = svctrace(columns, &args);
            assert_eq!(status, 1);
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
