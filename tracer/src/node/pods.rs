//! Names pods with no API, from what the kubelet and the container runtime leave on the node.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::processes::HOST_ROOT;

/// Holds a folder named `NAMESPACE_NAME_UID` for each pod.
const LOGS: &str = "var/log/pods";
/// Holds what each CNI plugin was asked and what it answered.
const CNI_RESULTS: &str = "var/lib/cni/results";

/// `namespace/name` of the pod that has this network namespace, whose oldest process is `pid`.
pub fn name(netns: u32, pid: Option<u32>) -> Option<String> {
    let uid = pid.and_then(cgroups).as_deref().and_then(uid_in_cgroups);
    roots().iter().find_map(|root| {
        uid.as_ref().and_then(|uid| by_uid(root, uid)).or_else(|| by_cni_result(root, netns))
    })
}

pub fn cgroups(pid: u32) -> Option<String> {
    fs::read_to_string(format!("/proc/{pid}/cgroup")).ok()
}

pub fn roots() -> [PathBuf; 2] {
    ["/".into(), HOST_ROOT.into()]
}

/// The cgroupfs driver writes `podUID`, and systemd's `kubepods-burstable-podUID.slice` with
/// underscores for dashes. A static pod's UID is 32 digits with no dashes. Where Kubernetes itself
/// runs in a pod, the innermost counts.
fn uid_in_cgroups(cgroups: &str) -> Option<String> {
    cgroups.rsplit(['/', '\n', ':']).find_map(|part| {
        let (_, uid) = part.strip_suffix(".slice").unwrap_or(part).rsplit_once("pod")?;
        let uid = uid.replace('_', "-");
        let is_uid = matches!(uid.len(), 32 | 36)
            && uid.bytes().all(|byte| byte.is_ascii_hexdigit() || byte == b'-');
        is_uid.then_some(uid)
    })
}

fn by_uid(root: &Path, uid: &str) -> Option<String> {
    fs::read_dir(root.join(LOGS)).ok()?.flatten().find_map(|entry| {
        let folder = entry.file_name();
        let pod = folder.to_str()?.strip_suffix(uid)?.strip_suffix('_')?;
        pod.split_once('_').map(|(namespace, name)| format!("{namespace}/{name}"))
    })
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct CniRecord {
    cni_args: Vec<(String, String)>,
    netns: Option<String>,
    result: CniResult,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct CniResult {
    interfaces: Vec<CniInterface>,
}

#[derive(Deserialize)]
struct CniInterface {
    sandbox: Option<String>,
}

fn by_cni_result(root: &Path, netns: u32) -> Option<String> {
    // /var/run is an absolute link, which would lead out of `root`.
    let is_sought = |path: &String| {
        let path = path.strip_prefix("/var").filter(|p| p.starts_with("/run/")).unwrap_or(path);
        fs::metadata(root.join(path.trim_start_matches('/')))
            .is_ok_and(|file| file.ino() == u64::from(netns))
    };
    fs::read_dir(root.join(CNI_RESULTS)).ok()?.flatten().find_map(|entry| {
        let record: CniRecord = serde_json::from_slice(&fs::read(entry.path()).ok()?).ok()?;
        let sandboxes = record.result.interfaces.iter().filter_map(|face| face.sandbox.as_ref());
        record.netns.iter().chain(sandboxes).find(|path| is_sought(path))?;
        let argument = |name| record.cni_args.iter().find(|(key, _)| key == name).map(|(_, v)| v);
        Some(format!("{}/{}", argument("K8S_POD_NAMESPACE")?, argument("K8S_POD_NAME")?))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const UID: &str = "3f0c1a52-77de-4b1e-9d55-0a6b2c9e41f7";

    #[test]
    fn the_uid_is_found_under_both_cgroup_drivers() {
        let systemd = UID.replace('-', "_");
        let outer = "00000000-0000-0000-0000-000000000000";
        for cgroups in [
            format!("0::/kubepods/burstable/pod{UID}/4f2a\n"),
            format!("12:pids:/kubepods/pod{UID}/4f2a\n1:name=systemd:/\n"),
            format!("0::/kubepods.slice/kubepods-pod{systemd}.slice/cri-containerd-4f2a.scope\n"),
            format!("0::/../../kubepods-besteffort-pod{systemd}.slice/crio-4f2a.scope\n"),
            format!("0::/system.slice/k.service/kubepods-pod{systemd}.slice:cri-containerd:4f\n"),
            format!("0::/kubepods/pod{outer}/1b/kubepods/pod{UID}/4f2a\n"),
        ] {
            assert_eq!(uid_in_cgroups(&cgroups).as_deref(), Some(UID), "{cgroups}");
        }
        assert_eq!(uid_in_cgroups("0::/machine.slice/libpod-4f2a.scope\n"), None);
    }

    #[test]
    fn the_log_folder_names_the_pod() {
        let root = tempfile::tempdir().unwrap();
        fs::create_dir_all(root.path().join(LOGS).join(format!("shop_cart-0_{UID}"))).unwrap();
        assert_eq!(by_uid(root.path(), UID).as_deref(), Some("shop/cart-0"));
        assert_eq!(by_uid(root.path(), &UID[4..]), None);
    }

    #[test]
    fn a_cni_result_names_the_pod_whose_namespace_it_points_to() {
        let root = tempfile::tempdir().unwrap();
        let (results, mount) = (root.path().join(CNI_RESULTS), root.path().join("run/netns/cni-1"));
        fs::create_dir_all(&results).unwrap();
        fs::create_dir_all(mount.parent().unwrap()).unwrap();
        fs::write(&mount, "").unwrap();
        fs::write(results.join("broken"), "{").unwrap();
        let record = serde_json::json!({
            "cniArgs": [["K8S_POD_NAME", "cart-0"], ["K8S_POD_NAMESPACE", "shop"]],
            "result": {"interfaces": [{"name": "veth1"}, {"sandbox": "/var/run/netns/cni-1"}]},
        });
        fs::write(results.join("bridge-4f2a-eth0"), record.to_string()).unwrap();
        let netns = fs::metadata(&mount).unwrap().ino() as u32;
        assert_eq!(by_cni_result(root.path(), netns).as_deref(), Some("shop/cart-0"));
        assert_eq!(by_cni_result(root.path(), netns + 1), None);
    }
}
