//! kube-proxy in each mode, under the two founding failures that it has a part in, and its guards.

use anyhow::{Context, Result, ensure};
use serde_json::json;
use svctrace_lab::feature::Feature;
use svctrace_lab::stage::{Process, run_here, sys};

use crate::api::{self, until};
use crate::objects;
use crate::world::{CLIENT, World, blames, dig, flow_to, is_healthy, is_named};

pub const PROXY: &str = "kube-proxy";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mode {
    Iptables,
    Nftables,
    Ipvs,
}

/// Has the first node's kube-proxy run in this mode, with nothing left of another.
pub fn switch(world: &World, mode: Mode) -> Result<()> {
    let (node, pods) = (world.lab.borrow().first_node(), world.lab.borrow().cluster_net);
    let before = world.mode.replace(Some(mode));
    if before == Some(mode) {
        return Ok(());
    }
    drop(world.stage.take::<Process>(PROXY));
    let ipvs = node.run("ipvsadm --clear").then(node.ip("link del kube-ipvs0"));
    world.stage.apply(&node.nft("flush ruleset").then(ipvs.only_if(before == Some(Mode::Ipvs))))?;
    let arguments = format!(
        "--kubeconfig {} --hostname-override {} --proxy-mode {} --cluster-cidr {pods}
         --conntrack-max-per-core 0",
        world.api.kubeconfig("admin"),
        node.name,
        format!("{mode:?}").to_lowercase(),
    );
    let mut proxy = api::start(&node.netns, &world.tool(PROXY), &arguments)?;
    api::until_served(&mut proxy, "kube-proxy serves DNS", || {
        Ok(world.resolves(world.dns_address(), "+notcp"))
    })?;
    world.stage.keep(PROXY, proxy);
    Ok(())
}

/// Waits until the rules of the iptables mode hold all these words.
pub fn await_rules(world: &World, words: &[&str]) -> Result<()> {
    let netns = world.lab.borrow().first_node().netns.clone();
    until(&format!("the rules hold {words:?}"), || {
        let rules = sys::within(&netns, || run_here(&["iptables-save"], ""))?;
        Ok(words.iter().all(|word| rules.contains(word)))
    })
}

pub fn bridged_reply(world: &World, mode: Mode) -> Result<()> {
    switch(world, mode)?;
    let (node, dns) = (world.lab.borrow().first_node(), world.dns_address());
    let set = |value| world.stage.apply(&node.sysctl("bridge/bridge-nf-call-iptables", value));
    set(0)?;
    let broken = world.trace("--port 53", &dig(dns, "+notcp"));
    set(1)?;
    let (broken, _) = broken?;
    let flow = flow_to(&broken, "udp", dns)?;
    blames(flow, "reply-bridged-past-nat", &[&node.bridge, "bridge-nf-call-iptables"])?;
    is_named(flow, [CLIENT, "kube-system/kube-dns:dns", "kube-system/coredns"].map(Some))
}

pub fn target_port(world: &World, mode: Mode) -> Result<()> {
    switch(world, mode)?;
    let dns = world.dns_address();
    let script = dig(dns, "+notcp") + &dig(dns, "+tcp");
    let ports = json!({"spec": {"ports": objects::dns_ports("dns-tcp")}});
    world.api.patch(&world.dns_service, ports)?;
    until("UDP is refused", || Ok(world.ask(dns, "+notcp").contains("refused")))?;
    let traces = ["--port 53", "--port 53 --no-kube"].map(|options| world.trace(options, &script));
    let [with_api, without] = traces;

    let printed = with_api.as_ref().ok().and_then(|(trace, _)| {
        flow_to(trace, "udp", dns).ok()?.findings.first()?.commands.first().cloned()
    });
    let mended =
        printed.context("no command is given").and_then(|fix| crate::cluster::shell(world, &fix));
    if mended.is_err() {
        world.api.patch(&world.dns_service, json!({"spec": world.dns_service["spec"]}))?;
    }
    until("UDP works again", || Ok(world.resolves(dns, "+notcp")))?;

    let ((with_api, _), (without, _)) = (with_api?, without?);
    let words = ["kube-system/kube-dns", "spec.ports[0].targetPort", "dns-tcp", "TCP"];
    let flow = flow_to(&with_api, "udp", dns)?;
    blames(flow, "service-no-endpoints", &words)?;
    let is_sure = flow.findings[0].certainty == "proven" || !Feature::Kprobes.is_present();
    ensure!(is_sure, "this should be proven: {flow}");
    mended?;
    let names: &[&str] = if mode == Mode::Ipvs { &[] } else { &["kube-system/kube-dns"] };
    blames(flow_to(&without, "udp", dns)?, "service-no-endpoints", names)?;
    [with_api, without].iter().try_for_each(|trace| is_healthy(flow_to(trace, "tcp", dns)?))
}

/// kube-proxy's own guard refuses a port that the Service lacks. The guard is not at fault.
pub fn wrong_port(world: &World, mode: Mode) -> Result<()> {
    switch(world, mode)?;
    let dns = world.dns_address();
    let guard = if mode == Mode::Ipvs { "KUBE-IPVS-FILTER" } else { "cluster-ips-check" };
    for (options, ports) in [("", ["53/UDP", "53/TCP"]), ("--no-kube", ["53/udp", "53/tcp"])] {
        let (trace, _) =
            world.trace(options, &format!("curl --silent --max-time 3 http://{dns}/"))?;
        let flow = flow_to(&trace, "tcp", dns)?;
        blames(flow, "service-rules-missing", &[guard, ports[0], ports[1]])?;
        let finding = &flow.findings[0];
        let is_kept = finding.rule.as_ref().is_some_and(|rule| rule["remove_command"] == "");
        ensure!(finding.commands.is_empty() && is_kept, "the guard must stay: {finding:?}");
    }
    Ok(())
}
