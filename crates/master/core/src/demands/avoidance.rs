//! Which agents, devices and ports a demand stays away from, because its tasks have failed there.
//!
//! There are two degrees. What is *avoided* is used only if nothing else has room. What is
//! *excluded* is not used at all, so the demand waits. Nothing is excluded unless the demand could
//! run elsewhere, and then only for a short time, or while its tasks do well elsewhere.

use std::collections::BTreeMap;
use std::time::Duration;

use allot_model::{AgentId, Resources, TaskState, Time};
use foldhash::HashMap;

use super::DemandEntry;
use super::failures::{FailureHistory, Part, Streak};
use crate::Core;
use crate::agents::Agent;
use crate::table::{AgentKey, DemandId};
use crate::timers::Timer;

/// How long a demand waits for other agents with no sign that it would do better there. By default
/// this ends before anything is revoked for it.
const WAIT: Duration = Duration::from_secs(20);
/// For this long, a success on a sound agent is such a sign.
const SUCCESS_COUNTS_FOR: Duration = Duration::from_secs(300);
/// A task that has run this long, and twice as long as any that failed there, ends a streak.
const SHORTEST_PROOF: Duration = Duration::from_secs(10);
/// Long enough for a weekly job.
const REMEMBERED_FOR: Duration = Duration::from_secs(8 * 24 * 3600);
/// A crash must not upset a spread for days.
const REMEMBERED_IN_A_SPREAD_FOR: Duration = Duration::from_secs(600);

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Degree {
    #[default]
    Allowed,
    Avoided,
    Excluded,
}

/// What the demand makes of one agent.
#[derive(Default)]
struct Entry {
    degree: Degree,
    /// Of two avoided agents, the one with the lower value is used first: whether it is failing,
    /// how recent it is in the demand's own list, and the time of the last failure.
    avoidance_order: (bool, usize, Time),
    /// Single devices and ports, each with its failures in a row and the time of the last.
    avoided_parts: Vec<(u32, Time, Resources)>,
    excluded_parts: Resources,
    /// Whether something here would be excluded, were it not time to try it again.
    is_probe_due: bool,
}

impl Entry {
    fn excludes_anything(&self) -> bool {
        self.degree == Degree::Excluded || !self.excluded_parts.is_empty()
    }
}

#[derive(Default)]
pub(crate) struct Avoidance {
    entries: HashMap<AgentId, Entry>,
    /// The avoided agents, in the order in which to fall back on them. A key may be out of date.
    pub fallbacks: Vec<AgentKey>,
    /// When the demand's list last gained an agent, or the demand was last served elsewhere.
    waiting_since: Time,
}

impl DemandEntry {
    #[inline]
    fn entry(&self, agent: &Agent) -> Option<&Entry> {
        self.avoidance.as_ref()?.entries.get(&agent.info.id)
    }

    #[inline]
    pub fn avoids(&self, agent: &Agent) -> bool {
        self.entry(agent).is_some_and(|it| it.degree != Degree::Allowed)
    }

    #[inline]
    pub fn excludes(&self, agent: &Agent) -> bool {
        self.entry(agent).is_some_and(|it| it.degree == Degree::Excluded)
    }

    /// The devices and ports that it does not take on the agent, if there are any.
    pub fn excluded_parts(&self, agent: &Agent) -> Option<&Resources> {
        self.entry(agent).map(|it| &it.excluded_parts).filter(|parts| !parts.is_empty())
    }

    /// The pool less as many avoided devices and ports as `request` can do without, the worst first.
    pub fn preferred_pool(
        &self,
        agent: &Agent,
        pool: &Resources,
        request: &Resources,
    ) -> Option<Resources> {
        let parts = &self.entry(agent)?.avoided_parts;
        Some(parts.iter().rev().fold(pool.clone(), |pool, (_, _, part)| {
            Some(pool.without(part)).filter(|less| request.fits_within(less)).unwrap_or(pool)
        }))
    }
}

impl Core {
    /// Replaces the demand's own list of agents to avoid.
    pub(super) fn set_avoided_agents(&mut self, key: DemandId, agents: Vec<AgentId>) {
        let demand = &mut self.demands.rows[key];
        let old = std::mem::replace(&mut demand.spec.avoid, agents);
        if let Some(avoidance) = &mut demand.avoidance
            && demand.spec.avoid.iter().any(|agent| !old.contains(agent))
        {
            avoidance.waiting_since = self.now;
        }
        self.review_avoidance(key);
        let demand = &self.demands.rows[key];
        let is_unwanted = |number: &&u64| {
            let offer = &self.offers.rows[*number];
            let agent = &self.agents.rows[offer.agent];
            offer.slots.contains_key(&key)
                && demand.excludes(agent)
                && demand.spec.avoid.contains(&agent.info.id)
        };
        let offers = self.frameworks.rows[demand.framework].offers.iter().filter(is_unwanted);
        for number in offers.copied().collect::<Vec<_>>() {
            // This is a way to hand an offer back, and must not be a cheaper one than a decline.
            let unused = self.rescind(number, "its demand now avoids the agent");
            self.penalise(&unused);
        }
    }

    pub(crate) fn review_avoidance(&mut self, key: DemandId) {
        self.update_avoidance(key);
        let demand = &self.demands.rows[key];
        let mut useless = demand.earmarks.clone();
        useless.retain(|&it| {
            demand.entry(&self.agents.rows[it]).is_some_and(Entry::excludes_anything)
        });
        useless.into_iter().for_each(|agent| self.drop_earmark(agent));
    }

    /// The demand has been offered `given` on the agent.
    pub(crate) fn note_served(&mut self, key: DemandId, agent: AgentKey, given: &Resources) {
        let demand = &mut self.demands.rows[key];
        let Some(avoidance) = &mut demand.avoidance else { return };
        let id = &self.agents.rows[agent].info.id;
        let entry = avoidance.entries.get(id);
        if entry.is_none_or(|it| it.degree == Degree::Allowed) {
            avoidance.waiting_since = self.now;
        }
        if entry.is_some_and(|it| it.is_probe_due)
            && let Some(history) =
                self.frameworks.rows[demand.framework].failures.get_mut(&demand.spec.key)
        {
            let here = history.streaks.range_mut((id.clone(), Part::Agent)..);
            for ((_, part), streak) in here.take_while(|((other, _), _)| other == id) {
                let is_due = streak.failing_since.is_some() && streak.next_probe_at <= self.now;
                if is_due && part.resources().fits_within(given) {
                    streak.schedule_probe(self.now);
                }
            }
            // A probe is one task, however much room there is.
            self.update_avoidance(key);
        }
    }

    fn update_avoidance(&mut self, key: DemandId) {
        let demand = &mut self.demands.rows[key];
        let framework = demand.framework;
        let histories = &mut self.frameworks.rows[framework].failures;
        let mut history =
            demand.spec.avoid_failing.then(|| histories.remove_entry(&demand.spec.key)).flatten();
        let old = demand.avoidance.take();
        if old.is_none() && history.is_none() && demand.spec.avoid.is_empty() {
            return;
        }
        let demand = &self.demands.rows[key];
        if let Some((_, history)) = &mut history {
            self.refresh_history(demand, history);
        }
        let waiting_since = old.as_ref().map_or(self.now, |it| it.waiting_since);
        let new = self.avoidance_of(demand, history.as_ref().map(|it| &it.1), waiting_since);
        let is_eased = old.iter().flat_map(|old| &old.entries).any(|(agent, old)| {
            old.excludes_anything()
                && new.entries.get(agent).is_none_or(|new| {
                    new.degree < old.degree || new.excluded_parts != old.excluded_parts
                })
        });
        let is_failing = |streak: &Streak| streak.failing_since.is_some();
        let may_exclude = !demand.spec.avoid.is_empty()
            || history.as_ref().is_some_and(|it| it.1.streaks.values().any(is_failing));
        if may_exclude && demand.spec.wait_for_other_agents {
            // Time passes, and agents come and go. A review may look at every agent.
            let pause = Duration::from_millis(self.agents.rows.len().max(1000) as u64);
            self.timers.set(Timer::Avoidance(key), self.now + pause);
        }
        self.frameworks.rows[framework].failures.extend(history);
        self.demands.rows[key].avoidance = (!new.entries.is_empty()).then(|| Box::new(new));
        if is_eased {
            self.search_again(key);
            self.note_cluster_change();
        }
    }

    /// Forgets the streaks that no longer say anything, and marks those that are long enough.
    fn refresh_history(&self, demand: &DemandEntry, history: &mut FailureHistory) {
        let threshold = history.threshold();
        let spreads = demand.constraints.spreads().next().is_some();
        history.streaks.retain(|(agent, part), streak| {
            let Some(agent) = self.known_agent(agent) else { return false };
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

    fn known_agent(&self, id: &AgentId) -> Option<&Agent> {
        self.agents.by_id.get(id).map(|&key| &self.agents.rows[key])
    }

    /// Whether a task that was launched there after the last failure has outlived those that failed.
    fn has_lasting_task(
        &self,
        demand: &DemandEntry,
        agent: &Agent,
        part: &Part,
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
                    && Part::used_by(record).contains(part)
            })
    }

    fn avoidance_of(
        &self,
        demand: &DemandEntry,
        history: Option<&FailureHistory>,
        since: Time,
    ) -> Avoidance {
        let mut entries = HashMap::<AgentId, Entry>::default();
        let listed = &demand.spec.avoid;
        for (at, agent) in listed.iter().enumerate().rev() {
            let avoidance_order = (false, listed.len() - at, Time::default());
            entries.insert(
                agent.clone(),
                Entry { degree: Degree::Avoided, avoidance_order, ..Entry::default() },
            );
        }
        if let Some(history) = history {
            add_streaks(&mut entries, history);
        }
        let is_failing = |agent: &AgentId| history.is_some_and(|it| it.is_failing(agent));
        if demand.spec.wait_for_other_agents {
            if let Some(history) = history {
                self.exclude_failing(demand, history, &mut entries);
            }
            if !listed.is_empty()
                && self.now < since + WAIT
                && self.could_run_on_any(demand, |it| !listed.contains(it) && !is_failing(it))
            {
                let own = entries.iter_mut().filter(|(agent, _)| listed.contains(agent));
                own.for_each(|(_, entry)| entry.degree = Degree::Excluded);
            }
        }
        let avoided = entries.iter().filter(|(_, it)| it.degree == Degree::Avoided);
        let mut fallbacks: Vec<_> = avoided
            .filter_map(|(agent, it)| Some((it.avoidance_order, *self.agents.by_id.get(agent)?)))
            .collect();
        fallbacks.sort_unstable();
        let fallbacks = fallbacks.into_iter().map(|(_, agent)| agent).collect();
        Avoidance { entries, fallbacks, waiting_since: since }
    }

    fn exclude_failing(
        &self,
        demand: &DemandEntry,
        history: &FailureHistory,
        entries: &mut HashMap<AgentId, Entry>,
    ) {
        let Some(live) = &history.live else { return };
        let success = history.last_success.as_ref();
        let success = success.filter(|(_, at)| self.now < *at + SUCCESS_COUNTS_FOR);
        let live = live.keys().filter_map(|&agent| Some(&self.agents.rows.get(agent)?.info.id));
        let mut working = success.map(|(agent, _)| agent).into_iter().chain(live).peekable();
        let works_anywhere = working.peek().is_some();
        let works_on_healthy_agent = working.any(|agent| !history.is_failing(agent));
        let has_healthy_agent = self.could_run_on_any(demand, |agent| !history.is_failing(agent));

        for ((id, part), streak) in &history.streaks {
            let (Some(since), Some(entry)) = (streak.failing_since, entries.get_mut(id)) else {
                continue;
            };
            let works = if *part == Part::Agent { works_on_healthy_agent } else { works_anywhere };
            if !works && since + WAIT <= self.now {
                continue;
            }
            // A task that has failed on the agent itself is not spent on trying it again.
            if streak.next_probe_at <= self.now && !demand.spec.avoid.contains(id) {
                entry.is_probe_due = true;
            } else if *part != Part::Agent {
                entry.excluded_parts += &part.resources();
            } else if has_healthy_agent {
                entry.degree = Degree::Excluded;
            }
        }
        for (id, entry) in entries.iter_mut().filter(|(_, it)| !it.excluded_parts.is_empty()) {
            let is_rest_enough = self.known_agent(id).is_some_and(|agent| {
                let rest = self.capacity_for(demand.member, agent).without(&entry.excluded_parts);
                demand.spec.shape.fits_within(&rest)
            });
            if !is_rest_enough {
                entry.excluded_parts = Resources::default();
            }
        }
    }

    /// Whether one of the chosen agents could hold a task of the demand if it were empty.
    fn could_run_on_any(&self, demand: &DemandEntry, is_chosen: impl Fn(&AgentId) -> bool) -> bool {
        self.agents.rows.iter().any(|(_, agent)| {
            agent.is_open()
                && self.check_eligible(demand, agent).is_ok()
                && is_chosen(&agent.info.id)
                && (self.needs(demand, agent).resources)
                    .fits_within(&self.capacity_for(demand.member, agent))
        })
    }
}

fn add_streaks(entries: &mut HashMap<AgentId, Entry>, history: &FailureHistory) {
    // One failure is enough, unless the tasks are known to fail on sound agents too.
    let least = history.threshold() - 2;
    for ((agent, part), streak) in &history.streaks {
        if *part != Part::Agent {
            let parts = &mut entries.entry(agent.clone()).or_default().avoided_parts;
            parts.push((streak.failures, streak.last_at, part.resources()));
        } else if streak.failures >= least {
            let entry = entries.entry(agent.clone()).or_default();
            entry.degree = Degree::Avoided;
            entry.avoidance_order =
                (streak.failing_since.is_some(), entry.avoidance_order.1, streak.last_at);
        }
    }
    for entry in entries.values_mut() {
        entry.avoided_parts.sort_by_key(|&(failures, last_at, _)| (failures, last_at));
    }
}
