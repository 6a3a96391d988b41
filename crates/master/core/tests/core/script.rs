//! The commands of a scenario file. Each is one line: words, then options as `name=value`.
//! A constraint is written with `_` for a space, and `&` joins several.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use allot_core::{
    Command, Input, MaintenanceAction, RequestId, Settings, VolumeAction, VolumeCommand,
};
use allot_model::agent::{AgentInfo, Condition, Containment, Isolation, Report};
use allot_model::scheduler::{
    Accept, Call, DEFAULT_FAILOVER_TIMEOUT, ExecutorMessage, FrameworkInfo, Launch, Subscribe,
    SubscribeMode, TaskRef,
};
use allot_model::{
    Demand, Grant, Outcome, Resources, RoleUpdate, TaskKind, TaskState, TaskStatus, TokenKind,
    split_reservations,
};

use crate::bots::Behaviour;
use crate::show::show;
use crate::world::{Agent, World, task};

fn parse<T: FromStr<Err: Debug>>(text: &str) -> T {
    text.parse().unwrap_or_else(|error| panic!("{text:?}: {error:?}"))
}

pub fn duration(text: &str) -> Duration {
    humantime::parse_duration(text).unwrap()
}

fn task_ref(text: &str) -> TaskRef {
    let (task, agent) = text.split_once('@').map_or((text, None), |(t, a)| (t, Some(parse(a))));
    TaskRef { task: parse(task), agent }
}

fn message(executor: &str) -> ExecutorMessage {
    ExecutorMessage { executor: parse(executor), data: Vec::new() }
}

struct Options<'a>(BTreeMap<&'a str, &'a str>);

impl<'a> Options<'a> {
    fn text(&mut self, name: &str) -> Option<&'a str> {
        self.0.remove(name)
    }

    fn get<T: FromStr<Err: Debug>>(&mut self, name: &str) -> Option<T> {
        self.text(name).map(parse)
    }

    fn list<T: FromStr<Err: Debug>, C: FromIterator<T>>(&mut self, name: &str) -> C {
        self.text(name).into_iter().flat_map(|all| all.split(',')).map(parse).collect()
    }

    fn duration(&mut self, name: &str) -> Option<Duration> {
        self.text(name).map(duration)
    }
}

/// Reads `volumes=a,b:ro`.
fn volumes(options: &mut Options) -> Vec<allot_model::VolumeUse> {
    let read = |text: &String| {
        allot_model::VolumeUse::new(parse(text.trim_end_matches(":ro")), text.ends_with(":ro"))
    };
    options.list::<String, Vec<_>>("volumes").iter().map(read).collect()
}

pub fn run(world: &mut World, line: &str) {
    let (options, words): (Vec<_>, Vec<_>) = line.split_whitespace().partition(|w| w.contains('='));
    let options =
        &mut Options(options.iter().filter_map(|option| option.split_once('=')).collect());
    match words[..] {
        ["settings"] => *world = World::new(settings(options)),
        ["wait", span] => world.wait(duration(span)),
        ["storage", "blocks"] => world.storage_blocked = true,
        ["storage", "syncs", inputs] => world.sync(parse(inputs)),
        ["storage", "resumes"] => world.storage_blocked = false,
        ["master", "pauses", span] => {
            world.run_until_idle();
            world.master.now = world.master.now + duration(span);
            world.input(Input::Paused(duration(span)));
        }
        ["master", "is", "behind", "with", name] => {
            world.input(Input::Behind(world.frameworks[name].session.unwrap()));
        }
        ["master", "saves"] => {
            world.run_until_idle();
            world.master.save();
        }
        ["master", "restores"] => {
            world.run_until_idle();
            world.master.restore();
            world.crash();
        }
        ["wall", "clock", "is", span, "ahead"] => {
            world.input(Input::WallClock(world.master.now + duration(span)));
        }
        ["master", "restarts", span, "ahead"] => {
            world.run_until_idle();
            world.master.now = world.master.now + duration(span);
            world.crash();
        }
        ["master", "restarts"] => {
            let settings = &mut world.master.settings;
            settings.overhead_policy =
                options.get("overhead_policy").unwrap_or(settings.overhead_policy);
            world.crash();
        }
        ["agent", name, ref rest @ ..] => agent(world, name, rest, options),
        ["framework", name] => subscribe(world, name, options),
        ["role", role] => {
            let mut update = RoleUpdate::default();
            update.weight = options.get("weight");
            update.guarantee = options.get("guarantee");
            update.limit = options.get("limit");
            update.revocable = options.get("revocable");
            update.force = options.get("force").unwrap_or(false);
            world.input(Input::Operator(RequestId(0), Command::SetRole(parse(role), update)));
        }
        ["repeat", times, ref rest @ ..] => {
            let template =
                line.split_once(rest[0]).map(|(_, tail)| format!("{}{tail}", rest[0])).unwrap();
            return (1..=parse(times))
                .for_each(|n: u32| run(world, &template.replace('%', &n.to_string())));
        }
        ["volume", name, ref rest @ ..] => {
            let size = |text| allot_model::units::parse_size(text).unwrap();
            let action = match rest {
                ["has", bytes] => VolumeAction::Create {
                    size: size(bytes),
                    shared: options.get("shared").unwrap_or(false),
                    group: options.get("group"),
                },
                ["gets", bytes] => VolumeAction::Resize(size(bytes)),
                ["goes"] => VolumeAction::Remove,
                _ => panic!("unknown command: volume {name} {rest:?}"),
            };
            let command = VolumeCommand { owner: options.get("owner"), name: parse(name), action };
            world.input(Input::Operator(RequestId(0), Command::Volume(command)));
        }
        ["operator", ref rest @ ..] => {
            world.input(Input::Operator(RequestId(0), command(rest, options)))
        }
        ["show", ref rest @ ..] => {
            world.run_until_idle();
            show(world, rest);
        }
        [name, ref rest @ ..] => framework(world, name, rest, options),
        [] => {}
    }
    assert!(options.0.is_empty(), "unknown options in {line:?}");
}

fn settings(options: &mut Options) -> Settings {
    let mut settings = Settings::default();
    settings.task_history = options.get("task_history").unwrap_or(settings.task_history);
    settings.max_uncommitted = options.get("max_uncommitted").unwrap_or(settings.max_uncommitted);
    settings.overhead_policy = options.get("overhead_policy").unwrap_or(settings.overhead_policy);
    settings.revocation = options.get("revocation").unwrap_or(settings.revocation);
    settings.revoke_rate = options.get("revoke_rate").unwrap_or(settings.revoke_rate);
    settings.lost_after = options.duration("lost_after").unwrap_or(settings.lost_after);
    settings.placement = options.get("placement").unwrap_or(settings.placement);
    settings.earmark_after = options.duration("earmark_after").unwrap_or(settings.earmark_after);
    settings.min_runtime = options.duration("min_runtime").unwrap_or(settings.min_runtime);
    settings.max_lost_work = options.duration("max_lost_work").unwrap_or(settings.max_lost_work);
    settings
}

fn command(words: &[&str], options: &mut Options) -> Command {
    let maintain = |agent: &str, action| Command::SetMaintenance {
        agents: vec![agent.into()],
        action,
        reason: String::new(),
    };
    match words {
        ["revocation", mode] => Command::SetRevocation(parse(mode)),
        ["cordons", agent] => maintain(agent, MaintenanceAction::Cordon),
        ["activates", agent] => maintain(agent, MaintenanceAction::Activate),
        ["drains", agent] => {
            let (start_in, deadline) =
                (options.duration("in").unwrap_or_default(), options.duration("deadline"));
            maintain(agent, MaintenanceAction::Drain { start_in, deadline })
        }
        ["marks-gone", agent] => maintain(
            agent,
            MaintenanceAction::Gone { force: options.get("force").unwrap_or(false) },
        ),
        ["kills", task] => Command::KillTask(task.to_string()),
        ["tears-down", framework] => Command::TeardownFramework(framework.to_string()),
        ["reserves", agent, role, resources] => Command::Reserve {
            agent: agent.to_string(),
            role: parse(role),
            resources: parse(resources),
        },
        ["unreserves", agent, role] => {
            Command::Unreserve { agent: agent.to_string(), role: parse(role) }
        }
        ["removes", role] => Command::RemoveRole(parse(role)),
        _ => panic!("unknown command: operator {words:?}"),
    }
}

fn agent(world: &mut World, name: &str, words: &[&str], options: &mut Options) {
    match words {
        ["has", resources] => {
            let (unreserved, reservations) = split_reservations(resources).unwrap();
            let mut resources: Resources = parse(&unreserved);
            reservations.values().for_each(|reserved| resources += reserved);
            let users: Vec<String> = options.list("users");
            let contained = options.get("contains").unwrap_or(true);
            let containment = Containment {
                contained,
                one_principal_per_user: !contained,
                default_user: users.first().cloned().unwrap_or_default(),
                ..Containment::default()
            };
            let info = AgentInfo {
                id: parse(name),
                hostname: parse(name),
                resources,
                reservations,
                attributes: Arc::new(options.get("attributes").unwrap_or_default()),
                overhead: options.get("overhead").unwrap_or_default(),
                isolation: Isolation::None,
                enforces: options.get("enforces").unwrap_or_default(),
                features: options.get("features").unwrap_or(allot_model::Features::ALL),
                version: String::new(),
                mesos_address: None,
                task_users: users.into_iter().collect(),
                containment,
            };
            let old = world.agents.remove(name).map(|old| (old.tasks, old.volumes));
            let (tasks, volumes) = old.unwrap_or_default();
            let (session, manual) =
                (world.open_session(name), options.text("reports") == Some("manual"));
            world.agents.insert(
                name.into(),
                Agent {
                    info,
                    fault: None,
                    session,
                    manual,
                    silent: false,
                    instance: parse(options.text("instance").unwrap_or("1")),
                    tasks,
                    volumes,
                },
            );
            world.register(name);
        }
        ["is", mood @ ("well" | "broken")] => {
            let set_aside = (*mood == "broken").then(|| "its disk is full".into());
            let report = Report::Condition(Condition { set_aside, ..Condition::default() });
            world.input(Input::Agent(world.agents[name].session, report));
        }
        ["permits", users] => {
            let agent = world.agents.get_mut(name).unwrap();
            let default = users.split(',').next().unwrap().to_string();
            agent.info.task_users = users.split(',').map(String::from).collect();
            agent.info.containment.default_user = default.clone();
            let users =
                allot_model::agent::TaskUsers { names: agent.info.task_users.clone(), default };
            let input = Input::Agent(agent.session, Report::TaskUsers(users));
            world.input(input);
        }
        ["caches", image] => {
            let cached = [allot_model::ImageKey::of(image)].into();
            let report = Report::Images(allot_model::ImageReport { cached, pulls: Vec::new() });
            world.input(Input::Agent(world.agents[name].session, report));
        }
        ["messages", executor] => world
            .input(Input::Agent(world.agents[name].session, Report::Message(message(executor)))),
        ["reports", id, health @ ("healthy" | "unhealthy")] => {
            let mut status = TaskStatus::new(parse(id), 2, TaskState::Running, world.master.now);
            status.healthy = Some(*health == "healthy");
            world.input(Input::Agent(world.agents[name].session, Report::Update(status)));
        }
        ["fails", "all"] => world.agents.get_mut(name).unwrap().fault = Some(Resources::default()),
        ["fails", "none"] => world.agents.get_mut(name).unwrap().fault = None,
        ["fails", part] => world.agents.get_mut(name).unwrap().fault = Some(parse(part)),
        ["gives", "volumes", "to", other] => {
            let volumes = std::mem::take(&mut world.agents.get_mut(name).unwrap().volumes);
            world.agents.get_mut(*other).unwrap().volumes.extend(volumes);
        }
        ["returns"] => world.register(name),
        ["hangs"] => world.agents.get_mut(name).unwrap().silent = true,
        ["disconnects"] => {
            world.agents.get_mut(name).unwrap().silent = true;
            world.input(Input::Closed(world.agents[name].session));
        }
        ["forgets", id] => drop(world.agents.get_mut(name).unwrap().tasks.remove(*id)),
        // A registration from before it had any task arrives, on a connection that it has given up.
        ["registers-late"] => {
            let session = world.send_registration(name, Vec::new());
            world.input(Input::Closed(session));
        }
        ["reports", id, state] => {
            let state = match *state {
                "running" => TaskState::Running,
                "finished" => TaskState::Ended(Outcome::Finished),
                "killed" => TaskState::Ended(Outcome::Killed),
                _ => panic!("unknown state {state}"),
            };
            world.report(name, &parse(id), state);
        }
        _ => panic!("unknown command: agent {name} {words:?}"),
    }
}

fn subscribe(world: &mut World, name: &str, options: &mut Options) {
    let info = FrameworkInfo {
        name: parse(name),
        roles: options.text("roles").unwrap_or("default").split(',').map(parse).collect(),
        failover_timeout: options.duration("failover").unwrap_or(DEFAULT_FAILOVER_TIMEOUT),
        gateway: None,
    };
    let session = world.open_session(name);
    let claim = if options.text("claim") == Some("exclusive") {
        SubscribeMode::Exclusive
    } else {
        SubscribeMode::TakeOver
    };
    let call = Subscribe { info, instance: parse(options.text("instance").unwrap_or("1")), claim };
    let framework = world.frameworks.entry(name.into()).or_default();
    framework.session = Some(session);
    framework.subscribe = Some(call.clone());
    framework.manual_acks = options.text("acks") == Some("manual");
    framework.behaviour = match options.text("offers") {
        None => Behaviour::Scripted,
        Some("accepts") => Behaviour::Accepts,
        Some("hoards") => Behaviour::Hoards,
        Some("declines") => Behaviour::Declines,
        Some(other) => panic!("unknown behaviour {other}"),
    };
    framework.delay = options.duration("delay").unwrap_or_default();
    framework.open_shape = options.get("open_shape");
    framework.runtime = options.text("runtime").map(|range| {
        let (least, most) = range.split_once("..").unwrap_or((range, range));
        (duration(least), duration(most))
    });
    if let Some(principal) = options.get("principal") {
        let kind = options.get("token").unwrap_or(TokenKind::Framework);
        let mut grant = Grant::new(principal, kind);
        grant.roles.clone_from(&call.info.roles);
        grant.task_users = options.list("users");
        world.input(Input::Authenticated(session, Arc::new(grant)));
    }
    world.call(name, Call::Subscribe(call));
}

fn framework(world: &mut World, name: &str, words: &[&str], options: &mut Options) {
    let call = match *words {
        ["declares", count, shape] => {
            let key = parse(options.text("key").unwrap_or("d"));
            let mut demand = Demand::new(key, parse(shape), parse(count));
            demand.role = options.get("role");
            demand.in_executors = options.text("in") == Some("executors");
            demand.priority = options.get("priority").unwrap_or(0);
            demand.requires = options.get("requires").unwrap_or_default();
            demand.needs = options.get("needs").unwrap_or_default();
            demand.user = options.get("user");
            demand.image = options.get("image");
            demand.volumes = volumes(options);
            demand.avoid = options.list("avoid");
            demand.avoid_failing = options.text("failing") == Some("avoided");
            demand.wait_for_other_agents = options.get("waits").unwrap_or(true);
            let constraints = options.text("where").into_iter().flat_map(|all| all.split('&'));
            demand.constraints = constraints.map(|text| parse(&text.replace('_', " "))).collect();
            world
                .frameworks
                .get_mut(name)
                .unwrap()
                .demands
                .insert(demand.key.clone(), demand.clone());
            Call::Declare(demand)
        }
        ["accepts", offer, ref tasks @ ..] => {
            let demand = Some(parse(options.text("key").unwrap_or("d")));
            let requires = options.get("requires").unwrap_or_default();
            let stdin = options
                .get::<String>("stdin")
                .map_or(allot_model::Stdin::Null, |_| allot_model::Stdin::Pipe);
            let checkpoints = options.get("checkpoints").unwrap_or(false);
            let grace = options.duration("grace").unwrap_or(allot_model::TaskSpec::DEFAULT_GRACE);
            let user: Option<String> = options.get("user");
            let mounts = crate::world::mounts(&volumes(options));
            let label = options.text("label");
            let launch = |pair: &[&str]| {
                // `+e` is an executor, and `t@e` a task in it.
                let (id, executor) =
                    pair[0].split_once('@').map_or((pair[0], None), |(t, e)| (t, Some(e)));
                let mut task = task(id.trim_start_matches('+'), parse(pair[1]));
                if let Some(executor) = executor {
                    task.kind =
                        TaskKind::InExecutor { executor: parse(executor), data: Arc::default() };
                    task.command = Default::default();
                } else if id.starts_with('+') {
                    task.kind = TaskKind::Executor;
                }
                task.requires = requires;
                task.stdin = stdin;
                task.mounts.clone_from(&mounts);
                task.labels.extend(label.map(|it| {
                    let (name, value) = it.split_once(':').unwrap_or((it, ""));
                    (name.into(), value.into())
                }));
                task.command.user.clone_from(&user);
                task.checkpoints = checkpoints;
                task.grace = grace;
                Launch { task, demand: Clone::clone(&demand) }
            };
            Call::Accept(Accept {
                offer: parse(offer),
                launches: tasks.chunks(2).map(launch).collect(),
            })
        }
        ["declines", offer] => Call::Decline {
            offer: parse(offer),
            refuse: options.duration("for").unwrap_or_default(),
        },
        ["revives", ref roles @ ..] => Call::Revive {
            roles: roles.iter().copied().map(parse).collect(),
            minimum: options.get("minimum"),
        },
        ["suppresses", ref roles @ ..] => {
            Call::Suppress { roles: roles.iter().copied().map(parse).collect() }
        }
        ["acks", id, sequence] => Call::Acknowledge { task: parse(id), sequence: parse(sequence) },
        ["kills", id] => Call::Kill(task_ref(id)),
        ["reconciles", ref ids @ ..] => {
            Call::Reconcile(ids.iter().copied().map(task_ref).collect())
        }
        ["messages", executor] => Call::Message(message(executor)),
        ["notes", key, ref value @ ..] => {
            Call::Note { key: parse(key), value: value.concat().into_bytes().into() }
        }
        ["swaps", ref parts @ ..] => {
            // Each is KEY:EXPECTED:VALUE.
            let swap = |part: &&str| {
                let words: Vec<_> = part.split(':').collect();
                allot_model::scheduler::NoteSwap::new(
                    parse(words[0]),
                    words[1].as_bytes(),
                    words[2].as_bytes(),
                )
            };
            Call::Swap { number: 1, swaps: parts.iter().map(swap).collect() }
        }
        ["substitutes", id, ref tasks @ ..] => Call::Substitute {
            revocation: parse(id),
            tasks: tasks.iter().copied().map(parse).collect(),
        },
        ["tears-down"] => Call::Teardown,
        ["disconnects"] => {
            return world.input(Input::Closed(world.frameworks[name].session.unwrap()));
        }
        ["resumes"] => {
            let session = world.open_session(name);
            let framework = world.frameworks.get_mut(name).unwrap();
            framework.session = Some(session);
            let mut call = framework.subscribe.clone().unwrap();
            call.claim = SubscribeMode::Resume(framework.id.clone().unwrap());
            call.instance = options.get("instance").unwrap_or(call.instance);
            Call::Subscribe(call)
        }
        _ => panic!("unknown command: {name} {words:?}"),
    };
    world.call(name, call);
}
