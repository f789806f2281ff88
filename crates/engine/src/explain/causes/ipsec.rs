//! The two ends of an IPsec tunnel disagree.

use super::prelude::*;
use crate::explain::case::outer;
use events::packet::{Seal, TunnelKind};

pub static CAUSES: &[&Cause] = &[&NO_STATE, &WRONG_KEY, &REPLAY, &POLICY];

const STATES: &str = "ip xfrm state list nokeys";

/// The packet's own drop, or that of what its peer sent just after, which cannot be read.
fn refusal(
    case: &Case,
    reason: DropReason,
    headline: &str,
    why: &str,
    advice: &str,
) -> Option<Explanation> {
    let last = case.last();
    let own = case.drop().map(|(at, _)| at).filter(|at| at.is_drop_for(reason.clone()));
    let answer = || {
        let tunnel =
            last.tunnel().filter(|it| it.kind == TunnelKind::Esp && case.kind == Unanswered)?;
        case.history.opaque_drops().map(Trip::first).find(|at| {
            at.place() == last.place()
                && at.is_drop_for(reason.clone())
                && at.tuple().src.ip() == tunnel.tuple.dst.ip()
                && (last.time..last.time + case.timeout).contains(&at.time)
        })
    };
    let at = own.or_else(answer)?;
    let Seal::Esp { spi, sequence } = at.packet.seal? else { return None };
    let packet = match own {
        Some(_) => case.packet(at),
        None => format!(
            "{} got no answer, and the ESP packet {} that came next",
            case.packet(last),
            outer(at)
        ),
    };
    let summary =
        format!("{packet} was dropped in {}: {why} (SPI {spi:#x})", case.place(at.place()));
    let found = Explanation::new(format!("{headline} on {}", case.node(at.node)), summary)
        .seen(at, format!("the kernel refused sequence number {sequence} for that reason"))
        .assuming_if(
            own.is_none(),
            "what that packet carried is not known",
            "record on the peer too, and give both files to `svctrace read`",
        );
    Some(
        found.fix(format!(
            "{advice}. Compare `{}` with the sender's",
            case.command(at.place(), STATES)
        )),
    )
}

pub static NO_STATE: Cause = Cause {
    name: "ipsec-no-state",
    title: "the receiver has no IPsec security association for the packet's SPI",
    family: Family::Tunnel,
    happens: "One node has moved to a new key, or has restarted, and the other does not have that association.",
    evidence: "The kernel's lookup of the SPI failed for the encrypted packet, which is tied to the flow.",
    remedy: "Finish the key rotation on every node, or restart the agent or IKE daemon.",
    acts: Stops.on(&[Dropped, Unanswered]),
    explain: |case| {
        let advice =
            "have the CNI's agent or the IKE daemon set the association up again on both nodes";
        refusal(
            case,
            DropReason::IpsecNoState,
            "unknown IPsec SPI",
            "no security association there is for it",
            advice,
        )
    },
};

pub static WRONG_KEY: Cause = Cause {
    name: "ipsec-wrong-key",
    title: "the encrypted packet failed its integrity check",
    family: Family::Tunnel,
    happens: "Both nodes have the SPI, with different keys or algorithms, as when a key is changed without a new \
              SPI. Damage on the way looks the same.",
    evidence: "The kernel's check failed for the encrypted packet. No key is read.",
    remedy: "Rotate to a new key with a new SPI on every node.",
    acts: Stops.on(&[Dropped, Unanswered]),
    explain: |case| {
        let why =
            "it failed its integrity check, so the nodes' keys differ or it was damaged on the way";
        refusal(
            case,
            DropReason::IpsecIntegrity,
            "IPsec integrity check failed",
            why,
            "rotate to a new key, with a new SPI, on every node",
        )
    },
};

pub static REPLAY: Cause = Cause {
    name: "ipsec-replay",
    title: "the receiver takes the encrypted packet for a replay",
    family: Family::Tunnel,
    happens: "The sender made its association anew and counts from 1, while the receiver kept the old one. Or \
              packets are reordered by more than the replay window.",
    evidence: "The kernel's replay check failed for the encrypted packet, and no copy of it arrived.",
    remedy: "Renew the association on both nodes. For reordering, widen the window.",
    acts: Stops.on(&[Dropped, Unanswered]),
    explain: |case| {
        let why = "its sequence number is behind the replay window, or has been seen";
        refusal(
            case,
            DropReason::IpsecReplay,
            "IPsec replay check failed",
            why,
            "renew the association on both nodes",
        )
    },
};

pub static POLICY: Cause = Cause {
    name: "ipsec-policy-mismatch",
    title: "an IPsec policy refused the packet",
    family: Family::Tunnel,
    happens: "A policy demands encryption that the packet did not have, expects another association than it \
              came by, or has none to send it with.",
    evidence: "The kernel dropped the packet for that reason. The finding says whether it had been encrypted. \
               On the sending host the kernel gives no reason, and the policy is inferred.",
    remedy: "Give both nodes matching policies, through the CNI's agent or the IKE daemon.",
    acts: Stops.on(&[NotSent, Dropped]),
    explain: |case| policy(case).or_else(|| policy_of_sender(case)),
};

fn policy(case: &Case) -> Option<Explanation> {
    let (at, drop) = case.drop().filter(|(_, drop)| drop.is(DropReason::IpsecPolicy))?;
    let sealed = case.trip.path().find_map(|it| it.packet.seal);
    let how = match sealed {
        Some(_) if at.packet.seal.is_some() => "the policy covers the encrypted packet itself, so its UDP port needs a bypass".into(),
        Some(Seal::Esp { spi, .. }) => format!("it had come by SPI {spi:#x}, which the policy's template does not accept"),
        _ => "it was not seen to be encrypted: the policy blocks it, demands that it come so, or has no association to send it with".into(),
    };
    let summary = format!(
        "{} was refused by an IPsec policy in {}: {how}",
        case.packet(at),
        case.place(at.place())
    );
    let found =
        Explanation::new(format!("refused by an IPsec policy on {}", case.node(at.node)), summary)
            .seen(at, reasons::account(drop));
    Some(found.fix(format!(
        "compare `{}` on both nodes. The counter that rises in /proc/net/xfrm_stat tells which way they differ",
        case.command(at.place(), "ip xfrm policy")
    )))
}

/// A policy that blocks fails the call, and one with no association gives a route that discards.
fn policy_of_sender(case: &Case) -> Option<Explanation> {
    let at = case.last();
    let is_blocked = at.call().is_some_and(|it| it.errno == libc::EPERM && it.programs.is_empty());
    let is_discarded = at.drop().is_some_and(|it| it.function.name() == "dst_discard_out");
    require(is_blocked || is_discarded)?;
    require(case.route(at.place(), at.outer_tuple().dst.ip(), at.seen.mark)?.error.is_none())?;
    let (what, counter) = match at.call() {
        Some(call) => (
            format!("{}, as it does where an IPsec policy blocks", super::call::in_words(call)),
            "XfrmOutPolBlock",
        ),
        None => (
            format!(
                "{} was discarded, as it is where an IPsec policy has no association yet for",
                case.packet(at)
            ),
            "XfrmOutNoStates",
        ),
    };
    let summary = format!(
        "in {}, {what} {}, to which there is a route",
        case.place(at.place()),
        at.tuple().dst
    );
    let found =
        Explanation::new(format!("stopped by an IPsec policy on {}", case.node(at.node)), summary)
            .assuming(
                "the policy was not seen to act",
                format!("watch {counter} in /proc/net/xfrm_stat there"),
            );
    Some(found.fix(format!(
        "check `{}`, and that the CNI's agent or the IKE daemon has set up its associations",
        case.command(at.place(), "ip xfrm policy")
    )))
}
