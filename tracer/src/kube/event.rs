//! Puts a warning on a pod, where `kubectl describe pod` shows it.

use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use http::{Request, header};
use kube::Client;
use serde_json::{Value, json};
use tokio::runtime::Runtime;

use super::{Access, explain};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(20);
/// What the events API allows.
const LONGEST_MESSAGE: usize = 1024;

pub struct PodEvent {
    /// `namespace/name`.
    pub pod: String,
    pub node: String,
    pub reason: String,
    pub message: String,
    pub count: u64,
    pub first: SystemTime,
    pub last: SystemTime,
}

pub struct Poster {
    access: Access,
    runtime: Runtime,
}

impl Poster {
    pub fn new(access: Access) -> Result<Self> {
        Ok(Self {
            access,
            runtime: tokio::runtime::Builder::new_current_thread().enable_all().build()?,
        })
    }

    /// A pod that has gone gets none.
    pub fn post(&self, event: &PodEvent) -> Result<()> {
        self.runtime.block_on(async {
            let sent = async { send(&self.access.client().await?, event).await };
            tokio::time::timeout(REQUEST_TIMEOUT, sent).await.ok().context("it does not answer")?
        })
    }
}

async fn send(client: &Client, event: &PodEvent) -> Result<()> {
    let is_name =
        |text: &str| text.bytes().all(|it| it.is_ascii_alphanumeric() || b"-.".contains(&it));
    let Some((namespace, name)) =
        event.pod.split_once('/').filter(|(a, b)| is_name(a) && is_name(b))
    else {
        return Ok(());
    };
    // `kubectl describe` looks a pod's events up by its UID. Listing needs no right that svctrace lacks.
    let path = format!("/api/v1/namespaces/{namespace}");
    let list = Request::get(format!("{path}/pods?fieldSelector=metadata.name%3D{name}"))
        .body(Vec::new())?;
    let pods: Value = client.request(list).await.map_err(explain)?;
    let Some(uid) = pods["items"][0]["metadata"]["uid"].as_str() else { return Ok(()) };
    let date = |time| humantime::format_rfc3339_seconds(time).to_string();
    let object = json!({
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {"generateName": "svctrace-"},
        "involvedObject": {"apiVersion": "v1", "kind": "Pod", "namespace": namespace, "name": name, "uid": uid},
        "type": "Warning",
        "reason": event.reason,
        "message": event.message[..event.message.floor_char_boundary(LONGEST_MESSAGE)],
        "source": {"component": "svctrace", "host": event.node},
        "count": event.count.min(i32::MAX as u64),
        "firstTimestamp": date(event.first),
        "lastTimestamp": date(event.last),
    });
    let create =
        Request::post(format!("{path}/events")).header(header::CONTENT_TYPE, "application/json");
    client
        .request::<Value>(create.body(object.to_string().into_bytes())?)
        .await
        .map(drop)
        .map_err(explain)
}
