//! Which staged changes may land in the real workspace.
