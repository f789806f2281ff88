//! ARP and ND entries, and the forwarding tables of bridges and tunnels, in the calling thread's namespace.

use std::io;
use std::net::IpAddr;

use super::rtnetlink::{self, address, family, field, mac, u16_at, u32_at};
use events::fact::NeighbourCount;
use events::holding::ForwardingEntry;
use events::link::{Neighbour, TunnelPeer};
use events::observation::Mac;
use netlink::{Attributes, DUMP};

const NEIGHBOUR_HEADER: usize = 12;
const TABLE_HEADER: usize = 4;

// From linux/neighbour.h.
const NDA_MASTER: u16 = 9;
const NDTA_THRESH3: u16 = 4;
const NDTA_CONFIG: u16 = 5;
const NDTA_STATS: u16 = 7;
const CONFIG_ENTRIES: usize = 4;
const STATS_TABLE_FULLS: usize = 80;
/// By the number of their bit.
const STATES: [&str; 8] =
    ["INCOMPLETE", "REACHABLE", "STALE", "DELAY", "PROBE", "FAILED", "NOARP", "PERMANENT"];

/// The entries for one address, on any device.
pub fn of(sought: IpAddr) -> io::Result<Vec<Neighbour>> {
    let mut request = [0; NEIGHBOUR_HEADER];
    request[0] = family(sought.is_ipv6());
    let messages = rtnetlink::open()?.request(libc::RTM_GETNEIGH, DUMP, &request)?;
    let entries = messages.iter().filter_map(|message| {
        let attributes = Attributes::after(NEIGHBOUR_HEADER, &message.payload);
        let state = STATES.get(u16_at(&message.payload, 8).trailing_zeros() as usize);
        (address(attributes, libc::NDA_DST)? == sought).then(|| Neighbour {
            device: u32_at(&message.payload, 4),
            mac: mac(attributes, libc::NDA_LLADDR),
            state: state.copied().unwrap_or("NONE").into(),
        })
    });
    Ok(entries.collect())
}

/// The table is the machine's, but only netlink shows it outside the first namespace.
pub fn count(ipv6: bool) -> io::Result<NeighbourCount> {
    let request: [u8; TABLE_HEADER] = [family(ipv6), 0, 0, 0];
    let messages = rtnetlink::open()?.request(libc::RTM_GETNEIGHTBL, DUMP, &request)?;
    let table = messages.iter().find_map(|message| {
        let attributes = Attributes::after(TABLE_HEADER, &message.payload);
        Some(NeighbourCount {
            entries: u32_at(attributes.get(NDTA_CONFIG)?, CONFIG_ENTRIES),
            limit: attributes.u32(NDTA_THRESH3)?,
            overflows: u64::from_ne_bytes(field(attributes.get(NDTA_STATS)?, STATS_TABLE_FULLS)),
        })
    });
    table.ok_or_else(|| io::Error::other("the kernel has no neighbour table for this family"))
}

/// What `bridge fdb show dev DEVICE` lists with a `dst`.
pub fn tunnel_peers(device: u32) -> io::Result<Vec<TunnelPeer>> {
    // Given a link header here, the kernel dumps one device only.
    let request = [[libc::AF_BRIDGE as u8, 0, 0, 0], device.to_ne_bytes(), [0; 4], [0; 4]].concat();
    let messages = rtnetlink::open()?.request(libc::RTM_GETNEIGH, DUMP, &request)?;
    let own = messages.iter().filter(|message| u32_at(&message.payload, 4) == device);
    let peers = own.filter_map(|message| {
        let attributes = Attributes::after(NEIGHBOUR_HEADER, &message.payload);
        let remote = address(attributes, libc::NDA_DST)?;
        Some(TunnelPeer { mac: mac(attributes, libc::NDA_LLADDR)?, remote })
    });
    Ok(peers.collect())
}

pub fn forwarding(sought: Mac) -> io::Result<Vec<ForwardingEntry>> {
    let mut request = [0; NEIGHBOUR_HEADER];
    request[0] = libc::AF_BRIDGE as u8;
    let mut entries = Vec::new();
    rtnetlink::open()?.request_each(libc::RTM_GETNEIGH, DUMP, &request, |_, payload| {
        let attributes = Attributes::after(NEIGHBOUR_HEADER, payload);
        let (own, remote) = (mac(attributes, libc::NDA_LLADDR), address(attributes, libc::NDA_DST));
        if own == Some(sought) || own == Some(Mac::default()) && remote.is_some() {
            entries.push(ForwardingEntry {
                device: u32_at(payload, 4),
                bridge: attributes.u32(NDA_MASTER),
                remote,
                is_learnt: u16_at(payload, 8) & (libc::NUD_PERMANENT | libc::NUD_NOARP) == 0,
            });
        }
    })?;
    Ok(entries)
}
