//! A stand-in for GitHub, over HTTPS and ssh, and for the agents' login servers. It needs a network of its own.

use std::net::TcpStream;

use crate::internet::{Internet, PUBLIC, Site};
use crate::{Ran, Running, Scene, User, servers, wait_until};

/// The one token that the forge accepts. Every other secret of these tests starts with it.
pub const TOKEN: &str = "dummy-forge-token-0815";
pub const HTTPS: &str = "https://github.com/me/app.git";
pub const SSH: &str = "git@github.com:app.git";
const PORT: u16 = 8000;

pub struct Forge {
    /// The bare repositories `app.git`, `other.git` and `public.git` are in its home.
    pub host: Scene,
    internet: Internet,
    _servers: ([Running; 2], Site),
}

impl Forge {
    pub fn start() -> Option<Self> {
        Some(Self::beside(Internet::start()?, 0))
    }

    /// Requests to any other host go to the scripted model at `model_port`.
    pub fn beside(internet: Internet, model_port: u16) -> Self {
        let host = Scene::new(User::Scratch);
        // The ssh server takes the user's home and shell from this file.
        let accounts = format!("root:x:0:0::/root:/bin/sh\ngit:x:65534:65534::{}:/bin/sh\n", host.home.display());
        servers::add_to_etc(&[("passwd", &accounts)], host.root());
        host.plain(
            "git init -q; echo a > a; git add a; git commit -qm first; ln -s . ~/me; dropbearkey -t ed25519 -f ~/key
            for name in app other public; do git clone -q --bare . ~/$name.git; done; git -C ~/app.git config receive.advertisePushOptions true",
        )
        .ok();
        std::fs::write("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0").expect("a setting of our own network");
        let mut python = host.command("python3");
        python.args(["-c", include_str!("forge.py"), &PORT.to_string(), "log"]).arg(&host.home);
        let api: Running = host.start(python.arg(model_port.to_string()).env("TOKEN", TOKEN));
        let ssh = ["-FE", "-r", "../key", "-P", "pid", "-p", &format!("{PUBLIC}:22")];
        let ssh: Running = host.start(host.command("/usr/sbin/dropbear").args(ssh));
        wait_until("the forge listens", || host.has("log") && TcpStream::connect((PUBLIC, 22)).is_ok());
        let tls: Site = internet.tls(&format!("127.0.0.1:{PORT}"));
        Self { host, internet, _servers: ([api, ssh], tls) }
    }

    /// A line for each request over HTTPS: the host, the method, the path, the login and the start of the body.
    pub fn log(&self) -> String {
        self.host.read("log")
    }

    /// The title of the last commit of each ref of `app.git`.
    pub fn refs(&self) -> String {
        self.host.plain("git -C ~/app.git for-each-ref --format='%(refname:short) %(subject)'").ok().stdout
    }

    /// Runs shell text as the scene's user, who trusts the forge's certificate.
    pub fn run(&self, scene: &Scene, script: &str) -> Ran {
        scene.run(&mut self.command(scene, script))
    }

    pub fn command(&self, scene: &Scene, script: &str) -> std::process::Command {
        let mut command: std::process::Command = scene.command("bash");
        command.args(["-ec", script]).env_remove("DUMMY_SECRET");
        command
            .envs(["SSL_CERT_FILE", "GIT_SSL_CAINFO", "NODE_EXTRA_CA_CERTS"].map(|name| (name, self.internet.root())));
        command
    }

    /// Logs the user in with git's store, `gh` and an ssh key, and makes the workspace a clone of `url`.
    pub fn clone_into(&self, scene: &Scene, url: &str) {
        scene.write("../.git-credentials", format!("https://me:{TOKEN}@github.com\n"));
        scene.write("../.config/gh/hosts.yml", format!("github.com:\n  user: me\n  oauth_token: {TOKEN}\n"));
        let ssh: String =
            "ssh -F none -i ~/.ssh/id_ed25519 -o StrictHostKeyChecking=no -o UserKnownHostsFile=~/.ssh/known"
                .replace('~', scene.home.to_str().expect("UTF-8"));
        let log_in: String = format!(
            "mkdir ~/.ssh; ssh-keygen -qt ed25519 -N '' -f ~/.ssh/id_ed25519; cat ~/.ssh/id_ed25519.pub
            git config --global credential.helper store; git config --global core.sshCommand '{ssh}'"
        );
        self.host.write("../.ssh/authorized_keys", scene.plain(&log_in).ok().stdout);
        self.run(scene, &format!("rm -rf .git .gitignore .env ./*; git clone -q {url} .")).ok();
    }
}

/// Shell text that prints what the session can find of its own environment and files.
pub const LOOK_AROUND: &str = r#"env; git config -l || true; grep -rhas '' . ~/.gitconfig ~/.git-credentials ~/.config/gh ~/.claude* "$TMPDIR" || true
cat /proc/[0-9]*/{environ,cmdline} 2> /dev/null || true"#;

/// Asserts that no secret is in the output of `ran`, in the trail, or in a file of the session's cache or the workspace,
/// apart from those in which the user keeps it.
#[track_caller]
pub fn assert_unseen(scene: &Scene, ran: &Ran) {
    assert!(!ran.stdout.contains(TOKEN) && !ran.stderr.contains(TOKEN), "{ran}");
    assert!(!serde_json::Value::from(scene.events()).to_string().contains(TOKEN));
    scene
        .plain(&format!("grep -rlsF {TOKEN} ~/.cache . --exclude=config --exclude=.env --exclude=.npmrc || true"))
        .prints("");
}
