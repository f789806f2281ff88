//! What other people have put on a device's tc hooks, in the calling thread's namespace.

use std::io;

use nix::net::if_::if_indextoname;

use super::programs;
use super::rtnetlink::{self, u32_at};
use events::link::TcFilter;
use netlink::{Attributes, DUMP, Netlink};

/// The size of a `struct tcmsg`.
pub(crate) const HEADER: usize = 20;
const OURS: &str = "svctrace";

// From linux/pkt_sched.h, linux/pkt_cls.h and linux/tc_act/.
pub(crate) const CLSACT: u32 = 0xffff_fff1;
pub(crate) const CLSACT_INGRESS: u32 = 0xffff_fff2;
pub(crate) const CLSACT_EGRESS: u32 = 0xffff_fff3;
const TCA_U32_SEL: u16 = 5;
pub(crate) const TCA_BPF_NAME: u16 = 7;
const TCA_BPF_ID: u16 = 11;
const TCA_ACT_KIND: u16 = 1;
const TCA_ACT_OPTIONS: u16 = 2;
const TCA_ACT_BPF_ID: u16 = 9;
const TCA_POLICE_TBF: u16 = 1;
/// The same for gact and mirred.
const TCA_ACTION_PARMS: u16 = 2;

/// In the order in which they run.
pub fn filters(device: u32, egress: bool) -> io::Result<Vec<TcFilter>> {
    let program = |kind: &'static str| {
        move |id| TcFilter {
            kind: kind.into(),
            program_id: Some(id),
            program_name: programs::name(id),
            ..TcFilter::default()
        }
    };
    let netkit = programs::on_netkit(device, egress).into_iter().map(program("netkit"));
    let tcx = programs::on_tcx(device, egress)?.into_iter().map(program("tcx"));
    let mut filters: Vec<TcFilter> = netkit.chain(tcx).collect();
    let mut netlink = rtnetlink::open()?;
    // An `ingress` qdisc answers for egress too, with its ingress filters.
    if !egress || clsact_devices(&mut netlink)?.contains(&device) {
        let request = header(device, 0, if egress { CLSACT_EGRESS } else { CLSACT_INGRESS }, 0);
        let messages = netlink.request(libc::RTM_GETTFILTER, DUMP, &request)?;
        filters.extend(messages.iter().filter_map(|message| filter(&message.payload)));
    }
    filters.retain(|filter| !filter.program_name.as_ref().is_some_and(|n| n.starts_with(OURS)));
    Ok(filters)
}

pub(crate) fn header(device: u32, handle: u32, parent: u32, info: u32) -> Vec<u8> {
    [0, device, handle, parent, info].map(u32::to_ne_bytes).concat()
}

pub(crate) fn clsact_devices(netlink: &mut Netlink) -> io::Result<Vec<u32>> {
    let qdiscs = netlink.request(libc::RTM_GETQDISC, DUMP, &header(0, 0, 0, 0))?;
    let is_clsact = |qdisc: &&Vec<u8>| {
        Attributes::after(HEADER, qdisc).string(libc::TCA_KIND).as_deref() == Some("clsact")
    };
    let payloads = qdiscs.iter().map(|message| &message.payload);
    Ok(payloads.filter(is_clsact).map(|qdisc| u32_at(qdisc, 4)).collect())
}

fn filter(payload: &[u8]) -> Option<TcFilter> {
    let attributes = Attributes::after(HEADER, payload);
    let kind = attributes.string(libc::TCA_KIND)?;
    // A dump also has a bare heading for each priority, and u32's hash tables.
    let options = Attributes(attributes.get(libc::TCA_OPTIONS)?);
    let handle = u32_at(payload, 8);
    if handle == 0 || kind == "u32" && options.get(TCA_U32_SEL).is_none() {
        return None;
    }
    let actions = match &*kind {
        "bpf" => options.nested(1),
        "matchall" => options.nested(2),
        "basic" | "flower" => options.nested(3),
        "fw" => options.nested(4),
        "u32" => options.nested(7),
        _ => Attributes::default(),
    };
    let label = options.string(TCA_BPF_NAME).filter(|_| kind == "bpf");
    if label.as_ref().is_some_and(|label| label.starts_with(OURS)) {
        return None;
    }
    let program_id = match &*kind {
        "bpf" => options.u32(TCA_BPF_ID),
        _ => actions.clone().find_map(|(_, action)| action_program(Attributes(action))),
    };
    Some(TcFilter {
        priority: Some((u32_at(payload, 16) >> 16) as u16),
        handle,
        program_id,
        program_name: program_id.and_then(programs::name).or(label.map(Into::into)),
        actions: actions.filter_map(|(_, action)| describe(Attributes(action))).collect(),
        kind: kind.into_owned(),
    })
}

fn action_program(action: Attributes) -> Option<u32> {
    action.string(TCA_ACT_KIND).filter(|kind| kind == "bpf")?;
    action.nested(TCA_ACT_OPTIONS).u32(TCA_ACT_BPF_ID)
}

fn describe(action: Attributes) -> Option<String> {
    let kind = action.string(TCA_ACT_KIND)?;
    let options = action.nested(TCA_ACT_OPTIONS);
    let parameter = |offset| u32_at(options.get(TCA_ACTION_PARMS).unwrap_or_default(), offset);
    Some(match &*kind {
        "gact" => verdict(parameter(8)),
        "police" => format!("police {}", verdict(u32_at(options.get(TCA_POLICE_TBF)?, 4))),
        "mirred" => {
            let how = match parameter(20) {
                1 => "redirect to",
                2 => "mirror to",
                3 => "redirect to the ingress of",
                _ => "mirror to the ingress of",
            };
            match if_indextoname(parameter(24)) {
                Ok(name) => format!("mirred {how} {}", name.to_string_lossy()),
                Err(_) => format!("mirred {how} a device that is gone"),
            }
        }
        _ => kind.into_owned(),
    })
}

fn verdict(code: u32) -> String {
    let word = match code {
        0 => "pass",
        1 => "reclassify",
        2 => "drop",
        3 => "pipe",
        4 => "stolen",
        8 => "trap",
        u32::MAX => "continue",
        _ if code >> 28 == 2 => return format!("goto chain {}", code & 0x0fff_ffff),
        _ => return format!("action {code:#x}"),
    };
    word.into()
}

#[cfg(test)]
mod tests {
    use super::*;
    use netlink::{put, put_nested, put_string};

    #[test]
    fn a_plain_verdict_is_spelled_as_tc_does() {
        for (code, word) in [(2, "drop"), (0, "pass"), (0x2000_0007, "goto chain 7")] {
            let mut action = Vec::new();
            put_string(&mut action, TCA_ACT_KIND, "gact");
            let parameters = [1, 0, code, 1, 1].map(u32::to_ne_bytes).concat();
            put_nested(&mut action, TCA_ACT_OPTIONS, |o| put(o, TCA_ACTION_PARMS, &parameters));
            assert_eq!(describe(Attributes(&action)).as_deref(), Some(word));
        }
    }
}
