//! The printed commands, run against Debian's own ufw, firewalld and Docker.
//!
//! They are daemons that change the whole machine, so they run only in a guest.

use std::net::IpAddr;
use std::process::Command;

use anyhow::ensure;

use super::filter::by_policy;
use super::prelude::*;
use crate::stage::packages::{FIREWALLS, unpack};

pub fn add(all: &mut Catalogue) {
    all.add("firewall/ufw", &[ROUTED], ufw);
    all.add("firewall/firewalld", &[ROUTED.nftables()], firewalld);
    all.add("firewall/docker", &[ROUTED.nftables()], docker);
}

/// The node listens on this many ports.
fn served<const N: usize>(lab: &mut Lab) -> [u16; N] {
    let (node, ports) = (lab.first_node(), [(); N].map(|()| lab.dice.port()));
    lab.given(ports.map(|port| node.serve(Server::AppOn(node.address), port)));
    ports
}

/// One flow meets the policy of INPUT, one a rule that denies it, and one the policy of FORWARD.
fn ufw(lab: &mut Lab) -> Case {
    let (node, outside) = (lab.first_node(), lab.outside.clone());
    let (web, (_, app)) = (lab.pod(&node, "web"), lab.app(&node));
    let [closed, denied, secret] = served(lab);
    let enable = node.shell(format!(
        "cp /usr/share/ufw/ufw.conf /usr/share/ufw/iptables/*.rules /etc/ufw
         sed -i 's/^IPV6=.*/IPV6=no/' /etc/default/ufw
         sed -i 's/^LOGLEVEL=.*/LOGLEVEL=off/' /etc/ufw/ufw.conf
         ufw deny {denied}/tcp
         ufw --force enable"
    ));
    let by_rule = Expect::failed("rule-drop").advising(&[&"ufw prepend allow"]);
    Case::fault([unpack(FIREWALLS), enable])
        .options("--proto tcp")
        .attempt(
            outside.get(node.at(closed)),
            TimesOut,
            by_policy("INPUT").advising(&[&"ufw allow"]),
        )
        .attempt(outside.get(node.at(denied)), TimesOut, by_rule)
        .attempt(
            web.get(app.target()),
            TimesOut,
            by_policy("FORWARD").advising(&[&"ufw route allow"]),
        )
        .still_blocked(outside.get(node.at(secret)), TimesOut)
        .still_blocked(web.get(node.at(denied)), TimesOut)
        .still_blocked(web.echo(app.target()), TimesOut)
        .printed_fix(node.run("ufw disable"))
        .machine_wide(Step::NOTHING)
}

/// One flow meets the zone's closing reject, and one a rich rule.
fn firewalld(lab: &mut Lab) -> Case {
    let (node, outside) = (lab.first_node(), lab.outside.clone());
    let web = lab.pod(&node, "web");
    let [closed, denied, secret] = served(lab);
    let zone = format!(
        r#"<zone><interface name="{}"/><interface name="{}"/>
           <rule><port port="{denied}" protocol="tcp"/><drop/></rule></zone>"#,
        node.device, web.veth
    );
    let bus = "<busconfig><type>system</type><listen>unix:path=/run/dbus/system_bus_socket</listen>\
        <policy context='default'><allow own='*'/><allow send_destination='*'/>\
        <allow receive_sender='*'/></policy></busconfig>";
    let start = [
        node.shell("mkdir -p /run/dbus /etc/firewalld/zones"),
        node.feed("tee /etc/firewalld/zones/office.xml", zone),
        node.feed("tee /run/dbus/lab.conf", bus),
        node.start("bus", "dbus-daemon --config-file /run/dbus/lab.conf --nofork"),
        node.await_success("test -S /run/dbus/system_bus_socket"),
        node.start("firewalld", "firewalld --nofork --nopid"),
        node.await_success(
            "sleep 2; nft list chain inet firewalld filter_IN_office_deny | grep -q drop",
        ),
    ];
    let open = format!("firewall-cmd --zone=office --add-port={closed}/tcp");
    let by_rich_rule = Expect::failed("rule-drop").advising(&[&"--add-rich-rule"]);
    Case::fault([unpack(FIREWALLS), start.into()])
        .options("--proto tcp")
        .attempt(
            outside.get(node.at(closed)),
            Unreachable,
            Expect::failed("rule-reject").advising(&[&open]),
        )
        .attempt(outside.get(node.at(denied)), TimesOut, by_rich_rule)
        .still_blocked(outside.get(node.at(secret)), Unreachable)
        .still_blocked(web.get(node.at(denied)), TimesOut)
        .printed_fix(node.run("firewall-cmd --set-default-zone trusted"))
        .machine_wide(Step::NOTHING)
}

/// Two containers on one network, and a server on another.
fn docker(lab: &mut Lab) -> Case {
    let (node, port) = (lab.first_node(), lab.dice.port());
    let container = |name: &str, address: [u8; 4]| Host {
        netns: name.into(),
        address: IpAddr::from(address),
        device: "eth0".into(),
    };
    let client = container("client", [192, 0, 2, 10]);
    let stranger = container("stranger", [192, 0, 2, 11]);
    let server = container("server", [198, 51, 100, 10]);
    let run = |host: &Host, network: &str| {
        let Host { netns: name, address, .. } = host;
        node.shell(format!(
            "docker run -d --name {name} --net {network} --ip {address} \\
                --security-opt apparmor=unconfined busybox /bin/busybox sleep 3600
             touch /run/netns/{name}
             mount --bind /proc/$(docker inspect -f '{{{{.State.Pid}}}}' {name})/ns/net /run/netns/{name}"
        ))
    };
    let start = [
        node.start(
            "dockerd",
            "dockerd --storage-driver vfs --data-root /run/docker-data --bridge none",
        ),
        node.await_success("sleep 2; test -S /run/docker.sock"),
        node.shell(
            "tar -cC / bin/busybox | docker import - busybox
             docker network create --subnet 192.0.2.0/24 front
             docker network create --subnet 198.51.100.0/24 back",
        ),
        run(&client, "front"),
        run(&stranger, "front"),
        run(&server, "back"),
        server.serve(Server::App, port),
    ];
    let expect = Expect::failed("rule-drop").naming(&[&"DOCKER-ISOLATION"]);
    Case::fault([unpack(FIREWALLS), start.into()])
        .attempt(
            client.get(server.at(port)),
            TimesOut,
            expect.advising(&[&"docker network connect"]),
        )
        .still_blocked(stranger.get(server.at(port)), TimesOut)
        .printed_fix(node.run("docker network connect back client"))
        .machine_wide(
            node.shell("docker rm --force client stranger server; pkill -F /run/docker.pid"),
        )
        .drill(|play| {
            let mut command = Command::new(&play.settings.svctrace);
            command.args(["trace", "--json", "--", "cat"]).env("HOME", "/nowhere");
            let trace = play.trace_script_with(&mut command)?;
            play.judge().whole(&trace)?;
            play.check_controls()?;
            ensure!(!play.mend(Some(&trace))?.is_empty(), "no command was printed");
            play.perform(true)?;
            play.check_controls()
        })
}
