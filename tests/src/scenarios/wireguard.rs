//! Two nodes whose pods reach each other through WireGuard.

use anyhow::{Result, ensure};

use super::prelude::*;
use crate::stage::packages::{DATAPATHS, unpack};
use crate::stage::{output_of, run_here};

const DEVICE: &str = "cni-wg";
const PORT: u16 = 51871;

pub fn add(all: &mut Catalogue) {
    let mut add = |name: &str, layout: Layout, describe: fn(&mut Lab, Tunnel) -> Case| {
        all.add(name, &[layout.two_nodes()], move |lab| {
            let tunnel = Tunnel::new(lab);
            describe(lab, tunnel).machine_wide(Step::NOTHING)
        });
    };
    add("healthy/wireguard", ROUTED, healthy);
    add("wireguard/no-peer", ROUTED, no_peer);
    add("wireguard/source-not-allowed", ROUTED.ipv6(), source_not_allowed);
    add("wireguard/handshake-filtered", ROUTED, handshake_filtered);
    add("wireguard/wrong-key", ROUTED, wrong_key);
    add("wireguard/port-filtered", ROUTED, port_filtered);
    add("wireguard/mtu", ROUTED, mtu);
    add("wireguard/keeps-no-key", ROUTED, keeps_no_key);
}

/// A shell command that prints it.
fn private_key(index: usize) -> String {
    format!("printf 'a-secret-key-of-lab-node-%07d' {index} | base64")
}

fn public_key(index: usize) -> String {
    format!("{} | wg pubkey", private_key(index))
}

struct Tunnel {
    near: Node,
    far: Node,
    web: Pod,
    pod: Pod,
    dns: Service,
}

impl Tunnel {
    fn new(lab: &mut Lab) -> Self {
        let (near, far) = (lab.first_node(), lab.last_node());
        let (web, (pod, dns)) = (lab.pod(&near, "web"), lab.dns(&far));
        let join = |node: &Node, peer: &Node| {
            node.shell(format!(
                "ip link add {DEVICE} up type wireguard
                 {} | wg set {DEVICE} listen-port {PORT} private-key /proc/self/fd/0
                 wg set {DEVICE} peer $({}) endpoint {} allowed-ips {}
                 ip route replace {3} dev {DEVICE}",
                private_key(node.index),
                public_key(peer.index),
                peer.at(PORT),
                peer.pod_net
            ))
        };
        lab.given([unpack(DATAPATHS), join(&near, &far), join(&far, &near)]);
        Self { near, far, web, pod, dns }
    }

    fn lookup(&self) -> Client {
        self.web.lookup(self.dns.target())
    }

    fn filter(&self, lab: &Lab) -> Step {
        lab.iptables(&self.far, "filter", format!("-I INPUT -p udp --dport {PORT} -j DROP"))
    }
}

fn allow(node: &Node, peer: &Node, range: impl std::fmt::Display) -> Step {
    node.shell(format!("wg set {DEVICE} peer $({}) allowed-ips {range}", public_key(peer.index)))
}

fn healthy(lab: &mut Lab, it: Tunnel) -> Case {
    let (_, app) = lab.app(&it.far);
    Case::healthy()
        .options(super::healthy::everything(lab))
        .attempt(it.lookup(), Works, Expect::ok().showing(&[&"in WireGuard", &it.far.at(PORT)]))
        .works(it.web.get_again(app.target(), 200_000))
        .works(it.web.ping(it.pod.address))
}

fn no_peer(_: &mut Lab, it: Tunnel) -> Case {
    let expect =
        Expect::failed("wireguard-no-peer").naming(&[&DEVICE, &it.pod.address, &it.far.at(PORT)]);
    Case::fault(allow(&it.near, &it.far, it.far.address))
        .attempt(it.lookup(), TimesOut, expect)
        .fix(allow(&it.near, &it.far, it.far.pod_net))
}

fn source_not_allowed(_: &mut Lab, it: Tunnel) -> Case {
    let expect =
        || Expect::failed("wireguard-source-not-allowed").naming(&[&DEVICE, &it.web.address]);
    Case::fault(allow(&it.far, &it.near, it.near.address))
        .attempt(it.lookup(), TimesOut, expect())
        .alone(&it.far, expect())
}

fn handshake_filtered(lab: &mut Lab, it: Tunnel) -> Case {
    let expect = Expect::failed("wireguard-no-handshake").naming(&[&it.far.at(PORT)]);
    Case::fault(it.filter(lab))
        .options("--port 53")
        .attempt(
            it.lookup(),
            TimesOut,
            expect.clone().naming(&[&"INPUT"]).advising(&[&format!("allow UDP port {PORT}")]),
        )
        .alone(&it.near, expect.likely())
}

/// The handshake arrives, and is ignored.
fn wrong_key(_: &mut Lab, it: Tunnel) -> Case {
    let rekey =
        it.far.shell(format!("{} | wg set {DEVICE} private-key /proc/self/fd/0", private_key(7)));
    let expect = Expect::failed("wireguard-no-handshake").likely().advising(&[&"public key"]);
    Case::fault(rekey).attempt(it.lookup(), TimesOut, expect)
}

/// The session is older than the rule.
fn port_filtered(lab: &mut Lab, it: Tunnel) -> Case {
    let expect = Expect::failed("tunnel-port-filtered").naming(&[&"WireGuard", &PORT, &"INPUT"]);
    Case::fault([it.lookup().aside(Works), it.filter(lab)]).options("--port 53").attempt(
        it.lookup(),
        TimesOut,
        expect,
    )
}

/// The pods' MTU leaves no room for the tunnel, and the server is never told.
fn mtu(lab: &mut Lab, it: Tunnel) -> Case {
    let (_, app) = lab.app(&it.far);
    let mute = lab.iptables(&it.far, "filter", "-I OUTPUT -p icmp -j DROP");
    let expect = Expect::failed("mtu-black-hole").naming(&[&DEVICE, &1420]);
    Case::fault([it.lookup().aside(Works), mute])
        .takes(4)
        .attempt(it.web.get_again(app.target(), 20_000), TimesOut, expect)
        .side_effects(&["download-stalled"])
}

/// With whole packets and every flow, so with the handshake, and with a finding that reads the peers.
fn keeps_no_key(lab: &mut Lab, it: Tunnel) -> Case {
    let unknown = lab.far_address();
    Case::fault(it.near.ip(format!("route add {unknown} dev {DEVICE}")))
        .works(it.lookup())
        .attempt(it.web.lookup((unknown, 53).into()), TimesOut, Expect::failed("wireguard-no-peer"))
        .drill(|play| {
            let keys = [0, 1].into_iter().flat_map(|node| [private_key(node), public_key(node)]);
            let bytes =
                |key| Ok(output_of(&["sh", "-c", &format!("{key} | base64 -d")], "")?.stdout);
            shows_none_of(play, &keys.map(bytes).collect::<Result<Vec<_>>>()?)
        })
}

/// Neither the recording nor any output holds the middle of a key, as bytes, hex, base64 or a JSON list.
pub fn shows_none_of(play: &Play, keys: &[Vec<u8>]) -> Result<()> {
    let (file, page) = (play.stage.file("trace.pcapng"), play.stage.file("trace.html"));
    let all = super::healthy::everything(play.lab);
    let mut tracer = play.start_tracer(&format!(
        "--json --timeout 2s {all} --snaplen 2000 -w {file} --html {page} -- cat"
    ))?;
    play.perform(false)?;
    tracer.close_input();
    play.judge().whole(&tracer.trace()?)?;
    let texts =
        [tracer.stdout.text(), tracer.stderr.text(), play.render(std::slice::from_ref(&file))?];
    let shown = [std::fs::read(file)?, std::fs::read(page)?, texts.concat().into_bytes()].concat();
    for key in keys {
        let middle = &key[3..15];
        let hex: String = middle.iter().map(|byte| format!("{byte:02x}")).collect();
        let base64 = run_here(
            &["sh", "-c", &format!("printf {hex} | tr a-f A-F | basenc -d --base16 | base64")],
            "",
        )?;
        let listed = serde_json::to_string(middle)?;
        for form in [
            middle,
            hex.as_bytes(),
            base64.trim().as_bytes(),
            listed.trim_matches(['[', ']']).as_bytes(),
        ] {
            ensure!(!shown.windows(form.len()).any(|it| it == form), "a key is shown: {form:?}");
        }
    }
    Ok(())
}
