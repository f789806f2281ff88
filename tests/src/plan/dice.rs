//! Seeded names, addresses and ports, so that no diagnosis can lean on `cni0` or 10.96.0.10.

use std::collections::HashSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::Range;

use ipnet::IpNet;

pub struct Dice {
    random: fastrand::Rng,
    dealt: HashSet<u16>,
}

impl Dice {
    pub fn new(scenario: &str, seed: u64) -> Self {
        let mixed =
            scenario.bytes().fold(seed, |sum, byte| sum.wrapping_mul(131) ^ u64::from(byte));
        Self { random: fastrand::Rng::with_seed(mixed), dealt: HashSet::new() }
    }

    /// A number that these dice have not given before. The range must be far from used up.
    pub fn fresh(&mut self, range: Range<u16>) -> u16 {
        loop {
            let number = self.random.u16(range.clone());
            if self.dealt.insert(number) {
                return number;
            }
        }
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.random.usize(..choices.len())]
    }

    /// A port that is neither well known, a NodePort nor ephemeral.
    pub fn port(&mut self) -> u16 {
        self.fresh(10_000..30_000)
    }

    pub fn device(&mut self, prefixes: &[&str]) -> String {
        format!("{}{:x}", self.pick(prefixes), self.fresh(0x100..0x1000))
    }

    pub fn mac(&mut self) -> String {
        (0..5).fold("02".into(), |mac, _| format!("{mac}:{:02x}", self.random.u8(..)))
    }

    /// A private /16 or /48 that overlaps no other from these dice.
    pub fn network(&mut self, ipv6: bool) -> IpNet {
        let number = self.fresh(1..255);
        match ipv6 {
            true => {
                let site = self.random.u16(1..);
                IpNet::new_assert(Ipv6Addr::new(0xfd00 + number, site, 0, 0, 0, 0, 0, 0).into(), 48)
            }
            false => IpNet::new_assert(Ipv4Addr::new(10, number as u8, 0, 0).into(), 16),
        }
    }

    /// A /24 or /64 within a network from [`Self::network`].
    pub fn subnet(&mut self, network: IpNet) -> IpNet {
        let number = self.fresh(1..255);
        match network.network() {
            IpAddr::V4(base) => IpNet::new_assert(
                IpAddr::V4((base.to_bits() + (u32::from(number) << 8)).into()),
                24,
            ),
            IpAddr::V6(base) => IpNet::new_assert(
                IpAddr::V6((base.to_bits() + (u128::from(number) << 64)).into()),
                64,
            ),
        }
    }

    pub fn address(&mut self, subnet: IpNet) -> IpAddr {
        super::host::nth(subnet, self.fresh(2..250))
    }
}
