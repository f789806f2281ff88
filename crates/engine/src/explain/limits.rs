//! Adds to a finding what the trace could not see, where that bears on it.

use super::case::Case;
use super::cause::Explanation;
use events::NodeId;
use events::blind_spot::{BlindSpot, Hidden};
use crate::track::flow::BreakKind;
use crate::track::trip::Place;

const PLAIN_CAPTURE: &str = "a plain capture lacks drops, conntrack state, rules and settings; \
                             `svctrace trace` on the node records them";
const ONE_DIRECTION: &str = "no flow of this capture has both directions, so its filter or a one-way \
                             mirror may have left the answers out";
const MOST_NAMED: usize = 3;

pub fn admit(case: &Case, found: Explanation) -> Explanation {
    let last = case.last();
    if last.is_plain() {
        let is_one_way = case.nodes.get(&last.node).is_some_and(|node| !node.has_seen_answer);
        let filtered = (is_one_way && !case.kind.is_observed()).then(|| ONE_DIRECTION.into());
        return found.and(filtered).because(PLAIN_CAPTURE);
    }
    let has_vanished =
        matches!(case.kind, BreakKind::Unanswered | BreakKind::Incomplete) && !last.is_delivery();
    let relevant = blind_spots(case).into_iter().filter_map(|(node, spot)| {
        let place = Place { node, netns: spot.netns };
        let mut there = case.flow.sightings().filter(|at| at.place() == place);
        let effect = match spot.kind {
            Hidden::SocketLoadBalancing => {
                let is_affected = case.flow.origin().node == node && case.flow.backend().is_none();
                let line = format!(
                    "the trace cannot see {spot}, so the client may have asked for a Service's address"
                );
                return is_affected.then_some((line, false));
            }
            _ if !has_vanished => return None,
            // It acts before the packet is seen on its device, or even in its namespace.
            Hidden::Xdp => "drop or divert packets unseen",
            Hidden::Ipsec => there.next().map(|_| "encrypt a packet, which the trace then loses")?,
            _ => there
                .find(|at| spot.names.iter().any(|name| *name == at.seen.device.name))
                .map(|_| "hide the rest of a packet's way")?,
        };
        Some((format!("{spot} in {} can {effect}", case.place(place)), true))
    });
    let relevant: Vec<_> = relevant.collect();
    let is_in_doubt = relevant.iter().any(|&(_, could_explain_it)| could_explain_it);
    let found = found.and(relevant.into_iter().map(|(line, _)| line).take(MOST_NAMED));
    if is_in_doubt { found.unproven() } else { found }
}

/// As they were when each node started, unless its devices have been read since.
fn blind_spots(case: &Case) -> Vec<(NodeId, BlindSpot)> {
    let store = case.facts.store;
    let at_start = case.nodes.iter().flat_map(|(&node, record)| {
        let is_current = move |spot: &&BlindSpot| {
            spot.kind == Hidden::Ipsec
                || store.namespace(Place { node, netns: spot.netns }).is_none()
        };
        record
            .start
            .coverage
            .blind_spots
            .iter()
            .filter(is_current)
            .map(move |it| (node, it.clone()))
    });
    let since = store.namespaces().flat_map(|(place, namespace)| {
        BlindSpot::among(place.netns, &namespace.links).map(move |spot| (place.node, spot))
    });
    at_start.chain(since).collect()
}
