//! Drives the master's own core on virtual time, with model agents and frameworks around it.

pub mod trace;
