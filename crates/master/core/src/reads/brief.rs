//! Why a demand waits, in a few words for a narrow column. The cause comes first.

use allot_model::ResourceName;
use allot_model::display::counted;

use super::describe::closed;
use super::obstacles::{Diagnosis, Example, Obstacle, PORT_LIMIT, TAKEN_USER};
use super::resize::Request;
use crate::fit;
use crate::views::CauseKind;

const TURN: &str = "waiting for its turn";

impl<'a> Diagnosis<'a> {
    /// `first` is the obstacle that the explanation begins with.
    pub(super) fn brief(&self, first: Option<(&Obstacle, Example<'a>)>) -> String {
        let Self { state, demand, .. } = *self;
        let is_lasting = first.is_some_and(|it| it.0.is_permanent);
        match first {
            _ if !is_lasting && state.task_limit_reached(demand.framework).is_some() => {
                "owner's limit of live tasks".into()
            }
            _ if demand.unserved() == 0 => "on offer".into(),
            _ if state.agents().connected == 0 => "no agent is connected".into(),
            Some((obstacle, example)) => self.brief_obstacle(obstacle, example),
            None => TURN.into(),
        }
    }

    fn brief_obstacle(&self, obstacle: &Obstacle, Example { agent, .. }: Example<'a>) -> String {
        let Self { state, demand, quota, .. } = *self;
        let host = &agent.info.hostname;
        let user = || demand.spec.user.as_deref().unwrap_or(fit::user_of(state, demand, agent));
        match (obstacle.kind, &obstacle.resource) {
            (CauseKind::SetAside, _) => format!("{host} is set aside"),
            (kind @ (CauseKind::Disconnected | CauseKind::Maintenance), _) => {
                closed(state, kind, agent, 1)
            }
            (CauseKind::Unsupported, _) => {
                format!("needs {}", demand.spec.needs.missing_from(agent.info.features))
            }
            (CauseKind::Unenforced, _) => {
                format!(
                    "needs limits on {}",
                    demand.spec.requires.missing_from(agent.info.enforces)
                )
            }
            (CauseKind::User, _) if obstacle.index == TAKEN_USER => {
                format!("user {} is taken", user())
            }
            (CauseKind::User, _) => format!("user {} not permitted", user()),
            (CauseKind::Constraint, _) => {
                format!("needs {}", demand.spec.constraints[obstacle.index])
            }
            (CauseKind::Volume, None) => "volume is not available".into(),
            (CauseKind::NoExecutor, _) => "has no executor".into(),
            (CauseKind::TooSmall, _) if obstacle.index == PORT_LIMIT => "too many ports".into(),
            (CauseKind::Overhead, None) => "smaller than the overhead".into(),
            (CauseKind::Reserved, Some(name)) => format!("{name} reserved for others"),
            (CauseKind::TooSmall | CauseKind::Overhead | CauseKind::Volume, Some(name))
                if obstacle.is_permanent =>
            {
                too_large(&Request::new(self, agent), name)
            }
            (CauseKind::Taken, Some(name)) => format!("its {name} are taken"),
            (CauseKind::Filter, _) => "has declined its offers".into(),
            (CauseKind::Avoided, _) => format!("has failed on {host}"),
            (CauseKind::Limit | CauseKind::Guarantee, Some(name)) => {
                let account = state.account(quota.0[obstacle.index].account);
                match account.settings.limit.iter().find(|it| it.0 == name) {
                    Some((_, limit)) => format!("role limit {name}:{}", name.format_rounded(limit)),
                    None => format!("{name} guaranteed to others"),
                }
            }
            _ => TURN.into(),
        }
    }
}

fn too_large(request: &Request, name: &ResourceName) -> String {
    let (asked, most) = (request.asked(name), request.most_of(name));
    let number = name.format_rounded(asked);
    let needs = match name.as_str() {
        plural @ ("cpus" | "gpus" | "ports") => counted(number, plural.trim_end_matches('s')),
        _ => format!("{number} {name}"),
    };
    match most {
        0 => format!("needs {needs}, found none"),
        _ if most >= asked => format!("the named {name} are missing"),
        _ => format!("needs {needs}, at most {}", name.format_rounded(most)),
    }
}
