//! The kubectl plugin as krew installs it: an archive for each processor, and their manifest.

use std::fs;
use std::path::Path;

use anyhow::Result;
use serde_json::{Value, json};

use super::VERSION;
use super::archive::{self, Files};
use crate::arch::Arch;

fn archive_name(arch: Arch) -> String {
    format!("svctrace-{VERSION}-linux-{}-krew.tar.gz", arch.name())
}

/// Adds this processor's archive to the folder, and writes the manifest of all that are there.
/// krew unpacks no link, so the release's own tarball will not do.
pub fn write(folder: &Path, arch: Arch, files: &Files, url: &str) -> Result<()> {
    fs::write(folder.join(archive_name(arch)), archive::gzip(&archive::tar(files)?)?)?;
    let platform = |arch: Arch| {
        let bytes = fs::read(folder.join(archive_name(arch))).ok()?;
        Some(json!({
            "selector": {"matchLabels": {"os": "linux", "arch": arch.name()}},
            "uri": format!("{}/{}", url.trim_end_matches('/'), archive_name(arch)),
            "sha256": archive::sha256(&bytes),
            "bin": "svctrace",
        }))
    };
    let platforms: Vec<Value> =
        [Arch::Amd64, Arch::Arm64].into_iter().filter_map(platform).collect();
    let manifest = json!({
        "apiVersion": "krew.googlecontainertools.github.com/v1alpha2",
        "kind": "Plugin",
        "metadata": {"name": "svctrace"},
        "spec": {
            "version": format!("v{VERSION}"),
            "shortDescription": "Name the cause when DNS or Service traffic fails",
            "description": "Traces packets on the nodes, and says where one died, why, and how to fix it.",
            "caveats": "It starts privileged pods from an image that you name with --image.",
            "platforms": platforms,
        },
    });
    // JSON is YAML too.
    Ok(fs::write(folder.join("svctrace.yaml"), format!("{manifest:#}\n"))?)
}

#[cfg(test)]
mod tests {
    use super::archive::Content;
    use super::*;

    #[test]
    fn the_manifest_names_each_archive_with_its_checksum() {
        let folder = tempfile::tempdir().unwrap();
        for (arch, program) in [(Arch::Amd64, b"one"), (Arch::Arm64, b"two")] {
            let files = vec![("svctrace".into(), Content::Program(program.into()))];
            write(folder.path(), arch, &files, "https://example.com/v1/").unwrap();
        }
        let read = |name: &str| fs::read(folder.path().join(name)).unwrap();
        let manifest: Value = serde_json::from_slice(&read("svctrace.yaml")).unwrap();
        let platforms = manifest["spec"]["platforms"].as_array().unwrap();
        assert_eq!(platforms.len(), 2);
        for platform in platforms {
            let name = platform["uri"].as_str().unwrap().strip_prefix("https://example.com/v1/");
            assert_eq!(platform["sha256"], archive::sha256(&read(name.unwrap())));
            assert!(
                name.unwrap()
                    .contains(platform["selector"]["matchLabels"]["arch"].as_str().unwrap())
            );
        }
    }
}
