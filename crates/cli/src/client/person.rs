//! `allot person add`: a token, in a configuration file to hand to its owner.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::net::IpAddr;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use allot_proto::{Masters, Token, host_of};
use allot_sdk::{Grant, Operator, Principal, RoleName, TokenKind, api};
use anyhow::{Context, anyhow, bail, ensure};

use super::output;
use super::tokens::{self, Lifetime};
use crate::config_file::ConfigFile;
use crate::failure::{escaped, one_line};
use crate::signals::StopSignals;
use crate::target::{Target, TargetFlags};

/// How long to try the address that a single master gives as its own.
const ADDRESS_TIMEOUT: Duration = Duration::from_secs(3);

const EXAMPLES: &str = "\
Examples:
  allot person add alice
  allot person add bob --role eng/ml --task-user bob --expires-in 1y
  allot person add carol --kind admin --out - | ssh carol@desk allot login -

A person who is added again keeps their rights, unless you give --role, --task-user or --kind.";

#[derive(clap::Subcommand)]
pub enum Operation {
    /// Make a token for a person, and write the file that they give to `allot login`
    #[command(after_help = EXAMPLES)]
    Add(Add),
}

#[derive(clap::Args)]
pub struct Add {
    /// The person's principal, which owns their jobs, secrets and volumes
    name: Principal,
    /// A role that they may use, with its sub-roles; may be repeated, and the first is their
    /// default [default: users/NAME]
    #[arg(long, value_delimiter = ',')]
    role: Vec<RoleName>,
    /// A Unix user as whom their tasks may run; may be repeated, and the first is their default
    /// [default: each agent's default user]
    #[arg(long, value_name = "USER", value_delimiter = ',')]
    task_user: Vec<String>,
    /// How long the token lasts [default: never expires]
    #[arg(long, alias = "expires", value_name = "DURATION", allow_hyphen_values = true)]
    #[arg(value_parser = tokens::lifetime_or_never)]
    expires_in: Option<Lifetime>,
    /// framework to run work, read-only or admin [default: framework]
    #[arg(long)]
    kind: Option<TokenKind>,
    /// The file to write, which must not exist, or - for stdout [default: NAME.toml]
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
}

pub async fn operate(Operation::Add(args): Operation, target: &TargetFlags) -> anyhow::Result<()> {
    let Add { name, role, task_user, expires_in, kind, out } = args;
    let names_rights = kind.is_some() || !role.is_empty() || !task_user.is_empty();
    let kind = kind.unwrap_or(TokenKind::Framework);
    ensure!(is_for_a_person(kind), "--kind {kind} is not for a person; use `allot token create`");
    if let Some(group) = task_user.iter().find(|it| it.starts_with('@')) {
        bail!("--task-user takes one Unix user, and {group:?} is a group; name one of its members");
    }
    let mut grant = Grant::new(name.clone(), kind);
    grant.roles = role;
    grant.task_users = task_user;
    let mut grant = grant.checked()?;
    let path = out.unwrap_or_else(|| format!("{name}.toml").into());
    let path = Some(path.as_path()).filter(|&it| it != Path::new("-"));

    let target = target.resolve()?;
    let operator = target.operator().await?;
    let caller = operator.identity().await?.context(
        "this master has no credentials, so it has no people to add; see `allot init --help`",
    )?;
    ensure!(
        caller.kind == TokenKind::Admin,
        "only an admin may add a person, and you have a {} token of {}",
        caller.kind,
        caller.principal
    );
    let mut earlier_tokens = tokens_of(&operator, &name).await?;
    let mut kept = None;
    let mut warnings = Vec::new();
    if let Some((token, earlier)) = latest_grant(&earlier_tokens) {
        let id = &token.id;
        // A name may be given out again, so an admin's rights never come back by default.
        if !names_rights && (is_valid(token) || earlier.kind != TokenKind::Admin) {
            kept = Some(format!("these are the rights of their earlier token {id}"));
            grant = earlier;
        } else if grant != earlier {
            let (before, now) = (tokens::rights(&earlier), tokens::rights(&grant));
            warnings.push(format!(
                "the rights of {name} differ from those of their earlier token {id}: it has \
                 ({before}), and the new one has ({now})"
            ));
        }
        if is_valid(token) && token.expires_unix_micros.is_some() && expires_in.is_none() {
            warnings.push(format!("their earlier token {id} expires, and the new one never does"));
        }
    }
    earlier_tokens.retain(is_valid);
    let config = ConfigFile {
        masters: all_masters(&operator, &target).await?,
        ca: target.credentials.authorities_in_pem()?,
        ..ConfigFile::default()
    };
    warnings.extend(missing_users(&grant, &operator.agents().await?));
    if config.masters.addresses().iter().all(|it| is_local(it)) {
        warnings
            .push(format!("the file names {}, so it works only on this machine", config.masters));
    }
    if !earlier_tokens.is_empty() {
        let ids = Vec::from_iter(earlier_tokens.iter().map(|it| &*it.id)).join(", ");
        warnings.push(format!(
            "{name} already has a token ({ids}), which still works and owns the same jobs and \
             secrets; if it is lost, use `allot token revoke`"
        ));
    }

    // From here on, Ctrl-C would leave an empty file or a token that nobody has.
    let _ignored = StopSignals::catch()?;
    let file = path.map(create_new).transpose()?;
    let lifetime = expires_in.and_then(|it| it.0);
    let written = match create_token(&operator, &grant, lifetime, &earlier_tokens).await {
        Ok(token) => write_or_revoke(&operator, file, config, token).await,
        Err(error) => Err(error),
    };
    if let (Err(_), Some(path)) = (&written, path) {
        let _ = fs::remove_file(path);
    }
    let mut added = format!("added {name} ({}) with token {}", tokens::rights(&grant), written?);
    added.extend(kept.map(|it| format!("; {it}")));
    match path {
        Some(path) => output::escaped_lines([
            added,
            format!(
                "wrote {}, which holds the token. Send it privately to {name}, who runs:",
                path.display()
            ),
            format!("  allot login {}", path.file_name().unwrap_or_default().display()),
        ])?,
        None => output::note(escaped(&added))?,
    }
    warnings.iter().try_for_each(|it| output::note(format_args!("warning: {}", escaped(it))))
}

fn is_for_a_person(kind: TokenKind) -> bool {
    matches!(kind, TokenKind::Framework | TokenKind::ReadOnly | TokenKind::Admin)
}

fn is_valid(token: &api::TokenView) -> bool {
    !token.revoked && !token.expired
}

/// The latest valid token, or else the latest: a lost file's token may have been revoked first.
fn latest_grant(tokens: &[api::TokenView]) -> Option<(&api::TokenView, Grant)> {
    let grants =
        tokens.iter().filter_map(|it| Some((it, Grant::try_from(it.grant.clone()?).ok()?)));
    grants
        .filter(|(_, grant)| is_for_a_person(grant.kind))
        .max_by_key(|(token, _)| (is_valid(token), token.created_unix_micros))
}

async fn tokens_of(operator: &Operator, name: &Principal) -> anyhow::Result<Vec<api::TokenView>> {
    let mut tokens = operator.tokens().await?;
    tokens.retain(|token| token.grant.as_ref().is_some_and(|it| it.principal == name.as_str()));
    Ok(tokens)
}

/// Whether the address leads only to the machine on which it is used.
fn is_local(address: &str) -> bool {
    let host = host_of(address);
    host.eq_ignore_ascii_case("localhost")
        || host.parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback() || ip.is_unspecified())
}

/// The members of the group. A single master may know only the address on which it listens, which
/// its certificate need not name. So that is used only if it works, and the admin's is local.
async fn all_masters(operator: &Operator, target: &Target) -> anyhow::Result<Masters> {
    let members = Vec::from_iter(operator.masters().await?.into_iter().map(|it| it.address));
    let use_members = match &members[..] {
        [] => false,
        [only] if is_local(only) || !target.masters.split(',').all(is_local) => false,
        [only] => {
            let ask = async {
                Operator::connect_with(only, target.credentials.clone()).await?.identity().await
            };
            matches!(tokio::time::timeout(ADDRESS_TIMEOUT, ask).await, Ok(Ok(_)))
        }
        _ => true,
    };
    Ok(if use_members { members.join(",").parse()? } else { target.masters.parse()? })
}

/// A warning for each of the grant's users as whom no connected agent would run a task.
fn missing_users(grant: &Grant, agents: &[api::AgentView]) -> Vec<String> {
    if grant.kind != TokenKind::Framework {
        return Vec::new();
    }
    let name = &grant.principal;
    let connected = agents.iter().filter(|it| it.state() == api::AgentState::Connected);
    let connected = Vec::from_iter(connected.filter_map(|it| it.info.as_ref()));
    if connected.is_empty() {
        return vec![format!("no agent is connected, so the tasks of {name} will wait")];
    }
    let warning = |user: Option<&String>| {
        let mut permitting = connected.iter().filter(|agent| {
            user.is_none_or(|it| agent.task_users.is_empty() || agent.task_users.contains(it))
        });
        if let Some(user) = user.filter(|_| permitting.clone().next().is_none()) {
            if user == "root" {
                return Some(format!(
                    "no connected agent runs tasks as root, so those of {name} will wait. An agent \
                     does so only if its task-users names root itself, and no group counts for that. \
                     It is safer to give {name} an account of their own"
                ));
            }
            return Some(format!(
                "no connected agent runs tasks as {user} yet, so those of {name} will wait. On the \
                 agents' machines, create that account and add it to a group in task-users, as in \
                 `sudo useradd -G allot-users {user}`. An agent run by root then needs no restart"
            ));
        }
        let is_taken = |agent: &&api::AgentInfo| {
            agent.containment.as_ref().is_some_and(|it| {
                let owner = it.user_principals.get(user.unwrap_or(&it.default_user));
                it.one_principal_per_user && owner.is_some_and(|owner| owner != name.as_str())
            })
        };
        permitting.all(is_taken).then(|| {
            let user = user.map_or("their default user".into(), |it| format!("the user {it}"));
            format!(
                "the tasks of {name} will wait: the agents cannot contain tasks, and {user} belongs \
                 to another principal. Give {name} a --task-user of their own"
            )
        })
    };
    match &grant.task_users[..] {
        [] => warning(None).into_iter().collect(),
        users => users.iter().filter_map(|user| warning(Some(user))).collect(),
    }
}

fn create_new(path: &Path) -> anyhow::Result<File> {
    let name = path.display();
    match File::options().write(true).create_new(true).mode(0o600).open(path) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            bail!("{name} exists, and is left as it is; name another file with --out")
        }
        opened => opened.with_context(|| format!("cannot create {name}")),
    }
}

/// If the master's answer is lost, this revokes the token that the master may have made.
async fn create_token(
    operator: &Operator,
    grant: &Grant,
    lifetime: Option<Duration>,
    earlier: &[api::TokenView],
) -> anyhow::Result<Token> {
    let cause = match operator.create_token(grant.clone(), lifetime).await {
        Err(allot_sdk::Error::CutOff { cause, .. }) => cause,
        answer => return Ok(answer?),
    };
    let revoke = async {
        let wanted = Some(api::Grant::from(grant.clone()));
        for token in tokens_of(operator, &grant.principal).await?.into_iter().filter(is_valid) {
            if token.grant == wanted && earlier.iter().all(|it| it.id != token.id) {
                operator.revoke_token(&token.id).await?;
            }
        }
        anyhow::Ok(())
    };
    let remedy = match revoke.await {
        Ok(()) => "run the command again",
        Err(_) => "revoke any new token in `allot token list`, and run the command again",
    };
    bail!("the master's answer was lost: {cause}; {remedy}")
}

/// Writes to `file`, or else to stdout. Returns the token's id.
async fn write_or_revoke(
    operator: &Operator,
    file: Option<File>,
    config: ConfigFile,
    token: Token,
) -> anyhow::Result<String> {
    let id = token.id();
    let text = format!(
        "# Keep this file private. Install it with: allot login FILE\n{}",
        ConfigFile { token: Some(token), ..config }.to_toml()
    );
    let written = match file {
        Some(mut file) => file.write_all(text.as_bytes()).and_then(|()| file.sync_all()),
        None => io::stdout().write_all(text.as_bytes()).and_then(|()| io::stdout().flush()),
    };
    let Err(error) = written else { return Ok(id) };
    let fate = match operator.revoke_token(&id).await {
        Ok(_) => "its token is revoked".into(),
        Err(why) => {
            format!("run `allot token revoke {id}`, which failed: {}", one_line(&why.into()))
        }
    };
    Err(anyhow!("cannot write the configuration: {error}; {fate}"))
}
