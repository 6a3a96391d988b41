//! The Unix users that tasks may run as. They are looked up once, so that a slow directory service
//! cannot stall a launch.

use std::collections::BTreeSet;
use std::ffi::CString;

use allot_model::{Invalid, limits};
use nix::unistd::{self, geteuid};

use crate::formats::Credentials;

pub(crate) struct User {
    pub name: String,
    /// `None` for the agent's own user.
    pub credentials: Option<Credentials>,
}

pub(crate) struct Users {
    /// Never empty. The first is the default.
    permitted: Vec<User>,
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
        Self { permitted: vec![User { name, credentials: None }], remedy }
    }

    pub fn look_up(names: &[String]) -> Result<Self, Invalid> {
        if names.is_empty() {
            return Err(Invalid::new(
                "--task-users is empty; name a user for tasks, such as nobody",
            ));
        }
        Invalid::unless_within("task users", names.len(), limits::AGENT_USERS)?;
        Ok(Self {
            permitted: names.iter().map(|name| look_up(name)).collect::<Result<_, _>>()?,
            remedy: "choose one of those, or add the user to the agent's --task-users",
        })
    }

    pub fn iter(&self) -> impl Iterator<Item = &User> {
        self.permitted.iter()
    }

    pub fn uids(&self) -> impl Iterator<Item = u32> {
        self.iter().map(|user| user.credentials.as_ref().map_or(geteuid().as_raw(), |it| it.uid))
    }

    /// The names to report to the master, which places no other user's tasks here.
    pub fn reported(&self) -> BTreeSet<String> {
        self.iter().map(|user| user.name.clone()).collect()
    }

    /// Whether every task runs as the agent's own user.
    pub fn is_fixed(&self) -> bool {
        self.iter().all(|user| user.credentials.is_none())
    }

    pub fn choose(&self, wanted: Option<&str>) -> Result<&User, String> {
        self.iter().find(|user| wanted.is_none_or(|name| user.name == name)).ok_or_else(|| {
            let permitted = self.iter().map(|user| &*user.name).collect::<Vec<_>>().join(", ");
            let remedy = self.remedy;
            let wanted = wanted.unwrap_or_default();
            format!(
                "user {wanted:?} is not permitted: this agent runs tasks as {permitted}; {remedy}"
            )
        })
    }
}

fn look_up(name: &str) -> Result<User, Invalid> {
    let invalid = |why: String| Invalid::value("task user", name, why);
    let failed = |errno| invalid(format!("the look-up failed: {errno}"));
    let missing = || invalid("there is no such user; create it, or change --task-users".into());
    let user = unistd::User::from_name(name).map_err(failed)?.ok_or_else(missing)?;
    let c_name = CString::new(name).map_err(|_| missing())?;
    let groups = unistd::getgrouplist(&c_name, user.gid).map_err(failed)?;
    let groups = groups.into_iter().map(|group| group.as_raw()).collect();
    let credentials = Credentials { uid: user.uid.as_raw(), gid: user.gid.as_raw(), groups };
    Ok(User { name: name.into(), credentials: Some(credentials) })
}
