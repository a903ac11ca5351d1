//! The gateway between an MCP client and a server.
