//! What frameworks want: each declared demand, and how much of it is on offer.
//!
//! Owns the counts, and tells the allocator when a want begins or ceases to wait.

use allot_model::{Demand, DemandKey, Invalid, RoleName, Time, limits};

use crate::Core;
use crate::table::{AccountKey, FrameworkKey, Table, WantKey};

pub(crate) struct Want {
    pub framework: FrameworkKey,
    pub member: AccountKey,
    pub demand: Demand,
    /// Slots in open offers; never above the demand's count.
    pub offered: u64,
    /// Whether it is in line.
    pub waiting: bool,
    /// When it was declared, or last had a launch.
    pub since: Time,
    /// Of a member's wants with equal priority, the one served longer ago goes first.
    pub last_served: u64,
}

impl Want {
    pub fn unserved(&self) -> u64 {
        self.demand.count.saturating_sub(self.offered)
    }
}

#[derive(Default)]
pub(crate) struct Wants {
    pub rows: Table<WantKey, Want>,
    /// The sum of all counts.
    pub tasks: u64,
}

impl Core {
    pub(crate) fn declare(
        &mut self,
        framework: FrameworkKey,
        mut demand: Demand,
    ) -> Result<(), Invalid> {
        demand.validate()?;
        let row = &self.frameworks.rows[framework];
        let old = row.demands.get(&demand.key).copied();
        if demand.count == 0 {
            old.into_iter().for_each(|want| self.withdraw(want));
            return Ok(());
        }
        let role = self.own_role(framework, demand.role.take())?;
        demand.role = Some(role.clone());
        let Some(want) = old else {
            Invalid::unless_within(
                "demands",
                row.demands.len() + 1,
                limits::DEMANDS_PER_FRAMEWORK,
            )?;
            self.add_want(framework, &role, demand);
            return Ok(());
        };
        let count = std::mem::replace(&mut demand.count, self.wants.rows[want].demand.count);
        if demand == self.wants.rows[want].demand {
            self.set_count(want, count);
        } else {
            self.withdraw(want);
            demand.count = count;
            self.add_want(framework, &role, demand);
        }
        Ok(())
    }

    /// The named role if it is one of the framework's, and its first if none is named.
    pub(crate) fn own_role(
        &self,
        framework: FrameworkKey,
        role: Option<RoleName>,
    ) -> Result<RoleName, Invalid> {
        let info = &self.frameworks.rows[framework].record.info;
        match role {
            None => Ok(info.roles.first().cloned().unwrap_or_default()),
            Some(role) if info.roles.contains(&role) => Ok(role),
            Some(role) => Err(Invalid::new(format!(
                "framework {} did not subscribe with the role {role}",
                info.name
            ))),
        }
    }

    fn add_want(&mut self, framework: FrameworkKey, role: &RoleName, demand: Demand) {
        let (member, key) = (self.member(framework, role), demand.key.clone());
        self.wants.tasks += demand.count;
        let want = self.wants.rows.insert(Want {
            framework,
            member,
            demand,
            offered: 0,
            waiting: false,
            since: self.now,
            last_served: self.allocator.next_turn(),
        });
        self.frameworks.rows[framework].demands.insert(key, want);
        self.review_want(want);
    }

    /// A launch has been accepted under this key.
    pub(crate) fn lower_demand(&mut self, framework: FrameworkKey, key: &DemandKey) {
        if let Some(&want) = self.frameworks.rows[framework].demands.get(key) {
            self.wants.rows[want].since = self.now;
            self.set_count(want, self.wants.rows[want].demand.count - 1);
        }
    }

    fn withdraw(&mut self, want: WantKey) {
        self.set_count(want, 0);
    }

    fn set_count(&mut self, want: WantKey, count: u64) {
        let row = &mut self.wants.rows[want];
        let (framework, old) = (row.framework, std::mem::replace(&mut row.demand.count, count));
        self.wants.tasks = self.wants.tasks + count - old;
        self.rescind_surplus(want);
        self.review_want(want);
        if count == 0 {
            let row = self.wants.rows.remove(want);
            self.frameworks.rows[framework].demands.remove(&row.demand.key);
        } else if count > old && !self.frameworks.rows[framework].standings.is_empty() {
            // An offer for more tasks may get past a filter.
            self.search_again(want);
        }
    }

    /// No demand, no offers. The newest go, since their accepts are the least likely to be on
    /// their way.
    fn rescind_surplus(&mut self, want: WantKey) {
        let row = &self.wants.rows[want];
        let mut surplus = row.offered.saturating_sub(row.demand.count);
        let mut doomed = Vec::new();
        for number in self.frameworks.rows[row.framework].offers.iter().rev() {
            if surplus == 0 {
                break;
            }
            if let Some(&slots) = self.offers.rows[number].slots.get(&want) {
                surplus = surplus.saturating_sub(slots);
                doomed.push(*number);
            }
        }
        for number in doomed {
            self.rescind(number, "the demand that it was for has fallen");
        }
    }

    /// Puts the want in line or takes it out, as its counts now require.
    pub(crate) fn review_want(&mut self, want: WantKey) {
        let row = &mut self.wants.rows[want];
        let waiting = row.unserved() != 0 && self.frameworks.rows[row.framework].welcomed;
        match (std::mem::replace(&mut row.waiting, waiting), waiting) {
            (false, true) => self.join_line(want),
            (true, false) => self.leave_line(want),
            _ => {}
        }
    }

    fn wants_of(&self, framework: FrameworkKey) -> Vec<WantKey> {
        self.frameworks.rows[framework].demands.values().copied().collect()
    }

    pub(crate) fn review_wants_of(&mut self, framework: FrameworkKey) {
        self.wants_of(framework).into_iter().for_each(|want| self.review_want(want));
    }

    pub(crate) fn withdraw_wants_of(&mut self, framework: FrameworkKey) {
        self.wants_of(framework).into_iter().for_each(|want| self.withdraw(want));
    }
}
