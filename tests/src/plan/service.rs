//! A Kubernetes Service with its endpoints, as kube-proxy learns of it.

use std::fmt;
use std::net::{IpAddr, SocketAddr};

use super::Pod;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Protocol {
    Udp,
    Tcp,
    Icmp,
    Sctp,
}

#[derive(Clone)]
pub struct Service {
    /// `namespace/name`.
    pub name: String,
    pub address: IpAddr,
    /// Every port has this number; they differ in protocol.
    pub port: u16,
    pub node_port: Option<u16>,
    pub ports: Vec<Port>,
    /// Both traffic policies are `Local`.
    pub local_only: bool,
}

#[derive(Clone)]
pub struct Port {
    pub name: &'static str,
    pub protocol: Protocol,
    pub endpoints: Vec<Pod>,
}

impl Service {
    pub fn target(&self) -> SocketAddr {
        SocketAddr::new(self.address, self.port)
    }

    /// The same Service with other pods behind every port.
    pub fn backed_by(&self, pods: &[&Pod]) -> Self {
        let mut service = self.clone();
        for port in &mut service.ports {
            port.endpoints = pods.iter().copied().cloned().collect();
        }
        service
    }

    pub fn without_endpoints(&self, protocol: Protocol) -> Self {
        let mut service = self.clone();
        let ports = service.ports.iter_mut().filter(|port| port.protocol == protocol);
        ports.for_each(|port| port.endpoints.clear());
        service
    }

    /// As a node sees it whose kube-proxy has not heard of it.
    pub fn unknown(&self) -> Self {
        Self { ports: Vec::new(), ..self.clone() }
    }

    pub fn local_only(&self) -> Self {
        Self { local_only: true, ..self.clone() }
    }
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Udp => "udp",
            Self::Tcp => "tcp",
            Self::Icmp => "icmp",
            Self::Sctp => "sctp",
        })
    }
}
