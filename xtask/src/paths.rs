//! Where things are: the checkout, the cache of downloaded tools, and programs on PATH.

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

/// The root of the checkout.
pub fn root() -> PathBuf {
    // `cargo run` sets this at run time too, which stays right when a target folder is copied.
    let xtask = from_env("CARGO_MANIFEST_DIR").unwrap_or_else(|| env!("CARGO_MANIFEST_DIR").into());
    xtask.parent().map(Path::to_path_buf).unwrap_or(xtask)
}

pub fn target() -> PathBuf {
    from_env("CARGO_TARGET_DIR").map_or_else(|| root().join("target"), |dir| root().join(dir))
}

/// Downloaded tools and kernels, shared by all checkouts. `SVCTRACE_DEV_CACHE` moves it.
pub fn cache() -> PathBuf {
    from_env("SVCTRACE_DEV_CACHE").unwrap_or_else(|| {
        from_env("XDG_CACHE_HOME").unwrap_or_else(|| home().join(".cache")).join("svctrace-dev")
    })
}

pub fn cargo_home() -> PathBuf {
    from_env("CARGO_HOME").unwrap_or_else(|| home().join(".cargo"))
}

/// PATH with `first` ahead of it and the administrator's folders behind it.
pub fn search_path(first: &[PathBuf]) -> OsString {
    let inherited = env::var_os("PATH").unwrap_or_default();
    let folders = (first.iter().cloned())
        .chain(env::split_paths(&inherited))
        .chain(["/usr/sbin", "/sbin"].map(PathBuf::from));
    env::join_paths(folders).unwrap_or_else(|_| inherited.clone())
}

pub fn program(name: &str) -> Option<PathBuf> {
    env::split_paths(&search_path(&[])).map(|dir| dir.join(name)).find(|path| path.is_file())
}

fn home() -> PathBuf {
    env::home_dir().unwrap_or_else(env::temp_dir)
}

fn from_env(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}
