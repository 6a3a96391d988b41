//! The messages that the agent stores or exchanges with its supervisor, generated from
//! `proto/allot/agent`. The modules that use a message add its methods.

#![allow(missing_docs)]

include!(concat!(env!("OUT_DIR"), "/allot.agent.rs"));

pub use notice_frame::Notice;
pub use request_frame::Request;
