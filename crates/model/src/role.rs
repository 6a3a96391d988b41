//! Role names: paths such as `eng/web`.

use std::fmt;
use std::str::FromStr;

use crate::ids::check_name;
use crate::text::{SHORT, Text};
use crate::{Invalid, limits};

/// The account that a task is charged to. A `/` nests one role within another.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RoleName(Text<SHORT>);

impl RoleName {
    /// The whole path.
    pub fn as_str(&self) -> &str {
        self.0.as_str()
    }

    /// The role that this one is nested in.
    pub fn parent(&self) -> Option<Self> {
        self.as_str().rsplit_once('/').map(|(parent, _)| Self(Text::new(parent)))
    }

    /// Whether this is `other`, or is nested in it at any depth.
    pub fn is_within(&self, other: &Self) -> bool {
        self.as_str()
            .strip_prefix(other.as_str())
            .is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
    }
}

/// The role named `default`, for frameworks that name none.
impl Default for RoleName {
    fn default() -> Self {
        Self(Text::new("default"))
    }
}

impl FromStr for RoleName {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let refuse = |why: String| Invalid::value("role", text, why);
        if text.len() > limits::NAME_BYTES {
            return Err(refuse(format!("it is longer than {} bytes", limits::NAME_BYTES)));
        }
        if text.split('/').count() > limits::ROLE_DEPTH {
            return Err(refuse(format!("it has more than {} levels", limits::ROLE_DEPTH)));
        }
        for (index, level) in text.split('/').enumerate() {
            check_name(level).map_err(|why| refuse(format!("at level {}, {why}", index + 1)))?;
        }
        Ok(Self(Text::new(text)))
    }
}

impl std::borrow::Borrow<str> for RoleName {
    fn borrow(&self) -> &str {
        self.0.as_str()
    }
}

impl fmt::Display for RoleName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

impl fmt::Debug for RoleName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nesting_follows_whole_levels() {
        let role = |text: &str| text.parse::<RoleName>().unwrap();
        assert!(role("eng/web").is_within(&role("eng")));
        assert!(role("eng").is_within(&role("eng")));
        assert!(!role("engine").is_within(&role("eng")));
        assert_eq!(role("a/b/c").parent(), Some(role("a/b")));
    }

    #[test]
    fn malformed_roles_are_refused() {
        for text in ["", "/a", "a/", "a//b", "a/../b", "a b", "1/2/3/4/5/6/7/8/9"] {
            assert!(text.parse::<RoleName>().is_err(), "{text:?}");
        }
    }
}
