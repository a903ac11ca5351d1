//! Relays a client's bytes to an allowed host, after checking that they do not ask for another site on that server.

use std::io;
use std::sync::Arc;

use enforce::Session;
use policy::hosts::{Destination, Host};
use policy::rule::Remedy;
use policy::{Action, Rule, Verdict};
use rustls::ServerConfig;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio_rustls::TlsAcceptor;

use super::dial::{Client, Link};
use super::proxy::Tunnel;
use super::senders::Site;
use super::{Stream, WEB_PORTS, proxy, tls};
use crate::dial::Permitted;

const BUFFER: usize = 64 << 10;
const METHODS: [&[u8]; 7] = [b"GET /", b"POST /", b"PUT /", b"HEAD /", b"PATCH /", b"DELETE /", b"OPTIONS /"];

static OTHER_SITE: Rule = Rule::block(
    "tls-server-name",
    "the TLS server name is not the host that was granted",
    Remedy::By("connect to the site by its own name, and grant that"),
);

static PLAIN_HTTP2: Rule = Rule::block(
    "plain-http2",
    "the site that HTTP/2 without TLS asks for cannot be checked",
    Remedy::By("use TLS or HTTP/1.1"),
);

static UNREAD: Rule = Rule::block(
    "request-rules",
    "the host has rules about its requests, and this connection is not HTTP",
    Remedy::By("name the rule's hosts with their ports, such as example.com:443"),
);

/// Whether the proxy must read each request to `destination`, and so ends TLS for it.
pub fn reads_requests(session: &Session, destination: &Destination) -> bool {
    session.policy.requests.watch(destination) || !session.vault.secrets_for(destination, true).is_empty()
}

/// Serves a connection to a git remote or a forge. Its requests decide what it may reach.
pub async fn answer(client: Client, stream: Box<dyn Stream>, destination: Destination) -> io::Result<()> {
    let mut inside: BufReader<Box<dyn Stream>> = BufReader::new(stream);
    let is_tls: bool = inside.fill_buf().await?.first().is_some_and(|&byte| tls::starts_record(byte));
    // Over HTTP/2, libcurl 7.88 can read past the end of a large push, and git then waits for ever.
    serve_site(client, Box::new(inside), Tunnel { site: Site { destination, is_tls }, reached: None }, true).await
}

async fn serve_site(client: Client, stream: Box<dyn Stream>, tunnel: Tunnel, prefers_http1: bool) -> io::Result<()> {
    if !tunnel.site.is_tls {
        proxy::serve(client, stream, Some(tunnel)).await;
        return Ok(());
    }
    let mut config: Arc<ServerConfig> = client.network.authority.server_for(&tunnel.site.destination.host)?;
    if prefers_http1 {
        Arc::make_mut(&mut config).alpn_protocols.reverse();
    }
    let acceptor = TlsAcceptor::from(config);
    let stream = acceptor.accept(stream).await?;
    match stream.get_ref().1.alpn_protocol() {
        Some(b"h2") => proxy::serve_http2(client, Box::new(stream), tunnel).await,
        _ => proxy::serve(client, Box::new(stream), Some(tunnel)).await,
    }
    Ok(())
}

/// Relays a connection. It checks the server name of TLS, passes plain HTTP to the proxy, and copies anything else
/// unchanged.
pub async fn carry(client: Client, stream: Box<dyn Stream>, permitted: Permitted, link: Link) -> io::Result<()> {
    let destination: Destination = permitted.destination.clone();
    let (mut inside, mut outside) = (BufReader::new(stream), BufReader::new(link.stream));
    let is_read: bool = reads_requests(&client.session, &destination);
    let tunnel = |is_tls: bool, outside: BufReader<Box<dyn Stream>>| Tunnel {
        site: Site { destination: permitted.destination.clone(), is_tls },
        reached: Some((
            permitted.clone(),
            Link { stream: Box::new(outside), via: link.via.clone(), is_local: link.is_local },
        )),
    };
    let first: Vec<u8> = tokio::select! {
        biased;
        first = inside.fill_buf() => first?.iter().copied().take(16).collect(),
        // A server that speaks first, as ssh and mail servers do, is not a web server.
        _ = outside.fill_buf(), if link.via.is_none() => Vec::new(),
    };
    let is_http = match first.first() {
        _ if link.via.is_some() => true,
        Some(&byte) if tls::starts_record(byte) => {
            let Some(hello) = checked_hello(&client, &mut inside, &destination).await? else {
                return inside.write_all(&tls::DENIED).await;
            };
            if is_read {
                let (rest, back) = tokio::io::split(inside);
                let whole = tokio::io::join(io::Cursor::new(hello).chain(rest), back);
                return serve_site(client, Box::new(whole), tunnel(true, outside), false).await;
            }
            outside.write_all(&hello).await?;
            false
        }
        Some(_) if first.starts_with(b"PRI * ") && [80, 443].contains(&destination.port) => {
            let (programs, verdict) = (&client.caller.image.names, (&PLAIN_HTTP2).into());
            let _ = client.admit(|| Action::Connect { destination: &destination, programs }, &verdict).await;
            return Ok(());
        }
        // On a web port, anything that a lenient server could take for a request is treated as HTTP.
        Some(byte) if WEB_PORTS.contains(&destination.port) => {
            (byte.is_ascii_alphabetic() || byte.is_ascii_whitespace())
                && !first.starts_with(b"SSH-")
                && !first.starts_with(b"PRI * ")
        }
        _ => METHODS.iter().any(|method| first.starts_with(method)),
    };
    // A lenient server could take other bytes for a request too, which no rule would have seen.
    let is_watched: bool = client.session.policy.requests.watch(&destination) && !first.starts_with(b"SSH-");
    if is_http || is_watched && first.first().is_some_and(u8::is_ascii_uppercase) && !first.starts_with(b"PRI * ") {
        return serve_site(client, Box::new(inside), tunnel(false, outside), false).await;
    }
    if is_watched && !first.is_empty() {
        let programs: &[Vec<u8>] = &client.caller.image.names;
        let _ = client.admit(|| Action::Connect { destination: &destination, programs }, &(&UNREAD).into()).await;
        return Ok(());
    }
    splice(&mut inside, &mut outside).await
}

async fn splice(one: &mut impl Stream, other: &mut impl Stream) -> io::Result<()> {
    tokio::io::copy_bidirectional_with_sizes(one, other, BUFFER, BUFFER).await.map(drop)
}

/// Reads the ClientHello and checks its server name. Returns its bytes, or `None` if it is refused.
async fn checked_hello(
    client: &Client,
    inside: &mut impl Stream,
    destination: &Destination,
) -> io::Result<Option<Vec<u8>>> {
    let programs = &client.caller.image.names;
    let is_granted = |host: Host| {
        let destination = &Destination { host, port: destination.port };
        client.session.gate().decide(&Action::Connect { destination, programs }).allows()
    };
    let detail = match tls::read_hello(inside).await {
        Ok((hello, None)) => return Ok(Some(hello)),
        Ok((hello, Some(name))) => match (name.parse::<Host>(), &destination.host) {
            (Ok(named), granted) if named == *granted => return Ok(Some(hello)),
            (Ok(named), Host::Address(address))
                if address.is_loopback() && name == "localhost" || is_granted(named.clone()) =>
            {
                return Ok(Some(hello));
            }
            _ => format!("it asked for {name}"),
        },
        Err(error) if error.kind() == io::ErrorKind::InvalidData => "its hello cannot be read".to_owned(),
        Err(error) => return Err(error),
    };
    let _ = client.admit(|| Action::Connect { destination, programs }, &Verdict::about(&OTHER_SITE, detail)).await;
    Ok(None)
}
