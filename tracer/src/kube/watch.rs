//! Keeps one table in step with the API.

use std::borrow::Cow;
use std::pin::pin;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use futures_util::TryStreamExt;
use kube::core::{ClusterResourceScope, ObjectMeta};
use kube::runtime::watcher::{self, Event};
use kube::{Api, Client, Resource};
use serde::{Deserialize, Deserializer};

use super::access::explain;
use super::objects::Object;
use super::table::Table;

/// A page is held whole while it is parsed, and a pod can take tens of kilobytes.
const PAGE: u32 = 250;
const WATCH_SECONDS: u32 = 60;
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

/// An object with as much of the usual metadata as the watcher needs.
#[derive(Clone, Debug)]
struct Watched<T>(T, Box<ObjectMeta>);

impl<'de, T: Object> Deserialize<'de> for Watched<T> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let mut object = T::deserialize(from)?;
        let resource_version = Some(object.metadata().resource_version.to_string());
        Ok(Self(object, Box::new(ObjectMeta { resource_version, ..ObjectMeta::default() })))
    }
}

impl<T: Object> Resource for Watched<T> {
    type DynamicType = ();
    type Scope = ClusterResourceScope;

    fn kind(_: &()) -> Cow<'_, str> {
        T::PLURAL.into()
    }

    fn group(_: &()) -> Cow<'_, str> {
        T::GROUP.into()
    }

    fn version(_: &()) -> Cow<'_, str> {
        "v1".into()
    }

    fn plural(_: &()) -> Cow<'_, str> {
        T::PLURAL.to_lowercase().into()
    }

    fn meta(&self) -> &ObjectMeta {
        &self.1
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.1
    }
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
        let outcome = list_and_watch(client, &mirror).await;
        mirror.update(|table| table.is_current = false);
        if outcome.is_ok() || began.elapsed() > LONGEST_PAUSE {
            pause = FIRST_PAUSE;
        }
        if let Err(error) = outcome {
            mirror.report(Err(error.context(format!("cannot watch {}", T::PLURAL))));
        }
        tokio::time::sleep(pause).await;
        pause = LONGEST_PAUSE.min(pause * 2);
    }
}

/// Ends at the first failure, since only a new list shows that the table is current again.
async fn list_and_watch<T: Object>(client: &Client, mirror: &impl Mirror<T>) -> Result<()> {
    let config = watcher::Config {
        field_selector: T::FIELDS.map(Into::into),
        ..watcher::Config::default().page_size(PAGE).timeout(WATCH_SECONDS)
    };
    let mut events = pin!(watcher::watcher(Api::<Watched<T>>::all(client.clone()), config));
    loop {
        match events.try_next().await {
            Ok(Some(Event::Init)) => mirror.update(Table::begin_list),
            Ok(Some(Event::InitApply(it) | Event::Apply(it))) => {
                mirror.update(|table| table.put(it.0))
            }
            Ok(Some(Event::Delete(it))) => mirror.update(|table| table.delete(it.0)),
            Ok(Some(Event::InitDone)) => {
                mirror.update(Table::end_list);
                mirror.report(Ok(()));
            }
            Ok(None) => return Ok(()),
            Err(watcher::Error::WatchError(status)) if status.code == http::StatusCode::GONE => {
                return Ok(());
            }
            Err(watcher::Error::WatchError(status)) => {
                return Err(explain(kube::Error::Api(status)));
            }
            Err(
                watcher::Error::InitialListFailed(error)
                | watcher::Error::WatchStartFailed(error)
                | watcher::Error::WatchFailed(error),
            ) => return Err(explain(error)),
            Err(_) => return Err(anyhow!("its reply is not the object that was asked for")),
        }
    }
}
