//! Which nodes to trace on, and what their tracers select.

use std::collections::BTreeSet;
use std::net::IpAddr;

use anyhow::{Result, bail, ensure};

use crate::kube::Index;
use crate::model::cluster::ServiceSpec;
use crate::model::select::Selection;

/// More privileged pods than this are not started unasked.
const MOST_NODES_BY_DEFAULT: usize = 20;

pub fn nodes(
    index: &Index,
    given: &[String],
    all: bool,
    selection: &Selection,
) -> Result<Vec<String>> {
    let known = index.node_names();
    if !given.is_empty() {
        let unknown =
            given.iter().find(|node| known.as_ref().is_some_and(|all| !all.contains(node)));
        if let Some(node) = unknown {
            bail!("the cluster has no node {node}; `kubectl get nodes` lists them");
        }
        return Ok(given.iter().cloned().collect::<BTreeSet<_>>().into_iter().collect());
    }
    let Some(known) = known else { bail!("the nodes cannot be listed; give --node") };
    let chosen: BTreeSet<String> = if selection.has_names() && !all {
        index.unknown_name(selection).map_or(Ok(()), |complaint| bail!(complaint))?;
        let of_pods =
            selection.pods.iter().flat_map(|pod| index.pods_like(pod)).map(|(node, _)| node.into());
        let endpoints = services(index, selection).flat_map(|service| service.endpoints);
        of_pods.chain(endpoints.filter_map(|it| it.node)).filter(|it| known.contains(it)).collect()
    } else {
        known.into_iter().collect()
    };
    ensure!(
        !chosen.is_empty(),
        "no node runs what was selected; give the client's --pod or --node"
    );
    ensure!(
        all || chosen.len() <= MOST_NODES_BY_DEFAULT,
        "that would start a privileged pod on {} nodes; give --node, --pod or --all-nodes",
        chosen.len()
    );
    Ok(chosen.into_iter().collect())
}

fn services(index: &Index, selection: &Selection) -> impl Iterator<Item = ServiceSpec> {
    selection.services.iter().flat_map(|service| index.services_like(service))
}

/// The tracers have no API, so names become addresses and ports. The merged stream is then selected
/// from by name.
pub fn arguments(index: &Index, selection: &Selection) -> Vec<String> {
    let Selection { hosts, ports, protocols, dns_names, service_cidrs, pods, .. } = selection;
    let mut arguments = Vec::new();
    let mut add = |option: &str, values: BTreeSet<String>| {
        arguments.extend(values.iter().map(|value| format!("--{option}={value}")));
    };
    let addresses: Vec<Vec<IpAddr>> =
        pods.iter().flat_map(|pod| index.pods_like(pod)).map(|(_, all)| all).collect();
    let is_addressable = addresses.iter().all(|of_pod| !of_pod.is_empty());
    let of_pods = addresses.iter().flatten().filter(|_| is_addressable);
    add("host", if hosts.is_empty() { texts(of_pods) } else { texts(hosts) });
    let of_services = services(index, selection).flat_map(|service| {
        let own = service.port().into_iter().flat_map(|port| [Some(port.number), port.node_port]);
        own.flatten()
            .chain(service.endpoints.iter().map(|it| it.address.port()))
            .collect::<Vec<_>>()
    });
    add("port", if ports.is_empty() { texts(of_services) } else { texts(ports) });
    // With no selector, a backend's node would not name the far half of a Service's flow.
    add(
        "proto",
        if protocols.is_empty() { texts(["tcp", "udp", "icmp"]) } else { texts(protocols) },
    );
    add("dns-name", texts(dns_names));
    add("service-cidr", texts(service_cidrs));
    arguments
}

/// One of the arguments that are `due`, if tracers with those `given` would miss its flows.
pub fn first_left_out<'a>(given: &[String], due: &'a [String]) -> Option<&'a String> {
    let is_narrowed = |argument: &str| {
        let option = argument.split('=').next();
        given.iter().any(|other| other.split('=').next() == option)
    };
    due.iter().find(|argument| is_narrowed(argument) && !given.contains(argument))
}

fn texts(values: impl IntoIterator<Item = impl ToString>) -> BTreeSet<String> {
    values.into_iter().map(|value| value.to_string()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kube::tests::{cluster, with_nodes};

    fn selecting(pods: &[&str], services: &[&str]) -> Selection {
        let [pods, services] = [pods, services].map(|names| Vec::from_iter(texts(names)));
        Selection { pods, services, ..Selection::default() }
    }

    #[test]
    fn names_choose_the_nodes_and_a_large_cluster_must_be_asked_for() {
        let index = with_nodes(MOST_NODES_BY_DEFAULT + 1);
        let chosen = |given: &[String], all, selection| {
            nodes(&index, given, all, &selection).map_err(|error| error.to_string())
        };
        assert_eq!(chosen(&[], false, selecting(&[], &["shop/cart"])).unwrap(), ["n1"]);
        assert_eq!(chosen(&[], true, Selection::default()).unwrap().len(), 21);
        assert!(chosen(&[], false, Selection::default()).unwrap_err().contains("--all-nodes"));
        assert!(chosen(&[], false, selecting(&["shop/z"], &[])).unwrap_err().contains("shop/z"));
        assert!(chosen(&["n99".into()], false, Selection::default()).unwrap_err().contains("n99"));
    }

    #[test]
    fn names_become_addresses_and_ports_that_can_fall_behind() {
        let of = |pods, services| arguments(&cluster(), &selecting(pods, services));
        let pod = of(&["shop/a"], &["shop/cart:http"]);
        assert_eq!(pod[..4], ["--host=10.0.0.2", "--port=30080", "--port=80", "--port=8080"]);
        // A pod in the node's network has no address of its own.
        let on_host = of(&["shop/a*"], &[]);
        assert!(on_host.iter().all(|argument| argument.starts_with("--proto")));

        let later = ["--host=10.0.0.3".to_owned()];
        assert_eq!(first_left_out(&pod, &later), Some(&later[0]));
        assert_eq!((first_left_out(&pod, &pod), first_left_out(&on_host, &later)), (None, None));
    }
}
