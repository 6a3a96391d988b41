//! The restrictions on where a [`RoomQuery`]'s tasks may run, whatever is free there: enforced
//! limits, the Unix user, and constraints.

use std::collections::BTreeMap;

use allot_model::agent::AgentInfo;
use allot_model::{Constraint, Rule};

use crate::state::user_on;
use crate::views::{Cause, CauseKind, Remedy, RoomQuery};

const ADD_USER: &str = "choose another user, or add this one to an agent's --task-users";
const CHANGE_CONSTRAINT: &str = "change the constraint, or add an agent that meets it";

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Restriction {
    /// The query's constraint with this index.
    Constraint(usize),
    UserNotPermitted,
    /// The agent cannot contain tasks, and the user belongs to another principal there.
    UserTaken,
    Unenforced,
    Unsupported,
}

/// Says which of `needs` the agent lacks and why, and gives the remedy.
pub(super) fn unsupported(needs: allot_model::Features, agent: &AgentInfo) -> (String, String) {
    let missing = needs.missing_from(agent.features).names().collect::<Vec<_>>().join(" and ");
    let (why, remedy) = match agent.containment.why_not_contained() {
        _ if agent.features.is_empty() => (" in its release of Allot".into(), "upgrade the agent"),
        Some(why) => (format!(", since it cannot contain tasks: {why}"), "use an agent that can"),
        None => (format!(": {}", agent.containment.why_no_images), "use an agent that does"),
    };
    (format!("{} does not support {missing}{why}", agent.hostname), remedy.into())
}

/// Applies the restrictions to one agent after another, and remembers which of them cost room.
pub(super) struct Restrictions<'a> {
    query: &'a RoomQuery,
    /// The tasks admitted so far, by the index of a constraint and the value of its attribute.
    admitted: BTreeMap<(usize, Option<&'a str>), u64>,
    /// For each restriction that cost room or ruled agents out: on how many agents, one of them,
    /// and whether that has room.
    hits: BTreeMap<Restriction, (u64, &'a AgentInfo, bool)>,
    agents: u64,
    is_user_permitted: bool,
    /// The query's constraints that no agent so far has met.
    unmet: Vec<&'a Constraint>,
}

impl<'a> Restrictions<'a> {
    pub fn new(query: &'a RoomQuery) -> Self {
        Self {
            query,
            admitted: BTreeMap::new(),
            hits: BTreeMap::new(),
            agents: 0,
            is_user_permitted: false,
            unmet: query.constraints.iter().collect(),
        }
    }

    /// How many of the `fitting` tasks, for which the agent has the resources, may run there.
    pub fn admit(&mut self, agent: &'a AgentInfo, fitting: u64) -> u64 {
        self.agents += 1;
        self.is_user_permitted |= agent.permits(self.query.user.as_deref());
        self.unmet.retain(|it| !it.allows(agent.attribute(it.attribute()), 1));
        let mut admitted = fitting;
        let applies = |it: &(u64, Restriction)| it.0 < fitting || self.rule_out(agent);
        if let Some((most, restriction)) = self.tightest(agent).filter(applies) {
            admitted = most;
            let hit = self.hits.entry(restriction).or_insert((0, agent, false));
            hit.0 += 1;
            if fitting != 0 && !hit.2 {
                (hit.1, hit.2) = (agent, true);
            }
        }
        for (index, constraint) in self.query.constraints.iter().enumerate() {
            let value = agent.attribute(constraint.attribute());
            *self.admitted.entry((index, value)).or_default() += admitted;
        }
        admitted
    }

    /// Whether not even the first task may run on the agent.
    pub fn rule_out(&self, agent: &'a AgentInfo) -> bool {
        match self.tightest(agent) {
            Some((0, Restriction::Constraint(_))) => (self.query.constraints.iter())
                .any(|it| !it.allows(agent.attribute(it.attribute()), 1)),
            tightest => tightest.is_some_and(|(most, _)| most == 0),
        }
    }

    /// The restriction that allows the fewest tasks on the agent, and how many that is.
    fn tightest(&self, agent: &'a AgentInfo) -> Option<(u64, Restriction)> {
        let RoomQuery { constraints, requires, needs, user, principal, .. } = self.query;
        if !agent.permits(user.as_deref()) {
            return Some((0, Restriction::UserNotPermitted));
        }
        if !requires.missing_from(agent.enforces).is_empty() {
            return Some((0, Restriction::Unenforced));
        }
        if !needs.missing_from(agent.features).is_empty() {
            return Some((0, Restriction::Unsupported));
        }
        let owner = agent.containment.user_principals.get(user_on(agent, user.as_deref()));
        if agent.containment.one_principal_per_user
            && owner.zip(principal.as_ref()).is_some_and(|(owner, own)| owner != own)
        {
            return Some((0, Restriction::UserTaken));
        }
        let limits = constraints.iter().enumerate().filter_map(|(index, constraint)| {
            let value = agent.attribute(constraint.attribute());
            let most = match constraint.rule() {
                Rule::MaxPer(most) => {
                    u64::from(most.get()) - self.admitted.get(&(index, value)).unwrap_or(&0)
                }
                _ if constraint.allows(value, 1) => return None,
                _ => 0,
            };
            Some((most, Restriction::Constraint(index)))
        });
        limits.min()
    }

    /// One cause for each restriction that cost room, or else for each that only ruled out agents
    /// with none.
    pub fn causes(&self, cost_room: bool) -> Vec<Cause> {
        let describe =
            |(restriction, &(agents, agent, _)): (&Restriction, &(u64, &AgentInfo, bool))| {
                let host = &agent.hostname;
                let user = self.query.user.as_deref().unwrap_or(&agent.containment.default_user);
                let (kind, detail, remedy) = match *restriction {
                    Restriction::Constraint(index) if !cost_room => (
                        CauseKind::Constraint,
                        format!("the constraint '{}' is not met", self.query.constraints[index]),
                        CHANGE_CONSTRAINT,
                    ),
                    Restriction::UserNotPermitted if !cost_room => (
                        CauseKind::User,
                        format!("user {user:?} is not permitted on {host}"),
                        ADD_USER,
                    ),
                    Restriction::Constraint(index) => (
                        CauseKind::Constraint,
                        format!(
                            "the constraint '{}' excludes the agents that still have room",
                            self.query.constraints[index]
                        ),
                        CHANGE_CONSTRAINT,
                    ),
                    Restriction::UserNotPermitted => (
                        CauseKind::User,
                        format!(
                            "user {user:?} is not permitted where there is room, such as on {host}"
                        ),
                        ADD_USER,
                    ),
                    Restriction::UserTaken => (
                        CauseKind::User,
                        format!(
                            "{host} cannot contain tasks, and its user {user:?} belongs to another \
                         principal"
                        ),
                        "give each principal its own task user",
                    ),
                    Restriction::Unsupported => {
                        let (detail, remedy) = unsupported(self.query.needs, agent);
                        let kind = CauseKind::Unsupported;
                        let remedies = Remedy::advice(remedy);
                        return Cause { kind, agents, shortfall: None, detail, remedies };
                    }
                    Restriction::Unenforced => (
                        CauseKind::Unenforced,
                        "agents do not enforce the limits that it requires".into(),
                        "run an agent with cgroups, or do not require them",
                    ),
                };
                Cause { kind, agents, shortfall: None, detail, remedies: Remedy::advice(remedy) }
            };
        self.hits.iter().filter(|(_, it)| it.2 == cost_room).map(describe).collect()
    }

    /// A restriction that no agent meets, busy or not. It is then the only cause that matters.
    pub fn met_nowhere(&self) -> Option<Cause> {
        let (kind, detail, remedy) = match self.query.user.as_ref() {
            _ if self.agents == 0 => return None,
            Some(user) if !self.is_user_permitted => {
                (CauseKind::User, format!("no agent permits user {user:?}"), ADD_USER)
            }
            _ => {
                let detail = format!("no agent meets the constraint '{}'", self.unmet.first()?);
                (CauseKind::Constraint, detail, CHANGE_CONSTRAINT)
            }
        };
        Some(Cause {
            kind,
            agents: self.agents,
            shortfall: None,
            detail,
            remedies: Remedy::advice(remedy),
        })
    }
}
