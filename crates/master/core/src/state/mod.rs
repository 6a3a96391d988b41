//! Everything that the master knows: agents, frameworks, tasks, offers, demands, roles and claims.
//!
//! The fields of [`State`] are private, and it hands out only shared references to its rows. So
//! every change goes through one of its methods, which keeps the sums and indexes in step, writes
//! the stored record, and tells the peers concerned.
//!
//! The state decides nothing about who gets what, and calls no module above it. It records what
//! has changed (see `changes`), and the allocator and revocation read that afterwards.

mod accounting;
mod agents;
mod changes;
mod claims;
mod clock;
mod commit_gate;
mod demands;
mod event_log;
mod frameworks;
mod invariants;
mod offers;
mod principals;
mod recovery;
mod restore;
mod revocations;
mod roles;
mod secrets;
mod sessions;
mod tasks;
mod timers;
mod volumes;

use allot_model::records::Restore;
use allot_model::{ClusterId, Epoch, TaskId, Time};
use foldhash::HashMap;

use self::accounting::Totals;
pub(crate) use self::accounting::{Allocation, Allotment};
use self::agents::attributes::attributes_of;
pub(crate) use self::agents::attributes::{AttributeIndex, Location};
pub(crate) use self::agents::maintenance::gone_refusal;
pub(crate) use self::agents::unix_users::user_on;
pub(crate) use self::agents::{Agent, Agents};
use self::changes::Changes;
pub(crate) use self::changes::{StateChange, UnrequestedLaunches, WaitChange};
use self::claims::Claims;
pub(crate) use self::claims::{Claim, ClaimId, ClaimKind, ClaimPart};
use self::clock::WallClock;
use self::commit_gate::CommitGate;
pub(crate) use self::demands::DemandEntry;
use self::demands::Demands;
pub(crate) use self::demands::avoided::{AgentAvoidance, Avoidance, Degree};
pub(crate) use self::demands::failures::{FailureHistory, Suspect};
pub(crate) use self::event_log::EventLog;
use self::frameworks::{Framework, Frameworks};
pub use self::invariants::Violation;
use self::offers::Offers;
use self::offers::filters::OfferFilters;
pub(crate) use self::offers::{DominantSet, Offer};
use self::principals::Principals;
pub use self::recovery::RecoveryError;
pub(crate) use self::restore::any_instance;
pub use self::restore::restoration;
use self::revocations::Revocations;
pub(crate) use self::revocations::{Revocation, owner_name};
pub(crate) use self::roles::accounts::{Account, Accounts, Level};
use self::roles::reservations::{DynamicReservations, Reserved};
use self::secrets::Secrets;
pub(crate) use self::sessions::Peer;
pub(crate) use self::tasks::Task;
use self::tasks::Tasks;
pub(crate) use self::timers::Timer;
use self::timers::Timers;
pub(crate) use self::volumes::Owner;
use self::volumes::booking::VolumeBooking;
pub(crate) use self::volumes::booking::disk;
use self::volumes::needs::VolumeNeeds;
pub(crate) use self::volumes::needs::{Availability, VolumeWait};
use self::volumes::{VolumeKey, Volumes};
use crate::io::SessionId;
use crate::settings::{Protections, Settings};
use crate::table::{AccountKey, AgentKey, DemandId, FrameworkKey};

pub(crate) struct State {
    settings: Settings,
    cluster: ClusterId,
    epoch: Epoch,
    /// Set if the master was ever restored from a backup.
    restore: Option<Restore>,
    /// The time of the input that is being handled.
    now: Time,
    wall_clock: WallClock,
    sessions: HashMap<SessionId, Peer>,
    principals: Principals,
    secrets: Secrets,
    agents: Agents,
    frameworks: Frameworks,
    tasks: Tasks,
    offers: Offers,
    demands: Demands,
    accounts: Accounts,
    volumes: Volumes,
    dynamic: DynamicReservations,
    totals: Totals,
    claims: Claims,
    revocations: Revocations,
    changes: Changes,
    event_log: EventLog,
    timers: Timers,
    gate: CommitGate,
}

/// Defines a method that lends each of these fields for reading.
macro_rules! getters {
 ($($field:ident: $type:ty),* $(,)?) => {$(
        pub fn $field(&self) -> &$type {
            &self.$field
        }
    )*};
}

impl State {
    fn empty(settings: Settings, cluster: ClusterId, epoch: Epoch, now: Time) -> Self {
        Self {
            revocations: Revocations::new(settings.revocation),
            settings,
            cluster,
            epoch,
            restore: None,
            now,
            wall_clock: WallClock::default(),
            sessions: HashMap::default(),
            principals: Principals::default(),
            secrets: Secrets::default(),
            agents: Agents::default(),
            frameworks: Frameworks::default(),
            tasks: Tasks::default(),
            offers: Offers::default(),
            demands: Demands::default(),
            accounts: Accounts::default(),
            dynamic: DynamicReservations::new(),
            totals: Totals::default(),
            volumes: Volumes::default(),
            claims: Claims::default(),
            changes: Changes::default(),
            event_log: EventLog::default(),
            timers: Timers::default(),
            gate: CommitGate::default(),
        }
    }

    getters! {
        settings: Settings, cluster: ClusterId, principals: Principals, agents: Agents,
        frameworks: Frameworks, tasks: Tasks, offers: Offers, demands: Demands, accounts: Accounts,
        dynamic: DynamicReservations, totals: Totals, claims: Claims, revocations: Revocations,
        event_log: EventLog, gate: CommitGate, secrets: Secrets,
        volumes: Volumes,
    }

    pub fn now(&self) -> Time {
        self.now
    }

    pub fn epoch(&self) -> Epoch {
        self.epoch
    }

    /// Which of the rules against hoarding and starvation apply. On a real master they all do, and
    /// only the simulator switches any off.
    pub fn protections(&self) -> &Protections {
        &self.settings.simulation.protections
    }

    pub fn agent(&self, key: AgentKey) -> &Agent {
        &self.agents.rows[key]
    }

    pub fn framework(&self, key: FrameworkKey) -> &Framework {
        &self.frameworks.rows[key]
    }

    pub fn task(&self, id: &TaskId) -> &Task {
        &self.tasks.rows[id]
    }

    pub fn offer(&self, number: u64) -> &Offer {
        &self.offers.rows[&number]
    }

    pub fn demand(&self, key: DemandId) -> &DemandEntry {
        &self.demands.rows[key]
    }

    pub fn account(&self, key: AccountKey) -> &Account {
        &self.accounts[key]
    }

    /// The account that holds all roles.
    pub fn root(&self) -> AccountKey {
        self.accounts.root
    }

    /// The account and each one above it, ending with the root.
    pub fn chain(&self, account: AccountKey) -> impl Iterator<Item = AccountKey> {
        self.accounts.chain(account)
    }

    /// Whether `account` is `other`, or lies beneath it.
    pub fn is_within(&self, account: AccountKey, other: AccountKey) -> bool {
        self.accounts.is_within(account, other)
    }
}
