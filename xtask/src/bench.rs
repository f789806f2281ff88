//! Measures what the release build costs.

use anyhow::{Result, ensure};

use crate::command::{Run, command};
use crate::guest::{Guest, Series};
use crate::lab::Lab;
use crate::{install, paths};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Part {
    /// Costs per packet, counted in a guest
    Instructions,
    /// Start and exit times, the highest rate, and memory, on this kernel
    Clock,
}

pub fn run(only: Option<Part>) -> Result<()> {
    install::packages(&[("tcpdump", "tcpdump")])?;
    command("cargo").args(["build", "--release", "--package", "svctrace"]).run()?;
    let (lab, show) = (Lab::build_alone()?, |line: &str| println!("{line}"));
    let svctrace = paths::target().join("release/svctrace").display().to_string();
    let args = |part: &str| ["--svctrace", &svctrace, "--bench", part].map(String::from);
    if only != Some(Part::Clock) {
        let qemu_options = ["-icount", "shift=0,sleep=off"].map(String::from).into();
        let guest = Guest { cpus: 1, qemu_options, ..Guest::new(Series::Linux6_12) };
        ensure!(lab.run_in(&guest, &args("instructions"), show)? == 0, "the count failed");
    }
    if only != Some(Part::Instructions) {
        ensure!(lab.run_here(&args("clock"), show)? == 0, "the timing failed");
    }
    Ok(())
}
