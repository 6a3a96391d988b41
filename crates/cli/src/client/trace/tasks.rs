//! trace.csv: one row for each task that ran.

use allot_json::has_ended;
use allot_model::units::{format_size, format_thousandths};
use allot_model::{ResourceName, Resources, limits};
use allot_sdk::api::{self, TaskState};

use crate::client::cells;

const HEADER: &str =
    "submit,duration,tenant,cpus,mem,count,name,role,priority,gpus,disk,ports,resources";

/// The file, and how many tasks of each kind went into it or were left out.
#[derive(Default)]
pub struct Trace {
    pub csv: Vec<u8>,
    pub rows: u64,
    pub ended: u64,
    pub running: u64,
    pub undeclared: u64,
    pub unstarted: u64,
    pub cut_short: u64,
}

/// `now` is by the master's clock.
pub fn table(tasks: &[api::TaskView], now: u64) -> anyhow::Result<Trace> {
    let mut trace = Trace::default();
    let mut rows = Vec::new();
    for task in tasks {
        let end = task.status.as_ref().filter(|status| has_ended(status));
        trace.ended += u64::from(end.is_some());
        let Some(started) = task.started_unix_micros else {
            trace.unstarted += 1;
            continue;
        };
        // Never mix clocks: the start and end are by the agent's, the launch and `now` by the
        // master's.
        let duration = match end {
            // Its framework reruns it, and the rerun is what goes into the trace.
            Some(end) if matches!(end.state(), TaskState::Revoked | TaskState::Lost) => {
                trace.cut_short += 1;
                continue;
            }
            Some(end) => end.time_unix_micros.saturating_sub(started),
            None => {
                trace.running += 1;
                now.saturating_sub(task.launched_unix_micros)
            }
        };
        trace.undeclared += u64::from(task.waited_micros.is_none());
        let submit = task.launched_unix_micros.saturating_sub(task.waited_micros());
        rows.push((submit, duration, task));
    }
    rows.sort_by_key(|&(submit, _, task)| (submit, task.launched_unix_micros));

    let origin = rows.first().map_or(0, |&(submit, ..)| submit);
    let mut csv = csv::Writer::from_writer(Vec::new());
    csv.write_record(HEADER.split(','))?;
    for &(submit, duration, task) in &rows {
        csv.write_record(row(submit - origin, duration, task)?)?;
    }
    Ok(Trace { csv: csv.into_inner()?, rows: rows.len() as u64, ..trace })
}

fn row(submit: u64, duration: u64, task: &api::TaskView) -> anyhow::Result<[String; 13]> {
    let given = Resources::try_from(task.resources.clone().unwrap_or_default())?;
    let amounts = given.amounts();
    let gpus = ResourceName::gpus();
    let others =
        amounts.map(|name, amount| if name.is_custom() && *name != gpus { amount } else { 0 });
    let mut others = Resources::from(others);
    let mut ports = amounts.port_count();
    if ports > limits::PORTS_BY_COUNT {
        // More ports than this can only be requested by number, not by count.
        others = others.with_ports(given.ports().clone());
        ports = 0;
    }
    Ok([
        format_thousandths(submit / 1000),
        format_thousandths(duration.div_ceil(1000)),
        cells::name(&task.framework_name),
        format_thousandths(amounts.cpu_millis()),
        format_size(amounts.mem_bytes()),
        "1".into(),
        cells::text(if task.name.is_empty() { &task.id } else { &task.name }),
        cells::name(&task.role),
        task.priority.to_string(),
        format_thousandths(amounts.get(&gpus)),
        format_size(amounts.disk_bytes()),
        ports.to_string(),
        if others.is_empty() { String::new() } else { others.to_string() },
    ])
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: u64 = 1_000_000;

    /// Launched at 100 s by the master's clock, and started at 500 s by its agent's.
    fn task(id: &str, state: TaskState, waited: Option<u64>, resources: &str) -> api::TaskView {
        let status = api::TaskStatus {
            state: state.into(),
            time_unix_micros: 503 * SECOND,
            ..Default::default()
        };
        api::TaskView {
            id: id.into(),
            framework_name: "f".into(),
            role: "r".into(),
            resources: Some(resources.parse::<Resources>().unwrap().into()),
            status: Some(status),
            launched_unix_micros: 100 * SECOND,
            started_unix_micros: (state != TaskState::Dropped).then_some(500 * SECOND),
            waited_micros: waited.map(|seconds| seconds * SECOND),
            ..Default::default()
        }
    }

    #[test]
    fn rows_go_by_declaration_whatever_an_agents_clock_says() {
        let tasks = [
            task("open", TaskState::Running, None, "cpus:1;ports:[1000-3000]"),
            task("victim", TaskState::Revoked, Some(90), "cpus:1"),
            task("dropped", TaskState::Dropped, Some(90), "cpus:1"),
            task("=x", TaskState::Failed, Some(40), "mem:1g;gpus:{a,b};ports:[80];seats:0.5"),
        ];
        let trace = table(&tasks, 107 * SECOND).unwrap();
        let rows = "0,3,f,0,1GiB,1,'=x,r,0,2,0B,1,seats:0.5\n\
                    40,7,f,1,0B,1,open,r,0,0,0B,0,ports:[1000-3000]\n";
        assert_eq!(str::from_utf8(&trace.csv).unwrap(), format!("{HEADER}\n{rows}"));
        let Trace { ended, running, undeclared, unstarted, cut_short, .. } = trace;
        assert_eq!([ended, running, undeclared, unstarted, cut_short], [3, 1, 1, 1, 1]);
    }
}
