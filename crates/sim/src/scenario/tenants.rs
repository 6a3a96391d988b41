//! Reads the sections `[frameworks]` and `[trace]`: each framework's workload and behaviour.

use std::collections::BTreeSet;
use std::time::Duration;

use allot_model::units::parse_bool;
use allot_model::{Constraint, Invalid, Resources, limits};

use super::document::Entry;
use super::fields::{Fields, LONGEST, count, number, span, tables, word};
use super::{Behaviour, Distribution, Framework, Generated, Result, Workload, refuse};
use crate::trace::{Tenant, Trace};

const FRAMEWORKS: u64 = 10_000;
const TASKS: u64 = 50_000_000;
const QUICKEST: Duration = Duration::from_millis(1);

const CONDUCT: [&str; 7] =
    ["behaviour", "reaction", "refuse", "stop_time", "checkpoints", "constraints", "executor"];
const OWN: [&str; 9] =
    ["count", "role", "start", "tasks", "rate", "shape", "task_duration", "priority", "executors"];

pub fn trace_keys() -> Vec<&'static str> {
    let own = ["file", "format", "agents_file", "at_once", "speedup", "executors"];
    own.into_iter().chain(CONDUCT).collect()
}

fn shape(text: &str) -> std::result::Result<Resources, Invalid> {
    let shape: Resources = text.parse()?;
    shape.check_request().map(|()| shape)
}

pub fn read(
    entries: &[Entry],
    trace: Option<(&Fields, Trace)>,
    duration: Option<Duration>,
) -> Result<Vec<Framework>> {
    let mut frameworks = Vec::new();
    if let Some((fields, trace)) = trace {
        for tenant in trace.tenants {
            frameworks.push(recorded(fields, tenant)?);
        }
    }
    let mut names: BTreeSet<_> = frameworks.iter().map(|it| it.name.clone()).collect();
    for fields in tables(entries, "frameworks", &[&OWN[..], &CONDUCT].concat())? {
        let copies = fields.get("count", count(0, FRAMEWORKS))?;
        for copy in 1..=copies.unwrap_or(1) {
            let name = match copies {
                Some(2..) => format!("{}-{copy}", fields.name),
                _ => fields.name.into(),
            };
            let framework = generated(&fields, &name, duration)?;
            if !names.insert(framework.name.clone()) {
                return refuse(fields.place, format!("there is another framework named {name}"));
            }
            if names.len() as u64 > FRAMEWORKS {
                return refuse(fields.place, format!("the limit is {FRAMEWORKS} frameworks"));
            }
            frameworks.push(framework);
        }
    }
    let tasks: f64 = frameworks.iter().map(|it| it.expected_tasks(duration)).sum();
    if frameworks.is_empty() {
        refuse("there is no work", "add [frameworks.NAME] or [trace], or give --trace")
    } else if tasks > TASKS as f64 {
        refuse(&format!("there are {tasks:.0} tasks"), format!("the limit is {TASKS}"))
    } else {
        Ok(frameworks)
    }
}

fn recorded(fields: &Fields, mut tenant: Tenant) -> Result<Framework> {
    let at_once = fields.get("at_once", parse_bool)?.unwrap_or(false);
    let speedup = fields.get("speedup", number(0.001, 1e9))?.unwrap_or(1.0);
    for it in &mut tenant.submissions {
        it.at = if at_once { Duration::ZERO } else { it.at.min(LONGEST).div_f64(speedup) };
    }
    let workload = Workload::Recorded(tenant.submissions.into());
    with_conduct(fields, tenant.name, tenant.role, workload)
}

fn generated(fields: &Fields, name: &str, duration: Option<Duration>) -> Result<Framework> {
    let (tasks, rate) =
        (fields.get("tasks", count(0, TASKS))?, fields.get("rate", number(1e-9, 1e6))?);
    let is_idle = tasks == Some(0) || (tasks.is_none() && rate.is_none());
    let shapes = fields.list("shape", shape)?;
    let task_duration = fields.parsed("task_duration")?;
    if !is_idle && shapes.is_empty() {
        return fields.missing("shape", "\"cpus:1;mem:2GiB\"");
    } else if !is_idle && task_duration.is_none() {
        return fields.missing("task_duration", "\"exponential(30s)\"");
    } else if tasks.is_none() && rate.is_some() && duration.is_none() {
        return refuse(
            fields.origin("rate"),
            "this never ends; give tasks, or a duration at the top",
        );
    } else if tasks.is_none() && is_idle && !shapes.is_empty() {
        return fields.missing("tasks", "100, or a rate");
    }
    let workload = Workload::Generated(Generated {
        tasks: if is_idle { 0 } else { tasks.unwrap_or(u64::MAX) },
        rate,
        shapes,
        task_duration: task_duration.unwrap_or(Distribution::Fixed(0.0)),
        priority: fields.parsed("priority")?.unwrap_or(0),
    });
    let role = match fields.parsed("role")? {
        Some(role) => role,
        None => name.parse().or_else(|why| refuse(fields.place, why))?,
    };
    let name = name.parse().or_else(|why| refuse(fields.place, why))?;
    with_conduct(fields, name, role, workload)
}

fn with_conduct(
    fields: &Fields,
    name: allot_model::FrameworkName,
    role: allot_model::RoleName,
    workload: Workload,
) -> Result<Framework> {
    let kinds = ["declares", "open", "hoards", "slow", "spark"];
    let behaviour = match fields.get("behaviour", word(&kinds))? {
        Some("open") => Behaviour::Open,
        Some("hoards") => Behaviour::Hoards,
        Some("slow") => Behaviour::Slow,
        Some("spark") => {
            match (fields.get("executor", shape)?, fields.get("executors", count(1, TASKS))?) {
                (Some(executor), Some(executors)) => Behaviour::Spark { executor, executors },
                (None, _) => return fields.missing("executor", "\"cpus:0.1;mem:8GiB\""),
                (_, None) => return fields.missing("executors", "10"),
            }
        }
        _ => Behaviour::Declares,
    };
    if !matches!(behaviour, Behaviour::Spark { .. })
        && let Some(key) = ["executor", "executors"].into_iter().find(|key| fields.has(key))
    {
        return refuse(fields.origin(key), "this needs behaviour = \"spark\"");
    }
    let constraints: Vec<Constraint> = fields.list("constraints", str::parse)?;
    if constraints.len() > limits::CONSTRAINTS {
        return refuse(
            fields.origin("constraints"),
            format!("the limit is {}", limits::CONSTRAINTS),
        );
    } else if behaviour.takes_open_offers() && constraints.iter().any(Constraint::counts_tasks) {
        return refuse(fields.origin("constraints"), "max and spread need declared demand");
    }
    let usual = if behaviour == Behaviour::Slow { Duration::from_secs(2) } else { QUICKEST };
    Ok(Framework {
        name,
        role,
        behaviour,
        reaction: fields.get("reaction", span)?.unwrap_or(usual).max(QUICKEST),
        refuse: fields.get("refuse", span)?.unwrap_or(Duration::from_secs(5)),
        start: fields.get("start", span)?.unwrap_or_default(),
        stop_time: fields.get("stop_time", span)?.unwrap_or_default().min(limits::GRACE),
        checkpoints: fields.get("checkpoints", parse_bool)?.unwrap_or(false),
        constraints,
        workload,
    })
}
