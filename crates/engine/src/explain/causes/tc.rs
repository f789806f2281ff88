//! Someone else's tc program or filter takes the packet.

use super::prelude::*;
use events::link::TcFilter;
use events::observation::TcSite;

/// One tc hook, and which of its programs and filters can have acted.
struct Hook<'a> {
    at: &'a Sighting,
    egress: bool,
    suspects: Vec<&'a TcFilter>,
}

impl<'a> Hook<'a> {
    /// `verb` is the word that a classic filter's action would have.
    fn of(case: &Case<'a>, at: &'a Sighting, site: TcSite, verb: &str) -> Self {
        let (netns, device, egress) = (at.seen.netns, at.seen.device.index, site.egress);
        let filters = ask!(case, at.place(), TcFilters { netns, device, egress });
        let all = filters.into_iter().flatten();
        let (mut programs, mut classic): (Vec<_>, Vec<_>) =
            all.partition(|it| it.priority.is_none());
        classic.retain(|it| {
            it.program_id.is_some() || it.actions.iter().any(|action| action.contains(verb))
        });
        if classic.iter().any(|it| it.priority == site.filter_priority) {
            classic.retain(|it| it.priority == site.filter_priority);
        }
        let next = match site.passed_program {
            Some(id) => programs.iter().position(|it| it.program_id == Some(id)).map(|at| at + 1),
            None => Some(0),
        };
        if let Some(next) = next.filter(|_| site.marked) {
            programs.drain(..next);
            // The markers run out after a few programs, and the rest are then all suspects.
            if next < events::observation::MARKED_PROGRAMS && !programs.is_empty() {
                return Self { at, egress, suspects: vec![programs[0]] };
            }
        }
        programs.extend(classic);
        Self { at, egress, suspects: programs }
    }

    fn direction(&self) -> &'static str {
        if self.egress { "egress" } else { "ingress" }
    }

    fn is_certain(&self) -> bool {
        self.suspects.len() == 1
    }

    /// Such as "BPF program from_pod (id 7, TCX) on the ingress of veth3 in node node-1".
    fn culprit(&self, case: &Case) -> String {
        let who = match self.suspects[..] {
            [] => "a tc program or filter".into(),
            [only] => describe(only),
            ref several => format!("one of {} tc programs and filters", several.len()),
        };
        let (device, place) = (&self.at.seen.device.name, case.place(self.at.place()));
        format!("{who} on the {} of {device} in {place}", self.direction())
    }

    fn headline(&self, verb: &str) -> String {
        let name = match self.suspects[..] {
            [only] => {
                only.program_name.clone().unwrap_or_else(|| format!("a {} filter", only.kind))
            }
            _ => "tc".into(),
        };
        format!("{verb} by {name} on {}", self.at.seen.device.name)
    }

    fn evidence(&self, case: &Case) -> Vec<String> {
        let mut lines = Vec::new();
        if self.suspects.len() > 1 {
            lines.extend(self.suspects.iter().map(|it| format!("it may be {}", describe(it))));
            lines.push("the probes on this kernel cannot tell these apart".into());
        }
        let device = shell_word(&self.at.seen.device.name);
        let command = match self.suspects.iter().any(|it| it.priority.is_none()) {
            true => format!("bpftool net show dev {device}"),
            false => format!("tc filter show dev {device} {}", self.direction()),
        };
        lines.push(format!("list it with `{}`", case.command(self.at.place(), command)));
        lines
    }
}

fn describe(filter: &TcFilter) -> String {
    let slot =
        filter.priority.map_or("TCX".into(), |priority| format!("tc filter priority {priority}"));
    match (&filter.program_name, filter.program_id) {
        (Some(name), Some(id)) => format!("BPF program {name} (id {id}, {slot})"),
        (None, Some(id)) => format!("BPF program {id} ({slot})"),
        _ => {
            format!("the {} filter with action {} ({slot})", filter.kind, filter.actions.join(", "))
        }
    }
}

/// That the destination is the node's own, which is what such programs tend not to know.
fn local_destination(case: &Case, at: &Sighting) -> Option<String> {
    let address = at.outer_tuple().dst.ip();
    let link = case.node_namespace(at.place())?.owner_of(address)?;
    let state = if link.up {
        ""
    } else {
        ", which is down; that is normal, and the stack would have delivered it"
    };
    Some(format!("{address} is a local address on {}{state}", link.name))
}

fn advice(case: &Case, at: &Sighting) -> &'static str {
    match local_destination(case, at) {
        Some(_) => {
            "upgrade or configure whatever loaded it so that it passes this local address to the \
             host's stack. For Cilium: 1.17 or later, bpf.hostLegacyRouting, or a local redirect policy"
        }
        None => {
            "ask whatever loaded it (a CNI's network policy, as a rule) why, and allow the traffic there"
        }
    }
}

pub const DROP: Cause = Cause {
    name: "tc-drop",
    title: "a tc program or filter dropped the packet",
    happens: "CNIs such as Cilium and Calico route and filter in BPF programs on a device's tc \
              hooks, before netfilter. Their drops show in no rule counter.",
    evidence: "The kernel reported the drop on that hook. Markers between TCX programs, and a \
               kprobe on clsact filters, show which one acted.",
    remedy: "Ask the program's owner why: `cilium monitor --type drop`, for one. If the destination \
             is a local address on a down device, as node-local DNS has, the program does not count \
             it as local; the device is not at fault.",
    diagnose: dropped,
};

fn dropped(case: &Case) -> Option<Explanation> {
    let (at, drop) = case.drop().filter(|(_, drop)| drop.is_tc())?;
    let egress = drop.is("TC_EGRESS") || drop.tc.egress && !drop.is("TC_INGRESS");
    let hook = Hook::of(case, at, TcSite { egress, ..drop.tc }, "drop");
    let unseen = if egress { "" } else { ", before the stack saw it" };
    let summary = format!("{} was dropped by {}{unseen}", case.packet(at), hook.culprit(case));
    let found = Explanation::new(hook.is_certain(), hook.headline("dropped"), summary)
        .because(format!("the kernel's account is {}", reasons::source(drop)))
        .and(local_destination(case, at))
        .and(hook.evidence(case));
    Some(found.fix(advice(case, at)))
}

pub const REDIRECT: Cause = Cause {
    name: "tc-redirect",
    title: "a tc program or filter sent the packet past the host's stack",
    happens: "A redirect skips routing and netfilter. That is how some CNIs work, and it breaks a \
              packet that needed the stack: one for a local address or a Service, or a reply whose \
              NAT had to be undone.",
    evidence: "The packet was redirected, it needed the stack or died at once, and the finding \
               says where it went. A redirect that delivers is healthy.",
    remedy: "Have the program's owner pass this traffic to the stack.",
    diagnose: redirected,
};

fn redirected(case: &Case) -> Option<Explanation> {
    case.trip
        .path()
        .filter(|at| at.is_hop() && !at.is_plain())
        .find_map(|came| redirected_after(case, came))
}

fn redirected_after<'a>(case: &Case<'a>, came: &'a Sighting) -> Option<Explanation> {
    let place = came.place();
    let mut later = case.trip.path().skip_while(|at| !std::ptr::eq(*at, came)).skip(1).peekable();
    let site =
        later.next_if(|at| matches!(at.seen.event, Event::Redirect(_))).map(|at| &at.seen.event);
    let site = if let Some(Event::Redirect(site)) = site { Some(*site) } else { None };
    let next = later.find(|at| !matches!(at.seen.event, Event::Redirect(_)))?;
    let has_failed = next.drop().is_some_and(|drop| {
        ["redirect", "mirred", "__bpf_tx"].iter().any(|it| drop.function.contains(it))
    });
    let is_seen = site.is_some() || next.seen.redirected && !came.seen.redirected || has_failed;
    require(is_seen || came.is_receive())?;
    // Whatever has an entry went through netfilter, and routing would have lowered the TTL.
    require(
        is_seen
            || next.packet.ttl == came.packet.ttl
            || case.local_owner(place, came.tuple().dst.ip()).is_some(),
    )?;
    require(
        is_seen
            || next.is_transmit() && next.place() == place && next.seen.tracking == Tracking::None,
    )?;
    require(next.tuple() == came.tuple() && next.tunnel().is_some() == came.tunnel().is_some())?;
    let namespace = case.node_namespace(place)?;
    let master = |at: &Sighting| namespace.link(at.seen.device.index).and_then(|link| link.master);
    require(is_seen || master(came).is_none() || master(came) != master(next))?;
    let site = site.unwrap_or(TcSite { egress: came.is_transmit(), ..TcSite::default() });
    let hook = Hook::of(case, came, site, "redirect");
    require(!hook.suspects.is_empty())?;

    let (dst, has_left) = (came.outer_tuple().dst, next.is_transmit());
    let is_nat_due = case.kind == BreakKind::WrongSource
        && case.flow.translation().is_some_and(|at| at.place() == place);
    let is_untranslated = case.is_request() && case.flow.backend().is_none();
    let is_service = || {
        case.selector.is_service(dst)
            || case.service(place, dst).is_some_and(|it| it.port.is_some())
    };
    // Cilium hands packets to the host through a veth pair that has both ends there.
    let is_back_in_stack = later.any(|at| at.is_receive() && at.place() == place);
    let harm = if has_failed
        || is_seen
            && next
                .drop()
                .is_some_and(|drop| !drop.is_netfilter() && !drop.is_tc() && next.place() == place)
    {
        "it could not be sent there".into()
    } else if is_back_in_stack && !case.last().is_drop_for("OTHERHOST") {
        return None;
    } else if has_left && namespace.owner_of(dst.ip()).is_some() {
        format!("it never reached {dst} on this node")
    } else if is_nat_due {
        format!("NAT was not undone, and it {}", super::reply::arrived_wrong(case))
    } else if is_untranslated && is_service() {
        format!("the Service address {dst} was never translated")
    } else if let Some(pod) = is_seen.then(|| missed_pod(case, came, next)).flatten() {
        format!("it left the node, and never reached the pod behind {}", pod.name)
    } else {
        let (end, drop) = case.drop().filter(|_| is_seen)?;
        require(
            drop.is("OTHERHOST")
                || drop.is("IP_INADDRERRORS") && case.node_namespace(end.place()).is_none(),
        )?;
        "it came to a device that it was not meant for".into()
    };
    let summary = format!(
        "{} was redirected to {} by {}{}, so {harm}",
        case.packet(came),
        next.seen.device.name,
        hook.culprit(case),
        if hook.egress { "" } else { ", past the host's stack" }
    );
    let found = Explanation::new(is_seen && hook.is_certain(), hook.headline("redirected"), summary)
        .and(local_destination(case, came))
        .because(case.fate())
        .and(hook.evidence(case));
    Some(found.fix(advice(case, came)))
}

/// The device of the local pod that the packet was for, if it went out to the network instead.
fn missed_pod<'a>(case: &Case<'a>, came: &Sighting, next: &Sighting) -> Option<&'a Link> {
    require(std::ptr::eq(case.silent_exit()?, next) && case.link(next)?.kind != "ifb")?;
    if came.is_transmit() {
        return case.link(came).filter(|_| case.is_toward_pod(came));
    }
    let route = case.route(came.place(), came.outer_tuple().dst.ip(), came.seen.mark)?;
    let link = case.namespace(came.place())?.link(route.device?)?;
    (route.gateway.is_none() && link.leads_to_pod()).then_some(link)
}
