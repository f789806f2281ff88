//! Names the field that an nf_tables expression loads into a register.

use crate::field::{End, Field, Side, Test, big_endian, host_endian, ones};
use crate::statement::KeyPart;

const LINK_HEADER: u8 = 0;
const NETWORK_HEADER: u8 = 1;
const TRANSPORT_HEADER: u8 = 2;

/// A register that holds `field & mask ^ flip`, or only the field's first bytes.
#[derive(Clone, Copy, Debug)]
pub struct Load {
    pub field: Field,
    pub mask: u128,
    pub flip: u128,
    pub host_order: bool,
}

impl Load {
    pub fn network_order(field: Field) -> Self {
        Self { field, mask: field.full_mask(), flip: 0, host_order: false }
    }

    pub fn host_order(field: Field) -> Self {
        Self { host_order: true, ..Self::network_order(field) }
    }

    /// The field's value that these bytes of the register stand for.
    pub fn number(&self, bytes: &[u8]) -> u128 {
        let bytes = &bytes[..bytes.len().min(self.field.width())];
        if self.host_order {
            host_endian(bytes)
        } else {
            self.aligned(big_endian(bytes), bytes.len())
        }
    }

    /// The bits of the field that a comparison of `len` bytes reads.
    pub fn mask_of(&self, len: usize) -> u128 {
        self.mask & if self.host_order { ones(len) } else { self.aligned(ones(len), len) }
    }

    fn aligned(&self, number: u128, len: usize) -> u128 {
        number.checked_shl(8 * self.field.width().saturating_sub(len) as u32).unwrap_or(0)
    }

    pub fn key_part(&self) -> Option<KeyPart> {
        let Self { field, mask, flip, host_order } = *self;
        (flip == 0).then_some(KeyPart { field, mask, host_order })
    }
}

/// What the rule's earlier tests have settled about the headers.
#[derive(Clone, Copy, Debug, Default)]
pub struct Headers {
    pub v6: Option<bool>,
    pub protocol: Option<u8>,
}

impl Headers {
    pub fn learn(&mut self, test: &Test) {
        match (test.field, test.only_value()) {
            (Field::Family, Some(2)) | (Field::EtherType, Some(0x0800)) => self.v6 = Some(false),
            (Field::Family, Some(10)) | (Field::EtherType, Some(0x86dd)) => self.v6 = Some(true),
            (Field::Protocol | Field::NextHeader { .. }, Some(n)) => self.protocol = Some(n as u8),
            _ => {}
        }
    }

    /// The field that starts at this place.
    pub fn field_at(&self, base: u8, offset: u16) -> Option<Field> {
        let address = |end, v6| Some(Field::Address { end, v6 });
        match (base, offset, self.v6, self.protocol) {
            (LINK_HEADER, 12, ..) => Some(Field::EtherType),
            (NETWORK_HEADER, 9, Some(false), _) => Some(Field::NextHeader { v6: false }),
            (NETWORK_HEADER, 12, Some(false), _) => address(End::Source, false),
            (NETWORK_HEADER, 16, Some(false), _) => address(End::Destination, false),
            (NETWORK_HEADER, 6, Some(true), _) => Some(Field::NextHeader { v6: true }),
            (NETWORK_HEADER, 8, Some(true), _) => address(End::Source, true),
            (NETWORK_HEADER, 24, Some(true), _) => address(End::Destination, true),
            (TRANSPORT_HEADER, 0, _, Some(n @ (1 | 58))) => Some(Field::IcmpType { v6: n == 58 }),
            (TRANSPORT_HEADER, _, _, Some(1 | 58)) => None,
            (TRANSPORT_HEADER, 0, ..) => Some(Field::Port(End::Source)),
            (TRANSPORT_HEADER, 2, ..) => Some(Field::Port(End::Destination)),
            (TRANSPORT_HEADER, 13, _, Some(6)) => Some(Field::TcpFlags),
            _ => None,
        }
    }

    /// nft loads only the bytes of an address that a prefix covers.
    pub fn payload(&self, base: u8, offset: u16, len: u8) -> Load {
        let fits = |field: &Field| match field {
            Field::Address { .. } => usize::from(len) <= field.width(),
            _ => usize::from(len) == field.width(),
        };
        let field = self.field_at(base, offset).filter(fits);
        let mut load = Load::network_order(field.unwrap_or(Field::Payload { base, offset, len }));
        load.mask = load.mask_of(len.into());
        load
    }

    /// nft compares neighbouring fields at once. This gives a test for each.
    pub fn split(&self, base: u8, mut offset: u16, mut value: &[u8]) -> Vec<Test> {
        let mut tests = Vec::new();
        while !value.is_empty() {
            let rest = Field::Payload { base, offset, len: value.len().min(16) as u8 };
            let known = self.field_at(base, offset).filter(|field| field.width() <= value.len());
            let field = known.unwrap_or(rest);
            let (own, others) = value.split_at(field.width());
            tests.push(Test::range(field, big_endian(own), big_endian(own), false));
            offset = offset.saturating_add(own.len() as u16);
            value = others;
        }
        tests
    }

    pub fn conntrack(&self, key: u8, is_original: bool) -> Load {
        let address = |end, v6| Load::network_order(Field::OriginalAddress { end, v6 });
        match (key, is_original, self.v6) {
            (0, ..) => Load::host_order(Field::State),
            (2, ..) => Load::host_order(Field::Status),
            (8, true, Some(v6)) => address(End::Source, v6),
            (9, true, Some(v6)) => address(End::Destination, v6),
            (11, true, _) => Load::network_order(Field::OriginalPort(End::Source)),
            (12, true, _) => Load::network_order(Field::OriginalPort(End::Destination)),
            (19 | 21, true, _) => address(End::Source, key == 21),
            (20 | 22, true, _) => address(End::Destination, key == 22),
            _ => Load::host_order(Field::Conntrack(key)),
        }
    }
}

pub fn meta(key: u8) -> Load {
    match i32::from(key) {
        libc::NFT_META_LEN => Load::host_order(Field::Length),
        libc::NFT_META_PROTOCOL => Load::network_order(Field::EtherType),
        libc::NFT_META_MARK => Load::host_order(Field::Mark),
        libc::NFT_META_IIF => Load::host_order(Field::DeviceIndex(Side::Input)),
        libc::NFT_META_OIF => Load::host_order(Field::DeviceIndex(Side::Output)),
        libc::NFT_META_IIFNAME => Load::network_order(Field::DeviceName(Side::Input)),
        libc::NFT_META_OIFNAME => Load::network_order(Field::DeviceName(Side::Output)),
        libc::NFT_META_NFPROTO => Load::network_order(Field::Family),
        libc::NFT_META_L4PROTO => Load::network_order(Field::Protocol),
        _ => Load::host_order(Field::Meta(key)),
    }
}
