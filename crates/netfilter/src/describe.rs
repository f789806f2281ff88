//! Turns a hit into the [`Rule`] that a finding shows.

use std::io;
use std::sync::Arc;

use super::field::{Bits, Field, Truth, state};
use super::nft::Reader;
use super::render::iptables::Arguments;
use super::render::nft::Writer;
use super::statement::Entry;
use super::table::{Set, Table};
use super::walk::{Hit, Step};
use super::{kube_proxy, managers};
use events::link::Namespace;
use events::rule::{Backend, MapElement, Rule};

pub fn describe(hit: &Hit, namespace: &Namespace, reader: &mut Reader) -> io::Result<Rule> {
    let (table, step) = (hit.table, hit.trail.last());
    let chain = match step {
        Some(step) => step.chain.clone(),
        None => table.chain(&hit.base.chain, reader)?,
    };
    // nft can write into a table that looks like iptables', which iptables then refuses to read.
    let is_native = chain.entries.iter().any(|entry| entry.native);
    let backend = if is_native { Backend::Nftables } else { table.backend };
    let text = match (hit.entry(), backend) {
        (None, _) => "policy drop".into(),
        (Some(entry), Backend::Nftables) => {
            Writer::new(entry, &sets_of(entry, table, reader)?, namespace).rule()
        }
        (Some(entry), _) => Arguments::of(entry).text(&chain.name),
    };
    let mut path: Vec<_> = hit.trail.iter().map(|step| step.chain.name.to_string()).collect();
    if path.is_empty() {
        path.push(chain.name.to_string());
    }
    Ok(Rule {
        backend,
        family: table.family.name().into(),
        table: table.name.to_string(),
        chain: chain.name.to_string(),
        action: hit.action,
        position: step.map(|step| step.index as u32 + 1),
        handle: hit.handle(),
        comment: hit.entry().and_then(|entry| entry.comment.as_deref()).map(String::from),
        text,
        path,
        element: deciding_element(hit).and_then(|step| element(step, namespace)),
        matches_invalid: hit.trail.iter().any(needs_invalid),
        no_endpoints: kube_proxy::no_endpoints(hit),
        leads_to_ufw: managers::leads_to_ufw(hit, reader)?,
        policies: managers::policies(&chain, table, reader)?,
    })
}

/// The step whose map element settled the packet's fate: the rule's own, or one that leads
/// straight to a rule with no conditions.
pub fn deciding_element<'a>(hit: &'a Hit) -> Option<&'a Step> {
    match &hit.trail[..] {
        [.., own] if own.element.is_some() => Some(own),
        [.., before, own] if own.index == 0 && own.entry().is_unconditional() => {
            before.element.is_some().then_some(before)
        }
        _ => None,
    }
}

fn needs_invalid(step: &Step) -> bool {
    let is_state = |field| matches!(field, Field::State | Field::XtState { .. });
    let by_test = step.entry().tests().filter(|test| is_state(test.field)).any(|test| {
        let passes = |bit| test.on(Bits::of(Some(bit))) == Truth::Yes;
        passes(state::INVALID)
            && ![state::NEW, state::ESTABLISHED, state::RELATED].into_iter().any(passes)
    });
    let by_element =
        step.entry().lookups().last().zip(step.element()).is_some_and(|(lookup, (_, element))| {
            lookup
                .split(&element.key)
                .any(|(part, value)| is_state(part.field) && value == state::INVALID)
        });
    by_test || by_element
}

fn sets_of(entry: &Entry, table: &Table, reader: &mut Reader) -> io::Result<Vec<Arc<Set>>> {
    entry.lookups().filter_map(|lookup| table.set(&lookup.set, reader).transpose()).collect()
}

fn element(step: &Step, namespace: &Namespace) -> Option<MapElement> {
    let (lookup, (map, element)) = step.entry().lookups().last().zip(step.element())?;
    Some(MapElement {
        map: map.name.to_string(),
        text: Writer::new(step.entry(), &[], namespace).element(lookup, element),
        comment: element.comment.as_deref().map(String::from),
    })
}
