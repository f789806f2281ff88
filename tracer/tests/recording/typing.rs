//! Options as people type them do what they seem to, or are refused.

use crate::build::*;
use crate::command::{capture, run, shell};

#[test]
fn a_list_of_names_and_a_mapped_address_select() {
    let folder = tempfile::tempdir().unwrap();
    let input = save(&folder, "in", &capture());
    for option in [
        "--dns-name=other.example,db.example",
        "--host=::ffff:10.0.0.2",
        "--host=::ffff:10.0.0.2/128",
    ] {
        assert_eq!(run(&[&input], &["--json", option]).outcomes(), ["ok"], "{option}");
    }
}

#[test]
fn a_capital_m_is_not_taken_for_a_month() {
    let folder = tempfile::tempdir().unwrap();
    for arguments in ["trace --netns none --duration 1M", "read in --timeout 1M"] {
        let output = shell(folder.path(), &format!("$0 {arguments}"));
        assert!(output.status == 2 && output.stderr.contains("minutes"), "{}", output.stderr);
    }
}
