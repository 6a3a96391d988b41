//! One framework's subscription: the loop between its event stream and its connection to the core.
//!
//! The loop waits for the core, but never for the framework or for storage.

use std::future::ready;

use allot_core::Done;
use allot_master::extension::{Caller, FrameworkSession, Leader};
use allot_model::scheduler::{self, SubscribeMode, Subscribed};
use allot_model::{Refusal, RefusalKind};
use axum::http::StatusCode;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::Instant;

use super::QueuedCall;
use super::agents::AgentUpdates;
use super::demand::Demands;
use super::inverse::InverseOffers;
use super::offers::Offers;
use super::operations::Operations;
use super::profile::Profile;
use super::tasks::Tasks;
use crate::http::{Failure, field};
use crate::records::{EventStream, HEARTBEAT_INTERVAL};
use crate::translate::cluster::master_info;
use crate::wire::Id;
use crate::wire::scheduler::{self as wire, Call, CallType, Event, Loss, OperationStatus};

/// The most events taken from the core in one turn. Their offers are sent together.
const BATCH: usize = 500;

pub struct Session {
    pub leader: Leader,
    pub caller: Caller,
    pub profile: Profile,
    pub core: FrameworkSession,
    pub records: EventStream,
    pub agent_updates: AgentUpdates,
    pub offers: Offers,
    pub tasks: Tasks,
    pub demands: Demands,
    pub inverse: InverseOffers,
    pub operations: Operations,
    /// Reservations that wait for storage, each with the operations that asked for feedback.
    pub reserving: JoinSet<(Vec<OperationStatus>, Result<Done, Refusal>)>,
    instance: allot_model::InstanceId,
}

/// The ERROR event for a refusal, or `None` if the framework should retry. Mesos clients match on
/// the exact text of the two fixed messages.
pub fn error_event(refusal: &Refusal) -> Option<Event> {
    let message = match refusal.kind {
        RefusalKind::Busy => return None,
        RefusalKind::Superseded => "Framework failed over",
        RefusalKind::NotFound => "Framework has been removed",
        _ => &refusal.message,
    };
    Some(Event::Error { error: wire::Error { message: message.into() } })
}

/// Ends the stream without an ERROR.
fn end_silently(why: &str) -> Refusal {
    Refusal::new(RefusalKind::Busy, why)
}

async fn connect(
    leader: &Leader,
    caller: &Caller,
    profile: &Profile,
    instance: allot_model::InstanceId,
) -> Result<(FrameworkSession, Subscribed), Refusal> {
    let mut core = leader.connect(caller).await?;
    let subscribe =
        scheduler::Subscribe { info: profile.for_core(), instance, claim: SubscribeMode::TakeOver };
    core.call(scheduler::Call::Subscribe(subscribe), 0).await?;
    let Some(scheduler::Event::Subscribed(subscribed)) = core.next().await.transpose()? else {
        return Err(end_silently("the master is stopping"));
    };
    for role in profile.roles.iter().filter(|it| !it.starts_suppressed) {
        core.call(role.revive(), 0).await?;
    }
    Ok((core, subscribed))
}

impl Session {
    pub async fn open(
        leader: Leader,
        caller: Caller,
        profile: Profile,
        mut records: EventStream,
        agent_updates: AgentUpdates,
    ) -> Result<Self, Refusal> {
        let instance: allot_model::InstanceId = uuid::Uuid::new_v4().to_string().parse()?;
        let (core, Subscribed { cluster, epoch, .. }) =
            connect(&leader, &caller, &profile, instance.clone()).await?;
        let tasks = Tasks::load(&leader, &profile.id).await?;
        let subscribed = wire::Subscribed {
            framework_id: Id::of(&profile.id),
            heartbeat_interval_seconds: HEARTBEAT_INTERVAL.as_secs_f64(),
            master_info: master_info(format!("{cluster}-{epoch}"), leader.address()),
        };
        records.send(&Event::Subscribed { subscribed });
        let (offers, demands, inverse, operations, reserving) = Default::default();
        Ok(Self {
            leader,
            caller,
            profile,
            core,
            records,
            agent_updates,
            offers,
            tasks,
            demands,
            inverse,
            operations,
            reserving,
            instance,
        })
    }

    /// Returns why the subscription ended.
    pub async fn run(mut self, mut calls: mpsc::Receiver<QueuedCall>) -> String {
        let refusal = loop {
            if let Err(refusal) = self.turn(&mut calls).await {
                break refusal;
            }
        };
        if let Some(error) = error_event(&refusal) {
            self.records.end_with(&error);
        }
        refusal.message
    }

    async fn turn(&mut self, calls: &mut mpsc::Receiver<QueuedCall>) -> Result<(), Refusal> {
        let due = self.offers.next_growth().into_iter().chain(self.inverse.next_review()).min();
        tokio::select! {
            why = self.records.keep_alive() => return Err(end_silently(why)),
            event = self.core.next() => {
                self.on_event(event).await?;
                self.catch_up().await?;
            }
            Some((call, bytes, reply)) = calls.recv() => {
                // Process events first, so that a session that was just replaced refuses the call.
                self.catch_up().await?;
                let _ = reply.send(self.on_call(*call, bytes).await);
            }
            lost = self.agent_updates.next() => match lost {
                Some(agent) => {
                    let failure = Loss { agent_id: Id::of(agent), ..Loss::default() };
                    self.records.send(&Event::Failure { failure });
                }
                None => self.inverse.review_now(),
            },
            Some(Ok((operations, outcome))) = self.reserving.join_next() => self.on_reserved(operations, outcome),
            () = crate::until(due) => {}
        }
        self.show_offers(Instant::now()).await?;
        self.review_inverse_offers(Instant::now());
        Ok(())
    }

    /// Takes the events that are waiting.
    async fn catch_up(&mut self) -> Result<(), Refusal> {
        for _ in 0..BATCH {
            tokio::select! {
                biased;
                event = self.core.next() => self.on_event(event).await?,
                () = ready(()) => break,
            }
        }
        Ok(())
    }

    async fn on_event(
        &mut self,
        event: Option<Result<scheduler::Event, Refusal>>,
    ) -> Result<(), Refusal> {
        use scheduler::Event::*;
        match event.transpose()?.unwrap_or(TornDown) {
            Offer(offer) => self.offers.note(offer.id),
            Rescinded { offer, .. } => self.rescind(offer),
            Launched { results, .. } => self.on_launched(results).await?,
            Update(status) => self.on_update(status).await?,
            Reconciled { answers, .. } => self.on_reconciled(answers),
            Message(message) => self.on_message(message),
            Revocation(notice) => self.on_revocation(notice),
            DemandRefused { message, .. } => {
                tracing::warn!("a REQUEST of {} is refused: {message}", self.profile.id)
            }
            TornDown => return Err(end_silently("it is torn down")),
            Subscribed(_) | Swapped { .. } | Heartbeat => {}
        }
        Ok(())
    }

    async fn on_call(&mut self, call: Call, bytes: usize) -> Result<(), Failure> {
        match call.r#type {
            CallType::Teardown => self.core.call(scheduler::Call::Teardown, 0).await?,
            CallType::Accept => self.accept(field!(call.accept)?, bytes).await?,
            CallType::Decline => self.decline(field!(call.decline)?).await?,
            CallType::AcceptInverseOffers => {
                self.inverse.answer(field!(call.accept_inverse_offers)?)
            }
            CallType::DeclineInverseOffers => {
                self.inverse.answer(field!(call.decline_inverse_offers)?)
            }
            CallType::Revive => self.revive(&call.revive.unwrap_or_default().roles).await?,
            CallType::Suppress => self.suppress(&call.suppress.unwrap_or_default().roles).await?,
            CallType::Request => self.request(field!(call.request)?.requests).await?,
            CallType::Kill => self.kill(field!(call.kill)?).await?,
            CallType::Shutdown => self.shut_down(field!(call.shutdown)?).await?,
            CallType::Acknowledge => self.acknowledge(field!(call.acknowledge)?).await?,
            CallType::Reconcile => self.reconcile(field!(call.reconcile)?.tasks).await?,
            CallType::Message => self.send_message(field!(call.message)?).await?,
            // An operation's status is sent only once, so its acknowledgement changes nothing.
            CallType::AcknowledgeOperationStatus => {
                drop(field!(call.acknowledge_operation_status)?)
            }
            CallType::ReconcileOperations => {
                self.reconcile_operations(field!(call.reconcile_operations)?)
            }
            CallType::UpdateFramework => self.update(field!(call.update_framework)?).await?,
            CallType::Subscribe | CallType::Unknown => {
                let why = "the call's type is unknown";
                return Err(Failure(StatusCode::NOT_IMPLEMENTED, why.into()));
            }
        }
        Ok(())
    }

    /// The core reads a framework's description only when it subscribes, so this connects again.
    async fn update(&mut self, call: wire::Subscribe) -> Result<(), Failure> {
        let old = &self.profile.info;
        let new = &call.framework_info;
        let fixed = |it: &crate::wire::FrameworkInfo| {
            (it.user.clone(), it.checkpoint == Some(true), it.principal.clone())
        };
        if fixed(old) != fixed(new) || new.id.as_ref().is_some_and(|id| Some(id) != old.id.as_ref())
        {
            return Err(Failure::bad_request(
                "a framework's id, user, checkpoint and principal cannot change",
            ));
        }
        let profile =
            Profile::read(self.profile.id.clone(), call, self.caller.grant().map(|it| &**it))?;
        let (core, _) =
            connect(&self.leader, &self.caller, &profile, self.instance.clone()).await?;
        let mut old = std::mem::replace(&mut self.core, core);
        self.profile = profile;
        // The results of the latest launches arrive on the old connection.
        while let Some(Ok(event)) = old.next().await {
            self.on_event(Some(Ok(event))).await?;
        }
        self.rescind_all();
        self.demands = Demands::default();
        Ok(())
    }
}
