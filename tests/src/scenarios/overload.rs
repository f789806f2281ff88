//! A tracer that cannot keep up must say so, and must not take a gap for a fault.

use std::io::Read;

use anyhow::{Result, ensure};
use nix::sys::signal::Signal::{SIGCONT, SIGSTOP};

use super::prelude::*;
use crate::judge::{Flow, Trace, flows_of};
use crate::stage::{Process, poll_until};

const TINY_RING: &str = "--json --ring-size 65536 --timeout 2s -- cat";

pub fn add(all: &mut Catalogue) {
    all.add("overload/stopped-reader", &[ROUTED], stopped_reader);
    all.add("overload/failure-in-a-flood", &[ROUTED], failure_in_a_flood);
    all.add("overload/blocked-pipe", &[ROUTED], |lab| lookups(lab, 1000).drill(blocked_pipe));
}

/// Every one of them works.
fn lookups(lab: &mut Lab, count: usize) -> Case {
    let node = lab.first_node();
    let web = lab.pod(&node, "web");
    Case::healthy().works(web.lookup(lab.dns(&node).1.target()).times(count))
}

fn ensure_honest<'a>(flows: impl IntoIterator<Item = &'a Flow>) -> Result<()> {
    for flow in flows {
        let is_honest = matches!(&*flow.verdict, "ok" | "unknown") && flow.findings.is_empty();
        ensure!(is_honest, "a gap became a finding: {flow}");
    }
    Ok(())
}

/// Runs the script while the tracer is stopped, so that its ring fills.
fn while_stopped(play: &Play) -> Result<Process> {
    let tracer = play.start_tracer(TINY_RING)?;
    tracer.signal(SIGSTOP)?;
    play.perform(false)?;
    tracer.signal(SIGCONT)?;
    Ok(tracer)
}

fn stopped_reader(lab: &mut Lab) -> Case {
    let case = lookups(lab, 300);
    let later = lab.pod(&lab.first_node(), "later");
    let afterwards = later.lookup(lab.pods[1].endpoint());
    case.drill(move |play| {
        let mut tracer = while_stopped(play)?;
        let client = format!("\"client\":\"{}:", later.address);
        poll_until("a later flow is ok", || {
            play.attempt(&afterwards, Works, false)?;
            let is_ok = |line: &str| line.contains(&client) && line.contains("\"verdict\":\"ok\"");
            Ok(tracer.stdout.text().lines().any(is_ok))
        })?;
        tracer.close_input();
        let trace = tracer.trace()?;
        ensure!(trace.lost_events() > 0, "no loss is reported: {}", trace.summary);
        ensure_honest(&trace.flows)
    })
}

/// Healthy flows are shed before the ring is so full that a drop would not fit.
fn failure_in_a_flood(lab: &mut Lab) -> Case {
    let (case, node) = (lookups(lab, 300), lab.first_node());
    let unlucky = lab.pod(&node, "unlucky");
    let client = unlucky.lookup(lab.pods[1].endpoint());
    lab.given(lab.iptables(&node, "filter", format!("-I FORWARD -s {} -j DROP", unlucky.address)));
    case.meanwhile(client.clone().aside(TimesOut)).drill(move |play| {
        let mut tracer = while_stopped(play)?;
        tracer.close_input();
        let trace = tracer.trace()?;
        ensure!(trace.lost_events() > 0, "no loss is reported: {}", trace.summary);
        let failures = flows_of(&client, &trace);
        let is_drop = |flow: &&Flow| flow.findings.iter().any(|it| it.cause.ends_with("-drop"));
        ensure!(failures.iter().any(is_drop), "the failure was lost: {failures:?}");
        ensure_honest(trace.flows.iter().filter(|flow| !failures.contains(flow)))
    })
}

/// Nobody reads its output until the traffic is over. Every flow is then reported, or counted lost.
fn blocked_pipe(play: &Play) -> Result<()> {
    let (mut reader, writer) = std::io::pipe()?;
    let mut tracer = Process::spawn_writing_to(&mut play.tracer(TINY_RING), writer.into())?;
    tracer.await_tracing()?;
    play.perform(false)?;
    tracer.close_input();
    let mut output = String::new();
    reader.read_to_string(&mut output)?;
    let trace = Trace::parse(&output, tracer.wait()?.code())?;
    ensure!(
        trace.count("ok") == 1000 || trace.lost_events() > 0,
        "flows vanished: {}",
        trace.summary
    );
    ensure_honest(&trace.flows)
}
