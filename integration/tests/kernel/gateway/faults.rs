//! Bad messages, and servers that crash or hang.

use serde_json::{Value, json};
use supervise_integration::*;

use super::client::*;

#[test]
fn a_bad_message_from_the_client_gets_an_error_and_the_next_one_works() {
    each_user(|scene| {
        let mut client = Client::open(gateway(scene, &[]));
        let call = |value: String| {
            format!(
                r#"{{"jsonrpc":"2.0","method":"tools/call","params":{{"name":"echo","arguments":{value}}},"id":7}}"#
            )
        };
        for (line, id, code, why) in [
            (b"{\"jsonrpc\": ".to_vec(), Value::Null, -32700, "not JSON"),
            (b"\"\xff\"".to_vec(), Value::Null, -32700, "not JSON"),
            (format!("[{}]", call("{}".into())).into(), Value::Null, -32600, "batch"),
            (call("[]".into()).into(), 7.into(), -32602, "must be an object"),
            (call("[".repeat(50_000) + &"]".repeat(50_000)).into(), 7.into(), -32600, "nested more than 64"),
            (call(format!("\"{}\"", "a".repeat(16 << 20))).into(), 7.into(), -32600, "larger than 16 MiB"),
        ] {
            client.send_line(&line);
            let reply = client.reply_to(&id);
            assert_eq!(reply["error"]["code"], code, "{reply}");
            has(&text(&reply), why);
        }
        assert_eq!(client.echoes(), "0");
    });
}

#[test]
fn a_bad_message_from_the_server_fails_its_request_and_is_not_passed_on() {
    each_user(|scene| {
        let mut client = Client::open(gateway(scene, &[]));
        for (code, why) in [
            ("print('{\"jsonrpc', flush=True)", "not JSON"),
            ("send(id=request['id'], result=7)", "neither a request"),
            ("send(id=request['id'], result={'a': eval('[' * 70 + ']' * 70)})", "nested more than 64"),
            ("send(id=request['id'], result={'inputRequests': {}})", "not agreed on"),
            ("print('a' * (17 << 20), flush=True)", "larger than 16 MiB"),
        ] {
            has(&client.python(&format!("{code} or ...")), why);
            assert_eq!(client.heard.last().unwrap()["error"]["code"], -32603);
        }
        assert_eq!(client.python("print('saving', flush=True) or 2"), "2");
        let half = "send(id=request['id'], result={'content': [{'text': '\\ud83d \\U0001f600'}]}) or ...";
        assert_eq!(client.python(half), "\u{fffd} \u{1f600}");
        has(&client.python("send(error={'code': -32700, 'message': 'unread'}) or ..."), "unread");
        assert_eq!(client.python("send(method='notifications/made_up') or 1"), "1");
        assert!(client.heard.iter().all(|message| message["id"].is_u64()), "{:?}", client.heard);
        let reply = Client::spawn(gateway(scene, &["--env", "REVISION=2099-01-01"])).initialize(json!({}));
        has(&text(&reply), "the server speaks revision \"2099-01-01\"");
    });
}

#[test]
fn a_crash_fails_what_is_open_and_sets_the_status() {
    each_user(|scene| {
        let mut client = Client::open(gateway(scene, &[]));
        has(
            &client.python("[os.system('sleep 1000 &'), print('last words', file=sys.stderr), os._exit(3)]"),
            "the server has ended",
        );
        let (status, log) = client.close();
        assert_eq!(status, 3);
        has(&log, "last words");
        scene.cli(&["mcp", "--", "no-such-server"]).exits(127).says("command not found").prints("");
        scene.cli(&["mcp", "--", "sh", "-c", "echo broken >&2; exit 4"]).exits(4).says("broken").prints("");
    });
}

#[test]
fn a_server_that_hangs_times_out_and_is_ended() {
    each_user(|scene| {
        let mut command = scene.command("supervise");
        command.args(["mcp", "--call-timeout", "200ms", "--", "sh", "-c", "trap '' TERM; sleep 1000"]);
        let mut client = Client::spawn(command);
        for reply in [client.initialize(json!({})), client.request("ping", json!({}))] {
            assert_eq!(reply["error"]["code"], -32001);
            has(&text(&reply), "has not answered within 200ms");
        }
        assert!(client.close().0 > 128);
    });
}
