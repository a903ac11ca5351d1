//! The supervisor as the first process of real podman containers.

mod images;
mod init;
mod promises;
mod surroundings;
mod users;
