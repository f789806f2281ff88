//! Names the netfilter rule that acted on a packet, and the Services that the rules implement.
//!
//! `nft` and `legacy` decode the three back ends into `statement`s. `hooks` and `walk` run them on
//! a partly known packet, `search` narrows the result, and `describe` words it. Nothing here
//! changes a rule, creates a table or loads a module.

mod cache;
mod catalog;
mod describe;
mod field;
mod hooks;
mod ipvs;
mod kube_proxy;
mod legacy;
mod managers;
mod nft;
mod packet;
mod render;
mod search;
mod services;
mod sockopt;
mod statement;
mod table;
#[doc(hidden)]
pub mod unchecked;
mod walk;
mod xt;

use std::io;
use std::net::SocketAddr;
use std::time::Instant;

use self::cache::{Cache, Freshness};
use self::hooks::Journey;
pub use self::ipvs::connections as ipvs_connections;
use self::nft::Reader;
use self::search::Search;
use self::services::Services;
use events::Protocol;
use events::link::Namespace;
use events::rule::{Backend, Rule, RuleQuery, RuleSearch, ServiceRules};

const MAX_POSSIBLE: usize = 16;
const MAX_NAMESPACES: usize = 64;
/// Rules and elements, at about 400 bytes each. The latest namespace is kept whatever its size.
const MAX_SIZE: usize = 80_000;

/// A namespace's inode and cookie.
type Key = (u32, Option<u64>);

/// Each method must be called on a thread that is inside the namespace in question.
#[derive(Default)]
pub struct Rulesets {
    /// The most recently used is last.
    caches: Vec<(Key, Cache)>,
}

impl Rulesets {
    pub fn find_rule(
        &mut self,
        query: &RuleQuery,
        namespace: &Namespace,
    ) -> io::Result<RuleSearch> {
        let asked_at = Instant::now();
        self.with_cache(query.netns, |cache, reader| {
            cache.refresh(query.tuple.dst.is_ipv6(), Freshness::Current, reader)?;
            let journey = Journey { tables: &cache.tables(), query, namespace, exhaustive: false };
            Search { journey, reader, asked_at }.run()
        })
    }

    /// All that can do the query's action to its packet, whether or not they ever have.
    pub fn possible_rules(
        &mut self,
        query: &RuleQuery,
        namespace: &Namespace,
    ) -> io::Result<Vec<Rule>> {
        self.with_cache(query.netns, |cache, reader| {
            cache.refresh(query.tuple.dst.is_ipv6(), Freshness::Current, reader)?;
            let journey = Journey { tables: &cache.tables(), query, namespace, exhaustive: false };
            let hits = journey.reach(reader)?.hits;
            hits.iter()
                .take(MAX_POSSIBLE)
                .map(|hit| describe::describe(hit, namespace, reader))
                .collect()
        })
    }

    pub fn service(
        &mut self,
        netns: u32,
        protocol: Protocol,
        address: SocketAddr,
    ) -> io::Result<ServiceRules> {
        let v6 = address.is_ipv6();
        self.with_cache(netns, |cache, reader| {
            cache.refresh(v6, Freshness::Recent, reader)?;
            cache.refresh_ipvs()?;
            let listings = match cache.listings[usize::from(v6)].take() {
                Some(listings) => listings,
                None => catalog::list(&cache.tables(), v6, reader)?,
            };
            let (tables, virtual_services) = (&cache.tables(), cache.virtual_services());
            let answer = Services { tables, listings: &listings, virtual_services, reader }
                .about(protocol, address);
            cache.listings[usize::from(v6)] = Some(listings);
            answer
        })
    }

    /// The back ends that hold rules for this address family.
    pub fn backends(&mut self, netns: u32, v6: bool) -> io::Result<Vec<Backend>> {
        self.with_cache(netns, |cache, reader| {
            cache.refresh(v6, Freshness::Current, reader)?;
            let in_use =
                cache.tables().into_iter().filter(|it| it.family.sees(v6) && it.is_in_use());
            Ok(in_use.map(|table| table.backend).collect())
        })
    }

    fn with_cache<T>(
        &mut self,
        netns: u32,
        ask: impl FnOnce(&mut Cache, &mut Reader) -> io::Result<T>,
    ) -> io::Result<T> {
        let key = (netns, sockopt::namespace_cookie());
        let known = self.caches.iter().position(|(other, _)| *other == key);
        let mut cache = known.map(|index| self.caches.remove(index).1).unwrap_or_default();
        let mut reader = Reader::open()?;
        let answer = ask(&mut cache, &mut reader)?;
        cache.account(&reader);

        // Make room at the cost of the least recently used, but spare those that hold little.
        let mut size = cache.size();
        self.caches.reverse();
        self.caches.truncate(MAX_NAMESPACES - 1);
        self.caches.retain(|(_, other)| {
            let fits = size + other.size() <= MAX_SIZE;
            size += if fits { other.size() } else { 0 };
            fits
        });
        self.caches.reverse();
        self.caches.push((key, cache));
        Ok(answer)
    }
}
