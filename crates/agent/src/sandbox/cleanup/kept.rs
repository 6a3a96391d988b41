//! The sandboxes of ended tasks, by tenant, and which of them goes next. It touches no file.

use std::collections::{BTreeMap, BinaryHeap, HashSet, VecDeque};
use std::sync::Arc;

use allot_model::{TaskId, Time};

/// Sandboxes whose tenant is unknown count as one tenant.
pub(super) type Tenant = Option<Arc<str>>;

pub(super) struct Sandbox {
    pub task: TaskId,
    pub ended: Time,
    /// `None` until it is measured.
    pub size: Option<Size>,
}

#[derive(Clone, Copy)]
pub(super) struct Size {
    pub sandbox: u64,
    pub output: u64,
}

impl Sandbox {
    pub fn bytes(&self) -> u64 {
        self.size.map_or(0, |it| it.sandbox.saturating_add(it.output))
    }
}

/// What to do if none of the sandboxes of the tenant that has most may go.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum IfSpared {
    Stop,
    NextTenant,
}

#[derive(Default)]
pub(super) struct Kept {
    /// Each queue is oldest first, and is not empty.
    tenants: BTreeMap<Tenant, VecDeque<Sandbox>>,
}

impl Kept {
    pub fn insert(&mut self, task: TaskId, tenant: Tenant, ended: Time) {
        let queue = self.tenants.entry(tenant).or_default();
        let place = queue.partition_point(|it| it.ended <= ended);
        queue.insert(place, Sandbox { task, ended, size: None });
    }

    pub fn count(&self) -> usize {
        self.tenants.values().map(VecDeque::len).sum()
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Sandbox> {
        self.tenants.values_mut().flatten()
    }

    /// Takes out up to `max` sandboxes for which `is_old` holds.
    pub fn take_old(
        &mut self,
        max: usize,
        is_old: impl Fn(&Sandbox) -> bool,
    ) -> Vec<(Tenant, Sandbox)> {
        let mut taken = Vec::new();
        self.tenants.retain(|tenant, queue| {
            let count = queue.iter().take(max - taken.len()).take_while(|it| is_old(it)).count();
            taken.extend(queue.drain(..count).map(|it| (tenant.clone(), it)));
            !queue.is_empty()
        });
        taken
    }

    /// Again and again, finds the tenant that has most by `weight`, and passes the oldest of its
    /// sandboxes that `may_go` to `remove`. It stops when `remove` declines one by returning false.
    ///
    /// It takes a few passes over memory, and one heap operation for each removal.
    pub fn take_from_largest(
        &mut self,
        weight: impl Fn(&Sandbox) -> u64,
        may_go: impl Fn(&Sandbox) -> bool,
        if_spared: IfSpared,
        mut remove: impl FnMut(&Tenant, &Sandbox) -> bool,
    ) {
        let mut candidates = Vec::new();
        let mut totals = BinaryHeap::new();
        for (index, (tenant, queue)) in self.tenants.iter().enumerate() {
            totals.push((queue.iter().map(|it| u128::from(weight(it))).sum::<u128>(), index));
            candidates.push((tenant, queue.iter().filter(|it| may_go(it))));
        }
        let mut removed: BTreeMap<Tenant, HashSet<TaskId>> = BTreeMap::new();
        while let Some((total, index)) = totals.pop() {
            let (tenant, oldest_first) = &mut candidates[index];
            match oldest_first.next() {
                Some(sandbox) if remove(tenant, sandbox) => {
                    removed.entry((*tenant).clone()).or_default().insert(sandbox.task.clone());
                    totals.push((total - u128::from(weight(sandbox)), index));
                }
                None if if_spared == IfSpared::NextTenant => {}
                Some(_) | None => break,
            }
        }
        self.tenants.retain(|tenant, queue| {
            if let Some(tasks) = removed.get(tenant) {
                queue.retain(|it| !tasks.contains(&it.task));
            }
            !queue.is_empty()
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Tasks in the order of their ends, with their bytes. A task's first letter is its tenant.
    fn kept(tasks: &[(&str, u64)]) -> Kept {
        let mut kept = Kept::default();
        for (index, (task, _)) in tasks.iter().enumerate() {
            let ended = Time::from_micros(index as u64);
            kept.insert(task.parse().unwrap(), Some(task[..1].into()), ended);
        }
        for it in kept.iter_mut() {
            it.size = Some(Size { sandbox: tasks[it.ended.as_micros() as usize].1, output: 0 });
        }
        kept
    }

    fn victims(
        kept: &mut Kept,
        weight: fn(&Sandbox) -> u64,
        may_go: fn(&Sandbox) -> bool,
        if_spared: IfSpared,
    ) -> Vec<String> {
        let mut victims = Vec::new();
        kept.take_from_largest(weight, may_go, if_spared, |_, it| {
            let is_wanted = victims.len() < 3;
            victims.extend(is_wanted.then(|| it.task.to_string()));
            is_wanted
        });
        victims
    }

    #[test]
    fn a_flood_of_tasks_costs_only_its_own_tenant() {
        let mut kept = kept(&[("a1", 900), ("b1", 1), ("b2", 1), ("b3", 1), ("b4", 1), ("b5", 1)]);
        assert_eq!(victims(&mut kept, |_| 1, |_| true, IfSpared::Stop), ["b1", "b2", "b3"]);
        assert_eq!(kept.count(), 3);
    }

    #[test]
    fn space_is_taken_from_whoever_has_most_at_each_step() {
        let mut kept = kept(&[("c1", 1), ("a1", 30), ("a2", 30), ("b1", 50), ("b2", 40)]);
        let victims = victims(&mut kept, Sandbox::bytes, |_| true, IfSpared::Stop);
        assert_eq!(victims, ["b1", "a1", "b2"]);
    }

    #[test]
    fn others_pay_for_a_spared_tenant_only_if_asked() {
        let mut kept = kept(&[("a1", 1), ("b1", u64::MAX), ("b2", u64::MAX)]);
        let is_oldest = |it: &Sandbox| it.ended.as_micros() == 0;
        assert!(victims(&mut kept, Sandbox::bytes, is_oldest, IfSpared::Stop).is_empty());
        assert_eq!(victims(&mut kept, Sandbox::bytes, is_oldest, IfSpared::NextTenant), ["a1"]);
    }

    #[test]
    fn old_sandboxes_go_whoever_has_them() {
        let mut kept = kept(&[("a1", 1), ("b1", 1), ("b2", 1), ("a2", 1)]);
        let mut take = |max| {
            let taken = kept.take_old(max, |it| it.ended.as_micros() < 3);
            Vec::from_iter(taken.iter().map(|(_, it)| it.task.to_string()))
        };
        assert_eq!(take(2), ["a1", "b1"]);
        assert_eq!(take(2), ["b2"]);
    }
}
