//! The scheduler API's calls and events.

use std::collections::BTreeMap;

use super::{
    Bytes, ExecutorInfo, FrameworkInfo, Id, KillPolicy, MasterInfo, Offer, Present, Resource,
    TaskGroup, TaskInfo, TaskStatus, Text, Unavailability, Url,
};

names! {
    pub enum CallType {
        Subscribe,
        Teardown,
        Accept,
        Decline,
        AcceptInverseOffers,
        DeclineInverseOffers,
        Revive,
        Suppress,
        Kill,
        Shutdown,
        Acknowledge,
        AcknowledgeOperationStatus,
        Reconcile,
        ReconcileOperations,
        Message,
        Request,
        UpdateFramework,
        #[default]
        #[serde(other)]
        Unknown,
    }

    pub enum OperationType {
        Launch,
        LaunchGroup,
        Reserve,
        Unreserve,
        Create,
        Destroy,
        GrowVolume,
        ShrinkVolume,
        CreateDisk,
        DestroyDisk,
        #[default]
        #[serde(other)]
        Unknown,
    }

    #[expect(clippy::enum_variant_names, reason = "they are the API's")]
    pub enum OperationState { OperationPending, OperationFinished, OperationError, OperationDropped, #[default] OperationUnknown }

    pub enum Pseudoattribute { #[default] Hostname, Region, Zone }
}

messages! {
    pub struct Call {
        pub r#type: CallType,
        pub framework_id: Option<Id>,
        pub subscribe: Option<Subscribe>,
        pub accept: Option<Accept>,
        pub decline: Option<Accept>,
        pub accept_inverse_offers: Option<InverseAnswer>,
        pub decline_inverse_offers: Option<InverseAnswer>,
        pub revive: Option<Roles>,
        pub suppress: Option<Roles>,
        pub kill: Option<Kill>,
        pub shutdown: Option<Shutdown>,
        pub acknowledge: Option<Acknowledge>,
        pub acknowledge_operation_status: Option<OperationRef>,
        pub reconcile: Option<Reconcile>,
        pub reconcile_operations: Option<ReconcileOperations>,
        pub message: Option<Message>,
        pub request: Option<Requests>,
        pub update_framework: Option<Subscribe>,
    }

    pub struct Subscribe {
        pub framework_info: FrameworkInfo,
        #[serde(default)]
        pub suppressed_roles: Vec<String>,
        pub offer_constraints: Option<OfferConstraints>,
    }

    pub struct OfferConstraints { #[serde(default)] pub role_constraints: BTreeMap<String, RoleConstraints> }

    pub struct RoleConstraints { #[serde(default)] pub groups: Vec<ConstraintGroup> }

    pub struct ConstraintGroup { #[serde(default)] pub attribute_constraints: Vec<AttributeConstraint> }

    pub struct AttributeConstraint { pub selector: Selector, pub predicate: Predicate }

    pub struct Selector { pub attribute_name: Option<String>, pub pseudoattribute_type: Option<Pseudoattribute> }

    pub struct Predicate {
        pub exists: Option<Present>,
        pub not_exists: Option<Present>,
        pub text_equals: Option<Text>,
        pub text_not_equals: Option<Text>,
        pub text_matches: Option<Pattern>,
        pub text_not_matches: Option<Pattern>,
    }

    pub struct Pattern { pub regex: String }

    /// A DECLINE is parsed as an `Accept` with no operations.
    pub struct Accept {
        #[serde(default)]
        pub offer_ids: Vec<Id>,
        #[serde(default)]
        pub operations: Vec<Operation>,
        #[serde(default)]
        pub filters: Filters,
    }

    pub struct Filters { pub refuse_seconds: Option<f64> }

    pub struct Operation {
        #[serde(default)]
        pub r#type: OperationType,
        pub id: Option<Id>,
        pub launch: Option<Launch>,
        pub launch_group: Option<LaunchGroup>,
        pub reserve: Option<Reserve>,
        pub unreserve: Option<Reserve>,
    }

    pub struct Launch { #[serde(default)] pub task_infos: Vec<TaskInfo> }

    pub struct LaunchGroup { pub executor: ExecutorInfo, pub task_group: TaskGroup }

    pub struct Reserve { #[serde(default)] pub resources: Vec<Resource> }

    pub struct InverseAnswer {
        #[serde(default)]
        pub inverse_offer_ids: Vec<Id>,
        #[serde(default)]
        pub filters: Filters,
    }

    pub struct Roles { #[serde(default, alias = "role")] pub roles: Vec<String> }

    pub struct Kill { pub task_id: Id, pub agent_id: Option<Id>, pub kill_policy: Option<KillPolicy> }

    pub struct Shutdown { pub executor_id: Id, pub agent_id: Id }

    pub struct Acknowledge { pub agent_id: Id, pub task_id: Id, pub uuid: Bytes }

    pub struct Reconcile { #[serde(default)] pub tasks: Vec<TaskRef> }

    pub struct TaskRef { pub task_id: Id, pub agent_id: Option<Id> }

    pub struct ReconcileOperations { #[serde(default)] pub operations: Vec<OperationRef> }

    pub struct OperationRef { pub operation_id: Id }

    pub struct Message { pub agent_id: Id, pub executor_id: Id, pub data: Bytes }

    pub struct Requests { #[serde(default)] pub requests: Vec<Request> }

    pub struct Request { pub agent_id: Option<Id>, #[serde(default)] pub resources: Vec<Resource> }

    pub struct Subscribed { pub framework_id: Id, pub heartbeat_interval_seconds: f64, pub master_info: MasterInfo }

    pub struct Offers { pub offers: Vec<Offer> }

    pub struct Rescind { pub offer_id: Id }

    pub struct InverseOffers { pub inverse_offers: Vec<InverseOffer> }

    pub struct InverseOffer {
        pub id: Id,
        pub framework_id: Id,
        pub agent_id: Id,
        pub url: Option<Url>,
        pub unavailability: Unavailability,
        /// If empty, the whole agent is meant.
        pub resources: Vec<Resource>,
    }

    pub struct RescindInverseOffer { pub inverse_offer_id: Id }

    pub struct Update<T> { pub status: T }

    pub struct OperationStatus {
        pub operation_id: Id,
        pub state: OperationState,
        pub message: Option<String>,
        pub agent_id: Option<Id>,
        pub converted_resources: Vec<Resource>,
    }

    /// With `executor_id`, an executor has exited with this wait status. Without, the agent is
    /// lost.
    pub struct Loss { pub agent_id: Id, pub executor_id: Option<Id>, pub status: Option<i32> }

    pub struct Error { pub message: String }
}

#[derive(serde::Serialize)]
#[serde(tag = "type", rename_all = "SCREAMING_SNAKE_CASE")]
pub enum Event {
    Subscribed { subscribed: Subscribed },
    Offers { offers: Offers },
    Rescind { rescind: Rescind },
    InverseOffers { inverse_offers: InverseOffers },
    RescindInverseOffer { rescind_inverse_offer: RescindInverseOffer },
    Update { update: Update<TaskStatus> },
    UpdateOperationStatus { update_operation_status: Update<OperationStatus> },
    Message { message: Message },
    Failure { failure: Loss },
    Error { error: Error },
}

impl Filters {
    pub fn span(&self) -> std::time::Duration {
        let seconds = self.refuse_seconds.filter(|it| *it >= 0.0).unwrap_or(5.0);
        super::at_most_a_year(seconds)
    }
}
