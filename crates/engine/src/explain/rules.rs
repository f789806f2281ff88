//! Asks which netfilter rule acted on a packet, and puts the answer in words.

use std::net::SocketAddr;

use compact_str::CompactString;

use super::case::{Case, ask};
use super::facts::FactStore;
use crate::report::ShownRule;
use crate::track::flow::Flow;
use crate::track::sighting::Sighting;
use crate::track::trip::Trip;
use events::kernel::Probe;
use events::observation::{ConntrackState, Drop, LOOPBACK, Tracking};
use events::packet::{Body, Tcp, TunnelKind};
use events::rule::{Action, Backend, Hook, PacketState, Rule, RuleQuery, RuleSearch, RuleSite};
use events::{Event, Protocol, Tuple};

/// The kernel's own account of a rule that did `action` to the packet in that namespace.
pub fn hit<'a>(
    trip: &'a Trip,
    near: &Sighting,
    action: Action,
) -> Option<(&'a Sighting, &'a RuleSite)> {
    trip.within(near.place()).find_map(|at| match &at.seen.event {
        Event::Rule(hit)
            if hit.action == action && at.tunnel().is_some() == near.tunnel().is_some() =>
        {
            Some((at, &hit.site))
        }
        _ => None,
    })
}

/// The packet as it is at this sighting, on hooks and devices still to be filled in.
fn query(at: &Sighting, action: Action, site: Option<&RuleSite>) -> RuleQuery {
    let entry = at.seen.tracking.entry();
    let is_outer = at.tunnel().is_some();
    let icmp_type = match (&at.packet.body, at.tuple().src.is_ipv6()) {
        (Body::Echo { reply, .. }, false) => Some(if *reply { 0 } else { 8 }),
        (Body::Echo { reply, .. }, true) => Some(128 + u8::from(*reply)),
        (Body::IcmpError(error), _) => Some(error.icmp_type),
        _ => None,
    };
    RuleQuery {
        netns: at.seen.netns,
        action,
        translated_to: None,
        site: site.cloned(),
        hooks: site.and_then(|site| site.hook).into_iter().collect(),
        protocol: if is_outer { Protocol::Udp } else { at.packet.protocol },
        protocol_number: match at.tunnel().map(|tunnel| tunnel.kind) {
            Some(TunnelKind::Ipip) => Some(if at.tuple().src.is_ipv6() { 41 } else { 4 }),
            _ => (at.packet.seal.is_some() && at.outer_tuple().dst.port() == 0).then_some(50),
        },
        tuple: at.outer_tuple(),
        tcp_flags: at.packet.tcp().filter(|_| !is_outer).map(|tcp| tcp.flags),
        icmp_type: icmp_type.filter(|_| !is_outer),
        length: Some(at.tunnel().map_or(at.packet.length, |tunnel| tunnel.length)),
        input: site.map(|site| site.input.clone()),
        output: site.map(|site| site.output.clone()),
        mark: Some(at.seen.mark),
        state: match &at.seen.tracking {
            Tracking::Unknown => None,
            Tracking::None => Some(PacketState::Invalid),
            Tracking::Untracked => Some(PacketState::Untracked),
            Tracking::Entry(entry) => Some(PacketState::Tracked(entry.state)),
        },
        status: entry.map(|entry| entry.status),
        original: entry.map(|entry| entry.original),
    }
}

/// The hooks on which the packet can have been dropped.
///
/// The function above netfilter is only the earliest that it can have been, since a later one
/// leaves no frame when it ends in a tail call. The packet's route tells the rest.
fn hooks_of(at: &Sighting, drop: &Drop) -> Vec<Hook> {
    use Hook::*;
    const CALLERS: [(Hook, &[&str]); 5] = [
        (
            Prerouting,
            &["ip_rcv", "ipv6_rcv", "ip_sublist_rcv", "ip6_sublist_rcv", "br_nf_pre_routing"],
        ),
        (Input, &["ip_local_deliver", "ip6_input"]),
        (Forward, &["ip_forward", "ip6_forward", "br_nf_forward_ip", "br_nf_forward"]),
        (Output, &["__ip_local_out", "ip_local_out", "__ip6_local_out", "ip6_xmit"]),
        (Postrouting, &["ip_output", "ip6_output", "br_nf_post_routing"]),
    ];
    let earliest = CALLERS.iter().find(|(_, callers)| callers.contains(&&*drop.caller));
    let way_out = drop.route.as_ref().map(|route| route.device.index);
    // The packet is put on its outgoing device just before the last hook.
    let is_leaving = way_out == Some(at.seen.device.index);
    let last = is_leaving.then_some(Postrouting);
    match (earliest.map(|&(hook, _)| hook), way_out) {
        (Some(hook @ (Input | Postrouting)), _) => vec![hook],
        (Some(hook @ (Forward | Output)), _) => [hook].into_iter().chain(last).collect(),
        (Some(_), None) => vec![Prerouting],
        (Some(_), Some(LOOPBACK)) if is_leaving => vec![Prerouting, Input],
        (Some(_), Some(LOOPBACK)) => vec![Input],
        (Some(_), Some(_)) => [Forward].into_iter().chain(last).collect(),
        (None, _) if drop.arrived_on == 0 => vec![Output, Postrouting, Egress],
        (None, _) => vec![Ingress, Prerouting, Input, Forward, Output, Postrouting, Egress],
    }
}

/// The hook on which the packet was dropped, if that is known.
pub fn hook_of(at: &Sighting, drop: &Drop) -> Option<Hook> {
    match &hooks_of(at, drop)[..] {
        &[only] => Some(only),
        several => drop.rule.as_ref()?.hook.filter(|hook| several.contains(hook)),
    }
}

/// The rules that can have made this netfilter drop.
pub fn behind_drop<'a>(case: &Case<'a>, trip: &Trip) -> Option<&'a RuleSearch> {
    let (at, drop) = trip.fatal_drop().filter(|(_, drop)| drop.is_netfilter())?;
    if let Some((at, site)) = hit(trip, at, Action::Reject) {
        return ask!(case, at.place(), Rule(Box::new(query(at, Action::Reject, Some(site)))));
    }
    let asked = query_by_site(at, drop).or_else(|| query_by_route(case, at, drop, Action::Drop))?;
    ask!(case, at.place(), Rule(Box::new(asked)))
}

fn query_by_site(at: &Sighting, drop: &Drop) -> Option<RuleQuery> {
    // A site on another hook is left over from earlier in the packet's way.
    let is_on_way = |hook| hooks_of(at, drop).contains(&hook);
    let site = drop.rule.as_ref().filter(|site| site.hook.is_some_and(is_on_way))?;
    Some(query(at, Action::Drop, Some(site)))
}

/// What [`behind_drop`] will ask of this drop, where the kernel has said which table made it.
pub fn rule_query(at: &Sighting) -> Option<events::Query> {
    let drop = at.drop().filter(|drop| drop.is_netfilter())?;
    Some(events::Query::Rule(Box::new(query_by_site(at, drop)?)))
}

/// The rules that can have tried to pass the packet on, to a queue, a proxy or an address, when it
/// was dropped.
pub fn behind_handover<'a>(case: &Case<'a>, action: Action) -> Option<&'a RuleSearch> {
    let (at, drop) = case.drop()?;
    ask!(case, at.place(), Rule(Box::new(query_by_route(case, at, drop, action)?)))
}

/// The rules that can have passed the packet to an NFQUEUE between these sightings of one namespace.
pub fn behind_wait<'a>(
    case: &Case<'a>,
    came: &Sighting,
    went: &Sighting,
) -> Option<&'a RuleSearch> {
    let namespace = case.namespace(came.place())?;
    let name =
        |at: &Sighting| namespace.ip_link(at.seen.device.index).map(|it| it.name.as_str().into());
    let hooks = match went.seen.event {
        Event::Transmit | Event::Held => vec![Hook::Prerouting, Hook::Forward, Hook::Postrouting],
        Event::Deliver(_) => vec![Hook::Prerouting, Hook::Input],
        _ => vec![Hook::Prerouting, Hook::Input, Hook::Forward, Hook::Postrouting],
    };
    let asked =
        RuleQuery { hooks, input: name(came), mark: None, ..query(went, Action::Queue, None) };
    ask!(case, came.place(), Rule(Box::new(asked)))
}

/// With no word from a kprobe, the hooks and devices follow from the packet's route.
fn query_by_route(case: &Case, at: &Sighting, drop: &Drop, action: Action) -> Option<RuleQuery> {
    let (namespace, hooks) = (case.namespace(at.place())?, hooks_of(at, drop));
    let input = match drop.arrived_on {
        0 => Some(CompactString::default()),
        index => namespace.ip_link(index).map(|link| CompactString::from(&link.name)),
    };
    let output = match (&hooks[..], &drop.route) {
        ([.., Hook::Prerouting | Hook::Input], _) => Some(CompactString::default()),
        (_, route) => route.as_ref().map(|route| route.device.name.clone()),
    };
    Some(RuleQuery { hooks, input, output, ..query(at, action, None) })
}

/// For a rule that acts before routing, asked about at a sighting that may be after it.
fn early_query(trip: &Trip, near: &Sighting, action: Action, store: &FactStore) -> RuleQuery {
    if let Some((at, site)) = hit(trip, near, action) {
        return query(at, action, Some(site));
    }
    let arrival = trip.within(near.place()).rfind(|at| at.is_receive() && at.time <= near.time);
    let link = arrival.and_then(|at| store.namespace(at.place())?.ip_link(at.seen.device.index));
    RuleQuery {
        hooks: vec![if arrival.is_some() { Hook::Prerouting } else { Hook::Output }],
        input: link.map(|link| link.name.as_str().into()),
        mark: None,
        state: None,
        status: None,
        ..query(near, action, None)
    }
}

pub fn behind_notrack<'a>(case: &Case<'a>, at: &Sighting) -> Option<&'a RuleSearch> {
    case.namespace(at.place())?;
    ask!(
        case,
        at.place(),
        Rule(Box::new(early_query(case.trip, at, Action::Notrack, case.facts.store)))
    )
}

/// Which rule translates a new flow like this one. It leaves out what differs between such flows,
/// so that one answer serves them all.
pub fn dnat_query(flow: &Flow, at: &Sighting, store: &FactStore) -> Option<Box<RuleQuery>> {
    store.namespace(at.place())?;
    let request = flow.first_request()?;
    let before = at.conntrack().map_or(flow.asked(), |entry| entry.original);
    let tuple = Tuple { src: SocketAddr::new(before.src.ip(), 0), dst: before.dst };
    Some(Box::new(RuleQuery {
        translated_to: at
            .conntrack()
            .filter(|entry| entry.translates_destination())
            .map(|entry| entry.reply.src),
        tuple,
        original: Some(tuple),
        tcp_flags: request.tcp().map(|_| Tcp::SYN),
        length: None,
        status: None,
        state: Some(PacketState::Tracked(ConntrackState::New)),
        ..early_query(request, at, Action::Dnat, store)
    }))
}

/// The rule that would act on the packet as it leaves, were it for an address that nothing exempts.
pub fn for_traffic_to_nowhere<'a>(
    case: &Case<'a>,
    sent: &Sighting,
    action: Action,
) -> Option<&'a Rule> {
    let namespace = case.namespace(sent.place())?;
    let name =
        |at: &Sighting| namespace.ip_link(at.seen.device.index).map(|it| it.name.as_str().into());
    let Tuple { src, dst } = sent.tuple();
    let tuple = Tuple { src, dst: SocketAddr::new(super::path::nowhere(dst.ip()), dst.port()) };
    let asked = RuleQuery {
        hooks: vec![Hook::Postrouting],
        input: case.arrival(sent).and_then(name),
        output: name(sent),
        tuple,
        original: Some(tuple),
        ..query(sent, action, None)
    };
    ask!(case, sent.place(), Rule(Box::new(asked)))?.candidates.first()
}

/// Such as "rule 3 (handle 12) of chain FORWARD in table ip filter (iptables-nft)".
pub fn name(rule: &Rule) -> String {
    let which = match (rule.position, rule.handle) {
        (Some(position), Some(handle)) => format!("rule {position} (handle {handle})"),
        (Some(position), None) => format!("rule {position}"),
        (None, _) => "the policy".into(),
    };
    let Rule { chain, family, table, backend, .. } = rule;
    format!("{which} of chain {chain} in table {family} {table} ({})", backend.name())
}

/// All that there is to know of a rule, a line each.
pub fn evidence(ShownRule { rule, list_command, .. }: &ShownRule) -> Vec<String> {
    let mut lines = vec![format!("{}: {}", name(rule), rule.text)];
    let comment = rule.comment.iter().filter(|comment| !rule.text.contains(*comment));
    lines.extend(comment.map(|comment| format!("its comment is \"{comment}\"")));
    lines.extend(rule.element.iter().map(|element| {
        let comment = element
            .comment
            .as_ref()
            .filter(|comment| !element.text.contains(*comment))
            .map(|comment| format!(", commented \"{comment}\""));
        format!(
            "the element of map {} that decided is {}{}",
            element.map,
            element.text,
            comment.unwrap_or_default()
        )
    }));
    if rule.path.len() > 1 {
        lines.push(format!("the packet came there by {}", rule.path.join(" → ")));
    }
    lines.push(format!("list it with `{list_command}`"));
    lines
}

/// The one rule that can have done it.
pub fn sole(search: &RuleSearch) -> Option<&Rule> {
    match &search.candidates[..] {
        [only] => Some(only),
        _ => None,
    }
}

/// The check that tells whether one of the rules that were found is at work.
pub fn watch_counters(case: &Case, at: &Sighting, search: &RuleSearch) -> String {
    let Some(rule) = search.candidates.first() else {
        return "check `conntrack -S` for drop and insert_failed, then `nft list ruleset` and \
                `iptables-legacy-save`"
            .into();
    };
    let list = super::firewall::list_command(rule, case.entrance(at.place()));
    format!("watch which counter moves while you repeat the failure, with `{list}`")
}

/// Why a rule is only likely, and what else the reader should know of the ruleset.
pub fn caveats(case: &Case, at: &Sighting, search: &RuleSearch) -> Vec<String> {
    let mut lines = Vec::new();
    if search.rewritten {
        lines.push("the rule that acted has been replaced since; this is its successor".into());
    } else if !search.confirmed && !case.has_probe(at.node, Probe::Rules) {
        lines.push("without kprobes the kernel cannot name the rule; the ruleset was evaluated for this packet".into());
    }
    if !search.confirmed && case.drop().is_some_and(|(_, drop)| drop.is_after_queue()) {
        lines.push("it had been in an NFQUEUE, whose program may have dropped it instead".into());
    }
    if search.backends.contains(&Backend::IptablesLegacy) && search.backends.len() > 1 {
        let backends = super::case::list(search.backends.iter().map(|backend| backend.name()));
        lines.push(format!("both {backends} hold rules here; each one's tool shows only its own"));
    }
    lines
}
