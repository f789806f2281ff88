//! Two nodes, the control plane, CoreDNS and a client pod, and ways to run svctrace among them.

use std::cell::{Cell, RefCell};
use std::fs;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use ipnet::IpNet;
use serde_json::Value;
pub use svctrace_lab::judge::holds;
use svctrace_lab::judge::{Flow, Trace};
use svctrace_lab::plan::{BRIDGED, Dice, Lab, Pod, nth};
use svctrace_lab::stage::{Process, Stage, output_of, sys};
use svctrace_lab::tracer::Fence;

use crate::api::{self, Api};
use crate::objects;
use crate::proxy::Mode;

pub const CLIENT: &str = "default/web";
pub const NAME: &str = "kubernetes.default.svc.cluster.local";
/// A busy guest can take longer than the default to list the cluster.
pub const AMPLE_WAIT: &str = "--kube-wait 90s";
/// A node that has no kubelet.
pub const ANNEX: &str = "annex";

pub struct World {
    pub lab: RefCell<Lab>,
    pub stage: Stage,
    pub api: Api,
    pub tools: PathBuf,
    /// Holds the unpacked release and the images.
    pub built: PathBuf,
    pub web: Pod,
    pub dns: Pod,
    pub services: IpNet,
    pub dns_service: Value,
    pub mode: Cell<Option<Mode>>,
    pub has_kubelets: Cell<bool>,
    /// Where to leave the recordings that `cargo test` replays.
    pub corpus: Option<PathBuf>,
}

impl World {
    pub fn new(tools: &Path) -> Result<Self> {
        let mut lab = Lab::new(BRIDGED.two_nodes(), Dice::new("kubernetes", 0), "k");
        let node = lab.first_node();
        let (web, dns) = (lab.pod(&node, "web"), lab.pod(&node, "dns"));
        let (stage, services) = (Stage::new("k")?, lab.dice.network(false));
        stage.apply(&lab.build())?;
        for node in &lab.nodes {
            let route = format!("route replace {} via {}", node.pod_net, node.address);
            stage.apply(&lab.outside.ip(route).then(node.nft("flush ruleset")))?;
        }
        let api = Api::start(&stage, tools, &lab.outside, services)?;
        let ports = objects::dns_ports("dns");
        let dns_service = objects::service("kube-system/kube-dns", "dns", nth(services, 10), ports);
        let mut all: Vec<_> =
            lab.nodes.iter().map(|it| objects::node(&it.name, it.address)).collect();
        // No kubelet may take these two pods for its own.
        all.extend([
            objects::node(ANNEX, lab.far_address()),
            objects::running(objects::pod("kube-system/coredns", "dns", ANNEX), dns.address),
            objects::running(objects::pod(CLIENT, "web", ANNEX), web.address),
            dns_service.clone(),
        ]);
        api.create(&all)?;
        let world = Self {
            lab: RefCell::new(lab),
            built: std::env::current_exe()?.parent().context("no folder")?.into(),
            tools: tools.into(),
            mode: Cell::new(None),
            corpus: None,
            has_kubelets: Cell::new(false),
            stage,
            api,
            web,
            dns,
            services,
            dns_service,
        };
        world.start_coredns()?;
        Ok(world)
    }

    fn start_coredns(&self) -> Result<()> {
        let (file, access) = (self.stage.file("Corefile"), self.api.kubeconfig("admin"));
        fs::write(
            &file,
            format!(".:53 {{\n kubernetes cluster.local {{\n kubeconfig {access} lab\n }}\n}}\n"),
        )?;
        let mut server =
            api::start(&self.dns.netns, &self.tool("coredns"), &format!("-conf {file}"))?;
        api::until_served(&mut server, "CoreDNS answers", || {
            Ok(self.resolves(self.dns.address, "+notcp"))
        })?;
        self.stage.keep("coredns", server);
        Ok(())
    }

    pub fn tool(&self, name: &str) -> PathBuf {
        self.tools.join("bin").join(name)
    }

    /// An address for a Service.
    pub fn address(&self, number: u16) -> IpAddr {
        nth(self.services, number)
    }

    pub fn dns_address(&self) -> IpAddr {
        self.address(10)
    }

    /// `transport` is `+tcp` or `+notcp`.
    pub fn resolves(&self, server: IpAddr, transport: &str) -> bool {
        self.ask(server, transport).trim() == self.address(1).to_string()
    }

    /// What dig prints.
    pub fn ask(&self, server: IpAddr, transport: &str) -> String {
        let argv = ["dig", "+short", "+tries=1", "+time=2", transport, &format!("@{server}"), NAME];
        let output = sys::within(&self.web.netns, || output_of(&argv, ""));
        output.map(|it| String::from_utf8_lossy(&it.stdout).into()).unwrap_or_default()
    }

    /// Any command of svctrace's, on the first node. `arguments` are separated by white space.
    pub fn svctrace(&self, arguments: &str) -> Result<Process> {
        let mut command = Command::new(self.built.join("svctrace"));
        self.spawn(command.args(arguments.split_whitespace()))
    }

    pub fn spawn(&self, command: &mut Command) -> Result<Process> {
        let node = self.lab.borrow().first_node();
        command.env("KUBECONFIG", self.api.kubeconfig("admin")).env("HOME", sys::SCRATCH);
        sys::set_host_name(command, node.name.clone());
        sys::within(&node.netns, || Process::spawn(command))
    }

    /// The options that keep svctrace to the first node and its pods.
    pub fn fence(&self) -> String {
        let lab = self.lab.borrow();
        let fence = Fence { node: String::new(), namespaces: lab.namespaces_of(&lab.nodes[0]) };
        fence.options().collect::<Vec<_>>().join(" ")
    }

    /// Traces the first node while the client pod runs a shell script.
    pub fn trace(&self, options: &str, script: &str) -> Result<(Trace, String)> {
        let wait = if options.contains("--kube-wait") { "" } else { AMPLE_WAIT };
        let mut command = Command::new(self.built.join("svctrace"));
        command.args(format!("trace --json {} {wait} {options}", self.fence()).split_whitespace());
        command.args(["--", "ip", "netns", "exec", &self.web.netns, "sh", "-c", script]);
        self.finish(self.spawn(&mut command)?)
    }

    /// Gives the trace and what went to standard error.
    pub fn finish(&self, mut tracer: Process) -> Result<(Trace, String)> {
        api::await_exit(&mut tracer)?;
        let trace = tracer.trace()?;
        if api::is_verbose() {
            println!("{}", tracer.stderr.text());
            trace.flows.iter().for_each(|flow| println!("{flow}\n  {:?}", flow.rest));
        }
        Ok((trace, tracer.stderr.text()))
    }
}

pub fn dig(server: IpAddr, transport: &str) -> String {
    format!("dig +short +tries=1 +time=3 {transport} @{server} {NAME};")
}

/// The first flow of this protocol to this address.
pub fn flow_to<'a>(trace: &'a Trace, protocol: &str, address: IpAddr) -> Result<&'a Flow> {
    let is_it = |flow: &&Flow| {
        flow.protocol == protocol && flow.ends().is_some_and(|(_, target)| target.ip() == address)
    };
    let all = || trace.flows.iter().map(|flow| format!("{flow}\n")).collect::<String>();
    trace
        .flows
        .iter()
        .find(is_it)
        .with_context(|| format!("no {protocol} flow to {address} in:\n{}", all()))
}

/// The flow failed, its first finding has this cause, and that finding holds these words.
pub fn blames(flow: &Flow, cause: &str, words: &[&str]) -> Result<()> {
    let first = flow.findings.first().filter(|it| flow.verdict == "failed" && it.cause == cause);
    let first = first.with_context(|| format!("{cause} is due for {flow}"))?;
    holds(&format!("{} {} {}", first.summary, first.evidence.join(" "), first.fix), words)
}

pub fn is_healthy(flow: &Flow) -> Result<()> {
    ensure!(flow.verdict == "ok" && flow.findings.is_empty(), "this should be healthy: {flow}");
    Ok(())
}

/// The names of its client, target and backend.
pub fn is_named(flow: &Flow, names: [Option<&str>; 3]) -> Result<()> {
    let found = ["client_name", "service", "backend_name"].map(|key| flow.rest.get(key)?.as_str());
    ensure!(found == names, "{flow}\nhas the names {found:?} where {names:?} are due");
    Ok(())
}
