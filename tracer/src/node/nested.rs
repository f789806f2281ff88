//! Nodes that are containers on one kernel, as kind makes them.

use std::collections::HashMap;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Namespaces;

/// The kernel's `PROC_PID_INIT_INO`.
const FIRST_PID_NAMESPACE: u64 = 0xEFFF_FFFC;
/// A namespace's number may pass to another node's new pod.
const LIFETIME: Duration = Duration::from_secs(1);

/// Tells such a node's network namespaces from its neighbours', which the probes see too.
pub struct OwnNamespaces {
    namespaces: Arc<Namespaces>,
    known: HashMap<u32, bool>,
    since: Instant,
}

impl OwnNamespaces {
    /// For a process that sees all of its node's. `None` on a node with a kernel of its own.
    pub fn if_nested(namespaces: Arc<Namespaces>) -> Option<Self> {
        let is_nested = std::fs::metadata("/proc/self/ns/pid").ok()?.ino() != FIRST_PID_NAMESPACE;
        is_nested.then(|| Self { namespaces, known: HashMap::new(), since: Instant::now() })
    }

    pub fn holds(&mut self, netns: u32) -> bool {
        if self.since.elapsed() > LIFETIME {
            (self.known, self.since) = (HashMap::new(), Instant::now());
        }
        *self.known.entry(netns).or_insert_with(|| self.namespaces.enter(netns, || ()).is_ok())
    }
}
