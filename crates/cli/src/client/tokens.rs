//! `allot token`.

use std::time::Duration;

use allot_json::{AgentCredential, Timestamp, Token};
use allot_sdk::{Grant, Operator, Principal, RoleName, TokenKind, api};

use super::output::{self, Format, Listing};
use super::table::Column;
use super::table::Keep::{Always, High, Low};

const MAX_LIFETIME: Duration = Duration::from_secs(100 * 365 * 24 * 3600);
/// A join token's default lifetime. It is short because anyone who has the token can add a machine,
/// and an agent needs it only once.
const JOIN_TOKEN_LIFETIME: Duration = Duration::from_secs(24 * 3600);

/// `None` means until the token is revoked.
#[derive(Clone, Copy)]
pub struct Lifetime(pub Option<Duration>);

#[derive(clap::Subcommand)]
pub enum Operation {
    /// Make a token, and print it; it cannot be shown again
    #[command(
        after_help = "Examples:\n  (umask 077; allot token create agents --kind agent > agent.token)\n  \
        allot token create etl --kind framework --role eng/etl --task-user etl --expires-in 90d"
    )]
    Create {
        /// The owner of whatever is started with the token; several tokens may share one
        principal: Principal,
        /// admin, read-only, agent, framework or discovery
        #[arg(long)]
        kind: TokenKind,
        /// For a framework: a role that it may use, with its sub-roles; may be repeated, and the
        /// first is its default [default: users/PRINCIPAL]
        #[arg(long, value_delimiter = ',')]
        role: Vec<RoleName>,
        /// For a framework: a user as whom its tasks may run; may be repeated, and the first is its
        /// default [default: each agent's default user]
        #[arg(long, value_name = "USER", value_delimiter = ',')]
        task_user: Vec<String>,
        /// How long it lasts, or `never` [default: 24h for the kind agent, which agents need only
        /// to join, and otherwise never]
        #[arg(long, value_name = "DURATION", allow_hyphen_values = true)]
        #[arg(value_parser = lifetime_or_never)]
        expires_in: Option<Lifetime>,
    },
    /// List the tokens, without their secrets
    #[command(after_help = "Examples:\n  allot token list\n  allot token list --agents --json")]
    List {
        #[command(flatten)]
        listing: Listing,
        /// List the agents' own credentials instead
        #[arg(long)]
        agents: bool,
    },
    /// Revoke a token now, and close the streams that use it
    #[command(after_help = "Examples:\n  allot token revoke 3f9c01ab77d2")]
    Revoke {
        /// As `allot token list` shows it
        id: String,
    },
    /// Make a token expire later, to leave time for replacing it
    #[command(after_help = "Examples:\n  allot token expire 3f9c01ab77d2 --in 24h")]
    Expire {
        /// As `allot token list` shows it
        id: String,
        /// The time until it expires; this never extends a token's lifetime
        #[arg(long = "in", value_name = "DURATION", allow_hyphen_values = true, value_parser = lifetime)]
        span: Duration,
    },
    /// Show what your own token allows
    #[command(after_help = "Examples:\n  allot token whoami")]
    Whoami(Format),
}

fn lifetime(text: &str) -> Result<Duration, String> {
    // In lower case, because humantime reads `5M` as five months.
    let text = text.trim().to_ascii_lowercase();
    let clock = allot_model::units::parse_clock(&text).transpose()?;
    let span = clock.or_else(|| humantime::parse_duration(&text).ok());
    span.filter(|it| (Duration::from_millis(1)..=MAX_LIFETIME).contains(it)).ok_or_else(|| {
        "expected a duration with its unit, above zero and below 100 years, such as 12h or 90d"
            .into()
    })
}

pub fn lifetime_or_never(text: &str) -> Result<Lifetime, String> {
    if text.trim().eq_ignore_ascii_case("never") {
        return Ok(Lifetime(None));
    }
    lifetime(text).map(|span| Lifetime(Some(span))).map_err(|why| format!("{why}, or never"))
}

/// Says what a grant allows, as in `role users/alice; tasks run as alice`.
pub fn rights(grant: &Grant) -> String {
    if grant.kind != TokenKind::Framework {
        return format!("{} token", grant.kind);
    }
    let noun = if grant.roles.len() == 1 { "role" } else { "roles" };
    let roles = Vec::from_iter(grant.roles.iter().map(ToString::to_string)).join(", ");
    let users = match &grant.task_users[..] {
        [] => "each agent's default user".into(),
        users => users.join(" or "),
    };
    format!("{noun} {roles}; tasks run as {users}")
}

/// Extracts the id, so that a whole token given by mistake is not sent or printed.
fn id_in(text: &str) -> String {
    let text = text.trim().to_ascii_lowercase();
    text.trim_start_matches("allot.").split('.').next().unwrap_or_default().into()
}

const TOKEN_COLUMNS: &[Column<Token>] = &[
    ("ID", Always, |it| it.id.clone()),
    ("PRINCIPAL", Always, |it| it.grant.principal.clone()),
    ("KIND", Always, |it| it.grant.kind.clone()),
    ("ROLES", High, |it| it.grant.roles.join(",")),
    ("TASK-USERS", Low, |it| it.grant.task_users.join(",")),
    ("STATE", Always, |it| it.state.into()),
    ("EXPIRES", High, |it| it.expires_at.map(Timestamp::to_the_second).unwrap_or_default()),
];

const CREDENTIAL_COLUMNS: &[Column<AgentCredential>] = &[
    ("HOSTNAME", Always, |it| it.hostname.clone()),
    ("AGENT", High, |it| it.agent_id.clone()),
    ("JOINED", High, |it| it.created_at.to_the_second()),
    ("JOIN-TOKEN", Low, |it| it.join_token.clone().unwrap_or_default()),
    ("STATE", Always, |it| it.state.into()),
];

async fn list_agent_credentials(operator: &Operator, listing: Listing) -> anyhow::Result<()> {
    let mut all: Vec<AgentCredential> =
        operator.agent_credentials().await?.into_iter().map(Into::into).collect();
    all.sort_by(|left, right| left.hostname.cmp(&right.hostname));
    output::listing(listing, &all, CREDENTIAL_COLUMNS)
}

fn report(token: Token) -> anyhow::Result<()> {
    let fate = match (token.state, token.expires_at) {
        ("valid", Some(at)) => format!("expires at {}", at.to_the_second()),
        (state, _) => format!("is {state}"),
    };
    output::line(crate::failure::escaped(&format!(
        "token {} of {} {fate}",
        token.id, token.grant.principal
    )))
}

pub async fn operate(operator: &Operator, operation: Operation) -> anyhow::Result<()> {
    match operation {
        Operation::Create { principal, kind, role, task_user, expires_in } => {
            let mut grant = Grant::new(principal, kind);
            grant.roles = role;
            grant.task_users = task_user;
            let usual = (kind == TokenKind::Agent).then_some(JOIN_TOKEN_LIFETIME);
            let token = operator.create_token(grant, expires_in.map_or(usual, |it| it.0)).await?;
            if expires_in.is_none() && usual.is_some() {
                let _ = output::note(
                    "agents can join with this token for 24 hours, and stay once they have joined",
                );
            }
            output::line(token.reveal())
        }
        Operation::List { listing, agents: true } => {
            list_agent_credentials(operator, listing).await
        }
        Operation::List { listing, agents: false } => {
            let tokens: Vec<Token> = operator.tokens().await?.into_iter().map(Into::into).collect();
            output::listing(listing, &tokens, TOKEN_COLUMNS)
        }
        Operation::Revoke { id } => report(operator.revoke_token(&id_in(&id)).await?.into()),
        Operation::Expire { id, span } => {
            report(operator.expire_token(&id_in(&id), span).await?.into())
        }
        Operation::Whoami(format) => {
            match operator.identity().await?.map(|it| allot_json::Grant::from(api::Grant::from(it)))
            {
                own if format.json => output::json(&own),
                Some(own) => output::table([
                    ["PRINCIPAL", "KIND", "ROLES", "TASK-USERS"].map(String::from),
                    [own.principal, own.kind, own.roles.join(","), own.task_users.join(",")],
                ]),
                None => output::line("this master has no credentials, and allows everything"),
            }
        }
    }
}
