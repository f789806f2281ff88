//! The members of a cluster, and the steps that can be taken in any of them.

use std::net::{IpAddr, SocketAddr};
use std::ops::Deref;
use std::process::Command;

use ipnet::IpNet;

use super::Step;
use crate::stage::{Process, poll_until, sys};

/// A network namespace with one main device.
#[derive(Clone)]
pub struct Host {
    pub netns: String,
    pub address: IpAddr,
    /// The device that has the address: a node's uplink, or a pod's `eth0`.
    pub device: String,
}

#[derive(Clone)]
pub struct Node {
    pub host: Host,
    pub index: usize,
    pub name: String,
    pub pod_net: IpNet,
    pub bridge: String,
    pub tunnel: String,
    pub tunnel_mac: String,
}

#[derive(Clone)]
pub struct Pod {
    pub host: Host,
    pub node: usize,
    /// The node's end of the pod's veth.
    pub veth: String,
    /// Where its server listens, if it has one.
    pub port: u16,
}

impl Host {
    pub fn at(&self, port: u16) -> SocketAddr {
        SocketAddr::new(self.address, port)
    }

    /// A shell command that prints its device's MAC address.
    pub fn print_mac(&self) -> String {
        format!("ip -n {} -brief link show {} | awk '{{print $3}}'", self.netns, self.device)
    }

    pub fn create(&self) -> Step {
        let netns = self.netns.clone();
        Step::action(move |stage| stage.create_namespace(&netns))
    }

    pub fn ip(&self, lines: impl Into<String>) -> Step {
        self.batch("ip", lines.into())
    }

    pub fn tc(&self, lines: impl Into<String>) -> Step {
        self.batch("tc", lines.into())
    }

    pub fn bridge_tool(&self, lines: impl Into<String>) -> Step {
        self.batch("bridge", lines.into())
    }

    pub fn nft(&self, script: impl Into<String>) -> Step {
        self.feed("nft -f -", script)
    }

    /// Runs a command whose words are separated by single spaces.
    pub fn run(&self, command: impl AsRef<str>) -> Step {
        self.feed(command, "")
    }

    /// Runs a shell script, which stops at the first command that fails.
    pub fn shell(&self, script: impl Into<String>) -> Step {
        let argv = vec!["sh".into(), "-ec".into(), script.into()];
        Step::Run { netns: self.netns.clone(), argv, input: String::new() }
    }

    /// Starts a program that runs until the stage ends, or discards it by `name`.
    pub fn start(&self, name: &str, command: impl Into<String>) -> Step {
        let (netns, name) = (self.netns.clone(), name.to_owned());
        let script = format!("exec {}", command.into());
        Step::action(move |stage| {
            let spawn = || Process::spawn(Command::new("sh").args(["-c", &script]));
            stage.keep(&name, sys::within(&netns, spawn)?);
            Ok(())
        })
    }

    /// Runs a shell script again and again, until it succeeds.
    pub fn await_success(&self, script: impl Into<String>) -> Step {
        let script = script.into();
        let step = self.shell(&script);
        Step::action(move |stage| {
            poll_until(&format!("`{script}` succeeds"), || Ok(stage.apply(&step).is_ok()))
        })
    }

    pub fn feed(&self, command: impl AsRef<str>, input: impl Into<String>) -> Step {
        let argv = command.as_ref().split(' ').map(String::from).collect();
        Step::Run { netns: self.netns.clone(), argv, input: input.into() }
    }

    /// Applies `iptables-restore` lines to one table, through the given iptables command.
    pub fn restore(&self, iptables: &str, table: &str, rules: impl AsRef<str>) -> Step {
        let input = format!("*{table}\n{}\nCOMMIT\n", rules.as_ref().trim_end());
        self.feed(format!("{iptables}-restore --wait --noflush"), input)
    }

    /// `key` is a path under /proc/sys/net, since device names may hold dots.
    pub fn sysctl(&self, key: impl Into<String>, value: impl ToString) -> Step {
        Step::Sysctl { netns: self.netns.clone(), key: key.into(), value: value.to_string() }
    }

    fn batch(&self, program: &'static str, lines: String) -> Step {
        Step::Batch { netns: self.netns.clone(), program, lines }
    }
}

impl Node {
    /// The tunnel device's address.
    pub fn tunnel_address(&self) -> IpAddr {
        nth(self.pod_net, 0)
    }

    /// The bridge's address.
    pub fn gateway(&self) -> IpAddr {
        nth(self.pod_net, 1)
    }
}

impl Pod {
    pub fn endpoint(&self) -> SocketAddr {
        self.at(self.port)
    }
}

impl Deref for Node {
    type Target = Host;

    fn deref(&self) -> &Host {
        &self.host
    }
}

impl Deref for Pod {
    type Target = Host;

    fn deref(&self) -> &Host {
        &self.host
    }
}

pub fn nth(net: IpNet, offset: u16) -> IpAddr {
    match net.network() {
        IpAddr::V4(base) => IpAddr::V4((base.to_bits() + u32::from(offset)).into()),
        IpAddr::V6(base) => IpAddr::V6((base.to_bits() + u128::from(offset)).into()),
    }
}
