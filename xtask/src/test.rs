//! Every check that the project has, cheapest first.

use std::process::Command;
use std::time::Instant;

use anyhow::Result;

use crate::arch::Arch;
use crate::command::{Run, command, is_root};
use crate::dist::Profile;
use crate::guest::bare;
use crate::lab::Lab;
use crate::{bpf, dist, install, kubernetes, matrix, paths};

/// What the tracer's own tests run.
const TOOLS: &[install::Need] =
    &[("tshark", "tshark"), ("tcpdump", "tcpdump"), ("chromium", "chromium")];

pub fn all(everything: bool) -> Result<()> {
    phase("format", format)?;
    phase("BPF objects", || bpf::check().and_then(|()| bpf::clippy()))?;
    phase("the report's script", script)?;
    phase("clippy", clippy)?;
    let lab = phase("build", Lab::build)?;
    phase("unit and property tests", unit_tests)?;
    phase("licences and installs", || {
        dist::licences::check().and_then(|()| dist::installs::check(&lab))
    })?;
    phase("the static binary alone", || {
        bare::check(&dist::binary::build(Profile::Dev, Arch::HOST)?, Arch::HOST)
    })?;
    matrix::run(&lab, everything)?;
    phase("Kubernetes", || kubernetes::check(false, &[]))
}

pub fn phase<T>(name: &str, work: impl FnOnce() -> Result<T>) -> Result<T> {
    eprintln!("==> {name}");
    let start = Instant::now();
    let result = work()?;
    eprintln!("==> {name}: done in {} s", start.elapsed().as_secs());
    Ok(result)
}

fn cargo(args: &str) -> Command {
    let mut cargo = command("cargo");
    cargo.args(args.split(' '));
    cargo
}

fn format() -> Result<()> {
    cargo("fmt --all --check").run()?;
    (bpf::CRATES.iter()).try_for_each(|bpf| {
        cargo(&format!("fmt --check --manifest-path {}/Cargo.toml", bpf.folder)).run()
    })
}

fn script() -> Result<()> {
    const CHECKS: &str = "xtask/script-checks";
    install::packages(&[("npm", "npm")])?;
    command("npm").args(["ci", "--prefix", CHECKS, "--ignore-scripts", "--no-audit"]).read()?;
    let tool = |name| command(paths::root().join(CHECKS).join("node_modules/.bin").join(name));
    tool("tsc").args(["--project", CHECKS]).run()?;
    let config = format!("{CHECKS}/eslint.config.mjs");
    tool("eslint").args(["--config", &config, &config, "tracer/src/view/html"]).run()
}

fn clippy() -> Result<()> {
    // The fuzz targets' build compiles libFuzzer.
    install::packages(&[("g++", "g++")])?;
    cargo("clippy --workspace --all-targets --locked -- -D warnings").run()
}

fn unit_tests() -> Result<()> {
    install::packages(TOOLS)?;
    // One package at a time, with the features that the build before it used.
    ["svctrace", "svctrace-lab", "xtask"].iter().try_for_each(|package| {
        let mut test = cargo(&format!("test --locked --package {package}"));
        if !is_root() {
            // Some tests make network namespaces.
            test.args(["--config", "target.'cfg(unix)'.runner = 'sudo --preserve-env'"]);
        }
        test.run()
    })
}
