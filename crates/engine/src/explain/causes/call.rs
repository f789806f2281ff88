//! A `connect()` or a send fails in the kernel, and no packet is made.

use events::socket::FailedCall;

use super::prelude::*;

pub static CAUSES: &[&Cause] = &[&PORTS_USED_UP, &FAILED];

/// Such as "connect() by curl (pid 7) failed with EADDRNOTAVAIL".
pub fn in_words(call: &FailedCall) -> String {
    let error = match call.errno {
        libc::EADDRNOTAVAIL => "EADDRNOTAVAIL (cannot assign requested address)",
        libc::ENETUNREACH => "ENETUNREACH (network is unreachable)",
        libc::EHOSTUNREACH => "EHOSTUNREACH (no route to host)",
        libc::EACCES => "EACCES (permission denied)",
        libc::EINVAL => "EINVAL (invalid argument)",
        libc::EPERM => "EPERM (operation not permitted)",
        other => &format!("error {other}"),
    };
    let name = programs::call_name(call.call);
    format!("{name} by {} (pid {}) failed with {error}", call.process.name, call.process.pid)
}

pub static PORTS_USED_UP: Cause = Cause {
    name: "local-ports-used-up",
    title: "the client has no free source port for another connection to that address",
    family: Family::Endpoint,
    happens: "Each connection to one address and port needs a port of ip_local_port_range, and holds \
              it for a minute after it has closed. With none left, connect() fails at once.",
    evidence: "The kernel found no port for the socket. The finding gives the process, the range and \
               how many sockets are open to that address.",
    remedy: "Have the program reuse its connections, or widen net.ipv4.ip_local_port_range.",
    acts: Stops.on(&[NotSent]),
    explain: ports_used_up,
};

fn ports_used_up(case: &Case) -> Option<Explanation> {
    let (at, place) = (case.last(), case.last().place());
    let call = at.call().filter(|call| call.errno == libc::EADDRNOTAVAIL)?;
    let read =
        |name: &str| case.aside(|| case.sysctl(place, &format!("net/ipv4/{name}")).flatten());
    let (range, reserved) = (read("ip_local_port_range"), read("ip_local_reserved_ports"));
    let ends = range.and_then(|range| range.split_once(' '));
    let span = |text: &str, dash| {
        let (low, high) = text.split_once(dash).unwrap_or((text, text));
        Some(low.parse::<u16>().ok()?..=high.parse().ok()?)
    };
    let kept: Vec<_> =
        reserved.unwrap_or_default().split(',').filter_map(|it| span(it, '-')).collect();
    let is_usable = |port: &u16| !kept.iter().any(|it| it.contains(port));
    let size = range.and_then(|it| span(it, ' ')).map(|it| it.filter(is_usable).count() as u32);
    let peer = call.tuple.dst;
    let used = case.aside(|| ask!(case, place, PortUse { netns: place.netns, peer }));
    let summary =
        format!("in {}, {}: no source port is free for {peer}", case.place(place), in_words(call));
    let found = Explanation::new("no free source port", summary)
        .seen(at, "the socket went back to CLOSE without ever having had a port")
        .and(ends.zip(size).map(|((low, high), size)| {
            format!("net.ipv4.ip_local_port_range is {low} to {high}, which leaves {size} ports")
        }))
        .and(used.map(|it| {
            format!(
                "{} sockets are open to {peer}, and {} more are in TIME_WAIT",
                it.open, it.time_wait
            )
        }))
        .and(
            reserved
                .filter(|it| !it.is_empty())
                .map(|it| format!("net.ipv4.ip_local_reserved_ports is {it}")),
        );
    let is_explained =
        used.zip(size).is_some_and(|(it, size)| it.open + it.time_wait >= size - size / 10);
    Some(match (is_explained, kept.is_empty()) {
        (false, _) => found
            .assuming("the connections to that address do not fill the range", "count the bound sockets with `ss -tan` there")
            .fix("look for sockets that were bound to a port of the range, and for an IP_LOCAL_PORT_RANGE of the program's own"),
        (true, false) => found.fix("reserve fewer ports of the range, or have the program reuse or close its connections"),
        (true, true) => found.fix("have the program reuse or close its connections, or widen net.ipv4.ip_local_port_range in its namespace"),
    })
}

pub static FAILED: Cause = Cause {
    name: "call-failed",
    title: "connect() or a send failed before there was a packet",
    family: Family::Other,
    happens: "The kernel refused the call itself, so no capture shows anything.",
    evidence: "The call's error was seen, and nothing that explains it.",
    remedy: "Repeat the lookup with `ip route get` in the process's namespace.",
    acts: Describes.on(&[NotSent]),
    explain: |case| {
        let (at, call) = (case.last(), case.last().call()?);
        let summary = format!("in {}, {}", case.place(at.place()), in_words(call));
        let look = case.command(at.place(), format!("ip route get {}", call.tuple.dst.ip()));
        Some(Explanation::new("the call failed", summary).fix(format!("check `{look}`")))
    },
};
