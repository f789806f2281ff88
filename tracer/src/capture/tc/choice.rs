//! Which devices get tc programs.

use events::kernel::LinkKind;
use ipnet::IpNet;

use crate::node::{Namespaces, links, sockets};
use events::link::Link;
use events::packet::DNS_PORT;

const FEW_VETHS: usize = 8;

/// What one namespace is, to tc.
pub enum Choice<'a> {
    /// Its one device, whose other end is covered on its node unless that is crowded.
    Pod(&'a Link),
    /// The most useful first.
    Node { devices: Vec<&'a Link>, is_crowded: bool },
}

impl<'a> Choice<'a> {
    pub fn among(links: &'a [Link], all: bool) -> Self {
        let carries_packets =
            |link: &&Link| link.up && !matches!(link.kind, LinkKind::Loopback | LinkKind::Dummy);
        let (pod_ends, mut devices): (Vec<_>, Vec<_>) =
            links.iter().filter(carries_packets).partition(|link| link.leads_to_pod());
        let is_crowded = !all && pod_ends.len() > FEW_VETHS;
        if !is_crowded {
            devices.extend(pod_ends);
        }
        match devices[..] {
            [only] if only.is_virtual_pair() && !all && !is_crowded => Self::Pod(only),
            _ => Self::Node { devices, is_crowded },
        }
    }
}

/// The few pods of a crowded node whose payload matters most: DNS servers, whose answers over TCP
/// lie in pages, and then those that the user selected.
pub fn favoured(namespaces: &Namespaces, pods: &[u32], hosts: &[IpNet]) -> Vec<u32> {
    let is_selected = || {
        let addresses = |links: Vec<Link>| links.into_iter().flat_map(|link| link.addresses);
        let is_host = |own: IpNet| {
            hosts.iter().any(|host| *host == IpNet::from(own.addr()) && !host.addr().is_loopback())
        };
        !hosts.is_empty() && links::list().is_ok_and(|links| addresses(links).any(is_host))
    };
    let rank = || match sockets::serves_udp(DNS_PORT) {
        Ok(true) => Some(0),
        _ => is_selected().then_some(1),
    };
    let ranked = pods.iter().filter_map(|&pod| Some((namespaces.enter(pod, rank).ok()??, pod)));
    let mut ranked: Vec<_> = ranked.collect();
    ranked.sort_unstable();
    ranked.into_iter().take(FEW_VETHS).map(|(_, pod)| pod).collect()
}
