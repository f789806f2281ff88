//! The objects of one kind, by name and by address.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::mem::take;
use std::net::IpAddr;
use std::ops::Bound;
use std::sync::Arc;
use std::time::Instant;

use super::objects::Object;

/// How many deleted objects are remembered.
const DELETED: usize = 1024;

/// `namespace/name`, or a node's name.
pub type Key = Arc<str>;

pub struct Row<T> {
    pub object: T,
    /// Absent if it has not changed since the first list.
    pub changed: Option<Instant>,
    /// The list that last showed it.
    generation: u32,
}

pub struct Table<T> {
    rows: BTreeMap<Key, Box<Row<T>>>,
    by_address: BTreeSet<(IpAddr, Key)>,
    /// The newest last.
    deleted: VecDeque<(Key, Box<Row<T>>)>,
    generation: u32,
    /// It was listed in full, and the watch has not failed since.
    pub is_current: bool,
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self {
            rows: BTreeMap::new(),
            by_address: BTreeSet::new(),
            deleted: VecDeque::new(),
            generation: 0,
            is_current: false,
        }
    }
}

impl<T: Object> Table<T> {
    pub fn put(&mut self, mut object: T) {
        let key = take_key(&mut object);
        let generation = self.generation;
        if let Some(row) = self.rows.get_mut(&key).filter(|row| row.object == object) {
            row.generation = generation;
            return;
        }
        self.unlink(&key);
        self.by_address.extend(object.addresses().into_iter().map(|at| (at, key.clone())));
        let changed = (generation > 0).then(Instant::now);
        self.rows.insert(key, Box::new(Row { object, changed, generation }));
    }

    pub fn delete(&mut self, mut object: T) {
        self.bury(take_key(&mut object));
    }

    /// Forgets what was not put since [`Self::begin_list`].
    pub fn end_list(&mut self) {
        let unseen = self.rows.iter().filter(|(_, row)| row.generation != self.generation);
        for key in unseen.map(|(key, _)| key.clone()).collect::<Vec<_>>() {
            self.bury(key);
        }
        self.generation += 1;
        self.is_current = true;
    }

    pub fn begin_list(&mut self) {
        self.generation += u32::from(!self.rows.is_empty());
    }

    fn bury(&mut self, key: Key) {
        let Some(mut row) = self.unlink(&key) else { return };
        row.changed = Some(Instant::now());
        if self.deleted.len() == DELETED {
            self.deleted.pop_front();
        }
        self.deleted.push_back((key, row));
    }

    fn unlink(&mut self, key: &Key) -> Option<Box<Row<T>>> {
        let row = self.rows.remove(key)?;
        for address in row.object.addresses() {
            self.by_address.remove(&(address, key.clone()));
        }
        Some(row)
    }

    pub fn get(&self, key: &str) -> Option<&Row<T>> {
        self.rows.get(key).map(|row| &**row)
    }

    pub fn all(&self) -> impl Iterator<Item = (&str, &Row<T>)> {
        self.rows.iter().map(|(key, row)| (&**key, &**row))
    }

    pub fn in_namespace(&self, namespace: &str) -> impl Iterator<Item = (&str, &Row<T>)> {
        // '0' is the character after '/'.
        let (first, end) = (format!("{namespace}/"), format!("{namespace}0"));
        let range = (Bound::Included(&*first), Bound::Excluded(&*end));
        self.rows.range::<str, _>(range).map(|(key, row)| (&**key, &**row))
    }

    pub fn at(&self, address: IpAddr) -> impl Iterator<Item = (&str, &Row<T>)> {
        let from = self.by_address.range((address, Key::default())..);
        from.take_while(move |(at, _)| *at == address)
            .filter_map(|(_, key)| Some((&**key, self.get(key)?)))
    }

    /// The newest first.
    pub fn deleted(&self) -> impl Iterator<Item = (&str, &Row<T>)> {
        self.deleted.iter().rev().map(|(key, row)| (&**key, &**row))
    }
}

/// Also clears the version, which changes with fields that are not kept.
fn take_key(object: &mut impl Object) -> Key {
    let metadata = object.metadata();
    take(&mut metadata.resource_version);
    match (take(&mut metadata.namespace), take(&mut metadata.name)) {
        (namespace, name) if namespace.is_empty() => name.as_str().into(),
        (namespace, name) => format!("{namespace}/{name}").into(),
    }
}
