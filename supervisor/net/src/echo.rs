//! Overwrites the secrets that a host sends back, because APIs quote a key that they reject.

use std::io;
use std::ops::Range;
use std::time::Duration;

use base::secrets::prose;
use bstr::ByteSlice;
use http_body_util::{BodyExt, Channel};
use hyper::body::{Bytes, Incoming};
use hyper::header::{CONTENT_ENCODING, CONTENT_LENGTH, HeaderValue};
use hyper::{Response, StatusCode};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::Stream;
use super::bodies::Body;
use super::dial::Failure;

/// On a WebSocket, a message may end in what looks like the start of a secret. It is held back for this long.
const LULL: Duration = Duration::from_millis(200);
/// A shorter secret could be a part of any word, so it is overwritten only where a word ends with it.
const SHORTEST_INSIDE_WORD: usize = 6;
const SHORTEST_IN_ERROR: usize = 3;
const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

/// Overwrites secrets in a stream with asterisks, which preserves its length. It holds back only bytes that may be the
/// start of one.
#[derive(Clone, Default)]
pub struct Echoes {
    secrets: Vec<Vec<u8>>,
    /// Overwriting a key such as `test` would garble good answers, so that is done only in errors.
    dummies: Vec<Vec<u8>>,
    held: Vec<u8>,
}

impl Echoes {
    pub fn add(&mut self, secret: &[u8]) {
        let known: &mut Vec<Vec<u8>> = if prose::is_dummy(secret) { &mut self.dummies } else { &mut self.secrets };
        let in_json: Vec<u8> = secret.replace("\\", "\\\\").replace("\"", "\\\"");
        let in_url: Vec<u8> = percent_encode(secret, RESERVED).to_string().into();
        for form in [secret.to_vec(), in_json.replace("/", "\\/"), in_json, in_url] {
            known.extend((secret.len() >= SHORTEST_IN_ERROR && !known.contains(&form)).then_some(form));
        }
    }

    pub fn is_empty(&self) -> bool {
        self.secrets.is_empty() && self.dummies.is_empty()
    }

    pub fn for_status(mut self, status: StatusCode) -> Self {
        if status.is_client_error() || status.is_server_error() {
            self.secrets.append(&mut self.dummies);
        }
        self
    }

    pub fn overwrite(&self, text: &mut [u8]) {
        self.overwrite_part(text, false);
    }

    fn overwrite_part(&self, text: &mut [u8], may_go_on: bool) {
        let is_secret = |place: &Range<usize>| {
            place.len() >= SHORTEST_INSIDE_WORD || !text.get(place.end).map_or(may_go_on, u8::is_ascii_alphanumeric)
        };
        let found = self.secrets.iter().flat_map(|secret| text.find_iter(secret).map(|at| at..at + secret.len()));
        found.filter(is_secret).collect::<Vec<Range<usize>>>().into_iter().for_each(|place| text[place].fill(b'*'));
    }

    fn next(&mut self, piece: &[u8]) -> Vec<u8> {
        let mut text: Vec<u8> = [&self.held, piece].concat();
        self.overwrite_part(&mut text, true);
        let started = |secret: &Vec<u8>| (1..=secret.len()).rev().find(|&length| text.ends_with(&secret[..length]));
        self.held = text.split_off(text.len() - self.secrets.iter().filter_map(started).max().unwrap_or(0));
        text
    }

    /// What was held back, when nothing more follows.
    fn rest(&mut self) -> Vec<u8> {
        let mut text: Vec<u8> = std::mem::take(&mut self.held);
        self.overwrite(&mut text);
        text
    }

    pub fn clean(mut self, answer: Response<Incoming>) -> Result<Response<Body>, Failure> {
        self = self.for_status(answer.status());
        if self.secrets.is_empty() {
            return Ok(answer.map(|body| body.map_err(io::Error::other).boxed()));
        }
        if answer.headers().get(CONTENT_ENCODING).is_some_and(|encoding| encoding != "identity") {
            let message = "the host compressed its answer unasked, so an echo of the secret could not be masked";
            return Err(Failure::new(StatusCode::BAD_GATEWAY, message.to_owned()));
        }
        let (mut head, mut body) = answer.into_parts();
        head.extensions.remove::<hyper::ext::ReasonPhrase>();
        for (_, value) in head.headers.iter_mut().filter(|(name, _)| **name != CONTENT_LENGTH) {
            let mut text: Vec<u8> = value.as_bytes().to_vec();
            self.overwrite(&mut text);
            *value = HeaderValue::from_bytes(&text).unwrap_or(HeaderValue::from_static(""));
        }
        let (mut sender, cleaned) = Channel::<Bytes, io::Error>::new(2);
        tokio::spawn(async move {
            while let Some(frame) = body.frame().await {
                let Ok(frame) = frame else { return sender.abort(io::ErrorKind::UnexpectedEof.into()) };
                if sender.send_data(self.next(&frame.into_data().unwrap_or_default()).into()).await.is_err() {
                    return;
                }
            }
            let _ = sender.send_data(self.rest().into()).await;
        });
        Ok(Response::from_parts(head, cleaned.boxed()))
    }

    /// Carries an upgraded connection. The frames that a WebSocket server sends are not encoded.
    pub async fn splice(mut self, inside: impl Stream, outside: impl Stream) -> io::Result<()> {
        let ((mut from_inside, mut to_inside), (mut from_host, mut to_host)) =
            (tokio::io::split(inside), tokio::io::split(outside));
        let outward = async { tokio::io::copy(&mut from_inside, &mut to_host).await.and(to_host.shutdown().await) };
        let inward = async {
            let mut buffer: Vec<u8> = vec![0; 64 << 10];
            loop {
                let patience: Duration = if self.held.is_empty() { Duration::MAX } else { LULL };
                match tokio::time::timeout(patience, from_host.read(&mut buffer)).await.ok().transpose()? {
                    Some(0) => return to_inside.write_all(&self.rest()).await.and(to_inside.shutdown().await),
                    Some(length) => to_inside.write_all(&self.next(&buffer[..length])).await?,
                    None => to_inside.write_all(&self.rest()).await?,
                }
                to_inside.flush().await?;
            }
        };
        tokio::try_join!(outward, inward).map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_is_masked_however_the_answer_is_cut() {
        let mut random = fastrand::Rng::with_seed(8);
        for (secret, answer, expected) in [
            ("abab-key", "ababab-key, abab-ke abab-key ab", "ab********, abab-ke ******** ab"),
            ("k9Zq", "k9Zq ak9Zq k9Zqa \"k9Zq\" k9Z k9Zq", "**** a**** k9Zqa \"****\" k9Z ****"),
            ("k9/Z+q=", r"k9\/Z+q= k9%2FZ%2Bq%3D k9/Z+q=", "******** ************* *******"),
            ("sesame", "open sesame", "open ******"),
            ("abc123", "key=abc123", "key=******"),
            ("not-needed", "not-needed", "not-needed"),
            ("ollama", "import ollama", "import ollama"),
            ("x", "x = 1", "x = 1"),
        ] {
            for _ in 0..500 {
                let mut mask = Echoes::default();
                mask.add(secret.as_bytes());
                let (mut rest, mut out) = (answer.as_bytes(), Vec::new());
                while !rest.is_empty() {
                    out.extend(mask.next(rest.split_off(..random.usize(1..=rest.len())).unwrap()));
                }
                assert_eq!([out, mask.rest()].concat().as_bstr(), expected);
            }
        }
    }
}
