//! What a pipeline asks of a session.

use super::Request;
use crate::profile::Profile;

pub struct Terms;

impl Terms {
    pub fn new(_request: &Request<'_>, _profile: &mut Profile) -> anyhow::Result<Self> {
        Ok(Self)
    }
}
