//! `--redact`: its key, and its part in a session.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;

use anyhow::{Context, Result};
use events::redact::{KEY_BYTES, Redact, Redactor};
use events::select::Selection;
use events::text::replace_word;
use events::{Entry, Record};

pub struct Disguise {
    pub redactor: Redactor,
    /// What warnings may hold.
    names: Vec<String>,
}

impl Disguise {
    pub fn new(selection: &Selection) -> Result<Self> {
        let names = selection.pods.iter().chain(&selection.services).cloned().collect();
        Ok(Self {
            redactor: Redactor::new(&key().context("cannot make a key for --redact")?),
            names,
        })
    }

    pub fn entry(&mut self, entry: &mut Entry) {
        if let Record::Start(start) = &entry.record {
            self.names.push(start.node.clone());
            self.names.extend(start.coverage.blind_spots.iter().flat_map(|it| it.names.clone()));
        }
        entry.redact(&mut self.redactor);
    }

    pub fn sentence(&mut self, text: &str) -> String {
        let text = self.redactor.addresses_in(text);
        self.names
            .iter()
            .fold(text, |text, name| replace_word(&text, name, &self.redactor.text(name)))
    }
}

/// Kept in a file, so that what one user redacts in several runs fits together. Where there can be
/// no file, it serves for this run.
fn key() -> io::Result<[u8; KEY_BYTES]> {
    let mut fresh = [0; KEY_BYTES];
    File::open("/dev/urandom")?.read_exact(&mut fresh)?;
    let state = std::env::var_os("XDG_STATE_HOME").filter(|it| !it.is_empty()).map(PathBuf::from);
    let Some(state) = state.or_else(|| Some(std::env::home_dir()?.join(".local/state"))) else {
        return Ok(fresh);
    };
    let (folder, path) = (state.join("svctrace"), state.join("svctrace/redact.key"));
    let save = || {
        DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
        let mut file = tempfile::NamedTempFile::new_in(&folder)?;
        file.write_all(&fresh)?;
        io::Result::Ok(file.persist_noclobber(&path)?)
    };
    if !path.exists() {
        let _ = save();
    }
    Ok(fs::read(path).ok().and_then(|it| it.try_into().ok()).unwrap_or(fresh))
}
