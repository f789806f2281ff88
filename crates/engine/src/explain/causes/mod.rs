//! The causes, a file for each family.

mod beyond;
mod checksum;
mod conntrack;
mod delay;
mod dns;
mod endpoint;
mod entry;
mod filter;
mod general;
mod hairpin;
mod kubernetes;
mod mtu;
mod neighbour;
mod reply;
mod routing;
mod service;
mod tc;
mod tunnel;

use super::cause::{Cause, Family};
use crate::track::flow::BreakKind;
use events::observation::Drop;

/// A root cause comes before its effects, and may rely on the earlier ones having been ruled out.
pub const IN_ORDER: &[&Cause] = &[
    &delay::SLOW_REPLY,
    &delay::LATE_REPLY,
    &dns::TRUNCATED_TCP_BLOCKED,
    &dns::FORWARDING_LOOP,
    &dns::SERVER_ERROR,
    // A bad checksum makes a packet INVALID, which leads to drops and to replies that skip NAT.
    &checksum::OUTER,
    &checksum::INNER,
    &checksum::BAD,
    &hairpin::NOT_MASQUERADED,
    &reply::SERVER_WRONG_SOURCE,
    &tc::REDIRECT,
    &reply::BRIDGED_PAST_NAT,
    &reply::UNTRACKED,
    &conntrack::ZONE_MISMATCH,
    &entry::LOST,
    &reply::OUT_OF_WINDOW,
    &reply::BYPASSED_NAT_NODE,
    &reply::WRONG_SOURCE,
    // The kernel reports all of these as the same netfilter drop.
    &conntrack::TABLE_FULL,
    &conntrack::CLASH,
    &entry::STALE,
    &service::NO_ENDPOINTS,
    &service::NO_LOCAL_ENDPOINTS,
    &tunnel::PORT_FILTERED,
    &filter::RULE_REJECT,
    &filter::RULE_DROP,
    &filter::POLICY_DROP,
    &filter::QUEUE_DROP,
    &filter::NETFILTER_DROP,
    &tc::DROP,
    // These send a packet astray, to die of something else.
    &service::REQUEST_UNTRACKED,
    &entry::PREDATES_SERVICE,
    &service::RULES_MISSING,
    &hairpin::DISABLED,
    &routing::FORWARDING_DISABLED,
    &routing::MARK_SELECTS_WRONG_TABLE,
    &beyond::NOT_MASQUERADED,
    &tunnel::PORT_MISMATCH,
    &tunnel::VNI_MISMATCH,
    &tunnel::WRONG_PEER,
    &tunnel::STALE_MAC,
    &mtu::FRAGMENTS_LOST,
    &mtu::BLACK_HOLE,
    &kubernetes::NOT_AN_ENDPOINT,
    &routing::NO_ROUTE,
    &routing::REVERSE_PATH_FILTER,
    &neighbour::TABLE_FULL,
    &neighbour::UNANSWERED,
    &neighbour::STALE,
    &endpoint::LISTENS_ON_LOCALHOST,
    &endpoint::NOTHING_LISTENS,
    &endpoint::RECEIVE_BUFFER_FULL,
    &endpoint::LISTEN_QUEUE_FULL,
    &endpoint::SERVER_SILENT,
    &general::PACKET_DROPPED,
    // From here on, the packet's end was not seen.
    &beyond::LOST_BETWEEN_NODES,
    &checksum::OFFLOAD_SUSPECTED,
    &beyond::LEFT_NODE_UNANSWERED,
    &general::REFUSED,
    &general::NO_REPLY,
];

pub const FAMILIES: &[Family] = &[
    Family {
        name: "The reply has the wrong source",
        causes: &[
            &reply::BRIDGED_PAST_NAT,
            &reply::UNTRACKED,
            &reply::OUT_OF_WINDOW,
            &entry::LOST,
            &conntrack::ZONE_MISMATCH,
            &reply::BYPASSED_NAT_NODE,
            &reply::SERVER_WRONG_SOURCE,
            &reply::WRONG_SOURCE,
        ],
    },
    Family {
        name: "Service",
        causes: &[
            &service::NO_ENDPOINTS,
            &service::NO_LOCAL_ENDPOINTS,
            &service::RULES_MISSING,
            &service::REQUEST_UNTRACKED,
            &kubernetes::NOT_AN_ENDPOINT,
            &entry::STALE,
            &entry::PREDATES_SERVICE,
            &hairpin::DISABLED,
            &hairpin::NOT_MASQUERADED,
        ],
    },
    Family {
        name: "Filter",
        causes: &[
            &filter::RULE_DROP,
            &filter::RULE_REJECT,
            &filter::POLICY_DROP,
            &filter::QUEUE_DROP,
            &filter::NETFILTER_DROP,
            &tc::DROP,
            &tc::REDIRECT,
        ],
    },
    Family { name: "Conntrack", causes: &[&conntrack::TABLE_FULL, &conntrack::CLASH] },
    Family {
        name: "Routing",
        causes: &[
            &routing::FORWARDING_DISABLED,
            &routing::REVERSE_PATH_FILTER,
            &routing::NO_ROUTE,
            &routing::MARK_SELECTS_WRONG_TABLE,
            &beyond::NOT_MASQUERADED,
            &neighbour::UNANSWERED,
            &neighbour::STALE,
            &neighbour::TABLE_FULL,
        ],
    },
    Family {
        name: "Tunnel and MTU",
        causes: &[
            &checksum::OUTER,
            &checksum::INNER,
            &checksum::OFFLOAD_SUSPECTED,
            &tunnel::PORT_FILTERED,
            &tunnel::PORT_MISMATCH,
            &tunnel::VNI_MISMATCH,
            &tunnel::WRONG_PEER,
            &tunnel::STALE_MAC,
            &mtu::BLACK_HOLE,
            &mtu::FRAGMENTS_LOST,
        ],
    },
    Family {
        name: "Endpoint",
        causes: &[
            &endpoint::NOTHING_LISTENS,
            &endpoint::LISTENS_ON_LOCALHOST,
            &endpoint::RECEIVE_BUFFER_FULL,
            &endpoint::LISTEN_QUEUE_FULL,
            &endpoint::SERVER_SILENT,
            &delay::SLOW_REPLY,
            &delay::LATE_REPLY,
        ],
    },
    Family {
        name: "DNS",
        causes: &[&dns::SERVER_ERROR, &dns::TRUNCATED_TCP_BLOCKED, &dns::FORWARDING_LOOP],
    },
    Family {
        name: "Beyond this node",
        causes: &[&beyond::LOST_BETWEEN_NODES, &beyond::LEFT_NODE_UNANSWERED],
    },
    Family {
        name: "Anything else",
        causes: &[&checksum::BAD, &general::PACKET_DROPPED, &general::REFUSED, &general::NO_REPLY],
    },
];

/// The cause that claims nothing beyond the kind, for a flow that cannot be examined.
pub fn catch_all(kind: BreakKind, drop: Option<&Drop>) -> &'static Cause {
    match kind {
        BreakKind::WrongSource => &reply::WRONG_SOURCE,
        BreakKind::Dropped if drop.is_some_and(Drop::is_netfilter) => &filter::NETFILTER_DROP,
        BreakKind::Dropped => &general::PACKET_DROPPED,
        BreakKind::Corrupt => &checksum::BAD,
        BreakKind::Refused(_) => &general::REFUSED,
        BreakKind::Late => &delay::LATE_REPLY,
        BreakKind::Slow => &delay::SLOW_REPLY,
        BreakKind::ErrorAnswer => &dns::SERVER_ERROR,
        BreakKind::Incomplete => &mtu::FRAGMENTS_LOST,
        BreakKind::Ignored | BreakKind::Unanswered => &general::NO_REPLY,
    }
}

/// What every family uses.
mod prelude {
    pub(super) use crate::explain::case::{Case, ask, list, on_device};
    pub use crate::explain::cause::{Cause, Explanation};
    pub(super) use crate::explain::{firewall, reasons, rules};
    pub use crate::track::flow::BreakKind;
    pub use events::link::Link;
    pub use events::observation::{ConntrackState, Tracking};
    pub use events::packet::Tcp;
    pub use crate::track::trip::{Place, Role, Sighting, Trip};
    pub use events::{Event, Packet, Protocol};
    pub use events::text::shell_word;

    /// Goes on only if the evidence holds: `require(condition)?`.
    pub fn require(condition: bool) -> Option<()> {
        condition.then_some(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_cause_is_tried_once_and_listed_once() {
        let sorted = |causes: &mut dyn Iterator<Item = &&Cause>| {
            let mut names: Vec<_> = causes.map(|cause| cause.name).collect();
            names.sort_unstable();
            names
        };
        let tried = sorted(&mut IN_ORDER.iter());
        assert_eq!(tried, sorted(&mut FAMILIES.iter().flat_map(|family| family.causes)));
        assert!(tried.windows(2).all(|pair| pair[0] != pair[1]));
    }
}
