//! kube-proxy's IPVS mode: virtual servers, their addresses on a dummy device, and a few rules
//! that match address sets.

use super::ServicePort;
use super::iptables::comment;
use crate::plan::{Lab, Node, Step};

const DEVICE: &str = "kube-ipvs0";

pub fn install(lab: &Lab, node: &Node) -> Step {
    let (prefix, family) = (set_prefix(lab), lab.layout.by_family("inet", "inet6"));
    let sets = format!(
        "create {prefix}-CLUSTER-IP hash:ip,port family {family}\n\
         create {prefix}-LOOP-BACK hash:ip,port,ip family {family}\n\
         create {prefix}-NODE-PORT-TCP bitmap:port range 0-65535\n\
         create {prefix}-NODE-PORT-UDP bitmap:port range 0-65535\n"
    );
    let rules = format!(
        ":KUBE-NODE-PORT - [0:0]
-I KUBE-POSTROUTING {} -m set --match-set {prefix}-LOOP-BACK dst,dst,src -j MASQUERADE
-A KUBE-SERVICES ! -s {} {} -m set --match-set {prefix}-CLUSTER-IP dst,dst -j KUBE-MARK-MASQ
-A KUBE-SERVICES -m addrtype --dst-type LOCAL -j KUBE-NODE-PORT
-A KUBE-SERVICES -m set --match-set {prefix}-CLUSTER-IP dst,dst -j ACCEPT
-A KUBE-NODE-PORT -p tcp {} -m set --match-set {prefix}-NODE-PORT-TCP dst -j KUBE-MARK-MASQ
-A KUBE-NODE-PORT -p udp {} -m set --match-set {prefix}-NODE-PORT-UDP dst -j KUBE-MARK-MASQ",
        comment("Kubernetes endpoints dst ip:port, source ip for solving hairpin purpose"),
        lab.cluster_net,
        comment("Kubernetes service cluster ip + port for masquerade purpose"),
        comment("Kubernetes nodeport TCP port for masquerade purpose"),
        comment("Kubernetes nodeport UDP port for masquerade purpose"),
    );
    Step::from([
        node.ip(format!("link add {DEVICE} type dummy")),
        node.feed("ipset restore", sets),
        lab.iptables(node, "nat", rules),
        node.sysctl("ipv4/vs/conntrack", 1),
        node.sysctl("ipv4/vs/conn_reuse_mode", 0),
        node.sysctl("ipv4/vs/expire_nodest_conn", 1),
    ])
}

pub fn sync(lab: &Lab, node: &Node, ports: &[ServicePort]) -> Step {
    let prefix = set_prefix(lab);
    let mut addresses = format!("address flush dev {DEVICE}\n");
    let (mut sets, mut servers) = (String::from("flush\n"), String::from("-C\n"));
    for port in ports {
        let (service, protocol) = (port.service, port.port.protocol);
        addresses += &format!("address replace {} dev {DEVICE}\n", service.address);
        sets +=
            &format!("add {prefix}-CLUSTER-IP {},{protocol}:{}\n", service.address, service.port);
        if let Some(number) = service.node_port.filter(|_| !service.local_only) {
            sets += &format!(
                "add {prefix}-NODE-PORT-{} {number}\n",
                protocol.to_string().to_uppercase()
            );
        }
        for pod in port.endpoints.iter().filter(|pod| pod.node == node.index) {
            sets +=
                &format!("add {prefix}-LOOP-BACK {0},{protocol}:{1},{0}\n", pod.address, pod.port);
        }
        let kind = format!("--{protocol}-service");
        let node_port = service.node_port.map(|number| node.at(number));
        for target in std::iter::once(service.target()).chain(node_port) {
            servers += &format!("-A {kind} {target} -s rr\n");
            for pod in &port.endpoints {
                servers += &format!("-a {kind} {target} -r {} -m -w 1\n", pod.endpoint());
            }
        }
    }
    [node.ip(addresses), node.feed("ipset restore -exist", sets), node.feed("ipvsadm -R", servers)]
        .into()
}

fn set_prefix(lab: &Lab) -> &'static str {
    lab.layout.by_family("KUBE", "KUBE-6")
}
