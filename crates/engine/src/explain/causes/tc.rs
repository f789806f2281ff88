//! Someone else's tc program or filter takes the packet.

use super::cilium;
use super::prelude::*;
use crate::explain::programs::{NETKIT, describe};
use events::link::TcFilter;
use events::observation::TcSite;

pub static CAUSES: &[&Cause] = &[&DROP, &REDIRECT];

pub fn filters<'a>(case: &Case<'a>, at: &Sighting, egress: bool) -> Option<&'a [TcFilter]> {
    let (netns, device) = (at.seen.netns, at.seen.device.index);
    ask!(case, at.place(), TcFilters { netns, device, egress }).map(Vec::as_slice)
}

/// One tc hook, and which of its programs and filters can have acted.
struct Hook<'a> {
    at: &'a Sighting,
    egress: bool,
    suspects: Vec<&'a TcFilter>,
}

impl<'a> Hook<'a> {
    /// `verb` is the word that a classic filter's action would have.
    fn of(case: &Case<'a>, at: &'a Sighting, site: TcSite, verb: &str) -> Self {
        let egress = site.egress;
        let all = filters(case, at, egress).into_iter().flatten().filter(|it| it.kind != NETKIT);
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

    /// netkit runs its programs while it hands a packet from one end to the other.
    fn between(case: &Case<'a>, sent: &'a Sighting, got: &'a Sighting) -> Option<Self> {
        require(
            sent.is_transmit()
                && (sent.place(), &sent.seen.device) != (got.place(), &got.seen.device),
        )?;
        [(got, false), (sent, true)].into_iter().find_map(|(at, egress)| {
            let all = filters(case, at, egress).into_iter().flatten();
            let suspects: Vec<_> = all.filter(|it| it.kind == NETKIT).collect();
            (!suspects.is_empty()).then_some(Self { at, egress, suspects })
        })
    }

    fn direction(&self) -> &'static str {
        programs::direction(self.egress)
    }

    /// The hook was seen to act. Which of its programs did is known only if there is one suspect.
    fn explanation(&self, case: &Case, verb: &str, summary: String) -> Explanation {
        Explanation::new(self.headline(verb), summary)
            .and(case.aside(|| local_destination(case, self.at)))
            .and(self.evidence(case))
            .assuming_if(
                self.suspects.len() != 1,
                "which program or filter acted is not known",
                "compare their counters with `tc -s filter`, or ask whatever loaded them",
            )
            .fix(case.aside(|| advice(case, self.at)))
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

fn advice(case: &Case, at: &Sighting) -> String {
    let owner = || case.node_namespace(at.place())?.owner_of(at.outer_tuple().dst.ip());
    let account = case.drop().and_then(|(_, drop)| drop.cilium);
    match account {
        _ if account.is_none_or(cilium::is_of_routing) && owner().is_some_and(|link| !link.up) => {
            "upgrade or configure whatever loaded it so that it passes this local address to the \
             host's stack. For Cilium: 1.17 or later, bpf.hostLegacyRouting, or a local redirect policy".into()
        }
        Some(account) => cilium::advice(account),
        None => {
            "ask whatever loaded it (a CNI's network policy, as a rule) why, and allow the traffic there".into()
        }
    }
}

pub static DROP: Cause = Cause {
    name: "tc-drop",
    title: "a tc program or filter dropped the packet",
    family: Family::Filter,
    happens: "CNIs such as Cilium and Calico route and filter in BPF programs on a device's tc \
              hooks, before netfilter. Their drops show in no rule counter.",
    evidence: "The kernel reported the drop on that hook. Markers between TCX programs, and a \
               kprobe on clsact filters, show which one acted. A netkit device's programs are found too, \
               and Cilium's own reason is read on its way to the agent.",
    remedy: "Ask the program's owner why: `cilium monitor --type drop`, for one. If the destination \
             is a local address on a down device, as node-local DNS has, the program does not count \
             it as local; the device is not at fault.",
    acts: Stops.on(&[Dropped]),
    explain: dropped,
};

fn dropped(case: &Case) -> Option<Explanation> {
    let (at, drop) = case.drop()?;
    let hook = if drop.is_in(Subsystem::Netkit) {
        Hook::between(case, case.trip.path().rfind(|it| it.is_hop())?, at)?
    } else {
        require(drop.is_tc())?;
        let egress =
            drop.is(DropReason::TcEgress) || drop.tc.egress && !drop.is(DropReason::TcIngress);
        Hook::of(case, at, TcSite { egress, ..drop.tc }, "drop")
    };
    let unseen = if hook.egress { "" } else { ", before the stack saw it" };
    let summary = format!("{} was dropped by {}{unseen}", case.packet(at), hook.culprit(case));
    let found = hook.explanation(case, "dropped", summary).seen(at, reasons::account(drop));
    Some(drop.cilium.into_iter().fold(found, cilium::add_account))
}

pub static REDIRECT: Cause = Cause {
    name: "tc-redirect",
    title: "a tc program or filter sent the packet past the host's stack",
    family: Family::Filter,
    happens: "A redirect skips routing and netfilter. That is how some CNIs work, and it breaks a \
              packet that needed the stack: one for a local address or a Service, or a reply whose \
              NAT had to be undone.",
    evidence: "The packet was redirected, it needed the stack or died at once, and the finding \
               says where it went. A redirect that delivers is healthy.",
    remedy: "Have the program's owner pass this traffic to the stack.",
    acts: Diverts
        .on(ASTRAY)
        .leads_to(&[&super::reply::BYPASSED_NAT_NODE, &super::service::RULES_MISSING]),
    explain: redirected,
};

fn redirected(case: &Case) -> Option<Explanation> {
    case.trip
        .path()
        .filter(|at| at.is_hop() && !at.is_plain())
        .find_map(|came| redirected_after(case, came))
}

fn redirected_after<'a>(case: &Case<'a>, came: &'a Sighting) -> Option<Explanation> {
    let mut later = case.trip.path().skip_while(|at| !std::ptr::eq(*at, came)).skip(1).peekable();
    let redirect = later.next_if(|at| matches!(at.seen.event, Event::Redirect(_)));
    let site = if let Some(Event::Redirect(site)) = redirect.map(|at| &at.seen.event) {
        Some(*site)
    } else {
        None
    };
    let next = later.find(|at| !matches!(at.seen.event, Event::Redirect(_)))?;
    require(next.tuple() == came.tuple() && next.tunnel().is_some() == came.tunnel().is_some())?;
    let has_failed = next.drop().is_some_and(|drop| drop.is_in(Subsystem::Redirect));
    let is_seen = site.is_some() || next.seen.redirected && !came.seen.redirected || has_failed;
    require(is_seen || skipped_the_stack(case, came, next))?;
    let netkit = redirect.and_then(|at| Hook::between(case, came, at));
    let came = netkit.as_ref().map_or(came, |hook| hook.at);
    let (place, namespace) = (came.place(), case.node_namespace(came.place())?);
    let site = site.unwrap_or(TcSite { egress: came.is_transmit(), ..TcSite::default() });
    let hook = netkit.unwrap_or_else(|| Hook::of(case, came, site, "redirect"));
    require(!hook.suspects.is_empty())?;

    let (dst, has_left) = (came.outer_tuple().dst, next.is_transmit());
    let is_nat_due = case.kind == WrongSource
        && super::reply::netfilter_translation(case).is_some_and(|at| at.place() == place);
    let is_untranslated = case.is_request() && case.backend().is_none();
    let is_service = || {
        case.selector.is_service(dst)
            || case.service(place, dst).is_some_and(|it| it.port.is_some())
    };
    // Cilium hands packets to the host through a veth pair that has both ends there.
    let is_in_stack =
        |at: &Sighting| at.is_receive() || at.drop().is_some_and(|it| it.is_netfilter());
    let is_back_in_stack = later.any(|at| at.place() == place && is_in_stack(at));
    let is_unfiltered_drop = next.drop().is_some_and(|drop| !drop.is_netfilter() && !drop.is_tc());
    let died_at_once = is_seen && is_unfiltered_drop && next.place() == place;
    let harm = if has_failed || died_at_once {
        "it could not be sent there".into()
    } else if is_back_in_stack && !case.last().is_drop_for(DropReason::OtherHost) {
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
            drop.is(DropReason::OtherHost)
                || drop.is(DropReason::NotForThisHost)
                    && case.node_namespace(end.place()).is_none(),
        )?;
        "it came to a device that it was not meant for".into()
    };
    let summary = format!(
        "{} was redirected to {} by {}{}, so {harm}",
        case.packet(came),
        if next.place() == place {
            next.seen.device.name.to_string()
        } else {
            case.place(next.place())
        },
        hook.culprit(case),
        if hook.egress { "" } else { ", past the host's stack" }
    );
    Some(hook.explanation(case, "redirected", summary).seen(next, case.fate()).assuming_if(
        !is_seen,
        "the redirect itself was not seen",
        "ask whatever loaded it where it sends this packet",
    ))
}

/// The packet went from one device to another, and was neither tracked, routed nor bridged.
fn skipped_the_stack(case: &Case, came: &Sighting, next: &Sighting) -> bool {
    // `bpf_redirect_peer` puts it straight into another namespace.
    if came.is_receive() && next.node == came.node && next.place() != came.place() {
        return true;
    }
    let went_on = came.is_receive() && next.is_transmit() && next.place() == came.place();
    let is_unrouted = || {
        next.packet.ttl == came.packet.ttl
            || case.local_owner(came.place(), came.tuple().dst.ip()).is_some()
    };
    let master = |at: &Sighting| case.link(at)?.master;
    let is_bridged = || master(came).is_some() && master(came) == master(next);
    went_on && next.seen.tracking == Tracking::None && is_unrouted() && !is_bridged()
}

/// The device of the local pod that the packet was for, if it went out to the network instead.
fn missed_pod<'a>(case: &Case<'a>, came: &Sighting, next: &Sighting) -> Option<&'a Link> {
    require(std::ptr::eq(case.silent_exit()?, next) && case.link(next)?.kind != LinkKind::Ifb)?;
    if came.is_transmit() {
        return case.link(came).filter(|_| case.is_toward_pod(came));
    }
    let route = case.route(came.place(), came.outer_tuple().dst.ip(), came.seen.mark)?;
    let link = case.namespace(came.place())?.link(route.device?)?;
    (route.gateway.is_none() && link.leads_to_pod()).then_some(link)
}
