//! One module for each page. A plural name is a listing, and a singular name is a detail page.

pub mod agent;
pub mod agents;
pub mod events;
pub mod framework;
pub mod frameworks;
pub mod history;
pub mod job;
pub mod jobs;
pub mod overview;
pub mod roles;
pub mod run;
mod runs;
pub mod task;
pub mod tasks;
pub mod usage;
pub mod waiting;

/// The rows on one page of a table.
const ROWS: usize = 50;

type PageResult = Result<crate::html::layout::Page, crate::request::PageError>;
