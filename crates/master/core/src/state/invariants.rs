//! The rules that hold after every input. They are checked by summing everything from scratch,
//! because a cached total cannot vouch for itself.

use std::collections::BTreeMap;

use allot_model::{Quantities, Resources};

use super::accounting::Totals;
use super::claims::ClaimKind;
use super::sessions::Peer;
use super::timers::Timer;
use super::{State, attributes_of};
use crate::table::AccountKey;

/// A rule that does not hold, which is a bug in the core.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Violation(pub(crate) String);

macro_rules! ensure {
    ($holds:expr, $($message:tt)+) => {
        if !$holds {
            return Err(Violation(format!($($message)+)));
        }
    };
}

const USED: usize = 0;

const OFFERED: usize = 1;

const EARMARKED: usize = 2;

const IDLE_RESERVED: usize = 3;

const UNCHARGED: usize = 4;

type Parts = [Quantities; 5];

type Sums = BTreeMap<AccountKey, Parts>;

impl State {
    /// Checks the whole state. It takes time in proportion to the cluster, so it is for tests and
    /// simulations.
    pub fn check_invariants(&self) -> Result<(), Violation> {
        let sums = self.check_agents()?;
        self.check_accounts(&sums)?;
        self.check_tasks()?;
        self.check_offers()?;
        self.check_domains()?;
        self.check_claims()?;
        self.check_volumes()?;
        self.check_sessions()
    }

    fn check_agents(&self) -> Result<Sums, Violation> {
        let mut totals = Totals::default();
        let mut sums = Sums::new();
        for (key, agent) in self.agents.rows.iter() {
            let host = &agent.info.hostname;
            let mut left =
                if agent.counted { agent.info.resources.clone() } else { Resources::default() };
            totals.total += left.amounts();
            let mut own = Parts::default();
            let used = agent.allocations.values().map(|it| (USED, it.member, &it.booked));
            let used =
                used.chain(agent.volumes.values().map(|it| (USED, Some(it.role), &it.booked)));
            let offered =
                self.offers_on(agent).map(|(_, it)| (OFFERED, Some(it.member), &it.resources));
            let earmarked =
                agent.claimed.iter().map(|it| (EARMARKED, Some(it.member), &it.gathered.resources));
            for (part, member, slice) in used.chain(offered).chain(earmarked) {
                ensure!(slice.fits_within(&left), "{host}: {slice} is promised twice");
                left -= slice;
                own[part] += slice.amounts();
                for account in member.into_iter().flat_map(|member| self.accounts.chain(member)) {
                    sums.entry(account).or_default()[part] += slice.amounts();
                }
            }
            let mut unreserved = left.amounts().clone();
            for (reserved, idle) in
                agent.reserved.iter().zip(self.idle_reservations(agent, |_| false))
            {
                unreserved = unreserved.beyond(&idle);
                for account in self.accounts.chain(reserved.role) {
                    sums.entry(account).or_default()[IDLE_RESERVED] += &idle;
                }
            }
            let mut overhead = Quantities::default();
            agent
                .allocations
                .values()
                .for_each(|allocation| overhead += &allocation.booked_overhead());
            ensure!(overhead == agent.overhead, "{host}: its overhead has drifted");
            totals.overhead += &overhead;
            let mut overcommitted = Quantities::default();
            let allocations = agent.allocations.values().filter(|_| agent.counted);
            allocations.for_each(|allocation| overcommitted += &allocation.overcommitted);
            ensure!(overcommitted == agent.overcommitted, "{host}: its overcommitment has drifted");
            totals.overcommitted += &overcommitted;
            let tasks =
                agent.allocations.values().filter_map(|it| Some((it.member?, it.uncharged())));
            let offers = self.offers_on(agent).map(|(_, it)| (it.member, it.uncharged.clone()));
            let earmark = agent.claimed.iter().map(|it| (it.member, it.gathered.uncharged.clone()));
            for (member, uncharged) in tasks.chain(offers).chain(earmark) {
                self.accounts
                    .chain(member)
                    .for_each(|it| sums.entry(it).or_default()[UNCHARGED] += &uncharged);
            }
            let mut rescindable = Quantities::default();
            self.offers_on(agent)
                .filter(|(_, it)| it.rescindable)
                .for_each(|(_, it)| rescindable += it.resources.amounts());
            let slots: u64 = self.offers_on(agent).flat_map(|(_, it)| it.slots.values()).sum();
            ensure!(left == agent.free, "{host}: {left} is left, and {} is free", agent.free);
            let cached = (&agent.used, &agent.offered, &agent.rescindable, agent.slots);
            ensure!(
                cached == (&own[USED], &own[OFFERED], &rescindable, slots),
                "{host}: its sums have drifted"
            );
            let is_short = agent.allocations.values().any(|h| !h.needs.fits_within(&h.booked));
            ensure!(agent.overbooked == (is_short && agent.counted), "{host}: a task is short");
            let is_promised = !agent.offers.is_empty() || agent.claimed.is_some();
            ensure!(agent.is_open() || !is_promised, "{host}: promised while away");

            if let Some(revocation) = self.revocations.by_agent.get(&key) {
                let gathers_for = agent.claimed.as_ref().map(|earmark| earmark.demand);
                ensure!(
                    gathers_for == revocation.demand,
                    "{host}: a revocation's room is not kept for it"
                );
            }
            totals.used += &own[USED];
            totals.offered += &own[OFFERED];
            totals.earmarked += &own[EARMARKED];
            totals.free += left.amounts();
            if agent.is_open() {
                totals.spare += &unreserved;
            } else if agent.is_closed() {
                totals.closed.all += left.amounts();
                totals.closed.unreserved += &unreserved;
            }
        }
        ensure!(totals == self.totals, "the totals are {:?}, and sum to {totals:?}", self.totals);
        Ok(sums)
    }

    fn check_accounts(&self, sums: &Sums) -> Result<(), Violation> {
        for (key, account) in self.accounts.iter() {
            let role = &account.role;
            let parts = sums.get(&key).cloned().unwrap_or_default();
            let charged = [
                &account.used,
                &account.offered(),
                &account.earmarked,
                &account.idle_reserved,
                &account.uncharged,
            ];
            ensure!(
                charged == parts.each_ref(),
                "{role} is charged {charged:?}, and holds {parts:?}"
            );
            ensure!(
                account.at_risk.values().sum::<u32>() == account.tasks_on.values().sum::<u32>(),
                "the tasks of {role} by age have drifted"
            );
            let [
                mut unmet,
                mut protected,
                mut active_weights,
                mut waiting_weight,
                mut satisfied_use,
            ] = <[Quantities; 5]>::default();
            for child in account.children.iter().map(|&child| &self.accounts[child]) {
                unmet += &child.compute_unmet();
                protected += &child.compute_protected();
                active_weights += &child.compute_active_weight();
                waiting_weight += &child.compute_waiting_weight();
                satisfied_use += &child.compute_satisfied_use();
            }
            ensure!(
                (&protected, &active_weights)
                    == (&account.children_protected, &account.children_active_weight)
                    && (&waiting_weight, &satisfied_use)
                        == (&account.children_waiting_weight, &account.children_satisfied_use),
                "the pledges or the stakes beneath {role} have drifted"
            );
            ensure!(
                unmet == account.children_unmet,
                "what is owed to the sub-roles of {role} has drifted"
            );
        }
        let limited = self.accounts.iter().filter(|(_, it)| !it.settings.limit.is_empty());
        ensure!(limited.count() == self.accounts.limited, "the count of limits has drifted");
        let members: usize = self.frameworks.rows.iter().map(|(_, row)| row.members.len()).sum();
        let leaves =
            self.accounts.iter().filter(|(_, a)| a.parent.is_some() && a.children.is_empty());
        ensure!(
            leaves.filter(|(_, a)| !a.is_pinned()).count() == members,
            "an account has outlived its use"
        );
        Ok(())
    }

    fn check_tasks(&self) -> Result<(), Violation> {
        for (id, task) in &self.tasks.rows {
            ensure!(task.agent.is_none() == task.state().is_ended(), "{id}: held after its end");
            ensure!(
                task.framework.is_none() == task.is_fully_acknowledged(),
                "{id}: tracked though settled"
            );
            let is_held = |agent| self.agents.rows[agent].allocations.contains_key(id);
            ensure!(task.agent.is_none_or(is_held), "{id}: alive, and holds nothing");
            let is_listed = |framework| self.frameworks.rows[framework].tasks.contains(id);
            ensure!(task.framework.is_none_or(is_listed), "{id}: unknown to its framework");
            let sequences = task.progress.unacknowledged.iter().map(|status| status.sequence);
            ensure!(sequences.is_sorted_by(|a, b| a < b), "{id}: its updates are out of order");
        }
        let planned = self.tasks.rows.iter().filter_map(|(id, task)| Some((task.resend?, id)));
        let planned: BTreeMap<_, _> = planned.collect();
        ensure!(self.timers.is_set(Timer::Resend) != planned.is_empty(), "a resend has no timer");
        ensure!(self.tasks.resends.iter().eq(planned), "the resends have drifted");
        let live = self.tasks.rows.values().filter(|task| task.agent.is_some()).count();
        let on_agents: usize = self.agents.rows.iter().map(|(_, a)| a.live_tasks().count()).sum();
        let of_frameworks: u64 = self.frameworks.rows.iter().map(|(_, f)| f.live_tasks).sum();
        ensure!(
            [on_agents as u64, of_frameworks, self.tasks.live] == [live as u64; 3],
            "the counts of live tasks disagree"
        );
        let mut principals = super::Principals::default();
        for (_, row) in self.frameworks.rows.iter() {
            let note_bytes: usize = row.notes.values().map(|it| it.len()).sum();
            ensure!(note_bytes == row.note_bytes, "the size of the notes has drifted");
            principals.change(row.record.principal.as_ref(), |it| {
                it.frameworks += 1;
                it.live_tasks += row.live_tasks;
            });
        }
        ensure!(principals.usage == self.principals.usage, "the principals' counts are wrong");
        let tracked: usize = self.frameworks.rows.iter().map(|(_, f)| f.tasks.len()).sum();
        let history = self.tasks.history.len();
        ensure!(
            tracked + history == self.tasks.rows.len(),
            "a task is neither tracked nor history"
        );
        ensure!(history <= self.settings.task_history, "history is past its bound");
        Ok(())
    }

    fn check_offers(&self) -> Result<(), Violation> {
        let mut slots = BTreeMap::new();
        for (number, offer) in &self.offers.rows {
            let framework = &self.frameworks.rows[offer.framework];
            ensure!(
                framework.is_subscribed && framework.offers.contains(number),
                "offer {number}: astray"
            );
            let listed = self.agents.rows[offer.agent].offers.get(&offer.member);
            ensure!(listed == Some(number), "offer {number}: a second for its agent and role");
            for (&demand, &count) in offer.slots.iter() {
                ensure!(
                    self.demands.rows.get(demand).is_some(),
                    "offer {number}: outlived its demand"
                );
                *slots.entry(demand).or_default() += count;
            }
        }
        for (key, demand) in self.demands.rows.iter() {
            let name = &demand.spec.key;
            ensure!(
                demand.offered == slots.get(&key).copied().unwrap_or(0),
                "{name}: slots drifted"
            );
            ensure!(demand.offered <= demand.spec.count, "{name}: offered more than it wants");
            ensure!(
                demand.constraints.placed == self.count_placed_from_scratch(key),
                "{name}: its count by attribute drifted"
            );
        }
        let counts: u64 =
            self.demands.rows.iter().filter(|(_, it)| !it.open).map(|(_, it)| it.spec.count).sum();
        ensure!(counts == self.demands.tasks, "the count of waiting tasks has drifted");
        Ok(())
    }

    fn check_domains(&self) -> Result<(), Violation> {
        let domains = &self.agents.domains;
        // Each domain's agents, how many agents have it as an attribute, and how often it is named.
        let mut due = BTreeMap::<_, (Vec<_>, usize, usize)>::new();
        for (key, agent) in self.agents.rows.iter() {
            for (name, value) in attributes_of(&agent.info) {
                let attribute = domains.find(None, name);
                let domain = attribute.map(|it| agent.location.domain(it));
                let is_right = domain.is_some() && domain == domains.find(attribute, value);
                ensure!(is_right, "{}: its address lacks {name}:{value}", agent.info.hostname);
                due.entry(attribute).or_default().1 += 1;
                due.entry(domain).or_default().0.push(key);
            }
        }
        for (_, demand) in self.demands.rows.iter() {
            demand
                .constraints
                .named()
                .for_each(|domain| due.entry(Some(domain)).or_default().2 += 1);
        }
        for (key, domain) in domains.iter() {
            let counts = (domain.agents.clone(), domain.agents_with_it, domain.named_by);
            ensure!(due.remove(&Some(key)) == Some(counts), "a site has drifted, or is unused");
        }
        ensure!(due.is_empty(), "a site that is in use was forgotten");
        Ok(())
    }

    fn check_sessions(&self) -> Result<(), Violation> {
        let agents =
            self.agents.rows.iter().filter_map(|(k, a)| Some((a.session?, Peer::Agent(k))));
        let frameworks = self.frameworks.rows.iter();
        let frameworks = frameworks.filter_map(|(k, f)| Some((f.session?, Peer::Framework(k))));
        let expected: BTreeMap<_, _> = agents.chain(frameworks).collect();
        let open = self.sessions.iter().filter(|(_, peer)| **peer != Peer::Leaving);
        let open: BTreeMap<_, _> = open.map(|(&session, &peer)| (session, peer)).collect();
        ensure!(open == expected, "the sessions are {open:?}, not {expected:?}");
        let connected = self.agents.connected + self.frameworks.connected;
        ensure!(connected == expected.len() as u64, "the count of connections has drifted");
        Ok(())
    }

    fn check_claims(&self) -> Result<(), Violation> {
        let mut parts = 0;
        for (id, claim) in self.claims.iter() {
            let demand = self.demands.waiting(claim.demand);
            ensure!(
                demand.is_some_and(|it| !it.open && it.claims.contains(&id)),
                "{id:?} has outlived its demand"
            );
            ensure!(
                claim.start_by.is_some() == self.timers.is_set(Timer::StartBy(id)),
                "{id:?}: its deadline and its timer disagree"
            );
            for agent in &claim.parts {
                let part = self.agents.rows[*agent].claimed.as_ref();
                ensure!(
                    part.is_some_and(|it| it.claim == id && it.demand == claim.demand),
                    "{id:?} lacks a part"
                );
                let has_revocation = self.revocations.by_agent.contains_key(agent);
                ensure!(
                    has_revocation == (claim.kind == ClaimKind::Revocation),
                    "{id:?} is of the wrong kind"
                );
            }
            parts += claim.parts.len();
        }
        ensure!(
            parts == self.agents.iter().filter(|(_, it)| it.claimed.is_some()).count(),
            "a part has outlived its claim"
        );
        Ok(())
    }
}
