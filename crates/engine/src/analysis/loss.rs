//! Which flows the lost events may have belonged to.

use std::net::SocketAddr;
use std::time::Duration;

use foldhash::HashMap;

use crate::explain::Limit;
use crate::locate::{BreakKind, Outcome};
use crate::report::Verdict;
use crate::track::flow::Flow;
use crate::track::sighting::Sighting;
use crate::track::trip::{Role, Trip};
use events::Timestamp;
use events::stream::Loss;

/// What was lost just before a flow's first sighting may have been its beginning.
const MARGIN: Duration = Duration::from_secs(1);

pub const NARROW: &str = "trace again with --host or --port, to have such a flow diagnosed in full";
pub const EVENTS_LOST: &str = "some of its events were lost";
const PERHAPS_RETRIED: &str =
    "some events were lost, so a retry or another copy may have got through unseen";
const PERHAPS_SHED: &str = "svctrace was overloaded, and may have missed this flow's first packets";

#[derive(Default)]
pub struct Losses {
    lost: Gaps,
    shed: Gaps,
}

/// When the last gap of one kind was.
#[derive(Default)]
struct Gaps {
    of_any_flow: Option<Timestamp>,
    by_port: HashMap<u16, Timestamp>,
}

impl Losses {
    pub fn add(&mut self, time: Timestamp, loss: &Loss) {
        let gaps = if loss.shed { &mut self.shed } else { &mut self.lost };
        match &loss.ports {
            Some(ports) => gaps.by_port.extend(ports.iter().map(|&port| (port, time))),
            None => gaps.of_any_flow = Some(time),
        }
    }

    /// Takes back whatever a gap could account for. A trouble that was seen to happen stands, and
    /// since shedding cuts off only a flow's beginning, so does a success after that.
    pub fn discount(&self, flow: &Flow, outcome: &mut Outcome) {
        let is_in_doubt = match outcome.trouble {
            // With sightings missing, a packet and its repeat look like one slow packet.
            Some(trouble) if trouble.kind == BreakKind::Slow => self.lost.touch(flow),
            Some(trouble) if trouble.kind.is_observed() => false,
            None if outcome.verdict == Verdict::Ok => self.lost.touch(flow),
            _ => self.lost.touch(flow) || self.shed.touch(flow),
        };
        if is_in_doubt {
            (outcome.verdict, outcome.note) = (Verdict::Unknown, Some(EVENTS_LOST));
            (outcome.trouble, outcome.suspect) = (None, None);
            (outcome.is_evident, outcome.is_overdue) = (false, false);
        }
    }

    /// The root cause, or a recovery, may lie in a gap.
    pub fn limits(&self, flow: &Flow) -> Vec<Limit> {
        let kinds = [(&self.lost, PERHAPS_RETRIED), (&self.shed, PERHAPS_SHED)];
        let touched = kinds.into_iter().filter(|(gaps, _)| gaps.touch(flow));
        touched.map(|(_, words)| Limit { words: words.into(), check: Some(NARROW) }).collect()
    }

    /// Whether the answer to a flow that was recorded from its opening on may have been lost.
    pub fn may_hide_answer(&self, began: Timestamp, client_ports: [u16; 2]) -> bool {
        let of_ports = client_ports.iter().filter_map(|port| self.lost.by_port.get(port));
        of_ports.chain(&self.lost.of_any_flow).any(|&time| time >= began)
    }
}

impl Gaps {
    /// Only the client's ports count: every flow to a server shares the server's.
    fn touch(&self, flow: &Flow) -> bool {
        let is_during = |time: &Timestamp| *time + MARGIN >= flow.began();
        let has_gap = |client: SocketAddr| self.by_port.get(&client.port()).is_some_and(is_during);
        let is_touched = |trip: &Trip| {
            let mut tuples = trip.sightings().iter().map(Sighting::tuple);
            tuples.any(|it| has_gap(if trip.role == Role::Request { it.src } else { it.dst }))
        };
        self.of_any_flow.as_ref().is_some_and(is_during)
            || !self.by_port.is_empty()
                && flow.trips.iter().filter(|trip| trip.is(trip.role)).any(is_touched)
    }
}
