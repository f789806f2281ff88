//! What goes into a recording, and when.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use events::recording::{
    Keep, Membership, Progress, Recorder, RecorderOptions, Replay, SMALLEST_CAP, older_part,
};
use events::{Answer, Entry, Event, Fact, NodeId, Query, Record};
use tempfile::TempDir;

use crate::build::*;

struct Run {
    recorder: Recorder,
    path: PathBuf,
    now: u64,
    _folder: TempDir,
}

impl Run {
    fn new(keep: Keep, cap: Option<u64>) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("file");
        let options =
            RecorderOptions { cap, ..RecorderOptions::live(keep, Duration::from_secs(1)) };
        let recorder = Recorder::create(&path, options).unwrap();
        let mut run = Self { recorder, path, now: EPOCH, _folder: folder };
        run.push(start("a"));
        run
    }

    fn push(&mut self, record: Record) {
        self.recorder.push(entry(self.now, record), None).unwrap();
    }

    /// The flow's number is its DNS id.
    fn packet(&mut self, flow: u16, selected: bool) -> Entry {
        let packet = query("10.0.0.1:4000", "10.0.0.2:53", flow, 64);
        let entry = entry(self.now, seen(Event::Receive, packet));
        let membership = Membership {
            flow: flow.into(),
            label: flow.into(),
            is_reply: false,
            selected,
            has_failed: None,
        };
        self.recorder.push(entry.clone(), Some(membership)).unwrap();
        entry
    }

    fn wait(&mut self, millis: u64) {
        for _ in 0..millis / 100 {
            self.now += 100 * MILLI;
            self.push(Record::Tick);
        }
    }

    fn flows_on_disk(&self) -> Vec<u8> {
        let entries = read(&fs::read(&self.path).unwrap()).unwrap().0;
        observations(&entries).iter().map(|(_, seen)| seen.bytes[29]).collect()
    }

    fn text_on_disk(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.path).unwrap()).into_owned()
    }
}

#[test]
fn a_packet_is_on_disk_within_a_second() {
    let mut run = Run::new(Keep::Everything, None);
    run.packet(1, true);
    run.wait(900);
    assert_eq!(run.flows_on_disk(), [1]);
}

#[test]
fn a_prompt_finding_lands_on_its_packet_and_a_late_one_on_a_copy() {
    let mut run = Run::new(Keep::Everything, None);
    let (prompt, late) = (run.packet(1, true), run.packet(2, true));
    run.wait(200);
    run.recorder.annotate(1, "prompt \x1b[2J", Some(prompt)).unwrap();
    run.wait(5000);
    run.recorder.annotate(2, "late", Some(late)).unwrap();
    run.wait(1000);
    let text = run.text_on_disk();
    assert!(text.contains(r"flow 000000000001 request: in; prompt \u{1b}[2J"));
    assert!(text.contains("copy of an earlier packet; flow 000000000002; late"));
    assert_eq!((text.matches("copy of").count(), run.flows_on_disk()), (1, vec![1, 2]));
}

#[test]
fn only_selected_flows_are_written_however_late_they_are_selected() {
    let mut run = Run::new(Keep::SelectedFlows, None);
    (1..=3).for_each(|flow| _ = run.packet(flow, false));
    run.packet(1, true);
    run.wait(3000);
    run.packet(2, true);
    run.recorder.close(3, false, false).unwrap();
    run.wait(1000);
    assert_eq!(run.flows_on_disk(), [1, 1, 2, 2]);
}

#[test]
fn packets_that_could_not_be_held_count_as_lost() {
    let mut run = Run::new(Keep::FailedFlows, None);
    (0..300).for_each(|_| _ = run.packet(1, true));
    run.wait(10_000);
    run.recorder.close(1, true, true).unwrap();
    run.wait(1000);
    let entries = read(&fs::read(&run.path).unwrap()).unwrap().0;
    let lost = entries.iter().find_map(|entry| match &entry.record {
        Record::Loss(loss) => Some((loss.events as usize, loss.ports.clone())),
        _ => None,
    });
    assert_eq!(lost, Some((300 - observations(&entries).len(), Some(vec![53, 4000]))));
}

#[test]
fn a_quiet_hour_of_keeping_failures_takes_little_room() {
    let mut run = Run::new(Keep::FailedFlows, None);
    let setting = |value: u16| {
        let query = Query::Sysctl { netns: 1, path: "net/ipv4/ip_forward".into() };
        Record::Fact(Box::new(Fact { query, answer: Answer::Sysctl(Some(value.to_string())) }))
    };
    for flow in 0..3600 {
        run.packet(flow, true);
        run.push(setting(flow));
        run.wait(1000);
        run.recorder.close(flow.into(), true, false).unwrap();
    }
    assert!(fs::metadata(&run.path).unwrap().len() < 4000);

    run.packet(3600, true);
    run.recorder.close(3600, true, true).unwrap();
    run.wait(1000);
    let entries = read(&fs::read(&run.path).unwrap()).unwrap().0;
    let facts: Vec<_> = entries.iter().filter(|it| matches!(it.record, Record::Fact(_))).collect();
    assert_eq!((facts.len(), &facts[0].record), (1, &setting(3599)), "the latest is kept");
}

#[test]
fn rotated_parts_stay_within_the_cap_and_read_alone_or_as_one() {
    let mut run = Run::new(Keep::Everything, Some(SMALLEST_CAP));
    let query = Query::Sysctl { netns: 1, path: "net/ipv4/ip_forward".into() };
    let fact = Record::Fact(Box::new(Fact { query, answer: Answer::Sysctl(None) }));
    run.push(fact.clone());
    let parts = [run.path.clone(), older_part(&run.path)];
    for flow in 0..2000 {
        run.packet(flow, true);
        run.wait(100);
        let size: u64 = parts.iter().flat_map(fs::metadata).map(|file| file.len()).sum();
        assert!(size <= SMALLEST_CAP);
    }
    run.push(Record::End);
    run.recorder.finish().unwrap();
    let (alone, warnings) = read(&fs::read(&parts[0]).unwrap()).unwrap();
    assert_eq!((&alone[0].record, &alone[1].record, warnings), (&start("a"), &fact, vec![]));

    let mut replay = Replay::open(&parts, &Progress::default()).unwrap();
    let both: Vec<_> = replay.by_ref().map(Result::unwrap).collect();
    let ids: Vec<_> = (observations(&both).iter())
        .map(|(_, seen)| u16::from_be_bytes([seen.bytes[28], seen.bytes[29]]))
        .collect();
    assert!(ids.len() > observations(&alone).len());
    assert_eq!((&ids, replay.take_warnings()), (&(ids[0]..2000).collect(), vec![]));
    assert_eq!(both.iter().filter(|entry| entry.record == fact).count(), 1);
}

#[test]
fn a_node_does_not_end_before_what_is_set_aside_of_it() {
    let mut run = Run::new(Keep::FailedFlows, None);
    run.packet(1, true);
    run.wait(10_000);
    run.push(Record::End);
    run.recorder.push(Entry { node: NodeId(1), ..entry(run.now, start("b")) }, None).unwrap();
    run.recorder.close(1, true, true).unwrap();
    run.recorder.finish().unwrap();
    assert_eq!(observations(&read(&fs::read(&run.path).unwrap()).unwrap().0).len(), 1);
}
