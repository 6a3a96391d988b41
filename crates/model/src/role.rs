//! Role names: paths such as `eng/web`.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use crate::ids::check_name;
use crate::{Invalid, limits};

/// The account that a task is charged to. A `/` nests one role within another.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RoleName(Arc<str>);

impl RoleName {
    /// The whole path.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// The role that this one is nested in.
    pub fn parent(&self) -> Option<Self> {
        self.0.rsplit_once('/').map(|(parent, _)| Self(parent.into()))
    }

    /// Whether this is `other`, or is nested in it at any depth.
    pub fn is_within(&self, other: &Self) -> bool {
        self.0.strip_prefix(&*other.0).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
    }
}

/// The role named `default`, for frameworks that name none.
impl Default for RoleName {
    fn default() -> Self {
        Self("default".into())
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
        Ok(Self(text.into()))
    }
}

impl std::borrow::Borrow<str> for RoleName {
    fn borrow(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for RoleName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

impl fmt::Debug for RoleName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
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
