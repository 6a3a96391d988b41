//! RESERVE and UNRESERVE, and the feedback on operations that have an id.

use std::collections::VecDeque;

use allot_core::Done;
use allot_core::extension::ReservationChange;
use allot_model::{Invalid, Refusal, RefusalKind, TokenKind, limits};
use tracing::warn;

use super::accept::AcceptedOffer;
use super::session::Session;
use crate::translate::resources::{Holder, Parts};
use crate::wire::Id;
use crate::wire::scheduler::{
    Event, Operation, OperationState, OperationStatus, OperationType, ReconcileOperations, Update,
};

const REMEMBERED: usize = 1000;

/// The latest statuses on this stream, oldest first.
#[derive(Default)]
pub struct Operations(VecDeque<OperationStatus>);

impl Operations {
    fn remember(&mut self, status: OperationStatus) {
        self.0.retain(|it| it.operation_id != status.operation_id);
        if self.0.len() == REMEMBERED {
            self.0.pop_front();
        }
        if status.operation_id.value.len() <= limits::NAME_BYTES {
            self.0.push_back(status);
        }
    }
}

impl Session {
    pub fn reserve(
        &mut self,
        operation: &Operation,
        accepted: &mut AcceptedOffer,
    ) -> Result<(), Invalid> {
        if self.caller.grant().is_some_and(|it| it.kind != TokenKind::Admin) {
            return Err(Invalid::new("only an admin's token may reserve and unreserve"));
        }
        let adds = operation.r#type == OperationType::Reserve;
        let payload = if adds { &operation.reserve } else { &operation.unreserve };
        let reserved = Parts::read(payload.as_ref().map_or(&[], |it| &it.resources))?;
        let mut changes = Vec::new();
        for (holder, resources) in &reserved.0 {
            let Some(Holder { role, dynamic: true }) = holder.clone() else {
                let why = "list the resources as they are when reserved dynamically";
                return Err(Invalid::new(why));
            };
            let own = &accepted.held.role;
            if !own.is_within(&role) {
                let why = format!("an offer for {own} cannot change what {role} has reserved");
                return Err(Invalid::new(why));
            }
            changes.push(ReservationChange { role, resources: resources.clone(), adds });
        }
        if changes.is_empty() {
            return Err(Invalid::new("the reservation lists no resources"));
        }
        let unreserved = Parts::of(&reserved.total(), &[]);
        let (from, to) = if adds { (unreserved, reserved) } else { (reserved, unreserved) };
        let left = &mut accepted.held.parts;
        if !left.take(&from) {
            return Err(Invalid::new(format!(
                "the operation needs {from}, and what is left of the offer is {left}"
            )));
        }
        to.0.iter().for_each(|(holder, resources)| left.add(holder.clone(), resources));
        accepted.changes.append(&mut changes);
        if let Some(operation_id) = operation.id.clone() {
            let pending = OperationStatus {
                operation_id,
                state: OperationState::OperationPending,
                message: None,
                agent_id: Some(Id::of(&accepted.held.agent)),
                converted_resources: to.write(self.profile.format()),
            };
            self.operations.remember(pending.clone());
            accepted.feedback.push(pending);
        }
        Ok(())
    }

    pub fn on_reserved(&mut self, feedback: Vec<OperationStatus>, outcome: Result<Done, Refusal>) {
        if let Err(refusal) = &outcome {
            warn!("a reservation of {} is refused: {refusal}", self.profile.id);
        }
        for pending in feedback {
            self.report(match &outcome {
                Ok(_) => OperationStatus { state: OperationState::OperationFinished, ..pending },
                Err(refusal) => OperationStatus {
                    state: match refusal.kind {
                        RefusalKind::NotFound => OperationState::OperationDropped,
                        // The master stopped before the outcome was known.
                        RefusalKind::Busy => OperationState::OperationUnknown,
                        _ => OperationState::OperationError,
                    },
                    message: Some(refusal.message.clone()),
                    converted_resources: Vec::new(),
                    ..pending
                },
            });
        }
    }

    /// Returns false if the operation has no id, so that no status can be sent for it.
    pub fn refuse_operation(
        &mut self,
        operation: &Operation,
        state: OperationState,
        why: &str,
    ) -> bool {
        let Some(operation_id) = operation.id.clone() else { return false };
        self.report(OperationStatus {
            operation_id,
            state,
            message: Some(why.into()),
            ..OperationStatus::default()
        });
        true
    }

    fn report(&mut self, status: OperationStatus) {
        self.operations.remember(status.clone());
        self.records
            .send(&Event::UpdateOperationStatus { update_operation_status: Update { status } });
    }

    pub fn reconcile_operations(
        &mut self,
        ReconcileOperations { operations }: ReconcileOperations,
    ) {
        let known = &self.operations.0;
        let mut statuses: Vec<_> =
            known.iter().filter(|_| operations.is_empty()).cloned().collect();
        for operation_id in operations.into_iter().map(|it| it.operation_id) {
            let found = known.iter().find(|it| it.operation_id == operation_id).cloned();
            statuses.push(
                found.unwrap_or(OperationStatus { operation_id, ..OperationStatus::default() }),
            );
        }
        for status in statuses {
            self.records
                .send(&Event::UpdateOperationStatus { update_operation_status: Update { status } });
        }
    }
}
