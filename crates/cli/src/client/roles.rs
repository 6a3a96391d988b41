//! `allot roles`, `allot role set` and `allot role remove`.

use allot_json::Role;
use allot_model::{
    ErrorCode, Invalid, Limit, Quantities, Resources, RoleName, RoleSettings, RoleUpdate, Weight,
};
use allot_sdk::Operator;
use clap::ArgGroup;

use super::format::{or_blank, percent};
use super::gpus;
use super::output::{self, Format, Listing};
use super::table::Column;
use super::table::Keep::{Always, High, IfAny, Low};

const SET_EXAMPLES: &str = "\
Examples:
  allot role set eng --weight 2
  allot role set eng/web --guarantee 'cpus:8;mem:32GiB' --revocable false
  allot role set interns --limit 'cpus:16;gpus:0'
  allot role set interns --limit none";

#[derive(clap::Subcommand)]
pub enum Operation {
    Set(Box<Set>),
    /// Return a role to its defaults; its tasks, reservations and sub-roles stay
    #[command(after_help = "Examples:\n  allot role remove interns")]
    Remove {
        /// The role's exact name
        role: RoleName,
        #[command(flatten)]
        format: Format,
    },
}

/// Change a role's settings, which cover its sub-roles too; those not given stay as they are
#[derive(clap::Args)]
#[command(after_help = SET_EXAMPLES)]
#[command(group = ArgGroup::new("setting").required(true).multiple(true))]
pub struct Set {
    /// A name such as eng or eng/web; the role need not exist yet
    role: RoleName,
    /// Its weight relative to sibling roles, from 0.001 to 1000000; a role starts with 1
    #[arg(long, group = "setting", allow_hyphen_values = true)]
    weight: Option<Weight>,
    /// Resources that the role can always get; while unused, they are lent to revocable work
    #[arg(long, group = "setting", value_name = "RESOURCES|none", value_parser = guarantee)]
    guarantee: Option<Quantities>,
    /// The most that it may use; a resource that is left out has no limit, and 0 forbids it
    #[arg(long, group = "setting", value_name = "RESOURCES|none")]
    limit: Option<Limit>,
    /// Whether its work may be revoked; a role starts with true
    #[arg(long, group = "setting", value_name = "BOOL", value_parser = allot_model::units::parse_bool)]
    revocable: Option<bool>,
    /// Accept guarantees beyond the cluster, and a limit below what the role holds; nothing is killed
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    format: Format,
}

fn guarantee(text: &str) -> Result<Quantities, Invalid> {
    if text.trim().eq_ignore_ascii_case("none") {
        return Ok(Quantities::default());
    }
    let resources: Resources = text.parse()?;
    if !resources.named().is_empty() {
        let why = "it holds only amounts; use allot reserve for particular ports and devices";
        return Err(Invalid::value("guarantee", text, why));
    }
    Ok(resources.amounts().clone())
}

pub async fn operate(operator: &Operator, operation: Operation) -> anyhow::Result<()> {
    match operation {
        Operation::Set(args) => set(operator, *args).await,
        Operation::Remove { role, format } => {
            operator.remove_role(&role).await?;
            report(&role, RoleSettings::default(), format)
        }
    }
}

async fn set(operator: &Operator, args: Set) -> anyhow::Result<()> {
    let mut update = RoleUpdate::default();
    update.weight = args.weight;
    update.guarantee = args.guarantee;
    update.limit = args.limit;
    update.revocable = args.revocable;
    update.force = args.force;
    match operator.set_role(&args.role, update).await {
        Ok(settings) => report(&args.role, settings, args.format),
        Err(error) if error.code() == ErrorCode::NeedsForce => {
            let message = format!("{error}, with --force");
            Err(anyhow::Error::new(error).context(message))
        }
        Err(error) => Err(error.into()),
    }
}

fn report(role: &RoleName, settings: RoleSettings, format: Format) -> anyhow::Result<()> {
    if format.json {
        return output::json(&allot_json::RoleSettings::new(role.to_string(), settings));
    }
    let RoleSettings { weight, guarantee, limit, revocable, .. } = settings;
    let guarantee = if guarantee.is_empty() { "none".into() } else { guarantee.to_string() };
    output::line(format_args!(
        "role {role} now has weight {weight}, guarantee {guarantee}, limit {limit}, revocable \
         {revocable}"
    ))
}

const COLUMNS: &[Column<Role>] = &[
    ("ROLE", Always, |it| it.settings.name.clone()),
    ("WEIGHT", High, |it| it.settings.weight.to_string()),
    ("SHARE", Always, |it| percent(it.share)),
    ("FAIR-SHARE", Always, |it| percent(it.fair_share)),
    ("USED", High, |it| it.used.brief()),
    ("GPUS", IfAny, |it| it.used.text("gpus")),
    ("OVERHEAD", Low, |it| it.overhead.brief()),
    ("OFFERED", Low, |it| it.offered.brief()),
    ("EARMARKED", Low, |it| it.earmarked.brief()),
    ("CHARGED", Low, |it| it.charged.brief()),
    ("GUARANTEE", High, |it| it.settings.guarantee.brief()),
    ("LIMIT", High, |it| or_blank(Some(&it.settings.limit).filter(|limit| !limit.is_empty()))),
    ("RESERVED", Low, |it| it.reserved.brief()),
    ("REVOCABLE", Low, |it| it.settings.revocable.to_string()),
    ("FRAMEWORKS", Low, |it| it.frameworks.to_string()),
];

pub async fn list(operator: &Operator, listing: Listing) -> anyhow::Result<()> {
    let roles = operator.roles().await?.into_iter().map(Role::try_from);
    let mut roles = roles.collect::<Result<Vec<_>, _>>()?;
    // Compare level by level, or `eng-x` would come between `eng` and `eng/web`.
    roles.sort_by(|left, right| left.settings.name.split('/').cmp(right.settings.name.split('/')));
    let notes: Vec<_> = roles.iter().filter(|_| !listing.json).filter_map(owed_note).collect();
    gpus::listing(operator, listing, &roles, COLUMNS).await?;
    if !notes.is_empty() {
        output::line("")?;
    }
    output::escaped_lines(notes)
}

/// The shares do not show this, since a guarantee may be above the fair share.
fn owed_note(role: &Role) -> Option<String> {
    let owed = allot_json::non_empty(role.owed.brief())?;
    Some(format!("{} waits below its guarantee, of which it lacks {owed}", role.settings.name))
}
