//! Processors work on several packets at once, so their sightings come mixed in any order.

use std::collections::BTreeMap;

use events::recording::Writer;
use events::{Entry, Observation, Record};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use serde_json::Value;

use crate::build::*;
use crate::command::run;
use crate::fixtures::fixture;
use crate::seeded;

/// The IPv4 id or IPv6 flow label, which NAT leaves alone.
fn label(seen: &Observation) -> &[u8] {
    if seen.bytes[0] >> 4 == 4 { &seen.bytes[4..6] } else { &seen.bytes[1..4] }
}

/// Reorders the sightings, except those of one packet or in one namespace.
fn interleave(entries: &mut [Entry], choices: &[Index]) {
    let mut waiting: Vec<_> = observations(entries).into_iter().map(|it| it.1.clone()).collect();
    let slots = entries.iter_mut().filter(|entry| matches!(entry.record, Record::Observation(_)));
    for (slot, choice) in slots.zip(choices.iter().cycle()) {
        let is_ready = |&at: &usize| {
            let (own, earlier) = (&waiting[at], &waiting[..at]);
            earlier.iter().all(|other| other.netns != own.netns && label(other) != label(own))
        };
        let ready: Vec<_> = (0..waiting.len()).filter(is_ready).collect();
        slot.record = waiting.remove(*choice.get(&ready)).into();
    }
}

fn packets(flow: &Value) -> Vec<Vec<&Value>> {
    let mut packets = BTreeMap::<_, Vec<_>>::new();
    for step in flow["timeline"].as_array().unwrap() {
        packets.entry(step["packet"].as_u64()).or_default().push(step);
    }
    packets.into_values().collect()
}

proptest! {
    #![proptest_config(seeded(200))]

    /// One socket writes twice to each of two Services, and to the pod behind both.
    #[test]
    fn flows_that_nat_makes_alike_keep_their_own_packets(
        name in select(&["one-socket-bridged", "one-socket-routed-ipv6"]),
        choices in vec(any::<Index>(), 1..64),
    ) {
        let mut entries = read(&std::fs::read(&fixture(name)[0]).unwrap()).unwrap().0;
        interleave(&mut entries, &choices);
        let mut writer = Writer::new(Vec::new()).unwrap();
        entries.iter().for_each(|entry| writer.write(entry, "").unwrap());
        let folder = tempfile::tempdir().unwrap();
        let output = run(&[&save(&folder, "mixed", &writer.finish().unwrap())], &["--json"]);

        prop_assert_eq!(output.outcomes(), ["ok"; 3]);
        for flow in output.flows() {
            let ends = |steps: &Vec<&Value>| {
                [steps[0], steps[steps.len() - 1]].map(|step| step["event"].clone())
            };
            let ends: Vec<_> = packets(&flow).iter().map(ends).collect();
            prop_assert_eq!(ends, [["out", "delivered"]; 4], "to {}", flow["target"]);
        }
    }
}
