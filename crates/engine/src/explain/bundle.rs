//! The facts that are read for each place of a break, whether or not a cause asks for them.
//!
//! A recording then holds what a later release's causes will want to know.

use events::Query;
use events::link::RouteQuery;

use super::case::Case;

/// No finding waits for these, unless a cause asks too.
pub fn ask_for_bundles(case: &Case) {
    let mut ends: Vec<_> = case.trip.path().rev().filter(|at| !at.is_plain()).collect();
    ends.dedup_by_key(|at| at.place());
    for at in ends {
        let (netns, mark, tuple) = (at.seen.netns, at.seen.mark, at.outer_tuple());
        let (src, dst) = (tuple.src.ip(), tuple.dst.ip());
        let route =
            |dst, mark| Query::Route(RouteQuery { netns, dst, src: None, input: None, mark });
        let bundle = [
            Query::Namespace { netns },
            Query::RoutingRules { netns, ipv6: dst.is_ipv6() },
            route(dst, mark),
            route(src, 0),
            Query::Routes { netns, dst },
            Query::Neighbours { netns, address: dst },
        ];
        bundle.into_iter().for_each(|query| case.facts.keep_fresh(at.node, query));
    }
    let last = case.last();
    if !last.is_plain() && !last.is_transmit() {
        let sockets = Query::Sockets { netns: last.seen.netns, port: last.tuple().dst.port() };
        case.facts.keep_fresh(last.node, sockets);
    }
}
