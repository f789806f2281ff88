//! With the default timeout, a slow answer in a capture is never called missing.

use crate::build::*;
use crate::command::run;

const CLIENT: &str = "10.0.0.1:4000";

/// The outcomes and the exit status. The packets are at so many milliseconds.
fn judged(packets: Vec<(u64, Vec<u8>)>) -> (Vec<String>, i32) {
    let folder = tempfile::tempdir().unwrap();
    let packets: Vec<_> = packets.into_iter().map(|(ms, it)| (EPOCH + ms * MILLI, it)).collect();
    let input = save(&folder, "in", &pcap(&packets));
    let text = run(&[&input], &[]).stdout;
    assert!(!text.contains("never answered"), "{text}");
    let output = run(&[&input], &["--json", "--host=10.0.0.1"]);
    (output.outcomes(), output.status)
}

#[test]
fn a_lookup_that_is_answered_after_a_retry_or_after_eight_seconds_is_slow() {
    let server = "10.0.0.2:53";
    let asked = (0, query(CLIENT, server, 1, 64));
    let again = (1000, udp(CLIENT, server, 9, 64, &dns(1, false, "db.example")));
    let answered = |ms| (ms, answer(server, CLIENT, 1, 64));
    for packets in [vec![asked.clone(), again, answered(1500)], vec![asked, answered(8000)]] {
        assert_eq!(judged(packets), (vec!["degraded slow-reply".into()], 0));
    }
}

#[test]
fn a_request_that_is_answered_after_eight_seconds_is_ok() {
    let server = "10.0.0.2:80";
    let mut accepted = tcp(server, CLIENT, 500, Some(8), b"");
    accepted[20 + 13] |= events::packet::Tcp::SYN;
    let packets = vec![
        (0, tcp(CLIENT, server, 7, None, b"")),
        (1, accepted),
        (2, tcp(CLIENT, server, 8, Some(501), b"GET / HTTP/1.1\r\n\r\n")),
        (3, tcp(server, CLIENT, 501, Some(26), b"")),
        (8000, tcp(server, CLIENT, 501, Some(26), b"HTTP/1.1 200 OK\r\n\r\n")),
        (8001, tcp(CLIENT, server, 26, Some(520), b"")),
    ];
    assert_eq!(judged(packets), (vec!["ok".into()], 0));
}
