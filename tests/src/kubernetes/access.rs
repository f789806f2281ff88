//! An API that is of no use costs one warning.

use std::net::TcpListener;

use anyhow::{Result, ensure};
use svctrace_lab::feature::Feature;
use svctrace_lab::stage::sys;

use crate::proxy::{self, Mode};
use crate::world::{AMPLE_WAIT, World, dig, flow_to, holds, is_healthy};

pub fn out_of_reach(world: &World) -> Result<()> {
    proxy::switch(world, Mode::Iptables)?;
    let (api, dns) = (&world.api, world.dns_address());
    let _mute = sys::within(&api.host.netns, || Ok(TcpListener::bind(api.host.at(6445))?))?;
    let cases = [
        (api.kubeconfig("nobody"), "forbidden"),
        (api.write_kubeconfig("closed", "admin", 6444)?, "refused"),
        (api.write_kubeconfig("mute", "admin", 6445)?, "within"),
    ];
    for (kubeconfig, words) in cases {
        let short = if Feature::Guest.is_present() { "--kube-wait 25s" } else { "--kube-wait 5s" };
        let wait = if words == "within" { short } else { "" };
        let (trace, said) = world
            .trace(&format!("--port 53 --kubeconfig {kubeconfig} {wait}"), &dig(dns, "+notcp"))?;
        let warnings: Vec<_> =
            said.lines().filter(|line| line.contains("Kubernetes API")).collect();
        ensure!(warnings.len() == 1, "one warning is due:\n{said}");
        holds(warnings[0], &[words])?;
        if words == "within" {
            let answer = said.find(&world.address(1).to_string());
            ensure!(
                answer.is_some() && answer < said.find("Kubernetes API"),
                "the command waited:\n{said}"
            );
        }
        let flow = flow_to(&trace, "udp", dns)?;
        is_healthy(flow)?;
        holds(&flow.details(), &["kube-system/kube-dns"])?;
    }
    Ok(())
}

/// Names from the API of a cluster that this machine is no node of would mislead.
pub fn mistakes(world: &World) -> Result<()> {
    let cases = [
        (format!("--netns {}", world.api.host.netns), "another cluster"),
        (format!("{} --pod default/wbe", world.fence()), "no pod default/wbe"),
    ];
    cases.iter().try_for_each(|(options, words)| {
        let tracer = world.svctrace(&format!("trace {AMPLE_WAIT} {options}"))?;
        tracer
            .stderr
            .await_line(|line| line.starts_with("warning") && line.contains(words))
            .map(drop)
    })
}
