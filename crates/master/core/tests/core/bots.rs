//! Frameworks that answer offers by themselves.

use std::time::Duration;

use allot_model::scheduler::{Accept, Call, Launch, Offer};
use allot_model::{DemandKey, Resources, TaskId, TaskKind};

use crate::world::{Action, World, mounts, task};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Behaviour {
    /// Its events appear in the scenario's output, and the script answers them.
    #[default]
    Scripted,
    /// Launches all that it can, and declines what it cannot use.
    Accepts,
    /// Never answers.
    Hoards,
    Declines,
}

impl World {
    /// An offer, or the growth of one, has arrived.
    pub fn consider(&mut self, name: &str, offer: Offer) {
        let framework = self.frameworks.get_mut(name).unwrap();
        let (id, delay) = (offer.id, framework.delay);
        framework.offers_seen += 1;
        if framework.behaviour == Behaviour::Hoards || framework.in_hand.insert(id, offer).is_some()
        {
            return;
        }
        if delay.is_zero() {
            self.answer(name, id)
        } else {
            self.plan(delay, Action::Answer(name.into(), id))
        }
    }

    /// A task has been revoked.
    pub fn ask_again(&mut self, name: &str, id: &TaskId) {
        let key = self
            .master
            .core
            .find_task(id.as_str())
            .ok()
            .and_then(|task| task.record.demand.clone());
        if let Some(demand) =
            key.and_then(|key| self.frameworks.get_mut(name)?.demands.get_mut(&key))
        {
            demand.count += 1;
            let call = Call::Declare(demand.clone());
            self.call(name, call);
        }
    }

    /// The answer is sent even if the offer has been rescinded meanwhile.
    pub fn answer(&mut self, name: &str, id: allot_model::OfferId) {
        let framework = self.frameworks.get_mut(name).unwrap();
        let offer = framework.in_hand.remove(&id).unwrap();
        let slots = offer.slots.iter().flat_map(|(key, count)| (0..*count).map(move |_| key));
        let mut shapes: Vec<(Resources, _)> =
            slots.map(|key| (framework.demands[key].shape.clone(), Some(key.clone()))).collect();
        if let Some(shape) = framework.open_shape.as_ref().filter(|_| offer.open) {
            let mut left = offer.resources.clone();
            while let Some(picked) = left.pick(shape) {
                left -= &picked;
                shapes.push((shape.clone(), None));
            }
        }
        if shapes.is_empty() || framework.behaviour == Behaviour::Declines {
            return self.call(name, Call::Decline { offer: id, refuse: Duration::ZERO });
        }
        let launch = |(shape, demand): (_, Option<DemandKey>)| {
            framework.attempts += 1;
            let mut task = task(&format!("{name}-{}", framework.attempts), shape);
            if let Some(demand) = demand.as_ref().and_then(|key| framework.demands.get_mut(key)) {
                demand.count = demand.count.saturating_sub(1);
                task.mounts = mounts(&demand.volumes);
                if let Some(executor) = offer.executors.first().filter(|_| demand.in_executors) {
                    task.kind = TaskKind::InExecutor {
                        executor: executor.clone(),
                        data: Default::default(),
                    };
                    task.command = Default::default();
                } else if demand.key.as_str() == "executors" {
                    task.kind = TaskKind::Executor;
                }
            }
            Launch { task, demand }
        };
        let launches = shapes.into_iter().map(launch).collect();
        self.call(name, Call::Accept(Accept { offer: id, launches }));
    }
}
