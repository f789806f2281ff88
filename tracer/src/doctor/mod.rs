//! What can be said of a node before any traffic: settings known to break Services, and features
//! that hide part of a packet's path. These are risks, never findings: no flow proves them.

mod blind_spots;
mod datapaths;
mod mtu;
mod risks;
mod survey;

use std::sync::Arc;

use serde::Serialize;

use self::survey::Survey;
use crate::node::Namespaces;

/// One risk or blind spot.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Note {
    /// A stable name.
    pub name: &'static str,
    pub namespace: String,
    pub summary: String,
    /// The fix for a risk, or how to work around a blind spot.
    pub advice: String,
    /// Shell commands that apply the fix, where there are any.
    pub commands: Vec<String>,
}

impl Note {
    fn run(self, commands: impl IntoIterator<Item = String>) -> Self {
        Self { commands: commands.into_iter().collect(), ..self }
    }
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct Checkup {
    /// The namespaces that were checked as nodes: the host's, and any other with several devices.
    pub namespaces: Vec<String>,
    pub datapaths: std::collections::BTreeSet<&'static str>,
    pub risks: Vec<Note>,
    pub blind_spots: Vec<Note>,
    /// What could not be read, and why.
    pub unchecked: Vec<String>,
}

pub fn examine(namespaces: &Arc<Namespaces>) -> Checkup {
    let mut checkup = Checkup::default();
    let nodes = Survey::of_nodes(namespaces, &mut checkup.unchecked);
    if let Some(first) = nodes.first() {
        checkup.risks.extend(risks::neighbour_tables(first));
        checkup.blind_spots.extend(blind_spots::socket_balancing(first));
    }
    for node in &nodes {
        checkup.namespaces.push(node.namespace.name.clone());
        checkup.datapaths.extend(datapaths::of(node));
        checkup.risks.extend(risks::all(node).chain(mtu::mismatches(node)));
        checkup.blind_spots.extend(blind_spots::on_devices(node));
    }
    checkup
}

/// The first few names, and how many more there are.
fn listed<'a>(names: impl IntoIterator<Item = &'a str>) -> String {
    let names: Vec<&str> = names.into_iter().collect();
    match names.split_at_checked(3) {
        Some((first, rest @ [_, ..])) => format!("{} and {} more", first.join(", "), rest.len()),
        _ => names.join(", "),
    }
}

#[cfg(test)]
mod tests;
