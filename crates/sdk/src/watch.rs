//! Watches the agents: keeps a copy of their list up to date, without holding any resources.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use allot_proto::v1 as api;

use crate::Error;
use crate::dial::Dialer;
use crate::operator::Client;
use crate::resuming_stream::ResumingStream;

/// Watches the agents, their attributes and their free capacity. Created by
/// [`Operator::watch_agents`](crate::Operator::watch_agents) or
/// [`Framework::watch_agents`](crate::Framework::watch_agents).
///
/// ```no_run
/// # async fn example(operator: allot_sdk::Operator) -> Result<(), allot_sdk::Error> {
/// let mut watch = operator.watch_agents();
/// while watch.agents().len() < 3 {
///     watch.next().await?;
/// }
/// # Ok(()) }
/// ```
#[derive(Debug)]
pub struct AgentWatch {
    stream: ResumingStream<api::AgentChanges>,
    agents: BTreeMap<String, api::AgentView>,
    /// A full listing that is still arriving. It replaces `agents` once it is complete.
    listing: Option<BTreeMap<String, api::AgentView>>,
}

impl AgentWatch {
    pub(crate) fn new(dialer: Arc<Dialer>) -> Self {
        Self { stream: ResumingStream::new(dialer), agents: BTreeMap::new(), listing: None }
    }

    /// Sets how long [`next`](Self::next) keeps trying while no master leads. The default is 10
    /// minutes.
    #[must_use]
    pub fn patience(mut self, patience: Duration) -> Self {
        self.stream.patience = patience;
        self
    }

    /// Every agent as of the last [`next`](Self::next), in the order of their ids. There are none
    /// before the first.
    pub fn agents(&self) -> impl ExactSizeIterator<Item = &api::AgentView> {
        self.agents.values()
    }

    /// Waits for changes, applies them to [`agents`](Self::agents), and returns them.
    ///
    /// The first result, and the first after a reconnection, has `reset` set and lists every agent.
    /// A slow reader gets the latest state, not a backlog.
    ///
    /// After an error or a cancellation, another call continues without missing anything.
    pub async fn next(&mut self) -> Result<api::AgentChanges, Error> {
        let open = |mut client: Client| async move {
            client.watch_agents(api::WatchAgentsRequest {}).await
        };
        loop {
            let changes = self.stream.next(open).await?;
            if let Some(changes) = self.apply(changes) {
                self.stream.reset_backoff();
                return Ok(changes);
            }
        }
    }

    /// Returns the changes for the program, or `None` in the middle of a full listing.
    fn apply(&mut self, changes: api::AgentChanges) -> Option<api::AgentChanges> {
        if changes.reset {
            self.listing = Some(BTreeMap::new());
        }
        let agents = self.listing.as_mut().unwrap_or(&mut self.agents);
        for id in &changes.removed_ids {
            agents.remove(id);
        }
        for agent in &changes.agents {
            let id = agent.info.as_ref().map(|info| info.id.clone()).unwrap_or_default();
            agents.insert(id, agent.clone());
        }
        if self.listing.is_none() {
            return Some(changes);
        }
        self.agents = self.listing.take_if(|_| changes.caught_up)?;
        let agents = self.agents.values().cloned().collect();
        Some(api::AgentChanges { reset: true, removed_ids: Vec::new(), agents, caught_up: true })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn changes(reset: bool, ids: &[&str], caught_up: bool) -> api::AgentChanges {
        let view = |id: &&str| api::AgentView {
            info: Some(api::AgentInfo { id: id.to_string(), ..Default::default() }),
            ..Default::default()
        };
        let agents = ids.iter().map(view).collect();
        api::AgentChanges { reset, removed_ids: Vec::new(), agents, caught_up }
    }

    #[test]
    fn the_old_list_stays_until_a_new_listing_is_complete() {
        let mut watch = AgentWatch::new(
            crate::dial::dialer("127.0.0.1:1", crate::Credentials::none()).unwrap(),
        );
        watch.apply(changes(true, &["a", "b"], true));
        assert_eq!(watch.apply(changes(true, &["b"], false)), None);
        assert_eq!(Vec::from_iter(watch.agents.keys()), ["a", "b"]);
        let whole = watch.apply(changes(false, &["c"], true));
        assert_eq!(whole, Some(changes(true, &["b", "c"], true)));
        watch.apply(api::AgentChanges { removed_ids: vec!["b".into()], ..Default::default() });
        assert_eq!(Vec::from_iter(watch.agents.keys()), ["c"]);
    }
}
