//! What an expert would compare a lost packet's way with: the other direction, and a flow that works.

use super::case::Case;
use super::history::{FlowSummary, Passage};
use crate::track::sighting::Sighting;
use crate::track::trip::Role;

/// A flow that worked longer ago says little about the node as it is.
const LATELY: std::time::Duration = std::time::Duration::from_secs(300);

impl<'a> Case<'a> {
    /// Details for a finding that has not said all that there is to say.
    pub fn contrasts(&self) -> Vec<String> {
        let choices = self.nodes_passed().into_iter().take(2).filter_map(|place| {
            let choice = self.choice(place)?;
            let taken = format!("in {} it took {}", self.place(place), choice.in_words());
            Some((!choice.is_plain()).then_some(taken).into_iter().chain(choice.evidence()))
        });
        choices.flatten().chain(self.parting().map(|(_, words)| words)).collect()
    }

    /// Where the reply first left a namespace by another device than its request had come in by.
    pub fn parting(&self) -> Option<(&'a Sighting, String)> {
        let request =
            self.flow.trips_of(Role::Request).find(|it| it.began() <= self.trip.began())?;
        self.nodes_passed().into_iter().filter(|_| !self.is_request()).find_map(|place| {
            let came = request.within(place).find(|at| at.is_receive() && at.tunnel().is_none())?;
            let (went, out) = self.way_out(place)?;
            let namespace = self.namespace(place)?;
            let way_in = namespace.ip_link(came.seen.device.index)?;
            (namespace.ip_link(out.index)?.index != way_in.index).then(|| {
                let there = self.place(place);
                (
                    went,
                    format!(
                        "the request came into {there} by {}, and the reply left by {}",
                        way_in.name, out.name
                    ),
                )
            })
        })
    }

    pub fn difference_from_working_flow(&self) -> Option<String> {
        let own = FlowSummary::of(self.flow).filter(|_| self.is_request())?;
        let (asked, way) = (own.asked, Passage::all_of(self.trip));
        let is_like = |other: &FlowSummary| {
            other.id != own.id
                && other.asked.dst == asked.dst
                && own.began - other.began <= LATELY
                && (other.protocol == own.protocol || other.asked.src.ip() == asked.src.ip())
        };
        self.history.working(is_like).into_iter().find_map(|other| {
            let difference = way.iter().find_map(|mine| {
                let theirs = other.way.iter().find(|it| it.place == mine.place)?;
                Some((mine.place, self.first_difference(mine, theirs)?))
            });
            let (place, words) = difference?;
            Some(format!(
                "{} {} works, and first differs in {}: {words}",
                other.protocol,
                other.asked,
                self.place(place)
            ))
        })
    }

    /// In the order in which the kernel decides these.
    fn first_difference(&self, mine: &Passage, theirs: &Passage) -> Option<String> {
        let name = |device| self.device_name(mine.place, device);
        let is_pods = |device: Option<u32>| {
            let link = device.and_then(|index| self.facts.store.namespace(mine.place)?.link(index));
            link.is_some_and(|link| link.leads_to_pod())
        };
        let translation = |it: &Passage| {
            it.translated_to.map_or("not translated".into(), |to| format!("translated to {to}"))
        };
        let source = |it: &Passage| {
            it.masqueraded_as.map_or("kept its source".into(), |to| format!("left as {to}"))
        };
        let is_stopped = mine.out.is_none() && theirs.out.is_some();
        let differs = |a: Option<u32>, b| a != b && !(is_pods(a) && is_pods(b));
        Some(if mine.came.is_some() && theirs.came.is_some() && differs(mine.came, theirs.came) {
            format!("it came in by {}, and this one by {}", name(theirs.came), name(mine.came))
        } else if !is_stopped && mine.mark != theirs.mark {
            format!("its mark was {:#x}, and this one's {:#x}", theirs.mark, mine.mark)
        } else if mine.translated_to != theirs.translated_to
            && (mine.translated_to.is_some() || !is_stopped)
        {
            format!("it was {}, and this one {}", translation(theirs), translation(mine))
        } else if is_stopped {
            format!("it left by {}, and this one did not leave", name(theirs.out))
        } else if theirs.out.is_some() && differs(mine.out, theirs.out) {
            format!("it left by {}, and this one by {}", name(theirs.out), name(mine.out))
        } else if mine.masqueraded_as != theirs.masqueraded_as {
            format!("it {}, and this one {}", source(theirs), source(mine))
        } else {
            return None;
        })
    }
}
