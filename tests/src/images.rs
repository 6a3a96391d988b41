//! Builds container images from files, writes them as archives, and serves them on loopback.
//!
//! ```no_run
//! use allot_tests::images::{Image, Layer, Registry};
//!
//! let layer = Layer::new().programs(["sh", "cat"]).file("etc/motd", "hello");
//! let image = Image::new().layer(layer).set("Cmd", ["cat", "/etc/motd"]);
//! let from_file = image.write_archive("/srv/app.tar".as_ref());
//! let registry = Registry::start();
//! let from_registry = registry.push("team/app:1", &image);
//! ```

mod registry;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, Permissions};
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use flate2::write::GzEncoder;
use serde_json::{Value, json};
pub use tar::{EntryType, Header};

pub use self::registry::{Access, Registry, Trouble};

const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";

/// One of the programs that `.ci/image-tools` unpacks, such as `umoci` or `runc`. They are looked
/// for under `$ALLOT_IMAGE_TOOLS`, or else in `image-tools` in the target directory.
#[track_caller]
pub fn tool(name: &str) -> PathBuf {
    unpacked(&format!("bin/{name}"))
}

/// A path among what `.ci/image-tools` unpacks.
#[track_caller]
pub fn unpacked(path: &str) -> PathBuf {
    let workspace = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let target = workspace.join(std::env::var_os("CARGO_TARGET_DIR").unwrap_or("target".into()));
    let tools =
        std::env::var_os("ALLOT_IMAGE_TOOLS").map_or(target.join("image-tools"), Into::into);
    let path = tools.join(path);
    assert!(path.exists(), "{} is missing; run .ci/image-tools", path.display());
    path
}

/// As `sha256:HEX`.
pub fn digest_of(bytes: &[u8]) -> String {
    format!("sha256:{}", hex::encode(ring::digest::digest(&ring::digest::SHA256, bytes)))
}

/// A layer's members, in order. They belong to root, unless [`entry`](Self::entry) says otherwise.
pub struct Layer(tar::Builder<Vec<u8>>);

impl Default for Layer {
    fn default() -> Self {
        Self::new()
    }
}

impl Layer {
    pub fn new() -> Self {
        Self(tar::Builder::new(Vec::new()))
    }

    /// Any member. `change` edits its header. The path may be one that `tar` would refuse.
    pub fn entry(
        mut self,
        kind: EntryType,
        path: &str,
        content: &[u8],
        change: impl FnOnce(&mut Header),
    ) -> Self {
        let mut header = Header::new_ustar();
        header.set_entry_type(kind);
        header.set_mode(if kind.is_file() { 0o644 } else { 0o755 });
        header.set_uid(0);
        header.set_gid(0);
        header.set_mtime(1_700_000_000);
        header.set_size(content.len() as u64);
        match header.as_old_mut().name.get_mut(..path.len()) {
            Some(name) => name.copy_from_slice(path.as_bytes()),
            None => self = self.pax("path", path),
        }
        change(&mut header);
        header.set_cksum();
        self.0.append(&header, content).expect("memory");
        self
    }

    /// A pax record for the next member.
    pub fn pax(mut self, key: &str, value: &str) -> Self {
        self.0.append_pax_extensions([(key, value.as_bytes())]).expect("memory");
        self
    }

    pub fn file(self, path: &str, content: impl AsRef<[u8]>) -> Self {
        self.entry(EntryType::Regular, path, content.as_ref(), |_| {})
    }

    pub fn executable(self, path: &str, content: impl AsRef<[u8]>) -> Self {
        self.entry(EntryType::Regular, path, content.as_ref(), |it| it.set_mode(0o755))
    }

    pub fn directory(self, path: &str, mode: u32) -> Self {
        self.entry(EntryType::Directory, path, &[], |it| it.set_mode(mode))
    }

    pub fn symlink(self, path: &str, target: &str) -> Self {
        self.link(EntryType::Symlink, path, target)
    }

    pub fn hard_link(self, path: &str, target: &str) -> Self {
        self.link(EntryType::Link, path, target)
    }

    fn link(self, kind: EntryType, path: &str, target: &str) -> Self {
        self.entry(kind, path, &[], |it| it.set_link_name_literal(target).expect("a short target"))
    }

    /// Programs of this machine, by name or path, as `/bin/NAME` and with their libraries.
    pub fn programs(mut self, programs: impl IntoIterator<Item: AsRef<Path>>) -> Self {
        let mut libraries = BTreeSet::new();
        for program in programs {
            let program = program.as_ref();
            let places = ["/usr/bin", "/bin", "/usr/sbin"].map(|it| Path::new(it).join(program));
            let path = places.iter().find(|it| it.exists()).expect("the program is installed");
            let listed = Command::new("ldd").arg(path).output().expect("ldd is installed").stdout;
            let words = String::from_utf8_lossy(&listed).into_owned();
            libraries.extend(
                words.split_whitespace().filter(|it| it.starts_with('/')).map(String::from),
            );
            let name = String::from_utf8_lossy(program.file_name().expect("a file").as_bytes());
            self = self.executable(&format!("bin/{name}"), fs::read(path).expect("a program"));
        }
        let add = |layer: Self, path: String| {
            layer.executable(&path[1..], fs::read(&path).expect("a library"))
        };
        libraries.into_iter().fold(self, add)
    }

    /// Everything beneath a directory of this machine, at the image's root.
    pub fn tree(mut self, directory: &Path) -> Self {
        self.0.follow_symlinks(false);
        self.0.append_dir_all("", directory).expect("a readable directory");
        self
    }

    pub fn into_tar(self) -> Vec<u8> {
        self.0.into_inner().expect("memory")
    }
}

#[derive(Clone, Copy)]
pub enum Compression {
    None,
    Gzip,
    Zstd,
}

/// An OCI image for this machine's platform.
#[derive(Clone)]
pub struct Image {
    /// The whole configuration document.
    pub config: Value,
    layers: Vec<Value>,
    blobs: BTreeMap<String, Arc<[u8]>>,
}

impl Default for Image {
    fn default() -> Self {
        Self::new()
    }
}

impl Image {
    pub fn new() -> Self {
        let architecture = match std::env::consts::ARCH {
            "x86_64" => "amd64",
            "aarch64" => "arm64",
            other => other,
        };
        let rootfs = json!({"type": "layers", "diff_ids": []});
        let config =
            json!({"os": "linux", "architecture": architecture, "config": {}, "rootfs": rootfs});
        Self { config, layers: Vec::new(), blobs: BTreeMap::new() }
    }

    /// Sets `Entrypoint`, `Cmd`, `Env`, `WorkingDir`, `User` or `StopSignal`.
    pub fn set(mut self, key: &str, value: impl Into<Value>) -> Self {
        self.config["config"][key] = value.into();
        self
    }

    /// Adds an uncompressed layer, which is the quickest to make.
    pub fn layer(self, layer: Layer) -> Self {
        self.tar_layer(&layer.into_tar(), Compression::None)
    }

    pub fn tar_layer(mut self, tar: &[u8], compression: Compression) -> Self {
        let (suffix, blob) = match compression {
            Compression::None => ("", tar.to_vec()),
            Compression::Gzip => {
                let mut encoder = GzEncoder::new(Vec::new(), flate2::Compression::fast());
                encoder.write_all(tar).expect("memory");
                ("+gzip", encoder.finish().expect("memory"))
            }
            // Two frames with a skippable one between, as in a chunked layer.
            Compression::Zstd => {
                let level = ruzstd::encoding::CompressionLevel::Fastest;
                let frame = |bytes: &[u8]| ruzstd::encoding::compress_to_vec(bytes, level);
                let (first, second) = tar.split_at(tar.len() / 2);
                let skippable = b"\x50\x2a\x4d\x18\x02\0\0\0hi".to_vec();
                ("+zstd", [frame(first), skippable, frame(second)].concat())
            }
        };
        let diff_ids = self.config["rootfs"]["diff_ids"].as_array_mut().expect("set in `new`");
        diff_ids.push(digest_of(tar).into());
        self.layers
            .push(describe(&format!("application/vnd.oci.image.layer.v1.tar{suffix}"), &blob));
        self.blobs.insert(digest_of(&blob), blob.into());
        self
    }

    /// The digest of the layer with this index.
    pub fn layer_digest(&self, index: usize) -> String {
        self.layers[index]["digest"].as_str().expect("a digest").into()
    }

    /// The digest of its manifest.
    pub fn digest(&self) -> String {
        digest_of(&self.manifest())
    }

    /// It has no `mediaType`, which OCI allows.
    fn manifest(&self) -> Vec<u8> {
        let config = self.config.to_string();
        let config = describe("application/vnd.oci.image.config.v1+json", config.as_bytes());
        json!({"schemaVersion": 2, "config": config, "layers": self.layers}).to_string().into()
    }

    /// Its layers, configuration and manifest, by their digests.
    fn all_blobs(&self) -> BTreeMap<String, Arc<[u8]>> {
        let documents = [self.config.to_string().into_bytes(), self.manifest()];
        let documents = documents.map(|bytes| (digest_of(&bytes), bytes.into()));
        self.blobs.clone().into_iter().chain(documents).collect()
    }

    /// Writes a file that anyone can read, and returns `oci-archive:PATH`. In the archive, the image
    /// is named `latest`.
    pub fn write_archive(&self, path: &Path) -> String {
        let mut entry = describe(MANIFEST, &self.manifest());
        entry["annotations"] = json!({"org.opencontainers.image.ref.name": "latest"});
        let mut archive = Layer::new()
            .file("oci-layout", r#"{"imageLayoutVersion": "1.0.0"}"#)
            .file("index.json", json!({"schemaVersion": 2, "manifests": [entry]}).to_string());
        for (digest, blob) in self.all_blobs() {
            archive = archive.file(&format!("blobs/{}", digest.replace(':', "/")), blob);
        }
        fs::write(path, archive.into_tar()).expect("a writable directory");
        fs::set_permissions(path, Permissions::from_mode(0o644)).expect("our own file");
        format!("oci-archive:{}", path.display())
    }
}

fn describe(media_type: &str, bytes: &[u8]) -> Value {
    json!({"mediaType": media_type, "digest": digest_of(bytes), "size": bytes.len()})
}
