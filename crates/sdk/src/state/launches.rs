//! Accepting offers, either with submitted tasks or with tasks that the program places itself.

use allot_model::scheduler::{Accept, Call, Launch, Offer};
use allot_model::{DemandKey, Invalid, TaskId, TaskSpec, limits};

use super::State;
use super::tasks::{Origin, Stage, TrackedTask};
use crate::Task;
use crate::requirements::Requirements;

const ACCEPT_BYTES: usize = limits::WIRE_BYTES / 2;

/// Collects the launches of one accept, within the limits on the size of a call.
#[derive(Default)]
struct AcceptBuilder {
    launches: Vec<Launch>,
    bytes: usize,
}

impl AcceptBuilder {
    fn is_full(&self) -> bool {
        self.launches.len() >= limits::TASKS_PER_CALL || self.bytes >= ACCEPT_BYTES
    }

    fn push(&mut self, task: TaskSpec, demand: Option<DemandKey>) {
        let devices: usize = task.resources.devices().values().map(|names| names.len()).sum();
        let names = 2 + devices + task.resources.amounts().custom().count();
        let ports = 16 * task.resources.ports().ranges().len();
        self.bytes +=
            task.text_bytes() + task.payload_bytes() + names * (limits::NAME_BYTES + 16) + ports;
        self.launches.push(Launch { task, demand });
    }
}

impl State {
    /// Fills the offer's slots from the queues. Returns whether it launched anything.
    pub(super) fn launch_submitted(&mut self, offer: &Offer) -> bool {
        if self.shutdown.is_some() {
            return false;
        }
        // If the offer was made for an outdated user or avoid list, the master rescinds it on this
        // call, and drops the launches that follow.
        self.declare_new_preferences(offer);
        let mut batch = AcceptBuilder::default();
        let mut left = offer.resources.clone();
        // Tasks that name their ports or devices go first. Otherwise a task that takes any port
        // might be given one of theirs.
        let mut slots: Vec<_> = offer.slots.iter().collect();
        slots.sort_by_key(|(key, _)| {
            self.demands
                .queues
                .requirements(key)
                .map(|(_, requirements)| requirements.resources.named().is_empty())
        });
        for (key, count) in slots {
            let Some(queue) = self.demands.queues.tasks(key) else { continue };
            let mut cursor = queue.cursor(&offer.agent);
            let mut slots_left = *count;
            while slots_left > 0
                && !batch.is_full()
                && let Some((_, requirements)) = self.demands.queues.requirements(key)
                && let Some(picked) = left.pick(&requirements.taken_from(offer))
                && let Some(queue) = self.demands.queues.tasks(key)
                && let Some((position, id)) = queue.next_for(&offer.agent, &mut cursor)
            {
                self.advance_array(&id);
                self.demands.queues.take(key, position);
                let tracked = self.tasks.get_mut(&id).expect("a queued task is in the table");
                let Origin::Submitted { task, .. } = &tracked.origin else {
                    unreachable!("only submitted tasks are queued")
                };
                let mut spec = task.spec(tracked.attempt.clone());
                if let Err(why) = spec.validate() {
                    self.refuse_task(id, &why.to_string());
                    self.demands.redeclare(key.clone());
                    continue;
                }
                tracked.stage = Stage::Launching(offer.id);
                tracked.agent = Some(offer.agent.clone());
                if let Err(why) = self.choose_executor(&mut spec, None, offer) {
                    // The executor ended while the offer was being made. The task waits for another
                    // offer.
                    self.drop_launch(id, why.to_string());
                    break;
                }
                batch.push(spec, Some(key.clone()));
                left -= &picked;
                slots_left -= 1;
            }
        }
        let has_launched = self.send_accept(offer, batch.launches);
        // The remaining tasks may all avoid this agent. Say so, or the rest of the offer would come
        // straight back.
        self.declare_new_preferences(offer);
        has_launched
    }

    /// Launches the program's tasks. `first` is the offer as it was delivered to the program.
    pub fn launch(&mut self, first: &Offer, tasks: Vec<Task>) -> Vec<TaskId> {
        // An accept is sent even for a rescinded offer, because that is how the master learns to
        // hold this framework's offers for longer.
        let can_send =
            self.rescinded_offers.remove(&first.id) || self.offers.contains_key(&first.id);
        let is_open = self.offer(first.id).unwrap_or(first).open;
        let mut slots = self.offer(first.id).unwrap_or(first).slots.clone();
        let mut batch = AcceptBuilder::default();
        let mut ids = Vec::with_capacity(tasks.len());
        for mut task in tasks {
            let (id, _) = self.identify(&mut task);
            ids.push(id.clone());
            if self.tasks.contains_key(&id) {
                continue;
            }
            let mut spec = task.spec(id.clone());
            let named = task.common.runner.executor.as_ref();
            let chosen = self.choose_executor(&mut spec, named, first);
            let demand = task.common.demand.clone();
            let demand = demand.or_else(|| self.demand_for(&spec, &mut slots, is_open));
            let checked =
                (self.check_task(&id, &task)).and(chosen).and_then(|()| spec.validate()).and_then(
                    |()| self.check_constraints(&task.common.requirements, first, demand.as_ref()),
                );
            let demand = demand.filter(|key| self.demands.lower(key));
            let origin = Origin::Placed { task, demand: demand.clone() };
            let mut tracked = TrackedTask::new(id.clone(), origin, Stage::Launching(first.id));
            tracked.agent = Some(first.agent.clone());
            self.tasks.insert(id.clone(), tracked);
            match checked {
                Err(why) => self.refuse_task(id, &why.to_string()),
                Ok(()) if !can_send => {
                    self.drop_launch(id, format!("offer {} was rescinded", first.id))
                }
                Ok(()) if batch.is_full() => {
                    self.drop_launch(id, "the launch is over the limit for one offer".into());
                }
                Ok(()) => {
                    batch.push(spec, demand);
                    continue;
                }
            }
            if let Some(key) = demand {
                self.demands.redeclare(key);
            }
        }
        if self.send_accept(first, batch.launches) {
            self.offers.remove(&first.id);
        }
        ids
    }

    /// Checks a placed task's constraints here, because the master sees constraints only in
    /// demands.
    fn check_constraints(
        &self,
        requirements: &Requirements,
        offer: &Offer,
        demand: Option<&DemandKey>,
    ) -> Result<(), Invalid> {
        if let Some(unmet) = requirements.unmet_on(offer) {
            return Err(Invalid::new(format!(
                "agent {} does not meet the constraint '{unmet}'; declare a demand with it, to be \
                 offered only agents that do",
                offer.hostname
            )));
        }
        let declared = demand.and_then(|key| self.demands.declared(key));
        let is_kept = |it| declared.is_some_and(|demand| demand.constraints.contains(it));
        match requirements.constraints.iter().find(|it| it.counts_tasks() && !is_kept(it)) {
            None => Ok(()),
            Some(uncounted) => Err(Invalid::new(format!(
                "the constraint '{uncounted}' applies only to a declared demand; declare a demand \
                 with it, or submit the task"
            ))),
        }
    }

    /// Picks the demand to lower for a task that names none, among those for which the offer has
    /// slots. It prefers the same shape, then a shape that the task fits in, then one with slots
    /// left. On an open offer the task may belong to no demand, so only a free slot of the same
    /// shape counts.
    fn demand_for(
        &self,
        task: &TaskSpec,
        slots: &mut [(DemandKey, u64)],
        is_open: bool,
    ) -> Option<DemandKey> {
        let ranked = slots.iter_mut().filter_map(|slot| {
            let demand = self.demands.declared(&slot.0);
            let demand = demand.filter(|it| it.in_executors == task.executor().is_some())?;
            let shape = demand.shape.amounts();
            let differs = shape != task.resources.amounts();
            if is_open && (differs || slot.1 == 0) {
                return None;
            }
            Some(((differs, !task.resources.amounts().fits_within(shape), slot.1 == 0), slot))
        });
        let (_, (key, slots_left)) = ranked.min_by_key(|(rank, _)| *rank)?;
        *slots_left = slots_left.saturating_sub(1);
        Some(key.clone())
    }

    fn send_accept(&mut self, offer: &Offer, launches: Vec<Launch>) -> bool {
        if launches.is_empty() {
            return false;
        }
        self.pending_accepts.insert(offer.id, launches.clone());
        self.answer_offer(offer, Call::Accept(Accept { offer: offer.id, launches }));
        true
    }
}
