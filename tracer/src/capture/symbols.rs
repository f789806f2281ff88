//! Names the kernel functions in a drop's stack.

use std::fs;

use aya::maps::MapData;
use compact_str::CompactString;
use foldhash::HashMap;

use super::abi::SYMBOL_LENGTH;
use events::text::c_string;

pub struct Symbols {
    named_by_kernel: aya::maps::HashMap<MapData, u64, [u8; SYMBOL_LENGTH]>,
    known: HashMap<u64, CompactString>,
    /// For the addresses that no program has named, as before Linux 5.13 none can.
    table: Table,
}

impl Symbols {
    pub fn new(
        named_by_kernel: aya::maps::HashMap<MapData, u64, [u8; SYMBOL_LENGTH]>,
        can_kernel_name: bool,
    ) -> Self {
        let mut table = Table::default();
        // Now, since reading it would keep the ring waiting.
        if !can_kernel_name {
            table.refresh();
        }
        Self { named_by_kernel, known: HashMap::default(), table }
    }

    /// The kernel hides its addresses from this process.
    pub fn is_blind(&self) -> bool {
        self.table.modules.is_some() && self.table.functions.is_empty()
    }

    /// Empty if the function cannot be named.
    pub fn name(&mut self, address: u64) -> CompactString {
        if address == 0 {
            return CompactString::default();
        }
        let look_up = || match self.named_by_kernel.get(&address, 0) {
            Ok(name) => bare_name(&c_string(&name)),
            Err(_) => {
                self.table.refresh();
                self.table.name(address)
            }
        };
        self.known.entry(address).or_insert_with(look_up).clone()
    }
}

/// The functions of /proc/kallsyms, by where they start.
#[derive(Default)]
struct Table {
    functions: Vec<(u64, CompactString)>,
    /// Where the modules were when it was read.
    modules: Option<Vec<CompactString>>,
}

impl Table {
    fn refresh(&mut self) {
        let listed = fs::read_to_string("/proc/modules").unwrap_or_default();
        let modules =
            Some(listed.lines().filter_map(|it| Some(it.split(' ').nth(5)?.into())).collect());
        if self.modules != modules {
            let kallsyms = fs::read_to_string("/proc/kallsyms").unwrap_or_default();
            *self = Self { modules, ..Self::of(&kallsyms) };
        }
    }

    fn of(kallsyms: &str) -> Self {
        let function = |line: &str| {
            let (start, rest) = line.split_once(' ')?;
            let name = rest.strip_prefix(['t', 'T', 'w', 'W'])?.trim_start();
            Some((u64::from_str_radix(start, 16).ok().filter(|&it| it != 0)?, bare_name(name)))
        };
        let mut functions: Vec<_> = kallsyms.lines().filter_map(function).collect();
        functions.sort_by_key(|(start, _)| *start);
        Self { functions, modules: None }
    }

    fn name(&self, address: u64) -> CompactString {
        let before =
            &self.functions[..self.functions.partition_point(|(start, _)| *start < address)];
        before.last().map(|(_, name)| name.clone()).unwrap_or_default()
    }
}

/// Without the offset, the module, and the suffixes that compilers add.
fn bare_name(symbol: &str) -> CompactString {
    let name = symbol.split(['+', '.', ' ', '\t']).next().unwrap_or_default();
    if name.starts_with("0x") { CompactString::default() } else { name.into() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_belongs_to_the_nearest_symbol_before_it() {
        let kallsyms =
            "ffff3000 t br_flood.cold\t[bridge]\nffff1000 T ip_rcv\nffff2000 T ip_error\n";
        assert_eq!(Table::of(kallsyms).name(0xffff1fff), "ip_rcv");
        assert_eq!(Table::of(kallsyms).name(0xffff3010), "br_flood");
        assert_eq!(Table::of("00000000 T hidden\n").name(0xffff3010), "");
    }
}
