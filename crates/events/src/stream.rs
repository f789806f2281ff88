//! The one stream that live tracing, replay and merging all feed.

use std::ops::{Add, Sub};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::blind_spot::BlindSpot;
use super::kernel::Probe;
use super::select::Selection;
use super::socket::FailedCall;
use super::{Fact, Observation};

/// Wall-clock nanoseconds since the Unix epoch.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize,
)]
pub struct Timestamp(pub u64);

impl Timestamp {
    pub fn earlier_by(self, span: Duration) -> Self {
        Self(self.0.saturating_sub(u64::try_from(span.as_nanos()).unwrap_or(u64::MAX)))
    }
}

impl Add<Duration> for Timestamp {
    type Output = Self;

    fn add(self, span: Duration) -> Self {
        Self(self.0.saturating_add(u64::try_from(span.as_nanos()).unwrap_or(u64::MAX)))
    }
}

impl Sub for Timestamp {
    type Output = Duration;

    /// Zero when `earlier` is in fact later.
    fn sub(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }
}

/// Which tracer or capture an entry came from. Nodes are numbered from 0 within one stream.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize,
)]
pub struct NodeId(pub u16);

/// One item of the stream. Only this envelope holds a node or an absolute time, so a merge can
/// renumber nodes and shift clocks without looking inside.
#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    pub node: NodeId,
    pub time: Timestamp,
    pub record: Record,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Record {
    /// A node's first entry; it is recording from this time on.
    Start(Box<Start>),
    /// Shared, since its flow and the recording both hold it for a while.
    Observation(Arc<Observation>),
    /// About a socket rather than a packet.
    Call(Box<FailedCall>),
    Fact(Box<Fact>),
    Loss(Box<Loss>),
    Tally(Box<crate::incident::Tally>),
    /// Everything that this node saw before this time is already in the stream. Flows are
    /// concluded only at ticks.
    Tick,
    /// The node stopped recording in good order.
    End,
}

impl From<Loss> for Record {
    fn from(loss: Loss) -> Self {
        Self::Loss(Box::new(loss))
    }
}

impl From<Observation> for Record {
    fn from(observation: Observation) -> Self {
        Self::Observation(Arc::new(observation))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Start {
    /// The host name, or the file name of a plain capture.
    pub node: String,
    pub kernel: Option<String>,
    pub coverage: Coverage,
    /// The `--timeout` of the live run.
    pub timeout: Option<Duration>,
    /// Its `--slow`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub slow: Option<Duration>,
    /// The selectors of the live run. Flows outside them may be recorded only in part.
    pub selection: Selection,
    /// Set where this node's tracer had other selectors: in a cluster, or before a later narrowing.
    pub own_selection: Option<Selection>,
    /// Set if the run asked the Kubernetes API: how long its first answers may take.
    pub api_wait: Option<Duration>,
    /// Set by a merge: what was added to this node's times to put them on the common clock.
    pub clock: Option<ClockShift>,
    /// Set where only some flows or devices were saved. Nodes that were cut down together share
    /// the number, and have kept the same flows.
    pub subset: Option<u64>,
}

impl Start {
    /// Gives the stream other selectors, and remembers those that decided what the node recorded.
    pub fn reselect(&mut self, selection: Selection) {
        let earlier = std::mem::replace(&mut self.selection, selection);
        self.own_selection.get_or_insert(earlier);
    }

    /// Whether this node's part of a flow was saved if the other node's was.
    pub fn was_saved_alike(&self, other: &Self) -> bool {
        self.subset.is_none() || self.subset == other.subset
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ClockShift {
    pub nanos: i64,
    /// How many packets seen by two nodes the estimate rests on; 0 when there were none.
    pub packets: u32,
}

/// What a node's probes could see.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Coverage {
    /// False for a plain capture, which has packets but no drops, conntrack state or facts.
    pub traced: bool,
    pub attached: Vec<String>,
    pub missing: Vec<MissingProbe>,
    pub blind_spots: Vec<BlindSpot>,
}

impl Coverage {
    pub fn is_attached(&self, attachment: &str) -> bool {
        self.attached.iter().any(|name| name == attachment)
    }

    pub fn has(&self, probe: Probe) -> bool {
        probe.attachments().iter().any(|name| self.is_attached(name))
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MissingProbe {
    pub probe: String,
    pub why: String,
}

/// Events that a node saw but could not keep.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Loss {
    pub events: u64,
    /// They were lost within this long before the entry's time.
    pub within: Duration,
    /// Sorted ports of the lost packets. Absent when any flow may have been touched.
    pub ports: Option<Vec<u16>>,
    /// They were of new flows, each left out whole up to its first drop, rather than lost at random.
    pub shed: bool,
    /// Probe hits that the kernel skipped, for packets of any kind. They are not among the events.
    pub missed_probes: u64,
}
