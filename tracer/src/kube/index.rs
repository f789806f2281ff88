//! The cluster as it was last seen, and the questions that it can answer.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};

use super::objects::{EndpointSlice, Labels, Node, Object, Port, Service, Target};
use super::pod::Pod;
use super::table::{Row, Table};
use events::Protocol;
use events::cluster::{
    ContainerPort, EndpointSpec, Holder, NearMiss, PodState, PortSpec, SelectedPods, ServiceSpec,
};
use events::select::{Selection, means};

const EXAMPLE_PODS: usize = 5;

#[derive(Default)]
pub struct Index {
    pub(super) services: Table<Service>,
    pub(super) slices: Table<EndpointSlice>,
    pub(super) pods: Table<Pod>,
    pub(super) nodes: Table<Node>,
}

/// A Service, and which of its ports.
type Frontend<'a> = (&'a str, &'a Row<Service>, Option<usize>);

impl Index {
    /// `port` is given for a destination, where it can tell a NodePort from the node.
    pub fn holder(&self, address: IpAddr, port: Option<(Protocol, u16)>) -> Option<Holder> {
        if let Some((key, service, port)) = self.frontend(address, port) {
            let name = port.map(|port| &service.object.spec.ports[port].name);
            return Some(Holder::Service(match name.filter(|name| !name.is_empty()) {
                Some(name) => format!("{key}:{name}"),
                None => key.into(),
            }));
        }
        let node = self.nodes.at(address).next().map(|(key, _)| Holder::Node(key.into()));
        node.or_else(|| {
            let pods = self.pods.at(address);
            let live = pods.min_by_key(|(_, pod)| pod.object.metadata.deletion_timestamp.is_some());
            let (key, _) = live.or_else(|| {
                self.pods.deleted().find(|(_, pod)| pod.object.addresses().contains(&address))
            })?;
            Some(Holder::Pod(key.into()))
        })
    }

    fn frontend<'a>(
        &'a self,
        address: IpAddr,
        port: Option<(Protocol, u16)>,
    ) -> Option<Frontend<'a>> {
        let with_port = |(key, service): (&'a str, &'a Row<Service>),
                         number: fn(&Port) -> Option<u16>| {
            let (protocol, sought) = port?;
            let position = service.object.spec.ports.iter().position(|port| {
                number(port) == Some(sought)
                    && port.protocol().eq_ignore_ascii_case(protocol.name())
            });
            Some((key, service, Some(position?)))
        };
        let is_node = port.is_some() && self.nodes.at(address).next().is_some();
        // Several Services may share an external address, which may be a node's too.
        let by_port =
            self.services.at(address).find_map(|at| with_port(at, |port| Some(port.port)));
        let by_node_port = || self.services.all().find_map(|at| with_port(at, |p| p.node_port));
        by_port.or_else(|| is_node.then(by_node_port)?).or_else(|| {
            let mut services = self.services.at(address);
            let (key, service) =
                services.find(|(_, s)| s.object.cluster_ips().contains(&address))?;
            Some((key, service, None))
        })
    }

    /// Endpoints that may be out of date would give wrong diagnoses.
    pub fn knows_endpoints(&self) -> bool {
        self.services.is_current && self.slices.is_current
    }

    pub fn service_at(&self, protocol: Protocol, address: SocketAddr) -> Option<ServiceSpec> {
        let frontend = self.frontend(address.ip(), Some((protocol, address.port())))?;
        self.describe(frontend, Some(address.ip()))
    }

    /// The Service `namespace/name`, once for each of its ports.
    pub fn service_ports(&self, key: &str) -> Option<Vec<ServiceSpec>> {
        let service = self.services.get(key)?;
        let address = service.object.cluster_ips().first().copied();
        let ports = 0..service.object.spec.ports.len();
        ports.map(|port| self.describe((key, service, Some(port)), address)).collect()
    }

    /// The node and the addresses of the pod `namespace/name`.
    pub fn pod(&self, key: &str) -> Option<(&str, Vec<IpAddr>)> {
        self.pods.get(key).map(|pod| (pod.object.node.as_str(), pod.object.addresses()))
    }

    /// The same of every pod that a `--pod` value means.
    pub fn pods_like(&self, pattern: &str) -> Vec<(&str, Vec<IpAddr>)> {
        let keys = self.pods.all().map(|(key, _)| key).filter(|key| means(pattern, key));
        keys.filter_map(|key| self.pod(key)).collect()
    }

    /// Every Service port that a `--service` value means.
    pub fn services_like(&self, pattern: &str) -> Vec<ServiceSpec> {
        let name = pattern.split(':').next().unwrap_or(pattern);
        let keys = self.services.all().map(|(key, _)| key).filter(|key| means(name, key));
        let ports = keys.filter_map(|key| self.service_ports(key)).flatten();
        ports.filter(|port| means(pattern, &port.to_string())).collect()
    }

    /// A complaint about the first selected name that nothing has.
    pub fn unknown_name(&self, selection: &Selection) -> Option<String> {
        let pod =
            selection.pods.iter().find(|it| self.pods.is_current && self.pods_like(it).is_empty());
        let service = selection
            .services
            .iter()
            .find(|it| self.services.is_current && self.services_like(it).is_empty());
        let name =
            pod.map(|it| format!("pod {it}")).or(service.map(|it| format!("Service {it}")))?;
        Some(format!("the cluster has no {name}"))
    }

    /// It is certain that no Node has any of these addresses.
    pub fn lacks_node_at(&self, addresses: &[IpAddr]) -> bool {
        let is_held = |&address: &IpAddr| self.nodes.at(address).next().is_some();
        self.nodes.is_current && !addresses.is_empty() && !addresses.iter().any(is_held)
    }

    /// Absent when Nodes could not be read.
    pub fn node_names(&self) -> Option<Vec<String>> {
        self.nodes.is_current.then(|| self.nodes.all().map(|(key, _)| key.into()).collect())
    }

    fn describe(&self, (key, row, port): Frontend, at: Option<IpAddr>) -> Option<ServiceSpec> {
        let (namespace, name) = key.split_once('/')?;
        let (spec, cluster_ips) = (&row.object.spec, row.object.cluster_ips());
        let is_external = at.is_some_and(|at| !cluster_ips.contains(&at));
        let policy =
            if is_external { &spec.external_traffic_policy } else { &spec.internal_traffic_policy };
        let is_its = |(key, slice): &(&str, &Row<EndpointSlice>)| {
            slice.object.service() == Some(name) && key.split('/').next() == Some(namespace)
        };
        let slices: Vec<_> = self.slices.in_namespace(namespace).filter(is_its).collect();
        let changes = slices.iter().copied().chain(self.slices.deleted().filter(is_its));
        let changed = changes.map(|(_, slice)| slice.changed).fold(row.changed, Option::max);
        let endpoints = slices.iter().filter_map(|(_, slice)| {
            Some(self.endpoints(namespace, &slice.object, &spec.ports[port?]))
        });
        let in_family = |e: &EndpointSpec| at.is_none_or(|at| at.is_ipv6() == e.address.is_ipv6());
        Some(ServiceSpec {
            namespace: namespace.into(),
            name: name.into(),
            cluster_ips,
            ports: spec.ports.iter().map(port_spec).collect(),
            port,
            is_external,
            is_local: policy == "Local",
            selector: spec.selector.pairs().map(Into::into).collect(),
            endpoints: endpoints.flatten().filter(in_family).collect(),
            pods: (self.pods.is_current && spec.selector.pairs().next().is_some())
                .then(|| self.selected(namespace, &spec.selector)),
            changed: changed.map(|time| time.elapsed()),
        })
    }

    fn endpoints(&self, namespace: &str, slice: &EndpointSlice, of: &Port) -> Vec<EndpointSpec> {
        let port = slice.ports.iter().find(|p| p.name == of.name && p.protocol() == of.protocol());
        let endpoints = slice.endpoints.iter().filter_map(|endpoint| {
            let ready = endpoint.conditions.ready.unwrap_or(true);
            let node = endpoint.node_name.as_ref().and_then(|name| self.nodes.get(name));
            Some(EndpointSpec {
                address: SocketAddr::new(endpoint.addresses.first()?.parse().ok()?, port?.port),
                ready,
                serving: endpoint.conditions.serving.unwrap_or(ready),
                pod: endpoint.target_ref.as_ref().map(|pod| format!("{namespace}/{}", pod.name)),
                node: endpoint.node_name.as_ref().map(ToString::to_string),
                node_addresses: node.map(|node| node.object.addresses()).unwrap_or_default(),
            })
        });
        endpoints.collect()
    }

    fn selected(&self, namespace: &str, selector: &Labels) -> SelectedPods {
        let pods = self.pods.in_namespace(namespace).map(|(key, row)| (key, &row.object));
        let mut pods: Vec<_> = pods.filter(|(_, p)| p.metadata.labels.matches(selector)).collect();
        pods.sort_by_key(|(_, pod)| pod.trouble.is_none());
        let ports = pods.iter().flat_map(|(_, pod)| &pod.ports).map(|port| ContainerPort {
            name: port.name.to_string(),
            protocol: port.protocol().into(),
            number: port.port,
        });
        let state = |&(key, pod): &(&str, &Pod)| PodState {
            name: key.rsplit('/').next().unwrap_or(key).into(),
            trouble: pod.trouble.as_ref().map(ToString::to_string),
        };
        SelectedPods {
            count: pods.len() as u32,
            ready: pods.iter().filter(|(_, pod)| pod.trouble.is_none()).count() as u32,
            examples: pods.iter().take(EXAMPLE_PODS).map(state).collect(),
            ports: ports.collect::<BTreeSet<_>>().into_iter().collect(),
            nearest: pods.is_empty().then(|| self.nearest(namespace, selector)).flatten(),
        }
    }

    /// A pod that matches in another namespace, or else the one here whose values differ least.
    fn nearest(&self, namespace: &str, selector: &Labels) -> Option<NearMiss> {
        let wanted = || selector.pairs().filter_map(|pair| pair.split_once('='));
        let likeness = |pod: &Row<Pod>| -> usize {
            let values =
                wanted().filter_map(|(k, v)| Some((v, pod.object.metadata.labels.get(k)?)));
            values.map(|(a, b)| a.bytes().zip(b.bytes()).take_while(|(a, b)| a == b).count()).sum()
        };
        let elsewhere =
            self.pods.all().find(|(_, pod)| pod.object.metadata.labels.matches(selector));
        let (key, pod) = elsewhere.or_else(|| {
            let here = self.pods.in_namespace(namespace).filter(|(_, pod)| likeness(pod) > 1);
            here.max_by_key(|(_, pod)| likeness(pod))
        })?;
        let labels = &pod.object.metadata.labels;
        let labels = wanted().filter_map(|(key, _)| Some(format!("{key}={}", labels.get(key)?)));
        Some(NearMiss { pod: key.into(), labels: labels.collect() })
    }
}

fn port_spec(port: &Port) -> PortSpec {
    PortSpec {
        name: port.name.to_string(),
        protocol: port.protocol().into(),
        number: port.port,
        target: match &port.target_port {
            Some(Target::Name(name)) => name.to_string(),
            Some(Target::Number(number)) => number.to_string(),
            None => port.port.to_string(),
        },
        node_port: port.node_port,
    }
}
