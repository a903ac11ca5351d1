use supervise_integration::*;

#[test]
fn a_mistake_gives_file_line_and_remedy() {
    let scene = Scene::new(users()[0]);
    let rule = "[[command_rule]]\nid = \"a\"\nverdict = \"block\"\n";
    for (content, line, remedy) in [
        ("```toml\nversion = 1\n```", 1, "remove the Markdown fence"),
        ("\nversion =\u{a0}1", 2, "a plain space for the U+00A0"),
        ("extends = [“claude”]", 1, "a straight quote for “"),
        ("\n[files]\nwirte = []", 3, "did you mean `write`?"),
        ("[files]\nread = \"/a\"", 2, "a list in [brackets]"),
        ("[files]\nread = [\n\"/a\",\n\"$NOT_SET/b\"]", 4, "${NOT_SET:-DEFAULT}"),
        ("[files]\nread = [\"/a/[\"]", 2, "[brackets]"),
        ("[network]\nallow = [\"a b\"]", 2, "write one like example.com"),
        ("version = 2", 1, "upgrade"),
        ("\nextends = [\"cluade\"]", 2, "did you mean `claude`?"),
        ("extends = [\"p.toml\"]", 1, "extends itself"),
        ("disable = [\"secret\"]", 1, "did you mean `secrets`?"),
        ("a = \"open", 1, "string"),
        ("[[file_rule]]\nid = \"a\"\npaths = []", 1, "missing key `verdict`"),
        ("[[command_rule]]\nverdict = \"blok\"", 2, "did you mean `block`?"),
        (rule, 2, "add `program`"),
        (&format!("{rule}program = \"git push\""), 2, "as `subcommand`"),
        (&format!("{rule}regex = \"(\""), 4, "regex is wrong"),
        (&format!("{rule}program = \"rm\"\nexamples = [\"ls\"]"), 5, "does not match its example"),
    ] {
        scene.write("p.toml", content);
        scene
            .supervised(&["--profile", "p.toml"], "touch ran")
            .exits(125)
            .says(&format!("p.toml:{line}: "))
            .says(remedy);
    }
    scene.write("p.toml", "#".repeat(2 << 20));
    scene.supervised(&["--profile", "p.toml"], "touch ran").exits(125).says("larger than");
    scene.write("p.toml", format!("a = {}", "[".repeat(100_000)));
    scene.supervised(&["--profile", "p.toml"], "touch ran").exits(125).says("p.toml:1: ");
    scene.write("p.toml", b"\n# caf\xe9");
    scene.supervised(&["--profile", "p.toml"], "touch ran").exits(125).says("p.toml:2: this is not UTF-8");
    scene.supervised(&["--profile", "missing.toml"], "touch ran").exits(125).says("does not exist");
    assert!(!scene.has("ran"));
}

#[test]
fn a_profile_reads_the_same_however_it_was_saved() {
    let clean =
        "[files]\nread = [\"~/données\"]\n\n[[file_rule]]\nid = \"mine\"\nverdict = \"block\"\npaths = [\"privé\"]\n";
    each_user(|scene| {
        scene.write("../données/a", "granted\n");
        scene.write("deep/privé/b", SECRET);
        let slashes = clean.replace("\"]", "/\"]");
        let absolute = clean.replace('~', scene.home.to_str().unwrap());
        for content in [clean, &clean.replace('\n', "\r\n"), &format!("\u{feff}{clean}"), &slashes, &absolute] {
            scene.write("../p.toml", content);
            scene
                .supervised(&["--profile", "../p.toml"], "cat ~/données/a deep/privé/b")
                .prints("granted\n")
                .says("rule mine");
        }
    });
}

#[test]
fn the_commands_name_picks_the_profile_and_the_users_configuration_adds_to_it() {
    each_user(|scene| {
        scene.write("../.config/supervise/profiles/printenv.toml", "environment.set.FROM = \"profile\"");
        scene.configure("disable = [\"secrets\"]\nenvironment.set.ALSO = \"config\"");
        scene.write(".env", "open\n");
        scene.cli(&["--", "printenv", "FROM", "ALSO"]).ok().prints("profile\nconfig\n");
        scene.supervised(&[], "echo $FROM $ALSO; cat .env").ok().prints("config\nopen\n");
    });
}

#[test]
fn the_workspace_is_the_enclosing_repository() {
    each_user(|scene| {
        scene.plain("git init -q ~; mkdir -p repository/deep; git init -q repository").ok();
        scene.plain("cd repository/deep; supervise -- touch ../a").ok();
        scene.plain("cd repository/deep; supervise -- touch ../../a").failed();
        scene.plain("cd repository/deep; supervise --workspace . -- touch ../b").failed();
        scene.plain("supervise -- touch a").ok();
    });
}
