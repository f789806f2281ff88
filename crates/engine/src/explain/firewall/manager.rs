//! Which program keeps a rule, by the names that each gives its tables and chains.

use events::rule::Rule;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Manager {
    Ufw,
    Firewalld,
    Docker,
    KubeProxy,
    /// A CNI's agent, by name, that enforces network policies.
    PolicyAgent(&'static str),
}

use Manager::*;

const TABLES: [(&str, Manager); 7] = [
    ("firewalld", Firewalld),
    ("docker-bridges", Docker),
    ("kube-proxy", KubeProxy),
    ("calico", PolicyAgent("Calico")),
    ("kube-router", PolicyAgent("kube-router")),
    ("kube-network-policies", PolicyAgent("kube-network-policies")),
    ("kindnet-network-policies", PolicyAgent("kindnet")),
];

/// The first prefix that fits counts.
const CHAINS: [(&str, Option<Manager>); 17] = [
    ("ufw-", Some(Ufw)),
    ("ufw6-", Some(Ufw)),
    ("INPUT_ZONES", Some(Firewalld)),
    ("FORWARD_ZONES", Some(Firewalld)),
    ("FORWARD_IN_ZONES", Some(Firewalld)),
    // Docker leaves this one to the administrator.
    ("DOCKER-USER", None),
    ("DOCKER", Some(Docker)),
    ("cali-", Some(PolicyAgent("Calico"))),
    ("KUBE-ROUTER-", Some(PolicyAgent("kube-router"))),
    ("KUBE-POD-FW-", Some(PolicyAgent("kube-router"))),
    ("KUBE-NWPLCY-", Some(PolicyAgent("kube-router"))),
    ("WEAVE-NPC", Some(PolicyAgent("Weave Net"))),
    ("AZURE-NPM", Some(PolicyAgent("Azure NPM"))),
    ("ANTREA-", Some(PolicyAgent("Antrea"))),
    ("CILIUM_", Some(PolicyAgent("Cilium"))),
    ("MULTI-", Some(PolicyAgent("multi-networkpolicy"))),
    ("KUBE-", Some(KubeProxy)),
];

impl Manager {
    pub fn of(rule: &Rule) -> Option<Self> {
        let by_table = TABLES.iter().find(|(table, _)| rule.table.starts_with(table));
        let mut chains = std::iter::once(&rule.chain).chain(rule.path.iter().rev());
        let by_chain =
            chains.find_map(|chain| CHAINS.iter().find(|(prefix, _)| chain.starts_with(prefix)));
        match (by_table, by_chain) {
            (Some(&(_, manager)), _) => Some(manager),
            (_, Some(&(_, manager))) => manager,
            // ufw sets the policy. A rule of the base chain is someone else's.
            _ => (rule.leads_to_ufw && rule.position.is_none()).then_some(Ufw),
        }
    }

    /// kube-proxy refuses whatever comes for a Service's address and matches none of its ports.
    pub fn is_service_guard(rule: &Rule) -> bool {
        Self::of(rule) == Some(KubeProxy)
            && matches!(&*rule.chain, "cluster-ips-check" | "KUBE-IPVS-FILTER")
    }
}
