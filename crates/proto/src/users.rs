//! Lists of this machine's users, as `--allow-users` and `--master-user` take them.

use std::collections::BTreeSet;
use std::str::FromStr;

use allot_model::Invalid;
use nix::unistd::{User, geteuid};

use crate::OpenSocket;

const EVERYONE: &str = "*";

/// Users by name or number, written `alice,1001`. `*` is everyone. The default is no one.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct LocalUsers(Vec<String>);

/// [`LocalUsers`] that have been looked up.
#[derive(Clone, Debug)]
pub struct UserIds {
    is_everyone: bool,
    ids: BTreeSet<u32>,
}

impl FromStr for LocalUsers {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        if text.contains(|it: char| it.is_control() || it == ':' || it == ';') {
            return Err(Invalid::value("users", text, "write names or numbers, as in alice,1001"));
        }
        Ok(Self(text.split([',', ' ']).filter(|it| !it.is_empty()).map(String::from).collect()))
    }
}

impl LocalUsers {
    /// Every user.
    pub fn everyone() -> Self {
        Self(vec![EVERYONE.into()])
    }

    /// Whether it names no one.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn is_everyone(&self) -> bool {
        self.0.iter().any(|it| it == EVERYONE)
    }

    /// Fails for a name that this machine does not know. `flag` is for the message.
    pub fn look_up(&self, flag: &str) -> Result<UserIds, Invalid> {
        let id_of = |name: &String| match name.parse() {
            Ok(id) => Ok(id),
            Err(_) => match User::from_name(name) {
                Ok(Some(user)) => Ok(user.uid.as_raw()),
                Ok(None) => Err(Invalid::value(flag, name, "this machine has no such user")),
                Err(why) => Err(Invalid::value(flag, name, format!("the look-up failed: {why}"))),
            },
        };
        let ids = self.0.iter().filter(|it| *it != EVERYONE).map(id_of);
        Ok(UserIds { is_everyone: self.is_everyone(), ids: ids.collect::<Result<_, _>>()? })
    }
}

impl UserIds {
    /// These, root and this process's own user.
    #[must_use]
    pub fn and_own(self) -> Self {
        self.and_own_except(&[])
    }

    /// As [`and_own`](Self::and_own), but it adds none of `others`.
    #[must_use]
    pub fn and_own_except(mut self, others: &[u32]) -> Self {
        self.ids.extend([0, geteuid().as_raw()].into_iter().filter(|it| !others.contains(it)));
        self
    }

    /// Whether there is no need to ask who is at the other end.
    pub fn is_everyone(&self) -> bool {
        self.is_everyone
    }

    pub(crate) fn has(&self, uid: u32) -> bool {
        self.ids.contains(&uid)
    }

    /// If the user of `socket` is not allowed, the message that tells them. `server` is its
    /// subject, such as "this master".
    pub fn denial(&self, server: &str, socket: Option<OpenSocket>) -> Option<String> {
        let (who, entry) = match socket {
            _ if self.is_everyone => return None,
            None => ("it cannot tell whose this connection is".into(), "'*'".into()),
            Some(it) if it.is_ambiguous() => {
                ("its user namespace hides whose this connection is".into(), "'*'".into())
            }
            Some(it) if self.has(it.uid) => return None,
            Some(it) => (format!("you are uid {}", it.uid), it.uid.to_string()),
        };
        Some(format!(
            "{server} serves only the users that it allows, and {who}; run the command as its own \
             user or as root, or have it started with --allow-users {entry}"
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ids(text: &str) -> Result<UserIds, Invalid> {
        text.parse::<LocalUsers>()?.look_up("--allow-users")
    }

    fn denial(users: &UserIds, uid: u32) -> Option<String> {
        users.denial("this master", Some(OpenSocket { uid, inode: 1 }))
    }

    #[test]
    fn a_list_has_names_numbers_or_everyone() {
        let users = ids("root, 4242").unwrap();
        assert_eq!((denial(&users, 0), denial(&users, 4242)), (None, None));
        assert!(denial(&users, 4243).unwrap().ends_with("--allow-users 4243"));
        assert!(users.denial("this master", None).unwrap().contains("cannot tell"));
        assert!(denial(&ids("").unwrap(), 0).is_some());
        assert_eq!(ids("*").unwrap().denial("this master", None), None);
    }

    #[test]
    fn a_mistake_is_named() {
        let error = ids("root,no-such-user").unwrap_err().to_string();
        assert!(error.contains("\"no-such-user\"") && error.contains("no such user"), "{error}");
        assert!(ids("a;b").unwrap_err().to_string().contains("alice,1001"));
    }
}
