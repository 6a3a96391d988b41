//! Which cluster an `allot` command connects to, and with what credentials. A flag overrides an
//! environment variable, which overrides the configuration file.

use std::path::{Path, PathBuf};

use allot_proto::{Credentials, LocalUsers, Masters, Token, check_private};
use allot_sdk::{Framework, FrameworkBuilder, Operator};
use anyhow::Context;
use clap::Arg;

use crate::daemon::file;

#[derive(clap::Args)]
pub struct TargetFlags {
    /// Where to find the masters; one member of a group is enough [default: those in the
    /// configuration file, or 127.0.0.1:5050]
    #[arg(long, global = true, env = "ALLOT_MASTER", value_name = "ADDR,...", display_order = 100)]
    master: Option<Masters>,
    /// A file with your token [variable: ALLOT_TOKEN_FILE] [default: the token in ALLOT_TOKEN, or
    /// in the configuration file]
    #[arg(long, global = true, value_name = "FILE", display_order = 101)]
    token_file: Option<PathBuf>,
    /// The CAs to verify masters against, in PEM [variable: ALLOT_CA_FILE] [default: the one that
    /// the token pins]
    #[arg(long, global = true, value_name = "FILE", display_order = 102)]
    ca_file: Option<PathBuf>,
    /// Without a token, also trust a master on this machine that one of these users runs [default:
    /// only your own user, root and allot]
    #[arg(long, global = true, env = "ALLOT_MASTER_USER", value_name = "USER,...")]
    #[arg(display_order = 103)]
    master_user: Option<LocalUsers>,
    /// A TOML file with master, token, ca-file and master-user [variable: ALLOT_CLI_CONFIG] [default:
    /// ~/.config/allot/config.toml]
    #[arg(long, global = true, value_name = "FILE", display_order = 104)]
    config: Option<PathBuf>,
}

/// A cluster's addresses, and the credentials for it.
pub struct Target {
    pub masters: String,
    pub credentials: Credentials,
}

#[derive(Default)]
struct Saved {
    masters: Masters,
    token: Option<Token>,
    ca_file: Option<PathBuf>,
    master_users: LocalUsers,
}

/// An empty variable counts as unset.
fn path_in(variable: &str) -> Option<PathBuf> {
    std::env::var_os(variable).filter(|it| !it.is_empty()).map(PathBuf::from)
}

fn usual_file() -> Option<PathBuf> {
    let base = path_in("XDG_CONFIG_HOME").filter(|it| it.is_absolute());
    let base = base.or_else(|| Some(path_in("HOME")?.join(".config")))?;
    Some(base.join("allot/config.toml")).filter(|it| it.exists())
}

impl Saved {
    fn read(path: &Path) -> anyhow::Result<Self> {
        let keys = [
            ("master", "ADDR,..."),
            ("token", "TOKEN"),
            ("ca-file", "FILE"),
            ("master-user", "USER,..."),
        ]
        .map(|(key, shape)| Arg::new(key).long(key).value_name(shape));
        let mut saved = Self::default();
        for file::Entry { flag, text, origin } in file::read(path, &keys.each_ref())? {
            match flag.get_id().as_str() {
                "master" => saved.masters = text.parse().context(origin)?,
                "master-user" => saved.master_users = text.parse().context(origin)?,
                "token" => {
                    check_private(path)?;
                    saved.token = Some(text.parse().context(origin)?);
                }
                _ => saved.ca_file = Some(path.with_file_name("").join(text)),
            }
        }
        Ok(saved)
    }
}

impl TargetFlags {
    fn file(&self) -> Option<PathBuf> {
        self.config.clone().or_else(|| path_in("ALLOT_CLI_CONFIG")).or_else(usual_file)
    }

    /// Inside a task, the task's own cluster and token. As [`Self::resolve`] if the user has given a
    /// token, or has chosen other masters.
    pub fn resolve_for_discovery(&self) -> anyhow::Result<Target> {
        let chosen = self.resolve()?;
        if chosen.credentials.has_token() {
            return Ok(chosen);
        }
        let Some((masters, credentials)) = allot_proto::discovery::from_env()? else {
            return Ok(chosen);
        };
        let is_default = self.master.is_none() && self.file().is_none();
        let is_own = |address| masters.addresses().iter().any(|own| own == address);
        if is_default || chosen.masters.split(',').all(is_own) {
            return Ok(Target { masters: masters.to_string(), credentials });
        }
        Ok(chosen)
    }

    pub fn resolve(&self) -> anyhow::Result<Target> {
        let file = self.file();
        let mut saved = file.as_deref().map(Saved::read).transpose()?.unwrap_or_default();
        let masters = self.master.clone().unwrap_or_else(|| saved.masters.clone());
        let is_saved = |address: &String| {
            saved.masters.addresses().iter().any(|it| it.eq_ignore_ascii_case(address))
        };
        if !masters.addresses().iter().all(is_saved) {
            saved = Saved::default();
        }
        let mut credentials = Credentials::from_files_or_env(
            self.token_file.clone().or_else(|| path_in(allot_proto::TOKEN_FILE_VARIABLE)),
            self.ca_file.clone().or_else(|| path_in("ALLOT_CA_FILE")).or(saved.ca_file),
        )?;
        if let Some(token) = saved.token.filter(|_| !credentials.has_token()) {
            credentials = credentials.with_token(token);
        }
        let users = self.master_user.clone().filter(|it| !it.is_empty());
        let credentials = credentials.with_master_users(users.unwrap_or(saved.master_users));
        Ok(Target { masters: masters.to_string(), credentials: credentials.loaded()? })
    }
}

impl Target {
    pub async fn operator(&self) -> Result<Operator, allot_sdk::Error> {
        Operator::connect_with(&self.masters, self.credentials.clone()).await
    }

    pub fn framework(&self, name: &str) -> FrameworkBuilder {
        Framework::builder(name).credentials(self.credentials.clone())
    }
}
