//! The gauges of the cluster as a whole, of its roles and of its frameworks.

use std::cmp::Reverse;
use std::fmt;

use allot_core::figures::{Figures, ShareFigures};
use allot_core::views::{Capacity, ClusterStatus};
use allot_model::ResourceName;

use super::cardinality::{self, Fold, OTHER, fold};
use super::writer::{MetricWriter, in_base_unit};

/// The figures of one role or framework. The gap is computed before rows are merged, because the
/// gap between the largest share and the largest fair share would be meaningless.
#[derive(Default)]
struct Row {
    figures: ShareFigures,
    gap: f64,
}

impl From<&ShareFigures> for Row {
    fn from(figures: &ShareFigures) -> Self {
        Self { figures: *figures, gap: figures.fair_share_gap() }
    }
}

impl Fold for Row {
    fn absorb(&mut self, other: Self) {
        let mine = &mut self.figures;
        let theirs = other.figures;
        mine.waiting_tasks += theirs.waiting_tasks;
        mine.oldest_wait = mine.oldest_wait.max(theirs.oldest_wait);
        mine.share = mine.share.max(theirs.share);
        mine.fair_share = mine.fair_share.max(theirs.fair_share);
        self.gap = self.gap.max(other.gap);
    }
}

impl Row {
    /// Sorts by longest wait, then by largest share. The bits of non-negative floats sort as they
    /// do.
    fn rank(&self) -> impl Ord + use<> {
        Reverse((self.figures.oldest_wait, self.figures.share.to_bits()))
    }
}

type Gauge = (&'static str, &'static str, fn(&Row) -> f64);

/// Each is written for roles, and again for frameworks.
const SHARE_GAUGES: [Gauge; 5] = [
    ("waiting_tasks", "Tasks that are declared and not yet launched.", |row| {
        row.figures.waiting_tasks as f64
    }),
    ("oldest_wait_seconds", "How long the oldest waiting task has waited.", |row| {
        row.figures.oldest_wait.as_secs_f64()
    }),
    ("share", "Dominant share, including executor overhead.", |row| row.figures.share),
    ("fair_share", "Fair share by weight, among those with tasks or demand.", |row| {
        row.figures.fair_share
    }),
    ("fair_share_gap", "Fair share minus share, while tasks wait.", |row| row.gap),
];

pub(super) fn write_shares(figures: &Figures, page: &mut MetricWriter<'_>) -> fmt::Result {
    let depth = |role: &str| role.matches('/').count();
    let roles = fold(
        figures.roles.iter().map(|(role, figures)| (role.as_str(), Row::from(figures))),
        cardinality::ROLES,
        |role, row| (depth(role), row.rank()),
        // A sub-role's waiting tasks are already counted in its top-level role.
        |role, row| row.figures.waiting_tasks *= u64::from(depth(role) == 0),
    );
    let members = figures.frameworks.iter();
    let members = fold(
        members.map(|(name, role, it)| ((name.as_str(), role.as_str()), Row::from(it))),
        cardinality::FRAMEWORKS,
        |_, row| row.rank(),
        |_, _| {},
    );
    for (name, help, value) in SHARE_GAUGES {
        let rows = roles.iter().map(|(role, row)| ([("role", role.unwrap_or(OTHER))], value(row)));
        page.gauges(&format!("allot_{name}"), help, rows)?;
        let rows = members.iter().map(|(member, row)| {
            let (framework, role) = member.unwrap_or((OTHER, OTHER));
            ([("framework", framework), ("role", role)], value(row))
        });
        page.gauges(&format!("allot_framework_{name}"), help, rows)?;
    }
    Ok(())
}

const STATES: [&str; 6] = ["used", "overhead", "offered", "earmarked", "free", "closed"];

#[derive(Default)]
struct Resource {
    by_state: [f64; STATES.len()],
    utilisation: f64,
    idle_while_wanted: f64,
    overcommitted: f64,
}

impl Fold for Resource {
    fn absorb(&mut self, other: Self) {
        self.by_state.iter_mut().zip(other.by_state).for_each(|(mine, theirs)| *mine += theirs);
        self.utilisation = self.utilisation.max(other.utilisation);
        self.idle_while_wanted += other.idle_while_wanted;
        self.overcommitted += other.overcommitted;
    }
}

pub(super) fn write_capacity(figures: &Figures, page: &mut MetricWriter<'_>) -> fmt::Result {
    let capacity @ Capacity {
        total,
        used,
        overhead,
        offered,
        earmarked,
        free,
        closed,
        overcommitted,
    } = &figures.capacity;
    let idle = capacity.idle_while_wanted(&figures.wanted);
    // Report these two as zero when no agent is left, so that an alert can fire on that.
    let always = [ResourceName::Cpus, ResourceName::Mem];
    let others = total.iter().map(|(name, _)| name).filter(|name| !always.contains(name));
    let rows = always.iter().chain(others).map(|name| {
        let by_state = [used, overhead, offered, earmarked, free, closed];
        let row = Resource {
            by_state: by_state.map(|amounts| in_base_unit(name, amounts.get(name))),
            utilisation: capacity.utilisation(name),
            idle_while_wanted: in_base_unit(name, idle.get(name)),
            overcommitted: in_base_unit(name, overcommitted.get(name)),
        };
        (name, row)
    });
    let gpus = ResourceName::gpus();
    let rows =
        fold(rows, cardinality::RESOURCES, |&name, _| name.is_custom() && *name != gpus, |_, _| {});
    let rows = || rows.iter().map(|(name, row)| (name.map_or(OTHER, ResourceName::as_str), row));

    let by_state = rows().flat_map(|(name, row)| {
        let states = STATES.into_iter().zip(row.by_state);
        states.map(move |(state, amount)| ([("resource", name), ("state", state)], amount))
    });
    page.gauges("allot_capacity", "Resources by state, in cores, bytes or units.", by_state)?;
    page.gauges(
        "allot_overcommitted",
        "The executor overhead of launches through the Mesos API, on top of the capacity.",
        rows().map(|(name, row)| ([("resource", name)], row.overcommitted)),
    )?;
    page.gauges(
        "allot_utilisation",
        "The fraction of a resource in service that tasks hold, without their overhead.",
        rows().map(|(name, row)| ([("resource", name)], row.utilisation)),
    )?;
    page.gauges(
        "allot_idle_while_wanted",
        "Unused resources, up to the amount that waiting tasks ask for.",
        rows().map(|(name, row)| ([("resource", name)], row.idle_while_wanted)),
    )
}

pub(super) fn write_counts(status: &ClusterStatus, page: &mut MetricWriter<'_>) -> fmt::Result {
    let by_state = |(state, count): (&'static str, u64)| ([("state", state)], count as f64);
    let tasks = [("waiting", status.waiting_tasks), ("live", status.live_tasks)];
    page.gauges("allot_tasks", "Tasks that have not ended.", tasks.map(by_state))?;
    let connected = status.connected_frameworks;
    let frameworks = [("connected", connected), ("disconnected", status.frameworks - connected)];
    page.gauges("allot_frameworks", "Frameworks, by state.", frameworks.map(by_state))?;
    page.gauge("allot_offers", "Offers that await an answer.", status.offers as f64)?;
    page.gauge(
        "allot_revocations_in_progress",
        "Agents on which tasks are being revoked for waiting demand.",
        status.revocations as f64,
    )?;
    page.gauge("allot_epoch", "Rises each time a master starts to lead.", status.epoch.0 as f64)
}
