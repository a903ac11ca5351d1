//! The real binary on the real kernel. One test program, so that it is linked once.

mod agents;
mod audit;
mod commands;
mod everyday;
mod life_cycle;
mod network;
mod profiles;
mod run_later;
mod secrets;
mod self_protection;
mod system_calls;
mod undo;
