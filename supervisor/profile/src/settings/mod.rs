//! The tables of settings that other crates act on. They are defined here so that `profile` need not depend on those.

pub mod approval;
pub mod audit;
pub mod ceiling;
pub mod forge;
pub mod limits;
pub mod mask;
pub mod mirror;
pub mod programs;
pub mod registry;
pub mod rollout;
pub mod rules;
pub mod stage;
