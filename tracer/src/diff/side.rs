//! What one recording shows of each target.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use engine::report::{BreakKind, Report, StepKind, Verdict};
use events::incident::Flows;
use events::link::Namespace;
use events::snapshot::Setting;
use events::{Answer, Entry, NodeId, Protocol, Query, Record, Timestamp};
use foldhash::{HashMap, HashSet};

use crate::view::Counts;
use crate::view::latency::{self, Times};

/// Further targets are counted, and get no path.
const MOST_WITH_EXAMPLES: usize = 2048;
const MOST_HEALTHY_EXAMPLES: usize = 8;

#[derive(Default)]
pub struct Side {
    pub targets: BTreeMap<(Protocol, SocketAddr), Target>,
    pub kernels: Vec<String>,
    pub is_overloaded: bool,
    pub namespaces: HashMap<(NodeId, u32), Namespace>,
    pub endpoints: HashMap<(Protocol, SocketAddr), Vec<SocketAddr>>,
    snapshots: HashMap<(NodeId, Query), Vec<(Timestamp, Vec<Setting>)>>,
}

#[derive(Default)]
pub struct Target {
    pub service: Option<String>,
    /// Where it is a pod's own address.
    pub workload: Option<String>,
    pub counts: Counts,
    pub causes: BTreeMap<&'static str, u64>,
    pub times: Times,
    pub failures: HashSet<Attempt>,
    pub successes: HashSet<Attempt>,
    pub troubled: Option<Report>,
    /// Each of another client or backend.
    pub healthy: Vec<Report>,
    /// What incidents' tallies say of each cause.
    tallied: BTreeMap<&'static str, Flows>,
}

/// What a flow has to share with one that failed, to show that it works now.
#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Attempt {
    pub client: Client,
    pub backend: Option<SocketAddr>,
    /// The end of a DNS question's name. A failure has it only if the name may have mattered.
    pub domain: Option<String>,
}

#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Client {
    pub address: IpAddr,
    pub name: Option<String>,
    /// The node's device that its packets came in by.
    pub device: Option<String>,
}

impl Client {
    pub fn of(report: &Report) -> Self {
        let entry = report.timeline.iter().find(|step| step.event == StepKind::In);
        let device = entry.filter(|step| step.packet == 0).map(|step| step.device.to_string());
        Self { address: report.client.ip(), name: report.client_name.clone(), device }
    }

    /// Or another pod of the same Deployment, DaemonSet or StatefulSet.
    pub fn is_same(&self, other: &Self) -> bool {
        match self.name.as_deref().zip(other.name.as_deref()) {
            Some((own, theirs)) => workload(own) == workload(theirs),
            None => self.address == other.address,
        }
    }
}

/// A pod's name without the ordinal or the hashes that its controller added. Those have no vowels.
pub fn workload(name: &str) -> &str {
    let is_added = |end: &str| {
        end.bytes().all(|it| it.is_ascii_digit())
            || matches!(end.len(), 5 | 8..=10)
                && end.bytes().all(|it| b"bcdfghjklmnpqrstvwxz2456789".contains(&it))
    };
    match name.rsplit_once('-') {
        Some((start, end)) if name.contains('/') && is_added(end) => workload(start),
        _ => name,
    }
}

fn domain(name: &str) -> String {
    let start = name.rmatch_indices('.').nth(1).map_or(0, |(at, _)| at + 1);
    name[start..].to_ascii_lowercase()
}

impl Side {
    pub fn note(&mut self, Entry { node, time, record }: &Entry) {
        match record {
            Record::Start(start) => {
                self.kernels.extend(start.kernel.clone().filter(|it| !self.kernels.contains(it)))
            }
            Record::Tally(tally) => {
                let cause = engine::causes().into_iter().find(|it| it.name == tally.cause);
                if let Some((key, cause)) = tally.target.zip(cause) {
                    self.targets
                        .entry(key)
                        .or_default()
                        .tallied
                        .entry(cause.name)
                        .or_default()
                        .add(tally.total());
                }
            }
            Record::Fact(fact) => match (&fact.query, &fact.answer) {
                (&Query::Namespace { netns }, Answer::Namespace(found)) => {
                    self.namespaces.insert((*node, netns), found.clone());
                }
                (&Query::Service { protocol, address, .. }, Answer::Service(rules)) => {
                    let endpoints = rules.port.iter().flat_map(|port| &port.endpoints);
                    self.endpoints
                        .insert((protocol, address), endpoints.map(|it| it.address).collect());
                }
                (query, Answer::Snapshot(settings)) => {
                    self.snapshots
                        .entry((*node, query.clone()))
                        .or_default()
                        .push((*time, settings.clone()));
                }
                _ => {}
            },
            _ => {}
        }
    }

    pub fn add(&mut self, report: &Report) {
        let has_room = self.targets.len() < MOST_WITH_EXAMPLES;
        let target = self.targets.entry((report.protocol, report.target)).or_default();
        target.counts.add(report.verdict, 1);
        target.service = target.service.take().or_else(|| report.service.clone());
        let pod = report.backend_name.as_deref().filter(|_| report.backend.is_none());
        target.workload = target.workload.take().or_else(|| pod.map(|it| workload(it).into()));
        latency::of(report).inspect(|&time| target.times.add(time));
        let domain = report.dns.as_ref().map(|it| domain(&it.name));
        let attempt = Attempt { client: Client::of(report), backend: report.backend, domain };
        if let Some(finding) = report.findings.first() {
            *target.causes.entry(finding.cause).or_default() += 1;
            let depends_on_name =
                finding.r#break.kind == BreakKind::ErrorAnswer || !finding.chain.is_empty();
            target
                .failures
                .insert(Attempt { domain: attempt.domain.filter(|_| depends_on_name), ..attempt });
            let worth = |it: &Report| (!it.timeline.is_empty(), it.verdict);
            if target.troubled.as_ref().map_or(has_room, |known| worth(known) < worth(report)) {
                target.troubled = Some(report.clone());
            }
        } else if report.verdict == Verdict::Ok {
            let is_like =
                |it: &Report| (it.client.ip(), it.backend) == (report.client.ip(), report.backend);
            if has_room
                && target.healthy.len() < MOST_HEALTHY_EXAMPLES
                && !target.healthy.iter().any(is_like)
            {
                target.healthy.push(report.clone());
            }
            target.successes.insert(attempt);
        }
    }

    /// No more will come. A tally includes the flows that were stored.
    pub fn close(&mut self) {
        for target in self.targets.values_mut() {
            for (cause, flows) in std::mem::take(&mut target.tallied) {
                let stored = target.causes.entry(cause).or_default();
                let unstored = flows.troubled().saturating_sub(*stored);
                *stored += unstored;
                target.counts.add(
                    if flows.failed > 0 { Verdict::Failed } else { Verdict::Degraded },
                    unstored,
                );
                target.counts.add(Verdict::Ok, flows.ok.saturating_sub(target.counts.ok));
            }
        }
    }

    /// The one that was read nearest to that time.
    pub fn snapshot(&self, node: NodeId, query: &Query, time: Timestamp) -> Option<&[Setting]> {
        let versions = self.snapshots.get(&(node, query.clone()))?;
        versions.iter().min_by_key(|(read_at, _)| read_at.0.abs_diff(time.0)).map(|(_, it)| &it[..])
    }

    /// One of its nodes has this veth, so the pod behind it is still there.
    pub fn has_pod_behind(&self, device: &str) -> bool {
        let nodes = self.namespaces.values().filter(|it| it.is_node());
        nodes.flat_map(|it| &it.links).any(|link| link.name == device && link.leads_to_pod())
    }
}

#[cfg(test)]
mod tests {
    use super::workload;

    #[test]
    fn the_pods_of_one_controller_have_one_name() {
        let names = ["shop/web-7d9c6b5f4d-x2k9q", "shop/web-0", "shop/web-fz8wn", "shop/web"];
        assert_eq!(names.map(workload), ["shop/web"; 4]);
        assert_eq!(["shop/web-admin", "node-1"].map(workload), ["shop/web-admin", "node-1"]);
    }
}
