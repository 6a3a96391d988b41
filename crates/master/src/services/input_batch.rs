//! Batches the inputs that one stream has ready, so that they are queued for the core together.
//!
//! Senders take turns when the queue is full. With one input per turn, a framework with thousands
//! of tasks would get no more through than an agent that only sends heartbeats.

use std::pin::pin;
use std::task::Poll;

use allot_core::{Input, SessionId};
use allot_model::agent::Report;
use tonic::Status;

use crate::engine_handle::{EngineHandle, EngineMessage};

const MOST_INPUTS: usize = 64;
/// A batch is sent once its messages took this many bytes on the wire.
const MOST_BYTES: usize = 32 * 1024;

pub(super) struct InputBatch<'a> {
    engine: &'a EngineHandle,
    session: SessionId,
    inputs: Vec<Input>,
    bytes: usize,
}

impl<'a> InputBatch<'a> {
    pub fn new(engine: &'a EngineHandle, session: SessionId) -> Self {
        Self { engine, session, inputs: Vec::new(), bytes: 0 }
    }

    pub async fn add(&mut self, input: Input, bytes: usize) -> Result<(), Status> {
        // Registrations have a separate quota, so each is sent alone.
        if matches!(input, Input::Agent(_, Report::Register(_))) {
            self.send().await?;
            return self.engine.send(EngineMessage::Inputs(self.session, vec![input]), bytes).await;
        }
        self.inputs.push(input);
        self.bytes += bytes;
        if self.inputs.len() >= MOST_INPUTS || self.bytes >= MOST_BYTES {
            if self.engine.is_congested() {
                self.inputs.push(Input::Behind(self.session));
            }
            self.send().await?;
        }
        Ok(())
    }

    /// Awaits `future`. If that has to wait, the batch is sent first.
    pub async fn during<T>(&mut self, future: impl Future<Output = T>) -> Result<T, Status> {
        let mut future = pin!(future);
        match std::future::poll_fn(|context| Poll::Ready(future.as_mut().poll(context))).await {
            Poll::Ready(value) => Ok(value),
            Poll::Pending => {
                self.send().await?;
                Ok(future.await)
            }
        }
    }

    pub async fn send(&mut self) -> Result<(), Status> {
        if self.inputs.is_empty() {
            return Ok(());
        }
        let inputs = std::mem::take(&mut self.inputs);
        let bytes = std::mem::take(&mut self.bytes);
        self.engine.send(EngineMessage::Inputs(self.session, inputs), bytes).await
    }
}
