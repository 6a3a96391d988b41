//! The parts from which pages are built. All text goes through maud, which escapes it.

pub mod assets;
pub mod charts;
pub mod frame;
pub mod links;
pub mod listing;
pub mod map;
pub mod parts;
pub mod words;
