//! An outage is counted however many flows wait at once, and a healthy crowd is not taken for one.

use std::fs;

use tempfile::TempDir;

use crate::build::*;
use crate::command::{Output, shell};

const SERVER: &str = "10.96.0.10:53";

/// Lookups at a steady rate, each answered after `delay` if there is one. A last one, long after,
/// shows that the capture went on.
fn lookups(per_second: u64, seconds: u64, delay: Option<u64>) -> TempDir {
    let mut packets = Vec::new();
    let mut look_up = |time, number: u64, delay: Option<u64>| {
        let (client, id) =
            (format!("10.1.0.{}:{}", number % 199, 1024 + number % 60_000), number as u16);
        let ip_id = (number % 65_521) as u16;
        packets.push((time, udp(&client, SERVER, ip_id, 64, &dns(id, false, "db.example"))));
        packets.extend(delay.map(|delay| (time + delay, answer(SERVER, &client, id, 64))));
    };
    let count = per_second * seconds;
    (0..count).for_each(|number| look_up(EPOCH + number * SECOND / per_second, number, delay));
    look_up(EPOCH + (seconds + 60) * SECOND, count, Some(MILLI));
    packets.sort_by_key(|&(time, _)| time);
    let folder = tempfile::tempdir().unwrap();
    save(&folder, "in", &pcap(&packets));
    folder
}

fn within_100_mb(folder: &TempDir, arguments: &str) -> Output {
    let script = format!(
        "/usr/bin/time -q -f %M -o peak $0 read --json {arguments} > out; s=$?; tail -n 1 out; exit $s"
    );
    let output = shell(folder.path(), &script);
    let peak = fs::read_to_string(folder.path().join("peak")).unwrap();
    assert!(peak.trim().parse::<u64>().unwrap() < 100_000, "{arguments} took {peak} kB");
    output
}

#[test]
#[ignore = "needs GNU time"]
fn twenty_thousand_unanswered_lookups_a_second_all_fail_and_are_all_saved() {
    let folder = lookups(20_000, 12, None);
    for arguments in ["in", "in --failed -w failed", "failed"] {
        let output = within_100_mb(&folder, arguments);
        let summary = output.summary();
        assert_eq!((output.status, &summary["failed"]), (1, &240_000.into()), "{summary}");
        let cause = &summary["causes"][0];
        assert_eq!((&cause["cause"], &cause["flows"]), (&"no-reply".into(), &240_000.into()));
        assert!(cause.to_string().contains(SERVER), "{cause}");
    }
}

#[test]
#[ignore = "needs GNU time"]
fn as_many_lookups_that_are_answered_are_all_ok_or_all_slow() {
    let folder = lookups(20_000, 6, Some(2 * SECOND));
    for (arguments, verdict, flows) in
        [("in --slow 3s", "ok", 120_001), ("in", "degraded", 120_000)]
    {
        let output = within_100_mb(&folder, arguments);
        assert_eq!(
            (output.status, &output.summary()[verdict]),
            (0, &flows.into()),
            "{}",
            output.stdout
        );
    }
}

#[test]
fn with_more_waiting_than_there_is_room_for_it_does_not_say_that_all_is_well() {
    let output = shell(lookups(100_000, 4, Some(4 * SECOND)).path(), "$0 read --json --failed in");
    let summary = output.summary();
    assert_eq!((output.status, &summary["inconclusive"]), (2, &"overload".into()), "{summary}");
    assert!(summary["failed"] == 0 && output.stderr.contains("unjudged"), "{}", output.stderr);
}

#[test]
#[ignore = "needs GNU time"]
fn one_name_that_one_socket_asks_for_again_and_again_counts_each_time() {
    let ask = |id: u16| (EPOCH + u64::from(id) * MILLI, query("10.1.0.1:4000", SERVER, id, 64));
    let later = (EPOCH + 60 * SECOND, udp("10.1.0.1:9", "10.1.0.2:9", 1, 64, b"tick"));
    let folder = tempfile::tempdir().unwrap();
    save(&folder, "in", &pcap(&(0..3000).map(ask).chain([later]).collect::<Vec<_>>()));
    assert_eq!(within_100_mb(&folder, "in").summary()["failed"], 3000);
}
