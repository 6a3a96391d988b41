//! Frameworks that answer offers by themselves.

use std::time::Duration;

use allot_model::Resources;
use allot_model::scheduler::{Accept, Call, Launch, Offer};

use crate::world::{Action, World, task};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Manner {
    /// What it is sent is shown, and the script answers.
    #[default]
    Scripted,
    /// Launches all that it can, and declines what it cannot use.
    Takes,
    /// Never answers.
    Hoards,
    Declines,
}

impl World {
    /// An offer, or the growth of one, has arrived.
    pub fn consider(&mut self, name: &str, offer: Offer) {
        let framework = self.frameworks.get_mut(name).unwrap();
        let (id, thinks) = (offer.id, framework.thinks);
        framework.offers_seen += 1;
        if framework.manner == Manner::Hoards || framework.in_hand.insert(id, offer).is_some() {
            return;
        }
        if thinks.is_zero() {
            self.answer(name, id)
        } else {
            self.plan(thinks, Action::Answer(name.into(), id))
        }
    }

    /// The answer is sent even if the offer has been rescinded meanwhile.
    pub fn answer(&mut self, name: &str, id: allot_model::OfferId) {
        let framework = self.frameworks.get_mut(name).unwrap();
        let offer = framework.in_hand.remove(&id).unwrap();
        let slots = offer.slots.iter().flat_map(|(key, count)| (0..*count).map(move |_| key));
        let mut shapes: Vec<(Resources, _)> =
            slots.map(|key| (framework.shapes[key].clone(), Some(key.clone()))).collect();
        if let Some(shape) = framework.open_shape.as_ref().filter(|_| offer.open) {
            let mut left = offer.resources.clone();
            while let Some(picked) = left.pick(shape) {
                left -= &picked;
                shapes.push((shape.clone(), None));
            }
        }
        if shapes.is_empty() || framework.manner == Manner::Declines {
            return self.call(name, Call::Decline { offer: id, refuse: Duration::ZERO });
        }
        let launch = |(shape, demand)| {
            framework.attempts += 1;
            Launch { task: task(&format!("{name}-{}", framework.attempts), shape), demand }
        };
        let launches = shapes.into_iter().map(launch).collect();
        self.call(name, Call::Accept(Accept { offer: id, launches }));
    }
}
