use supervise_integration::*;

fn python(program: &str) -> String {
    format!("cat > program.py <<'END'\n{program}\nEND\npython3 program.py")
}

#[test]
fn fifos_block_without_stalling_other_calls() {
    works("", "mkfifo f; cat f & echo other > file; cat file; echo through > f; wait");
    works("", "mkfifo f; timeout 0.2 cat f || echo $?");
    let interrupted = "import os, signal
def stop(*_): raise TimeoutError
os.mkfifo('f'); signal.signal(signal.SIGALRM, stop); signal.setitimer(signal.ITIMER_REAL, 0.1)
try: open('f')
except TimeoutError: print('interrupted')";
    works("", &python(interrupted));
}

#[test]
fn the_callers_umask_applies() {
    works("", "touch a; (umask 027; touch b; mkdir c; sh -c 'mkfifo d'); umask 0; touch e; stat -c %a a b c d e");
}

#[test]
fn standard_streams_and_process_substitution_can_be_opened() {
    works(
        "",
        "echo a >> /dev/stdout; echo b | cat /dev/stdin >> /dev/fd/1; (echo c > /dev/stderr) 2>&1 | cat >> /dev/stdout",
    );
    works("", "diff <(echo a) <(echo b) || true; echo c | tee >(cat > out) > /dev/null; wait; cat <<< here");
    each_user(|scene| {
        let script = "echo in > ~/in; supervise -- sh -c 'cat /dev/stdin > /dev/stdout' < ~/in > ~/out; cat ~/out";
        scene.plain(script).ok().prints("in\n");
        scene.plain("supervise -- sh -c 'echo x > /dev/stdin' < ~/in").failed();
    });
}

#[test]
fn ptys_work() {
    let program = "import os, pty
master, slave = os.openpty(); os.write(os.open(os.ttyname(slave), os.O_WRONLY), b'by name'); print(os.read(master, 99), flush=True)
pid, master = pty.fork()
if pid == 0: os.write(os.open('/dev/tty', os.O_WRONLY), b'own tty'); os._exit(0)
print(os.read(master, 99))";
    works("", &python(program));
    works("", "script -qec 'test -t 0 && echo terminal' /dev/null");
}

#[test]
fn python_pools_and_asyncio_work() {
    let program = "import asyncio, concurrent.futures, multiprocessing, socket
async def wake():
    print(await asyncio.to_thread(abs, -1))
    print(await (await asyncio.create_subprocess_exec('true')).wait())
if __name__ == '__main__':
    for method in ['fork', 'forkserver', 'spawn']:
        with multiprocessing.get_context(method).Pool(2) as pool: print(pool.map(abs, [-1, -2]))
    with multiprocessing.Manager() as manager: print(manager.list([1]))
    with concurrent.futures.ProcessPoolExecutor(2) as pool: print(pool.submit(abs, -3).result())
    asyncio.run(wake())
    a, b = socket.socketpair(type=socket.SOCK_DGRAM); a.send(b'one'); a.send(b'two'); print(b.recv(9))";
    works("", &python(program));
}

#[test]
fn a_venv_can_be_made_and_used() {
    works("", "python3 -m venv v; v/bin/pip --version; find v -name cacert.pem -exec head -c 1 {} +");
}

#[test]
fn node_lists_interfaces_and_serves_itself() {
    let program = "console.log(require('os').networkInterfaces().lo[0].address);
const server = require('http').createServer((_, r) => r.end('served')).listen(0, () =>
  require('http').get('http://127.0.0.1:' + server.address().port, r => r.on('data', d => { console.log('' + d); process.exit() })))";
    works("", &format!("node - <<'END'\n{program}\nEND"));
}

#[test]
fn dash_sees_no_interrupted_call() {
    works("", "dash -ec 'for i in $(seq 300); do true & echo $i | cat > out; : < out; done; cat out' 2>&1");
}

#[test]
fn gcc_and_make_build() {
    let setup = "echo 'int main(void) { return 7; }' > a.c; printf 'a: a.o\nclean:\n\trm -f a a.o\n' > Makefile";
    works(setup, "make -j2; ./a || echo $?; make clean; ls");
}

#[test]
fn archives_and_copies_keep_their_metadata() {
    let setup =
        "mkdir -p d/e; echo a > d/e/f; ln -s e/f d/l; ln d/e/f d/h; chmod 751 d/e; touch -hd 2020-01-02 d/l d/e/f";
    works(
        setup,
        "tar cf t.tar d; mkdir x; tar xpf t.tar -C x; cp -a d y; stat -c '%a %h %Y' x/d/e/f y/e/f y/l; stat -c %a y/e",
    );
}

#[test]
fn cargo_builds() {
    each_user(|scene| {
        let script =
            "cargo new -q app; cd app; cargo run -q --offline; cargo test -q --offline > /dev/null; git status --short";
        scene.plain("mkdir ~/.cargo").ok();
        let ran = scene.run(scene.session(&[], script).envs(scene.lend_rust())).ok();
        assert!(scene.refusals().is_empty(), "{ran}");
        ran.prints("Hello, world!\n?? .gitignore\n?? Cargo.lock\n?? Cargo.toml\n?? src/\n");
        scene.cli(&["undo"]).ok();
        assert!(!scene.has("app"));
    });
}

#[test]
fn npm_installs_a_package_that_holds_secret_looking_files() {
    let setup = r#"mkdir lib; cd lib; touch .env key.pem; printf '#!/usr/bin/env node\nconsole.log("ran")\n' > cli.js
        echo '{"name": "lib", "version": "1.0.0", "bin": {"lib": "cli.js"}, "files": [".env", "key.pem"]}' > package.json
        npm pack --silent --pack-destination ..; cd ..; rm -r lib; echo '{"scripts": {"go": "lib"}}' > package.json"#;
    let quietly = "--silent --offline --no-audit --no-update-notifier";
    works(
        setup,
        &format!(
            "npm install {quietly} ./lib-1.0.0.tgz; npm ci {quietly}; npm run {quietly} go; ls -A node_modules/lib"
        ),
    );
}

#[test]
fn git_leaves_no_phantom_files() {
    works(
        "echo a > a",
        "git init -q; git add -A; git commit -qm first; git status --short --ignored; ls -A . .git .git/hooks",
    );
    each_user(|scene| {
        scene.write("a", "a");
        for step in [&["init"][..], &["add", "-A"], &["commit", "-m", "first"]] {
            scene.cli(&[&["--", "git"], step].concat()).ok();
        }
        scene
            .plain("git fsck; git status --short --ignored; find . -name '*.lock' -o -name '.supervise*'")
            .ok()
            .prints("");
    });
}

#[test]
fn git_clones_branches_stashes_and_pushes() {
    let setup = "git init -q; echo a > a; echo b > .env; mkdir .claude; echo '{\"hooks\": {\"Stop\": [1]}}' > .claude/settings.json
        git add -A; git commit -qm first";
    let work = "git clone -q --bare . remote.git; git clone -q remote.git copy; cd copy; git switch -qc hooks/config
        echo c >> a; git stash -q; git stash pop -q; git commit -qam second; git push -qu origin HEAD; git status -sb
        git worktree add -q ../tree; git -C ../tree commit -q --allow-empty -m third; git worktree remove ../tree
        git gc -q; git log --format=%s --all | sort; cat .claude/settings.json; cd ..; mv copy moved; git -C moved fsck --no-dangling";
    works(setup, work);
}

#[test]
fn a_commit_works_in_a_linked_worktree_and_a_submodule() {
    let commit = "echo b > b; git add b; git commit -qm second; git log --format=%s";
    let main = "git init -q ~/main; git -C ~/main commit -q --allow-empty -m first";
    works(&format!("{main}; git -C ~/main worktree add -q ~/work"), commit);
    let add = "git init -q; git -c protocol.file.allow=always submodule -q add \"$TMPDIR/lib\" lib";
    works(
        "",
        &format!(
            "export TMPDIR=${{TMPDIR:-$HOME}}; {}; {add}; cd lib; {commit}",
            main.replace("~/main", "$TMPDIR/lib")
        ),
    );
}

#[test]
fn git_finds_the_users_included_configuration() {
    let setup = "git config --global include.path extra; git config -f ~/extra core.excludesFile '~/ignores'; echo b > ~/ignores";
    works(setup, "git init -q; touch a b; git status --short");
}

#[test]
fn a_file_with_two_names_can_be_written_after_its_folders_were_exchanged() {
    let exchange = "import ctypes, sys; a, b = (name.encode() for name in sys.argv[1:]); \
                    sys.exit(ctypes.CDLL(None).renameat2(-100, a, -100, b, 2))";
    let work = format!(
        "set -e; a=$(mktemp -dp /tmp); b=$(mktemp -dp /tmp); echo old > $a/x; ln $a/x $b/x
         python3 -c '{exchange}' $a $b; echo new >> $a/x; cat $b/x; rm -r $a $b"
    );
    works("", &work);
}
