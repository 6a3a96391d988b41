//! The Allot master: gRPC services and storage around the core.
