//! On random clusters, following any remedy starts the task, and only a blocked demand waits for
//! ever.

use std::collections::HashSet;
use std::mem::discriminant;
use std::time::Duration;

use allot_core::views::{CauseKind, Explanation, NewAgent, PageRequest, RoomQuery, Step};
use allot_core::{Command, Input, RequestId};
use allot_model::agent::AgentInfo;
use allot_model::scheduler::Call;
use allot_model::{
    Demand, Enforcement, Features, Grant, Hostname, Limit, Outcome, RoleName, RoleSettings,
    RoleUpdate, TaskState, Time, TokenKind, TokenRecord,
};
use fastrand::Rng;

use crate::script::run;
use crate::world::World;

const SEEDS: u64 = 400;

fn pick<'a>(rng: &mut Rng, choices: &[&'a str]) -> &'a str {
    choices[rng.usize(..choices.len())]
}

/// One of the choices with a chance of one in `odds`, and otherwise nothing.
fn maybe<'a>(rng: &mut Rng, odds: u8, choices: &[&'a str]) -> &'a str {
    if rng.u8(..odds) == 0 { pick(rng, choices) } else { "" }
}

fn add_agent(world: &mut World, rng: &mut Rng, name: &str) {
    let is_away = rng.u8(..8) == 0;
    let roles: &[&str] = if is_away { &["db"] } else { &["db", "db", "eng/web", "eng/ci"] };
    let line = [
        pick(rng, &["cpus:1", "cpus:2", "cpus:4", "cpus:4", "cpus:8"]),
        pick(rng, &[";mem:1GiB", ";mem:4GiB", ";mem:16GiB"]),
        maybe(rng, 2, &[";gpus:{0}", ";gpus:{1,2}"]),
        maybe(rng, 2, &[";ports:[80]"]),
        &maybe(rng, 4, &[";cpus(%):2", ";mem(%):4GiB"]).replace('%', pick(rng, roles)),
        maybe(rng, 2, &[" overhead=cpus:0.05", " overhead=cpus:0.25;mem:100MiB"]),
        pick(rng, &[" attributes=rack:r1", " attributes=rack:r2", ""]),
        pick(rng, &[" users=nobody", " users=nobody,alice"]),
        maybe(rng, 4, &[" features=none", " features=stdin"]),
        maybe(rng, 2, &[" enforces=mem"]),
    ]
    .concat();
    run(world, &format!("agent {name} has {line}"));
    if rng.u8(..4) == 0 {
        let part = pick(rng, &["cpus:1", "mem:512MiB", "gpus:1"]);
        run(world, &format!("operator reserves {name} {} {part}", pick(rng, roles)));
    }
    if is_away {
        run(world, &format!("agent {name} disconnects"));
    }
}

/// A cluster in which only the framework F may be waiting.
fn cluster(seed: u64) -> World {
    cluster_with(seed, "F", "")
}

fn cluster_with(seed: u64, framework: &str, options: &str) -> World {
    let rng = &mut Rng::with_seed(seed);
    let mut world = World::new(Default::default());
    let policy = pick(rng, &["uncharged", "uncharged", "charged", "minimum"]);
    let mode = pick(rng, &["on", "off"]);
    run(&mut world, &format!("settings overhead_policy={policy} revocation={mode}"));
    for role in ["eng", "eng/web"] {
        let limits = ["limit=cpus:2", "limit=cpus:4", "limit=mem:2GiB", "limit=cpus:6;gpus:0"];
        run(&mut world, &format!("role {role} {}", maybe(rng, 4, &limits)));
    }
    // What a guarantee will leave once other tasks have ended is only estimated, so none run.
    let has_guarantee = rng.u8(..6) == 0;
    if has_guarantee {
        run(&mut world, "role eng revocable=false");
        run(&mut world, &format!("role ops guarantee=cpus:{} force=true", rng.u8(1..8)));
    }
    let agents: Vec<_> = (0..rng.u8(1..4)).map(|number| format!("a{number}")).collect();
    agents.iter().for_each(|name| add_agent(&mut world, rng, name));
    if world.agents.values().any(|it| it.silent) && rng.bool() {
        world.wait(world.master.settings.agent_timeout + Duration::from_secs(1));
    }

    run(&mut world, "framework W offers=accepts roles=db,eng/web,eng/ci,lab");
    for _ in 0..if has_guarantee { 0 } else { rng.u8(..3) } {
        let shape = pick(rng, &["cpus:1", "cpus:0.5;mem:3GiB", "cpus:0.5;gpus:1", "ports:[80]"]);
        let role = pick(rng, &["db", "eng/web", "eng/ci", "lab"]);
        run(&mut world, &format!("W declares {} {shape} role={role}", rng.u8(1..6)));
        world.run_until_idle();
        run(&mut world, &format!("W declares 0 {shape}"));
    }
    for name in &agents {
        let mishaps = ["operator cordons %", "operator drains %", "agent % is broken"];
        run(&mut world, &maybe(rng, 4, &mishaps).replace('%', name));
    }

    let constraints = ["rack=r1", "rack=r9", "rack!=r1", "hostname=a0", "max_1_per_rack"];
    let mut constraints = [maybe(rng, 3, &constraints), maybe(rng, 8, &constraints)].to_vec();
    constraints.retain(|it| !it.is_empty());
    let line = [
        if has_guarantee { "1 " } else { pick(rng, &["1 ", "3 ", "20 "]) },
        pick(rng, &["cpus:0.1", "cpus:1", "cpus:2", "cpus:4", "cpus:4", "cpus:8"]),
        maybe(rng, 2, &[";mem:128MiB", ";mem:1GiB", ";mem:4GiB"]),
        maybe(rng, 3, &[";gpus:1", ";gpus:2", ";gpus:{0}", ";ports:[80]"]),
        maybe(rng, 5, &[" user=alice"]),
        maybe(rng, 5, &[" needs=images"]),
        maybe(rng, 6, &[" requires=mem"]),
        if constraints.is_empty() { "" } else { " where=" },
        &constraints.join("&"),
    ]
    .concat();
    run(
        &mut world,
        &format!("framework {framework} offers=accepts roles=eng/web,db,eng/ci {options}"),
    );
    run(&mut world, &format!("{framework} declares {line}"));
    world.run_until_idle();
    world
}

fn explanation(world: &World) -> Option<Explanation> {
    world.master.core.explain(world.master.now, "F").unwrap().demands.pop()
}

fn end_tasks(world: &mut World, is_chosen: impl Fn(&str) -> bool) {
    for task in world.live_tasks().filter(|it| is_chosen(it.record.framework_name.as_str())) {
        let finished = TaskState::Ended(Outcome::Finished);
        world.report(task.record.hostname.as_str(), &task.record.spec.id, finished);
    }
}

fn restart(world: &mut World, host: &Hostname, change: impl FnOnce(&mut AgentInfo)) {
    change(&mut world.agents.get_mut(host.as_str()).unwrap().info);
    world.register(host.as_str());
}

fn set_role(
    world: &mut World,
    role: &RoleName,
    change: impl FnOnce(RoleSettings, &mut RoleUpdate),
) {
    let roles = world.master.core.list_roles(&PageRequest::default()).items;
    let mut update = RoleUpdate::default();
    change(roles.into_iter().find(|it| it.name == *role).unwrap().settings, &mut update);
    world.input(Input::Operator(RequestId(0), Command::SetRole(role.clone(), update)));
}

/// It has what the remedy names, and nothing more.
fn join(world: &mut World, agent: &NewAgent) {
    let NewAgent { resources, meets, permits, supports, enforces } = agent;
    let on_racks = || meets.iter().filter(|it| it.attribute() == "rack");
    let is_met = |rack: &&str| on_racks().all(|it| it.allows(Some(rack), 1));
    let rack = ["new", "r1", "r9"].into_iter().find(is_met).unwrap();
    let user = permits.as_deref().unwrap_or("nobody");
    let options = format!("users={user} features={supports} enforces={enforces}");
    run(world, &format!("agent new has {resources} attributes=rack:{rack} {options}"));
}

fn take(step: &Step, world: &mut World, demand: &mut Demand) {
    match step {
        Step::AskForAtMost(amounts) | Step::AskForAtLeast(amounts) => {
            for (name, amount) in amounts.iter() {
                demand.shape = demand.shape.clone().with_amount(name, amount);
            }
        }
        Step::AskByCount => demand.shape = demand.shape.amounts().clone().into(),
        Step::DropConstraint(constraint) => demand.constraints.retain(|it| it != constraint),
        Step::DropRequirement(limits) => {
            demand.requires = Enforcement::missing_from(demand.requires, *limits)
        }
        Step::RunAs(user) => demand.user = Some(user.clone()),
        Step::RunInRole(role) => demand.role = Some(role.clone()),
        Step::Activate(host) => run(world, &format!("operator activates {host}")),
        Step::Reconnect(host) => run(world, &format!("agent {host} returns")),
        Step::Repair(host) => run(world, &format!("agent {host} is well")),
        Step::Upgrade(host) => restart(world, host, |it| it.features = Features::ALL),
        Step::PermitUser { host, user } => {
            restart(world, host, |it| _ = it.task_users.insert(user.clone()))
        }
        Step::LowerOverhead { host, to, .. } => restart(world, host, |it| it.overhead = to.clone()),
        Step::Unreserve { host, role, dynamic: true } => {
            run(world, &format!("operator unreserves {host} {role}"))
        }
        Step::Unreserve { host, role, dynamic: false } => {
            restart(world, host, |it| _ = it.reservations.remove(role))
        }
        Step::RaiseLimit { role, resource, to } => set_role(world, role, |old, update| {
            let amounts = old.limit.iter().map(|(name, most)| (name.clone(), most));
            update.limit = Some(Limit::new(amounts.chain([(resource.clone(), *to)])).unwrap());
            update.force = true;
        }),
        Step::LowerGuarantee { role, resource, to } => set_role(world, role, |mut old, update| {
            old.guarantee.set(resource, *to);
            update.guarantee = Some(old.guarantee);
        }),
        Step::AddAgent(agent) => join(world, agent),
        Step::WaitForTasks => end_tasks(world, |_| true),
        Step::WaitForOwnTask => end_tasks(world, |framework| framework == "F"),
        Step::Advice(text) => panic!("{text:?} cannot be carried out"),
    }
}

/// Whether one more task starts after these steps.
fn starts_after(seed: u64, steps: &[Step]) -> bool {
    let mut world = cluster(seed);
    let before = world.frameworks["F"].launched;
    let mut demand = world.frameworks["F"].demands["d"].clone();
    steps.iter().for_each(|step| take(step, &mut world, &mut demand));
    world.frameworks.get_mut("F").unwrap().demands.insert(demand.key.clone(), demand.clone());
    world.call("F", Call::Declare(demand));
    world.run_until_idle();
    world.frameworks["F"].launched > before
}

#[test]
fn following_any_remedy_starts_the_task() {
    let mut kinds_of_step = HashSet::new();
    let mut failures = Vec::new();
    for seed in 0..SEEDS {
        let Some(why) = explanation(&cluster(seed)) else { continue };
        for cause in &why.causes {
            for remedy in &cause.remedies {
                kinds_of_step.extend(remedy.0.iter().map(discriminant));
                if !starts_after(seed, &remedy.0) {
                    let shape = &why.demand.shape;
                    failures.push(format!("seed {seed}, {shape}: {}; {remedy}", cause.detail));
                }
            }
        }
    }
    assert!(failures.is_empty(), "these start nothing:\n{}", failures.join("\n"));
    assert_eq!(kinds_of_step.len(), 19, "every kind of step but advice must have been taken");
}

#[test]
fn a_demand_is_blocked_exactly_if_waiting_would_not_start_it() {
    let mut counts = [0, 0];
    let mut failures = Vec::new();
    for seed in 0..SEEDS {
        let Some(why) = explanation(&cluster(seed)) else { continue };
        // An agent that has only just disconnected is expected back.
        let awaits_agent = why.causes.iter().any(|it| it.kind == CauseKind::Disconnected);
        if why.blocked || !awaits_agent {
            counts[usize::from(why.blocked)] += 1;
            if starts_after(seed, &[Step::WaitForTasks]) == why.blocked {
                failures.push(format!("seed {seed}, blocked is {}: {}", why.blocked, why.summary));
            }
        }
    }
    assert!(failures.is_empty(), "\n{}", failures.join("\n"));
    assert!(counts.iter().all(|&count| count >= 20), "too few of one kind: {counts:?}");
}

fn bobs_token(id: &str, roles: &[&str], users: &[&str]) -> TokenRecord {
    let mut grant = Grant::new("bob".parse().unwrap(), TokenKind::Framework);
    grant.roles = roles.iter().map(|it| it.parse().unwrap()).collect();
    grant.task_users = users.iter().map(ToString::to_string).collect();
    TokenRecord {
        id: id.parse().unwrap(),
        hash: [0; 32],
        grant: grant.into(),
        created_at: Time::from_micros(0),
        expires_at: None,
        revoked: false,
        agent: None,
        ended_sessions: Default::default(),
    }
}

#[test]
fn a_job_is_given_only_remedies_that_its_owners_valid_tokens_allow() {
    const JOBS: &str = "allot.jobs.bob";
    let narrow = bobs_token("narrow", &["eng/web"], &["alice"]);
    let wide = bobs_token("wide", &["eng", "db"], &["alice", "nobody"]);
    let expired = TokenRecord { expires_at: Some(Time::from_micros(0)), ..wide.clone() };
    let revoked = TokenRecord { revoked: true, ..wide.clone() };
    let mut allowed = HashSet::new();
    for seed in 0..SEEDS {
        let mut world = cluster_with(seed, JOBS, "principal=bob token=admin");
        let mut changes_after = |token: &TokenRecord| {
            let token = Box::new(token.clone());
            let store = Command::StoreToken { token, is_new: false, in_place_of: None };
            world.input(Input::Operator(RequestId(0), store));
            let demands = world.master.core.explain(world.master.now, JOBS).unwrap().demands;
            let remedies = demands.into_iter().flat_map(|it| it.causes).flat_map(|it| it.remedies);
            let steps = remedies.flat_map(|it| it.0);
            Vec::from_iter(steps.filter(|it| matches!(it, Step::RunAs(_) | Step::RunInRole(_))))
        };
        assert_eq!(changes_after(&narrow), [], "seed {seed}");
        allowed.extend(changes_after(&wide).iter().map(discriminant));
        assert_eq!(changes_after(&revoked), [], "seed {seed}");
        assert_eq!(changes_after(&expired), [], "seed {seed}");
    }
    assert_eq!(allowed.len(), 2, "a token that allows them must get both kinds of step");
}

#[test]
fn a_count_of_room_is_blocked_exactly_if_the_demand_is() {
    let mut failures = Vec::new();
    for seed in 0..SEEDS {
        let world = cluster(seed);
        let Some(why) = explanation(&world) else { continue };
        let Demand { shape, constraints, requires, needs, user, .. } = why.demand;
        let role = "eng/web".parse().ok();
        let query =
            RoomQuery { shape, role, constraints, requires, needs, user, ..Default::default() };
        let room = world.master.core.count_room(&query).unwrap();
        if room.blocked != why.blocked {
            failures.push(format!(
                "seed {seed}, blocked is {}: {}; {room:?}",
                why.blocked, why.summary
            ));
        }
    }
    assert!(failures.is_empty(), "\n{}", failures.join("\n"));
}
