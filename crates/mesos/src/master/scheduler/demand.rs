//! A framework's demand: open offers until it sends SUPPRESS, and declared demand from REQUEST.

use std::collections::HashMap;

use allot_model::scheduler::Call;
use allot_model::{
    AgentId, Constraint, Demand, DemandKey, Invalid, Quantities, Refusal, Resources, RoleName,
    Rule, limits,
};

use super::session::Session;
use crate::translate::resources::Parts;
use crate::wire::scheduler::Request;

/// Requests that agree in these fields form one demand.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Kind {
    role: RoleName,
    shape: Resources,
    agent: Option<AgentId>,
}

/// A demand keeps its key from one REQUEST to the next, so that it keeps its waiting time.
#[derive(Default)]
pub struct Demands {
    keys: HashMap<Kind, DemandKey>,
    made: u64,
}

impl Demands {
    /// A Mesos task does not name its demand. This picks the offer's slot whose shape is closest to
    /// the task's, uses it up, and returns its demand.
    pub fn take_slot(
        &self,
        slots: &mut [(DemandKey, u64)],
        task: &Quantities,
    ) -> Option<DemandKey> {
        let shape = |key: &DemandKey| {
            self.keys.iter().find(|(_, it)| *it == key).map(|(kind, _)| kind.shape.amounts())
        };
        let likeness = |key: &DemandKey| {
            shape(key).map(|it| u8::from(it.fits_within(task)) + u8::from(task.fits_within(it)))
        };
        let open = slots.iter_mut().filter(|(key, left)| *left != 0 && likeness(key) > Some(0));
        let (key, left) = open.max_by_key(|(key, _)| likeness(key))?;
        *left -= 1;
        Some(key.clone())
    }
}

impl Session {
    pub async fn revive(&mut self, aliases: &[String]) -> Result<(), Refusal> {
        for role in self.profile.roles_called(aliases)? {
            self.core.call(role.revive(), 0).await?;
        }
        Ok(())
    }

    pub async fn suppress(&mut self, aliases: &[String]) -> Result<(), Refusal> {
        let roles: Vec<_> =
            self.profile.roles_called(aliases)?.iter().map(|it| it.name.clone()).collect();
        self.withdraw(|kind| roles.contains(&kind.role)).await?;
        self.core.call(Call::Suppress { roles }, 0).await
    }

    /// Each request is for one task. Together they replace all earlier requests.
    pub async fn request(&mut self, requests: Vec<Request>) -> Result<(), Refusal> {
        let mut counts = HashMap::<Kind, u64>::new();
        for request in requests {
            *counts.entry(self.kind_of(request)?).or_default() += 1;
            let max = limits::DEMANDS_PER_FRAMEWORK;
            Invalid::unless_within("kinds of request", counts.len(), max)?;
        }
        let mut demands = Vec::new();
        for (kind, &count) in &counts {
            self.demands.made += 1;
            let key = self.demands.keys.get(kind).cloned();
            let key = key.map_or_else(|| format!("request-{}", self.demands.made).parse(), Ok)?;
            let mut demand = Demand::new(key, kind.shape.clone(), count);
            demand.role = Some(kind.role.clone());
            if let Some(id) = kind.agent.clone() {
                let unknown = Invalid::value("agent id", id.as_str(), "no agent has this id");
                let agent = self.leader.read(move |core, now| Ok(core.agent_with_id(now, &id)));
                let hostname = agent.await?.ok_or(unknown)?.info.hostname.to_string();
                demand.constraints.push(Constraint::new("hostname", Rule::Equals(hostname))?);
            }
            demand.validate()?;
            demands.push((kind, demand));
        }
        self.withdraw(|kind| !counts.contains_key(kind)).await?;
        for (kind, demand) in demands {
            self.demands.keys.insert(kind.clone(), demand.key.clone());
            self.core.call(Call::Declare(demand), 0).await?;
        }
        Ok(())
    }

    fn kind_of(&self, Request { agent_id, resources }: Request) -> Result<Kind, Invalid> {
        let alias = resources.iter().find_map(|it| it.allocation_info.clone()?.role);
        let roles = self.profile.roles_called(alias.as_slice())?;
        let role =
            roles.first().ok_or_else(|| Invalid::new("the framework has no role"))?.name.clone();
        let agent = agent_id.map(|it| it.value.parse()).transpose()?;
        Ok(Kind { role, shape: Parts::read(&resources)?.total(), agent })
    }

    async fn withdraw(&mut self, applies: impl Fn(&Kind) -> bool) -> Result<(), Refusal> {
        let withdrawn: Vec<_> = self.demands.keys.extract_if(|kind, _| applies(kind)).collect();
        for (kind, key) in withdrawn {
            self.core.call(Call::Declare(Demand::new(key, kind.shape, 0)), 0).await?;
        }
        Ok(())
    }
}
