//! However the tracer ends, the node is as it was.

use std::collections::BTreeSet;
use std::fs;

use anyhow::{Result, ensure};
use aya::programs::{SchedClassifier, TcAttachType, loaded_programs};
use nix::fcntl::{FcntlArg, fcntl};
use nix::sys::signal::Signal::{self, SIGHUP, SIGINT, SIGKILL, SIGTERM};

use super::command_line::wrapped;
use super::filter::Policy;
use super::prelude::*;
use crate::judge::Trace;
use crate::stage::tc::{Hook, TcProgram};
use crate::stage::{Process, poll_until, run_here, sys};

pub fn add(all: &mut Catalogue) {
    for signal in [SIGINT, SIGTERM, SIGHUP] {
        let name = format!("harmless/{}", signal.as_str().to_lowercase());
        all.add(&name, &[BRIDGED], move |lab| {
            shared_node(lab).drill(move |play| signalled(play, signal))
        });
    }
    all.add("harmless/nohup", &[ROUTED], |lab| lookup(lab).drill(under_nohup));
    all.add("harmless/closed-pipe", &[BRIDGED], |lab| shared_node(lab).drill(closed_pipe));
    all.add("harmless/signal-while-blocked", &[BRIDGED], |lab| shared_node(lab).drill(blocked));
    all.add("harmless/sigkill", &[BRIDGED], |lab| shared_node(lab).drill(killed));
    all.add("harmless/two-tracers", &[BRIDGED], |lab| shared_node(lab).drill(two_tracers));
    all.add("harmless/only-watches", &[ROUTED.nftables()], only_watches);
    all.add("harmless/loads-no-module", &[ROUTED], loads_no_module);
    all.add("harmless/deleted-pod-is-freed", &[ROUTED], deleted_pod_is_freed);
}

/// A healthy node where others have a clsact filter, an `ingress` qdisc and, if they can, TCX.
fn shared_node(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    let web = lab.pod(&node, "web");
    let (pod, dns) = lab.dns(&node);
    let bystander =
        |hook, device| TcProgram::on_ingress("bystander", hook, device, node.address).attach(&node);
    let tcx = bystander(Hook::Tcx, &node.bridge);
    lab.given([
        bystander(Hook::Clsact(1), &web.veth),
        node.tc(format!("qdisc add dev {} ingress", pod.veth)),
        Step::action(move |stage| stage.apply(&tcx.clone().only_if(Feature::Tcx.is_present()))),
    ]);
    Case::healthy().works(web.lookup(dns.target()))
}

/// Every qdisc, filter and TCX program in the lab.
fn attachments(play: &Play) -> Result<String> {
    let here = || {
        let (mut questions, mut tcx) = (String::from("qdisc show\n"), String::new());
        for device in &nix::net::if_::if_nameindex()? {
            let name = device.name().to_string_lossy();
            questions +=
                &format!("filter show dev {name} ingress\nfilter show dev {name} egress\n");
            for direction in [TcAttachType::Ingress, TcAttachType::Egress] {
                if Feature::Tcx.is_present() {
                    let (_, programs) = SchedClassifier::query_tcx(&name, direction)?;
                    tcx.extend(
                        programs.iter().map(|it| format!("tcx {name} {direction:?} {}\n", it.id())),
                    );
                }
            }
        }
        Ok(run_here(&["tc", "-batch", "-"], &questions)? + &tcx)
    };
    play.whole_fence().namespaces.iter().map(|netns| sys::within(netns, here)).collect()
}

fn ensure_same(before: &str, after: &str) -> Result<()> {
    ensure!(before == after, "the node has changed from\n{before}\nto\n{after}");
    Ok(())
}

fn programs_of(tracer: &Process) -> Result<BTreeSet<u32>> {
    bpf_ids(tracer, "prog_id:")
}

/// The ids of one kind among the descriptors that a process holds.
pub fn bpf_ids(tracer: &Process, key: &str) -> Result<BTreeSet<u32>> {
    let descriptors = fs::read_dir(format!("/proc/{}/fdinfo", tracer.id()))?.flatten();
    let details: String =
        descriptors.filter_map(|entry| fs::read_to_string(entry.path()).ok()).collect();
    let ids: BTreeSet<_> =
        details.lines().filter_map(|line| line.strip_prefix(key)?.trim().parse().ok()).collect();
    ensure!(!ids.is_empty(), "the tracer holds no BPF program");
    Ok(ids)
}

fn await_unloaded(programs: &BTreeSet<u32>) -> Result<()> {
    poll_until("the tracer's programs are unloaded", || {
        Ok(!loaded_programs().flatten().any(|program| programs.contains(&program.id())))
    })
}

fn lookup(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    let web = lab.pod(&node, "web");
    Case::healthy().works(web.lookup(lab.dns(&node).1.target()))
}

fn under_nohup(play: &Play) -> Result<()> {
    let mut tracer = Process::spawn(&mut wrapped(&["nohup"], &play.tracer("--json -- cat")))?;
    tracer.await_tracing()?;
    tracer.signal(SIGHUP)?;
    std::thread::sleep(play.dilated(std::time::Duration::from_millis(100)));
    play.perform(false)?;
    tracer.close_input();
    play.judge().whole(&tracer.trace()?)
}

fn signalled(play: &Play, signal: Signal) -> Result<()> {
    let before = attachments(play)?;
    let mut tracer = play.start_tracer("--json")?;
    let programs = programs_of(&tracer)?;
    play.perform(false)?;
    tracer.signal(signal)?;
    play.judge().whole(&tracer.trace()?)?;
    ensure_same(&before, &attachments(play)?)?;
    await_unloaded(&programs)
}

/// As in `svctrace trace | head -1`.
fn closed_pipe(play: &Play) -> Result<()> {
    let before = attachments(play)?;
    let (reader, writer) = std::io::pipe()?;
    let mut tracer = Process::spawn_writing_to(&mut play.tracer("--json"), writer.into())?;
    tracer.await_tracing()?;
    let programs = programs_of(&tracer)?;
    drop(reader);
    poll_until("the tracer notices", || play.perform(false).and_then(|()| tracer.has_exited()))?;
    tracer.wait()?;
    ensure!(!tracer.stderr.text().contains("panicked"), "{}", tracer.stderr.text());
    ensure_same(&before, &attachments(play)?)?;
    await_unloaded(&programs)
}

/// Its reader takes nothing. Ctrl-C still detaches at once, and SIGTERM ends it.
fn blocked(play: &Play) -> Result<()> {
    let before = attachments(play)?;
    for signal in [SIGINT, SIGTERM] {
        let (mut reader, writer) = std::io::pipe()?;
        fcntl(&writer, FcntlArg::F_SETPIPE_SZ(4096))?;
        let mut tracer = Process::spawn_writing_to(&mut play.tracer("--json"), writer.into())?;
        tracer.await_tracing()?;
        let waiting_in = format!("/proc/{}/wchan", tracer.id());
        poll_until("the tracer is blocked", || {
            play.perform(false)?;
            Ok(fs::read_to_string(&waiting_in)?.contains("pipe_write"))
        })?;
        tracer.signal(signal)?;
        poll_until("the tracer has detached", || Ok(attachments(play)? == before))?;
        if signal == SIGINT {
            let output = std::io::read_to_string(&mut reader)?;
            let trace = Trace::parse(&output, tracer.wait()?.code())?;
            ensure!(trace.count("ok") > 0 && trace.count("failed") == 0, "{}", trace.summary);
        } else {
            ensure!(tracer.wait()?.code() == Some(2), "{}", tracer.stderr.text());
        }
    }
    Ok(())
}

/// Whatever it leaves passes traffic, and the next run removes it.
fn killed(play: &Play) -> Result<()> {
    let before = attachments(play)?;
    let mut tracer = play.start_tracer("--json")?;
    let programs = programs_of(&tracer)?;
    tracer.signal(SIGKILL)?;
    tracer.wait()?;
    play.perform(false)?;
    play.judge().whole(&play.trace_script()?)?;
    ensure_same(&before, &attachments(play)?)?;
    await_unloaded(&programs)
}

/// The first to start ends first, and must not take away what the second still uses.
fn two_tracers(play: &Play) -> Result<()> {
    let before = attachments(play)?;
    let mut first = play.start_tracer("--json -- cat")?;
    let mut second = play.start_tracer("--json -- cat")?;
    play.perform(false)?;
    first.close_input();
    play.judge().whole(&first.trace()?)?;
    play.perform(false)?;
    second.close_input();
    let trace = second.trace()?;
    play.judge().whole(&trace)?;
    let hops: Vec<_> = trace.flows.iter().map(|flow| flow.timeline.len()).collect();
    ensure!(
        matches!(hops[..], [with, without] if with == without),
        "the timelines have {hops:?} steps"
    );
    ensure_same(&before, &attachments(play)?)
}

fn dropped_lookup(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    let web = lab.pod(&node, "web");
    let (pod, dns) = lab.dns(&node);
    let policy = Policy::dropping(lab, &pod, 20);
    Case::fault(policy.install).attempt(web.lookup(dns.target()), TimesOut, policy.expect)
}

/// It names a rule with no other program on PATH, and merely asking creates no legacy table.
fn only_watches(lab: &mut Lab) -> Case {
    let netns = lab.first_node().netns.clone();
    let script = "nft --handle list ruleset; ip route show table all; ip rule; ip link; \
                  cd /proc/thread-self/net; cat ip*_tables_names; \
                  cd /proc/sys/net; grep -rs . bridge ipv4/conf ipv4/ip_forward netfilter/nf_log; true";
    let state = move || sys::within(&netns, || run_here(&["sh", "-c", script], ""));
    dropped_lookup(lab).drill(move |play| {
        let before = state()?;
        let mut command = play.tracer(&format!("--json --timeout {}s -- /bin/cat", play.timeout()));
        play.judge().whole(&play.trace_script_with(command.env("PATH", "/nowhere"))?)?;
        ensure_same(&before, &state()?)
    })
}

/// Unloads modules as soon as the last scenario's namespaces have let go of them.
pub fn unload(modules: &'static str) -> Step {
    Step::action(move |_| {
        ensure!(Feature::Guest.is_present(), "modules may be unloaded only in a guest");
        let argv: Vec<_> =
            ["modprobe", "--remove", "--all"].into_iter().chain(modules.split(' ')).collect();
        poll_until(&format!("{modules} can be unloaded"), || Ok(run_here(&argv, "").is_ok()))
    })
}

pub const LEGACY_MODULES: &str = "iptable_filter iptable_nat iptable_raw iptable_mangle ip_tables";

fn loads_no_module(lab: &mut Lab) -> Case {
    lab.given([unload(LEGACY_MODULES), unload("ip_vs_rr ip_vs udp_diag tcp_diag")]);
    let modules = || -> Result<String> {
        let listed = fs::read_to_string("/proc/modules")?;
        // Where there is no TCX, these two are what a tc program attaches with.
        let names = listed.lines().filter_map(|line| line.split(' ').next());
        Ok(names
            .filter(|name| !["sch_ingress", "cls_bpf"].contains(name))
            .collect::<Vec<_>>()
            .join(" "))
    };
    dropped_lookup(lab).machine_wide(Step::NOTHING).drill(move |play| {
        let before = modules()?;
        play.judge().whole(&play.trace_script()?)?;
        ensure_same(&before, &modules()?)
    })
}

/// A namespace takes its veth with it, but only once nothing holds it.
fn deleted_pod_is_freed(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    let web = lab.pod(&node, "web");
    let (pod, _) = lab.dns(&node);
    let refused = Expect::failed("nothing-listens");
    // The finding makes the tracer read the pod's sockets.
    Case::healthy()
        .attempt(node.get(web.at(80)), Refused, refused)
        .works(web.lookup(pod.endpoint()))
        .drill(move |play| {
            let mut tracer = play.start_tracer("--json -- cat")?;
            play.perform(false)?;
            tracer.stdout.await_line(|line| line.contains("nothing-listens"))?;
            play.stage.delete_namespace(&web.netns)?;
            poll_until("the pod's veth is gone", || {
                sys::within(&node.netns, || Ok(nix::net::if_::if_nametoindex(&*web.veth).is_err()))
            })?;
            tracer.close_input();
            tracer.trace().map(drop)
        })
}
