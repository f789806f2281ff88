//! (flow, facts) → findings. Nothing here reads a clock or the node.
//!
//! The causes are tried in order, the most specific first, and the first that the evidence
//! supports is the root cause. The last few fit any trouble, so there is always a finding.

mod case;
mod cause;
mod causes;
mod facts;
mod history;
mod names;
mod path;
mod reasons;
mod rules;
mod timeline;

pub use case::{Case, NodeRecord, Nodes};
pub use cause::{Cause, Family};
pub use causes::FAMILIES;
pub use facts::{FactStore, Facts, Wanted};
pub use history::{Brief, History, question_hash};
pub use names::Names;
pub use timeline::Timeline;

use crate::model::report::Finding;

const PLAIN_CAPTURE: &str = "a plain capture lacks drops, conntrack state, rules and settings; \
                             `svctrace trace` on the node records them";

/// In the order in which they are tried.
pub fn causes() -> impl Iterator<Item = &'static Cause> {
    causes::IN_ORDER.iter().copied()
}

/// `None` while facts are missing, unless `is_last_chance`.
pub fn diagnose(case: &Case, is_last_chance: bool) -> Option<Finding> {
    for cause in causes() {
        let draft = (cause.diagnose)(case);
        if case.facts.is_missing_some() && !is_last_chance {
            return None;
        }
        if let Some(draft) = draft {
            let lacking = case.last().is_plain().then(|| PLAIN_CAPTURE.into());
            return Some(draft.and(lacking).into_finding(cause, flow_in_words(case)));
        }
    }
    None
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
