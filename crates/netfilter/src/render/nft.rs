//! Writes a rule as `nft --stateless list` does.

use std::sync::Arc;

use super::names::{self, name};
use super::{device, nat_range, network, span};
use crate::field::{Field, Test, address};
use crate::statement::{Entry, Lookup, Nat, NatKind, NatMap, NatRange, Statement, Verdict};
use crate::table::{Element, Set, Value};
use events::link::Namespace;

/// A longer set in a rule is cut short.
const MAX_ELEMENTS_SHOWN: usize = 16;
const FIB_ADDRESS_TYPE: u8 = 3;
const FIB_PRESENCE: u8 = 0x20;

pub struct Writer<'a> {
    entry: &'a Entry,
    /// The sets that the rule uses.
    sets: &'a [Arc<Set>],
    namespace: &'a Namespace,
}

impl<'a> Writer<'a> {
    pub fn new(entry: &'a Entry, sets: &'a [Arc<Set>], namespace: &'a Namespace) -> Self {
        Self { entry, sets, namespace }
    }

    pub fn rule(&self) -> String {
        let entry = self.entry;
        let shown = entry.statements.iter().filter(|statement| !is_implied(statement, entry));
        let mut parts: Vec<_> = shown.map(|statement| self.statement(statement)).collect();
        if let Some(comment) = &entry.comment {
            parts.push(format!("comment {}", quoted(comment)));
        }
        parts.join(" ")
    }

    fn key(&self, lookup: &Lookup, element: &Element) -> String {
        if element.key.is_empty() {
            return "*".into();
        }
        if !lookup.covers(element.key.len()) {
            return "[key]".into();
        }
        let parts = lookup.split(&element.key).zip(lookup.split(element.last_key()));
        let parts: Vec<_> =
            parts.map(|((part, low), (_, high))| self.range(part.field, low, high)).collect();
        parts.join(" . ")
    }

    pub fn element(&self, lookup: &Lookup, element: &Element) -> String {
        let mut text = self.key(lookup, element);
        if let Some(comment) = &element.comment {
            text += &format!(" comment {}", quoted(comment));
        }
        let value = match (&element.value, self.nat_map()) {
            (None, _) => return text,
            (Some(Value::Verdict(verdict)), _) => self.verdict(verdict),
            (Some(Value::Bytes(bytes)), Some(map)) => {
                let to = map.range(NatRange::default(), bytes);
                let parts = [
                    to.addresses.map(|ips| span(ips, '-')),
                    to.ports.map(|ports| span(ports, '-')),
                ];
                parts.into_iter().flatten().collect::<Vec<_>>().join(" . ")
            }
            (Some(Value::Bytes(_)), None) => "[value]".into(),
        };
        format!("{text} : {value}")
    }

    fn nat_map(&self) -> Option<&'a NatMap> {
        match self.entry.statements.last()? {
            Statement::Nat(nat) => nat.map.as_ref(),
            _ => None,
        }
    }

    fn field(&self, field: Field) -> String {
        names::nft_field(field, self.entry.protocol())
    }

    fn statement(&self, statement: &Statement) -> String {
        let not = |negated: &bool| if *negated { "!= " } else { "" };
        match statement {
            Statement::Test(test) => self.test(test),
            Statement::Ports { end, ranges, negated } => {
                let field =
                    end.map_or_else(|| "[either port]".into(), |end| self.field(Field::Port(end)));
                let ranges: Vec<_> = ranges.iter().map(|range| span(*range, '-')).collect();
                format!("{field} {}{{ {} }}", not(negated), ranges.join(", "))
            }
            Statement::Member { lookup, negated } => self.lookup(lookup, not(negated)),
            Statement::VerdictMap(lookup) => self.lookup(lookup, "vmap "),
            Statement::Limit { rate, seconds, burst, over } => {
                let (over, unit) =
                    (if *over { "over " } else { "" }, name(names::TIME_UNITS, (*seconds).into()));
                let burst =
                    if *burst == 5 { String::new() } else { format!(" burst {burst} packets") };
                format!("limit rate {over}{rate}/{unit}{burst}")
            }
            Statement::Undecided(text)
            | Statement::Effect(text)
            | Statement::Queue(text)
            | Statement::Proxy(text)
            | Statement::Divert(text)
            | Statement::LoadMark { text, .. } => text.to_string(),
            Statement::Comment => String::new(),
            Statement::Counter => "counter".into(),
            Statement::SetMark { keep, flip } => match (*keep, *flip) {
                (0, _) => format!("meta mark set {flip:#010x}"),
                (_, 0) => format!("meta mark set meta mark & {keep:#010x}"),
                (u32::MAX, _) => format!("meta mark set meta mark ^ {flip:#010x}"),
                _ if *keep == !flip => format!("meta mark set meta mark | {flip:#010x}"),
                _ => format!("meta mark set meta mark & {keep:#010x} ^ {flip:#010x}"),
            },
            Statement::Notrack(_) => "notrack".into(),
            Statement::Verdict(verdict) => self.verdict(verdict),
            Statement::Reject(text) => text.to_string(),
            Statement::Nat(nat) => self.nat(nat),
        }
    }

    fn verdict(&self, verdict: &Verdict) -> String {
        match verdict {
            Verdict::Accept => "accept".into(),
            Verdict::Drop => "drop".into(),
            Verdict::Continue => "continue".into(),
            Verdict::Return => "return".into(),
            Verdict::Jump(chain) => format!("jump {chain}"),
            Verdict::Goto(chain) => format!("goto {chain}"),
        }
    }

    fn test(&self, test: &Test) -> String {
        let Test { field, negated, mask, low, high } = *test;
        let (name, not) = (self.field(field), if negated { "!= " } else { "" });
        let value = match field {
            Field::DeviceName(_) if low == high => match device(low, mask) {
                (prefix, true) => quoted(&(prefix + "*")),
                (name, false) => quoted(&name),
            },
            _ if mask == field.full_mask() => self.range(field, low, high),
            Field::Address { v6, .. } | Field::OriginalAddress { v6, .. }
                if low == high
                    && let Some(network) = network(low, mask, v6) =>
            {
                network
            }
            Field::State | Field::Status | Field::TcpFlags if negated && high == 0 => {
                return format!("{name} {}", self.value(field, mask));
            }
            Field::TcpFlags => format!("{} / {}", self.value(field, low), self.value(field, mask)),
            _ => {
                let (mask, operator) = (self.value(field, mask), if negated { "!=" } else { "==" });
                return format!("{name} & {mask} {operator} {}", self.range(field, low, high));
            }
        };
        format!("{name} {not}{value}")
    }

    fn range(&self, field: Field, low: u128, high: u128) -> String {
        let varying = low ^ high;
        let is_block = varying & varying.wrapping_add(1) == 0 && low & varying == 0;
        match field {
            _ if low == high => self.value(field, low),
            Field::Address { v6, .. } if is_block => {
                network(low, field.full_mask() ^ varying, v6).unwrap_or_default()
            }
            Field::DeviceName(_) => quoted(&(device(low, 0).0 + "*")),
            _ => format!("{}-{}", self.value(field, low), self.value(field, high)),
        }
    }

    fn value(&self, field: Field, value: u128) -> String {
        match field {
            Field::Address { v6, .. } | Field::OriginalAddress { v6, .. } => {
                address(value, v6).to_string()
            }
            Field::Protocol | Field::NextHeader { .. } => name(names::PROTOCOLS, value),
            Field::Family => name(names::FAMILIES, value),
            Field::EtherType => name(names::ETHER_TYPES, value),
            Field::TcpFlags => names::flags(names::TCP_FLAGS, value),
            Field::IcmpType { v6 } => {
                name(if v6 { names::ICMPV6_TYPES } else { names::ICMP_TYPES }, value)
            }
            Field::DeviceName(_) => quoted(&device(value, u128::MAX).0),
            Field::DeviceIndex(_) if let Some(link) = self.namespace.link(value as u32) => {
                quoted(&link.name)
            }
            Field::State => names::flags(names::STATES, value),
            Field::XtState { .. } => names::flags(names::XT_STATES, value),
            Field::Status => names::flags(names::STATUSES, value),
            Field::Fib { flags, .. } if flags & FIB_PRESENCE != 0 => {
                if value == 0 { "missing" } else { "exists" }.into()
            }
            Field::Fib { result: FIB_ADDRESS_TYPE, .. }
                if let Some(name) = names::ROUTE_TYPES.get(value as usize) =>
            {
                (*name).into()
            }
            Field::Mark => format!("{value:#010x}"),
            Field::Payload { .. } => format!("{value:#x}"),
            _ => value.to_string(),
        }
    }

    fn lookup(&self, lookup: &Lookup, operator: &str) -> String {
        let fields: Vec<_> = lookup.key.iter().map(|part| self.field(part.field)).collect();
        let set = match self.sets.iter().find(|set| set.name == lookup.set && set.anonymous) {
            Some(set) => {
                let shown = set.elements.iter().take(MAX_ELEMENTS_SHOWN);
                let mut elements: Vec<_> =
                    shown.map(|element| self.element(lookup, element)).collect();
                if let more @ 1.. = set.elements.len().saturating_sub(MAX_ELEMENTS_SHOWN) {
                    elements.push(format!("[{more} more]"));
                }
                format!("{{ {} }}", elements.join(", "))
            }
            None => format!("@{}", lookup.set),
        };
        format!("{} {operator}{set}", fields.join(" . ")).trim_start().into()
    }

    fn nat(&self, nat: &Nat) -> String {
        let mut text = String::from(match nat.kind {
            NatKind::Dnat => "dnat",
            NatKind::Redirect => "redirect",
            NatKind::Snat => "snat",
            NatKind::Masquerade => "masquerade",
        });
        let fixed = nat_range(nat.to);
        match &nat.map {
            Some(map) if map.address_len == 0 => {
                text += &format!(" to {fixed}:{}", self.lookup(&map.lookup, "map "))
            }
            Some(map) => text += &format!(" to {}{fixed}", self.lookup(&map.lookup, "map ")),
            None if fixed.is_empty() => {}
            None => text += &format!(" to {fixed}"),
        }
        let flags = names::NAT_FLAGS.iter().filter(|(flag, ..)| nat.flags & flag != 0);
        let flags: Vec<_> = flags.map(|(_, name, _)| *name).collect();
        if flags.is_empty() { text } else { format!("{text} {}", flags.join(",")) }
    }
}

fn quoted(text: &str) -> String {
    format!("\"{text}\"")
}

/// nft adds a test of the protocol before it reads that protocol's header, and hides it again.
fn is_implied(statement: &Statement, entry: &Entry) -> bool {
    let keys = entry.lookups().flat_map(|lookup| lookup.key.iter().map(|part| part.field));
    let mut fields = entry.tests().map(|test| test.field).chain(keys);
    let Statement::Test(test) = statement else { return *statement == Statement::Comment };
    match (test.field, test.only_value()) {
        (Field::Protocol, Some(6 | 17 | 132)) => {
            fields.any(|field| matches!(field, Field::Port(_) | Field::TcpFlags))
        }
        (Field::Protocol, Some(1 | 58)) => {
            fields.any(|field| matches!(field, Field::IcmpType { .. }))
        }
        (Field::Family | Field::EtherType, Some(_)) => fields.any(|field| {
            matches!(
                field,
                Field::Address { .. } | Field::NextHeader { .. } | Field::IcmpType { .. }
            )
        }),
        _ => false,
    }
}
