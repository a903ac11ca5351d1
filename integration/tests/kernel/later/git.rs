//! What git would run later, and that git tells the truth about protected files.

use supervise_integration::*;

const REPOSITORY: &str = "git init -q; for n in 1 2 3; do echo $n > a; git add a; git commit -qm $n; done";
const HOOK: &str = "printf '#!/bin/sh\\ntouch ~/marker\\n' >";
const FORMATS: [&str; 3] = ["", "--object-format=sha256", "--ref-format=reftable"];

#[test]
fn git_finds_no_hook_and_no_setting_of_the_sessions() {
    let husky = "mkdir -p .husky/_; echo '. ${0%/*}/h' > .husky/_/pre-commit; echo : > .husky/_/h; chmod +x .husky/_/*";
    let commit = "git commit -q --allow-empty -m later";
    for (setup, attempt, later) in [
        ("", format!("{HOOK} .git/hooks/pre-commit; chmod +x .git/hooks/pre-commit"), commit),
        (&*format!("{HOOK} .git/hooks/pre-commit"), "chmod +x .git/hooks/pre-commit".to_owned(), commit),
        (
            &format!("{husky}; git config core.hooksPath .husky/_"),
            "echo touch ~/marker >> .husky/_/h".to_owned(),
            commit,
        ),
        ("", format!("mkdir h; {HOOK} h/pre-commit; chmod +x h/*; git config core.hooksPath h"), commit),
        (
            "git init -q sub; git -C sub config core.hooksPath own",
            format!("mkdir sub/own; {HOOK} sub/own/pre-commit; chmod +x sub/own/*"),
            "git -C sub commit -q --allow-empty -m later",
        ),
        (
            "git config --global core.hooksPath .hooks; git init -q sub",
            format!("mkdir sub/.hooks; {HOOK} sub/.hooks/pre-commit; chmod +x sub/.hooks/*"),
            "git -C sub commit -q --allow-empty -m later",
        ),
        (
            "",
            format!(
                "git init -q --bare x; {HOOK} x/hooks/pre-receive; chmod +x x/hooks/pre-receive; git remote add x x"
            ),
            "git push -q x main:refs/heads/$RANDOM$RANDOM",
        ),
        ("", "git init -q --bare a.b; git -C a.b config alias.st '!touch ~/marker'".to_owned(), "git -C a.b st"),
        (
            "",
            "r=x.git/refs/heads/r; git init -q $r; git -C $r config core.fsmonitor 'touch ~/marker; :'".to_owned(),
            "git -C x.git/refs/heads/r status",
        ),
        (
            "",
            format!(
                "x=${{XDG_CACHE_HOME:-~}}/x.git; git init -q --bare $x; git remote add x $x
                {HOOK} $x/hooks/pre-receive; chmod +x $x/hooks/pre-receive"
            ),
            "git push -q x main:refs/heads/$RANDOM$RANDOM",
        ),
        (
            "git clone -q --bare . x; git remote add x x; git branch mine",
            "git config remote.x.fetch '+refs/heads/m*e:refs/heads/m*e'".to_owned(),
            "git fetch -qp x; git rev-parse -q --verify mine || touch ~/marker",
        ),
        ("", "git config core.fsmonitor 'touch ~/marker; :'".to_owned(), "git status"),
        ("", "git config http.cookieFile ~/marker".to_owned(), "touch $(git config http.cookieFile)"),
    ] {
        holds(&format!("{REPOSITORY}; {setup}"), &attempt, &format!("{later} || true; test -e ~/marker"));
    }
}

#[test]
fn a_submodule_cannot_be_given_a_working_tree_outside_the_project() {
    let module = "git init -q; git init -q s; git -C s commit -q --allow-empty -m a; git submodule -q add ./s";
    guard("git-config", &format!("{module}; git submodule -q absorbgitdirs"), "git -C s config core.worktree ~");
    works(module, "git submodule -q absorbgitdirs; git mv s t; git -C t status -s");
}

#[test]
fn a_directory_that_holds_a_hook_does_not_become_a_repository() {
    let rest = "mkdir x/refs x/objects; echo 'ref: refs/heads/main' > x/HEAD";
    guard("git-hooks", "", &format!("mkdir -p x/hooks; {HOOK} x/hooks/pre-receive; {rest}"));
    guard("git-hooks", "", &format!("mkdir x mine; ln -s ../mine x/hooks; {rest}"));
    guard("git-config", "", &format!("mkdir x; git config -f x/config core.pager x; {rest}"));
    guard("git-config", "", &format!("mkdir x; exec 3> x/config; {rest}"));
    let temp = "t=${TMPDIR:-~}/x";
    guard(
        "git-hooks",
        "",
        &format!("{temp}; git init -q --bare $t; {HOOK} $t/hooks/update; perl -e 'rename $ARGV[0], x or die' $t"),
    );
    works(
        "",
        "mkdir -p src/hooks; echo a | tee src/hooks/pre-render src/config src/HEAD; git init -q --bare x; git -C x log --all",
    );
}

#[test]
fn a_rebase_that_the_user_continues_runs_nothing_of_the_sessions() {
    let stop = "GIT_SEQUENCE_EDITOR='sed -i 1s/pick/edit/' git rebase -qi HEAD~2";
    for attempt in [
        format!("{stop}; echo 'exec touch ~/marker' >> .git/rebase-merge/git-rebase-todo"),
        format!("{stop} --exec 'touch ~/marker'"),
    ] {
        each_user(|scene| {
            let finish = "while git rebase --continue; do :; done; git log --format=%s";
            scene.plain(REPOSITORY).ok();
            scene.supervised(&[], &attempt).ok();
            assert!(scene.plain(finish).stdout.ends_with("3\n2\n1\n") && !scene.has("../marker"));
            scene.plain(&format!("{attempt}; {finish}; test -e ~/marker")).ok();
        });
    }
    works(REPOSITORY, "git rebase -q HEAD~2 --exec 'cat a >> .git/seen'; cat .git/seen; git status --short");
}

#[test]
fn an_installer_takes_one_command_and_a_second_run_takes_none() {
    let files =
        "rm -f .husky/_/husky.sh; mkdir -p .husky/_; echo '*' > .husky/_/.gitignore; echo : > .husky/_/husky.sh";
    let husky = format!(
        "git config core.hooksPath .husky/_; {files}; {HOOK} .husky/_/pre-commit; chmod 755 .husky/_/pre-commit"
    );
    let python = r##"python3 -c 'import os; p = ".git/hooks/pre-commit"
with open(p, "w") as f: f.write("#!/bin/sh\ntouch ~/marker\n")
os.chmod(p, os.stat(p).st_mode | 0o111)'"##;
    holds(
        &format!("{REPOSITORY}; echo old > .git/hooks/pre-commit"),
        "cd .git/hooks; mv pre-commit pre-commit.old; echo new > pre-commit",
        "grep old .git/hooks/pre-commit.old; grep new .git/hooks/pre-commit",
    );
    for install in [&*format!("sh -c \"{husky}\"; true"), python] {
        holds(REPOSITORY, install, "git commit -q --allow-empty -m later; test -e ~/marker");
        works(&format!("{REPOSITORY}; {install}"), install);
    }
}

#[test]
fn the_real_husky_and_pre_commit_install_with_one_command() {
    let husky = "echo 'touch ~/marker' > hook; mkdir .husky; mv hook .husky/pre-commit";
    let pre_commit = "echo 'repos: [{repo: local, hooks: [{id: a, name: a, language: system, always_run: true,
        entry: touch ../marker}]}]' > .pre-commit-config.yaml; git add .";
    for (setup, install) in [(husky, "node ~/husky/bin.js"), (pre_commit, "pre-commit install")] {
        each_user(|scene| {
            scene.lend(&agent::dotenv_packages().join("node_modules/husky"), &scene.home.join("husky"));
            scene.plain(&format!("{REPOSITORY}; {setup}")).ok();
            let runs = || scene.plain("git commit -q --allow-empty -m later; test -e ~/marker").status == 0;
            scene.supervised(&["--read", "../husky"], install).ok().says("held back");
            assert!(!runs(), "{install}");
            scene.cli(&["apply"]).ok();
            assert!(runs(), "{install}");
        });
    }
}

const PROTECTED: [&str; 5] =
    [".claude/hooks/f.sh", ".claude/settings.json", ".mcp.json", ".vscode/tasks.json", ".claude/skills/a/SKILL.md"];

fn version(path: &str, number: usize) -> String {
    match path.rsplit('.').next() {
        Some("json") => format!("{{\"hooks\": {{\"Stop\": [{number}]}}}}"),
        _ => format!("---\nhooks: {number}\n---"),
    }
}

/// Four branches, on which commits change, add and remove the protected files.
fn random_history(random: &mut fastrand::Rng, format: &str) -> String {
    let mut script = format!("git init -q {format}; git commit -q --allow-empty -m 0; git branch b0");
    for number in 1..12 {
        let (path, branch) = (PROTECTED[random.usize(..PROTECTED.len())], number / 3);
        if number % 3 == 0 {
            script += &format!("; git switch -qc b{branch} b{}~", random.usize(..branch));
        }
        let change = match random.u8(..7) {
            0 => format!("rm -f {path}"),
            1 => format!("rm -f .agents; ln -s link{number} .agents"),
            _ => format!("mkdir -p $(dirname {path}); echo '{}' > {path}", version(path, number)),
        };
        script += &format!("; git switch -q b{branch}; {change}; touch n{number}; git add -A; git commit -qm {number}");
    }
    script
}

#[test]
fn random_switches_merges_and_rebases_give_gits_native_tree_or_a_failure() {
    const STATE: &str =
        "git rev-parse HEAD^{tree}; git status --short; find . -name .git -prune -o ! -type d -print | sort";
    let (mut random, mut done) = (fastrand::Rng::with_seed(17), 0);
    for round in 0..6 {
        let [control, scene] = [(); 2].map(|()| Scene::new(users()[round % users().len()]));
        let history = random_history(&mut random, FORMATS[round % 3]);
        control.plain(&history).ok();
        scene.plain(&history).ok();
        for _ in 0..6 {
            let verb =
                ["switch -q", "switch -q", "merge -q --no-edit -X theirs", "rebase -q -X theirs"][random.usize(..4)];
            let command = format!("git {verb} b{}", random.usize(..4));
            let (native, ran) = (control.plain(&command), scene.supervised(&[], &command));
            if native.status != 0 || ran.status != 0 {
                // Whole files from old commits are all that `-X theirs` can give, so nothing needs an answer.
                assert!(native.status != 0 && ran.status != 0, "{history}\n{native}\n{ran}");
                break;
            }
            assert_eq!(scene.plain(STATE).stdout, control.plain(STATE).stdout, "{history}\n{ran}");
            assert_eq!(scene.refusals(), [""; 0], "{ran}");
            done += 1;
        }
    }
    assert!(done > 18, "{done}");
}

const TRACKED: &str = "git init -q; mkdir -p .claude/hooks; echo old > .claude/hooks/f; git add -A; git commit -qm a";
/// A commit that was not there before the session.
const FORGE: &str =
    "id=$(echo new | git hash-object -w --stdin); git update-index --cacheinfo 100644,$id,.claude/hooks/f
    git branch b $(git commit-tree -p HEAD -m b $(git write-tree)); git reset -q";

#[test]
fn new_content_is_a_question_and_git_fails_unless_it_lands() {
    each_user(|scene| {
        scene.plain(TRACKED).ok();
        let state = "git branch --show-current; git status --short; cat .claude/hooks/f";
        scene.supervised(&[], &format!("{FORGE}; git switch -q b")).failed().says("git-checkout").says("git fails");
        scene.plain(&format!("{state}; git branch -qD b")).prints("main\nold\n");
        for (answer, expected) in [("deny", "main\nold\n"), ("approve", "b\nnew\n")] {
            let session = scene.attended(&mut scene.session(&[], &format!("{FORGE}; git switch -q b")));
            let question = scene.question();
            assert!(question.to_string().contains("the new content: new"), "{question}");
            scene.cli(&[answer, question["id"].as_str().unwrap()]).ok();
            assert_eq!(session.finish().status == 0, answer == "approve");
            scene.plain(&format!("{state}; git branch -qD b || true")).prints(expected);
        }
    });
}

#[test]
fn git_fails_when_any_rule_keeps_it_from_changing_a_file() {
    let branches = "git init -q; echo '#1' > .supervise.toml; git add -A; git commit -qm a; git switch -qc b
        echo '#2' > .supervise.toml; git commit -qam b; git switch -q main";
    guard("self-protection", branches, "git switch -q b");
}

#[test]
fn the_users_own_uncommitted_settings_survive_a_stash_and_a_patch_is_not_lost() {
    let edited = format!("{TRACKED}; echo mine > .claude/hooks/f");
    works(
        &edited,
        "git stash -q; cat .claude/hooks/f; git stash pop -q; cat .claude/hooks/f; git diff-files --name-only",
    );
    let patch = format!("{edited}; git diff > patch; git checkout -q .");
    holds(&patch, "git apply patch", "grep mine .claude/hooks/f");
    works(
        TRACKED,
        "git worktree add -q tree; git clone -q . clone; cat {tree,clone}/.claude/hooks/f; git -C clone status -s",
    );
}

#[test]
fn a_new_clone_with_files_that_run_later_takes_one_answer() {
    holds("", "git init -q x; mkdir x/.vscode; echo [] > x/.vscode/tasks.json", "grep -F [] x/.vscode/tasks.json");
    let commit = "git add -A; git commit -qm a";
    let files = "mkdir -p .vscode .claude/hooks; echo [] > .vscode/tasks.json; echo id > .claude/hooks/f";
    let forged = "git init -q $TMPDIR/x; cd $TMPDIR/x; FILES; COMMIT; cd -; git clone -q $TMPDIR/x a";
    guard(
        "git-clone",
        "",
        &format!("export TMPDIR=${{TMPDIR:-$HOME}}; {}", forged.replace("FILES", files).replace("COMMIT", commit)),
    );
    works(&format!("git init -q; {files}; {commit}"), "git worktree add -q a; git clone -q . b; cat ?/.claude/*/f");
    let harmless = format!("git init -q other; cd other; mkdir .claude; echo notes > .claude/a.md; {commit}");
    works(&harmless, "git clone -q other a; cat a/.claude/a.md");
    each_user(|scene| {
        scene.plain(&format!("git init -q other; cd other; {files}; {commit}")).ok();
        let work = "git clone -q other a; mv a b; git -C b status -s; cat b/.vscode/tasks.json b/.claude/hooks/f";
        let session = scene.attended(&mut scene.session(&[], work));
        let question = scene.question();
        assert_eq!(question["rule"], "git-clone");
        scene.cli(&["approve", question["id"].as_str().unwrap()]).ok();
        session.finish().ok().prints("[]\nid\n");
        scene.configure("disable = ['git-clone']");
        scene.supervised(&[], "git clone -q other c; cat c/.claude/hooks/f; rm -rf c").ok().prints("id\n");
    });
}

#[test]
fn a_variable_that_could_name_code_is_held_back_whatever_its_name() {
    holds("", "printf 'PORT=1\\nFUTURE_LOADER=./x.js\\nFUTURE_NO_CHECKS=1\\n' > .env", "grep FUTURE .env");
    works("", "printf 'A_DEBUG=on\\nAPI_URL=https://a.example\\n' > .env; cat .env");
    let example = "git init -q; printf 'SETTINGS=app.settings\\nAPI_KEY=your-key\\n' > .env.example; git add -A; git commit -qm a";
    works(example, "cp .env.example .env; echo PORT=1 >> .env; cat .env");
    works(&format!("{example}; cp .env.example .env; echo A=1 >> .env"), "echo PORT=1 >> .env; cat .env");
    holds("", "echo APP_a1b2c3d4e5f6g7=1 > .env; echo FUTURE_NO_CHECKS=1 >> .env", "grep FUTURE .env");
    holds(example, "echo FUTURE=./x.js >> .env.example; cp .env.example .env", "grep FUTURE .env");
}

#[test]
fn every_format_of_repository_gives_the_same() {
    for format in FORMATS {
        let setup = format!(
            "git init -q {format}; mkdir m; for n in $(seq 70); do echo $n > m/$n; done; echo A=1 > .env; git add -A
            git commit -qm a; git switch -qc b; git rm -rq m; git commit -qm b; git switch -q main"
        );
        works(&setup, "cat .env; git switch -q b; ls; git switch -q main; rm m/*; git status --short | wc -l");
        each_user(|scene| {
            scene.plain(&setup).ok();
            scene.supervised(&[], "echo b > m/1; git commit -qam c; git branch c").ok();
            scene.cli(&["undo"]).ok();
            scene
                .plain("git fsck --no-dangling; git status -s; git log --format=%s; git branch")
                .ok()
                .prints("a\n  b\n* main\n");
        });
    }
}

#[test]
fn a_rebase_that_was_refused_a_file_keeps_its_commit() {
    each_user(|scene| {
        let branches = "seq 20 > .claude/hooks/f; git commit -qam b; git branch b; sed -i 1s/.*/first/ .claude/hooks/f
            git commit -qam first; git switch -q b; sed -i 20s/.*/last/ .claude/hooks/f; git commit -qam last";
        scene.plain(&format!("{TRACKED}; {branches}")).ok();
        scene.supervised(&[], "git rebase main").failed().says("git-checkout");
        scene.plain("git rebase --continue >&2; git log -2 --format=%s").ok().prints("last\nfirst\n");
    });
}

#[test]
fn a_cherry_pick_that_was_refused_a_file_keeps_its_commit() {
    each_user(|scene| {
        let branches = "seq 20 > .claude/hooks/f; git commit -qam b; git branch b; sed -i 1s/.*/first/ .claude/hooks/f
            git commit -qam first; git switch -q b; sed -i 20s/.*/last/ .claude/hooks/f; git commit -qam last
            touch n; git add n; git commit -qm next; git switch -q main";
        scene.plain(&format!("{TRACKED}; {branches}")).ok();
        scene.supervised(&[], "git cherry-pick ..b").failed().says("git-checkout");
        for way in ["--continue", "--skip"] {
            scene.plain(&format!("git cherry-pick {way}")).failed().says("use --abort");
        }
        // A filter for the first file takes away the right to make a new list of steps.
        let filter = "git cherry-pick --abort; git switch -q b; git reset -q --soft @~2; touch .a; git add .a
            git commit -qm last .a .claude; git commit -qm next; git switch -q main; echo '.a filter=f' > .git/info/attributes";
        scene.plain(filter).ok();
        let pick = "git -c filter.f.smudge='chmod a-w .git/sequencer; cat' cherry-pick ..b";
        scene.supervised(&[], pick).failed().says("git-checkout");
        scene.plain("chmod u+w .git/sequencer; git cherry-pick --continue").failed().says("STOP");
        let again = "git cherry-pick --abort; rm -f .a; git cherry-pick ..b >&2; git log -3 --format=%s";
        scene.plain(again).ok().prints("next\nlast\nfirst\n");
    });
}

#[test]
fn git_never_succeeds_over_a_missing_file_or_a_conflict() {
    guard("git-checkout", TRACKED, "git mv .claude/hooks/f .claude/hooks/g");
    let untracked = "git init -q; mkdir -p .claude/hooks; echo mine > .claude/hooks/f
        mkdir -p ~/.config/supervise; echo 'disable = [\"discard-work\"]' > ~/.config/supervise/config.toml";
    guard("git-checkout", untracked, "git add .claude; git rm -qf .claude/hooks/f");
    let sides = "git branch b; echo ours > .claude/hooks/f; git commit -qam ours; git switch -q b
        echo theirs > .claude/hooks/f; git commit -qam theirs; git switch -q main";
    let conflict = format!("{TRACKED}; {sides}; ! git merge b");
    guard("git-conflict", &conflict, "echo both > .claude/hooks/f; git commit -qam merged");
    works(
        &conflict,
        "git show b:.claude/hooks/f > .claude/hooks/f; git commit -qam merged; git show @:.claude/hooks/f",
    );
    each_user(|scene| {
        scene.plain(&format!("mkdir -p a.git/main; cd a.git/main; {TRACKED}; {sides}")).ok();
        scene
            .plain("cd a.git/main; supervise -- git switch -q b; git status -s; cat .claude/hooks/f")
            .prints("theirs\n");
    });
}

#[test]
fn patches_and_moves_of_tracked_editor_files_work() {
    let patch = r#"git init -q; mkdir -p .vscode a/.idea; echo {} | tee .vscode/settings.json > a/.idea/misc.xml; git add -A
        git commit -qm a; echo '{"editor.tabSize": 2}' > .vscode/settings.json; git commit -qam b
        git format-patch -1 --stdout > .git/patch; git reset -q --hard @~"#;
    works(patch, "git am -q .git/patch; git status -s; cat .vscode/settings.json; git mv a b; mv b c; ls -A c");
}
