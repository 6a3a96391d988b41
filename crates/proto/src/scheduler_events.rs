//! Conversions for what a framework is sent, in `scheduler.proto`.

use std::time::Duration;

use allot_model::scheduler::{Answer, Event, Finding, LaunchResult, Offer, Subscribed, Verdict};
use allot_model::{Epoch, Invalid};

use crate::fields::{
    self, heartbeat_interval, millis, note, present, read_all, read_attributes, required,
    write_all, write_attributes,
};
use crate::resources::{granted, read_overhead, write_overhead};
use crate::revocation::{read_window, write_window};
use crate::v1;
use crate::v1::answer::Finding as WireFinding;
use crate::v1::launch_result::Verdict as WireVerdict;
use crate::v1::scheduler_event::Event as Wire;

impl From<Event> for v1::SchedulerEvent {
    fn from(event: Event) -> Self {
        let event = match event {
            Event::Subscribed(subscribed) => Wire::Subscribed(v1::Subscribed {
                framework_id: subscribed.framework.to_string(),
                features: crate::write_features(allot_model::Features::ALL),
                cluster_id: subscribed.cluster.to_string(),
                epoch: subscribed.epoch.0,
                heartbeat_interval_millis: millis(subscribed.heartbeat_interval),
                notes: (subscribed.notes.iter())
                    .map(|(key, value)| (key.to_string(), value.to_vec()))
                    .collect(),
            }),
            Event::Offer(offer) => Wire::Offer(offer.into()),
            Event::Rescinded { offer, message } => {
                Wire::Rescinded(v1::Rescinded { offer_id: offer.to_string(), message })
            }
            Event::Launched { offer, results } => Wire::Launched(v1::Launched {
                offer_id: offer.to_string(),
                results: write_all(results),
            }),
            Event::Update(status) => Wire::Update(status.into()),
            Event::Reconciled { answers, last } => {
                Wire::Reconciled(v1::Reconciled { answers: write_all(answers), last })
            }
            Event::DemandRefused { key, message } => {
                Wire::DemandRefused(v1::DemandRefused { key: key.to_string(), message })
            }
            Event::Message(message) => Wire::Message(message.into()),
            Event::Revocation(notice) => Wire::Revocation(notice.into()),
            Event::Swapped { number, applied } => Wire::Swapped(v1::Swapped { number, applied }),
            Event::TornDown => Wire::TornDown(v1::TornDown {}),
            Event::Heartbeat => Wire::Heartbeat(v1::Heartbeat {}),
        };
        Self { event: Some(event) }
    }
}

impl TryFrom<v1::SchedulerEvent> for Event {
    type Error = Invalid;

    fn try_from(message: v1::SchedulerEvent) -> Result<Self, Invalid> {
        Ok(match present("the event", message.event)? {
            Wire::Subscribed(subscribed) => Self::Subscribed(Subscribed {
                framework: subscribed.framework_id.parse()?,
                cluster: subscribed.cluster_id.parse()?,
                epoch: Epoch(subscribed.epoch),
                heartbeat_interval: heartbeat_interval(subscribed.heartbeat_interval_millis)?,
                notes: (subscribed.notes.into_iter())
                    .map(|(key, value)| Ok((key.parse()?, note(value)?)))
                    .collect::<Result<_, Invalid>>()?,
            }),
            Wire::Offer(offer) => Self::Offer(offer.try_into()?),
            Wire::Rescinded(v1::Rescinded { offer_id, message }) => {
                Self::Rescinded { offer: offer_id.parse()?, message: fields::message(message) }
            }
            Wire::Launched(v1::Launched { offer_id, results }) => {
                Self::Launched { offer: offer_id.parse()?, results: read_all(results)? }
            }
            Wire::Update(status) => Self::Update(status.try_into()?),
            Wire::Reconciled(v1::Reconciled { answers, last }) => {
                Self::Reconciled { answers: read_all(answers)?, last }
            }
            Wire::DemandRefused(v1::DemandRefused { key, message }) => {
                Self::DemandRefused { key: key.parse()?, message: fields::message(message) }
            }
            Wire::Message(message) => Self::Message(message.try_into()?),
            Wire::Revocation(notice) => Self::Revocation(notice.try_into()?),
            Wire::Swapped(v1::Swapped { number, applied }) => Self::Swapped { number, applied },
            Wire::TornDown(_) => Self::TornDown,
            Wire::Heartbeat(_) => Self::Heartbeat,
        })
    }
}

impl From<Offer> for v1::Offer {
    fn from(offer: Offer) -> Self {
        let slots = offer.slots.iter();
        Self {
            id: offer.id.to_string(),
            role: offer.role.to_string(),
            agent_id: offer.agent.to_string(),
            hostname: offer.hostname.to_string(),
            attributes: write_attributes(&offer.attributes),
            resources: Some(offer.resources.into()),
            slots: slots
                .map(|(key, count)| v1::Slots { demand_key: key.to_string(), count: *count })
                .collect(),
            expires_in_millis: millis(offer.expires_in),
            open: offer.open,
            overhead: write_overhead(offer.overhead),
            executor_ids: offer.executors.iter().map(ToString::to_string).collect(),
            drain: offer.drain.map(write_window),
            held_for_millis: millis(offer.held_for),
        }
    }
}

impl TryFrom<v1::Offer> for Offer {
    type Error = Invalid;

    fn try_from(message: v1::Offer) -> Result<Self, Invalid> {
        let slots = message.slots.iter().map(|slots| Ok((slots.demand_key.parse()?, slots.count)));
        Ok(Self {
            id: message.id.parse()?,
            role: message.role.parse()?,
            agent: message.agent_id.parse()?,
            hostname: message.hostname.parse()?,
            attributes: read_attributes(&message.attributes)?,
            resources: granted(message.resources)?,
            slots: slots.collect::<Result<_, Invalid>>()?,
            open: message.open,
            overhead: read_overhead(message.overhead)?,
            executors: message
                .executor_ids
                .iter()
                .map(|id| id.parse())
                .collect::<Result<_, _>>()?,
            drain: message.drain.map(read_window),
            held_for: Duration::from_millis(message.held_for_millis),
            expires_in: Duration::from_millis(message.expires_in_millis),
        })
    }
}

impl From<LaunchResult> for v1::LaunchResult {
    fn from(result: LaunchResult) -> Self {
        let (verdict, message) = match result.verdict {
            Verdict::Accepted => (WireVerdict::Accepted, String::new()),
            Verdict::Dropped(message) => (WireVerdict::Dropped, message),
            Verdict::Invalid(message) => (WireVerdict::Invalid, message),
        };
        Self { task_id: result.task.to_string(), verdict: verdict.into(), message }
    }
}

impl TryFrom<v1::LaunchResult> for LaunchResult {
    type Error = Invalid;

    fn try_from(result: v1::LaunchResult) -> Result<Self, Invalid> {
        let verdict = match result.verdict() {
            WireVerdict::Accepted => Verdict::Accepted,
            WireVerdict::Dropped => Verdict::Dropped(fields::message(result.message)),
            WireVerdict::Invalid => Verdict::Invalid(fields::message(result.message)),
            WireVerdict::Unspecified => return Err(Invalid::new("a launch has no known verdict")),
        };
        Ok(Self { task: result.task_id.parse()?, verdict })
    }
}

impl From<Answer> for v1::Answer {
    fn from(answer: Answer) -> Self {
        let (finding, status) = match answer.finding {
            Finding::Known(status) => (WireFinding::Known, Some(status.into())),
            Finding::Gone => (WireFinding::Gone, None),
            Finding::Unreachable => (WireFinding::Unreachable, None),
            Finding::GoneByOperator => (WireFinding::GoneByOperator, None),
            Finding::Unknown => (WireFinding::Unknown, None),
        };
        Self { task_id: answer.task.to_string(), finding: finding.into(), status }
    }
}

impl TryFrom<v1::Answer> for Answer {
    type Error = Invalid;

    fn try_from(answer: v1::Answer) -> Result<Self, Invalid> {
        let finding = match answer.finding() {
            WireFinding::Known => Finding::Known(required("a known task's status", answer.status)?),
            WireFinding::Gone => Finding::Gone,
            WireFinding::Unreachable => Finding::Unreachable,
            WireFinding::GoneByOperator => Finding::GoneByOperator,
            WireFinding::Unknown => Finding::Unknown,
            WireFinding::Unspecified => return Err(Invalid::new("an answer has no known finding")),
        };
        Ok(Self { task: answer.task_id.parse()?, finding })
    }
}
