//! IPVS virtual services and their real servers.
//!
//! They are read from /proc, since looking up the generic netlink family would load the module.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::{fs, io};

use events::Protocol;
use events::rule::{Endpoint, ServicePort};

/// The TCP and UDP services of the calling thread's namespace.
pub fn virtual_services() -> io::Result<Vec<ServicePort>> {
    match fs::read_to_string("/proc/thread-self/net/ip_vs") {
        Ok(table) => Ok(parse(&table)),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        Err(error) => Err(error),
    }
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

fn virtual_service(line: &str) -> Option<ServicePort> {
    let mut words = line.split_whitespace();
    let protocol = match words.next()? {
        "TCP" => Protocol::Tcp,
        "UDP" => Protocol::Udp,
        _ => return None,
    };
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
    let (host, port) = word.rsplit_once(':')?;
    let ip: IpAddr = match host.strip_prefix('[') {
        Some(host) => host.strip_suffix(']')?.parse().ok()?,
        None => Ipv4Addr::from_bits(u32::from_str_radix(host, 16).ok()?).into(),
    };
    Some(SocketAddr::new(ip, u16::from_str_radix(port, 16).ok()?))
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
