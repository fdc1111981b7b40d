//! `outlast submit` with Responses requests.

use std::fs;

use tokio::process::Command;

use crate::support::prelude::*;

/// Returns the output lines of a run that must succeed.
async fn run_submit(url: &str, lines: &[Value], arguments: &[&str]) -> Vec<Value> {
    let directory = TempDir::new().unwrap();
    let input: String = lines.iter().map(|line| format!("{line}\n")).collect();
    fs::write(directory.path().join("in.jsonl"), input).unwrap();
    let mut command = Command::from(build_outlast_command(directory.path(), &[]));
    command.args(["submit", "in.jsonl", "--output", "out.jsonl", "--url", url]).args(arguments);
    let output =
        timeout(Duration::from_secs(60), command.kill_on_drop(true).output()).await.unwrap().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let output_text = fs::read_to_string(directory.path().join("out.jsonl")).unwrap();
    output_text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[tokio::test]
async fn submit_accepts_a_batch_line_and_the_api_option() {
    let fixture = ServeFixture::new(Profile::instant());
    let server = fixture.start_serve(&[]);
    let batch_line = json!({
        "custom_id": "batch", "method": "POST", "url": "/v1/responses", "body": {"model": MODEL, "input": "batch"},
    });
    let plain_line = json!({"custom_id": "plain", "input": "plain"});
    for (line, arguments) in [(batch_line, &[][..]), (plain_line, &["--api", "responses"])] {
        let prompt = get_string_field(&line, "custom_id").to_owned();
        let arguments = [arguments, &["--max-tokens", "500"]].concat();
        let [result] = run_submit(&server.url, &[line], &arguments).await.try_into().unwrap();
        let body = &result["response"]["body"];
        assert_eq!(
            json!([result["custom_id"], result["response"]["status_code"], body["object"], body["status"]]),
            json!([prompt, 200, "response", "completed"])
        );
        assert_eq!(body["output"][0]["content"][0]["text"], fixture.region.generate_text(&prompt));
        let upstream_body = fixture.region.get_call_log().pop().unwrap().request.responses.unwrap().body;
        assert_eq!(upstream_body["max_output_tokens"], 500);
        assert_eq!(upstream_body.get("custom_id"), None);
    }
    assert_eq!(fixture.region.get_stats().call_count, 2);
}
