//! `--html`: the page's file, and its part in a session.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::recording::create_private;
use crate::view::Summary;
use crate::view::html::{Digest, page};

pub struct HtmlReport {
    pub digest: Digest,
    file: File,
    path: PathBuf,
}

impl HtmlReport {
    pub fn create(path: &Path) -> Result<Self> {
        let file = create_private(path).with_context(|| cannot_write(path))?;
        Ok(Self { digest: Digest::default(), file, path: path.to_owned() })
    }

    pub fn finish(mut self, summary: &Summary) -> Result<()> {
        let page = page(&self.digest, summary);
        self.file.write_all(page.as_bytes()).with_context(|| cannot_write(&self.path))
    }
}

pub fn cannot_write(path: &Path) -> String {
    format!("cannot write the report {}", path.display())
}
