//! Installing Debian packages, only when something that they provide is missing.

use std::path::Path;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Result, ensure};

use crate::command::{Run, as_root};
use crate::paths;

/// A program's name or a file's absolute path, and the Debian package that provides it.
pub type Need = (&'static str, &'static str);

pub fn packages(needs: &[Need]) -> Result<()> {
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let _turn = ONE_AT_A_TIME.lock();
    let present = |what: &str| match what.starts_with('/') {
        true => Path::new(what).exists(),
        false => paths::program(what).is_some(),
    };
    let mut missing: Vec<_> =
        needs.iter().filter(|(what, _)| !present(what)).map(|(_, package)| *package).collect();
    missing.dedup();
    if missing.is_empty() {
        return Ok(());
    }
    let list = missing.join(" ");
    ensure!(
        paths::program("apt-get").is_some(),
        "there is no apt-get here: install what these Debian packages provide, then run again: {list}"
    );
    eprintln!("Installing {list}");
    refresh_package_lists();
    as_root("env")
        .args(["DEBIAN_FRONTEND=noninteractive", "apt-get", "install", "-qq", "--yes"])
        .args(["--no-install-recommends", "-o", "DPkg::Lock::Timeout=300"])
        .args(missing)
        .read()
        .map(drop)
}

/// Runs `apt-get update`, once.
pub fn refresh_package_lists() {
    static DONE: AtomicBool = AtomicBool::new(false);
    if !DONE.swap(true, Ordering::Relaxed) {
        // One unreachable third-party source fails the command though Debian's lists arrived.
        if let Err(error) = as_root("apt-get").args(["update", "-qq"]).read() {
            eprintln!("warning: {error:#}");
        }
    }
}
