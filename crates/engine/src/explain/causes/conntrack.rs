//! Conntrack cannot make or insert the flow's entry.

use super::prelude::*;
use events::rule::Hook;

/// A netfilter drop on one of these hooks that no rule accounts for.
fn is_ruleless_drop(case: &Case, hooks: [Hook; 2]) -> bool {
    case.drop()
        .and_then(|(at, drop)| rules::hook_of(at, drop))
        .is_some_and(|hook| hooks.contains(&hook))
        && rules::behind_drop(case, case.trip).is_some_and(|search| search.candidates.is_empty())
}

fn saw(case: &Case, at: &Sighting, event: &Event) -> bool {
    let is_same_layer = |other: &Sighting| other.tunnel().is_some() == at.tunnel().is_some();
    case.trip.within(at.place()).any(|other| other.seen.event == *event && is_same_layer(other))
}

pub const TABLE_FULL: Cause = Cause {
    name: "conntrack-table-full",
    title: "the conntrack table is full",
    happens: "Once the table has nf_conntrack_max entries and none can be evicted, every new flow \
              is dropped, while open ones go on.",
    evidence: "The entry's allocation failed. Without kprobes: no rule can have made the drop, and \
               the count is at the limit.",
    remedy: "Raise nf_conntrack_max, through kube-proxy's conntrack.maxPerCore so that it lasts, \
             and find what holds so many entries.",
    diagnose: table_full,
};

fn table_full(case: &Case) -> Option<Explanation> {
    let (at, _) = case
        .drop()
        .filter(|(at, drop)| drop.is_netfilter() && at.seen.tracking.entry().is_none())?;
    let read = |name: &str| case.number(at.place(), &format!("net/netfilter/nf_conntrack_{name}"));
    let (count, limit) = (read("count"), read("max").filter(|&limit| limit > 0));
    let is_proven = saw(case, at, &Event::TableFull);
    require(
        is_proven
            || count? * 100 >= limit? * 98
                && is_ruleless_drop(case, [Hook::Prerouting, Hook::Output]),
    )?;
    let usage = count.zip(limit).map(|(count, limit)| {
        format!(": it holds {count} entries, and nf_conntrack_max is {limit}")
    });
    let summary = format!(
        "{} was dropped {} because the conntrack table is full{}",
        case.packet(at),
        case.at(at),
        usage.unwrap_or_default()
    );
    let found = Explanation::new(is_proven, "conntrack table is full", summary)
        .because(match is_proven {
            true => "conntrack could not allocate an entry for it",
            false => "netfilter dropped it before it had an entry, and no rule can have",
        })
        .fix("raise the limit on the node, keep it in kube-proxy's conntrack.maxPerCore, and see what fills the table with `conntrack -L`");
    // Only the machine's first namespace may change it.
    let raise = |limit: u64| {
        format!("sysctl -w net.netfilter.nf_conntrack_max={}", (limit * 2).max(131_072))
    };
    Some(found.run(limit.map(raise)))
}

pub const CLASH: Cause = Cause {
    name: "conntrack-clash",
    title: "the flow's new conntrack entry clashed with another, and its packet was dropped",
    happens: "Two new flows end up with the same addresses and ports: they raced, or source NAT had \
              no free port. The loser is dropped and retried, after 1 s for TCP and 5 s for DNS.",
    evidence: "The insertion failed and the packet was dropped. The finding names both flows and \
               the tuple that they share. A clash that the kernel resolves is healthy.",
    remedy: "Masquerade with --random-fully and a wide port range. For parallel DNS queries from \
             one socket, use NodeLocal DNSCache or the resolver option single-request-reopen.",
    diagnose: clash,
};

fn clash(case: &Case) -> Option<Explanation> {
    let (at, _) = case.drop().filter(|(_, drop)| drop.is_netfilter())?;
    let entry = at.seen.tracking.entry();
    let other = entry.and_then(|entry| {
        let mut near = case.history.beside(case.flow);
        near.find(|other| {
            other.protocol == case.flow.protocol
                && (other.expected_reply == Some(entry.reply) || other.asked == entry.original)
        })
    });
    let is_proven = saw(case, at, &Event::Clash);
    require(
        is_proven
            || !entry?.is_confirmed()
                && other.is_some()
                && is_ruleless_drop(case, [Hook::Postrouting, Hook::Input]),
    )?;
    let is_same_socket =
        other.zip(entry).is_some_and(|(other, entry)| other.asked == entry.original);
    let shared = entry.map(|it| {
        format!(": both have {}", if is_same_socket { it.original } else { it.reply.reversed() })
    });
    let rival = other.map_or("another".into(), |other| format!("that of {}", other.asked));
    let summary = format!(
        "{} was dropped in {} because its new conntrack entry clashed with {rival}{}",
        case.packet(case.trip.first()),
        case.place(at.place()),
        shared.unwrap_or_default()
    );
    let found = Explanation::new(is_proven, "conntrack entry clashed with another", summary).because(
        match is_proven {
            true => "the entry could not be inserted, and the kernel could not resolve the clash",
            false => "netfilter dropped it where entries are inserted, and no rule can have",
        },
    );
    Some(found.fix(match entry.is_some_and(|it| it.translates_source()) && !is_same_socket {
        true => "masquerade with --random-fully, and give source NAT enough ports and addresses",
        false => "use NodeLocal DNSCache, or the resolver option single-request-reopen, so that queries do not race",
    }))
}

pub const ZONE_MISMATCH: Cause = Cause {
    name: "conntrack-zone-mismatch",
    title: "the request and its reply are tracked in different conntrack zones",
    happens: "A rule such as `-j CT --zone` matches one direction of a flow and not the other. The \
              reply is looked up in a zone that lacks the request's entry, so NAT is not undone.",
    evidence: "The reply made a new entry for the very addresses that the request's entry expects, \
               in another zone. A TCP reply makes no entry, and gives reply-wrong-source.",
    remedy: "Put both directions in one zone.",
    diagnose: zone_mismatch,
};

fn zone_mismatch(case: &Case) -> Option<Explanation> {
    require(!case.is_request())?;
    let new_entry = |at: &Sighting| {
        at.conntrack().filter(|it| it.state == ConntrackState::New && !it.is_reply).cloned()
    };
    let (place, own, asked) = case.trip.path().find_map(|at| {
        let own = new_entry(at)?;
        let requests = case.flow.trips_of(Role::Request).flat_map(|trip| trip.within(at.place()));
        let asked = requests.filter_map(new_entry).rfind(|it| it.reply == own.original)?;
        let translates = asked.translates_destination() || asked.translates_source();
        (translates && asked.zone != own.zone).then_some((at.place(), own, asked))
    })?;
    let effect = match case.kind {
        BreakKind::WrongSource => super::reply::arrived_wrong(case),
        _ => "did not get through".into(),
    };
    let summary = format!(
        "in {}, the request was tracked in conntrack zone {} and its reply in zone {}, so NAT was not undone. The reply {effect}",
        case.place(place),
        asked.zone,
        own.zone
    );
    let found = Explanation::proven("reply is in another conntrack zone", summary)
        .because(format!("the request's entry is {}, and expects {}", asked.original, asked.reply))
        .because(format!("the reply made a new entry, {}", own.original));
    Some(found.fix(
        "put both directions in one zone: look for `-j CT --zone` in the raw table, or `ct zone set`",
    ))
}
