//! Reads how a namespace, a device or one flow's way through them is set up, as words to compare.

use std::io;
use std::net::{IpAddr, SocketAddr};

use events::link::{Link, Namespace, RouteQuery, table_name};
use events::observation::ConntrackState;
use events::packet::Tcp;
use events::rule::{Action, Hook, PacketState, RuleQuery};
use events::snapshot::{DEVICE_NAME, Kind, POD_VETH, Passage, Setting, Subject};
use events::text::replace_word;
use events::{Protocol, Tuple};

use super::{Node, ethtool, links, qdiscs, routes, sysctl, tc};

/// Under /proc/sys/net. These and the next are the ones that are known to break or delay a flow.
const OF_NAMESPACE: &str = "bridge/bridge-nf-call-iptables bridge/bridge-nf-call-ip6tables \
    netfilter/nf_conntrack_max netfilter/nf_conntrack_checksum netfilter/nf_conntrack_tcp_be_liberal \
    netfilter/nf_conntrack_tcp_loose netfilter/nf_conntrack_tcp_timeout_established \
    netfilter/nf_conntrack_udp_timeout netfilter/nf_conntrack_udp_timeout_stream ipv4/vs/conntrack \
    ipv4/vs/conn_reuse_mode ipv4/vs/expire_nodest_conn ipv4/ip_local_port_range ipv4/ip_no_pmtu_disc \
    ipv4/tcp_mtu_probing ipv4/tcp_tw_reuse core/somaxconn";
const OF_IPV4_DEVICE: &str =
    "forwarding rp_filter accept_local route_localnet src_valid_mark proxy_arp arp_ignore";
const OF_IPV6_DEVICE: &str = "forwarding disable_ipv6 accept_ra proxy_ndp";
const ANY_CLIENT_PORT: u16 = 49_152;

fn setting(kind: Kind, name: &str, value: impl ToString) -> Setting {
    Setting(kind, name.into(), value.to_string())
}

impl Node {
    pub(super) fn snapshot(&mut self, netns: u32, of: &Subject) -> io::Result<Vec<Setting>> {
        self.namespaces.clone().enter(netns, || {
            let namespace =
                || links::list().map(|links| Namespace { links, ..Namespace::default() });
            match *of {
                Subject::Namespace { ipv6 } => of_namespace(ipv6),
                Subject::Device { index, ipv6 } => of_device(&namespace()?, index, ipv6),
                Subject::Passage(ref passage) => self.of_passage(netns, &namespace()?, passage),
            }
        })?
    }

    fn of_passage(
        &mut self,
        netns: u32,
        namespace: &Namespace,
        passage: &Passage,
    ) -> io::Result<Vec<Setting>> {
        let Passage { src, dst, onward, came, mark, .. } = *passage;
        let (mut all, mut way_out) = (Vec::new(), None);
        for (name, to, mark) in [("to the client", src, 0), ("to the server", onward.ip(), mark)] {
            let route =
                routes::look_up(&RouteQuery { netns, dst: to, src: None, input: None, mark })?;
            way_out = route.device.and_then(|index| namespace.link(index));
            let parts = [
                route.prefix.map(|prefix| prefix.to_string()),
                route.gateway.map(|gateway| format!("via {gateway}")),
                way_out.map(|link| format!("dev {}", device_name(namespace, link))),
                Some(format!("table {}", table_name(route.table))),
            ];
            let words = Vec::from_iter(parts.into_iter().flatten()).join(" ");
            all.push(setting(
                Kind::Route,
                name,
                if route.error.is_some() { "unreachable" } else { &words },
            ));
        }
        let way_in = came.and_then(|index| namespace.ip_link(index));
        for (name, query) in rule_queries(netns, passage, way_in, way_out) {
            for rule in self.rulesets.possible_rules(&query, namespace)? {
                let element = rule.element.map(|it| format!(" ({})", it.text)).unwrap_or_default();
                let text = format!("{} {}: {}{element}", rule.table, rule.chain, rule.text);
                all.push(setting(Kind::Rule, name, without_endpoint_hashes(&text)));
            }
        }
        let backend = Some(onward.ip())
            .filter(|&it| it != dst.ip() || namespace.links.iter().any(|link| is_near(link, it)));
        for Setting(.., value) in &mut all {
            let addresses = [(Some(src), "CLIENT"), (backend, "SERVER")];
            for (address, part) in addresses.into_iter().filter_map(|(it, part)| Some((it?, part)))
            {
                // In a chain's name, kube-proxy writes dots for colons.
                for spelling in [address.to_string(), address.to_string().replace(':', ".")] {
                    *value = replace_word(value, &spelling, part);
                }
            }
            for link in [way_in, way_out].into_iter().flatten() {
                *value = replace_word(value, &link.name, device_name(namespace, link));
            }
        }
        all.dedup();
        Ok(all)
    }
}

/// It may be a pod's.
fn is_near(link: &Link, address: IpAddr) -> bool {
    link.leads_to_pod() || link.is_on_link(address)
}

fn device_name<'a>(namespace: &Namespace, link: &'a Link) -> &'a str {
    if namespace.is_node() && link.leads_to_pod() { POD_VETH } else { &link.name }
}

/// kube-proxy names an endpoint's chain by a hash of its address.
fn without_endpoint_hashes(text: &str) -> String {
    ["KUBE-SEP-", "endpoint-"].iter().fold(text.into(), |text: String, start| {
        let mut parts = text.split(start);
        let first = parts.next();
        let rest = parts.map(|it| {
            it.trim_start_matches(|c: char| c.is_ascii_uppercase() || c.is_ascii_digit())
        });
        Vec::from_iter(first.into_iter().chain(rest)).join(start)
    })
}

fn rule_queries(
    netns: u32,
    passage: &Passage,
    way_in: Option<&Link>,
    way_out: Option<&Link>,
) -> Vec<(&'static str, RuleQuery)> {
    let Passage { protocol, dst, onward, .. } = *passage;
    let name = |link: Option<&Link>| Some(link.map_or("", |it| &it.name).into());
    let hooks = |is_made_here| match is_made_here {
        true => vec![Hook::Output, Hook::Postrouting, Hook::Egress],
        false => vec![
            Hook::Ingress,
            Hook::Prerouting,
            Hook::Input,
            Hook::Forward,
            Hook::Postrouting,
            Hook::Egress,
        ],
    };
    let asked = Tuple { src: SocketAddr::new(passage.src, ANY_CLIENT_PORT), dst };
    let sent = Tuple { dst: onward, ..asked };
    let flags = |flags| (protocol == Protocol::Tcp).then_some(flags);
    let request = |action, tuple, translated_to| RuleQuery {
        netns,
        action,
        translated_to,
        site: None,
        hooks: hooks(way_in.is_none()),
        protocol,
        protocol_number: None,
        tuple,
        tcp_flags: flags(Tcp::SYN),
        icmp_type: None,
        length: None,
        input: name(way_in),
        output: name(way_out),
        mark: None,
        state: Some(PacketState::Tracked(ConntrackState::New)),
        status: None,
        original: Some(asked),
    };
    let reply = |action| RuleQuery {
        hooks: hooks(way_out.is_none_or(|it| it.index == events::observation::LOOPBACK)),
        tcp_flags: flags(Tcp::SYN | Tcp::ACK),
        input: name(way_out),
        output: name(way_in),
        state: Some(PacketState::Tracked(ConntrackState::Established)),
        ..request(action, sent.reversed(), None)
    };
    let translations =
        [request(Action::Dnat, asked, Some(onward)), request(Action::Snat, sent, None)];
    let stops = [Action::Drop, Action::Notrack, Action::Queue, Action::Proxy];
    let before_dnat = |action| {
        let mut query = request(action, asked, None);
        query.hooks.retain(|it| matches!(it, Hook::Ingress | Hook::Prerouting | Hook::Output));
        query
    };
    let requests = (translations.into_iter())
        .chain(stops.into_iter().filter(|_| sent != asked).map(before_dnat))
        .chain(stops.map(|action| request(action, sent, None)));
    let replies =
        [Action::Drop, Action::Notrack].map(|action| ("netfilter, for the reply", reply(action)));
    requests.map(|query| ("netfilter, for the request", query)).chain(replies).collect()
}

/// `shown` stands for `folder` in the settings' names. A setting that the kernel lacks is left out.
fn sysctls(folder: &str, shown: &str, names: &str) -> io::Result<Vec<Setting>> {
    let read =
        |name: &str| {
            let value = sysctl::read(&format!("net/{folder}{name}")).transpose()?;
            Some(value.map(|value| {
                setting(Kind::Sysctl, &format!("{shown}{name}").replace('/', "."), value)
            }))
        };
    names.split_whitespace().filter_map(read).collect()
}

fn family(ipv6: bool) -> (&'static str, &'static str) {
    if ipv6 { ("ipv6", OF_IPV6_DEVICE) } else { ("ipv4", OF_IPV4_DEVICE) }
}

fn of_namespace(ipv6: bool) -> io::Result<Vec<Setting>> {
    let (family, names) = family(ipv6);
    let folder = format!("{family}/conf/all/");
    let mut all =
        [sysctls("", "net/", OF_NAMESPACE)?, sysctls(&folder, &format!("net/{folder}"), names)?]
            .concat();
    if !ipv6 {
        all.extend(sysctls("ipv4/", "net/ipv4/", "ip_forward")?);
    }
    // Some CNIs give each pod a rule, whose effect shows in the routes.
    let is_for_one =
        |net: Option<ipnet::IpNet>| net.is_some_and(|it| it.prefix_len() == it.max_prefix_len());
    let rules = routes::rules(ipv6)?.into_iter();
    let shared = rules.filter(|rule| {
        rule.selectors.as_ref().is_none_or(|it| !is_for_one(it.from) && !is_for_one(it.to))
    });
    all.extend(shared.take(64).map(|rule| setting(Kind::Rule, "ip rule", rule.text)));
    Ok(all)
}

fn of_device(namespace: &Namespace, index: u32, ipv6: bool) -> io::Result<Vec<Setting>> {
    let link = namespace.link(index).ok_or(io::ErrorKind::NotFound)?;
    let master = link.master.and_then(|index| namespace.link(index));
    let tunnel = link.tunnel.clone().unwrap_or_default();
    let is_on = |it: bool| Some(u8::from(it).to_string());
    let qdiscs = Vec::from_iter(qdiscs::of(index)?.into_iter().map(|it| it.kind)).join(" ");
    let properties = [
        (DEVICE_NAME, Some(device_name(namespace, link).into())),
        ("mtu", Some(link.mtu.to_string())),
        ("carrier", is_on(link.carrier)),
        ("master", master.map(|it| it.name.clone())),
        ("hairpin", link.hairpin.and_then(is_on)),
        (
            "master's nf_call_iptables",
            master.and_then(|it| is_on(if ipv6 { it.calls_ip6tables } else { it.calls_iptables })),
        ),
        ("master's promisc", master.and_then(|it| is_on(it.promiscuous))),
        ("vni", tunnel.vni.map(|it| it.to_string())),
        ("dstport", tunnel.port.map(|it| it.to_string())),
        ("xdp", link.xdp.as_ref().map(|it| it.program.name.clone().unwrap_or("on".into()))),
        ("qdisc", Some(qdiscs).filter(|it| !it.is_empty())),
    ];
    let mut all: Vec<_> = properties
        .into_iter()
        .filter_map(|(name, value)| Some(setting(Kind::Link, name, value?)))
        .collect();
    let (family, names) = family(ipv6);
    all.extend(sysctls(&format!("{family}/conf/{}/", link.name), "", names)?);
    let mut features = ethtool::active_features(index)?;
    features.retain(|name| {
        ["checksum", "csum", "segmentation", "gro", "lro"].iter().any(|it| name.contains(it))
    });
    all.push(setting(Kind::Offload, "features", features.join(" ")));
    for (name, egress) in [("tc ingress", false), ("tc egress", true)] {
        all.extend(tc::filters(index, egress)?.into_iter().map(|filter| {
            let words = [filter.kind].into_iter().chain(filter.program_name).chain(filter.actions);
            setting(Kind::Rule, name, Vec::from_iter(words).join(" "))
        }));
    }
    Ok(all)
}
