//! kube-proxy's iptables mode, on either back end.

use super::ServicePort;
use crate::plan::{Lab, Node, Step};

const NEW: &str = "-m conntrack --ctstate NEW";

pub fn comment(text: &str) -> String {
    format!("-m comment --comment \"{text}\"")
}

pub fn install(lab: &Lab, node: &Node) -> Step {
    let portals = comment("kubernetes service portals");
    let external = comment("kubernetes externally-visible service portals");
    let forwarding = comment("kubernetes forwarding rules");
    let invalid = match lab.drops_invalid {
        true => "-A KUBE-FORWARD -m conntrack --ctstate INVALID -j DROP",
        false => "",
    };
    let rules = format!(
        r#"*filter
:KUBE-SERVICES - [0:0]
:KUBE-EXTERNAL-SERVICES - [0:0]
:KUBE-FORWARD - [0:0]
-A INPUT {NEW} {external} -j KUBE-EXTERNAL-SERVICES
-A FORWARD {forwarding} -j KUBE-FORWARD
-A FORWARD {NEW} {portals} -j KUBE-SERVICES
-A FORWARD {NEW} {external} -j KUBE-EXTERNAL-SERVICES
-A OUTPUT {NEW} {portals} -j KUBE-SERVICES
{invalid}
-A KUBE-FORWARD {forwarding} -m mark --mark 0x4000/0x4000 -j ACCEPT
-A KUBE-FORWARD -m comment --comment "kubernetes forwarding conntrack rule" -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT
COMMIT
*nat
:KUBE-SERVICES - [0:0]
:KUBE-POSTROUTING - [0:0]
:KUBE-MARK-MASQ - [0:0]
:CNI-MASQ - [0:0]
-A PREROUTING {portals} -j KUBE-SERVICES
-A OUTPUT {portals} -j KUBE-SERVICES
-A POSTROUTING -m comment --comment "kubernetes postrouting rules" -j KUBE-POSTROUTING
-A POSTROUTING -j CNI-MASQ
-A KUBE-MARK-MASQ -j MARK --or-mark 0x4000
-A KUBE-POSTROUTING -m mark ! --mark 0x4000/0x4000 -j RETURN
-A KUBE-POSTROUTING -j MARK --xor-mark 0x4000
-A KUBE-POSTROUTING -m comment --comment "kubernetes service traffic requiring SNAT" -j MASQUERADE --random-fully
-A CNI-MASQ -s {pods} ! -d {cluster} -j MASQUERADE
COMMIT
"#,
        pods = node.pod_net,
        cluster = lab.cluster_net,
    );
    node.feed(format!("{}-restore --wait --noflush", lab.layout.iptables()), rules)
}

/// The lines of one `iptables-restore`. Declaring a chain empties it.
#[derive(Default)]
struct Tables {
    filter: Vec<String>,
    nat_chains: Vec<String>,
    nat: Vec<String>,
}

pub fn sync(lab: &Lab, node: &Node, ports: &[ServicePort]) -> Step {
    let mut tables = Tables::default();
    for port in ports {
        match port.endpoints.is_empty() {
            true => tables.turn_away(port),
            false => tables.translate(lab, port),
        }
    }
    let rules = format!(
        r#"*filter
:KUBE-SERVICES - [0:0]
:KUBE-EXTERNAL-SERVICES - [0:0]
{}
COMMIT
*nat
:KUBE-SERVICES - [0:0]
:KUBE-NODEPORTS - [0:0]
{}
{}
-A KUBE-SERVICES -m comment --comment "kubernetes service nodeports; NOTE: this must be the last rule in this chain" -m addrtype --dst-type LOCAL -j KUBE-NODEPORTS
COMMIT
"#,
        tables.filter.join("\n"),
        tables.nat_chains.iter().map(|chain| format!(":{chain} - [0:0]\n")).collect::<String>(),
        tables.nat.join("\n"),
    );
    node.feed(format!("{}-restore --wait --noflush", lab.layout.iptables()), rules)
}

impl Tables {
    fn turn_away(&mut self, port: &ServicePort) {
        let (why, target) = match port.port.endpoints.is_empty() {
            true => ("has no endpoints", "REJECT"),
            false => ("has no local endpoints", "DROP"),
        };
        let (service, protocol) = (port.service, port.port.protocol);
        let matching = format!("{} -p {protocol}", comment(&format!("{} {why}", port.name())));
        self.filter.push(format!(
            "-A KUBE-SERVICES {matching} -d {} --dport {} -j {target}",
            service.address, service.port
        ));
        self.filter.extend(service.node_port.map(|number| {
            format!(
                "-A KUBE-EXTERNAL-SERVICES {matching} -m addrtype --dst-type LOCAL --dport {number} -j {target}"
            )
        }));
    }

    fn translate(&mut self, lab: &Lab, port: &ServicePort) {
        let (service, protocol, name) = (port.service, port.port.protocol, port.name());
        let kind = if service.local_only { "SVL" } else { "SVC" };
        let chain = format!("KUBE-{kind}-{}", port.digest(None, 16));
        let cluster_ip = format!(
            "{} -p {protocol} -d {} --dport {}",
            comment(&format!("{name} cluster IP")),
            service.address,
            service.port
        );
        self.nat.push(format!("-A KUBE-SERVICES {cluster_ip} -j {chain}"));
        self.nat
            .push(format!("-A {chain} {cluster_ip} ! -s {} -j KUBE-MARK-MASQ", lab.cluster_net));
        if let Some(number) = service.node_port {
            let external = format!("KUBE-EXT-{}", port.digest(None, 16));
            let why = comment(&format!("masquerade traffic for {name} external destinations"));
            self.nat.push(format!(
                "-A KUBE-NODEPORTS {} -p {protocol} --dport {number} -j {external}",
                comment(&name)
            ));
            if !service.local_only {
                self.nat.push(format!("-A {external} {why} -j KUBE-MARK-MASQ"));
            }
            self.nat.push(format!("-A {external} -j {chain}"));
            self.nat_chains.push(external);
        }
        for (index, pod) in port.endpoints.iter().enumerate() {
            let (own, to) = (format!("KUBE-SEP-{}", port.digest(Some(pod), 16)), pod.endpoint());
            let chance = match port.endpoints.len() - index {
                1 => String::new(),
                left => {
                    format!("-m statistic --mode random --probability {:.10}", 1.0 / left as f64)
                }
            };
            let named = comment(&name);
            self.nat.extend([
                format!("-A {chain} {} {chance} -j {own}", comment(&format!("{name} -> {to}"))),
                format!("-A {own} {named} -s {} -j KUBE-MARK-MASQ", pod.address),
                format!(
                    "-A {own} {named} -p {protocol} -m {protocol} -j DNAT --to-destination {to}"
                ),
            ]);
            self.nat_chains.push(own);
        }
        self.nat_chains.push(chain);
    }
}
