//! Revocation: kills running tasks so that a declared demand which has waited can start.
//!
//! 1. A demand that has waited almost `--revoke-after` becomes a *claimant* (`trigger`).
//! 2. [`plan`] looks for the cheapest set of victims on one agent (`victims`). `rules` says which
//!    tasks may be victims: the claimant needs a guarantee, a lower rank, or a higher priority.
//! 3. The agent is claimed for the demand, and the victims' frameworks get notice (`course`).
//! 4. When the notice is over, the plan is checked again, and the victims are killed.
//! 5. The claim gathers what they free, and the allocator offers that to the claimant.

mod course;
mod lost_work;
mod rate_limit;
mod rules;
mod trigger;
mod victims;

pub(crate) use self::course::{end_notice, repeat_notices, resume_stored, substitute};
pub(crate) use self::rules::Protection;
pub(crate) use self::trigger::{Revoker, eligible_at};
pub(crate) use self::victims::{Blocker, NoPlan, Plan, plan};
