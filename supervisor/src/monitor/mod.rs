//! One page on loopback that shows the sessions and their questions.
