//! Installs svctrace in the ways that the manual gives, and traces with each.

use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};

use crate::command::{Run, command};
use crate::lab::Lab;
use crate::paths;

/// With the checkout's profile and target folder, only svctrace itself is compiled.
const PROFILE: [&str; 6] = [
    "profile.dev.opt-level=1",
    "profile.dev.debug=false",
    "profile.dev.package.k8s-openapi.opt-level=0",
    "profile.dev.package.aya-obj.opt-level=3",
    "profile.dev.package.aya-obj.debug-assertions=false",
    "profile.dev.package.svctrace.opt-level=0",
];

pub fn check(lab: &Lab) -> Result<()> {
    let outside = tempfile::tempdir()?;
    let outside = outside.path();

    // A repository of the files as they are now, committed or not.
    let repository = outside.join("svctrace.git");
    command("git").args(["init", "--quiet", "--bare"]).arg(&repository).read()?;
    for words in ["add --all", "-c user.name=xtask -c user.email= commit --no-gpg-sign -m copy"] {
        let mut git = command("git");
        git.env("GIT_DIR", &repository).env("GIT_WORK_TREE", paths::root());
        git.args(words.split(' ')).read()?;
    }
    let url = format!("file://{}", repository.display());
    install(outside, lab, &["--git", &url, "svctrace"])?;
    install(outside, lab, &["--path", &paths::root().join("tracer").display().to_string()])
}

fn install(outside: &Path, lab: &Lab, source: &[&str]) -> Result<()> {
    cargo_install(outside).args(source).run()?;
    let binary = outside.join("bin/svctrace").display().to_string();
    let args = ["--svctrace".into(), binary, "cli/command/".into()];
    let status = lab.run_here(&args, |line| println!("{line}"))?;
    ensure!(status == 0, "what `cargo install {}` made does not trace", source.join(" "));
    Ok(())
}

fn cargo_install(outside: &Path) -> Command {
    let mut cargo = command("cargo");
    cargo.current_dir(outside).env("CARGO_INCREMENTAL", "0");
    cargo.args(["install", "--quiet", "--locked", "--debug", "--force", "--root"]).arg(outside);
    cargo.arg("--target-dir").arg(paths::target());
    cargo.args(PROFILE.into_iter().flat_map(|setting| ["--config", setting]));
    cargo
}
