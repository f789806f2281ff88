//! Facts from the Kubernetes API.
//!
//! The cluster may be the very thing that is broken. So a thread of its own mirrors the API into
//! memory, questions are answered from that mirror and never wait for the network, and whatever
//! goes wrong costs one warning.

mod access;
mod event;
mod index;
mod objects;
mod pod;
mod table;
#[cfg(test)]
pub(crate) mod tests;
mod transport;
mod watch;

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::Result;

pub(crate) use access::explain;
pub use access::{Access, hidden_by_sudo};
pub use event::{PodEvent, Poster};
pub use index::Index;

use self::objects::Object;
use self::table::Table;
use events::select::Selection;
use events::text::printable;
use events::{Answer, Query};

const KINDS: usize = 4;

#[derive(Default)]
struct State {
    index: Index,
    /// The kinds whose first list has ended, well or not.
    settled: BTreeSet<&'static str>,
    /// The first thing that went wrong.
    trouble: Option<String>,
    is_unusable: bool,
    /// This machine's, one of which a Node must have. Empty where it need not be a node.
    own_addresses: Vec<IpAddr>,
    /// The kubeconfig is for another cluster, whose answers would mislead.
    is_foreign: bool,
    /// Until its names have been looked for.
    selection: Option<Selection>,
    has_warned: bool,
}

/// A read-only mirror of the cluster's Services, EndpointSlices, Pods and Nodes.
#[derive(Clone)]
pub struct Cluster {
    state: Arc<Mutex<State>>,
    started: Instant,
    /// How long findings wait for the first lists.
    pub wait: Duration,
}

impl Cluster {
    /// Returns at once. The mirror is kept up for as long as the process lives.
    pub fn watch(
        access: Access,
        wait: Duration,
        selection: Selection,
        own_addresses: impl FnOnce() -> Vec<IpAddr> + Send + 'static,
    ) -> Self {
        let state = State { selection: Some(selection), ..State::default() };
        let cluster = Self { state: Arc::new(state.into()), started: Instant::now(), wait };
        let mirror = cluster.clone();
        let thread = std::thread::Builder::new().name("kube".into());
        let spawned = thread.spawn(move || {
            let addresses = own_addresses();
            mirror.state().own_addresses = addresses;
            mirror.run(&access).map_err(|error| mirror.give_up(&error))
        });
        if let Err(error) = spawned {
            cluster.give_up(&error.into());
        }
        cluster
    }

    fn run(&self, access: &Access) -> Result<()> {
        tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
            let client = access.client().await?;
            tokio::join!(
                watch::follow(&client, Part(self, |index| &mut index.services)),
                watch::follow(&client, Part(self, |index| &mut index.slices)),
                watch::follow(&client, Part(self, |index| &mut index.pods)),
                watch::follow(&client, Part(self, |index| &mut index.nodes)),
            );
            Ok(())
        })
    }

    fn give_up(&self, error: &anyhow::Error) {
        let mut state = self.state();
        state.trouble = Some(error.to_string());
        state.is_unusable = true;
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// There is no point in waiting longer for the first lists.
    pub fn is_settled(&self) -> bool {
        let state = self.state();
        state.is_unusable || state.settled.len() == KINDS || self.started.elapsed() >= self.wait
    }

    /// Blocks for at most [`Self::wait`] from the start.
    pub fn settle(&self) {
        self.settle_unless(|| false);
    }

    pub fn settle_unless(&self, is_stopped: impl Fn() -> bool) {
        while !self.is_settled() && !is_stopped() {
            std::thread::sleep(Duration::from_millis(20));
        }
    }

    /// What has gone wrong, if anything has.
    pub fn trouble(&self) -> Option<String> {
        let state = self.state();
        let is_late = state.settled.len() < KINDS && self.started.elapsed() >= self.wait;
        let late = || format!("no full answer within {}", humantime::format_duration(self.wait));
        state.trouble.as_deref().map(|text| printable(text).into()).or_else(|| is_late.then(late))
    }

    /// Tells of a trouble once at most, and once of a selected name that nothing has.
    pub fn take_warning(&self) -> Option<String> {
        let Some(trouble) = self.trouble() else {
            let selection = self.is_settled().then(|| self.state().selection.take())??;
            return self.read(|index| index.unknown_name(&selection));
        };
        (!std::mem::replace(&mut self.state().has_warned, true)).then(|| {
            format!("Kubernetes API: {trouble}. Going on with what the node itself shows.")
        })
    }

    pub fn read<T>(&self, read: impl FnOnce(&Index) -> T) -> T {
        let state = self.state();
        if state.is_foreign { read(&Index::default()) } else { read(&state.index) }
    }

    /// Absent for a question about a node.
    pub fn answer(&self, query: &Query) -> Option<Answer> {
        self.read(|index| match *query {
            Query::Holder { address, port } => Some(Answer::Holder(index.holder(address, port))),
            Query::ServiceSpec { .. } if !index.knows_endpoints() => {
                Some(Answer::Unavailable("the Kubernetes API is out of reach".into()))
            }
            Query::ServiceSpec { protocol, address } => {
                Some(Answer::ServiceSpec(index.service_at(protocol, address).map(Box::new)))
            }
            _ => None,
        })
    }
}

/// One table of a cluster.
struct Part<'a, T>(&'a Cluster, fn(&mut Index) -> &mut Table<T>);

impl<T: Object> watch::Mirror<T> for Part<'_, T> {
    fn update(&self, change: impl FnOnce(&mut Table<T>)) {
        change(self.1(&mut self.0.state().index));
    }

    fn report(&self, outcome: Result<()>) {
        let mut state = self.0.state();
        state.settled.insert(T::PLURAL);
        if state.index.lacks_node_at(&state.own_addresses) {
            state.is_foreign = true;
            state.trouble =
                Some("no Node has an address of this machine, so it is another cluster's".into());
        }
        if let Err(error) = outcome {
            state.trouble.get_or_insert_with(|| format!("{error:#}"));
        }
    }
}
