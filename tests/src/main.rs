//! The lab's command line.

use std::path::PathBuf;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, bail, ensure};
use clap::Parser;
use svctrace_lab::bench::Bench;
use svctrace_lab::play::{Play, Settings};
use svctrace_lab::scenario::Scenario;
use svctrace_lab::server::Server;
use svctrace_lab::stage::{reasons, sys};
use svctrace_lab::{demo, inject, runner, scenarios};

/// The exit status after which `cargo xtask demo` tries again in a guest.
const KERNEL_LACKS_FEATURE: i32 = 3;

/// Stages faults in throwaway network namespaces, and checks what svctrace says about them.
#[derive(Parser)]
struct Options {
    /// Run the scenarios whose names contain any of these; a final `$` anchors one
    filters: Vec<String>,
    /// Leave out the scenarios whose names contain this
    #[arg(long, value_name = "FILTER")]
    except: Vec<String>,
    /// Print the names and run nothing
    #[arg(long)]
    list: bool,
    /// The binary to test [default: the one beside this program]
    #[arg(long, value_name = "PATH")]
    svctrace: Option<PathBuf>,
    /// Print the clients' symptoms, and the tracer's JSON and terminal output
    #[arg(long, short)]
    verbose: bool,
    /// Scenarios to run at once
    #[arg(long, short, default_value_t = 3, value_parser = clap::value_parser!(u8).range(1..))]
    jobs: u8,
    /// Run each scenario this many times, with the seeds from --seed on, to find what is flaky
    #[arg(long, value_name = "COUNT", default_value_t = 1)]
    repeat: u64,
    /// Varies device names, addresses and ports
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Check only that each fault gives its symptom and each fix cures it, with no tracer
    #[arg(long)]
    untraced: bool,
    /// Trace again after the fix only in the scenarios that match; the rest just run their clients
    #[arg(long, value_name = "FILTER")]
    retrace: Vec<String>,
    /// Hide from the tracer the drop reasons that Linux 5.15 lacks
    #[arg(long)]
    short_reasons: bool,
    /// Copy the recordings to this folder
    #[arg(long, value_name = "FOLDER")]
    save: Option<PathBuf>,
    /// Write each fault's recording to this folder of the corpus
    #[arg(long, value_name = "FOLDER", conflicts_with_all = ["seed", "untraced"])]
    corpus: Option<PathBuf>,
    /// Stage one scenario's fault and open a shell, in which $FENCE holds the --netns options
    #[arg(long)]
    shell: bool,
    /// What --shell runs in place of an interactive shell
    #[arg(long, short, requires = "shell")]
    command: Option<String>,
    /// Tell the story of one scenario, with the tracer's terminal output
    #[arg(long, conflicts_with = "shell")]
    demo: bool,
    /// Measure what the binary costs, in place of any scenario
    #[arg(long, value_name = "PART")]
    bench: Option<Bench>,
    /// Break one random thing for each of this many seeds, from --seed on, and score the findings
    #[arg(long, value_name = "COUNT")]
    inject: Option<u64>,
    #[arg(long, hide = true)]
    serve: Option<String>,
}

fn main() -> ExitCode {
    match run(Options::parse()) {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::FAILURE,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::from(2)
        }
    }
}

fn run(options: Options) -> Result<bool> {
    if let Some(description) = &options.serve {
        return Server::run(description).map(|()| true);
    }
    let chosen = choose(&options)?;
    if options.list {
        chosen.iter().for_each(|scenario| println!("{}", scenario.name));
        return Ok(true);
    }
    let svctrace = match options.svctrace {
        Some(path) => std::path::absolute(path)?,
        None => std::env::current_exe()?.with_file_name("svctrace"),
    };
    let Options { seed, verbose, untraced, retrace, save, corpus, .. } = options;
    ensure!(untraced || svctrace.is_file(), "no {}: run `cargo build`", svctrace.display());
    let settings = Settings { svctrace, seed, verbose, untraced, retrace, save, corpus };
    sys::isolate()?;
    if options.short_reasons {
        reasons::mask()?;
    }
    if let Some(bench) = options.bench {
        return bench.run(&settings.svctrace).map(|()| true);
    }
    if let Some(count) = options.inject {
        return Ok(inject::run(
            seed..seed + count,
            &Settings { seed: 0, ..settings },
            options.jobs.into(),
        ));
    }
    if options.shell || options.demo {
        let [scenario] = &chosen[..] else {
            bail!("one scenario is needed, and {} match; see --list", chosen.len());
        };
        if let Some(feature) = scenario.missing_feature() {
            eprintln!("{} needs {feature:?}, which this kernel lacks", scenario.name);
            std::process::exit(KERNEL_LACKS_FEATURE);
        }
        if options.demo {
            return scenario.with_play(&settings, demo::tell)?.map(|()| true);
        }
        return scenario.with_play(&settings, |play| shell(play, options.command))?;
    }
    let mut settings = settings;
    let mut all_passed = true;
    for seed in seed..seed + options.repeat {
        settings.seed = seed;
        let tally = runner::run(&chosen, &settings, options.jobs.into());
        println!("{tally}");
        all_passed &= tally.failed.is_empty();
    }
    Ok(all_passed)
}

fn choose(options: &Options) -> Result<Vec<Scenario>> {
    let mut scenarios = scenarios::all();
    for filter in &options.filters {
        ensure!(
            scenarios.iter().any(|it| it.matches(filter)),
            "no scenario matches {filter}; see --list"
        );
    }
    scenarios.retain(|scenario| {
        let matches = |filters: &[String]| filters.iter().any(|filter| scenario.matches(filter));
        (options.filters.is_empty() || matches(&options.filters)) && !matches(&options.except)
    });
    Ok(scenarios)
}

fn shell(play: &Play, command: Option<String>) -> Result<bool> {
    play.set_up()?;
    let fence = play.whole_fence().options().collect::<Vec<_>>().join(" ");
    eprintln!("FENCE={fence}\nSVCTRACE={}", play.settings.svctrace.display());
    for attempt in play.case.attempts() {
        eprintln!("client in {}: {}", attempt.client.from.netns, attempt.client.description);
    }
    let mut shell = Command::new(std::env::var_os("SHELL").unwrap_or("sh".into()));
    shell.env("FENCE", fence).env("SVCTRACE", &play.settings.svctrace);
    shell.args(command.iter().flat_map(|command| ["-c", command]));
    Ok(shell.status().context("cannot start a shell")?.success())
}
