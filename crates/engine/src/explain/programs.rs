//! Whose BPF program acted, in words.

use super::case::list;
use crate::track::rewrites::Rewrite;
use crate::track::sighting::Sighting;
use events::Query;
use events::datapath::{Balancing, Program};
use events::link::TcFilter;
use events::socket::Call;

pub const NETKIT: &str = "netkit";

pub fn call_name(call: Call) -> &'static str {
    if call == Call::Send { "sendmsg()" } else { "connect()" }
}

/// A hook's programs all run, and which of them acted does not show.
pub fn one_of(programs: &[Program]) -> String {
    match programs {
        [] => "a cgroup program".into(),
        [only] => format!("the cgroup program {only}"),
        several => format!("one of the cgroup programs {}", list(several)),
    }
}

/// Such as "in connect() by the cgroup program balance (id 7)".
pub fn at_socket(balancing: &Balancing) -> String {
    format!("in {} by {}", call_name(balancing.call), one_of(&balancing.programs))
}

pub fn describe(filter: &TcFilter) -> String {
    let slot = match filter.priority {
        Some(priority) => format!("tc filter priority {priority}"),
        None if filter.kind == NETKIT => NETKIT.into(),
        None => "TCX".into(),
    };
    match (&filter.program_name, filter.program_id) {
        (Some(name), Some(id)) => format!("BPF program {name} (id {id}, {slot})"),
        (None, Some(id)) => format!("BPF program {id} ({slot})"),
        _ => {
            format!("the {} filter with action {} ({slot})", filter.kind, filter.actions.join(", "))
        }
    }
}

pub fn direction(egress: bool) -> &'static str {
    if egress { "egress" } else { "ingress" }
}

pub fn filters_query(at: &Sighting, egress: bool) -> Query {
    Query::TcFilters { netns: at.seen.netns, device: at.seen.device.index, egress }
}

/// A program or filter on the hook of a sighting's device.
pub struct Suspect<'a> {
    pub at: &'a Sighting,
    pub egress: bool,
    pub filter: &'a TcFilter,
}

impl std::fmt::Display for Suspect<'_> {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (who, device) = (describe(self.filter), &self.at.seen.device.name);
        write!(out, "{who} on the {} of {device}", direction(self.egress))
    }
}

/// Those that had the packet between the two sightings, and can change it.
pub fn rewriters<'a>(
    rewrite: Rewrite<'a>,
    filters: impl Fn(&Sighting, bool) -> Option<&'a [TcFilter]>,
) -> Vec<Suspect<'a>> {
    let Rewrite { before, after } = rewrite;
    let on = |at: &'a Sighting, egress, fits: fn(bool) -> bool| {
        let can_rewrite = |it: &TcFilter| {
            it.program_id.is_some()
                || it.actions.iter().any(|name| matches!(&**name, "nat" | "pedit" | "ct"))
        };
        let all = filters(at, egress).into_iter().flatten();
        all.filter(move |it| can_rewrite(it) && fits(it.kind == NETKIT))
            .map(move |filter| Suspect { at, egress, filter })
    };
    let mut found = Vec::new();
    if before.is_receive() {
        found.extend(on(before, false, |is_netkit| !is_netkit));
    } else {
        found.extend(on(before, true, |_| true));
        found.extend(on(after, false, |is_netkit| is_netkit));
    }
    if after.is_transmit() && !rewrite.is_at_device() {
        found.extend(on(after, true, |is_netkit| !is_netkit));
    }
    found
}

pub fn either(suspects: &[Suspect]) -> String {
    suspects.iter().map(Suspect::to_string).collect::<Vec<_>>().join(" or ")
}
