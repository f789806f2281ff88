//! Every check that the project has, cheapest first.

use std::collections::BTreeSet;
use std::process::Command;
use std::thread;
use std::time::Instant;

use anyhow::{Result, anyhow, ensure};

use crate::arch::Arch;
use crate::command::{Run, command, is_root};
use crate::dist::Profile;
use crate::guest::{Guest, Series, bare};
use crate::lab::Lab;
use crate::{bpf, dist, install, kubernetes, paths};

/// What the tracer's own tests run.
const TOOLS: &[install::Need] =
    &[("tshark", "tshark"), ("tcpdump", "tcpdump"), ("chromium", "chromium")];

pub fn all() -> Result<()> {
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
    scenarios(&lab)?;
    phase("Kubernetes", || kubernetes::check(false, &[]))
}

fn phase<T>(name: &str, work: impl FnOnce() -> Result<T>) -> Result<T> {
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

/// What became of the scenarios on one kernel.
#[derive(Default)]
struct Outcome {
    passed: BTreeSet<String>,
    failed: BTreeSet<String>,
    skipped: BTreeSet<String>,
    status: i32,
}

impl Outcome {
    fn of(kernel: &str, run: impl FnOnce(&mut dyn FnMut(&str)) -> Result<i32>) -> Result<Self> {
        let mut outcome = Self::default();
        let status = run(&mut |line| {
            println!("[{kernel}] {line}");
            match line.split("  ").collect::<Vec<_>>()[..] {
                ["pass", name, ..] => outcome.passed.insert(name.into()),
                ["FAIL", name, ..] => outcome.failed.insert(format!("{name} on {kernel}")),
                ["skip", name, ..] => outcome.skipped.insert(name.into()),
                _ => false,
            };
        })?;
        Ok(Self { status, ..outcome })
    }
}

fn scenarios(lab: &Lab) -> Result<()> {
    let here = || Outcome::of("local", |each_line| lab.run_here(&[], each_line));
    let mut outcomes = vec![phase("scenarios on this kernel", here)?];
    outcomes.extend(phase("scenarios in the guests", || in_guests(lab))?);

    let total =
        |set: fn(&Outcome) -> &BTreeSet<String>| outcomes.iter().flat_map(set).collect::<Vec<_>>();
    let (passed, failed) = (total(|it| &it.passed), total(|it| &it.failed));
    let skipped = total(|it| &it.skipped);
    println!("{} passed, {} failed, {} skipped", passed.len(), failed.len(), skipped.len());
    ensure!(outcomes.iter().all(|it| it.status == 0), "scenarios failed: {failed:#?}");
    let nowhere: BTreeSet<_> = skipped.iter().filter(|name| !passed.contains(name)).collect();
    ensure!(nowhere.is_empty(), "these scenarios ran on no kernel: {nowhere:#?}");
    Ok(())
}

/// The guests run side by side, and share out the cores.
fn in_guests(lab: &Lab) -> Result<Vec<Outcome>> {
    let cores = thread::available_parallelism()?.get();
    let cpus = (cores / Series::ALL.len()).clamp(1, 4);
    let guests = Series::ALL.map(|series| Guest { cpus, ..Guest::new(series) });
    guests.iter().try_for_each(Guest::prepare)?;
    let args = [format!("--jobs={}", cpus + 1)];
    let run =
        |guest: &Guest| Outcome::of(guest.series.name(), |each| lab.run_in(guest, &args, each));
    thread::scope(|scope| {
        let running = guests.each_ref().map(|guest| scope.spawn(move || run(guest)));
        running
            .map(|it| it.join().unwrap_or_else(|_| Err(anyhow!("a thread panicked"))))
            .into_iter()
            .collect()
    })
}
