//! The `show` commands of a scenario file.

use std::collections::BTreeMap;

use allot_core::views::{PageRequest, RoomQuery, TaskFilter, TaskSelector};

use crate::script::duration;
use crate::world::World;

pub fn show(world: &mut World, words: &[&str]) {
    let (core, now, all) = (&world.master.core, world.master.now, &PageRequest::default());
    let tasks = |filter| core.list_tasks(&filter, all).items;
    let lines: Vec<_> = match *words {
        ["usage", ref names @ ..] => (core.list_frameworks(all).items.iter())
            .filter(|f| names.is_empty() || names.contains(&f.info.name.as_str()))
            .map(|f| {
                format!("{} runs {} on {}, share {:.3}", f.info.name, f.live_tasks, f.used, f.share)
            })
            .collect(),
        ["capacity"] => {
            let c = core.status().capacity;
            let closed =
                if c.closed.is_empty() { String::new() } else { format!(", closed {}", c.closed) };
            vec![format!("used {}, offered {}, free {}{closed}", c.used, c.offered, c.free)]
        }
        ["overhead"] => {
            let c = core.status().capacity;
            let charged = core.list_roles(all).items.remove(0).charged;
            vec![format!(
                "used {}, overhead {}, free {}, charged {charged}",
                c.used, c.overhead, c.free
            )]
        }
        ["room", shape, ref role @ ..] => {
            let shape = shape.parse().unwrap();
            let role = role.first().map(|it| it.parse().unwrap());
            let count = core.count_room(&RoomQuery { shape, role, ..Default::default() }).unwrap();
            vec![format!(
                "{} fit ({} without overhead), then {}",
                count.tasks, count.tasks_without_overhead, count.causes[0].detail
            )]
        }
        // As for a job: the framework's tasks are replaced, and `-` stands for no constraint.
        ["plan", framework, shape, role, user, constraint] => {
            let replaces =
                TaskSelector { framework: framework.parse().unwrap(), labels: BTreeMap::new() };
            let query = RoomQuery {
                shape: shape.parse().unwrap(),
                role: role.parse().ok(),
                constraints: constraint
                    .replace('_', " ")
                    .parse::<allot_model::Constraint>()
                    .into_iter()
                    .collect(),
                user: Some(user.into()),
                principal: framework.parse().ok(),
                replaces: Some(replaces),
                ..Default::default()
            };
            let count = core.count_room(&query).unwrap();
            vec![format!("{} fit, then {}", count.tasks, count.causes[0].detail)]
        }
        ["revoked"] => (world.revocation_events().into_iter())
            .filter(|event| matches!(event.what.as_str(), "signalled" | "would_revoke"))
            .map(|event| format!("at {}s {}", event.time.as_micros() / 1_000_000, event.message))
            .collect(),
        ["revocation", framework] => core
            .explain(now, framework)
            .unwrap()
            .demands
            .into_iter()
            .map(|why| why.revocation)
            .collect(),
        ["executors"] => {
            let mut counts = BTreeMap::<_, (u32, bool)>::new();
            for task in world.live_tasks() {
                let (executors, is_working) =
                    counts.entry(task.record.framework_name.clone()).or_default();
                *executors += u32::from(task.record.spec.executor().is_none());
                *is_working |= task.record.spec.executor().is_some();
            }
            counts
                .iter()
                .map(|(name, (n, is_working))| {
                    format!("{name} has {n}, {}", if *is_working { "at work" } else { "idle" })
                })
                .collect()
        }
        ["volumes"] => {
            let describe = |it: &allot_core::views::VolumeView| {
                let volume = &it.volume;
                let owner = volume.owner.as_ref().map(|it| format!("{it}/")).unwrap_or_default();
                let host = volume.placement.as_ref().map_or("no agent", |it| it.hostname.as_str());
                format!("{owner}{} on {host}: {:?} {:?}", volume.name, it.state, it.tasks)
            };
            let mut lines: Vec<_> =
                core.list_volumes(None, all).items.iter().map(describe).collect();
            lines.sort();
            lines
        }
        ["earmarked"] => vec![format!("earmarked {}", core.status().capacity.earmarked)],
        ["roles"] => (core.list_roles(all).items.iter())
            .map(|r| {
                format!(
                    "{} uses {}, is offered {}, share {:.2} of {:.2}",
                    r.name, r.used, r.offered, r.share, r.fair_share
                )
            })
            .collect(),
        ["tasks"] => (tasks(TaskFilter::default()).iter())
            .map(|task| format!("{} is {}", task.status.task, task.status.state))
            .collect(),
        ["hosts", framework] => {
            let mut counts = BTreeMap::<_, u32>::new();
            for task in tasks(TaskFilter { framework: Some(framework.into()), live_only: true }) {
                *counts.entry(task.record.hostname.clone()).or_default() += 1;
            }
            vec![format!("{framework} is on {counts:?}")]
        }
        ["outcomes", framework] => {
            let mut counts = BTreeMap::<_, u32>::new();
            for task in tasks(TaskFilter { framework: Some(framework.into()), live_only: false }) {
                let kind = format!("{} on {}", task.status.state, task.record.hostname);
                *counts.entry(kind).or_default() += 1;
            }
            let counts: Vec<_> = counts.iter().map(|(kind, n)| format!("{n} {kind}")).collect();
            vec![format!("{framework}: {}", counts.join(", "))]
        }
        ["agents"] => {
            let mut counts = BTreeMap::<_, u32>::new();
            for agent in core.list_agents(now, all).items {
                *counts.entry(format!("{:?}", agent.state).to_lowercase()).or_default() += 1;
            }
            let counts: String = counts.iter().map(|(state, n)| format!("{n} {state}, ")).collect();
            vec![format!("{counts}{} on hold", core.status().losses_on_hold)]
        }
        ["master"] => (core.events_after("").unwrap().events.into_iter())
            .filter(|event| event.subject == "master")
            .map(|event| event.message)
            .collect(),
        ["writes"] => vec![format!("{} writes", world.master.writes)],
        ["why", framework] => (core.explain(now, framework).unwrap().demands.iter())
            .map(|why| format!("{}: {}", why.demand.key, why.summary))
            .collect(),
        ["brief"] => (core.explain(now, "").unwrap().demands.iter())
            .map(|why| format!("{}: {}", why.framework_name, why.brief))
            .collect(),
        ["obstacles", shape, ref role @ ..] => {
            let role = role.first().map(|it| it.parse().unwrap());
            let query = RoomQuery { shape: shape.parse().unwrap(), role, ..Default::default() };
            let count = core.count_room(&query).unwrap();
            let causes = count.causes.iter();
            let causes = causes
                .map(|it| format!("{} {:?}: {}; {}", it.agents, it.kind, it.detail, it.remedy()));
            count.blocked.then(|| "blocked".into()).into_iter().chain(causes).collect()
        }
        ["waiting"] => (core.explain(now, "").unwrap().demands.iter())
            .map(|why| {
                let who = why.job.as_deref().unwrap_or(why.framework_name.as_str());
                let how = if why.blocked { "is blocked" } else { "waits" };
                format!("{who} {how} after {:?}: {}", why.waited, why.summary)
            })
            .collect(),
        ["owed"] => (core.list_roles(all).items.iter())
            .filter(|role| !role.owed.is_empty())
            .map(|role| format!("{} is owed {}", role.name, role.owed))
            .collect(),
        ["advice", shape] => {
            let query = RoomQuery { shape: shape.parse().unwrap(), ..Default::default() };
            vec![core.count_room(&query).unwrap().causes[0].remedy()]
        }
        ["causes", framework] => (core.explain(now, framework).unwrap().demands.iter())
            .flat_map(|why| &why.causes)
            .map(|cause| {
                format!("{} {:?}: {}; {}", cause.agents, cause.kind, cause.detail, cause.remedy())
            })
            .collect(),
        ["queue"] => {
            let frameworks = core.list_frameworks(all).items.into_iter().map(|f| f.info.name);
            let places = frameworks.flat_map(|name| {
                let demands = core.explain(now, name.as_str()).unwrap().demands;
                demands.into_iter().map(move |why| (why.place_in_line, name.clone()))
            });
            vec![format!("{:?}", places.collect::<BTreeMap<_, _>>())]
        }
        // The figure itself is shown only when it is out of range.
        ["cpu-percent", framework, range] => {
            let capacity = core.status().capacity.total.cpu_millis() as f64 / 1000.0;
            let percent = 100.0 * world.frameworks[framework].cpu_seconds
                / capacity
                / world.master.age().as_secs_f64();
            println!("{framework} had {percent:.1}% of the cpus");
            let (least, most) = range.split_once("..").unwrap();
            let is_within = (least.parse().unwrap()..=most.parse().unwrap()).contains(&percent);
            vec![format!(
                "{framework} had {}% of the cpus",
                if is_within { range.into() } else { percent.to_string() }
            )]
        }
        ["first-start", framework, "by", latest] => {
            let start = world.frameworks[framework]
                .first_start
                .map(|at| world.master.age() - now.since(at));
            let is_within = start.is_some_and(|start| start <= duration(latest));
            vec![if is_within {
                format!("{framework} started by {latest}")
            } else {
                format!("{start:?}")
            }]
        }
        _ => panic!("unknown command: show {words:?}"),
    };
    world.seen.extend(lines);
}
