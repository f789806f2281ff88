//! The resolv.conf that programs in a network namespace see.

use std::fs::{self, File};
use std::io::Read;

use nix::fcntl::{OFlag, OpenHow, ResolveFlag, openat2};

use super::Namespaces;
use super::processes::{self, HOST_ROOT};

const LONGEST: u64 = 64 << 10;

/// The one that `ip netns exec` would mount, or else that of a process there, or else the node's.
pub fn resolv_conf(namespaces: &Namespaces, netns: u32) -> String {
    let place = namespaces.place(netns);
    let named = place.name.map(|name| ("/".into(), format!("etc/netns/{name}/resolv.conf")));
    let residents = processes::with_netns().filter(|&(_, of)| of == netns).map(|(pid, _)| pid);
    let chosen = place.pid.into_iter().chain(residents).map(|pid| format!("/proc/{pid}/root"));
    let roots = chosen.chain([HOST_ROOT.into(), "/".into()]);
    let mut files = named.into_iter().chain(roots.map(|root| (root, "etc/resolv.conf".into())));
    files.find_map(|(root, path): (String, String)| read(&root, &path)).unwrap_or_default()
}

/// The file is the container's own, so its links may not lead out, and it may be no device or pipe.
fn read(root: &str, path: &str) -> Option<String> {
    let how = OpenHow::new().flags(OFlag::O_PATH | OFlag::O_CLOEXEC);
    let how = how.resolve(ResolveFlag::RESOLVE_IN_ROOT | ResolveFlag::RESOLVE_NO_MAGICLINKS);
    let handle = openat2(File::open(root).ok()?, path, how).ok()?;
    let reopened = format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&handle));
    fs::metadata(&reopened).ok().filter(fs::Metadata::is_file)?;
    let mut bytes = Vec::new();
    File::open(reopened).ok()?.take(LONGEST).read_to_end(&mut bytes).ok()?;
    Some(String::from_utf8_lossy(&bytes).into_owned())
}
