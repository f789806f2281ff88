//! Turns a hit into the [`Rule`] that a finding shows, with the commands to list and remove it.

use std::io;
use std::sync::Arc;

use serde_json::json;

use super::field::{Bits, Field, Truth, state};
use super::kube_proxy;
use super::nft::Reader;
use super::render::iptables::Arguments;
use super::render::nft::{Writer, is_identifier};
use super::statement::{Entry, Statement};
use super::table::{Base, Family, Set, Table};
use super::walk::{Hit, Step};
use crate::model::link::Namespace;
use crate::model::rule::{Backend, MapElement, Rule};
use crate::text::shell_word;

/// The parts that depend on the tool. The commands lack their namespace prefix.
struct Wording {
    text: String,
    element: Option<MapElement>,
    list: String,
    remove: String,
}

pub fn describe(hit: &Hit, namespace: &Namespace, reader: &mut Reader) -> io::Result<Rule> {
    let (table, step) = (hit.table, hit.trail.last());
    let chain = match step {
        Some(step) => step.chain.clone(),
        None => table.chain(&hit.base.chain, reader)?,
    };
    // nft can write into a table that looks like iptables', which iptables then refuses to read.
    let is_native = chain.entries.iter().any(|entry| entry.native);
    let backend = if is_native { Backend::Nftables } else { table.backend };
    let wording = match backend {
        Backend::Nftables => nft_wording(hit, &chain.name, namespace, reader)?,
        _ => iptables_wording(table, &chain.name, step),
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
        text: wording.text,
        path,
        element: wording.element,
        matches_invalid: hit.trail.iter().any(needs_invalid),
        no_endpoints: kube_proxy::no_endpoints(hit),
        list_command: format!("{}{}", namespace.enter_command, wording.list),
        remove_command: format!("{}{}", namespace.enter_command, wording.remove),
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

fn iptables_wording(table: &Table, chain: &str, step: Option<&Step>) -> Wording {
    let six = if table.family == Family::Ip6 { "6" } else { "" };
    let variant = if table.is_legacy() { "legacy" } else { "nft" };
    let tool = format!("ip{six}tables-{variant} -t {}", shell_word(&table.name));
    let name = shell_word(chain);
    let list = format!("{tool} -L {name} -n -v --line-numbers");
    let Some(step) = step else {
        return Wording {
            text: "policy drop".into(),
            element: None,
            list,
            remove: format!("{tool} -P {name} ACCEPT"),
        };
    };
    let arguments = Arguments::of(step.entry());
    // By the time the command is run, the position may be another rule's.
    let which = match arguments.exact {
        true => arguments.words.iter().map(|word| shell_word(word)).collect::<Vec<_>>().join(" "),
        false => (step.index + 1).to_string(),
    };
    Wording {
        text: arguments.text(chain),
        element: None,
        list,
        remove: format!("{tool} -D {name} {which}"),
    }
}

fn sets_of(entry: &Entry, table: &Table, reader: &mut Reader) -> io::Result<Vec<Arc<Set>>> {
    entry.lookups().filter_map(|lookup| table.set(&lookup.set, reader).transpose()).collect()
}

fn nft_wording(
    hit: &Hit,
    chain: &str,
    namespace: &Namespace,
    reader: &mut Reader,
) -> io::Result<Wording> {
    let place = Place { table: hit.table, name: chain };
    let Some(entry) = hit.entry() else {
        let (list, remove) = (place.list_chain(), place.accept_by_default(hit.base));
        return Ok(Wording { text: "policy drop".into(), element: None, list, remove });
    };
    let (mut sets, handle) = (sets_of(entry, hit.table, reader)?, entry.handle.unwrap_or(0));
    let text = Writer::new(entry, &sets, namespace).rule();
    let mut wording = Wording {
        text,
        element: None,
        list: place.list_chain(),
        remove: place.delete_rule(handle),
    };

    let Some(step) = deciding_element(hit) else { return Ok(wording) };
    let (Some(lookup), Some((map, element))) = (step.entry().lookups().last(), step.element())
    else {
        return Ok(wording);
    };
    let mut writer = Writer::new(step.entry(), &[], namespace);
    let (key, key_is_exact) = (writer.key(lookup, element), writer.exact);
    let (text, comment) =
        (writer.element(lookup, element), element.comment.as_deref().map(String::from));
    wording.element = Some(MapElement { map: map.name.to_string(), text, comment });

    if !map.anonymous {
        if let Some(map) = (Place { name: &map.name, ..place }).words().filter(|_| key_is_exact) {
            wording.list = format!("nft list map {map}");
            wording.remove =
                format!("nft delete element {map} {}", shell_word(&format!("{{ {key} }}")));
        }
    } else if matches!(entry.statements.last(), Some(Statement::VerdictMap(_)))
        && map.elements.len() > 1
    {
        // A map inside a rule cannot be changed, and its other elements should stay.
        let elements = map.elements.iter().filter(|other| *other != element).cloned().collect();
        sets.insert(0, Arc::new(Set { name: map.name.clone(), elements, ..*map }));
        let mut writer = Writer::new(entry, &sets, namespace);
        let rest = writer.rule();
        if let Some(chain) = place.words().filter(|_| writer.exact) {
            wording.remove =
                format!("nft replace rule {chain} handle {handle} {}", shell_word(&rest));
        }
    }
    Ok(wording)
}

/// A chain or a map. nft joins its arguments and parses them again, so quoting for the shell does
/// not make an odd name safe. Such a name goes in JSON.
#[derive(Clone, Copy)]
struct Place<'a> {
    table: &'a Table,
    name: &'a str,
}

impl Place<'_> {
    fn words(self) -> Option<String> {
        let Self { table, name } = self;
        (is_identifier(&table.name) && is_identifier(name))
            .then(|| format!("{} {} {name}", table.family.name(), table.name))
    }

    fn json(self, verb: &str, kind: &str, mut object: serde_json::Value) -> String {
        object["family"] = self.table.family.name().into();
        object["table"] = self.table.name.as_str().into();
        format!(
            "nft -j {}",
            shell_word(&json!({ "nftables": [{ verb: { kind: object } }] }).to_string())
        )
    }

    fn list_chain(self) -> String {
        match self.words() {
            Some(chain) => format!("nft -a list chain {chain}"),
            None => format!("nft -a list ruleset {}", self.table.family.name()),
        }
    }

    fn delete_rule(self, handle: u64) -> String {
        match self.words() {
            Some(chain) => format!("nft delete rule {chain} handle {handle}"),
            None => self.json("delete", "rule", json!({ "chain": self.name, "handle": handle })),
        }
    }

    fn accept_by_default(self, base: &Base) -> String {
        match self.words() {
            Some(chain) => format!("nft chain {chain} '{{ policy accept; }}'"),
            None => {
                // In JSON a policy counts only beside the chain's whole attachment.
                let chain = json!({
                    "name": self.name,
                    "type": base.kind,
                    "hook": format!("{:?}", base.hook).to_lowercase(),
                    "prio": base.priority,
                    "policy": "accept",
                });
                self.json("add", "chain", chain)
            }
        }
    }
}
