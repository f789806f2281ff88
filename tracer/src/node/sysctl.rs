//! Kernel settings. Those under net/ are the ones of the calling thread's namespace.

use std::path::{Component, Path};
use std::{fs, io};

/// `path` is relative to /proc/sys. Gives `None` when the kernel has no such setting.
pub fn read(path: &str) -> io::Result<Option<String>> {
    if !Path::new(path).components().all(|part| matches!(part, Component::Normal(_))) {
        return Err(io::Error::new(io::ErrorKind::InvalidInput, "not the path of a setting"));
    }
    match fs::read(Path::new("/proc/sys").join(path)) {
        Ok(value) => Ok(Some(String::from_utf8_lossy(&value).trim().replace('\t', " "))),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error),
    }
}
