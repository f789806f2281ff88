//! Reads nf_tables over netlink, one chain or set at a time.
//!
//! The numbers are those of `linux/netfilter/nf_tables.h`.

mod expression;
mod load;
mod presence;
mod set;

use std::io;
use std::time::{Duration, Instant};

use compact_str::CompactString;
use netlink_sys::protocols::NETLINK_NETFILTER;

pub use self::expression::decode_rule;
use super::statement::Entry;
use super::table::{BUILT_IN_CHAINS, Base, Family, Set, Table};
use events::rule::{Backend, Hook};
use events::text::c_string;
use netlink::{Attributes, DUMP, Netlink, put, put_string};

const SUBSYSTEM: u16 = 10 << 8;
const GET_TABLE: u16 = 1;
const GET_CHAIN: u16 = 4;
const GET_RULE: u16 = 7;
const GET_SET: u16 = 10;
const GET_ELEMENTS: u16 = 13;
const GET_GENERATION: u16 = 16;
const HEADER_LEN: usize = 4;

const GENERATION_ID: u16 = 1;
const TABLE_NAME: u16 = 1;
const TABLE_FLAGS: u16 = 2;
const TABLE_HANDLE: u16 = 4;
const TABLE_DORMANT: u32 = 1;
/// The first attribute of a chain, a rule or a set.
const IN_TABLE: u16 = 1;
const CHAIN_NAME: u16 = 3;
const CHAIN_HOOK: u16 = 4;
const CHAIN_POLICY: u16 = 5;
const CHAIN_USE: u16 = 6;
const CHAIN_TYPE: u16 = 7;
const CHAIN_COUNTERS: u16 = 8;
const HOOK_NUMBER: u16 = 1;
const HOOK_PRIORITY: u16 = 2;
const HOOK_DEVICE: u16 = 3;
const HOOK_DEVICES: u16 = 4;
const COUNTER_PACKETS: u16 = 2;
const RULE_CHAIN: u16 = 2;
const RULE_HANDLE: u16 = 3;
const SET_NAME: u16 = 2;
const ELEMENT_LIST: u16 = 3;

const IPTABLES_TABLES: [&str; 5] = ["filter", "nat", "mangle", "raw", "security"];
const MAX_ELEMENTS: usize = 200_000;
/// Any commit interrupts a dump. Under constant rewriting, stop trying again after this long.
const RETRY_TIME: Duration = Duration::from_millis(400);

/// Lives for one question, since its socket keeps the namespace alive.
#[derive(Default)]
pub struct Reader {
    /// Absent where the kernel has no nf_tables.
    netlink: Option<Netlink>,
    /// The time spent on dumps.
    pub spent: Duration,
    /// A commit interrupted a dump, which may therefore miss or repeat a rule.
    pub torn: bool,
}

impl Reader {
    pub fn open() -> io::Result<Self> {
        let netlink = presence::is_present().then(|| Netlink::open(NETLINK_NETFILTER));
        Ok(Self { netlink: netlink.transpose()?, ..Self::default() })
    }

    /// A number that changes with every commit.
    pub fn generation(&mut self) -> io::Result<Option<u32>> {
        match self.get(GET_GENERATION, &[0; HEADER_LEN], |found| found.be32(GENERATION_ID)) {
            // nfnetlink's answer for a subsystem that the kernel lacks.
            Err(error) if error.raw_os_error() == Some(libc::EINVAL) => {
                self.netlink = None;
                Ok(None)
            }
            generation => generation,
        }
    }

    /// The active tables with their base chains, and no rules yet.
    pub fn tables(&mut self) -> io::Result<Vec<Table>> {
        let everything = [0; HEADER_LEN];
        let listed = self.dump(GET_TABLE, &everything, |listed, family, found| {
            let name = CompactString::from(found.string(TABLE_NAME).unwrap_or_default());
            let dormant = found.be32(TABLE_FLAGS).unwrap_or(0) & TABLE_DORMANT != 0;
            listed.push((found.be64(TABLE_HANDLE).unwrap_or(0), family, name, dormant));
        })?;
        if listed.is_empty() {
            return Ok(Vec::new());
        }
        let bases = self.dump(GET_CHAIN, &everything, |bases, family, found| {
            if let Some(base) = decode_base(family, found) {
                let table = CompactString::from(found.string(IN_TABLE).unwrap_or_default());
                bases.push((family, table, base));
            }
        })?;
        let active = listed.iter().filter(|(.., dormant)| !dormant);
        let tables = active.filter_map(|(handle, family, name, _)| {
            let mut table = Table::new(Backend::Nftables, Family::from_number(*family)?, name);
            let own = bases.iter().filter(|base| base.0 == *family && base.1 == name);
            table.bases = own.map(|(.., base)| base.clone()).collect();
            // Tables are numbered from 1, so a gap is a table that was deleted.
            let older = listed.iter().filter(|other| other.0 < *handle).count();
            table.may_reuse_handles = older as u64 + 1 != *handle;
            if is_laid_out_by_iptables(&table) {
                table.backend = Backend::IptablesNft;
            }
            Some(table)
        });
        Ok(tables.collect())
    }

    pub fn rules(&mut self, table: &Table, chain: &str) -> io::Result<Vec<Entry>> {
        self.dump(GET_RULE, &request(table, RULE_CHAIN, chain), |entries, _, found| {
            entries.push(decode_rule(table.family, found));
        })
    }

    pub fn set(&mut self, table: &Table, name: &str) -> io::Result<Option<Set>> {
        let request = request(table, SET_NAME, name);
        let Some(header) = self.get(GET_SET, &request, set::Header::decode)? else {
            return Ok(None);
        };
        if !header.is_worth_reading() {
            return Ok(Some(header.with(name, Vec::new())));
        }
        let elements = self.dump(GET_ELEMENTS, &request, |elements, _, found| {
            if elements.len() <= MAX_ELEMENTS {
                let list = found.nested(ELEMENT_LIST);
                elements.extend(list.map(|(_, element)| set::decode_element(Attributes(element))));
            }
        })?;
        Ok((elements.len() <= MAX_ELEMENTS).then(|| header.with(name, elements)))
    }

    /// A rule's counter as it is now.
    pub fn packets(&mut self, table: &Table, chain: &str, handle: u64) -> io::Result<Option<u64>> {
        let mut request = request(table, RULE_CHAIN, chain);
        put(&mut request, RULE_HANDLE, &handle.to_be_bytes());
        self.get(GET_RULE, &request, |found| decode_rule(table.family, found).packets)
    }

    pub fn policy_packets(&mut self, table: &Table, chain: &str) -> io::Result<Option<u64>> {
        self.get(GET_CHAIN, &request(table, CHAIN_NAME, chain), policy_packets)
    }

    fn get<T>(
        &mut self,
        kind: u16,
        request: &[u8],
        decode: impl Fn(Attributes) -> Option<T>,
    ) -> io::Result<Option<T>> {
        let Some(netlink) = &mut self.netlink else { return Ok(None) };
        let mut decoded = None;
        let visit = |_, payload: &[u8]| decoded = decode(Attributes::after(HEADER_LEN, payload));
        unless_gone(netlink.request_each(SUBSYSTEM | kind, 0, request, visit))?;
        Ok(decoded)
    }

    fn dump<T>(
        &mut self,
        kind: u16,
        request: &[u8],
        collect: impl Fn(&mut Vec<T>, u8, Attributes),
    ) -> io::Result<Vec<T>> {
        let mut all = Vec::new();
        let Some(netlink) = &mut self.netlink else { return Ok(all) };
        loop {
            let start = Instant::now();
            let visit = |_, payload: &[u8]| {
                let family = payload.first().copied().unwrap_or(0);
                collect(&mut all, family, Attributes::after(HEADER_LEN, payload));
            };
            let whole = unless_gone(netlink.request_each(SUBSYSTEM | kind, DUMP, request, visit))?;
            self.spent += start.elapsed();
            if whole || self.spent > RETRY_TIME {
                self.torn |= !whole;
                return Ok(all);
            }
            all.clear();
        }
    }
}

/// An object that was deleted since it was last heard of gives an empty answer.
fn unless_gone(result: io::Result<bool>) -> io::Result<bool> {
    match result {
        Err(error) if error.raw_os_error() == Some(libc::ENOENT) => Ok(true),
        other => other,
    }
}

fn request(table: &Table, name_attribute: u16, name: &str) -> Vec<u8> {
    let mut request = vec![table.family as u8, 0, 0, 0];
    put_string(&mut request, IN_TABLE, &table.name);
    put_string(&mut request, name_attribute, name);
    request
}

fn policy_packets(chain: Attributes) -> Option<u64> {
    chain.nested(CHAIN_COUNTERS).be64(COUNTER_PACKETS)
}

fn decode_base(family: u8, chain: Attributes) -> Option<Base> {
    let attachment = chain.nested(CHAIN_HOOK);
    let hook = match (attachment.be32(HOOK_NUMBER)?, Family::from_number(family)?) {
        (0, Family::Netdev) | (5, Family::Inet) => Hook::Ingress,
        (1, Family::Netdev) => Hook::Egress,
        (number, _) => BUILT_IN_CHAINS.get(number as usize)?.0,
    };
    let listed = attachment.nested(HOOK_DEVICES).map(|(_, name)| name);
    let devices = listed.chain(attachment.get(HOOK_DEVICE));
    Some(Base {
        chain: chain.string(CHAIN_NAME)?.into(),
        hook,
        priority: attachment.be32(HOOK_PRIORITY)?.cast_signed(),
        kind: chain.string(CHAIN_TYPE)?.into(),
        devices: devices.map(|name| c_string(name).into()).collect(),
        drops: chain.be32(CHAIN_POLICY) == Some(libc::NF_DROP as u32),
        packets: policy_packets(chain),
        has_rules: chain.be32(CHAIN_USE) != Some(0),
    })
}

fn is_laid_out_by_iptables(table: &Table) -> bool {
    matches!(table.family, Family::Ip | Family::Ip6)
        && IPTABLES_TABLES.contains(&table.name.as_str())
        && table.bases.iter().all(|base| BUILT_IN_CHAINS.contains(&(base.hook, &base.chain)))
}

/// The comment among the type-length-value records that nft keeps with a rule or an element.
fn decode_comment(mut records: &[u8]) -> Option<Box<str>> {
    while let [kind, len, rest @ ..] = records {
        let (value, next) = rest.split_at_checked(usize::from(*len))?;
        if *kind == 0 {
            return Some(c_string(value).into());
        }
        records = next;
    }
    None
}
