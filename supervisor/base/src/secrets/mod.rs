//! The secret scanner. It redacts text that is shown, and finds secrets in data that is about to be sent.

mod formats;
mod names;
pub mod prose;
pub mod values;
pub mod vocabulary;

use std::borrow::Cow;
use std::ops::Range;

use bstr::ByteSlice;
use memchr::memmem::Finder;

/// A secret of up to this length is found even if it is split across two chunks of a stream.
pub const WINDOW: usize = 4096;

#[derive(Clone)]
struct Value {
    /// The variable's name, with a leading `$`.
    name: String,
    finder: Finder<'static>,
    /// Whether the user passed the variable to the session, which may therefore send its value.
    is_given: bool,
}

#[derive(Clone, Default)]
pub struct Scanner {
    values: Vec<Value>,
}

/// Returns the part of a variable's value that is treated as a secret. Plain words and paths are not, because redacting
/// a value such as `wayland` would garble ordinary messages.
fn secret_part<'v>(name: &str, value: &'v [u8]) -> Option<&'v [u8]> {
    let is_word = |text: &[u8]| text.len() < 8 || text.len() < 12 && text.iter().all(u8::is_ascii_lowercase);
    let in_url = value.find("://").and_then(|at| Some(&value[at..][formats::url_password(&value[at..], false)?]));
    if let Some(password) = in_url {
        return (!is_word(password)).then_some(password);
    }
    if value.contains_str("://") {
        return names::names_secret_url(name).then_some(value);
    }
    (!is_word(value) && values::seems_secret(name, value)).then_some(value)
}

impl Scanner {
    /// Adds one of the user's environment variables to the scanner, if its value looks like a secret.
    pub fn consider(&mut self, name: &str, value: &[u8], is_given: bool) {
        let finder = secret_part(name, value.trim_ascii()).map(|secret| Finder::new(secret).into_owned());
        self.values.extend(finder.map(|finder| Value { name: format!("${name}"), finder, is_given }));
    }

    /// Returns the name of the first secret in `text`, ignoring those that the user gave to the session.
    pub fn find(&self, text: &[u8]) -> Option<&str> {
        self.find_but(text, |key| {
            self.values.iter().any(|value| value.is_given && value.finder.needle().contains_str(key))
        })
    }

    /// Like [`Self::find`], but includes the secrets that the session was given.
    pub fn find_any(&self, text: &[u8]) -> Option<&str> {
        self.find_but(text, |_| false)
    }

    fn find_but(&self, text: &[u8], is_given: impl Fn(&[u8]) -> bool) -> Option<&str> {
        let withheld = |value: &&Value| value.finder.find(text).is_some() && !is_given(value.finder.needle());
        self.values.iter().find(withheld).map(|value| value.name.as_str()).or_else(|| {
            let mut found = formats::matches(text);
            found.find(|found| found.is_certain && !is_given(&text[found.range.clone()])).map(|found| found.name)
        })
    }

    /// Like [`Self::find`], but also searches the percent-decoded text, as for a URL or a form.
    pub fn find_encoded(&self, text: &[u8]) -> Option<&str> {
        self.find(text).or_else(|| match Cow::from(percent_encoding::percent_decode(text)) {
            Cow::Owned(decoded) => self.find(&decoded),
            Cow::Borrowed(_) => None,
        })
    }

    pub fn redact<'t>(&self, text: &'t [u8]) -> Cow<'t, [u8]> {
        let mut found: Vec<(Range<usize>, &str)> = Vec::new();
        for value in &self.values {
            let length = value.finder.needle().len();
            found.extend(value.finder.find_iter(text).map(|at| (at..at + length, value.name.as_str())));
        }
        found.extend(formats::matches(text).map(|found| (found.range, found.name)));
        if found.is_empty() {
            return text.into();
        }
        found.sort_by_key(|(range, _)| range.start);
        let (mut redacted, mut done) = (Vec::with_capacity(text.len()), 0);
        for (range, name) in found {
            if range.start >= done {
                redacted.extend([&text[done..range.start], b"[redacted ", name.as_bytes(), b"]"].concat());
            }
            done = done.max(range.end);
        }
        redacted.extend(&text[done..]);
        redacted.into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn redact(scanner: &Scanner, text: &str) -> String {
        String::from_utf8(scanner.redact(text.as_bytes()).into_owned()).unwrap()
    }

    #[test]
    fn keys_are_found_and_redacted_wherever_they_stand() {
        let (scanner, mut random) = (Scanner::default(), fastrand::Rng::with_seed(5));
        for _ in 0..500 {
            let prefix = random.choice(["sk-ant-api03-", "ghp_", "AKIA", "AIza", "xoxb-", "npm_", "glpat-"]).unwrap();
            let body: String = (0..40).map(|_| random.alphanumeric().to_ascii_uppercase()).collect();
            let before = random.choice(["", "x=", "\"", "a\\n", "k%3D", "Bearer ", "https://u:", "é"]).unwrap();
            let text = format!("{before}{prefix}{body}{}", random.choice(["", "@h", "\"", " b"]).unwrap());
            assert!(scanner.find(text.as_bytes()).is_some(), "{text}");
            assert!(!redact(&scanner, &text).contains(&body[30..]), "{text}");
        }
    }

    #[test]
    fn ordinary_text_is_left_alone() {
        for text in [
            "ya29.aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa.example.com:443",
            "pip install sk-learn task-0123456789abcdef0123456789abcdef0123",
            "grep -r 'BEGIN RSA PRIVATE KEY-----' . && echo ghp_short npm_config_registry",
            "git clone ssh://git@example.com:22/a; git show 0123456789abcdef0123456789abcdef01234567",
        ] {
            assert_eq!(redact(&Scanner::default(), text), text);
        }
    }

    #[test]
    fn a_private_key_is_redacted_and_hides_no_command() {
        let line = "QUJD".repeat(16);
        for (gap, start) in [("\n", "\n"), ("\\n", "\\"), ("\r\n", "\r\n")] {
            let key = format!("-----BEGIN EC PRIVATE KEY-----{gap}{line}{gap}{line}{gap}QQ=={gap}-----END EC");
            let expected = format!("-----BEGIN EC PRIVATE KEY-----{start}[redacted private key]{gap}-----END EC");
            assert_eq!(redact(&Scanner::default(), &key), expected);
        }
        let padded = format!(": PRIVATE KEY-----; rm -r /home{}Someone/source", "/".repeat(40));
        assert_eq!(redact(&Scanner::default(), &padded), padded);
        let hiding = format!("echo PRIVATE KEY----- {line}\nrm -rf src\n-----END");
        assert!(redact(&Scanner::default(), &hiding).contains("\nrm -rf src\n"));
    }

    #[test]
    fn a_variable_counts_if_it_looks_like_a_secret() {
        let mut scanner = Scanner::default();
        for (name, value, is_secret) in [
            ("DB_PASSWORD", "hunter2!x", true),
            ("AWS_SECRET_ACCESS_KEY", "/JalrXUtnFEMI/K7MDENG/bPxRfiCYEXAMPLEKEY", true),
            ("UNHEARD_OF", "c0ffee1-0123456789", true),
            ("CACHE_URL", "redis://app:Xy7$kq9&Lm2@db", true),
            ("NEXTAUTH_URL", "http://localhost:3000", false),
            ("DEPLOY_TARGET", "my-server-01-production", false),
            ("GIT_AUTHOR_EMAIL", "test@example.com", false),
            ("DATABASE_URL", "postgres://app:s3cret-Word@db/app", true),
            ("POSTGRES_PASSWORD", "postgres", false),
            ("SSH_AUTH_SOCK", "/run/user/1000/agent", false),
            ("OLDPWD", "/home/ME/A", false),
            ("GITHUB_SHA", "0123456789abcdef0123456789abcdef01234567", false),
            ("XDG_SESSION_TYPE", "wayland", false),
        ] {
            scanner.consider(name, value.as_bytes(), false);
            assert_eq!(scanner.find(value.as_bytes()), is_secret.then_some(&*format!("${name}")));
        }
        assert_eq!(scanner.find_encoded(b"p=hunter2%21x"), Some("$DB_PASSWORD"));
        assert_eq!(redact(&scanner, "-phunter2!x."), "-p[redacted $DB_PASSWORD].");
    }

    #[test]
    fn what_the_user_gave_is_redacted_and_may_be_sent() {
        let (mut scanner, token) = (Scanner::default(), format!("ghp_{}", "a1".repeat(18)));
        scanner.consider("GITHUB_TOKEN", token.as_bytes(), false);
        scanner.consider("GH_TOKEN", token.as_bytes(), true);
        assert_eq!(scanner.find(token.as_bytes()), None);
        assert_eq!(redact(&scanner, &token), "[redacted $GITHUB_TOKEN]");
    }

    #[test]
    fn no_mix_of_markers_panics() {
        let pieces =
            ["sk-", "PRIVATE KEY-----", "://", ":", "@", "eyJ", "Bearer ", "\\", "n", "\n", "-----END", "AKIA"];
        let mut random = fastrand::Rng::with_seed(6);
        for _ in 0..3000 {
            let mut piece =
                || if random.bool() { random.choice(pieces).unwrap().into() } else { "A".repeat(random.usize(..50)) };
            let text: String = (0..12).map(|_| piece()).collect();
            let scanner = Scanner::default();
            assert!(scanner.find(text.as_bytes()).is_none() || redact(&scanner, &text) != text, "{text}");
        }
    }
}
