//! What the Kubernetes API says about an address.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Protocol;

/// The object that holds an address.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Holder {
    /// `namespace/name`. A pod that was just deleted keeps its address until another takes it.
    Pod(String),
    /// `namespace/name:port`, or `namespace/name` where the port has no name or is not one of its.
    Service(String),
    Node(String),
}

/// A Service, as seen from one of its addresses and ports.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ServiceSpec {
    pub namespace: String,
    pub name: String,
    pub cluster_ips: Vec<IpAddr>,
    pub ports: Vec<PortSpec>,
    /// Which of `ports` was asked about. Absent when the Service has no such port.
    pub port: Option<usize>,
    /// The address is a NodePort, an external IP or a load balancer's.
    pub is_external: bool,
    /// The traffic policy that governs this address is `Local`.
    pub is_local: bool,
    /// `key=value` pairs. Empty when the endpoints are managed by hand.
    pub selector: Vec<String>,
    /// That port's endpoints in the address's family, ready or not.
    pub endpoints: Vec<EndpointSpec>,
    /// Absent when there is no selector, or pods could not be read.
    pub pods: Option<SelectedPods>,
    /// How long before the question the Service or its endpoints last changed, if they did so
    /// while they were watched.
    pub changed: Option<Duration>,
}

impl ServiceSpec {
    pub fn port(&self) -> Option<&PortSpec> {
        self.ports.get(self.port?)
    }
}

/// `namespace/name:port`, as kube-proxy writes it.
impl fmt::Display for ServiceSpec {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}/{}", self.namespace, self.name)?;
        match self.port().filter(|port| !port.name.is_empty()) {
            Some(port) => write!(out, ":{}", port.name),
            None => Ok(()),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PortSpec {
    pub name: String,
    /// As the API spells it: `TCP`, `UDP` or `SCTP`.
    pub protocol: String,
    pub number: u16,
    /// A number, or the name of a container port.
    pub target: String,
    pub node_port: Option<u16>,
}

impl PortSpec {
    pub fn carries(&self, protocol: Protocol) -> bool {
        self.protocol.eq_ignore_ascii_case(protocol.name())
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct EndpointSpec {
    pub address: SocketAddr,
    pub ready: bool,
    /// It can answer. kube-proxy uses a terminating endpoint that can, when none is ready.
    pub serving: bool,
    /// `namespace/name`.
    pub pod: Option<String>,
    pub node: Option<String>,
    pub node_addresses: Vec<IpAddr>,
}

/// The pods that a Service's selector matches, leaving out those that have finished.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct SelectedPods {
    pub count: u32,
    pub ready: u32,
    /// The first few, those that are not ready first.
    pub examples: Vec<PodState>,
    /// The distinct ports that their containers declare.
    pub ports: Vec<ContainerPort>,
    /// When there are none: the pod that comes nearest to matching.
    pub nearest: Option<NearMiss>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PodState {
    pub name: String,
    /// Why it is not ready, such as `CrashLoopBackOff`. Absent when it is.
    pub trouble: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ContainerPort {
    pub name: String,
    pub protocol: String,
    pub number: u16,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NearMiss {
    /// `namespace/name`.
    pub pod: String,
    /// Its `key=value` labels for the keys of the selector.
    pub labels: Vec<String>,
}
