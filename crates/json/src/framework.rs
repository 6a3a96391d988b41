//! Frameworks and the offers that they hold.

use allot_proto::v1 as api;
use serde::Serialize;

use crate::{Amounts, Named, enum_word, seconds};

/// One row of `allot frameworks`.
#[derive(Clone, Debug, Serialize)]
pub struct Framework {
    pub id: String,
    pub name: String,
    pub state: String,
    pub roles: Vec<String>,
    pub share: f64,
    pub used: Amounts,
    pub overhead: Amounts,
    pub offered: Amounts,
    pub earmarked: Amounts,
    pub open_roles: Vec<String>,
    pub hold_seconds: f64,
    pub live_tasks: u64,
    pub waiting_tasks: u64,
    pub offers: u64,
}

impl From<api::FrameworkView> for Framework {
    fn from(view: api::FrameworkView) -> Self {
        let state = enum_word(view.state().as_str_name(), "FRAMEWORK_STATE_");
        let info = view.info.unwrap_or_default();
        Self {
            id: view.id,
            name: info.name,
            state,
            roles: info.roles,
            share: view.share,
            used: view.used.into(),
            overhead: view.overhead.into(),
            offered: view.offered.into(),
            earmarked: view.earmarked.into(),
            open_roles: view.open_roles,
            hold_seconds: seconds(view.hold_millis),
            live_tasks: view.live_tasks,
            waiting_tasks: view.waiting_tasks,
            offers: view.offers,
        }
    }
}

/// One row of `allot offers`.
#[derive(Clone, Debug, Serialize)]
pub struct Offer {
    pub id: String,
    pub framework: String,
    pub framework_id: String,
    pub role: String,
    pub hostname: String,
    pub agent_id: String,
    pub resources: Amounts,
    #[serde(flatten)]
    pub named: Named,
    pub open: bool,
    pub age_seconds: f64,
    pub held_for_seconds: f64,
    pub expires_in_seconds: f64,
}

impl From<api::OfferView> for Offer {
    fn from(view: api::OfferView) -> Self {
        let offer = view.offer.unwrap_or_default();
        let resources = Amounts::from(offer.resources);
        Self {
            id: offer.id,
            framework: view.framework_name,
            framework_id: view.framework_id,
            role: offer.role,
            hostname: offer.hostname,
            agent_id: offer.agent_id,
            named: resources.named(),
            resources,
            open: offer.open,
            age_seconds: seconds(view.age_millis),
            held_for_seconds: seconds(offer.held_for_millis),
            expires_in_seconds: seconds(offer.expires_in_millis),
        }
    }
}
