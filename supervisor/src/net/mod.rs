//! The session's way to hosts that it knows by name.

pub mod client;
pub mod proxy;
