//! A network card that gets a tunnel's checksum offload wrong.

use std::time::Duration;

use super::prelude::*;
use crate::diagnose::Brief;
use crate::model::observation::ChecksumState;
use crate::model::packet::{Checksum, verify_checksums};

const FEATURE: &str = "tx-checksum-ip-generic";
/// Flows further apart than this say nothing about each other.
const CONTRAST_WITHIN: Duration = Duration::from_secs(120);

/// The sending side of the tunnel.
pub struct Offloading {
    pub evidence: Vec<String>,
    /// The packet left with its checksum unfinished, and this turns that off.
    pub command: Option<String>,
}

pub fn offloading(case: &Case) -> Option<Offloading> {
    let (tunnel, sent) = case.tunnel_entrance()?;
    let (place, uplink) = (sent.place(), &sent.seen.device);
    let read = |device| ask!(case, place, Offload { netns: place.netns, device });
    let is_on = read(tunnel.index)
        .map(|it| it.checksum_features.iter().any(|name| name.starts_with("tx-checksum")));
    let is_unfinished = sent.seen.checksum == ChecksumState::Unfinished;
    let state = |is_on| if is_on { "on" } else { "off" };
    let evidence = [
        is_on.map(|is_on| {
            format!("{FEATURE} is {} for {} in {}", state(is_on), tunnel.name, case.place(place))
        }),
        read(uplink.index)
            .map(|card| format!("the uplink {} has the driver {}", uplink.name, card.driver)),
        is_unfinished
            .then(|| format!("the packet left {} with its checksum left to the card", uplink.name)),
    ];
    let command = format!("ethtool -K {} {FEATURE} off", shell_word(&tunnel.name));
    Some(Offloading {
        evidence: evidence.into_iter().flatten().collect(),
        command: (is_unfinished && is_on != Some(false)).then(|| case.command(place, command)),
    })
}

pub const TURN_OFF: &str = "turn checksum offload off on the sending tunnel device of every node; for \
                            Calico, set featureDetectOverride to ChecksumOffloadBroken=true";

/// The flows that were answered through the same tunnel at about the same time.
pub fn contrasts<'a>(case: &Case<'a>, sent: &Sighting) -> impl Iterator<Item = &'a Brief> + Clone {
    let (ends, time) = (sent.outer_tuple(), sent.time);
    case.history.beside(case.flow).filter(move |other| {
        other.was_answered
            && other.tunnel == Some((ends.src.ip(), ends.dst.ip()))
            && (other.began - time).max(time - other.began) <= CONTRAST_WITHIN
    })
}

/// The outer packet's arrival, and what is wrong with its outer and its inner checksum.
fn arrival<'a>(case: &Case<'a>) -> Option<(&'a Sighting, [Option<String>; 2])> {
    let at = case.trip.path().find(|at| at.is_receive() && at.tunnel().is_some())?;
    // Between virtual devices a packet travels with its checksum unfinished, and is trusted.
    let is_checked = matches!(at.seen.checksum, ChecksumState::Unchecked | ChecksumState::Summed);
    let fault = |checksum| match checksum {
        Checksum::Unfinished(field) if is_checked => Some(format!(
            "holds {field:#06x}, the unfinished sum that was left for a card to complete"
        )),
        Checksum::Bad(field) if is_checked => {
            Some(format!("holds {field:#06x}, which does not match the packet"))
        }
        _ => None,
    };
    let (outer, inner) = verify_checksums(&at.packet, &at.seen.bytes);
    Some((at, [fault(outer), fault(inner)]))
}

fn bad_checksum(case: &Case, is_outer: bool) -> Option<Draft> {
    let (came, [outer_fault, inner_fault]) = arrival(case)?;
    let (last, layer) = (case.last(), if is_outer { "outer" } else { "inner" });
    require(last.tunnel().is_some() == is_outer)?;
    let fault = if is_outer { outer_fault } else { inner_fault };
    let is_refused =
        case.drop().is_some_and(|(_, drop)| drop.is("UDP_CSUM") || drop.is("TCP_CSUM"));
    let is_invalid = case
        .drop()
        .is_some_and(|(at, drop)| drop.is_netfilter() && at.seen.tracking == Tracking::None);
    let is_ignored = matches!(case.symptom, Symptom::WrongSource | Symptom::Unanswered);
    require(is_refused || fault.is_some() && (is_invalid || is_ignored))?;
    let rule =
        is_invalid.then(|| rules::behind_drop(case, case.trip)).flatten().and_then(rules::sole);
    let effect = match rule {
        Some(rule) => format!("Conntrack called it INVALID, so {} dropped it", rules::name(rule)),
        None if is_invalid => "Conntrack called it INVALID, and netfilter dropped it".into(),
        None if is_refused => format!("It was dropped for that {}", case.at(last)),
        None => "It was of no use to its receiver".into(),
    };
    let summary = format!(
        "{} arrived {} with a bad {layer} checksum. {effect}",
        case.packet(came),
        case.at(came)
    );
    let sender = came.outer_tuple().src.ip();
    let draft = Draft::new(
        is_refused || is_invalid,
        format!("bad {layer} checksum from {sender}"),
        summary,
    )
    .and(fault.map(|fault| format!("the {layer} checksum field {fault}")))
    .because(case.fate());
    Some(match offloading(case) {
        Some(Offloading { evidence, command: Some(command) }) => draft.and(evidence).fix(TURN_OFF).run([command]),
        Some(Offloading { evidence, .. }) if !evidence.is_empty() => {
            draft.and(evidence).fix("the sender finished the checksum itself, so look for what alters packets between the nodes")
        }
        _ => draft.fix(format!("{TURN_OFF}. On {sender}, run `ethtool -K DEVICE {FEATURE} off`")),
    })
}

const REMEDY: &str = "Run `ethtool -K DEVICE tx-checksum-ip-generic off` for the tunnel device on \
                              every node. For Calico, set ChecksumOffloadBroken=true.";

pub const OUTER: Cause = Cause {
    name: "tunnel-outer-checksum",
    title: "the peer dropped the tunnel's outer packet for its checksum",
    happens: "The sender leaves the checksum for its card to finish, and the card, often a virtual \
              one, gets tunnelled packets wrong. Ping works, as its checksum is never offloaded.",
    evidence: "The outer packet arrived with a bad checksum and was dropped. With the sender's \
               recording too, the finding names its tunnel device, offload state and driver.",
    remedy: REMEDY,
    diagnose: |case| bad_checksum(case, true),
};

pub const INNER: Cause = Cause {
    name: "tunnel-inner-checksum",
    title: "the packet came out of the tunnel with a bad checksum",
    happens: "As for tunnel-outer-checksum, but it is the inner checksum that the card leaves \
              unfinished. Conntrack calls the packet INVALID, or the pod drops it.",
    evidence: "The checksum was checked against the captured bytes on arrival. A `ctstate INVALID` \
               rule that did the dropping is named as the effect, not the cause.",
    remedy: REMEDY,
    diagnose: |case| bad_checksum(case, false),
};

pub const OFFLOAD_SUSPECTED: Cause = Cause {
    name: "tunnel-offload-suspected",
    title: "ping crosses the tunnel, and packets with an offloaded checksum do not",
    happens: "The same fault as tunnel-outer-checksum or tunnel-inner-checksum, seen from the sender \
              alone. A filter on the other node that lets only ping through looks the same.",
    evidence: "The packet left with its checksum offloaded and got no answer, ping was answered \
               through the same tunnel, and no TCP or UDP was. It is never more than likely.",
    remedy: "Turn the offload off and try again, or record on the peer too for proof.",
    diagnose: offload_suspected,
};

fn offload_suspected(case: &Case) -> Option<Draft> {
    let sent = case.silent_exit().filter(|at| at.tunnel().is_some())?;
    require(case.is_opening() && case.flow.protocol != Protocol::Icmp)?;
    let Offloading { evidence, command } = offloading(case)?;
    let mut answered = contrasts(case, sent);
    require(answered.clone().all(|other| other.protocol == Protocol::Icmp))?;
    let (ping, command) = (answered.next()?, command?);
    let summary = format!(
        "{} left {} with its checksum offloaded, and nothing came back, while ping passes through the same tunnel",
        case.packet(sent),
        case.at(sent)
    );
    let headline = format!("checksum offload suspected on {}", case.tunnel_entrance()?.0.name);
    let draft = Draft::likely(headline, summary)
        .because(format!(
            "a ping to {} was answered, and its checksum is never offloaded",
            ping.sent.dst.ip()
        ))
        .and(evidence)
        .fix(format!(
            "{TURN_OFF}. For proof, record on {} too and read both files together",
            sent.outer_tuple().dst.ip()
        ));
    Some(draft.run([command]))
}
