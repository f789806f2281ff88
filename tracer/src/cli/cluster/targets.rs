//! Which nodes to trace on, and what their tracers select.

use std::collections::BTreeSet;

use anyhow::{Result, bail, ensure};

use crate::kube::Index;
use crate::view::counted;
use events::select::Selection;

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
        hosting(index, selection).into_iter().filter(|it| known.contains(it)).collect()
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

/// The nodes of the selected pods, and of the selected Services' endpoints.
pub fn hosting(index: &Index, selection: &Selection) -> BTreeSet<String> {
    let of_pods =
        selection.pods.iter().flat_map(|pod| index.pods_like(pod)).map(|(node, _)| node.into());
    let services = selection.services.iter().flat_map(|service| index.services_like(service));
    let endpoints = services.flat_map(|service| service.endpoints);
    of_pods.chain(endpoints.filter_map(|it| it.node)).collect()
}

/// A Service's clients can be anywhere, and what their own node refuses reaches no other.
pub fn unseen_clients(index: &Index, traced: &[String], selection: &Selection) -> Option<String> {
    let others = index.node_names()?.iter().filter(|node| !traced.contains(node)).count();
    (others > 0 && selection.pods.is_empty() && !selection.services.is_empty()).then(|| {
        format!(
            "a request that fails on its client's node, as one to a wrong port does, is not seen on the other {}; \
             give the client's --pod or --node, or --all-nodes",
            counted(others as u64, "node")
        )
    })
}

/// Names are left out, and the merged stream is selected from by name. As addresses and ports they
/// would miss a pod that is made later, and a port that the Service lacks.
pub fn arguments(selection: &Selection) -> Vec<String> {
    let Selection { hosts, ports, protocols, dns_names, service_cidrs, filter, .. } = selection;
    let mut arguments = Vec::new();
    let mut add = |option: &str, values: BTreeSet<String>| {
        arguments.extend(values.iter().map(|value| format!("--{option}={value}")));
    };
    add("host", texts(hosts));
    add("port", texts(ports));
    // With no selector, a backend's node would not name the far half of a Service's flow.
    add(
        "proto",
        if protocols.is_empty() { texts(events::Protocol::ALL) } else { texts(protocols) },
    );
    add("dns-name", texts(dns_names));
    add("filter", texts(filter));
    add("service-cidr", texts(service_cidrs));
    arguments
}

fn texts(values: impl IntoIterator<Item = impl ToString>) -> BTreeSet<String> {
    values.into_iter().map(|value| value.to_string()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kube::tests::with_nodes;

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
    fn clients_on_other_nodes_are_warned_of_unless_they_were_named() {
        let warning = |pods, count| {
            unseen_clients(&with_nodes(count), &["n1".into()], &selecting(pods, &["shop/cart"]))
        };
        assert!(warning(&[], 3).unwrap().contains("the other 2 nodes"));
        assert_eq!(warning(&["shop/a"], 3), None);
    }
}
