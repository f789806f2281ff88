//! Pods. They are by far the most numerous objects, so each is boiled down as it is parsed.

use std::net::IpAddr;

use compact_str::{CompactString as Text, format_compact};
use serde::Deserialize;

use super::objects::{Address, Metadata, Object, Port};

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(from = "Manifest")]
pub struct Pod {
    pub metadata: Metadata,
    /// Empty until it is scheduled.
    pub node: Text,
    /// Empty on the host's network, where the addresses are the node's.
    addresses: Box<[IpAddr]>,
    pub ports: Box<[Port]>,
    /// Why it is not ready.
    pub trouble: Option<Text>,
}

impl Object for Pod {
    // A finished pod still shows an address, which another pod may have by now.
    const FIELDS: Option<&str> = Some("status.phase!=Succeeded,status.phase!=Failed");
    const PLURAL: &str = "Pods";

    fn metadata(&mut self) -> &mut Metadata {
        &mut self.metadata
    }

    fn addresses(&self) -> Vec<IpAddr> {
        self.addresses.to_vec()
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Manifest {
    metadata: Metadata,
    spec: Spec,
    status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    node_name: Text,
    host_network: bool,
    containers: Vec<Container>,
    init_containers: Vec<Container>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Container {
    ports: Vec<Port>,
    restart_policy: Text,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    phase: Text,
    #[serde(rename = "podIP")]
    pod_ip: Text,
    #[serde(rename = "podIPs")]
    pod_ips: Vec<Address>,
    conditions: Vec<Condition>,
    container_statuses: Vec<ContainerStatus>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Condition {
    r#type: Text,
    status: Text,
    reason: Text,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ContainerStatus {
    name: Text,
    ready: bool,
    state: ContainerState,
}

#[derive(Default, Deserialize)]
struct ContainerState {
    waiting: Option<Condition>,
    terminated: Option<Condition>,
}

impl From<Manifest> for Pod {
    fn from(Manifest { metadata, spec, status }: Manifest) -> Self {
        let others = status.pod_ips.iter().skip(1).map(|address| &address.ip);
        let addresses = [&status.pod_ip].into_iter().chain(others).filter(|_| !spec.host_network);
        let sidecars = spec.init_containers.into_iter().filter(|c| c.restart_policy == "Always");
        Self {
            trouble: match metadata.deletion_timestamp {
                Some(_) => Some("terminating".into()),
                None => status.trouble(),
            },
            metadata,
            node: spec.node_name,
            addresses: addresses.filter_map(|text| text.parse().ok()).collect(),
            ports: spec.containers.into_iter().chain(sidecars).flat_map(|c| c.ports).collect(),
        }
    }
}

impl Status {
    fn trouble(&self) -> Option<Text> {
        if self.conditions.iter().any(|c| c.r#type == "Ready" && c.status == "True") {
            return None;
        }
        if let Some(container) = self.container_statuses.iter().find(|container| !container.ready) {
            let stopped = container.state.waiting.as_ref().or(container.state.terminated.as_ref());
            let why = stopped.map_or("running, but its probes do not pass", |state| &state.reason);
            return Some(format_compact!("container {}: {why}", container.name));
        }
        let unmet = self.conditions.iter().find(|c| c.status != "True" && !c.reason.is_empty());
        Some(
            unmet
                .map_or_else(|| format_compact!("{}, not ready", self.phase), |c| c.reason.clone()),
        )
    }
}
