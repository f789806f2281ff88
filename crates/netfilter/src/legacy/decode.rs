//! Decodes a legacy table: one run of `ipt_entry` or `ip6t_entry`, in which jumps are offsets.
//!
//! A built-in chain starts where the outline says, and a user's chain after an ERROR entry that
//! holds its name. The last entry of each is its policy or a RETURN, and no rule.

use std::borrow::Cow;
use std::collections::BTreeMap;

use compact_str::CompactString;

use super::Outline;
use crate::field::{End, Field, Side, Test};
use crate::statement::{Entry, Statement, Verdict};
use crate::table::{BUILT_IN_CHAINS, Base, Family, Table};
use crate::xt::{Extension, Struct};
use events::rule::{Backend, Hook};
use events::text::c_string;

const EXTENSION_HEADER_LEN: usize = 32;
const INVERTED_DEVICE: [u8; 2] = [0x01, 0x02];
const INVERTED_ADDRESS: [u8; 2] = [0x08, 0x10];
const INVERTED_PROTOCOL: u8 = 0x40;
const IPV4_FRAGMENT: u8 = 1;

/// Where the parts of an entry are. It starts with two addresses, their masks, two device names,
/// their masks and the protocol.
struct Layout {
    v6: bool,
    address_len: usize,
    flags: usize,
    goto_flag: u8,
    /// The offsets of the target and of the next entry.
    offsets: usize,
    packets: usize,
    matches: usize,
}

const IPV4: Layout = Layout {
    v6: false,
    address_len: 4,
    flags: 82,
    goto_flag: 2,
    offsets: 88,
    packets: 96,
    matches: 112,
};
const IPV6: Layout = Layout {
    v6: true,
    address_len: 16,
    flags: 131,
    goto_flag: 4,
    offsets: 140,
    packets: 152,
    matches: 168,
};

/// Chain names by the offset of their first entry.
type Starts = BTreeMap<usize, CompactString>;

pub fn decode_table(outline: &Outline, bytes: &[u8]) -> Option<Table> {
    let (layout, family) = if outline.v6 { (&IPV6, Family::Ip6) } else { (&IPV4, Family::Ip) };
    let hooks =
        || (0..5).filter_map(|hook| Some((outline.hook_entry(hook)?, BUILT_IN_CHAINS[hook])));
    let mut starts: Starts = hooks().map(|(offset, (_, name))| (offset, name.into())).collect();
    let mut rules = Vec::new();
    let mut offset = 0;
    while offset < bytes.len() {
        let len = usize::from(Struct(bytes).u16(offset + layout.offsets + 2)?);
        let entry = Struct(Struct(bytes).bytes(offset, len.max(layout.matches))?);
        let next = offset + entry.0.len();
        match layout.target(entry)? {
            (name, _, chain) if name == "ERROR" => {
                drop(starts.insert(next, c_string(chain).into()))
            }
            _ => rules.push((offset, entry)),
        }
        offset = next;
    }

    let mut table = Table::new(Backend::IptablesLegacy, family, &outline.name);
    for chain in rules.chunk_by(|_, (offset, _)| !starts.contains_key(offset)) {
        let decoded = chain.iter().map(|(_, entry)| layout.entry(*entry, &starts));
        let mut entries = decoded.collect::<Option<Vec<_>>>()?;
        let (start, last) = (chain[0].0, entries.pop()?);
        if let Some((_, (hook, name))) = hooks().find(|(offset, _)| *offset == start) {
            table.bases.push(Base {
                chain: name.into(),
                hook,
                priority: priority(&outline.name, hook),
                kind: if outline.name == "nat" { "nat" } else { "filter" }.into(),
                devices: Vec::new(),
                drops: last.verdict() == Some(&Verdict::Drop),
                packets: last.packets,
                has_rules: !entries.is_empty(),
            });
        }
        table.add_chain(starts.get(&start)?, entries);
    }
    Some(table)
}

fn priority(table: &str, hook: Hook) -> i32 {
    match (table, hook) {
        ("raw", _) => libc::NF_IP_PRI_RAW,
        ("mangle", _) => libc::NF_IP_PRI_MANGLE,
        ("nat", Hook::Prerouting | Hook::Output) => libc::NF_IP_PRI_NAT_DST,
        ("nat", _) => libc::NF_IP_PRI_NAT_SRC,
        ("security", _) => libc::NF_IP_PRI_SECURITY,
        _ => libc::NF_IP_PRI_FILTER,
    }
}

/// The name, revision and data of the match or target at the start of these bytes.
fn extension(bytes: &[u8]) -> Option<(Cow<'_, str>, u8, &[u8])> {
    let info = bytes.get(EXTENSION_HEADER_LEN..usize::from(Struct(bytes).u16(0)?))?;
    Some((c_string(&bytes[2..31]), bytes[31], info))
}

impl Layout {
    fn target<'a>(&self, entry: Struct<'a>) -> Option<(Cow<'a, str>, u8, &'a [u8])> {
        extension(entry.0.get(usize::from(entry.u16(self.offsets)?)..)?)
    }

    fn entry(&self, entry: Struct, starts: &Starts) -> Option<Entry> {
        let (mut statements, mut comment) = (self.header(entry)?, None);
        let mut matches = entry.0.get(self.matches..usize::from(entry.u16(self.offsets)?))?;
        while !matches.is_empty() {
            let (name, revision, info) = extension(matches)?;
            Extension { name: &name, revision, info, v6: self.v6 }
                .decode_match(&mut statements, &mut comment);
            matches = &matches[EXTENSION_HEADER_LEN + info.len()..];
        }
        let (name, revision, info) = self.target(entry)?;
        statements.extend(if name.is_empty() {
            let is_goto = entry.u8(self.flags)? & self.goto_flag != 0;
            standard_target(Struct(info).u32(0)?.cast_signed(), is_goto, starts)
        } else {
            Some(Extension { name: &name, revision, info, v6: self.v6 }.decode_target())
        });
        let packets = entry.u64(self.packets);
        Some(Entry { handle: None, statements: statements.into(), comment, packets, native: false })
    }

    fn header(&self, entry: Struct) -> Option<Vec<Statement>> {
        let (v6, len, inverted) = (self.v6, self.address_len, entry.u8(self.flags + 1)?);
        let mut statements = Vec::with_capacity(8);
        let mut add = |field, mask, value: u128, flag: u8| {
            if mask != 0 || inverted & flag != 0 {
                let test = Test::masked(field, mask, value & mask, inverted & flag != 0);
                statements.push(Statement::Test(test));
            }
        };
        for (index, end) in [End::Source, End::Destination].into_iter().enumerate() {
            let (value, mask) =
                (entry.address(index * len, v6)?, entry.address((index + 2) * len, v6)?);
            add(Field::Address { end, v6 }, mask, value, INVERTED_ADDRESS[index]);
        }
        let name = |index: usize| entry.address(4 * len + 16 * index, true);
        for (index, side) in [Side::Input, Side::Output].into_iter().enumerate() {
            add(Field::DeviceName(side), name(index + 2)?, name(index)?, INVERTED_DEVICE[index]);
        }
        let protocol = entry.u16(4 * len + 64)?;
        if protocol != 0 {
            add(Field::Protocol, 0xff, protocol.into(), INVERTED_PROTOCOL);
        }
        if !v6 && entry.u8(self.flags)? & IPV4_FRAGMENT != 0 {
            statements.push(Statement::Undecided("-f".into()));
        }
        Some(statements)
    }
}

/// `None` for a rule with no target, which jumps to the next rule.
fn standard_target(code: i32, is_goto: bool, starts: &Starts) -> Option<Statement> {
    Some(Statement::Verdict(match code {
        -1 => Verdict::Drop,
        -2 => Verdict::Accept,
        -5 => Verdict::Return,
        ..0 => return Some(Statement::Queue("-j QUEUE".into())),
        _ if is_goto => Verdict::Goto(starts.get(&(code as usize))?.clone()),
        _ => Verdict::Jump(starts.get(&(code as usize))?.clone()),
    }))
}
