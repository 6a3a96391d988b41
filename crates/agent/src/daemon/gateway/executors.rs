//! The calls of an executor, and its stream of events.

use std::collections::HashSet;
use std::sync::atomic::Ordering::Relaxed;

use allot_model::TaskId;
use allot_model::scheduler::ExecutorMessage;
use allot_proto::v1::executor_event;
use tokio::sync::mpsc;

use super::{Caller, Denial, Desk, Event, Gateway, Proof, Update};
use crate::daemon::executors::{Input, QUEUED_EVENTS, Queued};
use crate::host::clock;
use crate::tasks::executor_events::Word;
use crate::tasks::ledger::Ledger;

/// An executor's stream. Dropping it leaves the executor unsubscribed.
pub struct Subscription {
    session: u64,
    events: mpsc::Receiver<Queued>,
    inlet: mpsc::Sender<Input>,
}

impl Subscription {
    /// `None` once the executor has ended or subscribed again. Safe to cancel.
    pub async fn next(&mut self) -> Option<Event> {
        loop {
            match self.events.recv().await?.ok()?.0 {
                Word::Gateway(event) => return Some(event),
                Word::Native(executor_event::Event::Message(data)) => {
                    return Some(Event::Message(data));
                }
                Word::Native(_) => {}
            }
        }
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        let (inlet, left) =
            (self.inlet.clone(), Input::Left { session: self.session, error: None });
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            runtime.spawn(async move { drop(inlet.send(left).await) });
        }
    }
}

fn take(ledger: &mut Ledger, executor: &TaskId, updates: Vec<Update>) -> Result<(), Denial> {
    if !ledger.has_room_for_updates(updates.len()) {
        return Err(Denial::Unavailable("too many updates wait for the agent's disk".into()));
    }
    updates.into_iter().for_each(|update| ledger.take_update(clock::now(), executor, update));
    Ok(())
}

impl Gateway {
    /// Whether any live executor could give this proof.
    pub async fn is_any_executor(&self, proof: Proof) -> Result<bool, Denial> {
        self.visit(move |desk| desk.ledger.is_any_executor(&proof)).await
    }

    /// Fails unless the caller is the live executor that it names.
    pub async fn check(&self, caller: Caller) -> Result<(), Denial> {
        self.visit(move |desk| desk.ledger.find_executor(&caller, None).map(drop)).await?
    }

    /// `tasks` and `updates` are those of which the executor has had no acknowledgement. Also
    /// returns Allot's id of the executor, and its description.
    pub async fn subscribe(
        &self,
        caller: Caller,
        tasks: HashSet<String>,
        updates: Vec<Update>,
    ) -> Result<(Subscription, TaskId, Vec<u8>), Denial> {
        let (session, (sender, events)) =
            (self.0.sessions.fetch_add(1, Relaxed), mpsc::channel(QUEUED_EVENTS));
        let subscription = Subscription { session, events, inlet: self.0.inlet.clone() };
        let attach = move |Desk { hub, ledger, .. }: Desk| {
            let executor = ledger.find_executor(&caller, None)?;
            take(ledger, &executor, updates)?;
            let held = ledger.held_by(&executor, &tasks);
            hub.attach(ledger, session, executor.clone(), &held, sender);
            Ok::<_, Denial>((ledger.description_of(&executor), executor))
        };
        let (description, executor) = self.visit(attach).await??;
        Ok((subscription, executor, description))
    }

    /// Its acknowledgement follows on the stream.
    pub async fn update(&self, caller: Caller, update: Update) -> Result<(), Denial> {
        self.visit(move |Desk { ledger, .. }| {
            let executor = ledger.find_executor(&caller, Some(&update.task))?;
            ledger.require_subscribed(&executor)?;
            take(ledger, &executor, vec![update])
        })
        .await?
    }

    /// Passes a message on to the framework, if it can be reached. With none, only checks the
    /// caller.
    pub async fn message(&self, caller: Caller, data: Option<Vec<u8>>) -> Result<(), Denial> {
        self.visit(move |Desk { ledger, master, .. }| {
            let executor = ledger.find_executor(&caller, None)?;
            ledger.require_subscribed(&executor)?;
            if let Some((master, data)) = master.zip(data) {
                master.pass_on(ExecutorMessage { executor, data });
            }
            Ok(())
        })
        .await?
    }
}
