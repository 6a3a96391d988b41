//! How masters, agents and frameworks are described.

use std::collections::BTreeMap;

use super::{AllocationInfo, Attribute, Id, Labels, Nanoseconds, Resource, Scalar};

names! {
    pub enum CapabilityType {
        RevocableResources,
        TaskKillingState,
        GpuResources,
        SharedResources,
        PartitionAware,
        MultiRole,
        ReservationRefinement,
        RegionAware,
        #[default]
        #[serde(other)]
        Unknown,
    }
}

messages! {
    pub struct FrameworkInfo {
        pub user: String,
        pub name: String,
        pub id: Option<Id>,
        pub failover_timeout: Option<f64>,
        pub checkpoint: Option<bool>,
        pub role: Option<String>,
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        pub roles: Vec<String>,
        pub hostname: Option<String>,
        pub principal: Option<String>,
        pub webui_url: Option<String>,
        #[serde(default)]
        pub capabilities: Vec<Capability>,
        pub labels: Option<Labels>,
        #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
        pub offer_filters: BTreeMap<String, OfferFilters>,
    }

    pub struct Capability { #[serde(default)] pub r#type: CapabilityType }

    pub struct OfferFilters { pub min_allocatable_resources: Option<Minimums> }

    /// An offer must contain at least one of these.
    pub struct Minimums { #[serde(default)] pub quantities: Vec<Minimum> }

    pub struct Minimum { #[serde(default)] pub quantities: BTreeMap<String, Scalar> }

    pub struct Address { pub hostname: Option<String>, pub ip: Option<String>, pub port: u16 }

    pub struct MasterInfo {
        pub id: String,
        /// IPv4, with its first byte lowest.
        pub ip: u32,
        pub port: u16,
        pub pid: String,
        pub hostname: String,
        pub version: String,
        pub address: Address,
    }

    pub struct AgentInfo {
        pub hostname: String,
        pub port: u16,
        pub id: Id,
        pub resources: Vec<Resource>,
        pub attributes: Vec<Attribute>,
    }

    pub struct Url { pub scheme: String, pub address: Address, pub path: String }

    pub struct Unavailability { pub start: Nanoseconds, pub duration: Option<Nanoseconds> }

    pub struct Offer {
        pub id: Id,
        pub framework_id: Id,
        pub agent_id: Id,
        pub hostname: String,
        pub url: Option<Url>,
        pub resources: Vec<Resource>,
        pub attributes: Vec<Attribute>,
        pub executor_ids: Vec<Id>,
        pub allocation_info: Option<AllocationInfo>,
        pub unavailability: Option<Unavailability>,
    }
}

impl FrameworkInfo {
    pub fn can(&self, capability: CapabilityType) -> bool {
        self.capabilities.iter().any(|it| it.r#type == capability)
    }
}
