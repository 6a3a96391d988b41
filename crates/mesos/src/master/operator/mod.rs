//! The Mesos operator API: dispatches each call, and checks who may make it.

mod describe;
mod maintenance;
mod metrics;
mod roles;
mod snapshot;
mod stream;
mod v0;

use std::sync::Arc;
use std::time::SystemTime;

use allot_core::Command;
use allot_master::extension::{Caller, Leader};
use allot_model::TokenKind;
use axum::body::Body;
use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use tokio::sync::{Mutex, Semaphore};

use self::snapshot::{Reader, Scope};
pub use self::v0::Page;
use crate::http::{self, Failure, field};
use crate::translate::{cluster, unsupported};
use crate::version;
use crate::wire::operator::{self as api, Answer, Call, CallType};
use crate::wire::seconds;

/// The operator API's state for one leadership term.
pub struct Operator {
    leader: Leader,
    reader: Reader,
    streams: Arc<Semaphore>,
    /// Serialises writes, because one write may consist of several commands.
    writing: Arc<Mutex<()>>,
    elected: SystemTime,
}

impl Operator {
    pub fn new(leader: Leader) -> Self {
        Self {
            reader: Reader::new(leader.clone()),
            leader,
            streams: Arc::new(Semaphore::new(stream::STREAMS)),
            writing: Arc::default(),
            elected: SystemTime::now(),
        }
    }

    /// `POST /api/v1`
    pub async fn call(
        &self,
        caller: Caller,
        head: &Parts,
        body: Body,
    ) -> Result<Response, Failure> {
        use CallType::*;
        let (call, _): (Call, _) = http::read_call(head, body).await?;
        match call.r#type {
            UpdateWeights
            | UpdateQuota
            | SetQuota
            | RemoveQuota
            | ReserveResources
            | UnreserveResources
            | UpdateMaintenanceSchedule
            | StartMaintenance
            | StopMaintenance
            | MarkAgentGone
            | DeactivateAgent
            | ReactivateAgent
            | DrainAgent => {
                require_token(&caller, &[TokenKind::Admin])?;
                self.write(caller, call).await
            }
            Teardown => {
                // The core lets a framework token tear down only its own principal's frameworks.
                require_token(&caller, &[TokenKind::Admin, TokenKind::Framework])?;
                let id = field!(call.teardown)?.framework_id.value;
                self.leader.command(&caller, Command::TeardownFramework(id)).await?;
                Ok(StatusCode::OK.into_response())
            }
            read => {
                http::require_accepts_json(&head.headers)?;
                self.read(&caller, read).await
            }
        }
    }

    async fn read(&self, caller: &Caller, call: CallType) -> Result<Response, Failure> {
        use CallType::*;
        let (scope, answer): (_, fn(&snapshot::Snapshot) -> Answer) = match call {
            GetAgents => (Scope::LiveTasks, |it| Answer::GetAgents { get_agents: it.agents() }),
            GetFrameworks => {
                (Scope::AllTasks, |it| Answer::GetFrameworks { get_frameworks: it.frameworks() })
            }
            GetTasks => (Scope::AllTasks, |it| Answer::GetTasks { get_tasks: it.tasks() }),
            GetExecutors => {
                (Scope::LiveTasks, |it| Answer::GetExecutors { get_executors: it.executors() })
            }
            GetState => (Scope::AllTasks, |it| Answer::GetState { get_state: it.state() }),
            GetRoles => (Scope::Roles, |it| Answer::GetRoles { get_roles: roles::list(it) }),
            GetWeights => {
                (Scope::Roles, |it| Answer::GetWeights { get_weights: roles::weights(it) })
            }
            GetQuota => (Scope::Roles, |it| Answer::GetQuota { get_quota: roles::quota(it) }),
            GetMaintenanceSchedule => (Scope::Agents, |it| Answer::GetMaintenanceSchedule {
                get_maintenance_schedule: maintenance::schedule(it),
            }),
            GetMaintenanceStatus => (Scope::Agents, |it| Answer::GetMaintenanceStatus {
                get_maintenance_status: maintenance::status(it),
            }),
            GetMetrics => {
                require_token(caller, &[TokenKind::Admin, TokenKind::ReadOnly])?;
                let counts = self.leader.counts();
                let answer = move |it: &_| {
                    let metrics = metrics::all(it, &counts).into_iter();
                    let metrics =
                        metrics.map(|(name, value)| api::Metric { name, value }).collect();
                    Answer::GetMetrics { get_metrics: api::Metrics { metrics } }
                };
                return self.reader.answer(Scope::Figures, answer).await;
            }
            Subscribe => return stream::open(&self.reader, &self.leader, &self.streams).await,
            small => return Ok(http::answer(&self.read_small(small).await?)),
        };
        self.reader.answer(scope, answer).await
    }

    async fn read_small(&self, call: CallType) -> Result<Answer, Failure> {
        use CallType::*;
        Ok(match call {
            GetHealth => {
                self.leader.read(|_, _| Ok(())).await?;
                Answer::GetHealth { get_health: api::Health { healthy: true } }
            }
            GetVersion => {
                Answer::GetVersion { get_version: api::Version { version_info: version() } }
            }
            GetFlags => {
                let flags = self.flags().into_iter();
                let flags = flags.map(|(name, value)| api::Flag { name: name.into(), value });
                Answer::GetFlags { get_flags: api::Flags { flags: flags.collect() } }
            }
            GetMaster => Answer::GetMaster { get_master: self.master().await? },
            GetOperations => Answer::GetOperations { get_operations: api::Operations::default() },
            CreateVolumes | DestroyVolumes | GrowVolume | ShrinkVolume => {
                return Err(unsupported("persistent volumes").into());
            }
            GetLoggingLevel | SetLoggingLevel => {
                return Err(
                    unsupported("logging level in its API; start it with --log-level").into()
                );
            }
            ListFiles | ReadFile => {
                return Err(unsupported("files to read on a master").into());
            }
            _ => {
                let why = "the master's operator API has no call of this type";
                return Err(Failure(StatusCode::NOT_IMPLEMENTED, why.into()));
            }
        })
    }

    async fn write(&self, caller: Caller, call: Call) -> Result<Response, Failure> {
        let turn = self.writing.clone().lock_owned().await;
        let writer = Writer { leader: self.leader.clone(), caller };
        // Spawned, so that a caller who disconnects cannot leave a write half done.
        let done = tokio::spawn(async move { (writer.write(call).await, turn).0 }).await;
        let failed = |why| Failure(StatusCode::INTERNAL_SERVER_ERROR, format!("{why}"));
        Ok(done.map_err(failed)??.into_response())
    }

    async fn master(&self) -> Result<api::Master, Failure> {
        let status = self.leader.read(|core, _| Ok(core.status())).await?;
        let id = format!("{}-{}", status.cluster, status.epoch);
        Ok(api::Master {
            master_info: cluster::master_info(id, self.leader.address()),
            start_time: seconds(SystemTime::now() - self.leader.counts().uptime),
            elected_time: seconds(self.elected),
        })
    }

    /// The master's own settings. None of them names a file.
    fn flags(&self) -> Vec<(&'static str, String)> {
        let config = self.leader.config();
        let span = |it: std::time::Duration| format!("{}secs", it.as_secs_f64());
        let settings = &config.settings;
        vec![
            ("agent_timeout", span(settings.agent_timeout)),
            ("authenticate", config.credentials.is_some().to_string()),
            ("earmark_after", span(settings.earmark_after)),
            ("listen", config.listen.to_string()),
            ("lost_after", span(settings.lost_after)),
            ("max_frameworks", settings.max_frameworks.to_string()),
            ("max_live_tasks", settings.max_live_tasks.to_string()),
            ("offer_hold", span(settings.offer_hold)),
            ("offer_lease", span(settings.offer_lease)),
            ("overhead_policy", settings.overhead_policy.to_string()),
            ("placement", settings.placement.to_string()),
            ("task_history", settings.task_history.to_string()),
        ]
    }
}

/// All calls share one path that any reader may use, so each call checks the token itself.
fn require_token(caller: &Caller, kinds: &[TokenKind]) -> Result<(), Failure> {
    match caller.grant().map(|it| it.kind).filter(|kind| !kinds.contains(kind)) {
        None => Ok(()),
        Some(kind) => {
            let why = format!("a token of the kind {kind} may not make this call");
            Err(Failure(StatusCode::FORBIDDEN, why))
        }
    }
}

/// Sends commands to the core in one caller's name.
struct Writer {
    leader: Leader,
    caller: Caller,
}

impl Writer {
    async fn command(&self, command: Command) -> Result<(), Failure> {
        self.leader.command(&self.caller, command).await?;
        Ok(())
    }

    async fn write(&self, call: Call) -> Result<StatusCode, Failure> {
        use CallType::*;
        match call.r#type {
            ReserveResources => {
                let call = field!(call.reserve_resources)?;
                return self.reserve(call, true).await.map(|()| StatusCode::ACCEPTED);
            }
            UnreserveResources => {
                let call = field!(call.unreserve_resources)?;
                return self.reserve(call, false).await.map(|()| StatusCode::ACCEPTED);
            }
            UpdateWeights => self.set_weights(field!(call.update_weights)?).await,
            UpdateQuota => self.update_quota(field!(call.update_quota)?).await,
            SetQuota => self.set_quota(field!(call.set_quota)?.quota_request).await,
            RemoveQuota => self.remove_quota(field!(call.remove_quota)?).await,
            UpdateMaintenanceSchedule => {
                let call = field!(call.update_maintenance_schedule);
                self.replace_schedule(call?.schedule).await
            }
            StartMaintenance => self.take_down(field!(call.start_maintenance)?).await,
            StopMaintenance => self.bring_up(field!(call.stop_maintenance)?).await,
            MarkAgentGone => self.mark_gone(field!(call.mark_agent_gone)?).await,
            DeactivateAgent => self.deactivate(field!(call.deactivate_agent)?).await,
            ReactivateAgent => self.reactivate(field!(call.reactivate_agent)?).await,
            DrainAgent => self.drain(field!(call.drain_agent)?).await,
            _ => Err(Failure::bad_request("this call does not change anything")),
        }
        .map(|()| StatusCode::OK)
    }
}
