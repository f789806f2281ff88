//! `--probe` and `--stack`.

use anyhow::{Context, ensure};

use super::prelude::*;
use crate::stage::Process;

pub fn add(all: &mut Catalogue) {
    all.add("functions/probe-and-stack", &[ROUTED], probe_and_stack);
    all.add("functions/bad-patterns", &[ROUTED], |_| Case::healthy().drill(bad_patterns));
}

/// The finding is as it would be without them, and the flow that is not selected stays out.
fn probe_and_stack(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    let (web, (_, dns), (_, app)) = (lab.pod(&node, "web"), lab.dns(&node), lab.app(&node));
    Case::fault(lab.iptables(&node, "filter", "-I FORWARD -p udp --dport 53 -j DROP"))
        .needs([Feature::Kprobes])
        .options("--port 53 --stack --probe ip_forward* --probe ip_output --probe nf_conntrack_in")
        .attempt(web.lookup(dns.target()), TimesOut, Expect::failed("rule-drop"))
        .attempt(web.get(app.target()), Works, Expect::unreported())
        .check(|trace| {
            let steps = &trace.flows.first().context("no flow")?.timeline;
            let name = |step: &serde_json::Value| {
                step[if step["event"] == "function" { "detail" } else { "event" }].clone()
            };
            let mut names = steps.iter().map(name);
            let due = ["ip_output", "out", "in", "nf_conntrack_in", "ip_forward", "dropped"];
            ensure!(
                due.iter().all(|it| names.any(|name| name == *it)),
                "{due:?} are due in turn: {steps:?}"
            );
            let stack =
                steps.iter().find_map(|step| step["stack"].as_array()).context("no stack")?;
            let has = |frame| stack.iter().any(|it| it == frame);
            ensure!(
                has("ip_forward") && has("net_rx_action") && !has("bpf_trace_run3"),
                "{stack:?}"
            );
            Ok(())
        })
}

fn bad_patterns(play: &Play) -> anyhow::Result<()> {
    let no_kprobes = (!Feature::Kprobes.is_present()).then_some(("ip_rcv", "without kprobes"));
    let refused = [
        ("no_such_*", "matches no function"),
        ("schedule", "matches no function"),
        ("*", "the most is 256"),
    ];
    for (pattern, words) in refused.into_iter().chain(no_kprobes) {
        let mut tracer = Process::spawn(&mut play.tracer(&format!("--probe {pattern}")))?;
        let (status, said) = (tracer.wait()?, tracer.stderr.text());
        ensure!(status.code() == Some(2) && said.contains(words), "{pattern}: {status}: {said}");
    }
    Ok(())
}
