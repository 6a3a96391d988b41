//! Role names: paths such as `eng/web`.

use std::fmt;
use std::str::FromStr;

use crate::ids::{check_name, text_id};
use crate::text::{SHORT, Text};
use crate::{Invalid, limits};

text_id!(
    /// The account that a task is charged to. A `/` nests one role within another.
    RoleName, "role", SHORT, check_path
);

impl RoleName {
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

fn check_path(text: &str) -> Result<(), String> {
    if text.len() > limits::NAME_BYTES {
        return Err(format!("it is longer than {} bytes", limits::NAME_BYTES));
    }
    if text.split('/').count() > limits::ROLE_DEPTH {
        return Err(format!("it has more than {} levels", limits::ROLE_DEPTH));
    }
    for (index, level) in text.split('/').enumerate() {
        check_name(level).map_err(|why| format!("at level {}, {why}", index + 1))?;
    }
    Ok(())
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
