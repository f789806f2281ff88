//! Takes the packet through the base chains that it can have met, in the kernel's order.

use std::io;

use super::field::{Bits, Side};
use super::nft::Reader;
use super::packet::{Packet, State, device_name, route_type, status};
use super::table::{Base, Family, Table};
use super::walk::{Hit, Walk, include};
use events::kernel::LinkKind;
use events::link::Namespace;
use events::observation::ConntrackState;
use events::rule::{Action, Hook, PacketState, RuleQuery};

const HOOK_ORDER: [Hook; 7] = [
    Hook::Ingress,
    Hook::Prerouting,
    Hook::Input,
    Hook::Forward,
    Hook::Output,
    Hook::Postrouting,
    Hook::Egress,
];

/// What can have done the query's action to its packet.
#[derive(Default)]
pub struct Reach<'a> {
    pub hits: Vec<Hit<'a>>,
    /// In base chains that the packet reached only if an earlier one did not stop it after all.
    pub shadowed: Vec<Hit<'a>>,
    pub incomplete: bool,
    marked: u32,
}

#[derive(Clone, Copy)]
pub struct Journey<'a> {
    pub tables: &'a [&'a Table],
    pub query: &'a RuleQuery,
    pub namespace: &'a Namespace,
    /// Go on past every verdict.
    pub exhaustive: bool,
}

struct Stop<'a> {
    table: &'a Table,
    base: &'a Base,
    /// Chains with equal keys run in an order that depends on which was made first.
    order: (Option<usize>, i32, i32),
}

impl<'a> Journey<'a> {
    pub fn reach(self, reader: &mut Reader) -> io::Result<Reach<'a>> {
        // The query has the mark as it was at one moment. It holds throughout only for the bits
        // that no rule on the way writes.
        let blind = self.run(Bits::UNKNOWN, reader)?;
        match self.query.mark {
            Some(mark) => self.run(Bits::of(Some(mark)).forgetting(blind.marked.into()), reader),
            None => Ok(blind),
        }
    }

    fn run(self, mark: Bits, reader: &mut Reader) -> io::Result<Reach<'a>> {
        let (query, mut reach) = (self.query, Reach::default());
        let mut states = vec![State::to(query.tuple.dst, mark)];
        let mut blocked = Vec::new();
        for group in self.stops().chunk_by(|a, b| a.order == b.order) {
            let hook = group[0].base.hook;
            let shadowed = blocked.iter().any(|earlier| self.always_precedes(*earlier, hook));
            for &Stop { table, base, .. } in group {
                let (sure, several) = (self.surely_runs(table, base), states.len() > 1);
                let (entering, mut leaving): (Vec<_>, _) =
                    states.iter().partition(|state| self.is_routed(state, hook));
                if entering.is_empty() {
                    continue;
                }
                let entering =
                    entering.into_iter().map(|state| State { certain: sure && !several, ..state });
                let packet = Packet::at(query, self.namespace, table.family, base);
                let outcome =
                    Walk::new(table, base, &packet, reader, self.exhaustive).run(entering)?;

                let hits = outcome.hits.into_iter().filter(|hit| self.is_wanted(hit));
                if shadowed { &mut reach.shadowed } else { &mut reach.hits }.extend(hits);
                reach.marked |= outcome.marked;
                reach.incomplete |= outcome.incomplete;
                let translated = if self.asks_for_nat() { Vec::new() } else { outcome.translated };
                if sure && outcome.passed.is_empty() && translated.is_empty() {
                    blocked.push(hook);
                    continue;
                }
                // The query may show the packet from before or from after the translation.
                let as_seen = |state: &State| State::to(query.tuple.dst, state.mark);
                let may_move = query.status.is_none_or(|bits| bits & status::DNAT_DONE == 0);
                let onward = (translated.iter().map(as_seen))
                    .chain(translated.iter().copied().filter(|_| may_move))
                    .chain(outcome.passed)
                    .chain(states.iter().copied().filter(|_| !sure));
                onward.for_each(|state| include(&mut leaving, state));
                states = leaving;
            }
        }
        Ok(reach)
    }

    fn stops(self) -> Vec<Stop<'a>> {
        let bases =
            self.tables.iter().flat_map(|&table| table.bases.iter().map(move |base| (table, base)));
        let stops = bases.filter(|(table, base)| self.can_run(table, base)).map(|(table, base)| {
            let hook = HOOK_ORDER.iter().position(|hook| *hook == base.hook);
            Stop { table, base, order: (hook, priority(base), base.priority) }
        });
        let mut stops: Vec<_> = stops.collect();
        stops.sort_by_key(|stop| stop.order);
        stops
    }

    fn asks_for_nat(self) -> bool {
        matches!(self.query.action, Action::Dnat | Action::Snat)
    }

    fn is_wanted(self, hit: &Hit) -> bool {
        let query = self.query;
        (hit.action == query.action || (hit.action, query.action) == (Action::Reject, Action::Drop))
            && query.translated_to.is_none_or(|to| hit.to.allows(to))
    }

    fn can_run(self, table: &Table, base: &Base) -> bool {
        let query = self.query;
        let on_hook = match query.site.as_ref().and_then(|site| site.hook) {
            Some(hook) => hook == base.hook,
            None => query.hooks.contains(&base.hook),
        };
        if !on_hook || !table.family.sees(query.tuple.dst.is_ipv6()) {
            return false;
        }
        if let Some(site) = query.site.as_ref().filter(|site| !site.table.is_empty()) {
            return site.legacy == table.is_legacy()
                && site.table == table.name
                && (site.family == 0 || site.family == table.family as u8)
                && (site.base_chain.is_empty() || site.base_chain == base.chain);
        }
        let fits_action = match query.action {
            Action::Dnat | Action::Snat => base.is_nat(),
            Action::Notrack => {
                priority(base) <= libc::NF_IP_PRI_CONNTRACK || base.hook == Hook::Ingress
            }
            Action::Drop | Action::Reject | Action::Queue | Action::Proxy => {
                !self.was_left_behind(base) && (!base.is_nat() || self.may_be_first())
            }
        };
        fits_action && self.is_on_path(table, base) != Some(false)
    }

    fn surely_runs(self, table: &Table, base: &Base) -> bool {
        let is_new = self.query.state == Some(PacketState::Tracked(ConntrackState::New));
        self.query.site.as_ref().is_some_and(|site| !site.table.is_empty())
            || (self.is_on_path(table, base) == Some(true)
                && (!base.is_nat() || is_new || self.asks_for_nat()))
    }

    /// Whether the packet passes the devices that the chain is tied to.
    fn is_on_path(self, table: &Table, base: &Base) -> Option<bool> {
        let (query, namespace) = (self.query, self.namespace);
        if matches!(base.hook, Hook::Ingress | Hook::Egress) {
            let side = if base.hook == Hook::Ingress { Side::Input } else { Side::Output };
            let name = device_name(query, namespace, table.family, base.hook, side)?;
            return Some(base.devices.iter().any(|device| device == name));
        }
        if table.family != Family::Bridge {
            return Some(true);
        }
        let may_be_bridged = |name: Option<&str>| {
            let link = namespace.links.iter().find(|link| Some(&*link.name) == name);
            name != Some("")
                && link.is_none_or(|link| link.kind == LinkKind::Bridge || link.master.is_some())
        };
        let bridged =
            may_be_bridged(query.input.as_deref()) || may_be_bridged(query.output.as_deref());
        (!bridged).then_some(false)
    }

    /// NAT chains see only the first packet of a connection.
    fn may_be_first(self) -> bool {
        let opens = |state| {
            matches!(state, PacketState::Tracked(ConntrackState::New | ConntrackState::Related))
        };
        self.query.state.is_none_or(opens)
            && self.query.status.is_none_or(|bits| bits & status::CONFIRMED == 0)
    }

    /// A packet with a rewritten destination has got past the chains up to the one that does that.
    fn was_left_behind(self, base: &Base) -> bool {
        let (now, Some(first)) = (self.query.tuple, self.query.original) else { return false };
        let masqueraded = self.query.status.is_some_and(|bits| bits & status::SNAT != 0);
        let rewritten =
            (now.src == first.src && now.dst != first.dst) || (masqueraded && now.dst == first.src);
        let is_early = match base.hook {
            Hook::Prerouting | Hook::Output => {
                base.is_nat() || base.priority < libc::NF_IP_PRI_NAT_DST
            }
            hook => hook == Hook::Ingress,
        };
        rewritten && is_early
    }

    /// Where the query leaves both open, the destination decides between input and forward.
    fn is_routed(self, state: &State, hook: Hook) -> bool {
        let query = self.query;
        let is_open = query.site.as_ref().is_none_or(|site| site.hook.is_none())
            && [Hook::Input, Hook::Forward].iter().all(|hook| query.hooks.contains(hook));
        let kind = state.address.and_then(|address| route_type(self.namespace, address));
        match (hook, kind) {
            (Hook::Input, Some(libc::RTN_UNICAST)) | (Hook::Forward, Some(libc::RTN_LOCAL)) => {
                !is_open
            }
            _ => true,
        }
    }

    fn always_precedes(self, earlier: Hook, later: Hook) -> bool {
        let may_be_own = self.query.hooks.contains(&Hook::Output);
        let may_be_foreign = self.query.hooks.contains(&Hook::Forward);
        match (earlier, later) {
            _ if earlier == later => true,
            (Hook::Input, _) | (_, Hook::Output) => false,
            (Hook::Output, _) => !may_be_foreign,
            (Hook::Postrouting, _) => true,
            (_, Hook::Postrouting | Hook::Egress) => !may_be_own,
            _ => true,
        }
    }
}

/// All NAT chains on a hook run from one place, whatever their own priority.
fn priority(base: &Base) -> i32 {
    match base.hook {
        _ if !base.is_nat() => base.priority,
        Hook::Prerouting | Hook::Output => libc::NF_IP_PRI_NAT_DST,
        _ => libc::NF_IP_PRI_NAT_SRC,
    }
}
