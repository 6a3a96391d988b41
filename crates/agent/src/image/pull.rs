//! Gets one image into the cache for one tenant, and retries when a registry fails. It blocks.
//!
//! Layers are shared between tenants, but knowing a digest must not be enough to get one. So before
//! a cached layer is reused, the registry that sent it must offer it to this tenant too, or the
//! tenant's own copy is read and checked.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use allot_model::{ArchiveFormat, Image, ImageSource, Invalid, SecretValue};

use super::archive::Archive;
use super::budget::{Budget, too_large};
use super::cache::{Claim, Lookup, Tree};
use super::digest::digest_of;
use super::manifest::{Layer, Manifest};
use super::registry::Registry;
use super::stored::{GrantRecord, Recipe};
use super::{Cache, Cached, Failure, Fault, Progress, layer, links, tree};

/// Consecutive layers below this size share one tree, because each tree links all of its parent's
/// files, and real images have dozens of tiny layers.
const SMALL_LAYER: u64 = 256 << 10;
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(15);

/// Opens a file as a task could.
pub(crate) type OpenFile = Box<dyn Fn(&Path) -> io::Result<File> + Send>;

/// An image, and who wants it.
pub(crate) struct Wanted {
    reference: String,
    source: ImageSource,
    pub digest: Option<String>,
    principal: String,
    /// All that decides whether the image can be had: who asks, where, and with which rights.
    pub scope: String,
}

impl Wanted {
    /// `principal` is empty on a master without credentials. `user` is the task's Unix user.
    pub fn new(image: &Image, principal: &str, user: &str) -> Result<Self, Invalid> {
        let source = image.source()?;
        let scope = match &source {
            ImageSource::Registry { registry, repository, .. } => {
                let login = image.login.as_ref().map_or("", |name| name.as_str());
                format!("{principal}\n{registry}/{repository}\n{login}")
            }
            ImageSource::Archive { .. } => format!("{principal}\n{}\n{user}", image.reference),
        };
        Ok(Self {
            reference: image.reference.clone(),
            source,
            digest: image.pinned_digest().map(Into::into),
            principal: principal.into(),
            scope,
        })
    }

    /// The image with this digest, if the tenant has pulled it before and it is still there.
    pub fn cached(&self, cache: &Cache, digest: &str) -> Option<Arc<Cached>> {
        cache.get(&self.grant_key(digest))
    }

    fn grant_key(&self, digest: &str) -> String {
        digest_of(format!("{}\n{digest}", self.scope).as_bytes()).replace(':', "-")
    }
}

/// How long to keep trying without any progress.
#[derive(Clone, Copy)]
pub(crate) struct Patience {
    pub when_unreachable: Duration,
    pub when_throttled: Duration,
}

pub(crate) struct Pull {
    pub cache: Arc<Cache>,
    pub wanted: Wanted,
    pub login: Option<SecretValue>,
    pub open_file: OpenFile,
    pub progress: Arc<Progress>,
    pub patience: Patience,
}

enum Source {
    Registry(Registry),
    Archive(Archive),
}

enum Resolved {
    Cached(Arc<Cached>),
    Missing(Box<(Source, Manifest)>),
}

impl Pull {
    /// Finds the image's digest, and checks all that can be checked without its layers.
    pub fn resolve(&self) -> Result<String, Failure> {
        Ok(match self.find()? {
            Resolved::Cached(cached) => cached.digest.clone(),
            Resolved::Missing(missing) => missing.1.digest,
        })
    }

    pub fn run(&self) -> Result<Arc<Cached>, Failure> {
        let (mut source, manifest) = match self.find()? {
            Resolved::Cached(cached) => return Ok(cached),
            Resolved::Missing(missing) => *missing,
        };
        let mut top: Option<Arc<Tree>> = None;
        let mut done = 0;
        self.cache.check_share(&self.wanted.principal)?;
        for layers in manifest.layers.chunk_by(|a, b| a.size.max(b.size) < SMALL_LAYER) {
            top = Some(self.retrying(|| {
                self.progress.set(done, manifest.size());
                self.add_layers(&mut source, top.as_deref(), layers)
            })?);
            done += layers.iter().map(|it| it.size).sum::<u64>();
        }
        // Other pulls of the principal's may have finished meanwhile.
        self.cache.check_share(&self.wanted.principal)?;
        let top = top.expect("a manifest has at least one layer");
        let Manifest { digest, config, .. } = manifest;
        let key = self.wanted.grant_key(&digest);
        let principal = self.wanted.principal.clone();
        let reference = self.wanted.reference.clone();
        self.cache.grant(key, &top, GrantRecord { principal, reference, digest, config })
    }

    fn find(&self) -> Result<Resolved, Failure> {
        let pinned = self.wanted.digest.as_deref();
        let cached = |digest: Option<&str>| self.wanted.cached(&self.cache, digest?);
        if let Some(cached) = cached(pinned) {
            return Ok(Resolved::Cached(cached));
        }
        let (source, manifest) = match &self.wanted.source {
            ImageSource::Registry { registry, repository, tag, .. } => {
                let login = self.login.as_ref().and_then(SecretValue::as_login);
                let mut registry =
                    Registry::new(&self.cache.settings, registry, repository, login)?;
                if pinned.is_none()
                    && let Some(cached) = cached(self.retrying(|| registry.peek(tag))?.as_deref())
                {
                    return Ok(Resolved::Cached(cached));
                }
                let manifest = self.retrying(|| registry.manifest(tag, pinned))?;
                (Source::Registry(registry), manifest)
            }
            ImageSource::Archive { format, path, name } => {
                self.read_archive(*format, path, name.as_deref())?
            }
        };
        if manifest.size() > self.cache.settings.max_size {
            return Err(too_large(self.cache.settings.max_size));
        }
        let cached = cached(Some(&manifest.digest));
        Ok(cached.map_or_else(|| Resolved::Missing(Box::new((source, manifest))), Resolved::Cached))
    }

    fn read_archive(
        &self,
        format: ArchiveFormat,
        path: &str,
        name: Option<&str>,
    ) -> Result<(Source, Manifest), Failure> {
        let file = (self.open_file)(path.as_ref()).map_err(|error| {
            let is_of_disk = Fault::of_io(&error) == Fault::Disk;
            let fault = if is_of_disk { Fault::Disk } else { Fault::Unsuitable };
            let who = if error.kind() == ErrorKind::NotFound { "agent" } else { "task's user" };
            fault.because(format!("the {who} cannot open {path}: {error}"))
        })?;
        let mut archive = Archive::open(file)?;
        let manifest = archive.manifest(format, name)?;
        if let Some(pinned) = self.wanted.digest.as_ref().filter(|it| **it != manifest.digest) {
            let why = format!("the archive now holds {}, and not {pinned}", manifest.digest);
            return Err(Fault::Unsuitable.because(why));
        }
        Ok((Source::Archive(archive), manifest))
    }

    fn retrying<T>(&self, mut attempt: impl FnMut() -> Result<T, Failure>) -> Result<T, Failure> {
        let mut pause = FIRST_PAUSE;
        let mut failing_since = Instant::now();
        let mut furthest = self.progress.done();
        loop {
            self.progress.check()?;
            let failure = match attempt() {
                Err(failure) if failure.fault.is_transient() => failure,
                outcome => return outcome,
            };
            if self.progress.done() > furthest {
                furthest = self.progress.done();
                failing_since = Instant::now();
            }
            let (wait, patience) = match failure.fault {
                Fault::Throttled(asked) => (pause.max(asked), self.patience.when_throttled),
                _ => (pause, self.patience.when_unreachable),
            };
            let left = patience.saturating_sub(failing_since.elapsed());
            if left.is_zero() {
                return Err(failure);
            }
            self.progress.set_delay(Some(format!("{failure}; trying again")));
            self.progress.sleep(wait.min(left))?;
            // The registry has asked for a longer pause than this pull can make.
            if wait > left && failure.fault != Fault::Unreachable {
                return Err(failure);
            }
            self.progress.set_delay(None);
            pause = LONGEST_PAUSE.min(pause * 2);
        }
    }

    fn add_layers(
        &self,
        source: &mut Source,
        parent: Option<&Tree>,
        layers: &[Layer],
    ) -> Result<Arc<Tree>, Failure> {
        let origin = match &self.wanted.source {
            ImageSource::Registry { registry, .. } => registry.clone(),
            ImageSource::Archive { .. } => format!("archive of {}", self.wanted.principal),
        };
        let name = parent.map(|it| it.name.clone());
        let layer = Vec::from_iter(layers.iter().map(|it| &*it.digest)).join(" ");
        let recipe = Recipe { parent: name, origin, layer };
        match self.cache.find(recipe, &self.progress)? {
            Lookup::Found(tree) => {
                for layer in layers {
                    if !source.vouches_for(layer)? {
                        self.read_layer(source, layer, 0, |_| Ok(()))?;
                    }
                }
                Ok(tree)
            }
            Lookup::Missing(claim) => self.build(claim, source, parent, layers),
        }
    }

    fn build(
        &self,
        claim: Claim,
        source: &mut Source,
        parent: Option<&Tree>,
        layers: &[Layer],
    ) -> Result<Arc<Tree>, Failure> {
        let Self { cache, progress, .. } = self;
        let check = || progress.check().and_then(|()| cache.make_room(0));
        let inherited = parent.map_or(0, |it| it.total_bytes);
        let mut budget = Budget::new(cache.settings.max_size, inherited, &check);
        // Do not download a layer that cannot fit.
        cache.make_room(layers.iter().map(|it| it.size).sum())?;
        let root = start_tree(&claim.dir.root(), parent, &mut budget).map_err(Failure::of_cache)?;
        for layer in layers {
            let before = budget.used;
            let apply = |tar: &mut dyn Read| tree::apply(&root, tar, &mut budget);
            let read = self.read_layer(source, layer, inherited + before, apply)?;
            // What a layer holds besides files takes time to read, so it counts too.
            budget.used = budget.used.max(before + read);
        }
        claim.finish(budget.used)
    }

    fn read_layer(
        &self,
        source: &mut Source,
        layer: &Layer,
        before: u64,
        consume: impl FnOnce(&mut dyn Read) -> Result<(), Failure> + Send,
    ) -> Result<u64, Failure> {
        let stored: Box<dyn Read> = match source {
            Source::Registry(registry) => Box::new(registry.open(layer)?),
            Source::Archive(archive) => Box::new(archive.open_layer(layer)?),
        };
        let limit = (before, self.cache.settings.max_size);
        layer::read(layer, self.progress.counting(stored), limit, consume)
    }
}

impl Source {
    fn vouches_for(&mut self, layer: &Layer) -> Result<bool, Failure> {
        match self {
            Self::Registry(registry) => registry.offers(layer),
            Self::Archive(_) => Ok(false),
        }
    }
}

fn start_tree(path: &Path, parent: Option<&Tree>, budget: &mut Budget) -> io::Result<File> {
    fs::create_dir_all(path)?;
    let root = File::open(path)?;
    match parent {
        Some(parent) => links::link_tree(&File::open(parent.dir.root())?, &root, budget)?,
        None => root.set_permissions(Permissions::from_mode(0o755))?,
    }
    Ok(root)
}
