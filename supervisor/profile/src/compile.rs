//! Merges the profiles' grants and settings, and then the command-line flags, into one policy.

use std::cell::RefCell;
use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use anyhow::ensure;
use base::repository::Layout;
use base::{files, paths, text};
use bstr::ByteSlice;
use policy::Layer;
use policy::commands::DANGEROUS_WORD;
use policy::debug::DEBUG;
use policy::deletion::MASS_DELETION;
use policy::files::{FilePolicy, TEMP_SUFFIXES};
use policy::hosts::HostPattern;
use policy::mixed::CLONE;
use policy::path_set::{PathSet, Pattern};
use policy::secrets::IN_REQUEST;
use policy::tools::SECRET_IN_CALL;
use wildmatch::WildMatch;

use super::expand::Variables;
use super::format::Text;
use super::groups::Hosts;
use super::mirrors::{self, OwnDirectories};
use super::source::{MAX_SIZE, SERVER_PROFILE, Source};
use super::{
    Options, Profile, Setting, approval, credentials, groups, identity, named_programs, registries, rules, surroundings,
};

/// Reads the values of one profile, and reports a mistake at its line.
pub struct Reader<'a> {
    pub source: &'a Source,
    pub variables: &'a Variables<'a>,
    pub checks_built_in: bool,
}

impl Reader<'_> {
    /// Whether this profile's regexes and examples are checked. Built-in profiles are checked only in tests, to keep
    /// startup fast.
    pub fn is_checked(&self) -> bool {
        self.source.file.is_some() || self.checks_built_in
    }

    pub fn pattern(&self, text: &Text, by_name: bool) -> anyhow::Result<Option<Pattern>> {
        self.variables.pattern(text, by_name).map_err(|error| self.source.error(text, error))
    }

    pub fn text(&self, text: &Text) -> anyhow::Result<Option<Vec<u8>>> {
        self.variables.text(text).map_err(|error| self.source.error(text, error))
    }

    pub fn add(&self, set: &mut PathSet, pattern: Pattern, text: &Text) -> anyhow::Result<()> {
        set.add(pattern).map_err(|error| {
            self.source.error(text, format!("{}; put a wildcard in [brackets] to mean the character", error.kind()))
        })
    }

    /// Adds a pattern both as written and with the symlinks in its fixed part resolved.
    pub fn add_with_real(&self, set: &mut PathSet, pattern: Pattern, text: &Text, grants: bool) -> anyhow::Result<()> {
        if self.variables.direct.borrow().contains(&pattern.base) {
            return self.add(set, pattern, text);
        }
        let base = match grants {
            true => real_grant(&pattern.base, self.variables.workspace),
            false => files::real(&pattern.base),
        };
        // The symlinks on the way are protected too, because replacing one would redirect the protected path.
        let is_linked: bool = base.as_os_str() != pattern.base.as_os_str();
        // A grant does not follow every symlink, so only a rule's path is known to be direct now.
        self.variables.direct.borrow_mut().extend((!grants && !is_linked).then(|| base.clone()));
        if !grants && pattern.glob.is_none() && is_linked {
            files::links_on_the_way(&pattern.base).into_iter().for_each(|link| set.add_link(link));
        }
        let is_linked: bool = is_linked && (grants || !policy::files::is_kernels(&base));
        if is_linked && !grants && pattern.glob.is_none() && paths::within(&pattern.base, self.variables.workspace) {
            set.add_target(base, &pattern.base);
        } else if is_linked {
            self.add(set, Pattern { base, ..pattern.clone() }, text)?;
        }
        self.add(set, pattern, text)
    }

    pub fn grant(&self, set: &mut PathSet, texts: &[Text]) -> anyhow::Result<()> {
        for text in texts {
            if let Some(pattern) = self.pattern(text, false)? {
                self.add_with_real(set, pattern, text, true)?;
            }
        }
        Ok(())
    }

    /// Adds the paths of a rule to `set`. A name without a slash matches in any directory.
    pub fn named(&self, mut set: PathSet, texts: &[Text], grants: bool) -> anyhow::Result<PathSet> {
        for text in texts {
            if let Some(pattern) = self.pattern(text, true)? {
                self.add_with_real(&mut set, pattern, text, grants)?;
            }
        }
        Ok(set)
    }

    pub fn fixed_paths(&self, texts: &[Text]) -> anyhow::Result<Vec<PathBuf>> {
        let patterns = texts.iter().filter_map(|text| self.pattern(text, false).transpose());
        patterns
            .map(|found| found.map(|pattern| pattern.glob.is_none().then_some(pattern.base)))
            .filter_map(Result::transpose)
            .collect()
    }

    /// Whether the arguments that this profile adds are meant for `program`.
    pub fn is_for(&self, program: Option<&Path>) -> bool {
        let wanted = self.source.document.launch.program.as_ref();
        wanted.is_none_or(|name| program.is_some_and(|program| paths::name(program) == name.as_bytes()))
    }

    /// Whether one of the named files contains `text`. It is also true if `names` is empty.
    pub fn finds(&self, names: &[Text], text: &str) -> anyhow::Result<bool> {
        let has_text =
            |file: &PathBuf| files::read_small(file, MAX_SIZE).is_ok_and(|content| content.contains_str(text));
        Ok(names.is_empty() || self.fixed_paths(names)?.iter().any(has_text))
    }

    pub fn hosts(&self, texts: &[Text]) -> anyhow::Result<Vec<HostPattern>> {
        let mut hosts = Vec::new();
        for text in texts {
            if let Some(host) = self.text(text)? {
                let named = |error: String| self.source.error(text, format!("in \"{}\": {error}", **text));
                hosts.extend(String::from_utf8_lossy(&host).parse::<Hosts>().map_err(named)?.patterns);
            }
        }
        Ok(hosts)
    }
}

/// Resolves a granted path. Symlinks in the workspace are not followed, because they could redirect the grant.
pub fn real_grant(path: &Path, workspace: &Path) -> PathBuf {
    files::real_through(path, &|link| !paths::within(link, workspace))
}

pub fn compile(sources: &[Source], options: &Options, setting: &Setting<'_>) -> anyhow::Result<Profile> {
    let own: OwnDirectories = OwnDirectories::of(options, setting);
    let in_copy =
        options.origin.as_ref().map(|origin| paths::below(setting.current_directory, origin).unwrap_or_default());
    let current_directory: PathBuf =
        in_copy.map_or(setting.current_directory.to_owned(), |it| paths::join(setting.workspace, it));
    let layout: Option<Layout> =
        Layout::around(setting.workspace).filter(|it| it.is_linked_to(setting.workspace, None));
    let variables = Variables {
        current_directory: &current_directory,
        repository: layout.as_ref().and_then(|layout| layout.common.parent()).unwrap_or(setting.workspace),
        own: &own,
        direct: RefCell::new([setting.workspace, setting.temp, &own.cache].map(Path::to_owned).into_iter().collect()),
        home: &setting.places.home,
        workspace: setting.workspace,
        temp: setting.temp,
        environment: &|name| std::env::var_os(name),
    };
    let readers: Vec<Reader<'_>> = sources
        .iter()
        .map(|source| Reader { source, variables: &variables, checks_built_in: options.example_inspector.is_some() })
        .collect();
    let mut profile = Profile::default();
    profile.policy.files.workspace = setting.workspace.to_owned();
    profile.policy.files.write.add_tree(setting.workspace.to_owned());
    profile.policy.files.state.add_tree(setting.temp.to_owned());
    profile.policy.files.temp = setting.temp.to_owned();
    profile.policy.files.home = setting.places.home.clone();
    profile.policy.files.cache = own.cache.clone();
    profile.policy.files.data = own.data.clone();
    let disabled = rules::Disabled::of(&readers)?;
    profile.rule_ids = rules::add_all(&mut profile.policy, &readers, &disabled)?;
    profile.git = surroundings::add(&mut profile.policy.files, setting)?;
    for reader in &readers {
        let (source, words) = (reader.source, &mut profile.policy.commands.dangerous_words);
        words.extend(source.document.commands.dangerous_words.iter().map(|word| word.trim().to_owned()));
        profile.audit.push((source.layer, source.document.audit.clone()));
        profile.sources.push((source.name.clone(), source.layer));
        if source.layer != Layer::Untrusted {
            // An MCP server gets no variable that it does not need, and no cache that other programs run code from.
            let is_lean = options.is_server && source.layer == Layer::BuiltIn && source.name != SERVER_PROFILE;
            add_grants(&mut profile, reader, is_lean && source.name != "base")?;
            add_command_settings(&mut profile, reader)?;
            add_launch_settings(&mut profile, reader, setting.program, is_lean)?;
            for written in source.document.credential.iter().filter(|written| !disabled.names(&written.id)) {
                credentials::add(&mut profile, reader, written, options, setting.program)?;
            }
        }
    }
    let trusted = sources.iter().filter(|source| source.layer != Layer::Untrusted);
    grant_above(&mut profile.policy.files, &trusted.flat_map(|it| &it.document.files.above).collect::<Vec<&String>>());
    profile.policy.network.reviews_secrets = !disabled.has(&IN_REQUEST)?;
    profile.policy.tools.reviews_secrets = !disabled.has(&SECRET_IN_CALL)?;
    profile.policy.allows_debugging = options.allow_debug || disabled.has(&DEBUG)?;
    profile.policy.files.trusts_clones = disabled.has(&CLONE)?;
    if disabled.has(&DANGEROUS_WORD)? {
        profile.policy.commands.dangerous_words.clear();
    }
    if disabled.has(&MASS_DELETION)? {
        profile.policy.deletion.limit = None;
    }
    add_flags(&mut profile, options, setting.current_directory)?;
    for reader in readers.iter().rev().filter(|reader| reader.source.layer != Layer::Untrusted) {
        reader
            .source
            .document
            .mirror
            .iter()
            .try_for_each(|written| mirrors::add(&mut profile, reader, written, options))?;
    }
    profile.own = own.clone();
    identity::add(&mut profile, &readers, &disabled, options)?;
    super::ceiling::add(&mut profile, &readers, options, setting)?;
    credentials::add_notices(&mut profile, &readers);
    ensure!(
        !profile.policy.network.udp || !profile.policy.network.rules.iter().any(|(rule, _)| rule.locked),
        "the machine's policy locks a rule about hosts, which would not hold for UDP; do not allow UDP"
    );
    profile.policy.secrets = credentials::scanner(&profile);
    surroundings::protect(&mut profile.policy.files, sources, setting)?;
    if !options.is_nested {
        super::links::protect_targets(&mut profile.policy.files)?;
    }
    profile.policy.hints.groups = groups::smallest();
    named_programs::add(&mut profile, &readers)?;
    registries::add(&mut profile, &readers)?;
    if options.is_server && !options.is_nested {
        registries::keep_offline(&mut profile);
    }
    profile.server_lists = super::servers::lists(&readers)?;
    approval::compile(&mut profile, &readers)?;
    readers
        .iter()
        .filter(|reader| reader.is_checked())
        .try_for_each(|reader| reader.check_examples(&profile.policy, options.example_inspector))?;
    Ok(profile)
}

/// Grants the files with one of these `names` in the directories above the workspace.
fn grant_above(files: &mut FilePolicy, names: &[&String]) {
    for directory in files.workspace.ancestors().skip(1) {
        // One listing costs less than a hundred lookups. A directory may allow lookups and no listing.
        let listed: nix::Result<Vec<files::Entry>> = files::list(directory);
        let is_listed = |name: &str| {
            name.contains('/')
                || listed
                    .as_ref()
                    .map_or(true, |all| all.iter().any(|entry| paths::name(&entry.path) == name.as_bytes()))
        };
        let present = names.iter().filter(|name| is_listed(name)).map(|name| directory.join(name));
        // Dotfile managers put symlinks in the home. One in another directory may come from a session or a stranger.
        let is_in_home = |link: &Path| link.parent() == Some(&files.home);
        present
            .filter(|path| path.is_file())
            .for_each(|path| files.read.add_tree(files::real_through(&path, &is_in_home)));
    }
}

fn add_grants(profile: &mut Profile, reader: &Reader<'_>, without_caches: bool) -> anyhow::Result<()> {
    let document = &reader.source.document;
    let (granted, files) = (&document.files, &mut profile.policy.files);
    reader.grant(&mut files.read, &granted.read)?;
    let mut system = PathSet::default();
    reader.grant(&mut system, &granted.system)?;
    files.read.add_all_of(&system);
    files.system.add_all_of(&system);
    reader.grant(&mut files.write, &granted.write)?;
    for link in reader.fixed_paths(&granted.write)?.iter().filter(|path| path.is_symlink()) {
        temporary_names(&real_grant(link, reader.variables.workspace)).map_or(Ok(()), |it| files.write.add(it))?;
    }
    files.sibling_makers.extend(rules::wildcards(&granted.sibling_makers));
    files.module_markers.extend(rules::wildcards(&granted.module_markers));
    files.reserved_siblings.extend(rules::wildcards(&granted.reserved_siblings));
    files.compare_inodes.extend(rules::wildcards(&granted.compare_inodes));
    let (state, create) = if without_caches { (&vec![], &vec![]) } else { (&granted.state, &granted.create) };
    reader.grant(&mut files.state, state)?;
    files.quiet = reader.named(std::mem::take(&mut files.quiet).exact(), &granted.quiet, false)?;
    if reader.source.layer != Layer::BuiltIn {
        for (texts, writing) in [(&granted.read, false), (&granted.write, true), (&granted.state, true)] {
            for path in reader.fixed_paths(texts)? {
                waive_rules_for(files, &path, writing, reader.source.layer)?;
                waive_rules_for(files, &real_grant(&path, reader.variables.workspace), writing, reader.source.layer)?;
            }
        }
    }
    profile.roots_variables.extend(document.network.roots_variables.iter().map(|name| (name.clone(), false)));
    profile.roots_variables.extend(document.network.extra_roots_variables.iter().map(|name| (name.clone(), true)));
    profile.policy.hints.shared =
        reader.named(std::mem::take(&mut profile.policy.hints.shared).exact(), &granted.shared, false)?;
    profile.watched.extend(reader.fixed_paths(&granted.watched)?);
    profile.create.extend(reader.fixed_paths(create)?);
    profile.notable = reader.named(std::mem::take(&mut profile.notable), &granted.notable, false)?;

    let network = &mut profile.policy.network;
    network.hosts.extend(reader.hosts(&document.network.allow)?);
    network.quiet.extend(reader.hosts(&document.network.quiet)?);
    for text in &document.network.sockets {
        network.sockets.extend(reader.text(text)?.map(|name| socket(&name, reader.variables.workspace)));
    }

    network.background.extend(reader.hosts(&document.network.background)?);
    network.listen.extend(&document.network.listen);
    network.udp |= document.network.udp;
    network.asks |= document.network.ask == Some(true);
    profile.never_asks |= document.network.ask == Some(false);
    network.inert_udp.extend(rules::wildcards(&document.network.inert_udp));

    let files = [("read", &granted.system), ("read", &granted.read), ("write", &granted.write), ("state", state)];
    for (kind, texts) in
        files.into_iter().chain([("host", &document.network.allow), ("socket", &document.network.sockets)])
    {
        profile.grants.extend(texts.iter().map(|text| (kind, text.to_string(), reader.source.layer)));
    }
    Ok(())
}

fn add_command_settings(Profile { policy, notices, .. }: &mut Profile, reader: &Reader<'_>) -> anyhow::Result<()> {
    let (document, commands, deletion) = (&reader.source.document, &mut policy.commands, &mut policy.deletion);
    // `value_flags` and `disposable` change how every rule reads a command, so they could weaken a locked rule.
    let is_free = reader.source.layer <= Layer::Machine || !commands.rules.iter().any(|(rule, _)| rule.locked);
    let has_either = !document.value_flags.is_empty() || !document.deletion.disposable.is_empty();
    if has_either && !is_free {
        notices.push(format!(
            "{}: `value_flags` and `deletion.disposable` are ignored, since the machine locks a command rule",
            reader.source.name
        ));
    }
    for (program, flags) in document.value_flags.iter().filter(|_| is_free) {
        commands.value_flags.entry(program.clone()).or_default().extend(flags.iter().cloned());
    }
    commands.sandbox_paths =
        reader.named(std::mem::take(&mut commands.sandbox_paths), &document.commands.sandbox_paths, true)?;
    commands.text_programs.extend(rules::wildcards(&document.commands.text_programs));
    let name: &str = &reader.source.name;
    for launcher in &document.commands.launchers {
        if let Some(mistake) = launcher.mistake() {
            anyhow::bail!("{name}: the launcher {:?}: {mistake}", launcher.program);
        }
    }
    anyhow::ensure!(
        !document.commands.wrappers.iter().any(|wrapper| wrapper.matches_anything()),
        "{name}: a wrapper would match any text; give it some in `after` or `before`"
    );
    commands.launchers.extend(document.commands.launchers.iter().cloned());
    commands.wrappers.extend(document.commands.wrappers.iter().cloned());
    deletion.limit = document.deletion.limit.or(deletion.limit);
    deletion.disposable = reader.named(
        std::mem::take(&mut deletion.disposable),
        if is_free { &document.deletion.disposable } else { &[] },
        true,
    )?;
    deletion.cleaners.extend(rules::wildcards(&document.deletion.cleaners));
    Ok(())
}

fn add_launch_settings(
    profile: &mut Profile,
    reader: &Reader<'_>,
    program: Option<&Path>,
    is_lean: bool,
) -> anyhow::Result<()> {
    let document = &reader.source.document;
    for name in document.environment.pass.iter().filter(|_| !is_lean) {
        let is_broad: bool = reader.source.layer == Layer::BuiltIn && name.contains('*');
        if is_broad { &mut profile.pass_unless_secret } else { &mut profile.pass }.push(WildMatch::new(name));
    }
    profile.pass_if_plain.extend(rules::wildcards(if is_lean { &[] } else { &document.environment.pass_if_plain }));
    profile.quiet_variables.extend(rules::wildcards(&document.environment.quiet));
    for (name, text) in &document.environment.set {
        profile.set.extend(reader.text(text)?.map(|value| (name.into(), OsString::from_vec(value))));
    }
    for (name, text) in &document.environment.fallback {
        if std::env::var_os(name).is_none()
            && reader.pattern(text, false)?.is_some_and(|directory| !directory.base.exists())
        {
            profile.set.insert(name.into(), reader.variables.temp.join(name.to_lowercase()).into());
        }
    }
    profile.rebuildable.extend(document.undo.rebuildable.clone());
    profile.first_entries.extend(document.undo.first_entries.clone());
    profile.environments.extend(document.undo.environments.clone());
    let irreplaceable = &mut profile.policy.files.irreplaceable;
    irreplaceable.packages.extend(document.undo.packages.iter().cloned());
    irreplaceable.records = reader.named(std::mem::take(&mut irreplaceable.records), &document.undo.records, true)?;
    let unmarked = profile.rebuildable.iter().filter(|(_, markers)| markers.is_empty());
    profile.policy.files.unsearched = unmarked.map(|(name, _)| name.clone()).collect();
    let launch = &document.launch;
    if !reader.is_for(program) {
        return Ok(());
    }
    profile.dropped.extend(launch.drop.iter().cloned());
    profile.granting.extend(launch.grant.iter().cloned());
    profile.merged.extend(launch.merge.clone());
    if reader.finds(&launch.if_files, &launch.if_text)? {
        profile.arguments.extend(launch.arguments.iter().cloned());
        profile.launch_notices.extend(launch.notice.clone());
    } else {
        profile.arguments.extend(launch.otherwise.iter().cloned());
    }
    Ok(())
}

fn add_flags(profile: &mut Profile, options: &Options, current_directory: &Path) -> anyhow::Result<()> {
    let files = &mut profile.policy.files;
    for (granted, writing) in [(&options.read, false), (&options.write, true)] {
        for path in granted {
            profile.grants.push((if writing { "write" } else { "read" }, text::path(path), Layer::Flags));
            let spelled = current_directory.join(path);
            let real = files::real(&spelled);
            if !real.exists() {
                profile.notices.push(format!("the granted path {} does not exist yet", text::path(&real)));
            }
            waive_rules_for(files, &paths::join(current_directory, paths::bytes(path)), writing, Layer::Flags)?;
            super::grants::add_path(files, &real, writing)?;
        }
    }
    let network = &mut profile.policy.network;
    profile.grants.extend(options.allow_host.iter().map(|host| ("host", host.to_string(), Layer::Flags)));
    profile.grants.extend(options.allow_socket.iter().map(|path| ("socket", text::path(path), Layer::Flags)));
    network.hosts.extend(options.allow_host.iter().flat_map(|hosts| hosts.patterns.clone()));
    network.listen.extend(&options.listen);
    network.udp |= options.allow_udp;
    network.asks |= options.ask_hosts;
    network.sockets.extend(options.allow_socket.iter().map(|name| socket(paths::bytes(name), current_directory)));
    profile.pass.extend(options.reveal.iter().map(|name| WildMatch::new(name)));
    for variable in &options.env {
        ensure!(!variable.is_empty() && !variable.starts_with('='), "--env needs the name of a variable");
        match variable.split_once('=') {
            Some((name, value)) => drop(profile.set.insert(name.into(), value.into())),
            None => profile.pass.push(WildMatch::new(variable)),
        }
    }
    Ok(())
}

pub(super) fn socket(name: &[u8], directory: &Path) -> PathBuf {
    if name.starts_with(b"@") { paths::path(name).to_owned() } else { files::real(&directory.join(paths::path(name))) }
}

/// Agents write a file by renaming a temporary file onto it, so the grant of a file covers those names too.
pub(super) fn temporary_names(path: &Path) -> Option<Pattern> {
    let name: &str = path.file_name()?.to_str().filter(|_| !path.is_dir() && !path.starts_with("/dev"))?;
    let glob: String = globset::escape(name).replace('\\', "\\\\") + TEMP_SUFFIXES;
    Some(Pattern { base: path.parent()?.to_owned(), glob: Some(glob), anywhere: false })
}

/// Exempts `path` from the rules that protect it, because the user granted it explicitly. A grant of a parent directory
/// exempts nothing.
pub(super) fn waive_rules_for(files: &mut FilePolicy, path: &Path, writing: bool, layer: Layer) -> anyhow::Result<()> {
    let drafts: Option<Pattern> = temporary_names(path).filter(|_| writing);
    drafts.iter().try_for_each(|drafts| files.write.add(drafts.clone()))?;
    let rules = files.rules.iter_mut().map(|(rule, condition)| (&*rule, &mut condition.scope));
    for (rule, scope) in rules.chain(files.mixed.iter_mut().map(|mixed| (&mixed.rule, &mut mixed.scope))) {
        // A `.git` directory matches the rule for `.git` files, but granting it must not exempt the files inside.
        if rule.is_waived_by(layer) && scope.paths.contains(path) && (!path.is_dir() || !scope.parents.contains(path)) {
            let exempt = if writing { &mut scope.writable } else { &mut scope.readable };
            exempt.add_tree(path.to_owned());
            drafts.iter().try_for_each(|drafts| exempt.add(drafts.clone()))?;
        }
    }
    Ok(())
}
