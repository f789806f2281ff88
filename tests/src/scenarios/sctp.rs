//! A Service that carries SCTP.

use std::io::{Read, Write};
use std::net::SocketAddr;
use std::time::Duration;

use anyhow::Result;
use socket2::{Domain, Socket, Type};

use super::filter::Policy;
use super::prelude::*;
use crate::stage::{DEADLINE, sys};

pub fn add(all: &mut Catalogue) {
    let mut add = |name: &str, layout: Layout, describe: fn(&mut Lab, Association) -> Case| {
        all.add(name, &[layout], move |lab| {
            let association = Association::new(lab);
            describe(lab, association).needs([Feature::Sctp])
        });
    };
    add("sctp/dropped", ROUTED, |lab, it| {
        let policy = Policy::dropping(lab, &it.pod, 2);
        let expect = policy.expect.via(it.pod.endpoint()).advising(&[&"-p sctp"]);
        Case::fault(policy.install)
            .attempt(it.client(), TimesOut, expect)
            .printed_fix(policy.remove)
    });
    add("sctp/no-endpoints", ROUTED, |lab, it| {
        let expect = Expect::failed("service-no-endpoints").likely_without_kprobes();
        Case::fault(lab.sync(&it.service.backed_by(&[]))).attempt(
            it.client(),
            TimesOut,
            expect.naming(&[&it.service.name]),
        )
    });
    add("sctp/wrong-port", ROUTED.ipv6(), |lab, it| {
        let mistaken = Pod { port: lab.dice.port(), ..it.pod.clone() };
        let expect = Expect::failed("refused").likely().naming(&[&"ABORT", &it.pod.netns]);
        Case::fault(lab.sync(&it.service.backed_by(&[&mistaken]))).attempt(
            it.client(),
            Refused,
            expect,
        )
    });
    add("sctp/reply-bridged", BRIDGED, |lab, it| {
        let setting = format!("bridge/{}", lab.bridge_netfilter_setting());
        let expect = Expect::failed("reply-bridged-past-nat").via(it.pod.endpoint());
        Case::fault(lab.first_node().sysctl(setting, 0)).attempt(it.client(), TimesOut, expect)
    });
    add("sctp/only-heartbeats-pass", ROUTED, |lab, it| {
        let rule = "-I FORWARD -p sctp --chunk-types any DATA -j DROP";
        let expect = Expect::failed("rule-drop").likely_without_kprobes().naming(&[&"FORWARD"]);
        Case::fault(lab.iptables(&lab.first_node(), "filter", rule))
            .attempt(it.client(), TimesOut, expect)
            .takes(4)
    });
    add("healthy/sctp", BRIDGED, |_, it| {
        let expect = Expect::ok().via(it.pod.endpoint()).showing(&[&"INIT-ACK"]);
        Case::healthy().attempt(it.client(), Works, expect)
    });
}

struct Association {
    web: Pod,
    pod: Pod,
    service: Service,
}

impl Association {
    fn new(lab: &mut Lab) -> Self {
        let node = lab.first_node();
        let (web, pod, port) = (lab.pod(&node, "web"), lab.pod(&node, "amf"), lab.dice.port());
        let service = lab.service("core/amf", port, &[("ngap", Sctp)], &[&pod]);
        Self { web, pod, service }
    }

    /// It plays the server too, and sends ten messages there and back, each of several packets.
    fn client(&self) -> Client {
        let (pod, target) = (self.pod.clone(), self.service.target());
        Client::new(&self.web, Sctp, target, "an SCTP association", move |turn: Turn| {
            let listener = sys::within(&pod.netns, || socket(target, DEADLINE))?;
            listener.set_reuse_address(true)?;
            listener.bind(&pod.endpoint().into())?;
            listener.listen(1)?;
            std::fs::write("/proc/sys/net/sctp/hb_interval", "100")?;
            std::fs::write("/proc/sys/net/sctp/rto_initial", "1000")?;
            let mut near = socket(target, DEADLINE)?;
            near.connect_timeout(&target.into(), turn.patience)?;
            let (mut far, mut message) = (listener.accept()?.0, [7; 4000]);
            far.set_read_timeout(Some(turn.patience))?;
            for _ in 0..10 {
                near.write_all(&message)?;
                far.read_exact(&mut message)?;
                far.write_all(&message)?;
                near.read_exact(&mut message)?;
            }
            drop(near);
            Ok(if far.read(&mut message)? == 0 { Works } else { Reset })
        })
    }
}

fn socket(like: SocketAddr, patience: Duration) -> Result<Socket> {
    let socket =
        Socket::new(Domain::for_address(like), Type::STREAM, Some(socket2::Protocol::SCTP))?;
    socket.set_read_timeout(Some(patience))?;
    Ok(socket)
}
