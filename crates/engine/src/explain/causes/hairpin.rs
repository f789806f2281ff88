//! A pod's request to a Service is sent back to the pod itself.

use super::prelude::*;

pub static CAUSES: &[&Cause] = &[&DISABLED, &NOT_MASQUERADED];

fn translated_to_itself<'a>(case: &Case<'a>) -> Option<&'a Sighting> {
    require(case.backend()?.ip() == case.flow.asked().src.ip())?;
    case.flow.translated_at()
}

pub static DISABLED: Cause = Cause {
    name: "hairpin-disabled",
    title: "a pod cannot reach itself through a Service, as its bridge port has hairpin off",
    family: Family::Service,
    happens: "The Service picks the client's own pod. A bridge does not send a frame back out of \
              the port that it came in on, unless that port is in hairpin mode.",
    evidence: "The request was translated to the client's own address and went no further than the \
               bridge, and the port's hairpin flag is off.",
    remedy: "Set hairpinMode in the CNI's bridge configuration, or the kubelet's --hairpin-mode.",
    acts: Stops.on(LOST),
    explain: disabled,
};

fn disabled(case: &Case) -> Option<Explanation> {
    let place = translated_to_itself(case)?.place();
    let came = case.trip.within(place).find(|at| at.is_receive() && case.is_request())?;
    let port = case.link(came).filter(|port| port.hairpin == Some(false))?;
    let bridge = case.namespace(place)?.link(port.master?)?;
    let went_back = |at: &Sighting| at.is_transmit() && at.seen.device.index == port.index;
    require(case.last().place() == place && !case.trip.within(place).any(went_back))?;
    require(case.drop().is_none_or(|(_, drop)| drop.is_in(Subsystem::Bridge)))?;
    let summary = format!(
        "the Service sent the request back to the client's own address {}, and {} in {} would not \
         return it through {}, whose hairpin flag is off",
        case.flow.asked().src.ip(),
        bridge.name,
        case.place(place),
        port.name
    );
    let found = Explanation::new(format!("hairpin is off on {}", port.name), summary)
    .seen(case.last(), case.fate())
    .assuming_if(case.drop().is_none(), "the bridge was not seen to drop it", "turn hairpin on, and try again")
    .fix(
        "turn hairpin on for the port, and set hairpinMode in the CNI's configuration for new pods",
    );
    let command =
        format!("ip link set dev {} type bridge_slave hairpin on", shell_word(&port.name));
    Some(found.run([case.command(place, command)]))
}

pub static NOT_MASQUERADED: Cause = Cause {
    name: "hairpin-not-masqueraded",
    title: "a pod's request came back to it with its own address as the source",
    family: Family::Service,
    happens: "When a Service picks the client's own pod, the node must masquerade the request. \
              Otherwise the pod gets a packet from itself, which it drops or answers internally.",
    evidence: "The request went back to the pod with the same source and destination address.",
    remedy: "Restore kube-proxy's KUBE-MARK-MASQ and KUBE-POSTROUTING rules, and check that nothing \
             clears its mark. In IPVS mode, set net.ipv4.vs.conntrack to 1.",
    acts: Diverts.on(ASTRAY).leads_to(&[&super::reply::BYPASSED_NAT_NODE]),
    explain: not_masqueraded,
};

fn not_masqueraded(case: &Case) -> Option<Explanation> {
    let place = translated_to_itself(case)?.place();
    // Over IPv6 the pod takes the request, and it is the reply that goes wrong.
    let request = if case.is_request() { case.trip } else { case.flow.first_request()? };
    let went = request.within(place).rfind(|at| at.is_transmit())?;
    let is_back = request.last().place() != place || request.fatal_drop().is_none();
    let address = went.tuple().src.ip();
    require(is_back && address == went.tuple().dst.ip())?;
    require(
        case.link(went)?.kind != LinkKind::Bridge && case.local_owner(place, address).is_none(),
    )?;
    let summary = format!(
        "the Service sent the request back to the client's own pod, and {} did not masquerade it, \
         so {address} got a packet from its own address",
        case.place(place)
    );
    let found = Explanation::new("hairpin request was not masqueraded", summary)
        .seen(
            went,
            format!(
                "it left {} as {}, with mark {:#x}",
                case.at(went),
                went.tuple(),
                went.seen.mark
            ),
        )
        .because(case.fate());
    Some(found.fix(
        "restart kube-proxy to restore its masquerade rules (KUBE-MARK-MASQ, KUBE-POSTROUTING), and \
         check that no other rule clears the mark or accepts the packet first",
    ))
}
