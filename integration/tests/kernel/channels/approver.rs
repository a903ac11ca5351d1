//! `supervise approver`: who can ask, who can answer, and what they are shown.

use super::team::*;
use super::*;

const QUESTIONS: &str = "/v1/questions";

/// A body as a session sends it.
fn body(expires: &str) -> String {
    let mut question = serde_json::json!({"v": 1, "pid": 1, "parents": [], "remote_only": true, "expires": expires});
    for key in ["id", "session", "workspace", "asked", "action", "target", "rule", "reason", "loss", "covers"] {
        question[key] = "<i>\u{202e}".into();
    }
    serde_json::json!({"v": 1, "nonce": "1", "question": question}).to_string()
}

#[test]
fn a_request_must_be_signed_fresh_and_small_and_a_replay_opens_nothing() {
    let scene = scene();
    let (team, asked) = (Team::new(&scene, ""), body("2999-01-01T00:00:00Z"));
    let post = |secret: &str, time: u64, body: &str| team.signed(secret, time, "POST", QUESTIONS, body).0;
    assert_eq!(team.curl(QUESTIONS, &["-d", &asked]).0, 401);
    assert_eq!([post(TOKEN, now(), &asked), post(SHARED, now() - 900, &asked)], [401; 2]);
    assert_eq!(post(SHARED, now(), &body("2001-01-01T00:00:00Z")), 410);
    assert_eq!(post(SHARED, now(), &asked.replace("\"v\":1", "\"v\":2")), 400);
    scene.write("large", vec![b'x'; (256 << 10) + 1]);
    assert_eq!(team.curl(QUESTIONS, &["--data-binary", "@large"]).0, 413);
    assert_eq!(team.open(), None);

    let time = now();
    assert_eq!(post(SHARED, time, &asked), 202);
    assert_eq!(team.open(), Some(format!("/questions/{}", id(&asked))));
    assert_eq!(team.signed(SHARED, time, "DELETE", &format!("{QUESTIONS}/{}", id(&asked)), "").0, 204);
    assert_eq!((post(SHARED, time, &asked), team.open()), (202, None));
}

#[test]
fn only_a_person_on_the_page_can_answer_and_only_once() {
    let scene = scene();
    let (team, asked) = (Team::new(&scene, ""), body("2999-01-01T00:00:00Z"));
    team.signed(SHARED, now(), "POST", QUESTIONS, &asked);
    let (page, polled) = (team.page(), format!("{QUESTIONS}/{}", id(&asked)));
    for (_, html) in [team.visit("/", &[]), team.visit(&page, &[])] {
        assert!(html.contains(r"&lt;i&gt;\u{202e}") && !html.contains("<i>"), "{html}");
    }
    let (_, html) = team.visit(&page, &[]);
    assert!(html.contains("value=\"deny\" checked") && html.matches("checked").count() == 1, "{html}");

    let form = team.form(&page, "once");
    for login in [format!("{PERSON}:{SHARED}"), format!("{PERSON}:"), format!("another:{TOKEN}")] {
        assert_eq!([team.curl(&page, &["-u", &login]).0, team.curl(&page, &["-u", &login, "-d", &form]).0], [401; 2]);
    }
    assert_eq!(team.signed(SHARED, now(), "POST", &page, &form).0, 401);
    assert_eq!(team.signed(SHARED, now(), "POST", &polled, &form).0, 405);
    assert_eq!(team.visit(&page, &["-d", "choice=once"]).0, 403);
    assert_eq!(team.signed(SHARED, now(), "GET", &polled, "").0, 204);

    team.answer("deny");
    assert_eq!(team.visit(&page, &["-d", &form]).0, 409);
    let answer: Value = serde_json::from_str(&team.signed(SHARED, now(), "GET", &polled, "").1).unwrap();
    assert_eq!(answer, serde_json::json!({"v": 1, "choice": "deny", "by": PERSON}));
}

#[test]
fn slack_gets_the_agents_text_as_plain_text_and_a_link_to_the_page() {
    let (scene, slack) = (scene(), Mock::new());
    scene.write("../slack", format!("{}/hook\n", slack.url));
    let team = Team::new(&scene, "--slack-webhook-file slack --public-url https://approver.invalid/");
    let script = format!("expr length '<!channel> *a* {}'", "x".repeat(4000));
    let running = scene.start(&mut scene.session(&[], &script));
    let (_, sent) = slack.reply("POST /hook", 500, &[], "");
    let message: Value = serde_json::from_str(&sent).unwrap();
    let (link, blocks) = message["blocks"].as_array().unwrap().split_last().unwrap();
    assert!(blocks.iter().all(|block| block["text"]["type"] == "plain_text" && block["text"]["emoji"] == false));
    let command = text(&blocks[1]["text"]["text"]);
    assert!(command.starts_with("run: expr length '&lt;!channel&gt; *a* xx") && command.len() <= 3000, "{command}");
    assert!(command.ends_with("more characters not shown]") && !sent.contains("<!channel"), "{sent}");
    let page = team.page();
    assert!(text(&link["text"]["text"]).starts_with(&format!("<https://approver.invalid{page}|")), "{link}");
    assert!(team.visit(&page, &[]).1.contains(&"x".repeat(4000)));

    wait_until("Slack's failure is told", || scene.read("../approver.log").contains("Slack was not told"));
    team.answer("once");
    running.finish().ok().prints("4015\n");
}

#[test]
fn a_mistake_in_the_people_file_is_named() {
    let scene = scene();
    scene.write("secret", SHARED);
    let start = || scene.cli(&["approver", "--listen", "127.0.0.1:0", "--secret-file", "secret", "--people", "people"]);
    scene.write("people", format!("a {TOKEN}"));
    scene.plain("chmod 644 people").ok();
    start().exits(125).says("chmod 600");
    scene.plain("chmod 600 people").ok();
    for (content, complaint) in [
        ("# none".to_owned(), "names nobody"),
        (TOKEN.to_owned(), "people:1: write a name"),
        ("\na short".to_owned(), "people:2: the token is shorter"),
        (format!("a {SHARED}"), "the token is the shared secret"),
        (format!("a {TOKEN}\nb {TOKEN}"), "people:2: an earlier line has the same token"),
        (format!("a {TOKEN}\rb {TOKEN}"), "people:2: an earlier line has the same token"),
    ] {
        scene.write("people", content);
        start().exits(125).says(complaint);
    }
}
