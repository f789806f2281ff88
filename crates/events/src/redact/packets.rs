//! Rewrites a packet's bytes: addresses at every depth and DNS are replaced, and any other payload is blanked.

use std::net::IpAddr;

use etherparse::checksum::Sum16BitWords;

use super::Redactor;
use crate::Packet;
use crate::observation::Mac;
use crate::packet::{Field, Ip, find_tunnel};

const DEEPEST: u8 = 4;
const NO_OPERATION: u8 = 1;
/// UDP's and ICMP's, and all that an ICMP error must quote of TCP's.
const SHORT_HEADER: usize = 8;

impl Redactor {
    /// Anything but a whole address becomes zeros.
    pub(super) fn raw_address(&mut self, bytes: &mut [u8]) {
        let ipv4 = <[u8; 4]>::try_from(&*bytes).map(IpAddr::from);
        let ipv6 = <[u8; 16]>::try_from(&*bytes).map(IpAddr::from);
        match ipv4.or(ipv6).map(|address| self.address(address)) {
            Ok(IpAddr::V4(other)) => bytes.copy_from_slice(&other.octets()),
            Ok(IpAddr::V6(other)) => bytes.copy_from_slice(&other.octets()),
            Err(_) => bytes.fill(0),
        }
    }

    pub(super) fn packet(&mut self, bytes: &mut [u8], length: u32, depth: u8) {
        let is_readable = |ip: &Ip| depth <= DEEPEST && ip.header_length <= bytes.len();
        let Some(ip) = Ip::parse(bytes, length).filter(is_readable) else { return bytes.fill(0) };
        let checksum = Field::of(bytes).map(|field| field.state(bytes));
        let parsed = Packet::parse(bytes, length);
        let (header, transport) = bytes.split_at_mut(ip.header_length);
        self.transport(&ip, parsed, transport, depth);
        self.ip_header(header, ip.src.is_ipv6());
        if let Some((field, state)) = Field::of(bytes).zip(checksum) {
            field.restore(bytes, state);
        }
    }

    fn ip_header(&mut self, header: &mut [u8], is_ipv6: bool) {
        if is_ipv6 {
            header[8..40].chunks_mut(16).for_each(|address| self.raw_address(address));
            // Each extension header keeps its first eight bytes. A routing header has addresses after them.
            let (mut kind, mut rest) = (header[6], &mut header[40..]);
            while let [next, words, ..] = *rest {
                let size = if kind == 44 { 8 } else { 8 * (usize::from(words) + 1) };
                let Some((extension, later)) = rest.split_at_mut_checked(size) else { break };
                extension[8..].fill(0);
                (kind, rest) = (next, later);
            }
        } else {
            header[12..20].chunks_mut(4).for_each(|address| self.raw_address(address));
            header[20..].fill(NO_OPERATION);
            set_checksum(header, 10, Sum16BitWords::new());
        }
    }

    fn transport(&mut self, ip: &Ip, parsed: Option<Packet>, bytes: &mut [u8], depth: u8) {
        let length = ip.length.saturating_sub(ip.header_length as u32);
        if let Some(tunnel) = find_tunnel(ip, bytes, 0) {
            let (outer, inner) = bytes.split_at_mut(tunnel.inner_offset);
            if let Some([macs @ .., _, _]) = outer.last_chunk_mut::<14>() {
                macs.as_chunks_mut().0.iter_mut().for_each(|mac| *mac = self.copy(&Mac(*mac)).0);
            }
            return self.packet(inner, length.saturating_sub(outer.len() as u32), depth + 1);
        }
        if ip.is_continuation() {
            return bytes.fill(0);
        }
        let is_icmp = matches!(ip.next, 1 | 58);
        let kept = match &parsed {
            Some(it) if it.seal.is_some() => it.kept_length(0) - ip.header_length,
            Some(it) => it.payload_offset - ip.header_length,
            None => SHORT_HEADER,
        };
        let (header, payload) = bytes.split_at_mut(kept.min(bytes.len()));
        match &parsed {
            Some(it) if it.icmp_error().is_some() => {
                if let (1, [5, _, _, _, gateway @ ..]) = (ip.next, header) {
                    self.raw_address(gateway);
                }
                self.packet(payload, length.saturating_sub(SHORT_HEADER as u32), depth + 1);
            }
            Some(it) if it.dns().is_some() => self.dns_message(payload),
            Some(it) if let Some(tcp) = it.tcp() => {
                self.tcp_payload(tcp.seq, payload, tcp.may_be_dns)
            }
            _ => payload.fill(0),
        }
        if is_icmp && bytes.len() >= SHORT_HEADER {
            let pseudo_header = match [ip.src, ip.dst].map(|it| self.address(it)) {
                [IpAddr::V6(src), IpAddr::V6(dst)] => Sum16BitWords::new()
                    .add_16bytes(src.octets())
                    .add_16bytes(dst.octets())
                    .add_4bytes(length.to_be_bytes())
                    .add_2bytes([0, ip.next]),
                _ => Sum16BitWords::new(),
            };
            set_checksum(bytes, 2, pseudo_header);
        }
    }
}

fn set_checksum(bytes: &mut [u8], at: usize, start: Sum16BitWords) {
    bytes[at..at + 2].fill(0);
    let sum = start.add_slice(bytes).ones_complement();
    bytes[at..at + 2].copy_from_slice(&sum.to_ne_bytes());
}
