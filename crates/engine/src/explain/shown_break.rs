//! The break and its flow, as every finding states them.

use super::case::Case;
use crate::locate::BreakKind;
use crate::report::{ShownBreak, Spot};
use crate::track::sighting::Sighting;

impl Case<'_> {
    /// What makes any finding stand alone.
    pub fn flow_in_words(&self) -> String {
        let asked = self.flow.asked();
        let backend = self
            .flow
            .later_backend(self.trip)
            .or(self.flow.server())
            .map(|it| format!(", translated to {}", self.address(it)));
        let by = self.flow.balancing().map(|it| format!(" {}", super::programs::at_socket(it)));
        format!(
            "the flow is {} {} → {}{}, first seen {}",
            self.flow.protocol,
            self.address(asked.src),
            self.address(self.flow.target()),
            backend.unwrap_or_default() + &by.unwrap_or_default(),
            self.at(self.flow.origin()),
        )
    }

    pub fn shown_break(&self) -> ShownBreak {
        let before = |bad: &Sighting| {
            let earlier = self.trip.path().take_while(|at| !std::ptr::eq(*at, bad));
            earlier.filter(|at| at.is_hop()).last()
        };
        let request = || self.flow.first_request().map(|request| request.last());
        let (good, bad) = match self.kind {
            BreakKind::WrongSource => {
                let nat = self.flow.translated_at().map(Sighting::place);
                let mut sent = self.trip.path().filter(|at| at.is_transmit());
                let read = self.trip.reading().map(|(at, _)| at);
                let bad = read.or(sent.rfind(|at| Some(at.place()) == nat)).unwrap_or(self.last());
                (before(bad), Some(bad))
            }
            BreakKind::Corrupt => {
                let bad = self.trip.path().find(|at| at.is_corrupt()).unwrap_or(self.last());
                (before(bad), Some(bad))
            }
            BreakKind::Dropped | BreakKind::NotSent => (before(self.last()), Some(self.last())),
            BreakKind::CutShort => (
                Some(self.last()),
                crate::locate::ending::Closing::of(self.flow).map(|it| it.trip.first()),
            ),
            BreakKind::Late | BreakKind::Slow | BreakKind::NoAnswer | BreakKind::ErrorAnswer => {
                (request(), Some(self.trip.first()))
            }
            _ => (Some(self.last()), self.refused_by.map(|refusal| refusal.first())),
        };
        let spot = |at: &Sighting| Spot {
            node: self.node(at.node).into(),
            namespace: self
                .facts
                .store
                .namespace(at.place())
                .map(|it| it.name.clone())
                .unwrap_or_default(),
            device: at.seen.device.name.clone(),
            event: super::timeline::event_of(at),
        };
        ShownBreak { kind: self.kind, last_good: good.map(spot), first_bad: bad.map(spot) }
    }
}
