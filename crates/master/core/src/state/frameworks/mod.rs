//! The frameworks that the master knows, and what belongs to each.

mod connection;
mod notes;
mod removal;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use allot_model::records::FrameworkRecord;
use allot_model::{
    DemandKey, FrameworkId, FrameworkName, NoteKey, Quantities, RoleName, TaskId, Time,
};

use super::{FailureHistory, State};
use crate::io::SessionId;
use crate::small_map::SmallMap;
use crate::table::{AccountKey, AgentKey, DemandId, FrameworkKey, Table};

pub(crate) struct Framework {
    pub record: FrameworkRecord,
    /// The count of changes at which its record is durable.
    pub durable_at: u64,
    pub session: Option<SessionId>,
    /// The grant of the token with which it last subscribed.
    pub grant: Option<Arc<allot_model::Grant>>,
    /// Whether the session has been sent `Subscribed`. Until then it gets no offers.
    pub is_subscribed: bool,
    /// Its account in each role that it has or in which it has tasks.
    pub members: SmallMap<RoleName, AccountKey>,
    pub demands: SmallMap<DemandKey, DemandId>,
    /// Where its tasks have failed, by the key that they were launched under.
    pub failures: BTreeMap<DemandKey, FailureHistory>,
    /// The members that take open offers.
    pub open: BTreeMap<AccountKey, DemandId>,
    /// What each member's last task needed.
    pub last_shapes: SmallMap<AccountKey, Quantities>,
    pub offers: BTreeSet<u64>,
    /// Its latest offers that were rescinded unused, with when each was made.
    pub expired: BTreeMap<u64, Time>,
    /// The hold that its late accepts have shown it to need.
    pub earned_hold: Duration,
    /// When the master was last behind with reading its calls.
    pub kept_waiting_at: Time,
    /// Until when nothing is revoked for it, and how often in a row it has wasted a revocation.
    pub suspension: Option<(Time, u32)>,
    pub offer_filters: BTreeSet<(AccountKey, AgentKey)>,
    pub penalised_on: BTreeSet<AgentKey>,
    /// Its live tasks, and those whose end it has not acknowledged.
    pub tasks: BTreeSet<TaskId>,
    pub live_tasks: u64,
    pub notes: BTreeMap<NoteKey, Arc<[u8]>>,
    /// The total size of the notes' values.
    pub note_bytes: usize,
    /// The latest kills that named no known task, in case their launches are still to come.
    pub early_kills: VecDeque<TaskId>,
}

#[derive(Default)]
pub(crate) struct Frameworks {
    pub rows: Table<FrameworkKey, Framework>,
    pub by_id: BTreeMap<FrameworkId, FrameworkKey>,
    /// Leaves out those that are removed, whose names are free again.
    pub by_name: BTreeMap<FrameworkName, FrameworkKey>,
    pub connected: u64,
    /// No framework is removed before this, since its absence may be the master's fault.
    pub timeouts_paused_until: Time,
    /// Frameworks added in this epoch.
    added: u64,
    /// Sessions that wait for their framework's record to be durable, by `durable_at`.
    joining: BTreeSet<(u64, SessionId)>,
}

impl Frameworks {
    pub fn iter(&self) -> impl Iterator<Item = (FrameworkKey, &Framework)> {
        self.rows.iter()
    }

    pub fn len(&self) -> usize {
        self.rows.len()
    }

    pub fn add(&mut self, record: FrameworkRecord) -> FrameworkKey {
        let key = self.rows.insert(Framework {
            record: record.clone(),
            durable_at: 0,
            session: None,
            grant: None,
            is_subscribed: false,
            members: SmallMap::default(),
            demands: SmallMap::default(),
            failures: BTreeMap::new(),
            open: BTreeMap::new(),
            last_shapes: SmallMap::default(),
            offers: BTreeSet::new(),
            expired: BTreeMap::new(),
            earned_hold: Duration::ZERO,
            kept_waiting_at: Time::default(),
            suspension: None,
            offer_filters: BTreeSet::new(),
            penalised_on: BTreeSet::new(),
            tasks: BTreeSet::new(),
            live_tasks: 0,
            notes: BTreeMap::new(),
            note_bytes: 0,
            early_kills: VecDeque::new(),
        });
        self.by_id.insert(record.id, key);
        if !record.removed {
            self.by_name.insert(record.info.name, key);
        }
        key
    }
}

impl State {
    /// The framework's account in a role, which is opened if needed.
    pub fn open_member(&mut self, framework: FrameworkKey, role: &RoleName) -> AccountKey {
        let members = &mut self.frameworks.rows[framework].members;
        *members.get_or_insert_with(role, || self.accounts.open_member(role))
    }

    /// The members must hold and demand nothing, and the framework must no longer list them.
    fn close_members(&mut self, framework: FrameworkKey, members: &BTreeSet<AccountKey>) {
        self.drop_filters(framework, |member| members.contains(&member));
        for &member in members {
            self.frameworks.rows[framework].last_shapes.remove(&member);
            self.close_account(member);
        }
    }
}
