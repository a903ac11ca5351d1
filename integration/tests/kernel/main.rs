//! The real binary on the real kernel. One test program, so that it is linked once.

mod agents;
mod approvals;
mod audit;
mod canary;
mod channels;
mod check;
mod commands;
mod credentials;
mod everyday;
mod history;
mod layers;
mod life_cycle;
mod monitor;
mod names;
mod network;
mod other_agents;
mod probes;
mod profiles;
mod proxy;
mod rules;
mod run_later;
mod secrets;
mod self_protection;
mod store;
mod system_calls;
mod undo;
