//! Devices whose packets do not fit through the next one.

use super::survey::Survey;
use super::{Note, listed};
use events::kernel::LinkKind;
use events::link::Link;
use events::text::shell_word;

const SYMPTOM: &str = "Handshakes work, and large packets depend on fragments or ICMP errors.";

pub fn mismatches(node: &Survey) -> impl Iterator<Item = Note> {
    let tunnels = node.links().filter_map(|link| tunnel_too_wide(node, link));
    let bridges = node.links().filter_map(|link| uneven_bridge(node, link));
    tunnels.chain(bridges).chain(pods_too_wide(node))
}

fn tunnel_too_wide(node: &Survey, tunnel: &Link) -> Option<Note> {
    let &(underlay, is_ipv6) = node.underlays.get(&tunnel.index)?;
    let underlay = node.namespace.link(underlay).filter(|link| link.index != tunnel.index)?;
    // One that takes its settings from each packet, as Cilium's does, has its limit in the routes.
    let overhead = match (&tunnel.kind, tunnel.tunnel.as_ref()?.vni) {
        (LinkKind::Vxlan | LinkKind::Geneve, None) => return None,
        (LinkKind::Vxlan | LinkKind::Geneve, _) => 30,
        _ => 0,
    } + if is_ipv6 { 40 } else { 20 };
    let fits = underlay.mtu.saturating_sub(overhead);
    (tunnel.mtu > fits).then(|| {
        let summary = format!(
            "{} has MTU {} and adds {overhead} bytes, but {} carries only {}. {SYMPTOM}",
            tunnel.name, tunnel.mtu, underlay.name, underlay.mtu
        );
        let set = node.command(&format!("ip link set {} mtu {fits}", shell_word(&tunnel.name)));
        node.note("mtu-mismatch", summary, format!("Lower it, and set the CNI's MTU to {fits}"))
            .run([set])
    })
}

fn uneven_bridge(node: &Survey, bridge: &Link) -> Option<Note> {
    let ports = node
        .links()
        .filter(|port| bridge.kind == LinkKind::Bridge && port.master == Some(bridge.index));
    let narrow = ports.clone().min_by_key(|port| port.mtu)?;
    let wide = ports.max_by_key(|port| port.mtu).filter(|wide| wide.mtu > narrow.mtu)?;
    let summary = format!(
        "On {}, {} has MTU {} and {} has {}. A bridge drops a frame that is too big for a port, \
         and tells nobody.",
        bridge.name, wide.name, wide.mtu, narrow.name, narrow.mtu
    );
    let advice = "Restart the pods that were made before the CNI's MTU changed".into();
    Some(node.note("mtu-mismatch", summary, advice))
}

fn pods_too_wide(node: &Survey) -> Option<Note> {
    let ways_out = node.links().filter(|l| l.tunnel.is_some() || Some(l.index) == node.uplink);
    let way_out = ways_out.min_by_key(|link| link.mtu).filter(|_| node.has_pods())?;
    let wide = node.pod_links().filter(|link| link.mtu > way_out.mtu);
    let mtu = wide.clone().map(|link| link.mtu).max()?;
    let summary = format!(
        "The pods on {} have MTU {mtu}, but their way out, {}, has {}. {SYMPTOM}",
        listed(wide.map(|link| &*link.name)),
        way_out.name,
        way_out.mtu
    );
    let advice = format!("Set the CNI's MTU to {}, and restart those pods", way_out.mtu);
    Some(node.note("mtu-mismatch", summary, advice))
}
