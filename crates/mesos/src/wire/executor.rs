//! The calls and events of the executor API.

use serde::Serialize;

use super::{
    AgentInfo, Bytes, ExecutorInfo, FrameworkInfo, Id, KillPolicy, TaskGroup, TaskInfo, TaskStatus,
};

names! {
    pub enum CallType { Subscribe, Update, Message, Heartbeat, #[default] #[serde(other)] Unknown }
}

messages! {
    pub struct Call {
        pub framework_id: Id,
        pub executor_id: Id,
        pub r#type: Option<CallType>,
        pub subscribe: Option<Subscribe>,
        pub update: Option<Update>,
        pub message: Option<Message>,
    }

    pub struct Subscribe {
        #[serde(default)]
        pub unacknowledged_tasks: Vec<NamedTask>,
        #[serde(default)]
        pub unacknowledged_updates: Vec<Update>,
    }

    /// The only field that is read from a `TaskInfo` that an executor sends back.
    pub struct NamedTask { pub task_id: Id }

    pub struct Update { pub status: TaskStatus }

    pub struct Message { pub data: Bytes }

    pub struct Subscribed {
        pub executor_info: ExecutorInfo,
        pub framework_info: FrameworkInfo,
        pub agent_info: AgentInfo,
        pub container_id: Id,
    }

    pub struct Launch { pub task: TaskInfo }

    pub struct LaunchGroup { pub task_group: TaskGroup }

    pub struct Kill { pub task_id: Id, pub kill_policy: Option<KillPolicy> }

    pub struct Acknowledged { pub task_id: Id, pub uuid: Bytes }
}

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "SCREAMING_SNAKE_CASE")]
pub enum Event {
    Subscribed { subscribed: Box<Subscribed> },
    Launch { launch: Box<Launch> },
    LaunchGroup { launch_group: LaunchGroup },
    Kill { kill: Kill },
    Acknowledged { acknowledged: Acknowledged },
    Message { message: Message },
    Shutdown,
}
