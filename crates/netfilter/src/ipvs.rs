//! IPVS virtual services and their real servers.
//!
//! They are read from /proc, since looking up the generic netlink family would load the module.

use std::io::{BufRead, BufReader};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::{fs, io};

use events::Protocol;
use events::rule::{Endpoint, IpvsConnection, IpvsConnections, ServicePort};
use nix::sys::socket::{AddressFamily, SockFlag, SockType, socket};

/// The TCP and UDP services of the calling thread's namespace.
pub fn virtual_services() -> io::Result<Vec<ServicePort>> {
    match fs::read_to_string("/proc/thread-self/net/ip_vs") {
        Ok(table) => Ok(parse(&table)),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        Err(error) => Err(error),
    }
}

/// The calling thread's namespace's entries for one client address and port.
pub fn connections(client: SocketAddr) -> io::Result<IpvsConnections> {
    let table = match fs::File::open("/proc/thread-self/net/ip_vs_conn") {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Default::default()),
        table => BufReader::new(table?),
    };
    let own = |line: String| connection(&line).filter(|(from, _)| *from == client);
    let connections = table.lines().map_while(Result::ok).filter_map(own).map(|it| it.1).collect();
    Ok(IpvsConnections { connections, tcp_timeout: tcp_timeout() })
}

/// With its client.
fn connection(line: &str) -> Option<(SocketAddr, IpvsConnection)> {
    let words: Vec<_> = line.split_whitespace().collect();
    let end = |at: usize| Some(SocketAddr::new(ip(words.get(at)?)?, port(words.get(at + 1)?)?));
    let protocol = protocol(words.first()?)?;
    let state = (*words.get(7)?).into();
    Some((end(1)?, IpvsConnection { protocol, service: end(3)?, server: end(5)?, state }))
}

fn tcp_timeout() -> Option<u32> {
    const IP_VS_SO_GET_TIMEOUT: i32 = 1158;
    let socket =
        socket(AddressFamily::Inet, SockType::Datagram, SockFlag::SOCK_CLOEXEC, None).ok()?;
    let mut timeouts = [0; 12];
    crate::sockopt::get(socket, libc::IPPROTO_IP, IP_VS_SO_GET_TIMEOUT, &mut timeouts).ok()?;
    timeouts.first_chunk().map(|tcp| u32::from_ne_bytes(*tcp))
}

fn parse(table: &str) -> Vec<ServicePort> {
    let (mut services, mut current) = (Vec::new(), None);
    for line in table.lines() {
        match line.trim_start().strip_prefix("->") {
            Some(server) => match (&mut current, real_server(server)) {
                (Some(ServicePort { draining, .. }), Some((address, 0))) => draining.push(address),
                (Some(service), Some((address, _))) => {
                    service.endpoints.push(Endpoint { address, chain: None });
                }
                _ => {}
            },
            None => services.extend(std::mem::replace(&mut current, virtual_service(line))),
        }
    }
    services.extend(current);
    for service in &mut services {
        service.endpoints.sort_by_key(|endpoint| endpoint.address);
    }
    services
}

fn protocol(word: &str) -> Option<Protocol> {
    Protocol::ALL.into_iter().find(|it| it.name().eq_ignore_ascii_case(word))
}

fn virtual_service(line: &str) -> Option<ServicePort> {
    let mut words = line.split_whitespace();
    let protocol = protocol(words.next()?)?;
    let (address, scheduler) = (socket_address(words.next()?)?, words.next().map(String::from));
    Some(ServicePort {
        name: None,
        protocol,
        address,
        backend: None,
        endpoints: Vec::new(),
        draining: Vec::new(),
        scheduler,
    })
}

/// Its address and weight.
fn real_server(line: &str) -> Option<(SocketAddr, u32)> {
    let mut words = line.split_whitespace();
    Some((socket_address(words.next()?)?, words.nth(1)?.parse().ok()?))
}

/// `0A60000A:0035` or `[fd00:0000:…]:0035`.
fn socket_address(word: &str) -> Option<SocketAddr> {
    let (host, number) = word.rsplit_once(':')?;
    Some(SocketAddr::new(ip(host.trim_matches(['[', ']']))?, port(number)?))
}

fn ip(word: &str) -> Option<IpAddr> {
    word.parse()
        .ok()
        .or_else(|| Some(Ipv4Addr::from_bits(u32::from_str_radix(word, 16).ok()?).into()))
}

fn port(word: &str) -> Option<u16> {
    u16::from_str_radix(word, 16).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn servers_belong_to_the_service_above_them() {
        let table = "IP Virtual Server version 1.2.1 (size=4096)
Prot LocalAddress:Port Scheduler Flags
  -> RemoteAddress:Port Forward Weight ActiveConn InActConn
UDP  0A60000A:0035 rr 
FWM  00000007 wlc 
  -> 0AF40109:0050      Masq    1      0          0         
TCP  [fd00:0096:0000:0000:0000:0000:0000:000a]:0035 lc persistent 10800000 00000080
  -> [fd00:0244:0000:0000:0000:0000:0000:0003]:14E9      Masq    0      2          0         
  -> [fd00:0244:0000:0000:0000:0000:0000:0002]:14E9      Masq    1      0          0         
";
        let summary = |port: &ServicePort| {
            let servers: Vec<_> = port.endpoints.iter().map(|endpoint| endpoint.address).collect();
            format!(
                "{} {} {} {servers:?}",
                port.protocol,
                port.address,
                port.scheduler.as_ref().unwrap()
            )
        };
        let services: Vec<_> = parse(table).iter().map(summary).collect();
        assert_eq!(
            services,
            ["udp 10.96.0.10:53 rr []", "tcp [fd00:96::a]:53 lc [[fd00:244::2]:5353]"]
        );
    }
}
