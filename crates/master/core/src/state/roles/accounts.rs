//! The tree of accounts: who holds how much, at every level of the role hierarchy.
//!
//! An *account* is any node of this tree. The root's children are the top-level roles. A role's
//! children are its sub-roles and one *group*, which stands for the role's own frameworks and has
//! nothing to do with a group of masters. The group has a *member* for each of those frameworks, so
//! together they compete as one sub-role. For example, with frameworks A and B in `eng`:
//!
//! ```text
//! root ─ eng ─┬─ eng/ci
//!             └─ group ─┬─ member A
//!                       └─ member B
//! ```

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, BTreeSet, VecDeque, btree_map};
use std::ops::Index;

use allot_model::{AgentId, Quantities, RoleName, RoleSettings, Time};
use foldhash::HashMap;

use crate::small_map::SmallMap;
use crate::state::Allocation;
use crate::table::{AccountKey, AgentKey, Table};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Level {
    #[default]
    Root,
    Role,
    Group,
    Member,
}

/// In `Account::at_risk`, tasks with no progress to lose sort after all others.
const NOTHING_AT_RISK: Time = Time::from_micros(u64::MAX);

/// Each sum includes the accounts beneath. The fields that every task touches come first, so that
/// they share cache lines. A `children_` field is the sum of that field over the children.
#[derive(Default)]
#[repr(C, align(64))]
pub(crate) struct Account {
    pub parent: Option<AccountKey>,
    pub level: Level,
    /// Whether this role, or one above it, is not revocable.
    pub non_revocable: bool,
    /// Whether `unmet` or `protected` may be non-empty. If not, updating them is skipped.
    has_guarantees: bool,
    /// Of two accounts with equal rank, the one served longer ago goes first.
    pub last_served: u64,
    /// Used, offered and claimed together. The account is ranked by this.
    pub held: Quantities,
    /// Includes the overhead.
    pub used: Quantities,
    /// For each resource, how many waiting demands need some.
    pub waiting_for: Quantities,
    /// For each resource that the account uses or waits for, the account's weight.
    active_weight: Quantities,
    /// For each resource that the account waits for, the account's weight.
    waiting_weight: Quantities,
    /// How much the account uses of each resource that it does not wait for.
    satisfied_use: Quantities,
    /// Only a role can have settings other than the defaults.
    pub settings: RoleSettings,
    /// For a member: how many of its tasks are on each agent, and have each priority.
    pub tasks_on: HashMap<AgentKey, u32>,
    pub priorities: SmallMap<i32, usize>,
    /// For a member: how many tasks it has for each launch time and agent. Revoking a task loses
    /// its work since the launch, so the search for victims uses this to skip tasks that have run
    /// too long. Tasks that checkpoint, and executors, are listed under `NOTHING_AT_RISK`.
    pub at_risk: BTreeMap<(Time, AgentKey), u32>,
    /// The divisor in `share::equal_split`.
    pub children_active_weight: Quantities,
    pub children_waiting_weight: Quantities,
    pub children_satisfied_use: Quantities,
    pub children: BTreeSet<AccountKey>,
    pub group: Option<AccountKey>,
    /// The agents on which this role itself has a reservation, except unreachable ones.
    pub reserved_on: BTreeSet<AgentKey>,
    /// The role that this is, or belongs to. Meaningless at the root.
    pub role: RoleName,
    /// The agents, known or not, on which it has a dynamic reservation.
    pub dynamic_on: BTreeSet<AgentId>,
    /// How many placed volumes are charged to this role itself.
    pub volumes: usize,

    pub overhead: Quantities,
    /// The part of `used` that is being killed.
    pub terminating: Quantities,
    pub earmarked: Quantities,
    /// The part of `held`, and of `used`, that is overhead which counts toward no quota.
    pub uncharged: Quantities,
    pub uncharged_in_use: Quantities,
    pub reserved: Quantities,
    pub idle_reserved: Quantities,
    /// The part of `reserved` that is this role's own, without its sub-roles'.
    pub own_reserved: Quantities,
    pub own_idle_reserved: Quantities,

    /// Its guarantee, or the sum of its children's if that is more.
    pub guaranteed: Quantities,
    pub children_guaranteed: Quantities,
    /// What must be kept free for it, beyond its reservations: the rest of its guarantee, or of its
    /// children's.
    pub unmet: Quantities,
    pub children_unmet: Quantities,
    /// The resources that no other role could get, even by revocation. For each resource, this is
    /// the largest of:
    ///
    /// - the account's guarantee,
    /// - its reservations,
    /// - its non-revocable work plus its idle reservations,
    /// - the sum of `protected` over its children.
    ///
    /// For example, with a guarantee of 10 cpus and non-revocable tasks that use 12, it is 12.
    pub protected: Quantities,
    pub children_protected: Quantities,
    /// The part of `held` that is not revocable.
    pub non_revocable_held: Quantities,
    children_non_revocable: Quantities,
}

fn greater(a: &Quantities, b: &Quantities) -> Quantities {
    let mut greater = a.beyond(b);
    greater += b;
    greater
}

impl Account {
    pub fn weight(&self) -> u64 {
        self.settings.weight.thousandths()
    }

    pub fn offered(&self) -> Quantities {
        self.held.beyond(&self.used).beyond(&self.earmarked)
    }

    /// What counts against its guarantee and its limit.
    pub fn consumed(&self) -> Quantities {
        let mut consumed = self.held.beyond(&self.uncharged);
        consumed += &self.idle_reserved;
        consumed
    }

    /// Like `consumed`, without offers and claims.
    pub fn charged(&self) -> Quantities {
        let mut charged = self.used.beyond(&self.uncharged_in_use);
        charged += &self.idle_reserved;
        charged
    }

    /// Whether the account must be kept even with no children, because it has a reservation, a
    /// volume or settings.
    pub fn is_pinned(&self) -> bool {
        !self.reserved_on.is_empty()
            || !self.dynamic_on.is_empty()
            || self.volumes != 0
            || self.settings != RoleSettings::default()
    }

    /// Offers are ignored here, so that idle frameworks cannot shrink the others' progress floor.
    pub fn compute_active_weight(&self) -> Quantities {
        let mut in_play = self.used.clone();
        in_play += &self.waiting_for;
        in_play.map(|_, _| self.weight())
    }

    pub fn compute_waiting_weight(&self) -> Quantities {
        self.waiting_for.map(|_, _| self.weight())
    }

    pub fn compute_satisfied_use(&self) -> Quantities {
        self.used.beyond(&self.waiting_for.map(|_, _| u64::MAX))
    }

    pub fn compute_non_revocable(&self) -> Quantities {
        match self.level {
            Level::Member if self.non_revocable => self.held.clone(),
            _ => self.children_non_revocable.clone(),
        }
    }

    /// What revocation could not free, even if the account had no guarantee.
    pub fn tied_up(&self) -> Quantities {
        let mut tied_up = self.compute_non_revocable();
        tied_up += &self.idle_reserved;
        tied_up
    }

    /// A reservation is part of the guarantee, and does not come on top of it.
    pub fn compute_protected(&self) -> Quantities {
        match self.level {
            Level::Member if self.non_revocable => self.held.clone(),
            _ if self.settings.guarantee.is_empty() && self.reserved.is_empty() => {
                self.children_protected.clone()
            }
            _ => greater(
                &greater(&self.settings.guarantee, &self.children_protected),
                &greater(&self.reserved, &self.tied_up()),
            ),
        }
    }

    /// The unmet guarantees of its sub-roles, less what its own idle reservations cover.
    pub fn children_uncovered(&self) -> Quantities {
        self.children_unmet.beyond(&self.own_idle_reserved)
    }

    pub fn compute_unmet(&self) -> Quantities {
        if self.settings.guarantee.is_empty() {
            return self.children_uncovered();
        }
        greater(&self.settings.guarantee.beyond(&self.consumed()), &self.children_uncovered())
    }
}

pub(crate) struct Accounts {
    rows: Table<AccountKey, Account>,
    pub root: AccountKey,
    pub roles: BTreeMap<RoleName, AccountKey>,
    /// How many roles have a limit.
    pub limited: usize,
    /// Closed accounts. Their rows are kept until the allocator has removed them from its queues.
    pub closed: VecDeque<AccountKey>,
}

impl Default for Accounts {
    fn default() -> Self {
        let mut rows = Table::default();
        let root = rows.insert(Account::default());
        Self { rows, root, roles: BTreeMap::new(), limited: 0, closed: VecDeque::new() }
    }
}

impl Index<AccountKey> for Accounts {
    type Output = Account;

    fn index(&self, key: AccountKey) -> &Account {
        &self.rows[key]
    }
}

/// Picks one sum out of an account.
type Field = fn(&mut Account) -> &mut Quantities;

impl Accounts {
    pub fn iter(&self) -> impl Iterator<Item = (AccountKey, &Account)> {
        self.rows.iter()
    }

    /// The account and each one above it, ending with the root.
    pub fn chain(&self, account: AccountKey) -> impl Iterator<Item = AccountKey> {
        std::iter::successors(Some(account), |&key| self.rows[key].parent)
    }

    pub fn is_within(&self, account: AccountKey, other: AccountKey) -> bool {
        self.chain(account).any(|key| key == other)
    }

    fn add_child(&mut self, parent: AccountKey, level: Level, role: &RoleName) -> AccountKey {
        let account = Account {
            level,
            role: role.clone(),
            parent: Some(parent),
            non_revocable: self.rows[parent].non_revocable,
            has_guarantees: self.rows[parent].non_revocable,
            ..Account::default()
        };
        let child = self.rows.insert(account);
        self.rows[parent].children.insert(child);
        child
    }

    /// Returns the role's account, and creates it and its ancestors if they do not exist yet.
    pub fn open_role(&mut self, role: &RoleName) -> AccountKey {
        if let Some(&account) = self.roles.get(role) {
            return account;
        }
        let parent = role.parent().map_or(self.root, |parent| self.open_role(&parent));
        let account = self.add_child(parent, Level::Role, role);
        self.roles.insert(role.clone(), account);
        account
    }

    pub fn open_member(&mut self, role: &RoleName) -> AccountKey {
        let account = self.open_role(role);
        let group = match self.rows[account].group {
            Some(group) => group,
            None => self.add_child(account, Level::Group, role),
        };
        self.rows[account].group = Some(group);
        self.add_child(group, Level::Member, role)
    }

    /// Closes an account unless it is in use, and then each account above it in the same way. A
    /// member must hold and demand nothing.
    pub fn close(&mut self, key: AccountKey) {
        let account = &self.rows[key];
        let is_empty = account.children.is_empty() && !account.is_pinned();
        let Some(parent) = account.parent.filter(|_| is_empty) else { return };
        match account.level {
            Level::Role => drop(self.roles.remove(&account.role)),
            Level::Group => self.rows[parent].group = None,
            Level::Root | Level::Member => {}
        }
        self.rows[parent].children.remove(&key);
        self.closed.push_back(key);
        self.close(parent);
    }

    pub fn release_closed(&mut self) -> Option<AccountKey> {
        let key = self.closed.pop_front()?;
        self.rows.remove(key);
        Some(key)
    }

    /// A role's `reserved_on` and `dynamic_on`, to change.
    pub fn pins(&mut self, role: AccountKey) -> (&mut BTreeSet<AgentKey>, &mut BTreeSet<AgentId>) {
        let account = &mut self.rows[role];
        (&mut account.reserved_on, &mut account.dynamic_on)
    }

    pub fn count_volume(&mut self, role: AccountKey, added: bool) {
        let volumes = &mut self.rows[role].volumes;
        *volumes = if added { *volumes + 1 } else { *volumes - 1 };
    }

    pub fn count_reservation(&mut self, role: AccountKey, amounts: &Quantities, added: bool) {
        let change = |sum: &mut Quantities| if added { *sum += amounts } else { *sum -= amounts };
        change(&mut self.rows[role].own_reserved);
        self.rows[role].has_guarantees = true;
        self.post(role, |account| change(&mut account.reserved));
    }

    /// The idle part of one of the role's reservations has changed.
    pub fn recount_idle(&mut self, role: AccountKey, old: &Quantities, new: &Quantities) {
        let change = |sum: &mut Quantities| {
            *sum -= old;
            *sum += new;
        };
        change(&mut self.rows[role].own_idle_reserved);
        self.post(role, |account| change(&mut account.idle_reserved));
    }

    pub fn configure(&mut self, role: AccountKey, settings: RoleSettings) {
        self.limited += usize::from(!settings.limit.is_empty());
        let old = std::mem::replace(&mut self.rows[role].settings, settings);
        self.limited -= usize::from(!old.limit.is_empty());
        self.rows[role].has_guarantees = true;
        self.update_non_revocable(role);
        for key in self.chain(role).collect::<Vec<_>>() {
            let account = &self.rows[key];
            let guaranteed = greater(&account.settings.guarantee, &account.children_guaranteed);
            self.carry_up(
                key,
                guaranteed,
                |it| &mut it.guaranteed,
                |it| &mut it.children_guaranteed,
            );
        }
        self.post(role, |_| {});
    }

    fn update_non_revocable(&mut self, key: AccountKey) {
        let account = &self.rows[key];
        let non_revocable = !account.settings.revocable
            || account.parent.is_some_and(|it| self.rows[it].non_revocable);
        if std::mem::replace(&mut self.rows[key].non_revocable, non_revocable) != non_revocable {
            self.rows[key].has_guarantees = true;
            self.post(key, |_| {});
            for child in self.rows[key].children.clone() {
                self.update_non_revocable(child);
            }
        }
    }

    /// Adds a task to the member's `tasks_on`, `priorities` and `at_risk`, or removes it from them.
    pub fn count_task(
        &mut self,
        member: AccountKey,
        agent: AgentKey,
        task: &Allocation,
        added: bool,
    ) {
        let account = &mut self.rows[member];
        match account.tasks_on.entry(agent) {
            Entry::Occupied(tasks) if !added && *tasks.get() == 1 => _ = tasks.remove(),
            entry => {
                let tasks = entry.or_default();
                *tasks = if added { *tasks + 1 } else { *tasks - 1 };
            }
        }
        account.priorities.tally(task.priority, added);
        match account.at_risk.entry((task.at_risk_since.unwrap_or(NOTHING_AT_RISK), agent)) {
            btree_map::Entry::Occupied(tasks) if !added && *tasks.get() == 1 => _ = tasks.remove(),
            entry => {
                let tasks = entry.or_default();
                *tasks = if added { *tasks + 1 } else { *tasks - 1 };
            }
        }
    }

    /// Changes an account and every one above it.
    pub fn post(&mut self, account: AccountKey, change: impl Fn(&mut Account)) {
        let mut next = Some(account);
        while let Some(key) = next {
            change(&mut self.rows[key]);
            next = self.carry_guarantees(key);
            self.carry_weights(key);
        }
    }

    /// A faster `post` that does not recompute the weights for the progress floor. The change must
    /// affect neither `used` nor `waiting_for`, which is true of offers and claims.
    pub fn post_without_weights(&mut self, account: AccountKey, change: impl Fn(&mut Account)) {
        let mut next = Some(account);
        while let Some(key) = next {
            change(&mut self.rows[key]);
            next = self.carry_guarantees(key);
        }
    }

    fn carry_weights(&mut self, key: AccountKey) {
        if self.rows[key].parent.is_some() {
            let active_weight = self.rows[key].compute_active_weight();
            self.carry_up(
                key,
                active_weight,
                |it| &mut it.active_weight,
                |it| &mut it.children_active_weight,
            );
            let waiting_weight = self.rows[key].compute_waiting_weight();
            let satisfied_use = self.rows[key].compute_satisfied_use();
            self.carry_up(
                key,
                waiting_weight,
                |it| &mut it.waiting_weight,
                |it| &mut it.children_waiting_weight,
            );
            self.carry_up(
                key,
                satisfied_use,
                |it| &mut it.satisfied_use,
                |it| &mut it.children_satisfied_use,
            );
        }
    }

    /// Updates the account's guarantee sums and its parent's totals of them. Returns the parent.
    #[inline]
    fn carry_guarantees(&mut self, key: AccountKey) -> Option<AccountKey> {
        let account = &mut self.rows[key];
        let parent = account.parent?;
        if account.has_guarantees {
            let unmet = account.compute_unmet();
            let protected = account.compute_protected();
            let non_revocable_held = account.compute_non_revocable();
            // `protected` includes whatever is unmet or not revocable.
            account.has_guarantees = account.non_revocable || !protected.is_empty();
            self.carry_up(key, protected, |it| &mut it.protected, |it| &mut it.children_protected);
            self.carry_up(
                key,
                non_revocable_held,
                |it| &mut it.non_revocable_held,
                |it| &mut it.children_non_revocable,
            );
            self.carry_up(key, unmet, |it| &mut it.unmet, |it| &mut it.children_unmet);
            self.rows[parent].has_guarantees = true;
        }
        Some(parent)
    }

    /// Sets one of an account's sums, and keeps its parent's total of those in step.
    #[inline(always)]
    fn carry_up(&mut self, key: AccountKey, new: Quantities, own: Field, total: Field) {
        let account = &mut self.rows[key];
        if let Some(parent) = account.parent
            && *own(account) != new
        {
            let old = std::mem::replace(own(account), new.clone());
            *total(&mut self.rows[parent]) -= &old;
            *total(&mut self.rows[parent]) += &new;
        }
    }

    pub fn mark_served(&mut self, member: AccountKey, turn: u64) {
        let mut next = Some(member);
        while let Some(key) = next {
            self.rows[key].last_served = turn;
            next = self.rows[key].parent;
        }
    }
}
