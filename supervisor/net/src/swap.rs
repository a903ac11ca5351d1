//! Puts real secrets in place of their placeholders in a request, and placeholders in place of newly issued tokens.

use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bstr::ByteSlice;
use enforce::vault::{Secret, Vault};
use hyper::header::{AUTHORIZATION, HeaderMap, HeaderName, HeaderValue};
use percent_encoding::{NON_ALPHANUMERIC, percent_decode, percent_encode};
use policy::masks;
use serde_json::Value;

use super::echo::Echoes;

/// The members of an OAuth answer that are secrets.
const TOKENS: [&str; 3] = ["access_token", "refresh_token", "id_token"];

/// The `user:password` of a Basic login.
pub fn basic_login(value: &[u8]) -> Option<Vec<u8>> {
    let (scheme, encoded) = value.split_once_str(" ")?;
    scheme.eq_ignore_ascii_case(b"basic").then(|| STANDARD.decode(encoded.trim_ascii()).ok())?
}

/// Whether the request's login is a placeholder of any kind.
pub fn has_placeholder(headers: &HeaderMap) -> bool {
    let has = |text: &[u8]| text.contains_str("supervise-");
    headers
        .get_all(AUTHORIZATION)
        .iter()
        .any(|it| has(it.as_bytes()) || basic_login(it.as_bytes()).is_some_and(|it| has(&it)))
}

/// The value with the real secret in it, if it has the placeholder.
fn swapped(secret: &Secret, name: &HeaderName, value: &[u8]) -> Option<Vec<u8>> {
    // A host could store or echo any other part of a request.
    if name != AUTHORIZATION && !secret.headers.iter().any(|allowed| allowed == name.as_str()) {
        return None;
    }
    if value.contains_str(&secret.placeholder) {
        return Some(value.replace(&secret.placeholder, &secret.value));
    }
    let login: Vec<u8> = basic_login(value).filter(|login| login.contains_str(&secret.placeholder))?;
    // A client takes such a login from a URL, and would have decoded it.
    let password: Vec<u8> = percent_decode(&secret.value).collect();
    Some(format!("Basic {}", STANDARD.encode(login.replace(&secret.placeholder, password))).into_bytes())
}

/// The secrets that may go to one host.
pub struct Secrets(pub Vec<Arc<Secret>>);

impl Secrets {
    /// Those whose placeholders the headers have.
    pub fn used_in(&self, headers: &HeaderMap) -> Vec<&Secret> {
        let is_used =
            |secret: &&Secret| headers.iter().any(|(name, it)| swapped(secret, name, it.as_bytes()).is_some());
        self.0.iter().map(Arc::as_ref).filter(is_used).collect()
    }

    /// Swaps the headers, and returns what the answer must not hold.
    pub fn swap(&self, headers: &mut HeaderMap) -> Echoes {
        let mut echoes = Echoes::default();
        for secret in &self.0 {
            echoes.add(&secret.value);
            for (name, value) in headers.iter_mut() {
                let Some(Ok(real)) = swapped(secret, name, value.as_bytes()).map(|it| HeaderValue::from_bytes(&it))
                else {
                    continue;
                };
                if let Some(login) = basic_login(real.as_bytes()) {
                    echoes.add(real.as_bytes().rsplit_str(" ").next().unwrap_or_default());
                    echoes.add(login.split_once_str(":").map_or(&[][..], |(_, password)| password));
                }
                *value = real;
                value.set_sensitive(true);
            }
        }
        echoes
    }

    pub fn can_refresh_at(&self, path: &str) -> bool {
        self.0.iter().any(|secret| secret.refresh.as_deref() == Some(path))
    }

    /// The body of an OAuth refresh with the real token, in JSON or as a form, and that token's secret.
    pub fn swap_refresh(&self, path: &str, body: &[u8]) -> Option<(Vec<u8>, &Secret)> {
        self.0.iter().filter(|secret| secret.refresh.as_deref() == Some(path)).find_map(|secret| {
            let real = secret.value.to_str_lossy();
            if let Ok(mut fields) = serde_json::from_slice::<Value>(body) {
                let token: &mut Value = fields.get_mut("refresh_token").filter(|it| **it == secret.placeholder)?;
                // The value is as its JSON file spells it.
                *token = serde_json::from_str(&format!("\"{real}\"")).ok()?;
                return Some((fields.to_string().into_bytes(), &**secret));
            }
            let wanted: String = format!("refresh_token={}", secret.placeholder);
            let field: String = format!("refresh_token={}", percent_encode(real.as_bytes(), NON_ALPHANUMERIC));
            let fields: Vec<&[u8]> =
                body.split_str("&").map(|it| if it == wanted.as_bytes() { field.as_bytes() } else { it }).collect();
            fields.contains(&field.as_bytes()).then(|| (fields.join(&b'&'), &**secret))
        })
    }
}

/// The answer to a refresh with placeholders for its tokens. They may be used, and stored, wherever `old` could be.
pub fn hide_issued(answer: &[u8], old: &Secret, vault: &Vault) -> Option<Vec<u8>> {
    let mut fields: Value = serde_json::from_slice(answer).ok()?;
    for name in TOKENS {
        let Some(Value::String(token)) = fields.get_mut(name) else { continue };
        let place = masks::secret_of_token(token.as_bytes());
        let value: Vec<u8> = token.as_bytes()[place.clone()].to_vec();
        let placeholder: String = vault.placeholder(name, &value);
        token.replace_range(place, &placeholder);
        vault.add(Secret { placeholder, value, is_issued: true, ..old.clone() });
    }
    Some(fields.to_string().into_bytes())
}
