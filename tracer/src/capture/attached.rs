//! Everything that is attached, held where any thread can let go of it.

use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;

use super::{clock, tc};

/// A kprobe, a trampoline or a tracepoint. Dropping it detaches it.
pub struct Probe {
    pub name: &'static str,
    /// By which the kernel tells how often a kprobe was skipped.
    pub link_id: Option<u32>,
    /// One that aya does not hold.
    pub program: Option<OwnedFd>,
    pub _link: Box<dyn Send>,
}

impl Probe {
    pub fn new(name: &'static str, link: impl Send + 'static) -> Self {
        Self { name, link_id: None, program: None, _link: Box::new(link) }
    }
}

#[derive(Default)]
pub struct Hooks {
    pub probes: Vec<Probe>,
    pub tc: Option<tc::Attachments>,
}

#[derive(Clone)]
pub struct Attached {
    hooks: Arc<Mutex<Hooks>>,
    ended_at: Arc<AtomicU64>,
}

impl Attached {
    pub(super) fn new(hooks: Hooks) -> Self {
        Self { hooks: Arc::new(Mutex::new(hooks)), ended_at: Arc::new(u64::MAX.into()) }
    }

    /// Ends the trace and leaves the kernel as it was. What is in the ring can still be read.
    pub fn detach(&self) {
        self.ended_at.fetch_min(clock::monotonic(), Ordering::SeqCst);
        let mut hooks = self.hooks();
        let Hooks { probes, tc } = std::mem::take(&mut *hooks);
        // Each kprobe waits out RCU grace periods, which can be shared. Where no thread can be
        // started, the probe is dropped here.
        thread::scope(|scope| {
            for probe in probes {
                let _ = thread::Builder::new().spawn_scoped(scope, move || drop(probe));
            }
            drop(tc);
        });
    }

    /// The monotonic clock, which stops at the end: the silence after that means nothing.
    pub(super) fn now(&self) -> u64 {
        clock::monotonic().min(self.ended_at())
    }

    pub(super) fn ended_at(&self) -> u64 {
        self.ended_at.load(Ordering::SeqCst)
    }

    /// `None` once the trace has ended.
    pub(super) fn live_hooks(&self) -> Option<MutexGuard<'_, Hooks>> {
        let has_ended = || self.ended_at() != u64::MAX;
        (!has_ended()).then(|| self.hooks()).filter(|_| !has_ended())
    }

    fn hooks(&self) -> MutexGuard<'_, Hooks> {
        self.hooks.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
