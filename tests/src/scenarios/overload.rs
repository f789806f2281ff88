//! A tracer that cannot keep up must say so, and must not take a gap for a fault.

use anyhow::ensure;
use nix::sys::signal::Signal;

use super::prelude::*;

pub fn add(all: &mut Catalogue) {
    all.add("overload/stopped-reader", &[ROUTED], stopped_reader);
}

/// The ring fills while the tracer is stopped. Every one of the lookups works.
fn stopped_reader(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    let (web, later) = (lab.pod(&node, "web"), lab.pod(&node, "later"));
    let dns = lab.dns(&node).1.target();
    let afterwards = later.lookup(dns);
    Case::healthy().works(web.lookup(dns).times(300)).drill(move |play| {
        let mut tracer = play.start_tracer("--json --ring-size 65536 --timeout 2s -- cat")?;
        tracer.signal(Signal::SIGSTOP)?;
        play.perform(false)?;
        tracer.signal(Signal::SIGCONT)?;
        let recovered = format!("\"client\":\"{}:", later.address);
        crate::stage::poll_until("a later flow is reported", || {
            play.attempt(&afterwards, Works, false)?;
            Ok(tracer.stdout.text().contains(&recovered))
        })?;
        tracer.close_input();
        let trace = tracer.trace()?;
        ensure!(trace.lost_events() > 0, "no loss is reported: {}", trace.summary);
        for flow in &trace.flows {
            let is_honest = matches!(&*flow.verdict, "ok" | "unknown") && flow.findings.is_empty();
            ensure!(is_honest, "a gap became a finding: {flow}");
        }
        Ok(())
    })
}
