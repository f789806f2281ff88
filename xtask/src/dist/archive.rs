//! Tar files and container images whose bytes depend on their content alone.

use std::collections::BTreeSet;
use std::io::Write;

use anyhow::Result;
use flate2::Compression;
use flate2::write::GzEncoder;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tar::{Builder, EntryType, Header};

use crate::arch::Arch;

#[derive(Clone)]
pub enum Content {
    File(Vec<u8>),
    Program(Vec<u8>),
    Link(&'static str),
}

pub type Files = Vec<(String, Content)>;

pub fn tar(files: &Files) -> Result<Vec<u8>> {
    let header = |kind, mode, size: usize| {
        let mut header = Header::new_gnu();
        header.set_entry_type(kind);
        header.set_mode(mode);
        header.set_size(size as u64);
        header.set_uid(0);
        header.set_gid(0);
        header.set_mtime(0);
        header
    };
    let mut archive = Builder::new(Vec::new());
    let folders =
        files.iter().flat_map(|(path, _)| path.match_indices('/').map(|(at, _)| &path[..=at]));
    for folder in folders.collect::<BTreeSet<_>>() {
        archive.append_data(&mut header(EntryType::Directory, 0o755, 0), folder, &[][..])?;
    }
    for (path, content) in files {
        match content {
            Content::Link(target) => {
                archive.append_link(&mut header(EntryType::Symlink, 0o777, 0), path, target)?;
            }
            Content::File(bytes) | Content::Program(bytes) => {
                let mode = if matches!(content, Content::Program(_)) { 0o755 } else { 0o644 };
                let mut header = header(EntryType::Regular, mode, bytes.len());
                archive.append_data(&mut header, path, bytes.as_slice())?;
            }
        }
    }
    Ok(archive.into_inner()?)
}

pub fn gzip(bytes: &[u8]) -> Result<Vec<u8>> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
    encoder.write_all(bytes)?;
    Ok(encoder.finish()?)
}

pub fn sha256(bytes: &[u8]) -> String {
    Sha256::digest(bytes).iter().map(|byte| format!("{byte:02x}")).collect()
}

/// An OCI image layout with one layer, as a tar file. `docker load` reads it too.
pub fn image(name: &str, arch: Arch, files: &Files, config: Value) -> Result<Vec<u8>> {
    let mut layout = Files::new();
    let mut blob = |kind: &str, bytes: Vec<u8>| {
        let (digest, size) = (sha256(&bytes), bytes.len());
        let path = format!("blobs/sha256/{digest}");
        layout.push((path.clone(), Content::File(bytes)));
        let kind = format!("application/vnd.oci.image.{kind}");
        (json!({"mediaType": kind, "digest": format!("sha256:{digest}"), "size": size}), path)
    };
    let architecture = arch.name();
    let layer = tar(files)?;
    let config = json!({
        "architecture": architecture,
        "os": "linux",
        "config": config,
        "rootfs": {"type": "layers", "diff_ids": [format!("sha256:{}", sha256(&layer))]},
    });
    let (layer, layer_path) = blob("layer.v1.tar+gzip", gzip(&layer)?);
    let (config, config_path) = blob("config.v1+json", config.to_string().into());
    let manifest = json!({
        "schemaVersion": 2,
        "mediaType": "application/vnd.oci.image.manifest.v1+json",
        "config": config,
        "layers": [layer],
    });
    let (mut manifest, _) = blob("manifest.v1+json", manifest.to_string().into());
    manifest["platform"] = json!({"architecture": architecture, "os": "linux"});
    manifest["annotations"] =
        json!({"io.containerd.image.name": name, "org.opencontainers.image.ref.name": name});
    let indexes = [
        ("oci-layout", json!({"imageLayoutVersion": "1.0.0"})),
        ("index.json", json!({"schemaVersion": 2, "manifests": [manifest]})),
        (
            "manifest.json",
            json!([{"Config": config_path, "RepoTags": [name], "Layers": [layer_path]}]),
        ),
    ];
    layout.extend(
        indexes.map(|(path, value)| (path.into(), Content::File(value.to_string().into()))),
    );
    tar(&layout)
}
