//! Frameworks' streams without the SDK, which would merge or hold back what a flood sends.

use allot_proto::v1::scheduler_call::Call;
use allot_proto::v1::scheduler_client::SchedulerClient;
use allot_proto::{Channel, Credentials, Dialer, v1};
use anyhow::{Result, anyhow};
use tokio::sync::mpsc;
use tokio_stream::StreamExt;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Status, Streaming};

/// A connection of its own, with the token in `ALLOT_TOKEN`.
pub async fn connect(master: &str) -> Result<Channel> {
    let dialer = Dialer::new(master.parse()?, Credentials::from_env()?, &[]);
    Ok(dialer.dial().await.map_err(|missed| anyhow!("{missed:?}"))?.channel())
}

pub struct Stream {
    calls: mpsc::Sender<Call>,
    pub events: Streaming<v1::SchedulerEvent>,
}

impl Stream {
    /// At most `backlog` calls wait to be sent.
    pub async fn open(channel: &Channel, backlog: usize) -> Result<Self, Status> {
        let (calls, waiting) = mpsc::channel(backlog);
        let waiting = ReceiverStream::new(waiting).map(|it| v1::SchedulerCall { call: Some(it) });
        let events = SchedulerClient::new(channel.clone()).session(waiting).await?.into_inner();
        Ok(Self { calls, events })
    }

    /// Returns once the master has answered.
    pub async fn subscribe(channel: &Channel, name: &str, backlog: usize) -> Result<Self, Status> {
        let mut stream = Self::open(channel, backlog).await?;
        let info = Some(v1::FrameworkInfo { name: name.into(), ..Default::default() });
        let subscribe = v1::Subscribe { info, instance_id: "one".into(), claim: None };
        stream.send(Call::Subscribe(subscribe)).await?;
        stream.events.message().await?;
        Ok(stream)
    }

    pub async fn send(&mut self, call: Call) -> Result<(), Status> {
        if self.calls.send(call).await.is_ok() {
            return Ok(());
        }
        while self.events.message().await?.is_some() {}
        Err(Status::aborted("the master has closed the stream"))
    }
}
