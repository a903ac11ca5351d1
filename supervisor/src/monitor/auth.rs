//! Checks that a request comes from the user's own monitor page.

use std::net::{Ipv4Addr, SocketAddr};

use base::random;
use enforce::listeners::user_of;
use hyper::HeaderMap;
use hyper::header::{AUTHORIZATION, HOST, HeaderName, ORIGIN};
use nix::unistd::geteuid;
use subtle::ConstantTimeEq;

pub struct RequestAuth {
    port: u16,
    token: String,
    /// The users whose programs may connect.
    users: Vec<u32>,
}

/// Returns a header's value. A header that is given twice counts as missing.
fn only(headers: &HeaderMap, name: HeaderName) -> Option<&str> {
    let mut values = headers.get_all(name).into_iter();
    values.next().filter(|_| values.next().is_none())?.to_str().ok()
}

impl RequestAuth {
    pub fn new(port: u16) -> anyhow::Result<Self> {
        // After `sudo` or `su`, the browser still belongs to the user who logged in.
        let earlier = [std::env::var("SUDO_UID").ok(), std::fs::read_to_string("/proc/self/loginuid").ok()];
        let earlier = earlier.into_iter().flatten().filter_map(|user| user.parse::<u32>().ok());
        Ok(Self { port, token: random::token::<32>()?, users: earlier.chain([0, geteuid().as_raw()]).collect() })
    }

    /// A click on the URL can put the token on the browser's command line, which every user of the machine can read.
    pub fn is_own_user(&self, client: SocketAddr) -> bool {
        user_of(client, (Ipv4Addr::LOCALHOST, self.port).into()).is_some_and(|user| self.users.contains(&user))
    }

    /// Returns the page's URL. The token is in the fragment, which a browser never sends to a server.
    pub fn url(&self) -> String {
        format!("http://127.0.0.1:{}/#{}", self.port, self.token)
    }

    /// Checks `Host`, which stops DNS rebinding, and `Origin`, which stops a page served from another port.
    pub fn is_own_site(&self, headers: &HeaderMap, needs_origin: bool) -> bool {
        let Some(host) = only(headers, HOST) else { return false };
        let (name, port) = host.split_once(':').unwrap_or((host, "80"));
        let is_own_origin: bool = only(headers, ORIGIN).and_then(|origin| origin.strip_prefix("http://")) == Some(host);
        ["127.0.0.1", "localhost"].contains(&name)
            && port == self.port.to_string()
            && (is_own_origin || !needs_origin && !headers.contains_key(ORIGIN))
    }

    pub fn has_token(&self, headers: &HeaderMap) -> bool {
        let given: Option<&str> = only(headers, AUTHORIZATION).and_then(|value| value.strip_prefix("Bearer "));
        given.is_some_and(|given| given.as_bytes().ct_eq(self.token.as_bytes()).into())
    }
}
