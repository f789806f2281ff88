//! The client's request gets through, and the one that its server makes for it does not.

use std::net::SocketAddr;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use nix::sys::signal::Signal::{SIGCONT, SIGSTOP};

use super::prelude::*;
use crate::judge::Trace;
use crate::stage::{DEADLINE, Process, sys};

pub fn add(all: &mut Catalogue) {
    all.add("chain/upstream-blocked", &[ROUTED, BRIDGED.vxlan()], |lab| blocked(lab, false));
    all.add("chain/only-the-client-selected", &[ROUTED], |lab| blocked(lab, true));
    all.add("chain/beside-load", &[ROUTED], beside_load);
    all.add("chain/upstream-slow", &[ROUTED], upstream_slow);
    all.add("chain/libc-glibc", &[ROUTED], |lab| one_report(lab, false));
    all.add("chain/libc-musl", &[ROUTED], |lab| one_report(lab, true));
    all.add("chain/haproxy-tcp", &[ROUTED], |lab| haproxy(lab, "tcp"));
    all.add("chain/haproxy-http", &[BRIDGED], |lab| haproxy(lab, "http"));
    all.add("chain/sidecar", &[ROUTED], sidecar);
    all.add("probe/from-a-sidecar", &[ROUTED], probe_from_sidecar);
    all.add("chain/unrelated-failure-beside", &[ROUTED], unrelated_failure);
}

fn configured(host: &Host, name: &str, text: String) -> (String, Step) {
    let file = format!("{}/{}-{name}", sys::SCRATCH, host.netns);
    (file.clone(), host.feed(format!("tee {file}"), text))
}

fn listening(host: &Host, port: u16) -> Step {
    host.await_success(format!("ss -Hltn | grep -q ':{port} '"))
}

/// A pod asks dnsmasq on its node, which asks CoreDNS by its Service, which asks an upstream.
struct Resolvers {
    web: Pod,
    cache: SocketAddr,
    upstream: Pod,
    block: Step,
    unblock: Step,
}

fn resolvers(lab: &mut Lab) -> Resolvers {
    let (near, far) = (lab.first_node(), lab.last_node());
    let (web, core) = (lab.pod(&near, "web"), Pod { port: 53, ..lab.pod(&far, "coredns") });
    let upstream = lab.server_pod(&far, "upstream", Server::Dnsmasq);
    let (service, cache) = (lab.dns_service(&[&core]), SocketAddr::new(lab.far_address(), 53));
    let (file, write) =
        configured(&core, "Corefile", format!(".:53 {{\n forward . {}\n}}\n", upstream.address));
    lab.given([
        write,
        core.start("coredns", format!("\"$SVCTRACE_LAB_COREDNS\" -quiet -conf {file}")),
        near.ip(format!("address add {} dev lo", cache.ip())),
        near.start("cache", format!(
            "dnsmasq -k -C /dev/null -R -h -u root -g root --pid-file= -z -a {} -S {} -c 0 --host-record={},192.0.2.7",
            cache.ip(), service.address, dns::NAME
        )),
        listening(&core, 53),
        listening(&near, 53),
    ]);
    let rule = |verb| {
        lab.iptables(
            &far,
            "filter",
            format!(
                "{verb} FORWARD -d {} -m comment --comment egress-deny -j DROP",
                upstream.address
            ),
        )
    };
    Resolvers { web, cache, block: rule("-I"), unblock: rule("-D"), upstream }
}

impl Resolvers {
    fn lookup(&self) -> Client {
        self.web.resolve(0, self.cache, vec![vec![(dns::EXTERNAL_NAME.into(), dns::A)]])
    }
}

fn by_the_rule() -> Expect {
    Expect::failed("rule-drop").likely_without_kprobes().naming(&[
        &"egress-deny",
        &"dnsmasq",
        &"coredns",
    ])
}

fn has_chain(client: &Pod, hops: usize) -> impl Fn(&Trace) -> Result<()> + use<> {
    let address = client.address;
    move |trace| {
        let mut own =
            trace.flows.iter().filter(|it| it.ends().is_some_and(|(from, _)| from.ip() == address));
        let chain =
            own.find_map(|it| it.findings.first()).map(|it| &it.chain[..]).unwrap_or_default();
        ensure!(chain.len() == hops, "{hops} hops are due: {chain:#?}");
        let is_shown =
            |hop: &serde_json::Value| trace.flows.iter().any(|it| it.rest["id"] == hop["id"]);
        ensure!(chain.iter().all(is_shown), "a flow of the chain is not shown: {chain:#?}");
        Ok(())
    }
}

fn blocked(lab: &mut Lab, selects: bool) -> Case {
    let all = resolvers(lab);
    let case = Case::fault(all.block.clone())
        .attempt(all.lookup(), TimesOut, by_the_rule())
        .side_effects(&["rule-drop"])
        .check(has_chain(&all.web, 2));
    if selects { case.options(format!("--host {}", all.web.address)) } else { case }
}

fn beside_load(lab: &mut Lab) -> Case {
    const PER_SECOND: u32 = 4000;
    let (all, busy) = (resolvers(lab), lab.pod(&lab.first_node(), "busy"));
    let (cache, lookup, busy_host) = (all.cache, all.lookup(), busy.host.clone());
    let load = Step::action(move |_| {
        sys::within(&busy.netns, || {
            let (socket, start) = (udp_socket(cache, 0, DEADLINE)?, Instant::now());
            for number in 0..2 * PER_SECOND {
                std::thread::sleep(
                    (Duration::from_secs(number.into()) / PER_SECOND)
                        .saturating_sub(start.elapsed()),
                );
                socket.send_to(&dns::query(dns::NAME, dns::A), cache)?;
                socket.recv(&mut [0; 512])?;
            }
            Ok(())
        })
    });
    Case::fault(all.block).alone_on_machine().drill(move |play| {
        let mut tracer = play.start_tracer(&format!("--json --host {} -- cat", all.web.address))?;
        let pause = busy_host.run("sleep 0.5");
        play.stage.apply(&Step::at_once(vec![
            load.clone(),
            pause.then(lookup.clone().aside(TimesOut)),
        ]))?;
        tracer.close_input();
        let trace = tracer.trace()?;
        ensure!(
            trace.count("ok") == 0
                && trace.flows.iter().all(|it| it.findings[0].cause == "rule-drop"),
            "{:#?}",
            trace.flows
        );
        has_chain(&all.web, 2)(&trace)
    })
}

fn upstream_slow(lab: &mut Lab) -> Case {
    let all = resolvers(lab);
    let client = super::slowness::released(
        all.lookup(),
        all.upstream.signal_server(53, SIGCONT),
        Duration::from_millis(1300),
    );
    let expect =
        Expect::degraded("slow-reply").naming(&[&all.upstream.netns, &"unread in the socket"]);
    Case::fault(all.upstream.signal_server(53, SIGSTOP))
        .attempt(client, Works, expect)
        .side_effects(&["slow-reply"])
        .check(has_chain(&all.web, 2))
}

/// Takes the arguments of `getent ahosts NAME`.
pub const LOOK_UP: &str = "#include <netdb.h>\nint main(int n, char **v) { struct addrinfo *a; return getaddrinfo(v[2], 0, 0, &a) != 0; }";

/// One lookup by the C library makes many questions, retries and health checks.
fn one_report(lab: &mut Lab, is_musl: bool) -> Case {
    let all = resolvers(lab);
    let settings = format!(
        "nameserver {}\nsearch svc.cluster.local\noptions ndots:5 timeout:1 attempts:2\n",
        all.cache.ip()
    );
    let (file, write) = configured(&all.web, "resolv.conf", settings);
    let program = if is_musl { format!("{file}.musl") } else { "getent".into() };
    lab.given([
        write,
        all.web.feed(format!("musl-gcc -static -x c -o {program} -"), LOOK_UP).only_if(is_musl),
    ]);
    let look_up = move |outcome| {
        all.web.shell(format!("unshare --mount sh -c 'mount --bind {file} /etc/resolv.conf && {outcome} {program} ahosts {}'", dns::EXTERNAL_NAME))
    };
    Case::healthy().drill(move |play| {
        let mut reports =
            [(Step::NOTHING, ""), (all.block.clone(), "!")].into_iter().map(|(change, outcome)| {
                play.stage.apply(&change)?;
                let mut tracer = play.start_tracer("--timeout 1s -- cat")?;
                play.stage.apply(&look_up(outcome))?;
                tracer.close_input();
                tracer.wait().map(|_| tracer.stdout.text())
            });
        let (healthy, broken) = (reports.next().expect("two")?, reports.next().expect("two")?);
        play.note(|| Ok(format!("{healthy}\n{broken}")))?;
        ensure!(
            healthy.contains("Search path: 1 lookup,") && !healthy.contains("FAILED"),
            "{healthy}"
        );
        ensure!(
            broken.matches("FAILED").count() == 1 && broken.contains("egress-deny"),
            "one report is due:\n{broken}"
        );
        ensure!(broken.contains("Chain") && !broken.contains("ndots"), "{broken}");
        play.stage.apply(&all.unblock)
    })
}

fn start_haproxy(pod: &Pod, mode: &str, port: u16, server: &str) -> Step {
    let settings = format!(
        "defaults\n mode {mode}\n retries 0\n timeout connect 5s\n timeout client 30s\n timeout server 30s\n\
         listen all\n bind :{port}\n server one {server}\n"
    );
    let (file, write) = configured(pod, "haproxy.cfg", settings);
    let root = "$SVCTRACE_LAB_HAPROXY/usr";
    let command = format!(
        "env LD_LIBRARY_PATH=\"{root}/lib/$(uname -m)-linux-gnu\" \"{root}/sbin/haproxy\" -db -f {file}"
    );
    [write, pod.start("haproxy", command), listening(pod, port)].into()
}

fn by_inference(backend: &Pod) -> Expect {
    Expect::failed("nothing-listens").likely().naming(&[&"haproxy", &backend.endpoint()])
}

fn haproxy(lab: &mut Lab, mode: &str) -> Case {
    let node = lab.first_node();
    let (web, proxy, backend) =
        (lab.pod(&node, "web"), lab.pod(&node, "proxy"), lab.pod(&node, "app"));
    lab.given(start_haproxy(&proxy, mode, proxy.port, &backend.endpoint().to_string()));
    let target = lab.app_service(&[&proxy]).target();
    Case::healthy()
        .attempt(web.get(target), if mode == "tcp" { Reset } else { Works }, by_inference(&backend))
        .side_effects(&["nothing-listens"])
        .check(has_chain(&web, 1))
        .fix(backend.serve(Server::App, backend.port))
}

/// The pod's own rule sends what is for the Service to its proxy.
fn with_sidecar(lab: &mut Lab) -> (Pod, Pod, SocketAddr) {
    let node = lab.first_node();
    let (web, backend) = (lab.pod(&node, "web"), lab.pod(&node, "app"));
    let (target, port) = (lab.app_service(&[&backend]).target(), lab.dice.port());
    let redirect = format!("-A OUTPUT -p tcp -d {} -j REDIRECT --to-ports {port}", target.ip());
    lab.given([
        start_haproxy(&web, "tcp", port, &backend.endpoint().to_string()),
        lab.iptables(&web, "nat", redirect),
    ]);
    (web, backend, target)
}

fn sidecar(lab: &mut Lab) -> Case {
    let (web, backend, target) = with_sidecar(lab);
    Case::healthy()
        .options(format!("--port {}", target.port()))
        .attempt(web.get(target), Reset, by_inference(&backend))
        .side_effects(&["nothing-listens"])
        .fix(backend.serve(Server::App, backend.port))
}

fn probe_from_sidecar(lab: &mut Lab) -> Case {
    let (web, backend, target) = with_sidecar(lab);
    Case::healthy().drill(move |play| {
        let probe = |due: &str, status| {
            let mut command: Command =
                play.whole_fence().subcommand(&play.settings.svctrace, "probe");
            let mut probe =
                Process::spawn(command.args(["--from", &web.netns, &format!("{target}/tcp")]))?;
            let (code, text) = (probe.wait()?.code(), probe.stdout.text());
            ensure!(
                text.contains(due) && code == Some(status),
                "`{due}` is due, with {status}: {code:?}\n{text}{}",
                probe.stderr.text()
            );
            Ok(())
        };
        probe("proxy hung up", 1)?;
        play.stage.apply(&backend.serve(Server::App, backend.port))?;
        probe("proxied", 0)
    })
}

/// The server has not even read the request, so another process's failure in its pod is not the cause.
fn unrelated_failure(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    let (web, (pod, app)) = (lab.pod(&node, "web"), lab.app(&node));
    let stray = pod.curl(web.at(lab.dice.port())).aside(Refused);
    let client =
        super::slowness::released(web.get(app.target()), stray, Duration::from_millis(300));
    Case::fault(pod.signal_server(pod.port, SIGSTOP))
        .attempt(client, TimesOut, Expect::failed("server-silent"))
        .side_effects(&["nothing-listens"])
}
