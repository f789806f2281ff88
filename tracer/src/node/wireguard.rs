//! The peers of a WireGuard device in the calling thread's namespace.
//!
//! The kernel's answer holds the keys too. Nothing is taken from it but addresses and a time.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, UNIX_EPOCH};

use ipnet::IpNet;
use netlink_sys::protocols::NETLINK_GENERIC;

use super::modules::is_in_kernel;
use super::rtnetlink::{address, field, u16_at};
use events::datapath::WireguardPeer;
use netlink::{Attributes, DUMP, Netlink, put, put_string};

// From linux/genetlink.h and linux/wireguard.h.
const HEADER: usize = 4;
const GET_DEVICE: u8 = 0;
const DEVICE_INDEX: u16 = 1;
const DEVICE_PEERS: u16 = 8;
const PEER_ENDPOINT: u16 = 4;
const PEER_LAST_HANDSHAKE: u16 = 6;
const PEER_ALLOWED: u16 = 9;
const ALLOWED_ADDRESS: u16 = 2;
const ALLOWED_LENGTH: u16 = 3;

pub fn peers(device: u32) -> io::Result<Vec<WireguardPeer>> {
    // Asking for the family would load the module.
    if !is_in_kernel("wireguard") {
        return Err(io::ErrorKind::Unsupported.into());
    }
    let mut netlink = Netlink::open(NETLINK_GENERIC)?;
    let mut request = vec![libc::CTRL_CMD_GETFAMILY as u8, 1, 0, 0];
    put_string(&mut request, libc::CTRL_ATTR_FAMILY_NAME as u16, "wireguard");
    let found = netlink.request(libc::GENL_ID_CTRL as u16, 0, &request)?;
    let id = |payload| Attributes::after(HEADER, payload).u16(libc::CTRL_ATTR_FAMILY_ID as u16);
    let family = found.iter().find_map(|it| id(&it.payload)).ok_or(io::ErrorKind::Unsupported)?;

    let mut request = vec![GET_DEVICE, 1, 0, 0];
    put(&mut request, DEVICE_INDEX, &device.to_ne_bytes());
    let mut peers = Vec::new();
    netlink.request_each(family, DUMP, &request, |_, payload| {
        for (_, peer) in Attributes::after(HEADER, payload).nested(DEVICE_PEERS) {
            add(&mut peers, Attributes(peer));
        }
    })?;
    Ok(peers)
}

/// A peer with many addresses goes on in the next message, without its other fields.
fn add(peers: &mut Vec<WireguardPeer>, peer: Attributes) {
    if let Some(time) = peer.get(PEER_LAST_HANDSHAKE) {
        let seconds = Some(u64::from_ne_bytes(field(time, 0))).filter(|&it| it != 0);
        let age = |seconds| {
            UNIX_EPOCH.elapsed().unwrap_or_default().saturating_sub(Duration::from_secs(seconds))
        };
        let endpoint = peer.get(PEER_ENDPOINT).map(endpoint);
        peers.push(WireguardPeer {
            endpoint,
            allowed: Vec::new(),
            handshake_age: seconds.map(age),
        });
    }
    let range = |(_, entry)| {
        let entry = Attributes(entry);
        IpNet::new(address(entry, ALLOWED_ADDRESS)?, entry.u8(ALLOWED_LENGTH)?).ok()
    };
    if let Some(last) = peers.last_mut() {
        last.allowed.extend(peer.nested(PEER_ALLOWED).filter_map(range));
    }
}

fn endpoint(sockaddr: &[u8]) -> SocketAddr {
    let ip = match i32::from(u16_at(sockaddr, 0)) {
        libc::AF_INET => IpAddr::from(field::<4>(sockaddr, 4)),
        _ => IpAddr::from(field::<16>(sockaddr, 8)),
    };
    SocketAddr::new(ip, u16::from_be_bytes(field(sockaddr, 2)))
}
