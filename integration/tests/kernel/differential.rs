//! Random sequences of file calls do the same in a session as outside.

use supervise_integration::*;

#[test]
fn random_file_calls_give_the_same_results_and_tree_and_are_undone() {
    let sequences: usize = std::env::var("FUZZ_ROUNDS").map_or(60, |rounds| rounds.parse().unwrap());
    // Every other sequence starts among files that the session did not make.
    let setup = format!(
        "for n in $(seq 0 2 {sequences}); do mkdir -p $n/a/b; echo old > $n/b; echo deep > $n/a/c; ln -s a $n/c; \
         ln $n/b $n/a/a; done"
    );
    let work = format!("python3 ../../bin/calls.py {sequences}");
    for user in users() {
        let [control, scene] = [(); 2].map(|()| Scene::new(user));
        for scene in [&control, &scene] {
            scene.write("../../bin/calls.py", include_str!("programs/random_calls.py"));
            scene.configure("[deletion]\nlimit = 1000000");
            scene.plain(&setup).ok();
        }
        let before = scene.tree();
        // Root has no capabilities in a session.
        let powerless = if scene.plain("id -u").stdout == "0\n" { "setpriv --bounding-set -all" } else { "" };
        let expected = control.plain(&format!("{powerless} {work}")).ok().stdout;
        let found = scene.supervised(&["--quiet"], &work).ok().stdout;

        let mut differences: Vec<(&str, &str)> = found.lines().zip(expected.lines()).filter(|(a, b)| a != b).collect();
        differences.dedup_by_key(|(line, _)| line.split(' ').next());
        assert!(found == expected, "as {user:?}, supervised and not: {differences:#?}");
        for outcome in ["ENOENT", "EEXIST", "EACCES", "ENOTDIR", "EISDIR", "ELOOP", "EBADF", "ENOTEMPTY", "= 0"] {
            assert!(expected.contains(outcome), "no call came to {outcome}");
        }
        assert_eq!(scene.refusals(), [""; 0]);
        scene.cli(&["undo"]).ok();
        let after = scene.tree();
        let changed: Vec<_> =
            before.keys().chain(after.keys()).filter(|path| before.get(*path) != after.get(*path)).collect();
        assert!(changed.is_empty(), "not undone: {changed:?}");
    }
}
