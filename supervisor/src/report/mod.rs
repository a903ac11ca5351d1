//! What a pipeline is told of a session.
