//! The master over real gRPC on loopback, with raw clients for frameworks and agents.

mod clients;
mod executors;
mod fixture;
mod group;
mod operator;
mod port;
mod recovery;
mod roles;
mod storage;
mod streams;
mod watch;
