//! The agent's condition, as the master shows it: the reasons for which the agent is set aside
//! (takes no new tasks), warnings for the operator, and its measured overhead.

use std::collections::BTreeMap;
use std::sync::Arc;

use allot_model::agent::Condition;
use allot_model::{Quantities, limits};
use tokio::sync::watch;
use tracing::{info, warn};

/// A reason or warning is cut to this many characters.
const TEXT_CHARS: usize = 240;

/// Each part of the agent that reports a text has its own key.
type Texts = BTreeMap<&'static str, String>;

#[derive(Default)]
pub(crate) struct Entries {
    reasons: Texts,
    warnings: Texts,
    overhead: Quantities,
}

/// A handle that any thread can use. The driver reports each change to the master.
#[derive(Clone, Default)]
pub(crate) struct Conditions(Arc<watch::Sender<Entries>>);

impl Conditions {
    /// `None` withdraws the reason. The agent is set aside while any key has one.
    pub fn set_aside(&self, key: &'static str, reason: Option<String>) {
        let reason = reason.as_deref().map(one_line);
        match (self.set(|entries| &mut entries.reasons, key, reason.clone()), reason) {
            (false, Some(reason)) => warn!("this agent takes no new tasks: {reason}"),
            (true, None) => info!("no longer set aside because of: {key}"),
            _ => {}
        }
    }

    /// `None` withdraws the warning. It is logged when it first appears.
    pub fn warn(&self, key: &'static str, warning: Option<String>) {
        let warning = warning.as_deref().map(one_line);
        if !self.set(|entries| &mut entries.warnings, key, warning.clone())
            && let Some(warning) = warning
        {
            warn!("{warning}");
        }
    }

    /// Every new value causes a message to the master, so the caller must ignore small changes.
    pub fn measured_overhead(&self, overhead: Quantities) {
        self.0.send_if_modified(|entries| {
            std::mem::replace(&mut entries.overhead, overhead) != entries.overhead
        });
    }

    pub fn why_set_aside(&self) -> Option<String> {
        let entries = self.0.borrow();
        let reasons: Vec<&str> = entries.reasons.values().map(String::as_str).collect();
        (!reasons.is_empty()).then(|| reasons.join("; "))
    }

    pub fn current(&self) -> Condition {
        let set_aside = self.why_set_aside();
        let entries = self.0.borrow();
        let warnings = entries.warnings.values().take(limits::WARNINGS).cloned().collect();
        Condition { set_aside, warnings, measured_overhead: entries.overhead.clone() }
    }

    pub fn changes(&self) -> watch::Receiver<Entries> {
        self.0.subscribe()
    }

    /// Returns whether the key had a text before.
    fn set(
        &self,
        texts: fn(&mut Entries) -> &mut Texts,
        key: &'static str,
        text: Option<String>,
    ) -> bool {
        let mut old = None;
        self.0.send_if_modified(|entries| {
            old = match &text {
                Some(text) => texts(entries).insert(key, text.clone()),
                None => texts(entries).remove(key),
            };
            old != text
        });
        old.is_some()
    }
}

/// Turns a program's output into one short line, for a log or a table.
pub(crate) fn one_line(text: &str) -> String {
    let words = text.split(|it: char| it.is_control() || it == ' ').filter(|it| !it.is_empty());
    words.collect::<Vec<_>>().join(" ").chars().take(TEXT_CHARS).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_key_holds_the_agent_aside_and_only_a_change_is_news() {
        let conditions = Conditions::default();
        conditions.set_aside("a", Some("no\u{1b}\n disk\n".into()));
        conditions.set_aside("b", Some("no gpu".into()));
        assert_eq!(conditions.why_set_aside().unwrap(), "no disk; no gpu");

        let changes = conditions.changes();
        conditions.set_aside("b", Some("no gpu".into()));
        conditions.warn("c", None);
        assert!(!changes.has_changed().unwrap());
        conditions.set_aside("a", None);
        assert!(changes.has_changed().unwrap());
        assert_eq!(conditions.current().set_aside.unwrap(), "no gpu");
    }
}
