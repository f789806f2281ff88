//! Runs one base chain on a partly known packet.
//!
//! An undecided match goes both ways, and the two ways are merged again after the rule, keeping
//! what they agree on. So each chain is read once for each state in which it is entered, and
//! every rule that the real packet can have reached is among those visited.

use std::io;
use std::sync::Arc;

use compact_str::CompactString;
use foldhash::HashMap;

use super::field::{End, Field, Truth};
use super::nft::Reader;
use super::packet::{Packet, State};
use super::statement::{Entry, Lookup, Nat, NatRange, Statement, Verdict};
use super::table::{Base, Chain, Element, Set, Table, Value};
use events::rule::Action;

/// The kernel allows no loops, but chains read on both sides of a commit may form one.
const MAX_DEPTH: usize = 128;
const MAX_STATES: usize = 16;

/// A rule on the packet's way, with the map element that it chose.
#[derive(Clone, Debug)]
pub struct Step {
    pub chain: Arc<Chain>,
    pub index: usize,
    pub element: Option<(Arc<Set>, usize)>,
}

impl Step {
    pub fn entry(&self) -> &Entry {
        &self.chain.entries[self.index]
    }

    pub fn element(&self) -> Option<(&Set, &Element)> {
        self.element.as_ref().map(|(set, index)| (&**set, &set.elements[*index]))
    }
}

/// A rule, an element or a policy that can act on the packet.
#[derive(Clone, Debug)]
pub struct Hit<'a> {
    pub table: &'a Table,
    pub base: &'a Base,
    /// The jumps, and then the rule itself. Empty for the policy.
    pub trail: Vec<Step>,
    pub action: Action,
    pub to: NatRange,
    /// It acts on the packet whatever the undecided matches do.
    pub certain: bool,
}

impl Hit<'_> {
    pub fn entry(&self) -> Option<&Entry> {
        self.trail.last().map(Step::entry)
    }

    pub fn handle(&self) -> Option<u64> {
        self.entry()?.handle
    }
}

#[derive(Default)]
pub struct Outcome<'a> {
    pub hits: Vec<Hit<'a>>,
    /// The packet as it may leave the base chain: as it came, and after a NAT rule.
    pub passed: Vec<State>,
    pub translated: Vec<State>,
    /// The bits of the mark that a rule may have written.
    pub marked: u32,
    /// A verdict map could not be read, so hits may be missing.
    pub incomplete: bool,
}

/// Where the packet may go from a rule, other than out of the base chain.
#[derive(Default)]
struct Onward {
    next: Option<State>,
    returned: Option<State>,
}

fn merge(slot: &mut Option<State>, state: Option<State>) {
    *slot = match (*slot, state) {
        (Some(a), Some(b)) => Some(a.either(b)),
        (a, b) => a.or(b),
    };
}

/// Keeps a few states apart, and merges the rest.
pub fn include(states: &mut Vec<State>, state: State) {
    let state = State { certain: true, ..state };
    match states.len() {
        _ if states.contains(&state) => {}
        ..MAX_STATES => states.push(state),
        _ => states[MAX_STATES - 1] = states[MAX_STATES - 1].either(state),
    }
}

pub struct Walk<'a, 'w> {
    table: &'a Table,
    base: &'a Base,
    packet: &'w Packet<'w>,
    reader: &'w mut Reader,
    /// Go on past every verdict, to find each rule whose own matches and jumps fit the packet.
    exhaustive: bool,
    trail: Vec<Step>,
    /// How many ways out of the base chain were taken so far.
    exits: usize,
    /// The state in which a chain returns, and whether it has another way out.
    walked: HashMap<(CompactString, State), (Option<State>, bool)>,
    outcome: Outcome<'a>,
}

impl<'a, 'w> Walk<'a, 'w> {
    pub fn new(
        table: &'a Table,
        base: &'a Base,
        packet: &'w Packet<'w>,
        reader: &'w mut Reader,
        exhaustive: bool,
    ) -> Self {
        let (trail, walked, outcome) = Default::default();
        Self { table, base, packet, reader, exhaustive, trail, exits: 0, walked, outcome }
    }

    pub fn run(mut self, states: impl IntoIterator<Item = State>) -> io::Result<Outcome<'a>> {
        for state in states {
            match self.chain(&self.base.chain, state)? {
                Some(state) if self.base.drops => {
                    self.hit(Action::Drop, NatRange::default(), state)
                }
                Some(state) => self.pass(state),
                None => {}
            }
        }
        Ok(self.outcome)
    }

    /// The state in which the packet may come back from the chain.
    fn chain(&mut self, name: &str, entered: State) -> io::Result<Option<State>> {
        let key = (CompactString::from(name), entered);
        if let Some(&(returned, exits)) = self.walked.get(&key) {
            self.exits += usize::from(exits);
            return Ok(returned);
        }
        if self.trail.len() >= MAX_DEPTH {
            self.outcome.incomplete = true;
            return Ok(Some(entered));
        }
        let (chain, exits, depth) =
            (self.table.chain(name, self.reader)?, self.exits, self.trail.len());
        self.trail.push(Step { chain: chain.clone(), index: 0, element: None });
        let (mut current, mut returned) = (Some(entered), None);
        for (index, entry) in chain.entries.iter().enumerate() {
            let Some(state) = current else { break };
            self.trail[depth].index = index;
            let onward = self.rule(entry, state)?;
            merge(&mut returned, onward.returned);
            let certain = entered.certain && self.exits == exits && returned.is_none();
            current = onward
                .next
                .or(self.exhaustive.then_some(state))
                .map(|next| State { certain, ..next });
        }
        self.trail.pop();
        merge(&mut returned, current);
        let returned = returned
            .map(|state| State { certain: entered.certain && self.exits == exits, ..state });
        self.walked.insert(key, (returned, self.exits != exits));
        Ok(returned)
    }

    fn rule(&mut self, entry: &Entry, mut state: State) -> io::Result<Onward> {
        let mut onward = Onward::default();
        for statement in &entry.statements {
            let truth = self.truth(statement, &state)?;
            if truth != Truth::Yes {
                merge(&mut onward.next, Some(state));
                state.certain = false;
            }
            if truth == Truth::No || self.act(statement, &mut state, &mut onward)? {
                return Ok(onward);
            }
        }
        merge(&mut onward.next, Some(state));
        Ok(onward)
    }

    fn truth(&mut self, statement: &Statement, state: &State) -> io::Result<Truth> {
        Ok(match statement {
            Statement::Test(test) => test.on(self.packet.value(test.field, state)),
            Statement::Ports { end, ranges, negated } => {
                let ends = [End::Source, End::Destination].into_iter();
                let ends = ends.filter(|side| end.is_none_or(|end| end == *side));
                let ports = ends.map(|end| self.packet.value(Field::Port(end), state));
                let fits = ports.flat_map(|port| {
                    ranges.iter().map(move |&(low, high)| {
                        port.masked(0xffff).within(low.into(), high.into())
                    })
                });
                fits.max().unwrap_or(Truth::No).negated_if(*negated)
            }
            Statement::Member { lookup, negated } => {
                match self.table.set(&lookup.set, self.reader)? {
                    Some(set) => self.matching(lookup, &set, state).1.negated_if(*negated),
                    None => Truth::Maybe,
                }
            }
            Statement::Limit { .. } | Statement::Undecided(_) => Truth::Maybe,
            _ => Truth::Yes,
        })
    }

    /// Returns whether the statement ends the rule.
    fn act(
        &mut self,
        statement: &Statement,
        state: &mut State,
        onward: &mut Onward,
    ) -> io::Result<bool> {
        match statement {
            Statement::SetMark { keep, flip } => {
                self.outcome.marked |= !keep | flip;
                state.mark = state.mark.masked((*keep).into()).flipped((*flip).into());
            }
            Statement::LoadMark { bits, .. } => {
                self.outcome.marked |= bits;
                state.mark = state.mark.forgetting((*bits).into());
            }
            Statement::Notrack(_) => self.record(Action::Notrack, NatRange::default(), *state),
            Statement::Verdict(verdict) => self.verdict(verdict, *state, onward)?,
            Statement::VerdictMap(lookup) => {
                self.each_element(
                    lookup,
                    *state,
                    onward,
                    |walk, value, state, onward| match value {
                        Some(Value::Verdict(verdict)) => walk.verdict(verdict, state, onward),
                        _ => {
                            walk.outcome.incomplete = true;
                            Ok(())
                        }
                    },
                )?;
            }
            Statement::Reject(_) => self.hit(Action::Reject, NatRange::default(), *state),
            Statement::Nat(nat) => self.nat(nat, *state, onward)?,
            Statement::Queue(_) => self.hand_over(Action::Queue, *state),
            Statement::Proxy(_) => self.hand_over(Action::Proxy, *state),
            Statement::Divert(_) => self.pass(*state),
            _ => {}
        }
        use Statement::{Divert, Nat, Proxy, Queue, Reject, Verdict, VerdictMap};
        Ok(matches!(
            statement,
            Verdict(_) | VerdictMap(_) | Reject(_) | Nat(_) | Queue(_) | Proxy(_) | Divert(_)
        ))
    }

    fn verdict(&mut self, verdict: &Verdict, state: State, onward: &mut Onward) -> io::Result<()> {
        match verdict {
            Verdict::Accept => self.pass(state),
            Verdict::Drop => self.hit(Action::Drop, NatRange::default(), state),
            Verdict::Continue => merge(&mut onward.next, Some(state)),
            Verdict::Return => merge(&mut onward.returned, Some(state)),
            Verdict::Jump(chain) => merge(&mut onward.next, self.chain(chain, state)?),
            Verdict::Goto(chain) => merge(&mut onward.returned, self.chain(chain, state)?),
        }
        Ok(())
    }

    fn nat(&mut self, nat: &Nat, state: State, onward: &mut Onward) -> io::Result<()> {
        let translate = |walk: &mut Self, to: NatRange, state: State| {
            walk.hit(nat.action(), to, state);
            let moved =
                State { address: to.only_address(), port: to.only_port(state.port), ..state };
            include(
                &mut walk.outcome.translated,
                if nat.action() == Action::Dnat { moved } else { state },
            );
        };
        let Some(map) = &nat.map else {
            translate(self, nat.to, state);
            return Ok(());
        };
        self.each_element(&map.lookup, state, onward, |walk, value, state, _| {
            match value {
                Some(Value::Bytes(bytes)) => translate(walk, map.range(nat.to, bytes), state),
                _ => translate(walk, nat.to, state),
            }
            Ok(())
        })
    }

    /// Follows each element of a map that the packet can choose; once, with no value, if the map
    /// cannot be read.
    fn each_element(
        &mut self,
        lookup: &Lookup,
        state: State,
        onward: &mut Onward,
        follow: impl Fn(&mut Self, Option<&Value>, State, &mut Onward) -> io::Result<()>,
    ) -> io::Result<()> {
        let Some(set) = self.table.set(&lookup.set, self.reader)? else {
            merge(&mut onward.next, Some(state));
            return follow(self, None, State { certain: false, ..state }, onward);
        };
        let (chosen, found) = self.matching(lookup, &set, &state);
        if found != Truth::Yes {
            merge(&mut onward.next, Some(state));
        }
        let state =
            State { certain: state.certain && found == Truth::Yes && chosen.len() == 1, ..state };
        let depth = self.trail.len() - 1;
        for index in chosen {
            self.trail[depth].element = Some((set.clone(), index));
            follow(self, set.elements[index].value.as_ref(), state, onward)?;
        }
        self.trail[depth].element = None;
        Ok(())
    }

    /// The elements that can match, and whether one does.
    fn matching(&self, lookup: &Lookup, set: &Set, state: &State) -> (Vec<usize>, Truth) {
        if !lookup.covers(set.key_len) {
            return ((0..set.elements.len()).collect(), Truth::Maybe);
        }
        let values =
            lookup.key.iter().map(|part| self.packet.value(part.field, state).masked(part.mask));
        let values: Vec<_> = values.collect();
        let (mut chosen, mut found) = (Vec::new(), Truth::No);
        // The catch-all element is last, and has no parts that could fail.
        for (index, element) in set.elements.iter().enumerate() {
            let bounds = lookup.split(&element.key).zip(lookup.split(element.last_key()));
            let parts =
                bounds.zip(&values).map(|(((_, low), (_, high)), value)| value.within(low, high));
            let truth = parts.min().unwrap_or(Truth::Yes);
            if truth != Truth::No && found != Truth::Yes {
                chosen.push(index);
                found = truth;
            }
        }
        if let [part] = *lookup.key
            && let Field::Choice { modulus, .. } = part.field
            && chosen.len() >= modulus as usize
        {
            found = Truth::Yes;
        }
        (chosen, if set.volatile { Truth::Maybe } else { found })
    }

    fn pass(&mut self, state: State) {
        self.exits += 1;
        include(&mut self.outcome.passed, state);
    }

    /// The packet goes on unless a program outside the ruleset stops it.
    fn hand_over(&mut self, action: Action, state: State) {
        self.record(action, NatRange::default(), state);
        self.pass(state);
    }

    fn hit(&mut self, action: Action, to: NatRange, state: State) {
        self.exits += 1;
        self.record(action, to, state);
    }

    fn record(&mut self, action: Action, to: NatRange, State { certain, .. }: State) {
        let (table, base, trail) = (self.table, self.base, self.trail.clone());
        self.outcome.hits.push(Hit { table, base, trail, action, to, certain });
    }
}
