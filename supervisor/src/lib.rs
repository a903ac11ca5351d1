//! A supervisor for AI coding agents. `docs/architecture.md` is the map.

pub mod audit;
mod broker;
pub mod cli;
pub mod confine;
mod files;
mod net;
mod paths;
pub mod policy;
pub mod profile;
mod repository;
mod session;
mod snapshot;
mod state;
#[allow(unsafe_code)]
mod sys;
mod text;
