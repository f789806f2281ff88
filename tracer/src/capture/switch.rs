//! Decodes the actions that Open vSwitch's datapath is about to take.

use super::abi::{Extra, ModuleLayout};
use crate::node::rtnetlink::{u8_at, u16_at, u32_at};
use events::datapath::{SwitchAction, SwitchPass};
use events::kernel::DropReason;
use netlink::Attributes;

pub fn upcall(extra: &Extra) -> SwitchPass {
    SwitchPass { port: extra.switch_port, recirculation: extra.recirculation, actions: None }
}

pub fn pass(extra: &Extra, layout: &ModuleLayout) -> SwitchPass {
    let copied: &[u8] = bytemuck::cast_slice(&extra.words);
    let whole = copied.get(..extra.actions_length as usize);
    let actions =
        Attributes(whole.unwrap_or(copied)).map(|(kind, value)| action(kind, value, layout));
    let rest = whole.is_none().then(|| SwitchAction::Onward("more".into()));
    SwitchPass { actions: Some(actions.chain(rest).collect()), ..upcall(extra) }
}

/// The numbers are those of `enum ovs_action_attr`. Some values hold kernel addresses, so only a few are kept.
fn action(kind: u16, value: &[u8], layout: &ModuleLayout) -> SwitchAction {
    use SwitchAction::*;
    let has_bit = |position: u32| u8_at(value, position as usize / 8) >> (position % 8) & 1 != 0;
    match kind {
        1 => Output(u32_at(value, 0)),
        2 => Onward("userspace".into()),
        3 | 11 => Local("set".into()),
        4 => Local("push_vlan".into()),
        5 => Local("pop_vlan".into()),
        6 => Onward("sample".into()),
        7 => Recirculate(u32_at(value, 0)),
        8 => Local("hash".into()),
        12 => Conntrack {
            zone: u16_at(value, layout.switch_zone as usize),
            commit: has_bit(layout.switch_commit_bit),
            nat: has_bit(layout.switch_nat_bit),
        },
        16 => Local("ct_clear".into()),
        19 => Local("meter".into()),
        20 => Onward("clone".into()),
        21 => Onward("check_pkt_len".into()),
        23 => Onward("dec_ttl".into()),
        24 => Drop,
        _ if u32::from(kind) == layout.switch_set => Local("set".into()),
        _ => Onward(compact_str::format_compact!("action {kind}")),
    }
}

/// The drop that these actions end in. Before Linux 6.6 the kernel reports none, and since then also
/// one for a packet whose copy an earlier action has sent on.
pub fn drop_reason(pass: &SwitchPass) -> Option<DropReason> {
    let actions = pass.actions.as_ref()?;
    let is_explicit = actions.contains(&SwitchAction::Drop);
    (!is_explicit && !actions.iter().any(SwitchAction::may_pass_on))
        .then_some(DropReason::SwitchLastAction)
}
