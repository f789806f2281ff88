//! WireGuard has no peer or no session for the packet, or refuses its source.

use std::net::IpAddr;
use std::time::Duration;

use super::prelude::*;
use events::datapath::WireguardPeer;
use events::packet::Seal;

pub static CAUSES: &[&Cause] = &[&NO_PEER, &SOURCE_NOT_ALLOWED, &NO_HANDSHAKE];

/// The protocol uses no session for longer.
const SESSION: Duration = Duration::from_secs(180);
/// It tries a handshake this often.
const RETRY: Duration = Duration::from_secs(6);

fn peers<'a>(case: &Case<'a>, at: &Sighting) -> Option<&'a [WireguardPeer]> {
    ask!(case, at.place(), WireguardPeers { netns: at.seen.netns, device: at.seen.device.index })
        .map(Vec::as_slice)
}

fn peer_for(peers: &[WireguardPeer], address: IpAddr) -> Option<&WireguardPeer> {
    let fit = |peer: &WireguardPeer| {
        peer.allowed.iter().filter(|it| it.contains(&address)).map(|it| it.prefix_len()).max()
    };
    peers.iter().filter(|it| fit(it).is_some()).max_by_key(|it| fit(it))
}

fn describe(peer: &WireguardPeer) -> String {
    let name =
        peer.endpoint.map_or("a peer with no endpoint".into(), |it| format!("the peer at {it}"));
    format!("{name} has the allowed IPs {}", list(&peer.allowed))
}

fn look(case: &Case, at: &Sighting, what: &str) -> String {
    case.command(at.place(), format!("wg show {} {what}", shell_word(&at.seen.device.name)))
}

pub static NO_PEER: Cause = Cause {
    name: "wireguard-no-peer",
    title: "WireGuard has no peer to send the packet to",
    family: Family::Tunnel,
    happens: "A route leads into the device, but no peer's allowed IPs cover the destination, or that peer \
              has no endpoint. The CNI's agent has missed a node or a pod.",
    evidence: "The device dropped the packet, and its peers were read. No key is kept.",
    remedy: "Restart the CNI's agent, or add the range to the right peer.",
    acts: Stops.on(&[Dropped]),
    explain: no_peer,
};

fn no_peer(case: &Case) -> Option<Explanation> {
    let (at, drop) = case.drop().filter(|(_, drop)| drop.is_in(Subsystem::Wireguard))?;
    let (peers, dst) = (peers(case, at)?, at.outer_tuple().dst.ip());
    let (lack, advice) = match peer_for(peers, dst) {
        None => (
            format!("no peer's allowed IPs cover {dst}"),
            "add its range to the allowed IPs of its node's peer",
        ),
        Some(peer) => {
            require(peer.endpoint.is_none())?;
            (
                format!("the peer for {dst} has no endpoint"),
                "give that peer its node's address as its endpoint",
            )
        }
    };
    let summary = format!("{} was dropped by WireGuard {}: {lack}", case.packet(at), case.at(at));
    let found = Explanation::new(format!("no WireGuard peer for {dst}"), summary)
        .seen(at, reasons::account(drop))
        .and(peers.iter().take(4).map(describe));
    Some(found.fix(format!(
        "{advice}, which the CNI's agent does when it is restarted. `{}` lists them",
        look(case, at, "allowed-ips")
    )))
}

pub static SOURCE_NOT_ALLOWED: Cause = Cause {
    name: "wireguard-source-not-allowed",
    title: "the packet's source is outside its WireGuard peer's allowed IPs",
    family: Family::Tunnel,
    happens: "WireGuard takes from each peer only the sources that it would send to that peer. Others are \
              decrypted and discarded, with no drop event and no ICMP error.",
    evidence: "The lookup of the source was seen to give another peer, or none.",
    remedy: "Add the range to that peer's allowed IPs, or masquerade the traffic before the tunnel.",
    acts: Stops.on(&[Dropped]),
    explain: source_not_allowed,
};

fn source_not_allowed(case: &Case) -> Option<Explanation> {
    let (at, _) = case.drop().filter(|(_, drop)| drop.is(DropReason::WireguardSource))?;
    let src = at.outer_tuple().src.ip();
    let summary = format!(
        "{} was decrypted and discarded {}: {src} is not among the allowed IPs of the peer that sent it",
        case.packet(at),
        case.at(at)
    );
    let peers = case.aside(|| peers(case, at)).unwrap_or_default();
    let owner = peer_for(peers, src);
    let found = Explanation::new(format!("WireGuard does not allow {src}"), summary)
        .seen(
            at,
            if owner.is_some() {
                "that source belongs to another peer"
            } else {
                "the lookup of its source did not give its sender"
            },
        )
        .and(
            owner.into_iter().chain(peers.iter().take(4).filter(|_| owner.is_none())).map(describe),
        );
    Some(found.fix(format!(
        "if that node should send from {src}, add the range to its allowed IPs here, which `{}` lists",
        look(case, at, "allowed-ips")
    )))
}

pub static NO_HANDSHAKE: Cause = Cause {
    name: "wireguard-no-handshake",
    title: "the packet waits for a WireGuard handshake that gets no answer",
    family: Family::Tunnel,
    happens: "Without a session WireGuard holds packets back. Its peer stays silent if the port is filtered, \
              the endpoint is wrong, or either side has the other's old public key.",
    evidence: "The packet entered the device and never left it, and the peer has no recent handshake. It is \
               proven where the handshake was seen to be dropped.",
    remedy: "Allow the UDP port between the nodes, and compare their endpoints and public keys.",
    acts: Stops.on(&[Unanswered]),
    explain: no_handshake,
};

fn no_handshake(case: &Case) -> Option<Explanation> {
    let at = case.last();
    require(at.seen.event == Event::Encrypt && case.link(at)?.kind == LinkKind::Wireguard)?;
    let peer = peer_for(peers(case, at)?, at.outer_tuple().dst.ip())?;
    let endpoint = peer.endpoint.filter(|_| peer.handshake_age.is_none_or(|age| age > SESSION))?;
    let summary =
        format!("{} waits {} for a handshake with {endpoint}", case.packet(at), case.at(at));
    let found = Explanation::new(format!("no WireGuard handshake with {endpoint}"), summary).seen(
        at,
        peer.handshake_age.map_or("there has never been one".into(), |age| {
            format!("the last one was {} s ago", age.as_secs())
        }),
    );
    let is_its_handshake = |trip: &&Trip| {
        let lost = trip.first();
        let is_own = |end: std::net::SocketAddr| case.local_owner(at.place(), end.ip()).is_some();
        let tuple = lost.tuple();
        lost.packet.seal == Some(Seal::WireguardHandshake)
            && at.time - lost.time <= RETRY
            && (tuple.dst == endpoint && is_own(tuple.src)
                || tuple.src == endpoint && is_own(tuple.dst))
    };
    let Some((trip, (lost, drop))) = case
        .history
        .opaque_drops()
        .rfind(is_its_handshake)
        .and_then(|it| Some((it, it.fatal_drop()?)))
    else {
        return Some(found.assuming("why the handshake does not complete was not seen", "trace both nodes, and compare their `wg show`").fix(format!(
            "check that UDP port {} is open between the nodes, that {} is the peer's address, that each has the other's current public key, and that any preshared key is the same",
            endpoint.port(),
            endpoint.ip()
        )));
    };
    let rule = case
        .aside(|| rules::behind_drop(case, trip))
        .filter(|it| it.confirmed)
        .and_then(rules::sole);
    let by = rule.map_or_else(|| reasons::describe(drop), rules::name);
    let found = found.adding(format!(
        "the handshake {} → {} was dropped {}: {by}",
        lost.tuple().src,
        lost.tuple().dst,
        case.at(lost)
    ));
    let found = rule.into_iter().fold(found, |it, rule| it.blaming(case, lost, rule));
    Some(found.fix(match drop.is_netfilter() {
        true => format!(
            "allow UDP port {} between all nodes in the host firewall",
            lost.tuple().dst.port()
        ),
        false if drop.is_no_socket() => format!(
            "check that WireGuard is up there, and listens on the port of its endpoint, which `{}` shows",
            look(case, at, "endpoints")
        ),
        false => reasons::explain(drop).1.into(),
    }))
}
