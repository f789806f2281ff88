//! Debian's Open vSwitch, with flows of the lab's own and under OVN. They are daemons, so they run
//! only in a guest.

use std::net::SocketAddr;

use anyhow::{Context, ensure};

use super::prelude::*;
use crate::judge::Trace;
use crate::stage::packages::{DATAPATHS, unpack};
use crate::stage::{run_here, sys};

const GATEWAY_MAC: &str = "ee:ee:ee:ee:ee:ee";

pub fn add(all: &mut Catalogue) {
    let mut add = |name: &str, describe: fn(&mut Lab, Switch) -> Case| {
        all.add(name, &[ROUTED], move |lab| {
            let switch = Switch::new(lab);
            let cleanup = Step::action(|stage| {
                stage.discard("daemon");
                Ok(())
            });
            describe(lab, switch).machine_wide(cleanup)
        });
    };
    add("ovs/drop", dropped);
    add("ovs/trace-command", |lab, it| dropped(lab, it).drill(run_trace_command));
    add("ovs/nat-not-undone", not_undone);
    add("ovs/flood", flood);
    add("ovs/ovn-acl", ovn_acl);
}

/// Two pods on `br-int`, and a Service of which kube-proxy knows nothing.
struct Switch {
    node: Node,
    web: Pod,
    pod: Pod,
    target: SocketAddr,
}

impl Switch {
    fn new(lab: &mut Lab) -> Self {
        let node = lab.first_node();
        let (web, pod) = (lab.pod(&node, "web"), lab.server_pod(&node, "dns", Server::Dnsmasq));
        let it =
            Self { target: SocketAddr::new(lab.dice.address(lab.service_net), 53), node, web, pod };
        lab.given([
            unpack(DATAPATHS),
            it.node.shell("modprobe openvswitch; rm -rf /run/openvswitch /run/ovn; mkdir /run/openvswitch /run/ovn"),
            it.database("/run/openvswitch/db", "openvswitch/vswitch"),
            it.node.start("daemon switch", "/usr/lib/openvswitch-switch/ovs-vswitchd --pidfile -vconsole:warn"),
            it.node.run(format!(
                "ovs-vsctl init -- add-br br-int -- set-fail-mode br-int secure -- add-port br-int {} -- add-port br-int {}",
                it.web.veth, it.pod.veth
            )),
        ]);
        it
    }

    fn database(&self, path: &str, schema: &str) -> Step {
        Step::from([
            self.node.run(format!("ovsdb-tool create {path} /usr/share/{schema}.ovsschema")),
            self.node.start(
                &format!("daemon {path}"),
                format!("ovsdb-server {path} --remote=punix:{path}.sock -vconsole:warn"),
            ),
            self.node.await_success(format!("test -S {path}.sock")),
        ])
    }

    fn flows(&self, lines: impl Into<String>) -> Step {
        // The datapath keeps the old flows until it is told to look again.
        self.node
            .feed("ovs-ofctl add-flows br-int -", lines)
            .then(self.node.run("ovs-appctl revalidator/purge"))
    }

    /// Table 0 tracks, table 1 balances and table 2 delivers.
    fn balancer(&self) -> Step {
        let deliver = [&self.web, &self.pod].map(|pod| {
            let flow = format!(
                "table=2,priority=1,ip,nw_dst={},actions=mod_dl_dst:$mac,output:{}",
                pod.address, pod.veth
            );
            self.node
                .shell(format!("mac=$({}); ovs-ofctl add-flow br-int \"{flow}\"", pod.print_mac()))
        });
        Step::from(deliver).then(self.flows(format!(
            "table=0,priority=1,ip,actions=ct(zone=7,nat,table=1)
             table=1,priority=2,ip,nw_dst={},ct_state=+new+trk,actions=ct(commit,zone=7,nat(dst={}),table=2)
             table=1,priority=1,actions=resubmit(,2)",
            self.target.ip(),
            self.pod.address
        )))
    }
}

/// The first SYN goes to the daemon, and the second meets the datapath's flow.
fn dropped(_: &mut Lab, it: Switch) -> Case {
    let expect = Expect::failed("ovs-drop")
        .naming(&[&it.web.veth, &"ct(commit,zone=7,nat)"])
        .advising(&[&"ofproto/trace"]);
    let healthy = Expect::ok().via(it.pod.endpoint()).showing(&[&"upcall", &"ct(zone=7,nat)"]);
    Case::fault([
        it.balancer(),
        it.flows("table=2,priority=9,cookie=0xbad,tcp,tp_dst=53,actions=drop"),
    ])
    .takes(4)
    .attempt(it.web.get(it.target), TimesOut, expect)
    .attempt(it.web.lookup_unconnected(it.target), Works, healthy)
}

fn run_trace_command(play: &Play) -> anyhow::Result<()> {
    let trace: Trace = play.trace_script()?;
    let fix = &trace.flows.iter().find_map(|flow| flow.findings.first()).context("no finding")?.fix;
    let command = fix.split('`').nth(1).context("no command")?;
    let shown = sys::in_empty_namespace(|| run_here(&["sh", "-c", command], ""))?;
    ensure!(shown.contains("cookie 0xbad"), "`{command}` should show the rule:\n{shown}");
    Ok(())
}

fn not_undone(_: &mut Lab, it: Switch) -> Case {
    let from_backend = format!("table=0,ip,in_port={}", it.pod.veth);
    let expect =
        Expect::failed("ovs-nat-not-undone").naming(&[&"zone=7", &"zone=8", &it.pod.endpoint()]);
    let replies_in =
        |zone| it.flows(format!("{from_backend},priority=9,actions=ct(zone={zone},nat,table=2)"));
    Case::fault([it.balancer(), replies_in(8)])
        .attempt(it.web.lookup_unconnected(it.target), WrongSource, expect)
        .fix(replies_in(7))
}

/// Every packet is flooded, also to a port where the switch drops it.
fn flood(lab: &mut Lab, it: Switch) -> Case {
    let Switch { node, web, pod, .. } = &it;
    let to = |end: &Pod| {
        let flow = format!(
            "priority=1,ip,nw_dst={},actions=mod_dl_dst:$mac,output:{},output:spare",
            end.address, end.veth
        );
        node.shell(format!("mac=$({}); ovs-ofctl add-flow br-int \"{flow}\"", end.print_mac()))
    };
    let fault = [
        node.ip("link add spare up type veth peer back\nlink set back up"),
        node.run("ovs-vsctl add-port br-int spare -- add-port br-int back"),
        it.flows("priority=9,in_port=back,actions=drop"),
        to(web),
        to(pod),
        web.ping(pod.address).times(2).aside(Works),
        lab.iptables(pod, "filter", "-I INPUT -p tcp -j DROP"),
    ];
    Case::fault(fault)
        .takes(4)
        .options(super::healthy::everything(lab))
        .works(web.ping(pod.address).times(2))
        .works(web.lookup(pod.endpoint()).times(2))
        .attempt(
            web.get(pod.endpoint()),
            TimesOut,
            Expect::failed("rule-drop").naming(&[&pod.netns]),
        )
}

/// One logical switch with a load balancer, behind a router that is the pods' gateway.
fn ovn_acl(_: &mut Lab, it: Switch) -> Case {
    let Switch { node, web, pod, target } = &it;
    let port = |pod: &Pod| {
        format!(
            "ovn-nbctl lsp-add pods {0} -- lsp-set-addresses {0} \"$({1}) {2}\"
             ovs-vsctl set interface {0} external_ids:iface-id={0}",
            pod.veth,
            pod.print_mac(),
            pod.address
        )
    };
    let configure = node.shell(format!(
        "ovs-vsctl set open . external_ids:system-id=node external_ids:ovn-remote=unix:/run/ovn/ovnsb_db.sock \
            external_ids:ovn-encap-type=geneve external_ids:ovn-encap-ip={address}
         ovn-nbctl init -- ls-add pods -- lr-add router -- lrp-add router gateway {GATEWAY_MAC} {gateway}/{length} \
            -- lsp-add pods up -- lsp-set-type up router -- lsp-set-addresses up router -- lsp-set-options up router-port=gateway \
            -- lb-add udp {target} {backend} udp -- lb-add tcp {target} {backend} tcp -- ls-lb-add pods udp -- ls-lb-add pods tcp
         {}
         {}
         ovn-nbctl acl-add pods to-lport 1001 'outport == \"{port}\" && tcp' drop",
        port(web),
        port(pod),
        address = node.address,
        gateway = node.gateway(),
        length = node.pod_net.prefix_len(),
        backend = pod.endpoint(),
        port = pod.veth,
    ));
    let start = [
        it.database("/run/ovn/ovnnb_db", "ovn/ovn-nb"),
        it.database("/run/ovn/ovnsb_db", "ovn/ovn-sb"),
        configure,
        node.start("daemon northd", "ovn-northd -vconsole:warn"),
        node.start("daemon controller", "ovn-controller -vconsole:warn"),
        node.await_success(format!("ovn-nbctl lsp-get-up {} | grep -q up", pod.veth)),
        node.run("ovn-nbctl --wait=hv sync"),
    ];
    let expect = Expect::failed("ovs-drop")
        .naming(&[&web.veth])
        .advising(&[&"ofproto/trace", &"ovn-detrace"]);
    Case::fault(start)
        .takes(4)
        .attempt(web.dig_tcp(*target), TimesOut, expect)
        .attempt(web.lookup_unconnected(*target), Works, Expect::ok().via(pod.endpoint()))
        .fix(
            node.run("ovn-nbctl --wait=hv acl-del pods")
                .then(node.run("ovs-appctl revalidator/purge")),
        )
}
