//! `svctrace watch`.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use engine::DEFAULT_TIMEOUT;

use super::args::{Judging, Output, Select};
use super::live::Live;
use super::session::Session;
use super::{Outcome, api, record, say, until};
use crate::capture;
use crate::node::Namespaces;
use crate::watch::{self, Folder, Hook, Metrics, PodEvents, Watcher};

const EXAMPLES: &str = "\
Each new kind of failure, a cause and a target, becomes DIR/TIME-CAUSE.pcapng. Repeats are counted in it.

Examples:
  sudo svctrace watch --dir /var/lib/svctrace --metrics 127.0.0.1:9753
  sudo svctrace watch --dir incidents --port 53 --on-failure 'curl -sd @- http://alerts/'
  sudo svctrace read /var/lib/svctrace";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
#[group(id = "watch")]
pub struct Args {
    /// The same as --filter
    #[arg(value_name = "EXPRESSION")]
    words: Vec<String>,
    /// Keep the incidents in this folder
    #[arg(long, value_name = "DIR")]
    dir: PathBuf,
    /// Remove the oldest incidents to stay within this size
    #[arg(long, value_name = "SIZE", default_value = "100M", value_parser = record::size)]
    max_size: u64,
    /// Serve Prometheus at /metrics, such as on 127.0.0.1:9753, or :9753 for every IPv4 address
    #[arg(long, value_name = "ADDR", value_parser = listening_address)]
    metrics: Option<SocketAddr>,
    /// Run this shell command for each incident, with its finding as JSON on standard input
    #[arg(long, value_name = "COMMAND")]
    on_failure: Option<String>,
    /// Put each finding on the client's pod, as a Kubernetes Event
    #[arg(long, conflicts_with_all = ["no_kube", "redact"])]
    events: bool,
    /// Attach, read and record in these network namespaces only; may repeat
    #[arg(long, value_name = "NAME|PATH|PID")]
    netns: Vec<String>,
    #[command(flatten)]
    until: until::Args,
    #[command(flatten)]
    select: Select,
    /// Print one JSON object for each incident
    #[arg(long, help_heading = "Output")]
    json: bool,
    #[command(flatten)]
    judging: Judging,
    #[command(flatten)]
    api: api::Optional,
}

/// A manifest cannot know whether the node's address will need its brackets.
fn listening_address(text: &str) -> Result<SocketAddr, &'static str> {
    let parsed = text.rsplit_once(':').and_then(|(host, port)| {
        let address: IpAddr = match host.strip_prefix('[').and_then(|it| it.strip_suffix(']')) {
            Some(inside) => inside.parse().ok()?,
            None if host.is_empty() => Ipv4Addr::UNSPECIFIED.into(),
            None if host == "localhost" => Ipv4Addr::LOCALHOST.into(),
            None => IpAddr::V4(host.parse().ok()?),
        };
        Some(SocketAddr::new(address, port.parse().ok()?))
    });
    parsed.ok_or("give an address and a port, such as 127.0.0.1:9753 or [::]:9753")
}

pub fn run(mut args: Args) -> Result<Outcome> {
    args.select.add_words(&args.words)?;
    args.until.check()?;
    let hook = args.on_failure.as_deref().map(Hook::new).transpose()?;
    let events =
        args.events.then(|| PodEvents::start(args.api.needed_for("--events")?)).transpose()?;
    capture::check_capabilities()?;
    let namespaces = Arc::new(Namespaces::discover(&args.netns)?);
    let metrics = Metrics::new();
    let serve = |address| {
        watch::serve(address, metrics.registry.clone())
            .with_context(|| format!("cannot serve metrics on {address}"))
    };
    let served = args.metrics.map(serve).transpose()?;
    let folder = Folder::open(&args.dir, args.max_size)?;

    let options = capture::Options {
        selection: args.select.selection(),
        slow: args.judging.slow,
        verbose: log::log_enabled!(log::Level::Debug),
        ..Default::default()
    };
    let cluster = args.api.watch(&namespaces, &options.selection)?;
    let mut live = Live::attach(
        namespaces,
        &options,
        args.judging.timeout.unwrap_or(DEFAULT_TIMEOUT),
        cluster,
    )?;
    live.keep_to_own_node();
    let output = Output {
        json: args.json,
        judging: args.judging,
        is_summary_only: true,
        ..Output::default()
    };
    let mut session =
        Session::begin(&output, options.selection, &[live.start().clone()], |_| Ok(None))?;
    session.add_sink(Watcher::start(folder, metrics, watch::printer(args.json)?, hook, events)?);
    served.inspect(|address| say(format_args!("Metrics are at http://{address}/metrics.")));
    let watch = || {
        live.begin(&mut session)?;
        let mut until = args.until.begin(&live.ready_line(), &mut session)?;
        session.hide_status();
        live.run(&mut session, until.deadline, || until.has_command_exited())?;
        live.end(&mut session)
    };
    let watched = watch();
    session.finish(watched)
}
