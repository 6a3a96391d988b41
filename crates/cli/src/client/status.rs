//! `allot status`.

use allot_json::{Amounts, Capacity, Status};
use allot_sdk::Operator;

use super::output::{self, Format};
use super::table::aligned;

pub async fn show(operator: &Operator, format: Format) -> anyhow::Result<()> {
    let status = Status::from(operator.status().await?);
    if format.json {
        return output::json(&status);
    }

    let connected = |some, all| match all - u64::min(some, all) {
        0 => format!("{some} connected"),
        away => format!("{some} connected, {away} not"),
    };
    let set_aside = match status.set_aside_agents {
        0 => String::new(),
        some => format!(", {some} set aside (allot agents says why)"),
    };
    let [booked, measured] =
        [&status.capacity.overhead, &status.measured_overhead].map(Amounts::brief_or_none);
    let overcommitted = match &*status.capacity.overcommitted.brief_or_none() {
        "none" => String::new(),
        some => format!(", {some} overcommitted"),
    };
    let policy = &status.overhead_policy;
    let facts = [
        ("Leader", format!("{} (version {})", status.leader, status.version)),
        ("Cluster", format!("{} (epoch {})", status.cluster_id, status.epoch)),
        ("Agents", connected(status.connected_agents, status.agents) + &set_aside),
        ("Frameworks", connected(status.connected_frameworks, status.frameworks)),
        ("Tasks", format!("{} live, {} waiting", status.live_tasks, status.waiting_tasks)),
        ("Offers", status.offers.to_string()),
        ("Revocation", format!("{}, {} in progress", status.revocation, status.revocations)),
        (
            "Overhead",
            format!("{booked} booked{overcommitted}, {measured} measured (policy {policy})"),
        ),
    ];
    output::table(facts.map(|(name, fact)| [name.into(), fact]))?;
    output::line("")?;
    if status.losses_on_hold > 0 {
        output::line(format_args!(
            "Most agents are silent, so the master may be the one that is cut off. It declares \
             none \
             lost, though {} are overdue.\nIf they are dead, `allot agent gone` gives up their tasks.\n",
            status.losses_on_hold
        ))?;
    }

    let Capacity { total, used, overhead, offered, earmarked, free, closed, .. } = &status.capacity;
    let mut columns = vec![
        ("TOTAL", total),
        ("USED", used),
        ("OVERHEAD", overhead),
        ("OFFERED", offered),
        ("EARMARKED", earmarked),
        ("FREE", free),
    ];
    let has_closed = !closed.brief().is_empty();
    columns.extend(has_closed.then_some(("CLOSED", closed)));
    let row = |first: &str, cells: Vec<String>| [vec![first.to_string()], cells].concat();
    let header = row("RESOURCE", columns.iter().map(|it| it.0.to_string()).collect());
    let rows =
        total.names().map(|name| row(name, columns.iter().map(|it| it.1.text(name)).collect()));
    output::line(aligned(std::iter::once(header).chain(rows)))?;
    if has_closed {
        output::line("\nCLOSED is unused, on agents that take no tasks. `allot agents` says why.")?;
    }
    Ok(())
}
