//! Two nodes whose pods reach each other through ESP.

use super::prelude::*;

const KEY: &str = "secret-key-of-ipsec1";
const SPI: u32 = 0xc11;

pub fn add(all: &mut Catalogue) {
    let mut add = |name: &str, layout: Layout, describe: fn(&mut Lab, Tunnel) -> Case| {
        all.add(name, &[layout.two_nodes()], move |lab| {
            let tunnel = Tunnel::new(lab);
            describe(lab, tunnel).machine_wide(Step::NOTHING)
        });
    };
    add("healthy/ipsec", ROUTED, healthy);
    add("ipsec/no-state", ROUTED, no_state);
    add("ipsec/wrong-key-for-replies", ROUTED.ipv6(), wrong_key_for_replies);
    add("ipsec/replay", ROUTED, replay);
    add("ipsec/policy", ROUTED, policy);
    add("ipsec/senders-policy", ROUTED, senders_policy);
    add("ipsec/esp-filtered", ROUTED, filtered);
    add("ipsec/keeps-no-key", ROUTED, |lab, it| {
        no_state(lab, it).drill(|play| super::wireguard::shows_none_of(play, &[KEY.into()]))
    });
}

struct Tunnel {
    near: Node,
    far: Node,
    web: Pod,
    dns: Service,
}

fn id(from: &Node, to: &Node, spi: u32) -> String {
    format!("src {} dst {} proto esp spi {spi}", from.address, to.address)
}

fn state(from: &Node, to: &Node, key: &str, more: &str) -> String {
    format!(
        "xfrm state add {} reqid 1 mode tunnel aead rfc4106(gcm(aes)) {key} 128 {more}",
        id(from, to, SPI)
    )
}

fn pods_policy(from: &Node, to: &Node, direction: &str, request: u32) -> String {
    format!(
        "xfrm policy update src {} dst {} dir {direction} tmpl src {} dst {} proto esp reqid {request} mode tunnel",
        from.pod_net, to.pod_net, from.address, to.address
    )
}

/// Gives the receiver another association in the place of its own.
fn replace(from: &Node, to: &Node, key: &str, more: &str) -> Step {
    forget(from, to).then(to.ip(state(from, to, key, more)))
}

fn forget(from: &Node, to: &Node) -> Step {
    to.ip(format!("xfrm state delete {}", id(from, to, SPI)))
}

impl Tunnel {
    fn new(lab: &mut Lab) -> Self {
        let (near, far) = (lab.first_node(), lab.last_node());
        let (web, (_, dns)) = (lab.pod(&near, "web"), lab.dns(&far));
        for (node, peer) in [(&near, &far), (&far, &near)] {
            let states = [state(node, peer, KEY, ""), state(peer, node, KEY, "")];
            let policies = [
                pods_policy(node, peer, "out", 1),
                pods_policy(peer, node, "in", 1),
                pods_policy(peer, node, "fwd", 1),
            ];
            lab.given(node.ip([&states[..], &policies].concat().join("\n")));
        }
        Self { near, far, web, dns }
    }

    fn lookup(&self) -> Client {
        self.web.lookup(self.dns.target())
    }
}

/// The nodes' own traffic is in transport mode, and passes no device in the clear.
fn healthy(lab: &mut Lab, it: Tunnel) -> Case {
    let ((_, app), port) = (lab.app(&it.far), lab.dice.port());
    let transport = |node: &Node, peer: &Node| {
        let one_way = |from: &Node, to: &Node, direction| {
            let ends = format!("src {} dst {}", from.address, to.address);
            format!(
                "xfrm state add {} reqid 2 mode transport aead rfc4106(gcm(aes)) {KEY} 128\n\
                 xfrm policy add {ends} proto tcp dir {direction} tmpl {ends} proto esp reqid 2 mode transport",
                id(from, to, SPI + 1)
            )
        };
        node.ip(format!("{}\n{}", one_way(node, peer, "out"), one_way(peer, node, "in")))
    };
    lab.given([
        transport(&it.near, &it.far),
        transport(&it.far, &it.near),
        it.far.serve(Server::App, port),
    ]);
    Case::healthy()
        .options(super::healthy::everything(lab))
        .attempt(it.lookup(), Works, Expect::ok().showing(&[&"in ESP SPI 0xc11"]))
        .works(it.web.get_again(app.target(), 200_000))
        .attempt(it.near.get(it.far.at(port)), Works, Expect::ok().showing(&[&"in ESP SPI 0xc12"]))
}

fn no_state(_: &mut Lab, it: Tunnel) -> Case {
    let expect =
        Expect::failed("ipsec-no-state").naming(&[&"0xc11", &it.far.netns]).advising(&[&"nokeys"]);
    Case::fault(forget(&it.near, &it.far))
        .options("--port 53")
        .attempt(it.lookup(), TimesOut, expect)
        .fix(it.far.ip(state(&it.near, &it.far, KEY, "")))
}

/// Alone, the client's node sees only that something of its peer's could not be read.
fn wrong_key_for_replies(_: &mut Lab, it: Tunnel) -> Case {
    let expect = || Expect::failed("ipsec-wrong-key").naming(&[&"0xc11", &it.near.netns]);
    Case::fault(replace(&it.far, &it.near, "another-key-of-ipsec", ""))
        .attempt(it.lookup(), TimesOut, expect())
        .alone(&it.near, expect().likely())
}

/// As if the sender had restarted, and counted from 1 again.
fn replay(_: &mut Lab, it: Tunnel) -> Case {
    Case::fault(replace(&it.near, &it.far, KEY, "replay-window 32 replay-seq 5000")).attempt(
        it.lookup(),
        TimesOut,
        Expect::failed("ipsec-replay").naming(&[&"0xc11"]),
    )
}

fn policy(_: &mut Lab, it: Tunnel) -> Case {
    let expect = Expect::failed("ipsec-policy-mismatch").naming(&[&"0xc11", &it.far.netns]);
    Case::fault(it.far.ip(pods_policy(&it.near, &it.far, "fwd", 9))).attempt(
        it.lookup(),
        TimesOut,
        expect,
    )
}

/// The node's own policies block TCP, and have no association for UDP.
fn senders_policy(_: &mut Lab, it: Tunnel) -> Case {
    let ends = format!("src {} dst {}", it.near.address, it.far.address);
    let policies = it.near.ip(format!(
        "xfrm policy add {ends} proto tcp dir out action block\n\
         xfrm policy add {ends} proto udp dir out tmpl {ends} proto esp reqid 9 mode transport"
    ));
    let expect = |word: &str| Expect::failed("ipsec-policy-mismatch").likely().naming(&[&word]);
    Case::fault(policies).attempt(it.near.get(it.far.at(80)), Unreachable, expect("EPERM")).attempt(
        it.near.lookup(it.far.at(53)),
        TimesOut,
        expect("no association"),
    )
}

fn filtered(lab: &mut Lab, it: Tunnel) -> Case {
    let expect = Expect::failed("tunnel-port-filtered").naming(&[&"IP protocol 50", &"INPUT"]);
    Case::fault(lab.iptables(&it.far, "filter", "-I INPUT -p esp -j DROP")).attempt(
        it.lookup(),
        TimesOut,
        expect,
    )
}
