//! `allot login`: checks a configuration file against its cluster, and installs it.

use std::fs;
use std::io::{self, ErrorKind, IsTerminal, Read};
use std::path::{Path, PathBuf};

use allot_proto::{check_private, read_public};
use allot_sdk::{Grant, Operator, TokenKind};
use anyhow::{Context, bail, ensure};

use super::{output, tokens};
use crate::config_file::{ConfigFile, usual_path, write_private};
use crate::target::TargetFlags;
use crate::toml_file::{self, TomlFile};

const MAX_BYTES: u64 = 1 << 20;

const EXAMPLES: &str = "\
Examples:
  allot login alice.toml
  allot login cluster/admin.toml
  allot login -                      paste the file's text";

/// Check and install the configuration file that you were given
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// A file from `allot person add` or `allot init`, or - for stdin
    file: PathBuf,
}

pub async fn run(Args { file }: Args, target: &TargetFlags) -> anyhow::Result<()> {
    if let Some(flag) = target.first_given() {
        bail!("login takes every setting from its file; leave out {flag}");
    }
    let path = usual_path().context("there is no home directory to install in; set HOME")?;
    let source = Some(file.as_path()).filter(|&it| it != Path::new("-"));
    let config = read(source)?;
    let grant = identify(&config).await.context("nothing was installed")?;
    let target_file = link_target(&path)?;
    let kept = install(&path, &target_file, &config)
        .with_context(|| format!("cannot install the configuration as {}", path.display()))?;

    let masters = &config.masters;
    let mut lines = vec![
        match &grant {
            Some(it) => {
                format!("logged in to {masters} as {} ({})", it.principal, tokens::rights(it))
            }
            None => format!("connected to {masters}, which has no credentials"),
        },
        format!("saved in {}", target_file.display()),
    ];
    lines.extend(kept.map(|kept| {
        format!("your earlier configuration is kept; to go back: allot login {}", kept.display())
    }));
    output::escaped_lines(lines)?;

    for name in target.variables_overriding(&config) {
        output::note(format_args!(
            "warning: {name} is set, and overrides this; run `unset {name}`"
        ))?;
    }
    if let Some(file) = source.filter(|it| config.token.is_some() && check_private(it).is_err()) {
        let file = file.display();
        output::note(format_args!(
            "warning: other users can read your token in {file}; delete it"
        ))?;
    }
    Ok(())
}

/// Reads the file, or else stdin. The result does not depend on where the file is.
fn read(source: Option<&Path>) -> anyhow::Result<ConfigFile> {
    let (name, bytes) = match source {
        Some(path) => (path.display().to_string(), read_public(path)?),
        None => ("stdin".into(), read_stdin()?),
    };
    let text = (str::from_utf8(&bytes).ok().filter(|text| !text.contains('\0')))
        .with_context(|| format!("{name} is not UTF-8, as TOML must be; save it as UTF-8"))?;
    let file = TomlFile { name, text: as_written(text) };
    let name = &file.name;
    ensure!(
        !file.text.trim_start().starts_with("allot."),
        "{name} is a token alone, without the masters' addresses; use it with --token-file, or ask \
         for a file from `allot person add`"
    );
    ensure!(
        toml_file::entries(&file.parse()?.root).next().is_some(),
        "{name} has no settings; give the file that `allot person add` or `allot init` wrote"
    );
    let mut config = ConfigFile::parse(&file, Path::new(""))?;
    if let Some(relative) = config.ca_file.take_if(|path| path.is_relative()) {
        config.ca_file =
            Some(source.map_or(relative.clone(), |it| it.with_file_name("").join(relative)));
        config.ca = config.credentials()?.authorities_in_pem()?;
        config.ca_file = None;
    } else if config.ca.is_some() {
        config.ca = config.credentials()?.authorities_in_pem()?;
    }
    Ok(config)
}

fn read_stdin() -> anyhow::Result<Vec<u8>> {
    if io::stdin().is_terminal() {
        output::note("paste the file's text, and then press Ctrl-D on an empty line")?;
    }
    let mut bytes = Vec::new();
    io::stdin().take(MAX_BYTES + 1).read_to_end(&mut bytes).context("cannot read stdin")?;
    ensure!(bytes.len() as u64 <= MAX_BYTES, "stdin is above the limit of 1MiB");
    Ok(bytes)
}

/// Undoes what mail and chat programs do to a text.
fn as_written(text: &str) -> String {
    let text = (text.replace(['\u{feff}', '\u{200b}'], "").replace('\u{a0}', " "))
        .replace(['\u{201c}', '\u{201d}'], "\"");
    // A fence becomes an empty line, so that errors still name the right line.
    let lines = text.lines().map(str::trim).map(|it| if it.starts_with("```") { "" } else { it });
    Vec::from_iter(lines).join("\n")
}

/// Asks the cluster whose token this is.
async fn identify(config: &ConfigFile) -> anyhow::Result<Option<Grant>> {
    let credentials = config.credentials()?.loaded()?;
    let ask = async {
        Operator::connect_with(&config.masters.to_string(), credentials).await?.identity().await
    };
    match ask.await.map_err(anyhow::Error::from) {
        // The master's own message advises flags, which login does not take.
        Err(error) if config.token.is_none() && format!("{error:#}").contains("needs a token") => {
            bail!(
                "the file has no token, and {} needs one; add a line token = \"allot.ID.SECRET.PIN\", \
                 or ask for a file from `allot person add`",
                config.masters
            )
        }
        Ok(Some(grant)) if grant.kind == TokenKind::Agent => {
            bail!("the file has an agent's token; ask for a file from `allot person add`")
        }
        answer => answer,
    }
}

/// Where `path` leads through symbolic links. That file need not exist.
fn link_target(path: &Path) -> anyhow::Result<PathBuf> {
    const MOST_LINKS: usize = 40;
    let mut file = path.to_path_buf();
    for _ in 0..MOST_LINKS {
        let Ok(next) = fs::read_link(&file) else { return Ok(file) };
        file = file.with_file_name("").join(next);
    }
    bail!("{} is a loop of symbolic links", path.display())
}

/// Writes `target`, which is where `path` leads. Returns where it has kept a different
/// configuration that was there.
fn install(path: &Path, target: &Path, config: &ConfigFile) -> anyhow::Result<Option<PathBuf>> {
    let text = config.to_toml();
    let kept = match fs::read(path) {
        Ok(earlier) if earlier == text.as_bytes() => None,
        Ok(earlier) => Some(keep(path, &earlier)?),
        Err(error) if error.kind() == ErrorKind::NotFound => None,
        Err(error) => return Err(error.into()),
    };
    write_private(target, text.as_bytes())?;
    Ok(kept)
}

/// Saves `bytes` beside `path`, unless an earlier login has.
fn keep(path: &Path, bytes: &[u8]) -> io::Result<PathBuf> {
    let mut number = 0;
    loop {
        number += 1;
        let copy = path.with_file_name(format!("earlier-{number}.toml"));
        match fs::read(&copy) {
            Ok(found) if found == bytes => return Ok(copy),
            Ok(_) => {}
            Err(error) if error.kind() == ErrorKind::NotFound => {
                return write_private(&copy, bytes).map(|()| copy);
            }
            Err(error) => return Err(error),
        }
    }
}
