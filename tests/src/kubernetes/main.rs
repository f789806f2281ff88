//! Checks svctrace against real Kubernetes, set up once in the lab's namespaces.
//!
//! At first the pods are namespaces of the lab's with Pod objects to match, which is quick. The
//! last checks add containerd and a kubelet to each node, and so run only in a guest.

mod access;
mod api;
mod cluster;
mod findings;
mod kubelet;
mod objects;
mod proxy;
mod scale;
mod watch;
mod world;

use std::path::PathBuf;
use std::process::{Command, ExitCode};
use std::sync::atomic::Ordering;
use std::time::Instant;

use anyhow::{Result, ensure};
use clap::Parser;
use svctrace_lab::feature::Feature::{self, BridgeNetfilter, Guest, Ipvs};
use svctrace_lab::runner::Tally;
use svctrace_lab::stage::sys;

use self::proxy::Mode;
use self::world::World;

type Check = (&'static str, &'static [Feature], fn(&World) -> Result<()>);

const CHECKS: &[Check] = &[
    ("ipvs/bridged-reply", &[Ipvs], |world| proxy::bridged_reply(world, Mode::Ipvs)),
    ("ipvs/target-port", &[Ipvs], |world| proxy::target_port(world, Mode::Ipvs)),
    ("ipvs/wrong-port", &[Ipvs], |world| proxy::wrong_port(world, Mode::Ipvs)),
    ("nftables/wrong-port", &[], |world| proxy::wrong_port(world, Mode::Nftables)),
    ("nftables/bridged-reply", &[], |world| proxy::bridged_reply(world, Mode::Nftables)),
    ("nftables/target-port", &[], |world| proxy::target_port(world, Mode::Nftables)),
    ("iptables/bridged-reply", &[], |world| proxy::bridged_reply(world, Mode::Iptables)),
    ("iptables/target-port", &[], |world| proxy::target_port(world, Mode::Iptables)),
    ("api/why-no-endpoints", &[], findings::why_no_endpoints),
    ("api/proxy-behind", &[], findings::proxy_behind),
    ("api/selectors-and-replay", &[], findings::selectors_and_replay),
    ("api/probe", &[], findings::probe),
    ("api/events", &[], watch::events),
    ("api/out-of-reach", &[], access::out_of_reach),
    ("api/kubeconfigs", &[], access::kubeconfigs),
    ("api/mistakes", &[], access::mistakes),
    ("kubelet/two-nodes", &[Guest], cluster::two_nodes),
    ("kubelet/unforeseen-flows", &[Guest], cluster::unforeseen_flows),
    ("kubelet/debug-node", &[Guest], cluster::debug_node),
    ("kubelet/pod-manifest", &[Guest], cluster::pod_manifest),
    ("kubelet/failing-nodes", &[Guest], cluster::failing_nodes),
    ("kubelet/watch", &[Guest], watch::daemon_set),
    ("kubelet/client-dies", &[Guest], cluster::client_dies),
];

/// It expects the unpacked release and the images beside it, as `cargo xtask kubernetes` puts them.
#[derive(Parser)]
struct Options {
    /// Run the checks whose names contain any of these
    filters: Vec<String>,
    /// The folder whose bin/ holds Kubernetes' programs
    #[arg(long, value_name = "FOLDER")]
    tools: PathBuf,
    /// Print what svctrace prints
    #[arg(long, short)]
    verbose: bool,
    /// Measure svctrace's memory beside 5,000 Services and 20,000 pods, and check nothing else
    #[arg(long)]
    scale: bool,
    /// Write the recordings for the corpus to this folder
    #[arg(long, value_name = "FOLDER")]
    corpus: Option<PathBuf>,
    /// Run this shell command after the checks, while the cluster is still up
    #[arg(long, value_name = "COMMAND")]
    then: Option<String>,
}

fn main() -> ExitCode {
    match run(&Options::parse()) {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::FAILURE,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::from(2)
        }
    }
}

fn run(options: &Options) -> Result<bool> {
    let is_chosen = |name: &str| {
        options.filters.is_empty() || options.filters.iter().any(|filter| name.contains(filter))
    };
    let chosen: Vec<&Check> = CHECKS.iter().filter(|(name, ..)| is_chosen(name)).collect();
    ensure!(!chosen.is_empty(), "no check has such a name");
    ensure!(BridgeNetfilter.is_present(), "this kernel has no br_netfilter loaded; use the guest");
    sys::isolate()?;
    let start = Instant::now();
    api::IS_VERBOSE.store(options.verbose, Ordering::Relaxed);
    let world = World { corpus: options.corpus.clone(), ..World::new(&options.tools)? };
    println!("Kubernetes is up ({} s)", start.elapsed().as_secs());
    if options.scale {
        return scale::measure(&world).map(|()| true);
    }

    let mut tally = Tally::default();
    for (name, needs, check) in chosen {
        // The guest has all that is needed, so nothing may be skipped there.
        if let Some(feature) = needs.iter().find(|it| !Guest.is_present() && !it.is_present()) {
            println!("skip  {name}  (needs {feature:?})");
            tally.skipped += 1;
            continue;
        }
        let start = Instant::now();
        let result = check(&world);
        let seconds = start.elapsed().as_secs_f32();
        if let Err(error) = result {
            println!("FAIL  {name}  ({seconds:.1} s)\n{error:#}");
            tally.failed.push(name.to_string());
        } else {
            println!("pass  {name}  ({seconds:.1} s)");
            tally.passed += 1;
        }
    }
    println!("{tally}");
    if let Some(command) = &options.then {
        let mut shell = Command::new("sh");
        shell.args(["-c", command]).env("KUBECONFIG", world.api.kubeconfig("admin")).status()?;
    }
    Ok(tally.failed.is_empty())
}
