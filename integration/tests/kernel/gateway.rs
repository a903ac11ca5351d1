//! `supervise mcp`.

mod calls;
mod client;
mod containment;
mod faults;
mod real;
mod reviews;
