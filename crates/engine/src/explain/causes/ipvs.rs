//! IPVS keeps a table of connections of its own, beside conntrack's.

use events::rule::IpvsConnections;

use super::prelude::*;

pub static CAUSES: &[&Cause] = &[&FORGOTTEN, &CLASH];

fn table<'a>(case: &Case<'a>, at: &Sighting) -> Option<&'a IpvsConnections> {
    // IPVS mode keeps the Services' addresses on a dummy device.
    require(case.node_namespace(at.place())?.links.iter().any(|it| it.kind == LinkKind::Dummy))?;
    ask!(case, at.place(), IpvsConnections { netns: at.seen.netns, client: at.tuple().src })
}

pub static FORGOTTEN: Cause = Cause {
    name: "ipvs-connection-forgotten",
    title: "IPVS forgot an idle connection, and its next segment was reset",
    family: Family::Service,
    happens: "IPVS drops a connection's entry after 15 idle minutes by default, and TCP's keep-alives \
              begin only after two hours. The next segment goes to the node itself, which resets it.",
    evidence: "A segment from the middle of a connection to a virtual server found no socket on the \
               node. It is proven where the connection had been quiet for longer than IPVS's timeout.",
    remedy: "Send keep-alives more often than the timeout, or raise it with kube-proxy's ipvs.tcpTimeout.",
    acts: Diverts.on(&[Dropped]).leads_to(&[&super::entry::LOST_ENTRY]),
    explain: forgotten,
};

fn forgotten(case: &Case) -> Option<Explanation> {
    let (at, _) = case.drop().filter(|(at, drop)| drop.is_no_socket() && at.tunnel().is_none())?;
    require(case.is_request() && !case.is_opening())?;
    let (table, service) = (table(case, at)?, at.tuple().dst);
    require(table.connections.iter().all(|it| it.service != service))?;
    let port =
        case.service(at.place(), service)?.port.as_ref().filter(|it| it.backend.is_none())?;
    let idle = case
        .history
        .last_use(case.flow, case.trip)
        .map(|time| (case.trip.began() - time).as_secs_f64());
    let has_expired = idle.zip(table.tcp_timeout).map(|(idle, timeout)| idle >= timeout.into());
    let (end, advice) = match has_expired {
        Some(false) => (
            "was removed before its time",
            "find what removed it: IPVS does when a server is deleted and expire_nodest_conn is 1",
        ),
        _ => (
            "expired",
            "send TCP keep-alives more often than that, or raise kube-proxy's ipvs.tcpTimeout",
        ),
    };
    let summary = format!(
        "the IPVS entry of this connection to {} {end} in {}, so the node took the next segment for its own, and reset it",
        super::service::name(port),
        case.place(at.place())
    );
    let found = Explanation::new(format!("IPVS entry {end}"), summary)
        .seen(at, case.fate())
        .and(idle.map(|idle| format!("the connection had been idle for {idle:.1} s")))
        .and(
            table
                .tcp_timeout
                .map(|timeout| format!("IPVS's timeout for an idle TCP connection is {timeout} s")),
        )
        .assuming_if(
            has_expired.is_none(),
            "how long it had been idle is not known",
            "start the trace before the connection",
        );
    Some(found.fix(advice))
}

pub static CLASH: Cause = Cause {
    name: "ipvs-connection-clash",
    title: "a direct connection to a backend has the same ends as one that IPVS has translated",
    family: Family::Service,
    happens: "The client has a connection to a Service, and dials that Service's backend directly from \
              the same port. The backend sees one connection, and IPVS gives its replies the \
              Service's address.",
    evidence: "IPVS has an entry from that address and port to the very server that was dialled.",
    remedy: "Reach the backend in one way only, or masquerade Service traffic.",
    acts: Diverts.on(ASTRAY).leads_to(&[&super::entry::STALE]),
    explain: clash,
};

fn clash(case: &Case) -> Option<Explanation> {
    require(
        case.flow.protocol == Protocol::Tcp && case.flow.has_opening() && case.backend().is_none(),
    )?;
    require(case.kind != Dropped || case.drop()?.1.is_in(Subsystem::Tcp))?;
    let (asked, request) = (case.flow.asked(), case.flow.first_request()?);
    let (at, entry) = request.path().filter(|at| at.is_receive()).find_map(|at| {
        let mut entries = table(case, at)?.connections.iter();
        Some((at, entries.find(|it| it.server == asked.dst && it.protocol == Protocol::Tcp)?))
    })?;
    let summary = format!(
        "{} has two connections: one to the Service {}, which IPVS in {} sends to {}, and this one straight there. The server takes them for one, and that IPVS entry takes its replies",
        asked.src,
        entry.service,
        case.place(at.place()),
        entry.server
    );
    let found = Explanation::new("same ends as an IPVS connection", summary)
        .seen(at, format!("the entry's state is {}", entry.state))
        .because(case.fate());
    Some(found.fix("reach that backend either through its Service or directly, or set kube-proxy's masqueradeAll"))
}
