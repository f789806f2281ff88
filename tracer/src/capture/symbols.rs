//! Names the kernel functions in a drop's stack.

use std::fs::File;
use std::io::{BufRead, BufReader};

use aya::maps::MapData;
use compact_str::CompactString;
use foldhash::HashMap;

use super::abi::SYMBOL_LENGTH;
use events::text::c_string;

pub struct Symbols {
    named_by_kernel: aya::maps::HashMap<MapData, u64, [u8; SYMBOL_LENGTH]>,
    known: HashMap<u64, CompactString>,
}

impl Symbols {
    pub fn new(named_by_kernel: aya::maps::HashMap<MapData, u64, [u8; SYMBOL_LENGTH]>) -> Self {
        Self { named_by_kernel, known: HashMap::default() }
    }

    /// Empty if the function cannot be named.
    pub fn name(&mut self, address: u64) -> CompactString {
        if address == 0 {
            return CompactString::default();
        }
        let look_up = || match self.named_by_kernel.get(&address, 0) {
            Ok(name) => bare_name(&c_string(&name)),
            // Before Linux 5.13 a program cannot name an address.
            Err(_) => File::open("/proc/kallsyms")
                .map(|file| search(BufReader::new(file), address))
                .unwrap_or_default(),
        };
        self.known.entry(address).or_insert_with(look_up).clone()
    }
}

/// Without the offset, the module, and the suffixes that compilers add.
fn bare_name(symbol: &str) -> CompactString {
    let name = symbol.split(['+', '.', ' ', '\t']).next().unwrap_or_default();
    if name.starts_with("0x") { CompactString::default() } else { name.into() }
}

fn search(kallsyms: impl BufRead, address: u64) -> CompactString {
    let mut nearest = (0, CompactString::default());
    for line in kallsyms.lines().map_while(Result::ok) {
        let mut fields = line.split(' ');
        let start = fields.next().and_then(|hex| u64::from_str_radix(hex, 16).ok()).unwrap_or(0);
        if start > nearest.0 && start < address {
            nearest = (start, bare_name(fields.nth(1).unwrap_or_default()));
        }
    }
    nearest.1
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_belongs_to_the_nearest_symbol_before_it() {
        let kallsyms =
            "ffff3000 t br_flood.cold\t[bridge]\nffff1000 T ip_rcv\nffff2000 T ip_error\n";
        assert_eq!(search(kallsyms.as_bytes(), 0xffff1fff), "ip_rcv");
        assert_eq!(search(kallsyms.as_bytes(), 0xffff3010), "br_flood");
        assert_eq!(search("00000000 T hidden\n".as_bytes(), 0xffff3010), "");
    }
}
