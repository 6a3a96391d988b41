//! Whether a job's tasks would fit the agents as they are now.

use std::collections::BTreeMap;

use allot_sdk::{Enforcement, Error, Operator, Quantities, Resources, Rule, api};

use crate::machine::Footprint;

fn amounts(message: &Option<api::Resources>) -> Quantities {
    let resources = Resources::try_from(message.clone().unwrap_or_default());
    resources.map(|it| it.amounts().clone()).unwrap_or_default()
}

/// An agent that lists no users may permit any.
fn permits(agent: &api::AgentInfo, user: &String) -> bool {
    agent.task_users.is_empty() || agent.task_users.contains(user)
}

/// Fills in the plan's `room` and `obstacle`.
pub async fn estimate(
    operator: &Operator,
    job: &Footprint,
    plan: &mut api::JobPlan,
) -> Result<(), Error> {
    let (agents, shape) = (operator.agents().await?, job.spec.task.resources.clone());
    // The master knows about quotas and reservations, and takes no constraints.
    let counted = operator.count_room(shape, Some(&job.spec.role)).await?;
    let (placed, constraint) = place(&agents, job);
    let is_bound = job.places.is_empty()
        || counted.causes.iter().any(|it| {
            use api::cause::Kind::{Earmarked, Guarantee, Limit, Reserved};
            matches!(it.kind(), Limit | Guarantee | Reserved | Earmarked)
        });
    let room = if is_bound { placed.min(counted.tasks + job.places.len() as u64) } else { placed };
    plan.room = Some(room);
    if let Some(user) = &job.spec.task.command.user
        && !agents.is_empty()
        && !agents.iter().filter_map(|it| it.info.as_ref()).any(|it| permits(it, user))
    {
        plan.obstacle = format!(
            "no agent permits user {user:?}; choose another user, or add this one to an agent's \
             --task-users"
        );
    } else if room < plan.needed {
        let cause = counted.causes.first().map(|it| format!("{}; {}", it.detail, it.remedy));
        plan.obstacle = constraint
            .filter(|_| room == placed)
            .or(cause)
            .unwrap_or("the cluster has no agents".into());
    }
    Ok(())
}

/// How many tasks the agents hold, and what besides their size keeps them from holding more.
fn place(
    agents: &[api::AgentView],
    Footprint { spec, places }: &Footprint,
) -> (u64, Option<String>) {
    let mut own = BTreeMap::<&str, Quantities>::new();
    places
        .iter()
        .for_each(|it| *own.entry(it.agent.as_str()).or_default() += it.resources.amounts());
    let (mut total, mut obstacle, mut placed) = (0, None, BTreeMap::new());
    let is_open =
        |it: &&api::AgentView| it.state() == api::AgentState::Connected && it.maintenance.is_none();
    for (info, capacity) in
        agents.iter().filter(is_open).filter_map(|it| it.info.as_ref().zip(it.capacity.as_ref()))
    {
        let (mut pool, mut each) = (amounts(&capacity.free), amounts(&info.overhead));
        pool += &amounts(&capacity.offered);
        own.get(&*info.id).into_iter().for_each(|it| pool += it);
        each += spec.task.resources.amounts();
        let mut fitting =
            each.iter().map(|(name, amount)| pool.get(name) / amount).min().unwrap_or(0);
        let has =
            Resources::try_from(info.resources.clone().unwrap_or_default()).unwrap_or_default();
        let enforces = Enforcement::try_from(info.enforces.unwrap_or_default()).unwrap_or_default();
        let (named, requires) =
            (spec.task.resources.named(), spec.task.requires.missing_from(enforces));
        let most = match () {
            () if !requires.is_empty() || (spec.task.cpu_cap && !enforces.cpus) => {
                Some((0, "agents do not enforce the limits that it requires"))
            }
            () if named.is_empty() => None,
            () => Some((
                named.fits_within(&has).into(),
                "each agent has the ports or devices that it names at most once",
            )),
        };
        if let Some((most, why)) = most.filter(|&(most, _)| most < fitting) {
            (fitting, obstacle) = (most, Some(why.into()));
        }
        if let Some(user) = spec.task.command.user.as_ref().filter(|user| !permits(info, user)) {
            if fitting != 0 {
                obstacle = Some(format!(
                    "user {user:?} is not permitted where there is room, such as on {}; choose \
                     another user, or add this one to an agent's --task-users",
                    info.hostname
                ));
            }
            continue;
        }
        let value = |name: &str| {
            if name == "hostname" { Some(&info.hostname) } else { info.attributes.get(name) }
        };
        for (at, constraint) in spec.constraints.iter().enumerate() {
            let value = value(constraint.attribute());
            let most = match constraint.rule() {
                Rule::MaxPer(most) => {
                    u64::from(most.get()) - placed.get(&(at, value)).unwrap_or(&0)
                }
                _ if constraint.allows(value.map(String::as_str), 1) => u64::MAX,
                _ => 0,
            };
            if most < fitting {
                (fitting, obstacle) = (
                    most,
                    Some(format!("the constraint '{constraint}' rules out the room that is left")),
                );
            }
        }
        for (at, constraint) in spec.constraints.iter().enumerate() {
            *placed.entry((at, value(constraint.attribute()))).or_default() += fitting;
        }
        total += fitting;
    }
    (total, obstacle)
}
