//! A tc or netkit program translates the request, and no program translates the reply back.

use super::prelude::*;
use crate::explain::programs::Suspect;
use crate::track::rewrites::Rewrite;

pub static CAUSES: &[&Cause] = &[&NOT_UNDONE];

/// Where a program gave the request its backend, and which it can have been.
pub fn of_request<'a>(case: &Case<'a>) -> Option<(Rewrite<'a>, Vec<Suspect<'a>>)> {
    let target = case.flow.asked().dst;
    let mut rewrites = case.flow.first_request()?.rewrites();
    let rewrite =
        rewrites.find(|it| it.before.tuple().dst == target && it.after.tuple().dst != target)?;
    let suspects = programs::rewriters(rewrite, |at, egress| super::tc::filters(case, at, egress));
    let is_ipvs = || {
        case.service(rewrite.before.place(), target)
            .and_then(|it| it.port.as_ref())
            .is_some_and(|port| port.backend.is_none())
    };
    (!suspects.is_empty() && (rewrite.is_at_device() || !is_ipvs())).then_some((rewrite, suspects))
}

pub static NOT_UNDONE: Cause = Cause {
    name: "program-nat-not-undone",
    title: "a tc or netkit program translated the request, and none translated the reply back",
    family: Family::WrongSource,
    happens: "An eBPF datapath does its own NAT, with a twin program and a map for the way back. The twin \
              is missing from a device, or has lost its entry. Netfilter's settings play no part.",
    evidence: "The request's destination changed at that program's hook, and the reply reached the client \
               unchanged. The finding lists the programs that the reply passed.",
    remedy: "Restart the agent that loads them, and check that its conntrack map is not full.",
    acts: Stops.on(&[WrongSource]),
    explain: not_undone,
};

fn not_undone(case: &Case) -> Option<Explanation> {
    let backend = case.backend().filter(|&it| case.trip.path().all(|at| at.tuple().src == it))?;
    let (rewrite, suspects) = of_request(case)?;
    let place = suspects[0].at.place();
    let hops = case.trip.within(place).filter(|at| at.is_hop());
    let on_hook = |at| {
        let egress = Sighting::is_transmit(at);
        let all = case.aside(|| super::tc::filters(case, at, egress)).into_iter().flatten();
        all.map(move |filter| Suspect { at, egress, filter })
    };
    let passed: Vec<_> = hops.flat_map(on_hook).collect();
    let way_back = match passed[..] {
        [] => "The reply passed no program there".into(),
        _ => format!("The reply passed {} unchanged", list(&passed)),
    };
    let summary = format!(
        "{} in {} translated {} to {backend}. {way_back}, and {}",
        programs::either(&suspects),
        case.place(place),
        case.flow.asked().dst,
        super::reply::arrived_wrong(case)
    );
    let found = Explanation::new(format!("reply lost its un-DNAT after {}", suspects[0].at.seen.device.name), summary)
        .seen(rewrite.after, format!("the request had its backend's address {}", case.at(rewrite.after)))
        .assuming_if(
            !rewrite.is_at_device(),
            "the change was not seen at the program's hook, and a stateless netfilter rule looks the same",
            "look for one with `nft list ruleset`",
        )
        .and(super::reply::reception(case));
    Some(found.fix(
        "restart the agent that loaded it, so that the program for replies is attached too, and check that its conntrack map is not full",
    ))
}
