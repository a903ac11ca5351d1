//! Utilities that the other crates share: paths, text, files and the state directory. Nothing here decides a verdict.

pub mod account;
pub mod attributes;
pub mod disk;
pub mod documents;
pub mod draft;
pub mod files;
pub mod logging;
pub mod memory;
pub mod overview;
pub mod paths;
pub mod proc;
pub mod progress;
pub mod random;
pub mod recent;
pub mod repository;
pub mod secrets;
pub mod sha256;
pub mod state;
pub mod text;
pub mod threads;
pub mod units;
