//! What has been read of one namespace's rules, and when to read it again.

use std::io;
use std::time::{Duration, Instant};

use super::catalog::Listing;
use super::legacy::{self, Outline};
use super::nft::Reader;
use super::table::Table;
use crate::ipvs;
use events::rule::ServicePort;

/// A copy is kept this many times as long as it took to read, even if the rules have changed.
/// That bounds the share of one core that a constantly rewritten ruleset can take.
const REST_FACTOR: u32 = 20;
/// The same for a source that cannot say whether it has changed, and looks as if it has not.
const IDLE_FACTOR: u32 = 200;
const MAX_REST: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, PartialEq)]
pub enum Freshness {
    /// The rules as they are now.
    Current,
    /// A large ruleset may be a few seconds old.
    Recent,
}

struct Snapshot<V, T> {
    version: V,
    content: T,
    read_at: Instant,
    cost: Duration,
}

impl<V, T> Snapshot<V, T> {
    fn read(version: V, read: impl FnOnce(&V) -> io::Result<T>) -> io::Result<Self> {
        let start = Instant::now();
        let content = read(&version)?;
        Ok(Self { version, content, read_at: Instant::now(), cost: start.elapsed() })
    }

    fn is_younger_than(&self, factor: u32) -> bool {
        self.read_at.elapsed() < MAX_REST.min(self.cost * factor)
    }
}

#[derive(Default)]
pub struct Cache {
    nft: Option<Snapshot<Option<u32>, Vec<Table>>>,
    /// A commit tore one of the dumps that `nft` was filled from.
    torn: bool,
    legacy: Vec<Snapshot<Outline, Table>>,
    ipvs: Option<Snapshot<(), Vec<ServicePort>>>,
    /// For IPv4 and IPv6.
    pub listings: [Option<Vec<Listing>>; 2],
}

impl Cache {
    pub fn refresh(
        &mut self,
        v6: bool,
        freshness: Freshness,
        reader: &mut Reader,
    ) -> io::Result<()> {
        let may_rest = freshness == Freshness::Recent;
        let generation = reader.generation()?;
        let is_good = self.nft.as_ref().is_some_and(|copy| {
            (copy.version == generation && !self.torn)
                || (may_rest && copy.is_younger_than(REST_FACTOR))
        });
        if !is_good {
            (self.nft, self.torn, self.listings) = Default::default();
            self.nft = Some(Snapshot::read(generation, |_| reader.tables())?);
            reader.spent = Duration::ZERO;
        }

        let outlines = legacy::outlines(v6)?;
        let held = self.legacy.len();
        self.legacy.retain(|copy| {
            let factor = if outlines.contains(&copy.version) { IDLE_FACTOR } else { REST_FACTOR };
            copy.version.v6 != v6 || (may_rest && copy.is_younger_than(factor))
        });
        let mut changed = self.legacy.len() != held;
        for outline in outlines {
            if !self
                .legacy
                .iter()
                .any(|copy| (&copy.version.name, copy.version.v6) == (&outline.name, v6))
            {
                self.legacy.push(Snapshot::read(outline, legacy::read)?);
                changed = true;
            }
        }
        if changed {
            self.listings[usize::from(v6)] = None;
        }
        Ok(())
    }

    pub fn refresh_ipvs(&mut self) -> io::Result<()> {
        if !self.ipvs.as_ref().is_some_and(|copy| copy.is_younger_than(REST_FACTOR)) {
            self.ipvs = Some(Snapshot::read((), |()| ipvs::virtual_services())?);
        }
        Ok(())
    }

    /// Takes note of the chains and sets that were read on demand.
    pub fn account(&mut self, reader: &Reader) {
        self.torn |= reader.torn;
        if let Some(copy) = &mut self.nft {
            copy.cost += reader.spent;
        }
    }

    pub fn tables(&self) -> Vec<&Table> {
        let nft = self.nft.iter().flat_map(|copy| &copy.content);
        nft.chain(self.legacy.iter().map(|copy| &copy.content)).collect()
    }

    pub fn virtual_services(&self) -> &[ServicePort] {
        self.ipvs.as_ref().map_or(&[], |copy| &copy.content)
    }

    /// The rules, elements and virtual services held.
    pub fn size(&self) -> usize {
        self.tables().iter().map(|table| table.size()).sum::<usize>()
            + self.virtual_services().len()
    }
}
