//! Decodes the record of a failed call.

use std::net::{IpAddr, SocketAddr};

use events::socket::{Call, FailedCall, Process};
use events::text::c_string;
use events::{Protocol, Tuple};

use super::abi::{RawCall, kind};
use super::extra::ProgramNames;

pub fn decode(raw: &RawCall, names: &mut ProgramNames) -> Option<FailedCall> {
    let ip = |words: [u32; 4]| match i32::from(raw.family) {
        libc::AF_INET => IpAddr::from(words[0].to_ne_bytes()),
        _ => IpAddr::from(bytemuck::cast::<_, [u8; 16]>(words)),
    };
    let (src, dst) = (ip(raw.src), ip(raw.dst));
    let programs = names.of(&raw.programs);
    // The IPv4 function reports a mapped address as well, but the tracepoint and a hook fire only once.
    if dst != dst.to_canonical() && raw.errno != libc::EADDRNOTAVAIL as u32 && programs.is_empty() {
        return None;
    }
    let end = |ip: IpAddr, port| SocketAddr::new(ip.to_canonical(), u16::from_be(port));
    Some(FailedCall {
        netns: raw.netns,
        call: if raw.kind == kind::SEND { Call::Send } else { Call::Connect },
        protocol: Protocol::from_number(raw.protocol.try_into().ok()?)?,
        tuple: Tuple { src: end(src, raw.src_port), dst: end(dst, raw.dst_port) },
        errno: raw.errno.cast_signed(),
        process: Process { pid: raw.pid, name: c_string(&raw.process).into() },
        programs,
    })
}
