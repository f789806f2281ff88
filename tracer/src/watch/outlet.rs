//! A thread that passes news on, and that the stream never waits for.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, SyncSender, channel, sync_channel};
use std::time::{Duration, Instant};

const MOST_QUEUED: usize = 64;
const TIME_TO_STOP: Duration = Duration::from_millis(300);

pub struct Outlet<T> {
    queue: SyncSender<T>,
    is_over: Arc<AtomicBool>,
    /// Its sender goes with the thread.
    ended: Receiver<()>,
}

impl<T: Send + 'static> Outlet<T> {
    /// `pass_on` is given a function that tells when to give up.
    pub fn start(
        name: &str,
        mut pass_on: impl FnMut(T, &dyn Fn() -> bool) + Send + 'static,
    ) -> io::Result<Self> {
        let ((queue, queued), (running, ended)) = (sync_channel(MOST_QUEUED), channel());
        let is_over = Arc::new(AtomicBool::new(false));
        let flag = is_over.clone();
        std::thread::Builder::new().name(name.into()).spawn(move || {
            let (_running, is_over) = (running, || flag.load(Ordering::Relaxed));
            queued.iter().take_while(|_| !is_over()).for_each(|item| pass_on(item, &is_over));
        })?;
        Ok(Self { queue, is_over, ended })
    }

    /// Returns false if there was no room.
    pub fn offer(&self, item: T) -> bool {
        self.queue.try_send(item).is_ok()
    }

    pub fn close(self, deadline: Instant) {
        drop(self.queue);
        let _ = self.ended.recv_timeout(deadline.saturating_duration_since(Instant::now()));
        self.is_over.store(true, Ordering::Relaxed);
        let _ = self.ended.recv_timeout(TIME_TO_STOP);
    }
}
