//! Which flows the lost events may have belonged to.

use std::time::Duration;

use foldhash::HashMap;

use crate::model::Timestamp;
use crate::model::flow::Flow;
use crate::model::stream::Loss;
use crate::model::trip::Role;

/// What was lost just before a flow's first sighting may have been its beginning.
const MARGIN: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Losses {
    of_any_flow: Option<Timestamp>,
    by_port: HashMap<u16, Timestamp>,
}

impl Losses {
    pub fn add(&mut self, time: Timestamp, loss: &Loss) {
        match &loss.ports {
            Some(ports) => self.by_port.extend(ports.iter().map(|&port| (port, time))),
            None => self.of_any_flow = Some(time),
        }
    }

    /// Only the client's ports count: every flow to a server shares the server's.
    pub fn touch(&self, flow: &Flow) -> bool {
        let is_during = |time: &Timestamp| *time + MARGIN >= flow.began();
        if self.of_any_flow.as_ref().is_some_and(is_during) {
            return true;
        }
        !self.by_port.is_empty()
            && flow.trips.iter().filter(|trip| trip.is(trip.role)).any(|trip| {
                let client = |tuple: crate::model::Tuple| {
                    if trip.role == Role::Request { tuple.src } else { tuple.dst }
                };
                trip.sightings
                    .iter()
                    .any(|at| self.by_port.get(&client(at.tuple()).port()).is_some_and(is_during))
            })
    }
}
