//! What readers may ask of the core. Nothing here changes it.

mod capacity;
mod details;
mod explain;
mod figures;
mod listings;
mod lookup;
mod obstacles;
mod restrictions;
mod roles;
mod watch;

pub(crate) use self::obstacles::brief;
