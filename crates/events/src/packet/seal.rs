//! The clear header of an encrypted packet, which is the same on both of its nodes.

use super::TunnelKind;
use crate::Tuple;

pub const ESP: u8 = 50;
const ESP_IN_UDP_PORT: u16 = 4500;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Seal {
    Esp { spi: u32, sequence: u32 },
    Wireguard { receiver: u32, counter: u32 },
    WireguardHandshake,
}

impl Seal {
    pub(super) fn of_esp(header: &[u8]) -> Option<Self> {
        let [spi, sequence, ..] = *header.as_chunks().0 else { return None };
        let (spi, sequence) = (u32::from_be_bytes(spi), u32::from_be_bytes(sequence));
        // On its UDP port, IKE has zeros there.
        (spi != 0).then_some(Self::Esp { spi, sequence })
    }

    /// `length` is that of the whole payload.
    pub(super) fn in_datagram(tuple: Tuple, payload: &[u8], length: u32) -> Option<Self> {
        match (payload.as_chunks().0, length) {
            ([[1, 0, 0, 0], ..], 148) | ([[2, 0, 0, 0], ..], 92) => Some(Self::WireguardHandshake),
            (&[[4, 0, 0, 0], receiver, counter, [0, 0, 0, 0], ..], 32..) => {
                let [receiver, counter] = [receiver, counter].map(u32::from_le_bytes);
                Some(Self::Wireguard { receiver, counter })
            }
            // Any socket may have that port by chance, but hardly both ends.
            (_, 32..)
                if length.is_multiple_of(4)
                    && tuple.src.port() == ESP_IN_UDP_PORT
                    && tuple.dst.port() == ESP_IN_UDP_PORT =>
            {
                Self::of_esp(payload)
            }
            _ => None,
        }
    }

    pub fn kind(self) -> TunnelKind {
        if matches!(self, Self::Esp { .. }) { TunnelKind::Esp } else { TunnelKind::Wireguard }
    }

    /// The bytes of a payload that show it. In a handshake, a key follows them.
    pub(super) fn length(self) -> usize {
        match self {
            Self::Esp { .. } => 8,
            Self::Wireguard { .. } => 16,
            Self::WireguardHandshake => 4,
        }
    }
}
