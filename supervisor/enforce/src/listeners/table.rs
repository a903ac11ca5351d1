//! The kernel's list of TCP sockets.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{IpAddr, SocketAddr};

/// An address, and the inode of its socket.
type Row = (SocketAddr, u64);

const LISTENING: u32 = 10;

/// Lists the listening TCP sockets. IPv6 sockets are always included, because they may accept IPv4 too.
pub fn listening(with_ipv4: bool) -> io::Result<Vec<Row>> {
    let families = [(libc::AF_INET, "/proc/net/tcp"), (libc::AF_INET6, "/proc/net/tcp6")];
    let mut rows: Vec<Row> = Vec::new();
    for (family, file) in families.into_iter().skip(usize::from(!with_ipv4)) {
        // Netlink is faster, since reading the file makes the kernel walk all connections, but it needs a kernel
        // module.
        rows.extend(by_netlink(family).or_else(|_| by_file(file))?);
    }
    Ok(rows)
}

/// The user whose open socket at `client` is connected to `server`.
pub fn user_of(client: SocketAddr, server: SocketAddr) -> Option<u32> {
    let user = |line: String| {
        let fields: Vec<&str> = line.split_whitespace().collect();
        // A socket that has been closed has no inode, and shows as root's.
        let is_it: bool = file_row(&fields).is_some_and(|(address, inode)| address == client && inode != 0);
        (is_it && file_address(fields[2])? == server).then(|| fields[7].parse().ok())?
    };
    // The kernel can skip a row while other connections come and go.
    let files = ["/proc/net/tcp", "/proc/net/tcp6"].repeat(3).into_iter().filter_map(|name| File::open(name).ok());
    files.flat_map(|file| BufReader::new(file).lines().map_while(Result::ok)).find_map(user)
}

fn not_understood() -> io::Error {
    io::Error::other("a row is not understood")
}

fn ip_of(bytes: &[u8]) -> Option<IpAddr> {
    let ip = <[u8; 4]>::try_from(bytes).map(IpAddr::from).or(<[u8; 16]>::try_from(bytes).map(IpAddr::from));
    Some(ip.ok()?.to_canonical())
}

/// Lists the listeners through netlink. `sock_diag(7)` describes the messages.
fn by_netlink(family: i32) -> io::Result<Vec<Row>> {
    const BY_FAMILY: u16 = 20;
    const HEADER: usize = 16;
    const REQUEST: usize = HEADER + 56;
    let mut socket = File::from(sys::socket::create(libc::AF_NETLINK, libc::SOCK_RAW, libc::NETLINK_SOCK_DIAG)?);
    let flags = (libc::NLM_F_REQUEST | libc::NLM_F_DUMP) as u16;
    let header: [&[u8]; 4] = [&(REQUEST as u32).to_ne_bytes(), &BY_FAMILY.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8]];
    let wanted: [&[u8]; 3] =
        [&[family as u8, libc::IPPROTO_TCP as u8, 0, 0], &(1_u32 << LISTENING).to_ne_bytes(), &[0; 48]];
    socket.write_all(&[header.concat(), wanted.concat()].concat())?;

    let (mut rows, mut buffer): (Vec<Row>, Vec<u8>) = (Vec::new(), vec![0; 32 << 10]);
    loop {
        let received: usize = socket.read(&mut buffer)?;
        let mut rest: &[u8] = buffer.get(..received).filter(|_| received > 0).ok_or_else(not_understood)?;
        while let Some(&[a, b, c, d, e, f]) = rest.first_chunk() {
            let length = u32::from_ne_bytes([a, b, c, d]) as usize;
            let body: &[u8] = rest.get(HEADER..length).ok_or_else(not_understood)?;
            match u16::from_ne_bytes([e, f]) {
                BY_FAMILY => rows.push(netlink_row(body, family).ok_or_else(not_understood)?),
                kind if i32::from(kind) == libc::NLMSG_DONE && body.starts_with(&[0; 4]) => return Ok(rows),
                _ => return Err(not_understood()),
            }
            rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
        }
    }
}

fn netlink_row(body: &[u8], family: i32) -> Option<Row> {
    let ip: IpAddr = ip_of(body.get(8..if family == libc::AF_INET { 12 } else { 24 })?)?;
    let (port, inode) = (*body.get(4..)?.first_chunk()?, *body.get(68..)?.first_chunk()?);
    Some((SocketAddr::new(ip, u16::from_be_bytes(port)), u32::from_ne_bytes(inode).into()))
}

fn by_file(name: &str) -> io::Result<Vec<Row>> {
    let file: File = match File::open(name) {
        Err(error) if error.kind() == io::ErrorKind::NotFound && name.ends_with('6') => return Ok(Vec::new()),
        other => other?,
    };
    let mut rows: Vec<Row> = Vec::new();
    for line in BufReader::new(file).lines().skip(1) {
        let line: String = line?;
        let fields: Vec<&str> = line.split_whitespace().collect();
        // The kernel lists listeners first.
        if fields.get(3).and_then(|state| u32::from_str_radix(state, 16).ok()) != Some(LISTENING) {
            break;
        }
        rows.push(file_row(&fields).ok_or_else(not_understood)?);
    }
    Ok(rows)
}

fn file_row(fields: &[&str]) -> Option<Row> {
    Some((file_address(fields.get(1)?)?, fields.get(9)?.parse().ok()?))
}

fn file_address(field: &str) -> Option<SocketAddr> {
    let (ip, port) = field.split_once(':')?;
    let words: Vec<u8> = hex::decode(ip).ok()?;
    let bytes: Vec<u8> =
        words.as_chunks::<4>().0.iter().flat_map(|word| u32::from_be_bytes(*word).to_ne_bytes()).collect();
    Some(SocketAddr::new(ip_of(&bytes)?, u16::from_str_radix(port, 16).ok()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn netlink_and_the_file_both_list_a_listener() {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let row = (listener.local_addr().unwrap(), sys::fs::stat(&listener).unwrap().id.inode);
        assert!(by_netlink(libc::AF_INET).unwrap().contains(&row));
        assert!(by_file("/proc/net/tcp").unwrap().contains(&row));
        assert!(!by_netlink(libc::AF_INET6).unwrap().contains(&row));
    }
}
