//! Probes the cgroups, and decides whether missing ones are an error or only a warning.

use std::sync::{Mutex, Once, PoisonError};

use allot_model::AgentId;
use tracing::warn;

use crate::formats::Layout;
use crate::runtime::cgroups::{self, Mounts, ProbeFailure};
use crate::{Config, Error, IsolationMode};

pub(crate) fn choose(config: &Config, agent: &AgentId) -> Result<Option<Layout>, Error> {
    // Agents in one process share its cgroup and its terminal, so they probe in turn and warn once.
    static PROBING: Mutex<()> = Mutex::new(());
    static WARNED: Once = Once::new();

    if config.isolation == IsolationMode::None {
        return Ok(None);
    }
    let _one_at_a_time = PROBING.lock().unwrap_or_else(PoisonError::into_inner);
    let (layout, failure) =
        cgroups::probe(&Mounts::read(), config.cgroup_root.as_deref(), &format!("allot-{agent}"));
    let required = config.isolation == IsolationMode::Cgroups
        || (nix::unistd::geteuid().is_root() && !config.embedded);
    if let Some(warning) = check_probe(layout.as_ref(), failure, required)? {
        WARNED.call_once(|| warn!("{warning}"));
    }
    Ok(layout)
}

fn check_probe(
    layout: Option<&Layout>,
    failure: Option<ProbeFailure>,
    required: bool,
) -> Result<Option<String>, Error> {
    let Some(cause) = failure else { return Ok(None) };
    match layout.map(Layout::enforces).unwrap_or_default() {
        enforced if !enforced.is_empty() => {
            Ok(Some(format!("cgroups limit only {enforced} for tasks here: {cause}")))
        }
        _ if required => Err(Error::Cgroups { cause }),
        _ => Ok(Some(format!(
            "tasks run without limits, because cgroups cannot be used: {cause}; for limits, start this under \
             `systemd-run --user --scope -p Delegate=yes`"
        ))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_agent_that_must_have_limits_and_has_none_is_refused() {
        let why = || Some("denied".to_string());
        let bare = Layout { unified: Some("/a".into()), ..Layout::default() };
        let partial = Layout { memory: Some("/a".into()), ..bare.clone() };
        for layout in [None, Some(&bare)] {
            let refusal = check_probe(layout, why(), true).unwrap_err().to_string();
            assert!(refusal.contains("denied") && refusal.contains("--isolation none"));
            assert!(check_probe(layout, why(), false).unwrap().unwrap().contains("without limits"));
        }
        assert!(check_probe(Some(&partial), why(), true).unwrap().unwrap().contains("only mem"));
        assert_eq!(check_probe(Some(&partial), None, true).unwrap(), None);
    }
}
