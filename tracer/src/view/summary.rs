//! The totals of a run, by verdict and by cause, Service port and backend.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::net::SocketAddr;

use foldhash::HashMap;
use serde::Serialize;

use super::latency::{self, OfBackend, OfTarget, Times};
use super::search_path::SearchPaths;
use engine::report::{Report, Verdict};
use events::Protocol;

/// Further targets, and a target's further backends, are counted by cause alone.
const MOST_TARGETS: usize = 4096;
const MOST_BACKENDS: usize = 64;

#[derive(Default)]
pub struct Summary {
    pub counts: Counts,
    pub lost_events: u64,
    pub missed_probes: u64,
    /// The flows that overload left without a verdict, whether they were selected or not.
    pub unjudged: u64,
    pub inconclusive: Option<Inconclusive>,
    pub(super) search_paths: SearchPaths,
    targets: HashMap<(SocketAddr, Protocol), Target>,
    elsewhere: BTreeMap<&'static str, u64>,
}

/// Why a run in which no flow failed does not show that all is well.
#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Inconclusive {
    Overload,
    NoFlows,
}

impl Inconclusive {
    pub fn in_words(self) -> &'static str {
        match self {
            Self::Overload => {
                "no flow failed, but overload left too much of the traffic unjudged to say that all \
                 is well; trace less of it, with --host or --port"
            }
            Self::NoFlows => "COMMAND made no flow that was selected, so nothing was checked",
        }
    }
}

#[derive(Default, Serialize)]
pub struct Counts {
    pub flows: u64,
    pub ok: u64,
    pub degraded: u64,
    pub failed: u64,
    pub unknown: u64,
}

#[derive(Default)]
struct Target {
    service: Option<String>,
    backends: BTreeMap<Option<SocketAddr>, Backend>,
}

#[derive(Default)]
struct Backend {
    name: Option<String>,
    flows: u64,
    times: Option<Box<Times>>,
    causes: BTreeMap<&'static str, u64>,
}

/// The flows to one target that have one root cause.
#[derive(Debug, Serialize)]
pub struct Blame {
    pub cause: &'static str,
    pub flows: u64,
    /// Absent for the flows that there was no room to tell apart.
    pub target: Option<SocketAddr>,
    pub protocol: Option<Protocol>,
    pub service: Option<String>,
    /// Every backend of the target, the worst first.
    pub backends: Vec<Share>,
}

#[derive(Debug, Serialize)]
pub struct Share {
    /// Absent for the flows that were not translated.
    pub backend: Option<SocketAddr>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub backend_name: Option<String>,
    /// Those with the cause, out of all that went there.
    pub flows: u64,
    pub of: u64,
}

impl Summary {
    pub fn add(&mut self, report: &Report) {
        self.counts.flows += 1;
        *match report.verdict {
            Verdict::Ok => &mut self.counts.ok,
            Verdict::Degraded => &mut self.counts.degraded,
            Verdict::Failed => &mut self.counts.failed,
            Verdict::Unknown => &mut self.counts.unknown,
        } += 1;
        self.search_paths.add(report);
        let cause = report.findings.first().map(|finding| finding.cause);
        let causes = match self.backend(report) {
            Some(backend) => {
                backend.flows += 1;
                latency::of(report)
                    .inspect(|&time| backend.times.get_or_insert_default().add(time));
                &mut backend.causes
            }
            None => &mut self.elsewhere,
        };
        cause.into_iter().for_each(|cause| *causes.entry(cause).or_default() += 1);
    }

    fn backend(&mut self, report: &Report) -> Option<&mut Backend> {
        // Healthy traffic must leave room for what fails.
        let share = if report.findings.is_empty() { 2 } else { 1 };
        let key = (report.target, report.protocol);
        if self.targets.len() >= MOST_TARGETS / share && !self.targets.contains_key(&key) {
            return None;
        }
        let target = self.targets.entry(key).or_default();
        target.service = target.service.take().or_else(|| report.service.clone());
        let backends = &mut target.backends;
        if backends.len() >= MOST_BACKENDS / share && !backends.contains_key(&report.backend) {
            return None;
        }
        let backend = backends.entry(report.backend).or_default();
        backend.name = backend.name.take().or_else(|| report.backend_name.clone());
        Some(backend)
    }

    /// No more flows will come.
    pub fn close(&mut self) {
        self.search_paths.close();
    }

    /// Those with a slow backend first, and then the busiest.
    pub fn latencies(&self) -> Vec<OfTarget> {
        let of_target = |(&(address, protocol), target): (_, &Target)| {
            let of_backend = |(&address, it): (&Option<SocketAddr>, &Backend)| {
                let (backend_name, spread) = (it.name.clone(), it.times.as_ref()?.spread()?);
                Some(OfBackend {
                    backend: address?,
                    backend_name,
                    spread,
                    slower_than_siblings: false,
                })
            };
            let mut backends: Vec<_> = target.backends.iter().filter_map(of_backend).collect();
            latency::compare(&mut backends);
            let spread =
                Times::merged(target.backends.values().filter_map(|it| it.times.as_deref()))
                    .spread()?;
            Some(OfTarget {
                target: address,
                protocol,
                service: target.service.clone(),
                spread,
                backends,
            })
        };
        let mut all: Vec<_> = self.targets.iter().filter_map(of_target).collect();
        all.sort_by_key(|it| {
            (
                !it.backends.iter().any(|it| it.slower_than_siblings),
                Reverse(it.spread.flows),
                it.target,
                it.protocol,
            )
        });
        all
    }

    /// The most frequent first.
    pub fn blames(&self) -> Vec<Blame> {
        let mut blames = Vec::new();
        for (&(address, protocol), target) in &self.targets {
            let backends = target.backends.values();
            let mut causes: Vec<_> = backends.flat_map(|it| it.causes.keys().copied()).collect();
            causes.sort_unstable();
            causes.dedup();
            blames.extend(causes.into_iter().map(|cause| {
                let backends = target.shares(cause);
                Blame {
                    cause,
                    flows: backends.iter().map(|share| share.flows).sum(),
                    target: Some(address),
                    protocol: Some(protocol),
                    service: target.service.clone(),
                    backends,
                }
            }));
        }
        blames.extend(self.elsewhere.iter().map(|(&cause, &flows)| Blame {
            cause,
            flows,
            target: None,
            protocol: None,
            service: None,
            backends: Vec::new(),
        }));
        blames
            .sort_by_key(|blame| (Reverse(blame.flows), blame.cause, blame.target, blame.protocol));
        blames
    }
}

impl Target {
    fn shares(&self, cause: &str) -> Vec<Share> {
        let share = |(&address, backend): (_, &Backend)| Share {
            backend: address,
            backend_name: backend.name.clone(),
            flows: backend.causes.get(cause).copied().unwrap_or(0),
            of: backend.flows,
        };
        let mut shares: Vec<Share> = self.backends.iter().map(share).collect();
        shares.sort_by_key(|share| Reverse(share.flows));
        shares
    }
}
