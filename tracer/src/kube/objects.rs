//! The few fields of the API's objects that svctrace reads. Parsing skips all others, which is
//! what keeps a large cluster small in memory.

use std::collections::BTreeMap;
use std::net::IpAddr;

use compact_str::CompactString as Text;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer};

/// A kind of object that can be listed and watched.
pub trait Object: DeserializeOwned + Clone + std::fmt::Debug + PartialEq + Send + 'static {
    const GROUP: &str = "";
    /// A field selector for those that matter.
    const FIELDS: Option<&str> = None;
    const PLURAL: &str;

    fn metadata(&mut self) -> &mut Metadata;

    /// The addresses by which it is looked up.
    fn addresses(&self) -> Vec<IpAddr> {
        Vec::new()
    }
}

/// Go writes an empty list as `null` in places.
fn or_default<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(
    deserializer: D,
) -> Result<T, D::Error> {
    Ok(Option::deserialize(deserializer)?.unwrap_or_default())
}

fn parsed<'a>(texts: impl IntoIterator<Item = &'a Text>) -> Vec<IpAddr> {
    texts.into_iter().filter_map(|text| text.parse().ok()).collect()
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Metadata {
    pub namespace: Text,
    pub name: Text,
    pub resource_version: Text,
    pub labels: Labels,
    pub deletion_timestamp: Option<Text>,
}

/// `key=value` pairs, packed into one allocation. Neither part can hold a comma.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(from = "Option<BTreeMap<Text, Text>>")]
pub struct Labels(Box<str>);

impl From<Option<BTreeMap<Text, Text>>> for Labels {
    fn from(map: Option<BTreeMap<Text, Text>>) -> Self {
        let pairs = map.iter().flatten().map(|(key, value)| format!("{key}={value}"));
        Self(pairs.collect::<Vec<_>>().join(",").into())
    }
}

impl Labels {
    pub fn pairs(&self) -> impl Iterator<Item = &str> {
        self.0.split_terminator(',')
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        self.pairs().find_map(|pair| pair.strip_prefix(key)?.strip_prefix('='))
    }

    pub fn matches(&self, selector: &Labels) -> bool {
        selector.pairs().all(|wanted| self.pairs().any(|pair| pair == wanted))
    }
}

/// A port of a Service, a container or an EndpointSlice.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Port {
    pub name: Text,
    protocol: Option<Text>,
    #[serde(alias = "containerPort")]
    pub port: u16,
    pub target_port: Option<Target>,
    pub node_port: Option<u16>,
}

impl Port {
    pub fn protocol(&self) -> &str {
        self.protocol.as_deref().unwrap_or("TCP")
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(untagged)]
pub enum Target {
    Number(u16),
    Name(Text),
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Address {
    #[serde(alias = "address")]
    pub ip: Text,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Service {
    pub metadata: Metadata,
    pub spec: ServiceSpec,
    status: ServiceStatus,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ServiceSpec {
    #[serde(rename = "clusterIP")]
    cluster_ip: Text,
    #[serde(rename = "clusterIPs")]
    cluster_ips: Box<[Text]>,
    #[serde(rename = "externalIPs")]
    external_ips: Box<[Text]>,
    pub ports: Box<[Port]>,
    pub selector: Labels,
    pub internal_traffic_policy: Text,
    pub external_traffic_policy: Text,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ServiceStatus {
    load_balancer: LoadBalancer,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
struct LoadBalancer {
    ingress: Box<[Address]>,
}

impl Service {
    /// None for a headless Service.
    pub fn cluster_ips(&self) -> Vec<IpAddr> {
        parsed([&self.spec.cluster_ip].into_iter().chain(self.spec.cluster_ips.iter().skip(1)))
    }
}

impl Object for Service {
    const PLURAL: &str = "Services";

    fn metadata(&mut self) -> &mut Metadata {
        &mut self.metadata
    }

    fn addresses(&self) -> Vec<IpAddr> {
        let balancers = self.status.load_balancer.ingress.iter().map(|address| &address.ip);
        [self.cluster_ips(), parsed(self.spec.external_ips.iter().chain(balancers))].concat()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct EndpointSlice {
    pub metadata: Metadata,
    #[serde(deserialize_with = "or_default")]
    pub ports: Box<[Port]>,
    #[serde(deserialize_with = "or_default")]
    pub endpoints: Box<[Endpoint]>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Endpoint {
    pub addresses: Box<[Text]>,
    pub conditions: EndpointConditions,
    pub node_name: Option<Text>,
    pub target_ref: Option<Reference>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
pub struct EndpointConditions {
    pub ready: Option<bool>,
    pub serving: Option<bool>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Reference {
    pub name: Text,
}

impl EndpointSlice {
    pub fn service(&self) -> Option<&str> {
        self.metadata.labels.get("kubernetes.io/service-name")
    }
}

impl Object for EndpointSlice {
    const GROUP: &str = "discovery.k8s.io";
    const PLURAL: &str = "EndpointSlices";

    fn metadata(&mut self) -> &mut Metadata {
        &mut self.metadata
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Node {
    metadata: Metadata,
    status: NodeStatus,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
struct NodeStatus {
    addresses: Box<[Address]>,
}

impl Object for Node {
    const PLURAL: &str = "Nodes";

    fn metadata(&mut self) -> &mut Metadata {
        &mut self.metadata
    }

    fn addresses(&self) -> Vec<IpAddr> {
        parsed(self.status.addresses.iter().map(|address| &address.ip))
    }
}
