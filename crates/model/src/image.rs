//! The container image that a task runs in.

use crate::{ImageSource, Invalid, SecretName, check_digest, limits};

/// A container image, and how to run it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Image {
    /// A name in a registry, such as `redis:7` or `registry.example.com/team/app@sha256:HEX`. Or an
    /// archive on the agent: `oci-archive:PATH` or `docker-archive:PATH`.
    pub reference: String,
    /// What `reference` resolved to, as `sha256:HEX`. Once it is set, moving the tag changes
    /// nothing.
    pub digest: Option<String>,
    /// The secret that holds `USER:PASSWORD` for the registry.
    pub login: Option<SecretName>,
    /// Replaces the image's entrypoint and its default command. An empty text removes them.
    pub entrypoint: Option<String>,
    /// Replaces the image's user: `USER[:GROUP]`, each a name in the image or a number.
    pub user: Option<String>,
}

impl Image {
    /// An image that needs no login, and runs as its own configuration says.
    pub fn new(reference: impl Into<String>) -> Self {
        Self {
            reference: reference.into(),
            digest: None,
            login: None,
            entrypoint: None,
            user: None,
        }
    }

    /// Parses the reference, and checks the digest and the login against it.
    #[doc(hidden)]
    pub fn source(&self) -> Result<ImageSource, Invalid> {
        let bytes = self.reference.len();
        Invalid::unless_within("bytes in an image's name", bytes, limits::IMAGE_REFERENCE_BYTES)?;
        let source = self.reference.parse()?;
        if let Some(digest) = &self.digest {
            check_digest(digest).map_err(|why| Invalid::value("digest", digest, why))?;
        }
        match &source {
            ImageSource::Registry { digest: Some(own), .. }
                if self.pinned_digest() != Some(own) =>
            {
                Err(Invalid::value("image", &self.reference, "it is pinned to another digest"))
            }
            ImageSource::Archive { .. } if self.login.is_some() => {
                Err(Invalid::value("image", &self.reference, "an archive needs no login"))
            }
            _ => Ok(source),
        }
    }

    /// `digest`, or else the digest in the reference.
    #[doc(hidden)]
    pub fn pinned_digest(&self) -> Option<&str> {
        let own = self.reference.rsplit_once('@').map(|(_, digest)| digest);
        let own =
            own.filter(|it| check_digest(it).is_ok() && !self.reference.contains("-archive:/"));
        self.digest.as_deref().or(own)
    }

    /// The name under which agents report that they have it.
    #[doc(hidden)]
    pub fn cache_name(&self) -> &str {
        self.pinned_digest().unwrap_or(&self.reference)
    }

    pub(crate) fn texts(&self) -> impl Iterator<Item = &String> {
        let Self { reference, digest, login: _, entrypoint, user } = self;
        [reference].into_iter().chain(digest).chain(entrypoint).chain(user)
    }

    pub(crate) fn validate(&self) -> Result<(), Invalid> {
        if self.reference.is_empty() {
            return Err(Invalid::new("the image's name is empty"));
        }
        match self.texts().find(|text| text.contains(char::is_control)) {
            Some(text) => Err(Invalid::value("image", text, "it contains a control character")),
            None => self.source().map(drop),
        }
    }
}

impl From<&str> for Image {
    fn from(reference: &str) -> Self {
        Self::new(reference)
    }
}

impl From<String> for Image {
    fn from(reference: String) -> Self {
        Self::new(reference)
    }
}
