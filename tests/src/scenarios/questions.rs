//! Each DNS question is a flow, however it travels, and its answer is shown.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener};
use std::time::Duration;

use anyhow::{Result, ensure};

use super::packets::crowded;
use super::prelude::*;
use crate::client::connect;
use crate::judge::Trace;
use crate::stage::sys;

pub fn add(all: &mut Catalogue) {
    all.add("question/many-over-tcp", &[BRIDGED], |lab| many_over_tcp(lab, 53));
    all.add("crowded/questions-on-another-port", &[ROUTED], |lab| {
        many_over_tcp(crowded(lab), 15053)
    });
    all.add("question/second-over-tcp-fails", &[ROUTED], |lab| second_over_tcp(lab, true));
    all.add("question/second-over-tcp-unanswered", &[ROUTED.ipv6()], |lab| {
        second_over_tcp(lab, false)
    });
    all.add("question/two-with-one-id", &[ROUTED, ROUTED.ipv6()], two_with_one_id);
    all.add("question/reply-is-no-dns", &[ROUTED], |lab| {
        unusable(lab, |_| b"hello".to_vec(), "no DNS message")
    });
    all.add("question/reply-about-another", &[ROUTED], |lab| {
        let renamed =
            |query: &[u8]| dns::error_reply(&[&query[..13], b"xx", &query[15..]].concat(), 0);
        unusable(lab, renamed, "another question")
    });
    all.add("question/answers-are-shown", &[BRIDGED], answers_are_shown);
}

fn framed(message: &[u8]) -> Vec<u8> {
    [&(message.len() as u16).to_be_bytes(), message].concat()
}

fn next_message(stream: &mut impl Read) -> Result<Vec<u8>> {
    let mut length = [0; 2];
    stream.read_exact(&mut length)?;
    let mut message = vec![0; u16::from_be_bytes(length).into()];
    stream.read_exact(&mut message)?;
    Ok(message)
}

fn answered(trace: &Trace) -> usize {
    trace
        .flows
        .iter()
        .filter(|it| {
            it.verdict == "ok" && it.rest.get("dns").is_some_and(|dns| dns["rcode"].is_string())
        })
        .count()
}

/// A Service on `port`, whose pod's server the scenario may play itself.
fn resolver(lab: &mut Lab, port: u16) -> (Pod, Pod, SocketAddr) {
    let node = lab.first_node();
    let (web, pod) = (lab.pod(&node, "web"), Pod { port, ..lab.pod(&node, "dns") });
    let target = lab.service("mesh/dns", port, &[("dns", Udp), ("dns-tcp", Tcp)], &[&pod]).target();
    (web, pod, target)
}

/// One by one, sixty at once, and one cut in the middle. Then six from one UDP socket.
fn many_over_tcp(lab: &mut Lab, port: u16) -> Case {
    let (web, pod, target) = resolver(lab, port);
    lab.given(pod.serve(Server::Dnsmasq, port));
    let client = Client::new(&web, Tcp, target, "many questions", move |turn: Turn| {
        let mut stream = connect(target, turn.patience)?;
        stream.set_nodelay(true)?;
        let ask = |name| framed(&dns::query(name, dns::A));
        for batch in [1, 1, 1, 60, 1, 1] {
            stream.write_all(&(0..batch).flat_map(|_| ask(dns::NAME)).collect::<Vec<_>>())?;
            (0..batch).try_for_each(|_| next_message(&mut stream).map(drop))?;
        }
        let last = ask(dns::MISSING_NAME);
        last.chunks(17).try_for_each(|part| stream.write_all(part))?;
        next_message(&mut stream).map(|_| Works)
    });
    let datagrams = web.resolve(
        0,
        target,
        vec![(0..6).map(|it| (format!("n{it}.cluster.local"), dns::A)).collect()],
    );
    Case::healthy().works(client).works(datagrams).check(|trace| {
        ensure!(
            (answered(trace), trace.flows.len()) == (72, 72),
            "{:#?}",
            Vec::from_iter(trace.flows.iter().map(|it| &it.rest))
        );
        Ok(())
    })
}

fn second_over_tcp(lab: &mut Lab, is_answered: bool) -> Case {
    let (web, pod, target) = resolver(lab, 53);
    let client = Client::new(&web, Tcp, target, "two questions", move |turn: Turn| {
        let listener = sys::within(&pod.netns, || Ok(TcpListener::bind(pod.endpoint())?))?;
        let mut stream = connect(target, turn.patience + Duration::from_millis(500))?;
        let (mut server, _) = listener.accept()?;
        let mut reply = Vec::new();
        for (name, code) in [(dns::NAME, 0), (dns::EXTERNAL_NAME, dns::SERVFAIL)] {
            stream.write_all(&framed(&dns::query(name, dns::A)))?;
            let query = next_message(&mut server)?;
            if code == 0 || is_answered {
                server.write_all(&framed(&dns::error_reply(&query, code)))?;
            }
            turn.stage.keep("connection served", server.try_clone()?);
            reply = next_message(&mut stream)?;
        }
        Ok(dns::symptom(&reply))
    });
    let (symptom, expect) = match is_answered {
        true => (ServerError, Expect::failed("dns-server-error")),
        false => (TimesOut, Expect::failed("server-silent").likely()),
    };
    Case::healthy()
        .attempt(client, symptom, expect.showing(&[&dns::EXTERNAL_NAME]).among_healthy())
        .check(|trace| {
            ensure!((answered(trace), trace.flows.len()) == (1, 2), "{:#?}", trace.flows);
            Ok(())
        })
}

fn two_with_one_id(lab: &mut Lab) -> Case {
    let (web, pod, target) = resolver(lab, 53);
    let client = Client::new(&web, Udp, target, "A and AAAA with one id", move |turn: Turn| {
        let (server, socket) =
            (pod.udp_listener(turn.patience)?, udp_socket(target, 0, turn.patience)?);
        let queries = [dns::A, dns::AAAA]
            .map(|record| [&[7, 7], &dns::query(dns::NAME, record)[2..]].concat());
        queries.iter().try_for_each(|query| socket.send_to(query, target).map(drop))?;
        let (_, asker) = server.recv_from(&mut [0; 512])?;
        server.recv(&mut [0; 512])?;
        server.send_to(&dns::error_reply(&queries[0], 0), asker)?;
        (0..2).try_for_each(|_| socket.recv(&mut [0; 512]).map(drop))?;
        Ok(Works)
    });
    Case::healthy().attempt(
        client,
        TimesOut,
        Expect::failed("server-silent").likely().showing(&[&"AAAA"]).among_healthy(),
    )
}

fn unusable(lab: &mut Lab, reply: fn(&[u8]) -> Vec<u8>, words: &str) -> Case {
    let (web, pod, target) = resolver(lab, 53);
    let client = Client::new(&web, Udp, target, "a lookup", move |turn: Turn| {
        let (server, socket) =
            (pod.udp_listener(turn.patience)?, udp_socket(target, 0, turn.patience)?);
        let query = dns::query(dns::NAME, dns::A);
        socket.send_to(&query, target)?;
        server.send_to(&reply(&query), server.recv_from(&mut [0; 512])?.1)?;
        (0..2).try_for_each(|_| socket.recv(&mut [0; 512]).map(drop))?;
        Ok(Works)
    });
    Case::healthy().attempt(
        client,
        TimesOut,
        Expect::failed("dns-reply-unusable").naming(&[&words]),
    )
}

fn answers_are_shown(lab: &mut Lab) -> Case {
    const MX: u8 = 15;
    let node = lab.first_node();
    let (web, (_, dns)) = (lab.pod(&node, "web"), lab.dns(&node));
    let searched =
        ["shop.svc.", "svc.", ""].map(|it| vec![(format!("nobody.{it}cluster.local"), dns::A)]);
    let others =
        [(dns::ALIAS, dns::A), (dns::NAME, MX)].map(|(name, record)| vec![(name.into(), record)]);
    Case::healthy().works(web.resolve(0, dns.target(), [&others[..], &searched].concat())).check(
        |trace| {
            let of = |name: &str| {
                trace
                    .flows
                    .iter()
                    .map(|it| &it.rest["dns"])
                    .find(|it| it["name"] == name)
                    .cloned()
                    .unwrap_or_default()
            };
            let (alias, empty) = (of(dns::ALIAS), of(dns::NAME));
            ensure!(
                alias["cnames"][0] == dns::NAME
                    && alias["addresses"][0] == "192.0.2.7"
                    && alias["nodata"] == false,
                "{alias}"
            );
            ensure!(empty["nodata"] == true && empty["rcode"] == "NOERROR", "{empty}");
            ensure!(
                trace.summary["not_found"] == serde_json::json!([{"name": "nobody", "lookups": 1}]),
                "{}",
                trace.summary
            );
            ensure!(
                trace.flows.iter().all(|it| it.rest["process"]["name"] == "svctrace-lab"),
                "no process: {:?}",
                trace.flows[0].rest
            );
            Ok(())
        },
    )
}
