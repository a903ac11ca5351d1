//! Where a session may connect.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::str::FromStr;

use ipnet::IpNet;
use wildmatch::WildMatch;

use super::programs::any_named;
use super::rule::{Decision, Permit, Rule, Rules, Verdict};
use crate::text;

static GRANTED: Rule = Rule::allow("granted", "the destination is granted");
static UNKNOWN_HOST: Rule = Rule::block("host-not-granted", "the host is not granted", Permit::Grant);
static UNKNOWN_HOST_PROBE: Rule = Rule::block("host-not-granted", "the host is not granted", Permit::Grant).quietly();
pub static UNKNOWN_SOCKET: Rule =
    Rule::block("socket-not-granted", "the socket belongs to a program outside the session", Permit::Grant);
static NAME_CACHE: Rule =
    Rule::block("name-cache", "the name cache would make DNS queries for the session", Permit::Grant).quietly();

/// Whether the rule says no more than that nothing grants the host.
pub fn lacks_grant(rule: &Rule) -> bool {
    std::ptr::eq(rule, &UNKNOWN_HOST) || std::ptr::eq(rule, &UNKNOWN_HOST_PROBE)
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Host {
    Name(String),
    Address(IpAddr),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Destination {
    pub host: Host,
    pub port: u16,
}

/// The address that a connection really goes to.
pub fn normalise(address: IpAddr) -> IpAddr {
    match address.to_canonical() {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => Ipv4Addr::LOCALHOST.into(),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => Ipv6Addr::LOCALHOST.into(),
        other => other,
    }
}

/// Whether the address is this machine's or a private network's, so that a name alone does not grant it.
pub fn is_internal(address: IpAddr) -> bool {
    match normalise(address) {
        IpAddr::V4(v4) => {
            let [first, second, ..] = v4.octets();
            let carrier_grade = first == 100 && second & 0xc0 == 64;
            v4.is_loopback() || v4.is_private() || v4.is_link_local() || first == 0 || carrier_grade
        }
        IpAddr::V6(v6) => v6.is_loopback() || v6.is_unique_local() || v6.is_unicast_link_local(),
    }
}

impl From<SocketAddr> for Destination {
    fn from(address: SocketAddr) -> Self {
        Self { host: Host::Address(normalise(address.ip())), port: address.port() }
    }
}

impl FromStr for Host {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if let Ok(address) = text.trim_matches(['[', ']']).parse() {
            return Ok(Self::Address(normalise(address)));
        }
        let name = text.strip_suffix('.').unwrap_or(text).to_ascii_lowercase();
        let label = |label: &str| {
            (1..64).contains(&label.len()) && label.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_".contains(&b))
        };
        if name.len() < 254 && name.split('.').all(label) {
            Ok(Self::Name(name))
        } else {
            Err(format!("`{}` is no host name or address", text::escape(text.as_bytes())))
        }
    }
}

/// Splits `host`, `host:port`, `[v6]:port` or a URL. A URL's scheme implies its port.
fn split_port(text: &str) -> Result<(&str, Option<u16>), String> {
    let (authority, implied) = match text.split_once("://") {
        Some((scheme, rest)) => {
            let authority = rest.split(['/', '?', '#']).next().unwrap_or(rest);
            let port = match scheme.to_ascii_lowercase().as_str() {
                "http" => 80,
                "https" => 443,
                _ => return Err("write the destination as HOST:PORT, or as an http or https URL".to_owned()),
            };
            (authority.rsplit('@').next().unwrap_or(authority), Some(port))
        }
        None => (text, None),
    };
    match authority.rsplit_once(':') {
        Some((host, port)) if host.ends_with(']') || !host.contains(':') => match port.parse() {
            Ok(port @ 1..) => Ok((host, Some(port))),
            _ => Err(format!("`{}` is no port; a port is 1 to 65535", text::escape(port.as_bytes()))),
        },
        _ => Ok((authority, implied)),
    }
}

impl FromStr for Destination {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (host, port) = split_port(text)?;
        Ok(Self { host: host.parse()?, port: port.ok_or("the port is missing; write HOST:PORT")? })
    }
}

impl fmt::Display for Destination {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.host {
            Host::Name(name) => write!(formatter, "{name}:{}", self.port),
            Host::Address(address) => SocketAddr::new(*address, self.port).fmt(formatter),
        }
    }
}

#[derive(Clone, Debug)]
enum Hosts {
    Exactly(Host),
    /// Names that end in this, which starts with a dot or is empty.
    Suffix(String),
    Range(IpNet),
}

/// `example.com`, `*.example.com`, `*`, an address or a range, with an optional port.
#[derive(Clone, Debug)]
pub struct HostPattern {
    hosts: Hosts,
    port: Option<u16>,
}

impl FromStr for HostPattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (host, port) = split_port(text.trim())?;
        let hosts = if host == "*" {
            Hosts::Suffix(String::new())
        } else if let Ok(range) = host.trim_matches(['[', ']']).parse() {
            Hosts::Range(range)
        } else if let Some(Ok(Host::Name(parent))) = host.strip_prefix("*.").map(str::parse) {
            Hosts::Suffix(format!(".{parent}"))
        } else {
            Hosts::Exactly(
                host.parse()
                    .map_err(|error| format!("{error}; write one like example.com, *.example.com:443 or 10.0.0.0/8"))?,
            )
        };
        Ok(Self { hosts, port })
    }
}

impl fmt::Display for HostPattern {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.hosts {
            Hosts::Exactly(Host::Name(name)) => write!(formatter, "{name}"),
            Hosts::Exactly(Host::Address(IpAddr::V6(address))) => write!(formatter, "[{address}]"),
            Hosts::Exactly(Host::Address(address)) => write!(formatter, "{address}"),
            Hosts::Suffix(suffix) => write!(formatter, "*{suffix}"),
            Hosts::Range(range) => write!(formatter, "{range}"),
        }?;
        self.port.map_or(Ok(()), |port| write!(formatter, ":{port}"))
    }
}

impl HostPattern {
    pub fn matches(&self, destination: &Destination) -> bool {
        let is_localhost = |host: &Host| match host {
            Host::Name(name) => name == "localhost",
            Host::Address(address) => *address == Ipv4Addr::LOCALHOST || *address == Ipv6Addr::LOCALHOST,
        };
        self.port.is_none_or(|port| port == destination.port)
            && match (&self.hosts, &destination.host) {
                (Hosts::Exactly(name @ Host::Name(_)), host) if is_localhost(name) => is_localhost(host),
                (Hosts::Exactly(granted), host) => granted == host,
                (Hosts::Suffix(suffix), Host::Name(name)) => name.ends_with(suffix),
                (Hosts::Suffix(suffix), Host::Address(address)) => suffix.is_empty() && !is_internal(*address),
                (Hosts::Range(range), Host::Address(address)) => range.contains(address),
                (Hosts::Range(_), Host::Name(_)) => false,
            }
    }
}

pub struct HostRule {
    pub hosts: Vec<HostPattern>,
    pub programs: Vec<WildMatch>,
    pub except_programs: Vec<WildMatch>,
}

#[derive(Default)]
pub struct NetworkPolicy {
    pub hosts: Vec<HostPattern>,
    /// Hosts that programs try, and do without.
    pub quiet: Vec<HostPattern>,
    pub rules: Rules<HostRule>,
    pub sockets: Vec<PathBuf>,
    /// Programs that get a socket which can do nothing when they ask for UDP.
    pub inert_udp: Vec<WildMatch>,
}

impl NetworkPolicy {
    pub(super) fn decide(&self, destination: &Destination, programs: &[Vec<u8>]) -> Verdict<'_> {
        let granted = || match self.hosts.iter().any(|pattern| pattern.matches(destination)) {
            true => &GRANTED,
            false if self.quiet.iter().any(|pattern| pattern.matches(destination)) => &UNKNOWN_HOST_PROBE,
            false => &UNKNOWN_HOST,
        };
        self.by_rules(destination, programs, granted).into()
    }

    /// Judges an address that a granted name resolved to. Only an internal one needs a grant of its own.
    pub fn decide_resolved(&self, address: SocketAddr, programs: &[Vec<u8>]) -> Verdict<'_> {
        match is_internal(address.ip()) {
            true => self.decide(&address.into(), programs),
            false => match self.by_rules(&address.into(), programs, || &GRANTED) {
                rule if rule.decision == Decision::Block => rule.into(),
                _ => (&GRANTED).into(),
            },
        }
    }

    fn by_rules<'p>(
        &'p self,
        destination: &Destination,
        programs: &[Vec<u8>],
        default: impl FnOnce() -> &'p Rule,
    ) -> &'p Rule {
        let matches = |_: &Rule, rule: &HostRule| {
            rule.hosts.iter().any(|pattern| pattern.matches(destination))
                && (rule.programs.is_empty() || any_named(&rule.programs, programs))
                && !any_named(&rule.except_programs, programs)
        };
        self.rules.first_match(matches, default)
    }

    pub(super) fn decide_socket(&self, path: &Path) -> Verdict<'_> {
        match self.sockets.iter().any(|granted| granted == path) {
            true => (&GRANTED).into(),
            false if path.ends_with("run/nscd/socket") => (&NAME_CACHE).into(),
            false => (&UNKNOWN_SOCKET).into(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn matches(pattern: &str, destination: &str) -> bool {
        pattern.parse::<HostPattern>().unwrap().matches(&destination.parse().unwrap())
    }

    #[test]
    fn a_grant_covers_what_it_names_and_no_more() {
        assert!(matches("Example.com", "example.COM.:22"));
        assert!(matches("https://user@example.com/v1", "example.com:443"));
        assert!(matches("*.example.com:443", "a.b.example.com:443"));
        assert!(matches("localhost:80", "[::1]:80"));
        assert!(matches("10.0.0.0/8:5432", "10.1.2.3:5432"));
        assert!(!matches("example.com:443", "example.com:80"));
        assert!(!matches("example.com", "evil-example.com:443"));
        assert!(!matches("*.example.com", "example.com:443"));
        assert!(!matches("*.example.com", "evilexample.com:443"));
        assert!(!matches("*", "169.254.169.254:80"));
    }

    #[test]
    fn other_spellings_of_an_address_are_that_address() {
        assert!(matches("127.0.0.1", "[::ffff:127.0.0.1]:1"));
        assert!(matches("127.0.0.1", "0.0.0.0:1"));
        assert!(matches("::1", "[::]:1"));
    }

    #[test]
    fn a_granted_name_does_not_reach_an_internal_address() {
        let policy = NetworkPolicy { hosts: vec!["example.com".parse().unwrap()], ..Default::default() };
        let allows = |address: &str| policy.decide_resolved(address.parse().unwrap(), &[]).allows();
        assert!(allows("203.0.113.7:443"));
        for internal in ["169.254.169.254:80", "[::ffff:10.0.0.1]:80", "0.0.0.0:80", "[fd00:ec2::254]:80"] {
            assert!(!allows(internal), "{internal}");
        }
    }

    #[test]
    fn a_bad_grant_is_an_error() {
        for bad in ["", "a b", "a:0", "a:99999", "ftp://a", "a.*", "a/b"] {
            assert!(bad.parse::<HostPattern>().is_err(), "{bad}");
        }
    }
}
