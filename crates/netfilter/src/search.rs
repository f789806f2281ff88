//! Narrows the rules that can have acted, by their counters and by what the kprobes saw.

use std::collections::hash_map::Entry::Vacant;
use std::io;
use std::sync::Arc;
use std::time::Instant;

use foldhash::{HashMap, HashSet};

use super::describe::{deciding_element, describe};
use super::hooks::Journey;
use super::nft::Reader;
use super::statement::Verdict;
use super::walk::Hit;
use events::rule::{Action, Backend, RuleSearch, RuleSite};

const MAX_CANDIDATES: usize = 32;
/// Past this many, reading their chains again is quicker than asking for each counter.
const MAX_SINGLE_READS: usize = 8;

/// A hit, and whether its counter has ever moved.
struct Suspect<'a> {
    hit: Hit<'a>,
    counted: Option<bool>,
}

#[derive(Default)]
struct Narrowed<'a> {
    hits: Vec<Hit<'a>>,
    /// The kernel's account fits, if there is just one hit.
    agreed: bool,
    rewritten: bool,
}

pub struct Search<'a, 'r> {
    pub journey: Journey<'a>,
    pub reader: &'r mut Reader,
    /// Counters read since then already include the packet.
    pub asked_at: Instant,
}

impl<'a> Search<'a, '_> {
    pub fn run(mut self) -> io::Result<RuleSearch> {
        let Journey { query, namespace, tables, .. } = self.journey;
        let reach = self.journey.reach(self.reader)?;
        let suspects = self.count(reach.hits)?;
        let mut found = match query.site.as_ref().filter(|site| !site.table.is_empty()) {
            Some(site) if site.legacy => by_counters(suspects),
            Some(site) if site.dropped || query.action != Action::Drop => {
                self.by_handle(site, suspects)?
            }
            Some(site) => by_last_handle(site, suspects),
            None => {
                let first = by_counters(suspects);
                let later = by_counters(self.count(reach.shadowed)?);
                let moves_on = first.hits.is_empty()
                    || (first.rewritten && later.agreed && !later.hits.is_empty());
                let found = if moves_on { later } else { first };
                // A refusal passes the legacy tables itself, which hides the site from the kprobe.
                let is_refusal = |hit: &Hit| {
                    hit.table.is_legacy() && hit.action == Action::Reject && hit.certain
                };
                Narrowed { agreed: found.agreed && found.hits.iter().all(is_refusal), ..found }
            }
        };
        // A dump that a commit tore may lack rules, which matters unless the kernel named one.
        let named = query.site.as_ref().is_some_and(|site| site.handle.is_some());
        let whole = !reach.incomplete && (named || !self.reader.torn);
        let confirmed = found.agreed && whole && found.hits.len() == 1;
        found.hits.truncate(MAX_CANDIDATES);
        let candidates = found.hits.iter().map(|hit| describe(hit, namespace, self.reader));

        let v6 = query.tuple.dst.is_ipv6();
        let in_use = |backend: &Backend| {
            tables.iter().any(|table| {
                table.backend == *backend && table.family.sees(v6) && table.is_in_use()
            })
        };
        let backends = [Backend::Nftables, Backend::IptablesNft, Backend::IptablesLegacy];
        Ok(RuleSearch {
            candidates: candidates.collect::<io::Result<_>>()?,
            confirmed,
            rewritten: found.rewritten,
            backends: backends.into_iter().filter(in_use).collect(),
        })
    }

    /// The kernel said which rule acted.
    fn by_handle(
        &mut self,
        site: &RuleSite,
        mut suspects: Vec<Suspect<'a>>,
    ) -> io::Result<Narrowed<'a>> {
        let can_be_named = |hit: &Hit| hit.action != Action::Drop || is_plain_drop(hit);
        suspects.retain(|suspect| can_be_named(&suspect.hit));
        let Some(handle) = site.handle else { return Ok(by_counters(suspects)) };
        let is_named = |hit: &Hit| hit.handle() == Some(handle) && can_be_named(hit);
        // In a new table under an old name, a rule that has counted nothing is another rule.
        let is_same = |suspect: &Suspect| {
            is_named(&suspect.hit)
                && !(suspect.hit.table.may_reuse_handles && suspect.counted == Some(false))
        };
        if let Some(index) = suspects.iter().position(is_same) {
            return Ok(Narrowed {
                hits: vec![suspects.swap_remove(index).hit],
                agreed: true,
                rewritten: false,
            });
        }

        // An earlier rule may have been added since, and now keep the packet from the named one.
        let mut hidden = Journey { exhaustive: true, ..self.journey }.reach(self.reader)?.hits;
        hidden.retain(is_named);
        let is_old = |suspect: &Suspect| !suspect.hit.table.may_reuse_handles;
        let has_acted = |suspect: &Suspect| suspects.is_empty() && suspect.counted == Some(true);
        if let Some(named) =
            self.count(hidden)?.into_iter().find(|suspect| is_old(suspect) || has_acted(suspect))
        {
            return Ok(Narrowed { hits: vec![named.hit], agreed: true, rewritten: false });
        }

        // Handles only grow, so what took the rule's place has a higher one.
        let succeeds = |hit: &Hit| hit.table.may_reuse_handles || hit.handle() > Some(handle);
        let hits = suspects.into_iter().map(|suspect| suspect.hit).filter(succeeds).collect();
        Ok(Narrowed { hits, agreed: false, rewritten: true })
    }

    /// Leaves out repeats, and brings each counter that stood at 0 up to date.
    fn count(&mut self, mut hits: Vec<Hit<'a>>) -> io::Result<Vec<Suspect<'a>>> {
        let mut seen = HashSet::default();
        hits.retain(|hit| {
            let rule = hit.trail.last().map(|step| (Arc::as_ptr(&step.chain), step.index));
            let element =
                deciding_element(hit).and_then(|step| Some(std::ptr::from_ref(step.element()?.1)));
            seen.insert((rule, element, rule.is_none().then_some(std::ptr::from_ref(hit.base))))
        });
        let cached = |hit: &Hit| hit.entry().map_or(hit.base.packets, |entry| entry.packets);
        let in_bulk = hits.iter().filter(|hit| cached(hit) == Some(0)).count() > MAX_SINGLE_READS;
        let mut chains = HashMap::default();
        let mut suspects = Vec::with_capacity(hits.len());
        for hit in hits {
            let packets = match (cached(&hit), hit.trail.last()) {
                (packets @ (None | Some(1..)), _) => packets,
                (packets, _) if hit.table.is_legacy() => packets,
                (_, None) => self.reader.policy_packets(hit.table, &hit.base.chain)?,
                (packets, Some(step)) if step.chain.read_at >= self.asked_at => packets,
                (_, Some(step)) if in_bulk => {
                    let key = Arc::as_ptr(&step.chain);
                    if let Vacant(slot) = chains.entry(key) {
                        let entries = self.reader.rules(hit.table, &step.chain.name)?.into_iter();
                        let counters = entries.map(|entry| (entry.handle, entry.packets));
                        slot.insert(counters.collect::<HashMap<_, _>>());
                    }
                    chains[&key].get(&hit.handle()).copied().flatten()
                }
                (_, Some(step)) => {
                    self.reader.packets(hit.table, &step.chain.name, hit.handle().unwrap_or(0))?
                }
            };
            suspects.push(Suspect { hit, counted: packets.map(|packets| packets > 0) });
        }
        Ok(suspects)
    }
}

fn is_plain_drop(hit: &Hit) -> bool {
    hit.entry().is_some_and(|entry| entry.verdict() == Some(&Verdict::Drop))
}

/// A rule that has counted nothing did not act. But rewriting a rule resets its counter, so one
/// that must act on this packet still stands when no other does.
fn by_counters(suspects: Vec<Suspect>) -> Narrowed {
    let (idle, active): (Vec<_>, Vec<_>) =
        suspects.into_iter().partition(|suspect| suspect.counted == Some(false));
    if active.is_empty() {
        let hits: Vec<_> =
            idle.into_iter().map(|suspect| suspect.hit).filter(|hit| hit.certain).collect();
        return Narrowed { rewritten: !hits.is_empty(), agreed: false, hits };
    }
    let agreed = active.iter().all(|suspect| suspect.hit.certain || suspect.counted == Some(true));
    Narrowed {
        hits: active.into_iter().map(|suspect| suspect.hit).collect(),
        agreed,
        rewritten: false,
    }
}

/// The packet was dropped, and not by a rule's own drop verdict. The handle, if any, is that of
/// the last rule that ran a verdict or a lookup.
fn by_last_handle<'a>(site: &RuleSite, suspects: Vec<Suspect<'a>>) -> Narrowed<'a> {
    let Some(table) = suspects.first().map(|suspect| suspect.hit.table) else {
        return Narrowed::default();
    };
    let last = site.handle.and_then(|handle| table.entry(handle));
    let looks_up = last.as_ref().is_some_and(|entry| entry.lookups().next().is_some());
    if !looks_up && last.as_ref().is_some_and(|entry| entry.verdict() == Some(&Verdict::Accept)) {
        return Narrowed::default();
    }
    let is_element =
        |hit: &Hit| hit.action == Action::Drop && hit.entry().is_some() && !is_plain_drop(hit);
    let is_named = |hit: &Hit| site.handle.is_some() && hit.handle() == site.handle;
    let (possible, unseen): (Vec<_>, Vec<_>) =
        suspects.into_iter().partition(|Suspect { hit, .. }| {
            !is_plain_drop(hit) && (is_named(hit) || !is_element(hit))
        });
    let mut found = by_counters(possible);
    if found.hits.iter().any(|hit| is_named(hit) && hit.action == Action::Reject) {
        found.hits.retain(is_named);
        found.agreed = true;
    }
    // Only a rule with a lookup can have let the packet through unnoticed.
    found.agreed |= last.is_some()
        && !looks_up
        && !found.rewritten
        && found.hits.iter().all(|hit| hit.trail.is_empty());
    if found.hits.is_empty() {
        // Whatever must drop the packet now took the place of what did, or escaped the kprobes.
        found.hits.extend(unseen.into_iter().map(|suspect| suspect.hit).filter(|hit| hit.certain));
        found.rewritten = !found.hits.is_empty() && site.handle.is_some() && last.is_none();
        found.agreed = false;
    }
    found
}
