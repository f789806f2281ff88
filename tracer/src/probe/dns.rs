//! One DNS exchange.

use std::io;
use std::net::IpAddr;

use simple_dns::rdata::OPT;
use simple_dns::{CLASS, Name, Packet, PacketFlag, Question, TYPE};

use super::send::{Channel, random};
use events::packet::{Dns, Records};

pub const NOERROR: u8 = 0;
pub const NXDOMAIN: u8 = 3;

#[derive(Clone, Debug, Default)]
pub struct Reply {
    pub rcode: u8,
    pub truncated: bool,
    /// IPv4 first.
    pub addresses: Vec<IpAddr>,
}

/// What glibc offers to take.
const EDNS_SIZE: u16 = 1200;

/// Asks for all these types at once.
pub fn exchange(
    channel: &mut Channel,
    name: &str,
    types: &[TYPE],
    has_edns: bool,
) -> io::Result<Reply> {
    let first = random();
    let mut waiting = Vec::new();
    for (id, &kind) in [first, !first].into_iter().zip(types) {
        let mut query = Packet::new_query(id);
        query.set_flags(PacketFlag::RECURSION_DESIRED);
        *query.opt_mut() =
            has_edns.then(|| OPT { opt_codes: Vec::new(), udp_packet_size: EDNS_SIZE, version: 0 });
        let name = Name::new_unchecked(name);
        query.questions.push(Question::new(name, kind.into(), CLASS::IN.into(), false));
        channel.send(&query.build_bytes_vec().map_err(io::Error::other)?)?;
        waiting.push(id);
    }
    let mut reply = Reply::default();
    while !waiting.is_empty() {
        let message = channel.receive()?;
        let header = Dns::parse(&message).filter(|h| h.is_response && waiting.contains(&h.id));
        let Some(header) = header else { continue };
        waiting.retain(|&id| id != header.id);
        reply.truncated |= header.truncated;
        if header.id == first {
            reply.rcode = header.rcode;
        }
        reply.addresses.extend(Records::parse(&message).unwrap_or_default().addresses);
    }
    reply.addresses.sort_by_key(IpAddr::is_ipv6);
    Ok(reply)
}
