//! What the kernel enforces without asking: the system call table, Landlock and capabilities.

pub(crate) mod filter;
pub(crate) mod kernel;
pub(crate) mod landlock;
mod ranges;
pub mod table;

/// Who judges an open that only reads.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Reads {
    /// The supervisor: every secret is closed
    #[default]
    Brokered,
    /// Landlock alone: faster, but secrets in the workspace can be read
    Kernel,
}
