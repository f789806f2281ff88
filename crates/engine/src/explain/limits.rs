//! What the trace could not see, where that bears on a finding.

use events::blind_spot::{BlindSpot, Hidden};
use events::kernel::{DropReason, Probe};
use events::{Event, NodeId};

use super::Cause;
use super::case::{Case, list};
use crate::locate::BreakKind;
use crate::track::sighting::Place;

const PLAIN_CAPTURE: &str = "a plain capture lacks drops, conntrack state, rules and settings; \
                             `svctrace trace` on the node records them";
const ONE_DIRECTION: &str = "no flow of this capture to that port has both directions, so its filter or a \
                             one-way mirror may have left the answers out";
const MOST_NAMED: usize = 3;

#[derive(Clone)]
pub struct Limit {
    pub words: String,
    /// How to look past it, if the cause could be hiding there.
    pub check: Option<&'static str>,
}

pub fn of(case: &Case, root: &Cause) -> Vec<Limit> {
    let mut limits = Vec::from_iter(fallback(case));
    let last = case.last();
    if last.is_plain() {
        let port = (case.flow.protocol, case.flow.asked().dst.port());
        let is_one_way =
            case.nodes.get(&last.node).is_some_and(|it| !it.answered_ports.contains(&port));
        if is_one_way && !case.kind.is_observed() {
            limits.push(Limit {
                words: ONE_DIRECTION.into(),
                check: Some("capture both directions"),
            });
        }
        // What DNS says, and when, shows as well in any capture.
        let is_about_content =
            matches!(case.kind, BreakKind::NoAnswer | BreakKind::ErrorAnswer | BreakKind::Late);
        let check = (root.only_describes() || !is_about_content).then_some("trace on the node");
        limits.push(Limit { words: PLAIN_CAPTURE.into(), check });
    } else {
        limits.extend(unseen_drops(case).into_iter().chain(unseen_arrival(case)));
        limits.extend(bearing_blind_spots(case).into_iter().take(MOST_NAMED));
    }
    limits.extend(case.losses.iter().cloned());
    limits
}

/// The packet may have gone on, or died, where no probe looks.
pub fn may_hide_end(case: &Case) -> bool {
    bearing_blind_spots(case).iter().any(|limit| limit.check.is_some())
}

fn fallback(case: &Case) -> Option<Limit> {
    let fallback = case.flow.fallback.filter(|it| it.connected_at.is_some())?;
    let (target, delay) = (fallback.target, (fallback.began - case.flow.began()).as_millis());
    let words =
        format!("the same host turned to {target} over IPv4 {delay} ms later, and connected");
    Some(Limit { words, check: None })
}

fn unseen_drops(case: &Case) -> Option<Limit> {
    let is_blind = case.drop().is_none() && !case.has_probe(case.last().node, Probe::Drops);
    is_blind.then(|| Limit {
        words: "drops could not be traced on this node".into(),
        check: Some("see why with `svctrace doctor`"),
    })
}

fn unseen_arrival(case: &Case) -> Option<Limit> {
    let is_sealed = case.last().packet.seal.is_some() && case.kind == BreakKind::Unanswered;
    is_sealed.then(|| Limit {
        words: "its peer may have got the encrypted packet, which is recorded there only if it is seen to be dropped".into(),
        check: Some("capture the encrypted packets on the peer's uplink"),
    })
}

fn xdp(case: &Case, place: Place, spot: &BlindSpot) -> Limit {
    let links = case.facts.store.namespace(place).into_iter().flat_map(|it| &it.links);
    let mut programs: Vec<_> =
        links.filter_map(|link| Some(link.xdp.as_ref()?.program.to_string())).collect();
    programs.dedup();
    let running = if programs.is_empty() {
        String::new()
    } else {
        format!(", which runs {},", list(programs))
    };
    Limit {
        words: format!(
            "{spot} in {}{running} can drop or divert packets unseen",
            case.place(place)
        ),
        check: Some("ask whatever loaded it, which `bpftool net` names"),
    }
}

/// Those that could explain the break come first.
fn bearing_blind_spots(case: &Case) -> Vec<Limit> {
    let has_vanished = matches!(case.kind, BreakKind::Unanswered | BreakKind::Incomplete)
        && !case.last().is_delivery();
    let is_stray = [DropReason::OtherHost, DropReason::NotForThisHost]
        .into_iter()
        .any(|it| case.last().is_drop_for(it));
    let may_be_diverted =
        is_stray && case.trip.find(|event| *event == Event::XdpRedirect).is_none();
    let bearing = blind_spots(case).into_iter().filter_map(|(node, spot)| {
        let place = Place { node, netns: spot.netns };
        let mut there = case.flow.sightings().filter(|at| at.place() == place);
        let (effect, check) = match spot.kind {
            Hidden::SocketLoadBalancing => {
                let is_affected = case.flow.origin().node == node && case.backend().is_none();
                let words = format!(
                    "the trace cannot see {spot}, so the client may have asked for a Service's address"
                );
                return is_affected.then_some(Limit { words, check: None });
            }
            Hidden::Xdp if may_be_diverted => return Some(xdp(case, place, &spot)),
            _ if !has_vanished => return None,
            // It acts before the packet is seen on its device, or even in its namespace.
            Hidden::Xdp => return Some(xdp(case, place, &spot)),
            Hidden::Ipsec => there.next().map(|_| {
                ("encrypt a packet, which the trace then loses", "watch /proc/net/xfrm_stat")
            })?,
            _ => there.find(|at| spot.names.iter().any(|name| *name == at.seen.device.name)).map(
                |_| ("hide the rest of a packet's way", "capture on that device's other end"),
            )?,
        };
        let words = format!("{spot} in {} can {effect}", case.place(place));
        Some(Limit { words, check: Some(check) })
    });
    let mut limits: Vec<_> = bearing.collect();
    limits.sort_by_key(|limit| limit.check.is_none());
    limits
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
    let remains = |(node, spot): &(NodeId, BlindSpot)| {
        case.nodes.get(node).is_none_or(|it| spot.kind.remains_with(&it.start.coverage))
    };
    at_start.chain(since).filter(remains).collect()
}
