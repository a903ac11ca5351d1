//! The built-in profiles, embedded as text.

/// A profile's name, and its TOML.
pub type Embedded = (&'static str, &'static str);

macro_rules! embed {
    ($folder:literal: $($name:literal),*) => {
        &[$(($name, include_str!(concat!("../", $folder, $name, ".toml")))),*]
    };
}

/// Picked by the command's name.
pub const AGENTS: &[Embedded] = embed!("agents/": "claude");
pub const GENERAL: &[Embedded] = embed!("": "base", "default");
pub const TOOLCHAINS: &[Embedded] = embed!("toolchains/": "rust", "node", "python");

pub fn all() -> impl Iterator<Item = Embedded> {
    [GENERAL, AGENTS, TOOLCHAINS].into_iter().flatten().copied()
}

pub fn find(name: &str) -> Option<&'static str> {
    all().find(|(known, _)| *known == name).map(|(_, text)| text)
}
