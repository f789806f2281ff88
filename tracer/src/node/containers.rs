//! Names the containers of Docker and podman from their engines' files, with no call to either.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::pods::{cgroups, roots};

const ID: usize = 64;
const SHORT_ID: usize = 12;

#[derive(Debug, PartialEq)]
pub enum Container {
    Docker(String),
    Podman(String),
}

impl Container {
    pub fn of(pid: u32) -> Option<Self> {
        Self::in_cgroups(&cgroups(pid)?)
    }

    /// The cgroupfs driver writes `docker/ID` and `libpod-ID`, and systemd's `docker-ID.scope` and `libpod-ID.scope`.
    fn in_cgroups(cgroups: &str) -> Option<Self> {
        let id_after = |word: &str| {
            cgroups.rmatch_indices(word).find_map(|(start, _)| {
                let id = cgroups[start + word.len()..].strip_prefix(['/', '-'])?.get(..ID)?;
                id.bytes().all(|byte| byte.is_ascii_hexdigit()).then(|| id.to_owned())
            })
        };
        id_after("/docker").map(Self::Docker).or_else(|| id_after("/libpod").map(Self::Podman))
    }

    pub fn short_id(&self) -> String {
        let (Self::Docker(id) | Self::Podman(id)) = self;
        id[..SHORT_ID].into()
    }

    /// `pid` is one of its processes.
    pub fn name(&self, pid: u32) -> Option<String> {
        let owner = fs::metadata(format!("/proc/{pid}")).ok()?.uid();
        let home = nix::unistd::User::from_uid(owner.into()).ok().flatten().map(|user| user.dir);
        roots().iter().find_map(|root| self.name_under(root, home.as_deref()))
    }

    fn name_under(&self, root: &Path, home: Option<&Path>) -> Option<String> {
        let inside = |path: &Path| root.join(path.strip_prefix("/").unwrap_or(path));
        let name = match self {
            Self::Docker(id) => {
                let daemon = json(root.join("etc/docker/daemon.json")).unwrap_or_default();
                let option = data_root_option(root);
                let data =
                    option.as_deref().or(daemon["data-root"].as_str()).unwrap_or("/var/lib/docker");
                json(inside(data.as_ref()).join(format!("containers/{id}/config.v2.json")))?["Name"]
                    .take()
            }
            Self::Podman(id) => {
                let shares =
                    ["/var/lib".into()].into_iter().chain(home.map(|it| it.join(".local/share")));
                let stores = shares.filter_map(|it: PathBuf| {
                    inside(&it).join("containers/storage").read_dir().ok()
                });
                let mut lists = stores
                    .flatten()
                    .flatten()
                    .filter_map(|it| json(it.path().join("containers.json")));
                lists.find_map(|list| {
                    Some(list.as_array()?.iter().find(|it| it["id"] == **id)?["names"][0].clone())
                })?
            }
        };
        // Only a pod's name has a slash.
        Some(name.as_str()?.trim_start_matches('/').replace('/', "?"))
    }
}

/// That of the running dockerd.
fn data_root_option(root: &Path) -> Option<String> {
    let pid = fs::read_to_string(root.join("run/docker.pid")).ok()?.trim().parse().ok()?;
    let words = procfs::process::Process::new(pid).ok()?.cmdline().ok()?;
    let mut words = words.iter().flat_map(|word| word.splitn(2, '='));
    words.find(|word| *word == "--data-root").and(words.next()).map(String::from)
}

/// A user's own store could hold a pipe in the place of a file.
fn json(path: PathBuf) -> Option<Value> {
    const LARGEST: u64 = 16 << 20;
    fs::metadata(&path).ok().filter(|it| it.is_file() && it.len() <= LARGEST)?;
    serde_json::from_slice(&fs::read(path).ok()?).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_container_is_found_under_both_cgroup_drivers() {
        let id = "4f2a".repeat(16);
        let found =
            |path: &str| Container::in_cgroups(&format!("0::{}\n", path.replace("ID", &id)));
        for path in ["/docker/ID", "/system.slice/docker-ID.scope"] {
            assert_eq!(found(path), Some(Container::Docker(id.clone())));
        }
        for path in ["/libpod_parent/libpod-ID", "/machine.slice/libpod-ID.scope/container"] {
            assert_eq!(found(path), Some(Container::Podman(id.clone())));
        }
        assert_eq!(
            ["/system.slice/docker.service", "/libpod-conmon-ID.scope"].map(found),
            [None, None]
        );
    }
}
