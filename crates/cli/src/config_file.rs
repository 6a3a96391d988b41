//! The client's configuration file: where it is, how it is read, and how it is written.

use std::fs::{DirBuilder, File};
use std::io::Write;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use allot_proto::{Credentials, LocalUsers, Masters, Token, certificates_in, check_private};
use anyhow::{Context, ensure};
use clap::Arg;

use crate::daemon::file;
use crate::toml_file::TomlFile;

/// An empty variable counts as unset.
pub fn path_in(variable: &str) -> Option<PathBuf> {
    std::env::var_os(variable).filter(|it| !it.is_empty()).map(PathBuf::from)
}

/// Where the client looks by default. The file need not exist.
pub fn usual_path() -> Option<PathBuf> {
    let base = path_in("XDG_CONFIG_HOME").filter(|it| it.is_absolute());
    let base = base.or_else(|| Some(path_in("HOME")?.join(".config")))?;
    Some(base.join("allot/config.toml"))
}

/// Writes a private file atomically, because another process may be reading it.
pub fn write_private(path: &Path, bytes: &[u8]) -> std::io::Result<()> {
    let dir = path.parent().unwrap_or(Path::new("."));
    DirBuilder::new().recursive(true).mode(0o700).create(dir)?;
    let mut file = tempfile::NamedTempFile::new_in(dir)?;
    file.write_all(bytes)?;
    file.persist(path)?.sync_all()?;
    File::open(dir)?.sync_all()
}

#[derive(Default)]
pub struct ConfigFile {
    pub masters: Masters,
    pub token: Option<Token>,
    pub ca_file: Option<PathBuf>,
    /// Certificates in PEM.
    pub ca: Option<String>,
    /// The text of a [`LocalUsers`].
    pub master_user: Option<String>,
}

impl ConfigFile {
    /// Refuses a file with a token that other users can read.
    pub fn read(path: &Path) -> anyhow::Result<Self> {
        let file = TomlFile::read(path, "configuration file")?;
        let config = Self::parse(&file, &path.with_file_name(""))?;
        if config.token.is_some() {
            check_private(path)?;
        }
        Ok(config)
    }

    /// A relative `ca-file` starts at `dir`.
    pub fn parse(file: &TomlFile, dir: &Path) -> anyhow::Result<Self> {
        let keys = [
            ("master", "ADDR,..."),
            ("token", "TOKEN"),
            ("ca-file", "FILE"),
            ("ca", "PEM"),
            ("master-user", "USER,..."),
        ]
        .map(|(key, shape)| Arg::new(key).long(key).value_name(shape));
        let mut config = Self::default();
        for file::Entry { flag, text, origin } in file::entries(file, &keys.each_ref())? {
            match flag.get_id().as_str() {
                "master" => config.masters = text.parse().context(origin)?,
                "token" => config.token = Some(text.parse().context(origin)?),
                "ca-file" => config.ca_file = Some(dir.join(text)),
                "ca" => {
                    certificates_in(text.as_bytes(), origin.as_ref())?;
                    config.ca = Some(text);
                }
                _ => {
                    text.parse::<LocalUsers>().context(origin)?;
                    config.master_user = Some(text);
                }
            }
        }
        let has_both = config.ca.is_some() && config.ca_file.is_some();
        ensure!(!has_both, "{}: give ca or ca-file, and not both", file.name);
        Ok(config)
    }

    /// Whether each of these is among the file's masters. Only then is its token sent to them.
    pub fn lists(&self, masters: &Masters) -> bool {
        let is_listed = |address: &String| {
            self.masters.addresses().iter().any(|it| it.eq_ignore_ascii_case(address))
        };
        masters.addresses().iter().all(is_listed)
    }

    /// What the file alone gives, whatever the flags and variables say.
    pub fn credentials(&self) -> anyhow::Result<Credentials> {
        let users = self.master_user.as_deref().unwrap_or_default().parse()?;
        let mut credentials = Credentials::none().with_master_users(users);
        if let Some(token) = &self.token {
            credentials = credentials.with_token(token.clone());
        }
        if let Some(path) = &self.ca_file {
            credentials = credentials.with_ca_file(path);
        }
        if let Some(pem) = &self.ca {
            let authorities = certificates_in(pem.as_bytes(), "ca".as_ref())?;
            credentials = credentials.with_authorities(authorities);
        }
        Ok(credentials)
    }

    pub fn to_toml(&self) -> String {
        let keys = [
            ("master", Some(self.masters.to_string())),
            ("token", self.token.as_ref().map(Token::reveal)),
            ("master-user", self.master_user.clone()),
            ("ca-file", self.ca_file.as_ref().map(|path| path.display().to_string())),
        ];
        // A string of JSON is also one of TOML.
        let line = |(key, value): (&str, Option<String>)| {
            Some(format!("{key} = {}\n", serde_json::Value::String(value?)))
        };
        let ca = self.ca.as_ref().map(|pem| format!("ca = \"\"\"\n{pem}\"\"\"\n"));
        keys.into_iter().filter_map(line).chain(ca).collect()
    }
}
