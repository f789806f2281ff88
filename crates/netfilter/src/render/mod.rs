//! Writes a rule as its own tool would. A part that was not decoded is shown in square brackets.

pub mod iptables;
pub mod names;
pub mod nft;

use std::net::IpAddr;

use super::field::address;
use super::statement::NatRange;

/// An address with its prefix length, if the mask is a prefix.
fn network(value: u128, mask: u128, v6: bool) -> Option<String> {
    let aligned = if v6 { mask } else { mask << 96 };
    let length = aligned.leading_ones();
    (length == aligned.count_ones()).then(|| format!("{}/{length}", address(value, v6)))
}

/// A device name, and whether it stands for every name that starts so.
fn device(value: u128, mask: u128) -> (String, bool) {
    let name = events::text::c_string(&value.to_be_bytes()).into_owned();
    let is_prefix = name.len() >= mask.leading_ones() as usize / 8;
    (name, is_prefix)
}

fn span<T: PartialEq + std::fmt::Display>((low, high): (T, T), separator: char) -> String {
    if low == high { low.to_string() } else { format!("{low}{separator}{high}") }
}

/// Such as `10.0.0.1:53`, `[fd00::1]:53` or `:53`.
fn nat_range(to: NatRange) -> String {
    let bracket = |ip: IpAddr| match ip {
        IpAddr::V6(_) if to.ports.is_some() => format!("[{ip}]"),
        _ => ip.to_string(),
    };
    let addresses = to.addresses.map(|(low, high)| span((bracket(low), bracket(high)), '-'));
    let ports = to.ports.map(|ports| format!(":{}", span(ports, '-')));
    addresses.unwrap_or_default() + &ports.unwrap_or_default()
}
