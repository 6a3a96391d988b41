//! What operators decide about roles, and what that allows each of them.

mod allowance;
mod reservation_changes;
mod reservations;
mod settings;

pub(crate) use self::allowance::{Allowance, Bound};
pub(crate) use self::reservations::{DynamicReservations, Reserved};
