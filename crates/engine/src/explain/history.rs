//! A little about each recent flow, for the causes that show only across flows.

use std::collections::VecDeque;
use std::hash::BuildHasher;
use std::net::IpAddr;

use crate::locate;
use crate::track::flow::{Flow, FlowId};
use events::packet::{Dns, Question};
use crate::track::trip::Sighting;
use events::{NodeId, Protocol, Timestamp, Tuple};

const MOST_FLOWS: usize = 4096;

#[derive(Clone, Debug)]
pub struct FlowSummary {
    pub id: FlowId,
    pub began: Timestamp,
    pub protocol: Protocol,
    pub asked: Tuple,
    /// The request's addresses where it was last seen.
    pub sent: Tuple,
    /// The reply addresses of its conntrack entry, unless that died with the request.
    pub expected_reply: Option<Tuple>,
    pub was_answered: bool,
    /// The outer addresses of the tunnel that the request took.
    pub tunnel: Option<(IpAddr, IpAddr)>,
    /// Two nodes that both saw it, in no order: their clocks may be too close to tell.
    pub seen_by: Option<[NodeId; 2]>,
    pub question: Option<u64>,
    pub answer: Option<Dns>,
    pub answered_at: Option<Timestamp>,
    /// The question, if its answer was truncated.
    pub truncated: Option<Box<Question>>,
}

impl FlowSummary {
    pub fn of(flow: &Flow) -> Option<Self> {
        let request = flow.first_request()?;
        let first = request.first().node;
        let outer =
            request.sightings().iter().find_map(Sighting::tunnel).map(|tunnel| tunnel.tuple);
        Some(Self {
            id: flow.id,
            began: flow.began(),
            protocol: flow.protocol,
            asked: flow.asked(),
            sent: request.last().tuple(),
            expected_reply: request
                .sightings()
                .iter()
                .rev()
                .find_map(Sighting::conntrack)
                .filter(|it| it.is_confirmed() || request.fatal_drop().is_none())
                .map(|it| it.reply),
            was_answered: locate::is_answered(flow),
            tunnel: outer.map(|outer| (outer.src.ip(), outer.dst.ip())),
            seen_by: flow.sightings().find(|at| at.node != first).map(|other| [first, other.node]),
            question: question_hash(flow),
            answer: flow.answer.map(|(header, _)| header),
            answered_at: flow.answer.map(|(_, time)| time),
            truncated: flow
                .answer
                .filter(|(header, _)| header.truncated)
                .and_then(|_| flow.question.clone().map(Box::new)),
        })
    }
}

pub fn question_hash(flow: &Flow) -> Option<u64> {
    flow.question
        .as_ref()
        .map(|question| foldhash::quality::FixedState::default().hash_one(question))
}

#[derive(Default)]
pub struct History {
    summaries: VecDeque<FlowSummary>,
}

impl History {
    /// A flow may be noted twice: when it is new, and when it has been answered.
    pub fn note(&mut self, summary: FlowSummary) {
        if self.summaries.len() == MOST_FLOWS {
            self.summaries.pop_front();
        }
        self.summaries.push_back(summary);
    }

    /// The other flows, the latest first.
    pub fn beside(&self, flow: &Flow) -> impl Iterator<Item = &FlowSummary> + Clone {
        let own = flow.id;
        self.summaries.iter().rev().filter(move |summary| summary.id != own)
    }
}
