//! Servers outside the session, on loopback and in scratch folders.

use std::io::Write;
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

/// Answers every connection with a small HTTP response, and counts them.
pub struct Server {
    pub port: u16,
    connections: Arc<AtomicUsize>,
}

impl Server {
    pub fn tcp() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").expect("a port");
        let port = listener.local_addr().expect("its address").port();
        Self::serve(port, move || listener.accept().map(|(stream, _)| stream))
    }

    pub fn unix(path: &Path) -> Self {
        let listener = UnixListener::bind(path).expect("a socket");
        std::fs::set_permissions(path, std::fs::Permissions::from_mode(0o777)).expect("chmod");
        Self::on(listener)
    }

    pub fn on(listener: UnixListener) -> Self {
        Self::serve(0, move || listener.accept().map(|(stream, _)| stream))
    }

    fn serve<S: std::io::Read + Write>(port: u16, accept: impl Fn() -> std::io::Result<S> + Send + 'static) -> Self {
        let connections = Arc::new(AtomicUsize::new(0));
        let count = connections.clone();
        thread::spawn(move || {
            while let Ok(mut stream) = accept() {
                count.fetch_add(1, Ordering::SeqCst);
                let _ = stream.read(&mut [0; 4096]);
                let _ = stream.write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 6\r\nconnection: close\r\n\r\nhello\n");
            }
        });
        Self { port, connections }
    }

    pub fn connections(&self) -> usize {
        self.connections.load(Ordering::SeqCst)
    }
}

/// Moves this thread, and all that it starts, into a network that has loopback alone. It needs root.
pub fn isolate_network() {
    nix::sched::unshare(nix::sched::CloneFlags::CLONE_NEWNET).expect("a network namespace");
    assert!(std::process::Command::new("ip").args(["link", "set", "lo", "up"]).status().expect("ip").success());
}

/// Gives this thread, and all that it starts, an `/etc` with more files in it. It needs root.
pub fn add_to_etc(files: &[(&str, &str)], scratch: &Path) {
    nix::sched::unshare(nix::sched::CloneFlags::CLONE_NEWNS).expect("a mount namespace");
    for (name, content) in files {
        let file = scratch.join("etc").join(name);
        std::fs::create_dir_all(file.parent().expect("a folder"))
            .and_then(|()| std::fs::write(file, content))
            .expect("the file");
    }
    let script = "mount --make-rprivate / && mount -t overlay overlay -o \"ro,lowerdir=$0/etc:/etc\" /etc";
    assert!(std::process::Command::new("sh").args(["-c", script]).arg(scratch).status().expect("sh").success());
}

pub fn name_loopback(names: &str, scratch: &Path) {
    add_to_etc(&[("hosts", &format!("127.0.0.1 localhost {names}\n"))], scratch);
}
