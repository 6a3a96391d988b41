//! The tree of accounts: who holds how much, at every level of the role hierarchy.
//!
//! The root holds roles. A role holds its sub-roles and one group, and the group holds a member for
//! each framework in the role, so that a role's own frameworks together count as one sub-role.
//! Owns the sums. Must not decide who is next (`allocator`).

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Index;

use allot_model::{Quantities, ResourceName, RoleName};

use crate::table::{AccountKey, Table};

/// Weights are in thousandths.
const UNIT_WEIGHT: u64 = 1000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Level {
    Root,
    Role,
    Group,
    Member,
}

pub(crate) struct Account {
    pub level: Level,
    /// The role that this is, or belongs to. Meaningless at the root.
    pub role: RoleName,
    pub parent: Option<AccountKey>,
    pub children: BTreeSet<AccountKey>,
    group: Option<AccountKey>,
    pub weight: u64,
    pub used: Quantities,
    /// Used and offered together, which is what ranks.
    pub held: Quantities,
    /// For each resource, how many waiting wants beneath this account need some.
    wanting: Quantities,
    /// This account's weight, for each resource that it holds or wants.
    stake: Quantities,
    /// The sum of the children's stakes: what an equal split divides by.
    pub children_stakes: Quantities,
    /// Of two accounts with equal rank, the one served longer ago goes first.
    pub last_served: u64,
}

impl Account {
    fn new(level: Level, role: RoleName, parent: Option<AccountKey>) -> Self {
        Self {
            level,
            role,
            parent,
            children: BTreeSet::new(),
            group: None,
            weight: UNIT_WEIGHT,
            used: Quantities::default(),
            held: Quantities::default(),
            wanting: Quantities::default(),
            stake: Quantities::default(),
            children_stakes: Quantities::default(),
            last_served: 0,
        }
    }

    pub fn offered(&self) -> Quantities {
        self.held.beyond(&self.used)
    }

    pub fn has_sub_roles(&self) -> bool {
        self.level == Level::Role && self.children.len() > usize::from(self.group.is_some())
    }

    fn due_stake(&self) -> Quantities {
        let mut stake = self.held.map(|_, _| self.weight);
        self.wanting.iter().for_each(|(name, _)| stake.set(name, self.weight));
        stake.set(&ResourceName::Ports, 0);
        stake
    }
}

pub(crate) struct Accounts {
    rows: Table<AccountKey, Account>,
    pub root: AccountKey,
    pub roles: BTreeMap<RoleName, AccountKey>,
}

impl Default for Accounts {
    fn default() -> Self {
        let mut rows = Table::default();
        let root = rows.insert(Account::new(Level::Root, RoleName::default(), None));
        Self { rows, root, roles: BTreeMap::new() }
    }
}

impl Index<AccountKey> for Accounts {
    type Output = Account;

    fn index(&self, key: AccountKey) -> &Account {
        &self.rows[key]
    }
}

impl Accounts {
    pub fn iter(&self) -> impl Iterator<Item = (AccountKey, &Account)> {
        self.rows.iter()
    }

    /// The account and each above it, the root last.
    pub fn chain(&self, account: AccountKey) -> impl Iterator<Item = AccountKey> {
        std::iter::successors(Some(account), |&key| self.rows[key].parent)
    }

    fn add_child(&mut self, parent: AccountKey, level: Level, role: &RoleName) -> AccountKey {
        let child = self.rows.insert(Account::new(level, role.clone(), Some(parent)));
        self.rows[parent].children.insert(child);
        child
    }

    /// A role exists as soon as it is named.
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

    /// Removes an account that holds and wants nothing, and each above it that this leaves empty.
    pub fn close(&mut self, key: AccountKey) {
        let account = &self.rows[key];
        let Some(parent) = account.parent.filter(|_| account.children.is_empty()) else { return };
        let account = self.rows.remove(key);
        self.rows[parent].children.remove(&key);
        match account.level {
            Level::Role => drop(self.roles.remove(&account.role)),
            Level::Group => self.rows[parent].group = None,
            Level::Root | Level::Member => {}
        }
        self.close(parent);
    }

    /// Changes a member and every account above it.
    pub fn post(&mut self, member: AccountKey, change: impl Fn(&mut Account)) {
        let mut next = Some(member);
        while let Some(key) = next {
            let account = &mut self.rows[key];
            change(account);
            next = account.parent;
            self.restake(key);
        }
    }

    pub fn mark_served(&mut self, member: AccountKey, turn: u64) {
        let mut next = Some(member);
        while let Some(key) = next {
            self.rows[key].last_served = turn;
            next = self.rows[key].parent;
        }
    }

    fn restake(&mut self, key: AccountKey) {
        let account = &mut self.rows[key];
        let Some(parent) = account.parent else { return };
        let stake = account.due_stake();
        if stake != account.stake {
            let old = std::mem::replace(&mut account.stake, stake.clone());
            self.rows[parent].children_stakes -= &old;
            self.rows[parent].children_stakes += &stake;
        }
    }

    /// A want of this shape has begun, or ceased, to wait.
    pub fn count_want(&mut self, member: AccountKey, shape: &Quantities, waiting: bool) {
        let ones = shape.map(|_, _| 1);
        self.post(member, |account| {
            if waiting { account.wanting += &ones } else { account.wanting -= &ones }
        });
    }
}
