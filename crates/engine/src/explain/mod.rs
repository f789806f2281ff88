//! (flow, facts) → findings. Nothing here reads a clock or the node.
//!
//! The causes are tried in order, the most specific first, and the first that the evidence
//! supports is the root cause. The last few fit any trouble, so there is always a finding.

mod case;
mod cause;
mod causes;
mod facts;
mod firewall;
mod history;
mod limits;
mod names;
mod path;
mod reasons;
mod rules;
mod timeline;

pub use case::{Case, NodeRecord, Nodes};
pub use cause::{Cause, Family};
pub use causes::{FAMILIES, catch_all};
pub use facts::{FactStore, Facts, Wanted};
pub use firewall::shown;
pub use history::{FlowSummary, History, question_hash};
pub use names::Names;
pub use timeline::Timeline;

use crate::report::Finding;

/// In the order in which they are tried.
pub fn causes() -> impl Iterator<Item = &'static Cause> {
    causes::IN_ORDER.iter().copied()
}

/// `None` while facts are missing, unless `is_last_chance`.
pub fn diagnose(case: &Case, is_last_chance: bool) -> Option<Finding> {
    for cause in causes() {
        let found = (cause.diagnose)(case);
        if case.facts.is_missing_some() && !is_last_chance {
            return None;
        }
        if let Some(found) = found {
            let found = limits::admit(case, found.and(fallback(case)));
            return Some(found.into_finding(cause, flow_in_words(case)));
        }
    }
    None
}

fn fallback(case: &Case) -> Option<String> {
    let fallback = case.flow.fallback.filter(|it| it.connected_at.is_some())?;
    let delay = (fallback.began - case.flow.began()).as_millis();
    Some(format!(
        "the same host turned to {} over IPv4 {delay} ms later, and connected",
        fallback.target
    ))
}

/// What makes any finding stand alone.
fn flow_in_words(case: &Case) -> String {
    let asked = case.flow.asked();
    let backend =
        case.flow.backend().map(|backend| format!(", translated to {}", case.address(backend)));
    format!(
        "the flow is {} {} → {}{}, first seen {}",
        case.flow.protocol,
        case.address(asked.src),
        case.address(asked.dst),
        backend.unwrap_or_default(),
        case.at(case.flow.origin()),
    )
}
