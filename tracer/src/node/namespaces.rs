//! Finds network namespaces, and runs code inside them.
//!
//! An open descriptor would keep a deleted pod's namespace, and its address, alive. So only paths
//! are remembered, and each use checks that the path still leads to the same inode.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use nix::sched::{CloneFlags, setns};

use super::processes::{self, HOST_ROOT};
use super::sys;
use events::entrance::Entrance;
use events::text::printable;

const THIS_THREAD: &str = "/proc/thread-self/ns/net";
const NAMED: &str = "/run/netns";
/// How long a search that missed a namespace stands before it is repeated for that namespace.
const RESCAN_INTERVAL: Duration = Duration::from_millis(500);
/// Searches for new namespaces within one interval. It bounds the cost of heavy pod churn.
const RESCANS_PER_INTERVAL: usize = 16;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("no network namespace is named '{0}'; `ip netns` lists them, or give a path or a PID")]
    NoSuchName(String),
    #[error("no process has the PID {0}; give the PID of a process in the network namespace")]
    NoSuchProcess(u32),
    #[error("{0} is not a network namespace; give /run/netns/NAME or /proc/PID/ns/net")]
    NotANamespace(String),
    #[error("cannot open the network namespace {0}: permission denied; run as root")]
    Denied(String),
    #[error("cannot read {THIS_THREAD}: {0}; mount /proc")]
    NoProc(io::Error),
}

/// The ways to reach one namespace.
#[derive(Clone, Debug, Default)]
pub(super) struct Place {
    /// Its name in /run/netns.
    pub name: Option<String>,
    /// A file on which it is mounted.
    pub mount: Option<PathBuf>,
    /// Its oldest process.
    pub pid: Option<u32>,
}

impl Place {
    fn open(&self, netns: u32) -> Option<File> {
        let paths = self.mount.clone().into_iter().chain(self.pid.map(processes::netns_path));
        paths.filter_map(|path| File::open(path).ok()).find(|file| inode(file).ok() == Some(netns))
    }

    pub fn entrance(&self) -> Entrance {
        match (&self.name, &self.mount, self.pid) {
            (Some(name), ..) => Entrance::Name(name.clone()),
            (_, Some(path), _) => Entrance::Mount(path.to_string_lossy().into_owned()),
            (.., Some(pid)) => Entrance::Process(pid),
            _ => Entrance::Here,
        }
    }
}

#[derive(Debug, Default)]
struct Known {
    places: HashMap<u32, Place>,
    /// The searches of the last interval, and the namespace that each was made for.
    searches: Vec<(Instant, u32)>,
}

/// The network namespaces that may be read and traced.
#[derive(Debug)]
pub struct Namespaces {
    fence: Vec<u32>,
    host: u32,
    /// The one in which this process started, which it keeps alive anyway.
    own: (u32, File),
    known: Mutex<Known>,
}

impl Namespaces {
    /// Each item of `fence` is a NAME, a PATH or a PID. With none, every namespace is included.
    pub fn discover(fence: &[String]) -> Result<Self, Error> {
        let file = File::open(THIS_THREAD).map_err(Error::NoProc)?;
        let own = inode(&file).map_err(Error::NoProc)?;
        let host = processes::netns_of(1).unwrap_or(own);
        let mut namespaces =
            Self { fence: Vec::new(), host, own: (own, file), known: Mutex::default() };
        let mut places = if fence.is_empty() { namespaces.scan() } else { HashMap::new() };
        for item in fence {
            let (netns, place) = namespaces.resolve(item)?;
            places.entry(netns).or_insert_with(|| {
                namespaces.fence.push(netns);
                place
            });
        }
        namespaces.known().places = places;
        Ok(namespaces)
    }

    /// The inodes, in the order of the fence, or else with the host's first.
    pub fn ids(&self) -> Vec<u32> {
        if self.is_fenced() {
            return self.fence.clone();
        }
        let mut ids: Vec<u32> = self.known().places.keys().copied().collect();
        ids.sort_by_key(|&id| (id != self.host, id));
        ids
    }

    pub fn is_fenced(&self) -> bool {
        !self.fence.is_empty()
    }

    /// The machine's first namespace. It may lie outside the fence.
    pub fn host(&self) -> u32 {
        self.host
    }

    /// Brings [`Self::ids`] up to date with the namespaces made and deleted since the last search.
    pub fn refresh(&self) {
        if !self.is_fenced() {
            let places = self.scan();
            self.known().places = places;
        }
    }

    /// Runs `f` with the calling thread in that namespace. One that is gone gives `NotFound`.
    pub fn enter<T>(&self, netns: u32, f: impl FnOnce() -> T) -> io::Result<T> {
        let target = self.open(netns)?;
        let home = File::open(THIS_THREAD)?;
        if inode(&home)? == netns {
            return Ok(f());
        }
        setns(&target, CloneFlags::CLONE_NEWNET)?;
        drop(target);
        let _back = Return(home);
        Ok(f())
    }

    pub(super) fn place(&self, netns: u32) -> Place {
        self.known().places.get(&netns).cloned().unwrap_or_default()
    }

    pub(super) fn open(&self, netns: u32) -> io::Result<File> {
        if self.is_fenced() && !self.fence.contains(&netns) {
            let why = format!("network namespace {netns} is outside --netns");
            return Err(io::Error::new(io::ErrorKind::PermissionDenied, why));
        }
        if netns == self.own.0 {
            return self.own.1.try_clone();
        }
        let open = || self.place(netns).open(netns);
        open().or_else(|| self.search_for(netns).then(open)?).ok_or_else(|| {
            io::Error::new(io::ErrorKind::NotFound, format!("network namespace {netns} is gone"))
        })
    }

    /// A fenced run never searches: the kernel soon gives a deleted namespace's inode to another.
    fn search_for(&self, netns: u32) -> bool {
        let mut known = self.known();
        known.searches.retain(|(time, _)| time.elapsed() < RESCAN_INTERVAL);
        if self.is_fenced()
            || known.searches.len() >= RESCANS_PER_INTERVAL
            || known.searches.iter().any(|&(_, sought)| sought == netns)
        {
            return false;
        }
        known.searches.push((Instant::now(), netns));
        known.places = self.scan();
        true
    }

    fn known(&self) -> MutexGuard<'_, Known> {
        self.known.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn scan(&self) -> HashMap<u32, Place> {
        let mut places = HashMap::from([(self.own.0, Place::default())]);
        for entry in named_folders().iter().filter_map(|dir| fs::read_dir(dir).ok()).flatten() {
            let Ok(entry) = entry else { continue };
            let Ok(Some(netns)) = self.mounted_on(&entry.path()) else { continue };
            let place = places.entry(netns).or_default();
            place.name.get_or_insert_with(|| entry.file_name().to_string_lossy().into_owned());
            place.mount.get_or_insert_with(|| entry.path());
        }
        for (pid, netns) in processes::with_netns() {
            places.entry(netns).or_default().pid.get_or_insert(pid);
        }
        places
    }

    /// The inode of the namespace that `path` leads to, unless it is an ordinary file.
    fn mounted_on(&self, path: &Path) -> io::Result<Option<u32>> {
        let file = fs::metadata(path)?;
        Ok((file.dev() == self.own.1.metadata()?.dev()).then_some(file.ino() as u32))
    }

    fn resolve(&self, item: &str) -> Result<(u32, Place), Error> {
        let shown = || printable(item).into_owned();
        let named = named_folders().into_iter().map(|dir| dir.join(item));
        let (place, missing) = if item.contains('/') {
            let mount = std::path::absolute(item).ok();
            let name = item.strip_prefix("/var").unwrap_or(item).strip_prefix("/run/netns/");
            let name = name.map(str::to_owned);
            (Place { name, mount, pid: None }, Error::NotANamespace(shown()))
        } else if let Some(path) = named.into_iter().find(|path| path.is_file()) {
            let place = Place { name: Some(item.to_owned()), mount: Some(path), pid: None };
            (place, Error::NoSuchName(shown()))
        } else if let Ok(pid) = item.parse() {
            (Place { pid: Some(pid), ..Place::default() }, Error::NoSuchProcess(pid))
        } else {
            return Err(Error::NoSuchName(shown()));
        };
        let path = place.mount.clone().or(place.pid.map(processes::netns_path)).unwrap_or_default();
        let checked = self.mounted_on(&path).and_then(|netns| match netns {
            Some(_) if sys::is_network_namespace(&File::open(&path)?) => Ok(netns),
            _ => Ok(None),
        });
        match checked {
            Ok(Some(netns)) => Ok((netns, place)),
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                Err(Error::Denied(shown()))
            }
            _ => Err(missing),
        }
    }
}

/// The second is the node's own folder, as a container that shares the node's PIDs sees it.
fn named_folders() -> [PathBuf; 2] {
    [NAMED.into(), format!("{HOST_ROOT}{NAMED}").into()]
}

fn inode(file: &File) -> io::Result<u32> {
    Ok(file.metadata()?.ino() as u32)
}

/// Takes the thread back to its namespace, after a panic too.
struct Return(File);

impl Drop for Return {
    fn drop(&mut self) {
        // Going on in the wrong namespace could attach to, or detach from, the wrong devices.
        setns(&self.0, CloneFlags::CLONE_NEWNET).expect("a thread can return to its namespace");
    }
}
