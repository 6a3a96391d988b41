//! Turns the entries of `--task-users` into users, by asking the machine's directory (NSS). That
//! may block for a long time, so it must not happen in the agent's loop.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::CString;

use allot_model::{Invalid, limits};
use nix::errno::Errno;
use nix::unistd;

use super::Users;
use crate::formats::Credentials;

/// Lower uids are those of root and of system accounts, which a group never admits.
const FIRST_PERSONAL_UID: u32 = 1000;

/// `Ok(None)` means that there is no such name, and an error that the answer is unknown.
pub(crate) trait Directory {
    fn user(&self, name: &str) -> nix::Result<Option<Credentials>>;
    fn members(&self, group: &str) -> nix::Result<Option<Vec<String>>>;
}

/// This machine's directory.
pub(crate) struct Nss;

impl Directory for Nss {
    fn user(&self, name: &str) -> nix::Result<Option<Credentials>> {
        let Ok(c_name) = CString::new(name) else { return Ok(None) };
        let Some(user) = found(unistd::User::from_name(name))? else { return Ok(None) };
        let groups = unistd::getgrouplist(&c_name, user.gid)?;
        let groups = groups.into_iter().map(|group| group.as_raw()).collect();
        Ok(Some(Credentials { uid: user.uid.as_raw(), gid: user.gid.as_raw(), groups }))
    }

    fn members(&self, group: &str) -> nix::Result<Option<Vec<String>>> {
        Ok(found(unistd::Group::from_name(group))?.map(|group| group.mem))
    }
}

/// Some NSS modules report an unknown name as an error, as getpwnam(3) allows.
fn found<T>(answer: nix::Result<Option<T>>) -> nix::Result<Option<T>> {
    match answer {
        Err(Errno::ENOENT | Errno::ESRCH) => Ok(None),
        answer => answer,
    }
}

/// Checks the form of [`Config::task_users`](crate::Config::task_users), and looks nothing up.
pub fn check_task_users(entries: &[impl AsRef<str>]) -> Result<(), Invalid> {
    Invalid::unless_within("task users", entries.len(), limits::AGENT_USERS)?;
    match entries.first().map(AsRef::as_ref) {
        None => Err(Invalid::new("--task-users is empty; name at least one, such as nobody")),
        Some(first) if first.starts_with('@') => Err(Invalid::new(format!(
            "--task-users must begin with the default user, and not with a group; write \
             nobody,{first}"
        ))),
        Some(_) => Ok(()),
    }
}

/// The entries of `--task-users`: a user, who is the default, and then users and `@GROUP`s.
pub(crate) struct Entries(Vec<String>);

impl Entries {
    pub fn new(entries: Vec<String>) -> Result<Self, Invalid> {
        check_task_users(&entries).map(|()| Self(entries))
    }
}

/// The directory's latest answers. They stand in for those that it fails to give.
#[derive(Default)]
struct Answers {
    users: BTreeMap<String, Credentials>,
    groups: BTreeMap<String, Vec<String>>,
}

pub(crate) struct LookUp {
    pub entries: Entries,
    pub users: Users,
    /// Why an entry or a member of a group is left out, or is out of date.
    pub problems: Vec<String>,
    answers: Answers,
    /// Root must be permitted from the start, when the gateway decides whether to trust it.
    may_permit_root: bool,
}

impl LookUp {
    /// Fails if the default user does not exist. Any other may appear later.
    pub fn first(entries: Entries, directory: &impl Directory) -> Result<Self, Invalid> {
        let mut look_up = Self {
            entries,
            users: Users::default(),
            problems: Vec::new(),
            answers: Answers::default(),
            may_permit_root: true,
        };
        look_up.repeat(directory);
        look_up.may_permit_root = look_up.users.uids().any(|uid| uid == 0);
        match look_up.why_no_default() {
            Some(why) => Err(Invalid::new(why)),
            None => Ok(look_up),
        }
    }

    /// No other user takes a missing default's place, since that would be somebody's own account.
    pub fn why_no_default(&self) -> Option<String> {
        // The default is looked up first.
        let problem = self.problems.first().filter(|_| self.users.choose(None).is_err())?;
        Some(format!("the default task user is not available: {problem}"))
    }

    pub fn repeat(&mut self, directory: &impl Directory) {
        let earlier = std::mem::take(&mut self.answers);
        let mut round =
            Round { directory, earlier, answers: Answers::default(), problems: Vec::new() };
        let mut permitted = Vec::new();
        for entry in &self.entries.0 {
            match entry.strip_prefix('@') {
                Some(group) => permitted.extend(round.members(group)),
                None => permitted.extend(round.listed(entry, self.may_permit_root)),
            }
        }
        let mut names = BTreeSet::new();
        permitted.retain(|(name, _)| names.insert(name.clone()));
        if permitted.len() > limits::AGENT_USERS {
            round.problems.push(format!("only the first {} are permitted", limits::AGENT_USERS));
            permitted.truncate(limits::AGENT_USERS);
        }
        self.users.permit(&self.entries.0[0], permitted);
        self.answers = round.answers;
        self.problems = round.problems;
    }
}

/// One pass over the entries.
struct Round<'a, D> {
    directory: &'a D,
    earlier: Answers,
    answers: Answers,
    problems: Vec<String>,
}

impl<D: Directory> Round<'_, D> {
    fn listed(&mut self, name: &str, may_be_root: bool) -> Option<(String, Credentials)> {
        let user = self.user(name)?;
        if user.uid == 0 && !may_be_root {
            self.problems.push(format!("{name:?} has uid 0, and is permitted only by a restart"));
            return None;
        }
        Some((name.into(), user))
    }

    /// In the order of their uids, which is the same on every machine.
    fn members(&mut self, group: &str) -> Vec<(String, Credentials)> {
        let earlier = self.earlier.groups.get(group);
        let answer = self.directory.members(group);
        let Some(names) = settle("group", group, answer, earlier, &mut self.problems) else {
            return Vec::new();
        };
        self.answers.groups.insert(group.into(), names.clone());
        let mut members = Vec::new();
        for name in names {
            let Some(user) = self.user(&name) else { continue };
            if user.uid < FIRST_PERSONAL_UID {
                self.problems.push(format!(
                    "@{group} does not permit {name:?}, whose uid is below {FIRST_PERSONAL_UID}"
                ));
            } else {
                members.push((name, user));
            }
        }
        members.sort_by_key(|(_, user)| user.uid);
        members
    }

    fn user(&mut self, name: &str) -> Option<Credentials> {
        // The master would refuse an agent that reports such a name.
        if name.len() > limits::NAME_BYTES || name.contains(char::is_control) {
            self.problems.push(format!("{name:?} is not a valid name for a user"));
            return None;
        }
        let earlier = self.earlier.users.get(name);
        let user = settle("user", name, self.directory.user(name), earlier, &mut self.problems)?;
        self.answers.users.insert(name.into(), user.clone());
        Some(user)
    }
}

/// The directory's answer, or its earlier one if it has failed.
fn settle<T: Clone>(
    kind: &str,
    name: &str,
    answer: nix::Result<Option<T>>,
    earlier: Option<&T>,
    problems: &mut Vec<String>,
) -> Option<T> {
    match answer {
        Ok(Some(found)) => Some(found),
        Ok(None) => {
            problems
                .push(format!("there is no {kind} {name:?}; create it, or change --task-users"));
            None
        }
        Err(errno) => {
            problems.push(format!("the look-up of {kind} {name:?} failed: {errno}"));
            earlier.cloned()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Has one group, `people`.
    struct Machine {
        uids: BTreeMap<&'static str, u32>,
        people: Vec<&'static str>,
        is_failing: bool,
    }

    impl Directory for Machine {
        fn user(&self, name: &str) -> nix::Result<Option<Credentials>> {
            let user = |&uid: &u32| Credentials { uid, gid: uid, groups: Vec::new() };
            if self.is_failing { Err(Errno::EIO) } else { Ok(self.uids.get(name).map(user)) }
        }

        fn members(&self, group: &str) -> nix::Result<Option<Vec<String>>> {
            let members = self.people.iter().map(|name| name.to_string()).collect();
            if self.is_failing {
                Err(Errno::EIO)
            } else {
                Ok((group == "people").then_some(members))
            }
        }
    }

    fn machine(people: &[&'static str]) -> Machine {
        let uids = [("root", 0), ("daemon", 1), ("ann", 1001), ("bob", 1002), ("nobody", 65534)];
        Machine { uids: uids.into(), people: people.into(), is_failing: false }
    }

    fn entries(text: &str) -> Result<Entries, Invalid> {
        Entries::new(text.split(',').map(String::from).collect())
    }

    fn start(text: &str, machine: &Machine) -> LookUp {
        LookUp::first(entries(text).unwrap(), machine).unwrap()
    }

    fn permitted(look_up: &LookUp) -> String {
        Vec::from_iter(look_up.users.reported()).join(",")
    }

    #[test]
    fn a_group_never_permits_root_or_a_system_account() {
        let machine = machine(&["root", "daemon", "ann"]);
        let look_up = start("nobody,@people", &machine);
        assert_eq!(permitted(&look_up), "ann,nobody");
        assert!(look_up.problems[0].contains("\"root\", whose uid is below 1000"));
        assert_eq!(permitted(&start("nobody,@people,daemon", &machine)), "ann,daemon,nobody");
    }

    #[test]
    fn root_is_permitted_only_from_the_start() {
        let mut machine = machine(&[]);
        let mut look_up = start("nobody,late", &machine);
        machine.uids.insert("late", 0);
        look_up.entries = entries("nobody,late,root").unwrap();
        look_up.repeat(&machine);
        assert_eq!(permitted(&look_up), "nobody");

        let mut look_up = start("root", &machine);
        look_up.repeat(&machine);
        assert_eq!(permitted(&look_up), "root");
    }

    #[test]
    fn users_come_and_go_and_keep_their_order() {
        let mut machine = machine(&["bob"]);
        let mut look_up = start("nobody,late,@people", &machine);
        assert!(look_up.problems[0].starts_with("there is no user \"late\""));

        machine.uids.insert("late", 1003);
        machine.people = vec!["ann"];
        look_up.repeat(&machine);
        assert_eq!(permitted(&look_up), "ann,late,nobody");
        assert!(look_up.problems.is_empty());
        assert!(look_up.users.choose(Some("bob")).is_err() && look_up.users.knows(Some("bob")));
        assert_eq!(Vec::from_iter(look_up.users.uids()), [65534, 1002, 1003, 1001]);
    }

    #[test]
    fn a_failing_directory_changes_nothing_but_the_list_still_does() {
        let mut machine = machine(&["ann"]);
        let mut look_up = start("nobody,bob,@people", &machine);
        machine.is_failing = true;
        look_up.repeat(&machine);
        assert_eq!(permitted(&look_up), "ann,bob,nobody");

        look_up.entries = entries("nobody,@people").unwrap();
        look_up.repeat(&machine);
        assert_eq!(permitted(&look_up), "ann,nobody");
    }

    #[test]
    fn nobody_else_becomes_the_default() {
        let mut machine = machine(&["ann"]);
        assert!(entries("@people").is_err());
        assert!(LookUp::first(entries("late,ann").unwrap(), &machine).is_err());

        let mut look_up = start("bob,@people", &machine);
        machine.uids.remove("bob");
        look_up.repeat(&machine);
        assert!(look_up.users.choose(None).is_err());
        assert!(look_up.why_no_default().unwrap().contains("there is no user \"bob\""));
    }
}
