//! End-to-end tests on real processes. They share one binary, so that they link once and run in
//! parallel.

mod agent;
mod bad_input;
mod cli;
mod isolation;
mod leaving;
mod rig;
mod run;
mod sdk;
mod storage;
