//! The wiring and terminal output of `allot`, `allot-master` and `allot-agent`.
//!
//! This library exists so that the three binaries can share code. Programs use `allot-sdk`.

pub mod client;
mod config_file;
pub mod daemon;
mod embedded;
mod extensions;
mod failure;
mod input;
mod job_metrics;
mod logging;
mod options;
mod run;
mod runtime;
mod signals;
mod target;
mod toml_file;
