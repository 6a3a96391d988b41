//! Counts a port's connections by holder, and decides which to close when the port is full. It
//! touches no clock or socket.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap};
use std::net::{IpAddr, Ipv6Addr};
use std::time::Duration;

use tokio::time::Instant;

use super::{Class, Holder};

const MAX_ANONYMOUS: usize = 1024;
/// On a full port, an anonymous connection is not closed before it is this old. Otherwise many
/// agents that connect at once would evict each other in the middle of their handshakes.
const GRACE: Duration = Duration::from_secs(1);
/// The same for an address with more than `FEW` anonymous connections, so that a flood from one
/// address delays others less.
const SHORT_GRACE: Duration = Duration::from_millis(250);
const FEW: usize = 16;

pub(super) type Id = u64;

pub(super) struct Table {
    capacity: usize,
    next_id: Id,
    open: HashMap<Id, Entry>,
    /// By source, oldest first.
    anonymous: HashMap<IpAddr, BTreeSet<(Instant, Id)>>,
    by_holder: HashMap<(Class, String), usize>,
    by_class: [usize; 3],
    /// Told to close, and still open.
    evicted: usize,
}

struct Entry {
    source: IpAddr,
    state: State,
}

enum State {
    Anonymous(Instant),
    Held((Class, String)),
    Evicted,
}

/// What must happen before a full port can admit a connection.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Full {
    Evict(Id),
    /// Wait until a connection closes, or until this time.
    Wait(Instant),
}

/// IPv6 addresses are grouped by their /64 prefix, since one machine may have all of it.
fn source_of(address: IpAddr) -> IpAddr {
    match address.to_canonical() {
        IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() & (u128::MAX << 64)).into(),
        address => address,
    }
}

impl Table {
    pub fn new(capacity: usize) -> Self {
        Self {
            capacity,
            next_id: 0,
            open: HashMap::new(),
            anonymous: HashMap::new(),
            by_holder: HashMap::new(),
            by_class: [0; 3],
            evicted: 0,
        }
    }

    /// A new connection is anonymous.
    pub fn admit(&mut self, now: Instant, from: IpAddr) -> Result<Id, Full> {
        let source = source_of(from);
        let anonymous = self.open.len() - self.by_class.iter().sum::<usize>();
        if self.open.len() >= self.capacity || anonymous >= MAX_ANONYMOUS {
            return Err(self.make_room(now, source));
        }
        self.next_id += 1;
        self.insert(self.next_id, Entry { source, state: State::Anonymous(now) });
        Ok(self.next_id)
    }

    /// Evicts the oldest anonymous connection of the source address that has the most.
    fn make_room(&mut self, now: Instant, newcomer: IpAddr) -> Full {
        let sources = self.anonymous.values().filter_map(|it| Some((it.len(), *it.first()?)));
        let largest = sources.max_by_key(|&(count, oldest)| (count, Reverse(oldest)));
        let Some((count, (since, id))) = largest.filter(|_| self.evicted == 0) else {
            return Full::Wait(now + GRACE);
        };
        let newcomers = self.anonymous.get(&newcomer).map_or(0, BTreeSet::len);
        let grace = if count > newcomers + FEW {
            Duration::ZERO
        } else if count > FEW {
            SHORT_GRACE
        } else {
            GRACE
        };
        if now < since + grace {
            return Full::Wait(since + grace);
        }
        self.set(id, State::Evicted);
        Full::Evict(id)
    }

    /// Counts the connection against `holder`. The error names the limit that was reached.
    pub fn hold(&mut self, id: Id, holder: &Holder) -> Result<(), String> {
        if self.open.get(&id).is_none_or(|it| matches!(it.state, State::Evicted)) {
            return Err("the connection is being closed; connect again".into());
        }
        let key = (holder.class, holder.name.clone());
        let name = &holder.name;
        let held = self.by_holder.get(&key).copied().unwrap_or(0);
        if held >= holder.most {
            return Err(format!("{name} has its limit of {held} connections"));
        }
        if !self.has_room(holder.class, held) {
            return Err(format!(
                "{name} has {held} connections, and the rest are in use or kept for others; close \
                 some, or have the server's limit on open files raised"
            ));
        }
        self.set(id, State::Held(key));
        Ok(())
    }

    /// Part of the capacity is always left for anonymous connections. Of the rest, an eighth is
    /// reserved for admins and an eighth for workers. Tenants share half, and a tenant must leave
    /// as many of those free as it holds.
    fn has_room(&self, class: Class, held: usize) -> bool {
        let room = self.capacity - MAX_ANONYMOUS.min(self.capacity / 8);
        let [admins, workers, tenants] = self.by_class;
        let spares_admins = workers + tenants < room - room / 8;
        let spares_workers = admins + tenants < room - room / 8;
        admins + workers + tenants < room
            && match class {
                Class::Admin => spares_workers,
                Class::Worker => spares_admins,
                Class::Tenant => spares_admins && spares_workers && held + tenants < room / 2,
            }
    }

    /// Makes a held connection anonymous again, and says whether it was held.
    pub fn release(&mut self, now: Instant, id: Id) -> bool {
        let is_held = self.open.get(&id).is_some_and(|it| matches!(it.state, State::Held(_)));
        if is_held {
            self.set(id, State::Anonymous(now));
        }
        is_held
    }

    pub fn close(&mut self, id: Id) {
        self.remove(id);
    }

    fn set(&mut self, id: Id, state: State) {
        if let Some(source) = self.remove(id) {
            self.insert(id, Entry { source, state });
        }
    }

    fn insert(&mut self, id: Id, entry: Entry) {
        match &entry.state {
            State::Anonymous(since) => {
                self.anonymous.entry(entry.source).or_default().insert((*since, id));
            }
            State::Held(key) => {
                self.by_class[key.0 as usize] += 1;
                *self.by_holder.entry(key.clone()).or_default() += 1;
            }
            State::Evicted => self.evicted += 1,
        }
        self.open.insert(id, entry);
    }

    fn remove(&mut self, id: Id) -> Option<IpAddr> {
        let Entry { source, state } = self.open.remove(&id)?;
        match state {
            State::Anonymous(since) => {
                let others = self.anonymous.entry(source).or_default();
                others.remove(&(since, id));
                if others.is_empty() {
                    self.anonymous.remove(&source);
                }
            }
            State::Held(key) => {
                self.by_class[key.0 as usize] -= 1;
                if let Some(count @ 2..) = self.by_holder.remove(&key) {
                    self.by_holder.insert(key, count - 1);
                }
            }
            State::Evicted => self.evicted -= 1,
        }
        Some(source)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ip(last: u8) -> IpAddr {
        [10, 0, 0, last].into()
    }

    /// How many connections the holder gets before it is refused.
    fn fill(table: &mut Table, class: Class, name: &str, most: usize) -> usize {
        let holder = Holder { class, name: name.into(), most };
        let takes_one = |_: &usize| {
            let id = table.admit(Instant::now(), ip(1)).expect("room for a newcomer");
            table.hold(id, &holder).inspect_err(|_| table.close(id)).is_ok()
        };
        (0..).take_while(takes_one).count()
    }

    #[test]
    fn each_tenant_leaves_room_for_the_next_and_all_of_them_for_agents_and_admins() {
        let mut table = Table::new(192);
        let tenants = ["a", "b", "c"].map(|name| fill(&mut table, Class::Tenant, name, 4000));
        assert_eq!(tenants, [42, 21, 11]);
        assert_eq!(fill(&mut table, Class::Tenant, "d", 2), 2);
        assert_eq!(fill(&mut table, Class::Worker, "agents", usize::MAX), 71);
        assert_eq!(fill(&mut table, Class::Admin, "admin", usize::MAX), 21);
    }

    #[test]
    fn admins_leave_room_for_agents() {
        let mut table = Table::new(192);
        assert_eq!(fill(&mut table, Class::Admin, "admin", usize::MAX), 147);
        assert_eq!(fill(&mut table, Class::Worker, "agents", usize::MAX), 21);
    }

    #[test]
    fn a_flood_gives_way_to_another_address_at_once_and_to_itself_after_a_grace() {
        let (mut table, now) = (Table::new(40), Instant::now());
        table.admit(now, ip(1)).unwrap();
        let flood: Vec<_> = (0..39).map(|_| table.admit(now, ip(2)).unwrap()).collect();
        assert_eq!(table.admit(now, ip(2)), Err(Full::Wait(now + SHORT_GRACE)));
        assert_eq!(table.admit(now, ip(3)), Err(Full::Evict(flood[0])));
        assert_eq!(table.admit(now, ip(3)), Err(Full::Wait(now + GRACE)));
        table.close(flood[0]);
        table.admit(now, ip(3)).unwrap();
        assert_eq!(table.admit(now + SHORT_GRACE, ip(2)), Err(Full::Evict(flood[1])));
    }

    #[test]
    fn a_rush_from_many_addresses_waits_for_the_oldest_handshake() {
        let (mut table, now) = (Table::new(100_000), Instant::now());
        let rush = (0..MAX_ANONYMOUS).map(|it| table.admit(now, ip(it as u8)).unwrap());
        let first = Vec::from_iter(rush)[0];
        assert_eq!(table.admit(now, ip(0)), Err(Full::Wait(now + GRACE)));
        assert_eq!(table.admit(now + GRACE, ip(0)), Err(Full::Evict(first)));
    }

    #[test]
    fn in_any_order_of_events_a_held_connection_is_never_evicted_and_nothing_is_left() {
        for seed in 0..50 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut table, mut now) = (Table::new(24), Instant::now());
            let (mut open, mut held) = (Vec::new(), BTreeSet::new());
            for _ in 0..1000 {
                now += Duration::from_millis(random.u64(..100));
                match (random.u8(..6), random.choice(&open).copied()) {
                    (0, Some(id)) => {
                        table.close(id);
                        open.retain(|it| *it != id);
                    }
                    (1, Some(id)) => assert_eq!(table.release(now, id), held.remove(&id)),
                    (2 | 3, Some(id)) => {
                        let class = [Class::Admin, Class::Worker, Class::Tenant][random.usize(..3)];
                        let holder = Holder { class, name: random.u8(..3).to_string(), most: 5 };
                        held.extend(table.hold(id, &holder).map(|()| id));
                    }
                    _ => match table.admit(now, ip(random.u8(..3))) {
                        Ok(id) => open.push(id),
                        Err(Full::Evict(id)) => assert!(!held.contains(&id), "seed {seed}"),
                        Err(Full::Wait(until)) => assert!(until > now, "seed {seed}"),
                    },
                }
                assert!(open.len() <= 24, "seed {seed}");
            }
            open.into_iter().for_each(|id| table.close(id));
            assert!(table.anonymous.is_empty() && table.by_holder.is_empty(), "seed {seed}");
            assert_eq!((table.by_class, table.evicted), ([0; 3], 0), "seed {seed}");
        }
    }
}
