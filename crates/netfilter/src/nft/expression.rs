//! Turns a rule's register-machine expressions back into statements.
//!
//! The expressions are run symbolically: a register holds the field that was loaded into it, and
//! a comparison on that register becomes a test. An unknown expression empties the registers, so
//! that whatever depends on it is undecided. Each expression numbers its attributes from 1; the
//! bindings here name them in that order.

use compact_str::{CompactString, format_compact};

use super::decode_comment;
use super::load::{self, Headers, Load};
use super::set::{DATA_VALUE, decode_verdict};
use crate::field::{Chooser, Field, Test, address, big_endian, host_endian};
use crate::render::names;
use crate::statement::{Entry, Lookup, Nat, NatKind, NatMap, NatRange, Statement};
use crate::table::Family;
use crate::xt::Extension;
use events::text::c_string;
use netlink::Attributes;

const RULE_EXPRESSIONS: u16 = 4;
const RULE_USERDATA: u16 = 7;
const REGISTERS: usize = 16;
/// What iptables-nft builds its rules from.
const IPTABLES_EXPRESSIONS: [&str; 12] = [
    "payload",
    "meta",
    "cmp",
    "range",
    "bitwise",
    "immediate",
    "counter",
    "match",
    "target",
    "limit",
    "log",
    "exthdr",
];

#[derive(Clone, Copy, Debug, Default)]
enum Register<'a> {
    #[default]
    Unknown,
    Load(Load),
    Constant(&'a [u8]),
    /// The value that the latest map lookup gave.
    Mapped,
}

#[derive(Default)]
struct Decoder<'a> {
    registers: [Register<'a>; REGISTERS],
    headers: Headers,
    statements: Vec<Statement>,
    entry: Entry,
}

/// An expression's first attributes, by number from 1.
fn numbered<const N: usize>(attributes: Attributes<'_>) -> [Option<&[u8]>; N] {
    let mut found = [None; N];
    for (kind, value) in attributes {
        if let Some(slot) = found.get_mut(usize::from(kind).wrapping_sub(1)) {
            *slot = Some(value);
        }
    }
    found
}

fn number(attribute: Option<&[u8]>) -> Option<u32> {
    attribute.map(|bytes| big_endian(bytes) as u32)
}

fn constant(attribute: Option<&[u8]>) -> Option<&[u8]> {
    Attributes(attribute?).get(DATA_VALUE)
}

/// The index of a data register, which has one name in 16-byte units and one in 4-byte units.
fn slot(attribute: Option<&[u8]>) -> Option<usize> {
    match number(attribute)? as usize {
        wide @ 1..=4 => Some((wide - 1) * 4),
        narrow @ 8..=23 => Some(narrow - 8),
        _ => None,
    }
}

pub fn decode_rule(family: Family, rule: Attributes) -> Entry {
    let mut decoder = Decoder::default();
    decoder.headers.v6 = matches!(family, Family::Ip | Family::Ip6).then(|| family == Family::Ip6);
    decoder.entry.handle = rule.be64(super::RULE_HANDLE);
    decoder.entry.comment = rule.get(RULE_USERDATA).and_then(decode_comment);
    for (_, expression) in rule.nested(RULE_EXPRESSIONS) {
        let [name, data] = numbered(Attributes(expression));
        let name = c_string(name.unwrap_or_default());
        decoder.entry.native |= !IPTABLES_EXPRESSIONS.contains(&&*name);
        if decoder.expression(family, &name, Attributes(data.unwrap_or_default())).is_none() {
            decoder.registers = Default::default();
            // A comparison on an unknown value adds nothing to the name of what gave the value.
            if !matches!(decoder.statements.last(), Some(Statement::Undecided(_)))
                || !matches!(&*name, "cmp" | "range" | "bitwise" | "byteorder")
            {
                decoder.statements.push(Statement::Undecided(format_compact!("[{name}]")));
            }
        }
    }
    let Decoder { entry, statements, .. } = decoder;
    let native = entry.native || entry.packets.is_none();
    Entry { statements: statements.into(), native, ..entry }
}

impl<'a> Decoder<'a> {
    /// `None` if it was not understood.
    fn expression(&mut self, family: Family, name: &str, data: Attributes<'a>) -> Option<()> {
        match name {
            "payload" => self.payload(data),
            "meta" => self.meta(data),
            "ct" => self.conntrack(data),
            "fib" => {
                let [to, result, flags] = numbered(data);
                let (result, flags) = (number(result)? as u8, number(flags)? as u8);
                self.load(to, Load::host_order(Field::Fib { result, flags }))
            }
            "numgen" => {
                let [to, modulus, kind] = numbered(data);
                let by = if number(kind)? == 0 { Chooser::Counter } else { Chooser::Random };
                self.load(to, Load::host_order(Field::Choice { by, modulus: number(modulus)? }))
            }
            "hash" => {
                let [_, to, _, modulus] = numbered(data);
                let field = Field::Choice { by: Chooser::Hash, modulus: number(modulus)? };
                self.load(to, Load::host_order(field))
            }
            "immediate" => self.immediate(data),
            "bitwise" => self.bitwise(data),
            "byteorder" => {
                let [from, to] = numbered(data);
                let load = self.loaded(from)?;
                self.load(to, Load { host_order: !load.host_order, ..load })
            }
            "cmp" => self.compare(data),
            "range" => {
                let [from, operator, low, high] = numbered(data);
                let load = self.loaded(from).filter(|load| load.flip == 0)?;
                let (low, high) = (load.number(constant(low)?), load.number(constant(high)?));
                let negated = number(operator)? != 0;
                self.test(Test { field: load.field, negated, mask: load.mask, low, high })
            }
            "lookup" => self.lookup(data),
            "nat" => self.nat(data),
            "masq" => {
                let [flags, low, high] = numbered(data);
                self.port_nat(NatKind::Masquerade, flags, low, high)
            }
            "redir" => {
                let [low, high, flags] = numbered(data);
                self.port_nat(NatKind::Redirect, flags, low, high)
            }
            "counter" => {
                self.entry.packets = data.be64(super::COUNTER_PACKETS);
                self.push(Statement::Counter)
            }
            "match" | "target" => {
                let [extension, revision, info] = numbered(data);
                let (revision, v6) = (number(revision)? as u8, family == Family::Ip6);
                let extension =
                    Extension { name: &c_string(extension?), revision, info: info?, v6 };
                if name == "match" {
                    extension.decode_match(&mut self.statements, &mut self.entry.comment);
                    return Some(());
                }
                self.push(extension.decode_target())
            }
            _ => self.push(self.plain_statement(name, data)?),
        }
    }

    /// The expressions that use no register that matters here.
    fn plain_statement(&self, name: &str, data: Attributes) -> Option<Statement> {
        Some(match name {
            "reject" => {
                let [kind, code] = numbered(data);
                let v6 = self.headers.v6 == Some(true);
                Statement::Reject(names::nft_reject(number(kind)?, number(code).unwrap_or(0), v6))
            }
            "limit" => {
                let [rate, seconds, burst, in_bytes, over] = numbered(data);
                let (rate, seconds) = (big_endian(rate?) as u64, big_endian(seconds?) as u64);
                let (burst, over) = (number(burst)?, number(over)? != 0);
                (number(in_bytes)? == 0).then_some(Statement::Limit {
                    rate,
                    seconds,
                    burst,
                    over,
                })?
            }
            "log" => Statement::Effect(match numbered(data) {
                [_, Some(prefix)] => format_compact!("log prefix \"{}\"", c_string(prefix)),
                _ => "log".into(),
            }),
            "dynset" => {
                let [set, _, operation, _, _, _, inner, _, _, inners] = numbered(data);
                let verb = ["add", "update", "delete"].get(number(operation)? as usize)?;
                let text = format_compact!("{verb} @{}", c_string(set?));
                let meters = inner.or(inners).is_some();
                if meters { Statement::Undecided(text) } else { Statement::Effect(text) }
            }
            "notrack" => Statement::Notrack("notrack"),
            "queue" => Statement::Queue(match numbered(data) {
                [first @ Some(_)] => format_compact!("queue to {}", number(first)?),
                _ => name.into(),
            }),
            "fwd" => Statement::Divert(name.into()),
            "dup" | "flow_offload" | "last" => Statement::Effect(name.into()),
            _ => return None,
        })
    }

    fn push(&mut self, statement: Statement) -> Option<()> {
        self.statements.push(statement);
        Some(())
    }

    fn test(&mut self, test: Test) -> Option<()> {
        self.headers.learn(&test);
        self.push(Statement::Test(test))
    }

    /// Registers are filled upwards, so those above hold leftovers that are no part of a key.
    fn store(&mut self, to: Option<&[u8]>, value: Register<'a>) -> Option<()> {
        let slot = slot(to)?;
        self.registers[slot..].fill(Register::Unknown);
        self.registers[slot] = value;
        Some(())
    }

    fn load(&mut self, to: Option<&[u8]>, load: Load) -> Option<()> {
        self.store(to, Register::Load(load))
    }

    fn register(&self, from: Option<&[u8]>) -> Register<'a> {
        slot(from).map_or(Register::Unknown, |slot| self.registers[slot])
    }

    fn loaded(&self, from: Option<&[u8]>) -> Option<Load> {
        match self.register(from) {
            Register::Load(load) => Some(load),
            _ => None,
        }
    }

    fn constant(&self, from: Option<&[u8]>) -> Option<&'a [u8]> {
        match self.register(from) {
            Register::Constant(bytes) => Some(bytes),
            _ => None,
        }
    }

    fn payload(&mut self, data: Attributes) -> Option<()> {
        let [to, base, offset, len] = numbered(data);
        let (base, offset, len) = (number(base)? as u8, number(offset)? as u16, number(len)? as u8);
        let load = self.headers.payload(base, offset, len);
        if to.is_none() {
            let field = names::nft_field(load.field, self.headers.protocol);
            return self.push(Statement::Effect(format_compact!("{field} set [value]")));
        }
        self.load(to, load)
    }

    fn meta(&mut self, data: Attributes) -> Option<()> {
        let [to, key, from] = numbered(data);
        let load = load::meta(number(key)? as u8);
        if to.is_some() {
            return self.load(to, load);
        }
        self.push(match (load.field, self.register(from)) {
            (Field::Mark, Register::Constant(bytes)) => {
                Statement::SetMark { keep: 0, flip: host_endian(bytes) as u32 }
            }
            (Field::Mark, Register::Load(Load { field: Field::Mark, mask, flip, .. })) => {
                Statement::SetMark { keep: mask as u32, flip: flip as u32 }
            }
            (Field::Mark, _) => {
                Statement::LoadMark { bits: u32::MAX, text: self.assignment(load.field, from) }
            }
            _ => Statement::Effect(self.assignment(load.field, from)),
        })
    }

    fn conntrack(&mut self, data: Attributes) -> Option<()> {
        let [to, key, direction, from] = numbered(data);
        let load = self.headers.conntrack(number(key)? as u8, number(direction) == Some(0));
        match to {
            Some(_) => self.load(to, load),
            None => self.push(Statement::Effect(self.assignment(load.field, from))),
        }
    }

    fn assignment(&self, field: Field, from: Option<&[u8]>) -> CompactString {
        let value = match self.register(from) {
            Register::Constant(bytes) => format!("{:#x}", host_endian(bytes)),
            Register::Load(load) => names::nft_field(load.field, self.headers.protocol),
            _ => "[value]".into(),
        };
        format_compact!("{} set {value}", names::nft_field(field, None))
    }

    fn immediate(&mut self, data: Attributes<'a>) -> Option<()> {
        let [to, value] = numbered(data);
        match constant(value) {
            Some(bytes) => self.store(to, Register::Constant(bytes)),
            None => self.push(Statement::Verdict(decode_verdict(Attributes(value?))?)),
        }
    }

    fn bitwise(&mut self, data: Attributes) -> Option<()> {
        let [from, to, _, mask, flip] = numbered(data);
        let load = self.loaded(from)?;
        let (mask, flip) = (load.number(constant(mask)?), load.number(constant(flip)?));
        self.load(to, Load { mask: load.mask & mask, flip: load.flip & mask ^ flip, ..load })
    }

    fn compare(&mut self, data: Attributes) -> Option<()> {
        let [from, operator, value] = numbered(data);
        let (load, operator, bytes) =
            (self.loaded(from)?, number(operator)? as i32, constant(value)?);
        let (field, mask, value) = (load.field, load.mask_of(bytes.len()), load.number(bytes));
        let top = field.full_mask();
        let (low, high) = match (operator, field) {
            (libc::NFT_CMP_EQ, Field::Payload { base, offset, .. })
                if mask == top && load.flip == 0 =>
            {
                let tests = self.headers.split(base, offset, bytes);
                return tests.into_iter().try_for_each(|test| self.test(test));
            }
            (libc::NFT_CMP_EQ | libc::NFT_CMP_NEQ, _) => (value ^ load.flip, value ^ load.flip),
            _ if load.flip != 0 => return None,
            (libc::NFT_CMP_LT, _) => (0, value.checked_sub(1)?),
            (libc::NFT_CMP_LTE, _) => (0, value),
            (libc::NFT_CMP_GT, _) => (value.checked_add(1)?, top),
            _ => (value, top),
        };
        // A range is written as "at least", then "at most".
        if let (libc::NFT_CMP_LTE, Some(Statement::Test(last))) =
            (operator, self.statements.last_mut())
            && *last == (Test { field, negated: false, mask, low: last.low, high: top })
        {
            last.high = high;
            return Some(());
        }
        self.test(Test { field, negated: operator == libc::NFT_CMP_NEQ, mask, low, high })
    }

    fn lookup(&mut self, data: Attributes) -> Option<()> {
        let [set, from, to, _, flags] = numbered(data);
        let (mut next, mut key) = (slot(from)?, Vec::new());
        while let Some(Register::Load(load)) = self.registers.get(next) {
            let Some(part) = load.key_part() else { break };
            key.push(part);
            next += load.field.width().div_ceil(4).max(1);
        }
        let lookup = Lookup { set: c_string(set?).into(), key: key.into() };
        if number(to) == Some(libc::NFT_REG_VERDICT as u32) {
            return self.push(Statement::VerdictMap(lookup));
        }
        if to.is_some() {
            self.store(to, Register::Mapped)?;
        }
        self.push(Statement::Member { lookup, negated: number(flags).unwrap_or(0) != 0 })
    }

    fn ports(&self, low: Option<&[u8]>, high: Option<&[u8]>) -> Option<(u16, u16)> {
        let port = |from| Some(u16::from_be_bytes(*self.constant(from)?.first_chunk()?));
        Some((port(low)?, port(high.or(low))?))
    }

    fn nat(&mut self, data: Attributes) -> Option<()> {
        let [kind, family, first, last, low, high, flags] = numbered(data);
        let kind = if number(kind)? == 0 { NatKind::Snat } else { NatKind::Dnat };
        let v6 = number(family)? == Family::Ip6 as u32;
        let address = |from| Some(address(big_endian(self.constant(from)?), v6));
        let addresses = address(first).zip(address(last.or(first)));
        let to = NatRange { addresses, ports: self.ports(low, high) };
        let maps_address = matches!(self.register(first), Register::Mapped);
        let has_port = low.is_some() && to.ports.is_none();
        let address_len = if !maps_address {
            0
        } else if v6 {
            16
        } else {
            4
        };
        let one_value = last.is_none_or(|_| last == first) && high.is_none_or(|_| high == low);
        let is_mapped =
            one_value && (maps_address || matches!(self.register(low), Register::Mapped));
        let map = match self
            .statements
            .pop_if(|last| is_mapped && matches!(last, Statement::Member { .. }))
        {
            Some(Statement::Member { lookup, .. }) => {
                Some(NatMap { lookup, address_len, has_port })
            }
            _ => None,
        };
        self.push(Statement::Nat(Box::new(Nat {
            kind,
            to,
            flags: number(flags).unwrap_or(0),
            map,
        })))
    }

    fn port_nat(
        &mut self,
        kind: NatKind,
        flags: Option<&[u8]>,
        low: Option<&[u8]>,
        high: Option<&[u8]>,
    ) -> Option<()> {
        let to = NatRange { addresses: None, ports: self.ports(low, high) };
        let flags = number(flags).unwrap_or(0);
        self.push(Statement::Nat(Box::new(Nat { kind, to, flags, map: None })))
    }
}
