//! End-to-end tests on real processes. They share one binary, so that they link once and run in
//! parallel.

mod agent;
mod attach;
mod bad_input;
mod cli;
mod constraints;
mod cp;
mod executor_link;
mod executors;
mod files;
mod health;
mod isolation;
mod leaving;
mod offers;
mod open_offers;
mod overhead;
mod rig;
mod roles;
mod run;
mod run_features;
mod schedulers;
mod sdk;
mod storage;
mod top;
