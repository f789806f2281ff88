//! `svctrace cluster`.

pub mod incidents;
mod merged;
mod targets;

use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use self::merged::Merged;
use super::args::{self, Output, Select};
use super::session::Session;
use super::{Outcome, api, record, say, until};
use crate::remote::{DEFAULT_IMAGE, Orders, PodOptions};
use crate::view::counted;
use engine::DEFAULT_TIMEOUT;

/// With no COMMAND, the trace begins this long after the first node has, without the slow ones.
const STRAGGLERS: Duration = Duration::from_secs(10);
/// With no `--duration`, the kubelet ends a tracer pod after this long.
const LONGEST_RUN: Duration = Duration::from_secs(24 * 3600);
const TIME_TO_END: Duration = Duration::from_secs(300);

const EXAMPLES: &str = "\
It starts a privileged pod on each node, and removes it afterwards. With no --node, it takes the
nodes of the selected pods and of the selected Services' endpoints, or else all nodes.

Examples:
  svctrace cluster --image IMAGE --pod shop/web-0 --service shop/db
  svctrace cluster --node node1 --node node2 --port 53 -w dns.pcapng
  svctrace cluster --image IMAGE --incidents --markdown
  kubectl svctrace --pod shop/web-0 -- kubectl exec -n shop web-0 -- nslookup db";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
#[group(id = "cluster")]
pub struct Args {
    /// Trace on this node; may repeat
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    node: Vec<String>,
    /// Trace on every node, however many there are
    #[arg(long, conflicts_with = "node")]
    all_nodes: bool,
    /// Trace nothing, and merge the incidents that `svctrace watch` has kept on the nodes
    #[arg(long, value_name = "DIR", num_args = 0..=1, default_missing_value = "/var/lib/svctrace", conflicts_with_all = ["duration", "command"])]
    incidents: Option<String>,
    /// The image of the tracer pods
    #[arg(long, default_value = DEFAULT_IMAGE)]
    image: String,
    /// Make the tracer pods here [default: the context's namespace]
    #[arg(short, long, value_parser = args::kubernetes_namespace)]
    namespace: Option<String>,
    /// Give up on a node whose tracer has not started after this long
    #[arg(long, value_name = "DURATION", default_value = "2m", value_parser = args::timeout)]
    start_timeout: Duration,
    #[command(flatten)]
    until: until::Args,
    #[command(flatten)]
    select: Select,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    record: record::Args,
    #[command(flatten)]
    api: api::Args,
}

pub fn run(args: Args) -> Result<Outcome> {
    args.record.check(&args.output)?;
    args.until.check()?;
    let selection = args.select.selection();
    let cluster = args.api.watch(&selection)?;
    cluster.settle();
    let nodes = cluster.read(|index| targets::nodes(index, &args.node, args.all_nodes, &selection));
    let nodes = match cluster.trouble() {
        Some(trouble) => nodes.with_context(|| format!("Kubernetes API: {trouble}"))?,
        None => nodes?,
    };
    let timeout = args.output.judging.timeout.unwrap_or(DEFAULT_TIMEOUT);
    if args.node.is_empty()
        && args.incidents.is_none()
        && let Some(warning) =
            cluster.read(|index| targets::unseen_clients(index, &nodes, &selection))
    {
        say(format_args!("warning: {warning}"));
    }
    let mut arguments = [vec!["trace".into()], targets::arguments(&selection)].concat();
    arguments.extend([
        "--no-kube".into(),
        "--write=-".into(),
        format!("--timeout={}ns", timeout.as_nanos()),
    ]);
    arguments.extend(args.output.judging.slow.map(|slow| format!("--slow={}ns", slow.as_nanos())));
    arguments.extend(args.record.snaplen().map(|bytes| format!("--snaplen={bytes}")));
    let lifetime =
        args.until.duration.unwrap_or(LONGEST_RUN).saturating_add(args.start_timeout + TIME_TO_END);
    let orders = Orders {
        access: args.api.access()?,
        namespace: args.namespace,
        pod: PodOptions { image: args.image, deadline: lifetime },
        nodes,
        arguments,
        start_timeout: args.start_timeout,
    };
    let places = if args.output.judging.redact {
        counted(orders.nodes.len() as u64, "node")
    } else {
        orders.nodes.join(", ")
    };
    say(format_args!("Starting a tracer pod on {places}."));
    if let Some(folder) = args.incidents {
        let orders =
            Orders { arguments: vec!["incidents".into(), format!("--dir={folder}")], ..orders };
        return incidents::run(orders, &args.select, args.output, &args.record);
    }
    let mut merged = Merged::launch(orders, cluster, selection.clone())?;
    let first = merged.await_first_node()?;
    let record = |shown: &_| args.record.create(shown, &args.output);
    let mut session = Session::begin(&args.output, selection, &[first], record)?;

    let traced = trace(merged, &mut session, &args.until, timeout);
    session.finish(traced)
}

fn trace(
    mut merged: Merged,
    session: &mut Session,
    until: &until::Args,
    timeout: Duration,
) -> Result<()> {
    let begin_by = until.command.is_empty().then(|| Instant::now() + STRAGGLERS);
    let is_past = |time: Option<Instant>| time.is_some_and(|time| time <= Instant::now());
    if merged.run(session, |merged, _| merged.is_complete() || is_past(begin_by))? {
        let mut until = until.begin(&merged.announce(), session)?;
        let is_done =
            |_: &Merged, _: &Session| is_past(until.deadline) || until.has_command_exited();
        if merged.run(session, is_done)? && !is_past(until.deadline) {
            merged.await_answers(session, timeout)?;
        }
    }
    merged.end(session)
}
