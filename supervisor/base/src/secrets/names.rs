//! What the name of a variable or a key says about its value.

use std::sync::OnceLock;

/// A list of words, which are compared without regard to case.
pub(super) struct Words {
    text: &'static str,
    /// A masked open waits for hundreds of searches, so the text is split only once.
    split: OnceLock<Vec<&'static str>>,
}

impl Words {
    const fn new(text: &'static str) -> Self {
        Self { text, split: OnceLock::new() }
    }

    fn any(&self, test: impl Fn(&str) -> bool) -> bool {
        self.split.get_or_init(|| self.text.split(' ').collect()).iter().any(|word| test(word))
    }

    pub fn has(&self, text: &[u8]) -> bool {
        self.any(|word| text.eq_ignore_ascii_case(word.as_bytes()))
    }

    /// Whether `name` ends in one of the words.
    pub fn end(&self, name: &str) -> bool {
        let ending = |length: usize| name.as_bytes().get(name.len().checked_sub(length)?..);
        self.any(|word| ending(word.len()).is_some_and(|ending| ending.eq_ignore_ascii_case(word.as_bytes())))
    }

    /// Whether one of the words is a whole word of `name`.
    pub fn are_in(&self, name: &str) -> bool {
        words(name).any(|word| self.has(word.as_bytes()))
    }
}

/// A name suggests a secret if one of its words ends in one of these, or in its plural.
pub(super) static SECRET_WORDS: Words = Words::new(
    "KEY TOKEN SECRET PASS PASSWORD PASSWD PASSPHRASE PASSCODE PINCODE PWD PW CREDENTIAL CRED AUTH AUTHORIZATION COOKIE SALT",
);
/// These suggest one only as a whole word.
pub(super) static SHORT_SECRET_WORDS: Words = Words::new("PAT PIN OTP CVV CVC SIG SIGNATURE");
/// With one of these words, a name is that of a secret unless its ending is one of [`DESCRIPTIONS`].
pub(super) static PASSWORD_WORDS: Words =
    Words::new("PASSWORD PASSWD PASS PW PWD PASSPHRASE PASSCODE PINCODE PIN SECRET");
pub(super) static DESCRIPTIONS: Words =
    Words::new("NAME VERSION TYPE MODE METHOD MECHANISM HELPER ASKPASS STDIN ALIAS REF REGION PROJECT HOST");
/// With one of these words in its name, a round number is an amount, however long it is.
pub(super) static AMOUNT_WORDS: Words = Words::new(
    "MAX MIN LIMIT SIZE LENGTH LEN BITS BYTES COUNT TOKENS BUDGET THRESHOLD RATE ROUNDS ITERATIONS COST \
    RETRIES ATTEMPTS TTL AGE TIMEOUT EXPIRY EXPIRE EXPIRES EXPIRATION LIFETIME VALIDITY DURATION INTERVAL PERIOD WINDOW \
    DELAY LEEWAY TIME MS MILLIS SECS SECONDS MINUTES HOURS DAYS PORT EXP MAXAGE LIFESPAN",
);
/// After the name of a secret, these words say only which one it is.
pub(super) static STAGE_WORDS: Words =
    Words::new("PROD PRODUCTION LIVE STAGE STAGING SANDBOX DEV DEVELOPMENT TEST LOCAL OLD NEW ADMIN");
/// With one of these in its name, an option takes no mere choice.
pub(super) static LOGIN_WORDS: Words = Words::new("LOGIN CODE ACCESS SESSION LICENSE PHRASE UNLOCK BEARER");
/// Under a name that ends in one of these, even a number or a usual word may open something.
pub(super) static CODE_WORDS: Words = Words::new("CODE LOGIN UNLOCK PHRASE");
/// If a name contains one of these, its URL is itself the secret.
pub(super) static SECRET_URLS: Words = Words::new("WEBHOOK DSN");
/// A name that ends in one of these is not that of a secret, even if its value looks random.
pub(super) static PLAIN_ENDINGS: Words = Words::new(
    "ID SHA COMMIT REF BRANCH TAG SLUG NAME VERSION HOST USER OWNER ACTOR REGION PROFILE PROJECT \
    BUCKET JOB TYPE MODE METHOD MECHANISM HELPER MODEL ASKPASS SIGNINGKEY STDIN HOTKEY AUTHSOURCE ALIAS SAMESITE",
);
/// With one of these endings too, a value of ordinary words is plainly harmless.
pub(super) static SETTING_ENDINGS: Words = Words::new(
    "ENV ENVIRONMENT STAGE LEVEL LOG DEBUG TITLE LABEL MESSAGE GREETING DESCRIPTION LANG LANGUAGE \
    LOCALE TZ ZONE DOMAIN ORIGIN ORIGINS HOSTS ADDR ADDRESS EMAIL FROM DIR PATH FILE ROOT PREFIX DRIVER ADAPTER DIALECT \
    ENGINE BACKEND PROVIDER CONNECTION CHANNEL DATABASE DB SCHEMA TABLE QUEUE FORMAT ALGORITHM THEME MODULE APP OPTIONS FLAGS \
    STORE DISK CHARSET COLLATION ENCODING BROKERS SERVER SERVERS MAILER CURRENCY COUNTRY STRATEGY SCOPE SCOPES INDEX TOPIC \
    VENDOR ENDPOINT EXPORTER POOL PROFILES ACTIVE WORKSPACE RUNTIME ORGANIZATION ORG TENANT PREFERENCE DB_CLIENT REDIS_CLIENT \
    DOMAINS SERVICE REALM IMAGE ALLOW_HEADERS",
);
/// With one of these, any `word:number` is a host and its port.
pub(super) static ADDRESS_ENDINGS: Words = Words::new(
    "URL URLS URI URIS PROXY NODES ENDPOINTS ADDRS ADDRESSES PEERS SEEDS UPSTREAM BIND LISTEN CONNECT DISPLAY",
);
/// The endings of the settings of shells, build tools and MCP servers, whose values can have any form.
pub(super) static TOOL_ENDINGS: Words = Words::new(
    "PS0 PS1 PS2 PS3 PS4 PROMPT COMMAND CMD OPTS ARGS TERM EDITOR VISUAL PAGER BROWSER SHELL COLOR COLORS STYLE \
    HISTCONTROL HISTIGNORE LC_ALL LC_CTYPE LC_COLLATE LC_TIME TOOLCHAIN TARGET PLATFORM ARCH GOOS CC CXX GENERATOR WRAPPER \
    LAUNCHER LINKER PYTHON HOME PROXY TAGS CONTEXT NAMESPACE DESKTOP TTY TRANSPORT OUTPUT CONF PROTOCOLS PROTOCOL \
    MIRROROF POLICY LAYOUT GROUP JDK INIT-LICENSE PATTERN RESOLUTION AUTHOR SPEC PACKAGE PACKAGES FOLDER FEATURES \
    TOOLS TOOLSETS GOPRIVATE GONOSUMDB ARCHITECTURES ARCH_LIST FEATURE DEPRECATED LIBC OMIT TUNABLES MISSING EXISTS \
    FMT WORDCHARS RUBYOPT BINARY EXCLUDE LIMITS BEHAVIOR PRERELEASE REGEX PATTERNS ACCEPT BLOCK_SIZE MAPPINGS \
    CHANNELS SOLVER PRIORITY DEPENDENCIES DIRS REPOSITORY REPO DIRECTORY DEVICE VIEWPORT-SIZE CAPS CAPABILITIES LOCATION \
    NETWORK ENTRYPOINT VOLUME MOUNT WORKDIR EXTRA WITH LIBRARY COLLECTION CLUSTER CATEGORIES SERVICES PLUGINS \
    COMPLETE BUFFER REPLY",
);
/// The starts of the variables of common tools.
pub(super) static TOOL_STARTS: Words = Words::new(
    "LC_ LESS HIST XDG_ DEBIAN_ PIP_ UV_ PYTHON PYTORCH_ CUDA_ CONDA_ PYENV_ NODE_ NVM_ CARGO_ RUST \
    CGO_ GOEXPERIMENT CMAKE_ JAVA_ GRADLE_ MAVEN_ DOTNET_ HOMEBREW_ FZF_ BAT_ ZSH_ GTK_ QT_ OMP_ TF_CPP_ \
    org.gradle. kotlin. android.",
);
pub(super) static UNITS: Words = Words::new("SEC MIN HOUR HOURS DAY DAYS KIB MIB GIB");
pub(super) static SWITCHES: Words = Words::new("TRUE FALSE YES NO ON OFF NULL NONE 0 1 BASIC BEARER");
/// The words that may stand before a token in an `Authorization` header.
pub(super) static SCHEMES: Words = Words::new("BEARER BASIC TOKEN");
/// The variables of tools that are too short to be told by their ending.
pub(super) static TOOL_NAMES: Words = Words::new("OS FC LD AR IFS");
/// These words name a way to log in as often as a secret.
pub(super) static METHOD_WORDS: Words = Words::new("AUTH AUTHORIZATION COOKIE");
/// Under a name with one of these endings, `user/password@host` is a login.
pub(super) static CONNECTION_ENDINGS: Words = Words::new("CONN CONNECTION DB DATABASE");
/// With one of these, `user:password` is.
pub(super) static USER_ENDINGS: Words = Words::new("USER USERNAME");
/// With one of these, `user@host` is a part of a prompt.
pub(super) static PROMPT_ENDINGS: Words = Words::new("PS0 PS1 PS2 PS3 PS4 PROMPT");

pub(super) fn words(name: &str) -> impl DoubleEndedIterator<Item = &str> {
    name.split(|character: char| !character.is_ascii_alphabetic()).filter(|word| !word.is_empty())
}

pub(super) fn is_secret_word(word: &str) -> bool {
    SECRET_WORDS.end(word)
        || SECRET_WORDS.end(word.trim_end_matches(['s', 'S']))
        || SHORT_SECRET_WORDS.has(word.as_bytes())
}

pub fn is_secret_name(name: &str) -> bool {
    let is_password = || PASSWORD_WORDS.are_in(name) && !DESCRIPTIONS.end(name);
    words(name).any(is_secret_word) && (!PLAIN_ENDINGS.end(name) || is_password())
}

pub(super) fn names_setting(name: &str) -> bool {
    PLAIN_ENDINGS.end(name) || SETTING_ENDINGS.end(name)
}

pub(super) fn names_secret_url(name: &str) -> bool {
    let name: String = name.to_ascii_uppercase();
    SECRET_URLS.any(|word| name.contains(word))
}

pub fn is_of_known_tool(name: &str) -> bool {
    TOOL_STARTS.any(|start| name.starts_with(start))
}
