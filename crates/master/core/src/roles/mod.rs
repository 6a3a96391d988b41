//! What operators decide about roles, and what that allows each of them.

mod quota;
mod reservation_changes;
mod reservations;
mod settings;

pub(crate) use self::quota::{Bound, Quota};
pub(crate) use self::reservations::{DynamicReservations, Reserved};
