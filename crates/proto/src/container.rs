//! Conversions for a task's image, mounts, references to secrets, and standard input.

use allot_model::{Image, Invalid, Mount, MountSource, SecretRef, Stdin, WindowSize};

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

impl From<WindowSize> for v1::WindowSize {
    fn from(WindowSize { rows, columns }: WindowSize) -> Self {
        Self { rows: rows.into(), columns: columns.into() }
    }
}

impl From<v1::WindowSize> for WindowSize {
    fn from(v1::WindowSize { rows, columns }: v1::WindowSize) -> Self {
        let narrow = |count| u16::try_from(count).unwrap_or(u16::MAX);
        Self { rows: narrow(rows), columns: narrow(columns) }
    }
}

/// The fields `stdin` and `window_size` of a message.
pub fn write_stdin(stdin: Stdin) -> (i32, Option<v1::WindowSize>) {
    match stdin {
        Stdin::Null => (v1::Stdin::Unspecified.into(), None),
        Stdin::Pipe => (v1::Stdin::Pipe.into(), None),
        Stdin::Terminal(size) => (v1::Stdin::Terminal.into(), Some(size.into())),
        other => unreachable!("{other:?} has no form on the wire"),
    }
}

/// The reverse of [`write_stdin`].
pub fn read_stdin(number: i32, size: Option<v1::WindowSize>) -> Result<Stdin, Invalid> {
    match v1::Stdin::try_from(number) {
        Ok(v1::Stdin::Unspecified) => Ok(Stdin::Null),
        Ok(v1::Stdin::Pipe) => Ok(Stdin::Pipe),
        Ok(v1::Stdin::Terminal) => Ok(Stdin::Terminal(size.map(Into::into).unwrap_or_default())),
        Err(_) => Err(Invalid::new(format!("{number} is not a kind of stdin"))),
    }
}
