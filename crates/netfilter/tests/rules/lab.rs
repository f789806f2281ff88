//! A namespace with no way out, and short ways to describe a packet.

use std::io::Write;
use std::net::{SocketAddr, UdpSocket};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use engine::report::ShownRule;
use events::entrance::Entrance;
use events::link::{Link, Namespace};
use events::observation::ConntrackState;
use events::rule::{Action, Backend, Hook, PacketState, Rule, RuleQuery, RuleSearch, ServiceRules};
use events::{Protocol, Tuple};
use nix::net::if_::if_nametoindex;
use nix::sched::{CloneFlags, unshare};
use svctrace_netfilter::Rulesets;

pub const IPTABLES: [Backend; 2] = [Backend::IptablesNft, Backend::IptablesLegacy];
pub const NEW: Option<PacketState> = Some(PacketState::Tracked(ConntrackState::New));

pub struct Lab {
    pub rulesets: Rulesets,
    namespace: Namespace,
}

impl Lab {
    /// Moves this thread, and so the commands that it runs, into a new namespace. Both ends of the
    /// veth pair stay inside it.
    pub fn new() -> Self {
        unshare(CloneFlags::CLONE_NEWNET).expect("these tests need root");
        let setup = "link set lo up
            link add uplink type veth peer name pod0
            link set uplink up
            link set pod0 up
            address add 192.0.2.1/24 dev uplink
            address add 2001:db8::1/64 dev uplink nodad";
        run("ip -batch -", setup);
        let link = |name: &str, addresses: &[&str]| Link {
            index: if_nametoindex(name).unwrap(),
            name: name.into(),
            addresses: addresses.iter().map(|address| address.parse().unwrap()).collect(),
            ..Link::default()
        };
        let links = vec![
            link("lo", &["127.0.0.1/8", "::1/128"]),
            link("pod0", &[]),
            link("uplink", &["192.0.2.1/24", "2001:db8::1/64"]),
        ];
        let namespace = Namespace { links, ..Namespace::default() };
        Self { rulesets: Rulesets::default(), namespace }
    }

    pub fn find(&mut self, query: &RuleQuery) -> RuleSearch {
        self.rulesets.find_rule(query, &self.namespace).unwrap()
    }

    pub fn texts(&mut self, query: &RuleQuery) -> Vec<String> {
        self.find(query).candidates.into_iter().map(|rule| rule.text).collect()
    }

    #[track_caller]
    pub fn only(&mut self, query: &RuleQuery) -> Rule {
        let mut found = self.find(query);
        assert_eq!(found.candidates.len(), 1, "{query:?}\n{found:#?}");
        found.candidates.remove(0)
    }

    /// Runs the rule's two commands, and checks that it is listed and then gone.
    #[track_caller]
    pub fn remove(&mut self, query: &RuleQuery, rule: &Rule, listed_as: &str) {
        let command = listed(rule, listed_as).remove_command;
        run(&command, "");
        let same = |other: &Rule| {
            (&other.chain, &other.text, &other.element) == (&rule.chain, &rule.text, &rule.element)
        };
        assert!(!self.find(query).candidates.iter().any(same), "{rule:?}: {command}");
    }

    pub fn service(&mut self, protocol: Protocol, address: &str) -> ServiceRules {
        self.rulesets.service(1, protocol, address.parse().unwrap()).unwrap()
    }

    /// A change may take a moment to show, since a copy is kept for as long as it was costly.
    pub fn await_service(&mut self, protocol: Protocol, address: &str, expected: &str) {
        let deadline = Instant::now() + Duration::from_secs(30);
        while summary(&self.service(protocol, address)) != expected && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(10));
        }
        assert_eq!(summary(&self.service(protocol, address)), expected);
    }
}

/// Runs the command that lists the rule.
#[track_caller]
pub fn listed(rule: &Rule, listed_as: &str) -> ShownRule {
    let shown = engine::shown(rule, &Entrance::Here);
    let listing = run(&shown.list_command, "");
    assert!(listing.contains(listed_as), "{}:\n{listing}", shown.list_command);
    shown
}

/// The rule is listed, and no command removes it.
#[track_caller]
pub fn kept(rule: &Rule, listed_as: &str) {
    assert_eq!(listed(rule, listed_as).remove_command, "");
}

/// The port that was asked about, or `-`, and then its siblings.
pub fn summary(rules: &ServiceRules) -> String {
    let ports = [rules.port.as_ref()].into_iter().chain(rules.siblings.iter().map(Some));
    let lines = ports.map(|port| {
        let Some(port) = port else { return "-".into() };
        let endpoints: Vec<_> = port.endpoints.iter().map(|endpoint| endpoint.address).collect();
        format!(
            "{} {}/{} {endpoints:?}",
            port.name.as_deref().unwrap_or("?"),
            port.address.port(),
            port.protocol
        )
    });
    lines.collect::<Vec<_>>().join("; ")
}

#[track_caller]
pub fn run(command: &str, input: &str) -> String {
    let mut shell = Command::new("bash");
    shell.args(["-c", command]).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = shell.spawn().unwrap();
    // A command that stops reading has failed, and says why below.
    let _ = writeln!(child.stdin.take().unwrap(), "{input}");
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success(), "{command}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).into()
}

#[track_caller]
pub fn nft(script: &str) {
    run("nft -f -", script);
}

pub fn tool(backend: Backend, v6: bool) -> String {
    backend.name().replace("iptables", if v6 { "ip6tables" } else { "iptables" })
}

/// Loads rules as if each had already counted a packet.
#[track_caller]
pub fn restore_used(backend: Backend, v6: bool, rules: &str) {
    let lines = rules.lines().map(str::trim).map(|line| match line {
        _ if line.starts_with("-A") => format!("[1:60] {line}"),
        _ if line.starts_with(':') => format!("{line} [1:60]"),
        _ => line.into(),
    });
    run(
        &format!("{}-restore --counters", tool(backend, v6)),
        &lines.collect::<Vec<_>>().join("\n"),
    );
}

#[track_caller]
pub fn restore(backend: Backend, rules: &str) {
    let lines: Vec<_> = rules.lines().map(str::trim).collect();
    run(&format!("{}-restore", tool(backend, false)), &lines.join("\n"));
}

/// Sends one datagram from the uplink's address, and describes it as if it had been dropped.
pub fn send(to: &str) -> RuleQuery {
    let socket = UdpSocket::bind("192.0.2.1:0").unwrap();
    let refusal = socket.send_to(b"?", to).expect_err("a rule should have stopped it");
    assert_eq!(refusal.raw_os_error(), Some(libc::EPERM));
    RuleQuery {
        input: Some("".into()),
        ..udp(&socket.local_addr().unwrap().to_string(), to, Hook::Output)
    }
}

/// A new connection's datagram, from `pod0` to `uplink`, that was dropped.
pub fn udp(from: &str, to: &str, hook: Hook) -> RuleQuery {
    let tuple = Tuple { src: from.parse().unwrap(), dst: to.parse().unwrap() };
    RuleQuery {
        netns: 1,
        action: Action::Drop,
        translated_to: None,
        protocol_number: None,
        site: None,
        hooks: vec![hook],
        protocol: Protocol::Udp,
        tuple,
        tcp_flags: None,
        icmp_type: None,
        length: Some(60),
        input: Some("pod0".into()),
        output: Some("uplink".into()),
        mark: Some(0),
        state: NEW,
        status: None,
        original: Some(tuple),
    }
}

pub fn syn(from: &str, to: &str, hook: Hook) -> RuleQuery {
    RuleQuery { protocol: Protocol::Tcp, tcp_flags: Some(2), ..udp(from, to, hook) }
}

pub fn dnat(query: RuleQuery, to: &str) -> RuleQuery {
    RuleQuery {
        action: Action::Dnat,
        translated_to: Some(to.parse::<SocketAddr>().unwrap()),
        ..query
    }
}
