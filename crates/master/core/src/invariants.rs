//! The rules that hold after every input, checked by summing everything afresh: a cached total
//! cannot vouch for itself.

use std::collections::BTreeMap;

use allot_model::{Quantities, Resources};

use crate::Core;
use crate::books::Totals;
use crate::machine::Peer;
use crate::table::AccountKey;

/// A rule that does not hold, which is a bug in the core.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Violation(String);

macro_rules! ensure {
    ($holds:expr, $($message:tt)+) => {
        if !$holds {
            return Err(Violation(format!($($message)+)));
        }
    };
}

/// Used, then held.
type Sums = BTreeMap<AccountKey, (Quantities, Quantities)>;

impl Core {
    /// Checks the whole state. It takes time in proportion to the cluster, so it is for tests and
    /// simulations.
    pub fn check_invariants(&self) -> Result<(), Violation> {
        let sums = self.check_agents()?;
        self.check_accounts(&sums)?;
        self.check_tasks()?;
        self.check_offers()?;
        self.check_sessions()
    }

    /// Checks what holds after a tick: nothing is free while a want that may have it fits.
    pub fn check_nothing_is_left_free(&self) -> Result<(), Violation> {
        for (_, want) in self.wants.rows.iter().filter(|(_, want)| want.waiting) {
            for (key, agent) in self.agents.rows.iter().filter(|(_, a)| a.session.is_some()) {
                let (demand, host) = (&want.demand.key, &agent.info.hostname);
                ensure!(self.fit(want, key).is_err(), "demand {demand} waits, and fits on {host}");
            }
        }
        Ok(())
    }

    fn check_agents(&self) -> Result<Sums, Violation> {
        let (mut totals, mut sums) = (Totals::default(), Sums::new());
        for (_, agent) in self.agents.rows.iter() {
            let host = &agent.info.hostname;
            let mut left =
                if agent.counted { agent.info.resources.clone() } else { Resources::default() };
            totals.total += left.amounts();
            let (mut used, mut offered) = (Quantities::default(), Quantities::default());
            let held =
                agent.holdings.values().map(|holding| (holding.member, &holding.booked, true));
            let offers = agent.offers.values().map(|number| &self.offers.rows[number]);
            for (member, piece, is_used) in
                held.chain(offers.map(|o| (Some(o.member), &o.resources, false)))
            {
                ensure!(piece.fits_within(&left), "{host}: {piece} is promised twice");
                left -= piece;
                *(if is_used { &mut used } else { &mut offered }) += piece.amounts();
                for account in member.into_iter().flat_map(|member| self.accounts.chain(member)) {
                    let (used, held) = sums.entry(account).or_default();
                    *held += piece.amounts();
                    if is_used {
                        *used += piece.amounts();
                    }
                }
            }
            ensure!(left == agent.free, "{host}: {left} is left, and {} is free", agent.free);
            ensure!(
                used == agent.used && offered == agent.offered,
                "{host}: its sums have drifted"
            );
            let is_short = agent.holdings.values().any(|h| !h.needs.fits_within(&h.booked));
            ensure!(agent.overbooked == (is_short && agent.counted), "{host}: a task is short");
            ensure!(
                agent.session.is_some() || agent.offers.is_empty(),
                "{host}: offered while away"
            );
            totals.used += &used;
            totals.offered += &offered;
            totals.free += left.amounts();
        }
        ensure!(totals == self.totals, "the totals are {:?}, and sum to {totals:?}", self.totals);
        Ok(sums)
    }

    fn check_accounts(&self, sums: &Sums) -> Result<(), Violation> {
        for (key, account) in self.accounts.iter() {
            let (used, held) = sums.get(&key).cloned().unwrap_or_default();
            let role = &account.role;
            ensure!(account.used == used, "{role} is charged {}, and uses {used}", account.used);
            ensure!(account.held == held, "{role} is ranked on {}, and holds {held}", account.held);
        }
        let members: usize = self.frameworks.rows.iter().map(|(_, row)| row.members.len()).sum();
        let leaves =
            self.accounts.iter().filter(|(_, a)| a.parent.is_some() && a.children.is_empty());
        ensure!(leaves.count() == members, "an account has outlived its framework");
        Ok(())
    }

    fn check_tasks(&self) -> Result<(), Violation> {
        for (id, task) in &self.tasks.rows {
            ensure!(task.agent.is_none() == task.state().is_ended(), "{id}: held after its end");
            ensure!(task.framework.is_none() == task.is_settled(), "{id}: tracked though settled");
            let is_held = |agent| self.agents.rows[agent].holdings.contains_key(id);
            ensure!(task.agent.is_none_or(is_held), "{id}: alive, and holds nothing");
            let is_listed = |framework| self.frameworks.rows[framework].tasks.contains(id);
            ensure!(task.framework.is_none_or(is_listed), "{id}: unknown to its framework");
            let sequences = task.progress.unacknowledged.iter().map(|status| status.sequence);
            ensure!(sequences.is_sorted_by(|a, b| a < b), "{id}: its updates are out of order");
        }
        let live = self.tasks.rows.values().filter(|task| task.agent.is_some()).count();
        let on_agents: usize = self.agents.rows.iter().map(|(_, a)| a.live_tasks().count()).sum();
        let of_frameworks: u64 = self.frameworks.rows.iter().map(|(_, f)| f.live_tasks).sum();
        ensure!(
            [on_agents as u64, of_frameworks, self.tasks.live] == [live as u64; 3],
            "the counts of live tasks disagree"
        );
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
                framework.welcomed && framework.offers.contains(number),
                "offer {number}: astray"
            );
            let listed = self.agents.rows[offer.agent].offers.get(&offer.member);
            ensure!(listed == Some(number), "offer {number}: a second for its agent and role");
            for (&want, &count) in &offer.slots {
                ensure!(self.wants.rows.get(want).is_some(), "offer {number}: outlived its demand");
                *slots.entry(want).or_default() += count;
            }
        }
        for (key, want) in self.wants.rows.iter() {
            let name = &want.demand.key;
            ensure!(want.offered == slots.get(&key).copied().unwrap_or(0), "{name}: slots drifted");
            ensure!(want.offered <= want.demand.count, "{name}: offered more than it wants");
        }
        let counts: u64 = self.wants.rows.iter().map(|(_, want)| want.demand.count).sum();
        ensure!(counts == self.wants.tasks, "the count of waiting tasks has drifted");
        Ok(())
    }

    fn check_sessions(&self) -> Result<(), Violation> {
        let agents =
            self.agents.rows.iter().filter_map(|(k, a)| Some((a.session?, Peer::Agent(k))));
        let frameworks = self.frameworks.rows.iter();
        let frameworks = frameworks.filter_map(|(k, f)| Some((f.session?, Peer::Framework(k))));
        let expected: BTreeMap<_, _> = agents.chain(frameworks).collect();
        let open = self.sessions.iter().filter(|(_, peer)| **peer != Peer::Leaving);
        ensure!(open.eq(&expected), "the sessions are {:?}, not {expected:?}", self.sessions);
        let connected = self.agents.connected + self.frameworks.connected;
        ensure!(connected == expected.len() as u64, "the count of connections has drifted");
        Ok(())
    }
}
