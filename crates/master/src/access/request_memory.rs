//! Limits the memory that one principal's requests can make the master hold.
//!
//! A gRPC stream keeps a buffer as large as its largest message until it closes, and any other
//! request is read whole. Each request is charged that size until its body is dropped.

use std::collections::HashMap;
use std::sync::Arc;
use std::task::{Poll, ready};

use allot_model::limits::WIRE_BYTES;
use allot_model::{Grant, Principal, TokenKind};
use axum::body::{Body, HttpBody};
use http_body::Frame;
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tonic::Status;

use crate::body::intercept;

/// The budget of one principal.
const BUDGET_BYTES: usize = 512 << 20;
/// The first bytes of each request are not charged. `--max-streams` limits their sum.
const FREE_BYTES: usize = 64 << 10;
/// The header of a gRPC message: a flag, and the length in four bytes.
const PREFIX_BYTES: usize = 5;

/// Each principal's remaining budget. The number of tokens bounds the map.
#[derive(Default)]
pub(super) struct RequestMemory(Mutex<HashMap<Principal, Arc<Semaphore>>>);

impl RequestMemory {
    /// Admins and agents are not charged.
    pub fn charge(&self, grant: Option<&Grant>, body: Body, is_grpc: bool) -> Body {
        let is_tenant = |it: &&Grant| !matches!(it.kind, TokenKind::Admin | TokenKind::Agent);
        let Some(grant) = grant.filter(is_tenant) else { return body };
        let fresh = || Arc::new(Semaphore::new(BUDGET_BYTES));
        let budget = self.0.lock().entry(grant.principal.clone()).or_insert_with(fresh).clone();
        Charged::wrap(body, is_grpc, budget)
    }
}

struct Charged {
    size: Size,
    budget: Arc<Semaphore>,
    held: Option<OwnedSemaphorePermit>,
}

/// Tracks the size of the buffer that a request has needed so far.
enum Size {
    Whole(usize),
    Messages { largest: usize, prefix: Vec<u8>, unread: usize },
}

impl Size {
    fn after(&mut self, mut data: &[u8]) -> usize {
        let (largest, prefix, unread) = match self {
            Self::Whole(bytes) => {
                *bytes += data.len();
                return *bytes;
            }
            Self::Messages { largest, prefix, unread } => (largest, prefix, unread),
        };
        loop {
            let skipped = data.len().min(*unread);
            *unread -= skipped;
            let Some((&byte, rest)) = data[skipped..].split_first() else { return *largest };
            data = rest;
            prefix.push(byte);
            if let Ok([_, length @ ..]) = <[u8; PREFIX_BYTES]>::try_from(&prefix[..]) {
                *unread = u32::from_be_bytes(length) as usize;
                // tonic refuses a longer message before it allocates a buffer for it.
                *largest = (*largest).max(if *unread <= WIRE_BYTES { *unread } else { 0 });
                prefix.clear();
            }
        }
    }
}

impl Charged {
    fn wrap(body: Body, is_grpc: bool, budget: Arc<Semaphore>) -> Body {
        let size = if is_grpc {
            Size::Messages { largest: 0, prefix: Vec::new(), unread: 0 }
        } else {
            Size::Whole(0)
        };
        let mut charged = Self { size, budget, held: None };
        intercept(body, move |body, cx| {
            let frame = ready!(body.poll_frame(cx));
            if let Some(data) = frame.iter().flatten().find_map(Frame::data_ref) {
                charged.charge(data).map_err(axum::Error::new)?;
            }
            Poll::Ready(frame)
        })
    }

    fn charge(&mut self, data: &[u8]) -> Result<(), Status> {
        let held = self.held.as_ref().map_or(0, OwnedSemaphorePermit::num_permits);
        let more = self.size.after(data).saturating_sub(FREE_BYTES + held);
        if more == 0 {
            return Ok(());
        }
        let more = self.budget.clone().try_acquire_many_owned(more as u32).map_err(|_| {
            Status::resource_exhausted(format!(
                "the buffers of this principal's open streams have reached its limit of {} MiB; \
                 send smaller messages, or close some streams",
                BUDGET_BYTES >> 20
            ))
        })?;
        match &mut self.held {
            Some(held) => held.merge(more),
            None => self.held = Some(more),
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use http_body_util::BodyExt;

    use super::*;

    fn message(length: usize) -> Vec<u8> {
        [&[0][..], &(length as u32).to_be_bytes(), &vec![0xff; length]].concat()
    }

    #[test]
    fn the_largest_message_is_found_however_the_bytes_arrive() {
        let bytes = [message(3), message(0), message(40), message(7)].concat();
        for piece in 1..=bytes.len() {
            let mut size = Size::Messages { largest: 0, prefix: Vec::new(), unread: 0 };
            assert_eq!(bytes.chunks(piece).map(|it| size.after(it)).max(), Some(40));
        }
    }

    #[tokio::test]
    async fn a_request_holds_its_part_of_the_budget_until_it_is_dropped() {
        for is_grpc in [true, false] {
            let budget = Arc::new(Semaphore::new(FREE_BYTES * 3 / 2));
            let request = |length| Charged::wrap(message(length).into(), is_grpc, budget.clone());
            let mut first = request(2 * FREE_BYTES);
            assert!(first.frame().await.unwrap().is_ok());
            let refusal = request(2 * FREE_BYTES).frame().await.unwrap().unwrap_err();
            assert_eq!(Status::from_error(refusal.into()).code(), tonic::Code::ResourceExhausted);
            assert!(request(1000).frame().await.unwrap().is_ok());
            drop(first);
            assert!(request(2 * FREE_BYTES).frame().await.unwrap().is_ok());
        }
    }
}
