//! Verdicts of flows, from streams that are made up or damaged.

use engine::report::{Report, Verdict};
use engine::{Analysis, Options, Update};
use events::recording::{Progress, Replay};
use events::stream::Loss;
use events::{Entry, Event, Record};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::build::{EPOCH, MILLI, SECOND, answer, entry, query, seen, start, tcp};
use super::terminal::fixtures;

const SERVICE: &str = "10.96.0.10:53";

fn reports(entries: &[Entry]) -> Vec<Report> {
    let mut analysis = Analysis::new(Options::default());
    entries.iter().for_each(|entry| _ = analysis.push(entry));
    let concluded =
        std::iter::from_fn(|| analysis.next_update()).filter_map(|update| match update {
            Update::Final(report) => Some(*report),
            _ => None,
        });
    concluded.collect()
}

/// A capture at a client, which lasts `seconds` and holds these packets at these milliseconds.
fn capture(seconds: u64, packets: Vec<(u64, Event, Vec<u8>)>) -> Vec<Entry> {
    let packets = packets
        .into_iter()
        .map(|(at, event, packet)| entry(EPOCH + at * MILLI, seen(event, packet)));
    let ticks = (1..seconds * 20).map(|tick| entry(EPOCH + tick * 50 * MILLI, Record::Tick));
    let mut entries = vec![entry(EPOCH, start("client"))];
    entries.extend(packets.chain(ticks));
    entries.sort_by_key(|entry| entry.time);
    entries.push(entry(EPOCH + seconds * SECOND, Record::End));
    entries
}

fn outcome(report: &Report) -> (Verdict, Option<&str>) {
    (report.verdict, report.findings.first().map(|finding| finding.cause))
}

#[derive(Clone, Copy, Debug)]
enum Fate {
    Answered,
    AnsweredOnRetry,
    WrongSource,
    Unanswered,
    Connected,
}

impl Fate {
    fn packets(self, number: u16, at: u64) -> Vec<(u64, Event, Vec<u8>)> {
        use Event::{Receive, Transmit};
        // Pairs of questions share a socket, as A and AAAA do.
        let client = &format!("10.244.1.3:{}", 40_000 + number / 2);
        let ask = |after| (at + after, Transmit, query(client, SERVICE, number, 64));
        let reply = |after, from| (at + after, Receive, answer(from, client, number, 63));
        let (own, seq) = (&format!("10.244.1.3:{}", 50_000 + number), u32::from(number) << 20);
        match self {
            Self::Answered => vec![ask(0), reply(2, SERVICE)],
            Self::AnsweredOnRetry => vec![ask(0), ask(5000), reply(5002, SERVICE)],
            Self::WrongSource => vec![ask(0), reply(2, "10.244.1.2:53")],
            Self::Unanswered => vec![ask(0), ask(2000)],
            Self::Connected => vec![
                (at, Transmit, tcp(own, SERVICE, seq, None, &[])),
                (at + 1, Receive, tcp(SERVICE, own, 7, Some(seq + 1), &[])),
            ],
        }
    }

    fn outcome(self) -> (Verdict, Option<&'static str>) {
        match self {
            Self::Answered | Self::Connected => (Verdict::Ok, None),
            Self::AnsweredOnRetry => (Verdict::Degraded, Some("no-reply")),
            Self::WrongSource => (Verdict::Failed, Some("reply-wrong-source")),
            Self::Unanswered => (Verdict::Failed, Some("no-reply")),
        }
    }
}

fn recorded() -> Vec<Vec<Entry>> {
    let read = |files: Vec<_>| {
        Replay::open(&files, &Progress::default()).unwrap().map(Result::unwrap).collect()
    };
    fixtures().into_values().map(read).collect()
}

#[test]
fn a_trace_that_ends_before_the_answer_is_due_cannot_tell() {
    let reports = reports(&capture(3, Fate::Unanswered.packets(0, 0)));
    assert_eq!(reports.iter().map(outcome).collect::<Vec<_>>(), [(Verdict::Unknown, None)]);
}

#[test]
fn the_acknowledgement_of_another_connection_does_not_answer_a_syn() {
    const CLIENT: &str = "10.244.1.3:50000";
    for stray in [1 << 12, 1 << 30, 3 << 30] {
        let syn = |at| (at, Event::Transmit, tcp(CLIENT, SERVICE, 100, None, &[]));
        let ack = |at, number| (at, Event::Receive, tcp(SERVICE, CLIENT, 7, Some(number), &[]));
        let verdicts =
            |packets| Vec::from_iter(reports(&capture(7, packets)).iter().map(|it| it.verdict));
        let unanswered = vec![syn(0), ack(1, stray), syn(1000)];
        let delayed = [unanswered.clone(), vec![ack(1001, 101)]].concat();
        assert_eq!(verdicts(unanswered), [Verdict::Failed], "{stray}");
        assert_eq!(verdicts(delayed), [Verdict::Degraded], "{stray}");
    }
}

#[test]
fn lost_events_make_only_the_flows_that_they_touch_unknown() {
    let mut entries = capture(
        7,
        [0, 2].into_iter().flat_map(|n| Fate::Unanswered.packets(n * 2, 0).split_off(1)).collect(),
    );
    let loss = Loss { events: 1, ports: Some(vec![53, 40_002]), ..Loss::default() };
    let at = entries.iter().position(|entry| entry.time.0 > EPOCH + 2010 * MILLI).unwrap();
    entries.insert(at, entry(EPOCH + 2010 * MILLI, Record::from(loss)));
    let mut reports = reports(&entries);
    reports.sort_by_key(|report| report.client);
    let verdicts: Vec<_> =
        reports.iter().map(|report| (report.client.port(), report.verdict)).collect();
    assert_eq!(verdicts, [(40_000, Verdict::Failed), (40_002, Verdict::Unknown)]);
}

#[test]
fn in_a_flood_every_flow_keeps_its_own_verdict() {
    const FLOOD: u16 = 15_000;
    let flood = (1..=FLOOD).map(|number| {
        let client = format!("10.244.2.{}:{number}", number % 200);
        (1000 + u64::from(number) / 10, Event::Transmit, query(&client, SERVICE, number, 64))
    });
    let reports =
        reports(&capture(9, Fate::WrongSource.packets(0, 0).into_iter().chain(flood).collect()));
    let count = |wanted| reports.iter().filter(|report| outcome(report) == wanted).count();
    assert_eq!(count(Fate::WrongSource.outcome()), 1);
    assert_eq!(count(Fate::Unanswered.outcome()), usize::from(FLOOD));
}

/// Each claims no more than what was seen.
const LESSER: [&str; 7] = [
    "reply-wrong-source",
    "netfilter-drop",
    "packet-dropped",
    "bad-checksum",
    "refused",
    "no-reply",
    "left-node-unanswered",
];

fn causes(entries: &[Entry]) -> Vec<&'static str> {
    reports(entries).iter().filter_map(|report| Some(report.findings.first()?.cause)).collect()
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1), cases: 64, failure_persistence: None, ..ProptestConfig::default()
    })]

    #[test]
    fn flows_get_their_own_verdicts_however_they_interleave(
        flows in prop::collection::vec((prop::sample::select(vec![
            Fate::Answered, Fate::AnsweredOnRetry, Fate::WrongSource, Fate::Unanswered, Fate::Connected,
        ]), 0..3000_u64), 1..40)
    ) {
        // Each asks for a name of its own, or one would be another's retry.
        let own_name = |(number, (at, event, mut packet)): (u16, (u64, Event, Vec<u8>))| {
            if let Some(label) = packet.windows(3).position(|bytes| bytes == b"\x02db") {
                packet[label + 1..label + 3].copy_from_slice(format!("{number:02}").as_bytes());
            }
            (at, event, packet)
        };
        let numbered = (0..).zip(&flows);
        let packets = numbered.clone().flat_map(|(n, (fate, at))| fate.packets(n, *at).into_iter().map(move |it| (n, it)));
        let reports = reports(&capture(10, packets.map(own_name).collect()));
        prop_assert_eq!(reports.len(), flows.len());
        for (number, (fate, _)) in numbered {
            let is_own = |report: &&Report| match &report.dns {
                Some(dns) => dns.name.starts_with(&format!("{number:02}")),
                None => report.client.port() == 50_000 + number,
            };
            prop_assert_eq!(reports.iter().find(is_own).map(outcome), Some(fate.outcome()));
        }
    }

    #[test]
    fn a_gap_never_becomes_a_finding_and_takes_the_proof_from_one(gaps in prop::collection::vec(any::<bool>(), 7)) {
        for entries in recorded() {
            let whole = causes(&entries);
            let lose = |(entry, &is_lost): (Entry, _)| match entry.record {
                Record::Observation(_) if is_lost => Entry { record: Record::from(Loss::default()), ..entry },
                Record::Tick => Entry { record: Record::from(Loss::default()), ..entry },
                _ => entry,
            };
            let damaged: Vec<_> = entries.into_iter().zip(gaps.iter().cycle()).map(lose).collect();
            for report in reports(&damaged) {
                let Some(finding) = report.findings.first() else {
                    prop_assert_eq!(report.verdict, Verdict::Unknown);
                    continue;
                };
                let is_messenger = finding.rule.as_ref().is_some_and(|it| it.rule.matches_invalid);
                prop_assert!(whole.contains(&finding.cause) || LESSER.contains(&finding.cause) || is_messenger, "{finding:?}");
                prop_assert_eq!(finding.certainty.name(), "likely");
            }
        }
    }

    #[test]
    fn missing_facts_make_a_finding_lesser_and_never_another(gaps in prop::collection::vec(any::<bool>(), 11)) {
        for entries in recorded() {
            let whole = causes(&entries);
            let is_kept = |(entry, is_lost): &(Entry, &bool)| !(**is_lost && matches!(entry.record, Record::Fact(_)));
            let damaged = entries.into_iter().zip(gaps.iter().cycle()).filter(is_kept).map(|(entry, _)| entry);
            for finding in reports(&damaged.collect::<Vec<_>>()).iter().flat_map(|it| &it.findings) {
                prop_assert!(whole.contains(&finding.cause) || LESSER.contains(&finding.cause), "{finding:?}");
            }
        }
    }
}
