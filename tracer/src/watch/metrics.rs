//! The counts that Prometheus scrapes.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use engine::report::{Report, Verdict};
use events::stream::{Coverage, Loss};
use events::{Protocol, Timestamp};
use foldhash::HashMap;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;

use crate::view::latency;

/// Healthy traffic may name half of them, so that it leaves room for what fails.
const MOST_SERVICES: usize = 500;
const LONGEST_NAME: usize = 200;
/// A Service that has had no flow for this long gives up its series.
const UNUSED: Duration = Duration::from_secs(24 * 3600);
const NO_SERVICE: &str = "none";
const OTHER_SERVICE: &str = "other";
const BUCKETS: [f64; 9] = [0.0005, 0.002, 0.01, 0.05, 0.25, 1.0, 2.5, 5.0, 10.0];
const VERDICTS: [Verdict; 4] = [Verdict::Ok, Verdict::Degraded, Verdict::Failed, Verdict::Unknown];

type Labels<const N: usize> = [(&'static str, String); N];

pub struct Metrics {
    pub registry: Arc<Registry>,
    flows: Family<Labels<3>, Counter>,
    failures: Family<Labels<2>, Counter>,
    latency: Family<Labels<2>, Histogram>,
    coverage: Family<Labels<1>, Gauge>,
    blind_spots: Gauge,
    lost_events: Counter,
    missed_probes: Counter,
    pub incidents: Counter,
    pub incident_errors: Counter,
    pub unsent_notices: Counter,
    services: HashMap<String, Service>,
}

#[derive(Default)]
struct Service {
    used_at: Timestamp,
    /// So that a flow costs no lookup by labels.
    protocols: Vec<(Protocol, [Counter; 4], Histogram)>,
    causes: BTreeSet<&'static str>,
}

fn flow_labels(verdict: Verdict, protocol: Protocol, service: &str) -> Labels<3> {
    [
        ("verdict", verdict.name().into()),
        ("protocol", protocol.name().into()),
        ("service", service.into()),
    ]
}

fn latency_labels(protocol: Protocol, service: &str) -> Labels<2> {
    [("protocol", protocol.name().into()), ("service", service.into())]
}

fn failure_labels(cause: &str, service: &str) -> Labels<2> {
    [("cause", cause.into()), ("service", service.into())]
}

/// A name may come from a rule's comment, which anyone may have written.
fn is_label(name: &str) -> bool {
    name.len() <= LONGEST_NAME
        && name.bytes().all(|it| it.is_ascii_alphanumeric() || b"-_./:".contains(&it))
}

impl Metrics {
    pub fn new() -> Self {
        let mut registry = Registry::with_prefix("svctrace");
        macro_rules! registered {
            ($name:literal, $help:literal, $metric:expr) => {{
                let metric = $metric;
                registry.register($name, $help, metric.clone());
                metric
            }};
        }
        Self {
            flows: registered!("flows", "Selected flows that have ended", Family::default()),
            failures: registered!(
                "failures",
                "Failed and degraded flows, by their root cause",
                Family::default()
            ),
            latency: registered!(
                "latency_seconds",
                "How long a flow waited for its slowest answer, or else for its handshake",
                Family::<_, Histogram>::new_with_constructor(|| Histogram::new(BUCKETS))
            ),
            coverage: registered!(
                "coverage",
                "1 for a probe that is attached, 0 for one that is missing",
                Family::default()
            ),
            blind_spots: registered!(
                "blind_spots",
                "Features of this node that can hide traffic",
                Gauge::default()
            ),
            lost_events: registered!(
                "lost_events",
                "Events that svctrace had no room or time for",
                Counter::default()
            ),
            missed_probes: registered!(
                "missed_probes",
                "Probe hits that the kernel skipped",
                Counter::default()
            ),
            incidents: registered!("incidents", "Incidents that were written", Counter::default()),
            incident_errors: registered!(
                "incident_errors",
                "Incidents that could not be written",
                Counter::default()
            ),
            unsent_notices: registered!(
                "unsent_notices",
                "Lines, commands and events that their limits left out",
                Counter::default()
            ),
            services: HashMap::default(),
            registry: Arc::new(registry),
        }
    }

    pub fn count(&mut self, report: &Report, now: Timestamp) {
        let room = if report.findings.is_empty() { MOST_SERVICES / 2 } else { MOST_SERVICES };
        let name = match report.service.as_deref() {
            None => NO_SERVICE,
            Some(name)
                if self.services.contains_key(name)
                    || self.services.len() < room && is_label(name) =>
            {
                name
            }
            Some(_) => OTHER_SERVICE,
        };
        let service = match self.services.get_mut(name) {
            Some(known) => known,
            None => self.services.entry(name.into()).or_default(),
        };
        service.used_at = now;
        let protocol = report.protocol;
        let (_, counters, latency) = match service.protocols.iter().position(|it| it.0 == protocol)
        {
            Some(position) => &service.protocols[position],
            None => service.protocols.push_mut((
                protocol,
                VERDICTS.map(|it| self.flows.get_or_create_owned(&flow_labels(it, protocol, name))),
                self.latency.get_or_create_owned(&latency_labels(protocol, name)),
            )),
        };
        counters[report.verdict as usize].inc();
        latency::of(report).inspect(|time| latency.observe(time.as_secs_f64()));
        if let Some(finding) = report.findings.first() {
            service.causes.insert(finding.cause);
            self.failures.get_or_create(&failure_labels(finding.cause, name)).inc();
        }
    }

    pub fn lose(&self, loss: &Loss) {
        self.lost_events.inc_by(loss.events);
        self.missed_probes.inc_by(loss.missed_probes);
    }

    pub fn cover(&self, coverage: &Coverage) {
        let attached = coverage.attached.iter().map(|probe| (probe, 1));
        for (probe, value) in attached.chain(coverage.missing.iter().map(|gap| (&gap.probe, 0))) {
            let name = probe.replace(|it: char| !it.is_ascii_graphic() || "\\\"".contains(it), "_");
            self.coverage.get_or_create(&[("probe", name)]).set(value);
        }
        self.blind_spots.set(coverage.blind_spots.len() as i64);
    }

    pub fn forget_old(&mut self, now: Timestamp) {
        for (name, service) in self.services.extract_if(|_, it| now - it.used_at > UNUSED) {
            for (protocol, ..) in service.protocols {
                self.latency.remove(&latency_labels(protocol, &name));
                VERDICTS
                    .iter()
                    .for_each(|it| _ = self.flows.remove(&flow_labels(*it, protocol, &name)));
            }
            service
                .causes
                .iter()
                .for_each(|cause| _ = self.failures.remove(&failure_labels(cause, &name)));
        }
    }
}
