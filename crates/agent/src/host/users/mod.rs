//! The Unix users that tasks may run as, at one moment. A launch reads only this, so that a slow
//! directory service cannot stall it. `look_up` asks that service.

pub(crate) mod look_up;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use nix::unistd::{self, geteuid};
use tokio::sync::watch;

use crate::formats::Credentials;

/// How many users the error for a user that is not permitted names.
const NAMED_IN_ERROR: usize = 10;

/// Always holds the latest users.
pub(crate) type CurrentUsers = watch::Receiver<Arc<Users>>;

#[derive(Clone, PartialEq)]
pub(crate) struct User {
    pub name: String,
    /// `None` for the agent's own user.
    pub credentials: Option<Credentials>,
    is_permitted: bool,
}

impl User {
    pub fn uid(&self) -> u32 {
        self.credentials.as_ref().map_or_else(|| geteuid().as_raw(), |it| it.uid)
    }
}

#[derive(Clone, Default, PartialEq)]
pub(crate) struct Users {
    /// Everyone who has been permitted since the agent started, in the order in which they first
    /// were. A removed user stays, because its tasks may still run, and because the order decides
    /// which ids each user's images get.
    known: Vec<User>,
    /// The user of a task that names none.
    pub default: String,
    /// The advice in the error for a user that is not permitted.
    remedy: &'static str,
}

impl Users {
    pub fn own(embedded: bool) -> Self {
        let entry = unistd::User::from_uid(geteuid()).ok().flatten();
        let name = entry.map_or_else(|| geteuid().to_string(), |user| user.name);
        let remedy = if embedded {
            "--local and dev never change the user; leave out --user, or use a cluster"
        } else {
            "only an agent run by root can change the user"
        };
        let default = name.clone();
        Self { known: vec![User { name, credentials: None, is_permitted: true }], default, remedy }
    }

    /// Permits exactly these users from now on.
    fn permit(&mut self, default: &str, permitted: Vec<(String, Credentials)>) {
        self.default = default.into();
        self.remedy = "choose one of those, or add the user to the agent's --task-users";
        let mut places = BTreeMap::new();
        for (place, user) in self.known.iter_mut().enumerate() {
            user.is_permitted = false;
            places.insert((user.name.clone(), user.uid()), place);
        }
        for (name, credentials) in permitted {
            let place = places.get(&(name.clone(), credentials.uid));
            let user = User { name, credentials: Some(credentials), is_permitted: true };
            match place {
                Some(&place) => self.known[place] = user,
                None => self.known.push(user),
            }
        }
    }

    pub fn permitted(&self) -> impl Iterator<Item = &User> {
        self.known.iter().filter(|user| user.is_permitted)
    }

    /// Those that running tasks may have, so also those of removed users.
    pub fn uids(&self) -> impl Iterator<Item = u32> {
        self.known.iter().map(User::uid)
    }

    /// It may be a removed user.
    pub fn with_uid(&self, uid: u32) -> Option<&User> {
        self.known.iter().find(|user| user.uid() == uid)
    }

    /// Whether the user is permitted, or has been since the agent started.
    pub fn knows(&self, wanted: Option<&str>) -> bool {
        wanted.is_none_or(|name| self.known.iter().any(|user| user.name == name))
    }

    /// The names to report to the master, which places no other user's tasks here.
    pub fn reported(&self) -> BTreeSet<String> {
        self.permitted().map(|user| user.name.clone()).collect()
    }

    /// Whether every task runs as the agent's own user.
    pub fn is_fixed(&self) -> bool {
        self.known.iter().all(|user| user.credentials.is_none())
    }

    pub fn choose(&self, wanted: Option<&str>) -> Result<&User, String> {
        let wanted = wanted.unwrap_or(&self.default);
        self.permitted().find(|user| user.name == wanted).ok_or_else(|| {
            let mut names = self.permitted().map(|user| &*user.name);
            let some = Vec::from_iter(names.by_ref().take(NAMED_IN_ERROR)).join(", ");
            let more = if names.next().is_some() { " and others" } else { "" };
            let remedy = self.remedy;
            format!(
                "user {wanted:?} is not permitted: this agent runs tasks as {some}{more}; {remedy}"
            )
        })
    }
}
