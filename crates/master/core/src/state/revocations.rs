//! The revocations in progress, at most one on each agent, and their stored records.
//!
//! The `revocation` module decides when one begins and when its victims are killed. A revocation
//! ends with its claim, whatever ends that.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use allot_model::records::{Record, RecordKey, RevocationRecord, TaskRecord, Victim};
use allot_model::scheduler::Event;
use allot_model::{
    DemandKey, FrameworkName, Reason, RevocationId, RevocationMode, RevocationNotice, RoleName,
};

use super::State;
use super::changes::WaitChange;
use super::claims::{ClaimId, ClaimKind};
use super::timers::Timer;
use crate::table::{AgentKey, DemandId, FrameworkKey};
use crate::views::ClusterEvent;

/// The first suspension of a framework. Each further one is twice as long, up to about a day.
const FIRST_SUSPENSION: Duration = Duration::from_secs(300);
const DOUBLINGS: u32 = 8;

pub(crate) struct Revocation {
    pub record: RevocationRecord,
    /// `None` after a restart of the master, until the agent and the demand are both back. Until
    /// then there is no claim, and the agent is offered to nobody.
    pub demand: Option<DemandId>,
    /// The count of changes at which its record is durable.
    pub durable_at: u64,
}

/// Who a claim is for, in the words that people know it by. Every listing shows these names too.
pub(crate) struct Claimant {
    /// `job NAME`, or else the framework's name.
    pub name: String,
    /// `None` while its demand is not declared.
    role: Option<RoleName>,
}

impl Claimant {
    fn in_role(&self) -> String {
        self.role.as_ref().map(|role| format!(" in role {role}")).unwrap_or_default()
    }

    fn with_role(&self) -> String {
        format!("{}{}", self.name, self.in_role())
    }

    /// The words that follow "revoked".
    pub fn for_what(&self, reason: Reason) -> String {
        let name = &self.name;
        match (reason, &self.role) {
            (Reason::Guarantee, Some(role)) => format!("for the guarantee of {name}'s role {role}"),
            (Reason::Guarantee, None) => format!("for the guarantee of {name}'s role"),
            (Reason::Priority, _) => format!("for {name}'s higher priority{}", self.in_role()),
            _ => format!("for {name}'s fair share{}", self.in_role()),
        }
    }
}

/// `job NAME` for a job's task, and otherwise its framework's name.
pub(crate) fn owner_name(task: &TaskRecord) -> String {
    match task.job() {
        name if name == task.framework_name.as_str() => name.into(),
        job => format!("job {job}"),
    }
}

#[derive(Default)]
pub(crate) struct Revocations {
    pub mode: RevocationMode,
    pub by_agent: BTreeMap<AgentKey, Revocation>,
    /// The agents whose revocation has no demand yet.
    pub unclaimed: BTreeSet<AgentKey>,
    begun: u64,
}

impl Revocations {
    pub(super) fn new(mode: RevocationMode) -> Self {
        Self { mode, ..Self::default() }
    }
}

impl State {
    pub fn set_revocation_mode(&mut self, mode: RevocationMode) {
        if std::mem::replace(&mut self.revocations.mode, mode) == mode {
            return;
        }
        self.gate
            .put(Record::RevocationMode { chosen: mode, configured: self.settings.revocation });
        self.log(ClusterEvent::new("revocation", "mode", format!("revocation is now {mode}")));
        if mode != RevocationMode::On {
            self.call_off_where(|_| true, "revocation was turned off");
            if !self.are_guarantees_covered() {
                self.rescind_where(
                    |_, _, _| true,
                    "unused guarantees are no longer lent to other roles",
                );
            }
        }
        self.all_quotas_changed();
    }

    /// Begins a revocation with no victims yet, and claims the agent for the demand.
    pub fn add_revocation(&mut self, demand: DemandId, agent: AgentKey) {
        self.withdraw_from_offer(agent, "its resources are claimed by a revocation");
        let row = &self.demands.rows[demand];
        self.revocations.begun += 1;
        let record = RevocationRecord {
            id: RevocationId::numbered(self.epoch, self.revocations.begun),
            agent: self.agents.rows[agent].info.id.clone(),
            claimant: self.frameworks.rows[row.framework].record.id.clone(),
            demand: row.spec.key.clone(),
            victims: Vec::new(),
            signal_at: self.now + self.settings.notice(),
            signalled: false,
        };
        self.timers.set(Timer::Revocation(agent), record.signal_at);
        self.revocations
            .by_agent
            .insert(agent, Revocation { record, demand: Some(demand), durable_at: 0 });
        self.open_claim(demand, &[agent], ClaimKind::Revocation);
    }

    /// Stores the revocation with these victims, and returns the previous ones.
    pub fn store_victims(
        &mut self,
        agent: AgentKey,
        victims: Vec<Victim>,
        signalled: bool,
    ) -> Vec<Victim> {
        let Some(revocation) = self.revocations.by_agent.get_mut(&agent) else { return Vec::new() };
        let old = std::mem::replace(&mut revocation.record.victims, victims);
        revocation.record.signalled = signalled;
        self.gate.put(Record::Revocation(Box::new(revocation.record.clone())));
        revocation.durable_at = self.gate.written();
        old
    }

    pub(super) fn recover_revocation(&mut self, agent: AgentKey, record: RevocationRecord) {
        self.revocations.by_agent.insert(agent, Revocation { record, demand: None, durable_at: 0 });
        self.revocations.unclaimed.insert(agent);
        self.agents.rows[agent].awaits_claimant = true;
        self.timers.set(Timer::Revocation(agent), self.now + self.settings.agent_timeout);
    }

    /// Ties a stored revocation to its demand again. Returns its claim, unless the agent is closed.
    pub fn resume_revocation(&mut self, agent: AgentKey, demand: DemandId) -> Option<ClaimId> {
        self.revocations.by_agent.get_mut(&agent)?.demand = Some(demand);
        self.stop_awaiting_claimant(agent);
        if !self.agents.rows[agent].is_open() {
            self.end_revocation(agent, Err("its agent takes no tasks"));
            return None;
        }
        Some(self.open_claim(demand, &[agent], ClaimKind::Revocation))
    }

    fn stop_awaiting_claimant(&mut self, agent: AgentKey) {
        if self.revocations.unclaimed.remove(&agent) {
            self.agents.rows[agent].awaits_claimant = false;
            self.agent_freed(agent);
        }
    }

    /// Whether the victims of a revocation for this claim have been sent their signal.
    pub fn has_signalled(&self, id: ClaimId) -> bool {
        let mut parts = self.claims.get(id).into_iter().flat_map(|claim| &claim.parts);
        parts
            .any(|agent| self.revocations.by_agent.get(agent).is_some_and(|it| it.record.signalled))
    }

    /// Keeps one revocation for each task that the demand still lacks, preferring those whose
    /// victims have had their signal.
    pub fn drop_surplus_revocations(&mut self, demand: DemandId) {
        let row = &self.demands.rows[demand];
        let mut claims = self.claims.of(row, ClaimKind::Revocation);
        claims.sort_by_key(|&id| !self.has_signalled(id));
        for id in claims.into_iter().skip(row.unserved() as usize) {
            self.end_claim(id, Err("its claimant fits elsewhere, or needs less"));
        }
    }

    /// Calls off the matching revocations whose victims have not had their signal.
    fn call_off_where(&mut self, applies: impl Fn(&RevocationRecord) -> bool, why: &str) {
        let matching = self
            .revocations
            .by_agent
            .iter()
            .filter(|(_, it)| !it.record.signalled && applies(&it.record));
        for agent in matching.map(|(&agent, _)| agent).collect::<Vec<_>>() {
            self.abandon_revocation(agent, why);
        }
    }

    /// Ends the revocation and its claim.
    pub fn abandon_revocation(&mut self, agent: AgentKey, why: &str) {
        self.end_revocation(agent, Err(why));
        self.drop_claim_on(agent);
    }

    /// `outcome` is `Ok` if the claimant is about to be offered the resources.
    pub(super) fn end_revocation(&mut self, agent: AgentKey, outcome: Result<(), &str>) {
        let Some(Revocation { record, durable_at, .. }) = self.revocations.by_agent.remove(&agent)
        else {
            return;
        };
        self.timers.cancel(Timer::Revocation(agent));
        self.gate.delete(RecordKey::Revocation(record.agent.clone()));
        self.stop_awaiting_claimant(agent);
        if !record.signalled {
            for framework in self.owners(&record.victims) {
                let called_off = RevocationNotice::new(record.id.clone());
                self.tell_after(durable_at, framework, Event::Revocation(called_off));
            }
        }
        let (what, how) = match (record.signalled, outcome) {
            (true, Ok(())) => {
                ("completed", "is complete, and the resources are offered".to_string())
            }
            (true, Err(why)) => ("unclaimed", format!("has ended without an offer: {why}")),
            (false, Ok(())) => {
                ("called_off", "is called off: enough came free without it".to_string())
            }
            (false, Err(why)) => ("called_off", format!("is called off: {why}")),
        };
        let claimant = self.claimant_name(&record);
        let hostname = self.agents.rows[agent].info.hostname.clone();
        let name = self.claimant_of(&record);
        let name = name.map_or_else(|| record.claimant.to_string(), |it| it.with_role());
        let message = format!("revocation {} on {hostname} for {name} {how}", record.id);
        let event = ClusterEvent::new("revocation", what, message);
        self.log(ClusterEvent { claimant, hostname: Some(hostname), ..event });
    }

    pub fn owners(&self, victims: &[Victim]) -> BTreeSet<FrameworkKey> {
        let live = victims
            .iter()
            .filter_map(|victim| self.tasks.rows.get(&victim.task))
            .filter(|it| it.agent.is_some());
        live.filter_map(|task| task.framework).collect()
    }

    /// The framework's demand with this key, which need not be declared any more.
    pub fn claimant(&self, framework: FrameworkKey, key: &DemandKey) -> Claimant {
        let row = &self.frameworks.rows[framework];
        let name = &row.record.info.name;
        let demand = row.demands.get(key).and_then(|&it| self.demands.rows.get(it));
        Claimant {
            name: key.job(name).map_or_else(|| name.to_string(), |job| format!("job {job}")),
            role: demand.map(|it| self.accounts[it.member].role.clone()),
        }
    }

    pub fn claimant_of(&self, record: &RevocationRecord) -> Option<Claimant> {
        Some(self.claimant(*self.frameworks.by_id.get(&record.claimant)?, &record.demand))
    }

    fn claimant_name(&self, record: &RevocationRecord) -> Option<FrameworkName> {
        let framework = *self.frameworks.by_id.get(&record.claimant)?;
        Some(self.frameworks.rows[framework].record.info.name.clone())
    }

    /// Stops revoking for a framework for a while, because it left unused an offer for which tasks
    /// had been killed.
    pub(super) fn suspend_revocations(&mut self, framework: FrameworkKey) {
        let row = &mut self.frameworks.rows[framework];
        if row.suspension.is_none_or(|(until, _)| until <= self.now) {
            let times = row.suspension.map_or(0, |it| it.1 + 1).min(DOUBLINGS);
            row.suspension = Some((self.now + FIRST_SUSPENSION * (1 << times), times));
        }
        let claimant = row.record.id.clone();
        self.call_off_where(
            |it| it.claimant == claimant,
            "its claimant did not use an earlier revocation",
        );
        self.suspension_changed(framework);
    }

    /// A launch shows that the framework uses what it is offered.
    pub(super) fn lift_suspension(&mut self, framework: FrameworkKey) {
        if self.frameworks.rows[framework].suspension.take().is_some() {
            self.suspension_changed(framework);
        }
    }

    fn suspension_changed(&mut self, framework: FrameworkKey) {
        let demands = self.frameworks.rows[framework].demands.values();
        self.changes.waits.extend(demands.map(|&demand| (demand, WaitChange::Began)));
    }
}
