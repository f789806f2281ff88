//! Makes, watches and removes tracer pods in one namespace.

use std::hash::{BuildHasher, RandomState};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use http::{Method, Request, header};
use k8s_openapi::api::core::v1::Pod;
use kube::api::{AttachParams, AttachedProcess};
use kube::{Api, Client};
use serde_json::Value;
use tokio::time::{Instant, sleep, timeout};

use super::manifest::{self, LABEL, PodOptions};
use crate::kube::{Access, explain};
use events::text::printable;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(20);
const POLL: Duration = Duration::from_millis(500);
const NOT_FOUND: u16 = 404;
/// The reasons for which a container waits that time will not cure soon.
const HOPELESS: [&str; 7] = [
    "ErrImagePull",
    "ImagePullBackOff",
    "ErrImageNeverPull",
    "InvalidImageName",
    "CreateContainerError",
    "CreateContainerConfigError",
    "RunContainerError",
];

pub struct Pods {
    client: Client,
    pub namespace: String,
    options: PodOptions,
}

impl Pods {
    pub async fn new(
        access: &Access,
        namespace: Option<String>,
        options: PodOptions,
    ) -> Result<Self> {
        let client = access.client().await?;
        let namespace = namespace.unwrap_or_else(|| client.default_namespace().into());
        Ok(Self { client, namespace, options })
    }

    /// The name is chosen here, so that a pod can be removed even if its creation was never answered.
    pub fn fresh_name() -> String {
        format!("svctrace-{:08x}", RandomState::new().hash_one(()) as u32)
    }

    pub async fn create(&self, name: &str, node: &str) -> Result<()> {
        let pod = manifest::pod(name, node, &self.options).to_string();
        let created = self.request(Method::POST, "", pod).await.context("cannot create its pod")?;
        created.map(drop).with_context(|| format!("there is no namespace {}", self.namespace))
    }

    pub async fn await_running(&self, name: &str, patience: Duration) -> Result<()> {
        let deadline = Instant::now() + patience;
        loop {
            let pod = self.request(Method::GET, &format!("/{name}"), String::new()).await?;
            let status = &pod.context("its pod was deleted")?["status"];
            let state = &status["containerStatuses"][0]["state"];
            let details = [&state["waiting"], &state["terminated"], status];
            let detail = details.into_iter().find(|it| it["reason"].is_string());
            let text = |key| printable(detail.and_then(|it| it[key].as_str()).unwrap_or_default());
            let (reason, message) = (text("reason"), text("message"));
            match status["phase"].as_str() {
                _ if state["running"].is_object() => return Ok(()),
                _ if reason.contains("Image") && HOPELESS.contains(&&*reason) => bail!(
                    "{reason}: {message}. Give --image an image that the node can pull or has"
                ),
                Some("Failed" | "Succeeded") => bail!("its pod has ended: {reason} {message}"),
                _ if HOPELESS.contains(&&*reason) => bail!("{reason}: {message}"),
                _ if Instant::now() < deadline => sleep(POLL).await,
                _ if reason.is_empty() => bail!("its kubelet has not taken up the pod in time"),
                _ => bail!("its pod has not started in time: {reason} {message}"),
            }
        }
    }

    pub async fn exec(&self, name: &str, command: Vec<String>) -> Result<AttachedProcess> {
        let pods = Api::<Pod>::namespaced(self.client.clone(), &self.namespace);
        let streams = AttachParams::default().stdin(true).max_stdout_buf_size(super::CHUNK);
        pods.exec(name, command, &streams).await.map_err(explain).context("cannot exec in its pod")
    }

    /// `at_once` does not wait for the kubelet, which would leave the pod forever on a dead node.
    pub async fn delete(&self, name: &str, at_once: bool) -> Result<()> {
        let grace = if at_once { "?gracePeriodSeconds=0" } else { "" };
        self.request(Method::DELETE, &format!("/{name}{grace}"), String::new()).await.map(drop)
    }

    /// Removes the finished pods of earlier runs whose client died.
    pub async fn delete_leftovers(&self) -> Result<()> {
        let query = format!("?labelSelector={}%3D{}", LABEL.0, LABEL.1);
        let list = self.request(Method::GET, &query, String::new()).await?.unwrap_or_default();
        for pod in list["items"].as_array().into_iter().flatten() {
            if let (Some("Succeeded" | "Failed"), Some(name)) =
                (pod["status"]["phase"].as_str(), pod["metadata"]["name"].as_str())
            {
                self.delete(name, false).await?;
            }
        }
        Ok(())
    }

    /// Gives `None` for what is not there.
    async fn request(&self, method: Method, rest: &str, body: String) -> Result<Option<Value>> {
        let request = Request::builder()
            .method(method)
            .uri(format!("/api/v1/namespaces/{}/pods{rest}", self.namespace))
            .header(header::CONTENT_TYPE, "application/json")
            .body(body.into_bytes())?;
        let reply = timeout(REQUEST_TIMEOUT, self.client.request(request)).await;
        match reply.ok().context("the API server does not answer")? {
            Err(kube::Error::Api(status)) if status.code == NOT_FOUND => Ok(None),
            reply => reply.map(Some).map_err(explain),
        }
    }
}
