//! Which cluster an `allot` command connects to, and with what credentials. A flag overrides an
//! environment variable, which overrides the configuration file.

use std::path::PathBuf;

use allot_model::Invalid;
use allot_proto::{Credentials, LocalUsers, Masters, TOKEN_FILE_VARIABLE, TOKEN_VARIABLE};
use allot_sdk::{Framework, FrameworkBuilder, Operator};

use crate::config_file::{ConfigFile, path_in, usual_path};

const MASTER_VARIABLE: &str = "ALLOT_MASTER";
const CA_FILE_VARIABLE: &str = "ALLOT_CA_FILE";
const CONFIG_VARIABLE: &str = "ALLOT_CLI_CONFIG";

#[derive(clap::Args)]
pub struct TargetFlags {
    /// Where to find the masters; one member of a group is enough [default: those in the
    /// configuration file, or 127.0.0.1:5050]
    #[arg(long, global = true, env = MASTER_VARIABLE, value_name = "ADDR,...", display_order = 100)]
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

impl TargetFlags {
    fn file(&self) -> Option<PathBuf> {
        let usual = || usual_path().filter(|it| it.exists());
        self.config.clone().or_else(|| path_in(CONFIG_VARIABLE)).or_else(usual)
    }

    /// The first flag on the command line that chooses a cluster or credentials.
    pub fn first_given(&self) -> Option<&'static str> {
        let inherited = std::env::var(MASTER_VARIABLE).ok().and_then(|it| it.parse().ok());
        let flags = [
            ("--master", self.master.is_some() && self.master != inherited),
            ("--token-file", self.token_file.is_some()),
            ("--ca-file", self.ca_file.is_some()),
            ("--config", self.config.is_some()),
        ];
        flags.into_iter().find(|(_, is_given)| *is_given).map(|(flag, _)| flag)
    }

    /// The variables that would make commands use something else than `config` at the usual path.
    pub fn variables_overriding(&self, config: &ConfigFile) -> Vec<&'static str> {
        let is_overriding = |&name: &&str| match (name, path_in(name)) {
            (_, None) => false,
            (CONFIG_VARIABLE, path) => path != usual_path(),
            (MASTER_VARIABLE, _) => self.master.as_ref().is_some_and(|it| !config.lists(it)),
            _ => true,
        };
        [CONFIG_VARIABLE, MASTER_VARIABLE, TOKEN_FILE_VARIABLE, TOKEN_VARIABLE, CA_FILE_VARIABLE]
            .into_iter()
            .filter(is_overriding)
            .collect()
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
        let mut saved = file.as_deref().map(ConfigFile::read).transpose()?.unwrap_or_default();
        let masters = self.master.clone().unwrap_or_else(|| saved.masters.clone());
        if !saved.lists(&masters) {
            saved = ConfigFile::default();
        }
        let mut credentials = saved.credentials()?;
        if let Some(path) = self.token_file.clone().or_else(|| path_in(TOKEN_FILE_VARIABLE)) {
            credentials = credentials.with_token_file(path);
        } else if let Some(text) = path_in(TOKEN_VARIABLE) {
            let invalid = |why| Invalid::new(format!("{TOKEN_VARIABLE}: {why}"));
            credentials = credentials.with_token(text.to_string_lossy().parse().map_err(invalid)?);
        }
        if let Some(path) = self.ca_file.clone().or_else(|| path_in(CA_FILE_VARIABLE)) {
            credentials = credentials.with_ca_file(path);
        }
        if let Some(users) = self.master_user.clone().filter(|it| !it.is_empty()) {
            credentials = credentials.with_master_users(users);
        }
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
