//! kube-proxy's nftables mode.

use super::ServicePort;
use crate::plan::{Lab, Node, Step};

pub fn install(lab: &Lab, node: &Node) -> Step {
    let (ip, pods, cluster) = (lab.layout.nft_family(), node.pod_net, lab.cluster_net);
    node.nft(format!(
        "table {ip} cni {{
            chain masq {{
                type nat hook postrouting priority 110
                {ip} saddr {pods} {ip} daddr != {cluster} masquerade
            }}
        }}"
    ))
}

pub fn sync(lab: &Lab, node: &Node, ports: &[ServicePort]) -> Step {
    let mut script = skeleton(lab);
    for port in ports {
        let lines = if port.endpoints.is_empty() { turn_away(port) } else { translate(lab, port) };
        for (verb, rest) in lines {
            script += &format!("add {verb} {} kube-proxy {rest}\n", lab.layout.nft_family());
        }
    }
    node.nft(script)
}

fn skeleton(lab: &Lab) -> String {
    let (ip, address) = (lab.layout.nft_family(), lab.layout.by_family("ipv4_addr", "ipv6_addr"));
    let invalid = if lab.drops_invalid { "ct state invalid drop" } else { "" };
    format!(
        r#"add table {ip} kube-proxy
delete table {ip} kube-proxy
table {ip} kube-proxy {{
    comment "rules for kube-proxy"
    map no-endpoint-services {{ type {address} . inet_proto . inet_service : verdict; }}
    map no-endpoint-nodeports {{ type inet_proto . inet_service : verdict; }}
    map service-ips {{ type {address} . inet_proto . inet_service : verdict; }}
    map service-nodeports {{ type inet_proto . inet_service : verdict; }}
    chain reject-chain {{
        comment "helper for @no-endpoint-services / @no-endpoint-nodeports"
        reject
    }}
    chain service-endpoints-check {{
        {ip} daddr . meta l4proto . th dport vmap @no-endpoint-services
    }}
    chain nodeport-endpoints-check {{
        fib daddr type local meta l4proto . th dport vmap @no-endpoint-nodeports
    }}
    chain services {{
        {ip} daddr . meta l4proto . th dport vmap @service-ips
        fib daddr type local meta l4proto . th dport vmap @service-nodeports
    }}
    chain mark-for-masquerade {{
        meta mark set meta mark | 0x4000
    }}
    chain masquerading {{
        meta mark & 0x4000 == 0 return
        meta mark set meta mark ^ 0x4000
        masquerade fully-random
    }}
    chain filter-input {{
        type filter hook input priority -110
        ct state new jump nodeport-endpoints-check
        ct state new jump service-endpoints-check
    }}
    chain filter-forward {{
        type filter hook forward priority -110
        {invalid}
        ct state new jump service-endpoints-check
    }}
    chain filter-output {{
        type filter hook output priority -110
        ct state new jump service-endpoints-check
    }}
    chain nat-prerouting {{
        type nat hook prerouting priority -100
        jump services
    }}
    chain nat-output {{
        type nat hook output priority -100
        jump services
    }}
    chain nat-postrouting {{
        type nat hook postrouting priority 100
        jump masquerading
    }}
}}
"#
    )
}

/// What to add, and the words after the table's name.
type Addition = (&'static str, String);

fn turn_away(port: &ServicePort) -> Vec<Addition> {
    let (service, protocol) = (port.service, port.port.protocol);
    let verdict = if port.port.endpoints.is_empty() { "goto reject-chain" } else { "drop" };
    let element = |map: &str, key: String| {
        ("element", format!("{map} {{ {key} comment \"{}\" : {verdict} }}", port.name()))
    };
    let key = format!("{} . {protocol} . {}", service.address, service.port);
    let node_port = service.node_port.map(|number| format!("{protocol} . {number}"));
    std::iter::once(element("no-endpoint-services", key))
        .chain(node_port.map(|key| element("no-endpoint-nodeports", key)))
        .collect()
}

fn translate(lab: &Lab, port: &ServicePort) -> Vec<Addition> {
    let (service, protocol, ip) = (port.service, port.port.protocol, lab.layout.nft_family());
    let (address, number) = (service.address, service.port);
    let path = format!("{}/{protocol}/{}", service.name, port.port.name);
    let chain = format!("service-{}-{path}", port.digest(None, 8));
    let mut lines = vec![("chain", chain.clone())];
    let mut choices = Vec::new();
    for (index, pod) in port.endpoints.iter().enumerate() {
        let place = format!("{}/{}", pod.address, pod.port).replace(':', ".");
        let own = format!("endpoint-{}-{path}__{place}", port.digest(Some(pod), 8));
        lines.extend([
            ("chain", own.clone()),
            ("rule", format!("{own} {ip} saddr {} jump mark-for-masquerade", pod.address)),
            ("rule", format!("{own} meta l4proto {protocol} dnat to {}", pod.endpoint())),
        ]);
        choices.push(format!("{index} : goto {own}"));
    }
    let from_outside = format!("{ip} saddr != {}", lab.cluster_net);
    lines.extend([
        ("rule", format!("{chain} {ip} daddr {address} {protocol} dport {number} {from_outside} jump mark-for-masquerade")),
        ("rule", format!("{chain} numgen random mod {} vmap {{ {} }}", choices.len(), choices.join(", "))),
        ("element", format!("service-ips {{ {address} . {protocol} . {number} : goto {chain} }}")),
    ]);
    if let Some(number) = service.node_port {
        let external = format!("external-{}-{path}", port.digest(None, 8));
        lines.push(("chain", external.clone()));
        if !service.local_only {
            lines.push(("rule", format!("{external} jump mark-for-masquerade")));
        }
        lines.extend([
            ("rule", format!("{external} goto {chain}")),
            ("element", format!("service-nodeports {{ {protocol} . {number} : goto {external} }}")),
        ]);
    }
    lines
}
