//! `svctrace trace`.

use std::sync::Arc;

use anyhow::Result;

use super::args::{Output, Select};
use super::live::Live;
use super::session::Session;
use super::{Outcome, api, habits, record, until};
use crate::capture::{self, DEFAULT_RING_SIZE};
use crate::node::Namespaces;
use engine::DEFAULT_TIMEOUT;

const EXAMPLES: &str = "\
With no selector: all DNS, all Service traffic, and any other new flow that fails.

Examples:
  sudo svctrace trace
  sudo svctrace trace udp port 53
  sudo svctrace trace --host 10.96.0.10 --failed -w dns.pcapng
  sudo svctrace trace --pod shop/web-0 --kubeconfig ~/.kube/config
  sudo svctrace trace --json -- dig @10.96.0.10 db.shop.svc.cluster.local";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
#[group(id = "trace")]
pub struct Args {
    /// The same as --filter
    #[arg(value_name = "EXPRESSION")]
    words: Vec<String>,
    /// Attach, read and record in these network namespaces only; may repeat
    #[arg(long, value_name = "NAME|PATH|PID")]
    netns: Vec<String>,
    #[command(flatten)]
    until: until::Args,
    /// Add a hop at each kernel function that matches and takes a packet; may repeat
    #[arg(long = "probe", value_name = "GLOB", help_heading = "Troubleshooting")]
    functions: Vec<String>,
    /// Show the kernel's stack at each drop
    #[arg(long, help_heading = "Troubleshooting")]
    stack: bool,
    /// The size of the buffer between the kernel and svctrace
    #[arg(long, value_name = "BYTES", hide = true, value_parser = clap::value_parser!(u32).range(1 << 16..=1 << 30))]
    ring_size: Option<u32>,
    #[arg(skip)]
    pub is_one_of_a_cluster: bool,
    #[command(flatten)]
    habits: habits::Args,
    #[command(flatten)]
    select: Select,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    record: record::Args,
    #[command(flatten)]
    api: api::Optional,
}

pub fn run(mut args: Args) -> Result<Outcome> {
    args.habits.check(false)?;
    args.select.add_words(&args.words)?;
    args.record.check(&args.output)?;
    args.until.check()?;
    capture::check_capabilities()?;
    let namespaces = Arc::new(Namespaces::discover(&args.netns)?);
    let options = capture::Options {
        selection: args.select.selection(),
        slow: args.output.judging.slow,
        snaplen: args.record.snaplen().unwrap_or(0),
        ring_size: args.ring_size.map_or(DEFAULT_RING_SIZE, u32::next_power_of_two),
        verbose: log::log_enabled!(log::Level::Debug),
        functions: args.functions,
        stacks: args.stack,
    };
    let cluster = args.api.watch(&namespaces, &options.selection)?;
    let mut live = Live::attach(
        namespaces,
        &options,
        args.output.judging.timeout.unwrap_or(DEFAULT_TIMEOUT),
        cluster,
    )?;
    if args.is_one_of_a_cluster {
        live.keep_to_own_node();
    }
    let (nodes, record) =
        ([live.start().clone()], |shown: &_| args.record.create(shown, &args.output));
    let mut session = Session::begin(&args.output, options.selection, &nodes, record)?;
    let trace = || {
        live.begin(&mut session)?;
        let mut until = args.until.begin(&live.ready_line(), &mut session)?;
        live.run(&mut session, until.deadline, || until.has_command_exited())?;
        live.end(&mut session)
    };
    let traced = trace();
    session.finish(traced)
}
