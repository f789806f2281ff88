//! Finds a flow's DNS question and answer, over UDP or TCP.

use crate::track::flow::Flow;
use crate::track::trip::{Role, Sighting};
use events::packet::{Body, Dns, Question};

/// The DNS message that the packet starts, if it starts one.
pub fn message(sighting: &Sighting) -> Option<&[u8]> {
    let payload = sighting.seen.bytes.get(sighting.packet.payload_offset..)?;
    let Body::Tcp(_) = sighting.packet.body else { return sighting.packet.dns().map(|_| payload) };
    // Over TCP a length comes first, which some clients send in a segment of its own.
    let (length, rest) = payload.split_first_chunk()?;
    let has_length = u32::from(u16::from_be_bytes(*length)) + 2 >= sighting.packet.payload_length;
    let readings = [has_length.then_some(rest), Some(payload), Some(rest)];
    readings.into_iter().flatten().find(|bytes| Dns::parse(bytes).is_some())
}

pub fn question(sighting: &Sighting) -> Option<Question> {
    message(sighting).and_then(Question::parse)
}

pub fn note(flow: &mut Flow, role: Role, sighting: &Sighting) {
    if !flow.is_dns {
        return;
    }
    if flow.question.is_none() {
        flow.question = question(sighting);
    }
    if role == Role::Reply && flow.answer.is_none() {
        let asked = || flow.trips_of(Role::Request).map(|it| it.first().packet.dns());
        let is_awaited = |own: &Dns| {
            asked().next().is_none() || asked().any(|it| it.is_none_or(|it| it.id == own.id))
        };
        let header = message(sighting).and_then(Dns::parse).filter(|dns| dns.is_response);
        flow.answer = header.filter(is_awaited).map(|header| (header, sighting.time));
    }
}
