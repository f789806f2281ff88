//! Features that hide part of a packet's path from the probes. None of them is a fault.

use super::survey::Survey;
use super::{Note, listed};
use events::blind_spot::Hidden;

pub fn socket_balancing(node: &Survey) -> Option<Note> {
    let names =
        listed(node.socket_programs.iter().map(String::as_str).filter(|_| !node.has_kprobes));
    // A security agent's program on this hook only allows or denies, and cannot be told apart.
    let summary = (!names.is_empty()).then(|| {
        format!(
            "The BPF program {names} runs in sockets' calls, where only kprobes see it. If it picks a Service's backend, \
             no packet ever carries a Service address, and a Service without backends sends no packet at all."
        )
    })?;
    let advice = "Select flows by pod, port or backend address, not by Service address";
    Some(node.note("socket-load-balancing", summary, advice.into()))
}

pub fn on_devices(node: &Survey) -> impl Iterator<Item = Note> {
    let spot = |name, kind: Hidden, effect: &str, advice: &str| {
        let devices = listed(node.links().filter(|link| kind.is_on(link)).map(|link| &*link.name));
        (!devices.is_empty() && (kind == Hidden::Xdp || !node.has_kprobes))
            .then(|| node.note(name, format!("{devices}: {effect}"), advice.into()))
    };
    let ipsec = (node.ipsec_associations > 0 && !node.has_kprobes).then(|| {
        let summary = format!(
            "IPsec has {} security associations. An encrypted packet cannot be tied to its flow.",
            node.ipsec_associations
        );
        node.note("encrypted-overlay", summary, TRACE_BOTH.into())
    });
    let spots = [
        spot(
            "netkit",
            Hidden::Netkit,
            "netkit runs BPF programs inside the device, where what they do has no hop of its own.",
            "`bpftool net` lists the programs",
        ),
        spot(
            "xdp",
            Hidden::Xdp,
            "an XDP program can send a packet back unseen, and in a card's driver also drop it unseen.",
            "Trace the sending node too; `bpftool net` lists the program",
        ),
        spot(
            "encrypted-overlay",
            Hidden::Wireguard,
            "WireGuard encrypts what passes, so on the uplink a packet cannot be tied to its flow.",
            TRACE_BOTH,
        ),
    ];
    spots.into_iter().chain([ipsec]).flatten()
}

const TRACE_BOTH: &str = "Trace both nodes, with `svctrace cluster`, to see what arrives";
