//! What only the API can tell, and the selectors and probes that use its names.

use std::net::IpAddr;

use anyhow::{Result, ensure};
use nix::sys::signal::Signal;
use serde_json::json;
use svctrace_lab::stage::Process;

use crate::objects::{self, crashing, http_port, running};
use crate::proxy::{self, Mode, PROXY};
use crate::world::{AMPLE_WAIT, CLIENT, World, blames, dig, flow_to, holds, is_healthy, is_named};

/// Connects to all of them at once.
fn curl(addresses: &[IpAddr]) -> String {
    let urls: String = addresses.iter().map(|address| format!(" http://{address}/")).collect();
    format!("curl --silent --no-progress-meter --max-time 3 --parallel --parallel-immediate{urls};")
}

pub fn why_no_endpoints(world: &World) -> Result<()> {
    proxy::switch(world, Mode::Iptables)?;
    let [typo, sick, remote] = [21, 22, 23].map(|number| world.address(number));
    let node = world.lab.borrow().last_node();
    let pod = |key, app| {
        let address = world.lab.borrow_mut().future_pod(&node, app).address;
        running(objects::pod(key, app, &node.name), address)
    };
    let mut local = objects::service("default/local", "billing", remote, http_port());
    local["spec"]["internalTrafficPolicy"] = "Local".into();
    let made = [
        pod("default/billing-0", "billing"),
        crashing(pod("default/ledger-0", "ledger")),
        objects::service("default/typo", "biling", typo, http_port()),
        objects::service("default/sick", "ledger", sick, http_port()),
        local,
    ];
    world.api.create(&made)?;
    let rules =
        ["typo:http has no endpoints", "sick:http has no endpoints", "has no local endpoints"];
    let dns = world.dns_address();
    let traced = proxy::await_rules(world, &rules)
        .and_then(|()| world.trace("", &curl(&[typo, sick, remote, dns])));
    world.api.delete(&made)?;
    let (trace, _) = traced?;
    let flow = |address| flow_to(&trace, "tcp", address);
    blames(flow(typo)?, "service-no-endpoints", &["default/typo", "app=biling", "app=billing"])?;
    blames(flow(sick)?, "service-no-endpoints", &["default/sick", "ledger-0", "CrashLoopBackOff"])?;
    blames(flow(remote)?, "service-no-local-endpoints", &["internalTrafficPolicy", &node.name])?;
    blames(flow(dns)?, "service-rules-missing", &["kube-system/kube-dns", "80/TCP", "53/UDP"])
}

/// kube-proxy is stopped, and so misses a pod's end and a new Service.
pub fn proxy_behind(world: &World) -> Result<()> {
    proxy::switch(world, Mode::Iptables)?;
    let [old, new] = [24, 25].map(|number| world.address(number));
    let node = world.lab.borrow().first_node();
    let gone = world.lab.borrow_mut().future_pod(&node, "gone").address;
    let pod = running(objects::pod("default/cart-0", "cart", &node.name), gone);
    let services = [
        objects::service("default/cart", "cart", old, http_port()),
        objects::service("default/fresh", "web", new, http_port()),
    ];
    world.api.create(&[pod.clone(), services[0].clone()])?;
    proxy::await_rules(world, &[&format!("{gone}:80")])?;

    let signal = |signal| world.stage.with(PROXY, |proxy: &mut Process| proxy.signal(signal));
    signal(Signal::SIGSTOP)?;
    let traced = world.api.delete(&[pod]).and_then(|()| {
        world.api.create(&services[1..])?;
        crate::api::until("the endpoints follow", || {
            let slices =
                world.api.text("/apis/discovery.k8s.io/v1/namespaces/default/endpointslices")?;
            Ok(!slices.contains("cart-0") && slices.contains("fresh-"))
        })?;
        let record =
            world.corpus.as_ref().map(|it| format!("-w {}/proxy-behind.pcapng", it.display()));
        world.trace(&record.unwrap_or_default(), &curl(&[old, new]))
    });
    signal(Signal::SIGCONT)?;
    world.api.delete(&services)?;
    let (trace, _) = traced?;
    let words = ["default/cart", &gone.to_string(), "kube-proxy"];
    blames(flow_to(&trace, "tcp", old)?, "backend-not-an-endpoint", &words)?;
    blames(flow_to(&trace, "tcp", new)?, "service-rules-missing", &["default/fresh", "kube-proxy"])
}

pub fn selectors_and_replay(world: &World) -> Result<()> {
    proxy::switch(world, Mode::Iptables)?;
    let (dns, file) = (world.dns_address(), world.stage.file("named.pcapng"));
    let script = dig(dns, "+notcp") + &dig(world.dns.address, "+notcp");
    let (live, _) = world.trace(&format!("--pod {CLIENT} -w {file}"), &script)?;
    let (by_service, direct) =
        (flow_to(&live, "udp", dns)?, flow_to(&live, "udp", world.dns.address)?);
    is_healthy(by_service)?;
    is_named(by_service, [CLIENT, "kube-system/kube-dns:dns", "kube-system/coredns"].map(Some))?;
    is_named(direct, [Some(CLIENT), None, Some("kube-system/coredns")])?;

    let read = |options| world.finish(world.svctrace(&format!("read {file} --json {options}"))?);
    ensure!(read("")?.0.sorted_flows() == live.sorted_flows(), "the replay differs");
    let selections = [
        ("--service kube-system/kube-dns", 1),
        ("--service kube-system/kube-dns:dns-tcp", 0),
        ("--pod kube-system/coredns", 2),
        ("--pod kube-system/core", 0),
    ];
    for (options, due) in selections {
        let found = read(options)?.0.flows.len();
        ensure!(found == due, "{options} selects {found} flows, not {due}");
    }
    Ok(())
}

pub fn probe(world: &World) -> Result<()> {
    proxy::switch(world, Mode::Iptables)?;
    let dns = world.dns_address();
    let ports = |target| json!({"spec": {"ports": objects::dns_ports(target)}});
    world.api.patch(&world.dns_service, ports("dns-tcp"))?;
    let probed = proxy::await_rules(world, &["kube-dns:dns has no endpoints"]).and_then(|()| {
        let arguments =
            format!("probe kube-system/kube-dns --from {CLIENT} {AMPLE_WAIT} {}", world.fence());
        let mut probe = world.svctrace(&arguments)?;
        Ok((probe.wait()?, probe.stdout.text() + &probe.stderr.text()))
    });
    world.api.patch(&world.dns_service, ports("dns"))?;
    crate::api::until("UDP works again", || Ok(world.resolves(dns, "+notcp")))?;
    let (status, text) = probed?;
    ensure!(status.code() == Some(1), "the probe gave {status}:\n{text}");
    holds(&text, &["service-no-endpoints", "spec.ports[0].targetPort"])?;
    let row = |name| text.lines().rfind(|line| line.contains(name) && line.contains("NOERROR"));
    holds(row("kube-system/kube-dns").unwrap_or(&text), &["refused"])?;
    let direct = row("kube-system/coredns").unwrap_or_default();
    ensure!(direct.matches("NOERROR").count() == 2, "the backend should answer both:\n{text}");
    Ok(())
}
