//! The next hop's MAC address cannot be found, or is out of date.

use std::net::IpAddr;

use super::prelude::*;
use crate::explain::case::sysctl_name;
use crate::explain::holders::Holder;
use events::link::Neighbour;

pub static CAUSES: &[&Cause] = &[&UNANSWERED, &STALE, &TABLE_FULL];

pub static UNANSWERED: Cause = Cause {
    name: "neighbour-unanswered",
    title: "the next hop does not answer ARP or neighbour discovery",
    family: Family::Routing,
    happens: "Nothing on the link has that address: the pod is gone, or the next node is down. The \
              packet waits for three seconds, and is then dropped.",
    evidence: "That drop was seen, or the packet never left and the neighbour entry is unresolved. \
               A server whose way back to its client is unresolved is found too.",
    remedy: "If it is a pod's address, find why it is still an endpoint. If it is a gateway, check \
             that host and the route.",
    acts: Stops.on(LOST).effect_of(&[&TABLE_FULL, &super::hairpin::DISABLED]),
    explain: |case| unanswered(case).or_else(|| unanswered_on_way_back(case)),
};

fn is_unresolved(entry: &Neighbour) -> bool {
    matches!(entry.state, NeighbourState::Incomplete | NeighbourState::Failed)
}

pub fn method(address: IpAddr) -> &'static str {
    if address.is_ipv4() { "ARP" } else { "neighbour discovery" }
}

/// A reply that waits for its next hop is not seen until it is dropped, so the server looks silent.
fn unanswered_on_way_back(case: &Case) -> Option<Explanation> {
    let at = case.last();
    require(case.kind == Unanswered && case.is_opening() && !at.is_transmit())?;
    let (place, client) = (at.place(), at.tuple().src.ip());
    case.local_owner(place, at.tuple().dst.ip())?;
    let route = case.route(place, client, 0).filter(|route| !route.is_local)?;
    let (address, device) = (route.gateway.unwrap_or(client), route.device?);
    let entries = ask!(case, place, Neighbours { netns: place.netns, address })?;
    let entry = entries.iter().find(|entry| entry.device == device && is_unresolved(entry))?;
    let device = case.device_name(place, Some(device));
    let summary = format!(
        "{} arrived in {}, which cannot send a reply: {address} does not answer {} on {device}",
        case.packet(at),
        case.place(place),
        method(address)
    );
    let found = Explanation::new(format!("{address} does not answer on {device}"), summary)
        .because(case.fate())
        .because(format!("the neighbour entry of {address} is {}", entry.state))
        .assuming("no reply was seen to wait for it", format!("ping {address} from there"));
    Some(found.fix(format!(
        "check that {address} is on that link, and that the route to {client} is right"
    )))
}

fn unanswered(case: &Case) -> Option<Explanation> {
    let at = case.last();
    let has_failed = case.has_neighbour_failed();
    let is_held = case.drop().is_none() && !at.is_transmit() && !at.is_delivery();
    require(has_failed || is_held)?;
    let (address, link) = case.next_hop(at)?;
    let entries = ask!(case, at.place(), Neighbours { netns: at.seen.netns, address });
    let entry = entries.into_iter().flatten().find(|entry| entry.device == link.index);
    require(has_failed || is_unresolved(entry?))?;
    let method = method(address);
    let summary = format!(
        "{} could not be sent: {address} does not answer {method} on {} in {}",
        case.packet(at),
        link.name,
        case.place(at.place())
    );
    let found = Explanation::new(format!("{address} does not answer on {}", link.name), summary)
        .seen(at, case.fate())
        .assuming_if(
            !case.lacks_neighbour(),
            "it was not seen to be dropped for that",
            format!("ping {address} from there"),
        )
        .and(entry.map(|entry| format!("its neighbour entry is {}", entry.state)))
        .and((!link.carrier).then(|| format!("{} has no carrier", link.name)))
        .and(case.refusal());
    if link.tunnel.is_some() {
        return Some(found.fix(format!(
            "such a tunnel needs a permanent neighbour entry for {address}, which the CNI's agent writes: restart that on this node, and read its log"
        )));
    }
    let near = case.aside(|| case.neighbours(at.place(), link, address));
    if let Some(holder) = near.as_ref().and_then(|(_, holders)| holders.first()) {
        return Some(
            found
                .because(format!("{address} is held by {holder}"))
                .and(case.aside(|| arp_settings(case, holder, address)))
                .assuming(format!("what keeps {holder} from answering is not known"), "watch the question and its answer with tcpdump at both ends")
                .fix("look for what filters ARP or neighbour discovery between them: arptables, ebtables, arp_ignore, an isolated port or a VLAN"),
        );
    }
    let found = found.and(near.map(|_| format!("no pod of that node has {address}")));
    Some(found.fix(match address == at.outer_tuple().dst.ip() {
        true if at.tunnel().is_some() => format!(
            "check that the node at {address} is up. If no node has that address any more, the tunnel's entry is old: restart the CNI's agent"
        ),
        true => format!(
            "check that a pod or host still has {address}; if not, find why it is still in use"
        ),
        false => format!(
            "check that the gateway {address} is up, and that the route through it is current"
        ),
    }))
}

/// What makes a host ignore a question for its own address.
fn arp_settings(case: &Case, holder: &Holder, address: IpAddr) -> Vec<String> {
    let scopes = ["all", &holder.link.name].into_iter().filter(|_| address.is_ipv4());
    let paths = scopes.flat_map(|it| {
        ["arp_ignore", "arp_filter"].map(|name| format!("net/ipv4/conf/{it}/{name}"))
    });
    let set = paths
        .filter_map(|path| Some((case.number(holder.place, &path).filter(|&it| it > 0)?, path)));
    set.map(|(value, path)| format!("{} is {value} there", sysctl_name(&path))).collect()
}

pub static STALE: Cause = Cause {
    name: "neighbour-stale",
    title: "the frame went to a MAC address that its receiver does not have",
    family: Family::Routing,
    happens: "A pod was deleted or replaced, and the sender still has its old MAC address. A bridge \
              floods such a frame, and every pod discards it.",
    evidence: "Every device that got the frame dropped it as meant for another host.",
    remedy: "Flush the neighbour entry, or replace it if it is permanent. If the pod is gone, \
             find why its address is still in use.",
    acts: Stops.on(&[Dropped]).effect_of(&[&super::tunnel::STALE_MAC]),
    explain: stale,
};

fn stale(case: &Case) -> Option<Explanation> {
    let (end, _) = case.drop().filter(|(_, drop)| drop.is(DropReason::OtherHost))?;
    // The frame was addressed by the first device that sent it with that destination.
    let mac = case.trip.path().rev().find_map(|at| at.seen.ethernet)?.dst;
    let is_sender =
        |at: &&Sighting| at.is_transmit() && at.seen.ethernet.is_some_and(|it| it.dst == mac);
    let sent = case.trip.path().find(is_sender)?;
    let (address, link) = case.next_hop(sent)?;
    let entries = ask!(case, sent.place(), Neighbours { netns: sent.seen.netns, address })?;
    let entry = entries.iter().find(|entry| entry.device == link.index);
    let owner = case
        .trip
        .sightings()
        .iter()
        .find_map(|at| Some((at.place(), case.local_owner(at.place(), address)?.mac?)));
    let owner = owner.or_else(|| {
        let holders = case.holders(sent.place(), Sought::Address(address))?;
        if let [only] = holders[..] { Some((only.place, only.link.mac?)) } else { None }
    });
    // The entry is right, and the frame came in by a device that does not lead to its owner.
    require(owner.is_none_or(|(_, actual)| actual != mac))?;
    // A pod's gateway is often no one's address, and stands for the other end of the pod's veth.
    let is_gateway = address != sent.outer_tuple().dst.ip() && link.is_virtual_pair();
    let is_next = case.trip.path().filter(|at| at.is_transmit()).count() == 1;
    let peer = (is_gateway && is_next).then(|| case.link(end)).flatten();
    let peer = peer.filter(|peer| peer.master.is_none() && peer.mac != Some(mac));
    let summary = format!(
        "{} sent {} to {mac} for {address} on {}, and no device that got the frame has that MAC address",
        case.place(sent.place()),
        case.packet(sent),
        link.name
    );
    let found = Explanation::new(format!("stale MAC address for {address}"), summary)
        .assuming_if(owner.is_none() && peer.is_none(), format!("no traced device has {address}"), format!("compare {mac} with the MAC address of whatever has it"))
        .seen(end, format!("it was discarded as another host's, last {}", case.at(end)))
        .and(owner.map(|(place, actual)| {
            format!("{address} is at {actual} now, in {}", case.place(place))
        }))
        .and(entry.map(|entry| format!("the neighbour entry is {}", entry.state)))
        .and((owner.is_none() && link.kind == LinkKind::Bridge).then(|| {
            format!("if a pod does have {mac}, {} does not lead to it: see `bridge link` and `bridge fdb`", link.name)
        }));
    let change = |words: String| {
        case.command(sent.place(), format!("ip neigh {words} dev {}", shell_word(&link.name)))
    };
    if entry.is_none_or(|entry| entry.state != NeighbourState::Permanent) {
        let advice = format!(
            "forget the entry; if nothing has {address} any more, find why it is still in use"
        );
        return Some(found.fix(advice).run(entry.map(|_| change(format!("del {address}")))));
    }
    // Whoever pinned the entry did so because nothing answers for the address.
    let actual = owner.map(|(_, actual)| actual).or(peer.and_then(|peer| peer.mac));
    let replace = |actual| change(format!("replace {address} lladdr {actual} nud permanent"));
    let advice = format!(
        "the entry is permanent, so give it the MAC address that {address} stands for today. Then \
         find what changed that: systemd's MACAddressPolicy=persistent does, on a new veth"
    );
    let peer = peer.and_then(|it| Some(format!("{} has {} now", it.name, it.mac?)));
    Some(found.and(peer).fix(advice).run(actual.map(replace)))
}

pub static TABLE_FULL: Cause = Cause {
    name: "neighbour-table-full",
    title: "the ARP or neighbour table is full",
    family: Family::Routing,
    happens: "All the namespaces of a machine share one table. At gc_thresh3 entries, no new next \
              hop can be reached.",
    evidence: "No entry could be made for the next hop, or it could not be resolved while the table \
               was full and overflowing.",
    remedy: "Raise gc_thresh3, and gc_thresh2 with it, on the node.",
    acts: Stops.on(LOST),
    explain: table_full,
};

fn table_full(case: &Case) -> Option<Explanation> {
    let at = case.last();
    let is_refused = case.drop().is_some_and(|(_, drop)| {
        drop.is(DropReason::NeighbourNotMade) || drop.is_unexplained_in(Subsystem::NeighbourLookup)
    });
    require(is_refused || unanswered(case).is_some())?;
    let ipv6 = at.outer_tuple().dst.is_ipv6();
    let table = ask!(case, at.place(), NeighbourCount { netns: at.seen.netns, ipv6 })?;
    let (has_overflowed, is_full) = (table.overflows > 0, table.entries >= table.limit);
    // The question and its answer need entries too, so a full table makes a live host look silent.
    require(if is_refused { has_overflowed || is_full } else { has_overflowed && is_full })?;
    let setting = format!("net.{}.neigh.default.gc_thresh3", if ipv6 { "ipv6" } else { "ipv4" });
    let hop = case.next_hop(at).map(|(address, link)| format!("{address} on {}", link.name));
    let summary = format!(
        "{} could not be sent in {} because the neighbour table has no room to resolve {}: it holds {} entries, and {setting} is {}",
        case.packet(at),
        case.place(at.place()),
        hop.unwrap_or_else(|| "its next hop".into()),
        table.entries,
        table.limit
    );
    let found = Explanation::new("neighbour table is full", summary)
        .seen(at, case.fate())
        .assuming_if(
            !is_refused,
            "the next hop may simply be down",
            "look for \"neighbor table overflow\" in `dmesg`",
        )
        .because(format!("the table has overflowed {} times since boot", table.overflows))
        .fix("raise the limit on the node, and keep it in /etc/sysctl.d");
    Some(found.run([format!("sysctl -w {setting}={}", table.limit.saturating_mul(4).max(4096))]))
}
