//! A node with a bridge, pods and one Service, and the load that crosses it.
//!
//! It begins with the fewest rules that still translate and filter, so that a tracer's share of the work
//! is at its largest. One thread plays both ends, so no time goes to scheduling.

use std::fs::File;
use std::io::{Read, Write};
use std::net::{IpAddr, Ipv4Addr, TcpListener, TcpStream, UdpSocket};
use std::path::Path;
use std::process::Command;

use anyhow::Result;
use nix::sys::signal::Signal;
use socket2::{Domain, Socket, Type};

use crate::client::dns;
use crate::plan::{Host, Step};
use crate::stage::cgroup::balance;
use crate::stage::tc::Frontend;
use crate::stage::{DEADLINE, Process, Stage, sys};
use crate::tracer::Fence;

const SERVICE: IpAddr = IpAddr::V4(Ipv4Addr::new(10, 96, 0, 10));
pub const DNS_PORT: u16 = 53;
pub const OTHER_PORT: u16 = 9000;
const RULES: &str = "*nat
-A PREROUTING -d 10.96.0.10 -j DNAT --to 10.244.0.3
COMMIT
*filter
:KUBE-FORWARD - [0:0]
-A FORWARD -j KUBE-FORWARD
-A KUBE-FORWARD -m conntrack --ctstate INVALID -j DROP
-A KUBE-FORWARD -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT
COMMIT
";

pub struct Rig {
    pub stage: Stage,
    pub node: Host,
    /// The client, the server, and idle ones.
    pods: Vec<Host>,
}

impl Rig {
    pub fn new() -> Result<Self> {
        let rig = Self { stage: Stage::new("bench")?, node: host("node", 1), pods: Vec::new() };
        rig.stage.apply(&Step::from([
            quiet(&rig.node),
            rig.node.sysctl("ipv4/ip_forward", 1),
            rig.node.sysctl("bridge/bridge-nf-call-iptables", 1),
            rig.node.ip("link add cni0 address 02:00:00:00:01:00 up type bridge mcast_snooping 0"),
            rig.node.ip("address add 10.244.0.1/24 dev cni0"),
            rig.node.feed("iptables-nft-restore", RULES),
        ]))?;
        Ok(rig)
    }

    pub fn grow_to(&mut self, pods: u8) -> Result<()> {
        for number in self.pods.len() as u8..pods {
            let pod = host(&format!("pod{number}"), number + 2);
            let Host { netns, address, .. } = &pod;
            self.stage.apply(&Step::from([
                quiet(&pod),
                self.node.ip(format!(
                    "link add veth{number} up master cni0 type veth peer eth0 netns {netns}"
                )),
                pod.ip(format!("address add {address}/24 dev eth0\nlink set eth0 up")),
                pod.ip("route add default via 10.244.0.1"),
            ]))?;
            self.pods.push(pod);
        }
        self.stage.await_path(&self.pods[0], &self.pods[1])?;
        self.stage.await_path(&self.pods[0], &self.node)
    }

    /// Puts so many of kube-proxy's Services ahead of the one that is used.
    pub fn have_services(&self, count: u16) -> Result<()> {
        let (mut chains, mut rules) = (String::new(), String::new());
        for number in 0..count {
            let ([high, low], name) = (number.to_be_bytes(), format!("shop/app-{number}:http"));
            let (service, endpoint) =
                (format!("KUBE-SVC-{number:016}"), format!("KUBE-SEP-{number:016}"));
            chains += &format!(":{service} - [0:0]\n:{endpoint} - [0:0]\n");
            rules += &format!(
                "-A KUBE-SERVICES -d 10.97.{high}.{low} -p tcp --dport 80 -m comment --comment \"{name} cluster IP\" -j {service}\n\
                 -A {service} -m comment --comment \"{name} -> 10.245.{high}.{low}:8080\" -j {endpoint}\n\
                 -A {endpoint} -p tcp -m comment --comment \"{name}\" -j DNAT --to 10.245.{high}.{low}:8080\n"
            );
        }
        let first = format!(
            "*nat\n:KUBE-SERVICES - [0:0]\n{chains}-A PREROUTING -j KUBE-SERVICES\n{rules}"
        );
        let all = if count == 0 { RULES.into() } else { RULES.replace("*nat\n", &first) };
        self.stage.apply(&self.node.feed("iptables-nft-restore", all))
    }

    pub fn balance_at_the_socket(&self) -> Result<()> {
        let backend = Some((self.pods[1].address, DNS_PORT).into());
        let programs = ["cil_sock4_connect", "cil_sock4_sendmsg", "cil_sock4_recvmsg"];
        self.stage.apply(&balance(
            &programs,
            Some(Frontend { address: (SERVICE, DNS_PORT).into(), backend }),
        ))
    }

    /// Starts `svctrace WORDS`, with its results and its recording going to files.
    pub fn svctrace(&self, svctrace: &Path, words: &str) -> Result<Process> {
        let namespaces = self.pods.iter().chain([&self.node]).map(|it| it.netns.clone()).collect();
        let (name, options) = words.split_once(' ').unwrap_or((words, ""));
        let mut command = Fence { node: "node".into(), namespaces }.subcommand(svctrace, name);
        command.args(options.split_whitespace()).args(["--max-size", "400M"]);
        match name {
            "watch" => command.args(["--dir", &self.stage.file("incidents")]),
            _ => command.args(["--overwrite", "-w", &self.stage.file("recording")]),
        };
        let results = File::create(self.stage.file("results"))?;
        let tracer = Process::spawn_writing_to(&mut command, results.into())?;
        tracer.await_tracing().map(|()| tracer)
    }

    /// Stops svctrace, and returns its line of totals.
    pub fn totals(&self, mut tracer: Process) -> Result<String> {
        tracer.signal(Signal::SIGINT)?;
        tracer.wait()?;
        let results = std::fs::read_to_string(self.stage.file("results"))?;
        Ok(results.lines().rfind(|line| line.contains(" lost")).unwrap_or("no totals").into())
    }

    pub fn tcpdump(&self) -> Result<Process> {
        let mut command = Command::new("tcpdump");
        command.args(["-Z", "root", "-i", "any", "-w", &self.stage.file("tcpdump"), "port", "53"]);
        let tcpdump = sys::within(&self.node.netns, || Process::spawn(&mut command))?;
        tcpdump.stderr.await_line(|line| line.contains("listening on")).map(|_| tcpdump)
    }

    /// Runs `work` with a function that makes one UDP exchange from a new port, which is DNS on its port.
    pub fn with_new_flows<T>(
        &self,
        port: u16,
        work: impl FnOnce(&Action) -> Result<T>,
    ) -> Result<T> {
        let (server, query) = (self.udp_server(port)?, dns::query(dns::NAME, dns::A));
        let lookup = || {
            let client = UdpSocket::from(Socket::new(Domain::IPV4, Type::DGRAM, None)?);
            client.connect((SERVICE, port))?;
            let mut message = [1; 128];
            if port == DNS_PORT {
                message[..query.len()].copy_from_slice(&query);
            }
            message[..2].copy_from_slice(&fastrand::u16(..).to_be_bytes());
            round_trip(&client, &server, &mut message[..query.len()])
        };
        sys::within(&self.pods[0].netns, || work(&lookup))
    }

    /// The same for one round trip of a long UDP conversation.
    pub fn with_round_trips<T>(&self, work: impl FnOnce(&Action) -> Result<T>) -> Result<T> {
        let server = self.udp_server(OTHER_PORT)?;
        let client = sys::within(&self.pods[0].netns, || Ok(UdpSocket::bind("0.0.0.0:0")?))?;
        client.connect((SERVICE, OTHER_PORT))?;
        work(&|| round_trip(&client, &server, &mut [1; 47]))
    }

    /// The same for so many more bytes each way on one TCP connection.
    pub fn with_stream<T>(
        &self,
        out: usize,
        back: usize,
        work: impl FnOnce(&Action) -> Result<T>,
    ) -> Result<T> {
        let listener = self.listener()?;
        let connect = || Ok(TcpStream::connect((SERVICE, OTHER_PORT))?);
        let (client, server) = (sys::within(&self.pods[0].netns, connect)?, listener.accept()?.0);
        client.set_nodelay(true)?;
        let chunk = std::cell::RefCell::new(vec![1; out.max(back)]);
        work(&|| {
            pass(&client, &server, &mut chunk.borrow_mut()[..out])?;
            pass(&server, &client, &mut chunk.borrow_mut()[..back])
        })
    }

    /// The same for a whole connection with one request.
    pub fn with_connections<T>(&self, work: impl FnOnce(&Action) -> Result<T>) -> Result<T> {
        let listener = self.listener()?;
        let connection = || {
            let (client, server) =
                (TcpStream::connect((SERVICE, OTHER_PORT))?, listener.accept()?.0);
            pass(&client, &server, &mut [1; 100])?;
            pass(&server, &client, &mut [1; 500])
        };
        sys::within(&self.pods[0].netns, || work(&connection))
    }

    fn listener(&self) -> Result<TcpListener> {
        sys::within(&self.pods[1].netns, || Ok(TcpListener::bind(("0.0.0.0", OTHER_PORT))?))
    }

    fn udp_server(&self, port: u16) -> Result<UdpSocket> {
        let socket = sys::within(&self.pods[1].netns, || Ok(UdpSocket::bind(("0.0.0.0", port))?))?;
        socket.set_read_timeout(Some(DEADLINE))?;
        Ok(socket)
    }
}

pub type Action<'a> = dyn Fn() -> Result<()> + 'a;

fn host(netns: &str, number: u8) -> Host {
    Host { netns: netns.into(), address: [10, 244, 0, number].into(), device: "eth0".into() }
}

/// Without IPv6, a new device sends nothing of its own.
fn quiet(host: &Host) -> Step {
    host.create().then(host.sysctl("ipv6/conf/default/disable_ipv6", 1))
}

fn pass(mut from: &TcpStream, mut to: &TcpStream, bytes: &mut [u8]) -> Result<()> {
    from.write_all(bytes)?;
    Ok(to.read_exact(bytes)?)
}

fn round_trip(client: &UdpSocket, server: &UdpSocket, message: &mut [u8]) -> Result<()> {
    const IS_RESPONSE: u8 = 0x80;
    client.send(message)?;
    let (_, from) = server.recv_from(message)?;
    message[2] |= IS_RESPONSE;
    server.send_to(message, from)?;
    client.recv(message)?;
    Ok(())
}
