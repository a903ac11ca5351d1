//! The built-in profiles hold, and a profile's paths read as people write them.

use std::cell::RefCell;
use std::path::Path;

use base::state::Places;
use supervise_profile::expand::Variables;
use supervise_profile::groups::{GROUPS, Hosts};
use supervise_profile::mirrors::OwnDirectories;
use supervise_profile::{Options, Profile, Setting, format};

/// In tests, loading a built-in profile runs its examples.
#[test]
fn every_built_in_rule_has_examples_and_they_hold() {
    let home = Path::new("/nonexistent/home");
    let places = Places { home: home.into(), machine: home.join("m"), config: home.join("c"), state: home.join("s") };
    let workspace = &home.join("work");
    let setting = Setting {
        places: &places,
        workspace,
        current_directory: workspace,
        temp: Path::new("/tmp/own"),
        program: None,
    };
    for (name, text) in supervise_profiles::all() {
        let document: format::Document = toml::from_str(text).unwrap();
        let rules = text.matches("\nid = ").count() - document.credential.len() - document.forge.len();
        assert_eq!(
            [text.matches("\nexamples = ").count(), text.matches("\ncounterexamples = ").count()],
            [rules; 2],
            "{name}"
        );
        assert!(!document.description.is_empty() && document.version.is_some(), "{name}");
        let options = match supervise_profiles::shield(name) {
            Some(_) => Options { shield: vec![name.to_owned()], ..Options::default() },
            None => Options { profile: Some(name.to_owned()), ..Options::default() },
        };
        let options = Options { example_inspector: Some(|| Box::new(inspect::InProcess)), ..options };
        Profile::load(&options, &setting).unwrap_or_else(|error| panic!("{error:#}"));
    }
}

#[test]
fn the_published_schema_is_that_of_the_format() {
    base::documents::assert_current("docs/profile.schema.json", &format::schema());
}

#[test]
fn every_group_is_made_of_hosts_with_a_port() {
    assert!(GROUPS.len() > 10);
    for name in GROUPS.keys() {
        let hosts: Hosts = format!("@{name}").parse().unwrap();
        assert!(hosts.patterns.iter().all(|pattern| pattern.to_string().contains(':')), "{name}");
    }
    assert!("@nmp".parse::<Hosts>().unwrap_err().contains("no group `@nmp`"));
}

fn pattern(text: &str) -> Result<Option<(String, String)>, String> {
    let variables = Variables {
        home: Path::new("/h[1]"),
        workspace: Path::new("/w"),
        temp: Path::new("/t"),
        current_directory: Path::new("/w/a_é😀"),
        repository: Path::new("/w"),
        own: &OwnDirectories::default(),
        direct: RefCell::default(),
        environment: &|name| (name == "SET").then(|| "/a*".into()),
    };
    let pattern = variables.pattern(text, true)?;
    Ok(pattern.map(|pattern| (pattern.base.to_str().unwrap().to_owned(), pattern.glob.unwrap_or_default())))
}

#[test]
fn paths_read_as_people_write_them() {
    for (text, base, glob) in [
        ("~", "/h[1]", ""),
        (" ~/données// ", "/h[1]/données", ""),
        ("$HOME/a/../b/**", "/h[1]/b", ""),
        ("${SET:-~/x}/*.rs", "/a*", "*.rs"),
        ("${UNSET:-~/x}/y", "/h[1]/x/y", ""),
        ("/p/${PWD|slug}", "/p/-w-a----", ""),
        ("./out", "/w/out", ""),
        ("secrets/", "/w", "**/secrets"),
        ("a/b*/c", "/w/a", "b*/c"),
        ("/price/$$5", "/price/$5", ""),
    ] {
        assert_eq!(pattern(text), Ok(Some((base.to_owned(), glob.to_owned()))), "{text}");
    }
    assert_eq!(pattern("${UNSET:-}/bin"), Ok(None));
}

#[test]
fn a_path_that_cannot_be_known_is_an_error() {
    for text in ["", "$UNSET/bin", "${SET", "~other/x"] {
        assert!(pattern(text).is_err(), "{text}");
    }
}
