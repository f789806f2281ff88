//! Findings beside 250 pods and 20,000 rules are as exact as on a small node, and prompt.

use std::time::{Duration, Instant};

use anyhow::ensure;

use super::prelude::*;
use crate::client::Symptom;

const PODS: u16 = 250;
const RULES: u32 = 20_000;
const PROMPTLY: Duration = Duration::from_secs(1);

pub fn add(all: &mut Catalogue) {
    all.add("large-node/prompt-and-exact", &[ROUTED], large_node);
}

fn large_node(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    let (web, (pod, dns)) = (lab.pod(&node, "web"), lab.dns(&node));
    let failing = lab.server_pod(&node, "failing", Server::FailingApp);
    let (app, crowd) = (lab.app_service(&[&failing]), lab.dice.network(false));
    let idle = |number: u16| {
        let host = Host {
            netns: format!("idle{number}-{}", web.netns),
            address: nth(crowd, 2 + number),
            device: "eth0".into(),
        };
        Pod { host, veth: format!("idle{number}"), ..web.clone() }
    };
    let idle: Vec<_> = (0..PODS - 3).map(idle).collect();
    let rules: String = (0..RULES)
        .map(|it| {
            format!("-A OTHERS -p tcp -d 198.18.{}.{} --dport 80 -j RETURN\n", it / 250, it % 250)
        })
        .collect();
    lab.given(idle.iter().map(|it| lab.start_pod(it)).collect::<Step>());
    lab.given(lab.iptables(
        &node,
        "nat",
        format!(":OTHERS - [0:0]\n{rules}-A KUBE-SERVICES -j OTHERS"),
    ));
    Case::fault(node.ip(format!("link set {} down", pod.veth))).alone_on_machine().drill(
        move |play| {
            let fence: String = idle.iter().map(|it| format!("--netns {} ", it.netns)).collect();
            let mut tracer = play.start_tracer(&format!("{fence} --timeout 1s -- cat"))?;
            let begun = Instant::now();
            play.stage.apply(&web.lookup(dns.target()).aside(Symptom::TimesOut))?;
            let took = tracer.stdout.await_line(|line| line.contains("link-down, proven"))? - begun;
            play.note(|| Ok(format!("the finding came after {took:?}")))?;
            ensure!(took < play.dilated(PROMPTLY), "the finding came after {took:?}");
            play.attempt(&web.get(app.target()), Works, false)?;
            tracer.close_input();
            tracer.wait()?;
            ensure!(tracer.stdout.text().contains("HTTP 503"), "{}", tracer.stdout.text());
            Ok(())
        },
    )
}
