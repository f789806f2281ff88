//! Settings known to break Services.

use std::net::IpAddr;

use super::survey::{Survey, forwarding_setting};
use super::{Note, listed};
use events::kernel::LinkKind;
use events::link::Link;
use events::rule::Backend;
use events::text::shell_word;

const NEARLY_FULL_PERCENT: u64 = 80;
/// Drivers that are widely reported to send tunnel packets with a bad inner checksum.
const BAD_TUNNEL_OFFLOAD: [&str; 1] = ["vmxnet3"];
const KEEP: &str = "and keep it in /etc/sysctl.d";

pub fn all(node: &Survey) -> impl Iterator<Item = Note> {
    let by_family = [false, true].into_iter().flat_map(|ipv6| {
        [bridge_netfilter(node, ipv6), forwarding(node, ipv6), both_back_ends(node, ipv6)]
    });
    let others = [device_forwarding(node), conntrack(node), tunnel_offload(node)];
    by_family.chain(others).flatten()
}

fn has_family(link: &Link, ipv6: bool) -> bool {
    link.addresses.iter().any(|net| match net.addr() {
        IpAddr::V4(_) => !ipv6,
        IpAddr::V6(address) => ipv6 && !address.is_unicast_link_local(),
    })
}

fn bridge_netfilter(node: &Survey, ipv6: bool) -> Option<Note> {
    let key = if ipv6 { "bridge-nf-call-ip6tables" } else { "bridge-nf-call-iptables" };
    let value = node.settings.get(&format!("net/bridge/{key}"))?.as_deref();
    let skips = |bridge: &&Link| {
        let calls_itself = if ipv6 { bridge.calls_ip6tables } else { bridge.calls_iptables };
        bridge.kind == LinkKind::Bridge
            && has_family(bridge, ipv6)
            && node.pod_links().any(|port| port.master == Some(bridge.index))
            && value.is_none_or(|value| value == "0" && !calls_itself)
    };
    let bridges = listed(node.links().filter(skips).map(|bridge| &*bridge.name));
    let set = node.command(&format!("sysctl -w net.bridge.{key}=1"));
    let (state, advice, commands) = match value {
        _ if bridges.is_empty() => return None,
        Some(_) => (format!("net.bridge.{key} is 0"), format!("Set it to 1, {KEEP}"), vec![set]),
        None => (
            "br_netfilter is not loaded".into(),
            "Load it, and list it in /etc/modules-load.d".into(),
            vec!["modprobe br_netfilter".into(), set],
        ),
    };
    let summary = format!(
        "{state}, so a reply between two pods on {bridges} skips NAT. \
         A Service then fails whenever its backend is on the client's node."
    );
    Some(node.note("bridge-netfilter-off", summary, advice).run(commands))
}

fn forwarding(node: &Survey, ipv6: bool) -> Option<Note> {
    let path = if ipv6 { "net/ipv6/conf/all/forwarding" } else { "net/ipv4/ip_forward" };
    // Many nodes have an IPv6 address of their own and pods with none, or the other way round.
    let uses = |link: &Link| has_family(link, ipv6) && !(ipv6 && Some(link.index) == node.uplink);
    let is_ipv6_only = ipv6 && !node.links().any(|link| has_family(link, false));
    let is_used = node.has_pods() && (node.links().any(uses) || is_ipv6_only);
    let key = path.replace('/', ".");
    (is_used && node.setting(path)? == "0" && (ipv6 || !forwards_by_device(node))).then_some(())?;
    let summary = format!("{key} is 0, so this node routes nothing for its pods.");
    let set = node.command(&format!("sysctl -w {key}=1"));
    let Some(accept_ra) = node.endangered_route.as_ref().filter(|_| ipv6) else {
        return Some(
            node.note("forwarding-off", summary, format!("Set it to 1, {KEEP}")).run([set]),
        );
    };
    let advice = "Set accept_ra to 2 first, or the default route, which a router advertised, is \
                  purged. Keep both in /etc/sysctl.d";
    let keep_route = node.command(&format!("sysctl -w {}", shell_word(&format!("{accept_ra}=2"))));
    Some(node.note("forwarding-off", summary, advice.into()).run([keep_route, set]))
}

/// OpenShift leaves ip_forward at 0, and turns forwarding on for the devices that need it.
fn forwards_by_device(node: &Survey) -> bool {
    let is_on = |link: &Link| node.setting(&forwarding_setting(link)) == Some("1");
    node.routers().filter(|link| has_family(link, false)).any(is_on)
}

fn device_forwarding(node: &Survey) -> Option<Note> {
    let is_everywhere = node.setting("net/ipv4/ip_forward")? == "1";
    (node.has_pods() && (is_everywhere || forwards_by_device(node))).then_some(())?;
    let is_off = |link: &&Link| node.setting(&forwarding_setting(link)) == Some("0");
    let serves_pods =
        |link: &Link| node.pod_links().any(|pod| pod.master.unwrap_or(pod.index) == link.index);
    let is_needed =
        |link: &&Link| is_everywhere || serves_pods(link) && link.kind != LinkKind::OpenVswitch;
    let devices: Vec<&Link> = node.routers().filter(is_off).filter(is_needed).collect();
    devices.first()?;
    let set = |link: &&Link| {
        format!("sysctl -w {}", shell_word(&format!("{}=1", forwarding_setting(link))))
    };
    let commands = devices.iter().map(|link| node.command(&set(link)));
    let summary = format!(
        "IPv4 forwarding is off on {}, so what comes in there for a pod or a Service is dropped.",
        listed(devices.iter().map(|link| &*link.name))
    );
    Some(node.note("forwarding-off", summary, format!("Turn it on, {KEEP}")).run(commands))
}

fn is_nearly_full(count: u64, limit: u64) -> bool {
    limit > 0 && count * 100 >= limit * NEARLY_FULL_PERCENT
}

fn conntrack(node: &Survey) -> Option<Note> {
    let number = |key| node.setting(&format!("net/netfilter/{key}"))?.parse::<u64>().ok();
    let (count, limit) = (number("nf_conntrack_count")?, number("nf_conntrack_max")?);
    is_nearly_full(count, limit).then(|| {
        let summary = format!(
            "conntrack holds {count} entries and nf_conntrack_max is {limit}. \
             When it is full, new connections are dropped."
        );
        let advice =
            "Raise it, and kube-proxy's conntrack.maxPerCore, or that sets the old value again";
        let set = format!("sysctl -w net.netfilter.nf_conntrack_max={}", limit * 4);
        node.note("conntrack-nearly-full", summary, advice.into()).run([set])
    })
}

/// These tables are the machine's, not a namespace's.
pub fn neighbour_tables(node: &Survey) -> impl Iterator<Item = Note> {
    let tables = node.neighbours.iter().zip([("ARP", "ipv4"), ("ND", "ipv6")]);
    let crowded =
        tables.filter(|(table, _)| is_nearly_full(table.entries.into(), table.limit.into()));
    crowded.map(|(table, (name, family))| {
        let summary = format!(
            "The {name} table holds {} entries and gc_thresh3 is {}. \
             When it is full, packets to new neighbours are dropped.",
            table.entries, table.limit
        );
        let limit = u64::from(table.limit) * 4;
        let set = format!("sysctl -w net.{family}.neigh.default.gc_thresh3={limit}");
        node.note("neighbours-nearly-full", summary, format!("Raise it, {KEEP}")).run([set])
    })
}

fn both_back_ends(node: &Survey, ipv6: bool) -> Option<Note> {
    let in_use = &node.backends[usize::from(ipv6)];
    let tool = if ipv6 { "ip6tables" } else { "iptables" };
    [Backend::IptablesLegacy, Backend::IptablesNft].iter().all(|it| in_use.contains(it)).then(|| {
        let summary = format!(
            "Both {tool}-legacy and {tool}-nft hold rules. A packet must pass both, each tool \
             shows only its own, and the first to translate a connection wins."
        );
        let advice = format!(
            "Compare `{}` with `{}`, and move kube-proxy, the CNI and the firewall to one of them",
            node.command(&format!("{tool}-legacy-save")),
            node.command(&format!("{tool}-nft-save"))
        );
        node.note("both-iptables-backends", summary, advice)
    })
}

fn tunnel_offload(node: &Survey) -> Option<Note> {
    let (card, driver) = node.links().find_map(|link| {
        let driver = &node.offloads.get(&link.index)?.driver;
        BAD_TUNNEL_OFFLOAD.contains(&driver.as_str()).then_some((&link.name, driver))
    })?;
    let tunnel = node
        .links()
        .filter(|link| matches!(link.kind, LinkKind::Vxlan | LinkKind::Geneve))
        .find(|link| {
            let features = node.offloads.get(&link.index).map(|offload| &offload.checksum_features);
            features.is_some_and(|all| all.iter().any(|name| name.starts_with("tx-checksum-ip")))
        })?;
    let summary = format!(
        "{} leaves checksums to the card, and {card} has the {driver} driver, which is known to \
         get them wrong inside tunnels. Ping then works between nodes while TCP and UDP do not.",
        tunnel.name
    );
    let off = format!("ethtool -K {} tx-checksum-ip-generic off", shell_word(&tunnel.name));
    let advice =
        "Turn that offload off; with Calico, set ChecksumOffloadBroken=true to keep it off".into();
    Some(node.note("tunnel-checksum-offload", summary, advice).run([node.command(&off)]))
}
