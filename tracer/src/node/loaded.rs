//! The BPF programs and maps on the machine that show which datapath it has.

use std::iter::successors;
use std::net::{IpAddr, SocketAddr};

use aya::Pod;
use aya::maps::{HashMap, Map, MapData, MapInfo};

use super::programs::{next_map, next_program, program_type};
use super::rtnetlink::{octets, parse_address};

// From linux/bpf.h.
const XDP: u32 = 6;
const CGROUP_SOCK_ADDR: u32 = 18;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    SocketProgram,
    XdpProgram,
    CiliumEvents,
}

/// The latest ids that have been looked at. The kernel gives them out in rising order.
#[derive(Default)]
pub struct Cursor {
    program: u32,
    map: u32,
}

impl Cursor {
    pub fn advance(&mut self) -> Vec<Kind> {
        let mut found = Vec::new();
        while let Some(id) = next_program(self.program) {
            self.program = id;
            match program_type(id) {
                Some(XDP) => found.push(Kind::XdpProgram),
                Some(CGROUP_SOCK_ADDR) => found.push(Kind::SocketProgram),
                _ => {}
            }
        }
        while let Some(id) = next_map(self.map) {
            self.map = id;
            found.extend(is_called(id, "cilium_events").then_some(Kind::CiliumEvents));
        }
        found
    }
}

fn is_called(map: u32, name: &str) -> bool {
    MapInfo::from_id(map).is_ok_and(|info| info.name() == name.as_bytes())
}

/// What Cilium's map for reverse translation says that a socket asked for, before it got this backend.
pub fn cilium_service(cookie: u64, backend: SocketAddr) -> Option<SocketAddr> {
    let key =
        [&cookie.to_ne_bytes()[..], &octets(backend.ip()), &backend.port().to_be_bytes()].concat();
    match backend.ip() {
        IpAddr::V4(_) => look_up::<16, 8>("cilium_lb4_reve", key),
        IpAddr::V6(_) => look_up::<32, 20>("cilium_lb6_reve", key),
    }
}

/// The kernel keeps 15 characters of a name, so the sizes tell it from its namesakes, and from a
/// later layout. The value is an address, a port and an index.
fn look_up<const KEY: usize, const VALUE: usize>(name: &str, mut key: Vec<u8>) -> Option<SocketAddr>
where
    [u8; KEY]: Pod,
    [u8; VALUE]: Pod,
{
    key.resize(KEY, 0);
    let key: [u8; KEY] = key.try_into().ok()?;
    let mut maps = successors(next_map(0), |&id| next_map(id)).filter(|&id| is_called(id, name));
    let value: [u8; VALUE] = maps.find_map(|id| {
        let map = HashMap::try_from(Map::LruHashMap(MapData::from_id(id).ok()?)).ok()?;
        map.get(&key, 0).ok()
    })?;
    let (address, rest) = value.split_at(VALUE - 4);
    Some(SocketAddr::new(parse_address(address)?, u16::from_be_bytes(*rest.first_chunk()?)))
}
