//! Recordings that are merged while they are made.

use std::io::{Cursor, PipeWriter};
use std::time::Duration;

use events::recording::{LiveItem, LiveMerge, Streams, Writer};
use events::{Entry, NodeId, Record};

use crate::build::*;
use crate::merge::{exchanges, skewed};

const PATIENCE: Duration = Duration::from_secs(3);

/// A node whose stream the test writes, entry by entry.
struct Node(Writer<PipeWriter>);

impl Node {
    fn join(streams: &Streams, node: u16, name: &str) -> Self {
        let (reader, writer) = std::io::pipe().unwrap();
        streams.add(NodeId(node), name, reader);
        Self(Writer::new(writer).unwrap())
    }

    fn send(&mut self, entry: Entry) {
        self.0.write(&entry, "").unwrap();
        self.0.flush().unwrap();
    }
}

fn describe(item: LiveItem) -> String {
    match item {
        LiveItem::Entry(Entry { node, time, record }) => {
            let kind = format!("{record:?}");
            let seconds = (time.0 - EPOCH) / SECOND;
            format!("{} {} {seconds}", node.0, kind.split('(').next().unwrap())
        }
        LiveItem::Notice(text) | LiveItem::Broken(text) => text,
    }
}

#[test]
fn the_rest_go_on_without_a_stream_that_lags_or_breaks() {
    let (streams, merge) = LiveMerge::new(PATIENCE);
    let mut items = merge.map(describe);
    let mut expect = |text: &str| assert!(items.any(|item| item.contains(text)), "no {text}");
    let (mut a, mut b) = (Node::join(&streams, 0, "a"), Node::join(&streams, 1, "b"));
    streams.add(NodeId(2), "c", Cursor::new("exec failed"));
    drop(streams);
    expect("c: it is text");
    a.send(entry(EPOCH, start("a")));
    expect("0 Start");
    b.send(entry(EPOCH, start("b")));
    expect("1 Start");
    (1..=10).for_each(|seconds| a.send(entry(EPOCH + seconds * SECOND, Record::Tick)));
    expect("b: it lags");
    expect("1 End");
    expect("0 Tick 9");
    (1..=11).for_each(|seconds| b.send(entry(EPOCH + seconds * SECOND, Record::Tick)));
    expect("b: it has caught up");
    expect("1 Start");
    drop(b);
    expect("b: it was cut short");
    a.send(entry(EPOCH + 12 * SECOND, Record::End));
    expect("0 End 12");
    assert_eq!(items.next(), None);
}

#[test]
fn a_skewed_stream_is_put_in_causal_order() {
    let [a, b] = exchanges("10.0.1.1:4000", "10.0.2.1:53", 1..9);
    let (streams, mut merge) = LiveMerge::new(PATIENCE);
    let mut nodes = Vec::new();
    for (id, capture) in [(0, a), (1, skewed(b, 300 * SECOND as i64))] {
        let mut entries = read(&pcap(&capture)).unwrap().0.into_iter();
        let mut node = Node::join(&streams, id, "node");
        node.send(entries.next().unwrap());
        assert!(matches!(merge.next(), Some(LiveItem::Entry(_))));
        nodes.push((node, entries));
    }
    drop(streams);
    for (mut node, entries) in nodes {
        entries.for_each(|entry| node.send(entry));
    }
    let order: Vec<_> = merge
        .filter_map(|item| match item {
            LiveItem::Entry(Entry { node, record: Record::Observation(_), .. }) => Some(node.0),
            _ => None,
        })
        .collect();
    assert_eq!(order, [0, 1, 1, 0].repeat(8));
}
