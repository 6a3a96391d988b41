//! Roles, their settings and their reservations.

use allot_model::{Invalid, Limit};
use allot_proto::v1 as api;
use serde::{Serialize, Serializer};

use crate::amounts::number;
use crate::{Amounts, Named};

/// The answer of `allot role set` and `allot role remove`.
#[derive(Clone, Debug, Serialize)]
pub struct RoleSettings {
    pub name: String,
    pub weight: f64,
    pub guarantee: Amounts,
    #[serde(serialize_with = "limit_as_json")]
    pub limit: Limit,
    pub revocable: bool,
}

impl RoleSettings {
    pub fn new(name: String, settings: allot_model::RoleSettings) -> Self {
        Self {
            name,
            weight: settings.weight.thousandths() as f64 / 1000.0,
            guarantee: Some(settings.guarantee.into()).into(),
            limit: settings.limit,
            revocable: settings.revocable,
        }
    }
}

/// Lists only the limited resources, because zero is a limit too.
fn limit_as_json<S: Serializer>(limit: &Limit, serializer: S) -> Result<S::Ok, S::Error> {
    let entries = limit.iter().map(|(name, most)| (name.as_str(), number(name.as_str(), most)));
    serializer.collect_map(entries)
}

/// One row of `allot roles`.
#[derive(Clone, Debug, Serialize)]
pub struct Role {
    #[serde(flatten)]
    pub settings: RoleSettings,
    pub share: f64,
    pub fair_share: f64,
    pub used: Amounts,
    pub overhead: Amounts,
    pub charged: Amounts,
    pub owed: Amounts,
    pub offered: Amounts,
    pub earmarked: Amounts,
    pub reserved: Amounts,
    pub reservations: Vec<Reservation>,
    pub frameworks: u64,
}

impl TryFrom<api::RoleView> for Role {
    type Error = Invalid;

    fn try_from(view: api::RoleView) -> Result<Self, Invalid> {
        Ok(Self {
            settings: RoleSettings::new(view.name, view.settings.unwrap_or_default().try_into()?),
            share: view.share,
            fair_share: view.fair_share,
            used: view.used.into(),
            overhead: view.overhead.into(),
            charged: view.charged.into(),
            owed: view.owed.into(),
            offered: view.offered.into(),
            earmarked: view.earmarked.into(),
            reserved: view.reserved.into(),
            reservations: view.reservations.into_iter().map(Into::into).collect(),
            frameworks: view.frameworks,
        })
    }
}

/// Part of one agent that is kept for a role.
#[derive(Clone, Debug, Serialize)]
pub struct Reservation {
    pub role: String,
    pub hostname: String,
    pub agent_id: String,
    pub resources: Amounts,
    #[serde(flatten)]
    pub named: Named,
    pub dynamic: bool,
}

impl From<api::Reservation> for Reservation {
    fn from(view: api::Reservation) -> Self {
        let api::Reservation { role, agent_id, hostname, resources, dynamic } = view;
        let resources = Amounts::from(resources);
        Self { role, hostname, agent_id, named: resources.named(), resources, dynamic }
    }
}

/// The answer of `allot reserve` and `allot unreserve`: what the role now has reserved there.
#[derive(Clone, Debug, Serialize)]
pub struct Reserved {
    pub agent_id: String,
    pub role: String,
    pub resources: Amounts,
}
