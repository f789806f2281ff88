//! What was set up differently along two flows' ways.

use std::collections::BTreeSet;

use engine::report::Report;
use events::Query;
use events::snapshot::{DEVICE_NAME, Kind, POD_VETH, Setting, Subject};
use serde::Serialize;

use super::Side;
use super::path::{Part, parts};

#[derive(PartialEq, Serialize)]
pub struct Change {
    /// The namespace, as the later recording names it.
    pub place: String,
    pub device: Option<String>,
    pub kind: Kind,
    pub name: String,
    /// Absent where there was no such setting or rule.
    pub before: Option<String>,
    pub after: Option<String>,
}

/// One snapshot of a way.
struct Piece<'a> {
    part: Part,
    place: &'a str,
    is_passage: bool,
    device: Option<&'a str>,
    settings: &'a [Setting],
}

fn pieces<'a>(side: &'a Side, report: &'a Report) -> Vec<Piece<'a>> {
    let namespace =
        |node, queries: &[Query]| side.namespaces.get(&(node, queries.first()?.netns()?));
    let namespaces: Vec<_> =
        report.stages.iter().map(|it| namespace(it.node, &it.queries)).collect();
    let parts = parts(namespaces.iter().map(|it| it.is_some_and(|it| it.is_host || it.is_node())));
    let mut all = Vec::new();
    for ((stage, namespace), part) in report.stages.iter().zip(namespaces).zip(parts) {
        let mut came = None;
        for query in &stage.queries {
            let Query::Snapshot { of, .. } = query else { continue };
            if let Subject::Passage(passage) = of {
                came = passage.came;
            }
            let Some(settings) = side.snapshot(stage.node, query, report) else { continue };
            let name = settings.iter().find(|it| it.0 == Kind::Link && it.1 == DEVICE_NAME);
            let device = name.map(|Setting(.., name)| match of {
                Subject::Device { index, .. } if name == POD_VETH && came == Some(*index) => {
                    "the client's veth"
                }
                _ if name == POD_VETH => "the server's veth",
                _ => name,
            });
            let place = namespace.map_or("?", |it| &it.name);
            all.push(Piece {
                part,
                place,
                is_passage: matches!(of, Subject::Passage(_)),
                device,
                settings,
            });
        }
    }
    all
}

/// `None` unless both recordings hold a snapshot of some place that both flows passed.
pub fn changes(sides: [&Side; 2], reports: [&Report; 2]) -> Option<Vec<Change>> {
    let [before, after] = [0, 1].map(|which| pieces(sides[which], reports[which]));
    let mut all: Option<Vec<Change>> = None;
    for new in &after {
        let is_alike = |it: &&Piece| {
            (it.part, it.is_passage, it.device) == (new.part, new.is_passage, new.device)
        };
        let Some(old) = before.iter().find(is_alike) else { continue };
        let all = all.get_or_insert_default();
        for (kind, name, [before, after]) in compare(old.settings, new.settings) {
            let [before, after] = [before, after].map(|it| it.map(String::from));
            let (place, device, name) = (new.place.into(), new.device.map(Into::into), name.into());
            let change = Change { place, device, kind, name, before, after };
            all.extend((!all.contains(&change)).then_some(change));
        }
    }
    all
}

fn compare<'a>(
    old: &'a [Setting],
    new: &'a [Setting],
) -> Vec<(Kind, &'a str, [Option<&'a str>; 2])> {
    let keys: BTreeSet<_> =
        old.iter().chain(new).map(|Setting(kind, name, _)| (*kind, &**name)).collect();
    let mut found = Vec::new();
    for (kind, name) in keys {
        let [old, new] = [old, new].map(|settings| {
            let values =
                settings.iter().filter(|it| (it.0, &*it.1) == (kind, name)).map(|it| &*it.2);
            values
                .flat_map(|it| it.split(move |c| kind == Kind::Offload && c == ' '))
                .filter(|it| !it.is_empty())
                .collect::<BTreeSet<_>>()
        });
        let (gone, come) = (old.difference(&new).copied(), new.difference(&old).copied());
        match kind {
            Kind::Offload => {
                found.extend(gone.map(|it| (kind, it, [Some("on"), Some("off")])));
                found.extend(come.map(|it| (kind, it, [Some("off"), Some("on")])));
            }
            Kind::Rule => {
                found.extend(gone.map(|it| (kind, name, [Some(it), None])));
                found.extend(come.map(|it| (kind, name, [None, Some(it)])));
            }
            _ if old != new => {
                found.push((kind, name, [old.first().copied(), new.first().copied()]))
            }
            _ => {}
        }
    }
    found
}
