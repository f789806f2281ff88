//! The node changes under the tracer, or gives it less than it would like.

use std::fs;

use anyhow::{Result, ensure};
use aya::programs::{SchedClassifier, TcAttachType};

use super::command_line::{hiding, wrapped};
use super::filter::Policy;
use super::harmless::{LEGACY_MODULES, bpf_ids, unload};
use super::packets::crowded;
use super::prelude::*;
use super::reply::{SharedBridge, shared_bridge};
use crate::feature::LOCKDOWN;
use crate::judge::{Judge, mentions};
use crate::stage::{poll_until, run_here, sys};

/// All that the tracer needs of root's capabilities.
const CAPABILITIES: &str = "-all,+sys_admin,+net_admin,+net_raw,+sys_ptrace";

pub fn add(all: &mut Catalogue) {
    all.add("change/new-pod", &[BRIDGED, ROUTED], new_pod);
    all.add("change/tunnel-rebuilt", &[ROUTED.vxlan()], tunnel_rebuilt);
    all.add("change/qdisc-deleted", &[ROUTED], qdisc_deleted);
    all.add("change/new-pod-unfenced", &[ROUTED], new_pod_unfenced);
    all.add("change/module-loaded", &[ROUTED.nftables()], module_loaded);
    all.add("crowded/bridged-reply", &[BRIDGED], |lab| bridged_reply(crowded(lab)));
    all.add("confined/no-tracefs", &[BRIDGED], no_tracefs);
    all.add("confined/fewest-capabilities", &[BRIDGED.legacy()], fewest_capabilities);
    all.add("confined/lockdown", &[BRIDGED], lockdown);
    all.add("confined/lockdown-new-pod", &[ROUTED], lockdown_new_pod);
}

/// Its very first packet is the query.
fn new_pod(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    let (_, dns) = lab.dns(&node);
    let late = lab.future_pod(&node, "late");
    let expect = Expect::ok().showing(&[&late.veth, &dns::NAME]);
    Case::healthy().meanwhile(lab.start_pod(&late)).attempt(
        late.lookup(dns.target()),
        Works,
        expect,
    )
}

fn tunnel_rebuilt(lab: &mut Lab) -> Case {
    let (near, far) = (lab.first_node(), lab.last_node());
    let web = lab.pod(&near, "web");
    let (_, dns) = lab.dns(&far);
    let tunnel = Tunnel { port: lab.dice.port(), ..lab.tunnel };
    Case::healthy()
        .meanwhile([lab.rebuild_tunnel(&near, tunnel), lab.rebuild_tunnel(&far, tunnel)])
        .attempt(
            web.lookup(dns.target()),
            Works,
            Expect::ok().showing(&[&near.tunnel, &far.tunnel]),
        )
}

/// With no `--netns`, a namespace made after the start is traced, and read when a finding needs it.
fn new_pod_unfenced(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    let (web, late) = (lab.pod(&node, "web"), lab.future_pod(&node, "late"));
    let wrong = Pod { port: lab.dice.port(), ..late.clone() };
    let app = lab.app_service(&[&wrong]);
    Case::healthy()
        .meanwhile([lab.start_pod(&late), late.serve(Server::App, late.port)])
        .attempt(
            web.get(app.target()),
            Refused,
            Expect::failed("nothing-listens").naming(&[&late.netns, &late.port]),
        )
        .machine_wide(Step::NOTHING)
        .drill(|play| {
            let mut command = std::process::Command::new(&play.settings.svctrace);
            command.args(["trace", "--json", "--", "cat"]).env("HOME", "/nowhere");
            play.judge().whole(&play.trace_script_with(&mut command)?)
        })
}

/// Someone deletes the qdisc that holds the tracer's filters, where there is no TCX.
fn qdisc_deleted(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    let web = lab.pod(&node, "web");
    let (pod, dns) = lab.dns(&node);
    let delete =
        node.tc(format!("qdisc replace dev {0} clsact\nqdisc del dev {0} clsact", pod.veth));
    let expect = Expect::ok().showing(&[&web.veth, &pod.veth]);
    Case::healthy().meanwhile(delete).attempt(web.lookup(dns.target()), Works, expect)
}

/// iptables-legacy is first used while the tracer runs. Then its modules go, and load once more.
fn module_loaded(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    let (web, late) = (lab.pod(&node, "web"), lab.pod(&node, "late"));
    let (_, dns) = lab.dns(&node);
    let rule = format!("-A FORWARD -s {} -m comment --comment late-arrival -j DROP", late.address);
    let rule = node.restore("iptables-legacy", "filter", rule);
    let load = node.run("modprobe ip_tables");
    let expect = Expect::failed("rule-drop").naming(&[&"legacy", &"late-arrival"]);
    Case::fault(unload(LEGACY_MODULES))
        .works(web.lookup(dns.target()))
        .attempt(late.lookup(dns.target()), TimesOut, expect)
        .machine_wide(Step::NOTHING)
        .drill(move |play| {
            let mut tracer = play.start_tracer("--json --timeout 2s -- cat")?;
            for change in [load.clone(), unload("ip_tables").then(load.clone())] {
                let before = bpf_ids(&tracer, "link_id:")?;
                play.stage.apply(&change)?;
                let is_probed = || Ok(!bpf_ids(&tracer, "link_id:")?.is_subset(&before));
                poll_until("the module is probed", is_probed)?;
            }
            play.stage.apply(&rule)?;
            play.perform(false)?;
            tracer.close_input();
            play.judge().whole(&tracer.trace()?)
        })
}

fn bridged_reply(lab: &mut Lab) -> Case {
    let SharedBridge { web, dns, off, expect, .. } = shared_bridge(lab);
    Case::fault(off).attempt(web.lookup_unconnected(dns.target()), WrongSource, expect)
}

fn no_tracefs(lab: &mut Lab) -> Case {
    bridged_reply(lab).drill(|play| {
        let mut command = hiding("/sys/kernel/tracing", &play.tracer("--json --timeout 2s -- cat"));
        play.judge().whole(&play.trace_script_with(&mut command)?)
    })
}

/// Between them, these findings need every kind of probe, legacy rules, and a socket's owner.
fn fewest_capabilities(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    let web = lab.pod(&node, "web");
    let ((pod, dns), (app_pod, app)) = (lab.dns(&node), lab.app(&node));
    let policy = Policy::dropping(lab, &pod, 20);
    let mistaken = Pod { port: lab.dice.port(), ..app_pod.clone() };
    Case::fault([policy.install, lab.sync(&app.backed_by(&[&mistaken]))])
        .attempt(web.lookup(dns.target()), TimesOut, policy.expect)
        .attempt(
            web.get(app.target()),
            Refused,
            Expect::failed("nothing-listens").naming(&[&app_pod.port]),
        )
        .drill(|play| {
            let setpriv = ["setpriv", "--bounding-set", CAPABILITIES, "--inh-caps=-all"];
            let mut command = wrapped(&setpriv, &play.tracer("--json --timeout 2s -- cat"));
            play.judge().whole(&play.trace_script_with(&mut command)?)
        })
}

/// The kernel refuses to do it twice.
fn lock_down() -> Result<()> {
    if !fs::read_to_string(LOCKDOWN)?.contains("[confidentiality]") {
        fs::write(LOCKDOWN, "confidentiality")?;
    }
    Ok(())
}

/// Only tc works there.
fn lockdown(lab: &mut Lab) -> Case {
    let SharedBridge { web, dns, off, expect, .. } = shared_bridge(lab);
    // The reply's conntrack state cannot be read.
    let case = Case::fault(off).attempt(
        web.lookup_unconnected(dns.target()),
        WrongSource,
        expect.likely(),
    );
    case.machine_wide(Step::NOTHING).needs([Feature::Lockdown]).drill(|play| {
        lock_down()?;
        let trace = play.trace_script()?;
        let missing = trace.start["coverage"]["missing"].to_string();
        ensure!(
            mentions(&missing, "lockdown|locked down"),
            "the coverage should say why: {missing}"
        );
        Judge { kprobes: false, ..play.judge() }.whole(&trace)
    })
}

/// No tracepoint covers its veth there, so tc must come to it.
fn lockdown_new_pod(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    let (_, dns) = lab.dns(&node);
    let late = lab.future_pod(&node, "late");
    let (start, veth) = (lab.start_pod(&late), late.veth.clone());
    let case =
        Case::healthy().attempt(late.lookup(dns.target()), Works, Expect::ok().showing(&[&veth]));
    case.machine_wide(Step::NOTHING).needs([Feature::Lockdown]).drill(move |play| {
        lock_down()?;
        let mut tracer = play.start_tracer("--json -- cat")?;
        play.stage.apply(&start)?;
        poll_until("the new veth has programs", || has_tc_programs(&node.netns, &veth))?;
        play.perform(false)?;
        tracer.close_input();
        Judge { kprobes: false, ..play.judge() }.whole(&tracer.trace()?)
    })
}

/// Egress is attached last.
fn has_tc_programs(netns: &str, device: &str) -> Result<bool> {
    sys::within(netns, || match Feature::Tcx.is_present() {
        true => Ok(!SchedClassifier::query_tcx(device, TcAttachType::Egress)?.1.is_empty()),
        false => Ok(!run_here(&["tc", "filter", "show", "dev", device, "egress"], "")?.is_empty()),
    })
}
