//! Features that hide part of a packet's path from the probes. None of them is a fault.

use super::survey::Survey;
use super::{Note, listed};
use crate::model::link::Link;

pub fn socket_balancing(node: &Survey) -> Option<Note> {
    // Other programs on this hook, such as a security agent's, only allow or deny.
    let balancers = node.connect_programs.iter().map(String::as_str).filter(|name| {
        ["cil_sock", "sock4_connect", "calico_"].iter().any(|prefix| name.starts_with(prefix))
    });
    let names = Some(listed(balancers)).filter(|names| !names.is_empty())?;
    let summary = format!(
        "The BPF program {names} picks a Service's backend when a socket connects, so no packet \
         ever carries a Service address, and a Service without backends sends no packet at all."
    );
    let advice = "Select flows by pod, port or backend address, not by Service address";
    Some(node.note("socket-load-balancing", summary, advice.into()))
}

pub fn on_devices(node: &Survey) -> impl Iterator<Item = Note> {
    let spot = |name, is_one: fn(&Link) -> bool, effect: &str, advice: &str| {
        let devices = listed(node.links().filter(|link| is_one(link)).map(|link| &*link.name));
        (!devices.is_empty())
            .then(|| node.note(name, format!("{devices}: {effect}"), advice.into()))
    };
    let ipsec = (node.ipsec_associations > 0).then(|| {
        let summary = format!(
            "IPsec has {} security associations. An encrypted packet cannot be tied to its flow.",
            node.ipsec_associations
        );
        node.note("encrypted-overlay", summary, TRACE_BOTH.into())
    });
    let spots = [
        spot(
            "netkit",
            |link| link.kind == "netkit",
            "netkit runs BPF programs inside the device, where what they do has no hop of its own.",
            "`bpftool net` lists the programs",
        ),
        spot(
            "xdp",
            |link| link.has_xdp,
            "an XDP program runs before every probe, so what it drops or redirects is never seen.",
            "Trace the sending node too; `bpftool net` lists the program",
        ),
        spot(
            "encrypted-overlay",
            |link| link.kind == "wireguard",
            "WireGuard encrypts what passes, so on the uplink a packet cannot be tied to its flow.",
            TRACE_BOTH,
        ),
    ];
    spots.into_iter().chain([ipsec]).flatten()
}

const TRACE_BOTH: &str = "Trace both nodes, with `svctrace cluster`, to see what arrives";
