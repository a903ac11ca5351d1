//! The supervisor's own HTTP requests, which no session has a say in.

use std::time::Duration;

use ureq::tls::{RootCerts, TlsConfig};

/// It trusts the system's roots, honours the proxy variables, and follows no redirect. Any status is an answer.
pub fn agent(timeout: Duration) -> ureq::Agent {
    let tls = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build();
    let config = ureq::Agent::config_builder().tls_config(tls).timeout_global(Some(timeout));
    config.max_redirects(0).http_status_as_error(false).build().into()
}
