//! What the MCP gateway adds to a call.

fn main() {}
