//! Ties an encrypted packet to the one inside it, which it is then a sighting of.
//!
//! The sender encrypts a packet in its own buffer. From there on the clear header tells, on any node.

use std::hash::Hash;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;

use super::sighting::{Place, Sighting};
use events::packet::{Seal, Tunnel};
use events::{Event, Packet, Timestamp};

const LONGEST_WAIT: Duration = Duration::from_secs(4);
const MOST_PACKETS: usize = 4096;
/// The most that headers, padding and a tag add.
const OVERHEAD: u32 = 160;

struct Recent<K, V>(HashMap<K, (Timestamp, V)>);

impl<K, V> Default for Recent<K, V> {
    fn default() -> Self {
        Self(HashMap::default())
    }
}

impl<K: Hash + Eq, V> Recent<K, V> {
    fn insert(&mut self, key: K, time: Timestamp, value: V) {
        if self.0.len() >= MOST_PACKETS {
            let mut times: Vec<_> = self.0.values().map(|(time, _)| *time).collect();
            let middle = *times.select_nth_unstable(MOST_PACKETS / 2).1;
            self.0.retain(|_, (time, _)| *time > middle);
        }
        self.0.insert(key, (time, value));
    }

    fn get(&self, key: &K, now: Timestamp) -> Option<&V> {
        self.0.get(key).filter(|(time, _)| now - *time <= LONGEST_WAIT).map(|(_, value)| value)
    }
}

/// Hand-made tunnels often have one SPI for both directions.
type Identity = (Seal, IpAddr, IpAddr);

fn identity(at: &Sighting) -> Option<Identity> {
    let outer = || at.outer_tuple();
    Some((at.packet.seal?, outer().src.ip(), outer().dst.ip()))
}

#[derive(Default)]
pub struct Seals {
    /// By buffer.
    entering: Recent<(Place, u32), Arc<Packet>>,
    sealed: Recent<Identity, Arc<Packet>>,
    opaque_drops: Recent<Identity, Sighting>,
}

impl Seals {
    /// The drop of this very packet, if another node's clock put that before its sending.
    pub fn take_early_drop(&mut self, opened: &Sighting) -> Option<Sighting> {
        let key = identity(opened).filter(|_| !opened.is_opaque() && opened.is_transmit())?;
        self.opaque_drops.get(&key, opened.time)?;
        self.opaque_drops.0.remove(&key).map(|(_, drop)| drop)
    }

    /// Gives it back as it is, unless it is encrypted and what it carries is known.
    pub fn open(&mut self, at: Sighting) -> Sighting {
        if matches!(at.seen.event, Event::Encrypt) {
            self.entering.insert((at.place(), at.seen.buffer), at.time, at.packet.clone());
        }
        let Some(key) = identity(&at) else { return at };
        let Some(inner) = self.inner(&at, key) else {
            if at.drop().is_some() {
                self.opaque_drops.insert(key, at.time, at.clone());
            }
            return at;
        };
        let (outer, captured) = (&at.packet, at.seen.bytes.len());
        let tunnel = outer.seal.map(|seal| Tunnel {
            kind: seal.kind(),
            tuple: outer.tuple,
            vni: None,
            inner_ethernet: None,
            length: outer.length,
            fragment: outer.fragment,
            inner_offset: captured,
        });
        let packet = Packet {
            tunnel: tunnel.map(Box::new),
            seal: outer.seal,
            payload_offset: captured,
            ..(*inner).clone()
        };
        Sighting { packet: Arc::new(packet), ..at }
    }

    fn inner(&mut self, at: &Sighting, key @ (seal, ..): Identity) -> Option<Arc<Packet>> {
        if let Some(inner) = self.sealed.get(&key, at.time) {
            return Some(inner.clone());
        }
        // A packet that is first cut into segments leaves its buffer free for another.
        let fits = |inner: &&Arc<Packet>| {
            let length = inner.tunnel.as_ref().map_or(inner.length, |tunnel| tunnel.length);
            (length..=length.saturating_add(OVERHEAD)).contains(&at.packet.length)
        };
        let buffer = (at.place(), at.seen.buffer);
        let is_sent_data = !at.is_receive() && seal != Seal::WireguardHandshake;
        let inner =
            self.entering.get(&buffer, at.time).filter(fits).filter(|_| is_sent_data)?.clone();
        self.entering.0.remove(&buffer);
        self.sealed.insert(key, at.time, inner.clone());
        Some(inner)
    }
}
