//! Lists the destinations that a ruleset translates, or refuses for lack of endpoints.
//!
//! A chain is followed only until the rules on the way have fixed a port, so the thousands of
//! chains that belong to single Services are not read here.

use std::io;
use std::net::IpAddr;

use compact_str::CompactString;
use foldhash::HashSet;

use super::field::{End, Field, Test, address};
use super::kube_proxy;
use super::nft::Reader;
use super::statement::{Entry, Lookup, NatKind, Statement};
use super::table::{Element, Family, Table};
use events::Protocol;
use events::rule::{Backend, Hook};

const MAX_DEPTH: usize = 8;
/// kube-proxy's refusals are at most this many jumps from a base chain.
const MAX_FILTER_DEPTH: usize = 2;
const MAX_COMBINATIONS: usize = 256;

/// The destinations that a rule applies to. `None` is any; for the address, any local one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Destination {
    pub address: Option<IpAddr>,
    pub protocol: Option<u8>,
    pub ports: Option<(u16, u16)>,
}

#[derive(Clone, Debug)]
pub struct Listing {
    pub destination: Destination,
    pub name: Option<String>,
    pub backend: Backend,
    /// A DNAT rule or a refusal was seen. Otherwise it is a jump that may lead to neither.
    pub settled: bool,
}

impl Destination {
    pub fn serves(&self, protocol: Protocol, port: u16, v6: bool) -> bool {
        self.protocol.is_none_or(|number| number == protocol.number(v6))
            && self.ports.is_none_or(|(low, high)| (low..=high).contains(&port))
    }

    /// `None` if the rule is for another family, or for a range of addresses.
    fn narrowed(mut self, field: Field, low: u128, high: u128, is_v6: bool) -> Option<Self> {
        match field {
            Field::Address { v6, .. } if v6 != is_v6 => return None,
            Field::Address { end: End::Destination, v6 } if low == high => {
                self.address = Some(address(low, v6))
            }
            Field::Port(End::Destination) => self.ports = Some((low as u16, high as u16)),
            Field::Protocol | Field::NextHeader { .. } if low == high => {
                self.protocol = Some(low as u8)
            }
            Field::Family if (low == Family::Ip6 as u128) != is_v6 => return None,
            _ => {}
        }
        Some(self)
    }

    fn with_element(self, lookup: &Lookup, element: &Element, v6: bool) -> Option<Self> {
        let mut parts = lookup.split(&element.key).zip(lookup.split(element.last_key()));
        parts.try_fold(self, |narrow, ((part, low), (_, high))| {
            narrow.narrowed(part.field, low, high, v6)
        })
    }
}

pub fn list(tables: &[&Table], v6: bool, reader: &mut Reader) -> io::Result<Vec<Listing>> {
    let mut listings = Vec::new();
    for table in tables.iter().filter(|table| table.family.sees(v6)) {
        let mut scan =
            Scan { table, v6, reader, seen: HashSet::default(), listings: &mut listings };
        for base in table.bases.iter().filter(|base| base.has_rules) {
            match (base.is_nat(), base.hook) {
                (true, Hook::Prerouting | Hook::Output) => {
                    scan.nat(&base.chain, Destination::default(), 0)?
                }
                (false, Hook::Prerouting | Hook::Input | Hook::Forward | Hook::Output) => {
                    scan.filter(&base.chain, 0)?
                }
                _ => {}
            }
        }
    }
    listings.shrink_to_fit();
    Ok(listings)
}

struct Scan<'a> {
    table: &'a Table,
    v6: bool,
    reader: &'a mut Reader,
    seen: HashSet<(CompactString, Destination)>,
    listings: &'a mut Vec<Listing>,
}

impl Scan<'_> {
    fn nat(&mut self, chain: &str, within: Destination, depth: usize) -> io::Result<()> {
        if depth > MAX_DEPTH || !self.seen.insert((chain.into(), within)) {
            return Ok(());
        }
        for entry in &self.table.chain(chain, self.reader)?.entries {
            let (target, map) = match entry.statements.last() {
                Some(Statement::Nat(nat)) if nat.kind == NatKind::Dnat => {
                    (None, nat.map.as_ref().map(|map| &map.lookup))
                }
                Some(Statement::Verdict(verdict)) if verdict.chain().is_some() => {
                    (verdict.chain(), None)
                }
                Some(Statement::VerdictMap(lookup)) => (None, Some(lookup)),
                _ => continue,
            };
            let translates = matches!(entry.statements.last(), Some(Statement::Nat(_)));
            let name = entry.comment.as_deref().and_then(kube_proxy::name_in_comment);
            for destination in self.destinations(entry, within)? {
                let Some(lookup) = map else {
                    self.follow(destination, target, name.clone(), depth)?;
                    continue;
                };
                let Some(set) = self.table.set(&lookup.set, self.reader)? else { continue };
                for element in &set.elements {
                    let target = element.verdict().and_then(|verdict| verdict.chain());
                    let narrow = destination.with_element(lookup, element, self.v6);
                    if let Some(narrow) = narrow.filter(|_| translates || target.is_some()) {
                        self.follow(narrow, target, name.clone(), depth)?;
                    }
                }
            }
        }
        Ok(())
    }

    /// With no `target`, the destination is translated here.
    fn follow(
        &mut self,
        destination: Destination,
        target: Option<&str>,
        name: Option<String>,
        depth: usize,
    ) -> io::Result<()> {
        let name = name.or_else(|| kube_proxy::name_in_chain(target?));
        let is_complete =
            destination.ports.is_some() && (destination.address.is_some() || name.is_some());
        match target {
            Some(chain) if !is_complete => return self.nat(chain, destination, depth + 1),
            _ if destination.address.is_none() && destination.ports.is_none() => {}
            _ => self.add(destination, name, target.is_none()),
        }
        Ok(())
    }

    /// Follows only the jumps that every new connection takes, which spares a firewall's chains.
    fn filter(&mut self, chain: &str, depth: usize) -> io::Result<()> {
        if depth > MAX_FILTER_DEPTH || !self.seen.insert((chain.into(), Destination::default())) {
            return Ok(());
        }
        let is_state = |test: &Test| matches!(test.field, Field::State | Field::XtState { .. });
        for entry in &self.table.chain(chain, self.reader)?.entries {
            if let Some(refusal) = entry.comment.as_deref().and_then(kube_proxy::refusal) {
                for destination in self.destinations(entry, Destination::default())? {
                    self.add(destination, Some(refusal.service.clone()), true);
                }
            } else if let Some(Statement::VerdictMap(lookup)) = entry.statements.last() {
                self.refusals_in_map(lookup)?;
            } else if let Some(target) = entry.verdict().and_then(|verdict| verdict.chain())
                && entry.tests().all(is_state)
            {
                self.filter(target, depth + 1)?;
            }
        }
        Ok(())
    }

    fn refusals_in_map(&mut self, lookup: &Lookup) -> io::Result<()> {
        if !kube_proxy::is_no_endpoints_map(&lookup.set) {
            return Ok(());
        }
        let Some(set) = self.table.set(&lookup.set, self.reader)? else { return Ok(()) };
        for element in &set.elements {
            if let Some(destination) = Destination::default().with_element(lookup, element, self.v6)
            {
                self.add(
                    destination,
                    element.comment.as_deref().and_then(kube_proxy::name_in_comment),
                    true,
                );
            }
        }
        Ok(())
    }

    fn add(&mut self, destination: Destination, name: Option<String>, settled: bool) {
        self.listings.push(Listing { destination, name, backend: self.table.backend, settled });
    }

    /// What the rule's conditions leave of `within`.
    fn destinations(&mut self, entry: &Entry, within: Destination) -> io::Result<Vec<Destination>> {
        let (v6, mut all) = (self.v6, vec![within]);
        for statement in &entry.statements {
            match statement {
                Statement::Test(test) if !test.negated && test.mask == test.field.full_mask() => {
                    all.retain_mut(|one| {
                        one.narrowed(test.field, test.low, test.high, v6)
                            .map(|new| *one = new)
                            .is_some()
                    });
                }
                Statement::Ports { end: Some(End::Destination), ranges, negated: false } => {
                    let each = |one: Destination| {
                        ranges.iter().map(move |range| Destination { ports: Some(*range), ..one })
                    };
                    all = all.into_iter().flat_map(each).collect();
                }
                // `nodeport-ips` holds the node's own addresses, which `None` already stands for.
                Statement::Member { lookup, negated: false }
                    if lookup.set != "nodeport-ips" && picks_destination(lookup) =>
                {
                    let Some(set) = self.table.set(&lookup.set, self.reader)? else { continue };
                    let each = |one: Destination| {
                        set.elements
                            .iter()
                            .filter_map(move |element| one.with_element(lookup, element, v6))
                    };
                    all = all.into_iter().flat_map(each).take(MAX_COMBINATIONS).collect();
                }
                _ => {}
            }
        }
        Ok(all)
    }
}

fn picks_destination(lookup: &Lookup) -> bool {
    lookup.key.iter().any(|part| {
        matches!(
            part.field,
            Field::Address { end: End::Destination, .. }
                | Field::Port(End::Destination)
                | Field::Protocol
        )
    })
}
