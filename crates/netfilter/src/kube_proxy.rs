//! The Service names that kube-proxy leaves in its comments and chain names.

use super::describe::deciding_element;
use super::walk::{Hit, Step};
use events::rule::{Action, NoEndpoints};

const NO_ENDPOINTS: &str = "has no endpoints";
const NO_LOCAL_ENDPOINTS: &str = "has no local endpoints";
const ADDRESS_KINDS: [&str; 4] = ["", "cluster IP", "external IP", "loadbalancer IP"];
const CHAIN_KINDS: [&str; 4] = ["service", "external", "local", "endpoint"];

/// `no-endpoint-services` and `no-endpoint-nodeports`, in nftables mode.
pub fn is_no_endpoints_map(name: &str) -> bool {
    name.starts_with("no-endpoint")
}

fn is_label(text: &str) -> bool {
    !text.is_empty()
        && text.bytes().all(|b| b.is_ascii_lowercase() || b.is_ascii_digit() || b == b'-')
}

fn port_name(namespace: &str, name: &str, port: &str) -> Option<String> {
    let colon = if port.is_empty() { "" } else { ":" };
    (is_label(namespace) && is_label(name) && (port.is_empty() || is_label(port)))
        .then(|| format!("{namespace}/{name}{colon}{port}"))
}

/// Splits `namespace/name:port WORDS`. Old releases keep the colon when the port has no name.
fn split_comment(comment: &str) -> Option<(String, &str)> {
    let (port, words) = comment.split_once(' ').unwrap_or((comment, ""));
    let (service, port) = port.split_once(':').unwrap_or((port, ""));
    let (namespace, name) = service.split_once('/')?;
    Some((port_name(namespace, name, port)?, words))
}

pub fn name_in_comment(comment: &str) -> Option<String> {
    let (name, words) = split_comment(comment)?;
    let is_known =
        ADDRESS_KINDS.contains(&words) || words.starts_with("-> ") || refusal(comment).is_some();
    is_known.then_some(name)
}

/// Reads `service-HASH-namespace/name/protocol/port`, to which an endpoint adds `__address/port`.
pub fn name_in_chain(chain: &str) -> Option<String> {
    let (kind, rest) = chain.split_once('-')?;
    let (_hash, rest) = rest.split_once('-')?;
    let mut parts = rest.split("__").next()?.split('/');
    let (namespace, name, protocol) = (parts.next()?, parts.next()?, parts.next()?);
    let is_known = CHAIN_KINDS.contains(&kind) && ["tcp", "udp", "sctp"].contains(&protocol);
    port_name(namespace, name, parts.next().unwrap_or("")).filter(|_| is_known)
}

pub fn name_on_trail(trail: &[Step]) -> Option<String> {
    trail.iter().find_map(|step| {
        name_in_chain(&step.chain.name)
            .or_else(|| name_in_comment(step.entry().comment.as_deref()?))
    })
}

/// The comment of an iptables rule that refuses a Service port's traffic.
pub fn refusal(comment: &str) -> Option<NoEndpoints> {
    let (service, words) = split_comment(comment)?;
    let local_only = words == NO_LOCAL_ENDPOINTS;
    (local_only || words == NO_ENDPOINTS).then_some(NoEndpoints { service, local_only })
}

pub fn no_endpoints(hit: &Hit) -> Option<NoEndpoints> {
    if !matches!(hit.action, Action::Drop | Action::Reject) {
        return None;
    }
    let Some((map, element)) = deciding_element(hit).and_then(Step::element) else {
        return refusal(hit.entry()?.comment.as_deref()?);
    };
    let service = name_in_comment(element.comment.as_deref()?)?;
    // It rejects when there are no endpoints at all, and drops when none is local.
    is_no_endpoints_map(&map.name)
        .then_some(NoEndpoints { service, local_only: hit.action == Action::Drop })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn comments_give_the_port_name() {
        for (comment, name) in [
            ("kube-system/kube-dns:dns cluster IP", Some("kube-system/kube-dns:dns")),
            ("shop/web -> 10.1.0.4:80", Some("shop/web")),
            ("shop/web: has no endpoints", Some("shop/web")),
            ("shop/web:http", Some("shop/web:http")),
            ("and/or drop the rest", None),
            ("10.0.0.0/8", None),
            ("kubernetes service portals", None),
        ] {
            assert_eq!(name_in_comment(comment).as_deref(), name, "{comment}");
        }
    }

    #[test]
    fn chains_give_the_port_name() {
        for (chain, name) in [
            ("service-NW4ZK7IH-kube-system/kube-dns/udp/dns", Some("kube-system/kube-dns:dns")),
            ("endpoint-AB12CD34-shop/web/tcp/http__fd00..4/80", Some("shop/web:http")),
            ("endpoint-AB12CD34-shop/web/tcp/__10.1.0.4/80", Some("shop/web")),
            ("service-endpoints-check", None),
        ] {
            assert_eq!(name_in_chain(chain).as_deref(), name, "{chain}");
        }
    }
}
