//! Reads an image in place from a tar file: an OCI layout, or what `docker save` writes.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};

use allot_model::{ArchiveFormat, ImageSource};
use serde::Deserialize;

use super::digest::{compare, digest_of};
use super::manifest::{self, Descriptor, Layer, Listing, Manifest, parse, read_document};
use super::{Failure, Fault};
use crate::sandbox::fetch::unpack::tar::{self, Listed};

const MEMBERS: usize = 20_000;
const NAME_BYTES: usize = 512;
const NAME_ANNOTATIONS: [&str; 2] =
    ["org.opencontainers.image.ref.name", "io.containerd.image.name"];

pub(super) struct Archive {
    file: File,
    members: HashMap<String, Member>,
    /// The member of each layer, by its digest, where the digest does not give its name.
    layer_names: HashMap<String, String>,
}

enum Member {
    File {
        offset: u64,
        size: u64,
    },
    /// `docker save` stores a repeated layer as a link.
    Link(String),
}

/// One entry of Docker's `manifest.json`.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Saved {
    config: String,
    repo_tags: Option<Vec<String>>,
    layers: Vec<String>,
}

impl Archive {
    pub fn open(mut file: File) -> Result<Self, Failure> {
        let mut members = HashMap::new();
        let mut count = 0;
        let listed = tar::list(&mut file, |name, listed| {
            count += 1;
            if count > MEMBERS {
                return Err(io::Error::other(format!("it has more than {MEMBERS} members")));
            }
            let name = normal(&String::from_utf8_lossy(name));
            let member = match listed {
                Listed::File { offset, size } => Member::File { offset, size },
                Listed::Link { target, .. } if target.len() > NAME_BYTES => return Ok(()),
                Listed::Link { target, is_symbolic } => {
                    let base = if is_symbolic { format!("{name}/..") } else { String::new() };
                    Member::Link(normal(&format!("{base}/{}", String::from_utf8_lossy(target))))
                }
            };
            members.extend((name.len() <= NAME_BYTES).then_some((name, member)));
            Ok(())
        });
        listed.map_err(|why| Fault::Image.because(format!("cannot read the archive: {why}")))?;
        Ok(Self { file, members, layer_names: HashMap::new() })
    }

    pub fn manifest(
        &mut self,
        format: ArchiveFormat,
        name: Option<&str>,
    ) -> Result<Manifest, Failure> {
        let (own, other, other_prefix) = match format {
            ArchiveFormat::Oci => ("index.json", "manifest.json", "docker-archive"),
            ArchiveFormat::Docker => ("manifest.json", "index.json", "oci-archive"),
        };
        if !self.members.contains_key(own) && self.members.contains_key(other) {
            let why = format!("the archive has the other format; write {other_prefix}:PATH");
            return Err(Fault::Image.because(why));
        }
        let listing = self.document(own)?;
        match format {
            ArchiveFormat::Oci => self.oci_manifest(listing, name),
            ArchiveFormat::Docker => self.docker_manifest(&listing, name),
        }
    }

    fn oci_manifest(&self, index: Vec<u8>, name: Option<&str>) -> Result<Manifest, Failure> {
        let names = |it: &Descriptor| {
            let name = |key: &&str| it.annotations.as_ref()?.get(*key).cloned();
            Vec::from_iter(NAME_ANNOTATIONS.iter().filter_map(name))
        };
        let entries = parse::<Listing>("index", &index)?.manifests.unwrap_or_default();
        let are_platforms = entries.len() > 1 && entries.iter().all(|it| names(it).is_empty());
        let outermost = if are_platforms && name.is_none() {
            index
        } else {
            let digest = &choose(&entries, name, names)?.digest;
            let bytes = self.document(&blob_name(digest))?;
            compare(&digest_of(&bytes), digest).map(|()| bytes)?
        };
        Manifest::find(outermost, |_, digest| self.document(&blob_name(digest)))
    }

    fn docker_manifest(&mut self, listing: &[u8], name: Option<&str>) -> Result<Manifest, Failure> {
        let entries: Vec<Saved> = parse("manifest", listing)?;
        let saved = choose(&entries, name, |it| it.repo_tags.clone().unwrap_or_default())?;
        let bytes = self.document(&normal(&saved.config))?;
        let (config, diff_ids) = manifest::read_config(&bytes)?;
        if diff_ids.len() != saved.layers.len() {
            return Err(Fault::Image.because("its manifest and configuration list other layers"));
        }
        let mut layers = Vec::new();
        for (digest, name) in diff_ids.into_iter().zip(&saved.layers) {
            let (_, size) = self.find(&normal(name))?;
            self.layer_names.insert(digest.clone(), normal(name));
            layers.push(Layer { digest, is_diff_id: true, size });
        }
        // This is what Docker calls the image's id.
        Manifest::new(digest_of(&bytes), config, layers)
    }

    pub fn open_layer(&self, layer: &Layer) -> Result<impl Read + use<'_>, Failure> {
        let name = self.layer_names.get(&layer.digest).cloned();
        self.read(&name.unwrap_or_else(|| blob_name(&layer.digest)))
    }

    fn document(&self, name: &str) -> Result<Vec<u8>, Failure> {
        read_document(self.read(name)?, Fault::Disk)
    }

    fn read(&self, name: &str) -> Result<io::Take<&File>, Failure> {
        let (offset, size) = self.find(name)?;
        let moved = (&self.file).seek(SeekFrom::Start(offset));
        moved.map_err(|why| Fault::Disk.because(format!("cannot read the archive: {why}")))?;
        Ok((&self.file).take(size))
    }

    /// A member's offset and size.
    fn find(&self, name: &str) -> Result<(u64, u64), Failure> {
        let member = match self.members.get(name) {
            Some(Member::Link(target)) => self.members.get(target),
            member => member,
        };
        match member {
            Some(&Member::File { offset, size }) => Ok((offset, size)),
            _ => Err(Fault::Image.because(format!("the archive has no {name:?}"))),
        }
    }
}

fn blob_name(digest: &str) -> String {
    format!("blobs/{}", digest.replacen(':', "/", 1))
}

/// The path without `.`, `..` or empty parts.
fn normal(path: &str) -> String {
    let mut parts = Vec::new();
    for part in path.split('/') {
        match part {
            "" | "." => {}
            ".." => drop(parts.pop()),
            part => parts.push(part),
        }
    }
    parts.join("/")
}

/// The image with this name, or else the only one.
fn choose<'a, T>(
    entries: &'a [T],
    wanted: Option<&str>,
    names: impl Fn(&T) -> Vec<String>,
) -> Result<&'a T, Failure> {
    // `redis:7` and `docker.io/library/redis:7` are one name.
    let is_same = |name: &str, other: &str| {
        name == other || name.parse::<ImageSource>().is_ok_and(|it| other.parse().ok() == Some(it))
    };
    let chosen = match (wanted, entries) {
        (Some(wanted), _) => {
            entries.iter().find(|it| names(it).iter().any(|name| is_same(name, wanted)))
        }
        (None, [only]) => Some(only),
        (None, _) => None,
    };
    chosen.ok_or_else(|| {
        let known = Vec::from_iter(entries.iter().flat_map(&names).take(8));
        let why = format!("choose an image of the archive with PATH:NAME; its names are {known:?}");
        Fault::Image.because(why)
    })
}
