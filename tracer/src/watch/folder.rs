//! The folder of incidents, kept within its size.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use events::Timestamp;
use events::incident::Tally;
use events::recording::incident::{TAIL, read_tail, tail};

use crate::view::time::instant;

/// An incident has this name until it is whole.
const PARTIAL: &str = ".svctrace-partial";

pub struct Folder {
    path: PathBuf,
    cap: u64,
    /// The files that svctrace wrote, and their sizes. Names sort by age.
    own: BTreeMap<String, u64>,
    /// Holds the lock.
    handle: File,
}

/// It is svctrace's only under the name that it was given: a copy under another is the user's.
fn open_own(folder: &Path, name: &str, to_write: bool) -> Option<(File, Timestamp, Tally)> {
    let path = folder.join(name);
    path.symlink_metadata().ok().filter(|it| it.is_file() && name.ends_with(".pcapng"))?;
    let file = File::options()
        .read(true)
        .write(to_write)
        .custom_flags(libc::O_NOFOLLOW)
        .open(path)
        .ok()?;
    let (time, tally) = read_tail(&file).filter(|(_, tally)| tally.file == name)?;
    Some((file, time, tally))
}

/// The incidents in a folder, with their names, the oldest first.
pub fn incident_files(folder: &Path) -> io::Result<impl Iterator<Item = (String, File)>> {
    let mut names: Vec<_> =
        folder.read_dir()?.flatten().filter_map(|it| it.file_name().into_string().ok()).collect();
    names.sort();
    Ok(names
        .into_iter()
        .filter_map(|name| open_own(folder, &name, false).map(|(file, ..)| (name, file))))
}

impl Folder {
    pub fn open(path: &Path, cap: u64) -> Result<Self> {
        let cannot = || format!("cannot keep incidents in {}", path.display());
        DirBuilder::new().recursive(true).mode(0o700).create(path).with_context(cannot)?;
        let handle = File::open(path).with_context(cannot)?;
        match handle.try_lock() {
            Err(TryLockError::WouldBlock) => {
                bail!("another `svctrace watch` uses {}; give each its own --dir", path.display())
            }
            locked => locked.with_context(cannot)?,
        }
        nix::unistd::access(path, nix::unistd::AccessFlags::W_OK).with_context(cannot)?;
        let size = |(name, file): (String, File)| Some((name, file.metadata().ok()?.len()));
        let own = incident_files(path).with_context(cannot)?.filter_map(size).collect();
        let mut folder = Self { path: path.into(), cap, own, handle };
        let _ = fs::remove_file(path.join(PARTIAL));
        folder.make_room(0).with_context(cannot)?;
        Ok(folder)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn fits(&self, head: &[u8]) -> bool {
        head.len() as u64 + TAIL <= self.cap
    }

    pub fn tallies(&self) -> Vec<(Timestamp, Tally)> {
        self.own
            .keys()
            .filter_map(|name| open_own(&self.path, name, false))
            .map(|(_, time, tally)| (time, tally))
            .collect()
    }

    /// Gives the names of the files that have gone.
    pub fn make_room(&mut self, bytes: u64) -> io::Result<Vec<String>> {
        let is_full = |own: &BTreeMap<String, u64>| own.values().sum::<u64>() + bytes > self.cap;
        let mut gone = Vec::new();
        if is_full(&self.own) {
            gone.extend(
                self.own
                    .extract_if(.., |name, _| !self.path.join(name).exists())
                    .map(|(name, _)| name),
            );
        }
        while is_full(&self.own)
            && let Some((name, _)) = self.own.pop_first()
        {
            if open_own(&self.path, &name, false).is_some() {
                fs::remove_file(self.path.join(&name))?;
            }
            gone.push(name);
        }
        Ok(gone)
    }

    /// Gives its name. `time` is that of the tally's entry.
    pub fn add(&mut self, head: &[u8], time: Timestamp, mut tally: Tally) -> io::Result<String> {
        let [began, _] = tally.times(time);
        let name = |later: u64| {
            let time = instant(began + Duration::from_millis(later));
            format!("{}-{}.pcapng", time.strftime("%Y%m%dT%H%M%S%.3fZ"), tally.cause)
        };
        let is_free = |name: &String| self.path.join(name).symlink_metadata().is_err();
        tally.file = (0..).map(name).find(is_free).unwrap_or_default();
        let (partial, bytes) = (self.path.join(PARTIAL), [head, &tail(time, &tally)?].concat());
        let write = || {
            let mut file =
                File::options().write(true).create_new(true).mode(0o600).open(&partial)?;
            file.write_all(&bytes)?;
            file.sync_data()?;
            fs::rename(&partial, self.path.join(&tally.file))
        };
        write().inspect_err(|_| drop(fs::remove_file(&partial)))?;
        // Some file systems cannot sync a folder.
        let _ = self.handle.sync_all();
        self.own.insert(tally.file.clone(), bytes.len() as u64);
        Ok(tally.file)
    }

    /// Returns false if the file has gone.
    pub fn recount(&mut self, time: Timestamp, tally: &Tally) -> bool {
        let Some((file, ..)) = open_own(&self.path, &tally.file, true) else { return false };
        // The next count is written whole too, so one that fails is made up for.
        let _ = tail(time, tally)
            .and_then(|bytes| file.write_all_at(&bytes, file.metadata()?.len() - TAIL));
        true
    }
}
