//! Decides which entries go into a recording, and when.
//!
//! Entries wait in one queue, in order, so that a packet's comment can hold a finding that
//! comes soon after it, and so that flows nobody asked for can be left out. A packet whose flow
//! is still undecided when its turn comes is set aside, and written late if the flow is wanted
//! after all.

use std::collections::VecDeque;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;

use super::output::Output;
use super::{Existing, Moved};
use crate::select::Selection;
use crate::stream::Loss;
use crate::text::printable;
use crate::{Entry, Record, Timestamp};

const MOST_QUEUED: usize = 32_000;
/// A packet that will be written anyway waits only for its comment, which is worth less memory.
const MOST_QUEUED_FOR_A_COMMENT: usize = 8000;
/// With the queue, as many packets as the analysis holds for its open flows.
const MOST_SET_ASIDE: usize = 32_000;
const MOST_SET_ASIDE_OF_A_FLOW: usize = 256;
const FLUSH_EVERY: Duration = Duration::from_millis(200);

#[derive(Clone, Copy, PartialEq)]
pub enum Keep {
    Everything,
    SelectedFlows,
    FailedFlows,
}

pub struct RecorderOptions {
    pub keep: Keep,
    /// How long, in the stream's time, a packet waits for its flow's verdict.
    pub hold: Duration,
    /// Keep only what a capture on these devices would hold: `DEVICE` or `PLACE:DEVICE`.
    pub devices: Vec<String>,
    /// Cut packets as [`Packet::kept_length`](crate::Packet::kept_length) says.
    pub snaplen: Option<usize>,
    /// Rotate to stay within this many bytes.
    pub cap: Option<u64>,
    pub existing: Existing,
    /// Go on with a rotating recording that an earlier run made with these selectors.
    pub carries_on: Option<Selection>,
}

impl RecorderOptions {
    /// Packets reach the file within a second, unless they must await their flow's timeout.
    pub fn live(keep: Keep, timeout: Duration) -> Self {
        let waiting = Self::replay(keep, timeout);
        let hold =
            if keep == Keep::FailedFlows { waiting.hold } else { Duration::from_millis(500) };
        Self { hold, ..waiting }
    }

    /// Packets await their flow's timeout, so that their comments can hold its finding.
    pub fn replay(keep: Keep, timeout: Duration) -> Self {
        let hold = timeout.saturating_add(Duration::from_secs(2));
        Self {
            keep,
            hold,
            devices: Vec::new(),
            snaplen: None,
            cap: None,
            existing: Existing::default(),
            carries_on: None,
        }
    }
}

/// An observation's part in a flow.
#[derive(Clone, Copy)]
pub struct Membership {
    pub flow: u64,
    /// The id that users know it by.
    pub label: u64,
    pub is_reply: bool,
    pub selected: bool,
    /// The flow has been closed already, as a failed one or not.
    pub has_failed: Option<bool>,
}

pub struct Recorder {
    options: RecorderOptions,
    output: Output,
    queue: VecDeque<(Entry, Option<Membership>)>,
    flows: HashMap<u64, Flow>,
    set_aside: usize,
    ends: Vec<Entry>,
    now: Timestamp,
    flushed: Timestamp,
}

#[derive(Default)]
struct Flow {
    wanted: bool,
    closed: bool,
    queued: u32,
    /// The time of its last packet that has left the queue.
    released: Option<Timestamp>,
    finding: Option<Box<str>>,
    label: u64,
    set_aside: Vec<(Entry, Option<Membership>)>,
    /// Stands for the packets that there was no room to set aside.
    loss: Option<Box<Entry>>,
}

impl Flow {
    fn catch_up(&mut self, output: &mut Output) -> io::Result<()> {
        for (entry, membership) in std::mem::take(&mut self.set_aside) {
            output.write(&entry, membership, self.finding.as_deref())?;
        }
        self.loss.take().map_or(Ok(()), |loss| output.write(&loss, None, None))
    }

    fn lose(&mut self, entry: &Entry) {
        let stand_in = self.loss.get_or_insert_with(|| {
            let ports = match &entry.record {
                Record::Observation(seen) => seen.packet(),
                _ => None,
            }
            .map(|packet| [packet.tuple.src.port(), packet.tuple.dst.port()])
            .map(|[src, dst]| vec![src.min(dst), src.max(dst)]);
            Box::new(Entry { record: Record::from(Loss { ports, ..Loss::default() }), ..*entry })
        });
        if let Record::Loss(loss) = &mut stand_in.record {
            loss.events += 1;
            loss.within += entry.time - stand_in.time;
            stand_in.time = stand_in.time.max(entry.time);
        }
    }
}

impl Recorder {
    /// `-` is standard output.
    pub fn create(path: &Path, options: RecorderOptions) -> io::Result<Self> {
        let output = Output::create(path, &options)?;
        Ok(Self {
            options,
            output,
            queue: VecDeque::new(),
            flows: HashMap::default(),
            set_aside: 0,
            ends: Vec::new(),
            now: Timestamp(0),
            flushed: Timestamp(0),
        })
    }

    /// What had the recording's names before it.
    pub fn moved(&self) -> &[Moved] {
        &self.output.moved
    }

    /// Takes the next entry of the stream, after the analysis has seen it.
    pub fn push(&mut self, mut entry: Entry, membership: Option<Membership>) -> io::Result<()> {
        let is_packet = matches!(entry.record, Record::Observation(_));
        // Before time moves on, since the findings that this entry brings are still to be told.
        if !is_packet || self.queue.len() > MOST_QUEUED_FOR_A_COMMENT {
            self.release(self.options.hold)?;
        }
        self.now = self.now.max(entry.time);
        self.narrow(&mut entry);
        let is_wanted = |it: &Membership| self.options.keep == Keep::Everything || it.selected;
        let membership = membership.filter(|it| is_wanted(it) || !is_encrypted_drop(&entry));
        if let Some(membership) = membership {
            let flow = self.flows.entry(membership.flow).or_default();
            (flow.queued, flow.label) = (flow.queued + 1, membership.label);
            flow.wanted |= match self.options.keep {
                Keep::Everything => true,
                Keep::SelectedFlows => membership.selected,
                Keep::FailedFlows => membership.has_failed == Some(true),
            };
            flow.closed |= membership.has_failed.is_some();
        }
        let is_start = matches!(entry.record, Record::Start(_));
        if !is_packet {
            self.output.learn_names(&entry);
        }
        self.queue.push_back((entry, membership));
        if is_start {
            self.release(self.options.hold)?;
        }
        if !is_packet && (is_start || self.now - self.flushed >= FLUSH_EVERY) {
            self.flushed = self.now;
            self.output.flush()?;
        }
        Ok(())
    }

    /// Puts a finding on the flow's waiting packets, and on a copy of the culprit if that has gone.
    pub fn annotate(&mut self, id: u64, finding: &str, culprit: Option<Entry>) -> io::Result<()> {
        let Some(flow) = self.flows.get_mut(&id) else { return Ok(()) };
        let finding = printable(finding);
        if flow.finding.as_deref() == Some(&finding) {
            return Ok(());
        }
        flow.finding = Some(finding.as_ref().into());
        let has_gone = |culprit: &Entry| flow.released.is_some_and(|time| culprit.time <= time);
        if let Some(mut culprit) = culprit.filter(has_gone)
            && flow.wanted
            && flow.set_aside.is_empty()
            && self.output.takes(&culprit)
        {
            let comment = format!("flow {:012x}; {finding}", flow.label);
            self.narrow(&mut culprit);
            self.output.write_copy(culprit, &comment)?;
        }
        Ok(())
    }

    /// The flow is wanted, whatever its verdict will be.
    pub fn keep(&mut self, id: u64) {
        self.flows.entry(id).and_modify(|flow| flow.wanted = true);
    }

    /// Another flow, whose finding may need this one's packets, is wanted.
    pub fn keep_for_another(&mut self, id: u64, has_failed: bool) {
        if has_failed || self.options.keep != Keep::FailedFlows {
            self.keep(id);
        }
    }

    /// The flow has ended. One that was not selected is neither `reported` nor `failed`.
    pub fn close(&mut self, id: u64, reported: bool, failed: bool) -> io::Result<()> {
        let Some(flow) = self.flows.get_mut(&id) else { return Ok(()) };
        flow.closed = true;
        flow.wanted |= if self.options.keep == Keep::FailedFlows { failed } else { reported };
        self.set_aside -= flow.set_aside.len();
        if flow.wanted {
            flow.catch_up(&mut self.output)?;
        }
        flow.set_aside = Vec::new();
        if flow.queued == 0 {
            self.flows.remove(&id);
        }
        Ok(())
    }

    pub fn finish(mut self) -> io::Result<()> {
        self.release(Duration::ZERO)?;
        self.ends.iter().try_for_each(|end| self.output.write(end, None, None))?;
        self.output.finish()
    }

    fn narrow(&self, entry: &mut Entry) {
        match (&mut entry.record, self.options.snaplen) {
            (Record::Observation(seen), Some(snaplen)) if seen.bytes.len() > snaplen => {
                let packet = seen.packet();
                let kept = packet.map_or(usize::MAX, |it| it.kept_length(snaplen));
                if kept < seen.bytes.len() {
                    Arc::make_mut(seen).bytes.truncate(kept);
                }
            }
            // What happened elsewhere on the node is gone, so its absence must prove nothing.
            (Record::Start(start), _) if !self.options.devices.is_empty() => {
                start.coverage = Default::default();
            }
            _ => {}
        }
    }

    fn release(&mut self, hold: Duration) -> io::Result<()> {
        while let Some((entry, membership)) = self.queue.front() {
            let flow = membership.and_then(|membership| self.flows.get_mut(&membership.flow));
            let is_wanted = flow.as_ref().is_some_and(|flow| flow.wanted);
            let room = if is_wanted { MOST_QUEUED_FOR_A_COMMENT } else { MOST_QUEUED };
            let may_wait = self.now - entry.time < hold && self.queue.len() <= room;
            if may_wait && flow.as_ref().is_some_and(|flow| !flow.closed) {
                break;
            }
            let Some((flow, id)) = flow.zip(membership.map(|membership| membership.flow)) else {
                let (entry, _) = self.queue.pop_front().expect("the queue has a front");
                self.release_flowless(entry)?;
                continue;
            };
            flow.queued -= 1;
            flow.released = Some(entry.time);
            if flow.wanted {
                if !flow.set_aside.is_empty() || flow.loss.is_some() {
                    self.set_aside -= flow.set_aside.len();
                    flow.catch_up(&mut self.output)?;
                }
                self.output.write(entry, *membership, flow.finding.as_deref())?;
            }
            let front = self.queue.pop_front();
            if flow.closed && flow.queued == 0 {
                self.flows.remove(&id);
            } else if let Some(front) = front.filter(|_| !flow.wanted && !flow.closed) {
                let has_room = self.set_aside < MOST_SET_ASIDE;
                if has_room && flow.set_aside.len() < MOST_SET_ASIDE_OF_A_FLOW {
                    self.set_aside += 1;
                    flow.set_aside.push(front);
                } else {
                    flow.lose(&front.0);
                }
            }
        }
        Ok(())
    }

    fn release_flowless(&mut self, entry: Entry) -> io::Result<()> {
        match entry.record {
            Record::Observation(_)
                if self.options.keep != Keep::Everything && !is_encrypted_drop(&entry) =>
            {
                return Ok(());
            }
            // Another node's flow may yet want what is set aside of this node.
            Record::End if self.set_aside > 0 => {
                self.ends.push(entry);
                return Ok(());
            }
            Record::Start(_) => {
                for end in self.ends.extract_if(.., |end| end.node == entry.node) {
                    self.output.write(&end, None, None)?;
                }
            }
            _ => {}
        }
        self.output.write(&entry, None, None)
    }
}

/// Only its sender's recording can tell whether it belongs to a wanted flow.
fn is_encrypted_drop(entry: &Entry) -> bool {
    let Record::Observation(seen) = &entry.record else { return false };
    matches!(seen.event, crate::Event::Drop(_)) && seen.packet().is_some_and(|it| it.seal.is_some())
}
