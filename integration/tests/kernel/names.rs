use std::net::{TcpListener, TcpStream};

use supervise_integration::internet::{Internet, PUBLIC, PUBLIC_V6};
use supervise_integration::*;

/// Shell text that starts a session, and the same where `pidfd_getfd` is refused.
fn launchers(scene: &Scene) -> [String; 2] {
    [String::new(), scene.outer_filter(nix::libc::SYS_pidfd_getfd, "1")].map(|outer| format!("{outer} supervise"))
}

#[test]
fn a_refused_name_is_never_resolved_and_a_granted_one_once() {
    let Some(internet) = Internet::start() else { return };
    let site = internet.web(PUBLIC, 81);
    each_user(|scene| {
        for how in ["", "--proxytunnel", "--noproxy '*'"] {
            let fetch = |host: &str| format!("curl -sSf {how} http://{host}/");
            let granted = ["--allow-host", "web.test:81", "--allow-host", "*.any.test:81"];
            let before = site.log();
            for refused in ["other.test:81", "web.test:82", "a.any.test:82"] {
                let name = refused.split(':').next().unwrap();
                scene.supervised(&granted, &fetch(refused)).failed().says(&format!("to permit: --allow-host {name}"));
            }
            assert_eq!((internet.queries(), site.log()), (vec![], before));
            for name in ["web.test", "a.any.test"] {
                scene.supervised(&granted, &fetch(&format!("{name}:81"))).ok().prints("hello\n");
                assert_eq!(internet.queries(), [name]);
            }
            scene.plain(&fetch("other.test:81")).ok();
            assert_eq!(internet.queries(), ["other.test"]);
        }
    });
}

#[test]
fn a_name_that_leads_inward_needs_its_address_granted() {
    let Some(internet) = Internet::start() else { return };
    let site = internet.web("127.0.0.1", 81);
    each_user(|scene| {
        for how in ["", "--noproxy '*'"] {
            let (fetch, before) = (format!("curl -sSf {how} http://inner.test:81/"), site.log());
            scene.supervised(&["--allow-host", "*"], &fetch).failed().says("--allow-host 127.0.0.1:81");
            assert_eq!(site.log(), before);
            scene.supervised(&["--allow-host", "inner.test", "--allow-host", "127.0.0.0/8:80-90"], &fetch).ok();
        }
    });
}

#[test]
fn rules_and_groups_hold_for_every_way_in() {
    let Some(internet) = Internet::start() else { return };
    let _sites = [internet.web(PUBLIC, 81), internet.web(PUBLIC, 80), internet.tls(&format!("{PUBLIC}:80"))];
    let rule = |id: &str, verdict: &str, host: &str| {
        format!("[[host_rule]]\nid = '{id}'\nverdict = '{verdict}'\nhosts = ['{host}']\n")
    };
    let rules = [
        rule("closed", "block", "closed.test"),
        rule("ask", "review", "*.ask.test"),
        rule("range", "block", "203.0.113.0/24:80"),
    ];
    each_user(|scene| {
        scene.configure(format!("network.allow = ['*.test']\n{}", rules.concat()));
        for how in ["", "--noproxy '*'"] {
            scene.supervised(&[], &format!("curl -sf {how} web.test:81")).ok();
            for (host, rule) in [("closed.test:81", "closed"), ("a.ask.test:81", "ask"), ("web.test:80", "range")] {
                scene.supervised(&[], &format!("curl -sf {how} {host}")).failed();
                assert_eq!(scene.refusals(), [rule]);
            }
        }
        let fetch = "curl -skf https://registry.npmjs.org/";
        scene.supervised(&["--allow-host", "@forges"], fetch).failed();
        scene.supervised(&["--allow-host", "@registries"], fetch).ok().prints("hello\n");
    });
}

#[test]
fn connects_by_name_behave_as_they_do_natively() {
    let Some(internet) = Internet::start() else { return };
    let _sites = [internet.web(PUBLIC, 80), internet.web(PUBLIC, 81), internet.web(PUBLIC_V6, 81)];
    // With its queue full, it answers no further connect.
    let full = TcpListener::bind((PUBLIC, 83)).unwrap();
    nix::sys::socket::listen(&full, nix::sys::socket::Backlog::new(0).unwrap()).unwrap();
    let _queued = TcpStream::connect((PUBLIC, 83)).unwrap();
    each_user(|scene| {
        scene.write("connects.py", include_str!("programs/connects.py"));
        let command = format!("python3 connects.py web.test {PUBLIC}");
        let native = scene.plain(&command).ok().says("83 EALREADY TimeoutError").says("two.test hello hello");
        for launcher in launchers(scene) {
            let script = format!("{launcher} --allow-host '*.test' --allow-host {PUBLIC} -- {command}");
            scene.plain(&script).ok().prints(&native.stdout);
        }
    });
}

#[test]
fn a_program_with_musl_finds_a_granted_name() {
    let Some(internet) = Internet::start() else { return };
    let _site = internet.web(PUBLIC, 81);
    let source = "#include <netdb.h>\nint main() { struct addrinfo *a; return getaddrinfo(\"web.test\", \"81\", 0, &a)
        || connect(socket(a->ai_family, SOCK_STREAM, 0), a->ai_addr, a->ai_addrlen); }";
    each_user(|scene| {
        scene.write("a.c", source);
        scene.plain("musl-gcc -static a.c").ok();
        scene.supervised(&[], "./a.out").failed();
        scene.supervised(&["--allow-host", "web.test:81"], "./a.out").ok();
    });
}

#[test]
fn curl_git_npm_pip_and_fetch_reach_a_granted_host() {
    let Some(internet) = Internet::start() else { return };
    let _sites = [internet.web(PUBLIC, 80), internet.tls(&format!("{PUBLIC}:80"))];
    let package = r#"{"name": "thing", "dist-tags": {"latest": "1.0.0"},
        "versions": {"1.0.0": {"name": "thing", "version": "1.0.0", "dist": {"tarball": "https://web.test/thing.tgz"}}}}"#;
    internet.scene.write("thing", package);
    internet.scene.write("package/package.json", r#"{"name": "thing", "version": "1.0.0"}"#);
    internet.scene.write("thing-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: thing\nVersion: 1\n");
    internet.scene.write("thing-1.dist-info/WHEEL", "Wheel-Version: 1.0\n");
    let publish = "tar czf thing.tgz package; mkdir -p simple/thing; python3 -m zipfile -c simple/thing/thing-1-py3-none-any.whl thing-1*
        git init -q source; git -C source commit -qm first --allow-empty; git clone -q --bare source a.git; git -C a.git update-server-info";
    internet.scene.plain(publish).ok();
    let work = "curl -sSf https://web.test/
        git clone -q http://web.test/a.git; git -C a fetch -q https://web.test/a.git; git -C a log --format=%s
        npm install --silent --no-audit --cafile $SSL_CERT_FILE --registry https://web.test/ thing; ls node_modules
        ~/venv/bin/pip download -q --cert $SSL_CERT_FILE --disable-pip-version-check -i https://web.test/simple thing; ls *.whl
        node -e 'for (const s of [`http`, `https`]) fetch(`${s}://web.test/`).then(r => r.text()).then(t => console.log(t.trim()))'";
    let scene = Scene::new(User::Scratch);
    scene.plain("python3 -m venv ~/venv").ok();
    scene.write("work.sh", work);
    let trust = ["SSL_CERT_FILE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "NODE_EXTRA_CA_CERTS"]
        .map(|name| format!("{name}={}", internet.root()));
    for launcher in launchers(&scene) {
        let script = format!(
            "rm -rf a node_modules *.whl; {} {launcher} --read ~/venv --allow-host web.test -- bash -e work.sh",
            trust.join(" ")
        );
        scene.plain(&script).ok().prints("hello\nfirst\nthing\nthing-1-py3-none-any.whl\nhello\nhello\n");
        assert_eq!(scene.refusals(), [""; 0]);
    }
}

#[test]
fn ssh_psql_and_redis_cli_reach_a_granted_host_by_name() {
    let Some(_internet) = Internet::start() else { return };
    let (host, scene) = (Scene::new(User::Scratch), Scene::new(User::Scratch));
    // The ssh server takes the user's home and shell from this file.
    let accounts = format!("root:x:0:0::/root:/bin/sh\nguest:x:65534:65534::{}:/bin/sh\n", host.home.display());
    servers::add_to_etc(&[("passwd", &accounts)], host.root());
    scene.plain("ssh-keygen -q -t ed25519 -N '' -f login").ok();
    host.write("../.ssh/authorized_keys", scene.read("login.pub"));
    let postgres = "$(ls -d /usr/lib/postgresql/*/bin | tail -1)";
    host.plain(&format!("dropbearkey -t ed25519 -f key; {postgres}/initdb -N -A trust data; echo host all all all trust >> data/pg_hba.conf")).ok();
    let _servers = [
        (2222, format!("/usr/sbin/dropbear -FE -r key -P pid -p {PUBLIC}:2222")),
        (5432, format!("{postgres}/postgres -D data -k '' -h {PUBLIC}")),
        (6379, format!("redis-server --bind {PUBLIC} --protected-mode no")),
    ]
    .map(|(port, server)| {
        let running = host.start(host.command("bash").args(["-c", &format!("exec {server}")]));
        wait_until(&server, || TcpStream::connect((PUBLIC, port)).is_ok());
        running
    });
    wait_until("the database is ready", || host.plain("pg_isready -h db.test").status == 0);
    scene.write(
        "work.sh",
        "ssh -F none -i login -p 2222 -o StrictHostKeyChecking=no -o UserKnownHostsFile=known shell.test echo shell
         psql -Ath db.test -c 'select 41 + 1' postgres; redis-cli -h a.cache.test ping",
    );
    let grants = "--allow-host shell.test:2222 --allow-host db.test:5432 --allow-host '*.cache.test:6379'";
    for launcher in launchers(&scene) {
        scene.plain(&format!("{launcher} {grants} -- bash -e work.sh")).ok().prints("shell\n42\nPONG\n");
        assert!(scene.events().iter().any(|event| event["target"] == "db.test:5432" && event["verdict"] == "allow"));
        scene.plain(&format!("{launcher} -- bash work.sh")).failed().prints("").says("connect db.test");
    }
}
