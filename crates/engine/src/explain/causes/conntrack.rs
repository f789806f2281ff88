//! Conntrack cannot make or insert the flow's entry.

use super::prelude::*;
use events::rule::Hook;

pub static CAUSES: &[&Cause] = &[&TABLE_FULL, &CLASH, &ZONE_MISMATCH];

/// How far back the flow that holds the same addresses is looked for.
const ENTRY_LIFETIME: std::time::Duration = std::time::Duration::from_secs(300);

/// A netfilter drop on one of these hooks that no rule accounts for.
fn is_ruleless_drop(case: &Case, hooks: [Hook; 2]) -> bool {
    case.drop()
        .and_then(|(at, drop)| rules::hook_of(at, drop))
        .is_some_and(|hook| hooks.contains(&hook))
        && rules::behind_drop(case, case.trip).is_some_and(|search| search.candidates.is_empty())
}

fn saw<'a>(case: &Case<'a>, at: &Sighting, event: &Event) -> Option<&'a Sighting> {
    let is_same_layer = |other: &Sighting| other.tunnel().is_some() == at.tunnel().is_some();
    case.trip.within(at.place()).find(|other| other.seen.event == *event && is_same_layer(other))
}

pub static TABLE_FULL: Cause = Cause {
    name: "conntrack-table-full",
    title: "the conntrack table is full",
    family: Family::Conntrack,
    happens: "Once the table has nf_conntrack_max entries and none can be evicted, every new flow \
              is dropped, while open ones go on.",
    evidence: "The entry's allocation failed. Without kprobes: no rule can have made the drop, and \
               the count is at the limit.",
    remedy: "Raise nf_conntrack_max, through kube-proxy's conntrack.maxPerCore so that it lasts, \
             and find what holds so many entries.",
    acts: Stops.on(&[Dropped]),
    explain: table_full,
};

fn table_full(case: &Case) -> Option<Explanation> {
    let (at, _) = case
        .drop()
        .filter(|(at, drop)| drop.is_netfilter() && at.seen.tracking.entry().is_none())?;
    let read = |name: &str| case.number(at.place(), &format!("net/netfilter/nf_conntrack_{name}"));
    let read_both = || (read("count"), read("max").filter(|&limit| limit > 0));
    let failure = saw(case, at, &Event::TableFull);
    require(failure.is_some() || is_ruleless_drop(case, [Hook::Prerouting, Hook::Output]))?;
    let (count, limit) = if failure.is_some() { case.aside(read_both) } else { read_both() };
    require(failure.is_some() || count? * 100 >= limit? * 98)?;
    let usage = count.zip(limit).map(|(count, limit)| {
        format!(": it holds {count} entries, and nf_conntrack_max is {limit}")
    });
    let summary = format!(
        "{} was dropped {} because the conntrack table is full{}",
        case.packet(at),
        case.at(at),
        usage.unwrap_or_default()
    );
    let found = Explanation::new("conntrack table is full", summary);
    let found = match failure {
        Some(at) => found.seen(at, "conntrack could not allocate an entry for it"),
        None => found
            .because("netfilter dropped it before it had an entry, and no rule can have")
            .assuming(
                "the entry's allocation was not seen to fail",
                "look for \"table full\" in `dmesg`",
            ),
    };
    let found = found
        .fix("raise the limit on the node, keep it in kube-proxy's conntrack.maxPerCore, and see what fills the table with `conntrack -L`");
    // Only the machine's first namespace may change it.
    let raise = |limit: u64| {
        format!("sysctl -w net.netfilter.nf_conntrack_max={}", (limit * 2).max(131_072))
    };
    Some(found.run(limit.map(raise)))
}

pub static CLASH: Cause = Cause {
    name: "conntrack-clash",
    title: "the flow's new conntrack entry clashed with another, and its packet was dropped",
    family: Family::Conntrack,
    happens: "Two new flows end up with the same addresses and ports: they raced, or source NAT had \
              no free port. The loser is dropped and retried, after 1 s for TCP and 5 s for DNS.",
    evidence: "The insertion failed and the packet was dropped. The finding names both flows and \
               the tuple that they share. A clash that the kernel resolves is healthy.",
    remedy: "Masquerade with --random-fully and a wide port range. For parallel DNS queries from \
             one socket, use NodeLocal DNSCache or the resolver option single-request-reopen.",
    acts: Stops.on(&[Dropped]),
    explain: clash,
};

fn clash(case: &Case) -> Option<Explanation> {
    let (at, _) = case.drop().filter(|(_, drop)| drop.is_netfilter())?;
    let entry = at.seen.tracking.entry();
    let find_other = || {
        let entry = entry?;
        case.all_flows(ENTRY_LIFETIME).find(|other| {
            other.protocol == case.flow.protocol
                && (other.expected_reply == Some(entry.reply) || other.asked == entry.original)
        })
    };
    let clash = saw(case, at, &Event::Clash);
    let is_where_entries_are_inserted = || {
        entry.is_some_and(|it| !it.is_confirmed())
            && is_ruleless_drop(case, [Hook::Postrouting, Hook::Input])
    };
    require(clash.is_some() || is_where_entries_are_inserted())?;
    let other = if clash.is_some() { case.aside(find_other) } else { Some(find_other()?) };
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
    let found = Explanation::new("conntrack entry clashed with another", summary);
    let found = match clash {
        Some(at) => found.seen(
            at,
            "the entry could not be inserted, and the kernel could not resolve the clash",
        ),
        None => found
            .because("netfilter dropped it where entries are inserted, and no rule can have")
            .assuming(
                "the insertion was not seen to fail",
                "watch insert_failed in `conntrack -S`",
            ),
    };
    Some(found.fix(match entry.is_some_and(|it| it.translates_source()) && !is_same_socket {
        true => "masquerade with --random-fully, and give source NAT enough ports and addresses",
        false => "use NodeLocal DNSCache, or the resolver option single-request-reopen, so that queries do not race",
    }))
}

pub static ZONE_MISMATCH: Cause = Cause {
    name: "conntrack-zone-mismatch",
    title: "the request and its reply are tracked in different conntrack zones",
    family: Family::WrongSource,
    happens: "A rule such as `-j CT --zone` matches one direction of a flow and not the other. The \
              reply is looked up in a zone that lacks the request's entry, so NAT is not undone.",
    evidence: "The reply made a new entry for the very addresses that the request's entry expects, \
               in another zone. A TCP reply makes no entry, so there it is only likely.",
    remedy: "Put both directions in one zone.",
    acts: Diverts.on(ASTRAY),
    explain: |case| zone_mismatch(case).or_else(|| zone_of_segment(case)),
};

fn zone_mismatch(case: &Case) -> Option<Explanation> {
    // A switch picks its zones by its flows, and not by netfilter's rules.
    require(!case.is_request() && case.trip.path().all(|at| at.switch_pass().is_none()))?;
    let new_entry = |at: &Sighting| {
        at.conntrack().filter(|it| it.state == ConntrackState::New && !it.is_reply).cloned()
    };
    let (at, own, asked) = case.trip.path().find_map(|at| {
        let own = new_entry(at)?;
        let requests = case.flow.trips_of(Role::Request).flat_map(|trip| trip.within(at.place()));
        let asked = requests.filter_map(new_entry).rfind(|it| it.reply == own.original)?;
        let translates = asked.translates_destination() || asked.translates_source();
        (translates && asked.zone != own.zone).then_some((at, own, asked))
    })?;
    let effect = match case.kind {
        WrongSource => super::reply::arrived_wrong(case),
        _ => "did not get through".into(),
    };
    let summary = format!(
        "in {}, the request was tracked in conntrack zone {} and its reply in zone {}, so NAT was not undone. The reply {effect}",
        case.place(at.place()),
        asked.zone,
        own.zone
    );
    let found = Explanation::new("reply is in another conntrack zone", summary)
        .because(format!("the request's entry is {}, and expects {}", asked.original, asked.reply))
        .seen(at, format!("the reply made a new entry, {}", own.original));
    Some(found.fix(
        "put both directions in one zone: look for `-j CT --zone` in the raw table, or `ct zone set`",
    ))
}

/// A SYN-ACK that finds no entry is INVALID, and makes none to compare.
fn zone_of_segment(case: &Case) -> Option<Explanation> {
    require(!case.is_request() && case.trip.tcp()?.has(Tcp::SYN))?;
    let nat = case.flow.translated_at()?;
    let zone = nat.conntrack().map(|entry| entry.zone).filter(|&zone| zone != 0)?;
    let (came, went) =
        (case.trip.within(nat.place()).next()?, case.trip.within(nat.place()).next_back()?);
    let passed_hooks =
        went.packet.ttl < came.packet.ttl || went.drop().is_some_and(|it| it.is_netfilter());
    require(passed_hooks && went.seen.tracking == Tracking::None)?;
    let summary = format!(
        "in {}, the request was tracked in conntrack zone {zone}, and its reply found no entry, so NAT was not undone",
        case.place(nat.place())
    );
    let found =
        Explanation::new("reply is in another conntrack zone", summary).because(case.fate());
    Some(found.assuming("the reply's zone cannot be seen", "check that the rule which sets the zone matches replies too").fix(
        "put both directions in one zone: look for `-j CT --zone` in the raw table, or `ct zone set`",
    ))
}
