//! A desktop notification with buttons.

use std::sync::Arc;

use super::Channel;

pub fn channel() -> Option<Arc<dyn Channel>> {
    None
}
