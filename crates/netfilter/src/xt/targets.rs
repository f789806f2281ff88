//! Decodes the targets that end a chain, or change what later rules see.

use compact_str::format_compact;

use super::{Extension, Struct};
use crate::field::address;
use crate::render::names;
use crate::statement::{Nat, NatKind, NatRange, Statement};

const HAS_ADDRESSES: u32 = 1;
const HAS_PORTS: u32 = 2;
const CT_NOTRACK: u16 = 1;
const CT_NOTRACK_ALIAS: u16 = 2;
const CONNMARK_RESTORE: u8 = 2;

impl Extension<'_> {
    pub fn decode_target(&self) -> Statement {
        let name = || format_compact!("-j {}", self.name);
        match self.name {
            "SYNPROXY" | "NETMAP" => Statement::Divert(name()),
            "HMARK" => Statement::LoadMark { bits: u32::MAX, text: name() },
            _ => self.known_target().unwrap_or_else(|| Statement::Effect(name())),
        }
    }

    fn known_target(&self) -> Option<Statement> {
        let info = Struct(self.info);
        Some(match self.name {
            "REJECT" => Statement::Reject(names::iptables_reject(info.u32(0)?, self.v6)),
            "DNAT" => self.nat(NatKind::Dnat)?,
            "SNAT" => self.nat(NatKind::Snat)?,
            "REDIRECT" => self.nat(NatKind::Redirect)?,
            "MASQUERADE" => self.nat(NatKind::Masquerade)?,
            "MARK" => Statement::SetMark { keep: !info.u32(4)?, flip: info.u32(0)? },
            "CONNMARK" if info.u8(if self.revision < 2 { 12 } else { 14 })? == CONNMARK_RESTORE => {
                let bits = info.u32(4)? | info.u32(8)?;
                Statement::LoadMark { bits, text: "-j CONNMARK --restore-mark".into() }
            }
            "NFQUEUE" => {
                Statement::Queue(format_compact!("-j NFQUEUE --queue-num {}", info.u16(0)?))
            }
            "TPROXY" => {
                let port = info.be16(if self.revision == 0 { 12 } else { 24 })?;
                Statement::Proxy(format_compact!("-j TPROXY --on-port {port}"))
            }
            "NOTRACK" => Statement::Notrack("-j NOTRACK"),
            "CT" if info.u16(0)? & CT_NOTRACK_ALIAS != 0 => Statement::Notrack("-j NOTRACK"),
            "CT" if info.u16(0)? & CT_NOTRACK != 0 => Statement::Notrack("-j CT --notrack"),
            _ => return None,
        })
    }

    fn nat(&self, kind: NatKind) -> Option<Statement> {
        let (info, v6) = (Struct(self.info), self.v6);
        // `nf_nat_ipv4_multi_range_compat`, or `nf_nat_range` with room for either family.
        let [flags, first, last, ports] =
            if !v6 && self.revision == 0 { [4, 8, 12, 16] } else { [0, 4, 20, 36] };
        let flags = info.u32(flags)?;
        let addresses =
            (address(info.address(first, v6)?, v6), address(info.address(last, v6)?, v6));
        let ports = (info.be16(ports)?, info.be16(ports + 2)?);
        let to = NatRange {
            addresses: (flags & HAS_ADDRESSES != 0).then_some(addresses),
            ports: (flags & HAS_PORTS != 0).then_some(ports),
        };
        Some(Statement::Nat(Box::new(Nat { kind, to, flags, map: None })))
    }
}
