//! `svctrace doctor` names each risk and blind spot that is there, and no other.

use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::command_line::hiding;
use super::prelude::*;
use crate::judge::mentions;
use crate::stage::cgroup;
use crate::stage::tc::{Hook, TcProgram};
use crate::stage::{Process, run_here, sys};

pub fn add(all: &mut Catalogue) {
    let layouts = [BRIDGED.vxlan(), ROUTED.nftables(), BRIDGED.ipv6(), ROUTED.ipip().ipvs()];
    all.add("doctor/healthy", &layouts, healthy);
    all.add("doctor/no-btf", &[BRIDGED], no_btf);
    all.add("doctor/settings", &[BRIDGED, BRIDGED.ipv6()], settings);
    all.add("doctor/tunnel-mtu", &[ROUTED.vxlan()], tunnel_mtu);
    all.add("doctor/leftovers", &[BRIDGED], leftovers);
    all.add("doctor/machine", &[BRIDGED], machine);
}

fn command(play: &Play, options: &[&str]) -> Command {
    let mut command = play.whole_fence().subcommand(&play.settings.svctrace, "doctor");
    command.args(options);
    command
}

fn output(play: &Play, command: &mut Command, status: i32) -> Result<String> {
    let mut doctor = Process::spawn(command)?;
    let (ended, text) = (doctor.wait()?, doctor.stdout.text());
    play.note(|| Ok(text.clone()))?;
    ensure!(ended.code() == Some(status), "it gave {ended}: {}", doctor.stderr.text());
    Ok(text)
}

fn examine(play: &Play) -> Result<Value> {
    Ok(serde_json::from_str(&output(play, &mut command(play, &["--json"]), 0)?)?)
}

fn notes(account: &Value) -> Vec<&Value> {
    ["risks", "blind_spots"].iter().filter_map(|kind| account[kind].as_array()).flatten().collect()
}

/// Each is a note's name and a word that it must hold.
fn has_exactly(account: &Value, due: &[(&str, String)]) -> Result<()> {
    // The machine's own cgroups and tables are not the lab's to judge.
    let machine_wide = ["socket-load-balancing", "neighbours-nearly-full"];
    let mut found = notes(account);
    found.retain(|it| {
        Feature::Guest.is_present() || !machine_wide.iter().any(|name| it["name"] == *name)
    });
    for (name, word) in due {
        let is_it = |it: &&Value| it["name"] == *name && mentions(&it["summary"].to_string(), word);
        let position = found.iter().position(is_it);
        found
            .remove(position.with_context(|| format!("{name} with {word} is due in {account:#}"))?);
    }
    ensure!(found.is_empty(), "these are not due: {found:#?}");
    ensure!(account["unchecked"] == json!([]), "all should be read: {}", account["unchecked"]);
    Ok(())
}

/// The terminal shows them too, and their commands leave nothing to report.
pub fn finds_and_mends(play: &Play, due: &[(&str, String)]) -> Result<()> {
    let (account, text) = (examine(play)?, output(play, &mut command(play, &[]), 0)?);
    has_exactly(&account, due)?;
    let commands = notes(&account).into_iter().filter_map(|it| it["commands"].as_array()).flatten();
    for line in commands.filter_map(Value::as_str) {
        ensure!(text.contains(line), "`{line}` is not shown:\n{text}");
        sys::in_empty_namespace(|| run_here(&["sh", "-c", line], ""))?;
    }
    finds_nothing(play).context("after the fix")
}

pub fn finds_nothing(play: &Play) -> Result<()> {
    has_exactly(&examine(play)?, &[])
}

fn healthy(lab: &mut Lab) -> Case {
    lab.dns(&lab.first_node());
    let nodes = Vec::from_iter(lab.nodes.iter().map(|node| node.netns.clone()));
    Case::healthy().drill(move |play| {
        let account = examine(play)?;
        ensure!(account["namespaces"] == json!(nodes), "the nodes should be checked: {account}");
        let missing = &account["coverage"]["missing"];
        match Feature::Kprobes.is_present() {
            true => ensure!(*missing == json!([]), "nothing should be missing: {missing}"),
            false => ensure!(missing[0]["probe"] == "kprobes", "kprobes are missing: {missing}"),
        }
        has_exactly(&account, &[])
    })
}

/// The settings are checked even where nothing can be traced.
fn no_btf(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    lab.pod(&node, "web");
    Case::fault(node.sysctl("ipv4/ip_forward", 0)).drill(|play| {
        let mut doctor = hiding("/sys/kernel/btf", &command(play, &["--json"]));
        let account: Value = serde_json::from_str(&output(play, &mut doctor, 2)?)?;
        let says_why = mentions(&account["obstacle"].to_string(), "CONFIG_DEBUG_INFO_BTF");
        ensure!(account["can_trace"] == false && says_why, "it cannot trace: {account}");
        has_exactly(&account, &[("forwarding-off", "ip_forward".into())])
    })
}

fn settings(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    lab.pod(&node, "web");
    let one_device = format!("ipv4/conf/{}/forwarding", node.device);
    let (forwarding, word) = lab.layout.by_family(
        (&*one_device, &*node.device),
        ("ipv6/conf/all/forwarding", "net.ipv6.conf.all.forwarding"),
    );
    let due = [("bridge-netfilter-off", node.bridge.clone()), ("forwarding-off", word.into())];
    let bridged = format!("bridge/{}", lab.bridge_netfilter_setting());
    Case::fault([node.sysctl(bridged, 0), node.sysctl(forwarding, 0)])
        .drill(move |play| finds_and_mends(play, &due))
}

fn tunnel_mtu(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    lab.pod(&node, "web");
    let due = [("mtu-mismatch", node.tunnel.clone())];
    // The tunnel then fits once it has the pods' MTU.
    let narrow =
        node.ip(format!("link set {} mtu 1450\nlink set {} mtu 1470", node.tunnel, node.device));
    Case::fault(narrow).drill(move |play| finds_and_mends(play, &due))
}

/// What an upgrade leaves behind, and no command mends.
fn leftovers(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    let (web, _) = (lab.pod(&node, "web"), lab.dns(&node));
    let due =
        [("both-iptables-backends", "iptables-legacy".into()), ("mtu-mismatch", web.veth.clone())];
    let rule = node.restore("iptables-legacy", "filter", "-A FORWARD -j ACCEPT");
    Case::fault([rule, node.ip(format!("link set {} mtu 1400", web.veth))])
        .needs([Feature::LegacyIptables])
        .drill(move |play| has_exactly(&examine(play)?, &due))
}

fn machine(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    let web = lab.pod(&node, "web");
    let limit = |value| Step::machine_sysctl("netfilter/nf_conntrack_max", value);
    let entry = |port| {
        node.run(format!(
            "conntrack -I -p udp -s 192.0.2.1 -d 192.0.2.2 --sport {port} --dport 9 -t 600"
        ))
    };
    let ipsec = format!(
        "xfrm state add src {} dst {} proto esp spi 7 enc cipher_null \"\"",
        node.address, lab.outside.address
    );
    let fault = [
        Step::from_iter((1..=4).map(entry)).then(limit(4)),
        node.ip(format!("link add wg0 up mtu 1500 type wireguard\n{ipsec}")),
        TcProgram::on_ingress("pass_all", Hook::Xdp { is_generic: true }, &web.veth, node.address)
            .attach(&node),
        cgroup::balance(&["cil_sock4_connect"], None),
        lab.outside.run("rmmod br_netfilter"),
    ];
    let due = [
        ("conntrack-nearly-full", "nf_conntrack_max".into()),
        ("bridge-netfilter-off", "br_netfilter".into()),
        ("xdp", web.veth.clone()),
    ];
    Case::fault(fault)
        .machine_wide(limit(65_536).then(lab.outside.run("modprobe br_netfilter")))
        .drill(move |play| {
            let account = examine(play)?;
            let datapaths =
                json!(["cilium", "ipsec", "netfilter", "socket-balancing", "wireguard", "xdp"]);
            ensure!(account["datapaths"] == datapaths, "the datapaths should be named: {account}");
            ensure!(
                account["coverage"]["missing"] == json!([]),
                "their probes should attach: {account}"
            );
            has_exactly(&account, &due)
        })
}
