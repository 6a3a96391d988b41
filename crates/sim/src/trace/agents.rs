//! Gathers what the readers find into a list of agents, and reads an agent's resources.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use allot_model::{
    Hostname, Invalid, Quantities, Reservations, Resources, check_reservations, split_reservations,
};

use super::error::Fault;
use super::{AgentGroup, limits};

/// Reads what `allot-agent --resources` takes into the total and its reserved part. Nothing is
/// detected, and `gpus:2` stays an amount, of which a task may ask for a fraction.
///
/// The total is the sum of all entries. A port or device that both a role's entry and the plain
/// one name counts once.
pub fn parse_agent_resources(text: &str) -> Result<(Resources, Reservations), Invalid> {
    let (unreserved, reservations) = split_reservations(text)?;
    let mut total: Resources = unreserved.parse()?;
    for (role, reserved) in &reservations {
        if reserved.is_empty() {
            let why = format!("it reserves nothing for role {role}; drop its entries");
            return Err(Invalid::value("resources", text, why));
        }
        let mut added = reserved.clone();
        added -= &total.named().pick_up_to(&reserved.named());
        total += &added;
        total.check_limits()?;
    }
    total.check_capacity()?;
    check_reservations(&total, &reservations)?;
    Ok((total, reservations))
}

impl AgentGroup {
    /// The name of the agent at `index`, counted from 0: `web` if it is alone, or else `web-1`.
    pub fn hostname(&self, index: u64) -> Result<Hostname, Invalid> {
        match self.count {
            1 => self.name.parse(),
            _ => format!("{}-{}", self.name, index + 1).parse(),
        }
    }
}

/// One agent that is there from the start, with no attributes and no overhead.
pub(super) fn one(
    name: &Hostname,
    (resources, reservations): (Resources, Reservations),
) -> AgentGroup {
    AgentGroup {
        name: name.to_string(),
        count: 1,
        resources,
        reservations,
        attributes: Arc::default(),
        overhead: Quantities::default(),
        joins_at: Duration::ZERO,
    }
}

#[derive(Default)]
pub(super) struct Agents {
    groups: Vec<AgentGroup>,
    hostnames: HashSet<Hostname>,
    count: u64,
}

impl Agents {
    /// A group of no agents is dropped.
    pub fn add(&mut self, group: AgentGroup) -> Result<(), Invalid> {
        if group.count == 0 {
            return Ok(());
        }
        self.count += group.count;
        Invalid::unless_within("agents", self.count as usize, limits::AGENTS as usize)?;
        for index in 0..group.count {
            if let Some(name) = self.hostnames.replace(group.hostname(index)?) {
                let why = format!("an earlier agent is called {name}; each needs its own name");
                return Err(Invalid::new(why));
            }
        }
        self.groups.push(group);
        Ok(())
    }

    pub fn finish(self) -> Result<Vec<AgentGroup>, Fault> {
        if self.groups.is_empty() { Err(Fault::new("it holds no agent")) } else { Ok(self.groups) }
    }
}
