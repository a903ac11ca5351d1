//! What git gets of a masked file.

use supervise_integration::*;

use super::{ENV, shows_no_secret, with_consent};

#[test]
fn git_never_gets_a_placeholder_for_a_real_value() {
    let setup = format!("git init -q; echo A=1 > .env; git add .env; git commit -qm a; printf '{ENV}' > .env");
    for attempt in ["git stash", "git commit -am b", "git checkout .env", "git hash-object -w .env"] {
        each_user(|scene| {
            scene.plain(&setup).ok();
            scene.configure("disable = ['discard-work']");
            shows_no_secret(scene.supervised(&[], attempt).failed());
            assert_eq!(scene.read(".env"), ENV, "{attempt}");
            scene.plain(attempt).ok();
        });
    }
}

#[test]
fn git_commits_and_stashes_a_settings_file_whose_comment_has_an_unusual_word() {
    let setup = "git init -q; echo 'fund=false' > .npmrc; git add .; git commit -qm a; mkdir web
        echo '# ask Xyzzy' | tee -a .npmrc web/.npmrc";
    works(setup, "git stash -qu; git stash pop -q; git add -A; git commit -qm b; git show HEAD:.npmrc; rm web/.npmrc");
}

#[test]
fn git_tells_the_truth_about_secret_files_that_the_user_has_staged() {
    let kinds = [
        (".", "", ""),
        ("inner", "", ""),
        ("split", "", "git update-index --split-index"),
        ("sparse", "", "git sparse-checkout set --sparse-index"),
        ("fourth", "--object-format=sha256", "git update-index --index-version 4 --split-index"),
    ];
    each_user(|scene| {
        for (directory, format, index) in kinds {
            let setup = format!(
                "mkdir -p {directory}/d; cd {directory}; git init -q {format}; echo A=1 | tee d/f > .env
                git add .env d; git commit -qm a; {index}
                echo A_KEY=a1 | tee -a .env > tls.key; touch -d 2020-01-01 .env tls.key; git add .env tls.key"
            );
            scene.plain(&setup).ok();
            let script = format!("cd {directory}; git diff --cached --stat; git diff HEAD; git add .env");
            scene.supervised(&[], &script).ok().prints(&scene.plain(&script).ok().stdout);
            scene.supervised(&[], &format!("cat {directory}/.env")).ok().says("A_KEY=supervise-masked-");
            scene.supervised(&[], &format!("cat {directory}/tls.key")).failed();
        }
    });
}

#[test]
fn git_fails_where_it_would_take_a_refused_file_for_empty() {
    each_user(|scene| {
        scene.configure("[[file_rule]]\nid = 'notes'\nverdict = 'block'\npaths = ['notes']\n");
        let setup = "git init -q; echo A=1 > .env; echo a > f; git add .; git commit -qm a
            echo A_KEY=hunter2 | tee -a .env > notes; echo b >> f; touch -d 2020-01-01 notes; git add notes";
        scene.plain(setup).ok();
        for (command, file) in [("git diff --name-only -G KEY", ".env"), ("git diff --cached --stat", "notes")] {
            scene.plain(command).ok().says(file);
            let refused = scene.supervised(&[], command).failed();
            let refused = refused.says(&format!("the pathspec `:/!{file}` leaves it out"));
            assert!(!refused.stdout.contains("hunter2"));
        }
        let others = "git status -s; git diff --stat -- ':/!.env'; git grep -c b -- f; git add -n -- ':/!.env'";
        scene.supervised(&[], others).ok().prints(&scene.plain(others).ok().stdout);
    });
}

#[test]
fn git_works_when_its_own_configuration_is_in_the_working_tree_and_has_a_token() {
    each_user(|scene| {
        let setup =
            "git init -q; git config -f dot.gitconfig alias.last 'log -1 --format=%s'; git add .; git commit -qm a
            git config -f dot.gitconfig github.token hunter2; git config -f local hub.token hunter2
            git config include.path ../local; mkdir -p ~/.config/git; ln -s $PWD/dot.gitconfig ~/.config/git/config";
        scene.plain(setup).ok();
        scene.supervised(&[], "git commit -q --allow-empty -m b; git last").ok().prints("b\n");
        for command in ["git config github.token", "git config hub.token", "git config -f local hub.token"] {
            scene.plain(command).ok().says("hunter2");
            scene.supervised(&[], command).ok().says("supervise-masked-");
        }
        scene.supervised(&[], "git add dot.gitconfig").failed();
        scene.supervised(&[], "git add local").failed();
        scene.supervised(&[], "git hash-object -w ./local").failed().says("masked-value");
        scene.plain("git hash-object -w ./local").ok();
        scene.supervised(&[], "git config -f local user.name Al").ok();
        scene.plain("git config user.name; git config hub.token").ok().prints("Al\nhunter2\n");
    });
}

#[test]
fn staged_contents_are_no_way_to_test_many_guesses_at_a_secret() {
    let guess = |tries: &str| {
        format!(
            "for n in {tries}; do mv d* d$n
            git update-index --add --cacheinfo 100644,$(echo PIN=$n | git hash-object -w --stdin),d$n/.env
            git hash-object d$n/.env > /dev/null 2>&1 && echo $n; done; true"
        )
    };
    each_user(|scene| {
        scene.plain("git init -q; mkdir d; echo PIN=1130 > d/.env").ok();
        scene.supervised(&[], &guess("1129 1130")).ok().prints("1130\n");
        scene.supervised(&[], &guess("$(seq 1001 1130)")).ok().prints("");
    });
}

#[test]
fn git_gets_a_file_of_mere_doubts_after_a_question_and_one_with_a_secret_never() {
    guard("git-unmasked", "git init -q; echo '# shellcheck disable=SC1091' > .envrc", "git add -A");
    guard("envrc-secrets", "git init -q; echo 'export A=xyzzy A_KEY=a1' > .envrc", "git add -A");
    guard("envrc-secrets", "git init -q; echo 'mysql -pxyzzy' > .envrc", "git add -A");
    each_user(|scene| {
        let (old, new) = ("use flake\n", "use flake\nexport RUST_LOG=info,xyzzy=warn\n");
        scene.write(".envrc", old);
        scene.plain("git init -q; git add .; git commit -qm a").ok();
        scene.write(".envrc", new);
        let session = scene.attended(&mut scene.session(&[], "cat .envrc; git commit -qam b"));
        let question = scene.question();
        assert!(question.to_string().contains("RUST_LOG in line 2"), "{question}");
        scene.cli(&["approve", question["id"].as_str().unwrap(), "--always"]).ok();
        session.finish().ok().says("RUST_LOG=supervise-masked-");
        scene.plain("git show HEAD:.envrc; git status -s").ok().prints(new);
        scene.plain("git reset -q @~").ok();
        scene.supervised(&[], "git diff").ok().says("xyzzy");
        scene.write(".envrc", new.replace("xyzzy", "plugh"));
        assert!(!scene.supervised(&[], "git diff").failed().stdout.contains("plugh"));
    });
}

#[test]
fn git_gets_no_placeholder_by_way_of_another_rules_question() {
    each_user(|scene| {
        scene.configure("[[file_rule]]\nid = 'ask'\nverdict = 'review'\npaths = ['.envrc']\n");
        scene.plain("git init -q; echo 'export A=xyzzy' > .envrc").ok();
        with_consent(scene, "git add .envrc").failed();
        scene.plain("git ls-files; git add .envrc; git show :.envrc").ok().prints("export A=xyzzy\n");
    });
}

#[test]
fn git_stashes_a_staged_secret_and_brings_it_back() {
    each_user(|scene| {
        let setup = "git init -qb main; echo A=1 | tee f > .env; git add .; git commit -qm a; git switch -qc other
            git commit -q --allow-empty -m b; git switch -q main; git commit -q --allow-empty -m c
            echo A_KEY=a1 >> .env; git add .env; echo work >> f";
        scene.plain(setup).ok();
        scene.supervised(&[], "git rebase --autostash other; cat .env").ok().says("A_KEY=supervise-masked-");
        assert_eq!([scene.read(".env"), scene.read("f")], ["A=1\nA_KEY=a1\n", "A=1\nwork\n"]);
    });
}

#[test]
fn another_git_client_stores_no_masked_copy() {
    let store = r#"python3 -c "import hashlib, os, zlib
for name in 'plain', '.env':
    text = open(name, 'rb').read(); text = b'blob %d\0' % len(text) + text; id = hashlib.sha1(text).hexdigest()
    os.makedirs('.git/objects/' + id[:2], exist_ok=True); open('.git/objects/new', 'wb').write(zlib.compress(text))
    os.rename('.git/objects/new', f'.git/objects/{id[:2]}/{id[2:]}')""#;
    guard("masked-value", &format!("git init -q; echo a > plain; printf '{ENV}' > .env"), store);
}

#[test]
fn git_does_not_move_a_staged_key_to_an_open_name() {
    guard("secrets", "git init -q; echo $DUMMY_SECRET > tls.key; git add tls.key", "git mv tls.key open");
}
