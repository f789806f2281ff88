//! What the commands print, and what the flows come to, with no root and no kernel.

#[allow(dead_code, reason = "the tests of recordings use the rest")]
#[path = "../recording/build.rs"]
mod build;
mod causes;
mod flows;
mod terminal;

use std::path::{Path, PathBuf};
use std::process::Command;

/// The exit status and standard output.
fn svctrace(columns: usize, args: &[&str]) -> (i32, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_svctrace"));
    command.args(args).env_clear().env("TZ", "UTC0").env("COLUMNS", columns.to_string());
    let output = command.output().unwrap();
    (output.status.code().unwrap(), String::from_utf8(output.stdout).unwrap())
}

fn in_package(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}
