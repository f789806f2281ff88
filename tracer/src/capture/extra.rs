//! Decodes what the probes of BPF datapaths add to an event.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use foldhash::HashMap;

use super::abi::{Extra, RawAddress, RawEvent, flag, kind};
use crate::node::programs;
use events::datapath::{Balancing, CiliumDrop, Program, Reading};
use events::socket::Call;

const MOST_NAMES: usize = 1024;

#[derive(Default)]
pub struct ProgramNames(HashMap<u32, Option<String>>);

impl ProgramNames {
    /// An id of 0 stands for none.
    pub fn of(&mut self, ids: &[u32]) -> Vec<Program> {
        if self.0.len() > MOST_NAMES {
            self.0.clear();
        }
        let named = |&id: &u32| Program {
            id,
            name: self.0.entry(id).or_insert_with(|| programs::name(id)).clone(),
        };
        ids.iter().filter(|&&id| id != 0).map(named).collect()
    }
}

fn address(raw: &RawAddress) -> SocketAddr {
    let ip = match raw.ipv6 {
        0 => IpAddr::from(raw.words[0].to_ne_bytes()),
        _ => IpAddr::from(bytemuck::cast::<_, [u8; 16]>(raw.words)),
    };
    SocketAddr::new(ip, raw.port)
}

pub fn balancing(
    raw: &RawEvent,
    extra: &Extra,
    names: &mut ProgramNames,
) -> Option<Box<Balancing>> {
    let balance = &extra.balance;
    let call = match balance.call {
        kind::CONNECT => Call::Connect,
        kind::SEND => Call::Send,
        _ => return None,
    };
    let age = Duration::from_nanos(raw.time.saturating_sub(balance.time));
    Some(Box::new(Balancing {
        asked: address(&balance.address),
        call,
        age,
        programs: names.of(&balance.programs),
    }))
}

pub fn reading(raw: &RawEvent, extra: &Extra, names: &mut ProgramNames) -> Reading {
    Reading {
        source: address(&extra.balance.address),
        connected: raw.flags & flag::CONNECTED != 0,
        programs: names.of(&extra.balance.programs),
    }
}

/// Every version of Cilium's record begins alike.
pub fn cilium(extra: &Extra) -> Option<CiliumDrop> {
    let [start, _hash, _length, _version, source_identity, destination_identity, _] = extra.cilium;
    let [record_type, reason, endpoint @ ..] = start.to_ne_bytes();
    let endpoint = u16::from_ne_bytes(endpoint);
    (record_type != 0).then_some(CiliumDrop {
        reason,
        endpoint,
        source_identity,
        destination_identity,
    })
}
