//! Adding a framework, and its connection coming and going.

use std::collections::BTreeSet;
use std::sync::Arc;

use allot_model::records::{FrameworkRecord, Record};
use allot_model::scheduler::{Event, Subscribe, Subscribed};
use allot_model::{FrameworkId, Grant};

use crate::io::SessionId;
use crate::state::{Peer, State, Timer};
use crate::table::FrameworkKey;

impl State {
    /// Adds a framework that is subscribing. [`Self::connect_framework`] stores it.
    pub fn add_framework(&mut self, call: Subscribe) -> FrameworkKey {
        self.frameworks.added += 1;
        self.frameworks.add(FrameworkRecord {
            id: FrameworkId::numbered(self.epoch, self.frameworks.added),
            info: call.info,
            instance: call.instance,
            removed: false,
            principal: None,
        })
    }

    /// Adds a framework that existed before this master started, and waits for it to connect.
    pub fn await_framework(&mut self, record: FrameworkRecord) -> FrameworkKey {
        let timeout = record.info.failover_timeout.max(self.settings.agent_timeout);
        let is_awaited = !record.removed;
        self.principals.change(record.principal.as_ref(), |it| it.frameworks += 1);
        let framework = self.frameworks.add(record);
        if is_awaited {
            self.timers.set(Timer::Failover(framework), self.now + timeout);
        }
        framework
    }

    pub fn store_framework(&mut self, framework: FrameworkKey) {
        let row = &mut self.frameworks.rows[framework];
        self.gate.put(Record::Framework(row.record.clone()));
        row.durable_at = self.gate.written();
    }

    /// Takes the description and instance of a new subscriber. Returns whether they differ.
    pub fn update_framework(&mut self, framework: FrameworkKey, call: Subscribe) -> bool {
        let record = &mut self.frameworks.rows[framework].record;
        let changed = record.info != call.info || record.instance != call.instance;
        record.info = call.info;
        record.instance = call.instance;
        if changed {
            self.close_former_members(framework);
        }
        changed
    }

    /// Closes the accounts in roles that the framework has left, unless tasks are charged there.
    fn close_former_members(&mut self, framework: FrameworkKey) {
        let row = &mut self.frameworks.rows[framework];
        let charged = row.tasks.iter().map(|id| &self.tasks.rows[id].record.role);
        let kept: BTreeSet<_> = charged.chain(&row.record.info.roles).collect();
        let former = row.members.iter().filter(|(role, _)| !kept.contains(role));
        let former = former.map(|(_, &member)| member).collect();
        row.members.retain(|role, _| kept.contains(role));
        self.close_members(framework, &former);
    }

    /// `changed` says whether the framework's record has to be stored.
    pub fn connect_framework(
        &mut self,
        framework: FrameworkKey,
        session: SessionId,
        grant: Option<Arc<Grant>>,
        changed: bool,
    ) {
        if self.give_owner(framework, grant.as_ref().map(|it| it.principal.clone())) || changed {
            self.store_framework(framework);
        }
        for role in self.frameworks.rows[framework].record.info.roles.clone() {
            self.open_member(framework, &role);
        }
        let row = &mut self.frameworks.rows[framework];
        row.grant = grant;
        row.session = Some(session);
        self.frameworks.joining.insert((row.durable_at, session));
        self.frameworks.connected += 1;
        self.sessions.insert(session, Peer::Framework(framework));
        self.timers.cancel(Timer::Failover(framework));
    }

    /// The next framework that awaits `Subscribed` and whose record is durable. A framework must
    /// not learn its id before a restarted master would know that id too.
    pub fn next_durable_subscriber(&mut self) -> Option<FrameworkKey> {
        while let Some(&(durable_at, session)) = self.frameworks.joining.first()
            && self.gate.is_durable(durable_at)
        {
            self.frameworks.joining.pop_first();
            if let Some(framework) = self.framework_on(session) {
                return Some(framework);
            }
        }
        None
    }

    pub fn confirm_subscription(&mut self, framework: FrameworkKey) {
        let row = &mut self.frameworks.rows[framework];
        row.is_subscribed = true;
        let tasks: Vec<_> = row.tasks.iter().cloned().collect();
        let subscribed = Subscribed {
            framework: row.record.id.clone(),
            notes: row.notes.clone(),
            cluster: self.cluster.clone(),
            epoch: self.epoch,
            heartbeat_interval: self.settings.heartbeat_interval(),
        };
        self.tell(framework, Event::Subscribed(subscribed));
        tasks.iter().for_each(|id| self.send_update(id));
        self.review_demands_of(framework);

        self.log_framework(framework, "connected");
    }

    /// Offers, demand and filters belong to the connection. Tasks and penalties do not.
    pub(in crate::state) fn disconnect_framework(&mut self, framework: FrameworkKey) {
        let row = &mut self.frameworks.rows[framework];
        row.session = None;
        row.is_subscribed = false;
        self.frameworks.connected -= 1;
        self.timers.set(Timer::Failover(framework), self.now + row.record.info.failover_timeout);
        while let Some(&offer) = self.frameworks.rows[framework].offers.first() {
            let unused = self.close_offer(offer);
            self.penalise(&unused);
        }
        self.withdraw_demands_of(framework);
        self.log_framework(framework, "disconnected");
        self.drop_filters(framework, |_| true);
    }
}
