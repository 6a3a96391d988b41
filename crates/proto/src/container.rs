//! Conversions for a task's image, mounts, references to secrets, and standard input.

use allot_model::{Image, Invalid, Mount, MountSource, SecretRef, Stdin};

use crate::fields::present;
use crate::v1;
use crate::v1::mount::Source as WireSource;

impl From<Image> for v1::Image {
    fn from(image: Image) -> Self {
        let Image { reference, digest, login, entrypoint, user, .. } = image;
        Self { reference, digest, login: login.map(|name| name.to_string()), entrypoint, user }
    }
}

impl TryFrom<v1::Image> for Image {
    type Error = Invalid;

    fn try_from(message: v1::Image) -> Result<Self, Invalid> {
        let v1::Image { reference, digest, login, entrypoint, user } = message;
        let mut image = Self::new(reference);
        image.digest = digest;
        image.login = login.map(|name| name.parse()).transpose()?;
        image.entrypoint = entrypoint;
        image.user = user;
        Ok(image)
    }
}

impl From<Mount> for v1::Mount {
    fn from(mount: Mount) -> Self {
        let source = match mount.source {
            MountSource::Volume(name) => WireSource::Volume(name),
            MountSource::Host(path) => WireSource::HostPath(path),
            other => unreachable!("{other:?} has no form on the wire"),
        };
        Self { source: Some(source), path: mount.path, read_only: mount.read_only }
    }
}

impl TryFrom<v1::Mount> for Mount {
    type Error = Invalid;

    fn try_from(v1::Mount { source, path, read_only }: v1::Mount) -> Result<Self, Invalid> {
        let mut mount = match present("a mount's source", source)? {
            WireSource::Volume(name) => Self::volume(name, path),
            WireSource::HostPath(host_path) => Self::host(host_path, path),
        };
        mount.read_only = read_only;
        Ok(mount)
    }
}

impl From<SecretRef> for v1::SecretRef {
    fn from(secret: SecretRef) -> Self {
        Self { name: secret.name.to_string(), variable: secret.variable }
    }
}

impl TryFrom<v1::SecretRef> for SecretRef {
    type Error = Invalid;

    fn try_from(v1::SecretRef { name, variable }: v1::SecretRef) -> Result<Self, Invalid> {
        let mut secret = Self::file(name.parse()?);
        secret.variable = variable;
        Ok(secret)
    }
}

impl From<Stdin> for v1::Stdin {
    fn from(stdin: Stdin) -> Self {
        match stdin {
            Stdin::Null => Self::Unspecified,
            Stdin::Pipe => Self::Pipe,
            Stdin::Terminal => Self::Terminal,
            other => unreachable!("{other:?} has no form on the wire"),
        }
    }
}

pub(crate) fn read_stdin(number: i32) -> Result<Stdin, Invalid> {
    match v1::Stdin::try_from(number) {
        Ok(v1::Stdin::Unspecified) => Ok(Stdin::Null),
        Ok(v1::Stdin::Pipe) => Ok(Stdin::Pipe),
        Ok(v1::Stdin::Terminal) => Ok(Stdin::Terminal),
        Err(_) => Err(Invalid::new(format!("{number} is not a kind of stdin"))),
    }
}
