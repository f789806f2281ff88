//! Looks at one flow: judges it, has it diagnosed, and reports it when the time has come.

use std::hash::BuildHasher;
use std::time::Duration;

use super::{Analysis, Update};
use crate::diagnose::{Brief, Wanted, question_hash};
use crate::flow::judge::{self, Clock, Outcome};
use crate::model::flow::FlowId;
use crate::model::report::{Report, Verdict};
use crate::model::trip::Trip;
use crate::model::{Protocol, Timestamp};

/// How long a flow waits for one round of facts, and for how many rounds.
const FACT_PATIENCE: Duration = Duration::from_secs(3);
const MOST_ROUNDS: u8 = 40;
/// A long one-way stream would otherwise have the node read every second.
const LONGEST_ACQUITTAL: Duration = Duration::from_secs(60);
/// A failed flow's retries go on for long, with gaps that double.
const LINGER_FAILED: Duration = Duration::from_secs(70);
const LINGER_TCP: Duration = Duration::from_secs(2);
const LINGER: Duration = Duration::from_millis(300);
/// Resolvers give up on a question within this long.
const LAST_RETRY: Duration = Duration::from_secs(30);

impl Analysis {
    pub(super) fn note_in_history(&mut self, id: FlowId) {
        let Some(state) = self.states.get_mut(&id) else { return };
        // A recording leaves out what the selectors do, and must give the same findings.
        let is_recorded = state.selected || self.options.selection.is_default();
        if state.noted == Some(true) || state.linger.is_some() || !is_recorded {
            return;
        }
        let brief = self.tracker.flow(id).and_then(Brief::of);
        if let Some(brief) = brief.filter(|brief| state.noted != Some(brief.was_answered)) {
            state.noted = Some(brief.was_answered);
            self.history.note(brief);
        }
    }

    pub(super) fn review(&mut self, id: FlowId, now: Timestamp) {
        let Some(mut outcome) = self.outcome(id, now, false) else { return self.forget(id) };
        if let Some(wanted) = self.try_suspect(id, &mut outcome) {
            if self.waits_for(id, wanted, now) {
                return self.put_off(id, now + Duration::from_nanos(1));
            }
            let age = self.tracker.flow(id).map(|flow| now - flow.began()).unwrap_or_default();
            if let Some(state) =
                self.states.get_mut(&id).filter(|_| outcome.verdict != Verdict::Failed)
            {
                state.acquitted_until = now + (age / 4).min(LONGEST_ACQUITTAL);
            }
        }
        let Some(state) = self.states.get_mut(&id) else { return };
        (state.is_waiting, state.is_troubled) = (outcome.is_waiting, outcome.verdict.is_troubled());
        let is_early = outcome.is_evident && !state.was_shown;
        let lacks_finding = outcome.verdict == Verdict::Degraded && state.finding.is_none();
        if self.select_by_name(id, &outcome).is_some_and(|wanted| self.waits_for(id, wanted, now)) {
            return self.put_off(id, now + Duration::from_nanos(1));
        }
        if !self.is_reported(id, &outcome) {
            return match outcome.until {
                Some(until) => self.put_off(id, until),
                None => self.close(id, now, Update::Unselected(id)),
            };
        }
        if let Some(until) = outcome.until.filter(|_| !is_early && !lacks_finding) {
            return self.put_off(id, until);
        }
        let Some(report) = self.report_or_ask(id, &outcome, now) else {
            return self.put_off(id, now + Duration::from_nanos(1));
        };
        let Some(until) = outcome.until else {
            let update = self.unless_repeat(id, report, now);
            return self.close(id, now, update);
        };
        let began = self.troubled_trip(id, &outcome).map(Trip::began);
        if let Some(state) = self.states.get_mut(&id) {
            state.was_shown |= is_early;
            if is_early {
                self.updates.push(Update::Early(report));
            } else {
                state.finding = began.zip(report.findings.into_iter().next().map(Box::new));
            }
        }
        self.put_off(id, until);
    }

    /// Concludes the flow with what is known. `note` says why, if its verdict is then unknown.
    pub(super) fn end_flow(&mut self, id: FlowId, now: Timestamp, note: Option<&'static str>) {
        self.note_in_history(id);
        if let Some(mut outcome) = self.outcome(id, now, true) {
            self.try_suspect(id, &mut outcome);
            self.select_by_name(id, &outcome);
            outcome.note =
                outcome.note.map(|own| note.filter(|_| outcome.is_waiting).unwrap_or(own));
            let report =
                self.is_reported(id, &outcome).then(|| self.report(id, &outcome, true).0).flatten();
            let update =
                report.map_or(Update::Unselected(id), |report| self.unless_repeat(id, report, now));
            self.updates.push(update);
        }
        self.forget(id);
    }

    pub(super) fn ask_for_ending(&mut self, id: FlowId, now: Timestamp) {
        self.note_in_history(id);
        let Some(mut outcome) = self.outcome(id, now, true) else { return };
        let for_suspect = self.try_suspect(id, &mut outcome);
        let for_names = self.select_by_name(id, &outcome);
        let for_report = self.is_reported(id, &outcome).then(|| self.report(id, &outcome, false).1);
        let needed = [for_suspect, for_names, for_report]
            .into_iter()
            .flatten()
            .flat_map(|wanted| wanted.needed);
        needed.for_each(|query| self.queries.ask(query));
    }

    /// `None` for a flow that has been reported already.
    fn outcome(&self, id: FlowId, now: Timestamp, is_ending: bool) -> Option<Outcome> {
        self.states.get(&id).filter(|state| state.linger.is_none())?;
        let flow = self.tracker.flow(id)?;
        let mut outcome =
            judge::judge(flow, Clock { now, timeout: self.options.timeout, is_ending });
        self.losses.discount(flow, &mut outcome);
        Some(outcome)
    }

    fn is_reported(&self, id: FlowId, outcome: &Outcome) -> bool {
        self.states.get(&id).is_some_and(|state| state.selected || state.was_shown)
            || (self.options.selection.is_default() && outcome.verdict.is_troubled())
    }

    pub(super) fn troubled_trip(&self, id: FlowId, outcome: &Outcome) -> Option<&Trip> {
        self.tracker.flow(id)?.trips.get(outcome.trouble?.trip)
    }

    fn report_or_ask(
        &mut self,
        id: FlowId,
        outcome: &Outcome,
        now: Timestamp,
    ) -> Option<Box<Report>> {
        let (report, wanted) = self.report(id, outcome, false);
        if self.waits_for(id, wanted, now) {
            return None;
        }
        report.or_else(|| self.report(id, outcome, true).0)
    }

    /// Asks for the facts. Returns whether some are needed, and are still worth waiting for.
    fn waits_for(&mut self, id: FlowId, Wanted { needed, aging }: Wanted, now: Timestamp) -> bool {
        let which = foldhash::quality::FixedState::default().hash_one(&needed);
        let (is_complete, needs_api) =
            (needed.is_empty(), needed.iter().any(|it| it.1.is_for_api()));
        needed.into_iter().chain(aging).for_each(|query| self.queries.ask(query));
        let Some(state) = self.states.get_mut(&id) else { return false };
        let (since, _, rounds) = match state.asked.take() {
            _ if is_complete => return false,
            Some(asked) if asked.1 == which => asked,
            earlier => (now, which, earlier.map_or(0, |(.., rounds)| rounds) + 1),
        };
        let since = if needs_api { since.max(self.api_ready_at) } else { since };
        let waits = now - since < FACT_PATIENCE && rounds < MOST_ROUNDS;
        if waits {
            (state.asked, state.is_waiting) = (Some((since, which, rounds)), true);
        }
        waits
    }

    /// A retry that comes after its question has been reported as failed, and fails the same way,
    /// is not news.
    fn unless_repeat(&mut self, id: FlowId, report: Box<Report>, now: Timestamp) -> Update {
        let failure = report.findings.first().filter(|_| report.verdict == Verdict::Failed);
        let key = self.tracker.flow(id).filter(|_| failure.is_some()).and_then(|flow| {
            let asked = (
                report.client.ip(),
                report.target,
                flow.origin().packet.dns()?.id,
                question_hash(flow)?,
            );
            Some(foldhash::quality::FixedState::default().hash_one(asked))
        });
        let Some((key, cause)) = key.zip(failure.map(|finding| finding.cause)) else {
            return Update::Final(report);
        };
        let is_repeat = |&(earlier, began): &(&str, Timestamp)| {
            earlier == cause && (self.options.timeout..LAST_RETRY).contains(&(report.time - began))
        };
        if self.given_up.get(&key).is_some_and(is_repeat) {
            return Update::Unselected(id);
        }
        if now - report.time >= self.options.timeout && self.given_up.len() < super::MOST_FLOWS {
            self.given_up.insert(key, (cause, report.time));
        }
        Update::Final(report)
    }

    fn close(&mut self, id: FlowId, now: Timestamp, update: Update) {
        let is_tcp = self.tracker.flow(id).is_some_and(|flow| flow.protocol == Protocol::Tcp);
        let Some(state) = self.states.get_mut(&id) else { return };
        let linger = match &update {
            Update::Final(report) if report.verdict == Verdict::Failed => LINGER_FAILED,
            _ if is_tcp => LINGER_TCP,
            _ => LINGER,
        };
        (state.linger, state.is_waiting, state.is_troubled) =
            (Some(linger), false, linger == LINGER_FAILED);
        self.updates.push(update);
        self.tracker.close(id);
        self.put_off(id, now + linger);
    }

    fn forget(&mut self, id: FlowId) {
        self.states.remove(&id);
        self.tracker.remove(id);
    }
}
