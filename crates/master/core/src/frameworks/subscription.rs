//! A framework's connections: adding it, taking it over, resuming, and losing touch.

use std::collections::BTreeSet;

use allot_model::records::{FrameworkRecord, Record};
use allot_model::scheduler::{Claim, Event, Subscribe, Subscribed};
use allot_model::{FrameworkId, Refusal, RefusalKind};

use crate::core::Peer;
use crate::restore::any_instance;
use crate::table::FrameworkKey;
use crate::timers::Timer;
use crate::{Core, SessionId};

/// Frameworks at one time, connected or not.
const FRAMEWORKS: usize = 100_000;

fn superseded(record: &FrameworkRecord) -> Refusal {
    let name = &record.info.name;
    Refusal::new(
        RefusalKind::Superseded,
        format!("a newer instance has taken over framework {name}"),
    )
}

impl Core {
    pub(crate) fn subscribe(&mut self, session: SessionId, call: Subscribe) -> Result<(), Refusal> {
        self.check_not_reconciling()?;
        let grant = self.principals.grants.remove(&session);
        grant.iter().try_for_each(|grant| self.check_subscriber(grant, &call))?;
        let principal = grant.as_ref().map(|it| it.principal.clone());
        if let Claim::Resume(id) = &call.claim
            && self.is_adopting()
        {
            self.adopt_framework(id, call.info.clone(), principal.clone());
        }
        let (framework, changed) = match self.claimed_framework(&call)? {
            Some(framework) => (framework, self.take_over(framework, call)),
            None => (self.add_framework(call)?, true),
        };
        let changed = self.give_owner(framework, principal) || changed;
        self.frameworks.rows[framework].grant = grant;
        for role in self.frameworks.rows[framework].record.info.roles.clone() {
            self.member(framework, &role);
        }
        let row = &mut self.frameworks.rows[framework];
        if changed {
            self.gate.put(Record::Framework(row.record.clone()));
            row.durable_at = self.gate.written();
        }
        row.session = Some(session);
        self.frameworks.joining.insert((row.durable_at, session));
        self.frameworks.connected += 1;
        self.sessions.insert(session, Peer::Framework(framework));
        self.timers.cancel(Timer::Failover(framework));
        self.confirm_durable_subscriptions();
        Ok(())
    }

    fn claimed_framework(&self, call: &Subscribe) -> Result<Option<FrameworkKey>, Refusal> {
        let name = &call.info.name;
        let holder =
            self.frameworks.by_name.get(name).map(|&key| (key, &self.frameworks.rows[key]));
        let is_same_instance = holder.is_some_and(|(_, row)| row.record.instance == call.instance);
        match (&call.claim, holder) {
            (Claim::Resume(id), Some((_, row)))
                if row.record.id == *id
                    && !is_same_instance
                    && row.record.instance != any_instance() =>
            {
                Err(superseded(&row.record))
            }
            (Claim::Resume(id), _) if holder.is_none_or(|(_, row)| row.record.id != *id) => {
                Err(Refusal::new(
                    RefusalKind::NotFound,
                    format!(
                        "framework {name} ({id}) was torn down, or stayed away longer than its \
                         failover timeout"
                    ),
                ))
            }
            (Claim::Successor(key), _)
                if holder.is_none_or(|(_, row)| !row.notes.contains_key(key)) =>
            {
                let message = format!("there is no framework named {name} with the note {key}");
                Err(Refusal::new(RefusalKind::NotFound, message))
            }
            (Claim::Exclusive, Some(_)) if !is_same_instance => Err(Refusal::new(
                RefusalKind::Taken,
                format!("a framework named {name} exists; choose another name, or tear it down"),
            )),
            _ => Ok(holder.map(|(key, _)| key)),
        }
    }

    pub(crate) fn check_framework_limit(&self) -> Result<(), Refusal> {
        if self.frameworks.rows.len() >= FRAMEWORKS {
            let message = format!("the cluster has its limit of {FRAMEWORKS} frameworks");
            return Err(Refusal::new(RefusalKind::Busy, message));
        }
        Ok(())
    }

    fn add_framework(&mut self, call: Subscribe) -> Result<FrameworkKey, Refusal> {
        self.check_framework_limit()?;
        self.frameworks.added += 1;
        Ok(self.frameworks.add(FrameworkRecord {
            id: FrameworkId::numbered(self.epoch, self.frameworks.added),
            info: call.info,
            instance: call.instance,
            removed: false,
            principal: None,
        }))
    }

    /// Fences the old connection, and says whether the record changed.
    fn take_over(&mut self, framework: FrameworkKey, call: Subscribe) -> bool {
        let row = &self.frameworks.rows[framework];
        if let Some(old) = row.session {
            // One instance's connections can arrive out of order, so this may be the one it uses.
            let refusal = match row.record.instance == call.instance {
                true => Refusal::new(RefusalKind::Busy, "this instance has connected again"),
                false => superseded(&row.record),
            };
            self.close(old, refusal);
        }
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

    /// A framework learns its id only once a restarted master would know it too.
    pub(crate) fn confirm_durable_subscriptions(&mut self) {
        while let Some(&(durable_at, session)) = self.frameworks.joining.first()
            && self.gate.is_durable(durable_at)
        {
            self.frameworks.joining.pop_first();
            if let Some(&Peer::Framework(framework)) = self.sessions.get(&session) {
                self.confirm_subscription(framework);
            }
        }
    }

    fn confirm_subscription(&mut self, framework: FrameworkKey) {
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
        self.repeat_notices(framework);
        self.log_framework(framework, "connected");
    }

    /// Offers, demand and filters belong to the connection. Tasks and penalties do not.
    pub(crate) fn disconnect_framework(&mut self, framework: FrameworkKey) {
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
