//! The session's end of the wire, against a mock approver.

use super::team::*;
use super::*;

const ALLOW: &str = r#"{"v":1,"choice":"once","by":"reviewer"}"#;

/// Starts a headless session, takes its question, and returns the path that it polls.
fn asked(scene: &Scene, mock: &Mock) -> (Running, String) {
    use_remote(scene, &mock.url);
    let running = scene.start(&mut scene.session(&[], ASKS));
    let (headers, body) = mock.reply("POST /v1/questions", 202, &[], "");
    let time = headers.iter().find_map(|header| header.strip_prefix("supervise-timestamp: ")).unwrap();
    let [_, signature] = sign(SHARED, time.parse().unwrap(), "POST", "/v1/questions", &body);
    assert!(headers.contains(&signature.to_lowercase()), "{headers:?}");
    let message: Value = serde_json::from_str(&body).unwrap();
    assert!(message["v"] == 1 && message["text"].is_string() && message["question"]["target"] == ASKS, "{message}");
    assert_eq!(message["blocks"][1]["text"]["text"], format!("run: {ASKS}"));
    (running, format!("/v1/questions/{}", id(&body)))
}

#[test]
fn only_an_answer_signed_for_that_very_request_counts() {
    let (scene, mock) = (scene(), Mock::new());
    let (running, first) = asked(&scene, &mock);
    let good = sign(SHARED, now(), "ANSWER", &first, ALLOW);
    mock.reply(&format!("GET {first}"), 200, &good, ALLOW);
    running.finish().ok().prints("42\n");

    let refused = |complaint: &str, body: &str, headers: &dyn Fn(&str) -> Vec<String>| {
        let (running, path) = asked(&scene, &mock);
        mock.reply(&format!("GET {path}"), 200, &headers(&path), body);
        mock.reply(&format!("DELETE {path}"), 204, &[], "");
        running.finish().failed().prints("").says(complaint);
    };
    refused("signature is wrong", ALLOW, &|_| good.to_vec());
    refused("not signed", ALLOW, &|_| Vec::new());
    refused("signature is wrong", ALLOW, &|path| sign(TOKEN, now(), "ANSWER", path, ALLOW).into());
    let denial = ALLOW.replace("once", "deny");
    refused("signature is wrong", ALLOW, &|path| sign(SHARED, now(), "ANSWER", path, &denial).into());
    let newer = ALLOW.replace(":1", ":2");
    refused("version 2", &newer, &|path| sign(SHARED, now(), "ANSWER", path, &newer).into());
}

#[test]
fn passing_failures_are_retried() {
    let (scene, mock) = (scene(), Mock::new());
    let (running, path) = asked(&scene, &mock);
    for status in [502, 429, 503, 204] {
        mock.reply(&format!("GET {path}"), status, &[], "");
    }
    mock.reply(&format!("GET {path}"), 200, &sign(SHARED, now(), "ANSWER", &path, ALLOW), ALLOW);
    assert!(!running.finish().ok().prints("42\n").stderr.contains("cannot ask"));
}
