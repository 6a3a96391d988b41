//! Reads about images: which agents to ask for a digest, and the progress of pulls.

use allot_model::{Constraint, Features, Hostname, ImageKey, Refusal, TaskId, TaskState};

use super::Cluster;
use super::lookup::find_framework;
use crate::io::SessionId;
use crate::state::{Agent, State, Task};
use crate::views::{PullView, TaskView};

const PULLS_LISTED: usize = 100;
const RESOLVERS: usize = 256;

impl Cluster {
    /// The connected agents that could run such a task, if they were empty. Those that have the
    /// image come first, and those that take no tasks come last.
    pub fn image_resolvers(
        &self,
        image: ImageKey,
        needs: Features,
        user: Option<&str>,
        constraints: &[Constraint],
    ) -> Vec<(Hostname, SessionId)> {
        let is_suitable = |agent: &&Agent| {
            let info = &agent.info;
            agent.session.is_some()
                && needs.missing_from(info.features).is_empty()
                && info.permits(user)
                && constraints.iter().all(|it| it.allows(info.attribute(it.attribute()), 1))
        };
        let agents = self.state.agents();
        let holders = agents.images.holders(image).iter().map(|&key| self.state.agent(key));
        let others = agents.iter().map(|(_, agent)| agent).filter(|it| !it.images.contains(&image));
        let mut found = Vec::from_iter(holders.chain(others).filter(is_suitable).take(RESOLVERS));
        found.sort_by_key(|agent| !agent.is_open());
        found.iter().filter_map(|it| Some((it.info.hostname.clone(), it.session?))).collect()
    }

    /// The pulls that the framework's tasks wait for, counting only ids that start with `prefix`.
    pub fn list_pulls(&self, framework: &str, prefix: &str) -> Result<Vec<PullView>, Refusal> {
        let state = &self.state;
        let framework = find_framework(state, framework)?;
        let mut views = Vec::new();
        for (&agent, pulls) in &state.agents().images.pulls {
            let is_waiting = |id: &&TaskId| {
                id.as_str().starts_with(prefix)
                    && state.tasks().get(id).is_some_and(|task| {
                        task.framework == Some(framework)
                            && task.agent == Some(agent)
                            && task.state() == TaskState::Staging
                    })
            };
            for pull in pulls {
                let tasks = pull.tasks.iter().filter(is_waiting).count() as u64;
                if tasks > 0 && views.len() < PULLS_LISTED {
                    let hostname = state.agent(agent).info.hostname.clone();
                    views.push(PullView { hostname, progress: pull.progress.clone(), tasks });
                }
            }
            if views.len() == PULLS_LISTED {
                break;
            }
        }
        Ok(views)
    }
}

/// The task's view. While it waits for its image, its message is the pull's progress.
pub(super) fn view_with_progress(state: &State, task: &Task) -> TaskView {
    let mut view = TaskView::from(task);
    let pulls = task.agent.and_then(|agent| state.agents().images.pulls.get(&agent));
    let pull = pulls.into_iter().flatten().find(|pull| pull.tasks.contains(&view.status.task));
    if let Some(pull) = pull.filter(|_| task.state() == TaskState::Staging) {
        view.status.message.clone_from(&pull.progress);
    }
    view
}
