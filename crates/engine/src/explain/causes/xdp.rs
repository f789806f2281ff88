//! An XDP program takes the packet before the stack has it.

use super::prelude::*;

pub static CAUSES: &[&Cause] = &[&DROP, &REDIRECT];

/// Such as "the XDP program filter (id 7) on eth0 in node node-1".
fn culprit(case: &Case, at: &Sighting) -> Option<String> {
    let xdp = case.link(at).filter(|link| link.has_xdp)?.xdp.as_ref();
    let who = xdp.map_or("an XDP program".into(), |it| format!("the XDP program {}", it.program));
    Some(format!("{who} {}", case.at(at)))
}

fn advice(case: &Case, at: &Sighting) -> String {
    let look = case
        .command(at.place(), format!("bpftool net show dev {}", shell_word(&at.seen.device.name)));
    format!(
        "ask whatever loaded it why. `{look}` names it, and `xdp-loader status` those behind a dispatcher"
    )
}

pub static DROP: Cause = Cause {
    name: "xdp-drop",
    title: "an XDP program dropped the packet",
    family: Family::Filter,
    happens: "Filters against floods, and some CNIs' policies, run before the kernel has taken a packet \
              in. No capture on that device shows what they drop.",
    evidence: "The drop was seen, as it is in generic mode and on a veth. In a card's driver it fires no \
               event, and the program is then named as a rival.",
    remedy: "Ask the program's owner why.",
    acts: Stops.on(&[Dropped]),
    explain: |case| {
        let (at, drop) =
            case.drop().filter(|(_, it)| it.is(DropReason::Xdp) || it.is_in(Subsystem::Xdp))?;
        let summary = format!(
            "{} was dropped by {}, before the stack saw it",
            case.packet(at),
            culprit(case, at)?
        );
        let found = Explanation::new(format!("dropped by XDP{}", on_device(at)), summary);
        Some(found.seen(at, reasons::account(drop)).fix(advice(case, at)))
    },
};

pub static REDIRECT: Cause = Cause {
    name: "xdp-redirect",
    title: "an XDP program sent the packet elsewhere",
    family: Family::Filter,
    happens: "A redirect skips routing and netfilter, and goes to another device or to a program's socket.",
    evidence: "The redirect was seen, and then the packet came to a host that it was not for, or was not \
               seen again. A redirect that delivers is healthy.",
    remedy: "Have the program's owner pass this traffic to the stack.",
    acts: Diverts.on(ASTRAY).leads_to(&[
        &super::reply::BYPASSED_NAT_NODE,
        &super::service::RULES_MISSING,
        &super::address::DUPLICATE,
    ]),
    explain: redirected,
};

fn redirected(case: &Case) -> Option<Explanation> {
    let at = case.trip.path().rfind(|at| at.seen.event == Event::XdpRedirect)?;
    let (end, is_last) = (case.last(), std::ptr::eq(case.last(), at));
    let is_nat_due = case.kind == WrongSource
        && super::reply::netfilter_translation(case).is_some_and(|nat| nat.place() == at.place());
    let is_stray =
        end.is_drop_for(DropReason::OtherHost) || end.is_drop_for(DropReason::NotForThisHost);
    let harm = match () {
        () if is_nat_due => {
            format!("NAT was not undone, and it {}", super::reply::arrived_wrong(case))
        }
        () if is_stray => format!("it came to {}, which it was not for", case.place(end.place())),
        () => is_last.then(|| "it was not seen again".to_owned())?,
    };
    let summary =
        format!("{} was redirected by {}, and {harm}", case.packet(at), culprit(case, at)?);
    let found = Explanation::new(format!("redirected by XDP{}", on_device(at)), summary)
        .seen(at, case.fate())
        .assuming_if(
            is_last,
            "it may have gone where it should, and been lost there",
            "trace its destination too",
        );
    Some(found.fix(advice(case, at)))
}
