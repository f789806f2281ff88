//! What tcpdump captures, read with no help from the tracer.

use std::fs;
use std::net::SocketAddr;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use nix::sys::signal::Signal;
use socket2::{Domain, Socket, Type};

use super::healthy::everything;
use super::prelude::*;
use super::reply::{SharedBridge, shared_bridge};
use super::tunnel::network_drops;
use crate::client::Symptom;
use crate::judge::{Trace, flows_of, mentions};
use crate::stage::{Process, poll_until, run_here, sys};

pub fn add(all: &mut Catalogue) {
    all.add("capture/healthy", &[BRIDGED, BRIDGED.vxlan(), ROUTED.two_nodes().ipv6()], healthy);
    all.add("capture/wrong-source", &[BRIDGED, BRIDGED.ipv6()], |lab| wrong_source(lab, Host::dig));
    all.add("capture/wrong-source-tcp", &[BRIDGED], |lab| wrong_source(lab, Host::dig_tcp));
    all.add("capture/refusal", &[ROUTED], refusal);
    all.add("capture/missing-answer", &[ROUTED, BRIDGED.vxlan()], missing_answer);
    all.add("capture/two-uplinks", &[BRIDGED.vxlan()], two_uplinks);
    all.add("capture/lost-between-uplinks", &[BRIDGED.vxlan()], lost_between_uplinks);
}

/// Where tcpdump listens, and its options.
#[derive(Clone)]
struct Tap {
    host: Host,
    device: String,
    options: &'static str,
}

fn tap(host: &Host, device: &str, options: &'static str) -> Tap {
    Tap { host: host.clone(), device: device.into(), options }
}

/// The places from which a client's own view can be had.
fn client_side(node: &Node, client: &Pod) -> Vec<Tap> {
    vec![
        tap(client, &client.device, "--time-stamp-precision=nano"),
        tap(node, &client.veth, ""),
        tap(node, "any", "-y LINUX_SLL"),
        tap(node, "any", "-y LINUX_SLL2 -s 160"),
    ]
}

/// Runs the script under tcpdump, and returns a file for each tap.
fn capture(play: &Play, taps: &[Tap]) -> Result<Vec<String>> {
    let start = |(index, tap): (usize, &Tap)| {
        let file = play.stage.file(&format!("{index}-{}.pcap", tap.device));
        let mut command = Command::new("tcpdump");
        command.args(["-Z", "root", "-U", "--immediate-mode", "-i", &tap.device, "-w", &file]);
        command.args(["-s", "2000"]).args(tap.options.split_whitespace());
        let tcpdump = sys::within(&tap.host.netns, || Process::spawn(&mut command))?;
        tcpdump.stderr.await_line(|line| line.contains("listening on"))?;
        anyhow::Ok((file, tcpdump))
    };
    let running = taps.iter().enumerate().map(start).collect::<Result<Vec<_>>>()?;
    play.perform(false)?;
    let stop = |((file, mut tcpdump), tap): ((String, Process), &Tap)| {
        await_written(tap, &file)?;
        tcpdump.signal(Signal::SIGINT)?;
        tcpdump.wait()?;
        play.save(&file).map(|()| file)
    };
    running.into_iter().zip(taps).map(stop).collect()
}

/// A broadcast is no flow. Once it is in the file, so is everything before it.
fn await_written(tap: &Tap, file: &str) -> Result<()> {
    let mark = file.rsplit('/').next().unwrap_or(file).as_bytes();
    let socket =
        sys::within(&tap.host.netns, || Ok(Socket::new(Domain::IPV4, Type::DGRAM, None)?))?;
    let device = if tap.device == "any" { &tap.host.device } else { &tap.device };
    socket.bind_device(Some(device.as_bytes()))?;
    socket.set_broadcast(true)?;
    socket.send_to(mark, &SocketAddr::from(([255; 4], 9)).into())?;
    poll_until("tcpdump has written all", || {
        Ok(fs::read(file)?.windows(mark.len()).any(|bytes| bytes == mark))
    })
}

fn read(play: &Play, files: &[String], options: &str) -> Result<Trace> {
    let mut arguments = files.to_vec();
    arguments.extend(options.split_whitespace().map(String::from));
    play.read(&arguments)
}

fn all_ok(trace: &Trace, least: usize) -> Result<()> {
    if let Some(flow) = trace.flows.iter().find(|it| it.verdict != "ok" || !it.findings.is_empty())
    {
        anyhow::bail!("not healthy: {flow}");
    }
    ensure!(trace.flows.len() >= least, "{} flows where {least} are due", trace.flows.len());
    Ok(())
}

fn healthy(lab: &mut Lab) -> Case {
    let (near, far) = (lab.first_node(), lab.last_node());
    let web = lab.pod(&near, "web");
    let ((_, dns), (app_pod, app)) = (lab.dns(&far), lab.app(&far));
    let mut taps = client_side(&near, &web);
    if lab.layout.nodes > 1 {
        taps.extend([tap(&near, &near.device, ""), tap(&far, "any", "")]);
    }
    // On a bridge, a reply that was put right looks like one with the wrong source.
    let clear = taps.len();
    if lab.layout.bridged {
        taps.push(tap(&near, &near.bridge, ""));
    }
    let everything = everything(lab);
    Case::healthy()
        .works(web.dig(dns.target()))
        .works(web.dig_tcp(dns.target()))
        .works(web.download(app.target(), 100_000))
        .works(web.echo(app.target()))
        .works(web.ping_with(app_pod.address, "-c 1"))
        .drill(move |play| {
            let files = capture(play, &taps)?;
            for file in files[..clear].chunks(1).chain([&files[..]]) {
                let trace = read(play, file, everything)?;
                all_ok(&trace, 5).with_context(|| file.join(" "))?;
                ensure!(trace.flows.len() == 5, "{file:?}: 5 flows make {}", trace.flows.len());
            }
            for file in files[clear..].chunks(1) {
                let trace = read(play, file, everything)?;
                let is_sound = trace.count("ok") + trace.count("unknown") == trace.flows.len();
                ensure!(is_sound && trace.count("ok") >= 3, "{file:?}: {}", trace.summary);
            }
            Ok(())
        })
}

/// Each capture alone must fail the client's flows, name `words`, and own up to what it lacks.
fn found_in_each(
    client: Client,
    symptom: Symptom,
    case: Case,
    taps: Vec<Tap>,
    words: Vec<String>,
) -> Case {
    case.attempt(client.clone(), symptom, Expect::ok()).drill(move |play| {
        let timeout = format!("--timeout={}ms", play.timeout() * 500);
        for file in capture(play, &taps)? {
            let trace = read(play, std::slice::from_ref(&file), &timeout)?;
            let flows = flows_of(&client, &trace);
            ensure!(
                !flows.is_empty() && trace.count("failed") == flows.len(),
                "{file}: {:#?}",
                trace.flows
            );
            for flow in flows {
                let text = flow.to_string();
                ensure!(flow.verdict == "failed", "{file}: {text}");
                for word in words.iter().map(String::as_str).chain(["capture"]) {
                    ensure!(mentions(&text, word), "{file} should speak of {word}: {text}");
                }
            }
        }
        Ok(())
    })
}

fn wrong_source(lab: &mut Lab, client: fn(&Host, SocketAddr) -> Client) -> Case {
    let SharedBridge { web, dns, off, .. } = shared_bridge(lab);
    let backend = dns.ports[0].endpoints[0].address;
    let words = ["wrong-source".into(), backend.to_string(), dns.address.to_string()];
    let taps = client_side(&lab.first_node(), &web);
    found_in_each(client(&web, dns.target()), TimesOut, Case::fault(off), taps, words.into())
}

fn refusal(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    let (web, (_, dns)) = (lab.pod(&node, "web"), lab.dns(&node));
    let case = Case::fault(lab.sync(&dns.without_endpoints(Udp)));
    let words = vec!["port unreachable".into()];
    found_in_each(web.lookup(dns.target()), Refused, case, client_side(&node, &web), words)
}

fn missing_answer(lab: &mut Lab) -> Case {
    let (near, far) = (lab.first_node(), lab.last_node());
    let (web, (server, dns)) = (lab.pod(&near, "web"), lab.dns(&far));
    let case = Case::fault(lab.iptables(&server, "filter", "-A INPUT -p udp -j DROP"));
    let words = vec!["no-reply|unanswered".into()];
    found_in_each(web.dig(dns.target()), TimesOut, case, client_side(&near, &web), words)
}

/// Through Wireshark's editcap, which makes pcapng of one and sets its clock back.
fn two_uplinks(lab: &mut Lab) -> Case {
    let (near, far) = (lab.first_node(), lab.last_node());
    let (web, (_, dns)) = (lab.pod(&near, "web"), lab.dns(&far));
    let taps = [tap(&near, &near.device, ""), tap(&far, &far.device, "")];
    Case::healthy().works(web.lookup(dns.target()).times(3)).drill(move |play| {
        let mut files = capture(play, &taps)?;
        let skewed = play.stage.file("skewed");
        run_here(&["editcap", "-F", "pcapng", "-t", "-240.5", &files[1], &skewed], "")?;
        files[1] = skewed;
        let trace = read(play, &files, everything(play.lab))?;
        all_ok(&trace, 3)?;
        ensure!(trace.flows.len() == 3, "3 lookups make {} flows", trace.flows.len());
        let text = play.render(&files)?;
        ensure!(text.contains("240.5") || text.contains("240.49"), "no offset is stated: {text}");
        Ok(())
    })
}

/// The first lookup shows that the far capture is on the way to the backend.
fn lost_between_uplinks(lab: &mut Lab) -> Case {
    let (near, far) = (lab.first_node(), lab.last_node());
    let (web, (_, dns)) = (lab.pod(&near, "web"), lab.dns(&far));
    let taps = [tap(&near, &near.device, ""), tap(&far, &far.device, "")];
    let (fault, _) = network_drops(lab, &near, &format!("udp dport {}", lab.tunnel.port));
    let case = Case::healthy().works(web.lookup(dns.target())).meanwhile(fault);
    case.attempt(web.dig(dns.target()), TimesOut, Expect::ok()).drill(move |play| {
        let timeout = format!("--timeout={}ms", play.timeout() * 700);
        let trace = read(play, &capture(play, &taps)?, &timeout)?;
        let findings = trace.flows.iter().flat_map(|flow| &flow.findings);
        let causes: Vec<_> = findings.map(|it| (&*it.cause, &*it.certainty)).collect();
        ensure!(causes == [("lost-between-nodes", "likely")], "{causes:?}");
        Ok(())
    })
}
