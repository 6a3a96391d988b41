//! The gRPC metadata with which masters redirect callers to the leader, and the order in which a
//! client tries masters. `masters.proto` documents the protocol.

use tonic::Status;
use tonic::metadata::{MetadataMap, MetadataValue};

use crate::Masters;
use crate::masters::read_address;

/// On the refusal of a master that does not lead: the leader's address, or empty.
pub const LEADER_KEY: &str = "allot-leader";

/// On every answer of a member of a group: all members' addresses, with commas between.
pub const MASTERS_KEY: &str = "allot-masters";

const CUT_SHORT_KEY: &str = "allot-cut-short";

/// The most addresses that a client learns. A group has at most nine members.
pub(crate) const MAX_LEARNED: usize = 16;
/// The longest name in DNS, and a port.
const ADDRESS_BYTES: usize = 260;

/// The status of a call during which the master stopped, or stopped leading. It may have taken effect.
pub fn cut_short(message: &str) -> Status {
    let mut status = Status::unavailable(message);
    status.metadata_mut().insert(CUT_SHORT_KEY, MetadataValue::from_static("true"));
    status
}

/// Whether [`cut_short`] made this.
pub fn is_cut_short(status: &Status) -> bool {
    status.metadata().contains_key(CUT_SHORT_KEY)
}

/// Whether a master that does not lead has sent this, in which case it has not acted on the call.
pub fn is_redirection(status: &Status) -> bool {
    status.metadata().contains_key(LEADER_KEY)
}

/// The addresses under `key`, less any that are malformed or beyond the limit.
pub(crate) fn addresses_in(metadata: &MetadataMap, key: &str) -> Vec<String> {
    let list = metadata.get(key).and_then(|value| value.to_str().ok()).unwrap_or_default();
    well_formed(list.split(','))
}

fn well_formed<'a>(items: impl Iterator<Item = &'a str>) -> Vec<String> {
    let items = items.map(str::trim).filter(|item| item.len() <= ADDRESS_BYTES);
    items.filter_map(read_address).take(MAX_LEARNED).collect()
}

/// The masters that a client knows of, and the order in which to ask them.
#[derive(Debug)]
pub(crate) struct KnownMasters {
    /// Never forgotten.
    given: Vec<String>,
    /// Addresses that masters have reported, most recent first.
    learned: Vec<String>,
    /// The last that led, or was said to.
    leader: Option<String>,
    /// Masters that claimed to lead and then failed the client, oldest first.
    passed_over: Vec<String>,
}

impl KnownMasters {
    pub fn new(given: &Masters, remembered: &[String]) -> Self {
        let learned = well_formed(remembered.iter().map(String::as_str));
        Self { given: given.addresses().into(), learned, leader: None, passed_over: Vec::new() }
    }

    /// Each address once, the likeliest leader first.
    pub fn order(&self) -> Vec<String> {
        let known = self.leader.iter().chain(&self.given).chain(&self.learned);
        let mut order = distinct(known);
        order.sort_by_key(|address| self.passed_over.iter().position(|it| it == address));
        order
    }

    pub fn is_group(&self) -> bool {
        self.given.len() > 1 || !self.learned.is_empty()
    }

    /// Adds what any master reports. It removes nothing, since the report may be out of date or
    /// about another cluster.
    pub fn learn(&mut self, members: &[String], leader: Option<&String>) {
        self.learned = distinct(leader.into_iter().chain(members).chain(&self.learned));
        self.learned.truncate(MAX_LEARNED);
        self.leader = leader.cloned().or(self.leader.take());
    }

    /// Replaces all that was learned with what the client's own leader reports.
    pub fn set_members(&mut self, leader: &str, members: &[String]) {
        self.leader = Some(leader.into());
        self.learned = members.into();
        self.passed_over.clear();
    }

    pub fn pass_over(&mut self, address: &str) {
        let known = self.order();
        self.passed_over.retain(|it| it != address && known.contains(it));
        self.passed_over.push(address.into());
    }
}

fn distinct<'a>(addresses: impl Iterator<Item = &'a String>) -> Vec<String> {
    let mut seen = std::collections::BTreeSet::new();
    addresses.filter(|&address| seen.insert(address)).cloned().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn list(text: &str) -> Vec<String> {
        text.split(' ').map(|host| format!("{host}:1")).collect()
    }

    #[test]
    fn the_named_leader_comes_first_and_only_a_leader_makes_a_client_forget() {
        let mut known_masters = KnownMasters::new(&"a:1".parse().unwrap(), &[]);
        assert!(!known_masters.is_group());
        known_masters.learn(&list("a b c"), list("c").first());
        known_masters.learn(&list("d"), None);
        assert_eq!((known_masters.order(), known_masters.is_group()), (list("c a d b"), true));
        known_masters.set_members("e:1", &list("d e"));
        assert_eq!(known_masters.order(), list("e a d"));
    }

    #[test]
    fn leaders_of_no_use_take_turns_at_the_end_whoever_names_them() {
        let mut known_masters = KnownMasters::new(&"a:1,b:1".parse().unwrap(), &list("c"));
        known_masters.pass_over("a:1");
        known_masters.learn(&[], list("a").first());
        assert_eq!(known_masters.order(), list("b c a"));
        known_masters.pass_over("b:1");
        known_masters.pass_over("a:1");
        assert_eq!(known_masters.order(), list("c b a"));
    }

    #[test]
    fn what_is_learned_is_well_formed_and_bounded() {
        let many: Vec<_> = (0..100).map(|n| format!("m{n}:1")).collect();
        let text = format!("a b,,x:0,{}:1, {}", "h".repeat(300), many.join(","));
        let mut metadata = MetadataMap::new();
        metadata.insert(MASTERS_KEY, text.parse().unwrap());
        assert_eq!(addresses_in(&metadata, MASTERS_KEY), many[..MAX_LEARNED]);
        let mut known_masters = KnownMasters::new(&"a:1".parse().unwrap(), &[]);
        many.chunks(10).for_each(|members| known_masters.learn(members, None));
        assert_eq!(known_masters.order().len(), 1 + MAX_LEARNED);
    }
}
