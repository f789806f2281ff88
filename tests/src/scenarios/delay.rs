//! Waiting is not failing: the verdict follows the answer, or the client's giving up.

use std::io::{Read, Write};
use std::net::TcpListener;
use std::thread::{scope, sleep};
use std::time::Duration;

use anyhow::{Result, ensure};

use super::prelude::*;
use crate::client::{connect, http_get};
use crate::judge::mentions;
use crate::stage::{DEADLINE, sys};

pub fn add(all: &mut Catalogue) {
    all.add("delay/patient-http-client", &[ROUTED], patient_http_client);
    all.add("delay/still-waiting-at-the-end", &[ROUTED], still_waiting_at_the_end);
    all.add("delay/dns-after-a-retry", &[ROUTED], |lab| slow_dns(lab, Resolver::Retries));
    all.add("delay/dns-after-the-timeout", &[ROUTED], |lab| slow_dns(lab, Resolver::Waits));
    all.add("delay/dns-after-giving-up", &[ROUTED], |lab| slow_dns(lab, Resolver::GivesUp));
}

/// Traces the script with the short timeout, and judges the trace and all that it said on the way.
fn with_short_timeout(play: &Play, is_shown_waiting: bool) -> Result<()> {
    let file = play.stage.file("trace.pcapng");
    let timeout = format!("--timeout={}s", play.timeout());
    let mut tracer = play.start_tracer(&format!("--json {timeout} -w {file} -- cat"))?;
    play.perform(false)?;
    tracer.close_input();
    play.judge().whole(&tracer.trace()?)?;
    let (json, text) = (tracer.stdout.text(), play.render(&[file])?);
    ensure!(!mentions(&text, "never answered"), "{text}");
    let shown = [json.contains(r#""type":"waiting""#), mentions(&text, "waiting")];
    ensure!(!is_shown_waiting || shown == [true; 2], "it should be shown as waiting:\n{text}");
    Ok(())
}

/// Well past [`Play::timeout`].
fn overdue() -> Duration {
    Duration::from_millis(if Feature::Guest.is_present() { 4000 } else { 2200 })
}

fn idle_backend(lab: &mut Lab) -> (Pod, Pod, Service) {
    let node = lab.first_node();
    let (web, pod) = (lab.pod(&node, "web"), lab.pod(&node, "app"));
    let app = lab.app_service(&[&pod]);
    (web, pod, app)
}

fn patient_http_client(lab: &mut Lab) -> Case {
    let (web, pod, app) = idle_backend(lab);
    let target = app.target();
    let client = Client::new(&web, Tcp, target, "waits for a slow answer", move |turn: Turn| {
        let listener = sys::within(&pod.netns, || Ok(TcpListener::bind(pod.endpoint())?))?;
        scope(|scope| {
            scope.spawn(|| -> Result<()> {
                let (mut stream, _) = listener.accept()?;
                ensure!(stream.read(&mut [0; 512])? > 0, "no request");
                sleep(overdue());
                Ok(stream.write_all(b"HTTP/1.1 200 OK\r\n\r\nhello")?)
            });
            http_get(&connect(target, turn.patience)?, 5)
        })
    });
    Case::healthy().works(client).drill(|play| with_short_timeout(play, true))
}

/// A long poll, which the server has read.
fn still_waiting_at_the_end(lab: &mut Lab) -> Case {
    let (web, pod, app) = idle_backend(lab);
    let poll = Step::action(move |stage| {
        let listener = sys::within(&pod.netns, || Ok(TcpListener::bind(pod.endpoint())?))?;
        let mut client = sys::within(&web.netns, || connect(app.target(), DEADLINE))?;
        client.write_all(b"GET /watch HTTP/1.1\r\n\r\n")?;
        let (mut server, _) = listener.accept()?;
        ensure!(server.read(&mut [0; 512])? > 0, "no request");
        sleep(overdue());
        stage.keep("long poll", (client, server));
        Ok(())
    });
    let case = Case::healthy().meanwhile(poll).check(|trace| {
        ensure!((trace.flows.len(), trace.count("unknown")) == (1, 1), "{:#?}", trace.flows);
        Ok(())
    });
    case.drill(|play| with_short_timeout(play, true))
}

#[derive(Clone, Copy, PartialEq)]
enum Resolver {
    Retries,
    Waits,
    GivesUp,
}

fn slow_dns(lab: &mut Lab, resolver: Resolver) -> Case {
    let node = lab.first_node();
    let (web, pod) = (lab.pod(&node, "web"), Pod { port: 53, ..lab.pod(&node, "dns") });
    let target = lab.dns_service(&[&pod]).target();
    let expect = match resolver {
        Resolver::GivesUp => Expect::failed("late-reply"),
        _ => Expect::degraded("slow-reply").naming(&[&pod.netns]),
    };
    let client = Client::new(&web, Udp, target, "a slow lookup", move |turn: Turn| {
        let (server, socket) =
            (pod.udp_listener(turn.patience)?, udp_socket(target, 0, turn.patience)?);
        let query = dns::query(dns::NAME, dns::A);
        socket.send_to(&query, target)?;
        let (_, asker) = server.recv_from(&mut [0; 512])?;
        if resolver == Resolver::Retries {
            sleep(Duration::from_millis(400));
            socket.send_to(&query, target)?;
        }
        sleep(if resolver == Resolver::Retries { Duration::from_millis(400) } else { overdue() });
        let socket = (resolver != Resolver::GivesUp).then_some(socket);
        server.send_to(&dns::error_reply(&query, 0), asker)?;
        socket.map(|socket| socket.recv(&mut [0; 512])).transpose()?;
        Ok(Works)
    });
    Case::healthy().attempt(client, Works, expect).drill(|play| with_short_timeout(play, false))
}
