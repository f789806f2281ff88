//! Debian's own Docker and podman, each with its DNS server and a published port. They run only in a guest.

use std::process::Command;

use anyhow::{Context, ensure};

use super::prelude::*;
use crate::judge::{Trace, holds};
use crate::stage::packages::{FIREWALLS, unpack};

pub fn add(all: &mut Catalogue) {
    all.add("containers/docker", &[ROUTED.nftables()], |lab| {
        let node = lab.first_node();
        let daemon = node.start(
            "dockerd",
            "dockerd --storage-driver vfs --data-root /run/docker-data --bridge none",
        );
        let ready = node.await_success("sleep 2; test -S /run/docker.sock");
        containers(
            lab,
            "docker",
            daemon.then(ready),
            "pkill -F /run/docker.pid; while test -e /run/docker.pid; do sleep 1; done",
        )
    });
    all.add("containers/podman", &[ROUTED.nftables()], |lab| {
        let configure = lab.first_node().shell(
            r#"mkdir -p /dev/shm
            printf '[storage]\ndriver="vfs"\nrunroot="/run/containers/storage"\ngraphroot="/var/lib/containers/storage"\n' >/etc/containers/storage.conf
            printf '[engine]\ncgroup_manager="cgroupfs"\nevents_logger="none"\nruntime="runc"\n[network]\nnetwork_backend="netavark"\n' >/etc/containers/containers.conf"#,
        );
        containers(lab, "podman", configure, "true")
    });
}

/// The shop serves on port 80, and is published with the right port and with a wrong one.
fn containers(lab: &mut Lab, engine: &'static str, start: Step, stop: &str) -> Case {
    let (node, outside) = (lab.first_node(), lab.outside.clone());
    let run = format!(
        "{engine} run -d --net shop-net --security-opt apparmor=unconfined --security-opt seccomp=unconfined"
    );
    let create = node.shell(format!(
        "tar -cC / bin/busybox | {engine} import - localhost/busybox
         {engine} network create --subnet 203.0.113.0/24 shop-net
         {run} --name shop -p 8080:80 -p 8081:81 localhost/busybox /bin/busybox httpd -f -h /bin
         {run} --name shopper localhost/busybox /bin/busybox sleep 3600"
    ));
    let cleanup =
        node.shell(format!("{engine} kill shop shopper; {engine} rm shop shopper; {stop}"));
    let head = |port| format!("curl -sI --noproxy '*' http://{}/busybox", node.at(port));
    let (right, wrong) = (head(8080), head(8081));
    Case::fault([unpack(FIREWALLS), start, create]).machine_wide(cleanup).drill(move |play| {
        let svctrace = |arguments: &[&str]| {
            let output = Command::new(&play.settings.svctrace)
                .args(arguments)
                .env("HOME", "/nowhere")
                .output()?;
            let (text, errors) =
                (String::from_utf8(output.stdout)?, String::from_utf8(output.stderr)?);
            play.note(|| Ok(format!("{errors}{text}")))?;
            Trace::parse(&text, output.status.code()).context(errors)
        };
        let probed = svctrace(&["probe", "--json", "shop:80", "--from", "shopper"])?;
        // This version of aardvark-dns does not listen on TCP, and the probe rightly says so.
        let mut due = probed
            .flows
            .iter()
            .filter(|it| engine != "podman" || it.protocol != "tcp" || !it.target.ends_with(":53"));
        ensure!(due.all(|it| it.verdict == "ok"), "all should be well: {:#?}", probed.flows);
        let has_dns = probed.flows.iter().any(|it| it.rest.contains_key("dns"));
        let connection = probed
            .flows
            .iter()
            .find(|it| has_dns && it.target.ends_with(":80"))
            .context("a flow is missing")?;
        holds(&connection.details(), &[r#""client_name":"shopper""#, r#""backend_name":"shop""#])?;

        let script = format!("{right}; {wrong}");
        let published = svctrace(&[
            "trace",
            "--json",
            "--",
            "ip",
            "netns",
            "exec",
            &outside.netns,
            "sh",
            "-c",
            &script,
        ])?;
        ensure!(published.count("ok") == 1, "the right port should work: {:#?}", published.flows);
        let finding =
            published.flows.iter().flat_map(|it| &it.findings).next().context("no finding")?;
        let words = format!(
            "{} {} {} {}",
            finding.cause,
            finding.summary,
            finding.evidence.join(" "),
            finding.fix
        );
        ensure!(!words.contains("Service"), "{words}");
        holds(&words, &["nothing-listens", "shop", "Publish the port"])
    })
}
