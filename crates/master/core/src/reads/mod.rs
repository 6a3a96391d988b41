//! What readers may ask of the core. Nothing here changes the state.

mod brief;
mod capacity;
mod content;
mod describe;
mod details;
mod explain;
mod figures;
mod headline;
mod images;
mod listings;
mod lookup;
mod obstacles;
mod remedies;
mod resize;
mod restrictions;
mod revocation;
mod roles;
mod room_causes;
mod secrets;
mod space;
mod volumes;
mod watch;

pub use self::content::ContentUsers;
pub(crate) use self::lookup::{agent_named, fate_of_unknown_task, framework_named, task_named};
pub(crate) use self::volumes::{describe_volume_misfit, describe_volume_wait, volume_view};
use crate::allocator::Allocator;
use crate::state::State;

/// The cluster as readers see it. Its methods take `&self`, so none of them changes anything.
pub struct Cluster {
    pub(crate) state: State,
    /// Read only for a demand's position in the queue.
    pub(crate) allocator: Allocator,
}
