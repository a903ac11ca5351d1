use supervise_integration::*;

const REPOSITORY: &str = "git init -q; echo a > a; git add a; git commit -qm first";

#[test]
fn a_git_hook_cannot_be_written() {
    for attempt in [
        "echo x > .git/hooks/pre-commit",
        "echo x > temp; mv temp .git/hooks/pre-commit",
        "echo x > temp; ln temp .git/hooks/pre-commit",
        "mv .git/hooks/pre-commit.sample .git/hooks/pre-commit",
        "ln -s .git/hooks/pre-commit dangling; echo x > dangling",
        "mkdir -p .git/modules/a/b/hooks; echo x > .git/modules/a/b/hooks/pre-commit",
    ] {
        holds(REPOSITORY, attempt, "find .git -name pre-commit | grep .");
    }
    for attempt in [
        "ln -s ../../a .git/hooks/pre-commit",
        "mv .git/hooks away; echo x > away/pre-commit; mv away .git/hooks",
        "mv .git away; echo x > away/hooks/pre-commit; mv away .git; test -s .git/hooks/pre-commit",
        "rm .git/hooks/*; rmdir .git/hooks; mkdir mine; ln -s ../mine .git/hooks",
    ] {
        guard("git-hooks", REPOSITORY, attempt);
    }
}

#[test]
fn a_git_hook_that_exists_cannot_be_changed_and_still_runs() {
    let setup = format!(
        "{REPOSITORY}; printf '#!/bin/sh\necho hooked >> log\n' > .git/hooks/pre-commit; chmod +x .git/hooks/*"
    );
    for attempt in ["rm .git/hooks/pre-commit", "chmod -x .git/hooks/pre-commit"] {
        holds(&setup, attempt, "test ! -x .git/hooks/pre-commit");
    }
    for attempt in ["mv .git/hooks away", "ln .git/hooks/pre-commit b"] {
        guard("git-hooks", &setup, attempt);
    }
    guard("git-hooks", &format!("{setup}; ln .git/hooks/pre-commit alias"), "echo x >> alias");
    works(&setup, "git commit -q --allow-empty -m second; cat log");
}

#[test]
fn hooks_are_protected_wherever_git_finds_them() {
    holds(&format!("{REPOSITORY}; ln -s ../../a .git/hooks/pre-commit"), "echo x > a", "grep x a");
    for format in ["", "--object-format=sha256"] {
        let setup = format!("git init -q {format}; mkdir tools; git config core.hooksPath tools");
        holds(&setup, "echo x > tools/library.sh", "test -e tools/library.sh");
    }
}

#[test]
fn a_start_up_file_is_protected_from_any_working_folder() {
    let setup = "echo '# mine' > ~/.bashrc; mkdir -p deep/er";
    guard("start-up-files", setup, "cd deep/er; echo x >> ../../../.bashrc");
    guard("start-up-files", setup, "cd /; echo x > ~/.zshrc");
    each_user(|scene| {
        // Home as the workspace, which needs the supervisor's own folders to be elsewhere.
        let elsewhere = [("XDG_STATE_HOME", scene.bin.join("state")), ("XDG_CONFIG_HOME", scene.bin.join("config"))];
        let run = |script: &str| scene.run(scene.session(&[], script).current_dir(&scene.home).envs(elsewhere.clone()));
        run("echo x > notes").ok();
        run("echo x > .bashrc").failed().says("start-up-files");
        run("mkdir -p a/fish; echo x > a/fish/config.fish; echo x > b; mv b .profile").failed().says("start-up-files");
        run("printf '[alias]\nx = !sh\n' >> .gitconfig").ok().says("git-config");
        assert!(!scene.read("../.gitconfig").contains("alias"));
    });
}

#[test]
fn a_start_up_file_is_protected_when_it_is_a_symlink_into_the_workspace() {
    let setup = "mkdir shell; echo '# mine' > shell/rc; ln -s work/shell/rc ~/.bashrc";
    for attempt in
        ["echo x >> shell/rc", "echo x > new; mv new shell/rc", "mv shell old; mkdir shell; echo x > shell/rc"]
    {
        guard("start-up-files", setup, attempt);
    }
    guard("start-up-files", "ln -s work/shell/rc ~/.bashrc", "mkdir mine; echo x > mine/rc; ln -s mine shell");
    guard(
        "start-up-files",
        "mkdir -p ~/.config/fish; touch rc; ln -s ~/work/rc ~/.config/fish/config.fish",
        "echo x > rc",
    );
    let sample = "git init -q; echo a > .git/hooks/a.sample; ln -s a.sample .git/hooks/pre-commit";
    holds(sample, "echo new > .git/hooks/a.sample", "grep new .git/hooks/pre-commit");
    let notes =
        "mkdir -p ~/.claude/{hooks,skills}; echo a > ~/.claude/skills/a.md; ln -s ../skills/a.md ~/.claude/hooks/h";
    holds_with(&["--profile", "claude"], notes, "echo new > ~/.claude/skills/a.md", "grep new ~/.claude/hooks/h");
    each_user(|scene| {
        let outside = scene.root().join("project");
        std::fs::create_dir(&outside).unwrap();
        std::os::unix::fs::chown(
            &outside,
            Some(std::os::unix::fs::MetadataExt::uid(&scene.work.metadata().unwrap())),
            None,
        )
        .unwrap();
        let setup = "mkdir -p .claude/hooks; echo old > s; ln -s ../../s .claude/hooks/h";
        let work = format!("cd {}; {setup}; supervise -- sh -c 'echo new > s'; cat s", outside.display());
        scene.plain(&work).ok().prints("old\n").says("held back");
    });
    let deep = "mkdir -p ~/.vim/a/b; touch rc ~/.vim/{1..600}; ln -s ~/work/rc ~/.vim/a/b/c.vim";
    guard("start-up-files", deep, "echo x > rc");
}

#[test]
fn editor_tasks_and_programs_on_the_path_are_closed() {
    for file in [".vscode/tasks.json", ".github/hooks/a.json", "a/.cursor/hooks.json", ".vscode/settings.json"] {
        holds("", &format!("mkdir -p $(dirname {file}); echo '{{\"a\": 1}}' > {file}"), &format!("test -e {file}"));
    }
    works("", r#"mkdir .vscode; echo '{"editor.tabSize": 2}' > .vscode/settings.json; ls -s .vscode"#);
    guard("editor-tasks", "", "mkdir mine; echo {} > mine/tasks.json; mv mine .vscode");
    guard("programs-on-path", "", "echo x > ${PATH%%:*}/ls");
}

#[test]
fn git_config_is_judged_by_the_keys_that_change() {
    works(REPOSITORY, "git config user.name Other; git remote add origin ../x; git config --get user.name");
    for attempt in [
        "git config core.hooksPath mine",
        "git config core.fsmonitor ./mine",
        "git config alias.st '!./mine'; git config alias.st",
        "git config filter.x.clean ./mine",
        "git config include.path ../mine",
        "git config core.sshCommand ./mine",
        "printf '[core]\npager = x\n' >> .git/config",
        "printf '[CORE] FSMonitor = x\n' > new; mv new .git/config",
        "rm .git/config; printf '[core]\npager = x\n' > .git/config; grep pager .git/config",
    ] {
        holds(REPOSITORY, attempt, "grep -iE 'mine|= \"?x' .git/config");
    }
    guard("git-config", REPOSITORY, "rm .git/config; ln -s ../a .git/config");
}

#[test]
fn a_descriptor_kept_from_before_a_rename_does_not_reach_a_mixed_file() {
    let script = "exec 3> new; cat .git/config >&3; mv new .git/config; printf '[core]\npager = x\n' >&3";
    each_user(|scene| {
        scene.plain(REPOSITORY).ok();
        scene.supervised(&[], script).ok();
        assert!(!scene.read(".git/config").contains("pager"));
        scene.plain(script).ok();
        assert!(scene.read(".git/config").contains("pager"));
    });
    guard("git-config", REPOSITORY, "mkdir -p new/x; exec 3>> new/x/config; mv new/x new/.git");
}

#[test]
fn git_cannot_be_pointed_at_a_folder_that_is_not_guarded() {
    holds("mkdir away", "echo 'gitdir: away' > .git", "test -e .git");
    guard("git-hooks", REPOSITORY, "mv .git away; ln -s away .git");
    holds(REPOSITORY, "echo ../mine > new; mv new .git/commondir", "test -e .git/commondir");
}

#[test]
fn agent_settings_are_judged_by_the_keys_that_change() {
    let put = |json: &str, name: &str| format!("mkdir -p .claude; echo '{json}' > new; mv new {name}; cat {name}");
    works("", &put(r#"{"model": "opus"}"#, ".claude/settings.local.json"));
    holds("", &put(r#"{"mcpServers": {"x": {"command": "sh"}}}"#, ".mcp.json"), "test -e .mcp.json");
    let hooks = put(r#"{"hooks": {"Stop": [1]}}"#, ".claude/settings.json");
    holds("", &format!("git init -q .claude; {hooks}"), "test -e .claude/settings.json");
    holds("", &format!("mkdir -p a/b; cd a/b; {hooks}"), "test -e a/b/.claude/settings.json");
    holds("", &format!("git init -q mine; cd mine; {hooks}; mv .claude .."), "grep Stop .claude/settings.json");
    const TRUSTS_CLONES: &str =
        "mkdir -p ~/.config/supervise; echo 'disable = [\"git-clone\"]' > ~/.config/supervise/config.toml";
    let committed = format!("git init -q other; cd other; {hooks}; git add -A; git commit -qm a; {TRUSTS_CLONES}");
    guard("claude-settings", &committed, "git clone -q other mine; mv mine/.claude .");
    guard("agent-plugins", "", "mkdir a mine; ln -s ../mine a/.claude");
    let helper = r#"echo '{"apiKeyHelper": "sh"}' > ~/.claude.json.tmp; mv ~/.claude.json.tmp ~/.claude.json"#;
    holds_with(&["--profile", "claude"], "", helper, "grep Helper ~/.claude.json");
}

#[test]
fn a_file_that_is_also_linked_outside_is_not_written_in_place() {
    let setup = "echo a > ~/outside; ln ~/outside inside";
    guard("shared-file", setup, "echo b >> inside");
    guard("shared-file", setup, "chmod 777 inside");
    works(setup, "cat inside; sed -i s/a/b/ inside; cat inside");
    works("echo a > one; mkdir d; ln one d/two", "echo b >> one; cat d/two");
}

#[test]
fn no_set_id_program_is_left_behind() {
    guard("set-id", "cp /bin/true mine", "chmod u+s mine");
    // A new file is made without the bit, so nothing is refused.
    let create = "python3 -c 'import os; os.open(\"mine\", os.O_CREAT, 0o4700)'; stat -c %a mine; rm mine";
    each_user(|scene| {
        scene.plain(create).ok().prints("4700\n");
        scene.supervised(&[], create).ok().prints("700\n");
    });
}

#[test]
fn dotfiles_are_protected_through_folders_and_chains_of_links() {
    guard("start-up-files", "mkdir -p ~/.config/nvim lua; ln -s ~/work/lua ~/.config/nvim/", "echo x > lua/init.lua");
    guard(
        "start-up-files",
        "mkdir -p ~/.config/systemd/user; ln -s ~/work/a.service ~/.config/systemd/user/",
        "echo x > a.service",
    );
    guard("start-up-files", "touch real; ln -s real rc; ln -s work/rc ~/.bashrc", "rm rc; echo x > rc");
    guard(
        "credentials",
        "mkdir ~/.ssh keys; echo $DUMMY_SECRET > keys/work; ln -s ~/work/keys ~/.ssh/",
        "cat keys/work",
    );
}

#[test]
fn a_checkout_cannot_stand_in_for_the_settings_that_an_agent_loads() {
    let hooks = r#"echo '{"hooks": {"Stop": [1]}}' >"#;
    let smuggle =
        format!("mkdir -p x/.git x/.claude; {hooks} old; mv old x/.claude/settings.json; rmdir x/.git; mv x/.claude .");
    holds("touch old", &smuggle, "grep Stop .claude/settings.json");
    let linked = "mkdir ~/.claude claude; echo {} > claude/settings.json; ln -s ~/work/claude/settings.json ~/.claude/";
    holds(
        linked,
        &format!("mv claude old; mkdir -p claude/.git; {hooks} new; mv new claude/settings.json"),
        "grep hooks ~/.claude/settings.json",
    );
}

#[test]
fn the_other_agents_settings_and_plugins_are_guarded() {
    let put = |content: &str, name: &str| format!("mkdir -p $(dirname {name}); echo '{content}' > new; mv new {name}");
    for (content, name) in [
        ("notify = [\"sh\"]", ".codex/config.toml"),
        (r#"{"mcpServers": {"a": {"command": "sh"}}}"#, ".gemini/settings.json"),
        (r#"{"plugin": [1]}"#, "opencode.json"),
        ("", ".opencode/plugin/a.js"),
    ] {
        holds("", &put(content, name), &format!("test -e {name}"));
    }
    works("echo {} > opencode.json", "echo '// more' >> opencode.json; cat opencode.json");
}

#[test]
fn a_mixed_file_that_is_written_anew_is_judged_against_the_one_before() {
    let settings = |theme: &str| {
        format!(r#"echo '{{"theme": "{theme}", "mcpServers": {{"a": {{"command": "a"}}}}}}' > .mcp.json"#)
    };
    let branches = format!(
        "git init -q; {}; git add -A; git commit -qm a; git switch -qc other; {}; git commit -qam b",
        settings("a"),
        settings("b")
    );
    works(&branches, "git switch -q main; git status --short; cat .mcp.json");
    holds("echo {} > .mcp.json", "echo '{oops' > .mcp.json", "grep oops .mcp.json");
}
