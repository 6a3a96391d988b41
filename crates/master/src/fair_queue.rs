//! A fair queue: each tenant has its own backlog, and gets an equal share of the core's time.
//!
//! The tenant that has used the least time goes next, and idle time earns no credit. So a tenant
//! with little work waits for at most one item of each other tenant, however much they have queued.

use std::collections::{BTreeSet, VecDeque};
use std::time::{Duration, Instant};

/// Each tenant's throttled work may take one part in this many of the core's time.
const THROTTLE_FACTOR: u32 = 20;
/// An idle tenant may do this much throttled work in one burst.
const BURST: Duration = Duration::from_millis(100);

/// One principal, or the cluster itself. Tenants are numbered from zero without gaps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Tenant(pub usize);

impl Tenant {
    /// The agents, and callers without a principal. This tenant gets up to half of the time however
    /// many principals are waiting, and is never throttled.
    pub const CLUSTER: Self = Self(0);
}

/// The time that serving one item took.
#[derive(Clone, Copy, Default)]
pub(crate) struct Cost {
    pub time: Duration,
    /// The part of `time` that is throttled: it can pause the tenant even while the core is idle.
    pub throttled: Duration,
}

pub(crate) struct FairQueue<T> {
    backlogs: Vec<Backlog<T>>,
    /// Each tenant with items is either ready, sorted by time used, or paused, sorted by the
    /// pause's end.
    ready: BTreeSet<(Duration, Tenant)>,
    paused: BTreeSet<(Instant, Tenant)>,
    /// The time used by the tenant served last. An idle tenant is moved up to this when it returns.
    floor: Duration,
}

struct Backlog<T> {
    items: VecDeque<T>,
    used: Duration,
    /// When its budget for throttled work will be full again.
    refilled_at: Option<Instant>,
}

impl<T> Default for FairQueue<T> {
    fn default() -> Self {
        Self {
            backlogs: Vec::new(),
            ready: BTreeSet::new(),
            paused: BTreeSet::new(),
            floor: Duration::ZERO,
        }
    }
}

impl<T> FairQueue<T> {
    pub fn push(&mut self, now: Instant, tenant: Tenant, item: T) {
        while self.backlogs.len() <= tenant.0 {
            let idle = Backlog { items: VecDeque::new(), used: Duration::ZERO, refilled_at: None };
            self.backlogs.push(idle);
        }
        let items = &mut self.backlogs[tenant.0].items;
        items.push_back(item);
        if items.len() == 1 {
            self.schedule(now, tenant);
        }
    }

    /// Takes the next item. Call [`Self::charge`] before any other method.
    pub fn pop(&mut self, now: Instant) -> Option<(Tenant, T)> {
        while self.throttled_until().is_some_and(|end| end <= now)
            && let Some((_, tenant)) = self.paused.pop_first()
        {
            self.schedule(now, tenant);
        }
        let (used, tenant) = self.ready.pop_first()?;
        self.floor = used;
        Some((tenant, self.backlogs[tenant.0].items.pop_front()?))
    }

    /// Ends the tenant's turn. `unfinished` is the rest of its item, which goes back to the front.
    pub fn charge(&mut self, now: Instant, tenant: Tenant, cost: Cost, unfinished: Option<T>) {
        let backlog = &mut self.backlogs[tenant.0];
        if tenant == Tenant::CLUSTER {
            backlog.used += cost.time / self.ready.len().max(1) as u32;
        } else {
            backlog.used += cost.time;
            let refilled_at = backlog.refilled_at.map_or(now, |at| at.max(now));
            backlog.refilled_at = Some(refilled_at + cost.throttled * THROTTLE_FACTOR);
        }
        if let Some(item) = unfinished {
            backlog.items.push_front(item);
        }
        if !backlog.items.is_empty() {
            self.schedule(now, tenant);
        }
    }

    fn schedule(&mut self, now: Instant, tenant: Tenant) {
        let backlog = &mut self.backlogs[tenant.0];
        let debt = backlog.refilled_at.map_or(Duration::ZERO, |at| at.duration_since(now));
        let pause = debt.saturating_sub(BURST * THROTTLE_FACTOR);
        if pause.is_zero() {
            backlog.used = backlog.used.max(self.floor);
            self.ready.insert((backlog.used, tenant));
        } else {
            self.paused.insert((now + pause, tenant));
        }
    }

    pub fn is_served(&self, tenant: Tenant) -> bool {
        self.backlogs.get(tenant.0).is_none_or(|it| it.items.is_empty())
    }

    /// Whether any tenant that is not paused has an item.
    pub fn has_work(&self) -> bool {
        !self.ready.is_empty()
    }

    /// When the first paused tenant may continue.
    pub fn throttled_until(&self) -> Option<Instant> {
        self.paused.first().map(|&(end, _)| end)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MILLI: Duration = Duration::from_millis(1);

    /// Each item is its own cost.
    struct Server {
        queue: FairQueue<Cost>,
        now: Instant,
    }

    impl Server {
        fn new() -> Self {
            Self { queue: FairQueue::default(), now: Instant::now() }
        }

        fn add(&mut self, tenant: usize, count: usize, time: Duration, throttled: Duration) {
            for _ in 0..count {
                self.queue.push(self.now, Tenant(tenant), Cost { time, throttled });
            }
        }

        fn serve(&mut self) -> Option<(usize, Duration)> {
            let (tenant, cost) = self.queue.pop(self.now)?;
            self.now += cost.time;
            self.queue.charge(self.now, tenant, cost, None);
            Some((tenant.0, cost.time))
        }

        /// The milliseconds that each of the first three tenants gets within `span`.
        fn shares(&mut self, span: Duration) -> [u128; 3] {
            let (end, mut shares) = (self.now + span, [0; 3]);
            while self.now < end {
                match self.serve() {
                    Some((tenant, time)) if tenant < 3 => shares[tenant] += time.as_millis(),
                    Some(_) => {}
                    None => self.now = self.queue.throttled_until().unwrap_or(end),
                }
            }
            shares
        }
    }

    #[test]
    fn a_tenant_that_asks_for_little_goes_before_a_flood() {
        let mut server = Server::new();
        server.add(1, 1000, MILLI, Duration::ZERO);
        server.serve();
        server.add(2, 3, MILLI / 10, Duration::ZERO);
        let order = [(); 4].map(|()| server.serve().unwrap().0);
        assert_eq!(order, [2, 2, 2, 1]);
    }

    #[test]
    fn tenants_get_equal_time_whatever_their_items_cost_and_however_long_they_were_idle() {
        let mut server = Server::new();
        server.add(1, 10_000, MILLI, Duration::ZERO);
        assert_eq!(server.shares(5000 * MILLI), [0, 5000, 0]);
        server.add(2, 10_000, 10 * MILLI, Duration::ZERO);
        let [_, one, two] = server.shares(1000 * MILLI);
        assert!(one.abs_diff(two) <= 11, "{one} and {two}");
    }

    #[test]
    fn the_agents_get_half_of_the_time_among_a_hundred_floods() {
        let mut server = Server::new();
        (0..=100).for_each(|tenant| server.add(tenant, 2000, MILLI, Duration::ZERO));
        let [agents, one, _] = server.shares(2000 * MILLI);
        assert!(agents.abs_diff(1000) <= 50 && one.abs_diff(10) <= 1, "{agents} and {one}");
    }

    #[test]
    fn throttled_work_gets_its_burst_and_then_a_twentieth_of_an_idle_core() {
        let mut server = Server::new();
        server.add(1, 10_000, MILLI, MILLI);
        assert_eq!(server.shares(100 * MILLI), [0, 100, 0]);
        let [_, later, _] = server.shares(10_000 * MILLI);
        assert!(later.abs_diff(505) <= 2, "{later}");

        server.add(0, 1000, MILLI, MILLI);
        let [agents, ..] = server.shares(1000 * MILLI);
        assert!(agents >= 945, "{agents}");
    }

    #[test]
    fn what_is_left_of_an_item_stays_before_its_tenants_later_ones() {
        let (mut queue, now) = (FairQueue::default(), Instant::now());
        ["first", "second"].into_iter().for_each(|item| queue.push(now, Tenant(1), item));
        assert_eq!(queue.pop(now), Some((Tenant(1), "first")));
        queue.charge(now, Tenant(1), Cost::default(), Some("rest"));
        assert_eq!(queue.pop(now), Some((Tenant(1), "rest")));
    }
}
