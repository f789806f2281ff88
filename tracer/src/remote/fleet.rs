//! One tracer for each node, run from a thread of their own.

use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::Result;
use futures_util::future::join_all;
use tokio::sync::watch;

use super::{PodOptions, Pods, Progress, Recording, Tracer};
use crate::kube::Access;
use events::NodeId;

pub struct Orders {
    pub access: Access,
    pub namespace: Option<String>,
    pub pod: PodOptions,
    /// Each one's position is its [`NodeId`].
    pub nodes: Vec<String>,
    /// For `svctrace agent`.
    pub arguments: Vec<String>,
    pub start_timeout: Duration,
}

pub enum News {
    /// This node's tracer will send nothing more, and why, if it failed.
    Ended(NodeId, Option<String>),
    Warning(String),
}

/// Dropping this stops the tracers, and waits until their pods are removed.
pub struct Fleet {
    pub news: Receiver<News>,
    stop: watch::Sender<bool>,
    thread: Option<JoinHandle<()>>,
}

impl Fleet {
    /// `receive` is given each node's output, and must not wait for it.
    pub fn launch(
        orders: Orders,
        receive: impl Fn(NodeId, &str, Recording) + Send + 'static,
    ) -> Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let pods = Pods::new(&orders.access, orders.namespace.clone(), orders.pod.clone());
        let pods = runtime.block_on(pods)?;
        let ((tell, news), (stop, stopped)) = (channel(), watch::channel(false));
        let thread = std::thread::spawn(move || {
            let crew = Crew { orders, pods, receive: Box::new(receive), tell, stopped };
            let tracers =
                (0..).zip(&crew.orders.nodes).map(|(id, node)| crew.trace(NodeId(id), node));
            // Leftovers are no reason to fail, and a later run tries again.
            let _ = runtime
                .block_on(async { tokio::join!(join_all(tracers), crew.pods.delete_leftovers()) });
        });
        Ok(Self { news, stop, thread: Some(thread) })
    }

    /// Asks every tracer to finish its recording.
    pub fn stop(&self) {
        self.stop.send_replace(true);
    }

    pub fn is_stopping(&self) -> bool {
        *self.stop.borrow()
    }
}

impl Drop for Fleet {
    fn drop(&mut self) {
        self.stop();
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

type Receive = dyn Fn(NodeId, &str, Recording);

struct Crew {
    orders: Orders,
    pods: Pods,
    receive: Box<Receive>,
    tell: Sender<News>,
    stopped: watch::Receiver<bool>,
}

impl Crew {
    async fn trace(&self, id: NodeId, node: &str) {
        let tell = |news| drop(self.tell.send(news));
        let report = |progress| match progress {
            Progress::Stream(recording) => (self.receive)(id, node, recording),
            Progress::Warning(text) => tell(News::Warning(format!("{node}: {text}"))),
        };
        let Orders { arguments, start_timeout, .. } = &self.orders;
        let (pods, stop, name) = (&self.pods, self.stopped.clone(), Pods::fresh_name());
        let tracer = Tracer { pods, node, arguments, start_timeout: *start_timeout, stop };
        let failure = tracer.run(&name, report).await.err();
        tell(News::Ended(id, failure.as_ref().map(|error| format!("{error:#}"))));
        if let Err(error) = pods.delete(&name, failure.is_some()).await {
            let remove = format!("kubectl delete pod -n {} {name}", pods.namespace);
            tell(News::Warning(format!("{node}: its pod may be left ({error:#}); run `{remove}`")));
        }
    }
}
