//! Tables, with the chains and sets that have been read from them so far.

use std::cell::{Cell, RefCell};
use std::io;
use std::sync::Arc;
use std::time::Instant;

use compact_str::CompactString;
use foldhash::HashMap;

use super::nft::Reader;
use super::statement::{Entry, Verdict};
use events::rule::{Backend, Hook};

/// The kernel finds a set by walking a list, so reading very many takes quadratic time.
const MAX_SETS: usize = 4096;

/// The values are `NFPROTO_*` numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    Inet = 1,
    Ip = 2,
    Netdev = 5,
    Bridge = 7,
    Ip6 = 10,
}

impl Family {
    pub fn from_number(number: u8) -> Option<Self> {
        let all = [Self::Inet, Self::Ip, Self::Netdev, Self::Bridge, Self::Ip6];
        all.into_iter().find(|family| *family as u8 == number)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Inet => "inet",
            Self::Ip => "ip",
            Self::Netdev => "netdev",
            Self::Bridge => "bridge",
            Self::Ip6 => "ip6",
        }
    }

    pub fn sees(self, v6: bool) -> bool {
        self != if v6 { Self::Ip } else { Self::Ip6 }
    }
}

/// The hooks by their `NF_INET_*` number, with iptables' name for the chain on each.
pub const BUILT_IN_CHAINS: [(Hook, &str); 5] = [
    (Hook::Prerouting, "PREROUTING"),
    (Hook::Input, "INPUT"),
    (Hook::Forward, "FORWARD"),
    (Hook::Output, "OUTPUT"),
    (Hook::Postrouting, "POSTROUTING"),
];

#[derive(Debug)]
pub struct Table {
    pub backend: Backend,
    pub family: Family,
    pub name: CompactString,
    pub bases: Vec<Base>,
    /// An earlier table may have had this name, and given the same handles to other rules.
    pub may_reuse_handles: bool,
    chains: RefCell<HashMap<CompactString, Arc<Chain>>>,
    sets: RefCell<HashMap<CompactString, Option<Arc<Set>>>>,
    size: Cell<usize>,
}

/// How a chain is attached to a hook.
#[derive(Clone, Debug)]
pub struct Base {
    pub chain: CompactString,
    pub hook: Hook,
    pub priority: i32,
    /// `filter`, `route` or `nat`.
    pub kind: CompactString,
    /// For ingress and egress hooks.
    pub devices: Vec<CompactString>,
    pub drops: bool,
    /// How many packets had met the policy when it was read.
    pub packets: Option<u64>,
    pub has_rules: bool,
}

#[derive(Debug)]
pub struct Chain {
    pub name: CompactString,
    pub entries: Vec<Entry>,
    pub read_at: Instant,
}

#[derive(Debug, Default)]
pub struct Set {
    pub name: CompactString,
    /// Written inside a rule.
    pub anonymous: bool,
    /// Packets or timeouts change it, so it may have held other elements a moment ago.
    pub volatile: bool,
    pub key_len: usize,
    pub elements: Vec<Element>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Element {
    /// Empty for the catch-all element.
    pub key: Box<[u8]>,
    /// The last key of an interval.
    pub last: Option<Box<[u8]>>,
    pub value: Option<Value>,
    pub comment: Option<Box<str>>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Value {
    Verdict(Verdict),
    Bytes(Box<[u8]>),
}

impl Base {
    pub fn is_nat(&self) -> bool {
        self.kind == "nat"
    }
}

impl Element {
    pub fn last_key(&self) -> &[u8] {
        self.last.as_deref().unwrap_or(&self.key)
    }

    pub fn verdict(&self) -> Option<&Verdict> {
        match &self.value {
            Some(Value::Verdict(verdict)) => Some(verdict),
            _ => None,
        }
    }
}

impl Table {
    pub fn new(backend: Backend, family: Family, name: &str) -> Self {
        Self {
            backend,
            family,
            name: name.into(),
            bases: Vec::new(),
            may_reuse_handles: false,
            chains: RefCell::default(),
            sets: RefCell::default(),
            size: Cell::new(0),
        }
    }

    pub fn is_legacy(&self) -> bool {
        self.backend == Backend::IptablesLegacy
    }

    pub fn is_in_use(&self) -> bool {
        self.bases.iter().any(|base| base.has_rules || base.drops)
    }

    /// The rules and elements held in memory.
    pub fn size(&self) -> usize {
        self.size.get()
    }

    pub fn add_chain(&self, name: &str, mut entries: Vec<Entry>) -> Arc<Chain> {
        entries.shrink_to_fit();
        self.size.set(self.size() + entries.len() + 1);
        let chain = Arc::new(Chain { name: name.into(), entries, read_at: Instant::now() });
        self.chains.borrow_mut().insert(name.into(), chain.clone());
        chain
    }

    /// A chain that no longer exists is empty.
    pub fn chain(&self, name: &str, reader: &mut Reader) -> io::Result<Arc<Chain>> {
        if let Some(chain) = self.chains.borrow().get(name) {
            return Ok(chain.clone());
        }
        let entries = if self.is_legacy() { Vec::new() } else { reader.rules(self, name)? };
        Ok(self.add_chain(name, entries))
    }

    /// `None` for a set that is gone, or too large to read.
    pub fn set(&self, name: &str, reader: &mut Reader) -> io::Result<Option<Arc<Set>>> {
        let mut sets = self.sets.borrow_mut();
        if let Some(set) = sets.get(name) {
            return Ok(set.clone());
        }
        if sets.len() >= MAX_SETS {
            return Ok(None);
        }
        let set = reader.set(self, name)?.map(Arc::new);
        self.size.set(self.size() + set.as_ref().map_or(0, |set| set.elements.len()));
        sets.insert(name.into(), set.clone());
        Ok(set)
    }

    /// Looks only among the chains that have been read.
    pub fn entry(&self, handle: u64) -> Option<Entry> {
        let chains = self.chains.borrow();
        let mut entries = chains.values().flat_map(|chain| &chain.entries);
        entries.find(|entry| entry.handle == Some(handle)).cloned()
    }
}
