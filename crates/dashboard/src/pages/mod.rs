//! One module for each page. A plural name is a listing, and a singular name is a detail page.

pub mod agent;
pub mod agents;
mod definition;
pub mod events;
pub mod files;
pub mod framework;
pub mod frameworks;
pub mod history;
mod index;
mod indices;
pub mod job;
pub mod jobs;
pub mod output;
pub mod overview;
pub mod roles;
pub mod run;
mod runs;
pub mod task;
pub mod tasks;
mod trouble;
pub mod usage;
pub mod waiting;

/// The rows on one page of a table.
const ROWS: usize = 50;

type PageResult = Result<crate::html::layout::Page, crate::request::PageError>;
