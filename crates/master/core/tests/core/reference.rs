//! A naive allocator for flat roles, with its own accounting and no index: it works out every rank
//! again for every placement, and fails if a demand that fits was ahead of the one served.

use std::collections::{BTreeMap, BTreeSet};

use allot_model::{Quantities, ResourceName};

pub struct Request {
    pub framework: String,
    pub role: String,
    pub key: String,
    pub shape: Quantities,
    pub count: u64,
}

#[derive(Default)]
pub struct Reference {
    pub weights: BTreeMap<String, f64>,
    pub requests: Vec<Request>,
    total: Quantities,
    free: BTreeMap<String, Quantities>,
    /// By framework. `held` includes offers.
    used: BTreeMap<String, Quantities>,
    held: BTreeMap<String, Quantities>,
    /// The demands that may have had to give up the floor to a rival.
    may_have_yielded: BTreeSet<(String, String)>,
}

/// The accounts that are compared at one level: roles, or the frameworks of one role.
struct Level<'a> {
    requests: Vec<&'a Request>,
    account: fn(&Request) -> &String,
    weights: Option<&'a BTreeMap<String, f64>>,
}

impl Reference {
    pub fn add_agent(&mut self, name: &str, total: Quantities) {
        self.total += &total;
        self.free.insert(name.into(), total);
    }

    pub fn free(&self) -> Quantities {
        self.free.values().fold(Quantities::default(), |sum, free| sum.checked_add(free).unwrap())
    }

    pub fn end(&mut self, framework: &str, agent: &str, amounts: &Quantities) {
        *self.free.get_mut(agent).unwrap() += amounts;
        *self.held.get_mut(framework).unwrap() -= amounts;
        *self.used.get_mut(framework).unwrap() -= amounts;
    }

    /// The pass is over, so nothing that waits may fit.
    pub fn launch_offers(&mut self) {
        self.used = self.held.clone();
        assert!(
            !self.requests.iter().any(|request| self.fits(request)),
            "something that fits was left"
        );
    }

    fn fits(&self, request: &Request) -> bool {
        request.count != 0 && self.free.values().any(|free| request.shape.fits_within(free))
    }

    fn fraction(&self, name: &ResourceName, amount: u64) -> f64 {
        amount as f64 / self.total.get(name) as f64
    }

    fn dominant(&self, amounts: &Quantities) -> (ResourceName, f64) {
        let fractions =
            amounts.iter().map(|(name, amount)| (name.clone(), self.fraction(name, amount)));
        fractions
            .fold((ResourceName::Cpus, 0.0), |top, next| if next.1 > top.1 { next } else { top })
    }

    fn rank(&self, level: &Level, request: &Request) -> f64 {
        let of = |account: &String| {
            level.requests.iter().filter(|it| (level.account)(it) == account).collect::<Vec<_>>()
        };
        let sum = |accounting: &BTreeMap<String, Quantities>, account: &String| {
            let own = accounting
                .iter()
                .filter(|(name, _)| of(account).iter().any(|it| it.framework == **name));
            own.fold(Quantities::default(), |sum, (_, amounts)| sum.checked_add(amounts).unwrap())
        };
        let weight = |account: &String| level.weights.map_or(1.0, |weights| weights[account]);
        let (account, (resource, _)) = ((level.account)(request), self.dominant(&request.shape));
        let has_stake = |account: &&String| {
            sum(&self.used, account).get(&resource) != 0
                || of(account).iter().any(|it| it.count != 0 && it.shape.get(&resource) != 0)
        };
        let siblings: BTreeSet<_> = level.requests.iter().map(|it| (level.account)(it)).collect();
        let asks = |account: &&String| {
            of(account).iter().any(|it| it.count != 0 && it.shape.get(&resource) != 0)
        };
        let (asking, settled): (Vec<_>, Vec<_>) = siblings.iter().copied().partition(asks);
        let kept: u64 = settled.into_iter().map(|it| sum(&self.used, it).get(&resource)).sum();
        let of_the_rest =
            (1.0 - self.fraction(&resource, kept)) / asking.into_iter().map(weight).sum::<f64>();
        let of_all = 1.0 / siblings.into_iter().filter(has_stake).map(weight).sum::<f64>();
        let split = weight(account) * of_all.max(of_the_rest);
        let held = sum(&self.held, account);
        let share = self.fraction(&resource, held.get(&resource));
        (if share < split - 1e-9 { share } else { self.dominant(&held).1 }) / weight(account)
    }

    /// Whether the demand takes a resource of which its framework or role holds more than of the one
    /// that dominates it. `splitting` tests the order of those.
    fn may_yield(&self, request: &Request) -> bool {
        let (mut of_role, own) = (Quantities::default(), self.held.get(&request.framework));
        for (framework, held) in &self.held {
            if self.requests.iter().any(|it| it.framework == *framework && it.role == request.role)
            {
                of_role += held;
            }
        }
        let lane = self.dominant(&request.shape).0;
        own.into_iter().chain([&of_role]).any(|held| {
            let share = |name| self.fraction(name, held.get(name));
            request.shape.iter().any(|(name, _)| share(name) > share(&lane))
        })
    }

    pub fn judge(&mut self, framework: &str, key: &str, agent: &str) {
        let name = |request: &Request| (request.framework.clone(), request.key.clone());
        let yielding: Vec<_> =
            self.requests.iter().filter(|it| self.may_yield(it)).map(name).collect();
        self.may_have_yielded.extend(yielding);
        let has_yielded = |request: &Request| self.may_have_yielded.contains(&name(request));
        let at =
            self.requests.iter().position(|it| it.framework == framework && it.key == key).unwrap();
        let served = &self.requests[at];
        let roles = Level {
            requests: self.requests.iter().collect(),
            account: |it| &it.role,
            weights: Some(&self.weights),
        };
        let peers = self.requests.iter().filter(|it| it.role == served.role).collect();
        let peers = Level { requests: peers, account: |it| &it.framework, weights: None };
        let other_roles_wait =
            self.requests.iter().any(|it| it.role != served.role && it.count != 0);
        for rival in self.requests.iter().filter(|it| self.fits(it) && it.framework != framework) {
            // Against other roles, a role that is ahead for one shape may use its turn only for such shapes.
            let is_same_lane = self.dominant(&rival.shape).0 == self.dominant(&served.shape).0;
            let level = match rival.role == served.role {
                _ if has_yielded(rival) => continue,
                true if other_roles_wait && (!is_same_lane || has_yielded(served)) => continue,
                true => &peers,
                false => &roles,
            };
            let (theirs, ours) = (self.rank(level, rival), self.rank(level, served));
            assert!(
                ours <= theirs + 1e-9,
                "{framework} at {ours} went before {} at {theirs}",
                rival.framework
            );
        }
        let shape = served.shape.clone();
        self.requests[at].count -= 1;
        *self.free.get_mut(agent).unwrap() -= &shape;
        *self.held.entry(framework.into()).or_default() += &shape;
    }
}
