//! The JSON documents of an image, in OCI's and Docker's formats: indexes, manifests and
//! configurations. It finds the layers for this machine's platform, and does no I/O itself.

use std::collections::BTreeMap;
use std::io::Read;

use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::digest::{compare, digest_of};
use super::{Failure, Fault, ImageConfig};

/// The limit on one JSON document, as in Docker's registry.
const DOCUMENT_BYTES: u64 = 4 << 20;
/// The limit on the text that is kept of a configuration.
const CONFIG_BYTES: usize = 256 << 10;
const LAYERS: usize = 256;
/// An archive's index may point to another index.
const NESTING: usize = 4;

/// An image for this machine's platform.
pub(super) struct Manifest {
    /// Of the outermost document, so that agents of all platforms agree on it.
    pub digest: String,
    pub config: ImageConfig,
    pub layers: Vec<Layer>,
}

pub(super) struct Layer {
    pub digest: String,
    /// Whether `digest` is of the layer after decompression, as in Docker's archives.
    pub is_diff_id: bool,
    /// As it is stored.
    pub size: u64,
}

#[derive(Clone, Copy)]
pub(super) enum Document {
    Manifest,
    Blob,
}

/// An index or a manifest. Its fields tell which, because `mediaType` may be missing.
#[derive(Deserialize)]
pub(super) struct Listing {
    #[serde(rename = "schemaVersion")]
    schema_version: Option<u32>,
    pub manifests: Option<Vec<Descriptor>>,
    config: Option<Descriptor>,
    layers: Option<Vec<Descriptor>>,
}

#[derive(Deserialize)]
pub(super) struct Descriptor {
    #[serde(rename = "mediaType")]
    media_type: Option<String>,
    pub digest: String,
    size: u64,
    platform: Option<Platform>,
    pub annotations: Option<BTreeMap<String, String>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Platform {
    os: String,
    architecture: String,
    variant: Option<String>,
}

#[derive(Deserialize)]
struct ConfigFile {
    os: Option<String>,
    architecture: Option<String>,
    config: Option<Execution>,
    rootfs: Option<RootFs>,
}

/// Docker writes `null` for what is not set.
#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Execution {
    entrypoint: Option<Vec<String>>,
    cmd: Option<Vec<String>>,
    env: Option<Vec<String>>,
    working_dir: Option<String>,
    user: Option<String>,
    stop_signal: Option<String>,
}

#[derive(Deserialize)]
struct RootFs {
    diff_ids: Option<Vec<String>>,
}

fn invalid<T>(why: impl Into<String>) -> Result<T, Failure> {
    Err(Fault::Image.because(why))
}

/// Reads one JSON document. `fault` is whose fault it is if reading fails.
pub(super) fn read_document(source: impl Read, fault: Fault) -> Result<Vec<u8>, Failure> {
    let mut bytes = Vec::new();
    let read = source.take(DOCUMENT_BYTES + 1).read_to_end(&mut bytes);
    match read.map_err(|error| fault.because(error.to_string()))? as u64 {
        ..=DOCUMENT_BYTES => Ok(bytes),
        _ => invalid("one of its JSON documents exceeds 4 MiB"),
    }
}

pub(super) fn parse<T: DeserializeOwned>(what: &str, bytes: &[u8]) -> Result<T, Failure> {
    serde_json::from_slice(bytes).or_else(|why| invalid(format!("its {what} is malformed: {why}")))
}

/// Digests become parts of URLs, so each is checked before it is used.
fn checked(digest: &str) -> Result<&str, Failure> {
    let check = allot_model::check_digest(digest);
    check.map(|()| digest).or_else(|why| invalid(format!("it refers to {digest:?}, but {why}")))
}

impl Manifest {
    /// Starts at the outermost document, and gets the others from `fetch`, by their digests.
    pub fn find(
        mut bytes: Vec<u8>,
        mut fetch: impl FnMut(Document, &str) -> Result<Vec<u8>, Failure>,
    ) -> Result<Self, Failure> {
        let digest = digest_of(&bytes);
        let mut fetch = |kind, wanted: &Descriptor| {
            let bytes = fetch(kind, checked(&wanted.digest)?)?;
            compare(&digest_of(&bytes), &wanted.digest).map(|()| bytes)
        };
        for _ in 0..NESTING {
            match parse("manifest", &bytes)? {
                Listing { manifests: Some(all), .. } => {
                    bytes = fetch(Document::Manifest, for_this_platform(&all)?)?;
                }
                Listing { config: Some(config), layers, .. } => {
                    let layers = layers.into_iter().flatten().map(Descriptor::into_layer);
                    let layers = layers.collect::<Result<_, _>>()?;
                    let (config, _) = read_config(&fetch(Document::Blob, &config)?)?;
                    return Self::new(digest, config, layers);
                }
                Listing { schema_version: Some(1), .. } => {
                    return invalid("it has Docker's obsolete schema 1; push it again");
                }
                _ => return invalid("its manifest lists neither layers nor other manifests"),
            }
        }
        invalid("its indexes are nested too deeply")
    }

    pub fn new(digest: String, config: ImageConfig, layers: Vec<Layer>) -> Result<Self, Failure> {
        if !(1..=LAYERS).contains(&layers.len()) {
            return invalid(format!("it has {} layers, and may have 1 to {LAYERS}", layers.len()));
        }
        layers.iter().try_for_each(|layer| checked(&layer.digest).map(drop))?;
        Ok(Self { digest, config, layers })
    }

    /// The bytes to download.
    pub fn size(&self) -> u64 {
        self.layers.iter().map(|layer| layer.size).fold(0, u64::saturating_add)
    }
}

impl Descriptor {
    fn into_layer(self) -> Result<Layer, Failure> {
        let is_tar = |kind: &str| ["tar", "gzip", "zstd"].iter().any(|end| kind.ends_with(end));
        match self.media_type {
            Some(kind) if !is_tar(&kind) || !kind.contains(".image.") => {
                invalid(format!("it is not a container image: a layer has the type {kind:?}"))
            }
            _ => Ok(Layer { digest: self.digest, is_diff_id: false, size: self.size }),
        }
    }
}

/// Also returns the digests of the layers after decompression.
pub(super) fn read_config(bytes: &[u8]) -> Result<(ImageConfig, Vec<String>), Failure> {
    let ConfigFile { os, architecture, config, rootfs } = parse("configuration", bytes)?;
    let or = |text: Option<String>, usual: &str| {
        text.filter(|text| !text.is_empty()).unwrap_or(usual.into())
    };
    let platform = Platform {
        os: or(os, "linux"),
        architecture: or(architecture, own_architecture()),
        variant: None,
    };
    if platform.rank().is_none() {
        return Err(wrong_platform([&platform].into_iter()));
    }
    let Execution { entrypoint, cmd, env, working_dir, user, stop_signal } =
        config.unwrap_or_default();
    let config = ImageConfig {
        entrypoint: entrypoint.unwrap_or_default(),
        cmd: cmd.unwrap_or_default(),
        env: env.unwrap_or_default(),
        working_dir: working_dir.unwrap_or_default(),
        user: user.unwrap_or_default(),
        stop_signal: stop_signal.unwrap_or_default(),
    };
    let lists = [&config.entrypoint, &config.cmd, &config.env].into_iter().flatten();
    let texts = lists.chain([&config.working_dir, &config.user, &config.stop_signal]);
    if texts.clone().map(|text| text.len() + size_of::<String>()).sum::<usize>() > CONFIG_BYTES {
        return invalid("its command and environment exceed 256 KiB");
    }
    if texts.into_iter().any(|text| text.contains('\0')) {
        return invalid("its configuration contains a NUL character");
    }
    Ok((config, rootfs.and_then(|it| it.diff_ids).unwrap_or_default()))
}

/// This machine's architecture, by Go's name.
fn own_architecture() -> &'static str {
    match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "x86" => "386",
        "aarch64" => "arm64",
        "powerpc64" => "ppc64le",
        "loongarch64" => "loong64",
        same => same,
    }
}

/// The variants that this machine can run, the preferred one first.
fn own_variants() -> &'static [&'static str] {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("bmi2") {
        return &["", "v1", "v2", "v3"];
    } else if is_x86_feature_detected!("sse4.2") {
        return &["", "v1", "v2"];
    }
    match own_architecture() {
        "amd64" => &["", "v1"],
        "arm64" => &["", "v8"],
        "arm" => &["v7", "v6", "v5", ""],
        _ => &[""],
    }
}

impl Platform {
    /// Lower is better. `None` if this machine cannot run it.
    fn rank(&self) -> Option<usize> {
        let variant = self.variant.as_deref().unwrap_or_default();
        let rank = own_variants().iter().position(|own| *own == variant);
        rank.filter(|_| self.os == "linux" && self.architecture == own_architecture())
    }
}

/// An entry that names no platform is the last resort.
fn for_this_platform(all: &[Descriptor]) -> Result<&Descriptor, Failure> {
    let rank = |it: &Descriptor| it.platform.as_ref().map_or(Some(usize::MAX), Platform::rank);
    let best = all.iter().filter(|it| rank(it).is_some()).min_by_key(|it| rank(it));
    best.ok_or_else(|| wrong_platform(all.iter().filter_map(|it| it.platform.as_ref())))
}

fn wrong_platform<'a>(offered: impl Iterator<Item = &'a Platform>) -> Failure {
    let name = |it: &Platform| {
        let variant = it.variant.as_ref().map(|it| format!("/{it}")).unwrap_or_default();
        format!("{}/{}{variant}", it.os, it.architecture)
    };
    // Docker lists its attestations under the platform unknown/unknown.
    let names = Vec::from_iter(offered.filter(|it| it.os != "unknown").take(8).map(name));
    let names = if names.is_empty() { "none".into() } else { names.join(", ") };
    let own = own_architecture();
    Fault::Unsuitable.because(format!("the agent's platform is linux/{own}, and it is for {names}"))
}
