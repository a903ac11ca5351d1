//! The key from which placeholders are made. It is the same in all of a user's sessions, so that a placeholder in a backup
//! or in a resumed conversation still stands for its value.

use std::path::PathBuf;

use base::files;
use base::logging::LogError;
use base::state::Places;
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
struct Stored {
    v: u32,
    key: String,
}

/// A key that is lost costs no secret: a write with one of its placeholders in a secret's place is refused.
pub fn load(places: &Places) -> anyhow::Result<String> {
    let path: PathBuf = places.state.join("placeholders.json");
    let content: Vec<u8> = files::read_small(&path, 1024).unwrap_or_default();
    if let Some(stored) = serde_json::from_slice::<Stored>(&content).ok().filter(|stored| stored.key.len() >= 32) {
        return Ok(stored.key);
    }
    let stored = Stored { v: 1, key: base::random::token::<16>()? };
    files::replace_json(&path, &stored).log_error();
    Ok(stored.key)
}
