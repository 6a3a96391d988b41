//! Where the tasks of one demand key have failed: on which agents, devices and ports.
//!
//! A history outlives its demand, whose count may fall to zero between one task and the next. It is
//! never stored. The `avoidance` module decides from it what the demand avoids.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use allot_model::records::TaskRecord;
use allot_model::{
    AgentId, DemandKey, DeviceName, InstanceId, Outcome, ResourceName, Resources, TaskId,
    TaskState, Time,
};

use super::DemandEntry;
use crate::state::{Agent, State, Timer};
use crate::table::{AgentKey, DemandId, FrameworkKey};

/// A task that has run this long, and twice as long as any that failed there, ends a streak.
const SHORTEST_PROOF: Duration = Duration::from_secs(10);

/// Long enough for a weekly job.
const REMEMBERED_FOR: Duration = Duration::from_secs(8 * 24 * 3600);

/// Shorter for a demand with a spread, so that one crash does not skew it for days.
const REMEMBERED_IN_A_SPREAD_FOR: Duration = Duration::from_secs(600);

/// The fewest failures in a row that make an agent or a device failing.
const SHORTEST_STREAK: u32 = 3;

const LONGEST_STREAK: u32 = 1000;

/// If tasks also fail on healthy agents, a streak counts only if it is this unlikely by chance.
const BY_CHANCE: f64 = 0.001;

const FIRST_PROBE_AFTER: Duration = Duration::from_secs(30);

const PROBE_AT_LEAST_EVERY: Duration = Duration::from_secs(3600);

/// Beyond these limits, the oldest failures are forgotten.
const STREAKS_PER_KEY: usize = 1024;

const STREAKS_PER_FRAMEWORK: usize = 16 * 1024;

const KEYS_PER_FRAMEWORK: usize = 256;

const PORTS_PER_TASK: usize = 8;

/// What a failure may be due to, on one agent.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Suspect {
    Agent,
    Device(ResourceName, DeviceName),
    Port(u16),
}

impl Suspect {
    /// The agent, and the devices and ports that the master chose for the task.
    pub fn used_by(record: &TaskRecord) -> Vec<Self> {
        let chosen = record.resources.named().without(&record.spec.resources.named());
        let mut parts = vec![Self::Agent];
        for (kind, names) in chosen.devices() {
            parts.extend(names.iter().map(|name| Self::Device(kind.clone(), name.clone())));
        }
        parts.extend(chosen.ports().iter().take(PORTS_PER_TASK).map(Self::Port));
        parts
    }

    /// Empty for the agent itself.
    pub fn resources(&self) -> Resources {
        let nothing = Resources::default();
        match self {
            Self::Agent => nothing,
            Self::Device(kind, name) => {
                nothing.with_devices(kind, BTreeSet::from([name.clone()])).unwrap_or_default()
            }
            Self::Port(port) => nothing.with_ports([*port..=*port].into_iter().collect()),
        }
    }
}

/// Failures with no success between them.
#[derive(Default)]
pub(crate) struct Streak {
    pub failures: u32,
    pub last_at: Time,
    /// The longest that one of the tasks took to fail.
    pub longest_run: Duration,
    /// The agent's process. The streak starts again if that restarts.
    pub instance: Option<InstanceId>,
    /// When the streak became long enough to blame the agent or the device.
    pub failing_since: Option<Time>,
    pub next_probe_at: Time,
    probes: u32,
}

impl Streak {
    /// Each probe may cost a task, so each pause is four times the one before.
    pub fn schedule_probe(&mut self, now: Time) {
        let pause = FIRST_PROBE_AFTER * 4u32.pow(self.probes.min(4));
        self.next_probe_at = now + pause.min(PROBE_AT_LEAST_EVERY).max(2 * self.longest_run);
        self.probes = self.probes.saturating_add(1);
    }
}

#[derive(Default)]
pub(crate) struct FailureHistory {
    pub streaks: BTreeMap<(AgentId, Suspect), Streak>,
    pub last_success: Option<(AgentId, Time)>,
    /// How many live tasks each agent has. Counted only once something is failing.
    pub live: Option<BTreeMap<AgentKey, u64>>,
    successes: u64,
    /// Failures that were followed by a success in the same place, so the place was not to blame.
    blameless: u64,
    failed_at: Time,
}

impl FailureHistory {
    /// How many failures in a row are more than the tasks' own faults would explain.
    pub fn threshold(&self) -> u32 {
        let rate = self.blameless as f64 / (self.blameless + self.successes + 1) as f64;
        let mut chance = 1.0;
        let is_unlikely = |_: &u32| {
            chance *= rate;
            chance < BY_CHANCE
        };
        (1..LONGEST_STREAK).find(is_unlikely).unwrap_or(LONGEST_STREAK).max(SHORTEST_STREAK)
    }

    pub fn is_failing(&self, agent: &AgentId) -> bool {
        let streak = self.streaks.get(&(agent.clone(), Suspect::Agent));
        streak.is_some_and(|streak| streak.failing_since.is_some())
    }

    fn add_failure(&mut self, now: Time, record: &TaskRecord, instance: Option<&InstanceId>) {
        self.failed_at = now;
        for part in Suspect::used_by(record) {
            let streak = self.streaks.entry((record.agent.clone(), part)).or_default();
            if streak.instance.as_ref() != instance {
                *streak = Streak { instance: instance.cloned(), ..Streak::default() };
            }
            streak.failures = streak.failures.saturating_add(1);
            streak.last_at = now;
            streak.longest_run = streak.longest_run.max(now.since(record.launched_at));
        }
        if self.streaks.len() > STREAKS_PER_KEY {
            let mut all: Vec<_> = std::mem::take(&mut self.streaks).into_iter().collect();
            all.sort_by_key(|(_, it)| (it.failures >= SHORTEST_STREAK, it.last_at));
            self.streaks = all.into_iter().rev().take(STREAKS_PER_KEY * 3 / 4).collect();
        }
    }

    /// Returns whether the success has ended a streak.
    fn add_success(&mut self, now: Time, record: &TaskRecord) -> bool {
        self.successes += 1;
        self.last_success = Some((record.agent.clone(), now));
        let before = self.streaks.len();
        // The agent's streak may be due to a device that this task did not use.
        let has_devices = !record.resources.devices().is_empty();
        let mut blameless = 0;
        for part in Suspect::used_by(record) {
            let counts = part != Suspect::Agent || !has_devices;
            if let Some(streak) = self.streaks.remove(&(record.agent.clone(), part))
                && counts
            {
                blameless = blameless.max(streak.failures);
            }
        }
        self.blameless += u64::from(blameless);
        self.streaks.len() != before
    }

    pub(super) fn count_live(&mut self, agent: AgentKey, added: bool) {
        let Some(live) = &mut self.live else { return };
        let count = live.entry(agent).or_default();
        *count = if added { *count + 1 } else { count.saturating_sub(1) };
        if *count == 0 {
            live.remove(&agent);
        }
    }
}

fn trim(histories: &mut BTreeMap<DemandKey, FailureHistory>) {
    while histories.len() > KEYS_PER_FRAMEWORK
        || histories.values().map(|it| it.streaks.len()).sum::<usize>() > STREAKS_PER_FRAMEWORK
    {
        let oldest = histories.iter().min_by_key(|(_, it)| it.failed_at);
        let Some(key) = oldest.map(|(key, _)| key.clone()) else { return };
        histories.remove(&key);
    }
}

impl State {
    /// Records the outcome of a task that has just ended on this agent.
    pub(in crate::state) fn note_end(
        &mut self,
        framework: FrameworkKey,
        agent: AgentKey,
        id: &TaskId,
    ) {
        let task = &self.tasks.rows[id];
        let Some(key) = &task.record.demand else { return };
        let row = &mut self.frameworks.rows[framework];
        let has_changed = match task.state().outcome() {
            Some(Outcome::Finished) => {
                row.failures.get_mut(key).is_some_and(|it| it.add_success(self.now, &task.record))
            }
            Some(Outcome::Failed | Outcome::Dropped) => {
                let instance = self.agents.rows[agent].instance.as_ref();
                let history = row.failures.entry(key.clone()).or_default();
                history.add_failure(self.now, &task.record, instance);
                trim(&mut row.failures);
                true
            }
            _ => false,
        };
        if has_changed
            && let Some(&demand) = row.demands.get(key)
            && self.demands.rows[demand].spec.avoid_failing
        {
            // Timers fire before allocation, so this is reviewed before the agent is offered again.
            self.timers.set(Timer::Avoidance(demand), self.now);
        }
    }

    /// Brings the history up to date, if the demand avoids failing agents.
    pub fn refresh_failures(&mut self, key: DemandId) {
        let demand = &self.demands.rows[key];
        let histories = &mut self.frameworks.rows[demand.framework].failures;
        if demand.spec.avoid_failing
            && let Some((name, mut history)) = histories.remove_entry(&demand.spec.key)
        {
            self.refresh_history(demand, &mut history);
            self.frameworks.rows[demand.framework].failures.insert(name, history);
        }
    }

    /// Forgets the streaks that are out of date, and marks those that are long enough as failing.
    fn refresh_history(&self, demand: &DemandEntry, history: &mut FailureHistory) {
        let threshold = history.threshold();
        let spreads = demand.constraints.spreads().next().is_some();
        history.streaks.retain(|(agent, part), streak| {
            let Some(agent) = self.agents.with_id(agent) else { return false };
            if streak.failures < threshold {
                streak.failing_since = None;
            } else if streak.failing_since.is_none() {
                streak.failing_since = Some(self.now);
                streak.schedule_probe(self.now);
            }
            let is_failing = streak.failing_since.is_some();
            let span =
                if spreads && !is_failing { REMEMBERED_IN_A_SPREAD_FOR } else { REMEMBERED_FOR };
            let has_restarted = agent.session.is_some() && agent.instance != streak.instance;
            let has_recovered = is_failing && self.has_lasting_task(demand, agent, part, streak);
            self.now < streak.last_at + span && !has_restarted && !has_recovered
        });
        if history.live.is_none() && history.streaks.values().any(|it| it.failing_since.is_some()) {
            history.live = Some(BTreeMap::new());
            for task in self.frameworks.rows[demand.framework].tasks.iter() {
                let task = &self.tasks.rows[task];
                if let Some(agent) = task.agent
                    && task.record.demand.as_ref() == Some(&demand.spec.key)
                {
                    history.count_live(agent, true);
                }
            }
        }
    }

    /// Whether a task that was launched there after the last failure has outlived those that
    /// failed.
    fn has_lasting_task(
        &self,
        demand: &DemandEntry,
        agent: &Agent,
        part: &Suspect,
        streak: &Streak,
    ) -> bool {
        let proof = SHORTEST_PROOF.max(2 * streak.longest_run);
        streak.last_at + proof <= self.now
            && agent.live_tasks().map(|id| &self.tasks.rows[id]).any(|task| {
                let record = &task.record;
                task.framework == Some(demand.framework)
                    && record.demand.as_ref() == Some(&demand.spec.key)
                    && task.state() == TaskState::Running
                    && streak.last_at <= record.launched_at
                    && record.launched_at + proof <= self.now
                    && Suspect::used_by(record).contains(part)
            })
    }
}
