//! Compares a trace with what its case expects.

mod expect;
mod trace;

use anyhow::{Context, Result, bail, ensure};

use crate::case::{Attempt, Case};
use crate::client::Client;
pub use expect::{Expect, VAGUE, mentions};
pub use trace::{Finding, Flow, Trace};

pub struct Judge<'a> {
    pub case: &'a Case,
    pub kprobes: bool,
    /// Only some kprobes attach, so a finding may be the one that is due without them.
    pub lacks_module_btf: bool,
    /// The trace was made on an emulated processor.
    pub is_emulated: bool,
}

impl Judge<'_> {
    /// The last trace is the whole one, and any before it are those of the single nodes.
    pub fn all(&self, traces: &[Trace]) -> Result<()> {
        let Some((whole, nodes)) = traces.split_last() else { return Ok(()) };
        self.whole(whole)?;
        nodes.iter().enumerate().try_for_each(|(node, trace)| {
            self.alone(node, trace).with_context(|| format!("node{} alone", node + 1))
        })
    }

    /// Judges a trace that saw every node.
    pub fn whole(&self, trace: &Trace) -> Result<()> {
        let trace = &self.without_stalls(trace);
        ensure!(trace.lost_events() == 0, "{} events were lost", trace.lost_events());
        for attempt in self.case.attempts() {
            self.attempt(attempt, &attempt.expect, &flows_of(&attempt.client, trace))?;
        }
        for flow in trace.flows.iter().filter(|flow| !self.is_claimed(flow)) {
            let is_side_effect = |it: &Finding| self.case.side_effects.contains(&&*it.cause);
            ensure!(flow.findings.iter().all(is_side_effect), "a bystander got a finding: {flow}");
            ensure!(
                flow.verdict != "failed" || !flow.findings.is_empty(),
                "a bystander failed: {flow}"
            );
        }
        self.case.checks.iter().try_for_each(|check| check(trace))
    }

    /// Judges the trace of one node of several. It saw only part of the path, so unless the case
    /// asks for more it may be vague, but it may not be wrong.
    pub fn alone(&self, node: usize, trace: &Trace) -> Result<()> {
        let trace = &self.without_stalls(trace);
        ensure!(trace.lost_events() == 0, "{} events were lost", trace.lost_events());
        let mut allowed = self.case.side_effects.clone();
        for attempt in self.case.attempts() {
            allowed.extend(attempt.expect.cause_with(self.kprobes));
            allowed.extend(attempt.expect.cause_with(false).filter(|_| self.lacks_module_btf));
            allowed.extend(VAGUE.iter().filter(|_| attempt.expect.cause.is_some()));
            let mut flows = flows_of(&attempt.client, trace);
            if attempt.expect.cause.is_none() && !flows.is_empty() {
                ensure!(
                    flows.iter().all(|it| it.findings.is_empty()),
                    "a healthy flow got a finding: {}",
                    flows[0]
                );
            }
            for (_, expect) in attempt.alone.iter().filter(|(index, _)| *index == node) {
                allowed.extend(expect.cause_with(self.kprobes));
                if flows.is_empty() {
                    // Past the other node's NAT, only the protocol is left to know it by.
                    let protocol = attempt.client.protocol.to_string();
                    let candidates = trace.flows.iter().filter(|flow| !self.is_claimed(flow));
                    flows = candidates.filter(|flow| flow.protocol == protocol).collect();
                }
                self.attempt(attempt, expect, &flows)?;
            }
        }
        for flow in &trace.flows {
            let is_allowed = |finding: &Finding| allowed.contains(&&*finding.cause);
            ensure!(flow.findings.iter().all(is_allowed), "a wrong finding: {flow}");
            ensure!(
                flow.verdict != "failed" || !flow.findings.is_empty(),
                "failed with no finding: {flow}"
            );
        }
        Ok(())
    }

    /// Judges the trace made after the fix. Only a whole trace is sure to hold every client's flow.
    pub fn mended(&self, trace: &Trace, is_whole: bool) -> Result<()> {
        let trace = &self.without_stalls(trace);
        ensure!(trace.lost_events() == 0, "{} events were lost", trace.lost_events());
        for flow in &trace.flows {
            ensure!(flow.findings.is_empty() && flow.verdict != "failed", "not healthy: {flow}");
        }
        for attempt in self.case.attempts().filter(|it| is_whole && it.expect.is_reported()) {
            let is_ok = flows_of(&attempt.client, trace).iter().any(|flow| flow.verdict == "ok");
            ensure!(is_ok, "no ok flow for {}", attempt.client.description);
        }
        Ok(())
    }

    /// An emulated processor can hold any exchange up for a second, and svctrace is then right to
    /// call it slow. That is a finding only where the case is about delay.
    fn without_stalls(&self, trace: &Trace) -> Trace {
        const SLOW: &str = "slow-reply";
        let mut trace = trace.clone();
        if self.is_emulated && self.case.attempts().all(|it| it.expect.cause != Some(SLOW)) {
            let took_long = |flow: &Flow| {
                let times =
                    ["latency_ms", "handshake_ms"].map(|name| flow.rest.get(name)?.as_f64());
                times.iter().flatten().any(|&millis| millis >= 1000.0)
            };
            let is_stalled = |it: &&mut Flow| {
                it.verdict == "degraded"
                    && it.findings.iter().all(|it| it.cause == SLOW)
                    && took_long(it)
            };
            for flow in trace.flows.iter_mut().filter(is_stalled) {
                (flow.verdict, flow.findings) = ("ok".into(), Vec::new());
            }
        }
        trace
    }

    fn attempt(&self, attempt: &Attempt, expect: &Expect, flows: &[&Flow]) -> Result<()> {
        let client = &attempt.client.description;
        let is_healthy = |flow: &Flow| flow.verdict == "ok" && flow.findings.is_empty();
        let judged: Vec<_> =
            flows.iter().filter(|it| !(expect.among_healthy && is_healthy(it))).collect();
        if judged.is_empty() && expect.is_reported() {
            bail!(
                "{client}: no flow with {} among its {}",
                expect.cause.unwrap_or("verdict ok"),
                flows.len()
            );
        }
        judged.iter().try_for_each(|flow| {
            let is_lesser = self.lacks_module_btf && expect.check(flow, false).is_ok();
            expect
                .check(flow, self.kprobes && !is_lesser)
                .with_context(|| format!("{client}\n{flow}\n"))
        })
    }

    fn is_claimed(&self, flow: &Flow) -> bool {
        self.case.attempts().any(|attempt| is_from(&attempt.client, flow))
    }
}

pub fn holds(text: &str, words: &[&str]) -> Result<()> {
    let missing: Vec<_> = words.iter().filter(|word| !text.contains(**word)).collect();
    ensure!(missing.is_empty(), "{missing:?} should be in:\n{text}");
    Ok(())
}

pub fn flows_of<'a>(client: &Client, trace: &'a Trace) -> Vec<&'a Flow> {
    trace.flows.iter().filter(|flow| is_from(client, flow)).collect()
}

fn is_from(client: &Client, flow: &Flow) -> bool {
    flow.ends().is_some_and(|(from, to)| client.made(&flow.protocol, from.ip(), to))
}
