//! Durable storage with group commit, on sled.
