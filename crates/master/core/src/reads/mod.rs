//! What readers may ask of the core. Nothing here changes the state.

mod capacity;
mod describe;
mod details;
mod explain;
mod figures;
mod listings;
mod lookup;
mod obstacles;
mod restrictions;
mod revocation;
mod roles;
mod watch;

pub(crate) use self::capacity::count_room;
pub(crate) use self::details::{
    agent_details, busy_roles, framework_details, longest_waiting, stranded, task_briefs,
};
pub(crate) use self::explain::{explain, explain_demand, explain_open_offers};
pub(crate) use self::figures::figures;
pub(crate) use self::listings::{
    agent_with_id, capacity, framework_with_name, list_agent_credentials, list_agents,
    list_frameworks, list_offers, list_tasks, offer_details, status, tracked_tasks,
};
pub(crate) use self::lookup::{
    agent_named, fate_of_unknown_task, find_task, framework_named, session_of_agent,
    session_of_task, task_named,
};
pub(crate) use self::roles::list_roles;
pub(crate) use self::watch::{events_after, latest_event, latest_events, watch_agents};
