//! Claims: resources that are kept for one demand, on one or more agents, until its tasks fit.
//!
//! A claim has one *part* on each of its agents, and each part gathers resources for one task. When
//! all parts are complete, the allocator offers them in the same tick. Whoever opens a claim must
//! choose agents that the demand's count and constraints allow together. If one agent drops out,
//! the whole claim ends. Whatever has gathered counts toward the demand's share, and is shown as
//! "earmarked".
//!
//! The allocator opens a claim for a large demand that smaller ones keep overtaking (an *earmark*).
//! Revocation opens one for the resources that its victims will free. Both kinds gather alike.

use std::collections::BTreeMap;
use std::time::Duration;

use allot_model::Time;
use smallvec::SmallVec;

use super::State;
use super::accounting::{Allotment, Booking};
use super::changes::StateChange;
use super::demands::DemandEntry;
use super::timers::Timer;
use crate::table::{AccountKey, AgentKey, DemandId};

/// Claims are numbered in the order in which they were opened.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct ClaimId(pub u64);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ClaimKind {
    /// Waits for tasks to end by themselves. The allocator may move it or drop it.
    Earmark,
    /// Waits for the victims of a revocation.
    Revocation,
}

#[derive(Clone)]
pub(crate) struct Claim {
    pub demand: DemandId,
    /// The agents. Each holds its [`ClaimPart`].
    pub parts: SmallVec<[AgentKey; 1]>,
    /// The claim is given up if it is not complete by then.
    pub start_by: Option<Time>,
    pub kind: ClaimKind,
    pub since: Time,
}

/// What a claim has gathered on one agent.
pub(crate) struct ClaimPart {
    pub claim: ClaimId,
    pub demand: DemandId,
    pub member: AccountKey,
    pub gathered: Allotment,
    /// Holds `gathered` while the claim is lifted.
    lifted: Allotment,
}

#[derive(Default)]
pub(crate) struct Claims {
    rows: BTreeMap<ClaimId, Claim>,
    opened: u64,
}

impl Claims {
    pub fn get(&self, id: ClaimId) -> Option<&Claim> {
        self.rows.get(&id)
    }

    /// The oldest first.
    pub fn iter(&self) -> impl Iterator<Item = (ClaimId, &Claim)> {
        self.rows.iter().map(|(&id, claim)| (id, claim))
    }

    /// The demand's claims of one kind, the oldest first.
    pub fn of(&self, demand: &DemandEntry, kind: ClaimKind) -> Vec<ClaimId> {
        demand.claims.iter().copied().filter(|id| self.rows[id].kind == kind).collect()
    }

    pub(super) fn postpone(&mut self, span: Duration) {
        for at in self.rows.values_mut().filter_map(|claim| claim.start_by.as_mut()) {
            *at = *at + span;
        }
    }
}

impl State {
    /// The demand must be waiting, and each agent open and in no other claim.
    pub fn open_claim(
        &mut self,
        demand: DemandId,
        agents: &[AgentKey],
        kind: ClaimKind,
    ) -> ClaimId {
        self.claims.opened += 1;
        let id = ClaimId(self.claims.opened);
        let row = &mut self.demands.rows[demand];
        row.claims.push(id);
        for &agent in agents {
            let part = ClaimPart {
                claim: id,
                demand,
                member: row.member,
                gathered: Allotment::default(),
                lifted: Allotment::default(),
            };
            self.agents.rows[agent].claimed = Some(Box::new(part));
        }
        self.claims.rows.insert(
            id,
            Claim { demand, parts: agents.into(), start_by: None, kind, since: self.now },
        );
        self.record(StateChange::ClaimOpened(demand, id));
        id
    }

    pub fn set_start_by(&mut self, id: ClaimId, at: Time) {
        if let Some(claim) = self.claims.rows.get_mut(&id) {
            claim.start_by = Some(at);
            self.timers.set(Timer::StartBy(id), at);
        }
    }

    /// Adds free resources to the claim's part on the agent.
    pub fn add_to_claim(&mut self, agent: AgentKey, more: &Allotment) {
        let Some(part) = &mut self.agents.rows[agent].claimed else { return };
        part.gathered.resources += &more.resources;
        part.gathered.uncharged += &more.uncharged;
        let member = part.member;
        self.book(Booking::Claim, agent, member, more);
    }

    /// Frees all but `kept` of what has gathered on the agent.
    pub fn shrink_claim(&mut self, agent: AgentKey, kept: Allotment) {
        let Some(part) = &mut self.agents.rows[agent].claimed else { return };
        let old = std::mem::take(&mut part.gathered);
        let member = part.member;
        self.unbook(Booking::Claim, agent, member, &old);
        self.add_to_claim(agent, &kept);
        self.resources_returned(agent, member);
    }

    /// Takes what has gathered out of the sums, or puts it back. This lets the allocator find out
    /// what dropping the claim would allow.
    pub fn lift_claim(&mut self, id: ClaimId, lifted: bool) {
        for agent in self.claims.rows[&id].parts.clone() {
            let Some(part) = &mut self.agents.rows[agent].claimed else { continue };
            let allotment = if lifted { &part.gathered } else { &part.lifted }.clone();
            let member = part.member;
            std::mem::swap(&mut part.gathered, &mut part.lifted);
            if lifted {
                self.unbook(Booking::Claim, agent, member, &allotment);
            } else {
                self.book(Booking::Claim, agent, member, &allotment);
            }
        }
    }

    /// Frees all parts, and ends any revocation on their agents. `outcome` is `Ok` if the demand is
    /// about to be offered the resources, and otherwise says why not.
    pub fn end_claim(&mut self, id: ClaimId, outcome: Result<(), &str>) {
        let Some(claim) = self.claims.rows.remove(&id) else { return };
        self.timers.cancel(Timer::StartBy(id));
        self.demands.rows[claim.demand].claims.retain(|&other| other != id);
        self.record(StateChange::ClaimEnded(claim.demand, id));
        for agent in claim.parts {
            let Some(part) = self.agents.rows[agent].claimed.take() else { continue };
            self.unbook(Booking::Claim, agent, part.member, &part.gathered);
            self.timers.cancel(Timer::Stall(agent));
            self.end_revocation(agent, outcome);
            self.resources_returned(agent, part.member);
        }
    }

    pub fn drop_claim(&mut self, id: ClaimId) {
        self.end_claim(
            id,
            Err("its claimant has left, fits elsewhere, or can no longer use the agent"),
        );
    }

    pub(super) fn drop_claim_on(&mut self, agent: AgentKey) {
        if let Some(part) = &self.agents.rows[agent].claimed {
            self.drop_claim(part.claim);
        }
    }

    pub(super) fn drop_claims_of(&mut self, demand: DemandId) {
        while let Some(&id) = self.demands.rows[demand].claims.last() {
            self.drop_claim(id);
        }
    }

    pub fn drop_earmarks_of(&mut self, demand: DemandId) {
        for id in self.claims.of(&self.demands.rows[demand], ClaimKind::Earmark) {
            self.drop_claim(id);
        }
    }

    pub(super) fn drop_claims_where(&mut self, applies: impl Fn(&Self, &Claim) -> bool) {
        let matching = self.claims.iter().filter(|(_, claim)| applies(self, claim));
        for id in matching.map(|(id, _)| id).collect::<Vec<_>>() {
            self.drop_claim(id);
        }
    }
}
