//! The comment that Wireshark shows on a packet. Built by hand, as `fmt` would cost more than
//! all the rest of writing.

use std::fmt::Write;

use super::Membership;
use crate::observation::{ConntrackState, Tracking};
use crate::rule::Action;
use crate::text::{printable, push_address};
use crate::{Event, Observation};

/// Its buffer is used again, with the start that a packet's sightings share.
#[derive(Default)]
pub struct Comment {
    text: String,
    /// The flow and direction that the text starts with, and where those words end.
    start: (Option<(u64, bool)>, usize),
}

impl Comment {
    pub fn of(
        &mut self,
        observation: &Observation,
        membership: Option<Membership>,
        finding: Option<&str>,
    ) -> &str {
        let (out, part) = (&mut self.text, membership.map(|it| (it.label, it.is_reply)));
        if self.start.0 != part {
            out.clear();
            if let Some((flow, is_reply)) = part {
                _ = write!(out, "flow {flow:012x}");
                out.push_str(if is_reply { " reply: " } else { " request: " });
            }
            self.start = (part, out.len());
        }
        out.truncate(self.start.1);
        event(out, &observation.event);
        let device = observation.device.name.as_str();
        if !device.is_empty() {
            out.push_str(" on ");
            if device.bytes().all(|byte| byte.is_ascii_graphic()) {
                out.push_str(device);
            } else {
                out.push_str(&printable(device));
            }
        }
        tracking(out, &observation.tracking);
        if let Some(finding) = finding {
            out.extend(["; ", finding]);
        }
        out
    }
}

fn event(out: &mut String, event: &Event) {
    out.push_str(match event {
        Event::Seen => "seen",
        Event::Receive => "in",
        Event::Transmit => "out",
        Event::Deliver(_) => "delivered to a socket",
        Event::Track => "new conntrack entry",
        Event::TableFull => "conntrack table full",
        Event::Clash => "conntrack entry clashed",
        Event::Held => "waiting for a neighbour",
        Event::Call(_) => "failed call",
        Event::Flood => "flooded by the bridge",
        Event::Redirect(_) => "redirected by tc",
        Event::XdpRedirect => "redirected by XDP",
        Event::Encrypt => "to be encrypted",
        Event::Read(_) => "read by the application",
        Event::Switch(pass) => {
            return out.extend(["Open vSwitch: ", &printable(&pass.to_string())]);
        }
        Event::Function(name) => return out.extend(["in ", &printable(name), "()"]),
        Event::IpvsSchedule => "scheduled by IPVS",
        Event::IpvsNoServer => "IPVS has no server",
        Event::IpvsForward(server) => {
            out.push_str("IPVS forwards to ");
            return push_address(out, *server);
        }
        Event::Rule(hit) => match hit.action {
            Action::Drop => "DROP rule",
            Action::Reject => "REJECT rule",
            Action::Dnat => "DNAT rule",
            Action::Snat => "SNAT rule",
            Action::Notrack => "NOTRACK rule",
            Action::Queue => "NFQUEUE rule",
            Action::Proxy => "TPROXY rule",
        },
        Event::Drop(drop) => {
            let reason = printable(drop.reason.as_ref().map_or("no reason given", |it| it.name()));
            _ = write!(out, "dropped ({reason}) in {}", printable(drop.function.name()));
            return;
        }
    });
}

fn tracking(out: &mut String, tracking: &Tracking) {
    let entry = match tracking {
        Tracking::Unknown | Tracking::None => return,
        Tracking::Untracked => return out.push_str("; untracked"),
        Tracking::Entry(entry) => entry,
    };
    out.push_str(match entry.state {
        ConntrackState::New => "; conntrack new",
        ConntrackState::Established => "; conntrack established",
        ConntrackState::Related => "; conntrack related",
    });
    if entry.translates_destination() {
        out.push_str(if entry.is_reply { ", un-DNAT to " } else { ", DNAT to " });
        push_address(out, if entry.is_reply { entry.original.dst } else { entry.reply.src });
    }
    if entry.translates_source() {
        out.push_str(if entry.is_reply { ", un-SNAT to " } else { ", SNAT to " });
        push_address(out, if entry.is_reply { entry.original.src } else { entry.reply.dst });
    }
}
