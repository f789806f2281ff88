//! Keeps one table in step with the API: a paged list, then a watch from the list's version.

use std::fmt::Write;
use std::pin::pin;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use compact_str::CompactString as Text;
use futures_util::StreamExt;
use kube::Client;
use kube::core::WatchEvent;
use serde::Deserialize;
use tokio::time::{sleep, timeout};

use super::access::explain;
use super::objects::Object;
use super::table::Table;

/// A page is held whole while it is parsed, and a pod can take tens of kilobytes.
const PAGE: usize = 250;
const PAGE_TIMEOUT: Duration = Duration::from_secs(30);
/// The server ends each watch after this long, so one that lasts much longer has hung.
const WATCH_SECONDS: u64 = 60;
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
const GONE: u16 = 410;

#[derive(Deserialize)]
struct Page<T> {
    metadata: PageMetadata,
    items: Option<Vec<T>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PageMetadata {
    resource_version: Text,
    r#continue: String,
}

/// Where a watch leaves what it learns.
pub trait Mirror<T> {
    fn update(&self, change: impl FnOnce(&mut Table<T>));
    /// A list has ended, or a list or watch has failed.
    fn report(&self, outcome: Result<()>);
}

pub async fn follow<T: Object>(client: &Client, mirror: impl Mirror<T>) {
    let mut pause = FIRST_PAUSE;
    loop {
        let began = Instant::now();
        let outcome = async {
            let version = list(client, &mirror).await?;
            mirror.report(Ok(()));
            watch(client, &mirror, version).await
        };
        let outcome = outcome.await;
        mirror.update(|table| table.is_current = false);
        if outcome.is_ok() || began.elapsed() > LONGEST_PAUSE {
            pause = FIRST_PAUSE;
        }
        if let Err(error) = outcome {
            mirror.report(Err(error.context(format!("cannot watch {}", T::PLURAL))));
        }
        sleep(pause).await;
        pause = LONGEST_PAUSE.min(pause * 2);
    }
}

async fn list<T: Object>(client: &Client, mirror: &impl Mirror<T>) -> Result<Text> {
    mirror.update(Table::begin_list);
    let mut next = String::new();
    loop {
        let request = get(format!("{}limit={PAGE}{next}", T::URL))?;
        let page = timeout(PAGE_TIMEOUT, client.request::<Page<T>>(request)).await;
        let page = page.ok().context("the API server does not answer")?.map_err(explain)?;
        mirror.update(|table| page.items.into_iter().flatten().for_each(|item| table.put(item)));
        if page.metadata.r#continue.is_empty() {
            mirror.update(Table::end_list);
            return Ok(page.metadata.resource_version);
        }
        next = format!("&continue={}", escaped(&page.metadata.r#continue));
    }
}

/// Returns when `version` has become too old to go on from.
async fn watch<T: Object>(
    client: &Client,
    mirror: &impl Mirror<T>,
    mut version: Text,
) -> Result<()> {
    loop {
        let request = get(format!(
            "{}watch=true&allowWatchBookmarks=true&timeoutSeconds={WATCH_SECONDS}&resourceVersion={}",
            T::URL,
            escaped(&version)
        ))?;
        let round = async {
            let mut events = pin!(client.request_events::<T>(request).await?);
            while let Some(event) = events.next().await {
                match event? {
                    WatchEvent::Added(mut object) | WatchEvent::Modified(mut object) => {
                        version = object.metadata().resource_version.clone();
                        mirror.update(|table| table.put(object));
                    }
                    WatchEvent::Deleted(mut object) => {
                        version = object.metadata().resource_version.clone();
                        mirror.update(|table| table.delete(object));
                    }
                    WatchEvent::Bookmark(mark) => version = mark.metadata.resource_version.into(),
                    WatchEvent::Error(status) => return Err(kube::Error::Api(status)),
                }
            }
            Ok(())
        };
        // A server that ends every watch at once must not be asked in a tight loop.
        let pace = sleep(FIRST_PAUSE);
        match timeout(Duration::from_secs(WATCH_SECONDS + 15), round).await {
            Ok(Ok(())) => pace.await,
            Ok(Err(kube::Error::Api(status))) if status.code == GONE => return Ok(()),
            Ok(Err(error)) => return Err(explain(error)),
            Err(_) => return Err(anyhow!("the API server has stopped answering")),
        }
    }
}

fn get(url: String) -> Result<http::Request<Vec<u8>>> {
    Ok(http::Request::get(url).body(Vec::new())?)
}

fn escaped(value: &str) -> String {
    value.bytes().fold(String::new(), |mut text, byte| {
        if byte.is_ascii_alphanumeric() {
            text.push(byte.into());
        } else {
            let _ = write!(text, "%{byte:02X}");
        }
        text
    })
}
