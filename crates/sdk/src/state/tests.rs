//! The state against a master that each test plays by hand.
