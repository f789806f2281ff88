//! Adds up what the incidents of a replay say that their watchers counted.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use events::incident::{Flows, Tally};
use events::{NodeId, Protocol, Timestamp};

#[derive(Default)]
pub struct Tallies(Vec<(NodeId, Total)>);

/// For one cause and target, except that its healthy flows are those of all the target's causes.
pub struct Total {
    pub cause: &'static str,
    pub tally: Tally,
    pub times: [Timestamp; 2],
}

impl Tallies {
    pub fn add(&mut self, node: NodeId, time: Timestamp, tally: &Tally) {
        let known = engine::causes().into_iter().find(|it| it.name == tally.cause);
        let cause = known.map_or("a-newer-cause", |it| it.name);
        self.0.push((node, Total { cause, tally: tally.clone(), times: tally.times(time) }));
    }

    pub fn totals(mut self) -> Vec<Total> {
        type Target = Option<(Protocol, SocketAddr)>;
        self.0.sort_by_key(|(node, it)| (it.tally.target, *node, it.times));
        let mut healthy: BTreeMap<(Target, Option<SocketAddr>), u64> = BTreeMap::new();
        let mut totals: BTreeMap<(Target, &str), Total> = BTreeMap::new();
        // Incidents of one target that were open at once have counted the same healthy flows.
        let (mut open, mut counted) = (None, BTreeMap::new());
        for (node, Total { cause, tally, times: [first, last] }) in self.0 {
            open = match open {
                Some((of, until)) if of == (tally.target, node) && first <= until => {
                    Some((of, last.max(until)))
                }
                _ => {
                    counted.clear();
                    Some(((tally.target, node), last))
                }
            };
            let total = totals.entry((tally.target, cause)).or_insert_with(|| {
                let tally = Tally {
                    target: tally.target,
                    service: tally.service.clone(),
                    ..Tally::default()
                };
                Total { cause, tally, times: [first, last] }
            });
            total.times = [total.times[0].min(first), total.times[1].max(last)];
            total.tally.unlisted.add(tally.unlisted);
            for (backend, flows) in tally.backends {
                total.tally.via(backend).add(Flows { ok: 0, ..flows });
                let (earlier, all) = (
                    counted.entry(backend).or_insert(0),
                    healthy.entry((tally.target, backend)).or_default(),
                );
                *all = all.saturating_add(flows.ok.saturating_sub(*earlier));
                *earlier = flows.ok.max(*earlier);
            }
        }
        for total in totals.values_mut() {
            for (backend, flows) in &mut total.tally.backends {
                flows.ok = healthy.get(&(total.tally.target, *backend)).copied().unwrap_or(0);
            }
        }
        totals.into_values().collect()
    }
}
