//! Cilium's own reasons for a drop, in words.

use super::prelude::Explanation;
use events::datapath::CiliumDrop;

const FIB_LOOKUP: u8 = 169;
const POLICY: &str = "endpoint get";
const MONITOR: &str = "monitor --type drop";

/// The numbers that have kept their meaning since Cilium 1.8, and the subcommand that looks further.
#[rustfmt::skip]
const REASONS: &[(u8, &str, &str)] = &[
    (132, "its source address is not the endpoint's", "endpoint list"),
    (133, "policy denied: no rule allows it", POLICY),
    (136, "it is too large, and may not be fragmented", "status --verbose"),
    (140, "a tail call was missed, as when programs are being replaced", "status --verbose"),
    (151, "its destination is stale or unroutable", "bpf ipcache list"),
    (155, "Cilium's conntrack map had no room for it", "bpf ct list global"),
    (158, "the Service has no backend", "service list"),
    (160, "no tunnel endpoint is known for its destination", "bpf ipcache list"),
    (167, "no NAT mapping could be found or made for it", "bpf nat list"),
    (FIB_LOOKUP, "the FIB lookup for its destination failed", MONITOR),
    (177, "its source is outside the load balancer's source ranges", "service list"),
    (181, "policy denied: a deny rule matches it", POLICY),
    (195, "it is not encrypted, and strict mode is on", "encrypt status"),
    (197, "no node id is known for its destination", "bpf nodeid list"),
    (203, "the endpoint's policy is not ready yet", "endpoint list"),
];

fn known(account: CiliumDrop) -> Option<&'static (u8, &'static str, &'static str)> {
    REASONS.iter().find(|(number, ..)| *number == account.reason)
}

pub fn is_of_routing(account: CiliumDrop) -> bool {
    account.reason == FIB_LOOKUP
}

pub fn add_account(found: Explanation, account: CiliumDrop) -> Explanation {
    let CiliumDrop { reason, endpoint, source_identity, destination_identity } = account;
    let found = match known(account) {
        Some((_, words, _)) => found.adding(format!("Cilium's reason is {reason}: {words}")),
        None => found.adding(format!("Cilium's reason is {reason}, which svctrace does not know")),
    };
    found.because(format!(
        "Cilium's record is from endpoint {endpoint}, with the identities {source_identity} → {destination_identity}"
    ))
}

pub fn advice(account: CiliumDrop) -> String {
    let command = match known(account).map_or(MONITOR, |it| it.2) {
        POLICY => format!("{POLICY} {}", account.endpoint),
        other => other.into(),
    };
    format!("look further with `cilium-dbg {command}` in this node's Cilium pod")
}
