//! The parts from which pages are built. All text goes through maud, which escapes it.

pub mod assets;
pub mod charts;
pub mod components;
pub mod format;
pub mod grid;
pub mod layout;
pub mod links;
pub mod listing;
pub mod map;
